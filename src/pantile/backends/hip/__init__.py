"""AMD's GPUs: HIP C++ through hiprtc or clang, and the HIP runtime."""

from pantile.backends.gpu import GpuBackend

BACKEND = GpuBackend()
