"""Tunes models and kernels over grids, and resumes where it was stopped."""
