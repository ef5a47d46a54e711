"""The minimax lower bounds of Theorems 1 and 2, and the hard instances that prove them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy
from jaxtyping import Array, Float

from pkjax._src.core.pytree import Pytree, format_array, static
from pkjax._src.core.validation import as_float_array, as_key, as_positive, as_positive_int, check_concrete
from pkjax._src.design.complexity import Complexity
from pkjax._src.design.design_spaces import Access
from pkjax._src.kernels.base import KernelLike, describe_assumed_peak
from pkjax._src.learning.adaptive_sampling import Sampler
from pkjax._src.learning.default_kernels import is_index_encoding
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.oracle import Oracle
from pkjax._src.theory.family_complexity import (
    FamilyComplexity,
    MDPFamily,
    compute_eps,
    compute_query_distribution,
    compute_weighted_worst_case,
    convert_to_sampler,
    create_zero_reward_oracle,
    validate_members,
)
from pkjax._src.theory.samplers import FixedDesign

# The probability that `Trials.consistent` is False for an estimator that follows the plan.
_FALSE_POSITIVE_RATE = 1e-3


class Trials(Pytree):
    """An estimator's errors on a hard pair, as `HardPair.test` returns them.

    Attributes:
        errors: The errors in the optimal return, shape `[2, trials]`: on the null, then on the alternative.
        threshold: An absolute error of at least this size is a failure.
        least_failure: The theorem's lower bound on the failure probability, for one of the two MDPs.
        proved: False if `least_failure` uses an estimate of the plan's distribution, or if a file did not
            record it.

    Example:
        >>> arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 0.9]])
        >>> plan, key = pk.Measure(arms.points), jax.random.key(0)
        >>> pair = pk.theory.hard_pair(arms, plan, kernel=pk.kernels.Delta(), n=100, key=key)
        >>> outcome = pair.test(lambda log, key: 0.0, key=jax.random.key(0), trials=5)
        >>> outcome.failures.tolist()
        [0.0, 1.0]
    """

    _: dataclasses.KW_ONLY
    errors: Float[np.ndarray, "2 trials"]
    threshold: np.float64
    least_failure: np.float64
    proved: bool = static(default=False)

    @property
    def failures(self) -> Float[np.ndarray, "2"]:
        """For each MDP, the fraction of trials with an absolute error of at least `threshold`."""
        return (abs(self.errors) >= self.threshold).mean(1)

    @property
    def consistent(self) -> bool:
        """False if failures are so rare that the estimator must have used more than the plan's data."""
        failure_count = round(self.failures.mean() * self.errors.size)
        p_value = scipy.stats.binom.cdf(failure_count, self.errors.size, self.least_failure)
        return bool(p_value > _FALSE_POSITIVE_RATE)

    def __repr__(self) -> str:
        fields = f"failures={format_array(self.failures)}, least_failure={format_array(self.least_failure)}"
        return f"Trials({fields}, consistent={self.consistent}{'' if self.proved else ', proved=False'})"


class HardPair(Pytree):
    """Two MDPs that differ in one step's reward, and that `n` queries of a plan can't reliably distinguish.

    Attributes:
        null: The MDP whose rewards are 0.
        alternative: The MDP whose reward at `step` is the plan's worst perturbation.
        step: The step at which the rewards differ.
        gap: The optimal return of `alternative`.
        divergence: An upper bound on the KL divergence between the plan's observations of the two.
        proved: If False, `divergence` is an estimate.
        member: The index, in the family, of the MDP whose transitions both have.
        plan: The sampler that makes the queries.
        n: The total number of queries.
        noise: The standard deviation of the reward noise.

    Example:
        >>> arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 0.9]])
        >>> plan, key = pk.Measure(arms.points), jax.random.key(0)
        >>> pair = pk.theory.hard_pair(arms, plan, kernel=pk.kernels.Delta(), n=100, key=key)
        >>> float(pair.null.optimal_value()), bool(pair.alternative.optimal_value() > 0)
        (0.0, True)
    """

    _: dataclasses.KW_ONLY
    null: FiniteMDP
    alternative: FiniteMDP
    step: np.integer
    gap: np.float64
    divergence: np.float64
    proved: bool = static()
    member: np.integer
    plan: Sampler
    n: int = static()
    noise: np.float64

    @property
    def threshold(self) -> np.float64:
        """The smallest absolute error that counts as a failure, `gap / 3`."""
        return self.gap / 3

    @property
    def least_failure(self) -> np.float64:
        """A lower bound, at least 1/4, on any estimator's failure probability for one of the two MDPs."""
        return (1 - np.sqrt(self.divergence / 2)) / 2

    def _sample_log(self, mdp: FiniteMDP, oracle: Oracle) -> Transitions:
        steps, states, actions, next_states, done = self.plan.collect_history(oracle, self.n, answered=True)
        reward_noise = self.noise * oracle.make_rng().normal(size=self.n)
        rewards = mdp.get_rewards()[steps, states, actions] + reward_noise
        columns = mdp.features[states], actions, rewards, mdp.features[next_states], done
        state_count = mdp.shape[0] if is_index_encoding(mdp.features) else None
        # These are independent queries at known steps, so the constructor must not infer episodes from them.
        log = Transitions(*columns, action_space=mdp.shape[1], states=state_count)
        return log._replace(steps=np.asarray(steps, np.int32))

    def _validate_estimate(self, estimate: Any) -> float:
        if getattr(estimate, "queries", 0) > self.n:
            raise ValueError(
                f"the estimator made {estimate.queries:,} queries, but the pair is for n={self.n:,} in "
                "total; give it samples = n // horizon"
            )
        value = as_float_array(getattr(estimate, "value", estimate), "the estimator's result")
        if value.size != 1:
            raise ValueError(
                f"the estimator must return one number, the optimal return; got shape {value.shape}"
            )
        return value.item()

    def test(
        self,
        estimator: Callable[[Any, Array], Any],
        *,
        key: Array,
        trials: int = 200,
        simulator: bool = False,
    ) -> Trials:
        """Measure an estimator's errors in the optimal return, on each of the two MDPs.

        Args:
            estimator: A function `estimator(source, key)` that returns a number, or a result with a `value`.
                `source` is a `Transitions` of `n` queries made by the plan.
            key: A JAX random key.
            trials: The number of runs on each MDP.
            simulator: If True, `source` is the MDP's simulator, and the theorem holds only if the estimator
                follows the plan.

        Returns:
            The errors of all runs.

        Raises:
            ValueError: If the estimator reports more than `n` queries, or does not return one number.
        """
        if not callable(estimator):
            raise TypeError(f"estimator must be a function estimator(source, key); got {estimator!r}")
        log_key, key = jax.random.split(as_key(key))
        trial_keys = jax.random.split(key, (2, as_positive_int(trials, "trials")))
        oracle = create_zero_reward_oracle(self.null, log_key)
        errors = np.zeros(trial_keys.shape)
        for i, (mdp, optimal_return) in enumerate([(self.null, np.float64(0)), (self.alternative, self.gap)]):
            mdp_simulator = mdp.simulator(float(self.noise)) if simulator else None
            for j, trial_key in enumerate(trial_keys[i]):
                estimate = estimator(mdp_simulator or self._sample_log(mdp, oracle), trial_key)
                errors[i, j] = self._validate_estimate(estimate) - optimal_return
        return Trials(
            errors=errors, threshold=self.threshold, least_failure=self.least_failure, proved=self.proved
        )

    def __repr__(self) -> str:
        return (
            f"HardPair(gap={format_array(self.gap)}, step={self.step}, "
            f"least_failure={format_array(self.least_failure)}, n={self.n}"
            f"{'' if self.proved else ', proved=False'})"
        )


def hard_pair(
    mdps: MDPFamily,
    plan: Sampler | FixedDesign,
    *,
    kernel: KernelLike,
    n: int,
    key: Array,
    radius: float = 1.0,
    noise: float = 1.0,
    runs: int = 50,
) -> HardPair:
    """Build the pair of MDPs in the proof of Theorem 1, for one MDP, or of Theorem 2, for a list of them.

    Args:
        mdps: One `FiniteMDP`, or up to 64 with the same states, features, actions and horizon.
        plan: A sampler, or a design as `FixedSampler` takes it.
        kernel: A kernel on state-action pairs.
        n: The total number of queries that `plan` makes.
        key: A JAX random key.
        radius: The largest norm of a step's reward.
        noise: The standard deviation of the Gaussian reward noise.
        runs: The runs on each member from which an `AdaptiveSampler`'s distribution is estimated.

    Returns:
        The two MDPs, with a lower bound on any estimator's failure probability.

    Raises:
        ValueError: If the members are incompatible, or `n` differs from the sampler's own `n`.

    Example:
        >>> arms, key = pk.FiniteMDP([[[1.0]] * 4], [1.0], 1), jax.random.key(0)
        >>> pair = hard_pair(arms, pk.Measure(arms.points), kernel=pk.kernels.Delta(), n=100, key=key)
        >>> pair.test(lambda log, key: 0.0, key=key, trials=5).failures
        array([0., 1.])
    """
    members = validate_members(mdps)
    sampler = convert_to_sampler(plan)
    eps = compute_eps(n, radius, noise)
    sampler_key, search_key = jax.random.split(as_key(key))
    distributions = [compute_query_distribution(sampler, mdp, n, sampler_key, runs) for mdp in members]
    worst_cases = [
        compute_weighted_worst_case(mdp, distribution.upper, kernel, eps, search_key)
        for mdp, distribution in zip(members, distributions, strict=True)
    ]
    member = np.argmax([result.lower for result in worst_cases])
    mdp, distribution, result = members[member], distributions[member], worst_cases[member]
    step = np.int64(np.asarray(result.step))
    rewards = np.zeros((mdp.horizon, *mdp.shape))
    rewards[step] = radius * result.witness.evaluate_float64(mdp.points).reshape(mdp.shape)
    alternative = mdp._replace(rewards=rewards)
    return HardPair(
        null=mdp._replace(rewards=0 * rewards),
        alternative=alternative,
        step=step,
        gap=np.float64(alternative.optimal_value()),
        divergence=n * distribution.upper @ rewards[step].ravel() ** 2 / (2 * noise**2),
        proved=distribution.is_proved,
        member=member,
        plan=sampler,
        n=n,
        noise=np.float64(noise),
    )


class _ErrorFloorMixin:
    """The conditions of an error floor. The results of arithmetic on a floor are plain NumPy values."""

    radius: float
    # As on the `Complexity`: the probability that the floor holds, and any limit on k(z, z) that it assumes.
    level: float
    assumed_peak: float
    # The horizon if the floor is for episodic access, and otherwise None.
    _episodic_horizon: int | None

    @property
    def access(self) -> Access:
        return "generative" if self._episodic_horizon is None else "episodic"

    @property
    def proved(self) -> bool:
        return math.isinf(self.assumed_peak)

    @property
    def assumptions(self) -> tuple[str, ...]:
        query_model = "every query lies in the result's domain"
        if self._episodic_horizon is not None:
            query_model = (
                "the algorithm takes n steps in episodes that it never resets early, and "
                f"eps = noise / (radius * sqrt(n + {self._episodic_horizon - 1}))"
            )
        return (
            f"each step's reward may have any RKHS norm up to {self.radius:.6g}",
            query_model,
            *([] if self.proved else [describe_assumed_peak(self.assumed_peak)]),
        )

    def _get_conditions(self) -> tuple[float, float, float, int | None]:
        return self.radius, self.level, self.assumed_peak, self._episodic_horizon

    def __reduce__(self) -> tuple[Any, ...]:
        return _build_error_floor, (np.asarray(self), *self._get_conditions())

    def __repr__(self) -> str:
        level = f", level={self.level:g}" if self.level < 1 else ""
        peak = "" if self.proved else f", assumed_peak={self.assumed_peak:.6g}, proved=False"
        access = "" if self._episodic_horizon is None else f", access={self.access!r}"
        return f"ErrorFloor({format_array(np.asarray(self))}, radius={self.radius:.6g}{access}{level}{peak})"


class _ScalarErrorFloor(np.float64, _ErrorFloorMixin):  # type: ignore[misc]
    # NumPy reads the dtype from the first base class, whose methods would otherwise take precedence.
    __reduce__ = _ErrorFloorMixin.__reduce__
    __repr__ = _ErrorFloorMixin.__repr__


class _ArrayErrorFloor(_ErrorFloorMixin, np.ndarray):
    def __array_finalize__(self, source: object) -> None:
        vars(self).update(getattr(source, "__dict__", {}))

    def __array_wrap__(self, array: Any, context: object = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __getitem__(self, index: Any) -> Any:
        return _build_error_floor(np.asarray(self)[index], *self._get_conditions())


_ErrorFloor = _ScalarErrorFloor | _ArrayErrorFloor


def _build_error_floor(
    value: np.ndarray, radius: float, level: float, assumed_peak: float, episodic_horizon: int | None = None
) -> _ErrorFloor:
    floor = value.view(_ArrayErrorFloor) if value.ndim else _ScalarErrorFloor(value)
    vars(floor).update(
        radius=radius, level=level, assumed_peak=assumed_peak, _episodic_horizon=episodic_horizon
    )
    return floor


def error_floor(result: Complexity | FamilyComplexity, *, radius: float | None = None) -> _ErrorFloor:
    """Compute the minimax lower bound of Theorems 1 and 2, `radius * result.lower / 12`.

    Every algorithm that makes n queries in the result's domain, with Gaussian noise, has at least this
    expected error in the optimal return, for some reward of norm at most `radius`. If `result` is for
    episodic access, so has every algorithm that takes n steps in episodes that it never resets early.

    Args:
        result: Delta at `eps = noise / (radius * sqrt(n))`, from `pk.complexity` or `pk.theory.complexity`.
            With episodic access, `n + horizon - 1` replaces n.
        radius: The largest norm of a step's reward. The default is the value that `pk.theory.complexity`
            was given, or 1 for `pk.complexity`.

    Returns:
        A float64, or an array for a sweep over eps. It has the attributes `radius`, `level`, `assumed_peak`,
        `access`, `proved` and `assumptions`.

    Raises:
        TypeError: If `result` is of another type.
        ValueError: If `radius` differs from the value for which `result` was computed.

    Example:
        >>> arms, key = pk.families.Points(range(9)), jax.random.key(0)
        >>> round(float(error_floor(pk.complexity(arms, kernel=pk.kernels.Delta(), eps=0.1, key=key))), 4)
        0.025
    """
    if not isinstance(result, Complexity | FamilyComplexity):
        raise TypeError(
            f"result must come from pk.complexity or pk.theory.complexity; got {type(result).__name__}"
        )
    check_concrete("result and radius", result, radius)
    episodic_horizon = None
    if isinstance(result, Complexity):
        stored_radius = None
        if (policy := (result[0] if np.ndim(result.lower) else result).design_policy) is not None:
            episodic_horizon = policy.horizon
        level, assumed_peak = float(np.min(result.level)), float(np.min(result.assumed_peak))
    else:
        stored_radius = None if result.radius is None else float(result.radius)
        level, assumed_peak = 1.0, math.inf
    radius = (stored_radius or 1.0) if radius is None else float(as_positive(radius, "radius"))
    if stored_radius is not None and not math.isclose(radius, stored_radius, rel_tol=1e-6):
        raise ValueError(
            f"radius is {radius:g}, but result was computed for radius={stored_radius:g}; omit radius, "
            f"or pass radius={radius:g} to pk.theory.complexity"
        )
    return _build_error_floor(
        radius * np.asarray(result.lower, np.float64) / 12, radius, level, assumed_peak, episodic_horizon
    )
