"""An NVIDIA GPU: CuPy for memory and compilation, our kernels, cuBLAS and cuDNN."""
