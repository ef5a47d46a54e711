"""Mercer eigenvalues, and the complexity of the sphere computed from them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from scipy.optimize import minimize_scalar
from support import reference

import pkjax as pk
from pkjax import kernels as K
from pkjax import theory

pytestmark = pytest.mark.no_xla_optimizations
EPS = np.array([0.1, 0.01, 0.001])


def count_harmonics(dim, degrees):
    return special.comb(degrees + dim - 1, dim - 1) - special.comb(degrees + dim - 3, dim - 1)


def compute_complexity_from_spectrum(eigenvalues, multiplicities, eps, tail_sum=0.0):
    def compute_log_square(log_ridge):
        effective_dimension = (multiplicities * eigenvalues / (eigenvalues + np.exp(log_ridge))).sum()
        return np.log((np.exp(log_ridge) + eps**2) * (effective_dimension + tail_sum / np.exp(log_ridge)))

    return np.exp(minimize_scalar(compute_log_square, bounds=(2 * np.log(eps) - 20, 20)).fun / 2)


def compute_laplace_eigenvalues(dim, degrees):
    """exp(-r) as a mixture of Gaussians, whose eigenvalues are Bessel functions."""
    z = np.exp(np.arange(-6, 20, 0.1))[:, None]
    mixture_weights = 0.1 * np.exp(-1 / (2 * z)) / np.sqrt(2 * np.pi * z)
    return (mixture_weights * compute_gaussian_eigenvalues(dim, degrees, z)).sum(0)


def compute_gaussian_eigenvalues(dim, degrees, z):
    return special.gamma(dim / 2) * (z / 2) ** (1 - dim / 2) * special.ive(degrees + dim / 2 - 1, z)


@pytest.mark.parametrize("kernel", [K.Laplace(), K.StateAction(K.Laplace())])
def test_mercer_matches_numpy_and_reconstructs_kernel(kernel):
    rng = np.random.default_rng(0)
    points = np.c_[rng.normal(size=(40, 2)), rng.integers(3, size=40)]
    weights = rng.dirichlet(np.ones(40))
    gram = reference.compute_gram("Laplace", points)
    if isinstance(kernel, K.StateAction):
        gram = reference.compute_gram("Laplace", points[:, :2]) * reference.compute_gram(
            "Delta", points[:, 2]
        )
    eigenvalues = np.linalg.eigvalsh(np.sqrt(weights)[:, None] * gram * np.sqrt(weights))[::-1]
    # Duplicate rows and a zero-weight point must not affect the spectrum.
    nu = pk.Measure(np.vstack([points, points, [[9, 9, 0]]]), [*weights, *weights, 0])
    spectrum = theory.mercer(kernel, nu)
    assert_allclose(spectrum.eigenvalues, eigenvalues, rtol=1e-9)
    values = np.asarray(spectrum.eigenfunctions(points), float)
    assert_allclose(values.T * weights @ values, np.eye(40), atol=1e-5)
    assert_allclose(values * spectrum.eigenvalues @ values.T, gram, atol=1e-5)
    assert_array_equal(spectrum.count([1, 50, 1e4]), [(n * eigenvalues >= 1).sum() for n in (1, 50, 1e4)])
    assert_allclose(spectrum.effective_dimension(0.02), (eigenvalues / (eigenvalues + 0.02)).sum())
    assert_allclose(spectrum.tail([0, 3, 100]), [1, eigenvalues[3:].sum(), 0], atol=1e-12)
    assert spectrum.eigenfunctions(points[:5], 2).shape == (5, 2)


def test_spectrum_count_includes_eigenvalue_equal_to_one_over_n():
    assert_array_equal(theory.mercer(K.Delta(), pk.Measure(np.arange(49))).count([48, 49]), [0, 49])


@pytest.mark.parametrize(
    "kernel, dim, expected",
    [
        (K.PowerLaw(2.0), 2, [0.5707485, 0.1855813, 0.0588396]),
        (K.Laplace(), 2, [0.590795, 0.188268, 0.059539]),
        (K.Laplace(), 3, [0.774170, 0.365452, 0.169681]),
        (lambda x, y: jnp.exp(-jnp.linalg.norm(x - y)), 3, [0.774170, 0.365452, 0.169681]),
        (K.NTK(), 3, [0.501486, 0.181001, 0.082028]),
        (K.Linear(), 7, EPS * 7**0.5),
        (K.Linear(), 400, [1, 0.2, 0.02]),
        (K.Delta(), 2, [1, 1, 1]),
        (4 * K.Constant(), 3, EPS),
    ],
)
def test_sphere_complexity_matches_reference_values(kernel, dim, expected):
    assert_allclose(theory.sphere_complexity(kernel, dim, EPS), expected, rtol=1e-5)


@pytest.mark.parametrize("dim", [2, 3, 4, 7, 10])
def test_sphere_spectrum_matches_bessel_functions(dim):
    degrees = np.arange(100)
    eps = np.array([0.3, 1e-2, 1e-3, 1e-5])
    eigenvalues = compute_gaussian_eigenvalues(dim, degrees, 1 / 0.4**2)
    multiplicities = count_harmonics(dim, degrees)
    spectrum = theory.mercer(K.Gaussian(0.4), pk.Sphere(dim))
    assert_allclose(spectrum.eigenvalues[:100], eigenvalues, atol=1e-14)
    assert_allclose(spectrum.multiplicities[:100], multiplicities)
    assert spectrum.count(1e6) == multiplicities[eigenvalues >= 1e-6].sum()
    expected = [compute_complexity_from_spectrum(eigenvalues, multiplicities, eps_value) for eps_value in eps]
    assert_allclose(theory.sphere_complexity(K.Gaussian(0.4), dim, eps), expected, rtol=2e-5)


@pytest.mark.parametrize("dim", [4, 6, 10])
def test_sphere_complexity_accounts_for_heavy_tail_in_high_dimensions(dim):
    degrees = np.arange(400)
    eigenvalues = compute_laplace_eigenvalues(dim, degrees)
    multiplicities = count_harmonics(dim, degrees)
    expected = [
        compute_complexity_from_spectrum(eigenvalues, multiplicities, eps, 1 - eigenvalues @ multiplicities)
        for eps in EPS
    ]
    assert_allclose(theory.sphere_complexity(K.Laplace(), dim, EPS), expected, rtol=3e-5)


@pytest.mark.parametrize("alpha", [1.5, 2.0, 3.0])
def test_sphere_complexity_decays_at_rate_of_remark_5(alpha):
    n = np.geomspace(1e4, 1e6, 4)
    zeta = special.zeta(alpha)
    values = theory.sphere_complexity(K.PowerLaw(alpha), 2, n**-0.5)
    assert abs(theory.decay_rate(n, values).slope + (alpha - 1) / (2 * alpha)) < 3e-3
    eigenvalues = np.arange(1, 1e6) ** -alpha / (2 * zeta)
    assert_allclose(
        values[-1],
        compute_complexity_from_spectrum(eigenvalues, 2, 1e-3, special.zeta(alpha, 1e6) / zeta),
        rtol=2e-5,
    )
    actual = theory.mercer(K.PowerLaw(alpha), pk.Sphere(2), n=100).eigenvalues
    assert_allclose(actual[1:], eigenvalues[: len(actual) - 1], rtol=1e-3, atol=1e-14)


@pytest.mark.parametrize("kernel", [K.Laplace(), K.NTK()])
@pytest.mark.parametrize("dim", [2, 3, 5])
def test_sphere_complexity_decay_of_laplace_and_ntk_depends_on_dimension(kernel, dim):
    n = np.geomspace(1e6, 1e8, 4)
    assert (
        abs(theory.decay_rate(n, theory.sphere_complexity(kernel, dim, n**-0.5)).slope + 1 / (2 * dim)) < 3e-3
    )


def test_sphere_complexity_detects_isolated_high_degree_eigenvalue():
    def kernel(x, y):
        return (1 + jnp.cos(3000 * jnp.arctan2(x[0] * y[1] - x[1] * y[0], x @ y))) / 2

    assert_allclose(theory.sphere_complexity(kernel, 2, 0.01), 0.01 * 3**0.5, rtol=1e-4)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ((K.Gaussian([1, 1.1]), 2, 0.1), ValueError, "only on the angle"),
        ((K.PowerLaw(2.0), 3, 0.1), ValueError, "only on the angle"),
        ((lambda x, y: 1.0 * (x @ y > 0.5), 3, 0.1), ValueError, "positive semi-definite"),
        ((K.Laplace(), 1, 0.1), ValueError, "circle"),
        ((K.Laplace(), 3, 0.0), ValueError, "eps must be positive"),
        ((K.Laplace(), 3, 1e-7), ValueError, "past the limit"),
    ],
)
def test_sphere_complexity_rejects_invalid_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        theory.sphere_complexity(*arguments)


def test_spectrum_rejects_unresolved_queries_and_tracing():
    spectrum = theory.mercer(K.Laplace(), pk.Sphere(3), n=100)
    for call in (lambda: spectrum.count(1e9), lambda: spectrum.effective_dimension(1e-9)):
        with pytest.raises(ValueError, match="larger n="):
            call()
    with pytest.raises(ValueError, match="eigenvalues listed"):
        spectrum.tail(1e12)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda eps: theory.sphere_complexity(K.Laplace(), 3, eps))(0.1)
