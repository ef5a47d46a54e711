"""Select the tightest regret bound whose assumptions the data does not refute."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from pkjax._src.core.pytree import Pytree
from pkjax._src.core.rows import pad_queries
from pkjax._src.core.validation import AnyArray, as_confidence_level, as_float_array, check_concrete
from pkjax._src.kernels.base import Kernel, describe_assumed_peak
from pkjax._src.kernels.gram import compute_max_point_norm
from pkjax._src.kernels.operators import partition_points
from pkjax._src.learning.confidence_sets import (
    FALSE_REFUTATION_RATE,
    ROUNDING_TOLERANCE,
    RewardSamples,
    RidgeRewardEstimator,
    compute_ridge_regret_bounds,
)
from pkjax._src.learning.q_function import GreedyPolicy
from pkjax._src.mdp.policies import TablePolicy
from pkjax._src.regression.fit import as_radius
from pkjax._src.solvers.ridge_solvers import MAX_SPECTRAL_POINTS


class RegretBound(float):
    """A `float` that bounds the optimal return minus the policy's return.

    Attributes:
        level: The probability with which the bound holds, given `assumptions`.
        method: The confidence set that gave the bound: "intervals", "ellipsoid" or "trivial".
        assumptions: The conditions of the bound, as sentences.
        trivial: The bound that the assumptions imply without data. If the data refutes them, it equals
            `value`.

    Example:
        >>> arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 0.9]])
        >>> design = pk.Measure(arms.points)
        >>> result = pk.fitted_reward(arms, samples=400, key=jax.random.key(0), design=design)
        >>> bound = result.regret_bound(0.9)
        >>> bool(0 <= bound < 0.9), bound.level
        (True, 0.9)
    """

    level: float
    method: str
    assumptions: tuple[str, ...]
    trivial: float

    def __new__(
        cls, value: float, level: float, method: str, assumptions: tuple[str, ...], trivial: float
    ) -> "RegretBound":
        bound = super().__new__(cls, value)
        vars(bound).update(level=level, method=method, assumptions=assumptions, trivial=trivial)
        return bound

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.value, self.level, self.method, self.assumptions, self.trivial

    @property
    def value(self) -> float:
        """The bound as a plain `float`."""
        return float(self)

    def __repr__(self) -> str:
        return (
            f"RegretBound({self.value:.6g}, level={self.level:g}, method={self.method!r}, "
            f"assumptions={self.assumptions})"
        )


class RegretStatistics(Pytree):
    """The statistics of a learning run that its regret bound needs."""

    _: dataclasses.KW_ONLY
    # The `radius` argument of the run. None for "auto".
    radii: Float[AnyArray, " *H"] | None
    # The observed minimum and maximum reward, as opposed to the assumed range that `regret_bound` takes.
    reward_range: Float[AnyArray, " 2"]
    # The maximum of sqrt(k(z, z)) over the design.
    max_feature_norm: Float[AnyArray, ""]
    reward_samples: RewardSamples | None
    # The result of `bound_extreme_means`, if the rewards were on the host. Used without `reward_samples`.
    extreme_means: Float[np.ndarray, " 2"] | None = None


class _RewardAssumption(NamedTuple):
    """Statements, and the limits on each step's mean rewards that they imply."""

    statements: tuple[str, ...]
    low: Float[np.ndarray, " H"]
    high: Float[np.ndarray, " H"]

    def compute_trivial_bound(self) -> float:
        # The reward after termination is 0.
        return float((self.high.clip(min=0) - self.low.clip(max=0)).sum())

    def is_refuted(self, statistics: RegretStatistics) -> bool:
        if statistics.reward_samples is not None:
            lower, upper = statistics.reward_samples.compute_intervals(FALSE_REFUTATION_RATE)
            low, high = self.low[: len(lower), None], self.high[: len(lower), None]
            return bool(((upper < low) | (lower > high)).any())
        means = (
            np.flip(statistics.reward_range) if statistics.extreme_means is None else statistics.extreme_means
        )
        tolerance = ROUNDING_TOLERANCE * np.abs(statistics.reward_range).max()
        return bool(means[0] < self.low.min() - tolerance or means[1] > self.high.max() + tolerance)


def _describe_radii(subject: str, radii: Float[np.ndarray, " H"]) -> str:
    limit = f"its radius, from {radii.min():.6g} to {radii.max():.6g}" if np.ptp(radii) else f"{radii[0]:.6g}"
    return f"{subject} at each step has an RKHS norm of at most {limit}"


def _assume_range(statement: str, low: float, high: float, horizon: int) -> _RewardAssumption:
    statement = f"{statement} [{low:g}, {high:g}]"
    return _RewardAssumption((statement,), np.full(horizon, low), np.full(horizon, high))


def _assume_unbounded(reason: str, horizon: int) -> _RewardAssumption:
    return _assume_range(f"{reason}, so mean rewards lie in", -math.inf, math.inf, horizon)


def _assume_stated_range(reward_range: ArrayLike, horizon: int) -> _RewardAssumption:
    limits = as_float_array(reward_range, "reward_range")
    if limits.shape != (2,) or limits[0] > limits[1]:
        raise ValueError(f"reward_range must be a pair (minimum, maximum); got {reward_range!s}")
    return _assume_range("mean rewards lie in", float(limits[0]), float(limits[1]), horizon)


def _assume_norms(
    statement: str, norms: Float[np.ndarray, " H"], statistics: RegretStatistics, max_feature_norm: float
) -> _RewardAssumption:
    """Use `|r_h(z)| <= norms[h] * max_feature_norm`."""
    diagonal = f"{describe_assumed_peak(max_feature_norm**2)}, its greatest value on the design"
    statements = (statement, diagonal) if statistics.reward_samples is None else (statement,)
    return _RewardAssumption(statements, -norms * max_feature_norm, norms * max_feature_norm)


def _assume_observed_range(
    statistics: RegretStatistics, horizon: int, failure_probability: float
) -> _RewardAssumption:
    """Bound the mean rewards from the data alone. The range is infinite if the data does not bound them."""
    if (samples := statistics.reward_samples) is not None:
        if unsampled_count := samples.unsampled_count:
            return _assume_unbounded(f"{unsampled_count} reachable pair(s) were never sampled", horizon)
        if samples.has_all_steps:
            lower, upper = samples.compute_intervals(failure_probability)
            reachable = samples.mask_reachable()
            low, high = lower[reachable].min(), upper[reachable].max()
            assumption = _assume_range("the samples imply that mean rewards lie in", low, high, horizon)
            return assumption._replace(statements=(*assumption.statements, samples.describe_model()))
        if samples.mdp.get_rewards().ndim == 3:
            return _assume_unbounded("only step 0 was sampled", horizon)
    low, high = np.asarray(statistics.reward_range, np.float64).tolist()
    if low == high == 0:
        return _assume_unbounded("every observed reward was 0", horizon)
    return _assume_range("mean rewards lie in the observed range,", low, high, horizon)


def _build_ridge_estimator(samples: RewardSamples | None, kernel: Kernel) -> RidgeRewardEstimator | None:
    """Return None unless every step was sampled and the Gram matrix is small enough to factorize."""
    if samples is None or not samples.has_all_steps:
        return None
    blocks = partition_points(kernel, [samples.mdp.points], padded=False)[0]
    is_small = blocks.indices.size * blocks.indices.shape[1] <= MAX_SPECTRAL_POINTS**2
    return RidgeRewardEstimator(samples, kernel, blocks) if is_small else None


def _compute_max_norm(
    statistics: RegretStatistics, kernel: Kernel, estimator: RidgeRewardEstimator | None
) -> float:
    """Return the maximum of sqrt(k(z, z)) over all pairs of a finite MDP, and otherwise over the design."""
    if estimator is not None:
        return math.sqrt(estimator.max_diagonal)
    if statistics.reward_samples is None:
        return float(statistics.max_feature_norm)
    return float(compute_max_point_norm(kernel, *pad_queries(statistics.reward_samples.mdp.points)))


def _bound_without_assumptions(
    statistics: RegretStatistics, refuted: list[_RewardAssumption], horizon: int, level: float
) -> RegretBound:
    observed = _assume_observed_range(statistics, horizon, 1 - level)
    # Including the refuted assumptions' bounds keeps `level` valid if a refutation is a false positive.
    value = max(assumption.compute_trivial_bound() for assumption in (observed, *refuted))
    reasons = [f"the data refutes that {assumption.statements[0]}" for assumption in refuted]
    reasons = reasons or ['the radius was "auto", so no norm is assumed; state radius= or reward_range=']
    statements = (*observed.statements, *reasons)
    return RegretBound(value, level=level, method="trivial", assumptions=statements, trivial=value)


def compute_regret_bound(
    statistics: RegretStatistics,
    kernel: Kernel,
    policy: GreedyPolicy | TablePolicy,
    horizon: int,
    *,
    level: float,
    radius: ArrayLike | None,
    reward_range: ArrayLike | None,
    is_fitted_q: bool,
) -> RegretBound:
    """Return the smallest bound under the stated assumptions, or else under an estimated radius or range."""
    check_concrete("the result", statistics, policy)
    level = as_confidence_level(level)
    samples = statistics.reward_samples
    assumptions = [] if reward_range is None else [_assume_stated_range(reward_range, horizon)]
    stated = statistics.radii if radius is None else as_radius(radius, horizon, "step")
    # An array given to fitted_q bounds each step's Q. A scalar is eq. (30)'s B, which bounds the rewards.
    is_q_radius = is_fitted_q and radius is None and stated is not None and stated.ndim == 1
    radii = None if stated is None else np.broadcast_to(np.asarray(stated, np.float64), horizon)
    # The samples do not bound the reward of an unsampled pair.
    is_estimated = radii is None and not assumptions and samples is not None and not samples.unsampled_count
    has_reward_radius = is_estimated or (radii is not None and not is_q_radius)
    estimator = _build_ridge_estimator(samples, kernel) if has_reward_radius else None

    if estimator is not None and is_estimated:
        radii = np.full(horizon, estimator.estimate_radius())
    if radii is not None:
        statement = _describe_radii("the optimal Q" if is_q_radius else "the reward", radii)
        if is_estimated:
            statement += ', a radius estimated from the data because it was "auto"'
        # r_h is Q_h minus a discounted mean of the maxima of Q_(h+1).
        norms = radii + np.append(radii[1:], 0) if is_q_radius else radii
        max_norm = _compute_max_norm(statistics, kernel, estimator)
        assumptions.append(_assume_norms(statement, norms, statistics, max_norm))

    refutations = [assumption.is_refuted(statistics) for assumption in assumptions]
    if estimator is not None and radii is not None:
        refutations[-1] |= estimator.is_radius_refuted(radii)
    valid = [assumption for assumption, refuted in zip(assumptions, refutations, strict=True) if not refuted]
    if not valid:
        return _bound_without_assumptions(statistics, assumptions, horizon, level)

    # Each candidate is `(value, method, statements)`.
    trivial = min(
        (assumption.compute_trivial_bound(), "trivial", assumption.statements) for assumption in valid
    )
    candidates = [trivial]
    if samples is not None and samples.has_all_steps and not any(refutations):
        assert isinstance(policy, TablePolicy)
        if estimator is not None and radii is not None:
            required = assumptions[-1:]
            bounds = compute_ridge_regret_bounds(
                estimator, policy.table, radii, 1 - level, is_radius_estimated=is_estimated
            )
        else:
            required = valid
            low = np.max([assumption.low for assumption in valid], 0)
            high = np.min([assumption.high for assumption in valid], 0)
            bounds = {"intervals": samples.bound_regret(policy.table, low, high, 1 - level)}
        statements = (
            *(text for assumption in required for text in assumption.statements),
            samples.describe_model(),
        )
        candidates += [(value, method, statements) for method, value in bounds.items()]
    value, method, statements = min(candidates, key=lambda candidate: candidate[0])
    return RegretBound(value, level=level, method=method, assumptions=statements, trivial=trivial[0])
