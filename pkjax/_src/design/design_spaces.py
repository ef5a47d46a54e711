"""The sets of designs that generative and episodic access allow.

A design is given by non-negative weights. With generative access there is one for each point. With episodic
access there is one for each step, state and action, and the design policy is proportional to them. The proofs
are in docs/methods.md#episodic-access.
"""

from typing import Any, Literal, get_args

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy import sparse
from scipy.optimize import linprog

from pkjax._src.core.precision import cast_floats, float64_context, jit_highest_precision
from pkjax._src.core.rows import pad_with_zeros
from pkjax._src.core.validation import AnyArray
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.planning import Dynamics, compute_occupancies, compute_optimal_actions
from pkjax._src.mdp.policies import TablePolicy

Access = Literal["generative", "episodic"]
DesignWeights = Float[np.ndarray, " W"]
_PointValues = Float[np.ndarray, " Z"]
_StepTable = Float[Array, "H S A"]

_MAX_DINKELBACH_ITERATIONS = 20
_INITIAL_POLICY_COUNT = 128
# With this many non-zero coefficients in its Bellman constraints, the linear program takes over ten seconds.
_MAX_BELLMAN_ENTRIES = 150_000
# The least action probability at the start of a round. An action of probability 0 has no gradient.
_MIN_ACTION_PROBABILITY = 1e-5


def validate_access(access: object) -> None:
    if not isinstance(access, str) or access not in get_args(Access):
        raise ValueError(f'access must be "generative" or "episodic"; got {access!r}')


class DesignSpace:
    """The designs of generative access: every distribution on the points."""

    # The dynamics that generate the design's rows, padded as the working set's are.
    dynamics: Dynamics | None = None
    # The worst-case relative error of each entry of `compute_point_weights`.
    relative_error = 0.0

    def compute_point_weights(self, weights: DesignWeights) -> _PointValues:
        """Return the distribution nu of the design."""
        return weights

    def pull_back_gradient(self, weights: DesignWeights, gradient: _PointValues) -> DesignWeights:
        """Convert a gradient with respect to nu to one with respect to `weights`."""
        return gradient

    def precondition_weights(self, weights: DesignWeights) -> DesignWeights:
        """Return weights for nearly the same design, in whose square roots the curvature is uniform."""
        return np.maximum(weights, 1e-9 * weights.max())

    def mix_with_uniform(self, weights: DesignWeights) -> DesignWeights:
        """Give every pair a positive weight, because the relaxation reaches pairs that no policy reaches."""
        return 0.98 * weights + 0.02 / len(weights)

    def build_policy(self, weights: DesignWeights) -> TablePolicy | None:
        return None

    def bound_max_mean(self, values: _PointValues) -> float:
        """Return an upper bound on the mean of the non-negative `values` under any design."""
        return values.max()

    def solve_mixture_lp(self, rows: Float[np.ndarray, "J Z"]) -> Float[np.ndarray, " J"] | None:
        """Return an unnormalized mixture of `rows` that minimizes `bound_max_mean`, or None on failure."""
        rows = rows / rows.max(1).min()
        # Maximize the total weight subject to a maximum of 1. That total is the minimax value's reciprocal.
        return linprog(-np.ones(len(rows)), rows.T, np.ones(rows.shape[1]), method="highs-ipm").x


def _normalize_actions(dynamics: Dynamics, weights: Float[AnyArray, " W"]) -> Any:
    """Return the action probabilities [H, S, A], with the array type of `weights`."""
    table = weights.reshape(dynamics.horizon, *dynamics.shape)
    return table / table.sum(2, keepdims=True)


def compute_row_distribution(dynamics: Dynamics, weights: Float[Array, " W"]) -> Float[Array, " Z"]:
    """Return the expected visits to each pair in an episode, divided by the episode's expected length."""
    visits = compute_occupancies(dynamics, _normalize_actions(dynamics, weights)).sum(0).ravel()
    return visits / visits.sum()


_jit_compute_row_distribution = jit_highest_precision(compute_row_distribution)
_jit_compute_occupancies = jit_highest_precision(compute_occupancies)


@jit_highest_precision
def _pull_back_gradient(dynamics: Dynamics, weights: Array, gradient: Array) -> Array:
    return jax.grad(lambda weights: compute_row_distribution(dynamics, weights) @ gradient)(weights)


@jit_highest_precision
def _plan_occupancy(dynamics: Dynamics, rewards: Float[Array, " Z"]) -> tuple[Array, _StepTable]:
    """Return the optimal return for `rewards` at every step, and an occupancy that attains it."""
    values, actions = compute_optimal_actions(dynamics, lambda _: rewards.reshape(*dynamics.shape, 1))
    policy = jax.nn.one_hot(actions[..., 0], dynamics.shape[1], dtype=rewards.dtype)
    return values[0], compute_occupancies(dynamics, policy)


class EpisodicDesignSpace(DesignSpace):
    """The distributions of the rows that policies log in complete episodes."""

    dynamics: Dynamics

    def __init__(self, mdp: FiniteMDP) -> None:
        self._mdp = mdp
        self.dynamics = cast_floats(mdp.dynamics, np.float64).pad_states()
        self._shape = mdp.horizon, *self.dynamics.shape
        self._pair_count = mdp.shape[0] * mdp.shape[1]
        self._padded_count = self._shape[1] * self._shape[2]
        # Each step of a forward or backward pass rounds at most `_padded_count` terms into one entry, after
        # normalizing over the actions. The row distribution is a quotient of two such results.
        self.relative_error = 4 * (mdp.horizon + 1) * (self._padded_count + mdp.shape[1] + 4) * 2.0**-53

    def get_policy_weights(self, table: Float[np.ndarray, "H S A"] | float) -> DesignWeights:
        """Return the weights of the policy with these action probabilities."""
        weights = np.ones(self._shape)
        weights[:, : self._mdp.shape[0]] = table
        return weights.ravel()

    def init_weights(self) -> DesignWeights:
        """Mix policies that each maximize the visits to the pairs that the earlier ones visited least."""
        occupancy = np.array(
            _jit_compute_occupancies(self.dynamics, np.full(self._shape, 1 / self._shape[2]))
        )
        for _ in range(_INITIAL_POLICY_COUNT):
            occupancy += self._plan_occupancy(1 / (occupancy.sum(0).ravel() + 1e-9))[1]
        return self.precondition_weights(occupancy.ravel() + 1e-300)

    def compute_point_weights(self, weights: DesignWeights) -> _PointValues:
        with float64_context():
            return np.asarray(_jit_compute_row_distribution(self.dynamics, weights))[: self._pair_count]

    def pull_back_gradient(self, weights: DesignWeights, gradient: _PointValues) -> DesignWeights:
        padded_gradient = pad_with_zeros(gradient, self._padded_count)
        return np.asarray(_pull_back_gradient(self.dynamics, weights, padded_gradient))

    def precondition_weights(self, weights: DesignWeights) -> DesignWeights:
        policy = _normalize_actions(self.dynamics, weights).clip(_MIN_ACTION_PROBABILITY)
        state_occupancy = np.asarray(_jit_compute_occupancies(self.dynamics, policy)).sum(2, keepdims=True)
        weights = (policy * (state_occupancy + 1e-6)).ravel()
        return weights / weights.sum()

    def mix_with_uniform(self, weights: DesignWeights) -> DesignWeights:
        # Uniform actions would compound over the steps, and no policy covers the unreachable pairs.
        return self.precondition_weights(weights)

    def build_policy(self, weights: DesignWeights) -> TablePolicy:
        table = _normalize_actions(self.dynamics, weights)[:, : self._mdp.shape[0]]
        return TablePolicy(table, self._mdp.features)

    def _plan_occupancy(self, rewards: _PointValues) -> tuple[float, Float[np.ndarray, "H S A"]]:
        value, occupancy = _plan_occupancy(self.dynamics, pad_with_zeros(rewards, self._padded_count))
        return float(value), np.asarray(occupancy)

    def bound_max_mean(self, values: _PointValues) -> float:
        # Dinkelbach's iteration increases `mean` to the maximum. The final bound holds for any `mean`.
        mean = 0.0
        for _ in range(_MAX_DINKELBACH_ITERATIONS):
            visits = self._plan_occupancy(values - mean)[1].sum(0).ravel()[: self._pair_count]
            previous_mean, mean = mean, visits @ values / visits.sum()
            if mean <= previous_mean * (1 + 1e-9):
                break
        excess, _ = self._plan_occupancy(values - mean + self.relative_error * (values + mean))
        # An episode has at least one row.
        return (mean + max(excess, 0) / float(self.dynamics.initial.sum())) * (1 + self.relative_error)

    def _build_bellman_constraints(self) -> tuple[sparse.csr_array, np.ndarray] | None:
        """Return the matrix of `P V_(h+1) - V_h` on the reachable states, and the pair of each row."""
        mdp = self._mdp
        state_count, action_count = mdp.shape
        is_reachable = mdp.find_reachable_states()
        tables = np.asarray(mdp.transitions).reshape(-1, self._pair_count, state_count)
        entry_counts = np.count_nonzero(tables, axis=2).reshape(-1, *mdp.shape).sum(2) + action_count
        if (is_reachable * entry_counts).sum() > _MAX_BELLMAN_ENTRIES:
            return None
        pairs = [np.flatnonzero(mask.repeat(action_count)) for mask in is_reachable]
        matrices = list(map(sparse.csr_array, tables))
        transitions = sparse.block_diag([matrices[h % len(tables)][rows] for h, rows in enumerate(pairs)])
        states = np.flatnonzero(is_reachable).repeat(action_count)
        identity = sparse.eye_array(is_reachable.size, format="csr")
        shift = sparse.eye_array(is_reachable.size, k=state_count)
        matrix = sparse.csr_array(transitions @ shift - identity[states])
        return matrix[:, is_reachable.ravel()], np.concatenate(pairs)

    def solve_mixture_lp(self, rows: Float[np.ndarray, "J Z"]) -> Float[np.ndarray, " J"] | None:
        """Maximize the total of q, subject to no policy having a positive return for `q @ rows - 1`.

        The variables are q, its mixture F on the reachable pairs, and the state values V.
        """
        if (constraints := self._build_bellman_constraints()) is None:
            return None
        bellman, row_pairs = constraints
        pairs, pair_indices = np.unique(row_pairs, return_inverse=True)
        identity = sparse.eye_array(len(pairs), format="csr")
        initial = self.dynamics.initial[self.dynamics.initial > 0]
        matrix = sparse.block_array(
            [
                [sparse.csr_array(rows[:, pairs].T / self.bound_max_mean(rows[-1])), -identity, None],
                [None, identity[pair_indices], bellman],
                [None, None, sparse.csr_array(pad_with_zeros(initial, bellman.shape[1])[None])],
            ]
        )
        limits = np.concatenate([np.zeros(len(pairs)), np.ones(len(row_pairs)), [0]])
        is_mixture = np.arange(matrix.shape[1]) < len(rows)
        bounds = np.column_stack([np.where(is_mixture, 0, -np.inf), np.full(len(is_mixture), np.inf)])
        solution = linprog(-1.0 * is_mixture, matrix, limits, bounds=bounds, method="highs-ipm")
        return None if solution.x is None else solution.x[is_mixture]
