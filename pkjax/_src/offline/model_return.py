"""The inputs and the result that evaluation in a count model and in a kernel model share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from pkjax._src.dynamics.training_rows import TrainingRows
from pkjax._src.mdp.actor import Actor


class ReturnProblem(NamedTuple):
    """The expected return of one actor, or that of the first of two minus the second's."""

    actors: Sequence[Actor]
    rows: TrainingRows
    horizon: int
    discount: float
    level: float
    # The least and the greatest return from each step on.
    limits: Float[np.ndarray, "H+1 2"]
    # Whether the log declares its number of states, and has them all.
    has_all_states: bool

    @property
    def signs(self) -> Float[np.ndarray, " actors"]:
        return np.array([1.0, -1.0])[: len(self.actors)]

    @property
    def episode_count(self) -> float:
        """The number of episodes, or of stretches of `horizon` steps if that is larger."""
        return max(self.rows.is_start.sum(), len(self.rows.steps) / self.horizon)

    @property
    def value_limits(self) -> Float[np.ndarray, " 2"]:
        return self.combine_limits(np.tile(self.limits[0], (len(self.actors), 1)))

    @property
    def unseen_event_count(self) -> float:
        """The expected count of an event that the log may still lack at `level`. It is the rule of three."""
        return -np.log(1 - self.level)

    def combine_limits(self, limits: Float[np.ndarray, "actors 2"]) -> Float[np.ndarray, " 2"]:
        """Return the limits of the estimated quantity, given those of each actor's return."""
        return limits[0] - limits[1:, ::-1].sum(0)

    def compute_logged_returns(self) -> Float[np.ndarray, " E"]:
        rows = self.rows
        return np.bincount(
            rows.episodes, (rows.steps < self.horizon) * self.discount**rows.steps * rows.rewards
        )

    def get_quantile(self, dof: float = np.inf) -> float:
        return scipy.stats.t.ppf((1 + self.level) / 2, max(dof, 1))


class ModelReturn(NamedTuple):
    value: float
    # The half-width that the randomness of the log accounts for.
    noise_part: float
    # The interval, which may exceed the limits of the returns.
    interval: Float[np.ndarray, " 2"]
    unsupported_mass: float
    # Whether that is more than chance explains, so that the interval allows for it.
    has_excess_mass: bool
    weights: Float[np.ndarray, " n"] | None = None
    # The interval that the limits must allow, where mean rewards may be outside the logged range.
    required_limits: tuple[float, float] = (np.inf, -np.inf)
