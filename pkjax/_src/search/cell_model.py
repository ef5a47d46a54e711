"""A sparse finite model of an environment's transitions, and planning in it on the host.

Shapes: S cells, A actions, Z = S * A pairs, and B reward functions.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from pkjax._src.core.rows import find_unique_rows
from pkjax._src.domains import Box, make_space_filling_points, select_farthest_points
from pkjax._src.kernels.lengthscales import compute_std_lengthscale
from pkjax._src.mdp.actor import TransitionBatch
from pkjax._src.mdp.conversion import ActionSpace
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.policies import TablePolicy
from pkjax._src.measures import make_uniform_weights

_GRID_ACTIONS_PER_DIM, _MAX_GRID_ACTIONS = 5, 25
# The limits on the number of pairs, for recurring states and for cells of continuous ones.
_MAX_EXACT_PAIRS, _MAX_CELL_PAIRS = 4096, 2048
# The number of points of a cell from which each action's transition is predicted.
_PARTICLE_COUNT = 12
# Every step costs real ones, so a target step must gain this fraction over the earlier steps.
_STEP_RTOL = 2e-3


def make_action_grid(space: ActionSpace) -> Float[np.ndarray, "A k"]:
    """Return every discrete action, or a few points that cover a box."""
    if isinstance(space, Box):
        return make_space_filling_points(space, min(_GRID_ACTIONS_PER_DIM * space.dim, _MAX_GRID_ACTIONS))
    return np.arange(space, dtype=float)[:, None]


class CellModel(NamedTuple):
    """An MDP whose states are the Voronoi cells of `centers`, in units of `scales`."""

    centers: Float[np.ndarray, "S d"]
    scales: Float[np.ndarray, " d"]
    space: ActionSpace
    action_grid: Float[np.ndarray, "A k"]
    # A sparse array [Z, S], whose rows sum to the probability that the episode continues.
    transitions: Any
    initial: Float[np.ndarray, " S"]
    counts: Int[np.ndarray, "S A"]
    # Whether each cell is one recurring state.
    is_exact: bool

    @property
    def points(self) -> Float[np.ndarray, "Z d+k"]:
        states, actions = np.indices(self.counts.shape).reshape(2, -1)
        return np.hstack([self.centers[states], self.action_grid[actions]])

    def make_policy(self, table: Float[np.ndarray, "H S A"]) -> TablePolicy:
        actions = self.action_grid if isinstance(self.space, Box) else None
        return TablePolicy(table, self.centers, self.scales, actions)

    def make_mdp(self, horizon: int) -> FiniteMDP:
        table = self.transitions.toarray().reshape(*self.counts.shape, -1)
        return FiniteMDP(table, self.initial, horizon, ends=(1 - table.sum(2)).clip(0))

    def plan_total_reward(
        self, rewards: Float[np.ndarray, "S A"], horizon: int
    ) -> Float[np.ndarray, "H S A"]:
        """Return the policy that maximizes the sum of `rewards`, and is uniform over tied actions."""
        table, values = np.empty((horizon, *rewards.shape)), np.zeros(len(rewards))
        for step in reversed(range(horizon)):
            q = rewards + (self.transitions @ values).reshape(rewards.shape)
            values = q.max(1)
            table[step] = q >= values[:, None] * (1 - 1e-9)
        return table / table.sum(2, keepdims=True)

    def plan_final_rewards(
        self, rewards: Float[np.ndarray, "B Z"], steps: tuple[int, ...]
    ) -> tuple[Int[np.ndarray, "T S B"], Int[np.ndarray, " B"]]:
        """Maximize each reward's mean at one of `steps`. Return actions by remaining steps, and steps."""
        actions, means, q = [], [], rewards.T
        for _ in range(steps[-1] + 1):
            q = q.reshape(*self.counts.shape, -1)
            values = q.max(1)
            actions.append(q.argmax(1).astype(np.int16))
            means.append(self.initial @ values)
            q = self.transitions @ values
        step_means = np.array(means)[list(steps)]
        best_means = step_means.max(0)
        return np.array(actions), np.array(steps)[
            (step_means >= best_means - _STEP_RTOL * abs(best_means)).argmax(0)
        ]

    def compute_final_occupancies(
        self, actions: Int[np.ndarray, "T S B"], target_steps: Int[np.ndarray, " B"]
    ) -> Float[np.ndarray, "B Z"]:
        """Return the distribution at its target step of each policy from `plan_final_rewards`."""
        transposed = self.transitions.T
        states = np.zeros(actions.shape[1:])
        for remaining in range(target_steps.max(), -1, -1):
            states[:, target_steps == remaining] = self.initial[:, None]
            pairs = np.zeros((*self.counts.shape, len(target_steps)))
            np.put_along_axis(pairs, actions[remaining, :, None], states[:, None], 1)
            states = transposed @ pairs.reshape(self.counts.size, -1)
        return pairs.reshape(self.counts.size, -1).T


def _find_nearest(points: np.ndarray, centers: np.ndarray) -> Int[np.ndarray, " n"]:
    return scipy.spatial.KDTree(centers).query(points)[1]


def fit_cell_model(
    rows: TransitionBatch, space: ActionSpace, rng: np.random.Generator, rows_per_pair: int
) -> CellModel:
    """Count the transitions of recurring states. Otherwise apply the nearest rows' displacements."""
    grid = make_action_grid(space)
    action_count = len(grid)
    sides = np.where(np.ptp(grid, axis=0) > 0, np.ptp(grid, axis=0), 1)
    actions = _find_nearest(rows.actions / sides, grid / sides)
    next_observations = np.where(rows.terminated[:, None], rows.observations, rows.next_observations)
    observations = np.vstack([rows.observations, next_observations]).astype(float)
    centers, cells = find_unique_rows(observations)
    scales = np.asarray(compute_std_lengthscale(centers, make_uniform_weights(len(centers))))
    is_discrete = not (centers % 1).any() or 8 * len(centers) <= len(observations)
    is_exact = is_discrete and len(centers) * action_count <= _MAX_EXACT_PAIRS
    if not is_exact:
        cell_count = max(min(len(actions) // rows_per_pair, _MAX_CELL_PAIRS) // action_count, 2)
        centers = centers[select_farthest_points(centers / scales, cell_count)]
        cells = _find_nearest(observations / scales, centers / scales)
    sources, successors = cells.reshape(2, -1)
    shape = len(centers) * action_count, len(centers)
    pairs = sources * action_count + actions
    counts = np.bincount(pairs, minlength=shape[0]).reshape(-1, action_count)
    if is_exact:
        weights = ~rows.terminated / counts.ravel()[pairs]
        transitions = scipy.sparse.csr_array((weights, (pairs, successors)), shape)
    else:
        scaled, sizes = observations / scales, np.bincount(cells)
        offsets = rng.integers(sizes, size=(_PARTICLE_COUNT, len(sizes))) + sizes.cumsum() - sizes
        members = np.argsort(cells, kind="stable")[offsets.ravel()]
        starts, ends = np.split(scaled, 2)
        transitions = scipy.sparse.csr_array(shape)
        for action in np.unique(actions):
            indices = np.flatnonzero(actions == action)
            indices = indices[_find_nearest(scaled[members], starts[indices])]
            successors = _find_nearest(scaled[members] + ends[indices] - starts[indices], centers / scales)
            entries = cells[members] * action_count + action, successors
            transitions += scipy.sparse.csr_array(
                (~rows.terminated[indices] / _PARTICLE_COUNT, entries), shape
            )
    start_counts = np.bincount(sources[rows.steps == 0], minlength=len(centers))
    return CellModel(
        centers, scales, space, grid, transitions, start_counts / start_counts.sum(), counts, is_exact
    )
