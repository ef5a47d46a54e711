"""Unrolling of reductions in traced user functions."""

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import pkjax as pk

pytestmark = pytest.mark.default_xla_settings


@pytest.mark.parametrize("width", [1, 5, 40])
def test_unrolled_reductions_preserve_values_and_tangents(width):
    def evaluate_kernel(scales, x, y):
        difference = (x - y) / scales
        total = (
            jnp.exp(-difference @ difference)
            + 1 / (1 + jnp.linalg.norm(difference + 1e-3))
            + jax.nn.softplus(difference).mean()
        )
        total += ((x == y) @ (x == y)) + (difference**2 / (1 + x[:1] ** 2 + y[:1] ** 2)).sum()
        return total + jnp.prod(jnp.cos(difference)) + jnp.all(x == y) + jnp.where(x < y, x, y).sum() + x @ y

    x = jax.random.normal(jax.random.key(0), (7, width))

    def compute_actual(scales):
        return pk.gram(lambda a, b: evaluate_kernel(scales, a, b), x)

    def compute_expected(scales):
        return jax.vmap(lambda a: jax.vmap(lambda b: evaluate_kernel(scales, a, b))(x))(x)

    scales = jnp.linspace(2, 3, width)
    assert_allclose(
        *(jax.jit(lambda s, f=f: jax.jvp(f, (s,), (s,)))(scales) for f in (compute_actual, compute_expected)),
        atol=1e-4,
    )
