"""Guarded scalar operations, accurate sums, and bounds on rounding error."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pkjax._src.core.precision import get_unit_roundoff
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.validation import AnyArray, is_traced

# Up to this many columns, kernels compute distances from differences, and above it from a matrix product.
MAX_DIFFERENCE_COLUMNS = 12


def safe_sqrt(x: Array) -> Array:
    """Return sqrt(max(x, 0)), with derivative 0 rather than infinity at 0. NaN propagates."""
    is_nonpositive = x <= 0
    return jnp.where(is_nonpositive, 0, jnp.sqrt(jnp.where(is_nonpositive, 1, x)))


def safe_divide(x: Array | float, y: Array) -> Array:
    """Return x / y, or 0 where y is 0."""
    is_zero = y == 0
    return jnp.where(is_zero, 0, x / jnp.where(is_zero, 1, y))


@jax.custom_jvp
def sum_jointly(*terms: Array) -> tuple[Array, ...]:
    """Sum each array over its last axis: in float64, in one XLA fusion, where `jnp.sum` takes three each.

    The arrays broadcast together. Only forward-mode derivatives are defined.
    """
    if any(term.dtype != np.float64 for term in terms):
        # The joint reduction adds in sequence, which loses two digits in float32 on a few thousand terms.
        return tuple(term.sum(-1) for term in jnp.broadcast_arrays(*terms))
    if len(terms) == 1:
        # XLA rewrites a reduction as a tree if only one of its results is used.
        return (jnp.add(*sum_jointly(terms[0], jnp.zeros_like(terms[0]))),)
    terms = tuple(jnp.broadcast_arrays(*terms))
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    return jax.lax.reduce(terms, zeros, lambda x, y: tuple(map(jax.lax.add, x, y)), [terms[0].ndim - 1])


@sum_jointly.defjvp
def _sum_with_tangents(terms: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    sums = sum_jointly(*terms, *tangents)
    return sums[: len(terms)], sums[len(terms) :]


def compute_first_quadrant_angle(cosine: Array, sine: Array) -> Array:
    """Return the angle of a point on the unit circle, by a series: XLA doesn't vectorize CPU `arctan2`."""
    # tan(angle / 2 - pi / 8), whose magnitude is at most 0.42.
    tan_pi_over_8 = 2**0.5 - 1
    tangent = (sine - tan_pi_over_8 * (1 + cosine)) / (1 + cosine + tan_pi_over_8 * sine)
    square = tangent**2
    series = jnp.zeros_like(tangent)
    for k in reversed(range(jnp.finfo(tangent.dtype).nmant * 2 // 5 + 1)):
        series = 1 / (2 * k + 1) - square * series
    return np.pi / 4 + 2 * tangent * series


def round_to_grid(x: Array, bit_count: int) -> Array:
    """Round x to a grid on which its absolute values sum to at most about 2^bit_count steps."""
    total = sum_jointly(jnp.abs(jax.lax.stop_gradient(x)))[0][..., None]
    # The bits of infinity mask the exponent, which leaves a power of two.
    integer_dtype = f"int{jnp.finfo(x.dtype).bits}"
    power_of_two = (total.view(integer_dtype) & np.array(np.inf, x.dtype).view(integer_dtype)).view(x.dtype)
    step = jnp.maximum(power_of_two * 2.0 ** (1 - bit_count), jnp.finfo(x.dtype).tiny)
    return jnp.round(x / step) * step


def sum_compensated(x: Float[Array, "*batch n"]) -> Float[Array, "*batch"]:
    """Sum the last axis with an error independent of n: a coarse part exactly, plus a small remainder."""
    coarse = round_to_grid(x, jnp.finfo(x.dtype).nmant)
    return jnp.add(*sum_jointly(coarse, x - coarse))


def sum_segments(
    x: Float[AnyArray, " n"], segment_ids: Int[AnyArray, " n"], segment_count: int
) -> Float[Any, " segment_count"]:
    """Apply `jax.ops.segment_sum`, or its NumPy equivalent if the arrays are concrete."""
    return (
        jax.ops.segment_sum(x, segment_ids, segment_count)
        if is_traced(x, segment_ids)
        else np.bincount(segment_ids, x, segment_count)
    )


def bound_rounding_error(template: AnyArray, term_count: int, column_count: int) -> float:
    """Bound the relative error of a sum, in any order, of `term_count` kernel values.

    The points have `column_count` columns, and the arithmetic has the dtype of `template`.
    """
    # Distances from a matrix product may lose four bits.
    roundings_per_column = 1 if column_count <= MAX_DIFFERENCE_COLUMNS else 32
    return (term_count + 16 + column_count * roundings_per_column) * get_unit_roundoff(template)


def estimate_statistical_error(template: AnyArray, term_count: int, column_count: int) -> float:
    """Estimate `bound_rounding_error` for independent roundings, for devices that have no float64."""
    return (4 + math.sqrt(term_count) / 4 + math.sqrt(column_count)) * get_unit_roundoff(template)


class RoundingErrors(Pytree):
    """Relative errors of the inputs of `certify_candidate`."""

    # Of the weights of rho and nu, where those were computed by summing.
    weight_error: Float[Any, ""] | float
    # Of each entry of K x, relative to sqrt(k(z, z)) sum_i |x_i| sqrt(k(z_i, z_i)).
    product_error: float = static()
    # Of a sum over nu's points, relative to the sum of its terms' absolute values.
    sum_error: float = static()
    # 1 if the errors of different entries may accumulate, and 2 if they are modelled as independent.
    error_norm_order: int = static(default=1)
    # Whether K is applied as F F', which makes a small norm accurate.
    is_factored: bool = static(default=False)
