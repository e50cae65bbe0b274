"""Devices, and the kernels that are tuned for them."""
