"""The interface of a fitted dynamics model, and its check on held-out episodes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import ColumnNames, check_same_index
from pkjax._src.core.precision import is_x64_enabled
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.rows import is_resolved_in_float32
from pkjax._src.core.validation import AnyArray, as_key, check_concrete, make_numpy_rng
from pkjax._src.domains import Box
from pkjax._src.dynamics.training_rows import TrainingRows, build_training_rows
from pkjax._src.logs.transitions import Transitions, as_actions, as_steps, check_row_count, validate_log
from pkjax._src.mdp.conversion import ActionNames, ActionSpace, as_observations, validate_actions
from pkjax._src.mdp.labels import LogLabels
from pkjax._src.mdp.simulator import Simulator

_MAX_REPLAYED_EPISODES = 256
_FLOAT32_RTOL = 1e-4

StepFunction = Callable[[Array, Array, Array, Array], tuple[Array, Array, Array]]


class Prediction(NamedTuple):
    """The predictive distribution of one step. Standard deviations include noise and the model's uncertainty.

    Attributes:
        next_observations: The mean next observation, `[n, d]`, given that the episode continues.
        next_observations_std: Its standard deviation, `[n, d]`.
        rewards: The mean reward, `[n]`.
        rewards_std: Its standard deviation, `[n]`.
        termination: The probability that the episode terminates, `[n]`.

    Example:
        >>> model = pk.fit_dynamics(pk.Transitions([0] * 4, [0] * 4, [1, 3, 1, 3], [0] * 4, [0, 0, 0, 1]))
        >>> prediction = model.predict([0], [0])
        >>> prediction.rewards.tolist(), prediction.termination.tolist()
        ([2.0], [0.25])
    """

    next_observations: Float[Any, "n d"]
    next_observations_std: Float[Any, "n d"]
    rewards: Float[Any, " n"]
    rewards_std: Float[Any, " n"]
    termination: Float[Any, " n"]


class DynamicsCheck(Pytree):
    """A model's errors on a log. Arrays over outputs have each observation column, and then the reward.

    Attributes:
        errors: The root mean square one-step error of each output, `[d + 1]`.
        baseline_errors: The same if each column changed by its mean, and the reward were its mean, `[d + 1]`.
        coverage: The fraction of rows inside the 95% normal predictive interval, `[d + 1]`.
        termination_error: The mean squared error of the termination probability (the Brier score).
        replay_errors: The root mean square error `[L, d]` of the observation after each of `L` steps, when
            the logged actions are replayed in the mean model. It includes the accumulated noise.
        column_names: The names of the observation columns, or None.

    Example:
        >>> log = pk.Transitions([0] * 4, [0] * 4, [1, 3, 1, 3], [0] * 4, [0] * 4)
        >>> pk.fit_dynamics(log).check(log).errors.tolist()
        [0.0, 1.0]
    """

    _: dataclasses.KW_ONLY
    errors: Float[np.ndarray, " d+1"]
    baseline_errors: Float[np.ndarray, " d+1"]
    coverage: Float[np.ndarray, " d+1"]
    termination_error: np.float64
    replay_errors: Float[np.ndarray, "L d"]
    column_names: ColumnNames = static()


class Dynamics(Pytree):
    """A model of transitions, rewards and termination with its uncertainty, as `fit_dynamics` returns it.

    Attributes:
        action_space: The number of discrete actions, or a `Box`.
        starts: The logged initial observations `[E, d]`, or every observation if the log has no starts.
        column_names: The names of the observation columns, or None.
        action_names: The names of the discrete actions, or None.
        history_share: The largest fraction of an output's variance that the previous step explains, beyond
            the model. It is 0 if that is not significant. Otherwise the observations are not a Markov state.

    Example:
        >>> model = pk.fit_dynamics(pk.Transitions([0, 1] * 4, [0] * 8, [1, 3] * 4, [1, 0] * 4, [0] * 8))
        >>> pk.envs.score([[1.0], [1.0]], model.make_simulator(4), episodes=1).tolist()
        [8.0]
    """

    _: dataclasses.KW_ONLY
    action_space: ActionSpace = static()
    starts: Float[AnyArray, "E d"]
    column_names: ColumnNames = static()
    action_names: ActionNames = static()
    history_share: Float[AnyArray, ""]

    def _predict_rows(
        self,
        observations: Float[np.ndarray, "n d"],
        actions: Float[np.ndarray, "n k"],
        steps: Int[np.ndarray, " n"],
    ) -> Prediction:
        raise NotImplementedError

    def _make_step_function(self, rng: np.random.Generator | None) -> StepFunction:
        """Return `Simulator.step` for one posterior draw, or for the posterior mean if `rng` is None."""
        raise NotImplementedError

    def predict(self, observations: Any, actions: ArrayLike, steps: ArrayLike = 0) -> Prediction:
        """Predict one step from each observation and action.

        Args:
            observations: Observations `[n, d]`, as an array or a data frame, or a single one.
            actions: Discrete actions `[n]`, by index or by name, or continuous ones `[n, k]`.
            steps: The step of each row, or one for all. It matters only if the log depends on the step.

        Returns:
            Means, standard deviations and termination probabilities, with a row for each observation.

        Raises:
            TypeError: If an argument is traced. `make_simulator` gives a traceable model.
            ValueError: If the shapes do not match the log's, or a discrete action is outside `action_space`.
        """
        check_concrete("observations, actions and steps", observations, actions, steps)
        check_same_index(observations=observations, actions=actions, steps=steps)
        rows, is_single = as_observations(observations, self.starts.shape[1], self.column_names)
        labels = LogLabels(self.column_names, self.action_names, rows)
        actions = labels.encode_outputs([actions] if isinstance(actions, str) else actions, len(rows))
        action_rows = as_actions(np.reshape(actions, (1, -1)) if is_single else actions)[0]
        check_row_count(action_rows, len(rows))
        space = self.action_space
        # A box is often inferred from the logged actions, so only its dimension is checked.
        validate_actions(
            action_rows.clip(space.low, space.high)
            if isinstance(space, Box) and action_rows.shape[1] == space.dim
            else action_rows,
            space,
            "actions",
        )
        step_rows = as_steps(steps if np.ndim(steps) else np.full(len(rows), steps), len(rows))
        return self._predict_rows(
            np.asarray(rows, float), np.asarray(action_rows, float), np.asarray(step_rows)
        )

    def make_simulator(self, horizon: int, key: Array | None = None) -> Simulator:
        """Return the model as a simulator, whose state is the observation. JAX can trace it.

        Args:
            horizon: The number of steps in an episode.
            key: Selects one draw from the posterior, which is fixed for every query. By default the
                simulator is the posterior mean. Both have the log's noise.

        Returns:
            A simulator whose episodes start at a random row of `starts`.

        Raises:
            ValueError: If JAX uses float32, and that can't resolve the observations.
        """
        starts = np.asarray(self.starts)

        def sample_start(key: Array) -> Array:
            return jax.random.choice(key, jnp.asarray(starts))

        step = self._make_step_function(None if key is None else make_numpy_rng(as_key(key)))
        return Simulator(step, sample_start, self.action_space, horizon)

    def _replay_actions(self, rows: TrainingRows) -> Float[np.ndarray, "L d"]:
        successors = np.full(len(rows.steps), -1)
        successors[rows.predecessors[rows.predecessors >= 0]] = np.flatnonzero(rows.predecessors >= 0)
        indices = np.flatnonzero((rows.predecessors < 0) & rows.has_next_observation)
        indices = indices[:: len(indices) // _MAX_REPLAYED_EPISODES + 1]
        observations, errors = rows.observations[indices], []
        while len(indices):
            observations = self._predict_rows(observations, rows.actions[indices], rows.steps[indices])[0]
            errors.append(np.sqrt(np.square(observations - rows.next_observations[indices]).mean(0)))
            indices = successors[indices]
            is_running = (indices >= 0) & rows.has_next_observation[indices]
            observations, indices = observations[is_running], indices[is_running]
        return np.reshape(errors, (-1, rows.observations.shape[1]))

    def check(self, log: Transitions) -> DynamicsCheck:
        """Measure the model's errors on held-out episodes.

        Args:
            log: Transitions that the model was not fitted to, with the same columns.

        Returns:
            One-step errors, the coverage of the predictive intervals, and the errors of replayed episodes.

        Raises:
            TypeError: If `log` is not a `Transitions`.
            ValueError: If its columns or actions do not match the model's.
        """
        rows = build_training_rows(log := validate_log(log))
        for name in "column_names", "action_names":
            if (actual := getattr(log, name)) and (expected := getattr(self, name)) and actual != expected:
                raise ValueError(
                    f"log has the {name} {list(actual)}, but the model has {list(expected)}; "
                    "read both parts as one log, and split that with log[rows]"
                )
        prediction = self.predict(rows.observations, rows.actions, rows.steps)
        changes = np.c_[rows.next_observations - rows.observations, rows.rewards]
        residuals = np.c_[
            rows.next_observations - prediction.next_observations, rows.rewards - prediction.rewards
        ]
        margins = (
            scipy.stats.norm.ppf(0.975) * np.c_[prediction.next_observations_std, prediction.rewards_std]
        )
        weights = np.c_[np.outer(rows.has_next_observation, np.ones(changes.shape[1] - 1)), np.ones(len(log))]
        weights /= weights.sum(0).clip(1)
        return DynamicsCheck(
            errors=np.sqrt((weights * residuals**2).sum(0)),
            baseline_errors=np.sqrt((weights * (changes - (weights * changes).sum(0)) ** 2).sum(0)),
            coverage=1 - (weights * (abs(residuals) > margins + 1e-9 * abs(changes).max(0))).sum(0),
            termination_error=np.square(rows.terminated - prediction.termination).mean(),
            replay_errors=self._replay_actions(rows),
            column_names=self.column_names,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(features={self.starts.shape[1]}, action_space={self.action_space})"


def check_float32_resolution(observations: Float[AnyArray, "n d"]) -> None:
    """Raise if a simulator, whose states have JAX's default precision, can't resolve these observations."""
    if not is_x64_enabled() and not is_resolved_in_float32(np.asarray(observations), _FLOAT32_RTOL):
        raise ValueError(
            "the observations are too far from 0 for a simulator in float32; subtract their origin, or call "
            'jax.config.update("jax_enable_x64", True)'
        )


def get_log_fields(rows: TrainingRows) -> dict[str, Any]:
    """Return the fields of `Dynamics` that describe the log."""
    return {
        "action_space": rows.space,
        "starts": rows.states[rows.is_start] if rows.is_start.any() else rows.states,
        "column_names": rows.column_names,
        "action_names": rows.action_names,
    }
