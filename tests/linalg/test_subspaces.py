"""Orthonormal subspaces and the Davidson iteration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference

from pkjax._src.linalg.subspaces import DavidsonOptions, Iterate, Subspace, solve_in_subspace

pytestmark = pytest.mark.default_xla_settings


def test_subspace_stops_growing_at_the_rank(x64):
    matrix = jnp.asarray(reference.compute_gram("Gaussian", np.tile([0.0, 1.0, 2.5], 4)))
    subspace, direction = Subspace.create(10, matrix[0]), matrix[0]
    for _ in range(3):
        vector, is_new = subspace.orthonormalize(direction)
        subspace = subspace.append(vector, direction := matrix @ vector)
        assert is_new
    assert_allclose(subspace.diagonalize().eigenvalues, np.linalg.eigvalsh(matrix)[2:], atol=1e-12)
    vector, is_new = subspace.orthonormalize(0 * direction)
    assert not is_new and not vector.any()


@pytest.mark.parametrize("capacity", [32, 64])
def test_solve_in_subspace_keeps_converging_across_restarts(capacity, x64):
    rng, ridges = np.random.default_rng(0), np.array([1e-3, 1e-1, 1e-4])
    eigenvalues, b = jnp.asarray(rng.uniform(size=600) ** 2), jnp.asarray(rng.normal(size=600))

    def solve_at_ridge(basis, _, ridge):
        coordinates = basis.project(b) / (basis.eigenvalues + ridge)
        u = basis.expand(coordinates)
        residual = b - basis.multiply(coordinates) - ridge * u
        return Iterate(u, coordinates, residual, ridge, jnp.linalg.norm(residual) < 1e-6)

    arguments = solve_at_ridge, ridges, Subspace.create(capacity, b), DavidsonOptions(b, jnp.ones(()), 2000)
    actual, step_counts = solve_in_subspace(
        lambda v: eigenvalues * v, lambda residual, _: residual, *arguments
    )
    assert_allclose(actual, b / (eigenvalues + ridges[:, None]), rtol=1e-4, atol=1e-4)
    # Conjugate gradients need at most sqrt(condition number) / 2 * log(2 / tolerance) steps. The last
    # round may add 4 steps plus 25%.
    assert capacity < step_counts[0] and (step_counts < 4 + 1.25 * ridges**-0.5 / 2 * np.log(2e8)).all()


def test_subspace_rows_have_unit_norm_to_float32_rounding():
    """`SubspaceRecycler` would treat a larger error as a new direction, and lose orthogonality."""
    direction = jnp.asarray(np.random.default_rng(0).uniform(1, 1.01, 20_000), jnp.float32)
    vector, _ = jax.jit(Subspace.orthonormalize)(Subspace.create(32, direction), direction)
    assert_allclose(np.linalg.norm(np.asarray(vector, np.float64)), 1, atol=3e-7)
