"""Batched dynamic programming over the transition operator of a finite MDP.

Axes are H for steps, S for states, A for actions and B for the batch. The batch axis is last.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pkjax._src.core.precision import jit_highest_precision
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.rows import find_unique_rows, get_fine_bucket_size, pad_with_zeros
from pkjax._src.core.validation import AnyArray, is_traced

# Gathering a successor costs about as much as this many multiply-adds of a matrix product.
_GATHER_COST = 8
# Dynamics with fewer states are always dense, so that equal shapes share compiled code.
_MIN_SPARSE_STATES = 24
_MAX_SPARSE_SUCCESSORS = 32
# Tables with fewer entries are cheap in dense form, and share their compiled code.
_MIN_DEDUPLICATION_SIZE = 10**6
# With more state-action pairs, a search would spend longer on the padding than on compiling.
MAX_PADDED_PAIRS = 2048
# Covers 100,000 deterministic policies, which have at most twice as many distributions if they differ at
# every step.
_MAX_ENUMERATED_DISTRIBUTIONS = 2**18
_MAX_ENUMERATED_ENTRIES = 2**23

PairBatch = Float[Array, "S A B"]
# Maps a step to its table, so that the tables of all steps are never in memory together.
_PairBatchFn = Callable[[Array], PairBatch]


def get_padded_state_count(state_count: int, action_count: int) -> int:
    is_large = state_count * action_count > MAX_PADDED_PAIRS
    return state_count if is_large else get_fine_bucket_size(state_count)


class Dynamics(Pytree, abc.ABC):
    """An initial distribution and a transition operator, whose rows sum to less than 1 on termination."""

    initial: Float[AnyArray, " S"]
    # The first axis has length 1 if the dynamics are the same at every step.
    probabilities: Float[AnyArray, "H S A successors"]
    horizon: int = static()

    @property
    def is_stationary(self) -> bool:
        return len(self.probabilities) == 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.probabilities.shape[1], self.probabilities.shape[2]

    @property
    def padded_state_count(self) -> int:
        return get_padded_state_count(*self.shape)

    def pad_states(self) -> Self:
        """Append unreachable states, up to `padded_state_count`."""
        state_count = self.padded_state_count
        if state_count == self.shape[0]:
            return self
        return self._pad_tables(state_count)._replace(initial=pad_with_zeros(self.initial, state_count))

    @abc.abstractmethod
    def _pad_tables(self, state_count: int) -> Self:
        """Extend every field but `initial` to `state_count` states."""

    def _get_step_table(self, table: AnyArray, step: Array | int) -> Any:
        """Index `table` by `step`. The result has the array type of `table`."""
        return table[0] if self.is_stationary else table[step]

    @abc.abstractmethod
    def compute_expectation(self, step: Array, values: Float[Array, "S B"]) -> PairBatch:
        """Return the mean of `values` at the next state. Termination has value 0."""

    def get_transition_rows(self, step: int, state: int) -> Float[np.ndarray, "A S"]:
        """Return the transition probabilities from `state`, for concrete dynamics."""
        return self._get_step_table(self.probabilities, step)[state]

    def push_forward(self, step: Array, occupancy: PairBatch) -> Float[Array, "S B"]:
        """Return the next state distribution, by the transpose of `compute_expectation`."""
        transpose = jax.linear_transpose(functools.partial(self.compute_expectation, step), occupancy[:, 0])
        return transpose(occupancy)[0]


class _DenseDynamics(Dynamics):
    def _pad_tables(self, state_count: int) -> Self:
        probabilities = pad_with_zeros(self.probabilities, state_count, 3)
        return self._replace(probabilities=pad_with_zeros(probabilities, state_count, 1))

    def compute_expectation(self, step: Array, values: Array) -> Array:
        return self._get_step_table(self.probabilities, step) @ values


class _SparseDynamics(Dynamics):
    successors: Int[AnyArray, "H S A successors"]

    def _pad_tables(self, state_count: int) -> Self:
        return self._replace(
            probabilities=pad_with_zeros(self.probabilities, state_count, 1),
            successors=pad_with_zeros(self.successors, state_count, 1),
        )

    def compute_expectation(self, step: Array, values: Array) -> Array:
        probabilities = self._get_step_table(self.probabilities, step)
        next_values = values.take(self._get_step_table(self.successors, step), 0, mode="clip")
        # A sum of slices fuses with its consumer, which a reduction does not.
        terms = (probabilities[..., k, None] * next_values[:, :, k] for k in range(probabilities.shape[-1]))
        return functools.reduce(jnp.add, terms)

    def push_forward(self, step: Array, occupancy: Array) -> Array:
        """Scatter whole rows once, which is faster than the transpose of `compute_expectation`."""
        flows = self._get_step_table(self.probabilities, step)[..., None] * occupancy[:, :, None]
        flows = flows.reshape(-1, occupancy.shape[-1])
        successors = self._get_step_table(self.successors, step).ravel()
        return jax.ops.segment_sum(flows, successors, len(occupancy), mode="promise_in_bounds")

    def get_transition_rows(self, step: int, state: int) -> np.ndarray:
        rows = np.zeros(self.shape[::-1])
        indices = np.arange(len(rows))[:, None], self._get_step_table(self.successors, step)[state]
        np.add.at(rows, indices, super().get_transition_rows(step, state))
        return rows


class _DeduplicatedDynamics(Dynamics):
    """`probabilities` [H, U, S] holds only the U unique rows, and `row_indices` maps each pair to its row."""

    row_indices: Int[AnyArray, "S A"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_indices.shape[0], self.row_indices.shape[1]

    def _pad_tables(self, state_count: int) -> Self:
        rows = pad_with_zeros(self.probabilities, get_fine_bucket_size(self.probabilities.shape[1]), 1)
        return self._replace(
            probabilities=pad_with_zeros(rows, state_count, 2),
            row_indices=pad_with_zeros(self.row_indices, state_count),
        )

    def compute_row_expectation(self, step: Array, values: Float[Array, "S B"]) -> Float[Array, "U B"]:
        return self._get_step_table(self.probabilities, step) @ values

    def compute_expectation(self, step: Array, values: Array) -> Array:
        return self.compute_row_expectation(step, values).take(self.row_indices, 0, mode="clip")

    def get_transition_rows(self, step: int, state: int) -> np.ndarray:
        return self._get_step_table(self.probabilities, step)[self.row_indices[state]]


def _deduplicate_transitions(
    transitions: Float[AnyArray, "H S A S"], initial: Float[AnyArray, " S"], horizon: int
) -> _DeduplicatedDynamics | None:
    """Return None if more than half of the rows of the concrete `transitions` are unique."""
    rows = transitions.reshape(len(transitions), -1, len(initial))
    # Hash the bit patterns, because rows may differ in the last bit only.
    bits = np.ascontiguousarray(rows, np.float64).view(np.uint64)
    multipliers = np.random.default_rng(0).integers(2**63, size=bits[:, 0].shape, dtype=np.uint64) * 2 + 1
    hashes = np.einsum("hzs,hs->z", bits ^ (bits >> 32), multipliers)
    _, unique_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    if 2 * len(unique_indices) > len(inverse) or not np.array_equal(rows[:, unique_indices[inverse]], rows):
        return None
    return _DeduplicatedDynamics(
        initial=initial,
        probabilities=rows[:, unique_indices],
        horizon=horizon,
        row_indices=inverse.astype(np.int32).reshape(len(initial), -1),
    )


def _count_max_successors(transitions: Float[AnyArray, "... S"]) -> int:
    return max(np.count_nonzero(transitions, axis=-1).max(), 1)


def sparsify_transitions(
    transitions: Float[np.ndarray, "*rows S"], successor_count: int | None = None
) -> tuple[Float[np.ndarray, "*rows successors"], Int[np.ndarray, "*rows successors"]]:
    """Return each row's positive probabilities, zero-padded to `successor_count`, and their next states."""
    successor_count = successor_count or _count_max_successors(transitions)
    successors = np.argsort(transitions == 0, axis=-1, kind="stable")[..., :successor_count].astype(np.int32)
    return np.take_along_axis(transitions, successors, -1), successors


def build_dynamics(
    transitions: Float[AnyArray, "*H S A S"], initial: Float[AnyArray, " S"], horizon: int
) -> Dynamics:
    """Return the fastest representation of `transitions`: sparse, deduplicated or dense."""
    transitions = transitions.reshape(-1, *transitions.shape[-3:])
    if not is_traced(transitions):
        successor_count = _count_max_successors(transitions)
        is_sparse = max(successor_count * _GATHER_COST, _MIN_SPARSE_STATES) <= len(initial)
        if is_sparse and successor_count <= _MAX_SPARSE_SUCCESSORS:
            probabilities, successors = sparsify_transitions(np.asarray(transitions), successor_count)
            return _SparseDynamics(
                initial=initial, probabilities=probabilities, horizon=horizon, successors=successors
            )
        if transitions[0].size >= _MIN_DEDUPLICATION_SIZE and (
            dynamics := _deduplicate_transitions(transitions, initial, horizon)
        ):
            return dynamics
    return _DenseDynamics(initial, transitions, horizon)


def get_action_dtype(action_count: int) -> type:
    return jnp.int8 if action_count <= 16 else jnp.int32


def _maximize_over_actions(q: PairBatch) -> tuple[Float[Array, "S B"], Int[Array, "S B"]]:
    """Return the max and the argmax. Comparing slices is several times faster than XLA's argmax."""
    dtype = get_action_dtype(q.shape[1])
    if q.shape[1] > 16:
        return q.max(1), q.argmax(1).astype(dtype)
    values, actions = q[:, 0], jnp.zeros_like(q[:, 0], dtype)
    for a in range(1, q.shape[1]):
        values, actions = jnp.maximum(values, q[:, a]), jnp.where(q[:, a] > values, a, actions)
    return values, actions


def compute_optimal_actions(
    dynamics: Dynamics, get_rewards: _PairBatchFn
) -> tuple[Float[Array, " B"], Int[Array, "H S B"]]:
    """Solve the Bellman optimality equation for `get_rewards(step)`. Return the returns and the actions."""

    def apply_backup(values: Array, step: Array) -> tuple[Array, Array]:
        return _maximize_over_actions(get_rewards(step) + dynamics.compute_expectation(step, values))

    steps = jnp.arange(dynamics.horizon)
    final_values = jnp.zeros_like(get_rewards(steps[0])[:, 0])
    values, actions = jax.lax.scan(apply_backup, final_values, steps, reverse=True)
    return jnp.matmul(dynamics.initial, values), actions


def compute_action_values(
    dynamics: Dynamics, rewards: Float[Array, "H S A B"], reduce_actions: Callable[[Array, PairBatch], Array]
) -> Float[Array, "H S A B"]:
    """Solve the Bellman equation `Q_h = r_h + P_h V_{h+1}`, where `V_h = reduce_actions(h, Q_h)`."""

    def apply_backup(values: Array, step: Array) -> tuple[Array, Array]:
        q = rewards[step] + dynamics.compute_expectation(step, values)
        return reduce_actions(step, q), q

    final_values = jnp.zeros_like(rewards[0, :, 0])
    return jax.lax.scan(apply_backup, final_values, jnp.arange(dynamics.horizon), reverse=True)[1]


@jit_highest_precision
def compute_optimal_action_values(
    dynamics: Dynamics, rewards: Float[Array, "*H S A"]
) -> Float[Array, "H S A"]:
    """Solve the Bellman optimality equation for Q."""
    rewards = jnp.broadcast_to(rewards, (dynamics.horizon, *rewards.shape[-2:]))
    return compute_action_values(dynamics, rewards[..., None], lambda _, q: q.max(1))[..., 0]


def plan_for_step(dynamics: Dynamics, rewards: PairBatch, steps: Int[Array, " B"]) -> Int[Array, "H S B"]:
    """Return the optimal actions if `rewards[..., b]` is received at `steps[b]` only. Later actions are 0."""
    final_values, final_actions = _maximize_over_actions(rewards)
    max_step = steps.max()

    def apply_backup(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        next_values, policy = carry
        step = max_step - index
        values, actions = _maximize_over_actions(dynamics.compute_expectation(step, next_values))
        is_final = step == steps
        actions = jnp.where(is_final, final_actions, actions)
        values = jnp.where(is_final, final_values, values)
        policy = jax.lax.dynamic_update_index_in_dim(policy, actions, step, 0, allow_negative_indices=False)
        return values, policy

    values = jnp.zeros_like(final_values)
    policy = jnp.zeros((dynamics.horizon, *final_actions.shape), final_actions.dtype)
    return jax.lax.fori_loop(jnp.zeros_like(max_step), max_step + 1, apply_backup, (values, policy))[1]


def compute_occupancies(dynamics: Dynamics, policy: Float[Array, "H S A"]) -> Float[Array, "H S A"]:
    """Return the state-action distribution of `policy` at every step."""

    def advance_step(distribution: Array, step: Array) -> tuple[Array, Array]:
        occupancy = distribution[:, None] * policy[step]
        return dynamics.push_forward(step, occupancy[..., None])[:, 0], occupancy

    return jax.lax.scan(advance_step, jnp.asarray(dynamics.initial), jnp.arange(dynamics.horizon))[1]


def compute_step_occupancies(
    dynamics: Dynamics, get_policies: _PairBatchFn, steps: Int[Array, " B"]
) -> PairBatch:
    """Return the state-action distribution of policy b at `steps[b]`."""

    def advance_step(carry: tuple[Array, Array], step: Array) -> tuple[tuple[Array, Array], None]:
        distributions, result = carry
        occupancies = distributions[:, None] * get_policies(step)
        return (dynamics.push_forward(step, occupancies), jnp.where(step == steps, occupancies, result)), None

    distributions = jnp.broadcast_to(dynamics.initial[:, None], (len(dynamics.initial), len(steps)))
    carry = distributions, jnp.zeros_like(get_policies(steps[0]))
    return jax.lax.scan(advance_step, carry, jnp.arange(dynamics.horizon))[0][1]


def compute_deterministic_occupancies(
    dynamics: Dynamics, actions: Int[Array, "H S B"], steps: Int[Array, " B"]
) -> PairBatch:
    """Return `compute_step_occupancies` for deterministic policies, in the dtype of `dynamics`.

    The loop stops at `steps.max()`, so the result is not differentiable.
    """
    action_indices = jnp.arange(dynamics.shape[1], dtype=actions.dtype)[:, None]

    def split_by_action(distributions: Array, step_actions: Array) -> PairBatch:
        return jnp.where(step_actions[:, None] == action_indices, distributions[:, None], 0)

    def advance_step(step: Array, distributions: Array) -> Array:
        is_running = step < steps
        occupancies = split_by_action(distributions, actions[step])
        return jnp.where(is_running, dynamics.push_forward(step, occupancies), distributions)

    distributions = jnp.broadcast_to(dynamics.initial[:, None], actions.shape[1:])
    distributions = jax.lax.fori_loop(jnp.zeros_like(steps[0]), steps.max(), advance_step, distributions)
    return split_by_action(distributions, jnp.take_along_axis(actions, steps[None, None], 0, mode="clip")[0])


def _sweep_final_steps(
    dynamics: Dynamics,
    final_values: Array,
    backup: Callable[[Array, Array], Array],
    compute_mean: Callable[[Array], Array],
) -> Array:
    """For each step h, apply `backup` from `final_values` at h down to step 0, and then `compute_mean`."""
    steps = jnp.arange(dynamics.horizon)
    backup = jax.checkpoint(backup, prevent_cse=False)
    if dynamics.is_stationary:
        # The values depend only on the number of remaining steps, so one sweep covers every h.
        return jax.lax.scan(
            lambda values, step: (backup(step, values), compute_mean(values)), final_values, steps
        )[1]

    @jax.checkpoint
    def sweep_from_step(final_step: Array) -> Array:
        def apply_backup(values: Array, step: Array) -> tuple[Array, None]:
            return jax.lax.cond(step < final_step, backup, lambda _, values: values, step, values), None

        return compute_mean(jax.lax.scan(apply_backup, final_values, steps, reverse=True)[0])

    return jax.lax.map(sweep_from_step, steps)


def compute_max_means(dynamics: Dynamics, f: PairBatch) -> Float[Array, "H B"]:
    """Return, for each step, the maximum over policies of the mean of `f` at that step."""
    return _sweep_final_steps(
        dynamics,
        f.max(1),
        lambda step, values: dynamics.compute_expectation(step, values).max(1),
        lambda values: jnp.matmul(dynamics.initial, values),
    )


def maximize_joint_actions(
    compute_q: Callable[[Array], Float[Array, "S A S"]], action_count: int
) -> Float[Array, "S S"]:
    """Maximize Q over the actions of two copies of the MDP, which must be equal where their states are.

    `compute_q(a)` is Q when the second copy takes action `a`.
    """
    q_struct = jax.eval_shape(compute_q, jnp.array(0))
    is_same_state = jnp.eye(q_struct.shape[0], dtype=bool)

    def update_maximum(a: Array, values: Array) -> Array:
        q = compute_q(a)
        return jnp.maximum(values, jnp.where(is_same_state, q[:, a], _maximize_over_actions(q)[0]))

    values = jnp.full(is_same_state.shape, -jnp.inf, q_struct.dtype)
    return jax.lax.fori_loop(0, action_count, update_maximum, values)


def _maximize_joint_rows(q: Float[Array, "U U"], row_indices: Int[AnyArray, "S A"]) -> Float[Array, "S S"]:
    """Return `maximize_joint_actions`, given Q for each pair of unique transition rows."""

    def maximize_first_axis(table: Array) -> Array:
        def update_maximum(values: Array, indices: AnyArray) -> tuple[Array, None]:
            return jnp.maximum(values, table[indices]), None

        return jax.lax.scan(update_maximum, table[row_indices[:, 0]], row_indices.T[1:])[0]

    return jnp.where(
        jnp.eye(len(row_indices), dtype=bool),
        maximize_first_axis(q.diagonal()),
        maximize_first_axis(maximize_first_axis(q).T),
    )


def bound_two_copy_means(
    dynamics: Dynamics, final_values: Float[Array, "S S"], max_step: Array | None = None
) -> Float[Array, " H"]:
    """Bound, for each step, the mean of `final_values` at the states of two independent copies of a policy.

    `final_values` is symmetric. Planning the copies jointly is a relaxation, so the result is an upper bound.
    Its entries after `max_step` are unspecified.
    """

    def apply_backup(step: Array, values: Array) -> Array:
        if isinstance(dynamics, _DeduplicatedDynamics):
            q = dynamics.compute_row_expectation(step, dynamics.compute_row_expectation(step, values).T)
            return _maximize_joint_rows(q, dynamics.row_indices)
        means = dynamics.compute_expectation(step, values).transpose(1, 2, 0)
        return maximize_joint_actions(lambda a: dynamics.compute_expectation(step, means[a]), len(means))

    def backup_if_needed(step: Array, values: Array) -> Array:
        is_needed = step < (dynamics.horizon - 1 if max_step is None else max_step)
        return jax.lax.cond(is_needed, apply_backup, lambda _, values: values, step, values)

    return _sweep_final_steps(
        dynamics, final_values, backup_if_needed, lambda values: dynamics.initial @ values @ dynamics.initial
    )


class DeterministicOccupancies(NamedTuple):
    """J state-action distributions, each stored as a state distribution and one action per state."""

    state_distributions: Float[np.ndarray, "J S"]
    actions: Int[np.ndarray, "J S"]

    def build_tables(
        self, indices: Int[np.ndarray, " B"], shape: tuple[int, int]
    ) -> Float[np.ndarray, "S A B"]:
        """Return the distributions at `indices` as dense tables, zero-padded to `shape`."""
        rho = np.zeros((*shape, len(indices)))
        states = np.arange(self.state_distributions.shape[1])
        rho[states, self.actions[indices], np.arange(len(indices))[:, None]] = self.state_distributions[
            indices
        ]
        return rho


def _deduplicate_distributions(distributions: Float[np.ndarray, "J S"]) -> Float[np.ndarray, "U S"]:
    is_used = np.append(True, distributions[:, 1:].any(0))
    return distributions[np.unique(find_unique_rows(distributions[:, is_used])[1], return_index=True)[1]]


def _enumerate_decision_rules(
    distributions: Float[np.ndarray, "U S"], action_count: int
) -> DeterministicOccupancies:
    """Pair each state distribution with every assignment of actions to the states in its support."""
    support = distributions > 0
    # The digits of a rule's index in base `action_count` are its actions.
    digit_weights = action_count ** (support.cumsum(1) - support)
    rule_counts = action_count ** support.sum(1)
    rows = np.arange(len(distributions)).repeat(rule_counts)
    rule_indices = np.arange(len(rows)) - (rule_counts.cumsum() - rule_counts)[rows]
    actions = rule_indices[:, None] // digit_weights[rows] % action_count * support[rows]
    return DeterministicOccupancies(distributions[rows], actions)


def enumerate_occupancies(dynamics: Dynamics, steps: tuple[int, ...]) -> DeterministicOccupancies | None:
    """Return the distributions of all deterministic policies at `steps`, or None if there are too many.

    `dynamics` is concrete and float64.
    """
    state_count, action_count = dynamics.shape
    max_rule_count = min(_MAX_ENUMERATED_DISTRIBUTIONS, _MAX_ENUMERATED_ENTRIES / state_count)

    def count_rules(distributions: np.ndarray) -> float:
        return np.exp(np.minimum((distributions > 0).sum(1) * np.log(action_count), 50)).sum()

    current = np.asarray(dynamics.initial)[None]
    collected = current[:0]
    for step in range(max(steps) + 1):
        if step in steps:
            collected = _deduplicate_distributions(np.vstack([collected, current]))
        if max(count_rules(collected), count_rules(current)) > max_rule_count:
            return None
        if step < max(steps):
            distributions, actions = _enumerate_decision_rules(current, action_count)
            current = np.zeros_like(distributions)
            for state in np.flatnonzero(distributions.any(0)).tolist():
                mask = distributions[:, state] > 0
                transitions = dynamics.get_transition_rows(step, state)[actions[mask, state]]
                current[mask] += distributions[mask, state, None] * transitions
            current = _deduplicate_distributions(current)
    return _enumerate_decision_rules(collected, action_count)
