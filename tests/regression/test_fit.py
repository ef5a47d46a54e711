"""`fit` against CVXPY, closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import reference
from support.compile_counts import assert_compiles_once

import pkjax as pk
from pkjax import kernels as K

pytestmark = pytest.mark.no_xla_optimizations


def compute_target(x):
    return np.sin(2 * x[:, 0]) + x[:, 0] * x[:, -1] / 2


def make_data(n, d=2, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))
    return x, compute_target(x) + noise * rng.normal(size=n), rng.normal(size=(50, d))


def compute_criterion(matrix, y, ridge):
    """Return the log of generalized cross-validation, plus 60 / n times the negative log likelihood."""
    n = len(y)
    residual_matrix = n * ridge * np.linalg.inv(matrix + n * ridge * np.eye(n))
    negative_log_likelihood = np.log(y @ residual_matrix @ y) - np.linalg.slogdet(residual_matrix)[1] / n
    return (
        np.log(np.mean((residual_matrix @ y) ** 2) / residual_matrix.trace() ** 2)
        + 60 / n * negative_log_likelihood
    )


@pytest.mark.parametrize("name", ["Gaussian", "Laplace", "Linear", "Delta"])
def test_fit_matches_cvxpy_across_radii(name):
    x, y, _ = make_data(40)
    x[25:] = x[:15]
    weights = np.random.default_rng(1).uniform(0.2, 2, 40)
    weights /= weights.sum()
    for radius in (1e-3, 0.1, 1, 3, 10, 1e3):
        f = pk.fit(x, y, kernel=getattr(K, name)(), radius=radius, weights=weights)
        expected = reference.solve_fit_with_cvxpy(reference.compute_gram(name, x), y, weights, radius)
        assert f.norm <= radius * (1 + 1e-6)
        assert_allclose(f(x), expected, atol=2e-4 * min(radius, 1))


def test_fit_returns_minimum_norm_solution_for_inactive_constraint():
    x, y, queries = make_data(3, d=5)
    f = pk.fit(x, y, kernel=K.Linear(), radius=1e6)
    theta = np.linalg.lstsq(x, y)[0]
    assert_allclose(f(queries), queries @ theta, atol=1e-5)
    assert_allclose([f.norm, f.ridge], [np.linalg.norm(theta), 0], rtol=1e-6)


def test_fit_handles_conflicting_duplicates_and_extreme_scales():
    def predict_at_zero(y, radius):
        return pk.fit([0, 0], y, kernel=K.Gaussian(), radius=radius)([0])[0]

    assert_allclose(
        [predict_at_zero([0, 2], 10), predict_at_zero([0, 2], 0.5), predict_at_zero([0, 2], 1e-30)],
        [1, 0.5, 1e-30],
        1e-6,
    )
    assert_allclose(
        [predict_at_zero([0, 2e20], 1e30), predict_at_zero([0, 0], 1), predict_at_zero([0, 0], "auto")],
        [1e20, 0, 0],
        1e-6,
    )


def test_fit_merges_duplicate_points():
    rng = np.random.default_rng(0)
    x = rng.integers(6, size=100_000)
    y = np.sin(x) + rng.normal(size=len(x))
    f = pk.fit(x, y, kernel=K.Delta(), radius=10)
    assert_allclose(f(np.arange(6)), np.bincount(x, y) / np.bincount(x), rtol=1e-5)
    assert len(f.function.points.high) == 6
    assert_allclose(pk.fit(x, y)(np.arange(6)), np.sin(np.arange(6)), atol=0.03)


@pytest.mark.parametrize("name", ["Gaussian", "Laplace"])
@pytest.mark.long
def test_fit_iterative_solution_matches_exact_for_multiple_targets(name):
    x, y, queries = make_data(700)
    targets, radii = np.c_[y, y**2, np.zeros(700)], np.array([0.5, 20, 1])
    solve = reference.make_ball_solver(reference.compute_gram(name, x))
    for scale in (0.03, 1, 100):
        f = pk.fit(x, targets, kernel=getattr(K, name)(), radius=scale * radii)
        coefficients = np.column_stack(
            [solve(*arguments) for arguments in zip(targets.T, scale * radii, strict=True)]
        )
        # 1e-3 is the default rtol, which applies to the RKHS norm and to the values at `x`.
        expected = reference.compute_gram(name, x) @ coefficients
        assert (
            abs(f(queries) - reference.compute_gram(name, queries, x) @ coefficients) <= 1e-3 * f.norm
        ).all()
        assert (np.linalg.norm(f(x) - expected, axis=0) <= 1e-3 * np.linalg.norm(expected, axis=0)).all()


def test_fit_treats_integer_weights_as_row_counts():
    x, y, queries = make_data(40)
    counts = np.arange(40) % 3
    weighted = pk.fit(x, y, radius=2, weights=counts)
    assert_allclose(
        weighted(queries), pk.fit(x.repeat(counts, 0), y.repeat(counts), radius=2)(queries), atol=1e-5
    )


@pytest.mark.parametrize("n", [40, 1100])
@pytest.mark.long
def test_fit_auto_radius_minimizes_criterion(n):
    x, y, queries = make_data(n)
    solver = pk.solvers.Krylov() if n > 1000 else None
    f, matrix = pk.fit(x, y, kernel=K.Matern32(), solver=solver), reference.compute_gram("Matern32", x)
    min_criterion = min(compute_criterion(matrix, y, ridge) for ridge in np.geomspace(1e-7, 1, 15))
    assert compute_criterion(matrix, y, float(f.ridge)) <= min_criterion + 2e-3 * (n > 1000) + 1e-6
    coefficients = reference.make_ball_solver(matrix)(y, float(f.radius))
    assert_allclose(f(queries), reference.compute_gram("Matern32", queries, x) @ coefficients, atol=1e-3)


def test_fit_auto_radius_does_not_overfit_small_samples():
    for seed in range(60):
        x, y, queries = make_data(30, d=1, noise=1, seed=seed)
        assert np.std(pk.fit(x, y)(queries.clip(-1, 1)) - compute_target(queries.clip(-1, 1))) < 1


def test_fit_auto_radius_recovers_high_frequency_signal():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 1100)
    f = pk.fit(x, np.sin(40 * x) + 0.2 * rng.normal(size=1100), solver=pk.solvers.Krylov())
    assert np.std(f(x) - np.sin(40 * x)) < 0.08


def test_fit_defaults_ignore_units_origins_and_constant_columns():
    x, y, queries = make_data(200)
    f = pk.fit(x, y)
    assert np.std(f(queries) - compute_target(queries)) < 0.2

    def make_frame(points):
        return pd.DataFrame({"time": 1.7e9 + 100 * points[:, 0], "dose": 1e-6 * points[:, 1], "site": 7})

    assert_allclose(
        pk.fit(make_frame(x), pd.Series(1e-3 * y))(make_frame(queries)), 1e-3 * f(queries), atol=1e-7
    )
    assert_allclose(pk.fit(x, y + 1e4)(queries) - 1e4, f(queries), atol=0.03)
    assert_allclose(pk.fit(x, y, kernel=f.kernel, radius=f.radius)(queries), f(queries), atol=1e-4)
    assert_allclose(pk.fit([1.0], [5.0])([1.0]), 5, rtol=1e-5)


def test_fit_with_rank_is_optimal_in_span_of_centers():
    x, y, queries = make_data(300)
    f = pk.fit(x, y, kernel=K.Laplace(), radius=2, rank=30)
    centers, all_points = f.function.points.sum_parts(), np.vstack([x, queries])
    cross_gram = reference.compute_gram("Laplace", all_points, centers)
    projected = cross_gram @ np.linalg.solve(reference.compute_gram("Laplace", centers), cross_gram.T)
    assert len(np.unique(centers, axis=0)) == 30
    assert_allclose(
        f(all_points), reference.solve_fit_with_cvxpy(projected, y, np.full(300, 1 / 300), 2), atol=2e-4
    )


def test_fit_with_rank_covers_small_clusters_and_handles_rank_deficiency():
    rng = np.random.default_rng(0)
    x = np.repeat(10.0 * np.arange(5), [280, 5, 5, 5, 5]) + 0.01 * rng.normal(size=300)
    f = pk.fit(np.c_[x, 0 * x], x.round(), kernel=K.Gaussian(), radius=100, rank=5)
    assert_allclose(f(np.c_[x, 0 * x]), x.round(), atol=0.1)
    rank_deficient_fit = pk.fit([0, 1, 2] * 10, [3, 1, 2] * 10, kernel=K.Gaussian(), radius=100, rank=10)
    assert_allclose(rank_deficient_fit([0, 1, 2]), [3, 1, 2], rtol=1e-5)


@pytest.mark.parametrize("radius", [3.0, "auto"])
def test_fit_with_rank_matches_ridge_regression_on_many_points(radius):
    x, y, queries = make_data(8000, d=4)
    f = pk.fit(x, y, kernel=K.Laplace(2.0), radius=radius, rank=128)
    centers = f.function.points.sum_parts()
    phi = np.linalg.inv(np.linalg.cholesky(reference.compute_gram("Laplace", centers, lengthscale=2))).T
    features, query_features = (reference.compute_gram("Laplace", z, centers, 2) @ phi for z in (x, queries))

    def solve_at_ridge(ridge):
        moments = features.T @ features
        inverse = np.linalg.inv(moments + 8000 * ridge * np.eye(128))
        theta = inverse @ features.T @ y
        return theta, np.mean((y - features @ theta) ** 2) / (1 - np.trace(inverse @ moments) / 8000) ** 2

    theta, score = solve_at_ridge(float(f.ridge))
    assert_allclose(f(queries), query_features @ theta, atol=5e-3)
    assert_allclose(f.radius, np.linalg.norm(theta), rtol=2e-3)
    assert (
        radius != "auto"
        or score < min(solve_at_ridge(ridge)[1] for ridge in np.geomspace(1e-8, 1e-2, 13)) * 1.001
    )


@pytest.mark.long
def test_fit_reports_non_convergence():
    (x, y, _), solver = make_data(200), pk.solvers.Krylov()
    with pytest.raises(pk.ConvergenceError, match="rtol"):
        pk.fit(x, y, kernel=K.Matern32(), solver=solver, rtol=1e-18)
    assert not pk.fit(x, y, kernel=K.Matern32(), solver=solver, rtol=1e-18, throw=False).converged


def test_fit_sweep_over_radii_compiles_once():
    x, y, _ = make_data(40)

    class UncompiledKernel(K.Laplace):
        """No other test has compiled code for this class."""

    def check_norm(setting):
        radius, lengthscale = setting
        assert_allclose(
            pk.fit(x, y, kernel=UncompiledKernel(lengthscale), radius=radius).norm, radius, rtol=1e-5
        )

    assert_compiles_once(check_norm, [(0.5, 1.0), (5, 2), (np.float32(2), jnp.array(0.5))])


@pytest.mark.parametrize("name", ["Spectral", "Krylov", "Preconditioned", "GradientDescent"])
@pytest.mark.parametrize("radius", [3.0, pytest.param("auto", marks=pytest.mark.long)])
def test_fit_with_each_solver_matches_the_exact_solution(name, radius):
    (x, y, queries), solver = make_data(120), getattr(pk.solvers, name)()
    f = pk.fit(x, y, kernel=K.Matern32(), radius=radius, solver=solver)
    matrix = reference.compute_gram("Matern32", x)
    expected = reference.make_ball_solver(matrix)(y, float(f.radius))
    assert_allclose(f(queries), reference.compute_gram("Matern32", queries, x) @ expected, atol=1e-3 * f.norm)
    assert f.stats.solver == name and (f.stats.step_count > 0) == (name != "Spectral")
    if radius == "auto":
        min_criterion = min(compute_criterion(matrix, y, ridge) for ridge in np.geomspace(1e-7, 1, 15))
        # Iterative solvers estimate the degrees of freedom from three probes.
        assert compute_criterion(matrix, y, float(f.ridge)) <= min_criterion + 0.05


def test_fit_raises_for_invalid_or_unconverged_solver():
    x, y, _ = make_data(120)
    with pytest.raises(ValueError, match="only one of rank and solver"):
        pk.fit(x, y, rank=10, solver=pk.solvers.Krylov())
    with pytest.raises(TypeError, match="solver must be None or a solver"):
        pk.fit(x, y, solver="krylov")
    with pytest.raises(pk.ConvergenceError, match=r"in 2 steps.*max_steps"):
        pk.fit(x, y, kernel=K.Matern32(), radius=3, solver=pk.solvers.Krylov(2))


def test_fit_under_jit_matches_eager():
    x, y, queries = make_data(40)

    @jax.jit
    def fit_both_radii(x, y, radius):
        return pk.fit(x, y, radius=radius), pk.fit(x, y)

    for radius in (0.5, 5.0):
        fixed_radius_fit, auto_radius_fit = fit_both_radii(x, y, radius)
        assert_allclose(fixed_radius_fit(queries), pk.fit(x, y, radius=radius)(queries), atol=1e-4)
    assert_allclose(auto_radius_fit(queries), pk.fit(x, y)(queries), atol=1e-3)
    assert np.isnan(fit_both_radii(x, y, -1.0)[0](queries)).all()


@pytest.mark.parametrize(
    "n, radius, rank", [(30, 2.0, None), (30, 1e3, None), (30, None, None), (520, 3.0, None), (30, None, 12)]
)
@pytest.mark.long
def test_fit_gradients_match_finite_differences(n, radius, rank, x64):
    x, y, queries = make_data(n)
    rng = np.random.default_rng(1)
    params = {"x": x, "y": y, "weights": rng.uniform(0.5, 1, n), "scale": 1.3, "radius": radius or 1.0}
    direction = jax.tree.map(lambda leaf: rng.normal(size=np.shape(leaf)), params)

    def compute_loss(t):
        perturbed = jax.tree.map(lambda a, b: a + t * b, params, direction)
        options = {
            "radius": perturbed["radius"] if radius else "auto",
            "weights": perturbed["weights"],
            "rank": rank,
        }
        f = pk.fit(
            perturbed["x"], perturbed["y"], kernel=K.Matern32(perturbed["scale"]), rtol=1e-10, **options
        )
        return (f(queries) ** 2).mean() + f.norm / 100

    assert_allclose(
        jax.jit(jax.grad(compute_loss))(0.0), (compute_loss(1e-6) - compute_loss(-1e-6)) / 2e-6, rtol=1e-4
    )


def test_fit_gradient_matches_least_squares_for_singular_gram():
    x, y, queries = make_data(20)

    def compute_loss(t):
        return pk.fit(x + t * x**2, y, kernel=K.Linear(), radius=100.0)(queries).sum()

    def compute_expected_loss(t):
        design_matrix = x + t * x**2
        return (queries @ jnp.linalg.solve(design_matrix.T @ design_matrix, design_matrix.T @ y)).sum()

    assert_allclose(jax.jit(jax.grad(compute_loss))(0.1), jax.grad(compute_expected_loss)(0.1), rtol=1e-3)


def test_fit_hessian_matches_closed_form():
    # With a delta kernel, equal weights and an active constraint, the fit is `y` scaled to `radius`.
    def compute_loss(y):
        return pk.fit([0, 1, 2], y, kernel=K.Delta(), radius=0.5)([0])[0]

    y = jnp.array([1.0, 2.0, -1.0])
    expected = jax.hessian(lambda y: 0.5 * y[0] / jnp.linalg.norm(y))(y)
    assert_allclose(jax.jit(jax.hessian(compute_loss))(y), expected, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("name", ["Krylov", "Preconditioned"])
def test_fit_cross_validates_iteratively_when_steps_cannot_span_the_points(name):
    x, y, queries = make_data(600)
    expected = pk.fit(x, y, kernel=K.Laplace(), solver=pk.solvers.Spectral())
    actual = pk.fit(x, y, kernel=K.Laplace(), solver=getattr(pk.solvers, name)())
    assert_allclose(actual.radius, expected.radius, rtol=0.1)
    assert_allclose(actual(queries), expected(queries), atol=0.1)


@pytest.mark.parametrize("row_count", [300, 3500])
def test_fit_with_rank_ignores_row_order(row_count):
    rng = np.random.default_rng(0)
    x, order = rng.normal(size=(row_count, 2)), rng.permutation(row_count)
    options = {"kernel": K.Laplace(), "radius": 2, "rank": 30}
    expected, actual = (pk.fit(rows, np.sin(3 * rows[:, 0]), **options)(x[:20]) for rows in (x, x[order]))
    assert_allclose(expected, actual, atol=1e-5)
