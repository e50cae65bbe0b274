"""Puts a `Plan` on a device: kernels, arrays and synthetic data."""
