"""The dynamics model of a log with recurring states and discrete actions: the frequencies of its outcomes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pkjax._src.core.rows import find_first_match, find_row_indices, find_unique_rows
from pkjax._src.core.validation import AnyArray, get_array_namespace
from pkjax._src.dynamics.base import (
    Dynamics,
    Prediction,
    StepFunction,
    check_float32_resolution,
    get_log_fields,
)
from pkjax._src.dynamics.training_rows import TrainingRows, advance_states
from pkjax._src.logs.step_dependence import find_step_boundaries

MAX_TABLE_ENTRIES = 3e7
# The largest weight, in rows, of a state's pooled outcomes in each of its pairs. It keeps a pair that was
# logged once from being a certain self-loop.
_MAX_PRIOR_COUNT = 0.25
# The number of random functions of the next state on which dependence on the step or the history is tested.
_PROJECTION_COUNT = 4


class CountDynamics(Dynamics):
    """The U distinct outcomes of the logged pairs, sorted by `(class of steps, state, action)`.

    A pair also has `prior_count` rows of its state's pooled outcomes. A state without rows has its class's.
    """

    _: dataclasses.KW_ONLY
    states: Float[AnyArray, "S d"]
    step_boundaries: Int[AnyArray, " C-1"]
    # The index of each outcome's pair in an array [C, S, A].
    pairs: Int[AnyArray, " U"]
    # The index of the next state, or S for termination.
    successors: Int[AnyArray, " U"]
    counts: Float[AnyArray, " U"]
    reward_means: Float[AnyArray, " U"]
    reward_variances: Float[AnyArray, " U"]
    prior_count: Float[AnyArray, ""]

    @property
    def table_shape(self) -> tuple[int, int, int]:
        assert isinstance(self.action_space, int)
        return len(self.step_boundaries) + 1, len(self.states), self.action_space

    def _find_outcome_ranges(self, states: AnyArray, actions: AnyArray, steps: AnyArray) -> tuple[Any, Any]:
        """Return the ranges [2, n] of the outcomes of each pair, and of those that are pooled for it."""
        xp = get_array_namespace(states, actions, steps)
        _, state_count, action_count = self.table_shape
        class_start = (steps[..., None] >= self.step_boundaries).sum(-1) * state_count * action_count
        state_start = class_start + states * action_count
        starts = xp.stack([state_start + actions, state_start, class_start])
        sizes = np.reshape([1, action_count, state_count * action_count], (3, *[1] * states.ndim))
        ranges = xp.searchsorted(self.pairs, xp.stack([starts, starts + sizes]))
        return ranges[:, 0], xp.where(ranges[0, 1] < ranges[1, 1], ranges[:, 1], ranges[:, 2])

    def _find_states(self, observations: Float[np.ndarray, "n d"]) -> Int[np.ndarray, " n"]:
        """Return the index of each observation in `states`, or -1."""
        indices = find_row_indices(observations, np.asarray(self.states))
        return find_first_match(observations, self.states) if indices is None else indices

    def _predict_rows(self, observations: np.ndarray, actions: np.ndarray, steps: np.ndarray) -> Prediction:
        states, indices = np.asarray(self.states), self._find_states(observations)
        is_running = self.successors < len(states)
        changes = (states - states[0])[self.successors * is_running] * is_running[:, None]
        rewards = self.reward_means - self.reward_means[0]
        moments = np.c_[
            np.ones(len(rewards)),
            is_running,
            rewards,
            rewards**2 + self.reward_variances,
            changes,
            changes**2,
        ]
        totals = np.pad((self.counts[:, None] * moments).cumsum(0), ((1, 0), (0, 0)))
        ranges = self._find_outcome_ranges(indices, actions[:, 0].astype(int), steps)
        own, pooled = (totals[stop] - totals[start] for start, stop in ranges)
        own, pooled = (
            np.where(indices[:, None] < 0, 0, own),
            np.where(indices[:, None] < 0, totals[-1], pooled),
        )
        sums = own + np.where(own[:, :1] > 0, self.prior_count, 1) * pooled / pooled[:, :1]
        survival, reward, reward_square = (sums[:, 1:4] / sums[:, :1]).T
        change, change_square = np.split(sums[:, 4:] / sums[:, 1:2].clip(1e-12), 2, 1)
        # The mean's own variance is that of one row, divided by the row count.
        inflation = 1 + 1 / own[:, 0].clip(1)
        return Prediction(
            next_observations=np.where(survival[:, None] > 0, states[0] + change, observations),
            next_observations_std=np.sqrt(inflation[:, None] * (change_square - change**2).clip(0)),
            rewards=self.reward_means[0] + reward,
            rewards_std=np.sqrt(inflation * (reward_square - reward**2).clip(0)),
            termination=1 - survival,
        )

    def _make_step_function(self, rng: np.random.Generator | None) -> StepFunction:
        check_float32_resolution(self.states)
        weights, reward_means, reward_stds = self.counts, self.reward_means, np.sqrt(self.reward_variances)
        if rng is not None:
            weights = rng.gamma(self.counts)
            reward_means = rng.normal(reward_means, reward_stds / np.sqrt(self.counts))
        # Each pair's weights sum to its row count, so that a draw doesn't change the pooled outcomes' weight.
        pair_indices = np.unique(self.pairs, return_inverse=True)[1]
        weights = (
            weights
            * (np.bincount(pair_indices, self.counts) / np.bincount(pair_indices, weights))[pair_indices]
        )
        cumulative = np.append(0, weights.cumsum())

        def sample_step(key: Array, h: Array, state: Array, action: Array) -> tuple[Array, Array, Array]:
            states, totals = jnp.asarray(self.states), jnp.asarray(cumulative)
            index = jnp.abs(states - jnp.ravel(state)).sum(1).argmin()
            own, pooled = self._find_outcome_ranges(
                index, jnp.asarray(action, int).reshape(()), jnp.asarray(h)
            )
            uniforms = jax.random.uniform(key, (3,), minval=1e-7)
            count = totals[own[1]] - totals[own[0]]
            start, stop = jnp.where(uniforms[0] * (count + self.prior_count) < count, own, pooled)
            position = totals[start] + uniforms[1] * (totals[stop] - totals[start])
            outcome = (jnp.searchsorted(totals, position) - 1).clip(start, stop - 1)
            successor, mean, std = (
                jnp.asarray(table)[outcome] for table in (self.successors, reward_means, reward_stds)
            )
            done = successor == len(states)
            return (
                states[jnp.where(done, index, successor)],
                mean + std * jax.scipy.special.ndtri(uniforms[2]),
                done,
            )

        return sample_step


def sum_within_squares(
    groups: Int[np.ndarray, " n"], values: Float[np.ndarray, "n c"]
) -> tuple[np.ndarray, int]:
    """Return the sums of squared deviations from the means of `groups`, and the degrees of freedom."""
    groups = np.unique(groups, return_inverse=True)[1]
    counts = np.bincount(groups)
    squares = [
        np.square(column - (np.bincount(groups, column) / counts)[groups]).sum() for column in values.T
    ]
    return np.array(squares), len(groups) - len(counts)


def _measure_history_share(pairs: np.ndarray, previous_pairs: np.ndarray, targets: np.ndarray) -> float:
    """Return the largest significant fraction of a column's variance that the previous pair explains."""
    pairs = np.unique(pairs, return_inverse=True)[1]
    _, first_rows, cells = np.unique(
        pairs * (previous_pairs.max() + 2) + previous_pairs + 1, return_index=True, return_inverse=True
    )
    counts = np.bincount(pairs)
    # If histories are permuted within a pair, they explain this fraction of its squares, on average.
    expected_fractions = (np.bincount(pairs[first_rows]) - 1) / (counts - 1).clip(1)
    shares = [0.0]
    for column in targets.T[np.ptp(targets, axis=0) > 0]:
        column = column / column.std()
        deviations = column - (np.bincount(pairs, column) / counts)[pairs]
        explained = np.square(np.bincount(cells, deviations)) @ (1 / np.bincount(cells))
        excess = explained - expected_fractions[pairs] @ deviations**2
        # The fourth moment allows for rare outcomes.
        if excess > 5 * np.sqrt(
            2 * (expected_fractions * (1 - expected_fractions))[pairs] @ deviations**4
        ) + 1e-6 * len(pairs):
            shares.append(excess / (len(pairs) - len(first_rows)))
    return min(max(shares), 1)


def _impute_successors(rows: TrainingRows, pairs: np.ndarray, successors: np.ndarray) -> np.ndarray:
    """Give each censored row the successor of a row with its pair, or else with the nearest pair."""
    censored = np.flatnonzero(~rows.has_next_observation & ~rows.terminated)
    if not len(censored) or not len(donors := np.flatnonzero(rows.has_next_observation)):
        return successors
    donors = donors[np.argsort(pairs[donors], kind="stable")]
    start, stop = np.searchsorted(pairs[donors], [pairs[censored], pairs[censored] + 1])
    positions = start + (np.random.default_rng(0).random(len(censored)) * (stop - start)).astype(int)
    successors = successors.copy()
    successors[censored] = successors[donors[positions.clip(max=len(donors) - 1)]]
    return successors


def fit_count_dynamics(
    rows: TrainingRows, extra_action_count: int = 0
) -> tuple[CountDynamics, Int[np.ndarray, " n"]]:
    """Return the model, and the index of each row's outcome."""
    assert isinstance(rows.space, int)
    action_count = rows.space + extra_action_count
    next_states = advance_states(rows.states, rows.actions, rows.next_observations, rows.space)
    next_states = np.where(rows.has_next_observation[:, None], next_states, rows.states)
    states, indices = find_unique_rows(np.vstack([rows.states, next_states]))
    sources, successors = indices.reshape(2, -1)
    pairs = sources * action_count + rows.actions[:, 0].astype(int)
    successors = _impute_successors(rows, pairs, np.where(rows.terminated, len(states), successors))
    # The history in the next state follows from the pair, so the tests use only the next observation.
    labels = np.append(find_unique_rows(states[:, : rows.observations.shape[1]])[1], -1)
    projections = np.random.default_rng(0).choice([-1.0, 1.0], (len(states) + 1, _PROJECTION_COUNT))[
        labels[successors]
    ]
    targets = np.c_[rows.rewards - rows.rewards[0], rows.terminated, projections]
    boundaries = find_step_boundaries(pairs, rows.steps, targets)
    if (entry_count := (len(boundaries) + 1) * len(states) * action_count) > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"the log's states times actions times classes of steps is {entry_count:,}, past the limit of "
            f"{MAX_TABLE_ENTRIES:,.0f}; merge some states or actions"
        )
    pairs += np.searchsorted(boundaries, rows.steps, "right") * len(states) * action_count
    keys, outcomes, counts = np.unique(
        pairs * (len(states) + 1) + successors, return_inverse=True, return_counts=True
    )
    reward_means = np.bincount(outcomes, targets[:, 0]) / counts
    (pair_squares, pair_dof), (state_squares, state_dof) = (
        sum_within_squares(groups, projections) for groups in (pairs, pairs // action_count)
    )
    # The fraction of the variation among a state's outcomes that the action does not determine.
    randomness = pair_squares.sum() * state_dof / max(state_squares.sum() * pair_dof, 1e-9)
    previous_pairs = np.where(rows.predecessors < 0, -1, pairs[rows.predecessors])
    model = CountDynamics(
        **get_log_fields(rows._replace(space=action_count)),
        history_share=np.asarray(_measure_history_share(pairs, previous_pairs, targets)),
        states=states,
        step_boundaries=boundaries.astype(np.int32),
        pairs=(keys // (len(states) + 1)).astype(np.int32),
        successors=(keys % (len(states) + 1)).astype(np.int32),
        counts=1.0 * counts,
        reward_means=rows.rewards[0] + reward_means,
        reward_variances=np.bincount(outcomes, (targets[:, 0] - reward_means[outcomes]) ** 2) / counts,
        prior_count=np.asarray(_MAX_PRIOR_COUNT * min(randomness, 1)),
    )
    return model, outcomes
