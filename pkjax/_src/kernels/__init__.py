"""Kernels, tiled Gram products, and functions in an RKHS."""
