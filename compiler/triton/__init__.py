"""Emits and launches Triton kernels."""
