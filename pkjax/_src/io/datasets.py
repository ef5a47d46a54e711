"""Read logs and finite MDPs from tables, .npz files, HDF5 files and Minari datasets."""

import importlib.util
import os
import zipfile
import zlib
from collections.abc import Container, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pkjax._src.core.validation import as_float_array, import_extra
from pkjax._src.domains import Box
from pkjax._src.io.d4rl import (
    COLUMN_BY_ALIAS,
    check_misspelled_arrays,
    check_required_arrays,
    convert_d4rl_arrays,
)
from pkjax._src.io.tables import convert_table, is_table_source
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.conversion import ActionSpace, as_observation_rows, convert_action_space, get_state_count
from pkjax._src.mdp.finite_mdp import FiniteMDP

_PathLike = str | os.PathLike[str]

_MAX_VIRTUAL_DEPTH = 16

_SPACE_KEYS = "observation_space", "action_space"

_REQUIRED_MDP_ARRAYS = ("transitions", "initial")
_MDP_ARRAY_NAMES = (*_REQUIRED_MDP_ARRAYS, "horizon", "rewards", "features", "ends")

_SOURCE_KINDS_TEXT = (
    "a pandas, polars or pyarrow table, a Minari dataset, id or directory, a dict of D4RL-style arrays, "
    "or an .npz or .hdf5 file of them"
)
DATASET_SUFFIXES = ".npz", ".hdf5", ".h5"


def _read_npz(
    path: _PathLike, selected: Container[str], remedy: str
) -> tuple[list[str], dict[str, np.ndarray]]:
    """Return every name in the file, and the arrays named in `selected`. Pickled arrays raise an error."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return archive.files, {name: archive[name] for name in archive.files if name in selected}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"{path} is not a readable .npz file ({error}); {remedy}") from None


def _check_virtual_sources(h5py: ModuleType, dataset: Any, depth: int = 0) -> None:
    """Raise if HDF5 would read part of a virtual data set as its fill value, which it does silently."""
    if not dataset.is_virtual:
        return
    label = f"the virtual data set {dataset.name}"
    sources = dataset.virtual_sources()
    if depth > _MAX_VIRTUAL_DEPTH:
        raise OSError(f"{label} refers to itself")
    if sum(source.vspace.get_select_npoints() for source in sources) < dataset.size:
        raise OSError(f"{label} has entries that are mapped to no source")
    dataset_path = Path(dataset.file.filename)
    for source in sources:
        path = dataset_path if source.file_name == "." else Path(source.file_name)
        # HDF5's search order.
        fallback = Path(path.name) if path.is_absolute() else path
        candidates = dataset_path.parent / path, dataset_path.parent / fallback, fallback
        if (source_path := next(filter(Path.is_file, candidates), None)) is None:
            raise OSError(f"{label} reads from {path}, which doesn't exist")
        with h5py.File(source_path, "r") as file:
            target = file.get(source.dset_name)
            if not isinstance(target, h5py.Dataset) or target.size < source.vspace.get_select_npoints():
                raise OSError(
                    f"{label} reads from {source.dset_name} in {path}, which is missing or too short"
                )
            _check_virtual_sources(h5py, target, depth + 1)


def _read_hdf5(path: _PathLike, selected: Container[str]) -> tuple[list[str], dict[str, Any]]:
    """Return every top-level name in the file, and the arrays named in `selected`. A group becomes a dict."""
    h5py = import_extra("h5py", "data")

    def load_node(group: Any, name: str) -> Any:
        if (node := group.get(name)) is None:
            raise OSError(f"{name} is a broken link: {group.get(name, getlink=True)}")
        if isinstance(node, h5py.Group):
            return {child: load_node(node, child) for child in node}
        _check_virtual_sources(h5py, node)
        return node[()]

    # HDF5 resolves links relative to the path, so it can't be given a file object.
    absolute_path = Path(path).absolute()
    absolute_path.stat()
    try:
        with h5py.File(absolute_path, "r") as file:
            return list(file), {name: load_node(file, name) for name in file if name in selected}
    except (OSError, RuntimeError) as error:
        raise ValueError(f"{path} is not a readable HDF5 file ({error})") from None


def _find_minari_directory(source: _PathLike) -> Path | None:
    """Return the directory that holds `metadata.json`, for a path or a local id."""
    directory_for_id = import_extra("minari.storage", "data").get_dataset_path(os.fspath(source))
    candidates = Path(source), Path(source) / "data", directory_for_id / "data"
    return next((directory for directory in candidates if (directory / "metadata.json").is_file()), None)


def _open_minari_storage(directory: Path) -> Any:
    storage_type = import_extra("minari.dataset.minari_storage", "data").MinariStorage
    metadata = storage_type.read_raw_metadata(directory)
    if all(key in metadata for key in _SPACE_KEYS):
        return storage_type.read(directory)
    # `read` would get the missing space from `gymnasium.make(env_spec)`. The base `Space` accepts any array.
    deserialize_space = import_extra("minari.serialization", "data").deserialize_space
    unspecified_space = import_extra("gymnasium", "data").Space()
    spaces = (
        deserialize_space(metadata[key]) if key in metadata else unspecified_space for key in _SPACE_KEYS
    )
    if metadata["data_format"] != "hdf5":
        raise ValueError("metadata.json must state observation_space and action_space")
    return import_extra("minari.dataset._storages.hdf5_storage", "data").HDF5Storage(directory, *spaces)


def load_minari_dataset(source: _PathLike) -> Any:
    """Open the data set with this local id, or in this directory. Nothing is downloaded."""
    if (directory := _find_minari_directory(source)) is None:
        raise ValueError(
            f"{source} is not a file, a Minari directory or the id of a local Minari data set; "
            f"check the name, or run: minari download {source}"
        )
    try:
        return import_extra("minari", "data").MinariDataset(_open_minari_storage(directory))
    except (ValueError, KeyError, AssertionError, NotImplementedError) as error:
        raise ValueError(
            f"the Minari data set in {directory} can't be opened: {type(error).__name__}: {error}"
        ) from None


def is_local_minari_dataset(name: str) -> bool:
    return importlib.util.find_spec("minari") is not None and _find_minari_directory(name) is not None


def _read_minari_episode(episode: Any, index: int) -> tuple[np.ndarray, ...]:
    observations = as_observation_rows(episode.observations)
    steps = np.arange(len(episode.rewards))
    if len(observations) != len(steps) + 1:
        raise ValueError(
            f"Minari episode {episode.id} has {len(observations)} observations for {len(steps)} steps; "
            f"it needs {len(steps) + 1}, including the final observation"
        )
    actions = as_observation_rows(episode.actions)
    outcome = episode.rewards, observations[1:], episode.terminations
    return observations[:-1], actions, *outcome, steps, np.full_like(steps, index)


def _select_action_space(
    declared_space: Any, action_space: ActionSpace | None, actions: np.ndarray
) -> ActionSpace | None:
    """Return `action_space` or else the data set's, whose Box is widened to contain every logged action.

    Clipping would alter the rows: an environment's reward may depend on the unclipped action.
    """
    spaces = import_extra("gymnasium", "data").spaces
    if isinstance(declared_space, spaces.Box) and declared_space.is_bounded():
        box = convert_action_space(declared_space)
        if isinstance(box, Box) and action_space in (None, box):
            actions = as_float_array(actions, "actions")
            return Box(np.minimum(box.low, actions.min(0)), np.maximum(box.high, actions.max(0)))
    if action_space is not None or type(declared_space) is spaces.Space:
        return action_space
    if isinstance(declared_space, spaces.Box):
        raise ValueError(
            f"the data set's action space, {declared_space}, is unbounded; "
            "pass action_space=pk.Box(low, high)"
        )
    return convert_action_space(declared_space)


def _convert_minari_dataset(dataset: Any, action_space: ActionSpace | None) -> Transitions:
    try:
        episode_columns = [
            _read_minari_episode(episode, index) for index, episode in enumerate(dataset.iterate_episodes())
        ]
    except (KeyError, AssertionError) as error:
        raise ValueError(
            f"the Minari data set's episodes are missing, or don't match its observation_space and "
            f"action_space ({error!r})"
        ) from None
    if not episode_columns:
        raise ValueError("source is a Minari data set with no episodes")
    observations, actions, *outcome, steps, episodes = map(np.concatenate, zip(*episode_columns, strict=True))
    log = Transitions(
        observations,
        actions,
        *outcome,
        action_space=_select_action_space(dataset.action_space, action_space, actions),
        states=get_state_count(dataset.observation_space),
    )
    # The format fixes the row order and the episode boundaries, so nothing is inferred.
    return log._replace(steps=steps.astype(np.int32), episodes=episodes.astype(np.int32))


def _read_mdp_arrays(path: _PathLike) -> dict[str, np.ndarray]:
    remedy = "write it with numpy.savez(path, transitions=..., initial=...), from arrays of numbers"
    names, arrays = _read_npz(path, _MDP_ARRAY_NAMES, remedy)
    check_required_arrays(arrays, _REQUIRED_MDP_ARRAYS, names, str(path), remedy)
    # Unknown arrays are ignored, but ignoring a misspelled one would change the result.
    check_misspelled_arrays(names, set(_MDP_ARRAY_NAMES) - set(arrays), str(path), cutoff=0.8)
    return arrays


def finite(path: _PathLike, horizon: int | None = None) -> FiniteMDP:
    """Read a finite MDP from an .npz file.

    Args:
        path: A file whose arrays are named as the arguments of `FiniteMDP`: `transitions` and `initial`,
            and optionally `horizon`, `rewards`, `features` and `ends`.
        horizon: The number of steps. The default is the file's `horizon`, or else the length of
            `transitions` of shape [H, S, A, S].

    Returns:
        The `FiniteMDP`.

    Raises:
        ValueError: If the file is unreadable, an array is missing or misspelled, or there is no horizon.

    Example:
        >>> np.savez("arms.npz", transitions=np.ones((1, 3, 1)), initial=[1])
        >>> finite("arms.npz", horizon=2)
        FiniteMDP(states=1, actions=3, horizon=2)
    """
    arrays = _read_mdp_arrays(path)
    stored_horizon = arrays.pop("horizon", None)
    if horizon is None and stored_horizon is not None:
        if (
            stored_horizon.size != 1
            or stored_horizon.dtype.kind not in "iuf"
            or not float(stored_horizon.item()).is_integer()
        ):
            raise ValueError(f"horizon in {path} must be one integer; got {stored_horizon.tolist()}")
        horizon = int(stored_horizon.item())
    if horizon is None and arrays["transitions"].ndim == 4:
        horizon = len(arrays["transitions"])
    if horizon is None:
        raise ValueError(f"horizon is missing: give one, or store it in {path} as an array named horizon")
    return FiniteMDP(horizon=horizon, **arrays)


def transitions(
    source: Any, *, columns: Mapping[str, Any] | None = None, action_space: ActionSpace | None = None
) -> Transitions:
    """Read a log from a table, a Minari dataset or D4RL-style arrays.

    Padding and auto-reset rows are dropped. A truncated row whose next observation is unknown is dropped from
    arrays. A table keeps it, for its reward, and marks it in `Transitions.censored`.

    Args:
        source: A pandas, polars or pyarrow table; a Minari dataset, local id or directory; or a dict, .npz
            file or .hdf5 file of arrays with one row per transition. The arrays are `observations`,
            `actions`, `rewards` and `terminals`, and optionally `timeouts`, `next_observations`, `steps`,
            `episodes` and `propensities`.
        columns: For a table, maps each of those names to a column label, or to a list of them for
            observations, continuous actions and episodes. The default is the column of that name. `steps`
            may be timestamps. Without `terminals`, each episode's last row is terminal.
        action_space: Replaces the action space that `source` states or implies.

    Returns:
        The log, as `Transitions`.

    Raises:
        ValueError: If `source` is unreadable, an array is missing or misspelled, a value is missing, or
            the order of the rows or their next observations can't be determined.
        TypeError: If `source` has none of these types, or has `columns` and is not a table.

    Example:
        >>> arrays = dict(observations=[0, 1, 5], actions=[0, 1, 0], rewards=[0, 1, 0], terminals=[0, 1, 1])
        >>> transitions(arrays).steps.tolist()
        [0, 1, 0]
        >>> import pandas as pd
        >>> frame = pd.DataFrame({"id": "p1", "ward": ["icu", "general"], "drug": ["b", "a"], "gain": [0, 1]})
        >>> columns = {"observations": ["ward"], "actions": "drug", "rewards": "gain", "episodes": "id"}
        >>> log = transitions(frame, columns=columns)
        >>> log.column_names, log.action_names, log.terminated.tolist()
        (("ward == 'general'", "ward == 'icu'"), ('a', 'b'), [False, True])
    """
    if is_table_source(source):
        return convert_table(source, {} if columns is None else columns, action_space)
    if columns is not None:
        raise TypeError(f"columns requires a pandas, polars or pyarrow table; got {type(source).__name__}")
    if isinstance(source, Transitions):
        if action_space is not None and action_space != source.action_space:
            raise ValueError(
                f"source already has action_space={source.action_space}; set it in pk.Transitions"
            )
        return source
    if isinstance(source, Mapping):
        return convert_d4rl_arrays(source, list(source), "source", action_space)
    if isinstance(source, str | os.PathLike) and (path := Path(source)).suffix.lower() in DATASET_SUFFIXES:
        if path.suffix.lower() == ".npz":
            names, arrays = _read_npz(
                path, COLUMN_BY_ALIAS, "write it with numpy.savez, from arrays of numbers"
            )
        else:
            names, arrays = _read_hdf5(path, COLUMN_BY_ALIAS)
        if "episode_0" not in names:
            return convert_d4rl_arrays(arrays, names, str(path), action_space)
        source = path.parent
    if isinstance(source, str | os.PathLike):
        if Path(source).is_file():
            raise ValueError(f"{source} is not a file that pkjax reads; give {_SOURCE_KINDS_TEXT}")
        source = load_minari_dataset(source)
    if not hasattr(source, "iterate_episodes"):
        raise TypeError(f"source must be {_SOURCE_KINDS_TEXT}; got {type(source).__name__}")
    return _convert_minari_dataset(source, action_space)
