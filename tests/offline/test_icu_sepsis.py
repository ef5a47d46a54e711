"""`evaluate`, `coverage` and `fitted_reward` on the ICU-Sepsis MDP."""

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pkjax as pk

SEPSIS_ID = "Sepsis/ICU-Sepsis-v2"


@pytest.mark.long
def test_evaluate_covers_reference_values_on_icu_sepsis():
    mdp = pk.envs.finite(SEPSIS_ID, 500)
    env = gymnasium.make(SEPSIS_ID)
    clinician_policy = env.unwrapped.expert_policy
    uniform_policy = np.full(mdp.shape, 1 / 25)
    assert_allclose([mdp.optimal_value(), mdp.value(uniform_policy)], [0.8751416996, 0.7800709046], rtol=1e-6)
    log = pk.envs.collect(clinician_policy, env, episodes=10_000)
    assert abs(log.rewards.sum() / 10_000 - mdp.value(clinician_policy)) < 0.015
    for policy in (uniform_policy, mdp.optimal_policy(), clinician_policy):
        estimate = pk.evaluate(policy, log, mdp)
        assert estimate.low <= mdp.value(policy) <= estimate.high
    assert estimate.high - estimate.low < 0.2


@pytest.mark.long
def test_coverage_and_regret_bound_scale_to_icu_sepsis(key):
    mdp = pk.envs.finite(SEPSIS_ID, 2)
    log = pk.envs.collect(gymnasium.make(SEPSIS_ID).unwrapped.expert_policy, SEPSIS_ID, episodes=1000)
    result = pk.coverage(log, mdp, key=key)
    assert result.lower <= result.upper <= 2 * result.lower
    # The worst-case policy's actions are rare in the clinicians' log.
    action_frequencies = np.bincount(log.actions, minlength=25) / len(log)
    assert np.asarray(result.rho.weights).reshape(mdp.shape).sum(0) @ action_frequencies < 0.01
    learned = pk.fitted_reward(mdp, samples=2000, key=key, design=pk.Measure(mdp.points), noise=0.1)
    # Most pairs are never sampled, so `radius` is required.
    bound = learned.regret_bound(radius=12)
    assert mdp.optimal_value() - mdp.value(learned.policy) <= bound < 0.6 * bound.trivial < np.inf
    assert bound.method == "intervals"
