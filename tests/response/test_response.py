"""`response` against CVXPY, the NumPy reference and closed forms."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference
from support.compile_counts import assert_compiles_once
from support.responses import assert_brackets, make_measures, parametrize_solver

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.core.precision import cast_floats
from pkjax._src.response.problem import GramSparsity, ResponseInputs
from pkjax._src.response.solve import SolverOptions, _run_attempts_jitted
from pkjax.solvers import GradientDescent

pytestmark = pytest.mark.default_xla_settings


@parametrize_solver
@pytest.mark.parametrize("regime", ["infinite ridge", "interior", "zero ridge"])
def test_response_matches_cvxpy_in_each_regime(solver, regime):
    eps = {"infinite ridge": 0.9, "interior": 0.1, "zero ridge": 0.01}[regime]
    for seed in range(8):
        rho, nu = make_measures(seed, shared_support=regime == "zero ridge")
        gram, p, w = reference.merge_supports("Laplace", rho, nu)
        result = pk.response(rho, nu, kernel=K.Laplace(), eps=eps, solver=solver, rtol=1e-5)
        assert_brackets(result, reference.solve_response_with_cvxpy(gram, p, w, eps), 1e-5, bound_rtol=3e-6)

        # g attains the upper bound, the witness attains the lower, and the regime matches `regime`.
        g = np.asarray(result.g, float)
        signed_weights = np.append(-nu.weights * g, rho.weights)
        mmd = np.sqrt(
            abs(
                signed_weights
                @ reference.compute_gram("Laplace", np.vstack([nu.points, rho.points]))
                @ signed_weights
            )
        )
        assert_allclose(mmd + eps * np.sqrt(nu.weights @ g**2), result.upper, rtol=1e-4)
        assert (np.abs(g).max() < 1e-6, mmd < 1e-5) == (regime == "infinite ridge", regime == "zero ridge")
        f = np.asarray(result.witness(np.unique(np.vstack([nu.points, rho.points]), axis=0)), float)
        assert f @ np.linalg.solve(gram, f) <= 1 + 1e-5 and w @ f**2 <= eps**2 * (1 + 1e-5)
        assert_allclose(p @ f, result.lower, rtol=1e-5)


@parametrize_solver
@pytest.mark.parametrize("name", ["Gaussian", "Linear", "Delta"])
@pytest.mark.long
def test_response_converges_on_degenerate_problems(solver, name):
    """Duplicate and shared points, tiny weights and singular kernels, eagerly and under jit, without x64."""
    eps = np.array([1, 0.1, 0.01, 1e-3], np.float32)

    def compute_response(rho, nu, kernel):
        return pk.response(rho, nu, kernel=kernel, eps=eps, solver=solver)

    jitted_response, rng = jax.jit(compute_response), np.random.default_rng(0)
    for trial in range(24):
        x = (rng.normal(size=(90, 2)) * [1, trial % 2]).astype(np.float32)
        x = np.round(2 * x) / 2 if trial % 3 == 0 else x
        y = x[rng.integers(80, size=10)] if trial % 4 < 2 else x[80:]
        nu = pk.Measure(x[:80], rng.dirichlet(np.full(80, rng.choice([0.1, 10]))))
        rho = pk.Measure(
            y, rng.normal(size=10) if trial % 5 == 0 else rng.dirichlet(np.ones(10)), normalize=False
        )
        lengthscale = float(rng.choice([0.5, 1, 4]))
        kernel = K.Gaussian(lengthscale) if name == "Gaussian" else getattr(K, name)()
        expected_values = [
            reference.compute_response(name, rho, nu, float(eps_value), lengthscale) for eps_value in eps
        ]
        for results in (compute_response(rho, nu, kernel), jitted_response(rho, nu, kernel)):
            for result, expected in zip(results, expected_values, strict=True):
                assert_brackets(result, expected, bound_rtol=1e-7)


@pytest.mark.parametrize("solver", [None, GradientDescent()])
@pytest.mark.long
def test_response_converges_for_smooth_kernel_at_small_eps(solver):
    rng = np.random.default_rng(0)
    nu, rho = pk.Measure(rng.normal(size=1400)), pk.Measure(rng.normal(size=50) / 2)

    def compute_response(eps):
        return pk.response(rho, nu, kernel=K.Gaussian(), eps=eps, solver=solver)

    for eps in (0.3, 1e-3):
        expected = reference.compute_response("Gaussian", rho, nu, eps)
        assert_brackets(compute_response(eps), expected, bound_rtol=1e-6)
    if solver is None:
        assert_brackets(jax.jit(compute_response)(1e-3), expected, bound_rtol=1e-6)


@pytest.mark.long
def test_response_converges_for_nonsmooth_kernel_at_small_eps():
    rng = np.random.default_rng(0)
    nu = pk.Measure(rng.normal(size=700))
    rho = pk.Measure(nu.points[:300], rng.uniform(size=300))
    assert_brackets(
        pk.response(rho, nu, kernel=K.Laplace(), eps=1e-4),
        reference.compute_response("Laplace", rho, nu, 1e-4),
        bound_rtol=1e-6,
    )


def test_response_meets_rtol_below_float32_precision():
    rho, nu = make_measures(0)
    assert_brackets(
        pk.response(rho, nu, kernel=K.Laplace(), eps=0.1, rtol=1e-10),
        reference.compute_response("Laplace", rho, nu, 0.1),
        1e-10,
        1e-12,
    )


@parametrize_solver
def test_response_matches_closed_forms(solver):
    def compute_value(rho, nu, kernel):
        return pk.response(rho, nu, kernel=kernel, eps=0.1, solver=solver).value

    uniform, duplicated = pk.Measure([0, 1, 2, 3]), pk.Measure([0, 1, 2, 3] * 2)
    assert_allclose(compute_value(pk.Measure([0]), pk.Measure([0, 1, 2]), K.Delta()), 0.173205, rtol=1e-5)
    assert_allclose(
        [compute_value(uniform, uniform, K.Delta()), compute_value(duplicated, duplicated, K.Delta())],
        0.1,
        rtol=1e-5,
    )
    for origin in (0, 1.7e9):
        rho, nu = pk.Measure([origin + 1]), pk.Measure([origin, origin + 1], [1, 0])
        assert_allclose(compute_value(rho, nu, K.Gaussian()), 0.851728, rtol=1e-5)
    assert compute_value(pk.Measure([1], [0], normalize=False), nu, K.Gaussian()) == 0


@pytest.mark.long
@pytest.mark.parametrize("point_counts", [(96, 97), (1024, 1025)])
def test_response_matches_reference_across_size_thresholds(point_counts):
    rho, nu = make_measures(1, n=point_counts[0])
    padded = pk.Measure(np.vstack([nu.points, [[9, 9]]]), np.append(nu.weights, 0))
    for measure in (nu, padded):
        assert_brackets(
            pk.response(rho, measure, kernel=K.Matern32(), eps=0.05),
            reference.compute_response("Matern32", rho, nu, 0.05),
        )


def test_response_merges_duplicate_points():
    samples = np.random.default_rng(0).integers(5, size=200_000)
    merged_nu, rho = pk.Measure(np.arange(5), np.bincount(samples)), pk.Measure([1.5])
    result = pk.response(rho, pk.Measure(samples), kernel=K.Gaussian(), eps=0.1)
    assert_brackets(result, reference.compute_response("Gaussian", rho, merged_nu, 0.1))
    assert_allclose(result.g, pk.response(rho, merged_nu, kernel=K.Gaussian(), eps=0.1).g[samples], atol=1e-4)


def test_response_with_block_diagonal_kernel_matches_dense():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(4400, 2))
    points, weights = np.c_[states, np.arange(4400) % 8], rng.random(4400) * (states[:, 0] < 0.5)
    rho, nu = pk.Measure(np.vstack([points[:50], points[:50] + np.eye(3)[0]])), pk.Measure(points, weights)
    kernel = pk.kernels.StateAction(pk.kernels.Laplace())
    actual = pk.response(rho, nu, kernel=kernel, eps=0.02)
    expected = pk.response(
        rho, nu, kernel=lambda x, y: kernel.state_kernel(x[:2], y[:2]) * (x[2] == y[2]), eps=0.02
    )
    assert actual.lower <= expected.upper and expected.lower <= actual.upper


@pytest.mark.parametrize("eps", [0.9, 1e-3, 1e-9])
def test_response_is_exact_for_a_reweighting_of_nu(eps):
    """With a delta kernel and a small eps, g is the density ratio and the MMD is exactly 0."""
    rng = np.random.default_rng(0)
    nu = pk.Measure(np.c_[np.arange(400), np.zeros(400)], rng.uniform(1, 2, 400))
    rho = pk.Measure(nu.points, rng.uniform(1, 2, 400))
    expected = min(eps * np.sqrt(rho.weights @ (rho.weights / nu.weights)), np.linalg.norm(rho.weights))
    assert_brackets(pk.response(rho, nu, kernel=K.Delta(), eps=eps), expected)


def test_response_is_exact_at_a_zero_ridge_with_features():
    rho, nu = make_measures(0)
    mean = rho.weights @ rho.points
    expected = 1e-8 * np.sqrt(mean @ np.linalg.solve(nu.points.T * nu.weights @ nu.points, mean))
    assert_brackets(pk.response(rho, nu, kernel=K.Linear(), eps=1e-8), expected)


@pytest.mark.parametrize("weight", [0, 1e-6])
def test_response_cancels_signed_mass_where_nu_is_negligible(weight):
    rho = pk.Measure([0.5, 0.5, 1], [1, -1, 0.01], normalize=False)
    nu = pk.Measure([0, 1, 0.5], [1, 1, weight])
    assert_brackets(pk.response(rho, nu, kernel=K.Delta(), eps=1e-3), 1e-3 * 0.01 * (2 + weight) ** 0.5)


def test_response_compiles_once_per_bucket():
    class UncompiledKernel(K.Laplace):
        """No other test has compiled code for this class."""

    def check_response(n):
        rho, nu = make_measures(n, n=n, m=n // 5)
        result = pk.response(rho, nu, kernel=UncompiledKernel(), eps=0.1)
        assert_brackets(result, reference.compute_response("Laplace", rho, nu, 0.1))
        assert result.g.shape == (n,)

    assert_compiles_once(check_response, [33, 40, 47])


@pytest.mark.long
def test_response_float32_bounds_contain_reference():
    for seed in range(40):
        rho, nu = (
            cast_floats(cast_floats(measure, "f4"), "f8")
            for measure in make_measures(seed, n=200, m=20, shared_support=seed % 2 == 0)
        )
        eps, lengthscale = np.array([0.25, 2**-5, 2**-8]), 2.0 ** (seed % 3 - 1)
        inputs = cast_floats(ResponseInputs(K.Gaussian(lengthscale), nu, rho, eps), np.float32)
        bounds = _run_attempts_jitted(inputs, SolverOptions(None, np.float32(1e-4), False, GramSparsity()))
        expected = [
            reference.compute_response("Gaussian", rho, nu, eps_value, lengthscale) for eps_value in eps
        ]
        assert (bounds.lower <= np.array(expected)).all() and (np.array(expected) <= bounds.upper).all()
        assert bounds.upper[0] <= 1.001 * bounds.lower[0] and not bounds.is_worst_case.any()
