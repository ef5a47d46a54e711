"""Discounted `fitted_q`: stationary policies against value iteration, and steps past the horizon."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pkjax as pk

pytestmark = pytest.mark.no_xla_optimizations
# Action 0 restarts with a small reward. Action 1 leads to the large reward of the last state.
SUCCESSORS = np.array([[0, 1], [0, 2], [0, 2]])
REWARDS = np.array([[0.2, 0.0], [0.2, 0.0], [0.2, 1.0]])
STATES = np.arange(3)[:, None]
LOG = pk.Transitions(
    STATES.repeat(2),
    [0, 1] * 3,
    REWARDS.ravel(),
    SUCCESSORS.ravel(),
    np.zeros(6),
    steps=STATES.repeat(2),
    states=3,
)


def make_mdp(horizon):
    return pk.FiniteMDP(np.eye(3)[SUCCESSORS], [1, 0, 0], horizon, rewards=REWARDS)


def run_value_iteration(discount):
    q = np.zeros((3, 2))
    for _ in range(1000):
        q = REWARDS + discount * q.max(1)[SUCCESSORS]
    return q


@pytest.mark.parametrize("discount, radius", [(0.9, "auto"), (0.9, 5.0), (0.0, "auto")])
def test_stationary_q_matches_value_iteration(discount, radius):
    learned = pk.fitted_q(LOG, discount=discount, radius=radius)
    assert learned.policy.horizon is None
    for step in 0, 10**6:
        assert_allclose(learned.q(step, STATES), run_value_iteration(discount), atol=1e-3)


@pytest.mark.parametrize("source", ["log", "log with horizon", "simulator"])
def test_discounted_policy_runs_past_its_horizon(source, key, tmp_path):
    if source == "simulator":
        learned = pk.fitted_q(make_mdp(4).simulator(noise=0), samples=6, key=key, discount=0.9)
    else:
        learned = pk.fitted_q(LOG, horizon=None if source == "log" else 4, discount=0.9)
    pk.save(tmp_path / "policies", [learned.policy, learned.stationary_policy])
    planned, stationary = pk.load(tmp_path / "policies")
    # Only a plan's last step prefers the immediate reward.
    assert_array_equal(planned.act(3, STATES), [1, 1, 1] if source == "log" else [0, 0, 1])
    assert_array_equal(stationary.act(3, STATES), 1)
    mdp = make_mdp(150)
    for policy in planned, stationary:
        assert_array_equal(policy.act(1000, STATES), 1)
        assert_array_equal(jax.jit(lambda policy, step: policy.act(step, STATES))(policy, 1000), 1)
        assert mdp.value(policy) == pk.envs.score(policy, mdp, episodes=1, horizon=150) == 148
        with pytest.raises(ValueError, match="step must be a non-negative integer"):
            policy.act(-1, STATES)
    assert len(pk.envs.collect(stationary, mdp, episodes=1)) == 150


def test_stationary_policy_is_evaluated_from_log():
    policy = pk.fitted_q(LOG, discount=0.9).policy
    assert_allclose(pk.evaluate(policy, LOG, horizon=150).value, 148, rtol=1e-3)


def test_stationary_fit_under_jit_matches_value_iteration():
    learned = jax.jit(lambda log: pk.fitted_q(log, discount=0.9))(LOG)
    assert_allclose(learned.q(500, STATES), run_value_iteration(0.9), atol=1e-3)


def test_undiscounted_policy_rejects_step_past_horizon():
    learned = pk.fitted_q(LOG, horizon=4)
    with pytest.raises(ValueError, match="from 0 to 3"):
        learned.policy.act(4, STATES)
    assert_array_equal(learned.stationary_policy.act(4, STATES), 1)


@pytest.mark.long
def test_discounted_policy_balances_cartpole_past_its_horizon():
    log = pk.envs.collect(lambda x: np.full((len(x), 2), 0.5), "CartPole-v1", episodes=100)
    policy = pk.fitted_q(log, horizon=30, discount=0.95).policy
    assert pk.envs.score(policy, "CartPole-v1", episodes=5, horizon=100).mean() > 50


def test_stationary_fit_rejects_invalid_options():
    with pytest.raises(ValueError, match=r"at most 0\.9999 without a horizon"):
        pk.fitted_q(LOG, discount=0.99999)
    with pytest.raises(ValueError, match="one number without a horizon"):
        pk.fitted_q(LOG, discount=0.9, radius=[1.0, 2.0])
    with pytest.raises(TypeError, match="traced discount"):
        jax.jit(lambda discount: pk.fitted_q(LOG, discount=discount))(0.9)
