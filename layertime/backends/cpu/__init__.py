"""The CPU: NumPy on Python threads, with 4-D blobs stored channels-last."""
