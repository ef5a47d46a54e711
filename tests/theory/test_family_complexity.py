"""The complexity of a family of MDPs (Definition 3), and adaptive samplers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import reference
from support.mdps import make_branching_mdps, make_three_state_mdp, stack_occupancies

import pkjax as pk
from pkjax import kernels as K
from pkjax import theory
from pkjax._src.theory.family_complexity import create_zero_reward_oracle

pytestmark = pytest.mark.no_xla_optimizations
DELTA = K.Delta()


def estimate_query_frequencies(sampler, mdp, n, run_count, key):
    states, actions = sampler._replace(n=n).sample_queries(create_zero_reward_oracle(mdp, key), n * run_count)
    return np.bincount((2 * states + actions).ravel().astype(int), minlength=6) / (n * run_count)


@pytest.mark.long
def test_family_complexity_is_tight_and_probing_outperforms_fixed_design(key):
    result = theory.complexity(
        [*make_branching_mdps(), make_branching_mdps()[0]], kernel=DELTA, n=400, key=key
    )
    assert_allclose([result.lower, result.fixed.upper], [0.05 * 4**0.5, 0.05 * 6**0.5], rtol=3e-3)
    assert result.design is result.probing and result.probing.probes == 1
    assert result.lower <= result.upper <= 1.005 * result.lower
    learned = pk.fitted_q(
        make_branching_mdps()[1].simulator(0.1), samples=1000, key=key, design=result.design, kernel=DELTA
    )
    assert learned.design.weights[2:4].sum() < 0.01 and learned.queries == 3 * 1000 + 3
    assert_allclose(make_branching_mdps()[1].value(learned.policy), 1.3, rtol=1e-6)


def test_probing_sampler_satisfies_error_and_response_bounds(key):
    family = make_branching_mdps(crossover=0.1)
    n = 60
    result = theory.complexity(family, kernel=DELTA, n=n, key=key)
    probing = result.probing
    assert probing.probes > 1
    # The sampler selects the member whose absorbing state was observed more often, or member 0 in a tie.
    for member, mdp in enumerate(family):
        error_probability = stats.binom.sf((probing.probes - member) // 2, probing.probes, 0.1)
        assert error_probability <= probing.error_probabilities[member] < 0.5
        distribution = probing.compute_distribution(mdp, n)
        observed = estimate_query_frequencies(probing, mdp, n, 300, key)
        assert (distribution.lower - 0.01 <= observed).all() and (observed <= distribution.upper + 0.01).all()
        expected = reference.compute_max_response(np.eye(6), stack_occupancies(mdp), observed, n**-0.5)
        assert 0.98 * result.lower <= expected <= result.probing_upper


def test_family_complexity_uses_fixed_design_for_indistinguishable_members(key):
    family = [make_branching_mdps()[0], pk.FiniteMDP(make_branching_mdps()[0].transitions, [0, 0, 1], 3)]
    result = theory.complexity(family, kernel=DELTA, n=400, key=key)
    assert isinstance(result.design, pk.Measure) and np.isinf(result.probing_upper)
    with pytest.raises(ValueError, match=r"share their.*mdps\[1\]"):
        theory.complexity(
            [family[0], pk.FiniteMDP(family[0].transitions, [1, 0, 0], 4)], kernel=DELTA, n=9, key=key
        )


@pytest.mark.parametrize("by_step", [False, True])
def test_two_stage_sampler_distribution_matches_query_frequencies(by_step, key):
    mdp = make_three_state_mdp(2, by_step=by_step)
    sampler = theory.TwoStageSampler(mdp.measure([[5, 0], [0, 1], [2, 0]]), steps=[0, 0, 2])
    distribution = sampler.compute_distribution(mdp, 41)
    assert_allclose(distribution.lower, estimate_query_frequencies(sampler, mdp, 41, 400, key), atol=0.008)
    result = theory.sampler_response(mdp, sampler, kernel=DELTA, n=41, key=key)
    expected = reference.compute_max_response(np.eye(6), stack_occupancies(mdp), distribution.lower, 41**-0.5)
    assert result.proved and expected * (1 - 1e-4) <= result.lower <= expected <= result.upper


def test_adaptive_sampler_receives_history_and_has_estimated_distribution(key):
    def select_query(key, history, remaining_count):
        return 0, history.next_states[-1] if len(history.steps) % 2 else 0, len(history.steps) // 2 % 2

    result = theory.sampler_response(
        make_branching_mdps(), theory.AdaptiveSampler(select_query), kernel=DELTA, n=40, key=key, runs=2
    )
    assert not result.proved
    assert_allclose(result.lower, (4 / 40) ** 0.5, rtol=1e-4)
    invalid_batches = {
        "states must be integers from 0 to 2": (0, 3, 0),
        "steps must": (3, 0, 0),
        "equally many": (0, [0, 1], [0] * 3),
    }
    for message, batch in invalid_batches.items():
        with pytest.raises(ValueError, match=message):
            pk.fitted_q(
                make_branching_mdps()[0].simulator(),
                samples=9,
                key=key,
                design=theory.AdaptiveSampler(lambda *_, batch=batch: batch),
            )


def test_two_stage_sampler_queries_successors_of_first_stage(key):
    def step(key, h, x, action):
        return jnp.where(x < 5, x + 10, x), jnp.sum((x > 5) * (action - 0.5)), False

    simulator = pk.Simulator(step, lambda key: jax.random.uniform(key, (1,)), 2, 2)
    learned = pk.fitted_q(simulator, samples=200, key=key, design=theory.TwoStageSampler(pk.Box(0, 1)))
    assert_allclose(learned.design.weights @ (learned.design.points[:, 0] >= 10), 0.5)
    assert_allclose(learned.value, 0.5, atol=0.05)
