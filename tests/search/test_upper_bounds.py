"""Upper bounds on the response of an MDP, and their gradients."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.mdps import PAIR_KERNEL, enumerate_step_responses, make_random_problem

from pkjax import kernels as K
from pkjax._src.core.precision import float64_context, jit_highest_precision
from pkjax._src.mdp import planning
from pkjax._src.search import upper_bounds
from pkjax._src.search.batched_response import EmbeddedMDP
from pkjax._src.search.search_problem import build_float64_problem
from pkjax._src.search.upper_bounds import (
    Multipliers,
    compute_multiplier_bounds,
    compute_squared_bounds,
    get_final_steps,
)

pytestmark = pytest.mark.default_xla_settings


@jit_highest_precision
def compute_all_bounds(problem, weights, eps, multipliers):
    support = problem.build_support()
    embedded_mdp = EmbeddedMDP.from_layout(problem.parts[0], problem.kernel, support)
    factorization = support.factorize(weights, eps)
    two_copy_bounds = upper_bounds.compute_two_copy_bounds(
        embedded_mdp,
        factorization,
        jax.numpy.exp(multipliers.log_ridges[0]),
        1 + 0 * factorization.sqrt_weights,
    )
    upper_bound = upper_bounds.compute_mdp_upper_bound(
        embedded_mdp, factorization, upper_bounds.bound_point_responses(embedded_mdp, factorization), 0 * eps
    )
    return two_copy_bounds, compute_multiplier_bounds(embedded_mdp, factorization, multipliers), upper_bound


@pytest.mark.parametrize(
    ("by_step", "kernel_name"), list(itertools.product([False, True], ["Laplace", "Linear"]))
)
def test_upper_bounds_hold_for_arbitrary_multipliers(by_step, kernel_name):
    """300 MDPs in total, with terminations, unreachable states, zero weights in nu and a singular kernel."""
    for seed in range(75):
        mdp, nu, eps = make_random_problem(seed, by_step, state_count=3)
        rng = np.random.default_rng(seed)
        expected = enumerate_step_responses(mdp, nu, eps, kernel_name)
        problem = build_float64_problem((mdp,), K.StateAction(getattr(K, kernel_name)()), mdp.points)
        final_steps = get_final_steps(problem.parts[0])
        vectors = rng.normal(size=(len(final_steps), 4, 6, 2)) * expected.max() * rng.choice([0, 0.01, 0.3])
        multipliers = Multipliers(rng.normal(0, 2, len(final_steps)), vectors, final_steps)
        with float64_context():
            two_copy_bounds, multiplier_bounds, upper_bound = map(
                np.asarray, compute_all_bounds(problem, nu.weights, eps, multipliers)
            )
        assert (
            expected <= np.minimum(two_copy_bounds, multiplier_bounds) * (1 + 1e-8)
        ).all() and expected.max() <= upper_bound * (1 + 1e-8)
        if not vectors.any() and not by_step:
            assert_allclose(multiplier_bounds, two_copy_bounds, rtol=1e-6)


@jit_highest_precision
def compute_soft_bound_and_gradient(problem, weights, multipliers):
    support = problem.build_support()
    embedded_mdp = EmbeddedMDP.from_layout(problem.parts[0], problem.kernel, support)
    factorization = support.factorize(weights, 0.1)

    def compute_total(multipliers):
        return compute_squared_bounds(
            embedded_mdp, factorization, multipliers, 1 + 0 * factorization.sqrt_weights, 0.01
        ).sum()

    return jax.value_and_grad(compute_total)(multipliers)


@pytest.mark.no_xla_optimizations
def test_squared_bounds_gradient_matches_finite_differences_for_dense_and_sparse_dynamics():
    mdp, nu, _ = make_random_problem(5, by_step=True, state_count=3)
    rng = np.random.default_rng(0)
    dense = build_float64_problem((mdp,), PAIR_KERNEL, mdp.points)
    probabilities, successors = planning.sparsify_transitions(mdp.transitions)
    sparse_part = dense.parts[0]._replace(
        dynamics=planning._SparseDynamics(mdp.initial, probabilities, 4, successors)
    )
    sparse = dense._replace(parts=(sparse_part,))
    multipliers = Multipliers(rng.normal(size=4), 0.1 * rng.normal(size=(4, 4, 6, 2)), (0, 1, 2, 3))
    direction = 1e-6 * rng.normal(size=multipliers.vectors.shape)
    with float64_context():
        forward_value, backward_value = (
            float(
                compute_soft_bound_and_gradient(dense, nu.weights, multipliers._replace(vectors=vectors))[0]
            )
            for vectors in (multipliers.vectors + direction, multipliers.vectors - direction)
        )
        for problem in dense, sparse:
            value, gradient = jax.device_get(
                compute_soft_bound_and_gradient(problem, nu.weights, multipliers)
            )
            assert_allclose(value, (forward_value + backward_value) / 2, rtol=1e-8)
            assert_allclose(
                np.vdot(gradient.vectors, direction), (forward_value - backward_value) / 2, rtol=1e-5
            )
