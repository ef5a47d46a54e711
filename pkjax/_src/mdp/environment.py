"""Run a policy's episodes in an environment, single or vectorized, through `reset` and `step` alone."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Shaped

from pkjax._src.core.progress import make_progress_bar
from pkjax._src.core.pytree import take_rows
from pkjax._src.core.validation import as_positive_int
from pkjax._src.mdp.actor import Actor, TransitionBatch
from pkjax._src.mdp.conversion import (
    as_observation_rows,
    convert_action_space,
    get_mapping_names,
    validate_actions,
)
from pkjax._src.mdp.environment_loading import (
    GymnaxToGymnasium,
    get_time_limit,
    is_vector_environment,
    load_environment,
    set_time_limit,
)

# The gymnasium spaces whose elements are not a fixed number of numbers.
_UNSUPPORTED_SPACES = {"Graph", "OneOf", "Sequence", "Text"}


def concatenate_batches(batches: Iterable[TransitionBatch]) -> TransitionBatch:
    """Return all rows, ordered by episode and step."""
    rows = TransitionBatch._make(map(np.concatenate, zip(*batches, strict=True)))
    return take_rows(rows, np.argsort(rows.episodes, kind="stable"))


def stack_pairs(rows: TransitionBatch) -> tuple[Shaped[np.ndarray, "L E d+k"], Int[np.ndarray, " E"]]:
    """Return the pairs by step and episode, and the episodes' lengths. Padding repeats the first pair."""
    points = np.hstack([rows.observations, rows.actions.astype(rows.observations.dtype)])
    lengths = np.bincount(rows.episodes)
    pairs = np.tile(points[0], (lengths.max(), len(lengths), 1))
    pairs[rows.steps, rows.episodes] = points
    return pairs, lengths


def _check_observation_space(space: Any) -> None:
    # gymnasium's Tuple also subclasses the standard library's Sequence.
    classes = (cls for cls in type(space).__mro__ if cls.__module__ not in ("collections.abc", "typing"))
    if _UNSUPPORTED_SPACES & {cls.__name__ for cls in classes}:
        raise ValueError(
            "the observation space must be a Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple "
            f"of those; got {space}"
        )
    subspaces = getattr(space, "spaces", ())
    for subspace in subspaces.values() if isinstance(subspaces, Mapping) else subspaces:
        _check_observation_space(subspace)


def _take_first_observation(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {name: _take_first_observation(value) for name, value in batch.items()}
    return tuple(map(_take_first_observation, batch)) if isinstance(batch, tuple) else batch[0]


def _get_final_observation(info: Any, index: int) -> Any:
    """Return the observation that same-step autoreset replaced, or None in the other modes."""
    if isinstance(info, Mapping):
        return info["final_obs"][index] if "final_obs" in info else None
    return info[index].get("final_obs")


class Environment:
    """A gymnasium or gymnax environment or id. It is never copied, and its state is never set."""

    def __init__(self, env_or_id: Any) -> None:
        self._source = source = load_environment(env_or_id, "CartPole-v1", allow_vector=True)
        self._is_id = isinstance(env_or_id, str)
        is_gymnax = isinstance(source, tuple)
        self.env: Any = GymnaxToGymnasium(*source) if is_gymnax else source
        self.time_limit = int(source[1].max_steps_in_episode) if is_gymnax else get_time_limit(source)
        self.is_vector = is_vector_environment(self.env)
        self.worker_count: int = source.num_envs if self.is_vector else 1
        prefix = "single_" if self.is_vector else ""
        self.action_space = getattr(self.env, f"{prefix}action_space")
        self.observation_space: Any = getattr(self.env, f"{prefix}observation_space", None)
        # The number of steps so far, summed over sub-environments.
        self.step_count = 0

    def extend_time_limit(self, horizon: int) -> None:
        """An id's time limit is only a default. That of an environment object is the user's choice."""
        if self._is_id and horizon > (self.time_limit or horizon):
            if isinstance(source := self._source, tuple):
                self.env = GymnaxToGymnasium(source[0], source[1].replace(max_steps_in_episode=horizon))
            else:
                set_time_limit(self.env, horizon)

    def _sample_actions(self, actor: Actor, step: int, observations: np.ndarray) -> np.ndarray:
        actions = actor.sample_actions(step, observations)
        if isinstance(actor.space, int) and (actions.size > 1 or actions.item() not in range(actor.space)):
            validate_actions(actions, actor.space, "the policy's actions")
        dtype = np.dtype(self.action_space.dtype)
        return actions.round().astype(dtype) if dtype.kind in "iu" and actions.dtype.kind == "f" else actions

    def _run_episode(self, actor: Actor, horizon: int, episode: int, seed: int) -> TransitionBatch:
        shape = self.action_space.shape
        rows = []
        first_observation, _ = self.env.reset(seed=seed)
        actor.match_columns(lambda: first_observation)
        observation = as_observation_rows(first_observation, batch=False)
        for step in range(horizon):
            action = self._sample_actions(actor, step, observation)
            # The environment gets a copy, which it may update in place.
            env_action = action.reshape(shape).copy() if shape else action.item()
            env_observation, reward, terminated, truncated, *_ = self.env.step(env_action)
            self.step_count += 1
            next_observation = as_observation_rows(env_observation, batch=False)
            rows.append(
                (observation[0], action[0], np.asarray(reward).item(), next_observation[0], bool(terminated))
            )
            observation = next_observation
            if terminated or truncated:
                break
        columns = map(np.array, zip(*rows, strict=True))
        return TransitionBatch._make([*columns, np.arange(len(rows)), np.full(len(rows), episode)])

    def _is_autoreset_disabled(self) -> bool:
        # Vector environments of one class share `metadata`, so the attribute takes precedence.
        mode = getattr(getattr(self.env, "unwrapped", self.env), "autoreset_mode", None)
        mode = mode or getattr(self.env, "metadata", {}).get("autoreset_mode")
        return getattr(mode, "value", mode) == "Disabled"

    def _run_vector_episodes(
        self, actor: Actor, horizon: int, episodes: Int[np.ndarray, " m"], seed: int
    ) -> Iterator[TransitionBatch]:
        """Record the first episode of the first m sub-environments, so that short ones are not favored."""
        first_observations, _ = self.env.reset(seed=seed)
        actor.match_columns(lambda: _take_first_observation(first_observations))
        observations = as_observation_rows(first_observations)
        is_running: Bool[np.ndarray, " n"] = np.arange(self.worker_count) < len(episodes)
        for step in range(horizon):
            # A finished sub-environment repeats a running one's input, so the policy sees no other states.
            inputs = np.where(is_running[:, None], observations, observations[is_running.argmax()])
            actions = self._sample_actions(actor, step, inputs)
            env_observations, rewards, terminated, truncated, info = self.env.step(
                actions.reshape(self.worker_count, *self.action_space.shape).copy()
            )
            self.step_count += self.worker_count
            is_done = np.logical_or(terminated, truncated)
            next_observations = as_observation_rows(env_observations)
            for index in np.flatnonzero(is_done & is_running).tolist():
                if (final_observation := _get_final_observation(info, index)) is not None:
                    next_observations[index] = as_observation_rows(final_observation, batch=False)[0]
            columns = (
                observations,
                actions,
                np.asarray(rewards),
                next_observations,
                np.asarray(terminated, bool),
            )
            workers = np.flatnonzero(is_running)
            yield TransitionBatch._make(
                [*take_rows(columns, workers), np.full(len(workers), step), episodes[workers]]
            )
            observations, is_running = next_observations, is_running & ~is_done
            if not is_running.any():
                break
            if is_done.any() and self._is_autoreset_disabled():
                self.env.reset(options={"reset_mask": is_done})

    def run_episodes(
        self, actor: Actor, episode_count: int, horizon: int, rng: np.random.Generator, progress: bool = False
    ) -> Iterator[TransitionBatch]:
        """Yield the transitions of independent episodes, each from a reset with a seed from `rng`."""
        starts = range(0, episode_count, self.worker_count)
        seeds = rng.integers(2**31, size=len(starts)).tolist()
        for start, seed in zip(
            starts, make_progress_bar("playing", len(seeds), progress, seeds), strict=True
        ):
            if self.is_vector:
                episodes = np.arange(start, min(start + self.worker_count, episode_count))
                yield from self._run_vector_episodes(actor, horizon, episodes, seed)
            else:
                yield self._run_episode(actor, horizon, start, seed)


class BoundedEnvironment(Environment):
    """An environment with a horizon, whose observations and actions are rows of numbers."""

    def __init__(self, env_or_id: Any, horizon: int | None, default_horizon: int | None = None) -> None:
        super().__init__(env_or_id)
        self.actions = convert_action_space(self.action_space)
        _check_observation_space(self.observation_space)
        if horizon is None and (horizon := self.time_limit or default_horizon) is None:
            raise ValueError("horizon is required: the environment has no time limit")
        self.horizon = as_positive_int(horizon, "horizon")
        self.extend_time_limit(self.horizon)
        observation = self.env.reset(seed=0)[0]
        observation = _take_first_observation(observation) if self.is_vector else observation
        row = as_observation_rows(observation, batch=False)
        if row.dtype.kind not in "biuf":
            raise ValueError(f"the environment's observations must be numbers; got {observation!r}")
        self.feature_count = row.shape[1]
        self.dtype = row.dtype if row.dtype == np.float32 else np.dtype(np.float64)
        self.column_names = get_mapping_names(observation)

    def sample_episodes(
        self, actor: Actor, episode_count: int, horizon: int, rng: np.random.Generator
    ) -> TransitionBatch:
        """Return the rows of `run_episodes`, with float observations."""
        rows = concatenate_batches(self.run_episodes(actor, episode_count, horizon, rng))
        if not (
            np.isfinite(rows.observations).all()
            and np.isfinite(rows.next_observations[~rows.terminated]).all()
        ):
            raise ValueError("the environment returned an observation with NaN or infinity")
        return rows._replace(
            observations=rows.observations.astype(self.dtype),
            next_observations=rows.next_observations.astype(self.dtype),
        )
