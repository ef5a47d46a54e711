"""Derivatives of a solved regression by the implicit function theorem.

The solvers are never differentiated. The normal equations are solved again at the selected ridge, and the
ridge is differentiated through the equation that defines it, so derivatives of every order are correct.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pkjax._src.core.control_flow import solve_dense
from pkjax._src.core.precision import TripleFloat32, get_unit_roundoff, jit_highest_precision, run_in_float64
from pkjax._src.core.pytree import map_rows
from pkjax._src.kernels.operators import build_gram_operator
from pkjax._src.kernels.tiles import multiply_gram, multiply_symmetric_gram
from pkjax._src.linalg.floating_point import safe_divide, safe_sqrt
from pkjax._src.linalg.ridge_selection import compute_log_gcv, get_likelihood_weight
from pkjax._src.regression.direct import (
    MIN_RELATIVE_RIDGE,
    RegressionProblem,
    compute_feature_covariance,
    compute_nystrom_whitener,
)
from pkjax._src.regression.iterative import make_trace_probes


class _RidgeFit(NamedTuple):
    coefficients: Array
    squared_norm: Array
    residual: Array
    # Lazy, since only cross-validation needs the residual degrees of freedom.
    compute_dof: Callable[[], Array]
    # The limit of the fit as the ridge tends to 0, without large coefficients in the null space.
    compute_min_norm_solution: Callable[[], Array]


# Maps the mean of y at each point, and a ridge, to the solution of the normal equations.
_RidgeSystem = Callable[[Array, Array], _RidgeFit]


def _make_nystrom_system(problem: RegressionProblem, pivots: Int[Array, " r"]) -> _RidgeSystem:
    kernel, points, weights = problem.kernel, problem.unique_points.points, problem.unique_points.weights
    centers = points[pivots]
    whitener = compute_nystrom_whitener(kernel, points, pivots)
    moments = compute_feature_covariance(kernel, points, weights, centers, whitener)

    def solve_at_ridge(means: Array, ridge: Array) -> _RidgeFit:
        target = whitener @ multiply_gram(kernel, centers, points, (weights * means)[None])[0]
        matrix = moments + ridge * jnp.eye(len(pivots))
        theta = solve_dense(matrix, target)
        residual = weights @ means**2 - theta @ (target + ridge * theta)
        return _RidgeFit(
            coefficients=theta @ whitener,
            squared_norm=theta @ theta,
            residual=jax.nn.relu(residual),
            compute_dof=lambda: (
                problem.unique_points.weighted_row_count - solve_dense(matrix, moments).trace()
            ),
            compute_min_norm_solution=lambda: theta @ whitener,
        )

    return solve_at_ridge


def _make_cg_solver(problem: RegressionProblem) -> Callable[[Array, Array], Array]:
    """Return `solve(ridge, v)`, which solves (W K + ridge) c = v by conjugate gradients.

    The system is symmetrized on the rows of positive weight, and the other rows are solved by substitution.
    """
    kernel, points, weights = problem.kernel, problem.unique_points.points, problem.unique_points.weights
    gram, sqrt_weights = jax.lax.stop_gradient(
        (build_gram_operator(kernel, points), jnp.sqrt(jax.lax.stop_gradient(weights)))
    )

    def solve(ridge: Array, v: Array) -> Array:
        fixed_ridge = jax.lax.stop_gradient(ridge)

        def multiply_kernel(x: Array) -> Array:
            return gram(x[None])[0]

        def solve_symmetrized(b: Array) -> Array:
            def multiply_symmetrized(x: Array) -> Array:
                return sqrt_weights * multiply_kernel(sqrt_weights * x) + fixed_ridge * x

            x = jax.scipy.sparse.linalg.cg(
                multiply_symmetrized, b, tol=get_unit_roundoff(b) ** 0.6, maxiter=2 * len(b)
            )[0]
            return x * jnp.where(
                jnp.linalg.norm(multiply_symmetrized(x) - b) <= 1e-5 * jnp.linalg.norm(b), 1, jnp.nan
            )

        def solve_forward(_: object, b: Array) -> Array:
            unweighted_part = jnp.where(sqrt_weights > 0, 0, b / fixed_ridge)
            return unweighted_part + sqrt_weights * solve_symmetrized(
                safe_divide(b, sqrt_weights) - sqrt_weights * multiply_kernel(unweighted_part)
            )

        def solve_transposed(_: object, b: Array) -> Array:
            x = solve_symmetrized(sqrt_weights * b)
            return jnp.where(
                sqrt_weights > 0,
                safe_divide(x, sqrt_weights),
                (b - multiply_kernel(sqrt_weights * x)) / fixed_ridge,
            )

        def multiply_system(coefficients: Array) -> Array:
            return (
                weights * multiply_symmetric_gram(kernel, points, coefficients[None])[0]
                + ridge * coefficients
            )

        return jax.lax.custom_linear_solve(multiply_system, v, solve_forward, solve_transposed)

    return solve


def _make_full_system(problem: RegressionProblem, is_iterative: bool) -> _RidgeSystem:
    unique_points = problem.unique_points
    weights = unique_points.weights
    sqrt_weights = safe_sqrt(weights)

    def solve_directly(ridge: Array, v: Array) -> Array:
        gram = problem.kernel.block(unique_points.points, unique_points.points)
        return solve_dense(weights[:, None] * gram + ridge * jnp.eye(len(v)), v)

    solve = _make_cg_solver(problem) if is_iterative else solve_directly

    def solve_at_ridge(means: Array, ridge: Array) -> _RidgeFit:
        coefficients = solve(ridge, weights * means)
        values = multiply_symmetric_gram(problem.kernel, unique_points.points, coefficients[None])[0]

        def compute_dof() -> Array:
            probes = make_trace_probes(unique_points) if is_iterative else jnp.diag(jnp.sign(sqrt_weights))
            rhs = sqrt_weights * probes
            solutions = jax.vmap(solve, (None, 0))(ridge, rhs) if is_iterative else solve(ridge, rhs.T).T
            return (
                unique_points.weighted_row_count
                - (weights > 0).sum()
                + ridge * (probes * safe_divide(solutions, sqrt_weights)).sum()
            )

        return _RidgeFit(
            coefficients=coefficients,
            squared_norm=coefficients @ values,
            residual=weights @ (means - values) ** 2,
            compute_dof=compute_dof,
            compute_min_norm_solution=lambda: coefficients - ridge * solve(ridge, coefficients),
        )

    return solve_at_ridge


@run_in_float64
@jit_highest_precision
def solve_implicit(
    problem: RegressionProblem, pivots: Array | None, ridges: Float[Array, " T"], is_interior: Array
) -> tuple[TripleFloat32, Array, Array]:
    """Return the coefficients, norms and ridges of eq. (16) as differentiable functions of `problem`.

    `ridges` are those that a solver selected, and `is_interior` says which are inside their search range.
    `pivots` are the indices of the Nystrom centers, or None for an exact fit.
    """
    system = (
        _make_full_system(problem, problem.is_iterative)
        if pivots is None
        else _make_nystrom_system(problem, pivots)
    )
    scale = problem.mean_diagonal
    row_count = problem.unique_points.weighted_row_count
    fixed_scale = jax.lax.stop_gradient(scale)

    def solve_target(
        y: Array, radius: Array | None, ridge: Array, is_interior: Array
    ) -> tuple[Array, Array, Array]:
        means, within_variance = problem.unique_points.aggregate_targets(y)
        initial_log_ridge = jnp.log(
            jnp.where(is_interior, ridge, jnp.maximum(ridge, MIN_RELATIVE_RIDGE * fixed_scale))
        )

        def compute_scores(log_ridge: Array) -> tuple[Array, Array]:
            """Return the log GCV score, and the derivative of the marginal likelihood term."""
            fit = system(means, jnp.exp(log_ridge))
            residual = fit.residual + within_variance
            penalty = jnp.exp(log_ridge) * fit.squared_norm
            dof = fit.compute_dof()
            log_gcv = compute_log_gcv(residual, dof, jnp.exp(log_ridge))
            return log_gcv, safe_divide(penalty, residual + penalty) + dof / row_count - 1

        def compute_optimality(log_ridge: Array) -> Array:
            if radius is None:
                _, error, likelihood_derivative = jax.jvp(
                    compute_scores, (log_ridge,), (jnp.ones_like(log_ridge),), has_aux=True
                )
                error += get_likelihood_weight(row_count) * likelihood_derivative
            else:
                error = system(means, jnp.exp(log_ridge)).squared_norm - radius**2
            return jnp.where(is_interior, error, log_ridge - initial_log_ridge - jnp.log(scale / fixed_scale))

        log_ridge = jax.lax.custom_root(
            compute_optimality,
            initial_log_ridge,
            lambda _, log_ridge: log_ridge,
            lambda linearized, y: y / linearized(jnp.ones_like(y)),
        )
        fit = system(means, jnp.exp(log_ridge))
        is_unconstrained = ~is_interior & (ridge < 2 * MIN_RELATIVE_RIDGE * fixed_scale)
        coefficients = jnp.where(is_unconstrained, fit.compute_min_norm_solution(), fit.coefficients)
        return coefficients, safe_sqrt(fit.squared_norm), jnp.where(ridge > 0, jnp.exp(log_ridge), 0)

    coefficients, norms, ridges = map_rows(solve_target, problem.targets, problem.radius, ridges, is_interior)
    return TripleFloat32.from_array(coefficients), norms, ridges
