"""HIP C++ for AMD GPUs."""
