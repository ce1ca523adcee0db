"""Rewrites of the tile IR."""
