"""Groups a computation's instructions into kernels, and orders the kernels."""
