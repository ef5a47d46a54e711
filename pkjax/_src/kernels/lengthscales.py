"""Lengthscale estimates from data or from a kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy.spatial.distance import pdist

from pkjax._src.core.precision import split_float64
from pkjax._src.core.validation import AnyArray, get_array_namespace, is_traced, stop_gradient_if_traced
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.measures import clip_unweighted_rows, make_uniform_weights

_MAX_MEDIAN_POINTS = 2000
# A column is constant to rounding if it deviates by at most this many machine epsilons of its magnitude.
_MAX_FLOAT32_EPSILONS, _MAX_FLOAT64_EPSILONS = 2, 64
# A constant column's lengthscale is at least this fraction of its value, which float32 can resolve.
_MIN_RELATIVE_LENGTHSCALE = 1e-3
# Limits the scaled deviations of zero-weight rows, so that their squares are finite in float32.
_MAX_DEVIATION = 1e9


def compute_median_lengthscale(points: np.ndarray) -> np.ndarray:
    """Return lengthscales [d], proportional to the standard deviations, that make the median distance 1."""
    unique_points = np.unique(points, axis=0)
    stds = compute_weighted_std(unique_points, make_uniform_weights(len(unique_points)))
    is_varying = stds > 0
    defaults = _get_constant_lengthscale(unique_points[0])
    if not is_varying.any():
        return np.asarray(defaults)
    unique_points = np.unique(unique_points[:, is_varying], axis=0) / stds[is_varying]
    median = np.median(pdist(unique_points[:: -(-len(unique_points) // _MAX_MEDIAN_POINTS)]))
    return np.where(is_varying, stds, defaults) * median


def compute_weighted_mean(
    points: Float[AnyArray, "n d"], weights: Float[AnyArray, " n"]
) -> Float[AnyArray, " d"]:
    # An accelerator would round a matrix product to a few digits.
    return (weights[:, None] * points).sum(0) if is_traced(points, weights) else weights @ points


def _get_constant_lengthscale(value: Float[AnyArray, " d"]) -> Float[AnyArray, " d"]:
    xp = get_array_namespace(value)
    return xp.maximum(_MIN_RELATIVE_LENGTHSCALE * xp.abs(value), 1)


def _is_constant(
    origin: Float[AnyArray, " d"], max_deviation: Float[AnyArray, " d"], dtype: np.dtype
) -> Bool[AnyArray, " d"]:
    """Return whether deviations from `origin` of up to `max_deviation` are rounding errors of `dtype`."""
    magnitude = get_array_namespace(origin).abs(origin)
    epsilon = float(jnp.finfo(dtype).eps)
    tolerance = (_MAX_FLOAT64_EPSILONS if dtype == np.float64 else _MAX_FLOAT32_EPSILONS) * epsilon
    # Integers differ exactly, up to the magnitude at which `dtype` rounds them too.
    is_integer = (max_deviation >= 1) & (epsilon * magnitude <= 2)
    return (max_deviation <= tolerance * magnitude) & ~is_integer


def _is_one_value_in_two_precisions(points: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Flag columns that hold only a non-integer and its float32 rounding, as in concatenated data."""
    with np.errstate(over="ignore"):
        is_match = (low.astype(np.float32) == high) | (high.astype(np.float32) == low)
    is_match &= (low % 1 > 0) & (high % 1 > 0)
    return is_match & ((points == low) | (points == high)).all(0) if is_match.any() else is_match


def _get_max_weight_row(
    points: Float[AnyArray, "n d"], weights: Float[AnyArray, " n"]
) -> Float[AnyArray, " d"]:
    return get_array_namespace(points, weights).asarray(points)[weights.argmax()]


def _center_on_max_weight_row(
    points: Float[AnyArray, "n d"], weights: Float[AnyArray, " n"]
) -> tuple[Float[AnyArray, "n d"], Float[AnyArray, " d"]]:
    """Return the deviations from the row of maximum weight, and their maximum over positive-weight rows.

    Subtracting first preserves the digits of timestamps, whatever the precision of `weights`.
    """
    if is_traced(points, weights):
        parts = map(jnp.asarray, jax.tree.leaves(split_float64(points)))
        shifted = functools.reduce(
            jnp.add, (part - stop_gradient_if_traced(part[weights.argmax()]) for part in parts)
        )
        return shifted, stop_gradient_if_traced(jnp.where(weights[:, None] > 0, abs(shifted), 0).max(0))
    # NumPy reduces contiguous columns several times as fast.
    points = np.asfortranarray(clip_unweighted_rows(points, weights))
    origin, low, high = _get_max_weight_row(points, weights), points.min(0), points.max(0)
    max_deviation = np.maximum(high - origin, origin - low)
    return points - origin, np.where(_is_one_value_in_two_precisions(points, low, high), 0, max_deviation)


def compute_weighted_std(
    points: Float[AnyArray, "n d"], weights: Float[AnyArray, " n"]
) -> Float[AnyArray, " d"]:
    """Return each column's weighted standard deviation, or 0 if it is constant up to rounding."""
    xp = get_array_namespace(points, weights)
    shifted, max_deviation = _center_on_max_weight_row(points, weights)
    dtype = np.promote_types(points.dtype, np.float32)
    is_varying = ~_is_constant(_get_max_weight_row(points, weights), max_deviation, dtype)
    # In these units the squares neither overflow nor underflow.
    scaled = (shifted / xp.where(is_varying, max_deviation, xp.inf)).clip(-_MAX_DEVIATION, _MAX_DEVIATION)
    variance = compute_weighted_mean((scaled - compute_weighted_mean(scaled, weights)) ** 2, weights)
    return xp.sqrt(xp.where(is_varying, variance, 1)) * max_deviation * is_varying


def compute_std_lengthscale(
    points: Float[AnyArray, "n d"], weights: Float[AnyArray, " n"]
) -> Float[AnyArray, " d"]:
    """Return lengthscales that put two random points about 0.7 apart. Unlike a median, it is traceable."""
    stds = compute_weighted_std(points, weights)
    xp = get_array_namespace(stds)
    is_varying = stds > 0
    default = _get_constant_lengthscale(stop_gradient_if_traced(_get_max_weight_row(points, weights)))
    return xp.where(is_varying, 2 * xp.sqrt(is_varying.sum().astype(stds.dtype)) * stds, default)


def estimate_correlation_length(
    kernel: Kernel, points: Points, widths: Float[Array, " d"]
) -> Float[Array, " d"]:
    """Estimate the offset in each column, at most `widths / 2`, at which the correlation falls to 0.6."""
    offsets = jnp.where(widths > 0, widths, 1) * 0.5 ** jnp.arange(1, 17, dtype=widths.dtype)[:, None]

    def count_halvings(direction: Array) -> Array:
        def compute_correlations(point: AnyArray) -> Array:
            shifted = point + offsets * direction
            diagonal_sums = kernel.diagonal(point[None]) + kernel.diagonal(shifted)
            return 2 * kernel.block(point[None], shifted)[0] / diagonal_sums

        return (jnp.nanmean(jax.vmap(compute_correlations)(points), 0) < 0.6).sum()

    halving_counts = jax.lax.map(count_halvings, jnp.eye(len(widths), dtype=widths.dtype))
    return offsets[0] * 0.5**halving_counts
