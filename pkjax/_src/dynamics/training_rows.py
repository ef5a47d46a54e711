"""A log's rows in a canonical order, with their links in time."""

from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from pkjax._src.core.dataframes import ColumnNames
from pkjax._src.core.rows import find_first_match, find_unique_rows
from pkjax._src.core.validation import get_array_namespace
from pkjax._src.domains import Box
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.conversion import ActionNames, ActionSpace

# A log with fewer episodes is resampled in about this many blocks of consecutive steps.
_MIN_CLUSTER_COUNT = 16


class TrainingRows(NamedTuple):
    """Float64 columns, sorted so that nothing that is fitted to them depends on the log's row order."""

    observations: Float[np.ndarray, "n d"]
    # The observations, followed by any history: the change and the action of each earlier step, latest first.
    states: Float[np.ndarray, "n s"]
    actions: Float[np.ndarray, "n k"]
    rewards: Float[np.ndarray, " n"]
    # A row without one, which is terminal or censored, repeats its observation.
    next_observations: Float[np.ndarray, "n d"]
    has_next_observation: Bool[np.ndarray, " n"]
    terminated: Bool[np.ndarray, " n"]
    # All 0 if the log does not determine them.
    steps: Int[np.ndarray, " n"]
    is_start: Bool[np.ndarray, " n"]
    # The previous row of each row's episode, or -1.
    predecessors: Int[np.ndarray, " n"]
    episodes: Int[np.ndarray, " n"]
    # Rows in different clusters are treated as independent.
    clusters: Int[np.ndarray, " n"]
    # Each row's index in the log.
    log_indices: Int[np.ndarray, " n"]
    space: ActionSpace
    column_names: ColumnNames
    action_names: ActionNames
    has_recurring_states: bool

    @property
    def has_steps(self) -> bool:
        return bool((self.is_start == (self.steps == 0)).all())


def encode_action_features(actions: Float[Any, "*n k"], space: ActionSpace) -> Float[Any, "*n _"]:
    """Return continuous actions unchanged, and discrete ones as indicator columns."""
    return actions if isinstance(space, Box) else 1.0 * (actions == np.arange(space))


def _relabel_by_first_row(labels: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    _, first_rows, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows))[inverse]


def _find_predecessors(
    log: Transitions, sources: np.ndarray, successors: np.ndarray, has_recurring_states: bool
) -> Int[np.ndarray, " n"]:
    """Link each row to a non-terminal one whose row of `successors` equals its own of `sources`."""
    if log.episodes is not None and log.steps is not None:
        order = np.lexsort([log.steps, log.episodes])
    elif has_recurring_states:
        order = np.arange(len(log))
    else:
        order = None
    if order is None:
        candidates = find_first_match(sources, np.where(log.terminated[:, None], np.nan, successors))
    else:
        candidates = np.full(len(log), -1)
        candidates[order[1:]] = order[:-1]
    is_linked = (successors[candidates] == sources).all(1) & ~log.terminated[candidates]
    is_linked &= candidates != np.arange(len(log))
    return np.where(is_linked if log.starts is None else is_linked & ~log.starts, candidates, -1)


def build_training_rows(log: Transitions) -> TrainingRows:
    row_count = len(log)
    observations = np.asarray(log.observations, np.float64)
    terminated = np.asarray(log.terminated)
    next_observations = np.where(terminated[:, None], observations, log.next_observations)
    actions = np.asarray(log.actions, np.float64).reshape(row_count, -1)
    rewards = np.asarray(log.rewards, np.float64)
    steps = np.zeros(row_count, int) if log.steps is None else np.asarray(log.steps, int)
    has_recurring_states = (
        log.states is not None
        or log.is_tabular
        or 2 * len(find_unique_rows(np.vstack([observations, next_observations]))[0]) <= row_count
    )
    predecessors = _find_predecessors(
        log,
        np.c_[observations, steps],
        np.c_[next_observations, steps + (log.steps is not None)],
        has_recurring_states,
    )
    order = np.lexsort([steps, terminated, *next_observations.T, rewards, *actions.T, *observations.T])
    predecessors = np.where(predecessors < 0, -1, np.argsort(order)[predecessors])[order]
    if log.episodes is None:
        linked = np.flatnonzero(predecessors >= 0)
        graph = scipy.sparse.coo_array((linked + 1, (linked, predecessors[linked])), (row_count, row_count))
        episodes = scipy.sparse.csgraph.connected_components(graph)[1]
    else:
        episodes = _relabel_by_first_row(np.asarray(log.episodes)[order])
    clusters = episodes
    if episodes.max() + 1 < _MIN_CLUSTER_COUNT:
        times = order if log.steps is None else steps[order]
        blocks = times // max(row_count // (2 * _MIN_CLUSTER_COUNT), 1)
        clusters = _relabel_by_first_row(episodes * (blocks.max() + 1) + blocks)
    return TrainingRows(
        observations=(observations := observations[order]),
        states=observations,
        actions=actions[order],
        rewards=rewards[order],
        next_observations=next_observations[order],
        has_next_observation=~(terminated if log.censored is None else terminated | log.censored)[order],
        terminated=terminated[order],
        steps=steps[order],
        is_start=np.zeros(row_count, bool) if log.starts is None else np.asarray(log.starts)[order],
        predecessors=predecessors,
        episodes=episodes,
        clusters=clusters,
        log_indices=order,
        space=log.action_space,
        column_names=log.column_names,
        action_names=log.action_names,
        has_recurring_states=has_recurring_states,
    )


def advance_states(states: Any, actions: Any, next_observations: Any, space: ActionSpace) -> Any:
    """Return the next observations with their history, which has as many steps as that of `states`."""
    xp, width = get_array_namespace(states, next_observations), next_observations.shape[-1]
    changes = next_observations - states[..., :width]
    # The column of ones distinguishes a step from the zeros before an episode's start.
    columns = [changes, encode_action_features(actions, space), xp.ones_like(changes[..., :1])]
    return xp.concatenate([next_observations, *columns, states[..., width:]], axis=-1)[
        ..., : states.shape[-1]
    ]


def extend_history(rows: TrainingRows) -> TrainingRows:
    """Return the rows with one more step of history in their `states`."""
    step_width = (
        rows.observations.shape[1] + encode_action_features(rows.actions[:1], rows.space).shape[1] + 1
    )
    padded = np.pad(rows.states, ((0, 0), (0, step_width)))
    advanced = advance_states(padded, rows.actions, rows.next_observations, rows.space)
    history = advanced[rows.predecessors, rows.observations.shape[1] :] * (rows.predecessors >= 0)[:, None]
    return rows._replace(states=np.c_[rows.observations, history])
