"""Emits and runs native vector code through LLVM."""
