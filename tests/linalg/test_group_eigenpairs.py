"""Eigendecomposition of a matrix that is block diagonal up to a permutation."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from pkjax._src.linalg import matrices

pytestmark = pytest.mark.no_xla_optimizations


@pytest.mark.parametrize("group_fractions", [(0.34, 0.33, 0.33), (0.45, 0.55, 0), (0.9, 0.05, 0.05)])
def test_compute_group_eigenpairs_decomposes_matrix_with_traced_labels(group_fractions):
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat(range(3), np.multiply(group_fractions, 100).round().astype(int)))
    features = rng.normal(size=(100, 9))
    matrix = features @ features.T * (labels[:, None] == labels)
    eigenvalues, eigenvectors = jax.jit(
        lambda matrix, labels: matrices.compute_group_eigenpairs(
            jax.tree_util.Partial(lambda matrix, indices: matrix[indices][:, indices], matrix), labels, 3
        )
    )(matrix, labels)
    assert_allclose(eigenvectors.T * eigenvalues @ eigenvectors, matrix, atol=1e-4)
    assert_allclose(eigenvectors @ eigenvectors.T, np.eye(100), atol=1e-5)
