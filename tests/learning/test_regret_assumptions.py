"""Regret bounds use the stated assumptions, discard refuted ones, and report their conditions."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import reference

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.kernels.operators import partition_points
from pkjax._src.learning.confidence_sets import RewardSamples, RidgeRewardEstimator

pytestmark = pytest.mark.no_xla_optimizations
DELTA = K.Delta()
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=25)


def make_mdp(rewards, features=None):
    """Horizon 2. From state 0, action a leads to the absorbing state a + 1."""
    transitions = np.eye(3)[[[1, 2], [1, 1], [2, 2]]]
    return pk.FiniteMDP(transitions, [1, 0, 0], 2, rewards=rewards, features=features)


def run_fitted_q(mdp, *, seed=0, counts=((1, 1),) * 3, **options):
    options |= {"samples": 120, "key": jax.random.key(seed), "kernel": DELTA, "design": mdp.measure(counts)}
    return pk.fitted_q(mdp.simulator(0.05), **options)


def enumerate_regret(mdp, result):
    def compute_value(table):
        value = np.zeros(3)
        for rewards, policy in zip(np.broadcast_to(mdp.rewards, (2, 3, 2))[::-1], table[::-1], strict=True):
            value = (policy * (rewards + mdp.transitions @ value)).sum(1)
        return mdp.initial @ value

    tables = np.eye(2)[np.reshape(list(itertools.product(range(2), repeat=6)), (-1, 2, 3))]
    return max(map(compute_value, tables)) - compute_value(np.asarray(result.policy.table))


@SEEDED
@given(
    seed=st.integers(0, 2**16),
    statement=st.sampled_from(["radius", "q_radii", "reward_range", "small_radius"]),
    unread_pair=st.integers(0, 6),
    reuse=st.booleans(),
)
def test_regret_bound_is_at_least_the_enumerated_regret(seed, statement, unread_pair, reuse):
    rewards = np.random.default_rng(seed).normal(size=(2, 3, 2))
    mdp, norm = make_mdp(rewards), np.linalg.norm(rewards, axis=(1, 2)).max()
    q_values = rewards[0] + mdp.transitions @ rewards[1].max(1), rewards[1]
    radius = {"radius": norm, "q_radii": np.linalg.norm(q_values, axis=(1, 2))}.get(statement, 0.01)
    counts = (np.arange(6) != unread_pair).reshape(3, 2)
    result = run_fitted_q(mdp, seed=seed, counts=counts, radius=radius, reuse=reuse)
    reward_range = (rewards.min(), rewards.max()) if statement == "reward_range" else None
    assert result.regret_bound(0.999, reward_range=reward_range) >= enumerate_regret(mdp, result)


def test_regret_bound_does_not_treat_q_radii_as_reward_norms():
    # Q_0 is (0, 0.5) at state 0, but the unsampled pair's reward is 10.5.
    rewards = np.array([[[-10, 10.5], [-10, -10], [10, 10]], [[0, 0], [10, 10], [-10, -10]]])
    mdp = make_mdp(rewards)
    result = run_fitted_q(mdp, counts=[[1, 0], [1, 1], [1, 1]], radius=[0.5, 20])
    bound = result.regret_bound()
    assert "the optimal Q" in bound.assumptions[0] and bound.method == "intervals"
    assert enumerate_regret(mdp, result) <= bound < bound.trivial == 2 * (20.5 + 20)


def test_regret_bound_uses_the_stated_radius_and_not_the_observed_range():
    mdp = make_mdp([[[0, 0.01]] * 3, [[0.5, 0]] * 3])
    result = run_fitted_q(mdp, radius=1.0, reuse=True)
    assert (result.regret_bound(), result.regret_bound(radius=3)) == (4, 12)
    assert run_fitted_q(mdp, reuse=True).regret_bound() == np.inf


@pytest.mark.parametrize("reuse", [False, True])
def test_regret_bound_is_infinite_for_unsampled_pair_without_assumptions(reuse):
    mdp = make_mdp([[0.1, 50], [0.1, 0.1], [0.1, 0.1]])
    result = run_fitted_q(mdp, counts=[[1, 0], [1, 1], [1, 1]], reuse=reuse)
    assert enumerate_regret(mdp, result) > 49 and result.regret_bound() == np.inf
    assert "1 reachable pair(s) were never sampled" in result.regret_bound().assumptions[0]


def test_regret_bound_uses_the_stated_range_and_not_an_estimated_radius():
    mdp = make_mdp([[0.1, 50], [0.1, 0.1], [0.1, 0.1]])
    result = run_fitted_q(mdp, counts=[[1, 0], [1, 1], [1, 1]])
    bound = result.regret_bound(reward_range=(0, 50))
    assert 49 < enumerate_regret(mdp, result) <= bound < 51 and "auto" not in repr(bound)


@pytest.mark.parametrize("assumption", [{"radius": 1.5}, {"radius": 0.1}, {"reward_range": (0, 0.5)}])
def test_regret_bound_is_trivial_if_samples_refute_assumption(assumption):
    # The norm is sqrt(3), and no single reward exceeds 1.5.
    bound = run_fitted_q(make_mdp([[0, 1]] * 3)).regret_bound(**assumption)
    assert bound.method == "trivial" and "refutes" in bound.assumptions[-1] and 2 <= bound == bound.trivial


def test_regret_bound_is_trivial_if_equal_features_have_different_rewards():
    mdp = make_mdp([[0, 0], [0, 1], [1, 0]], features=[0, 1, 1])
    result = run_fitted_q(mdp)
    for bound in result.regret_bound(), result.regret_bound(radius=1e3):
        assert bound.method == "trivial" and "refutes" in bound.assumptions[-1] and bound >= 2


def test_regret_bound_on_a_log_drops_a_radius_below_the_mean_reward():
    states = np.arange(20) % 2
    result = pk.fitted_q(pk.Transitions(states, 0 * states, 1.0 + states, states, 0 * states), horizon=2)
    assert result.regret_bound(reward_range=(0, 0.1)) == result.regret_bound(radius=0.01) == 4
    assert result.regret_bound(reward_range=(0, 5)) == 10


def make_reward_estimator(kernel, means, noise):
    state_count = len(means)
    mdp = pk.FiniteMDP(np.eye(state_count)[:, None], np.full(state_count, 1 / state_count), 1)
    samples = RewardSamples(mdp, np.ones(state_count), np.asarray(means)[None], np.float64(noise))
    return RidgeRewardEstimator(samples, kernel, partition_points(kernel, [mdp.points], padded=False)[0])


@pytest.mark.parametrize("noise", [0, 0.01, 1])
def test_radius_test_accepts_the_true_norm(noise):
    rng = np.random.default_rng(0)
    gram = reference.compute_gram("Gaussian", np.arange(100) / 4)
    for weights in rng.normal(size=(10, 100)):
        means = np.float32(gram @ weights + noise * rng.normal(size=100))
        norms = np.sqrt([weights @ gram @ weights])
        assert not make_reward_estimator(K.Gaussian(4.0), means, noise).is_radius_refuted(norms)


@pytest.mark.parametrize(
    "means", [np.eye(100)[50] * 8, 2 * (-1.0) ** np.arange(100)], ids=["outlier", "alternating"]
)
def test_radius_test_rejects_inconsistent_means(means):
    assert make_reward_estimator(K.Gaussian(4.0), means, 1).is_radius_refuted(np.ones(1))


def test_estimated_radius_is_not_refuted_by_samples():
    estimator = make_reward_estimator(K.Gaussian(4.0), np.sin(np.arange(100) * 0.9), 0.25)
    assert not estimator.is_radius_refuted(np.array([estimator.estimate_radius()]))
