"""The inputs that a coverage search keeps: the log as a measure, the kernel and the steps."""

import dataclasses

import numpy as np

from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.validation import as_positive_int
from pkjax._src.kernels.base import Kernel
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.measures import Measure, merge_duplicate_points
from pkjax._src.offline.empirical_mdp import (
    IndexedActionKernel,
)
from pkjax._src.search.policy_search import Policies

_MAX_DISTINCT_PAIRS = 100_000
# An estimated model or a sampled policy is searched at every step up to this horizon, and at this many steps
# of a longer one.
_MAX_SEARCH_STEPS = 64


class CoverageProblem(Pytree):
    """The inputs of the worst-case search."""

    _: dataclasses.KW_ONLY
    # None for one policy in a simulator, and after loading if it held a simulator.
    family: FiniteMDP | Policies | None
    nu: Measure
    kernel: Kernel
    steps: tuple[int, ...] | None = static()
    row_count: int = static()
    # For a given policy, its distributions at the searched steps, which replace `family` as the worst cases.
    distributions: tuple[Measure, ...] | None = None

    @property
    def base_kernel(self) -> Kernel:
        return self.kernel.kernel if isinstance(self.kernel, IndexedActionKernel) else self.kernel

    def decode_actions(self, points: np.ndarray) -> np.ndarray:
        """Replace the action indices of an estimated model by the continuous actions that they represent."""
        return self.kernel.decode_actions(points) if isinstance(self.kernel, IndexedActionKernel) else points


def resolve_log_horizon(log: Transitions, horizon: int | None) -> int:
    if horizon is None and (horizon := log.max_episode_length) is None:
        raise TypeError("horizon is required: there is no model, and the log has no steps= or episodes=")
    return as_positive_int(horizon, "horizon")


def build_log_measure(log: Transitions) -> Measure:
    nu = merge_duplicate_points(Measure(log.points))[0]
    if len(nu.points) > _MAX_DISTINCT_PAIRS:
        raise ValueError(
            f"the log has {len(nu.points):,} distinct pairs, past the limit of {_MAX_DISTINCT_PAIRS:,}; "
            "pass log[rows]"
        )
    return nu


def select_search_steps(horizon: int) -> tuple[int, ...] | None:
    """Return consecutive early steps and geometrically spaced later ones, or None for all steps."""
    if horizon <= _MAX_SEARCH_STEPS:
        return None
    geometric_steps = np.geomspace(1, horizon, _MAX_SEARCH_STEPS).round().astype(int) - 1
    return tuple(np.maximum(geometric_steps, np.arange(_MAX_SEARCH_STEPS)).tolist())
