"""Mathematical properties of `response`, checked on the certified bounds of seeded random problems."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.responses import make_measures

import pkjax as pk
from pkjax import kernels as K

pytestmark = pytest.mark.default_xla_settings
EPS = np.array([0.004, 0.02, 0.1, 0.3, 1.5])
KERNELS = {"nonsmooth": K.Laplace(), "smooth": K.Gaussian(1.5) + 0.3 * K.Matern52(), "singular": K.Linear()}
parametrize_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


def generate_cases(count=25):
    for seed in range(count):
        yield (*make_measures(seed, shared_support=seed % 3 == 0), np.random.default_rng(seed))


def compute_bounds(rho, nu, kernel, **options):
    result = pk.response(rho, nu, kernel=kernel, eps=EPS, rtol=5e-6, throw=False, **options)
    assert (result.upper - result.lower <= 1e-3 * result.upper).all()
    return result.lower, result.upper


def assert_overlap(*brackets):
    lowers, uppers = zip(*brackets, strict=True)
    assert (np.max(lowers, 0) <= np.min(uppers, 0) * (1 + 1e-12)).all()


@parametrize_kernel
def test_response_is_monotone_concave_and_bounded_in_eps(kernel):
    for rho, nu, _ in generate_cases():
        lower, upper = compute_bounds(rho, nu, kernel)
        assert (lower[:-1] <= upper[1:]).all()
        fraction = (EPS[1:-1] - EPS[:-2]) / (EPS[2:] - EPS[:-2])
        assert ((1 - fraction) * lower[:-2] + fraction * lower[2:] <= upper[1:-1]).all()
        zero_measure = pk.Measure(rho.points, 0 * rho.weights, normalize=False)
        assert (lower <= pk.mmd(rho, zero_measure, kernel=kernel) * (1 + 1e-6)).all()


@parametrize_kernel
def test_response_is_a_norm_in_rho(kernel):
    for rho, nu, rng in generate_cases():

        def bound_norm(weights, rho=rho, nu=nu):
            return np.array(compute_bounds(pk.Measure(rho.points, weights, normalize=False), nu, kernel))

        (a, b), scale = rng.normal(size=(2, len(rho.weights))), rng.normal(0, 3)
        assert (bound_norm(a + b)[0] <= bound_norm(a)[1] + bound_norm(b)[1]).all() and (
            bound_norm(a)[0] > 0
        ).all()
        assert_overlap(bound_norm(scale * a), abs(scale) * bound_norm(a))


@parametrize_kernel
def test_response_ignores_point_order_and_splitting(kernel):
    def split_points(measure, rng):
        partial_weights = rng.uniform(size=3) * measure.weights[:3]
        weights = np.concatenate(
            [partial_weights, measure.weights[:3] - partial_weights, measure.weights[3:]]
        )
        order = rng.permutation(len(weights))
        return pk.Measure(np.vstack([measure.points[:3], measure.points])[order], weights[order])

    for rho, nu, rng in generate_cases():
        assert_overlap(
            compute_bounds(rho, nu, kernel),
            compute_bounds(split_points(rho, rng), split_points(nu, rng), kernel),
        )


def test_response_agrees_across_solvers():
    solvers = [
        getattr(pk.solvers, name)() for name in ("Spectral", "Krylov", "Preconditioned", "GradientDescent")
    ]
    for rho, nu, _ in generate_cases():
        assert_overlap(*(compute_bounds(rho, nu, K.Laplace(), solver=solver) for solver in solvers))


@parametrize_kernel
@pytest.mark.no_xla_optimizations
def test_response_agrees_across_eager_jit_and_vmap(kernel):
    def compute_value(rho, nu):
        return pk.response(rho, nu, kernel=kernel, eps=EPS).value

    pairs, jitted = [jax.tree.map(np.float32, case[:2]) for case in generate_cases()], jax.jit(compute_value)
    expected = [compute_value(*pair) for pair in pairs]
    assert_allclose([jitted(*pair) for pair in pairs], expected, rtol=1e-3)
    assert_allclose(
        jax.vmap(compute_value)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *pairs)), expected, rtol=1e-3
    )
