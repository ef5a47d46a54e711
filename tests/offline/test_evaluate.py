"""`evaluate`: a policy's value and confidence interval from a log."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pkjax as pk
from pkjax import kernels as K

NORMAL_QUANTILE = stats.norm.ppf(0.975)
POLICY = np.array([[0.2, 0.8], [0, 1], [1, 0], [0.5, 0.5]])


def make_small_mdp(rewards=None):
    rng = np.random.default_rng(0)
    rows = rng.dirichlet(np.ones(5), (4, 2))
    rewards = rng.uniform(-1, 1, (4, 2)) if rewards is None else rewards
    return pk.FiniteMDP(
        rows[..., :4],
        [0.4, 0.3, 0.3, 0],
        4,
        rewards=rewards,
        ends=rows[..., 4],
        features=rng.normal(size=(4, 2)),
    )


def sample_log(mdp, seed, episodes=300, features=False):
    rng = np.random.default_rng(seed)
    columns = []
    states = rng.choice(4, episodes, p=mdp.initial)
    thresholds = mdp.transitions.cumsum(-1)
    for step in range(mdp.horizon):
        actions = 1 * (rng.random(len(states)) < 0.3)
        next_states = (thresholds[states, actions] < rng.random((len(states), 1))).sum(1)
        rewards = np.broadcast_to(mdp.rewards, (4, 4, 2))[step, states, actions] + 0.5 * rng.normal(
            size=len(states)
        )
        columns.append((states, actions, rewards, next_states % 4, next_states == 4, 0 * states + step))
        states = next_states[next_states < 4]
    states, actions, rewards, next_states, done, steps = map(np.concatenate, zip(*columns, strict=True))
    observations = (mdp.features[states], mdp.features[next_states]) if features else (states, next_states)
    return pk.Transitions(observations[0], actions, rewards, observations[1], done, steps=steps)


def test_evaluate_with_model_covers_and_matches_estimate():
    mdp = make_small_mdp()
    options = {"kernel": K.Delta(), "radius": 2, "noise": 0.5}
    results = [pk.evaluate(POLICY, sample_log(mdp, seed), mdp, **options) for seed in range(100)]
    assert (
        np.mean([result.low <= mdp.value(POLICY) <= result.high for result in results]) >= 0.9
        and results[0].half_width < 0.15
    )
    log = sample_log(mdp, 0, features=True)
    occupancy = np.asarray(mdp.occupancy(POLICY)).sum(0)
    expected = pk.estimate(log.points, log.rewards, mdp.measure(occupancy, normalize=False), **options)
    assert_allclose(
        [expected.value, pk.evaluate(POLICY, log, mdp.simulator(), **options).value],
        results[0].value,
        rtol=1e-5,
    )
    one_step_mdp = pk.FiniteMDP(mdp.transitions, mdp.initial, 1, rewards=mdp.rewards, ends=mdp.ends)
    one_step_result = pk.evaluate(mdp.optimal_policy(), log, mdp, horizon=1)
    assert one_step_result.low <= one_step_mdp.value(mdp.optimal_policy().table[0]) <= one_step_result.high


def test_evaluate_does_not_pool_step_dependent_rewards():
    mdp = make_small_mdp(np.arange(4.0)[:, None, None] ** 2 * np.array([1, -1]) * np.ones((4, 1)))
    result = pk.evaluate(POLICY, sample_log(mdp, 0, 3000), mdp)
    assert result.low <= mdp.value(POLICY) <= result.high < result.low + 0.5


def test_evaluate_without_model_matches_empirical_mdp_and_is_calibrated():
    mdp = make_small_mdp()
    results = [
        pk.evaluate(POLICY, sample_log(mdp, seed, 1500)[:2800], horizon=4, kernel=K.Delta())
        for seed in range(150)
    ]
    errors = np.array([result.value - mdp.value(POLICY) for result in results])
    assert 1 < np.mean([result.half_width for result in results]) / (NORMAL_QUANTILE * errors.std()) < 1.3
    log = sample_log(mdp, 0, 1500)[:2800]
    result = results[0]
    states, next_states = (
        observations[:, 0].astype(int) for observations in (log.observations, log.next_observations)
    )
    counts = np.zeros((3, 4, 2, 4))
    for table, values in zip(counts, (1, ~log.terminated, log.rewards), strict=True):
        np.add.at(table, (states, log.actions, next_states), values)
    transitions = counts[1] / counts[0].sum(2, keepdims=True)
    initial = np.bincount(states[log.starts], minlength=4) / 1500
    model = pk.FiniteMDP(
        transitions, initial, 4, rewards=counts[2].sum(2) / counts[0].sum(2), ends=1 - transitions.sum(2)
    )
    assert_allclose(result.value, model.value(POLICY), atol=0.01)
    assert_allclose(result.weights @ log.rewards, result.value)
    assert result.unsupported_mass == 0 and result.method == "count model"


class HalvingPolicy:
    """A policy on the real line that halves the state at each step."""

    horizon = 3

    def act(self, step, observations, key=None):
        return -observations / 2


def make_line_log():
    rng = np.random.default_rng(0)
    x, a = rng.uniform(-1, 1, (2, 500))
    return pk.Transitions(
        x, a, 1 - x**2 + 0.05 * rng.normal(size=500), x + a, 0 * x, steps=0 * x, action_space=pk.Box(-1, 1)
    )


def test_evaluate_covers_continuous_policy_with_and_without_simulator(key):
    expected = 3 - (1 + 1 / 4 + 1 / 16) / 3
    log = make_line_log()
    simulator = pk.Simulator(
        lambda key, h, x, a: (x + a, jnp.zeros(()), False),
        lambda key: jax.random.uniform(key, (1,), minval=-1),
        pk.Box(-1, 1),
        3,
    )
    result = pk.evaluate(HalvingPolicy(), log, simulator, key=key)
    assert abs(result.value - expected) < 0.08 and result.low <= expected <= result.high < result.low + 1
    # Without the simulator the initial states come from the log, and their sampling error dominates.
    result = pk.evaluate(HalvingPolicy(), log)
    returns = 3 - (1 + 1 / 4 + 1 / 16) * log.observations[:, 0] ** 2
    assert (
        abs(result.value - returns.mean()) < 0.02
        and 1 < result.half_width / (NORMAL_QUANTILE * stats.sem(returns)) < 2
    )


def test_evaluate_subsamples_long_terminating_episodes_without_bias(key):
    def step(key, h, x, action):
        return x, 2.0, jax.random.uniform(key) < 0.02

    log = pk.Transitions(np.zeros(50), np.zeros(50), np.full(50, 2.0), np.zeros(50), np.zeros(50))
    result = pk.evaluate([[1.0]], log, pk.Simulator(step, lambda key: 0.0, 1, 100), key=key, episodes=2000)
    assert result.low <= 2 * (1 - 0.98**100) / 0.02 <= result.high < result.low + 8


def test_evaluate_reports_insufficient_data_and_invalid_arguments():
    mdp = make_small_mdp()
    log = sample_log(mdp, 0)
    assert np.isinf(pk.evaluate(POLICY, log._replace(rewards=0 * log.rewards), mdp).high)
    assert "on unsupported pairs" in str(pk.evaluate(POLICY, log[log.actions == 0], horizon=4).assumptions)
    cases = [
        (lambda: pk.evaluate(POLICY, log), "horizon is required"),
        (lambda: pk.evaluate(POLICY, log._replace(steps=None), horizon=2), "where episodes start"),
        (lambda: pk.evaluate(POLICY[:3], log, horizon=2), "among the 3 states"),
        (lambda: pk.evaluate(2 * POLICY, log, horizon=2), "sum to 1"),
        (lambda: pk.evaluate(mdp.optimal_policy(), log, mdp, horizon=9), "only 4 steps"),
        (lambda: pk.evaluate(POLICY, make_line_log(), mdp), "the log's actions"),
    ]
    for call, message in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def make_bandit_log(actions, rewards):
    zeros = np.zeros(len(actions), int)
    return pk.Transitions(zeros, actions, rewards, zeros, zeros + 1, steps=zeros)


class UniformPolicy:
    def act(self, step, observations, key):
        return jax.random.bernoulli(key, 0.5, (len(observations),)).astype(int)


def test_evaluate_and_collect_accept_stochastic_policy():
    actions = np.arange(200) % 2
    arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1)
    log = make_bandit_log(actions, 10 * actions + 0.1 * np.random.default_rng(0).normal(size=200))
    for model in (None, arms):
        result = pk.evaluate(UniformPolicy(), log, model, horizon=1)
        assert result.low <= 5 <= result.high < result.low + 1.5
    assert 0.3 < pk.envs.collect(UniformPolicy(), "CartPole-v1", episodes=10).actions.mean() < 0.7


def test_evaluate_includes_noise_of_pair_logged_once():
    actions = 1 * (np.arange(200) == 0)
    rng = np.random.default_rng(0)
    result = pk.evaluate([[0, 1]], make_bandit_log(actions, 10 * actions + rng.normal(size=200)), horizon=1)
    assert NORMAL_QUANTILE < result.high - result.value < 1.3 * NORMAL_QUANTILE
    # One row can't show that its reward is not an outlier, so the interval reaches the other rewards.
    assert rng.normal(size=200).min() - 1 < result.low < 1


def test_evaluate_covers_sparse_reward_with_defaults():
    mdp = pk.envs.finite("FrozenLake-v1", 20)
    uniform_policy = np.full((16, 4), 0.25)
    policy = mdp.optimal_policy()
    expected = mdp.optimal_value()
    logs = [
        pk.envs.collect(uniform_policy, "FrozenLake-v1", episodes=300, horizon=20, seed=seed)
        for seed in range(30)
    ]
    assert (
        sum(
            result.low <= expected <= result.high
            for result in (pk.evaluate(policy, log, mdp) for log in logs)
        )
        >= 28
    )


def test_evaluate_with_truncated_horizon_does_not_pool_steps():
    steps, actions = np.divmod(np.arange(400) % 4, 2)
    rewards = 10 * steps + actions + 0.1 * np.random.default_rng(0).normal(size=400)
    log = make_bandit_log(actions, rewards)._replace(steps=steps)
    mdp = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 2, rewards=[[[0, 1]], [[10, 11]]])
    assert abs(pk.evaluate([[0, 1]], log, mdp, horizon=1).value - 1) < 0.05


def test_evaluate_with_constant_reward_gives_infinite_interval_for_unlogged_action():
    actions = np.arange(400) % 2
    log = make_bandit_log(0 * actions, 0 * actions - 1)
    arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1)
    assert pk.evaluate([[1, 0]], log, arms).half_width == 0 and np.isinf(pk.evaluate([[0, 1]], log, arms).low)
