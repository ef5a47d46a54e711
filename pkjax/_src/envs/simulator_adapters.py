"""Convert classic-control and gymnax environments to simulators."""

import copy
import functools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from pkjax._src.core.devices import eager_context
from pkjax._src.core.fingerprints import get_package
from pkjax._src.core.pytree import Pytree
from pkjax._src.core.tracing import TracedFunction
from pkjax._src.core.validation import is_traced
from pkjax._src.domains import Box
from pkjax._src.mdp.conversion import as_observation_rows, as_row, convert_action_space
from pkjax._src.mdp.environment_loading import (
    check_passive_wrapper,
    copy_environment,
    get_time_limit,
    is_customized,
    load_environment,
    unwrap_environment,
)
from pkjax._src.mdp.simulator import Simulator

_CLASSIC_CONTROL_EXAMPLES = "CartPole-v1, MountainCar-v0, MountainCarContinuous-v0, Acrobot-v1 or Pendulum-v1"
# The number of episodes that a classic-control adapter is checked against.
_CHECK_EPISODE_COUNT = 2
# The maximum length of an episode in that check, and in the check of gymnax's `observe`.
_CHECK_STEP_COUNT = 8
# The attributes that gymnasium's own `step` and `reset` assign.
_EPISODE_ATTRIBUTES = {"state", "steps_beyond_terminated", "last_u", "_np_random", "_np_random_seed"}


def _get_seed(key: jax.Array | int) -> int:
    if isinstance(key, int):
        return key
    return int.from_bytes(np.asarray(jax.random.key_data(key)).tobytes(), "little")


class _LazyGenerator:
    """A generator that reads `key` at its first draw, so that a step without draws never reads it."""

    def __init__(self, key: jax.Array | int) -> None:
        self._key = key

    @functools.cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(_get_seed(self._key))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._rng, name)


class _RecordedStep(NamedTuple):
    seed: int
    state: Float[np.ndarray, " D"]
    action: Any
    # The next observation, the reward and the termination flag.
    outcome: Float[np.ndarray, " d+2"]


def _make_error(env: Any, cause: str) -> ValueError:
    return ValueError(f"env_or_id is a {type(env).__name__} {cause}; write a pk.Simulator for it")


def _fingerprint_attributes(env: Any) -> dict[str, bytes | int]:
    def get_fingerprint(value: object) -> bytes | int:
        try:
            return pickle.dumps(value)
        except Exception:
            return id(value)

    return {
        name: get_fingerprint(value) for name, value in vars(env).items() if name not in _EPISODE_ATTRIBUTES
    }


def _flatten_outcome(observation: Any, reward: Any, terminated: Any) -> np.ndarray:
    return as_observation_rows((observation, reward, terminated), batch=False)[0]


def _record_steps(env: Any) -> Iterator[_RecordedStep]:
    """Yield the steps of a few episodes. Raise if they change an attribute other than `state`."""
    space = copy.deepcopy(env.action_space)
    space.seed(0)
    env.reset(seed=_CHECK_EPISODE_COUNT)
    initial_attributes = _fingerprint_attributes(env)
    for episode in range(_CHECK_EPISODE_COUNT):
        env.reset(seed=episode)
        for seed in range(_CHECK_STEP_COUNT):
            state = np.array(env.state, np.float64)
            action = space.sample()
            env.np_random = np.random.default_rng(seed)
            observation, reward, terminated, _, _ = env.step(copy.copy(action))
            outcome = _flatten_outcome(observation, reward, terminated)
            yield _RecordedStep(seed=seed, state=state, action=action, outcome=outcome)
            if terminated:
                break
        if changes := _fingerprint_attributes(env).items() - initial_attributes.items():
            raise _make_error(env, f"that keeps part of its state in {min(changes)[0]!r}, outside `state`")


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return actual.shape == expected.shape and bool(
        (abs(actual - expected) <= 1e-5 * (1 + abs(expected))).all()
    )


class _ClassicControlAdapter:
    """Sets `env.state` and calls `env.step`.

    If `stores_observation`, a state is `env.state` followed by the observation that was returned with it.
    """

    def __init__(self, env: Any, state_size: int, stores_observation: bool) -> None:
        self._env = env
        self._state_size = state_size
        self._stores_observation = stores_observation
        self._is_customized = is_customized(env)
        self._get_observation = getattr(env, "_get_obs", None) or getattr(env, "_get_ob", None)

    def _get_state(self, observation: Any) -> np.ndarray:
        state = np.array(self._env.state, np.float64)
        if self._stores_observation:
            return np.append(state, as_observation_rows(observation, batch=False))
        if self._is_customized and not _is_close(
            *(as_observation_rows(value, batch=False) for value in (self.observe(state), observation))
        ):
            raise _make_error(self._env, f"that changes the observation at the state {state.tolist()}")
        return state

    def initial(self, key: jax.Array | int) -> np.ndarray:
        # A subclass's `reset` may not pass the seed on.
        self._env._np_random = _LazyGenerator(key)
        return self._get_state(self._env.reset(seed=_get_seed(key))[0])

    def step(
        self, key: jax.Array | int, h: int, state: np.ndarray, action: Any
    ) -> tuple[np.ndarray, float, bool]:
        env = self._env
        env.state = np.array(state, np.float64)[: self._state_size]
        env.steps_beyond_terminated = None
        env._np_random = _LazyGenerator(key)
        observation, reward, terminated, truncated, _ = env.step(np.array(action)[()])
        if truncated and not terminated:
            raise _make_error(env, "whose step truncates episodes")
        return self._get_state(observation), reward, terminated

    def observe(self, state: np.ndarray) -> Any:
        if self._stores_observation:
            return np.asarray(state, np.float32)[self._state_size :]
        self._env.state = np.array(state, np.float64)
        return (
            self._env.state.astype(np.float32) if self._get_observation is None else self._get_observation()
        )

    def reproduces_steps(self, steps: list[_RecordedStep]) -> bool:
        """Return whether replaying `steps` in reverse order gives their outcomes."""
        self.initial(0)
        for seed, state, action, expected in reversed(steps):
            next_state, reward, terminated = self.step(seed, 0, state, action)
            if not _is_close(_flatten_outcome(self.observe(next_state), reward, terminated), expected):
                return False
        return True


def _make_adapter(env: Any) -> _ClassicControlAdapter:
    steps = list(_record_steps(copy_environment(env)))
    adapter = _ClassicControlAdapter(copy_environment(env), len(steps[0].state), stores_observation=False)
    try:
        if adapter.reproduces_steps(steps):
            return adapter
    except ValueError:
        # The observation is not the base class's function of `state`. Any other error recurs below.
        pass
    adapter = _ClassicControlAdapter(copy_environment(env), len(steps[0].state), stores_observation=True)
    if not adapter.reproduces_steps(steps):
        raise _make_error(env, "whose step depends on more than `state`, the action and `np_random`")
    return adapter


def _adapt_classic_control(wrapped_env: Any, horizon: int | None) -> Simulator:
    base_env = getattr(wrapped_env, "unwrapped", wrapped_env)
    if not any(".classic_control." in cls.__module__ for cls in type(base_env).__mro__):
        raise ValueError(
            f"env_or_id {base_env} is not classic control, so its state can't be set; "
            f"try {_CLASSIC_CONTROL_EXAMPLES}. For toy text use pk.envs.finite(id, horizon).simulator()"
        )
    env = unwrap_environment(wrapped_env)
    if (horizon := get_time_limit(wrapped_env) if horizon is None else horizon) is None:
        raise ValueError("env_or_id has no time limit; give a horizon")
    space = convert_action_space(env.action_space)
    adapter = _make_adapter(env)
    # A subclass may draw random numbers in states that the check did not visit.
    deterministic = not (is_customized(env) or getattr(env, "torque_noise_max", 0) > 0)
    return Simulator(
        step=adapter.step,
        initial=adapter.initial,
        actions=space,
        horizon=horizon,
        observe=adapter.observe,
        deterministic=deterministic,
        jittable=False,
    )


class ObservedState(Pytree):
    """A gymnax state with the observation that was returned with it. It has the attributes of `env_state`."""

    env_state: Any
    observation: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env_state, name)


def _unwrap_gymnax(env: Any) -> Any:
    """Return the innermost environment, whose `step` only adds the reset and time limit to `step_env`."""
    while "_env" in vars(env) and not hasattr(type(env), "step_env"):
        check_passive_wrapper(env)
        env = env._env
    for name in ("step", "reset", "is_truncated"):
        if get_package(getattr(env, name)) != "gymnax":
            raise ValueError(
                f"env_or_id is a {type(env).__name__} that overrides {name}, which this adapter would "
                "bypass; override step_env and reset_env instead, or write a pk.Simulator"
            )
    return env


def _convert_leaves(tree: Any) -> Any:
    """Return NumPy leaves in JAX's dtypes. They are never weakly typed, so calls share a compiled program."""
    arrays = jax.tree.map(np.asarray, tree)
    return jax.tree.map(lambda array: array.astype(jax.dtypes.canonicalize_dtype(array.dtype)), arrays)


def _trace_step(env: Any, params: Any, key: jax.Array, state: Any, action: Any) -> TracedFunction:
    """Trace a map from `(time, key, state, action)` to the next time and the other results of `step_env`."""

    def call_step(time: jax.Array, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        result = env.step_env(key, state.replace(time=time), action, params)
        observation, next_state, reward, terminated = result[:4]
        return next_state.time, (observation, next_state.replace(time=None), reward, terminated)

    return TracedFunction.create(call_step, state.time, key, state, action, trace_rules=False)


def _trace_observe(env: Any, params: Any, key: jax.Array, state: Any) -> TracedFunction:
    return TracedFunction.create(
        lambda key, state: env.observe(key, state, None, params), key, state, trace_rules=False
    )


@functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
def _observe_and_step(
    observe: TracedFunction, step: TracedFunction, key: jax.Array, state: Any, action: Any
) -> Any:
    return observe(key, state), *step(state.time, key, state, action)


def _sample_action(space: Any, rng: np.random.Generator) -> np.ndarray:
    bounds = convert_action_space(space)
    action = rng.uniform(bounds.low, bounds.high) if isinstance(bounds, Box) else rng.integers(bounds)
    return _convert_leaves(np.reshape(action, space.shape))


def _can_recompute_observation(
    env: Any, params: Any, key: jax.Array, reset_result: tuple[Any, Any], step: TracedFunction
) -> bool:
    """Return whether `env.observe(state)` gives the observations of a few steps from `reset_result`."""
    space = env.action_space(params)
    rng = np.random.default_rng(0)
    expected, state = reset_result
    try:
        if (observe := _trace_observe(env, params, key, state)).get_used_inputs()[0]:
            return False
    except NotImplementedError:
        return False
    terminated = False
    for _ in range(_CHECK_STEP_COUNT):
        action = _sample_action(space, rng)
        actual, time, result = _observe_and_step(observe, step, key, state, action)
        if not np.allclose(as_row(actual), as_row(expected), 1e-5, 1e-6):
            return False
        if terminated:
            break
        dtypes = jax.tree.map(np.result_type, state)
        expected, state, _, terminated = result
        state = _convert_leaves(state.replace(time=time))
        # A state that starts with integer leaves may continue with floats.
        if jax.tree.map(np.result_type, state) != dtypes:
            observe = _trace_observe(env, params, key, state)
            step = _trace_step(env, params, key, state, action)
    return True


def _adapt_gymnax(env: Any, params: Any, horizon: int | None) -> Simulator:
    env = _unwrap_gymnax(env)
    space = env.action_space(params)
    key = jax.random.key(0)
    with eager_context():
        check_key = jax.random.key(0)
        check_params = env.default_params if is_traced(params) else params
        observation, initial_state = env.reset_env(check_key, check_params)
        state = _convert_leaves(initial_state)
        action = _sample_action(env.action_space(check_params), np.random.default_rng(0))
        step_trace = _trace_step(env, check_params, check_key, state, action)
        stores_observation = not _can_recompute_observation(
            env, check_params, check_key, (observation, state), step_trace
        )
    if is_traced(params):
        step_trace = _trace_step(env, params, key, state, action)
    # Most environments use `time` only for the time limit. It is then dropped, so that designs exclude it.
    reads_time = step_trace.get_used_inputs((False, True))[0]

    def set_time(state: Any, time: Any) -> Any:
        return state if reads_time else state.replace(time=time)

    def pack_state(observation: Any, state: Any) -> Any:
        state = set_time(state, None)
        return ObservedState(state, observation) if stores_observation else state

    def step_state(key: jax.Array, h: jax.Array | int, state: Any, action: Any) -> tuple[Any, Any, Any]:
        state = set_time(state.env_state if stores_observation else state, initial_state.time)
        action = action.reshape(space.shape) if hasattr(action, "reshape") else action
        # Unlike `env.step`, `env.step_env` neither resets nor applies the time limit.
        observation, state, reward, terminated = env.step_env(key, state, action, params)[:4]
        return pack_state(observation, state), reward, terminated

    def observe_state(state: Any) -> Any:
        if stores_observation:
            return state.observation
        return env.observe(key, set_time(state, initial_state.time), None, params)

    return Simulator(
        step=step_state,
        initial=lambda key: pack_state(*env.reset_env(key, params)),
        actions=convert_action_space(space),
        horizon=int(params.max_steps_in_episode) if horizon is None else horizon,
        observe=observe_state,
    )


def simulator(env_or_id: Any, horizon: int | None = None) -> Simulator:
    """Convert a classic-control or gymnax environment to a generative model.

    The result is checked against a few steps of the environment.

    Args:
        env_or_id: One of gymnasium's classic-control environments, or its id; or a gymnax environment, the
            pair that `gymnax.make` returns, or an id such as `"gymnax:Pendulum-v1"`.
        horizon: The number of steps in an episode. Defaults to the environment's time limit.

    Returns:
        A `Simulator`, which JAX traces if the environment is from gymnax.

    Raises:
        TypeError: If `env_or_id` is neither a single environment nor a string.
        ValueError: If the environment's state can't be set, a wrapper or subclass changes its transitions in
            a way that the adapter can't reproduce, or there is no `horizon` and no time limit.

    Example:
        >>> simulator("CartPole-v1")
        Simulator(actions=2, horizon=500)
    """
    env = load_environment(env_or_id, _CLASSIC_CONTROL_EXAMPLES)
    if isinstance(env, tuple):
        return _adapt_gymnax(env[0], env[1], horizon)
    return _adapt_classic_control(env, horizon)
