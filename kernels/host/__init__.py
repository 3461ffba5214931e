"""Serial Numba kernels that turn a result on the host into files. The HTTP workers run them, without PyTorch.

They release the GIL, so callers divide a large image among threads.
"""
