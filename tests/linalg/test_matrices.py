"""Pivoted Cholesky factorization."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference

from pkjax._src.linalg.matrices import compute_pivoted_cholesky

pytestmark = pytest.mark.default_xla_settings
RANK_THREE_GRAM = jnp.asarray(reference.compute_gram("Gaussian", np.tile([0.0, 1.0, 2.5], 4)))


def test_pivoted_cholesky_stops_at_the_rank():
    gram = jnp.tile(RANK_THREE_GRAM, (20, 20))
    factor, residual_diagonal = compute_pivoted_cholesky(lambda rows: gram[rows], jnp.diag(gram), 100)
    assert not residual_diagonal.any() and not factor[32:].any()
    assert np.linalg.matrix_rank(factor, tol=0.01) == 3
    assert_allclose(factor.T @ factor, gram, atol=1e-5)
