"""`samples_needed` against closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import optimize, special

import pkjax as pk
from pkjax import kernels as K
from pkjax import theory

pytestmark = pytest.mark.no_xla_optimizations
DELTA = K.Delta()


def test_samples_needed_matches_arms_sphere_and_unreachable_target(key):
    arms = pk.families.Points(range(9))
    result = theory.samples_needed(arms, 0.07, kernel=DELTA, key=key, noise=2)
    assert (
        0.99 * 36 / 0.07**2 <= result.least <= np.ceil(36 / 0.07**2) <= result.enough <= 1.01 * 36 / 0.07**2
    )
    assert_array_equal(result.design.points, arms.points)
    for delta, n in (0.365452, 1e4), (0.169681, 1e6):
        result = theory.samples_needed(pk.Sphere(3), delta, kernel=K.Laplace(), key=key)
        assert 0.997 * n <= result.least <= n <= result.enough <= 1.003 * n
    result = theory.samples_needed(arms, 0.5, kernel=DELTA, key=key, domain=np.arange(9) - 1)
    assert result.least >= 1e10 and np.isinf(result.enough)
    assert theory.samples_needed(pk.Sphere(3), 2, kernel=K.Laplace(), key=key).enough <= 1


def test_samples_needed_on_sphere_detects_high_degree_eigenvalue_with_flat_tail(key):
    def kernel(x, y):
        angle = jnp.arctan2(x[0] * y[1] - x[1] * y[0], x @ y)
        return jnp.exp(x @ y - 1) + 0.01 * (x == y).all() + 2e-4 * jnp.cos(1030 * angle)

    degrees = np.arange(40)
    eigenvalues = np.append(special.ive(degrees, 1.0), [1e-4, 0])
    spectral_weights = np.append(np.minimum(degrees + 1, 2) * eigenvalues[:-2], [2e-4, 0.01])
    expected = optimize.minimize_scalar(
        lambda log_ridge: (
            (np.exp(log_ridge) + 1 / 46_000) * (spectral_weights / (eigenvalues + np.exp(log_ridge))).sum()
        ),
        bounds=(-30, 10),
    ).fun
    result = theory.samples_needed(pk.Sphere(2), expected**0.5, kernel=kernel, key=key)
    assert result.least <= 46_000 <= result.enough and not result.proved and result.assumptions
    assert not theory.eigenvalue_bounds(pk.Sphere(2), kernel=K.Laplace(), n=10).proved
