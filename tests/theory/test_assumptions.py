"""Concentrability (Proposition 2), assumption (28) and Remark 3."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import reference
from support.mdps import make_branching_mdps, make_three_state_mdp, stack_occupancies

import pkjax as pk
from pkjax import kernels as K
from pkjax import theory
from pkjax._src.theory import assumptions

pytestmark = pytest.mark.no_xla_optimizations
DELTA = K.Delta()
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=25)


@pytest.mark.parametrize("p", [1.3, 2, 4, np.inf])
@pytest.mark.parametrize("by_step", [False, True])
def test_concentrability_matches_enumeration(p, by_step):
    for seed in range(12):
        # Every third MDP has two states with equal features.
        has_equal_features = seed % 3 == 0
        mdp = make_three_state_mdp(seed, by_step=by_step, features=[0, 1, 1] if has_equal_features else None)
        weights = np.random.default_rng(seed).dirichlet(np.ones(6))
        rhos = stack_occupancies(mdp)
        merge_matrix = np.eye(4)[[0, 1, 2, 3, 2, 3]] if has_equal_features else np.eye(6)
        ratios = (rhos @ merge_matrix) / (weights @ merge_matrix)
        base = weights @ merge_matrix
        expected = ratios.max() if np.isinf(p) else (ratios**p @ base).max() ** (1 / p)
        result = theory.concentrability(mdp, pk.Measure(mdp.points, weights), p=p)
        assert 0.99 * expected <= result.lower <= expected <= result.upper <= 1.2 * expected


def test_concentrability_of_explicit_families_matches_closed_form():
    families = pk.families
    nu = pk.Measure([0, 1, 2, 3], [4, 3, 2, 1])
    cases = [
        (families.Points([0, 2]), 5**0.5),
        (families.Listed([pk.Measure([0, 1, 1], [2, 1, 1]), nu]), (0.25 / 0.4 + 0.25 / 0.3) ** 0.5),
        (families.DensityRatio(nu, 1.5), 1.5),
        (families.DensityRatio(nu, 9), 10**0.5),
        (families.Union([families.Points([0]), families.Points([7])]), np.inf),
    ]
    for family, expected in cases:
        result = theory.concentrability(family, nu)
        assert_allclose([result.lower, result.upper], expected, rtol=1e-4)
    assert np.isinf(
        theory.concentrability(
            make_branching_mdps()[0], make_branching_mdps()[0].measure([[1, 1], [1, 0], [1, 1]])
        ).lower
    )
    assert np.isfinite(
        theory.concentrability(
            make_branching_mdps()[0], make_branching_mdps()[0].measure([[1, 1], [1, 1], [0, 0]])
        ).upper
    )
    with pytest.raises(TypeError, match="listed points"):
        theory.concentrability(pk.Box(0, 1), nu)


@pytest.mark.parametrize("p, scale", [(1.2, 1), (1.6, 25), (2, 1), (5, 0.1)])
def test_concentrability_bound_holds_without_factor_2(p, scale):
    eps = np.array([1, 0.1, 0.01, 0.001])
    for seed in range(5):
        mdp = make_three_state_mdp(seed)
        weights = np.random.default_rng(seed).dirichlet(np.ones(6))
        expected = [
            reference.compute_max_response(scale * np.eye(6), stack_occupancies(mdp), weights, eps_value)
            for eps_value in eps
        ]
        nu = pk.Measure(mdp.points, weights)
        bound = theory.concentrability_bound(mdp, nu, kernel=scale * DELTA, eps=eps, p=p)
        assert (expected <= bound * (1 + 1e-7)).all()
        assert p < 2 or bound[-1] <= 1.1 * expected[-1]


def test_bellman_check_expansion_equals_transition_norm_for_delta_kernel(key):
    for seed in range(5):
        mdp = make_three_state_mdp(seed, by_step=seed % 2)
        result = theory.bellman_check(mdp, kernel=DELTA, key=key)
        expected = np.linalg.norm(mdp.transitions.reshape(-1, 6, 3), 2, (1, 2)).max()
        assert_allclose(result.expansion, expected, rtol=1e-6)
        assert_allclose(result.reward_norm, np.linalg.norm(mdp.rewards))
        assert result.holds == (expected <= 1)
    assert theory.bellman_check(make_branching_mdps()[0], kernel=DELTA, key=key).holds is False


def test_bellman_check_expansion_is_attained_and_not_exceeded(key):
    mdp = make_three_state_mdp(3)
    rng = np.random.default_rng(0)
    gram = reference.compute_gram("Laplace", mdp.points)
    result = theory.bellman_check(mdp, kernel=K.Laplace(), key=key)

    def compute_norm(values):
        return np.sqrt((values * np.linalg.solve(gram, values)).sum(0))

    def compute_expansion(g):
        return compute_norm(mdp.transitions.reshape(6, 3) @ g.reshape(3, 2, -1).max(1)) / compute_norm(g)

    assert_allclose(compute_expansion(result.worst.reshape(6, 1)), result.expansion[0], rtol=1e-6)
    assert (
        compute_expansion(gram @ rng.normal(size=(6, 50_000))).max()
        <= 1.001 * result.expansion[0]
        <= 1.001 * result.expansion[1]
    )
    assert_allclose(result.optimal_norms[-1], compute_norm(mdp.rewards.ravel()), rtol=1e-6)


def test_bellman_check_with_singular_kernel_requires_values_in_span(key):
    cyclic_mdp = pk.FiniteMDP(np.roll(np.eye(3), 1, 1)[:, None].repeat(2, 1), [1, 0, 0], 2)
    state_kernel = K.StateAction(DELTA, K.Constant())
    assert theory.bellman_check(cyclic_mdp, kernel=state_kernel, key=key).holds is True
    assert theory.bellman_check(make_three_state_mdp(0), kernel=state_kernel, key=key).holds is False


def test_regret_link_matches_enumeration():
    mdp = make_three_state_mdp(4, by_step=True)
    for seed in range(10):
        estimates = mdp.rewards + 0.3 * np.random.default_rng(seed).normal(size=(3, 3, 2))
        result = theory.regret_link(mdp, estimates)
        occupancies = reference.enumerate_occupancies(mdp.transitions, mdp.initial, 3)
        errors = (estimates - mdp.rewards).reshape(3, 6)
        assert_allclose(
            result.norms, [abs(rhos @ error).max() for rhos, error in zip(occupancies, errors, strict=True)]
        )
        estimated_mdp = pk.FiniteMDP(mdp.transitions, mdp.initial, 3, rewards=estimates, ends=mdp.ends)
        assert_allclose(
            result.regret, mdp.optimal_value() - mdp.value(estimated_mdp.optimal_policy()), atol=1e-6
        )
        assert max(result.regret, 2 * result.value_error) <= result.bound


@SEEDED
@given(
    seed=st.integers(0, 2**16),
    dtypes=st.tuples(*[st.sampled_from([np.float32, np.float64])] * 2),
    origin=st.sampled_from([0, 1e4]),
    p=st.sampled_from([1.5, 2]),
    eps=st.sampled_from([1e-5, 1e-2]),
)
def test_concentrability_bound_is_at_least_the_response(seed, dtypes, origin, p, eps):
    rng = np.random.default_rng(seed)
    points = origin + np.arange(3) + rng.uniform(0, 0.5, 3)
    family, nu = (points.astype(dtype) for dtype in dtypes)
    weights = rng.dirichlet(np.full(3, 5))
    # R^2 is the minimum over the ridge of (1 + eps^2 / ridge) times the posterior variance.
    gram, cross = (np.exp(-abs(nu.astype(float)[:, None] - x.astype(float))) for x in (nu, family))
    squares = [
        (1 + eps**2 / ridge) * (1 - (cross * np.linalg.solve(gram + np.diag(ridge / weights), cross)).sum(0))
        for ridge in np.geomspace(1e-13, 1e3, 200)
    ]
    expected = np.sqrt(np.min(squares, 0).max())
    bound = theory.concentrability_bound(
        pk.families.Points(family), pk.Measure(nu, weights), kernel=K.Laplace(), eps=eps, p=p
    )
    assert 0.99 * expected <= bound and (p < 2 or bound <= 3 * expected)


def test_concentrability_bound_converts_family_once(monkeypatch):
    calls = []
    monkeypatch.setattr(assumptions, "as_family_parts", lambda family: calls.append(family) or (family,))
    family = pk.families.Points(np.arange(3))
    nu = pk.Measure(np.arange(3))
    assert_allclose(theory.concentrability_bound(family, nu, kernel=K.Laplace(), eps=0.1), 0.1 * 3**0.5)
    assert len(calls) == 1
