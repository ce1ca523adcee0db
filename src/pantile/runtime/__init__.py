"""Calling kernels: specialisation, caches, plans, devices and frameworks."""
