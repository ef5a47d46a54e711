"""Occupancy enumeration, and planning with each representation of the dynamics."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference
from support.mdps import make_random_problem

import pkjax as pk
from pkjax._src.mdp import planning
from pkjax._src.mdp.planning import enumerate_occupancies


@pytest.mark.default_xla_settings
@pytest.mark.parametrize("by_step", [False, True])
def test_enumerate_occupancies_includes_every_deterministic_policy(by_step):
    for seed in range(20):
        mdp, _, _ = make_random_problem(seed, by_step, state_count=3, action_count=2 + seed % 2, horizon=3)
        occupancies = enumerate_occupancies(mdp.dynamics, (0, 1, 2))
        actual = (
            occupancies.build_tables(np.arange(len(occupancies.state_distributions)), mdp.shape)
            .reshape(len(mdp.points), -1)
            .T
        )
        expected = np.vstack(reference.enumerate_occupancies(mdp.transitions, mdp.initial, 3))
        projection = np.cos(np.arange(actual.shape[1]))
        distances = np.abs(
            (actual @ projection)[:, None] - np.unique(expected @ projection)[:: 1 + len(expected) // 500]
        )
        assert distances.min(0).max() < 1e-14 and len(actual) <= len(expected)
    assert enumerate_occupancies(make_random_problem(1, state_count=10, horizon=5)[0].dynamics, (4,)) is None


@pytest.mark.default_xla_settings
def test_enumerate_occupancies_supports_sparse_dynamics():
    mdp = pk.envs.finite("CliffWalking-v1", 20)
    occupancies = enumerate_occupancies(mdp.dynamics, tuple(range(20)))
    assert_allclose(occupancies.state_distributions.max(0), mdp.find_reachable_states().any(0))
    assert len(occupancies.state_distributions) <= 4 * mdp.find_reachable_states().any(0).sum() + 1


def test_deduplicated_dynamics_match_dense_dynamics(x64):
    rng = np.random.default_rng(0)
    table = rng.dirichlet(np.ones(6), (3, 5))[:, rng.permutation(24).reshape(6, 4) % 5]
    initial = rng.dirichlet(np.ones(6))
    final_gram = np.cov(rng.normal(size=(6, 9)))
    deduplicated = planning._deduplicate_transitions(table, initial, 3)
    dense = planning._DenseDynamics(initial, table, 3)
    assert deduplicated.probabilities.shape == (3, 5, 6)
    bound_means = jax.jit(planning.bound_two_copy_means)
    assert_allclose(bound_means(deduplicated, final_gram), bound_means(dense, final_gram))
    policy = rng.dirichlet(np.ones(4), (3, 6))
    assert_allclose(
        *(jax.jit(planning.compute_occupancies)(dynamics, policy) for dynamics in (deduplicated, dense))
    )
