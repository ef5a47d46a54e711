"""Solvers of (K_w + ridge) u = b, independent of kernels."""
