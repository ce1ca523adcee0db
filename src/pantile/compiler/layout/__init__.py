"""Which thread holds which element."""
