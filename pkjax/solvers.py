"""Kernel-independent solvers of `(K_w + ridge) u = b`, and the types that a `Solver` subclass uses."""

from pkjax._src.linalg.matrices import FactoredOperator, NystromPreconditioner, Operator
from pkjax._src.linalg.subspaces import DavidsonOptions, DavidsonProgress, Eigenbasis, Iterate
from pkjax._src.solvers.ridge_solvers import (
    GradientDescent,
    IterativeSolver,
    Krylov,
    Preconditioned,
    Solver,
    SolverStats,
    Spectral,
    WeightedGram,
)

__all__ = [
    "DavidsonOptions",
    "DavidsonProgress",
    "Eigenbasis",
    "FactoredOperator",
    "GradientDescent",
    "Iterate",
    "IterativeSolver",
    "Krylov",
    "NystromPreconditioner",
    "Operator",
    "Preconditioned",
    "Solver",
    "SolverStats",
    "Spectral",
    "WeightedGram",
]
