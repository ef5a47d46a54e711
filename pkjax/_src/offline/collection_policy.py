"""Policies that collect the rows that a log lacks."""

from typing import Any

import jax
import numpy as np
import scipy
from jaxtyping import Array, Float

from pkjax._src.core.pytree import Pytree
from pkjax._src.core.rows import find_first_match, find_unique_rows, get_bucket_size, pad_with_zeros
from pkjax._src.core.validation import as_key, check_concrete, make_numpy_rng
from pkjax._src.domains import Box
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.gram import gram
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.policies import NetworkPolicy, TablePolicy
from pkjax._src.measures import Measure
from pkjax._src.offline.coverage_problem import CoverageProblem
from pkjax._src.search.families import Points, compute_mdp_max_means
from pkjax._src.search.search_problem import build_search_problem, pad_search_problem
from pkjax._src.search.witness_batches import WitnessSolver

_FRANK_WOLFE_ITERATIONS = 48
# The largest probability of reaching a state is computed for this many states at once.
_REACH_BATCH_SIZE = 256
_MAX_TABLE_ENTRIES = 2e7
# A row counts for another cell by this power of their correlation, if there are at most this many pairs.
_OVERLAP_EXPONENT, _MAX_OVERLAP_PAIRS = 8, 6400
# The expected number of uniformly random actions before a worst policy's step, or in an estimated model.
_RANDOM_ACTION_COUNT = 0.2
# The probability of a uniformly random action from a worst policy's step on.
_FINAL_RANDOM_PROBABILITY = 0.5


def _compute_reach_probabilities(mdp: FiniteMDP, overlaps: Any) -> Float[np.ndarray, "S 1"]:
    """Return each state's largest mean overlap, over policies and steps."""
    state_count, action_count = mdp.shape
    state_overlaps = scipy.sparse.csr_array(overlaps[::action_count, ::action_count])
    size = min(get_bucket_size(state_count), _REACH_BATCH_SIZE)
    batches = []
    for start in range(0, state_count, size):
        tables = pad_with_zeros(state_overlaps[start : start + size].toarray(), size)[..., None].repeat(
            action_count, 2
        )
        batches.append(mdp.run_planner(compute_mdp_max_means, tables))
    return np.concatenate(batches)[:state_count, None]


def compute_effective_counts(
    problem: CoverageProblem, points: Float[Any, "Z D"], eps: np.float64
) -> Float[np.ndarray, " Z"]:
    """Return the number of rows at each point that, under `Delta()`, would give its point mass's response."""
    points = np.asarray(points)
    search = pad_search_problem(
        build_search_problem((Points(points[:1]),), problem.kernel, "transitions", problem.nu.points)
    )
    solver = WitnessSolver(search, pad_with_zeros(problem.nu.weights, len(search.nu.points)), eps)
    return problem.row_count * eps**2 / solver.evaluate_point_masses(points).clip(1e-12) ** 2


def compute_overlaps(kernel: Kernel, points: Float[Any, "Z D"], *, has_cells: bool) -> Any:
    """Return how much a row at one point counts for another, [Z, Z]. Cells may be finer than the kernel."""
    if not has_cells or len(points) > _MAX_OVERLAP_PAIRS:
        return scipy.sparse.csr_array(scipy.sparse.identity(len(points)))
    matrix = np.asarray(gram(kernel, points), float)
    norms = matrix.diagonal().clip(1e-30) ** 0.5
    return (matrix / norms / norms[:, None]) ** _OVERLAP_EXPONENT


def design_collection_table(
    mdp: FiniteMDP,
    counts: Float[np.ndarray, "S A"],
    overlaps: Any,
    row_count: int,
    target_table: Float[Any, "H S A"] | None,
    is_estimated: bool,
) -> Float[np.ndarray, "H S A"]:
    """Return the policy whose `row_count` rows minimize the sum over pairs of `(p^2 / count)^2`.

    p is the pair's largest probability at one step, under `target_table` or else any policy, so each term is
    the fourth power of a response. Frank-Wolfe gives a mixture of plans, which one Markov policy reproduces.
    """

    def sum_overlaps(values: np.ndarray) -> np.ndarray:
        return (overlaps @ values.ravel()).reshape(mdp.shape)

    if target_table is None:
        probabilities = _compute_reach_probabilities(mdp, overlaps)
    else:
        probabilities = np.asarray(mdp.compute_float64_occupancy(target_table)).max(0)
    totals = np.zeros((mdp.horizon, *mdp.shape))
    # Where the model never arrives, an episode continues with the target or with the mean of the plans.
    fallback = np.zeros_like(totals)
    for iteration in range(_FRANK_WOLFE_ITERATIONS):
        new_counts = sum_overlaps(totals.sum(0)) * (row_count * min(iteration / 8, 1) / (totals.sum() or 1))
        rewards = sum_overlaps(probabilities**4 / (counts + new_counts) ** 3)
        table = np.asarray(mdp._replace(rewards=rewards / rewards.max()).optimal_policy().table, float)
        totals += np.asarray(mdp.compute_float64_occupancy(table))
        fallback += table if target_table is None else target_table
    weights = totals + 1e-12 * fallback
    noise = _RANDOM_ACTION_COUNT / (mdp.horizon + 1) if is_estimated else 0
    return (1 - noise) * weights / weights.sum(2, keepdims=True) + noise / mdp.shape[1]


def loop_unlogged_pairs(mdp: FiniteMDP, nu: Measure) -> FiniteMDP:
    """Keep an episode in its state at each pair that `nu` lacks, since the real episode continues there."""
    logged_points = np.asarray(nu.points, float)[np.asarray(nu.weights) > 0]
    is_unlogged = (find_first_match(np.asarray(mdp.points, float), logged_points) < 0).reshape(mdp.shape)
    loops = is_unlogged[..., None] * np.eye(mdp.shape[0])[:, None]
    return mdp._replace(
        transitions=np.where(is_unlogged[..., None], loops, mdp.transitions), ends=mdp.ends * ~is_unlogged
    )


def add_uniform_neighbors(policy: TablePolicy) -> TablePolicy:
    """Act uniformly at all integer states that the table lacks. The nearest row to each is an added one."""
    features, table = np.asarray(policy.features, float), np.asarray(policy.table)
    dim = features.shape[1]
    if (features % 1).any() or 2 * dim * max(table.size, features.size) > _MAX_TABLE_ENTRIES:
        return policy
    offsets = np.vstack([np.eye(dim), -np.eye(dim)])
    neighbors = find_unique_rows((features[:, None] + offsets).reshape(-1, dim))[0]
    neighbors = neighbors[find_first_match(neighbors, features) < 0]
    table = np.pad(table, ((0, 0), (0, len(neighbors)), (0, 0)), constant_values=1 / table.shape[2])
    return policy._replace(table=table, features=np.vstack([features, neighbors]))


class ExploringPolicy(Pytree):
    """Follows `policy` to its target step, and from there takes half of its actions uniformly at random."""

    policy: NetworkPolicy

    @property
    def horizon(self) -> int:
        return self.policy.horizon

    @property
    def features(self) -> int:
        return self.policy.features

    def act(self, step: int, observation: Any, key: Array | None = None) -> np.ndarray:
        """Select actions as `NetworkPolicy.act` does. Without a key none is random."""
        check_concrete("step, observation and key", step, observation, key)
        actions = np.asarray(self.policy.act(step, observation, key))
        if key is None:
            return actions
        rng, space = make_numpy_rng(as_key(key)), self.policy.space
        target_step = int(jax.device_get(self.policy.target_step))
        probability = _RANDOM_ACTION_COUNT / target_step if step < target_step else _FINAL_RANDOM_PROBABILITY
        if isinstance(space, Box):
            is_random = rng.random((*actions.shape[:-1], 1)) < probability
            return np.where(is_random, rng.uniform(space.low, space.high, actions.shape), actions)
        return np.where(
            rng.random(actions.shape) < probability, rng.integers(space, size=actions.shape), actions
        )
