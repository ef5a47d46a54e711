"""`worst_case` over finite MDPs, listed measures, points and unions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from support import reference
from support.mdps import PAIR_KERNEL, enumerate_step_responses, make_random_problem

import pkjax as pk
from pkjax import kernels as K
from pkjax.families import Listed, Points, Union


def assert_attains(result, expected, rtol=1e-4):
    assert result.lower <= expected * (1 + 1e-8) and expected <= result.upper * (1 + 1e-8)
    assert_allclose([result.lower, result.value], expected, rtol=rtol)


@pytest.mark.parametrize(
    ("by_step", "kernel_name"), [(False, "Laplace"), (True, "Laplace"), (False, "Linear")]
)
@pytest.mark.long
def test_worst_case_matches_enumeration(by_step, kernel_name):
    late_step_count = 0
    for seed in range(40):
        mdp, nu, eps = make_random_problem(seed, by_step)
        kernel = K.StateAction(getattr(K, kernel_name)())
        result = pk.worst_case(mdp, nu, kernel=kernel, eps=eps, key=jax.random.key(seed))
        responses = enumerate_step_responses(mdp, nu, eps, kernel_name)
        assert_attains(result, responses.max())
        assert_allclose(mdp.occupancy(result.policy)[result.step].ravel(), result.rho.weights, atol=1e-6)
        assert_allclose(result.rho.weights @ result.witness(mdp.points), responses.max(), rtol=1e-4)
        late_step_count += result.step > 1
    assert late_step_count >= 5


@pytest.mark.long
def test_worst_case_with_optimizer_and_gradient_descent_matches_enumeration():
    options = {"optimizer": optax.adam(0.2), "solver": pk.solvers.GradientDescent()}
    for seed in range(20):
        mdp, nu, eps = make_random_problem(seed)
        result = pk.worst_case(mdp, nu, kernel=PAIR_KERNEL, eps=eps, key=jax.random.key(seed), **options)
        assert_attains(result, enumerate_step_responses(mdp, nu, eps).max())


@pytest.mark.long
def test_worst_case_accepts_steps_and_array_of_eps(key):
    mdp, nu, _ = make_random_problem(1)
    results = pk.worst_case(
        mdp, nu, kernel=PAIR_KERNEL, eps=[0.02, 0.2], key=key, steps=[1, 2], solver=pk.solvers.Krylov()
    )
    assert results.lower.shape == results.upper.shape == results.value.shape == results.step.shape == (2,)
    for result, eps in zip(results, [0.02, 0.2], strict=True):
        assert_attains(result, enumerate_step_responses(mdp, nu, eps)[1:3].max())
        assert result.step in (1, 2)
        assert_allclose(result.rho.weights @ result.witness(mdp.points), result.lower, rtol=1e-4)


def test_worst_case_accepts_nu_outside_state_space(key):
    mdp, _, _ = make_random_problem(2)
    rng = np.random.default_rng(0)
    unique_points = np.column_stack([rng.normal(size=(6, 2)), [0, 0, 0, 0, 0, 7]])
    indices = rng.integers(6, size=3000)
    points = np.vstack([mdp.points, unique_points])
    gram = reference.compute_gram("Laplace", points[:, :2]) * (points[:, 2:] == points[:, 2])
    rhos = np.pad(
        np.vstack(reference.enumerate_occupancies(mdp.transitions, mdp.initial, 4)), ((0, 0), (0, 6))
    )
    expected = reference.compute_max_response(gram, rhos, np.pad(np.bincount(indices) / 3000, (8, 0)), 0.1)
    assert_attains(
        pk.worst_case(mdp, pk.Measure(unique_points[indices]), kernel=PAIR_KERNEL, eps=0.1, key=key), expected
    )


def test_worst_case_gradients_under_jit_match_finite_differences(key):
    mdp, nu, _ = make_random_problem(7)

    def compute_worst_case(weights, eps, mdp):
        result = pk.worst_case(mdp, pk.Measure(mdp.points, weights), kernel=PAIR_KERNEL, eps=eps, key=key)
        return result.value, result

    def compute_expected(weights, eps):
        return enumerate_step_responses(mdp, pk.Measure(mdp.points, weights), eps).max()

    (weights_gradient, eps_gradient), result = jax.jit(jax.grad(compute_worst_case, (0, 1), has_aux=True))(
        nu.weights, 0.1, mdp
    )
    assert_attains(result, compute_expected(nu.weights, 0.1))
    perturbation = 1e-5 * np.cos(np.arange(8)) * nu.weights
    assert_allclose(
        weights_gradient @ perturbation,
        (compute_expected(nu.weights + perturbation, 0.1) - compute_expected(nu.weights - perturbation, 0.1))
        / 2,
        rtol=2e-3,
    )
    assert_allclose(
        eps_gradient,
        (compute_expected(nu.weights, 0.10001) - compute_expected(nu.weights, 0.09999)) / 2e-5,
        rtol=2e-3,
    )
    with pytest.raises(NotImplementedError, match="upper bound"):
        jax.jit(jax.grad(lambda eps: compute_worst_case(nu.weights, eps, mdp)[1].upper))(0.1)


def test_worst_case_selects_member_of_listed_points_and_union(key):
    rng = np.random.default_rng(0)
    nu = pk.Measure(rng.normal(size=(10, 2)))
    points = rng.normal(size=(6, 2)) / 4
    measures = [
        pk.Measure(rng.normal(size=(size, 2)), rng.normal(size=size), normalize=False) for size in (2, 5, 3)
    ]
    measure_responses = [reference.compute_response("Gaussian", measure, nu, 0.05) for measure in measures]
    point_responses = [
        reference.compute_response("Gaussian", pk.Measure([point]), nu, 0.05) for point in points
    ]

    def compute_worst_case(family, eps=0.05):
        return pk.worst_case(family, nu, kernel=K.Gaussian(), eps=eps, key=key)

    union = Union([Points(points), Union([Listed(measures)])])
    for result, responses in [
        (compute_worst_case(Listed(measures)), measure_responses),
        (compute_worst_case(Points(points)), point_responses),
    ]:
        assert_attains(result, max(responses))
        assert (
            result.index == np.argmax(responses)
            and result.policy is None
            and result.upper < max(responses) * 1.0001
        )
    for result in (compute_worst_case(union), jax.jit(compute_worst_case)(union, 0.05)):
        assert_attains(result, max(measure_responses + point_responses))
        assert result.part == (max(measure_responses) > max(point_responses))


def test_worst_case_over_union_of_mdps_returns_maximizing_policy(key):
    first_mdp, nu, _ = make_random_problem(1)
    other_mdp, _, _ = make_random_problem(2)
    second_mdp = pk.FiniteMDP(other_mdp.transitions, other_mdp.initial, 4, features=first_mdp.features)
    responses = [enumerate_step_responses(mdp, nu, 0.1).max() for mdp in (first_mdp, second_mdp)]
    result = pk.worst_case(Union([first_mdp, second_mdp]), nu, kernel=PAIR_KERNEL, eps=0.1, key=key)
    assert_attains(result, max(responses))
    occupancy = (first_mdp, second_mdp)[np.argmax(responses)].occupancy(result.policy)
    assert_allclose(occupancy[result.step].ravel(), result.rho.weights, atol=1e-6)


@pytest.mark.long
def test_worst_case_agrees_for_sparse_and_dense_dynamics(key):
    mdp = pk.envs.finite("CliffWalking-v1", 15)

    def compute_worst_case(mdp):
        return pk.worst_case(
            mdp, pk.Measure(mdp.points), kernel=K.StateAction(K.Laplace(3.0)), eps=0.03, key=key
        )

    # Traced transitions are dense. With deterministic dynamics, lower equals upper.
    for result in (compute_worst_case(mdp), jax.jit(compute_worst_case)(mdp)):
        assert_allclose([result.lower, result.upper], 0.4157, atol=1e-4)


def test_worst_case_under_jit_keeps_float64_precision_of_captured_family(key):
    timestamps = 1.7e9 + np.array([1.0, 2.0, 3.0])
    nu = pk.Measure(timestamps, [6, 3, 1])
    family = Union([Points(timestamps[1:]), Listed([pk.Measure(timestamps)])])
    compute_value_and_gradient = jax.jit(
        jax.value_and_grad(
            lambda eps: pk.worst_case(family, nu, kernel=K.Laplace(0.01), eps=eps, key=key).value
        )
    )
    assert_allclose(compute_value_and_gradient(0.1), [0.1**0.5, 10**0.5], rtol=1e-4)
    assert np.isnan(compute_value_and_gradient(-0.1)).all()


def test_worst_case_result_supports_indexing_vmapped_sweeps(key):
    def compute_worst_case(weights):
        return pk.worst_case(
            Points([0, 1, 2]), pk.Measure([0, 1, 2], weights), kernel=K.Delta(), eps=[0.05, 0.1], key=key
        )

    result = jax.vmap(compute_worst_case)(jnp.array([[6.0, 3, 1], [1, 3, 6]]))[1][0]
    assert result.rho.points.tolist() == [[0]]
    assert_allclose(result.value, 0.05 * 10**0.5, rtol=1e-4)


def test_worst_case_eager_gradients_reach_nu_and_family(key):
    def compute_value(weights, scale):
        family = Listed([pk.Measure([2], scale, normalize=False), pk.Measure([0])])
        return pk.worst_case(family, pk.Measure([0, 1, 2], weights), kernel=K.Delta(), eps=0.1, key=key).value

    arguments = jnp.array([6.0, 3, 1]), jnp.ones(1)
    expected = jax.grad(lambda w, scale: 0.1 * scale[0] * jnp.sqrt(w.sum() / w[2]), (0, 1))(*arguments)
    assert_allclose(np.hstack(jax.grad(compute_value, (0, 1))(*arguments)), np.hstack(expected), rtol=1e-4)
