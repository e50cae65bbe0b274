"""Prototxt in, `NetSpec` out. Nothing here imports NumPy."""
