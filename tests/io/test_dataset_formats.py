"""`data.transitions` on Minari data sets and D4RL arrays."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.environments import record_random_dataset

import pkjax as pk


@pytest.fixture
def dataset_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


def assert_log_matches(log, columns, rows=slice(None)):
    is_nonterminal = ~columns["terminals"][rows]
    for name in ("observations", "actions", "rewards", "steps", "episodes"):
        assert_array_equal(np.ravel(getattr(log, name)), columns[name][rows].ravel())
    assert_array_equal(log.terminated, ~is_nonterminal)
    assert_array_equal(
        log.next_observations[is_nonterminal].ravel(),
        columns["next_observations"][rows][is_nonterminal].ravel(),
    )


@pytest.mark.filterwarnings("ignore:.*is set to None")
@pytest.mark.parametrize(
    "env_id, action_space, state_count",
    [("CartPole-v1", 2, None), ("Pendulum-v1", pk.Box(-2, 2), None), ("FrozenLake-v1", 4, 16)],
)
def test_transitions_reads_minari_object_id_directory_and_file(
    env_id, action_space, state_count, dataset_directory
):
    dataset, columns = record_random_dataset(env_id, "trial/random-v0", 8, 18)
    directory = dataset_directory / "trial" / "random-v0"
    for source in (dataset, "trial/random-v0", directory, directory / "data" / "main_data.hdf5"):
        log = pk.data.transitions(source)
        assert_log_matches(log, columns)
        assert (log.action_space, log.states) == (action_space, state_count)


@pytest.mark.filterwarnings("ignore:.*is set to None")
def test_transitions_respects_d4rl_episode_boundaries(dataset_directory):
    columns = record_random_dataset("CartPole-v1", "trial/random-v0", 8, 18)[1]
    arrays = {name: column for name, column in columns.items() if name not in ("steps", "episodes")}
    is_truncated = columns["timeouts"] & ~columns["terminals"]
    assert is_truncated.any() and columns["terminals"].any()

    def drop_columns(*names):
        return {name: column for name, column in arrays.items() if name not in names}

    np.savez(dataset_directory / "log.npz", **arrays)
    with h5py.File(dataset_directory / "log.hdf5", "w") as file:
        file.update(
            {**arrays, "terminals": arrays["terminals"].astype(np.float32), "infos/qpos": np.zeros(3)}
        )
    arrays_with_dones = {**drop_columns("terminals"), "dones": columns["terminals"] | is_truncated}
    for source in (
        arrays,
        drop_columns("timeouts"),
        dataset_directory / "log.npz",
        str(dataset_directory / "log.hdf5"),
    ):
        assert_log_matches(pk.data.transitions(source), columns)
    assert not pk.data.transitions(arrays_with_dones).terminated[is_truncated].any()

    # The successor of a truncated row is available only from an unshifted `next_observations`.
    shifted = {**arrays, "next_observations": np.roll(arrays["observations"], -1, 0)}
    for source in (drop_columns("next_observations"), shifted):
        assert_log_matches(pk.data.transitions(source), columns, ~is_truncated)

    order = np.random.default_rng(0).permutation(len(is_truncated))
    shuffled = pk.data.transitions({name: column[order] for name, column in arrays.items()})
    assert shuffled.starts is None and len(shuffled) == len(is_truncated)
    assert_array_equal(shuffled.next_observations, arrays["next_observations"][order])


def test_transitions_sorts_or_rejects_interleaved_episodes():
    steps, episodes = np.divmod(np.arange(12), 3)
    arrays = {
        "observations": 10 * episodes + steps,
        "actions": 0 * steps,
        "rewards": steps,
        "terminals": 0 * steps,
    }
    log = pk.data.transitions({**arrays, "episodes": episodes})
    assert log.observations[:, 0].tolist() == [0, 1, 2, 10, 11, 12, 20, 21, 22]
    assert_array_equal(log.next_observations, log.observations + 1)
    with pytest.raises(ValueError, match="out of order"):
        pk.data.transitions({**arrays, "steps": steps})
