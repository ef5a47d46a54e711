"""Convert environments that expose transition tables to finite MDPs."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Shaped

from pkjax._src.core.validation import as_positive_int
from pkjax._src.mdp.environment_loading import (
    copy_environment,
    is_customized,
    make_gymnasium_env,
    unwrap_environment,
)
from pkjax._src.mdp.finite_mdp import FiniteMDP

_TABULAR_EXAMPLES = "FrozenLake-v1, FrozenLake8x8-v1, CliffWalking-v1, Taxi-v4 or Sepsis/ICU-Sepsis-v2"
# The last states of ICU-Sepsis are death, survival, and the absorbing state that follows them.
_SEPSIS_TERMINAL_STATE_COUNT = 3
# The number of steps that a table is checked against: for a library's class, and for any other.
_CHECK_STEP_COUNT = 8
_CUSTOM_CHECK_STEP_COUNT = 4000
# A correct table fails the test of its probabilities with probability about 2 * exp(-this value).
_LOG_INVERSE_SIGNIFICANCE = 20

# Entries of (probability, next state, reward, terminated), for one state and action.
_Outcomes = Iterable[tuple[float, int, float, bool]]


def get_state_features(env: Any, state_count: int) -> Shaped[np.ndarray, "S d"] | None:
    """Return the features that `finite` gives the states of the unwrapped `env`, if it has any."""
    if hasattr(env, "state_cluster_centers"):
        return env.state_cluster_centers
    if not hasattr(env, "P"):
        return None
    if hasattr(env, "decode"):
        return np.array([list(env.decode(state)) for state in range(state_count)])
    shape = (env.nrow, env.ncol) if hasattr(env, "ncol") else getattr(env, "shape", None)
    if shape is None or np.prod(shape) != state_count:
        return None
    return np.column_stack(np.unravel_index(np.arange(state_count), shape))


def has_transition_table(env: Any) -> bool:
    return hasattr(env.unwrapped, "P") or hasattr(env.unwrapped, "state_cluster_centers")


def _check_table(env: Any, mdp: FiniteMDP, get_outcomes: Callable[[int, int], _Outcomes]) -> None:
    """Raise `ValueError` if a step of `env` is not in its table, or the frequencies differ from it."""
    if getattr(env.step, "__qualname__", None) == "Env.step":
        # `env` does not implement `step`.
        return
    is_custom = is_customized(env)
    env = copy_environment(env)
    rng = np.random.default_rng(0)
    seeds = itertools.count()
    reachable_states = np.flatnonzero(mdp.find_reachable_states().any(0)) if is_custom else None
    state = None
    deviation = variance = 0.0

    def make_error(cause: str) -> ValueError:
        return ValueError(f"env_or_id is a {type(env).__name__} that disagrees with its table: {cause}")

    for index in range(_CUSTOM_CHECK_STEP_COUNT if is_custom else _CHECK_STEP_COUNT):
        if state is None:
            state = env.reset(seed=next(seeds))[0]
            if np.ndim(state) or state not in range(mdp.shape[0]) or not mdp.initial[state]:
                raise make_error(f"reset gave state {state}, which has probability 0")
        if reachable_states is not None and index % 2 and getattr(env, "s", None) == state:
            # Toy text keeps its state in `s`. Setting it reaches pairs that random actions would not.
            state = env.s = int(rng.choice(reachable_states))
        action = int(rng.integers(mdp.shape[1]))
        shape = getattr(env.action_space, "nvec", None)
        next_state, reward, terminated, truncated, _ = env.step(
            action if shape is None else np.unravel_index(action, shape)
        )
        outcomes = [outcome for outcome in get_outcomes(state, action) if outcome[0] > 0]
        matches = [
            successor == next_state
            and math.isclose(expected_reward, reward, rel_tol=1e-6)
            and is_terminal == terminated
            for _, successor, expected_reward, is_terminal in outcomes
        ]
        if not any(matches):
            raise make_error(
                f"action {action} in state {state} gave state {next_state}, reward {reward} and "
                f"terminated={terminated}, which has probability 0"
            )
        # Each step is a Bernoulli trial of the event that its most probable next state occurs.
        mode = max(outcomes, key=lambda outcome: outcome[0])[1]
        probability = sum(outcome[0] for outcome in outcomes if outcome[1] == mode)
        deviation += (next_state == mode) - probability
        variance += probability * (1 - probability)
        state = None if terminated or truncated else next_state
    # Freedman's inequality for the sum of these martingale differences.
    if deviation**2 > 2 * _LOG_INVERSE_SIGNIFICANCE * (variance + abs(deviation) / 3) + 1:
        raise make_error("its next states do not have the table's probabilities")


def _build_sepsis_mdp(env: Any, horizon: int) -> FiniteMDP:
    if (strategy := env._inadmissible_action_strategy) != "mean":
        raise ValueError(
            f'env_or_id has inadmissible_action_strategy={strategy!r}, which its table omits; use "mean"'
        )
    transitions = env.dynamics["tx_mat"]
    is_terminal = np.arange(env.num_states) >= env.num_states - _SEPSIS_TERMINAL_STATE_COUNT
    mdp = FiniteMDP(
        transitions * ~is_terminal,
        env.dynamics["d_0"],
        horizon,
        rewards=np.einsum("sat,sat->sa", transitions, env.dynamics["r_mat"]),
        features=get_state_features(env, env.num_states),
        ends=transitions @ is_terminal,
    )

    def get_outcomes(state: int, action: int) -> _Outcomes:
        rewards = env.dynamics["r_mat"][state, action]
        return zip(transitions[state, action], itertools.count(), rewards, is_terminal)

    _check_table(env, mdp, get_outcomes)
    return mdp


def finite(env_or_id: Any, horizon: int) -> FiniteMDP:
    """Convert a toy-text environment or ICU-Sepsis to an exact `FiniteMDP`.

    A state's features are (row, column) on a grid, (row, column, passenger, destination) in Taxi, and its
    cluster center in ICU-Sepsis. The transition table is checked against steps of the environment.

    Args:
        env_or_id: A gymnasium environment that exposes its transition table, or its id.
        horizon: The number of steps in an episode.

    Returns:
        The MDP, with the environment's rewards and termination probabilities.

    Raises:
        TypeError: If `env_or_id` is neither a gymnasium environment nor a string.
        ValueError: If the environment has no table, disagrees with it, or has a wrapper that may change its
            transitions.

    Example:
        >>> finite("CliffWalking-v1", 30).optimal_value().item()
        -13.0
    """
    horizon = as_positive_int(horizon, "horizon")
    env = make_gymnasium_env(env_or_id, _TABULAR_EXAMPLES) if isinstance(env_or_id, str) else env_or_id
    if not hasattr(env, "unwrapped"):
        raise TypeError(
            f"env_or_id must be a gymnasium environment or an id such as {_TABULAR_EXAMPLES}; got {env!r}"
        )
    env = unwrap_environment(env)
    if hasattr(env, "state_cluster_centers"):
        return _build_sepsis_mdp(env, horizon)
    if not (hasattr(env, "P") and hasattr(env, "initial_state_distrib")):
        raise ValueError(
            f"env_or_id {env_or_id!s} has no table (P and initial_state_distrib); try {_TABULAR_EXAMPLES}"
        )
    if getattr(env, "fickle_passenger", False):
        raise ValueError(
            "env_or_id has a fickle passenger, which its table omits; use fickle_passenger=False"
        )

    for name in ("observation_space", "action_space"):
        if np.any(getattr(space := getattr(env, name, None), "start", 0)):
            raise ValueError(f"env_or_id has the space {space}, but states and actions must count from 0")

    state_count, action_count = len(env.P), len(env.P[0])
    transitions = np.zeros((state_count, action_count, state_count))
    rewards, ends = np.zeros((2, state_count, action_count))
    for state, action in np.ndindex(state_count, action_count):
        for probability, successor, reward, done in env.P[state][action]:
            rewards[state, action] += probability * reward
            if done:
                ends[state, action] += probability
            else:
                transitions[state, action, successor] += probability
    mdp = FiniteMDP(
        transitions,
        env.initial_state_distrib,
        horizon,
        rewards=rewards,
        features=get_state_features(env, state_count),
        ends=ends,
    )
    _check_table(env, mdp, lambda state, action: env.P[state][action])
    return mdp
