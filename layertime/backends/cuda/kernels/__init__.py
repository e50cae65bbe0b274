"""The CUDA sources, and the kernels that launch them, other than convolutions.

Most layers are a few lines on `formulas.cu`, `strided.cu`, `thread_groups.cu` or `gather.cu`. Those
sum halves in fp32, and write no output by atomics, so that results repeat exactly.
"""
