"""AMD GPUs, through the HIP runtime."""

from pantile.runtime.hip.device import devices

__all__ = ["devices"]
