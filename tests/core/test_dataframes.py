"""Masks, pandas indexes and categorical dtypes are respected or refused, and errors name the column."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.core.dataframes import align_columns, encode_categories, get_category_groups, get_column_names

pytestmark = pytest.mark.no_xla_optimizations
RNG = np.random.default_rng(0)
AGES = RNG.normal(size=12)
VILLAGES = np.arange(12) % 3
OUTCOMES = AGES + np.array([0.0, 5.0, 1.0])[VILLAGES]
FRAME = pd.DataFrame({"age": AGES, "village": VILLAGES})
SERIES = pd.Series(OUTCOMES)

PAIRED_CALLS = {
    "fit": lambda x, y: pk.fit(x, y),
    "fit weights": lambda x, y: pk.fit(x, OUTCOMES, weights=y**2),
    "estimate": lambda x, y: pk.estimate(x, y, x),
    "Measure": lambda x, y: pk.Measure(x, y**2),
    "gram_product": lambda x, y: pk.gram_product(K.Laplace(), x, x, y),
}


@pytest.mark.parametrize("name", PAIRED_CALLS)
def test_call_refuses_masked_entries(name):
    with pytest.raises(ValueError, match=r"masked entries, first at index \[3\]"):
        PAIRED_CALLS[name](FRAME, np.ma.array(OUTCOMES, mask=np.arange(12) == 3))
    points = np.ma.masked_equal(FRAME.to_numpy(), 2)
    for x in points, list(points):
        with pytest.raises(ValueError, match=r"masked entries, first at index \[2, 1\]"):
            PAIRED_CALLS[name](x, OUTCOMES)


@pytest.mark.parametrize("name", PAIRED_CALLS)
def test_call_refuses_misaligned_indexes(name):
    for x, y in (FRAME, SERIES[::-1]), (FRAME.drop(3), SERIES.drop(7)):
        with pytest.raises(ValueError, match="different indexes"):
            PAIRED_CALLS[name](x, y)


@pytest.mark.parametrize("labels", [[0, 1], [7, 3], ["age", 0], [0.5, 1.5], [("a", 0), ("a", 1)]])
def test_prediction_matches_labels_of_any_type(labels, tmp_path):
    frame = FRAME.set_axis(labels, axis=1)
    pk.save(tmp_path / "fit", pk.fit(frame, AGES + 2 * VILLAGES, kernel=K.Linear(), radius=10))
    fitted, swapped = pk.load(tmp_path / "fit"), frame.iloc[:, ::-1]
    for queries in swapped, frame.to_numpy(), frame.set_axis(["x", "y"], axis=1):
        assert_allclose(fitted(queries), AGES + 2 * VILLAGES, atol=1e-5)
    assert_array_equal(align_columns(swapped.iloc[0], get_column_names(frame), "row"), frame.iloc[0])
    with pytest.raises(ValueError, match="x has the columns"):
        fitted(frame.set_axis([labels[1], "other"], axis=1))


def test_series_with_integer_labels_is_a_column_of_points():
    assert_array_equal(align_columns(SERIES, get_column_names(SERIES.to_frame()), "x"), OUTCOMES)


def test_categories_are_encoded_under_integer_labels():
    frame = FRAME.astype({"village": "category"}).set_axis([0, 1], axis=1)
    encoded = encode_categories(frame, "x")
    for actual in encoded, align_columns(frame[[1, 0]], get_column_names(encoded), "x"):
        assert_array_equal(actual, np.c_[AGES, np.eye(3)[VILLAGES]])


def test_steps_refuse_masked_entries(key):
    mdp = pk.FiniteMDP([[[1.0]]], [1.0], 2)
    steps, zeros = np.ma.array([0, 1], mask=[False, True]), np.zeros(2)
    columns = dict.fromkeys(["observations", "actions", "rewards", "next_observations", "terminals"], zeros)
    for call in (
        lambda: pk.theory.FixedSampler(steps=steps),
        lambda: pk.worst_case(mdp, pk.Measure(mdp.points), kernel=K.Delta(), eps=0.1, key=key, steps=steps),
        lambda: pk.Transitions(*columns.values(), steps=steps),
        lambda: pk.data.transitions(columns | {"steps": steps}),
    ):
        with pytest.raises(ValueError, match="steps has masked entries"):
            call()


def test_box_refuses_misaligned_indexes():
    with pytest.raises(ValueError, match="low and high have different indexes: row 0 is labelled 'age'"):
        pk.Box(FRAME.min(), FRAME.max()[::-1])


def test_measure_pairs_unrelated_indexes_by_position():
    weights = pd.Series(np.arange(12.0), list("abcdefghijkl"))
    assert_allclose(pk.Measure(FRAME, weights).weights, np.arange(12) / 66)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.Categorical(VILLAGES), "column 'village' of points is categorical"),
        (pd.Categorical(VILLAGES, [2, 0, 1], ordered=True), "column 'village' of points is categorical"),
        (VILLAGES.astype(str), "column 'village' of points must be .*got text"),
        (pd.to_datetime(VILLAGES), "column 'village' of points must be .*datetime64"),
        (pd.array([*VILLAGES[1:], None], "Int64"), r"column 'village' of points holds NaN.*\[11\]"),
        (np.where(VILLAGES == 2, np.nan, 0), r"NaN.*\[2, 1\] \(column 'village'\)"),
        (VILLAGES + 2**60, r"column 'village' of points holds integers above 2\*\*53"),
    ],
)
def test_measure_names_the_column_that_it_refuses(column, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.Measure(FRAME.assign(village=column))


def test_measure_reads_ordered_and_binary_categories_as_numbers():
    frame = FRAME.assign(village=pd.Categorical(VILLAGES, ordered=True), flag=pd.Categorical(VILLAGES % 2))
    assert_array_equal(pk.Measure(frame).points, np.c_[AGES, VILLAGES, VILLAGES % 2])


@pytest.mark.parametrize("labels", [[0, 1, 2], [70, 3, 9], ["north", "east", "south"]])
def test_default_kernel_encodes_unordered_categories(labels):
    indicators = np.c_[AGES, np.eye(3)[VILLAGES]]
    frame = FRAME.assign(village=pd.Categorical(np.array(labels)[VILLAGES])).set_axis([0] * 12)
    queries = frame.iloc[[1, 2, 4]].astype({"village": object})[["village", "age"]]
    fitted = pk.fit(frame, OUTCOMES)
    assert_allclose(fitted(queries), pk.fit(indicators, OUTCOMES)(indicators[[1, 2, 4]]), rtol=1e-5)
    actual = pk.estimate(frame, OUTCOMES, queries)
    expected = pk.estimate(indicators, OUTCOMES, indicators[[1, 2, 4]])
    assert_allclose([actual.low, actual.high], [expected.low, expected.high], rtol=1e-5)
    with pytest.raises(ValueError, match="column 'village' of x holds 5 in row 0"):
        fitted(queries.assign(village=5))
    with pytest.raises(TypeError, match="column 'village' of x is categorical"):
        pk.fit(frame, OUTCOMES, kernel=K.Laplace())


def test_estimate_encodes_categories_that_only_the_target_has():
    x, target = (part.astype({"village": "category"}) for part in (FRAME[VILLAGES < 2], FRAME[VILLAGES == 2]))
    indicators, y = np.c_[AGES, np.eye(3)[VILLAGES]], OUTCOMES[VILLAGES < 2]
    expected = pk.estimate(indicators[VILLAGES < 2], y, indicators[VILLAGES == 2])
    assert_allclose(pk.estimate(x, y, target).high, expected.high, rtol=1e-6)


@pytest.mark.parametrize("labels", [["a", "b", "c"], ["z", "it's == x", "10"]])
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame])
def test_text_columns_are_encoded_in_any_spelling_and_library(labels, convert):
    indicators, villages = np.c_[AGES, np.eye(3)[VILLAGES]], np.array(labels)[VILLAGES]
    frame = convert({"age": AGES, "village": villages})
    fitted, expected = pk.fit(frame, OUTCOMES), pk.fit(indicators, OUTCOMES)(indicators)
    for make_frame in pd.DataFrame, pl.DataFrame, pa.table:
        assert_allclose(fitted(make_frame({"village": villages[:2], "age": AGES[:2]})), expected[:2], 1e-5)
        with pytest.raises(ValueError, match="column 'village' of x is missing a value in row 1"):
            fitted(make_frame({"village": [labels[0], None], "age": AGES[:2]}))
    actual, expected = (
        pk.estimate(frame, OUTCOMES, frame[:2]),
        pk.estimate(indicators, OUTCOMES, indicators[:2]),
    )
    assert_allclose([actual.low, actual.high], [expected.low, expected.high], rtol=1e-5)


@pytest.mark.parametrize("make_series", [pd.Series, pl.Series])
def test_text_series_is_one_categorical_column(make_series):
    encoded = encode_categories(make_series(["b", "a", "b"]), "x")
    assert_array_equal(encoded, [[0, 1], [1, 0], [0, 1]])
    assert_array_equal(align_columns(make_series(["a"]), get_column_names(encoded), "x"), [[1, 0]])


def test_category_groups_list_each_columns_indicators():
    names = "ward == 'a == b'", "ward == 'c'", "age", "level == 1", "level == 2"
    assert [group.tolist() for group in get_category_groups(names)] == [[0, 1], [3, 4]]
    assert get_category_groups(None) == []
