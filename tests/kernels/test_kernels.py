"""Built-in and user-defined kernels against their formulas."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import zeta
from support import reference

import pkjax as pk
from pkjax import kernels as K

pytestmark = pytest.mark.no_xla_optimizations


def scale_point(scale, point):
    return scale * point


RADIAL_KERNEL_NAMES = ["Gaussian", "Laplace", "Matern32", "Matern52"]
GAUSSIAN_AT_UNIT_DISTANCE = np.exp(-0.5)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 3))
Y = RNG.normal(size=(17, 3))


def test_features_kernel_can_be_pickled_after_binding():
    restored = pickle.loads(pickle.dumps(K.Features(scale_point, 2.0).bind(1)))
    assert restored.apply is scale_point and restored.params == 2


@pytest.mark.parametrize("name", RADIAL_KERNEL_NAMES)
@pytest.mark.parametrize("lengthscale", [0.7, np.array([0.5, 1.0, 2.0])])
def test_radial_kernels_match_their_formulas(name, lengthscale):
    kernel, expected = getattr(K, name)(lengthscale), reference.compute_gram(name, X, Y, lengthscale)
    assert_allclose(pk.gram(kernel, X, Y), expected, atol=1e-6)
    assert_allclose(kernel(X[1], Y[2]), expected[1, 2], atol=1e-6)


@pytest.mark.parametrize("width", [13, 70])
@pytest.mark.parametrize("name", ["Gaussian", "Laplace"])
def test_radial_kernels_resolve_close_pairs_in_high_dimensions(name, width):
    x = (np.random.default_rng(1).normal(size=(40, width)) + 50).astype(np.float32)
    for y in (x[::-1] + np.float32(0.7), x + np.float32(1e-3), x):
        assert_allclose(
            pk.gram(getattr(K, name)(3.0), x, y), reference.compute_gram(name, x, y, 3.0), atol=3e-6
        )


def test_ntk_matches_its_formula_and_is_one_on_the_sphere():
    x_norm, y_norm = np.linalg.norm(X, axis=1)[:, None], np.linalg.norm(Y, axis=1)
    t = X @ Y.T / x_norm / y_norm
    expected = x_norm * y_norm * (2 * t * (np.pi - np.arccos(t)) + np.sqrt(1 - t**2)) / (2 * np.pi)
    assert_allclose(pk.gram(K.NTK(), X, Y), expected, atol=3e-6)
    assert_allclose(np.diag(pk.gram(K.NTK(), X / x_norm)), 1, atol=1e-6)
    edge_cases = jnp.array([[0.0, 0], [1, 0], [-1, 0]])
    assert_allclose(pk.gram(K.NTK(), edge_cases), np.diag([0, 1, 1]), atol=1e-7)
    assert np.isfinite(jax.grad(lambda z: pk.gram(K.NTK(), z).sum())(edge_cases)).all()


@pytest.mark.parametrize(("enable_x64", "tolerance"), [(False, 2e-6), (True, 1e-13)])
def test_power_law_matches_closed_forms(enable_x64, tolerance):
    x = np.array([0, 2**-20, 0.125, 0.5, 0.75, 3.25, -0.125])
    t, j = x % 1, np.arange(1, 300_000)
    cases = {2: 6 * t**2 - 6 * t + 1, 4: 1 - 30 * t**2 * (1 - t) ** 2, 90: np.cos(2 * np.pi * t)}
    cases[5] = (np.cos(2 * np.pi * np.outer(t, j)) * j**-5.0).sum(1) / zeta(5)
    with jax.enable_x64(enable_x64):
        for alpha, expected in cases.items():
            assert_allclose(pk.gram(K.PowerLaw(alpha), x, [0.0])[:, 0], expected, atol=tolerance, rtol=0)
        # At half a period the series alternates.
        assert_allclose(K.PowerLaw(1.1)(0.5, 0.0), 2**-0.1 - 1, atol=tolerance)
        gradient = jax.grad(lambda alpha: K.PowerLaw(alpha)(0.5, 0.0))(3.0)
        assert_allclose(gradient, -np.log(2) / 4, rtol=1e-4)
        assert_allclose(K.PowerLaw(2)([0.125, 0.5], [0, 0]), cases[2][2] * cases[2][3], atol=tolerance)


def test_power_law_is_positive_semidefinite_across_periods(x64):
    assert np.linalg.eigvalsh(pk.gram(K.PowerLaw(1.2), np.linspace(0, 3, 31))).min() > -1e-13


def test_power_law_second_derivative_at_zero_matches_closed_form():
    curvature = jax.grad(jax.grad(lambda x: K.PowerLaw(6.0)(x, 0.0)))(0.0)
    assert_allclose(curvature, -4 * np.pi**2 * zeta(4) / zeta(6), rtol=1e-4)


def test_chebyshev_sums_its_weighted_polynomials():
    normalized_points = np.random.default_rng(0).uniform(-1, 1, (5, 2))
    orders = np.array([(i, j) for i in range(4) for j in range(4 - i)])
    features = np.cos(orders * np.arccos(normalized_points)[:, None]).prod(2) * (1 + orders.sum(1)) ** -2.5
    kernel = pk.kernels.Chebyshev(pk.Box([0, -3], [2, 3]), 3)
    assert_allclose(pk.gram(kernel, normalized_points * [1, 3] + [1, 0]), features @ features.T, atol=1e-6)


def test_kernel_sums_products_and_multiples_match_dense():
    gaussian, linear = reference.compute_gram("Gaussian", X, Y), X @ Y.T
    kernel = np.float64(0.5) * K.Gaussian() + K.Linear() * K.Gaussian() * 2
    assert_allclose(pk.gram(kernel, X, Y), gaussian / 2 + 2 * linear * gaussian, atol=1e-5)
    assert_allclose(pk.gram_product(K.Linear() + 3 * K.Linear(), X, Y, Y), 4 * linear @ Y, atol=1e-4)


def test_state_action_splits_the_columns():
    z = np.column_stack([X, np.arange(20) % 3])
    states = reference.compute_gram("Laplace", X)
    assert_allclose(pk.gram(K.StateAction(K.Laplace()), z), states * (z[:, 3:] == z[:, 3]), atol=1e-6)
    expected = reference.compute_gram("Laplace", z[:, :2]) * reference.compute_gram("Gaussian", z[:, 2:])
    assert_allclose(pk.gram(K.StateAction(K.Laplace(), K.Gaussian(), 2), z), expected, atol=1e-6)


def test_features_accepts_a_flax_network(key):
    network = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(4)])
    params = network.init(key, X[0])
    phi = np.asarray(network.apply(params, X))
    assert_allclose(pk.gram(K.Features(network.apply, params), X), phi @ phi.T, atol=1e-5)
    compute_actual = jax.grad(
        lambda params: pk.gram_product(K.Features(network.apply, params), X, X, np.ones(20)).sum()
    )
    compute_expected = jax.grad(lambda params: (network.apply(params, X).sum(0) ** 2).sum())
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=1e-3), compute_actual(params), compute_expected(params)
    )


def test_gram_accepts_a_function_or_a_kernel_subclass():
    class Cauchy(K.Kernel):
        scale: float

        def __call__(self, x, y):
            return 1 / (1 + ((x - y) ** 2).sum() / self.scale)

    squared_distances, scale = ((X[:, None] - Y) ** 2).sum(-1), 2.0

    def evaluate_cauchy(x, y):
        return 1 / (1 + ((x - y) ** 2).sum() / scale)

    assert_allclose(pk.gram(Cauchy(2.0), X, Y), 1 / (1 + squared_distances / 2), atol=1e-6)
    assert_allclose(
        pk.gram(K.Function(evaluate_cauchy) + Cauchy(2.0), X, Y), 2 / (1 + squared_distances / 2), atol=1e-6
    )
    assert_allclose(pk.gram(evaluate_cauchy, X, Y), 1 / (1 + squared_distances / 2), atol=1e-6)
    # Compiled code must not keep the previous value of a captured variable.
    scale = 5.0
    assert_allclose(pk.gram(evaluate_cauchy, X, Y), 1 / (1 + squared_distances / 5), atol=1e-6)


def test_radial_kernels_have_correct_derivatives_at_zero_distance():
    gradient = jax.grad(lambda lengthscale: pk.gram(K.Matern32(lengthscale), [0, 0, 1]).sum())(1.0)
    assert_allclose(gradient, 2.12305, rtol=1e-5)
    for name, curvature in [("Gaussian", -1), ("Matern32", -3), ("Matern52", -5 / 3)]:
        second_derivative = jax.grad(jax.grad(lambda x, name=name: getattr(K, name)()(x, 0.0)))
        assert_allclose([second_derivative(0.0), second_derivative(1e-6)], curvature, rtol=1e-4)
    assert np.isfinite(jax.grad(lambda x: pk.gram(K.Laplace(), x).sum())(jnp.zeros(3))).all()


def test_gram_resolves_float32_points_far_from_the_origin():
    x = np.array([1e4, 1e4 + 1, -1e4, -1e4 - 1], np.float32)
    for compute_gram in (pk.gram, jax.jit(pk.gram)):
        assert_allclose(
            np.diag(compute_gram(K.Gaussian(), x), 1),
            [GAUSSIAN_AT_UNIT_DISTANCE, 0, GAUSSIAN_AT_UNIT_DISTANCE],
            atol=1e-6,
        )


def test_gram_preserves_timestamp_precision():
    x = 1.7e9 + np.array([0.0, 1.0, 3e7])
    assert_allclose(pk.gram(K.Gaussian(), x)[0, 1], GAUSSIAN_AT_UNIT_DISTANCE, rtol=1e-6)
    assert_allclose(pk.gram(K.Delta(), x.astype(np.int64)), np.eye(3))
    assert_allclose(pk.gram_product(K.Gaussian(), x, x, [0, 1, 0])[0], GAUSSIAN_AT_UNIT_DISTANCE, rtol=1e-6)
    value_and_grad = jax.jit(
        jax.value_and_grad(lambda lengthscale: pk.gram(K.Gaussian(lengthscale), x)[0, 1])
    )
    assert_allclose(value_and_grad(1.0), GAUSSIAN_AT_UNIT_DISTANCE, rtol=1e-6)


def test_gram_accepts_each_array_type():
    integers = np.arange(8).reshape(4, 2)
    expected = reference.compute_gram("Laplace", integers)
    frames = pd.DataFrame(integers), pd.DataFrame(integers).astype({0: "Int64", 1: float})
    for x in (
        integers,
        integers.tolist(),
        integers.astype(np.uint8),
        jnp.asarray(integers, jnp.bfloat16),
        *frames,
    ):
        assert_allclose(pk.gram(K.Laplace(), x), expected, atol=1e-6)
    assert_allclose(
        pk.gram(K.Laplace(), pd.Series([0, 2])), reference.compute_gram("Laplace", [0, 2]), atol=1e-6
    )


def test_gram_distinguishes_jitted_kernels_by_their_constants():
    def make_kernel(lengthscale):
        scales = jnp.full(3, lengthscale)
        return jax.jit(lambda x, y: jnp.exp(-(((x - y) / scales) ** 2).sum() / 2))

    for lengthscale in (1.0, 5.0):
        assert_allclose(
            pk.gram(make_kernel(lengthscale), X, Y),
            reference.compute_gram("Gaussian", X, Y, lengthscale),
            atol=1e-6,
        )


def test_linear_subclass_does_not_inherit_feature_map():
    class SquaredLinear(K.Linear):
        def __call__(self, x, y):
            return (x @ y) ** 2

    assert_allclose(pk.gram_product(SquaredLinear(), X, Y, np.ones(17)), ((X @ Y.T) ** 2).sum(1), rtol=1e-5)
