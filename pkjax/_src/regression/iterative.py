"""Eq. (16) by an iterative solver, with the ridge set by a radius or by cross-validation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from pkjax._src.core.precision import (
    cast_floats,
    copy_to_host,
    get_unit_roundoff,
    jit_highest_precision,
)
from pkjax._src.core.pytree import Pytree, map_rows, static, take_rows
from pkjax._src.kernels.operators import select_gram_operator
from pkjax._src.linalg.floating_point import sum_jointly
from pkjax._src.linalg.matrices import Operator
from pkjax._src.linalg.ridge_selection import CrossValidation, DegreesOfFreedom, TargetSpectrum
from pkjax._src.linalg.subspaces import DavidsonOptions, DavidsonProgress, Eigenbasis, Iterate, Vector
from pkjax._src.regression.direct import (
    MIN_RELATIVE_RIDGE,
    TARGET_BATCH_SIZE,
    RegressionProblem,
    RegressionSolution,
    UniquePoints,
    solve_in_spectrum,
)
from pkjax._src.solvers.ridge_solvers import IterativeSolver, Krylov, WeightedGram

_PROBE_COUNT, _MAX_VALIDATION_STEPS = 3, 512
# Cross-validation examines ridges down to its choice over the margin, and at least to this fraction of the
# mean of k(z, z).
_RIDGE_MARGIN, _MAX_SMALLEST_RIDGE = 8, 1e-6
# The relative residual at which a ridge's score is accurate enough to compare.
_COARSE_RTOL = 0.06
_AXIS_NAME = "right_hand_sides"


class _SolverConfig(Pytree):
    solver: IterativeSolver
    max_steps: int = static()


def make_trace_probes(unique_points: UniquePoints) -> Float[Array, "P n"]:
    """Return Hutchinson probes, whose outer products sum to about I, independently of the row order."""
    signs = (
        np.random.default_rng(0).choice([-1, 1], (len(unique_points.points), _PROBE_COUNT)).astype(np.int8).T
    )
    # Padding sorts last, so it doesn't change which signs the other rows get.
    ranks = jnp.argsort(jnp.lexsort([*unique_points.points.T[:3][::-1], unique_points.weights == 0]))
    return (
        jnp.where(unique_points.weights > 0, jnp.asarray(signs)[:, ranks], 0).astype(
            unique_points.points.dtype
        )
        / _PROBE_COUNT**0.5
    )


def _is_within_rtol(
    spectrum: TargetSpectrum, ridge: Array, residual: Array, scale: Array, rtol: Array
) -> Array:
    """Return whether a residual of norm `residual` keeps the fit within `rtol` in the RKHS and in L2."""
    values = spectrum.resolved_eigenvalues * spectrum.compute_solution(ridge)
    squared_norm, mean_square = sum_jointly(values * spectrum.compute_solution(ridge), values**2)
    ridge = jnp.maximum(ridge, MIN_RELATIVE_RIDGE * scale)
    # An eigenvalue s <= scale multiplies the residual by sqrt(s) / (s + ridge) and s / (s + ridge).
    worst_eigenvalue = jnp.minimum(ridge, scale)
    is_norm_accurate = residual * jnp.sqrt(worst_eigenvalue) <= rtol * jnp.sqrt(squared_norm) * (
        worst_eigenvalue + ridge
    )
    return is_norm_accurate & (residual * scale <= rtol * jnp.sqrt(mean_square) * (scale + ridge))


def _compute_residual(
    matrix: WeightedGram, scale: Array, b: Vector, basis: Eigenbasis, spectrum: TargetSpectrum, ridge: Array
) -> tuple[Vector, Array, Array]:
    """Return the part of b - (K_w + ridge) u outside the subspace, its norm, and its rounding error.

    The error is an estimate. The part inside is 0, or in a null space that the minimum-norm solution omits.
    """
    u = spectrum.compute_solution(ridge)
    residual = b - basis.multiply(u) - basis.expand(spectrum.coordinates - spectrum.eigenvalues * u)
    residual_square, b_square = sum_jointly(residual**2, b**2)
    u_norm = jnp.sqrt(u @ u)
    # Errors in different entries of the matrix are independent, so most of them cancel.
    error = get_unit_roundoff(matrix.diagonal) * (
        16 * scale * u_norm / len(b) ** 0.5 + 2 * jnp.sqrt(b_square)
    )
    return (
        residual,
        jnp.sqrt(residual_square),
        error + 4 * get_unit_roundoff(b) * spectrum.eigenvalues.max() * u_norm,
    )


def _fit_to_radius(
    matrix: WeightedGram,
    scale: Array,
    rtol: Array,
    b: Vector,
    basis: Eigenbasis,
    progress: DavidsonProgress,
    radius: Array,
) -> Iterate:
    """Solve eq. (16) in a subspace, for the norm `radius`. A `RidgeRule` once four arguments are bound."""
    spectrum = TargetSpectrum(basis.eigenvalues, basis.project(b), jnp.zeros_like(scale))
    fit = solve_in_spectrum(spectrum, radius)
    residual, norm, error = _compute_residual(matrix, scale, b, basis, spectrum, fit.ridge)
    is_converged, can_converge = _is_within_rtol(
        spectrum, fit.ridge, jnp.stack([norm + error, error]), scale, rtol
    )
    solution = RegressionSolution.from_spectral_fit(
        fit, matrix.sqrt_weights * basis.expand(fit.solution), is_converged
    )
    # If a float64 attempt follows, stop without reducing the residual to the rounding error of float32.
    is_stalled = (
        ~can_converge & (progress.basis_size > 1) & ((matrix.diagonal.dtype != b.dtype) | (norm < error))
    )
    return Iterate(
        result=solution,
        coordinates=fit.solution,
        residual=residual,
        ridge=fit.ridge,
        is_finished=is_converged | is_stalled,
    )


def _find_first_of_suffix(flags: Bool[Array, " G"]) -> Array:
    """Return the first index from which all `flags` are true, or the last index if there is none."""
    return jnp.minimum(jnp.where(flags, 0, jnp.arange(len(flags)) + 1).max(), len(flags) - 1)


def _cross_validate(
    matrix: WeightedGram,
    problem: RegressionProblem,
    step_limit: int,
    b: Vector,
    basis: Eigenbasis,
    progress: DavidsonProgress,
    within_variance: Array,
) -> Iterate:
    """Solve eq. (16) in a subspace, selecting the best converged ridge by cross-validation.

    It is a `RidgeRule` once four arguments are bound, and runs under a `vmap` over the targets and then the
    probes, which estimate the degrees of freedom. It finishes when no other ridge is likely to score better.
    """
    unique_points = problem.unique_points
    scale = problem.mean_diagonal
    is_last = progress.basis_size >= step_limit
    spectrum = TargetSpectrum(basis.eigenvalues, basis.project(b), within_variance)
    ridges = scale * np.geomspace(MIN_RELATIVE_RIDGE, 1e2, 49, dtype=scale.dtype)

    def check_ridge(ridge: Array) -> tuple[Array, Array]:
        _, norm, error = _compute_residual(matrix, scale, b, basis, spectrum, ridge)
        is_coarse = norm + error <= _COARSE_RTOL * ridge * jnp.linalg.norm(spectrum.compute_solution(ridge))
        return is_coarse, _is_within_rtol(spectrum, ridge, norm + error, scale, problem.rtol)

    is_coarse, is_accurate = jax.vmap(check_ridge)(ridges)
    eigenvalues, multiplicities, are_probes_coarse = (
        jax.lax.all_gather(x, _AXIS_NAME)[-_PROBE_COUNT:]
        for x in (spectrum.resolved_eigenvalues, spectrum.coordinates**2, is_coarse)
    )
    dof = DegreesOfFreedom(
        eigenvalues.ravel(),
        multiplicities.ravel(),
        unique_points.weighted_row_count - (unique_points.weights > 0).sum(),
    )
    index = _find_first_of_suffix(is_coarse & are_probes_coarse.all(0) & (~is_last | is_accurate))
    fit = solve_in_spectrum(spectrum, CrossValidation(dof, ridges[index]))
    target_ridge = jnp.maximum(jnp.minimum(fit.ridge / _RIDGE_MARGIN, _MAX_SMALLEST_RIDGE * scale), ridges[0])
    is_explored = ridges[index] <= target_ridge
    # The user's `max_steps` may be too small to reach the best ridge, in which case the fit is unconverged.
    is_final = is_last & fit.is_interior if getattr(problem.solver, "max_steps", None) else is_last
    is_converged = (is_final | is_explored) & check_ridge(fit.ridge)[1] & jnp.isfinite(fit.norm)
    solution = RegressionSolution.from_spectral_fit(
        fit, matrix.sqrt_weights * basis.expand(fit.solution), is_converged
    )

    is_probe = jax.lax.axis_index(_AXIS_NAME) >= jax.lax.axis_size(_AXIS_NAME) - _PROBE_COUNT
    next_index = jnp.where(is_coarse, 0, jnp.arange(len(ridges))).max()
    next_ridge = jnp.where(is_explored & ~is_probe, fit.ridge, ridges[next_index])
    residual = _compute_residual(matrix, scale, b, basis, spectrum, next_ridge)[0]
    return Iterate(
        result=solution,
        coordinates=fit.solution,
        residual=residual,
        ridge=next_ridge,
        is_finished=is_converged | is_probe | ~jnp.isfinite(fit.norm),
    )


@jit_highest_precision
def _solve_with_operator(
    problem: RegressionProblem, gram: Operator, config: _SolverConfig
) -> tuple[RegressionSolution, Array]:
    unique_points = problem.unique_points
    solver = config.solver
    target_count = len(problem.targets)
    sqrt_weights = jnp.sqrt(unique_points.weights)
    diagonal = problem.kernel.diagonal(unique_points.points)
    matrix = WeightedGram(gram, diagonal.astype(gram.dtype), sqrt_weights)
    prepared = solver.prepare(matrix)
    (scale,) = sum_jointly(unique_points.weights * diagonal)

    def solve_target(
        b: Vector, within_variance: Array, radius: Array | None
    ) -> tuple[RegressionSolution, Array]:
        if radius is None:
            step_limit = min(solver.get_step_limit(config.max_steps), len(b))
            rule = functools.partial(_cross_validate, matrix, problem, step_limit, b)
            options = DavidsonOptions(b, scale / len(b), step_limit, axis_name=_AXIS_NAME)
        else:
            rule = functools.partial(_fit_to_radius, matrix, scale, problem.rtol, b)
            # The ridge is at most |b|^2 / (4 radius^2), and usually about half of that.
            options = DavidsonOptions(b, sum_jointly(b**2)[0] / (8 * radius**2), config.max_steps)
        parameter = within_variance if radius is None else radius
        return take_rows(solver.solve(matrix, prepared, rule, parameter[None], options), 0)

    def solve_batch(targets: Array, radii: Array | None) -> tuple[RegressionSolution, Array]:
        means, within_variance = map_rows(unique_points.aggregate_targets, targets)
        if radii is not None:
            return map_rows(solve_target, sqrt_weights * means, within_variance, radii)
        rhs = jnp.vstack([sqrt_weights * means, make_trace_probes(unique_points)])
        within_variance = jnp.pad(within_variance, (0, _PROBE_COUNT))
        return take_rows(
            map_rows(solve_target, rhs, within_variance, None, axis_name=_AXIS_NAME), slice(len(targets))
        )

    if target_count <= TARGET_BATCH_SIZE:
        return solve_batch(problem.targets, problem.radius)
    batch_count = -(-target_count // TARGET_BATCH_SIZE)
    batch_indices = np.resize(np.arange(target_count), (batch_count, -(-target_count // batch_count)))
    batches = take_rows((problem.targets, problem.radius), batch_indices)
    outputs = jax.lax.map(lambda batch: solve_batch(*batch), batches)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:target_count], outputs)


def solve_iteratively(
    problem: RegressionProblem, solver: IterativeSolver, dtype: DTypeLike, max_steps: int
) -> tuple[RegressionSolution, Array]:
    """Solve eq. (16) with Gram products in `dtype`. Returns the solution and each target's step count.

    `max_steps` applies unless `solver` sets its own limit.
    """
    has_few_products = dtype != problem.rtol.dtype and solver.takes_few_steps
    kernel, points = cast_floats((problem.kernel, problem.unique_points.points), dtype)
    vector_count = len(problem.targets) + _PROBE_COUNT * (problem.radius is None)
    gram = select_gram_operator(
        kernel, points, problem.row_count, None, has_few_products=has_few_products, vector_count=vector_count
    )
    return _solve_with_operator(problem, gram, _SolverConfig(solver, max_steps))


def solve_with_validation(problem: RegressionProblem) -> tuple[RegressionSolution, Array]:
    """Run `solve_iteratively` for `radius="auto"`.

    Only a Krylov subspace is independent of the ridge, so `Krylov` selects the radius for any other solver.
    """
    solver = problem.solver or Krylov()
    dtype = problem.rtol.dtype
    assert isinstance(solver, IterativeSolver)
    if isinstance(solver, Krylov):
        return solve_iteratively(problem, solver, dtype, _MAX_VALIDATION_STEPS)
    validated, _ = copy_to_host(solve_with_validation(problem._replace(solver=None)))
    radius = validated.norm + np.finfo(dtype).tiny ** 0.25
    solution, step_count = copy_to_host(
        solve_iteratively(problem._replace(radius=radius), solver, dtype, solver.default_max_steps)
    )
    solution = solution._replace(
        ridge=validated.ridge,
        is_interior=validated.is_interior,
        is_converged=solution.is_converged & validated.is_converged,
    )
    return solution, step_count
