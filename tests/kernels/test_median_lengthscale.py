"""The median heuristic for the default lengthscale."""

import numpy as np
from numpy.testing import assert_allclose

from pkjax._src.kernels.lengthscales import compute_median_lengthscale


def test_median_lengthscale_scales_with_each_column():
    points = np.column_stack([np.random.default_rng(0).normal(size=(30, 2)), np.ones(30)])
    assert_allclose(
        compute_median_lengthscale(points * [1e3, 1, 1] + 7), compute_median_lengthscale(points) * [1e3, 1, 1]
    )
