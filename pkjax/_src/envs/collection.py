"""Collect and score a policy's episodes in an environment or a simulator."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from pkjax._src.core.progress import make_progress_bar
from pkjax._src.core.rows import find_row_indices
from pkjax._src.core.validation import as_positive_int
from pkjax._src.envs.tabular_adapters import get_state_features
from pkjax._src.learning.default_kernels import is_index_encoding
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.actor import Actor, TransitionBatch, simulate_episodes
from pkjax._src.mdp.conversion import (
    ActionSpace,
    convert_action_space,
    get_state_count,
)
from pkjax._src.mdp.environment import Environment, concatenate_batches
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.oracle import Oracle
from pkjax._src.mdp.simulator import FiniteSimulator, Simulator
from pkjax._src.offline.log_validation import validate_model


class _Rollout(NamedTuple):
    batches: Iterator[TransitionBatch]
    # An `ActionSpace`, or a gymnasium space that has no equivalent, which only `score` accepts.
    action_space: Any
    state_count: int | None


def _resolve_horizon(actor: Actor, horizon: int | None, time_limit: int | None) -> int:
    if horizon is None and (horizon := actor.horizon or time_limit) is None:
        raise ValueError("horizon is required: neither the policy nor the environment has one")
    actor.check_horizon(horizon := as_positive_int(horizon, "horizon"))
    return horizon


def _make_actor(policy: Any, env: Environment, rng: np.random.Generator) -> Actor:
    space: ActionSpace | None
    try:
        space = convert_action_space(env.action_space)
    except ValueError:
        space = None
    observation_space = env.observation_space
    if (state_count := get_state_count(observation_space)) is not None:
        features = get_state_features(getattr(env.env, "unwrapped", env.env), state_count)
        indices = np.arange(state_count)[:, None]
        return Actor(policy, space, rng, [indices] if features is None else [indices, 1.0 * features])
    actor = Actor(policy, space, rng)
    start = getattr(observation_space, "start", 0)
    if actor.table is not None and np.ndim(start) == 0 and start:
        # A table is valid only if its features are the observations themselves.
        observations = start + np.arange(observation_space.n)[:, None]
        features = np.asarray(actor.policy.features)
        if (
            actor.policy.scales is None
            and find_row_indices(observations, features.reshape(len(features), -1)) is None
        ):
            raise ValueError(
                f"policy is a table indexed from 0, but the observation space is {observation_space}; "
                "pass a function of the observations"
            )
    return actor


def _run_environment(
    policy: Any, env_or_id: Any, episode_count: int, horizon: int | None, seed: int, progress: bool
) -> _Rollout:
    env = Environment(env_or_id)
    rng = np.random.default_rng(seed)
    actor = _make_actor(policy, env, rng)
    if actor.table is not None and actor.space is None:
        # Raises, because a table needs a supported action space.
        convert_action_space(env.action_space)
    horizon = _resolve_horizon(actor, horizon, env.time_limit)
    env.extend_time_limit(horizon)
    batches = env.run_episodes(actor, episode_count, horizon, rng, progress)
    return _Rollout(batches, actor.space or env.action_space, get_state_count(env.observation_space))


def _run_simulator(
    policy: Any, simulator: Simulator, episode_count: int, horizon: int | None, seed: int, progress: bool
) -> _Rollout:
    mdp = simulator.mdp if isinstance(simulator, FiniteSimulator) else None
    encodings = [] if mdp is None else mdp.get_encodings()
    actor = Actor(policy, simulator.actions, np.random.default_rng(seed), encodings)
    if horizon is None:
        horizon = min(actor.horizon or simulator.horizon, simulator.horizon)
    horizon = _resolve_horizon(actor, horizon, None)
    # Raises if the tables vary by step and have fewer than `horizon`.
    validate_model(mdp, horizon)
    batches = simulate_episodes(actor, Oracle(simulator, jax.random.key(seed)), episode_count, horizon)
    state_count = mdp.shape[0] if mdp is not None and is_index_encoding(mdp.features) else None
    return _Rollout(
        iter(make_progress_bar("playing", horizon, progress, batches)), simulator.actions, state_count
    )


def _run_policy(
    policy: Any, env_or_id: Any, episodes: int, horizon: int | None, seed: int, progress: bool
) -> _Rollout:
    env = env_or_id.simulator(noise=0) if isinstance(env_or_id, FiniteMDP) else env_or_id
    run_episodes = _run_simulator if isinstance(env, Simulator) else _run_environment
    return run_episodes(policy, env, as_positive_int(episodes, "episodes"), horizon, seed, progress)


def score(
    policy: Any,
    env_or_id: Any,
    *,
    episodes: int = 100,
    horizon: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Float[np.ndarray, " episodes"]:
    """Run a policy and compute the return of each episode.

    The episodes are those that `collect` records with the same arguments.

    Args:
        policy: A policy, as in `collect`.
        env_or_id: A gymnasium or gymnax environment or id, a `Simulator` or a `FiniteMDP`.
        episodes: The number of episodes.
        horizon: The maximum number of steps in an episode, with the default of `collect`.
        seed: The seed of the environment and the policy.
        progress: Whether to show a progress bar.

    Returns:
        The undiscounted returns `[episodes]`.

    Raises:
        ValueError: If `horizon` has no default or exceeds the policy's, or a discrete action is invalid.

    Example:
        >>> policy = pk.envs.finite("CliffWalking-v1", 30).optimal_policy()
        >>> int(score(policy, "CliffWalking-v1", episodes=1)[0])
        -13
    """
    batches = _run_policy(policy, env_or_id, episodes, horizon, seed, progress).batches
    returns = np.zeros(episodes)
    for batch in batches:
        np.add.at(returns, batch.episodes, batch.rewards)
    return returns


def collect(
    policy: Any,
    env_or_id: Any,
    *,
    episodes: int = 100,
    horizon: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Transitions:
    """Run a policy and record its transitions.

    Args:
        policy: A table of action probabilities `[S, A]` or `[H, S, A]`, an object with
            `act(step, observations, key)`, or a function of the observations.
        env_or_id: A gymnasium or gymnax environment or id, a `Simulator` or a `FiniteMDP`. A vector
            environment, in any autoreset mode, runs one episode in each sub-environment between resets.
        episodes: The number of episodes.
        horizon: The maximum number of steps in an episode. Defaults to the policy's horizon, or else to the
            time limit. It replaces an id's time limit, but an environment object still truncates episodes.
        seed: The seed of the environment and the policy.
        progress: Whether to show a progress bar.

    Returns:
        The transitions, ordered by episode and step, with `steps` and `episodes` set.

    Raises:
        ValueError: If `horizon` has no default or exceeds the policy's, an action is invalid, or the action
            space is neither a `Box` nor `Discrete` from 0.

    Example:
        >>> collect(pk.envs.finite("CliffWalking-v1", 30).optimal_policy(), "CliffWalking-v1", episodes=2)
        Transitions(rows=26, features=1, action_space=4)
    """
    batches, space, state_count = _run_policy(policy, env_or_id, episodes, horizon, seed, progress)
    space = space if isinstance(space, ActionSpace) else convert_action_space(space)
    log = concatenate_batches(batches)
    transitions = Transitions(
        observations=log.observations,
        actions=log.actions,
        rewards=log.rewards,
        next_observations=log.next_observations,
        terminated=log.terminated,
        action_space=space,
        states=state_count,
    )
    # The episode boundaries are known, so they bypass the constructor's inference.
    return transitions._replace(steps=log.steps.astype(np.int32), episodes=log.episodes.astype(np.int32))
