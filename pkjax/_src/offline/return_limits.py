"""The range of one outcome, and the range of the returns that it allows."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from pkjax._src.core.validation import AnyArray, as_bounded_float, as_float_array, check_concrete
from pkjax._src.logs.transitions import Transitions

OutcomeRange = tuple[float, float]

# An outcome may exceed its range by this fraction of the larger limit, as 0.1 does in float32.
_RANGE_RTOL = 1e-6
_MASS_TOLERANCE = 1e-7


def as_discount(value: ArrayLike) -> float:
    return as_bounded_float(value, "discount", 0, 1)


def as_outcome_range(
    value: ArrayLike | None, outcomes: Float[AnyArray, " n"], name: str
) -> OutcomeRange | None:
    """Validate `outcome_range`, and check that it contains `outcomes`, which an error calls `name`."""
    if value is None:
        return None
    check_concrete("outcome_range", value)
    limits = as_float_array(value, "outcome_range", may_round=True)
    if limits.shape != (2,) or limits[0] > limits[1]:
        raise ValueError(f"outcome_range must be a pair (low, high) with low <= high; got {value}")
    low, high = map(float, limits)
    minimum, maximum = float(outcomes.min()), float(outcomes.max())
    if max(low - minimum, maximum - high) > _RANGE_RTOL * max(abs(low), abs(high)):
        raise ValueError(
            f"outcome_range is ({low:g}, {high:g}), but the values of {name} are from {minimum:g} to "
            f"{maximum:g}; widen outcome_range, or correct those rows"
        )
    return low, high


def compute_sum_limits(
    weights: Float[AnyArray, " t"], outcome_range: OutcomeRange
) -> Float[np.ndarray, " 2"]:
    """Return the least and the greatest weighted sum of outcomes in a finite `outcome_range`."""
    masses = np.array([np.sum(np.clip(sign * weights, 0, None), dtype=np.float64) for sign in (1, -1)])
    # Normalized weights sum to 1 only up to rounding.
    positive, negative = np.where(abs(masses - 1) < _MASS_TOLERANCE, 1, masses)
    return positive * np.array(outcome_range) - negative * np.array(outcome_range[::-1])


def compute_return_limits(
    log: Transitions,
    horizon: int,
    discount: float,
    outcome_range: OutcomeRange | None,
    *,
    may_terminate: bool = False,
) -> Float[np.ndarray, "H+1 2"]:
    """Return the least and the greatest return from each step on, discounted from that step.

    Without `outcome_range`, terminal and non-terminal steps each have the range of their logged rewards,
    and the limits are infinite if every reward is 0. An episode can terminate if a logged one does, if the
    rewards are constant (so that only termination distinguishes policies), or if `may_terminate` is set.
    """
    rewards, is_terminal = np.asarray(log.rewards, np.float64), np.asarray(log.terminated)
    limits = np.zeros((horizon + 1, 2))
    if outcome_range is None and not rewards.any():
        limits[:-1] = -np.inf, np.inf
        return limits
    terminal_range, continuing_range = (
        np.array(outcome_range or np.quantile(rewards[mask] if mask.any() else rewards, [0, 1]))
        for mask in (is_terminal, ~is_terminal)
    )
    may_terminate |= bool(is_terminal.any() or not np.ptp(rewards))
    for step in reversed(range(horizon)):
        low, high = continuing_range + discount * limits[step + 1]
        if may_terminate:
            low, high = min(low, terminal_range[0]), max(high, terminal_range[1])
        limits[step] = low, high
    return limits
