"""`seminorm` over each kind of family."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from support import reference
from support.mdps import make_random_problem

import pkjax as pk
from pkjax import kernels as K
from pkjax.families import DensityRatio, Listed, Points, Union


@pytest.mark.parametrize("by_step", [False, True])
def test_seminorm_of_mdp_matches_enumeration(by_step):
    for seed in range(10):
        mdp, _, _ = make_random_problem(seed, by_step)
        rhos = np.vstack(reference.enumerate_occupancies(mdp.transitions, mdp.initial, 4))

        def f(z, seed=seed):
            return jnp.sin(3 * z[:, 0] + z[:, 2] + seed)

        assert_allclose(pk.seminorm(f, mdp), np.abs(rhos @ np.asarray(f(mdp.points))).max(), rtol=1e-5)


def test_seminorm_of_listed_and_points_has_exact_value_and_gradient():
    family = Union([Listed([pk.Measure([1, 3]), pk.Measure([-8, 2, 0], [2, 1, 1])]), Points([0.5, -1])])
    assert pk.seminorm(lambda z: z, family) == 3.5
    assert jax.jit(jax.grad(lambda scale: pk.seminorm(lambda z: scale * z, family)))(2.0) == 3.5


def test_seminorm_of_box_and_density_ratio_matches_closed_form(key):
    def f(z):
        return jnp.sin(3 * z[:, 0]) - 0.5 - z[:, 1] ** 2

    assert_allclose(pk.seminorm(f, pk.Box([-1, 0], [1, 1]), key=key), 2.5, rtol=1e-4)
    base = pk.Measure([[0, 0], [0, 1], [0, 2], [0, 3]])
    assert_allclose(pk.seminorm(f, DensityRatio(base, 2, np.inf)), (9.5 + 4.5) / 2, rtol=1e-6)
    # While no weight is 0, the maximizing density ratio is linear in the function.
    values = np.array([0.5, 1.5, 4.5, 9.5])
    assert_allclose(
        pk.seminorm(f, DensityRatio(base, 1.1)), values.mean() + 0.21**0.5 * values.std(), rtol=1e-5
    )


@pytest.mark.parametrize("p", [3, 50])
def test_seminorm_of_density_ratio_matches_dual_value_and_gradient(p):
    values = np.array([0, 0.5, 1])

    def solve_dual(bound):
        def compute_objective(t):
            return t + bound * np.mean((values - t).clip(0) ** (p / (p - 1))) ** (1 - 1 / p)

        return minimize_scalar(compute_objective, bounds=(-5, 1), options={"xatol": 1e-12}).fun

    def compute_seminorm(bound):
        return pk.seminorm(lambda z: z[:, 0], DensityRatio(pk.Measure(values), bound, p))

    expected_gradient = (solve_dual(1.801) - solve_dual(1.799)) / 0.002
    assert_allclose(
        jax.value_and_grad(compute_seminorm)(1.8), [solve_dual(1.8), expected_gradient], rtol=1e-3
    )


def test_seminorm_keeps_float64_precision_of_timestamps(key):
    f = pk.response(pk.Measure([1.7e9 + 0.6]), pk.Measure([1.7e9]), kernel=K.Gaussian(0.1), eps=0.1).witness
    assert_allclose(pk.seminorm(f, pk.Box(1.7e9, 1.7e9 + 1), key=key), 1, rtol=1e-3)
