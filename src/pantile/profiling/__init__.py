"""A timeline from inside kernels."""
