"""The CUDA sources, and the kernels that launch them, other than convolutions."""
