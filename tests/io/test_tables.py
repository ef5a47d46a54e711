"""Long tables give the log that their rows describe, in every library, dtype and row order."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import pkjax as pk

FRAME = pd.DataFrame(
    {
        "patient": ["a", "a", "a", "b", "b", "c"],
        "time": pd.to_datetime([1, 2, 11, 5, 30, 2], unit="D"),
        "age": [60.5, 61.0, 61.5, 40.0, 40.5, 70.0],
        "ward": ["icu", "general", "icu", "general", "day", "icu"],
        "drug": ["wait", "treat", "wait", "treat", "treat", "wait"],
        "gain": [0.0, 1.0, 2.0, 3.0, 4.0, 5.0],
        "died": [False, False, True, False, False, True],
        "chance": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6],
    }
)
COLUMNS = {
    "observations": ["age", "ward"],
    "actions": "drug",
    "rewards": "gain",
    "terminals": "died",
    "episodes": "patient",
    "steps": "time",
    "propensities": "chance",
}
OBSERVATIONS = np.c_[FRAME["age"], np.eye(3)[[2, 1, 2, 1, 0, 2]]]
SHUFFLE = [4, 2, 5, 0, 3, 1]
NEXT_COLUMNS = COLUMNS | {"next_observations": ["next_age", "next_ward"]}
NEXT_FRAME = FRAME.join(FRAME.groupby("patient")[["age", "ward"]].shift(-1).add_prefix("next_"))
LIBRARIES = {
    "pandas": lambda frame: frame,
    "pandas nullable": lambda frame: frame.convert_dtypes(),
    "pandas arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "pandas object": lambda frame: frame.astype(object),
    "pandas category": lambda frame: frame.astype(dict.fromkeys(["patient", "ward", "drug"], "category")),
    "pandas index": lambda frame: frame.set_index(["patient", "time"]),
    "polars": pl.from_pandas,
    "polars lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "polars categorical": lambda frame: pl.from_pandas(frame).cast({pl.String: pl.Categorical}),
    "pyarrow": pa.Table.from_pandas,
    "pyarrow dictionary": lambda frame: pl.from_pandas(frame).cast({pl.String: pl.Categorical}).to_arrow(),
}
parametrize_libraries = pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)


def read_log(frame, **columns):
    return pk.data.transitions(frame, columns=COLUMNS | columns)


def assert_expected_log(log):
    assert log.column_names == ("age", "ward == 'day'", "ward == 'general'", "ward == 'icu'")
    assert (log.action_names, log.action_space) == (("treat", "wait"), 2)
    assert_array_equal(log.observations, OBSERVATIONS)
    assert_array_equal(log.next_observations, OBSERVATIONS[[1, 2, 2, 4, 4, 5]])
    assert_array_equal(log.actions, [1, 0, 1, 0, 0, 1])
    assert_array_equal(log.rewards, FRAME["gain"])
    assert_array_equal(log.propensities, FRAME["chance"])
    assert_array_equal(log.terminated, FRAME["died"])
    assert_array_equal(log.censored, np.arange(6) == 4)
    assert_array_equal(log.steps, [0, 1, 2, 0, 1, 0])
    assert_array_equal(log.episodes, [0, 0, 0, 1, 1, 2])


@parametrize_libraries
def test_table_gives_the_same_log_in_every_library(convert):
    assert_expected_log(read_log(convert(FRAME.iloc[SHUFFLE])))
    assert_expected_log(pk.data.transitions(convert(NEXT_FRAME.iloc[SHUFFLE]), columns=NEXT_COLUMNS))


@pytest.mark.parametrize(
    "changes",
    [
        {"time": [0, 1, 2, 0, 1, 0]},
        {"time": [1, 2, 3, 1, 2, 1]},
        {"time": [0, 7, 9, 0, 4, 0]},
        {"time": [0, 1, 2, 7, 8, 3]},
        {"time": [-0.5, 0.25, 9, 3, 4, 0]},
        {"time": ["8", "9", "10", "1", "2", "1"]},
        {"time": 2**60 + np.arange(6)},
        {"time": FRAME["time"].astype(str)},
        {"time": FRAME["time"].dt.tz_localize("Asia/Tokyo")},
        {"time": FRAME["time"].dt.date},
        {"time": FRAME["time"] - FRAME["time"].min()},
        {"time": pd.Categorical.from_codes([0, 1, 2, 0, 2, 1], ["pre", "mid", "end"], ordered=True)},
        {"patient": 2**60 + np.array([0, 0, 0, 1, 1, 2])},
        {"died": FRAME["died"].astype(str)},
        {"died": ["no", " FALSE", "Yes", "0", "f", "1"]},
        {"died": FRAME["died"].astype(int)},
        {"died": FRAME["died"].astype("category")},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_table_accepts_other_dtypes(changes):
    frame = FRAME.assign(**changes).iloc[SHUFFLE]
    for table in frame, pl.from_pandas(frame) if "pre" not in list(frame["time"]) else frame:
        assert_expected_log(read_log(table))


def test_table_needs_only_one_of_steps_and_episodes():
    assert_expected_log(read_log(FRAME, steps=None))
    frame = FRAME.assign(cut=np.arange(6) == 4, time=[0.5, 1, 2, 4, 8, 9]).iloc[SHUFFLE]
    assert_expected_log(read_log(frame, episodes=None, timeouts="cut"))


def test_table_accepts_composite_episode_keys():
    frame = FRAME.assign(site=["x"] * 5 + ["y"], patient=[1, 1, 1, 2, 2, 1])
    assert_expected_log(read_log(frame, episodes=["site", "patient"]))


@pytest.mark.parametrize(("frame", "columns"), [(FRAME, COLUMNS), (NEXT_FRAME, NEXT_COLUMNS)])
def test_table_without_terminals_ends_each_episode_at_its_last_row(frame, columns):
    frame, columns = frame.assign(cut=np.arange(6) == 4).iloc[SHUFFLE], columns | {"terminals": None}
    log = pk.data.transitions(frame, columns=columns)
    assert log.terminated.tolist() == [False, False, True, False, True, True] and log.censored is None
    assert_expected_log(pk.data.transitions(frame, columns=columns | {"timeouts": "cut"}))
    assert_expected_log(
        pk.data.transitions(frame.sort_index(), columns=columns | {"timeouts": "cut", "steps": None})
    )


def test_censored_rows_are_saved_and_can_be_dropped(tmp_path):
    pk.save(tmp_path / "log", read_log(FRAME))
    assert_expected_log(log := pk.load(tmp_path / "log"))
    assert_array_equal(log.drop_censored().rewards, [0, 1, 2, 3, 5])


def test_gap_in_a_step_counter_is_not_a_transition():
    steps = np.tile(np.arange(8), 3)
    frame = pd.DataFrame({"obs": np.arange(24) / 2, "actions": 0, "rewards": 1, "steps": steps})
    log = pk.data.transitions(frame.assign(episodes=np.arange(24) // 8).drop(3))
    assert_array_equal(log.steps, np.delete(steps, 3))
    assert np.flatnonzero(log.censored).tolist() == [2] and log.terminated.sum() == 3


def test_row_subset_with_next_observations_keeps_its_steps():
    steps = np.tile(np.arange(8), 3)
    frame = pd.DataFrame({"obs": np.arange(24) / 7, "actions": 0, "rewards": 1, "steps": steps, "dones": 0})
    log = pk.data.transitions(frame.assign(episodes=np.arange(24) // 8, next_obs=frame["obs"] + 1 / 7)[::2])
    assert_array_equal(log.steps, steps[::2])


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
def test_table_with_standard_names_needs_no_columns(convert):
    arrays = {"observations": [[0, 1], [2, 3], [4, 5]], "actions": [0.5, 1, 2], "rewards": [1, 2, 3]}
    log = pk.data.transitions(convert(arrays | {"terminated": [0, 1, 1], "note": ["x", None, "y"]}))
    assert log.next_observations.tolist() == [[2, 3], [2, 3], [4, 5]] and log.action_space == pk.Box(0.5, 2)
    with pytest.raises(ValueError, match="column 'episode_id' and none named 'episodes'"):
        pk.data.transitions(convert(arrays | {"terminated": [0, 1, 1], "episode_id": [0, 0, 1]}))


def test_declared_categories_fix_the_order_and_add_unlogged_labels():
    drugs, wards = ["wait", "treat", "refer"], ["icu", "general", "day"]
    for table in (
        FRAME.astype({"drug": pd.CategoricalDtype(drugs), "ward": pd.CategoricalDtype(wards, ordered=True)}),
        pl.from_pandas(FRAME).cast({"drug": pl.Enum(drugs), "ward": pl.Enum(wards)}),
    ):
        log = read_log(table)
        assert (log.action_names, log.action_space) == (tuple(drugs), 3)
        assert_array_equal(log.observations, OBSERVATIONS[:, [0, 3, 2, 1]])


def test_constructor_and_arrays_encode_text():
    arrays = {
        "observations": FRAME[["age", "ward"]],
        "actions": list(FRAME["drug"]),
        "rewards": FRAME["gain"],
        "next_observations": FRAME.groupby("patient")[["ward", "age"]].shift(-1),
        "terminated": [0, 0, 1, 0, 1, 1],
    }
    for log in pk.Transitions(**arrays), pk.data.transitions(arrays):
        assert_array_equal(log.next_observations, OBSERVATIONS[[1, 2, 2, 4, 4, 5]])
        assert [log.action_names[action] for action in log.actions] == arrays["actions"]
    with pytest.raises(ValueError, match="actions has the 2 names"):
        pk.Transitions(**arrays, action_space=3)


@parametrize_libraries
def test_missing_value_names_its_column_and_row(convert):
    for label in NEXT_FRAME:
        frame = NEXT_FRAME.astype({"died": "boolean"})
        frame[label] = frame[label].mask(frame.index == 3)
        with pytest.raises(ValueError, match=f"column '{label}' is missing .* row 3"):
            pk.data.transitions(convert(frame), columns=NEXT_COLUMNS)


def test_nan_is_missing_in_polars():
    with pytest.raises(ValueError, match=r"column 'gain' is missing .* row 0"):
        read_log(pl.from_pandas(FRAME).with_columns(pl.col("gain").replace(0.0, np.nan)))


@pytest.mark.parametrize(
    ("frame", "columns", "message"),
    [
        (FRAME, {"rewards": "gian"}, r"columns\['rewards'\] names 'gian'.* did you mean 'gain'"),
        (FRAME, {"reward": "gain"}, "unknown key 'reward'; did you mean 'rewards'"),
        (FRAME, {"dones": "died"}, "two keys for terminals"),
        (FRAME, {"rewards": ["gain", "age"]}, "must be one column"),
        (FRAME, {"actions": None}, "must name the actions"),
        (FRAME, {"terminals": None, "episodes": None}, "the episodes or the terminals"),
        (FRAME, {"rewards": "ward"}, "column 'ward' must be .*got text"),
        (FRAME, {"terminals": "ward"}, "column 'ward' must be True or False, but row 0 has 'icu'"),
        (FRAME, {"terminals": "gain"}, "column 'gain' must be True or False"),
        (FRAME, {"steps": "ward"}, "column 'ward' must hold numbers, timestamps"),
        (FRAME, {"observations": ["time"]}, "column 'time' must be .*datetime64"),
        (FRAME[:0], {}, "no rows"),
        (
            FRAME.iloc[[0, 1, 2, 1]],
            {},
            r"rows 1 and 3 have the same values in the columns \['patient', 'time'",
        ),
        (FRAME.assign(age=[1, 2, "n/a", 4, 5, 6]), {}, "column 'age' mixes text, such as 'n/a'"),
        (FRAME.assign(gain=[1, 2, np.inf, 4, 5, 6]), {}, r"column 'gain' holds NaN or infinity.*\[2\]"),
        (FRAME.assign(died=FRAME["patient"] == "a"), {}, "row 1 has a reward, but follows the end"),
        (NEXT_FRAME, {"next_observations": ["next_ward", "next_age"]}, "in that order"),
        (NEXT_FRAME, {"next_observations": ["next_age"]}, "a column for each of"),
        (dict(FRAME), {}, "columns requires a pandas, polars or pyarrow table"),
    ],
)
def test_table_error_names_the_cause(frame, columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_log(frame, **columns)
