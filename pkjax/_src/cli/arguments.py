"""Parse shared command-line arguments, and load the environment or log that they name."""

import argparse
import contextlib
import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from pkjax._src.core.validation import import_extra
from pkjax._src.envs import simulator_adapters, tabular_adapters
from pkjax._src.envs.tabular_adapters import has_transition_table
from pkjax._src.io import datasets
from pkjax._src.io.datasets import DATASET_SUFFIXES, is_local_minari_dataset, load_minari_dataset
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.conversion import as_observation_rows, convert_action_space, get_state_count
from pkjax._src.mdp.environment_loading import make_gymnasium_env
from pkjax._src.mdp.simulator import Simulator

_EXAMPLE_ENVIRONMENTS = "CartPole-v1, Pendulum-v1 or FrozenLake-v1"
# Time and memory are proportional to the horizon: one fit is computed and stored for each step.
_MAX_HORIZON = 100_000


class _InputSource(NamedTuple):
    source: Simulator | Transitions
    # The gymnasium environment in which to score a policy, or None if it is unknown.
    env: Any
    horizon: int


def parse_positive_float(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (number := float(text)) < math.inf:
            return number
    raise argparse.ArgumentTypeError(f"must be a positive number, got {text!r}")


def parse_positive_int(text: str) -> int:
    if not (number := parse_positive_float(text)).is_integer():
        raise argparse.ArgumentTypeError(f"must be an integer, got {text!r}")
    return int(number)


def parse_nonnegative_int(text: str) -> int:
    return 0 if text == "0" else parse_positive_int(text)


def _parse_seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"must be an integer from 0 to {2**31 - 1}, got {text!r}")
    return int(text)


def add_shared_arguments(parser: argparse.ArgumentParser, *, seed_use: str, outputs: str) -> None:
    """Add --seed, --json and --out. `seed_use` and `outputs` complete their help texts."""
    parser.add_argument("--seed", type=_parse_seed, default=0, help=f"random seed for {seed_use} (default 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"output directory for {outputs}")


def check_output_directory(directory: Path) -> None:
    """Create `directory`, and raise unless it is writable. Call this before a long computation."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise ValueError(
            f"--out {directory} can't be written to ({error.strerror}); choose another directory"
        ) from None


def check_figure_output(directory: Path | None) -> None:
    """If `directory` is given, raise unless matplotlib is installed and figures can be written there."""
    if directory:
        import_extra("matplotlib", "plot")
        check_output_directory(directory)


def _apply_time_limit(env: Any, horizon: int) -> Any:
    """Return the environment with `horizon` as its time limit."""
    return env if env.spec.max_episode_steps == horizon else env.spec.make(max_episode_steps=horizon)


def _load_environment(name: str, horizon: int | None) -> _InputSource:
    env = make_gymnasium_env(name, _EXAMPLE_ENVIRONMENTS)
    if (horizon := horizon or env.spec.max_episode_steps) is None:
        raise ValueError(f"{name} has no time limit; give one, as in --horizon 50")
    simulator = (
        tabular_adapters.finite(env, horizon).simulator(noise=0)
        if has_transition_table(env)
        else simulator_adapters.simulator(env, horizon)
    )
    return _InputSource(simulator, _apply_time_limit(env, horizon), horizon)


def check_horizon_limit(horizon: int | None) -> None:
    if horizon is not None and horizon > _MAX_HORIZON:
        raise ValueError(f"the horizon is {horizon:,}; pass --horizon with at most {_MAX_HORIZON:,}")


def _make_recorded_environment(spec: Any) -> Any:
    """Return the registered environment that a data set's `spec` describes, or None.

    The spec is untrusted: its entry point is only compared with the registry's. String arguments can name
    modules or files, so they must be the registry's too, except for toy text, where they describe the map.
    """
    gymnasium = import_extra("gymnasium", "envs")
    registered = None if spec is None else gymnasium.registry.get(spec.id)
    if registered is None or spec.entry_point != registered.entry_point or spec.additional_wrappers:
        return None
    kwargs = {name: value for name, value in spec.kwargs.items() if name != "render_mode"}
    changed = [value for name, value in kwargs.items() if value != registered.kwargs.get(name)]
    has_strings = any(isinstance(leaf, str) for leaf in jax.tree.leaves(changed))
    if has_strings and not spec.entry_point.startswith("gymnasium.envs.toy_text."):
        return None
    try:
        return gymnasium.make(registered, **kwargs)
    except (gymnasium.error.DependencyNotInstalled, ImportError):
        return None


def _check_observations(log: Transitions, env: Any) -> None:
    """Raise unless the log's observations could be those of `env`."""
    feature_count = as_observation_rows(env.reset(seed=0)[0], batch=False).shape[1]
    if feature_count != log.observations.shape[1]:
        raise ValueError(
            f"{env.spec.id} has {feature_count} feature(s), but the log has {log.observations.shape[1]}"
        )
    if isinstance(space := env.observation_space, import_extra("gymnasium", "envs").spaces.Discrete):
        columns = {
            "observations": log.observations,
            "next_observations": log.next_observations[~log.terminated],
        }
        for name, column in columns.items():
            if len(invalid := np.setdiff1d(column, space.start + np.arange(space.n))):
                raise ValueError(
                    f"{env.spec.id} has {space.n} states, numbered from {space.start}, "
                    f"but the log's {name} include {invalid[-1]:g}"
                )


def load_log(
    name: str, env_id: str | None, horizon: int | None, default_horizon: int | None = None
) -> tuple[Transitions, Any, int]:
    """Return the log, its environment or None, and the horizon.

    The horizon is the first available of `horizon`, the environment's time limit, the log's longest episode
    and `default_horizon`.
    """
    source: Any = name
    env = None if env_id is None else make_gymnasium_env(env_id, _EXAMPLE_ENVIRONMENTS)
    if Path(name).suffix.lower() not in DATASET_SUFFIXES and not Path(name).is_file():
        source = load_minari_dataset(name)
        if env is None and (env := _make_recorded_environment(source.env_spec)) is not None:
            horizon = horizon or source.env_spec.max_episode_steps
    log = datasets.transitions(
        source, action_space=None if env is None else convert_action_space(env.action_space)
    )
    if env is not None:
        _check_observations(log, env)
        log = log._replace(states=get_state_count(env.observation_space))
        horizon = horizon or env.spec.max_episode_steps
    if (horizon := horizon or log.max_episode_length or default_horizon) is None:
        raise ValueError("--horizon is required: the log doesn't record its episodes' lengths")
    return log, env and _apply_time_limit(env, horizon), horizon


def load_input_source(name: str, env_id: str | None, horizon: int | None) -> _InputSource:
    """Load `name` as a log if it is a file or a Minari data set, and otherwise as an environment."""
    path = Path(name)
    if (
        path.suffix.lower() in DATASET_SUFFIXES
        or path.is_file()
        or (
            name not in import_extra("gymnasium", "envs").registry
            and not name.startswith("Sepsis/")
            and (path.is_dir() or "/" in name or is_local_minari_dataset(name))
        )
    ):
        return _InputSource(*load_log(name, env_id, horizon))
    if env_id is not None:
        raise ValueError(f"--env is for scoring a log, and {name} is not one; omit --env")
    return _load_environment(name, horizon)
