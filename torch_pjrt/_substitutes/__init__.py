"""Our own forms of other libraries' CUDA kernels."""
