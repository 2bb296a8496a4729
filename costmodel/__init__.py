"""Ranks the schedules of a kernel without running them."""
