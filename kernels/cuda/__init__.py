"""The means of writing a numba.cuda kernel, and the kernels that only some nets need."""
