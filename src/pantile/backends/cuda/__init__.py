"""NVIDIA GPUs: CUDA C++, NVRTC and the driver."""
