"""`complexity` on finite domains against reference values, and the use of its designs."""

import cvxpy as cp
import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference
from support.mdps import PAIR_KERNEL, enumerate_step_responses, make_random_problem

import pkjax as pk
from pkjax import kernels as K
from pkjax.families import Listed, Points, Union


def assert_brackets(result, expected, max_ratio=1.01):
    assert result.lower <= expected * (1 + 2e-6) and expected <= result.upper * (1 + 2e-6)
    assert result.found <= result.upper <= max_ratio * result.lower


@pytest.mark.parametrize("arm_count", [1, 10, 60])
def test_complexity_matches_bandit_closed_form(arm_count, key):
    """The initial design is uniform on a larger domain. Repeated arms give every case the same shapes."""
    eps = np.array([1e-3, 0.05, 0.12, 0.5])
    arms = Points(np.arange(60) % arm_count)
    results = pk.complexity(arms, kernel=K.Delta(), eps=eps, key=key, domain=np.arange(80))
    for result, expected in zip(results, np.minimum(1, eps * arm_count**0.5), strict=True):
        assert_brackets(result, expected)
    assert_allclose(results[0].design.weights[:arm_count], 1 / arm_count, rtol=1e-2)


def test_complexity_recovers_kiefer_wolfowitz_design(key):
    x = np.linspace(-1, 1, 21)
    results = pk.complexity(
        Points(np.column_stack([x**0, x, x**2]) / 3**0.5), kernel=K.Linear(), eps=[0.2, 0.3], key=key
    )
    assert_brackets(results[0], 0.346410)
    assert_brackets(results[1], 0.492692)
    weights = results[0].design.weights
    assert_allclose([weights[0], weights[8:13].sum(), weights[20]], 1 / 3, atol=0.01)


def test_complexity_of_one_measure_on_separate_domain_matches_cvxpy(key):
    rng = np.random.default_rng(0)
    domain = rng.normal(size=(9, 2))
    rho = pk.Measure(rng.normal(size=(4, 2)))
    eps = 0.2
    phi = reference.compute_features(reference.compute_gram("Laplace", np.vstack([domain, rho.points])))
    # The minimum of |g|_nu over designs is the total variation of g nu.
    signed_weights = cp.Variable(9)
    expected = cp.Problem(
        cp.Minimize(
            cp.norm(rho.weights @ phi[9:] - signed_weights @ phi[:9]) + eps * cp.norm1(signed_weights)
        )
    ).solve()
    result = pk.complexity(Listed([rho]), kernel=K.Laplace(), eps=eps, key=key, domain=domain)
    assert_brackets(result, expected)
    assert_allclose(result.design.points, domain)


def test_complexity_handles_uncorrelated_domain_and_zero_measure(key):
    assert_brackets(pk.complexity(Points([0, 1]), kernel=K.Delta(), eps=0.1, key=key, domain=[5, 6]), 1)
    zero_family = Listed([pk.Measure([0], [0], normalize=False)])
    result = pk.complexity(zero_family, kernel=K.Delta(), eps=0.1, key=key, domain=[0, 6])
    assert result.lower == result.upper == 0


def test_complexity_of_union_uses_points_of_all_parts(key):
    """Under the linear kernel z and -z are equivalent arms, so the uniform design is not optimal."""
    family = Union([Points(np.eye(3)), Points([[0, 0, 1], [0, 0, -1]])])
    result = pk.complexity(family, kernel=K.Linear(), eps=0.1, key=key)
    assert_brackets(result, 0.1 * 3**0.5)
    assert result.design.points.tolist() == [[0, 0, -1], [0, 0, 1], [0, 1, 0], [1, 0, 0]]
    assert_allclose(result.design.weights[2:], 1 / 3, rtol=1e-2)


def test_against_uniform_budgets_match_enumeration(key):
    mdp, _, _ = make_random_problem(1)
    result = pk.complexity(mdp, kernel=PAIR_KERNEL, eps=0.2, key=key)
    uniform = pk.Measure(mdp.points)
    baseline = pk.against_uniform(mdp, result, kernel=PAIR_KERNEL, key=key)
    assert baseline.lower <= enumerate_step_responses(mdp, uniform, 0.2).max() <= baseline.upper
    assert_allclose(
        enumerate_step_responses(mdp, uniform, baseline.matching_budget**-0.5).max(), result.found, rtol=1e-3
    )
    assert enumerate_step_responses(mdp, uniform, baseline.least_budget**-0.5).max() >= result.upper * (
        1 - 1e-7
    )
    assert baseline.matching_budget >= baseline.least_budget > 25


@pytest.mark.parametrize(
    ("env_id", "horizon", "lengthscale", "eps", "lower", "upper", "max_ratio"),
    [
        ("FrozenLake-v1", 10, 2, 0.03, 0.1062, 0.1304, 1.05),
        ("FrozenLake8x8-v1", 30, 3, 0.03, 0.1556, 0.2448, 1.15),
        ("FrozenLake8x8-v1", 30, 3, 0.1, 0.4931, 0.6459, 1.15),
        ("CliffWalking-v1", 15, 3, 0.03, 0.3662, 0.3699 * 1.002, 1.02),
        ("CliffWalking-v1", 15, 3, 0.1, 0.7061, 0.94, 1.02),
    ],
)
@pytest.mark.long
def test_complexity_brackets_are_tight_on_toy_text(
    env_id, horizon, lengthscale, eps, lower, upper, max_ratio, key
):
    """Terminations are removed from the tables. `lower` and `upper` come from a separate implementation."""
    env = gymnasium.make(env_id).unwrapped
    env.P = {
        s: {a: [(*outcome[:3], False) for outcome in outcomes] for a, outcomes in outcomes_by_action.items()}
        for s, outcomes_by_action in env.P.items()
    }
    result = pk.complexity(
        pk.envs.finite(env, horizon), kernel=K.StateAction(K.Laplace(lengthscale)), eps=eps, key=key
    )
    # `found` is clipped below at `lower`, so only a strict inequality shows that the search agrees.
    assert lower <= result.lower < result.found <= result.upper <= min(upper, max_ratio * result.lower)
    assert result.verify()


def test_measure_counts_sum_to_budget():
    design = pk.Measure(np.arange(50), np.random.default_rng(0).dirichlet(np.full(50, 0.3)))
    for budget in (1, 7, 1000):
        counts = design.counts(budget)
        assert counts.sum() == budget and (abs(counts - budget * design.weights) < 1).all()
