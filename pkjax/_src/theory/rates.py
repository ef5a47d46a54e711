"""Measure convergence rates (Lemma 1, Theorems 3 and 4, Remark 3) and fit power laws."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from pkjax._src.core.precision import jit_highest_precision, run_in_float64
from pkjax._src.core.pytree import Pytree, format_array, static
from pkjax._src.core.validation import (
    AnyArray,
    as_confidence_level,
    as_float_array,
    as_key,
    as_nonempty_list,
    as_positive,
    as_positive_int,
    as_vector,
    check_concrete,
    make_numpy_rng,
)
from pkjax._src.design.complexity import Complexity, compute_quick_complexity
from pkjax._src.kernels.base import KernelLike
from pkjax._src.learning.fitted_q import fitted_q
from pkjax._src.learning.fitted_reward import fitted_reward
from pkjax._src.learning.learned import Learned
from pkjax._src.mdp.finite_mdp import FiniteMDP, as_finite_mdp
from pkjax._src.mdp.planning import (
    Dynamics,
    compute_max_means,
    compute_occupancies,
    compute_optimal_action_values,
)
from pkjax._src.measures import Measure, as_probability, merge_duplicate_points
from pkjax._src.regression.fit import fit
from pkjax._src.response.brackets import Bracket, SearchBracket
from pkjax._src.theory.family_complexity import FamilyComplexity, MDPFamily, complexity, validate_members


class Errors(Pytree):
    """Measured errors with n^2 samples for each step, and the paper's rate for them.

    The paper bounds the errors by an unspecified constant C times the rate, with probability `level`.

    Attributes:
        n: The values of n, shape `[k]`.
        errors: The error of each trial, shape `[k, trials]`.
        rate: The paper's bound for C = 1, shape `[k]`.
        level: The probability at which `rate` is evaluated.
        source: The statement that gives the rate, such as "Lemma 1".
        bounds: For Theorem 3, Remark 3's bound on each regret, shape `[k, trials]`. Otherwise None.

    Example:
        >>> arms, key = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 0.9]]), jax.random.key(0)
        >>> result = pk.theory.regrets(arms, kernel=pk.kernels.Delta(), n=[20], key=key, trials=2)
        >>> result.errors.shape
        (1, 2)
    """

    _: dataclasses.KW_ONLY
    n: Int[np.ndarray, "k"]
    errors: Float[np.ndarray, "k trials"]
    rate: Float[np.ndarray, "k"]
    level: np.float64
    source: str = static()
    bounds: Float[np.ndarray, "k trials"] | None = None

    @property
    def samples(self) -> Int[np.ndarray, "k"]:
        """The number of samples for each step, n^2."""
        return self.n**2

    @property
    def constants(self) -> Float[np.ndarray, "k"]:
        """For each n, the smallest C for which the bound holds in a fraction `level` of the trials."""
        return np.quantile(self.errors, self.level, axis=1, method="higher") / self.rate

    def __repr__(self) -> str:
        fields = f"mean={format_array(self.errors.mean(1))}, constants={format_array(self.constants)}"
        return f"Errors({self.source}, n={format_array(self.n)}, {fields})"


def _validate_sample_sizes(n: ArrayLike) -> Int[np.ndarray, "k"]:
    return np.array([as_positive_int(size, "n") for size in as_nonempty_list(np.atleast_1d(n).tolist(), "n")])


def _compute_confidence_factor(count: np.ndarray, level: float) -> np.ndarray:
    return np.sqrt(1 + np.log(count / (1 - level)))


def regression_errors(
    target: Callable[..., ArrayLike],
    nu: Measure,
    *,
    kernel: KernelLike,
    n: ArrayLike,
    key: Array,
    trials: int = 50,
    level: float = 0.9,
) -> Errors:
    """Measure the L2(nu) error of `fit` at radius 1, for comparison with Lemma 1.

    Args:
        target: Maps points `[m, d]` to values `[m]`. Its norm should be at most 1.
        nu: The distribution of the inputs.
        kernel: A kernel or a function of two points.
        n: A list of integers. Each trial uses n^2 samples of `target`, with standard Gaussian noise.
        key: A JAX random key.
        trials: The number of trials for each n.
        level: The probability at which the rate is evaluated.

    Returns:
        The errors and Lemma 1's rate.

    Example:
        >>> errors = regression_errors(lambda x: x[:, 0] / 2, pk.Measure([-1, 1]), kernel=pk.kernels.Linear(),
        ...                            n=[10, 100], key=jax.random.key(0))
        >>> bool(errors.constants[1] < errors.constants[0] < 1)
        True
    """
    check_concrete("nu, kernel and key", nu, kernel, key)
    nu = merge_duplicate_points(as_probability(nu, "nu"))[0]
    sizes = _validate_sample_sizes(n)
    level = as_confidence_level(level)
    target_values = as_vector(target(nu.points), "target(points)", len(nu.points), "point")
    rng = make_numpy_rng(as_key(key))
    trials = as_positive_int(trials, "trials")

    def measure_error(sample_count: int) -> float:
        # The fit depends on repeated samples of a point only through their count and their mean.
        counts = rng.multinomial(sample_count, nu.weights)
        means = target_values + rng.normal(size=len(target_values)) / np.sqrt(counts.clip(1))
        function = fit(nu.points, means, kernel=kernel, radius=1.0, weights=counts).function
        return np.sqrt(nu.weights @ (function.evaluate_float64(nu.points) - target_values) ** 2)

    return Errors(
        n=sizes,
        errors=np.array([[measure_error(size**2) for _ in range(trials)] for size in sizes]),
        rate=_compute_confidence_factor(sizes, level) / np.sqrt(sizes),
        level=np.float64(level),
        source="Lemma 1",
    )


class RegretLink(Pytree):
    """The terms of Remark 3, for planning with estimated rewards.

    Attributes:
        regret: The regret of the policy that is optimal for the estimates. It is at most `bound`.
        value_error: The absolute error of the estimated optimal return. It is at most `bound / 2`.
        norms: Each step's reward error in the Pi-norm of that step, shape `[H]`.

    Example:
        >>> arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 0.9]])
        >>> link = pk.theory.regret_link(arms, [[0.75, 0.5]])
        >>> round(float(link.regret), 4), round(float(link.bound), 4)
        (0.9, 1.5)
    """

    _: dataclasses.KW_ONLY
    regret: Float[AnyArray, ""]
    value_error: Float[AnyArray, ""]
    norms: Float[AnyArray, "H"]

    @property
    def bound(self) -> Float[AnyArray, ""]:
        """Remark 3's bound on the regret: twice the sum of `norms`."""
        return 2 * self.norms.sum()


@run_in_float64
@jit_highest_precision
def _compute_regret_link(
    dynamics: Dynamics, rewards: Float[Array, "H S A"], estimates: Float[Array, "H S A"]
) -> RegretLink:
    true_q, estimated_q = (compute_optimal_action_values(dynamics, table) for table in (rewards, estimates))
    policy = jax.nn.one_hot(estimated_q.argmax(-1), true_q.shape[2])
    optimal_return, estimated_return = (dynamics.initial @ q[0].max(1) for q in (true_q, estimated_q))
    errors = (estimates - rewards).transpose(1, 2, 0)
    overestimate, underestimate = (compute_max_means(dynamics, sign * errors).diagonal() for sign in (1, -1))
    regret = optimal_return - (compute_occupancies(dynamics, policy) * rewards).sum()
    return RegretLink(
        regret=regret.clip(0),
        value_error=abs(estimated_return - optimal_return),
        norms=overestimate.clip(underestimate),
    )


def regret_link(mdp: FiniteMDP, estimates: ArrayLike | Learned) -> RegretLink:
    """Evaluate Remark 3, which bounds the regret by the errors of estimated rewards.

    Args:
        mdp: The MDP, with its true rewards.
        estimates: A table `[S, A]` or `[H, S, A]` of rewards, or a result of `fitted_reward`.

    Returns:
        The regret and its bound.

    Raises:
        ValueError: If `estimates` is a result of `fitted_q`, which does not estimate rewards.

    Example:
        >>> arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 1.0]])
        >>> regret_link(arms, [[0.75, 0.5]])
        RegretLink(regret=1, value_error=0.25, norms=[0.75])
    """
    shape = (as_finite_mdp(mdp).horizon, *mdp.shape)
    if isinstance(estimates, Learned):
        if estimates.reward is None:
            raise ValueError("estimates must come from fitted_reward: fitted_q doesn't estimate rewards")
        estimates = estimates.reward.function.evaluate_float64(mdp.points).reshape(-1, *mdp.shape)
    check_concrete("mdp and estimates", mdp, estimates)
    tables = mdp.get_rewards(), mdp.validate_table(estimates, "estimates")
    return _compute_regret_link(mdp.dynamics, *(np.broadcast_to(table, shape) for table in tables))


def regrets(
    mdp: FiniteMDP,
    *,
    kernel: KernelLike,
    n: ArrayLike,
    key: Array,
    family: MDPFamily | None = None,
    trials: int = 20,
    level: float = 0.9,
) -> Errors:
    """Measure the regret of `fitted_reward` (Theorem 3) or, given a `family`, of `fitted_q` (Theorem 4).

    The radii and the noise are the paper's.

    Args:
        mdp: The true MDP. Its rewards should have norm at most 1.
        kernel: A kernel on state-action pairs.
        n: A list of integers. Each trial uses n^2 samples for each step, from the design that attains Delta.
        key: A JAX random key.
        family: MDPs that are known to include the true transitions.
        trials: The number of trials for each n.
        level: The probability at which the rate is evaluated.

    Returns:
        The regrets and the theorem's rate.

    Example:
        >>> arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 0.9]])
        >>> regrets(arms, kernel=pk.kernels.Delta(), n=[20], key=jax.random.key(0), trials=2).errors
        array([[0., 0.]])
    """
    sizes = _validate_sample_sizes(n)
    level = as_confidence_level(level)
    horizon = as_finite_mdp(mdp).horizon
    optimal_return = float(mdp.optimal_value())
    simulator = mdp.simulator(noise=1.0)
    trial_keys = jax.random.split(as_key(key), (len(sizes), as_positive_int(trials, "trials")))
    members = None if family is None else validate_members(family)
    deltas = np.zeros(len(sizes))
    errors, bounds = np.zeros(trial_keys.shape), np.zeros(trial_keys.shape)
    for i, size in enumerate(sizes.tolist()):
        delta: Complexity | FamilyComplexity = (
            compute_quick_complexity(mdp, kernel=kernel, eps=size**-0.5, key=key)
            if members is None
            else complexity(members, kernel=kernel, n=size, key=key)
        )
        deltas[i] = float(delta.upper)
        options: dict[str, Any] = {
            "samples": size**2,
            "design": delta.design,
            "kernel": kernel,
            "radius": 1.0,
        }
        for j, trial_key in enumerate(trial_keys[i]):
            if members is None:
                learned = fitted_reward(mdp, key=trial_key, **options)
                bounds[i, j] = regret_link(mdp, learned).bound
            else:
                learned = fitted_q(simulator, key=trial_key, **options)
            errors[i, j] = max(optimal_return - float(mdp.value(learned.policy)), 0)
    rate = horizon * deltas * _compute_confidence_factor(sizes * horizon, level)
    if members is None:
        return Errors(
            n=sizes, errors=errors, rate=rate, level=np.float64(level), source="Theorem 3", bounds=bounds
        )
    return Errors(n=sizes, errors=errors, rate=horizon**2 * rate, level=np.float64(level), source="Theorem 4")


class Decay(Pytree):
    """A fitted power law, `values ~ scale * n ** slope`. It describes only the range of n that was fitted.

    Attributes:
        slope: The fitted exponent.
        low: The lower end of its confidence interval.
        high: The upper end of its confidence interval.
        scale: The fitted value at n = 1.
        level: The confidence level of the interval.
        n: The sample counts, shape `[k]`.
        values: The mean value at each, shape `[k]`.

    Example:
        >>> round(float(pk.theory.decay_rate([1, 100, 10_000], [1, 0.1, 0.01]).samples_for(0.001)), -2)
        1000000.0
    """

    _: dataclasses.KW_ONLY
    slope: np.float64
    low: np.float64
    high: np.float64
    scale: np.float64
    level: np.float64
    n: Float[np.ndarray, "k"]
    values: Float[np.ndarray, "k"]

    def __call__(self, n: ArrayLike) -> Float[np.ndarray, "*m"]:
        """Evaluate the power law at `n`, a positive number or a 1-D array."""
        return self.scale * as_positive(n, "n", max_ndim=1).astype(np.float64) ** self.slope

    def samples_for(self, value: ArrayLike) -> Float[np.ndarray, "*m"]:
        """Estimate the n at which the power law equals `value`.

        Args:
            value: A positive number or a 1-D array.

        Returns:
            The estimates, with the shape of `value`. They are infinite unless `slope` is negative.
        """
        ratio = as_positive(value, "value", max_ndim=1) / self.scale
        with np.errstate(over="ignore"):
            return ratio ** (1 / self.slope) if self.slope < 0 else ratio * np.inf

    def __repr__(self) -> str:
        slope, low, high = map(format_array, (self.slope, self.low, self.high))
        return f"Decay(slope={slope}, low={low}, high={high}, n from {self.n.min():g} to {self.n.max():g})"


def _validate_series(
    n: ArrayLike | Bracket | Errors, values: ArrayLike | None
) -> tuple[Float[np.ndarray, "k"], Float[np.ndarray, "k trials"], np.ndarray | float]:
    """Return the sample counts, the values, and a bound on the error of each value's logarithm."""
    if isinstance(n, Bracket) and values is None:
        lower, upper = (
            as_positive(bound, "the result's bounds", max_ndim=1).astype(float)
            for bound in (n.lower, n.upper)
        )
        sizes = np.asarray(n.eps, float).reshape(-1) ** -2
        return sizes, np.sqrt(lower * upper).reshape(-1, 1), np.log(upper / lower) / 2
    if isinstance(n, Errors) and values is None:
        return _validate_series(n.n, n.errors)
    sizes = as_positive(n, "n", max_ndim=1).reshape(-1)
    table = as_float_array(values, "values")
    if table.ndim not in (1, 2) or len(table) != len(sizes) or not table.size:
        raise ValueError(
            f"values must have shape ({len(sizes)},) or ({len(sizes)}, trials), to match n; got {table.shape}"
        )
    return sizes.astype(float), table.reshape(len(sizes), -1).astype(float), 0


def decay_rate(
    n: ArrayLike | Bracket | Errors, values: ArrayLike | None = None, *, level: float = 0.95
) -> Decay:
    """Fit the slope of log(values) against log(n).

    The confidence interval is Student's, from the residuals of the line or the variance between trials,
    whichever is wider. For a sweep, it is widened to cover all values within the brackets.

    Args:
        n: Sample counts `[k]`. Or, without `values`: `Errors`, or a sweep over eps, where `n = 1 / eps^2`.
        values: Positive values `[k]`, or repeated trials `[k, trials]`.
        level: The confidence level. The result's `level` subtracts the probability that a bracket fails.

    Returns:
        The fitted power law.

    Raises:
        ValueError: If `n` has fewer than 3 different values, or the shape of `values` does not match.

    Example:
        >>> round(float(decay_rate([1, 100, 10_000], [1, 0.1, 0.01]).slope), 6)
        -0.5
    """
    check_concrete("n and values", n, values)
    # Each lower bound of a sweep over `Policies` may fail too.
    bracket_risk = (1 - np.asarray(n.level, float)).sum() if isinstance(n, SearchBracket) else 0
    sizes, table, log_errors = _validate_series(n, values)
    level = as_confidence_level(level)
    if len(np.unique(sizes)) < 3:
        raise ValueError(
            f"n must have at least 3 different values, for a slope and its interval; got {sizes}"
        )
    means = as_positive(table.mean(1), "values", max_ndim=1)
    log_sizes = np.log(sizes)
    line = scipy.stats.linregress(log_sizes, np.log(means))
    centered = log_sizes - log_sizes.mean()
    slope_weights = centered / (centered @ centered)
    quantile = (1 + level) / 2
    half_width = scipy.stats.t.ppf(quantile, len(sizes) - 2) * np.nan_to_num(line.stderr)
    if (trial_count := table.shape[1]) > 1:
        standard_error = np.linalg.norm(slope_weights * scipy.stats.sem(table, 1) / means)
        half_width = max(half_width, scipy.stats.t.ppf(quantile, trial_count - 1) * standard_error)
    half_width += (abs(slope_weights) * log_errors).sum()
    return Decay(
        slope=line.slope,
        low=line.slope - half_width,
        high=line.slope + half_width,
        scale=np.exp(line.intercept),
        level=np.float64(max(level - bracket_risk, 0)),
        n=sizes,
        values=means,
    )
