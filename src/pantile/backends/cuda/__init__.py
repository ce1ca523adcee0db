"""NVIDIA's GPUs: CUDA C++ through NVRTC, and the driver API."""

from pantile.backends.gpu import GpuBackend

BACKEND = GpuBackend()
