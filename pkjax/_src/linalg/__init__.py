"""Linear algebra on arrays and matrix-vector functions, independent of kernels."""
