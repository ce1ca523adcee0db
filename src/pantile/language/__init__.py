"""The kernel language and its tracer. `pantile` exports its public names."""
