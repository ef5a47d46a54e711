"""The eigenvalue bounds of Proposition 3."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from support import reference

import pkjax as pk
from pkjax import kernels as K
from pkjax import theory

pytestmark = pytest.mark.no_xla_optimizations
DELTA = K.Delta()


def test_eigenvalue_bounds_upper_holds_where_printed_eq_47_fails():
    bounds = theory.eigenvalue_bounds(pk.Measure([0]), kernel=K.Delta(), n=100, domain=[0, 1])
    expected = reference.solve_response_with_cvxpy(np.eye(2), np.array([0, 1]), np.array([1, 0]), 0.1)
    assert_allclose([expected, bounds.printed, bounds.upper], [1, 0.2, (2 * 1.01) ** 0.5], rtol=1e-5)


@pytest.mark.parametrize(
    "kernel_name, scale", [("Laplace", 1), ("Gaussian", 1), ("Delta", 1), ("Laplace", 9), ("Linear", 1)]
)
def test_eigenvalue_bounds_bracket_every_point_mass(kernel_name, scale):
    n = np.array([0.5, 3, 30, 1e3, 1e6])
    for seed in range(6):
        rng = np.random.default_rng(seed)
        domain = rng.normal(size=(24, 2))
        weights = rng.dirichlet(np.ones(24)) * (np.arange(24) < (24 if seed % 2 else 12))
        gram = scale * reference.compute_gram(kernel_name, domain)
        nu = pk.Measure(domain, weights)
        expected = [
            reference.compute_responses(gram, np.eye(24), nu.weights, sample_count**-0.5).max()
            for sample_count in n
        ]
        bounds = theory.eigenvalue_bounds(nu, kernel=scale * getattr(K, kernel_name)(), n=n)
        assert (bounds.any_design <= bounds.lower).all()
        assert (bounds.lower <= expected).all() and (expected <= bounds.upper).all()
        tail_sums = np.append(np.linalg.eigvalsh(gram / 24).cumsum()[::-1], 0).clip(0)
        assert (bounds.lower >= np.sqrt(tail_sums[bounds.count]) / 2 - 1e-5).all()


def test_eigenvalue_bounds_on_circle_match_series():
    n = np.array([10, 100, 1000])
    bounds = theory.eigenvalue_bounds(pk.Sphere(2), kernel=K.PowerLaw(2.0), n=n)
    assert_allclose(bounds.any_design, np.sqrt(special.zeta(2, n / 2 + 1) / special.zeta(2)) / 2, rtol=2e-4)
    expected = theory.sphere_complexity(K.PowerLaw(2.0), 2, n**-0.5)
    assert (bounds.lower < expected).all() and (expected < bounds.upper).all()


def test_any_design_bound_holds_for_designs_outside_domain():
    # Designs on the rows of c * eye(5) have a response that tends to 0 as c grows.
    bounds = theory.eigenvalue_bounds(pk.Measure(0.1 * np.eye(5)), kernel=K.Linear(), n=100)
    assert bounds.any_design == 0 and bounds.proved
    assert_allclose(bounds.any_design_on_domain, np.sqrt(4 * 0.002) / 2, rtol=1e-5)
    bounds = theory.eigenvalue_bounds(pk.Measure(np.eye(5)), kernel=DELTA, n=2)
    assert_allclose(bounds.any_design, np.sqrt(3 / 5) / 2, rtol=1e-5)
