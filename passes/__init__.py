"""Passes from a captured program to tile programs and a plan that runs them."""
