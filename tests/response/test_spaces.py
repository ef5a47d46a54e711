"""`response` in lp and Barron spaces (Proposition 1 beyond Hilbert spaces)."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pkjax as pk
from pkjax import kernels as K
from pkjax.spaces import Barron, Lp

pytestmark = pytest.mark.default_xla_settings
EPS = [1e-3, 0.05, 0.4, 20]


def make_ill_conditioned_measures(seed, n, k):
    """Return `(rho, nu)` with unequal column scales, a duplicate column and a zero-weight point."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n + 5, k)) * np.geomspace(1, 0.03, k)
    x[:, -1] = x[:, 0]
    return pk.Measure(x[:5] + 0.3), pk.Measure(x[5:], np.append(0, rng.uniform(size=n - 1)))


def solve_with_cvxpy(rho_features, nu_features, rho, nu, eps, p):
    theta = cp.Variable(nu_features.shape[1])
    constraints = [
        cp.norm(theta, p) <= 1,
        cp.norm((np.sqrt(nu.weights)[:, None] * nu_features) @ theta) <= eps,
    ]
    return cp.Problem(cp.Maximize(rho.weights @ rho_features @ theta), constraints).solve(solver=cp.CLARABEL)


@pytest.mark.filterwarnings("ignore:pnorm")
@pytest.mark.parametrize("p, n, k", [(1, 60, 12), (1, 10, 40), (1.5, 60, 12), (np.inf, 10, 40)])
def test_lp_response_matches_cvxpy(p, n, k):
    for seed in range(3):
        rho, nu = make_ill_conditioned_measures(seed, n, k)
        sweep = pk.response(rho, nu, space=Lp(p), eps=EPS)
        for result, eps in zip(sweep, EPS, strict=True):
            expected = solve_with_cvxpy(rho.points, nu.points, rho, nu, eps, p)
            assert result.converged and result.lower - 1e-7 <= expected <= result.upper + 1e-7
            theta, g = np.asarray(result.witness(np.eye(k)), float), np.asarray(result.g, float)
            assert np.linalg.norm(theta, p) <= 1 + 1e-6
            assert nu.weights @ result.witness(nu.points) ** 2 <= eps**2 * (1 + 1e-5)
            residual = rho.weights @ rho.points - (g * nu.weights) @ nu.points
            dual_norm = np.linalg.norm(residual, {1: np.inf, 1.5: 3, np.inf: 1}[p])
            dual_value = dual_norm + eps * np.sqrt(nu.weights @ g**2)
            assert_allclose(
                [rho.weights @ result.witness(rho.points), dual_value],
                [result.lower, result.upper],
                1e-4,
                1e-6,
            )


@pytest.mark.no_xla_optimizations
def test_l2_response_matches_kernel_response_in_value_and_gradient():
    rho, nu = make_ill_conditioned_measures(0, 30, 2)

    def compute_value(frequencies, points, weights, eps, as_space):
        kernel = K.Features(lambda frequencies, z: jnp.sin(frequencies @ z), frequencies)
        norm_options = {"space": Lp(2, kernel)} if as_space else {"kernel": kernel}
        return pk.response(rho, pk.Measure(points, weights), eps=eps, **norm_options).value

    arguments = np.random.default_rng(1).normal(size=(6, 2)) * 3, nu.points, nu.weights + 0.01, 0.1
    value_and_grad = jax.jit(jax.value_and_grad(compute_value, range(4)), static_argnums=4)
    for actual, expected in zip(
        *(jax.tree.leaves(value_and_grad(*arguments, as_space)) for as_space in (True, False)), strict=True
    ):
        assert_allclose(actual, expected, atol=3e-3 * abs(expected).max())
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(lambda eps: compute_value(*arguments[:3], eps, True)), 0.1)


def test_lp_response_is_zero_for_zero_features():
    _, nu = make_ill_conditioned_measures(0, 60, 12)
    result = pk.response(pk.Measure(np.zeros((5, 12))), nu, space=Lp(), eps=0.1)
    assert result.lower == result.upper == 0


def test_lp_response_raises_for_unattainable_rtol():
    rho, nu = make_ill_conditioned_measures(0, 60, 12)
    with pytest.raises(pk.ConvergenceError):
        pk.response(rho, nu, space=Lp(), eps=0.1, rtol=1e-15)


@pytest.mark.parametrize("eps", [0.02, 0.2])
def test_barron_response_matches_cvxpy_in_one_dimension(eps):
    rng = np.random.default_rng(0)
    rho, nu = pk.Measure(rng.normal(1.5, size=4)), pk.Measure(rng.normal(size=30))
    # Between these neurons both the values and the norm are linear, so they span the unit ball.
    breakpoints = np.append(np.vstack([rho.points, nu.points]), 0)
    inner_weights = np.vstack([np.c_[np.ones_like(breakpoints), -breakpoints], [0, 1]])
    inner_weights = (
        np.vstack([inner_weights, -inner_weights]) / np.tile(abs(inner_weights).sum(1), 2)[:, None]
    )
    rho_features, nu_features = (
        (measure.points * inner_weights[:, 0] + inner_weights[:, 1]).clip(0) for measure in (rho, nu)
    )
    expected = solve_with_cvxpy(rho_features, nu_features, rho, nu, eps, 1)
    result = pk.response(rho, nu, space=Barron(64), eps=eps)
    assert result.converged and result.lower - 1e-7 <= expected <= result.upper + 1e-7


@pytest.mark.parametrize("column_count", [2, 8])
def test_barron_bounds_are_verifiable_from_the_result(column_count):
    rng, eps = np.random.default_rng(1), 0.05
    rho = pk.Measure(rng.normal(1, size=(5, column_count)))
    nu = pk.Measure(rng.normal(size=(40, column_count)))
    result = pk.response(rho, nu, space=Barron(96), eps=eps)
    assert result.converged == (column_count == 2)

    def evaluate_neurons(inner_weights, x):
        return (np.c_[x, np.ones(len(x))] @ inner_weights.T).clip(0) / abs(inner_weights).sum(1)

    inner_weights, outer_weights = result.witness.kernel.rows, result.witness.coefficients.sum_parts()
    assert (
        abs(outer_weights).sum() <= 1
        and nu.weights @ (evaluate_neurons(inner_weights, nu.points) @ outer_weights) ** 2 <= eps**2
    )
    assert_allclose(
        rho.weights @ evaluate_neurons(inner_weights, rho.points) @ outer_weights, result.lower, rtol=1e-5
    )
    random_weights, g = rng.normal(size=(50_000, column_count + 1)) ** 3, np.asarray(result.g, float)
    rho_means = rho.weights @ evaluate_neurons(random_weights, rho.points)
    residual = rho_means - (g * nu.weights) @ evaluate_neurons(random_weights, nu.points)
    assert abs(residual).max() + eps * np.sqrt(nu.weights @ g**2) <= result.upper * (1 + 1e-6)
    rho_features = evaluate_neurons(random_weights[:300], rho.points)
    nu_features = evaluate_neurons(random_weights[:300], nu.points)
    assert result.lower >= solve_with_cvxpy(rho_features, nu_features, rho, nu, eps, 1)
    with pytest.raises(NotImplementedError, match="Barron"):
        jax.grad(lambda eps: pk.response(rho, nu, space=Barron(96), eps=eps).value)(eps)
