"""No program runs two batched LAPACK calls concurrently, which can deadlock on jaxlib 0.10."""

import jax
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose

from pkjax._src.core.control_flow import solve_dense
from pkjax._src.linalg.matrices import compute_group_eigenpairs
from pkjax._src.linalg.subspaces import Subspace

pytestmark = pytest.mark.no_xla_optimizations


def assert_selects_one_branch(function, *arguments):
    primitive_names = {equation.primitive.name for equation in jax.make_jaxpr(function)(*arguments).eqns}
    assert "cond" in primitive_names and "eigh" not in primitive_names


def test_diagonalize_selects_one_size_under_nested_vmap():
    sizes, eigenvalues = np.array([[3, 40], [5, 20]], np.int32), np.arange(1, 65, dtype=np.float32)
    bases = np.eye(64, dtype=np.float32) * (np.arange(64) < sizes[..., None, None])

    @jax.vmap
    @jax.vmap
    def compute_trace(size, basis):
        return Subspace(size, basis, basis * eigenvalues).diagonalize().eigenvalues.sum()

    assert_selects_one_branch(compute_trace, sizes, bases)
    assert_allclose(jax.jit(compute_trace)(sizes, bases), sizes * (sizes + 1) / 2, rtol=1e-5)


def test_group_eigenpairs_selects_one_capacity_under_vmap():
    batch_labels = np.array([np.arange(12) % 3, np.arange(12) // 10])

    @jax.vmap
    def compute_largest_eigenvalue(labels):
        matrix = (labels[:, None] == labels).astype(float)
        return compute_group_eigenpairs(Partial(lambda rows: matrix[rows][:, rows]), labels, 3)[0].max()

    assert_selects_one_branch(compute_largest_eigenvalue, batch_labels)
    assert_allclose(jax.jit(compute_largest_eigenvalue)(batch_labels), [4, 10], rtol=1e-5)


def test_solve_dense_has_no_batched_triangular_solve_in_its_gradient():
    rng = np.random.default_rng(0)
    matrices, rhs = np.eye(4) + rng.uniform(0, 0.2, (3, 4, 4)), rng.normal(size=4)
    gradient = jax.jit(jax.vmap(jax.grad(lambda matrix: solve_dense(matrix, rhs).sum())))
    inverses = np.linalg.inv(matrices)
    expected = -inverses.sum(1)[:, :, None] * (inverses @ rhs)[:, None]
    assert_allclose(gradient(matrices), expected, atol=1e-5)
    program = gradient.trace(matrices).lower(lowering_platforms=("cpu",)).as_text()
    calls = [line for line in program.splitlines() if "trsm" in line]
    assert calls and not any("tensor<3x" in line for line in calls)
