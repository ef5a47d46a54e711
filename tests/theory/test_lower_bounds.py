"""The hard pairs of Theorems 1 and 2, and estimators tested on them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import reference
from support.mdps import make_branching_mdps, make_three_state_mdp, stack_occupancies

import pkjax as pk
from pkjax import kernels as K
from pkjax import theory

pytestmark = pytest.mark.no_xla_optimizations
DELTA = K.Delta()


@pytest.mark.long
def test_hard_pair_attains_worst_case_and_algorithm_2_fails_on_it(key):
    mdp = make_three_state_mdp(1)
    weights = np.arange(1, 7) / 21
    plan = pk.Measure(mdp.points, weights)
    pair = theory.hard_pair(mdp, plan, kernel=DELTA, n=90, key=key, radius=2, noise=0.5)
    rewards = pair.alternative.rewards
    assert (
        np.linalg.norm(rewards) <= 2
        and not np.delete(rewards, pair.step, 0).any()
        and not pair.null.rewards.any()
    )
    assert_allclose(
        pair.gap,
        2 * reference.compute_max_response(np.eye(6), stack_occupancies(mdp), weights, 0.25 / 90**0.5),
        1e-4,
    )
    assert 0.25 <= pair.least_failure < 0.251

    def estimator(simulator, key, samples=30):
        return pk.fitted_reward(
            simulator, samples=samples, key=key, design=plan, kernel=DELTA, radius=2, noise=0
        )

    trials = pair.test(estimator, key=key, trials=40, simulator=True)
    assert trials.failures.max() >= 0.25 and trials.consistent
    lower_bound = theory.error_floor(pk.complexity(mdp, kernel=DELTA, eps=0.25 / 90**0.5, key=key), radius=2)
    assert abs(trials.errors).mean(1).max() >= lower_bound > 0
    assert not pair.test(
        lambda simulator, key: simulator.mdp.optimal_value(), key=key, trials=40, simulator=True
    ).consistent
    with pytest.raises(ValueError, match="n // horizon"):
        pair.test(lambda simulator, key: estimator(simulator, key, 31), key=key, trials=1, simulator=True)


@pytest.mark.long
def test_hard_pair_likelihood_ratio_test_fails_at_gaussian_rate(key):
    mdp = make_three_state_mdp(1)
    plan = theory.FixedSampler(steps=[0])
    pair = theory.hard_pair(mdp, plan, kernel=DELTA, n=60, key=key)
    assert pair.step == 0

    def estimate_by_likelihood_ratio(log, key):
        means = pair.alternative.rewards[log.steps, log.observations[:, 0].astype(int), log.actions]
        return pair.gap * (means @ (log.rewards - means / 2) > 0)

    assert (
        abs(
            pair.test(estimate_by_likelihood_ratio, key=key, trials=800).failures.mean()
            - stats.norm.cdf(-0.5)
        )
        < 0.04
    )


def test_hard_pair_selects_least_covered_member(key):
    pair = theory.hard_pair(
        make_branching_mdps(),
        make_branching_mdps()[0].measure([[2, 2], [2, 2], [1, 1]]),
        kernel=DELTA,
        n=100,
        key=key,
    )
    assert pair.member == 1 and pair.proved
    assert_allclose(pair.gap, 0.1 * 10**0.5, rtol=1e-4)
