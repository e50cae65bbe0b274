import os

# As the commands do, or one test's spinning threads would put a note in the next one's result.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
