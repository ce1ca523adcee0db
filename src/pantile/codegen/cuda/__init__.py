"""The CUDA dialect of the emitter, and NVIDIA's tools."""
