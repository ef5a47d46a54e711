"""One interface to gymnasium and gymnax environments and simulators, which records every step."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from pkjax._src.core.dataframes import ColumnNames, check_column_names
from pkjax._src.core.validation import as_positive_int, make_numpy_rng
from pkjax._src.domains import Box
from pkjax._src.learning.default_kernels import is_index_encoding
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.conversion import ActionSpace, as_observation_rows, get_state_count, validate_actions
from pkjax._src.mdp.environment import BoundedEnvironment
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.oracle import Oracle
from pkjax._src.mdp.simulator import FiniteSimulator, Simulator
from pkjax._src.offline.log_validation import validate_model


class Row(NamedTuple):
    observation: Float[np.ndarray, " d"]
    action: Float[np.ndarray, " k"]
    reward: float
    next_observation: Float[np.ndarray, " d"]
    terminated: bool
    step: int
    episode: int


def _count_observations(space: Any) -> float:
    """Return the size of an observation space, which is infinite if it is continuous or unknown."""
    if (children := getattr(space, "spaces", None)) is not None:
        return math.prod(
            map(_count_observations, children.values() if isinstance(children, Mapping) else children)
        )
    kind = type(space).__name__
    if kind == "Box" and np.dtype(space.dtype).kind in "biu":
        sizes = np.broadcast_to(1.0 * np.asarray(space.high) - space.low + 1, space.shape)
    elif kind == "MultiBinary":
        sizes = np.full(space.shape, 2)
    else:
        sizes = getattr(space, "nvec", getattr(space, "n", np.inf))
    return math.prod(map(float, np.ravel(sizes)))


class _SimulatorToGymnasium:
    def __init__(self, simulator: Simulator, key: Array) -> None:
        self._oracle = Oracle(simulator, key)

    def reset(self, *, seed: int) -> tuple[np.ndarray, None]:
        self._states, self._step = self._oracle.sample_initial_states(1), 0
        return self._oracle.observe(self._states)[0], None

    def step(self, action: Any) -> tuple[Any, ...]:
        result = self._oracle.step(self._step, self._states, np.reshape(action, (1, -1)).astype(np.float64))
        self._states, self._step = result.states, self._step + 1
        return self._oracle.observe(self._states)[0], result.rewards[0], result.done[0], False


class RecordingEnvironment:
    """Runs episodes of at most `horizon` steps. The constructor checks the spaces, and takes no step."""

    space: ActionSpace
    # The number of possible observations, which is infinite if they are continuous.
    observation_count: float
    # Every observation, if they can be listed.
    states: Float[np.ndarray, "S d"] | None = None
    # The same number, if the observations are state indices.
    index_count: int | None = None
    feature_count: int
    _column_names: ColumnNames = None

    def __init__(self, env: Any, horizon: int | None, key: Array) -> None:
        self._rng = make_numpy_rng(key)
        self.rows: list[Row] = []
        self.returns: list[float] = []
        self.episode_ends: list[int] = []
        self._observation: np.ndarray | None = None
        self._step, self._episode = 0, -1
        horizon = None if horizon is None else as_positive_int(horizon, "horizon")
        if isinstance(env, FiniteMDP):
            env = (env._replace(rewards=np.zeros(env.shape)) if env.rewards is None else env).simulator(
                noise=0
            )
        if isinstance(env, Simulator):
            self._open_simulator(env, horizon, jax.random.fold_in(key, 1))
        else:
            self._open_environment(env, horizon)

    def _open_simulator(self, simulator: Simulator, horizon: int | None, key: Array) -> None:
        self.space, self.horizon = simulator.actions, horizon or simulator.horizon
        self.observation_count = np.inf
        if isinstance(simulator, FiniteSimulator):
            validate_model(simulator.mdp, horizon)
            self.states = np.asarray(simulator.mdp.features, np.float64)
            self.observation_count = len(self.states)
            self.index_count = len(self.states) if is_index_encoding(self.states) else None
        self._env: Any = _SimulatorToGymnasium(simulator, key)
        self.feature_count = len(self._env.reset(seed=0)[0])
        self._action_shape, self._action_dtype = (
            (self.space.dim,) if isinstance(self.space, Box) else (),
            np.float64,
        )

    def _open_environment(self, env_or_id: Any, horizon: int | None) -> None:
        environment = BoundedEnvironment(env_or_id, horizon)
        if environment.is_vector:
            raise TypeError("env is a vector environment; pass a single one, as from gymnasium.make")
        self._env, self.space, self.horizon = environment.env, environment.actions, environment.horizon
        self._action_shape, self._action_dtype = (
            environment.action_space.shape,
            environment.action_space.dtype,
        )
        self.feature_count, self._column_names = environment.feature_count, environment.column_names
        self.observation_count = _count_observations(environment.observation_space)
        self.index_count = get_state_count(environment.observation_space)

    def _check_log(self, log: Transitions) -> None:
        if log.steps is None or log.censored is not None:
            raise ValueError("resume must have steps or episodes, and no censored rows (see drop_censored)")
        if log.episodes is None and ((np.diff(log.steps) != 1) & (log.steps[1:] != 0)).any():
            raise ValueError("resume must have episodes, because its rows are not in order of their steps")
        if self.feature_count != log.observations.shape[1]:
            raise ValueError(
                f"resume has {log.observations.shape[1]} observation column(s), but the environment has "
                f"{self.feature_count}"
            )
        check_column_names(log, self._column_names, "resume")
        validate_actions(np.reshape(log.actions, (len(log), -1)), self.space, "the actions of resume")
        if self.index_count and log.states not in (None, self.index_count):
            raise ValueError(f"resume has {log.states} states, but the environment has {self.index_count}")
        observations = np.vstack([log.observations, log.next_observations[~log.terminated]])
        if not self._are_states(observations):
            raise ValueError("resume has observations that are not states of the environment")

    def _are_states(self, observations: Float[np.ndarray, "n d"]) -> bool:
        if self.index_count:
            return bool(
                ((observations >= 0) & (observations < self.index_count) & (observations % 1 == 0)).all()
            )
        if self.states is None:
            return True
        logged, known = (set(map(tuple, rows.astype(np.float32))) for rows in (observations, self.states))
        return logged <= known

    def add_log(self, log: Transitions) -> None:
        """Start from the rows of an earlier log, and the returns of its finished episodes."""
        self._check_log(log := jax.tree.map(np.asarray, log))
        steps = np.asarray(log.steps)
        episodes = np.cumsum(steps == 0) if log.episodes is None else np.asarray(log.episodes)
        actions = np.asarray(log.actions, np.float64).reshape(len(log), -1)
        columns = (
            log.observations,
            actions,
            log.rewards,
            log.next_observations,
            log.terminated,
            steps,
            episodes,
        )
        self._episode = int(episodes.max())
        self.rows = list(map(Row._make, zip(*columns, strict=True)))
        is_complete = np.bincount(episodes)[episodes] == steps + 1
        last_rows = np.flatnonzero(is_complete & (log.terminated | (steps + 1 == self.horizon)))
        self.returns = np.bincount(episodes, log.rewards)[episodes[last_rows]].tolist()
        self.episode_ends = (last_rows + 1).tolist()

    def _read_observation(self, value: Any, default: np.ndarray | None = None) -> np.ndarray:
        """An invalid observation is never recorded, because `build_log` would then reject every row."""
        observation = as_observation_rows(np.nan if value is None else value, batch=False)[0]
        if observation.dtype.kind not in "biuf" or len(observation) != self.feature_count:
            requirement = f"{self.feature_count} number(s)"
        elif not np.isfinite(observation).all():
            requirement = "finite"
        elif self.index_count and not self._are_states(observation[None]):
            requirement = f"an integer from 0 to {self.index_count - 1}"
        else:
            return observation
        if default is None:
            raise ValueError(
                f"the environment returned the observation {value!r}, which is not {requirement}"
            )
        return default

    def get_observation(self) -> tuple[int, Float[np.ndarray, " d"]]:
        """Return the step and the observation at which the next action is taken, after any reset."""
        if self._observation is None:
            self._step, self._return, self._episode = 0, 0.0, self._episode + 1
            self._observation = self._read_observation(
                self._env.reset(seed=int(self._rng.integers(2**31)))[0]
            )
        return self._step, self._observation

    def take_step(self, action: Float[np.ndarray, " k"]) -> Row:
        step, observation = self.get_observation()
        action = action.round() if np.dtype(self._action_dtype).kind in "iu" else action
        action = action.astype(self._action_dtype)
        # The environment gets a copy, which it may update in place.
        argument = (
            action.reshape(self._action_shape).copy() if isinstance(self.space, Box) else int(action[0])
        )
        value, reward, terminated, truncated, *_ = self._env.step(argument)
        if not np.isfinite(reward := float(np.asarray(reward).item())):
            raise ValueError(f"the environment returned the reward {reward}, which is not finite")
        # The observation after a terminal step is never used, so it may be invalid.
        next_observation = self._read_observation(value, observation if terminated else None)
        row = Row(observation, action, reward, next_observation, bool(terminated), step, self._episode)
        self.rows.append(row)
        self._step, self._return, self._observation = step + 1, self._return + reward, row.next_observation
        if terminated or truncated or self._step == self.horizon:
            self.returns.append(self._return)
            self.episode_ends.append(len(self.rows))
            self._observation = None
        return row

    def has_informative_rewards(self) -> bool:
        """Return whether the rows so far give some policies a better return than others."""
        if len(rewards := {row.reward for row in self.rows}) != 1:
            return len(rewards) > 1
        return rewards != {0} and any(row.terminated for row in self.rows)

    def build_log(self) -> Transitions:
        *columns, steps, episodes = map(np.array, zip(*self.rows, strict=True))
        log = Transitions(*columns, action_space=self.space, states=self.index_count)
        # The episode boundaries are known, so they bypass the constructor's inference.
        return log._replace(steps=steps.astype(np.int32), episodes=episodes.astype(np.int32))
