"""Writes a call's kernels as device code with a C launcher, which a program uses with no Python."""
