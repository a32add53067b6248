import os

# As in the commands. Otherwise each forked process starts a pool of threads that spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
