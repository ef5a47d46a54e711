"""`worst_case` over boxes, spheres, parametric families and bounded density ratios."""

import itertools

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from support import reference

import pkjax as pk
from benchmarks import simulated
from pkjax import kernels as K
from pkjax.families import DensityRatio, Parametric, Points, Union

UNIT_BOXES = {1: pk.Box(0, 1), 2: pk.Box([0, 0], [1, 1])}


def make_measure_with_gaps(seed, dim, point_count):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-0.05, 1.05, (20 * point_count, dim))
    gap_centers = rng.uniform(0.1, 0.9, (3, 1, dim))
    x = x[(np.linalg.norm(x - gap_centers, axis=2) > rng.uniform(0.03, 0.09, (3, 1)) * dim).all(0)]
    return pk.Measure(x[:point_count], rng.uniform(0.5, 1, point_count))


def make_unit_grid(dim):
    coordinates = np.linspace(0, 1, {1: 5001, 2: 201}[dim])
    return np.stack(np.meshgrid(*[coordinates] * dim), -1).reshape(-1, dim)


@pytest.mark.parametrize(
    "dim, point_count, kernel_name", [(1, 40, "Gaussian"), (2, 150, "Laplace"), (2, 150, "Matern52")]
)
@pytest.mark.long
def test_worst_case_over_box_attains_grid_maximum(dim, point_count, kernel_name):
    for seed, (lengthscale, eps) in enumerate(itertools.product([0.05, 0.25], [0.003, 0.03])):
        nu = make_measure_with_gaps(seed, dim, point_count)
        kernel = getattr(K, kernel_name)(lengthscale)
        result = pk.worst_case(UNIT_BOXES[dim], nu, kernel=kernel, eps=eps, key=jax.random.key(seed))
        expected = simulated.compute_point_responses(
            reference.make_gram_function(kernel_name, lengthscale), nu, make_unit_grid(dim), eps
        ).max()
        assert (
            0.995 * expected <= result.lower <= result.upper
            and expected <= result.upper * 1.0001
            and result.upper <= 1.1 * expected
        )
        assert (
            0 <= result.rho.points.min() <= result.rho.points.max() <= 1
            and (np.diff(result.history) >= 0).all()
        )
        assert_allclose(
            result.value, reference.compute_response(kernel_name, result.rho, nu, eps, lengthscale), rtol=1e-3
        )


@pytest.mark.parametrize("optimizer", [optax.sgd(0.05, momentum=0.5), optax.lbfgs()], ids=["sgd", "lbfgs"])
@pytest.mark.long
def test_worst_case_over_sphere_accepts_optimizer_and_reports_progress(optimizer, key, capsys):
    angles = np.linspace(0.9, 2 * np.pi, 25)
    grid_angles = np.linspace(0, 2 * np.pi, 4000)
    nu = pk.Measure(np.c_[np.cos(angles), np.sin(angles)])
    options = {"optimizer": optimizer, "starts": 4, "iterations": 30, "progress": True}
    result = pk.worst_case(pk.Sphere(2), nu, kernel=K.Laplace(), eps=0.05, key=key, **options)
    responses = simulated.compute_point_responses(
        reference.make_gram_function("Laplace"), nu, np.c_[np.cos(grid_angles), np.sin(grid_angles)], 0.05
    )
    assert 0.999 * responses.max() <= result.lower <= result.upper and len(result.history) == 30
    assert_allclose(result.rho.points, [[np.cos(0.45), np.sin(0.45)]], atol=0.02)
    assert "searching" in capsys.readouterr().err


def test_worst_case_finds_parametric_member_of_union(key):
    nu = make_measure_with_gaps(0, 1, 40)
    offsets = np.linspace(-0.02, 0.02, 5)
    family = Parametric(
        lambda params: pk.Measure(jax.nn.sigmoid(params["logit"] / 100) + offsets),
        lambda key: {"logit": 100 * jax.random.normal(key)},
    )
    result = pk.worst_case(
        Union([Points(nu.points[:3]), family]), nu, kernel=K.Laplace(0.1), eps=0.02, key=key
    )
    responses = [
        reference.compute_response("Laplace", pk.Measure(center + offsets), nu, 0.02, 0.1)
        for center in np.linspace(0, 1, 101)
    ]
    assert 0.995 * max(responses) <= result.lower <= result.upper <= 1.001 and result.part == 1
    assert_allclose(
        result.rho.points[:, 0], jax.nn.sigmoid(result.params["logit"] / 100) + offsets, atol=1e-6
    )


def test_worst_case_over_density_ratio_matches_closed_form(key):
    nu = pk.Measure(np.arange(16))
    eps = np.array([0.05, 0.2, 0.4])
    for bound in (1, 2.5, 4):
        result = pk.worst_case(DensityRatio(nu, bound), nu, kernel=K.Delta(), eps=eps, key=key)
        expected = bound * np.minimum(eps, 0.25)
        assert_allclose([result.lower, result.value], [expected, expected], rtol=1e-4)
        assert (expected <= result.upper).all() and (result.upper <= 1.01 * expected).all()


@pytest.mark.parametrize("p", [1.3, 2, np.inf])
@pytest.mark.long
def test_worst_case_over_density_ratio_satisfies_proposition_2_and_brackets_grid(p, key):
    nu = pk.Measure([0.0, 0.6, 2.0], [6, 3, 1])
    n = np.array([4, 100, 10_000])
    probabilities = np.linspace(0, 1, 61)
    members = np.array(
        [(a, b, 1 - a - b) for a in probabilities for b in probabilities if a + b < 1 + 1e-9]
    ).clip(0)

    def compute_ratio_norm(weights):
        ratios = weights / nu.weights
        return ratios.max(-1) if np.isinf(p) else (ratios**p @ nu.weights) ** (1 / p)

    sweep = pk.worst_case(DensityRatio(nu, 1.5, p), nu, kernel=K.Laplace(), eps=n**-0.5, key=key)
    # The proposition holds without its factor 2.
    assert (sweep.upper <= 1.002 * 1.5 * n ** (1 / min(p, 2) - 1)).all()
    for result in sweep:
        gram = reference.compute_gram("Laplace", nu.points)
        expected = reference.compute_max_response(
            gram, members[compute_ratio_norm(members) <= 1.5], nu.weights, float(result.eps)
        )
        assert (
            expected <= result.lower * 1.0001 <= result.upper * 1.0002
            and compute_ratio_norm(np.asarray(result.rho.weights)) <= 1.5 + 1e-5
        )
        assert_allclose(result.rho.weights.sum(), 1, rtol=1e-6)


def test_worst_case_gradients_in_nu_kernel_and_box_match_finite_differences(key):
    points = np.array([0.05, 0.2, 0.3, 0.5])
    weights = np.array([1.0, 2.0, 1.0, 3.0])

    def compute_actual(x):
        nu = pk.Measure(x[:4], x[4:8])
        kernel = K.Gaussian(x[8])
        return pk.worst_case(pk.Box(0, x[9]), nu, kernel=kernel, eps=0.05, key=key).value

    def compute_expected(x):
        return reference.compute_response(
            "Gaussian", pk.Measure([x[9]]), pk.Measure(x[:4], x[4:8]), 0.05, x[8]
        )

    x = np.r_[points, weights, 0.3, 0.7]
    expected = [(compute_expected(x + h) - compute_expected(x - h)) / 2e-4 for h in 1e-4 * np.eye(10)]
    assert_allclose(jax.jit(jax.grad(compute_actual))(x), expected, rtol=3e-3, atol=2e-4)
