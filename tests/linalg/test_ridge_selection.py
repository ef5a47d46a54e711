"""Selection of the ridge that minimizes the response."""

import jax.numpy as jnp
import numpy as np
import pytest

from pkjax._src.linalg.ridge_selection import compute_squared_response, find_optimal_ridge

pytestmark = pytest.mark.default_xla_settings


def test_find_optimal_ridge_is_no_worse_than_a_grid(x64):
    rng = np.random.default_rng(0)
    eigenvalues, spectral_weights = 10 ** rng.uniform(-8, 8, (2, 2000, 3))
    eigenvalues[::2, 0] = 0
    grid_minimum = np.min(
        [
            compute_squared_response(eigenvalues, spectral_weights, np.full(2000, ridge))
            for ridge in np.geomspace(1e-20, 1e20, 400)
        ],
        0,
    )
    assert (
        compute_squared_response(
            eigenvalues, spectral_weights, find_optimal_ridge(jnp.asarray(eigenvalues), spectral_weights)
        )
        <= grid_minimum * (1 + 1e-10)
    ).all()
