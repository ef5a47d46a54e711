"""`Fit.predict` and `Fit.score`, against the closed form of R^2."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pkjax as pk

pytestmark = pytest.mark.no_xla_optimizations
X = np.array([1.0, 2.0, 3.0])


def fit_line(y):
    return pk.fit(X, y, kernel=pk.kernels.Linear(), radius=10)


def test_score_is_the_weighted_coefficient_of_determination():
    fitted = fit_line(2 * X)
    assert_allclose(fitted.predict([4]), [8], rtol=1e-5)
    assert_allclose(fitted.score(X, [2, 4, 9]), 1 - 9 / 26, rtol=1e-5)
    assert_allclose(fitted.score(X, [2, 4, 9], [2, 1, 1]), 1 - 9 / 32.75, rtol=1e-5)
    assert_allclose(fitted.score(X, [2, 5, 1e300], [1, 1, 0]), 1 - 1 / 4.5, rtol=1e-5)
    assert_allclose(jax.jit(fitted.score)(X, np.array([2, 4, 9])), 1 - 9 / 26, rtol=1e-5)
    assert np.isnan(fitted.score([1], [2]))


def test_score_averages_columns_and_handles_constant_ones():
    fitted = fit_line(np.c_[2 * X, 0 * X])
    assert_allclose(fitted.score(X, np.c_[[2, 4, 9], 0 * X]), 1 - 9 / 52, rtol=1e-5)
    assert_allclose(fitted.score(X, np.c_[2 * X, 0 * X + 0.1]), 0.5, rtol=1e-5)
    with pytest.raises(ValueError, match="y must have the fit's 2 column"):
        fitted.score(X, X)
