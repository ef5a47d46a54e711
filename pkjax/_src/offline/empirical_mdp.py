"""Discretize a log into a finite MDP and a subsampled measure."""

from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Array, Float, Int

from pkjax._src.core.rows import find_unique_rows, get_bucket_size, pad_with_copies, pad_with_zeros
from pkjax._src.core.validation import AnyArray, ArrayT
from pkjax._src.domains import Box, make_space_filling_points, select_farthest_points
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.kernels.lengthscales import compute_std_lengthscale
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.measures import Measure, make_uniform_weights

# The largest transition table over a log's exact states. Other logs are discretized into Voronoi cells.
_MAX_TABLE_ENTRIES = 3e7
_MAX_CELLS = 256
# The target number of rows for each cell and action.
_ROWS_PER_CELL_ACTION = 8
_GRID_ACTIONS_PER_DIM = 5


class IndexedActionKernel(Kernel):
    """A bound kernel on points whose last column is an index into `actions`."""

    kernel: Kernel
    actions: Float[AnyArray, "A k"]

    def decode_actions(self, x: ArrayT) -> ArrayT:
        """Replace the last column of `x` by the actions that it indexes."""
        xp: Any = np if isinstance(x, np.ndarray) else x.__array_namespace__()
        return xp.hstack([x[:, :-1], self.actions[x[:, -1].astype(int)].astype(x.dtype)])

    def block(self, x: Points, y: Points) -> Float[Array, "n m"]:
        return self.kernel.block(self.decode_actions(x), self.decode_actions(y))


class _EmpiricalModel(NamedTuple):
    """An MDP estimated from a log. A pair terminates if the log has none of its successors."""

    mdp: FiniteMDP
    # The number of rows of the log at each pair.
    pair_counts: Int[np.ndarray, "S A"]
    # For a box, the continuous action that each of the model's actions represents.
    action_grid: Float[np.ndarray, "A k"] | None
    # Whether the states are the log's observations, as opposed to cells.
    is_exact: bool


def _standardize_points(points: Float[AnyArray, "n d"]) -> Float[np.ndarray, "n d"]:
    points = np.asarray(points, np.float64)
    return points / compute_std_lengthscale(points, make_uniform_weights(len(points)))


def _find_nearest_centers(
    points: Float[np.ndarray, "n d"], centers: Float[np.ndarray, "m d"]
) -> Int[np.ndarray, " n"]:
    return scipy.spatial.KDTree(centers).query(points)[1]


def subsample_measure(nu: Measure, count: int, *, has_discrete_actions: bool) -> Measure:
    """Select at most `count` points by farthest-point sampling, each with the weight of its Voronoi cell."""
    if len(nu.points) <= count:
        return nu
    scaled = _standardize_points(nu.points)
    if has_discrete_actions:
        # Keep points with different actions in different cells.
        scaled[:, -1] = 100.0 * nu.points[:, -1]
    rows = select_farthest_points(scaled, count)
    weights = np.bincount(_find_nearest_centers(scaled, scaled[rows]), nu.weights, len(rows))
    return Measure(nu.points[rows], weights)


def _get_cell_count(row_count: int, action_count: int) -> int:
    return int(np.clip(row_count // (_ROWS_PER_CELL_ACTION * action_count), 8, _MAX_CELLS))


def pad_cells(mdp: FiniteMDP, row_count: int) -> FiniteMDP:
    """Add unreachable copies of states, up to a size that depends only on the bucket of `row_count`.

    At least one is added, with uniform transitions, so the dynamics are dense for every log.
    """
    state_count, action_count = mdp.shape
    size = _get_cell_count(get_bucket_size(row_count), action_count) + 1
    transitions = np.full((size, action_count, size), 1 / size)
    transitions[:state_count] = np.pad(mdp.transitions, ((0, 0), (0, 0), (0, size - state_count)))
    return mdp._replace(
        transitions=transitions,
        initial=pad_with_zeros(mdp.initial, size),
        features=pad_with_copies(mdp.features, size),
        ends=pad_with_zeros(mdp.ends, size),
    )


def estimate_empirical_model(log: Transitions, horizon: int) -> _EmpiricalModel:
    """Estimate the transition probabilities by their frequencies, after discretizing states and actions."""
    actions = np.asarray(log.actions)
    if isinstance(space := log.action_space, Box):
        action_grid = make_space_filling_points(space, min(_GRID_ACTIONS_PER_DIM * space.dim, 25))
        sides = np.where(space.high > space.low, space.high - space.low, 1)
        actions = _find_nearest_centers(actions / sides, action_grid / sides)
        action_count = len(action_grid)
    else:
        action_grid = None
        action_count = space

    next_observations = np.where(log.terminated[:, None], log.observations, log.next_observations)
    states, state_indices = find_unique_rows(np.vstack([log.observations, next_observations]))
    is_discrete = log.is_tabular or log.states is not None
    is_exact = is_discrete and len(states) ** 2 * action_count <= _MAX_TABLE_ENTRIES
    if not is_exact:
        if log.states is not None:
            raise ValueError(
                f"the log has {len(states):,} states, too many to tabulate with {action_count} actions; "
                "use fewer"
            )
        scaled = _standardize_points(states)
        visited = np.unique(state_indices[: len(log)])
        centers = visited[select_farthest_points(scaled[visited], _get_cell_count(len(log), action_count))]
        states = states[centers]
        state_indices = _find_nearest_centers(scaled, scaled[centers])[state_indices]

    sources, destinations = state_indices.reshape(2, -1)
    transition_counts = np.zeros((len(states), action_count, len(states)))
    is_censored = np.zeros(len(log), bool) if log.censored is None else log.censored
    np.add.at(transition_counts, (sources, actions, destinations), ~(log.terminated | is_censored))
    pair_counts, censored_counts = np.zeros((2, len(states), action_count))
    np.add.at(pair_counts, (sources, actions), 1)
    np.add.at(censored_counts, (sources, actions), is_censored)
    # A censored row is not terminal, so it is distributed over the known successors of its pair.
    transition_counts *= (1 + censored_counts / transition_counts.sum(2).clip(1))[..., None]
    transitions = transition_counts / pair_counts.clip(1)[..., None]
    start_states = sources[log.starts] if log.starts is not None and log.starts.any() else sources
    start_counts = np.bincount(start_states, minlength=len(states))
    mdp = FiniteMDP(
        transitions, start_counts / start_counts.sum(), horizon, features=states, ends=1 - transitions.sum(2)
    )
    return _EmpiricalModel(
        mdp=mdp, pair_counts=pair_counts.astype(int), action_grid=action_grid, is_exact=is_exact
    )
