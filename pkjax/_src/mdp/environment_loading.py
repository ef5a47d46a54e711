"""Load, unwrap and copy gymnasium and gymnax environments."""

import contextlib
import copy
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from pkjax._src.core.fingerprints import get_package
from pkjax._src.core.validation import draw_key, import_extra

_GYMNAX_PREFIX = "gymnax:"
# The wrappers that leave the unwrapped environment's transitions unchanged, by top-level package.
_PASSIVE_WRAPPERS = {
    "gymnasium": {
        "HumanRendering",
        "OrderEnforcing",
        "PassiveEnvChecker",
        "RecordEpisodeStatistics",
        "RecordVideo",
        "RenderCollection",
        "TimeLimit",
    },
    "gymnax": {"FlattenObservationWrapper", "LogWrapper"},
    "icu_sepsis": {"FlattenActionWrapper"},
    "minari": {"DataCollector"},
}


def make_gymnasium_env(name: str, examples: str) -> Any:
    """Call `gymnasium.make`. If it can't find `name`, raise a `ValueError` that suggests `examples`."""
    gymnasium = import_extra("gymnasium", "envs")
    if name.startswith("Sepsis/"):
        # Importing registers its ids, and prints a notice about gym, which isn't used here.
        with contextlib.redirect_stderr(io.StringIO()):
            import_extra("icu_sepsis", "sepsis")
    try:
        return gymnasium.make(name)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise ValueError(
            f"env_or_id {name!r} is not an environment that loads; try {examples}. {error}"
        ) from None


class GymnaxToGymnasium:
    """A gymnax environment behind gymnasium's interface. It calls the public `step`, wrappers included."""

    def __init__(self, env: Any, params: Any) -> None:
        self._env = env
        self._params = params
        self.action_space = env.action_space(params)
        self.observation_space = env.observation_space(params)

    def reset(self, *, seed: int) -> tuple[Any, None]:
        self._rng = np.random.default_rng(seed)
        observation, self._state = self._env.reset(draw_key(self._rng), self._params)
        return observation, None

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, self._state, reward, terminated, truncated, info = self._env.step(
            draw_key(self._rng), self._state, action, self._params
        )
        # After the last step, `observation` belongs to the next episode.
        observation = info["final_observation"] if terminated or truncated else observation
        return observation, reward, terminated, truncated, info


def is_environment(value: object) -> bool:
    """Return whether `value` is a gymnasium or gymnax environment, or an id."""
    env = value[0] if isinstance(value, tuple) and len(value) == 2 else value
    return isinstance(value, str) or (hasattr(env, "reset") and hasattr(env, "step"))


def is_vector_environment(env: object) -> bool:
    return hasattr(env, "single_action_space")


def load_environment(env_or_id: Any, examples: str, *, allow_vector: bool = False) -> Any:
    """Return a gymnasium environment, or a gymnax one as the tuple `(env, params)`."""
    if isinstance(env := env_or_id, str):
        if env.startswith(_GYMNAX_PREFIX):
            return import_extra("gymnax", "gymnax").make(env.removeprefix(_GYMNAX_PREFIX))
        return make_gymnasium_env(env, examples)
    if isinstance(env, tuple) and len(env) == 2 and hasattr(env[0], "step_env"):
        return env
    if hasattr(env, "step_env"):
        return env, env.default_params
    if not (hasattr(env, "unwrapped") or hasattr(env, "action_space")):
        raise TypeError(
            f"env_or_id must be a gymnasium or gymnax environment, or an id such as {examples}; got {env!r}"
        )
    if is_vector_environment(env) and not allow_vector:
        raise TypeError("env_or_id is a vector environment; pass a single one, as from gymnasium.make")
    return env


def _iterate_wrappers(env: Any) -> Iterator[Any]:
    while env is not getattr(env, "unwrapped", env):
        yield env
        env = env.env


def check_passive_wrapper(wrapper: Any) -> None:
    if type(wrapper).__name__ not in _PASSIVE_WRAPPERS.get(get_package(type(wrapper)), ()):
        raise ValueError(
            f"env_or_id is wrapped in {type(wrapper).__name__}, which this adapter would bypass; "
            "pass the unwrapped environment, or write a pk.Simulator"
        )


def unwrap_environment(env: Any) -> Any:
    """Return `env.unwrapped`, or raise `ValueError` if a wrapper may change its transitions."""
    for wrapper in _iterate_wrappers(env):
        check_passive_wrapper(wrapper)
    return env.unwrapped


def get_time_limit(env: Any) -> int | None:
    """Return the smallest limit of the `TimeLimit` wrappers, or else the one in `env.spec`."""
    if is_vector_environment(env):
        base = getattr(env, "unwrapped", env)
        if hasattr(base, "envs"):
            return get_time_limit(base.envs[0])
        # A subprocess's wrappers are not accessible, but its spec has their limit.
        return getattr(base.call("spec")[0] if hasattr(base, "call") else base, "max_episode_steps", None)
    limits = filter(None, (vars(wrapper).get("_max_episode_steps") for wrapper in _iterate_wrappers(env)))
    return min(limits, default=None) or getattr(getattr(env, "spec", None), "max_episode_steps", None)


def set_time_limit(env: Any, limit: int) -> None:
    """Change the limit of the `TimeLimit` wrappers in place."""
    for wrapper in _iterate_wrappers(env):
        if "_max_episode_steps" in vars(wrapper):
            wrapper._max_episode_steps = limit


def is_customized(env: Any) -> bool:
    """Return whether the unwrapped `env` has methods that are not its library's."""
    return get_package(type(env)) not in ("gymnasium", "icu_sepsis") or any(map(callable, vars(env).values()))


def copy_environment(env: Any) -> Any:
    """Return a copy of the unwrapped `env` that neither renders nor modifies the user's episode."""
    env_copy = copy.copy(env)
    vars(env_copy).update(
        {name: None for name, value in vars(env).items() if get_package(type(value)) == "pygame"}
    )
    vars(env_copy)["render_mode"] = None
    # The libraries' own classes replace attributes, and never update them in place.
    return copy.deepcopy(env_copy) if is_customized(env) else env_copy
