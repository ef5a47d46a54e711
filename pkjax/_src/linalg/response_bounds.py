"""Certified bounds on the response from any candidate function.

rho is a sum of two measures: one with weights `matched` on nu's points, and an unmatched remainder. A
candidate is f = unmatched_coefficient * (the remainder's embedding) + sum_i coefficients_i k(z_i, .), where
z_i are nu's points. Leading axes are batches. docs/precision.md derives the allowances for rounding.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pkjax._src.linalg.floating_point import RoundingErrors, safe_divide, safe_sqrt, sum_jointly

_PointValues = Float[Array, "*batch n"]
_BatchScalars = Float[Array, "*batch"]


class MeasureSummary(NamedTuple):
    """The quantities of rho and nu that the bounds depend on."""

    # sqrt(k(z, z)) at nu's points, and the square roots of nu's weights.
    point_norms: Float[Array, " n"]
    sqrt_weights: Float[Array, " n"]
    matched_weights: _PointValues | float
    # Two norms of the remainder's weights times sqrt(k(z, z)): of order 1, and of `error_norm_order`.
    unmatched_l1_norm: _BatchScalars
    unmatched_error_norm: _BatchScalars
    # The same l1 norm for all of rho, before any weights were summed.
    rho_l1_norm: _BatchScalars


class CandidateFunction(NamedTuple):
    """The function f, by its coefficients and its computed values."""

    unmatched_coefficient: _BatchScalars | np.ndarray | float
    coefficients: _PointValues
    # The floating-point values of f at nu's points, and of its mean under the remainder.
    values: _PointValues
    unmatched_mean: _BatchScalars


class ResponseBounds(NamedTuple):
    """Bounds on the response and on the quantities that they derive from, valid despite rounding."""

    # An upper bound on the RKHS norm |f|, and a lower bound on rho(f).
    norm: _BatchScalars
    mean: _BatchScalars
    # value_error * sqrt(k(z, z)) bounds the error of each entry of `CandidateFunction.values`.
    value_error: _BatchScalars
    # scale * f has norm at most 1 and norm under nu at most eps, so its mean `lower` is at most the response.
    scale: _BatchScalars
    lower: _BatchScalars
    # If `unmatched_coefficient` is 1, f is the embedding of rho - g nu for g = (matched - coefficients) / w.
    # These are then upper bounds on the two terms of eq. (38), MMD(rho, g nu) and eps |g|_nu.
    mmd: _BatchScalars
    penalty: _BatchScalars

    @property
    def upper(self) -> _BatchScalars:
        return self.mmd + self.penalty


def certify_candidate(
    f: CandidateFunction, measures: MeasureSummary, eps: Array | float, rounding: RoundingErrors
) -> ResponseBounds:
    """Bound the response at `eps` from below by scaling `f` to feasibility, and from above by eq. (38).

    `measures` summarizes rho and nu, and `rounding` gives the relative errors of the computed inputs.
    """
    point_norms, sqrt_weights, matched, unmatched_l1_norm, unmatched_error_norm, rho_l1_norm = measures
    order = rounding.error_norm_order
    unmatched_magnitude = jnp.abs(f.unmatched_coefficient)
    term_norms = jnp.abs(f.coefficients) * point_norms
    matched_term_norms = jnp.abs(matched) * point_norms
    norm_terms = f.coefficients * f.values
    mean_terms = matched * f.values
    weighted_values = sqrt_weights * f.values
    # Infinite if g would have to be nonzero where nu has weight 0.
    weighted_g = jnp.where(matched == f.coefficients, 0, (matched - f.coefficients) / sqrt_weights)
    sums = sum_jointly(
        *(term_norms, norm_terms, jnp.abs(norm_terms), mean_terms, jnp.abs(mean_terms)),
        *(weighted_values**2, (sqrt_weights * point_norms) ** 2, weighted_g**2),
        *(
            x**order
            for x in (term_norms, matched_term_norms, jnp.abs(weighted_values) * sqrt_weights * point_norms)
        ),
    )
    l1_norm, squared_norm, norm_magnitude, mean, mean_magnitude, nu_square, trace, g_square = sums[:8]
    error_norm, matched_error_norm, nu_error_norm = (total ** (1 / order) for total in sums[8:])

    value_error = rounding.product_error * (l1_norm + unmatched_magnitude * unmatched_l1_norm)
    squared_norm += f.unmatched_coefficient * f.unmatched_mean
    if rounding.is_factored:
        squared_norm += 3 * value_error * (safe_sqrt(squared_norm) + 3 * value_error)
    else:
        squared_norm += value_error * (error_norm + unmatched_magnitude * unmatched_error_norm)
    # The slack covers the sums of positive terms, nu's weights and the last few scalar steps.
    slack = 1 + rounding.sum_error + rounding.weight_error
    norm = safe_sqrt(squared_norm + rounding.sum_error * norm_magnitude) * slack
    # |f + e|^2 = |f|^2 + 2 <f, e> + |e|^2.
    nu_norm = jnp.sqrt(nu_square + 2 * value_error * nu_error_norm + value_error**2 * trace) * slack
    # The response is a norm of rho, at most that of its embedding, which bounds the effect of weight errors.
    rho_error = rounding.weight_error * rho_l1_norm
    mean += f.unmatched_mean - value_error * (matched_error_norm + unmatched_error_norm)
    mean -= rounding.sum_error * mean_magnitude + rho_error * norm
    scale = safe_divide(1 / slack, jnp.maximum(norm, nu_norm / eps))
    penalty = eps * jnp.sqrt(g_square) * slack
    return ResponseBounds(
        norm=norm,
        mean=mean,
        value_error=value_error,
        scale=scale,
        lower=scale * jnp.maximum(mean, 0),
        mmd=norm + rho_error,
        penalty=penalty,
    )
