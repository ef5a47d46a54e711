"""The ridge approximation that searches use for batches of responses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pkjax._src.core.precision import float64_context, jit_highest_precision
from pkjax._src.linalg.ridge_selection import compute_squared_response, find_optimal_ridge
from pkjax._src.search.batched_response import _interpolate_ridge

pytestmark = pytest.mark.default_xla_settings


def test_interpolate_ridge_attains_optimal_response():
    rng = np.random.default_rng(0)
    eigenvalues = np.append(np.geomspace(1e-8, 1e8, 40), 0)
    weights = np.exp(rng.normal(0, 12, (2000, 41))) * eigenvalues.clip(1e-4)
    with float64_context():
        actual, expected = (
            np.sqrt(
                compute_squared_response(
                    eigenvalues, weights, np.asarray(jit_highest_precision(find_ridge)(eigenvalues, weights))
                )
            )
            for find_ridge in (_interpolate_ridge, find_optimal_ridge)
        )
    assert_allclose(actual, expected, rtol=1e-5)
