"""AMD GPUs: HIP C++, hiprtc or clang, and the HIP runtime."""
