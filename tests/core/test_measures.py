"""Construction, normalization and sampling of `Measure`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pkjax as pk
from pkjax import kernels as K

pytestmark = pytest.mark.no_xla_optimizations


def test_measure_normalizes_weights_copies_points_and_samples(key):
    points = np.array([0.0, 1.0, 2.0])
    measure = pk.Measure(points, [[6], [0], [2]])
    points[0] = 9
    assert_allclose(measure.weights, [0.75, 0, 0.25])
    assert_allclose(
        np.bincount(measure.sample(key, 4000)[:, 0].astype(int)) / 4000, measure.weights, atol=0.02
    )
    assert_allclose(pk.Measure(points, [1, -2, 0], normalize=False).weights, [1, -2, 0])


@pytest.mark.parametrize("points", [np.array([0, 1]) + 2**60, [2**60, 2**60 + 1], [0.5, 2**70 + 1]])
def test_measure_refuses_integers_that_float64_rounds(points):
    with pytest.raises(ValueError, match=r"points holds integers above 2\*\*53.*index \[1\]"):
        pk.Measure(points)


def test_measure_accepts_large_integers_that_float64_represents():
    nanoseconds = (1_700_000_000 + np.arange(3)) * 10**9
    assert_array_equal(pk.Measure(nanoseconds).points[:, 0].astype(np.int64), nanoseconds)


def test_measure_normalizes_weights_whose_sum_overflows():
    assert_allclose(pk.Measure([0, 1], [1.5e308, 0.5e308]).weights, [0.75, 0.25])
    value_and_grad = jax.jit(
        jax.value_and_grad(lambda log_weights: pk.Measure([0, 1], jnp.exp(log_weights)).weights[0])
    )
    for log_weight in -60.0, 60.0:
        value, gradient = value_and_grad(jnp.full(2, log_weight))
        assert_allclose([value, *gradient], [0.5, 0.25, -0.25], rtol=1e-5)
    assert_allclose(value_and_grad(jnp.full(2, 88.5))[0], 0.5)


def test_measure_sample_accepts_a_legacy_key():
    measure = pk.Measure(np.random.default_rng(0).normal(size=(12, 2)) * [1, 3])
    assert_array_equal(measure.sample(jax.random.PRNGKey(3), 9), measure.sample(jax.random.key(3), 9))


@pytest.mark.parametrize("update", [[0.1, 0.1], [0.75, -0.75]])
def test_measure_is_refused_after_an_update_denormalizes_it(update):
    def compute_mmd(p):
        return pk.mmd(p, pk.Measure([0.0]), kernel=K.Delta())

    def apply_update(measure):
        updates = jax.tree.structure(measure).unflatten([np.zeros((2, 1)), np.array(update)])
        return optax.apply_updates(measure, updates)

    rho = apply_update(pk.Measure([0.0, 1.0]))
    with pytest.raises(ValueError, match="rho must be a probability measure"):
        pk.response(rho, pk.Measure([0.0]), kernel=K.Delta(), eps=0.1)
    assert np.isnan(jax.jit(compute_mmd)(rho))
    signed = apply_update(pk.Measure([0.0, 1.0], [0.5, 0.5], normalize=False))
    assert_allclose(jax.jit(compute_mmd)(signed), np.hypot(update[0] - 0.5, update[1] + 0.5), rtol=1e-6)
