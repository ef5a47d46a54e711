"""`fitted_reward` with episodic access, against exact occupancies and planning."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.mdps import make_three_state_mdp

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.learning import regret_bounds

pytestmark = pytest.mark.no_xla_optimizations
MDP = make_three_state_mdp(1)
UNIFORM_POLICY = np.full(MDP.shape, 0.5)
OPTIONS = {"access": "episodic", "kernel": K.Delta(), "radius": 1.0}


def test_episodic_fitted_reward_logs_rows_of_design_policy(key, tmp_path):
    policy = np.random.default_rng(0).dirichlet([2, 2], (3, 3))
    result = pk.fitted_reward(MDP, samples=20_000, key=key, design=policy, noise=0.2, **OPTIONS)
    visits = np.asarray(MDP.occupancy(policy)).sum(0).ravel()
    assert_allclose(result.design.weights * result.queries / 20_000, visits, atol=0.02)
    assert_allclose(result.reward(MDP.points), np.tile(MDP.rewards.reshape(-1, 1), 3), atol=0.03)
    bound = result.regret_bound()
    assert MDP.optimal_value() - MDP.value(result.policy) <= bound + 1e-6 < 0.05
    assert "the same at every step" in bound.assumptions[-1]
    pk.save(tmp_path / "result", result)
    assert pk.load(tmp_path / "result").regret_bound() == bound


def test_episodic_regret_bound_accounts_for_noise_shared_by_steps(key):
    # Always pulling the second arm instead of the first changes all 8 steps by the same noise.
    arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 8, rewards=[[0.0, 0.0]])
    result = pk.fitted_reward(arms, samples=50, key=key, design=[[0.5, 0.5]], **OPTIONS)
    samples = result._regret_statistics.reward_samples
    estimator = regret_bounds._build_ridge_estimator(samples, result.kernel)
    radius = estimator.compute_ellipsoid_radius(1e-9, np.ones(8), stats.norm.isf(0.05), 0.05)
    width = radius * np.sqrt(8 * estimator.compute_error_diagonal(1e-9).sum())
    assert_allclose(width, stats.norm.isf(0.05) * 8 * np.sqrt((1 / samples.counts).sum()), rtol=1e-3)


@pytest.mark.long
def test_episodic_regret_bound_covers_true_regret():
    failure_count = 0
    for seed in range(40):
        key = jax.random.key(seed)
        result = pk.fitted_reward(MDP, samples=300, key=key, design=UNIFORM_POLICY, **OPTIONS)
        bound = result.regret_bound(0.9)
        assert bound.method != "trivial"
        failure_count += MDP.optimal_value() - MDP.value(result.policy) > bound + 1e-6
    assert failure_count <= 4


@pytest.mark.long
def test_episodic_fitted_reward_default_design_reaches_end_of_chain(key):
    # Action 1 terminates the episode, so random actions reach the rewarded state once in 512 episodes.
    transitions = np.stack([np.eye(10, k=1), np.zeros((10, 10))], 1)
    rewards = np.eye(10)[-1][:, None] * [0, 1]
    chain = pk.FiniteMDP(transitions, np.eye(10)[0], 10, rewards=rewards, ends=1 - transitions.sum(2))
    result = pk.fitted_reward(chain, samples=200, key=key, noise=0.1, access="episodic")
    assert result.design.weights[-1] * result.queries >= 5 and chain.value(result.policy) == 1


def test_episodic_fitted_reward_rejects_invalid_arguments(key):
    options = {"samples": 10, "key": key, "access": "episodic"}
    with pytest.raises(TypeError, match="design must be a policy"):
        pk.fitted_reward(MDP, design=pk.Measure(MDP.points), **options)
    with pytest.raises(ValueError, match="the same at every step"):
        pk.fitted_reward(pk.FiniteMDP([[[1.0]]], [1.0], 2, rewards=[[[0.0]], [[1.0]]]), **options)
    with pytest.raises(TypeError, match="must be a FiniteMDP"):
        pk.fitted_reward(pk.Simulator(lambda key, h, x, a: (x, 0.0, False), lambda key: 0.0, 2, 2), **options)
    with pytest.raises(ValueError, match="access must be"):
        pk.fitted_reward(MDP, samples=10, key=key, access="online")
