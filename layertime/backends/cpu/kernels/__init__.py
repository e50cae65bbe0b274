"""The CPU's tuned kernels, other than convolutions."""
