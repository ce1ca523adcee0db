"""Checks operators against their references: `pantile verify`."""
