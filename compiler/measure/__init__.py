"""Runs single kernels on made-up inputs, to check and time their schedules."""
