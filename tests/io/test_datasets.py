"""Minari data sets and HDF5 links are read unaltered, and no file causes code to run."""

import json
import sys

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pkjax as pk
from pkjax._src.cli import arguments
from pkjax._src.cli.main import main
from pkjax._src.offline.log_validation import check_log_actions

pytestmark = [pytest.mark.no_xla_optimizations, pytest.mark.filterwarnings("ignore::UserWarning")]
SENTINEL_MODULE = "pkjax_probe_module"
ARRAYS = {"observations": np.arange(4.0), "actions": [0, 1, 0, 1], "terminals": [0, 0, 0, 1]}


@pytest.fixture(autouse=True)
def _isolate_datasets(tmp_path, monkeypatch):
    """Provide an importable module, and fail if it gets imported."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    (tmp_path / f"{SENTINEL_MODULE}.py").write_text(
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    assert sys.modules.pop(SENTINEL_MODULE, None) is None


def record_dataset(env_id="CartPole-v1", actions=(0, 1, 0), **options):
    env = minari.DataCollector(gymnasium.make(env_id, max_episode_steps=len(actions), **options))
    env.reset(seed=0)
    for action in actions:
        env.step(action)
    return env.create_dataset("trial-v0")


def edit_metadata(dataset, omitted=(), spec=None, **changes):
    path = dataset.storage.data_path / "metadata.json"
    metadata = json.loads(path.read_text()) | changes
    metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | (spec or {}))
    path.write_text(json.dumps({key: value for key, value in metadata.items() if key not in omitted}))


@pytest.mark.parametrize("omitted", [(), ("action_space",), ("action_space", "observation_space")])
@pytest.mark.parametrize("env_id", ["Unregistered-v0", "CartPole-v1"])
def test_minari_entry_point_is_not_imported(omitted, env_id):
    dataset = record_dataset()
    expected = dataset[0].observations[:-1]
    directory = dataset.storage.data_path
    edit_metadata(dataset, omitted, {"id": env_id, "entry_point": f"{SENTINEL_MODULE}:CartPoleEnv"})
    for source in "trial-v0", directory.parent, directory, directory / "main_data.hdf5":
        assert_array_equal(pk.data.transitions(source).observations, expected)
        assert arguments.load_input_source(str(source), None, None).env is None


def test_recorded_environment_takes_no_string_argument_from_file(monkeypatch):
    dataset = record_dataset()
    entry_point = "gymnasium.envs.registration:make"
    spec = gymnasium.envs.registration.EnvSpec("Loader-v0", entry_point)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    edit_metadata(
        dataset, spec={"id": spec.id, "entry_point": entry_point, "kwargs": {"id": f"{SENTINEL_MODULE}:A-v0"}}
    )
    assert arguments.load_input_source("trial-v0", None, None).env is None


def test_recorded_environment_keeps_its_map():
    record_dataset("FrozenLake-v1", map_name="8x8")
    assert arguments.load_input_source("trial-v0", None, None).source.states == 64


def test_npz_is_not_unpickled(tmp_path):
    np.savez(tmp_path / "log.npz", **ARRAYS, rewards=np.array([0, 0, 0, print], object))
    with pytest.raises(ValueError, match="allow_pickle"):
        pk.data.transitions(tmp_path / "log.npz")


def test_minari_actions_are_not_clipped():
    dataset = record_dataset("MountainCarContinuous-v0", np.float32([[0.5], [2], [3]]))
    for action_space in None, pk.Box(-1, 1):
        log = pk.data.transitions(dataset, action_space=action_space)
        assert_allclose(log.rewards, -0.1 * log.actions[:, 0] ** 2)
        assert log.action_space == pk.Box(-1, 3)
    check_log_actions(log, pk.Box(-1, 1))
    with pytest.raises(ValueError, match="the log's actions"):
        check_log_actions(log, pk.Box(-2, 2))


def test_minari_version_error_names_version():
    edit_metadata(record_dataset(), minari_version="0.0.9")
    with pytest.raises(ValueError, match=r"does not support .* 0\.0\.9"):
        pk.data.transitions("trial-v0")


def test_minari_missing_final_observation_error_names_episode():
    with h5py.File(record_dataset().storage.data_path / "main_data.hdf5", "a") as file:
        file["episode_0/observations"].resize(3, axis=0)
    with pytest.raises(ValueError, match=r"episode 0 has 3 observations for 3 steps.*final observation"):
        pk.data.transitions("trial-v0")


def test_minari_unbounded_action_space_requires_argument():
    space = minari.serialization.serialize_space(gymnasium.spaces.Box(-np.inf, np.inf, (1,)))
    edit_metadata(record_dataset("Pendulum-v1", np.float32([[0.5], [1]])), action_space=space)
    with pytest.raises(ValueError, match=r"action space.* is unbounded; pass action_space="):
        pk.data.transitions("trial-v0")
    assert pk.data.transitions("trial-v0", action_space=pk.Box(0, 2)).action_space == pk.Box(0, 2)


def write_linked_rewards(directory, kind, file_name, source_name="rewards", mapped_count=4):
    with h5py.File(directory / "shard.hdf5", "w") as file:
        file["rewards"] = [1.0, 2.0, 3.0, 4.0]
    with h5py.File(directory / "log.hdf5", "w") as file:
        file.update(ARRAYS)
        if kind == "external":
            file["rewards"] = h5py.ExternalLink(file_name, source_name)
        else:
            layout = h5py.VirtualLayout((4,), float)
            layout[:mapped_count] = h5py.VirtualSource(file_name, source_name, shape=(4,))[:mapped_count]
            file.create_virtual_dataset("rewards", layout)
    return directory / "log.hdf5"


@pytest.mark.parametrize("kind", ["virtual", "external"])
def test_hdf5_links_are_resolved_or_rejected(kind, tmp_path):
    for file_name in "shard.hdf5", str(tmp_path / "shard.hdf5"), str(tmp_path / "moved" / "shard.hdf5"):
        log = pk.data.transitions(write_linked_rewards(tmp_path, kind, file_name))
        assert log.rewards.tolist() == [1, 2, 3, 4]
    for target in ("absent.hdf5", "rewards"), ("shard.hdf5", "absent"):
        with pytest.raises(ValueError, match=r"rewards .*absent"):
            pk.data.transitions(write_linked_rewards(tmp_path, kind, *target))


def test_hdf5_virtual_dataset_with_gap_or_cycle_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="mapped to no source"):
        pk.data.transitions(write_linked_rewards(tmp_path, "virtual", "shard.hdf5", mapped_count=3))
    with pytest.raises(ValueError, match="refers to itself"):
        pk.data.transitions(write_linked_rewards(tmp_path, "virtual", "."))


@pytest.mark.parametrize(
    "command_line, message",
    [
        ("learn CartPole-v1 --horizon 1e9", "at most 100,000"),
        ("learn log.npz --horizon 1e9", "at most 100,000"),
        ("coverage log.npz --horizon 1e9", "at most 100,000"),
        ("learn log.npz --env FrozenLake-v1", "has 16 states, numbered from 0, but the log's observations"),
    ],
)
def test_command_rejects_horizon_or_states_out_of_range(command_line, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    states = np.arange(30)
    np.savez("log.npz", observations=states, actions=states % 4, rewards=states, terminals=states == 29)
    assert main(command_line.split()) == 2
    assert message in capsys.readouterr().err
