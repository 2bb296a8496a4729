"""Timing a compiled model: against its peers, kernel by kernel, and against this machine's limits."""
