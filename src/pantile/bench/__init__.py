"""Benchmark results, and the training benchmark."""
