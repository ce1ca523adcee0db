"""Checks, prints and timelines inside kernels."""
