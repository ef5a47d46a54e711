"""Convergence, step limits and statistics of the solvers."""

import jax
import numpy as np
import optax
import pytest
from support import reference
from support.responses import assert_brackets, make_measures

import pkjax as pk
from pkjax import kernels as K
from pkjax.solvers import GradientDescent, Krylov, Preconditioned

pytestmark = pytest.mark.default_xla_settings


@pytest.mark.parametrize("optimizer", [optax.adam(1e-3), optax.adam(1.0), optax.sgd(0.1), optax.lbfgs()])
def test_gradient_descent_converges_with_each_optimizer_at_low_rank(optimizer):
    rho, nu = make_measures(0, n=60)
    result = pk.response(rho, nu, kernel=K.Laplace(), eps=0.05, solver=GradientDescent(optimizer, rank=8))
    assert_brackets(result, reference.compute_response("Laplace", rho, nu, 0.05))


@pytest.mark.parametrize(
    "solver",
    [Krylov(max_steps=2), GradientDescent(max_steps=2, rank=1), GradientDescent(optax.set_to_zero(), 50)],
)
def test_solver_reports_non_convergence_at_max_steps(solver):
    rho, nu = make_measures(0, n=60)

    def compute_response(eps, **options):
        return pk.response(rho, nu, kernel=K.Laplace(), eps=eps, solver=solver, **options)

    result = compute_response(0.01, throw=False)
    assert not result.converged and result.upper > 1.001 * result.lower
    assert 1 <= result.stats.step_count <= solver.max_steps
    assert result.lower <= reference.compute_response("Laplace", rho, nu, 0.01) <= result.upper
    with pytest.raises(pk.ConvergenceError, match="throw=False"):
        compute_response(0.01)
    if isinstance(solver, Krylov):
        assert np.isnan(jax.jit(jax.value_and_grad(lambda eps: compute_response(eps).value))(0.01)).all()


@pytest.mark.parametrize(
    ("point_count", "rtol", "solver", "dtype"),
    [
        (12, 1e-3, "Spectral", "float64"),
        (400, 1e-3, "Krylov", "float32"),
        (400, 1e-7, "Preconditioned", "float64"),
    ],
)
def test_solver_stats_name_the_converged_attempt(point_count, rtol, solver, dtype):
    rho, nu = make_measures(0, n=point_count)
    result = pk.response(rho, nu, kernel=K.Laplace(), eps=0.05, rtol=rtol)
    assert_brackets(result, reference.compute_response("Laplace", rho, nu, 0.05), rtol)
    assert (result.stats.solver, result.stats["dtype"]) == (solver, dtype)
    assert (result.stats.step_count > 0) == (solver != "Spectral")


def test_solver_step_count_is_needed_for_convergence():
    rho, nu = make_measures(0, n=60)

    def compute_response(max_steps):
        solver = Preconditioned(rank=2, max_steps=max_steps)
        return pk.response(rho, nu, kernel=K.Laplace(), eps=0.05, solver=solver, throw=False)

    step_count = int(compute_response(30).stats.step_count)
    assert compute_response(step_count).converged and not compute_response(step_count // 2).converged


def test_preconditioned_needs_fewer_steps_than_krylov():
    rho, nu = make_measures(0, n=400, m=30)
    expected = reference.compute_response("Gaussian", rho, nu, 1e-3)
    options = {"kernel": K.Gaussian(), "eps": 1e-3, "throw": False}
    assert_brackets(
        pk.response(rho, nu, solver=Preconditioned(rank=128, max_steps=4), **options),
        expected,
        bound_rtol=1e-6,
    )
    krylov_result = pk.response(rho, nu, solver=pk.solvers.Krylov(16), **options)
    assert not krylov_result.converged and krylov_result.lower <= expected <= krylov_result.upper


def test_solver_subclass_takes_integer_string_and_float_fields():
    class Nystrom(pk.solvers.IterativeSolver):
        rank: int = 2
        max_steps: int = 50
        mode: str = "low rank"
        ridge_scale: float = 1.0

        def prepare(self, matrix):
            return matrix.create_preconditioner(self.rank if self.mode == "low rank" else 4)

        def create_direction_function(self, matrix, prepared):
            return lambda residual, ridge: prepared.apply(residual, self.ridge_scale * ridge)

    rho, nu = pk.Measure([1.0]), pk.Measure([0, 0.5, 2, 3])
    assert jax.tree.leaves(Nystrom()) == [1.0]
    result = pk.response(rho, nu, kernel=K.Laplace(), eps=0.1, solver=Nystrom())
    assert_brackets(result, reference.compute_response("Laplace", rho, nu, 0.1))
