"""NVIDIA GPUs, through the CUDA driver."""

from pantile.runtime.cuda.device import devices

__all__ = ["devices"]
