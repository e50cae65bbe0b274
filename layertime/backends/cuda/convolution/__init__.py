"""The GPU's convolution engines."""
