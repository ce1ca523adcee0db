"""Builds every model of transformers tiny, patches it, and compares it with its stock self."""
