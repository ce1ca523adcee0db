"""Reverse-mode derivatives of tile programs. docs/architecture.md describes how a kernel's backward pass is made."""
