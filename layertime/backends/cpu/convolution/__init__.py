"""The CPU's convolution engines."""
