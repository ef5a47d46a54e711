"""Tiled Gram products and Gram operators."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.kernels import tiles
from pkjax._src.kernels.operators import StreamedGram, build_gram_operator
from pkjax._src.kernels.tiles import count_exact_roundings, multiply_exactly

pytestmark = pytest.mark.default_xla_settings
KERNEL = K.Laplace()


def test_tiles_past_the_row_count_are_skipped():
    """A NaN in a tile that was evaluated would propagate to the result."""
    x = np.random.default_rng(3072).normal(size=(3072, 6))
    v = np.sin(x.sum(1))
    x[2816:], v[2600:] = np.nan, 0
    expected = reference.compute_gram("Laplace", x[:2600]) @ v[:2600]
    x = jnp.asarray(x)
    v = jnp.asarray(v[None])
    row_count = np.int32(2600)
    assert_allclose(
        jax.jit(tiles.multiply_symmetric_gram)(KERNEL, x, v, row_count)[0, :2600], expected, atol=1e-3
    )
    x = jnp.nan_to_num(x).at[2048:].set(jnp.nan)
    row_counts = (np.int32(9), np.int32(2048))
    expected = reference.compute_gram("Laplace", x[:9], x[:2048]) @ v[0, :2048]
    assert_allclose(
        jax.jit(tiles.multiply_gram)(KERNEL, x[:9], x, v.at[:, 2048:].set(0), row_counts)[0],
        expected,
        atol=1e-3,
    )


def test_gram_product_memory_is_linear_under_vmap_over_rows():
    def multiply_rows(points, vector):
        return jax.vmap(lambda row: pk.gram_product(KERNEL, row[None], points, vector))(points)

    def get_scratch_bytes(row_count):
        shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((row_count, 3), (row_count,))]
        return jax.jit(multiply_rows).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert get_scratch_bytes(400_000) < 11 * get_scratch_bytes(40_000) < 11 * 4 * 40_000**2 / 10


def test_multiply_exactly_satisfies_its_error_bound(x64):
    x, v = np.random.default_rng(0).uniform(size=(3000, 1)), np.full((1, 3000), 1 / 3000)
    kernel = 3 * pk.kernels.Gaussian()
    actual = multiply_exactly(
        tiles.multiply_symmetric_gram, kernel, jnp.asarray(x), jnp.full(3000, 3**0.5), jnp.asarray(v)
    )[0]
    expected = [math.fsum(row * v[0]) for row in np.asarray(pk.gram(kernel, x[:50], x))]
    assert_allclose(actual[:50], expected, rtol=0, atol=3 * count_exact_roundings(3000) * 2.0**-53)


def test_gram_operators_match_dense():
    x = jnp.asarray(np.random.default_rng(0).normal(size=(1400, 2)))
    laplace = pk.kernels.Laplace()
    operators = [("Laplace", build_gram_operator(laplace, x)), ("Laplace", StreamedGram(laplace, x))]
    for name, operator in [*operators, ("Linear", build_gram_operator(pk.kernels.Linear(), x))]:
        dense = reference.compute_gram(name, x)
        assert_allclose(operator.compute_dense(), dense, atol=1e-5)
        assert_allclose(operator(x.T), np.asarray(x.T) @ dense, atol=3e-3)
        assert_allclose(operator.compute_rows(jnp.array([0, 700, 1399])), dense[[0, 700, 1399]], atol=1e-5)
