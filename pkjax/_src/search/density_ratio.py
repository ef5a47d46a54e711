"""The family of distributions whose density against a base measure has a bounded Lp norm."""

from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from pkjax._src.core.dataframes import ColumnNames
from pkjax._src.core.precision import get_unit_roundoff, jit_highest_precision, run_in_float64
from pkjax._src.core.pytree import static
from pkjax._src.core.rows import pad_with_copies
from pkjax._src.core.validation import (
    AnyArray,
    as_float_array,
    get_array_namespace,
    is_traced,
    stop_gradient_if_traced,
)
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.operators import BlockPartition
from pkjax._src.linalg.floating_point import safe_divide, safe_sqrt
from pkjax._src.linalg.ridge_selection import find_monotone_root
from pkjax._src.measures import Measure, as_probability, pad_measure
from pkjax._src.search.abstract_family import (
    BuiltinFamily,
    GradientSearch,
    Index,
    Maximizer,
    MultiStartResult,
    Objective,
    Params,
    SearchOptions,
    make_point_mass,
)
from pkjax._src.search.batched_response import EmbeddedPoints, Factorization
from pkjax._src.search.gradient_families import run_gradient_ascent
from pkjax._src.search.upper_bounds import bound_point_responses, build_quadratic_form, minimize_over_ridges

# One value for each point of a `DensityRatio`'s base.
_PointValues = Float[Array, " m"]

_DEFAULT_RATIO_STARTS = 48
_DEFAULT_RATIO_ITERATIONS = 40
_BEST_RESPONSE_OPTIMIZER = optax.with_extra_args_support(optax.sgd(1.0))


def _compute_safe_power(x: Array, exponent: float) -> Array:
    return jnp.where(x > 0, jnp.where(x > 0, x, 1) ** exponent, 0)


def _compute_lp_norm(x: _PointValues, base: _PointValues, p: float) -> Array:
    """Return the norm of non-negative `x` in Lp of the weights `base`."""
    x = jnp.where(base > 0, x, 0)
    scale = jax.lax.stop_gradient(x.max())
    return scale * (base @ _compute_safe_power(safe_divide(x, scale), p)) ** (1 / p)


def _maximize_mean_score(family: "DensityRatio", scores: _PointValues) -> tuple[_PointValues, Array]:
    """Return the weights of the member with the largest mean score, and the score below which they are 0.

    For finite p the density is proportional to `max(scores - threshold, 0) ** (1 / (p - 1))`, where the
    threshold makes its norm equal to `family.bound`.
    """
    base, bound, p = jnp.asarray(family.base.weights), jnp.asarray(family.bound), family.p
    if np.isinf(p):
        order = jnp.argsort(-scores)
        max_weights = bound * base[order]
        remaining = 1 - (max_weights.cumsum() - max_weights)
        weights = jnp.where(remaining > max_weights, max_weights, jnp.where(remaining > 0, remaining, 0))
        return weights[jnp.argsort(order)], jnp.where(remaining > 0, scores[order], jnp.inf).min()
    max_score = jnp.where(base > 0, scores, -jnp.inf).max()
    score_range = max_score - scores.min()
    # A gap is a distance below `max_score`, in units of `score_range`.
    score_gaps = safe_divide(max_score - scores, score_range).clip(0)

    def compute_density(gap: Array, base: Array) -> _PointValues:
        unnormalized = _compute_safe_power(1 - score_gaps / gap, 1 / (p - 1))
        return unnormalized / (base @ unnormalized)

    def compute_slack(density: _PointValues, base: Array, bound: Array) -> Array:
        return jnp.log(bound / _compute_lp_norm(density, base, p))

    constant_base, constant_bound = constants = jax.lax.stop_gradient((base, bound))
    log_limits = jnp.log(jnp.array([1e-12, 1e6], scores.dtype))
    threshold_gap = find_monotone_root(
        lambda gap: compute_slack(compute_density(gap, constant_base), *constants),
        max_score,
        (log_limits[0], log_limits[1]),
    )

    # For large p a point's weight is nearly discontinuous where the threshold crosses its score. So a second
    # root search mixes the densities on both sides of the threshold.
    def mix_densities(odds: Array, base: Array) -> _PointValues:
        offset = get_unit_roundoff(scores) ** (1 / 3)
        narrow, wide = (compute_density(threshold_gap * (1 + sign * offset), base) for sign in (-1, 1))
        return (narrow + odds * wide) / (1 + odds)

    def compute_mixture_slack(odds: Array, base: Array, bound: Array) -> Array:
        return compute_slack(mix_densities(odds, base), base, bound)

    odds = find_monotone_root(
        lambda odds: compute_mixture_slack(odds, *constants), max_score, (-log_limits[1], log_limits[1])
    )
    # A Newton step of length 0 gives the root its implicit derivative.
    slack = compute_mixture_slack(odds, base, bound)
    slack_derivative = jax.grad(compute_mixture_slack)(odds, *constants)
    newton_step = safe_divide(slack - jax.lax.stop_gradient(slack), slack_derivative)
    density = mix_densities(odds - jnp.where(jnp.abs(slack) < 1e-4, newton_step, 0), base)
    # Shrinking the density toward 1 restores the constraint if the root is inexact.
    excess = jax.lax.stop_gradient(_compute_lp_norm(density, base, p) - 1)
    fraction = jnp.where(excess > constant_bound - 1, safe_divide(constant_bound - 1, excess), 1)
    return base * (fraction * density + 1 - fraction), max_score - threshold_gap * score_range


@run_in_float64
@jit_highest_precision
def compute_tilted_weights(family: "DensityRatio", scores: _PointValues) -> _PointValues:
    """Return the weights of the member with the largest mean score."""
    return _maximize_mean_score(family, scores)[0]


def _bound_max_mean(family: "DensityRatio", values: _PointValues, relative_error: float) -> Array:
    """Bound every member's mean of `values` by Hoelder's inequality, which holds for any threshold."""
    threshold = _maximize_mean_score(family, values)[1]
    excess = jnp.maximum(values - threshold, 0)
    dual_norm = _compute_lp_norm(excess, jnp.asarray(family.base.weights), 1 / (1 - 1 / family.p))
    return threshold + family.bound * dual_norm * (1 + relative_error)


def as_exponent(p: Any) -> float:
    if is_traced(p) or not (np.ndim(p) == 0 and np.asarray(p).dtype.kind in "iuf" and p > 1):
        raise ValueError(
            f"p must be one number above 1, not traced; got {p!r}. At p=1 every density has norm 1"
        )
    return float(p)


@final
class DensityRatio(BuiltinFamily):
    """The distributions whose density with respect to `base` has a bounded Lp(base) norm, as in eq. (40).

    Args:
        base: A probability measure on m points.
        bound: The largest norm, M in eq. (40). A scalar of at least 1, which may be traced.
        p: The exponent, above 1. It may be infinite, and may not be traced.

    Raises:
        ValueError: If `bound` or `p` is out of range. A traced `bound` below 1 gives NaN instead.

    Example:
        >>> DensityRatio(pk.Measure([0, 1, 2]), 1.5).p
        2.0
    """

    base: Measure
    bound: Float[AnyArray, ""]
    p: float = static()
    _needs_blocks = True

    def __init__(self, base: Measure, bound: ArrayLike, p: float = 2) -> None:
        bound = as_float_array(bound, "bound")
        if bound.ndim or (not is_traced(bound) and bound < 1):
            raise ValueError(f"bound must be one number, at least 1 (the smallest density norm); got {bound}")
        bound = bound * get_array_namespace(bound).where(bound >= 1, 1, np.nan)
        self._set_fields(base=as_probability(base, "base"), bound=bound, p=as_exponent(p))

    @property
    def column_names(self) -> ColumnNames:
        """The column names of `base`, or None."""
        return self.base.column_names

    @property
    def points(self) -> Float[AnyArray, "m d"]:
        """The points of `base`, shape [m, d]."""
        return self.base.points

    def build_member(self, params: Float[AnyArray, " m"]) -> Measure:
        """Return the member with the largest mean of `params`, which has a score for each point."""
        return self.base._replace(weights=compute_tilted_weights(self, params))

    def _get_points(self) -> Float[AnyArray, "m d"]:
        return self.points

    def _get_default_domain(self) -> Float[AnyArray, "m d"]:
        return self.points

    def _build_search(
        self, blocks: BlockPartition | None, steps: tuple[int, ...] | None
    ) -> "DensityRatioSearch":
        assert blocks is not None
        return DensityRatioSearch(self, blocks)

    def _build_maximizer(self, params: Float[AnyArray, " m"], index: Index) -> Maximizer:
        return Maximizer(self.build_member(params), index)

    def _compute_seminorm(self, values: Float[AnyArray, " m"]) -> Float[AnyArray, ""]:
        signed_values = get_array_namespace(values).stack([values, -values])
        padded = self._replace(base=pad_measure(self.base))
        scores = (pad_with_copies(stop_gradient_if_traced(row), len(padded.points)) for row in signed_values)
        weights = [padded.build_member(row).weights[: len(values)] for row in scores]
        return (get_array_namespace(weights).stack(weights) * signed_values).sum(1).max()


class DensityRatioSearch(GradientSearch):
    """The parameters are a score for each point, and the member is the one with the largest mean score."""

    family: DensityRatio
    blocks: BlockPartition

    @property
    def point_count(self) -> int:
        return len(self.family.points)

    def build_member(self, params: _PointValues) -> Measure:
        return self.family.build_member(params)

    def get_blocks(self) -> BlockPartition:
        return self.blocks

    def build_member_batch(self, params: Float[Array, "B m"]) -> Measure:
        return self.family.base._replace(weights=jax.vmap(self.build_member)(params).weights)

    def sample_param_batch(self, key: Array, count: int) -> Float[Array, "count m"]:
        return jax.random.normal(key, (count, self.point_count))

    def _compute_value_and_scores(self, objective: Objective, member: Measure) -> tuple[Array, _PointValues]:
        """Return the value of `member`, and its witness at the points, scaled to a maximum norm of 1."""
        value, witness = objective.value_and_witness(member)
        witness_values = objective.evaluate_witness(witness, jnp.asarray(self.family.points))
        return value, safe_divide(witness_values, jnp.abs(witness_values).max())

    def _sample_starts(self, objective: Objective, key: Array, count: int) -> Float[Array, "count m"]:
        """Return noisy witnesses of point masses: half with the largest values, and half at random."""
        points = jnp.asarray(self.family.points)
        choice_key, noise_key = jax.random.split(key)
        values = objective.evaluate_point_masses(points)
        order = jnp.argsort(-jnp.where(self.family.base.weights > 0, values, -1))
        indices = jnp.append(
            jnp.resize(order, (count // 2,)),
            jax.random.choice(choice_key, self.point_count, (count - count // 2,)),
        )
        starts = jax.vmap(lambda point: self._compute_value_and_scores(objective, make_point_mass(point))[1])(
            points[indices]
        )
        starts = starts.at[-1].set(values)
        noise_scales = jnp.resize(jnp.array([1e-3, 1e-3, 1]), (count,))[:, None]
        return starts + noise_scales * jax.random.normal(noise_key, starts.shape)

    def maximize_objective(
        self, objective: Objective, options: SearchOptions, key: Array, warm_starts: Params = None
    ) -> MultiStartResult:
        def compute_loss(params: _PointValues) -> tuple[Array, Array]:
            """Its gradient is `params` minus the witness, so a step of size 1 is the best response."""
            member = self.build_member(jax.lax.stop_gradient(params))
            value, scores = self._compute_value_and_scores(objective, member)
            return ((params - scores) ** 2).sum() / 2, value

        starts = self._sample_starts(objective, key, options.start_count or _DEFAULT_RATIO_STARTS)
        return run_gradient_ascent(
            compute_loss,
            starts if warm_starts is None else jnp.vstack([warm_starts, starts]),
            options.optimizer or _BEST_RESPONSE_OPTIMIZER,
            options.get_iteration_count(_DEFAULT_RATIO_ITERATIONS * (1 if options.optimizer is None else 5)),
            options.report_progress,
        )

    def compute_upper_bound(
        self, kernel: Kernel, factorization: Factorization, lower: Array
    ) -> tuple[Array, Float[Array, "1 m"]]:
        """Combine a point-mass bound with spectral ones. docs/methods.md proves them."""
        family, p = self.family, self.family.p
        relative_error = factorization.support.relative_error
        embedded = EmbeddedPoints.from_blocks(self.blocks, kernel, factorization.support)
        point_responses = jnp.where(
            family.base.weights > 0, bound_point_responses(embedded, factorization), 0
        )
        base = self.blocks.gather(family.base.weights)

        def compute_spectral_bound(ridge: Array) -> Array:
            weight_scales = jnp.ones_like(factorization.sqrt_weights)
            form = build_quadratic_form(embedded, factorization, ridge, weight_scales)
            weighted_form = jnp.sqrt(base[..., None] * base[:, None]) * form
            max_eigenvalue = jnp.linalg.eigvalsh(weighted_form).max()
            roundoff = relative_error * jnp.linalg.norm(weighted_form.ravel())
            operator_norm = safe_sqrt(max_eigenvalue + roundoff)
            if p < 2:
                return family.bound * operator_norm ** (2 - 2 / p) * point_responses.max() ** (2 / p - 1)
            l2_bound = family.bound ** (1 / (2 - 2 / p))
            # The density is 1 plus a term with mean 0, whose mean square is at most l2_bound^2 - 1.
            linear_term = (form @ base[..., None])[..., 0]
            sqrt_base = jnp.sqrt(base)
            base_value = (base * linear_term).sum()
            radius = jnp.sqrt(l2_bound**2 - 1 + relative_error)
            linear_norm = jnp.linalg.norm(sqrt_base * (linear_term - base_value)) + roundoff
            centered_bound = base_value + roundoff + 2 * radius * linear_norm + (radius * operator_norm) ** 2
            return jnp.minimum(l2_bound * operator_norm, jnp.sqrt(centered_bound))

        point_mass_bound = _bound_max_mean(family, point_responses, relative_error)
        upper = minimize_over_ridges(
            lambda ridge, _: compute_spectral_bound(ridge)[None],
            point_mass_bound[None],
            lower,
            min_ridge=1e-6,
        )
        return upper * (1 + relative_error), point_responses[None]
