"""Concatenated logs equal the log of the concatenated tables, and ambiguous combinations raise."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import pkjax as pk

FRAME = pd.DataFrame(
    {
        "episodes": [0, 0, 1, 1, 2, 2],
        "age": [1.5, 2.5, 3.5, 4.5, 5.5, 6.5],
        "ward": ["icu", "icu b", "icu", "icu", "day", "icu"],
        "actions": ["wait", "wait", "wait", "treat", "refer", "wait"],
        "rewards": np.arange(1.0, 7),
        "terminals": [0, 1, 0, 1, 0, 0],
        "propensities": np.arange(1, 7) / 10,
    }
)


def read_log(frame=FRAME, **columns):
    return pk.data.transitions(frame, columns={"observations": ["age", "ward"]} | columns)


def make_log(actions, **options):
    return pk.Transitions([0, 1], actions, [1, 1], [1, 2], [0, 1], **options)


def test_concatenate_matches_the_concatenated_table():
    parts = read_log(FRAME[:4]), read_log(FRAME[4:].assign(episodes=0), observations=["ward", "age"])
    actual, actual_structure = jax.tree.flatten(pk.data.concatenate(parts))
    expected, expected_structure = jax.tree.flatten(read_log())
    assert actual_structure == expected_structure
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_array_equal(actual_array, expected_array, strict=True)


def test_concatenate_joins_action_spaces():
    log = pk.data.concatenate([make_log([0, 1], states=3), make_log([0, 3], states=4)])
    assert (log.action_space, log.states, log.steps, log.censored) == (4, 4, None, None)
    assert pk.data.concatenate([make_log([0.5, 1]), make_log([-2, 0.5])]).action_space == pk.Box(-2, 1)


@pytest.mark.parametrize(
    ("logs", "message"),
    [
        ([], "logs is empty"),
        (make_log([0, 1]), "logs must be a list"),
        ([FRAME], r"logs\[0\] must be a pk.Transitions"),
        ([make_log([0, 1]), make_log([0.5, 1])], "differ in their action spaces"),
        ([make_log([0, 1]), make_log(["a", "b"])], r"logs\[1\] has action_names and logs\[0\] does not"),
        ([make_log([0, 1], steps=[0, 1]), make_log([0, 1])], "has steps"),
        ([read_log(), read_log(propensities=None)], "has propensities"),
        ([read_log(), make_log(["a", "b"])], "has column_names"),
        ([read_log(), read_log(observations=["age"])], "differ in their columns"),
        ([read_log(), read_log(FRAME.assign(ward=1))], "the type of column 'ward'"),
    ],
)
def test_concatenate_refuses_ambiguous_logs(logs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.data.concatenate(logs)
