import os

# As the command does, before NumPy loads. Idle threads would otherwise spin for 0.1 s.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
