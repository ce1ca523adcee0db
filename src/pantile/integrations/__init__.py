"""Pantile inside other libraries' models."""
