"""The Pi-norm of a function (Definition 1)."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from pkjax._src.core.dataframes import check_column_order
from pkjax._src.core.precision import cast_to_default, run_in_float64
from pkjax._src.core.validation import (
    AnyArray,
    as_key,
    as_vector,
    get_array_namespace,
    stop_gradient_if_traced,
)
from pkjax._src.kernels.base import Function, Kernel
from pkjax._src.mdp.host_interpreter import jit_with_host_calls
from pkjax._src.search.abstract_family import (
    BuiltinFamily,
    GradientSearch,
    Params,
    SearchOptions,
    make_absolute_mean_objective,
)
from pkjax._src.search.families import FamilyPart, as_builtin_family, as_family_parts

# A user's function from points [n, d], as a NumPy or JAX array, to values [n].
_PointFunction = Callable[[Any], Any]


def _evaluate_function(f: _PointFunction, points: Float[AnyArray, "n d"]) -> Float[AnyArray, " n"]:
    return as_vector(f(points), "f(points)", len(points), "point")


@run_in_float64
@jit_with_host_calls
def _find_maximizing_params(search: GradientSearch, f: Kernel, key_data: Array) -> Params:
    objective = make_absolute_mean_objective(f.diagonal)
    ascents = search.maximize_objective(objective, SearchOptions(), jax.random.wrap_key_data(key_data))
    return ascents.get_best_params()


def _compute_part_seminorm(
    f: _PointFunction, family: BuiltinFamily, key: Array | None
) -> Float[AnyArray, ""]:
    if len(points := family._get_points()):
        return family._compute_seminorm(_evaluate_function(f, points))
    if key is None:
        raise ValueError(f"key is required with a {family._get_name()} family, whose search is randomized")
    try:
        # Wrapping `f` as a kernel's diagonal traces it in both float32 and float64.
        traced_f = Function(lambda point, _: _evaluate_function(f, point[None])[0]).bind(points.shape[1])
    except jax.errors.JAXTypeError as error:
        raise TypeError("f is differentiated in this search, so write it with jax.numpy") from error
    search, traced_f = stop_gradient_if_traced((family._build_search(None, None), traced_f))
    params = _find_maximizing_params(search, traced_f, jax.random.key_data(as_key(key)))
    member = family._build_maximizer(params, np.array(0)).rho
    return abs((member.weights * _evaluate_function(f, member.points)).sum())


def seminorm(f: _PointFunction, family: FamilyPart, *, key: Array | None = None) -> Float[Array, ""]:
    """Compute the Pi-norm of Definition 1: the largest absolute mean of `f` over the family.

    For a `Box`, a `Sphere`, `Parametric`, `Policies` and a subclass of `Family`, it is the largest value
    that a randomized search finds, and for `Policies` a mean over episodes. Otherwise it is exact.

    Args:
        f: Maps points [n, d] to values [n]. A search differentiates it, so write it with `jax.numpy`.
        family: A `FiniteMDP`, a `Box`, a `Sphere` or a `Family`.
        key: A JAX random key. Required for a search, and ignored otherwise.

    Returns:
        The seminorm, a scalar.

    Raises:
        TypeError: If `f` is not a function, or a search cannot trace it.
        ValueError: If the family needs a search and `key` is None.

    Example:
        >>> float(seminorm(lambda z: z[:, 0] - 3, pk.families.Points([0, 1, 4])))
        3.0
    """
    if not callable(f):
        raise TypeError(f"f must be a function from points [n, d] to values [n]; got {type(f).__name__}")
    parts = as_family_parts(family)
    for part in parts:
        # A `Fit` keeps its column names in its `function`.
        check_column_order(part, [f, getattr(f, "function", None)], "family")
    norms = [_compute_part_seminorm(f, as_builtin_family(part), key) for part in parts]
    return cast_to_default(get_array_namespace(norms).stack(norms).max())
