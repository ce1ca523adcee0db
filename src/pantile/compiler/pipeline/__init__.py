"""The pipeline templates."""
