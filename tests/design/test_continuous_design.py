"""`complexity` for families searched by gradient ascent, and on continuous domains."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference

import pkjax as pk
from benchmarks import simulated
from pkjax import kernels as K
from pkjax.families import DensityRatio, Parametric, Points, Policies

pytestmark = pytest.mark.long


def normalize_rows(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def assert_certificate_holds(result, points):
    certificate = result.certificate
    assert (
        certificate.mixture @ np.asarray(certificate.witnesses(points)) ** 2
    ).max() <= certificate.max_mean_square
    assert_allclose(certificate.mixture.sum(), 1)
    assert_allclose(certificate.compute_lower_bound(result.eps), result.lower, rtol=1e-6)


@pytest.mark.parametrize("dim, expected, min_fraction", [(2, 0.590795, 0.95), (3, 0.774170, 0.85)])
def test_complexity_converges_on_sphere_from_clustered_start(dim, expected, min_fraction, key):
    rng = np.random.default_rng(0)
    start = pk.Measure(normalize_rows(np.eye(dim)[0] + 0.05 * rng.normal(size=(130, dim))))
    result = pk.complexity(pk.Sphere(dim), kernel=K.Laplace(), eps=0.1, key=key, start=start)
    test_points = normalize_rows(rng.normal(size=(40_000, dim)))
    max_response = simulated.compute_point_responses(
        reference.make_gram_function("Laplace"), result.design, test_points, 0.1
    ).max()
    assert (
        min_fraction * expected
        <= result.lower
        <= expected
        <= max_response
        <= min(1.03 * expected, result.upper)
    )
    assert_allclose(result.found, max_response, rtol=3e-3)
    assert_allclose(np.linalg.norm(result.design.points, axis=1), 1)
    assert_certificate_holds(result, test_points[:3000])


def test_complexity_recovers_kiefer_wolfowitz_design_on_interval(key):
    kernel = K.Features(lambda _, x: x ** np.arange(3) / 3**0.5)
    result = pk.complexity(pk.Box(-1, 1), kernel=kernel, eps=0.2, key=key, size=12)
    assert 0.97 * 0.346410 <= result.lower <= 0.346410 <= result.upper <= 1.01 * 0.346410
    cluster_weights = [
        result.design.weights[abs(result.design.points[:, 0] - x) < 0.05].sum() for x in (-1, 0, 1)
    ]
    assert_allclose(cluster_weights, 1 / 3, atol=0.02)
    assert_certificate_holds(result, np.linspace(-1, 1, 2001))


def test_complexity_of_box_is_tight_on_finite_domain(key):
    domain = np.linspace(-1, 1, 11)
    options = {"kernel": K.Gaussian(0.3), "eps": 0.1, "key": key}
    result = pk.complexity(pk.Box(-1, 1), domain=domain, **options)
    grid = np.linspace(-1, 1, 2001)[:, None]
    max_response = simulated.compute_point_responses(
        reference.make_gram_function("Gaussian", 0.3), result.design, grid, 0.1
    ).max()
    assert result.lower <= max_response <= result.upper * 1.0001 <= 1.01 * result.lower and result.level == 1
    assert_allclose(result.design.points[:, 0], domain)


def test_complexity_of_density_ratio_is_attained_at_base_measure(key):
    """The base splits into four sets of mass 1/4. Its restrictions to them prove Delta >= 2 eps."""
    base = pk.Measure(np.arange(9), [4, 2, 2, 1, 3, 1, 1, 1, 1])
    result = pk.complexity(DensityRatio(base, 2), kernel=K.Delta(), eps=0.1, key=key)
    assert 0.199 <= result.lower <= 0.2 <= result.upper <= 0.202
    assert_allclose(result.design.weights, base.weights, rtol=0.1)


def test_complexity_design_concentrates_on_support_of_parametric_family(key):
    family = Parametric(
        lambda angle: pk.Measure(jnp.sin(angle)[None]), lambda key: 2 * jax.random.normal(key)
    )
    options = {"kernel": K.Gaussian(0.5), "eps": 0.1, "key": key}
    result = pk.complexity(family, domain=pk.Box(-5, 5), size=24, **options)
    grid_result = pk.complexity(Points(np.linspace(-1, 1, 41)), **options)
    assert (
        0.8 * grid_result.lower <= result.lower <= grid_result.upper
        and result.found <= 1.02 * grid_result.upper
    )
    assert result.design.weights[abs(result.design.points[:, 0]) < 1.2].sum() > 0.98


def test_complexity_of_policies_on_box_matches_finite_mdp(key):
    mdp, _ = simulated.make_random_mdp(0, states=8, actions=2, horizon=2)
    options = {
        "kernel": K.StateAction(K.Gaussian(1.5)),
        "eps": 0.1,
        "key": key,
        "domain": pk.Box(0, 7),
        "size": 16,
    }
    expected = pk.complexity(mdp, **options)
    actual = pk.complexity(Policies(simulated.make_opaque_simulator(mdp)), **options)
    assert (
        0.6 * expected.found <= actual.lower <= expected.upper
        and expected.lower <= actual.upper
        and actual.level == 0.95
    )
    assert (
        set(actual.design.points[:, 1]) == {0, 1}
        and 0 <= actual.design.points.min() <= actual.design.points.max() <= 7
    )
    worst_case = pk.worst_case(mdp, actual.design, kernel=options["kernel"], eps=0.1, key=key)
    assert (
        0.9 * worst_case.lower <= actual.found <= worst_case.upper
        and worst_case.lower <= 1.15 * expected.found
    )
    # Each witness attains `seminorm_lower_bound` under some policy, by exact planning.
    for values in np.asarray(actual.certificate.witnesses(mdp.points))[:8]:
        assert pk.seminorm(lambda _, values=values: values, mdp) >= actual.certificate.seminorm_lower_bound
    assert_certificate_holds(actual, [[x, a] for x in np.linspace(0, 7, 500) for a in (0, 1)])


def test_complexity_upper_bound_is_infinite_for_unnormalized_members(key):
    family = Parametric(
        lambda t: pk.Measure(jnp.sin(t)[None], jnp.array([3.0]), normalize=False), jax.random.normal
    )
    result = pk.complexity(family, kernel=K.Gaussian(0.2), eps=1.0, key=key, domain=[0.0, 1.0])
    assert 2.99 < result.lower <= 3 and result.upper == np.inf


def test_complexity_certificate_holds_on_uncorrelated_domain(key):
    result = pk.complexity(
        Points([0.0, 0.1]), kernel=K.Gaussian(0.01), eps=0.1, key=key, domain=pk.Box(5, 6), size=4
    )
    assert 0.999 < result.lower <= 1 <= result.upper
    assert_certificate_holds(result, np.linspace(5, 6, 11))
