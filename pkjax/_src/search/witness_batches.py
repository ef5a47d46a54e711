"""Responses and witnesses for a search that runs on the host, from one factorization of nu."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from pkjax._src.core.precision import jit_highest_precision, run_in_float64
from pkjax._src.core.rows import pad_with_copies, pad_with_zeros
from pkjax._src.kernels.base import Kernel
from pkjax._src.measures import Measure
from pkjax._src.search.abstract_family import Objective, make_response_objective
from pkjax._src.search.batched_response import Factorization
from pkjax._src.search.search_problem import SearchProblem

_MIN_POINT_COUNT = 128


def _make_objective(kernel: Kernel, factorization: Factorization) -> Objective:
    return make_response_objective(kernel, factorization, factorization.estimate_response)


@run_in_float64
@jit_highest_precision
def _factorize(problem: SearchProblem, weights: Array, eps: Array) -> Factorization:
    return problem.build_support().factorize(weights, eps)


@run_in_float64
@jit_highest_precision
def _evaluate_point_masses(kernel: Kernel, factorization: Factorization, points: Array) -> Array:
    return _make_objective(kernel, factorization).evaluate_point_masses(points)


@run_in_float64
@jit_highest_precision
def _evaluate_witnesses(
    kernel: Kernel, factorization: Factorization, points: Array, weights: Array
) -> tuple[Array, Array]:
    objective = _make_objective(kernel, factorization)

    def evaluate_member(member_weights: Array) -> tuple[Array, Array]:
        member = Measure._create_unchecked(points=points, weights=member_weights)
        value, witness = objective.value_and_witness(member)
        return value, objective.evaluate_witness(witness, points)

    return jax.vmap(evaluate_member)(weights)


def _pad_points(points: np.ndarray) -> np.ndarray:
    """Pad to a power of two, since a model's size changes in every round."""
    return pad_with_copies(points, max(_MIN_POINT_COUNT, 2 ** (len(points) - 1).bit_length()))


class WitnessSolver:
    """Estimates responses under `problem.nu` with these `weights`, without bounds on rounding errors."""

    def __init__(self, problem: SearchProblem, weights: Any, eps: Any) -> None:
        self._arguments = problem.kernel, _factorize(problem, weights, eps)

    def evaluate_point_masses(self, points: Float[np.ndarray, "Z D"]) -> Float[np.ndarray, " Z"]:
        """Return the response to a point mass at each of `points`."""
        return np.nan_to_num(_evaluate_point_masses(*self._arguments, _pad_points(points)))[: len(points)]

    def evaluate_witnesses(
        self, points: Float[np.ndarray, "Z D"], weights: Float[np.ndarray, "B Z"]
    ) -> tuple[Float[np.ndarray, " B"], Float[np.ndarray, "B Z"]]:
        """Return the response to each row of `weights`, and its witness at `points`."""
        padded = _pad_points(points)
        results = _evaluate_witnesses(*self._arguments, padded, pad_with_zeros(weights, len(padded), 1))
        values, witnesses = map(np.nan_to_num, results)
        return values, witnesses[:, : len(points)]
