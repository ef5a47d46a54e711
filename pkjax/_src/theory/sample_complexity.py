"""Bound the number of samples at which Delta reaches a target."""

import contextlib
import dataclasses
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.validation import as_confidence_level, as_key, as_positive, check_concrete
from pkjax._src.design.complexity import compute_quick_complexity
from pkjax._src.design.loop_control import iterate_keys
from pkjax._src.domains import Sphere
from pkjax._src.kernels.base import KernelLike, describe_assumed_peak
from pkjax._src.measures import Measure
from pkjax._src.response.response import ConvergenceError
from pkjax._src.search.families import as_family_parts
from pkjax._src.search.policy_search import Policies
from pkjax._src.theory.spectra import MAX_SPHERE_SAMPLES, SPHERE_RTOL, sphere_complexity
from pkjax._src.theory.spherical_harmonics import NotInvariantError, build_zonal_profile

_MAX_SECANT_STEPS = 8


class Budget(Pytree):
    """Bounds on the number of samples at which Delta reaches a target, as `samples_needed` returns them.

    Attributes:
        least: With fewer samples, Delta is above the target.
        enough: With this many, Delta is at most the target. Infinite if no count that was tried suffices.
        design: The design that attains `enough`. None on a sphere, where uniform sampling does.
        level: The probability that `least` holds, which is below 1 for `Policies`.
        assumed_peak: The limit on k(z, z) that `least` assumes, or infinity if it assumes none.
        proved: False if `assumed_peak` is finite, if the counts come from the quadrature of
            `sphere_complexity`, or if a file did not record it.

    Example:
        >>> key = jax.random.key(0)
        >>> budget = pk.theory.samples_needed(pk.Sphere(3), 0.1, kernel=pk.kernels.Linear(), key=key)
        >>> bool(budget.least <= 300 <= budget.enough)
        True
    """

    _: dataclasses.KW_ONLY
    least: np.float64
    enough: np.float64
    design: Measure | None
    level: np.float64
    assumed_peak: float = static(default=math.inf)
    proved: bool = static(default=False)

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What the bounds assume, which is nothing if `proved`."""
        if self.proved:
            return ()
        if math.isfinite(self.assumed_peak):
            return (describe_assumed_peak(self.assumed_peak),)
        if self.design is None:
            return ("the kernel is rotation-invariant, and the quadrature resolves it",)
        return ("any limit on k(z, z) that the search assumed, which the file did not record",)

    def __repr__(self) -> str:
        level = f", level={self.level:g}" if self.level < 1 else ""
        peak = f", assumed_peak={self.assumed_peak:.6g}" if math.isfinite(self.assumed_peak) else ""
        proved = "" if self.proved else ", proved=False"
        return f"Budget(least={self.least:,.0f}, enough={self.enough:,.0f}{level}{peak}{proved})"


class _BudgetTrial(NamedTuple):
    """The bounds on Delta at eps = n ** -0.5, each as its excess: log(bound / target)."""

    n: float
    lower: float
    upper: float
    design: Measure | None = None
    assumed_peak: float = math.inf


def _propose_sample_count(counts: np.ndarray, excess: np.ndarray, rtol: float, sign: int) -> float | None:
    """Take a secant step in log(n) toward `0 <= sign * excess <= rtol`. Return None if that is met."""
    if ((sign * excess >= 0) & (sign * excess <= rtol)).any():
        return None
    log_counts = np.log(counts)
    excess = excess - sign * rtol / 2
    above, below = np.flatnonzero(excess > 0), np.flatnonzero(excess <= 0)
    if len(above) and len(below):
        i, j = above[log_counts[above].argmax()], below[log_counts[below].argmin()]
    else:
        # Extrapolate from the two trials nearest the root, or from the only trial.
        i, j = np.resize(np.argsort(-log_counts if len(above) else log_counts), 2)
    # Delta decreases no faster than n^(-1/2). Where it is constant, the slope of -1e-3 gives a long step.
    slope = (
        np.clip((excess[i] - excess[j]) / (log_counts[i] - log_counts[j]), -0.5, -1e-3) if i != j else -0.5
    )
    return float(np.exp(log_counts[i] + np.clip(-excess[i] / slope, -7, 7)))


def _search_sample_counts(
    run_trial: Callable[[float], _BudgetTrial], initial_count: float, rtol: float, max_steps: int
) -> list[_BudgetTrial]:
    """Search for an upper bound just below the target, then for a lower bound just above it."""
    trials = [run_trial(initial_count)]
    for sign, bound_name in (-1, "upper"), (1, "lower"):
        for _ in range(max_steps):
            counts, excess = np.array(list(map(operator.attrgetter("n", bound_name), trials))).T
            if (count := _propose_sample_count(counts, excess, rtol, sign)) is None:
                break
            if (count := float(np.clip(count, 1 / MAX_SPHERE_SAMPLES, MAX_SPHERE_SAMPLES))) in counts:
                break
            try:
                trials.append(run_trial(count))
            except ConvergenceError:
                break
    return trials


def samples_needed(
    family: Any,
    delta: float,
    *,
    kernel: KernelLike,
    key: Array,
    domain: Any = None,
    radius: float = 1.0,
    noise: float = 1.0,
    rtol: float = 0.01,
    level: float = 0.95,
) -> Budget:
    """Bound the number of samples n at which `Delta(noise / (radius * sqrt(n)))` is at most `delta`.

    For a `Sphere` with a rotation-invariant kernel it uses `sphere_complexity`, to that function's accuracy,
    and the result has `proved=False`.

    Args:
        family: Any family that `pk.complexity` takes.
        delta: The target value of Delta.
        kernel: A kernel or a function of two points.
        key: A JAX random key.
        domain: Where the design may sample, as for `pk.complexity`.
        radius: The largest norm of a step's reward.
        noise: The standard deviation of the reward noise.
        rtol: The search stops when each bound of `pk.complexity` is within this fraction of `delta`.
        level: For `Policies`, the probability with which `least` holds.

    Returns:
        A necessary and a sufficient number of samples.

    Example:
        >>> samples_needed(pk.Sphere(3), 0.1, kernel=pk.kernels.Linear(), key=jax.random.key(0))
        Budget(least=300, enough=301, proved=False)
    """
    check_concrete("delta, radius, noise and rtol", delta, radius, noise, rtol)
    arguments = {"delta": delta, "radius": radius, "noise": noise, "rtol": rtol}
    delta, radius, noise, rtol = (float(as_positive(value, name)) for name, value in arguments.items())
    key = as_key(key)
    level = as_confidence_level(level)
    is_sampled = any(isinstance(part, Policies) for part in as_family_parts(family))
    # Each n depends on earlier episodes, so each trial needs new ones. The number of trials is random, so
    # the failure probability is divided by its maximum.
    keys = iterate_keys(key) if is_sampled else itertools.repeat(key)
    trial_level = 1 - (1 - level) / (1 + 2 * _MAX_SECANT_STEPS)

    def run_design_trial(n: float) -> _BudgetTrial:
        result = compute_quick_complexity(
            family, kernel=kernel, eps=n**-0.5, key=next(keys), domain=domain, level=trial_level
        )
        lower, upper = np.log(np.maximum([float(result.lower), float(result.upper)], 1e-300) / delta)
        return _BudgetTrial(
            n=n, lower=lower, upper=upper, design=result.design, assumed_peak=float(result.assumed_peak)
        )

    run_trial = run_design_trial
    max_steps = _MAX_SECANT_STEPS
    if isinstance(family, Sphere) and domain is None:
        with contextlib.suppress(NotInvariantError):
            max_count = MAX_SPHERE_SAMPLES / max(build_zonal_profile(kernel, family.dim)(np.zeros(1))[0], 1)

            def run_sphere_trial(n: float) -> _BudgetTrial:
                n = min(n, max_count)
                excess = float(np.log(sphere_complexity(kernel, family.dim, n**-0.5) / delta))
                return _BudgetTrial(n=n, lower=excess - SPHERE_RTOL, upper=excess + SPHERE_RTOL)

            run_trial = run_sphere_trial
            max_steps *= 3
            rtol = min(rtol, SPHERE_RTOL)
    trials = _search_sample_counts(run_trial, min(delta**-2, 1e6), rtol, max_steps)

    # Delta / eps is non-increasing in eps, so a bound at one n gives a bound at the others.
    scale = (noise / radius) ** 2
    necessary = [scale * trial.n * np.exp(2 * trial.lower) for trial in trials if trial.lower > 0]
    sufficient = [
        (scale * trial.n * np.exp(2 * trial.upper), trial.design) for trial in trials if trial.upper <= 0
    ]
    sufficient_count, design = min(sufficient, key=lambda candidate: candidate[0], default=(np.inf, None))
    assumed_peak = min(trial.assumed_peak for trial in trials)
    return Budget(
        least=np.ceil(max(necessary, default=0)),
        enough=np.ceil(sufficient_count),
        design=design,
        level=np.float64(level if is_sampled else 1),
        assumed_peak=assumed_peak,
        proved=run_trial is run_design_trial and math.isinf(assumed_peak),
    )
