"""Kernels, tiled Gram operators, and functions in a kernel's space."""

from pkjax._src.kernels.base import Function, Kernel
from pkjax._src.kernels.dot_product import NTK, Chebyshev, Constant, Features, Linear
from pkjax._src.kernels.stationary import Delta, Gaussian, Laplace, Matern32, Matern52, PowerLaw, StateAction

__all__ = [
    "NTK",
    "Chebyshev",
    "Constant",
    "Delta",
    "Features",
    "Function",
    "Gaussian",
    "Kernel",
    "Laplace",
    "Linear",
    "Matern32",
    "Matern52",
    "PowerLaw",
    "StateAction",
]
