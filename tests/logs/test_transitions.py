"""`Transitions` infers its action space and episode starts, and aligns columns by pandas index."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import pkjax as pk

COLUMNS = {
    "observations": pd.Series(np.arange(6.0)),
    "actions": pd.Series([0, 1, 2, 0, 1, 2], dtype="category"),
    "rewards": pd.Series(np.arange(6.0)),
    "next_observations": pd.Series(np.arange(1.0, 7), range(1, 7)),
    "terminated": pd.Series([False] * 5 + [True]),
}
parametrize_readers = pytest.mark.parametrize(
    "read_log", [lambda columns: pk.Transitions(**columns), pk.data.transitions]
)


def test_constructor_infers_action_space_and_episode_starts():
    def make_log(actions, **options):
        return pk.Transitions([0, 1, 2], actions, [[0], [0], [1]], [1, 2, 3], [0.0, 0.0, 1.0], **options)

    assert [make_log(actions).action_space for actions in ([0.0, 2.0, 1.0], [0, 0.5, 1], [-1, 0.5, 1])] == [
        3,
        pk.Box(0, 1),
        pk.Box(-1, 1),
    ]
    assert make_log([0, 0, 0], episodes=["b", "a", "b"])[::-1].starts.tolist() == [False, True, True]


@parametrize_readers
def test_transitions_accepts_categorical_actions_and_offset_index(read_log):
    log = read_log(COLUMNS)
    assert_array_equal(log.actions, [0, 1, 2, 0, 1, 2])
    assert_array_equal(log.next_observations[:, 0], np.arange(1, 7))


@parametrize_readers
@pytest.mark.parametrize("name", ["rewards", "next_observations"])
def test_transitions_rejects_misaligned_indexes(read_log, name):
    with pytest.raises(ValueError, match="have different indexes"):
        read_log(COLUMNS | {name: pd.Series(np.arange(6.0))[::-1]})


@parametrize_readers
def test_propensities_follow_indexing_and_saving(read_log, tmp_path):
    log = read_log(COLUMNS | {"propensities": np.arange(1, 7) / 6})
    pk.save(tmp_path / "log", log[[5, 1]])
    assert_array_equal(pk.load(tmp_path / "log").propensities, [1, 2 / 6])
    assert read_log(COLUMNS).propensities is None


@parametrize_readers
@pytest.mark.parametrize("invalid", [0, -0.5, 1.5])
def test_propensities_must_be_probabilities(read_log, invalid):
    with pytest.raises(ValueError, match=r"propensities must be probabilities in \(0, 1\].* row 2"):
        read_log(COLUMNS | {"propensities": [1, 1, invalid, 1, 1, 1]})


@parametrize_readers
def test_propensities_of_box_actions_are_densities(read_log):
    columns = COLUMNS | {"actions": np.linspace(0, 0.1, 6)}
    assert_array_equal(read_log(columns | {"propensities": [10] * 6}).propensities, 10)
    with pytest.raises(ValueError, match="positive densities"):
        read_log(columns | {"propensities": [0] * 6})


def test_reader_drops_propensities_with_their_rows():
    arrays = {"observations": [3, 2, 1, 0], "actions": [0] * 4, "rewards": [1] * 4, "terminals": [0] * 4}
    labels = {"steps": [1, 0, 1, 0], "episodes": [1, 1, 0, 0], "propensities": [0.4, 0.3, 0.2, 0.1]}
    assert_array_equal(pk.data.transitions(arrays | labels).propensities, [0.1, 0.3])
