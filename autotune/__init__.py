"""Searches the schedules of a kernel on real timings."""
