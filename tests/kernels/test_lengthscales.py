"""The weighted standard deviation that determines default lengthscales."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from pkjax._src.kernels.lengthscales import compute_weighted_std

pytestmark = pytest.mark.no_xla_optimizations


def test_weighted_std_preserves_small_variation_above_rounding():
    weights = np.full(2, 0.5)
    assert_allclose(
        compute_weighted_std(np.array([[2.0**52, 1.7e9], [2.0**52 + 1, 1.7e9 + 2**-10]]), weights),
        [0.5, 2**-11],
    )
    assert_allclose(compute_weighted_std(np.float32([[2**23], [2**23 + 1]]), weights), 0.5)


def test_weighted_std_under_jit_ignores_units_origins_and_zero_weight_rows():
    weights = np.float32([0, 0.5, 0.5])
    points = np.float32([[1e30, 1e30, 1e30], [1e-25, 1e25, 0.3], [3e-25, 3e25, 0.30000004]])
    assert_allclose(jax.jit(compute_weighted_std)(points, weights), [1e-25, 1e25, 0], rtol=1e-6)
    timestamps = np.array([[0], [1.7e9 + 1], [1.7e9 + 3]])
    assert_allclose(jax.jit(lambda weights: compute_weighted_std(timestamps, weights))(weights), 1, rtol=1e-6)
