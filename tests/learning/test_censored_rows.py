"""Censored rows and action names in `fitted_q` and in the estimated MDP, against closed forms."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pkjax as pk
from pkjax._src.offline.empirical_mdp import estimate_empirical_model

pytestmark = pytest.mark.no_xla_optimizations


def make_tabular_log():
    """State 0 terminates with probability 1/2, or leads to state 1 or 2, whose rewards are 4 and 8.

    Half of its other rows are censored, and only those have a reward. State 3 has only a censored row.
    """
    states, successors = np.array([[0] * 8 + [1, 2, 3], [0, 0, 0, 0, 1, 2, 0, 0, 1, 2, 3]])
    rewards = [0, 0, 0, 0, 0, 0, 2, 2, 4, 8, 20]
    log = pk.Transitions(states, 0 * states, rewards, successors, [1] * 4 + [0] * 4 + [1, 1, 0], states=4)
    return log._replace(censored=np.isin(np.arange(11), [6, 7, 10]))


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_fitted_q_imputes_censored_rows_from_same_pair(transform):
    def compute_values(log):
        return pk.fitted_q(log, horizon=2, radius=1e3).policy.value(0, np.c_[[0, 3]])

    assert_allclose(transform(compute_values)(make_tabular_log()), [0.5 + 0.5 * 6, 20 + 4], rtol=1e-3)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_fitted_q_imputes_continuous_censored_rows_from_nearest_change(transform):
    rng = np.random.default_rng(0)
    x, actions, censored = rng.uniform(-2, 2, 100), rng.integers(2, size=100), rng.random(100) < 0.5
    successors = np.where(censored, x, x + actions - 0.5)
    log = pk.Transitions(x, actions, x, successors, np.zeros(100))._replace(censored=censored)
    kernel, queries = pk.kernels.StateAction(pk.kernels.Gaussian(2.0)), np.c_[[-1.0, 0.0, 1.0]]
    actual = transform(lambda log: pk.fitted_q(log, horizon=2, kernel=kernel, radius=1e2).q(0, queries))(log)
    assert_allclose(actual, 2 * queries + [-0.5, 0.5], atol=0.02)


def test_fitted_q_uses_rewards_if_every_row_is_censored():
    log = pk.Transitions([0.5, 0.5], [0, 1], [1, 2], [0.5, 0.5], [0, 0])._replace(censored=np.ones(2, bool))
    assert_allclose(pk.fitted_q(log, horizon=2, radius=1e3).q(0, [0.5]), [[1, 2]], rtol=1e-3)


def test_empirical_model_distributes_censored_rows_over_known_successors():
    mdp, pair_counts, *_ = estimate_empirical_model(make_tabular_log(), 2)
    assert_allclose(mdp.transitions[0, 0], [0, 0.25, 0.25, 0])
    assert_allclose(mdp.ends[:, 0], [0.5, 1, 1, 1])
    assert pair_counts[:, 0].tolist() == [8, 1, 1, 1]


def test_greedy_policy_keeps_action_names_and_refuses_other_order(tmp_path):
    def make_log(*categories):
        actions = pd.Series(["treat", "wait"] * 4, dtype=pd.CategoricalDtype(categories))
        return pk.Transitions([0] * 8, actions, [1, 0] * 4, [0] * 8, [True] * 8, steps=[0] * 8)

    pk.save(tmp_path / "policy", pk.fitted_q(make_log("treat", "wait"), horizon=1).policy)
    policy = pk.load(tmp_path / "policy")
    assert policy.action_names == ("treat", "wait")
    assert_allclose(pk.evaluate(policy, make_log("treat", "wait", "refer")).value, 1)
    with pytest.raises(ValueError, match=r"fitted to the actions \['treat', 'wait'\]"):
        pk.evaluate(policy, make_log("wait", "treat"))
