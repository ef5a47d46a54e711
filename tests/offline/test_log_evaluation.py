"""`evaluate` and `compare_policies` from a log alone, against the systems that made the logs."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.systems import (
    compute_mean_return,
    make_gaussian_policy,
    sample_log,
    step_along_wall,
    step_linearly,
)

import pkjax as pk


def assert_covers(result, expected, max_width):
    assert result.low <= expected <= result.high < result.low + max_width, result


def compute_mean_return_width(log):
    return 2 * 1.96 * stats.sem(np.bincount(log.episodes, log.rewards))


@pytest.fixture(scope="module")
def wall_log():
    return sample_log(step_along_wall, make_gaussian_policy(0, std=0.8), 60)


def test_evaluate_covers_policies_at_wall(wall_log):
    logging_policy, far_policy = make_gaussian_policy(0, std=0.8), make_gaussian_policy(0.8, std=0.1)
    for policy, max_width in (logging_policy, 1.5 * compute_mean_return_width(wall_log)), (far_policy, 3):
        result = pk.evaluate(policy, wall_log, horizon=20)
        assert_covers(result, compute_mean_return(step_along_wall, policy), max_width)
        assert result.method == "kernel model"


def test_evaluate_discounts_unbounded_horizon(wall_log):
    policy = make_gaussian_policy(0.8, std=0.1)
    expected = compute_mean_return(step_along_wall, policy, 40, 0.7)
    assert_covers(pk.evaluate(policy, wall_log, discount=0.7), expected, 0.7)


def test_compare_policies_pairs_draws_and_noise():
    log = sample_log(step_linearly, make_gaussian_policy(0))
    policies = [lambda x, gain=gain: -gain * x[:, 0] for gain in (0.6, 0.4)]
    expected = np.subtract(*(compute_mean_return(step_linearly, policy) for policy in policies))
    result = pk.compare_policies(*policies, log, horizon=20)
    assert_covers(result, expected, pk.evaluate(policies[0], log, horizon=20).half_width)
    assert result.low > 0
    assert pk.compare_policies(policies[0], policies[0], log, horizon=20).half_width == 0


def test_evaluate_allows_for_wall_outside_log():
    def step_with_distant_wall(rng, step, x, a):
        return np.minimum(x + 0.3 * a, 2.5), np.cos(x) * (x < 2.5) + (x == 2.5), np.zeros(len(x), bool)

    log = sample_log(step_with_distant_wall, make_gaussian_policy(0, gain=1))
    result = pk.evaluate(policy := make_gaussian_policy(0.9, std=0), log, horizon=20, outcome_range=(-1, 1))
    assert_covers(result, compute_mean_return(step_with_distant_wall, policy), 40.1)
    assert result.unsupported_mass > 0.7 and result.high <= 20


def test_evaluate_models_reward_at_final_step():
    def step_with_final_reward(rng, step, x, a):
        next_x, _, done = step_linearly(rng, step, x, a)
        return next_x, (step == 19) * x, done

    log, policy = sample_log(step_with_final_reward, make_gaussian_policy(0), 100), make_gaussian_policy(0.2)
    assert_covers(
        pk.evaluate(policy, log, horizon=20), compute_mean_return(step_with_final_reward, policy), 1
    )


def test_evaluate_adds_history_for_delayed_action():
    def make_delayed_step():
        previous_actions = {}

        def take_step(rng, step, x, a):
            previous_actions[step] = a
            next_x, _, done = step_linearly(rng, step, x, previous_actions.get(step - 1, 0))
            return next_x, -(x**2), done

        return take_step

    log, policy = sample_log(make_delayed_step(), make_gaussian_policy(0), 100), make_gaussian_policy(0.25)
    result = pk.evaluate(policy, log, horizon=20)
    assert_covers(result, compute_mean_return(make_delayed_step(), policy), 2.5)
    assert "the last 1 step(s)" in result.assumptions[0] and pk.fit_dynamics(log).history_share > 0.3


def make_delayed_reward_log(delay, episode_count=400, horizon=8):
    """There is one state, and the reward is the action of `delay` steps before, or of every such step."""
    actions = np.random.default_rng(0).integers(2, size=(episode_count, horizon))
    rewards = sum(np.pad(actions, ((0, 0), (lag, 0)))[:, :horizon] for lag in np.atleast_1d(delay))
    episodes, steps = np.divmod(np.arange(actions.size), horizon)
    zeros = np.zeros(actions.size, int)
    return pk.Transitions(
        zeros, actions.ravel(), rewards.ravel(), zeros, zeros, steps=steps, episodes=episodes
    )


def test_evaluate_adds_history_to_recurring_states():
    assert_covers(pk.evaluate([[0, 1]], make_delayed_reward_log(1), horizon=8), 7, 0.1)


def test_evaluate_rejects_model_but_keeps_mean_return():
    log = make_delayed_reward_log([1, 2, 3, 4])
    result = pk.evaluate([[0, 1]], log, horizon=8)
    assert (result.low, result.high) == (0, 32) and "not a Markov state" in result.assumptions[0]
    result = pk.evaluate([[0.5, 0.5]], log, horizon=8)
    assert_covers(result, 11, 1.5 * compute_mean_return_width(log))
    assert result.method == "mean return"


def test_evaluate_corrects_confounding_with_propensities():
    """An unlogged severity raises the probability of treatment, and lowers the reward."""
    rng, row_count = np.random.default_rng(0), 6000
    is_severe = rng.random(row_count) < 0.5
    probabilities = np.where(is_severe, 0.8, 0.2)
    actions = rng.random(row_count) < probabilities
    zeros, steps = np.zeros(row_count, int), np.arange(row_count) % 2
    columns = zeros, actions, actions - 2.0 * is_severe + 0.3 * rng.normal(size=row_count), zeros, steps
    propensities = np.where(actions, probabilities, 1 - probabilities)
    log = pk.Transitions(*columns, steps=steps, propensities=propensities)
    assert pk.evaluate([[0, 1]], log._replace(propensities=None), horizon=2).high < -1
    result = pk.evaluate([[0, 1]], log, horizon=2)
    assert_covers(result, 0, 0.5)
    assert result.method == "doubly robust"
    assert_covers(pk.compare_policies([[0, 1]], [[1, 0]], log, horizon=2, discount=0.5), 1.5, 0.5)
    assert "not doubly robust: some episodes stop" in str(
        pk.evaluate([[0, 1]], log[steps == 0], horizon=2).assumptions
    )


def test_evaluate_reweights_model_where_episode_weights_are_uneven():
    rng, row_count = np.random.default_rng(0), 4000
    is_severe = rng.random(row_count) < 0.5
    probabilities = np.where(is_severe, 0.85, 0.15)
    actions, zeros = rng.random(row_count) < probabilities, np.zeros(row_count, int)
    rewards = 2.0 * is_severe - 0.5 * actions + 0.3 * rng.normal(size=row_count)
    propensities = np.where(actions, probabilities, 1 - probabilities)
    log = pk.Transitions(
        zeros, actions, rewards, zeros, zeros, steps=np.arange(row_count) % 20, propensities=propensities
    )
    assert_covers(pk.compare_policies([[0, 1]], [[1, 0]], log, horizon=20), -10, 8)


def test_evaluate_is_unbiased_where_unlogged_actions_are_worse():
    """Each state has about two rows, and its three rare actions cost 1."""
    policy, results = np.tile([0.7, 0.1, 0.1, 0.1], (500, 1)), []
    for rng in map(np.random.default_rng, range(20)):
        states, actions = rng.integers(500, size=1000), rng.choice(4, 1000, p=policy[0])
        # Without `steps`, the rows are episodes only because they are all terminal.
        log = pk.Transitions(states, actions, -1.0 * (actions > 0), states, np.ones(1000), states=500)
        results.append(pk.evaluate(policy, log, horizon=1))
    assert abs(np.mean([result.value for result in results]) + 0.3) < 0.01
    assert sum(result.low <= -0.3 <= result.high < result.low + 0.1 for result in results) >= 18


def test_evaluate_applies_rule_of_three_to_constant_outcomes():
    zeros = np.zeros(20, int)
    log = pk.Transitions(zeros, zeros, zeros, zeros, zeros + 1)
    result = pk.evaluate([[1.0]], log, horizon=1, outcome_range=(0, 1))
    assert_allclose([result.low, result.high], [0, 3 / 20], atol=0.002)


def test_doubly_robust_interval_allows_for_unseen_reward():
    zeros, actions = np.zeros(80, int), np.arange(80) % 2
    rewards = np.arange(80) % 4 == 0
    log = pk.Transitions(zeros, actions, rewards, zeros, zeros + 1, propensities=np.full(80, 0.5))
    result = pk.evaluate([[0, 1]], log, horizon=1)
    assert result.method == "doubly robust" and result.low == 0 and 0.07 < result.high < 0.1


def test_evaluate_does_not_count_chance_as_unsupported():
    """Most pairs are unlogged, though the logging policy takes them all."""
    rng = np.random.default_rng(0)
    states, actions = rng.integers(300, size=1500), rng.integers(20, size=1500)
    log = pk.Transitions(
        states, actions, rng.random(1500) < 0.5, states, np.ones(1500), steps=0 * states, states=300
    )
    result = pk.evaluate(np.full((300, 20), 0.05), log, horizon=1)
    assert_covers(result, 0.5, 1.5 * 2 * 1.96 * 0.5 / 1500**0.5)
    result = pk.evaluate(np.eye(20)[np.zeros(300, int)], log[(actions > 0) | (states < 30)], horizon=1)
    assert result.low < 0.1 and result.high > 0.9


def test_evaluate_keeps_reward_of_censored_rows():
    episodes, steps = np.divmod(np.arange(600), 3)
    actions = np.random.default_rng(0).integers(2, size=600)
    states = np.where(steps > 0, np.roll(actions, 1), 0)
    columns = {
        "observations": states,
        "actions": actions,
        "rewards": states * (steps == 2),
        "terminals": False,
    }
    log = pk.data.transitions(pd.DataFrame(columns | {"episodes": episodes, "steps": steps}))
    assert_allclose(pk.evaluate([[0.2, 0.8]] * 2, log, horizon=3).value, 0.8)


@pytest.mark.long
def test_evaluate_ranks_cartpole_policies():
    rng = np.random.default_rng(0)

    def explore(x):
        return np.where(rng.random(len(x)) < 0.7, rng.integers(2, size=len(x)), x[:, 2] + 0.5 * x[:, 3] > 0)

    log = pk.envs.collect(explore, "CartPole-v1", episodes=30, horizon=100)
    policies = [lambda x, weights=weights: x @ weights > 0 for weights in ([0, -0.5, 0, 1], [0, 0, 1, 0])]
    returns = [pk.envs.score(policy, "CartPole-v1", episodes=300, horizon=100).mean() for policy in policies]
    for policy, expected in zip(policies, returns, strict=True):
        assert_covers(pk.evaluate(policy, log, horizon=100), expected, 45)
    difference = pk.compare_policies(*policies, log, horizon=100)
    assert 0 < difference.low <= returns[0] - returns[1] <= difference.high
