"""`evaluate` and `compare_policies` with a model: discounts, step-dependent rewards and limits."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pkjax as pk
from pkjax._src.offline.return_limits import compute_return_limits

# One state, two actions and five steps.
BANDIT = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 5)
STEPS, ACTIONS = np.arange(400) % 5, np.arange(400) % 2
NOISE = 0.1 * np.random.default_rng(0).normal(size=400)
STATES = np.random.default_rng(1).uniform(size=400)


def make_log(rewards, actions=ACTIONS, states=0 * STEPS, terminated=0 * STEPS):
    return pk.Transitions(states, actions, rewards, states, terminated, steps=STEPS, action_space=2)


def make_uniform_simulator(horizon=5):
    """Each state is drawn uniformly from [0, 1]."""
    return pk.Simulator(
        lambda key, h, x, a: (jax.random.uniform(key), 0.0, False), jax.random.uniform, 2, horizon
    )


class SamplingPolicy:
    def act(self, step, observations, key):
        return jax.random.bernoulli(key, 0.5, (len(observations),)).astype(int)


def assert_covers(result, expected, max_width):
    assert result.low <= expected <= result.high < result.low + max_width


@pytest.mark.parametrize("discount", [0, 0.5])
def test_evaluate_discounts_rewards(discount):
    result = pk.evaluate([[0, 1]], make_log(ACTIONS + NOISE), BANDIT, discount=discount)
    assert_covers(result, sum(discount**step for step in range(5)), 0.1)


def test_evaluate_samples_long_discounted_episodes_without_bias():
    simulator = pk.Simulator(lambda key, h, x, a: (1 - x, 0.0, False), lambda key: 1.0, 2, 40)
    log = make_log(ACTIONS + NOISE, actions=0 * ACTIONS, states=ACTIONS)
    result = pk.evaluate(lambda x: 0 * x, log, simulator, discount=0.8)
    assert_covers(result, (1 - 0.8**40) / (1 - 0.8**2), 0.25)


def test_evaluate_detects_step_dependent_reward():
    log = make_log((STEPS == 4) * (2 * ACTIONS - 1) + NOISE)
    result = pk.evaluate([[0, 1]], log, BANDIT, discount=0.5)
    assert_covers(result, 0.5**4, 0.1)
    assert "only at the steps [4]" in str(result.assumptions)
    assert_covers(pk.evaluate([[0, 1]], log, BANDIT, horizon=4), 0, 0.2)
    assert_allclose(pk.evaluate([[0, 1]], log, BANDIT, horizon=10).unsupported_mass, 0.5)


def test_evaluate_detects_step_dependent_reward_on_continuous_states():
    log = make_log(STATES + 3 * (STEPS == 4) + NOISE, states=STATES)
    assert_covers(pk.evaluate(lambda x: 0 * x, log, make_uniform_simulator(), horizon=4), 2, 1)


def test_evaluate_allows_any_reward_for_unlogged_pair():
    log = make_log(STATES > 0.5, actions=0 * ACTIONS)
    result = pk.evaluate([[0.8, 0.2]], log, BANDIT, outcome_range=(-1, 2))
    assert_allclose(result.unsupported_mass, 0.2)
    assert_allclose([result.low, result.high], 4 * log.rewards.mean() + np.array([-1.2, 2.2]), atol=0.02)
    result = pk.evaluate([[0, 1]], log, BANDIT)
    assert (result.low, result.high) == (0, 5)
    result = pk.evaluate([[0, 1]], make_log(0 * NOISE, actions=0 * ACTIONS), BANDIT, outcome_range=(0, 1))
    assert_allclose([result.low, result.high], [0, 5])
    with pytest.raises(ValueError, match="the log's rewards are from 0 to 1"):
        pk.evaluate([[0, 1]], log, BANDIT, outcome_range=(0, 0.5))


@pytest.mark.parametrize(
    "rewards, terminated, outcome_range, expected",
    [
        ((STEPS == 4) * ACTIONS, STEPS == 4, None, [0, 1]),
        (1 + 0 * STEPS, 0 * STEPS, None, [1, 1.75]),
        (1 + ACTIONS, 0 * STEPS, None, [1.75, 3.5]),
        (0 * STEPS, 0 * STEPS, None, [-np.inf, np.inf]),
        (0 * STEPS, STEPS == 4, (-1, 2), [-1.75, 3.5]),
    ],
)
def test_compute_return_limits_matches_enumeration(rewards, terminated, outcome_range, expected):
    limits = compute_return_limits(make_log(rewards, terminated=terminated), 3, 0.5, outcome_range)
    assert limits[[0, 3]].tolist() == [expected, [0, 0]]


def test_compare_policies_matches_two_sample_interval():
    log = make_log(ACTIONS + NOISE)
    result = pk.compare_policies([[0.4, 0.6]], [[0.5, 0.5]], log, BANDIT, radius=1e3, noise=0.1)
    assert_allclose(result.value, 0.5 * (log.rewards[1::2].mean() - log.rewards[::2].mean()), rtol=1e-4)
    assert_allclose(result.noise_part, 1.96 * 0.5 * 0.1 * np.sqrt(2 / 200), rtol=1e-3)


def test_compare_policies_pairs_simulated_episodes():
    log, simulator = make_log(10 * STATES + ACTIONS + NOISE, states=STATES), make_uniform_simulator()
    policy, baseline = (lambda x: x > 0.4), (lambda x: x > 0.5)
    result = pk.compare_policies(policy, baseline, log, simulator)
    assert_covers(result, 0.5, pk.evaluate(policy, log, simulator).half_width)


@pytest.mark.parametrize(
    "policy, model, rewards",
    [
        ([[0.3, 0.7]], BANDIT, NOISE),
        ([[0.3, 0.7]], BANDIT, 0 * NOISE),
        (SamplingPolicy(), BANDIT, ACTIONS + NOISE),
        (SamplingPolicy(), make_uniform_simulator(), ACTIONS + NOISE),
    ],
)
def test_compare_policies_gives_zero_for_identical_policies(policy, model, rewards):
    result = pk.compare_policies(policy, policy, make_log(rewards), model)
    assert result.low == result.value == result.high == 0
