"""`gram_product` and `mmd` against dense computations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference

import pkjax as pk
from pkjax import kernels as K

pytestmark = pytest.mark.no_xla_optimizations


@pytest.mark.parametrize(("n", "m", "d"), [(1, 5, 2), (1280, 1280, 3), (1281, 2700, 3), (2900, 1300, 20)])
def test_gram_product_matches_dense_across_tile_boundaries(n, m, d):
    rng = np.random.default_rng(n)
    x, y, v = rng.normal(size=(n, d)) / d**0.5, rng.normal(size=(m, d)) / d**0.5, rng.normal(size=(m, 2))
    assert_allclose(
        pk.gram_product(K.Laplace(), x, y, v), reference.compute_gram("Laplace", x, y) @ v, atol=1e-4
    )
    symmetric_product = pk.gram_product(K.Laplace(), y, y, v[:, 0])
    assert_allclose(symmetric_product, reference.compute_gram("Laplace", y) @ v[:, 0], atol=1e-4)


@pytest.mark.parametrize("symmetric", [False, True])
def test_gram_product_gradients_match_dense_autodiff(symmetric, x64):
    rng = np.random.default_rng(0)
    x, y, v = rng.normal(size=(1500, 2)), rng.normal(size=(1500, 2)), rng.normal(size=1500)

    def compute_tiled_loss(lengthscale, x, y, v):
        return (pk.gram_product(K.Gaussian(lengthscale), x, x if symmetric else y, v) ** 2).sum()

    def compute_dense_loss(lengthscale, x, y, v):
        differences = (x[:, None] - (x if symmetric else y)) / lengthscale
        return ((jnp.exp(-(differences**2).sum(-1) / 2) @ v) ** 2).sum()

    gradients = (
        jax.jit(jax.grad(f, (0, 1, 2, 3)))(np.array([0.5, 2.0]), x, y, v)
        for f in (compute_tiled_loss, compute_dense_loss)
    )
    for actual, expected in zip(*gradients, strict=True):
        assert_allclose(actual, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("symmetric", [False, True])
def test_gram_product_gradient_memory_is_linear(symmetric):
    def sum_product(lengthscale, x, y, v):
        return pk.gram_product(K.Laplace(lengthscale), x, x if symmetric else y, v).sum()

    def get_scratch_bytes(n):
        shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((), (n, 2), (n, 2), (n,))]
        return (
            jax.jit(jax.grad(sum_product, (0, 1, 2, 3)))
            .lower(*shapes)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert get_scratch_bytes(4_000_000) < 11 * get_scratch_bytes(400_000)


def test_mmd_value_and_gradient_match_formula():
    rng = np.random.default_rng(0)
    p, q = pk.Measure(rng.normal(size=(9, 2)), rng.uniform(size=9)), pk.Measure(rng.normal(size=(7, 2)))

    def compute_expected(lengthscale):
        gram, p_weights, q_weights = reference.merge_supports("Gaussian", p, q, lengthscale)
        return np.sqrt((p_weights - q_weights) @ gram @ (p_weights - q_weights))

    assert_allclose(pk.mmd(p, q, kernel=K.Gaussian()), compute_expected(1), rtol=1e-6)
    value_and_grad = jax.jit(
        jax.value_and_grad(lambda lengthscale: pk.mmd(p, q, kernel=K.Gaussian(lengthscale)))
    )
    assert_allclose(
        value_and_grad(1.0),
        [compute_expected(1), (compute_expected(1 + 1e-6) - compute_expected(1 - 1e-6)) / 2e-6],
        rtol=1e-5,
    )


def test_mmd_of_a_permutation_is_zero_with_finite_gradient():
    x = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32)
    value, gradient = jax.value_and_grad(lambda y: pk.mmd(pk.Measure(x), pk.Measure(y), kernel=K.Gaussian()))(
        x[::-1]
    )
    assert value < 1e-7
    assert np.isfinite(gradient).all()


def test_mmd_with_negative_distance_kernel_is_energy_distance():
    assert_allclose(
        pk.mmd(pk.Measure([0]), pk.Measure([2]), kernel=lambda x, y: -abs(x - y).sum()), 2, rtol=1e-6
    )
