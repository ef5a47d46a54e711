"""Policies that use a log's column, category and action names select the actions that they name."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pkjax as pk
from pkjax._src.offline.evaluate import _make_actor

pytestmark = pytest.mark.no_xla_optimizations
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "episodes": np.arange(60),
        "ward": RNG.choice(["icu", "general"], 60),
        "age": RNG.normal(size=60),
        "smoker": RNG.random(60) < 0.5,
        "actions": RNG.choice(["treat", "wait"], 60),
    }
).assign(rewards=lambda frame: 1.0 * ((frame["ward"] == "icu") == (frame["actions"] == "treat")))
# The index of "treat" is 0.
EXPECTED_ACTIONS = np.where(FRAME["ward"] == "icu", 0, 1)
ACTION_BY_WARD = {"icu": "treat", "general": "wait"}
TABLE = pd.DataFrame({"wait": [0.0, 0.5, 1.0], "treat": [1.0, 0.5, 0.0]}, ["icu", "unlogged", "general"])


def read_log(*labels, frame=FRAME):
    return pk.data.transitions(frame, columns={"observations": labels})


def sample_actions(policy, log):
    return _make_actor(policy, log, None, jax.random.key(0)).sample_actions(0, log.observations)[:, 0]


class NamedPolicy:
    def act(self, step, observations, key):
        return [ACTION_BY_WARD[ward] for ward in observations["ward"]]


@pytest.mark.parametrize(
    "policy",
    [
        lambda obs: obs[:, -2],
        lambda obs: np.where(obs[:, -1] == 1, "treat", "wait"),
        lambda obs: "treat" if obs[-1] == 1 else "wait",
        lambda obs: np.where(obs["ward"] == "icu", "treat", "wait"),
        lambda obs: obs.ward != "icu",
        lambda obs: obs["ward"].map(ACTION_BY_WARD),
        lambda obs: obs["ward"].map(ACTION_BY_WARD).astype("category"),
        lambda obs: obs.select(pl.col("ward").replace(ACTION_BY_WARD)),
        lambda obs: TABLE.loc[obs["ward"]],
        lambda row: ACTION_BY_WARD[row["ward"]],
        lambda row: "treat" if row["ward"] == "icu" else "wait",
        NamedPolicy(),
    ],
)
@pytest.mark.parametrize("labels", [["ward"], ["age", "ward"]])
def test_function_may_use_names(policy, labels):
    assert_array_equal(sample_actions(policy, read_log(*labels)), EXPECTED_ACTIONS)


@pytest.mark.parametrize(
    "policy",
    [
        lambda ward: "treat" if ward == "icu" else "wait",
        lambda wards: np.where(wards == "icu", "treat", "wait"),
        ACTION_BY_WARD.get,
        TABLE,
        [[0, 1], [1, 0]],
        pd.DataFrame({"wait": [1, 0], "treat": [0, 1]}),
        pd.DataFrame([[1, 0], [0, 1]], ["icu", "general"]),
    ],
)
def test_policy_on_one_categorical_column_uses_its_labels(policy):
    assert_array_equal(sample_actions(policy, read_log("ward")), EXPECTED_ACTIONS)


def test_table_may_have_a_column_named_act():
    log = read_log("ward", frame=FRAME.replace({"treat": "act"}))
    assert_array_equal(sample_actions(TABLE.rename(columns={"treat": "act"}), log), EXPECTED_ACTIONS)


def test_function_may_use_boolean_operators():
    actions = sample_actions(lambda obs: ~obs["smoker"] & (obs["age"] > 0), read_log("age", "smoker"))
    assert_array_equal(actions, ~FRAME["smoker"] & (FRAME["age"] > 0))


def test_table_matches_a_multiindex_by_level_name():
    index = pd.MultiIndex.from_product([[True, False], ["icu", "general"]], names=["smoker", "ward"])
    table = pd.DataFrame({"wait": [0, 1, 0, 0], "treat": [1, 0, 1, 1]}, index)
    expected = FRAME["smoker"] & (FRAME["ward"] == "general")
    assert_array_equal(sample_actions(table, read_log("ward", "smoker")), expected)


def test_table_is_matched_to_the_states_of_a_model():
    mdp = pk.FiniteMDP(np.full((2, 2, 2), 0.5), [0.5, 0.5], 1, features=[[0, 1], [1, 0]])
    for policy in TABLE, TABLE[::-1], NamedPolicy():
        actor = _make_actor(policy, read_log("ward"), mdp, jax.random.key(0))
        assert_array_equal(actor.tabulate_probabilities(1).reshape(2, 2), np.eye(2))


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda obs: np.where(obs["ward"] == "icu", "Treat", "wait"), r"'Treat', but .* \['treat', 'wait'\]"),
        (lambda obs: obs["wrad"], "With named columns, the policy raised .*wrad"),
        (TABLE.rename(columns={"wait": "refer"}), "uses the action 'refer'"),
        (TABLE[:2], "no row for the state {'ward': 'general'}"),
        (TABLE.set_axis(["a", "b", "c"]), "none of the log's states"),
        (TABLE.set_axis(["icu", "icu", "general"]), "several rows for the state 'icu'"),
        (TABLE.to_numpy(), "a row for each of"),
    ],
)
def test_policy_error_names_the_label(policy, message):
    with pytest.raises((IndexError, ValueError), match=message):
        sample_actions(policy, read_log("ward"))


def test_evaluate_gives_the_value_of_a_named_policy():
    for policy in TABLE, NamedPolicy():
        assert_allclose(pk.evaluate(policy, read_log("ward"), horizon=1).value, 1, atol=0.05)


def test_fitted_policy_accepts_the_original_columns():
    policy = pk.fitted_q(read_log("smoker", "ward"), horizon=1).policy
    for observations in FRAME, pl.from_pandas(FRAME), pl.from_pandas(FRAME).to_arrow(), FRAME.to_dict("list"):
        assert_array_equal(policy.act(0, observations), EXPECTED_ACTIONS)
    for row in FRAME.iloc[0], dict(FRAME.iloc[0]):
        assert_array_equal(policy.act(0, row), EXPECTED_ACTIONS[0])
    with pytest.raises(ValueError, match="policy was fitted to the columns"):
        sample_actions(policy, read_log("smoker", "ward", frame=FRAME.replace({"general": "day"})))
