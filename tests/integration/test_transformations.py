"""`response` under jit, vmap and grad."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference
from support.responses import assert_brackets, make_measures, parametrize_solver

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.core.precision import cast_floats

pytestmark = pytest.mark.default_xla_settings


def compute_central_difference(function, arguments, index, direction, step=1e-5):
    perturbed = (
        [x + sign * step * direction if i == index else x for i, x in enumerate(arguments)]
        for sign in (1, -1)
    )
    return np.subtract(*(function(*perturbed_arguments) for perturbed_arguments in perturbed)) / (2 * step)


def make_reference_response(name):
    def compute_value(y, p, x, w, lengthscale, eps):
        return reference.compute_response(name, pk.Measure(y, p), pk.Measure(x, w), eps, lengthscale)

    return compute_value


@parametrize_solver
@pytest.mark.parametrize("name", ["Matern52", "Linear"])
@pytest.mark.long
@pytest.mark.no_xla_optimizations
def test_response_gradients_match_finite_differences(solver, name):
    @jax.jit
    def compute_value(y, p, x, w, lengthscale, eps):
        kernel = K.Linear() if name == "Linear" else K.Matern52(lengthscale)
        return pk.response(pk.Measure(y, p), pk.Measure(x, w), kernel=kernel, eps=eps, solver=solver).value

    compute_gradients, rng = jax.jit(jax.grad(compute_value, range(6))), np.random.default_rng(0)
    for eps, shared_support in [(3.0, False), (0.1, False), (0.003, False), (0.2, True), (0.003, True)]:
        rho, nu = make_measures(1, shared_support=shared_support)
        arguments = [rho.points, rho.weights, nu.points, nu.weights, np.array([0.8, 1.3]), np.array(eps)]
        for index, gradient in enumerate(compute_gradients(*arguments)):
            # Where g matches rho exactly, the response is not differentiable in their points.
            if not (shared_support and eps < 0.1 and index in (0, 2) and name != "Linear"):
                direction = rng.normal(size=gradient.shape) * arguments[index]
                expected = compute_central_difference(
                    make_reference_response(name), arguments, index, direction
                )
                assert_allclose(np.vdot(gradient, direction), expected, rtol=2e-3, atol=2e-6)


@pytest.mark.parametrize(("name", "eps"), [("Laplace", 0.05), ("Gaussian", 0.003)])
@pytest.mark.long
def test_response_gradients_match_finite_differences_on_many_points(name, eps):
    rho, nu = make_measures(0, n=600)
    arguments = [rho.points, rho.weights, nu.points, nu.weights, 1.0, eps]
    compute_gradients = jax.grad(
        lambda scale, eps: pk.response(rho, nu, kernel=getattr(K, name)(scale), eps=eps).value, (0, 1)
    )
    expected = [
        compute_central_difference(make_reference_response(name), arguments, i, 1.0, 1e-3 * arguments[i])
        for i in (4, 5)
    ]
    assert_allclose(compute_gradients(1.0, eps), expected, rtol=3e-3)


@pytest.mark.no_xla_optimizations
def test_response_gradients_handle_repeated_eigenvalues_and_zero_weights():
    def compute_value(weights, eps):
        return pk.response(pk.Measure([0]), pk.Measure([0, 1, 2], weights), kernel=K.Delta(), eps=eps).value

    compute_gradients = jax.jit(jax.grad(compute_value, (0, 1)))
    for weights in (jnp.ones(3), jnp.array([1.0, 1.0, 0.0])):
        expected = jax.grad(lambda w, eps: eps * jnp.sqrt(w.sum() / w[0]), (0, 1))(weights, 0.1)
        chex.assert_trees_all_close(compute_gradients(weights, 0.1), expected, rtol=1e-4)


@pytest.mark.no_xla_optimizations
def test_response_differentiates_through_kernel_closure():
    rho, nu = make_measures(0)

    def compute_value(scale):
        return pk.response(
            rho, nu, kernel=lambda x, y: jnp.exp(-((x - y) ** 2).sum() / (2 * scale**2)), eps=0.01
        ).value

    arguments = [rho.points, rho.weights, nu.points, nu.weights, 1.5, 0.01]
    expected = (
        make_reference_response("Gaussian")(*arguments),
        compute_central_difference(make_reference_response("Gaussian"), arguments, 4, 1.0),
    )
    assert_allclose(jax.jit(jax.value_and_grad(compute_value))(1.5), expected, rtol=1e-3)


@pytest.mark.no_xla_optimizations
def test_response_derivative_is_correct_or_raises():
    rho, nu = make_measures(0)

    def compute_response(eps):
        return pk.response(rho, nu, kernel=K.Gaussian(), eps=eps)

    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.hessian(lambda eps: compute_response(eps).value)(0.1)
    for nondifferentiable in (
        lambda eps: compute_response(eps).g.sum(),
        lambda eps: compute_response(eps).witness(rho.points).sum(),
    ):
        with pytest.raises(NotImplementedError, match="stop_gradient"):
            jax.grad(nondifferentiable)(0.1)
    gradient, g = jax.grad(lambda eps: (compute_response(eps).value, compute_response(eps).g), has_aux=True)(
        0.1
    )
    assert_allclose(
        [gradient, jax.jacfwd(lambda eps: compute_response(eps).value)(0.1)],
        np.sqrt(nu.weights @ g**2),
        rtol=1e-4,
    )

    witness, step = compute_response(0.1).witness, np.array([[1e-2, 0]])
    gradient = jax.grad(lambda x: witness(x)[0])(jnp.zeros((1, 2)))
    assert_allclose(gradient[0, 0], (witness(step) - witness(-step))[0] / 2e-2, rtol=1e-3)


@parametrize_solver
@pytest.mark.long
def test_response_supports_vmap_of_jit_over_every_leaf(solver):
    cases = [(*make_measures(seed), K.Gaussian(0.5 + seed), np.float64(10.0**-seed)) for seed in range(4)]
    compute_response = jax.jit(
        lambda rho, nu, kernel, eps: pk.response(rho, nu, kernel=kernel, eps=eps, solver=solver)
    )
    results = jax.vmap(compute_response)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *cases))
    for result, (rho, nu, kernel, eps) in zip(results, cases, strict=True):
        assert_brackets(
            result, reference.compute_response("Gaussian", rho, nu, eps, kernel.lengthscale), bound_rtol=1e-5
        )
        assert_allclose(rho.weights @ result.witness(rho.points), result.lower, rtol=1e-4)


def test_spectral_factorizes_once_under_vmap_over_rho():
    _, nu = make_measures(0, n=16)
    compute_value = jax.vmap(
        lambda y: (
            pk.response(pk.Measure(y), nu, kernel=K.Laplace(), eps=0.1, solver=pk.solvers.Spectral()).value
        )
    )
    program = jax.jit(compute_value).lower(jnp.zeros((7, 5, 2))).as_text()
    assert "tensor<16x16xf64>" in program and "7x16x16" not in program


def test_response_sweep_compiles_once():
    rho, nu = make_measures(0, n=11)
    pair_counts = []

    class CountingGaussian(K.Gaussian):
        def evaluate_profile(self, squared_distances):
            pair_counts.append(squared_distances.size)
            return super().evaluate_profile(squared_distances)

    counts = []
    for eps, lengthscale in [(0.1, 1.0), (1, 2), (np.float32(0.2), jnp.array(0.5))]:
        result = pk.response(rho, nu, kernel=CountingGaussian(lengthscale), eps=eps)
        assert_brackets(
            result, reference.compute_response("Gaussian", rho, nu, float(eps), float(lengthscale))
        )
        # Each call traces a user's class on one pair of points, and only compiling traces it on more.
        counts.append(sum(count > 1 for count in pair_counts))
    assert counts[0] == counts[-1] > 0


def test_response_is_nan_for_invalid_traced_input():
    @jax.jit
    def compute_value(weights, eps, point):
        return pk.response(pk.Measure(point), pk.Measure([0, 1, 2], weights), kernel=K.Delta(), eps=eps).value

    valid_arguments = [jnp.ones(3), 0.1, jnp.zeros(1)]
    assert_allclose(compute_value(*valid_arguments), 0.173205, rtol=1e-5)
    for index, invalid_value in [
        (0, jnp.array([1.0, -1, 1])),
        (0, jnp.zeros(3)),
        (1, -0.1),
        (1, 0.0),
        (2, jnp.full(1, jnp.nan)),
    ]:
        assert np.isnan(compute_value(*valid_arguments[:index], invalid_value, *valid_arguments[index + 1 :]))


def test_response_preserves_timestamps_captured_by_jit():
    rho, nu = pk.Measure([1.7e9 + 1]), pk.Measure([1.7e9, 1.7e9 + 1], [1, 0])
    result = jax.jit(lambda eps: pk.response(rho, nu, kernel=K.Gaussian(), eps=eps))(0.1)
    assert_allclose([result.value, result.witness(rho.points)[0]], 0.851728, rtol=1e-5)


def test_response_with_delta_kernel_matches_points_across_precisions():
    points, expected = [0.1, 0.2, 0.3], 0.1 / 0.1**0.5
    nu = pk.Measure(points, [6, 3, 1])

    def compute_response(nu, eps=0.1):
        return pk.response(pk.Measure([0.3]), nu, kernel=K.Delta(), eps=eps)

    for result in (
        compute_response(cast_floats(nu, np.float32)),
        jax.jit(compute_response)(nu),
        jax.jit(lambda eps: compute_response(nu, eps))(0.1),
    ):
        assert_allclose(
            [result.witness(points)[2], result.witness(jnp.array(points))[2]], expected, rtol=1e-5
        )
