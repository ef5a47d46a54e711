"""The certified mixed-precision solve of eq. (38), and its derivative by the envelope theorem.

The solver's vectors and the certificate are always in the widest dtype of the device.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from pkjax._src.core.control_flow import run_until_converged
from pkjax._src.core.devices import get_device_count
from pkjax._src.core.precision import (
    TripleFloat32,
    cast_floats,
    copy_to_host,
    jit_highest_precision,
    run_in_float64,
)
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.validation import AnyArray, is_traced
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.kernels.operators import StreamedGram, select_gram_operator
from pkjax._src.kernels.tiles import (
    count_exact_roundings,
    multiply_exactly,
    multiply_gram,
    multiply_symmetric_gram,
)
from pkjax._src.linalg.floating_point import (
    RoundingErrors,
    bound_rounding_error,
    estimate_statistical_error,
    safe_divide,
    safe_sqrt,
    sum_compensated,
    sum_jointly,
)
from pkjax._src.linalg.matrices import Operator, RowVectors
from pkjax._src.linalg.response_bounds import CandidateFunction, MeasureSummary, certify_candidate
from pkjax._src.linalg.subspaces import DavidsonOptions
from pkjax._src.response.problem import (
    GramSparsity,
    Proposal,
    ResponseInputs,
    ResponseProblem,
    RightHandSide,
    merge_equal_points,
    propose_g,
)
from pkjax._src.solvers.ridge_solvers import (
    MAX_SPECTRAL_POINTS,
    Solver,
    SolverStats,
    Spectral,
    WeightedGram,
    select_iterative_solver,
)

# Up to this many points, an ordinary sum has about as few roundings as an exact one.
_MAX_PLAIN_SUM_POINTS = 64
# Up to this many points, any unconverged solve is retried by factorization, which also has less rounding.
_MAX_CHEAP_FACTORIZATION_POINTS = 2048

_Inputs = TypeVar("_Inputs")
_Options = TypeVar("_Options")
_Solution = TypeVar("_Solution")


class SolverOptions(Pytree):
    # None selects a solver for each attempt.
    solver: Solver | None
    rtol: Float[AnyArray, ""] | np.float64
    try_float32: bool = static()
    sparsity: GramSparsity


class _CertifiedSolution(NamedTuple):
    lower: Float[Array, " E"]
    upper: Float[Array, " E"]
    g: TripleFloat32
    # Coefficients on `ResponseInputs.points` of a feasible function whose mean is at least `lower`.
    witness: TripleFloat32
    # For the derivative: the g that gave the witness, and the multipliers of |f| <= 1 and |f|_nu <= eps.
    witness_g: TripleFloat32
    multipliers: Float[Array, "E 2"]
    is_converged: Bool[Array, " E"]
    stats: SolverStats
    # False on a device without float64, where rounding errors are assumed to be independent.
    is_worst_case: Bool[AnyArray, " E"]


class _AttemptPrecision(Pytree):
    # Whether the products are in the widest dtype. Such problems may cancel enough to need exact sums.
    is_precise: bool = static()

    def has_exact_products(self, problem: ResponseProblem) -> bool:
        kernel, nu, rho, eps = problem.inputs
        is_large = max(len(nu.points), len(rho.points)) > _MAX_PLAIN_SUM_POINTS
        return self.is_precise and is_large and eps.dtype == np.float64 and not kernel.finite

    def get_rounding(self, problem: ResponseProblem) -> RoundingErrors:
        kernel, nu, rho, eps = problem.inputs
        nu_size, width = nu.points.shape
        term_count = max(len(nu.points), len(rho.points))
        if kernel.finite:
            term_count = nu_size + len(rho.points) + jax.eval_shape(kernel.features, nu.points).shape[1]
        elif self.has_exact_products(problem):
            term_count = count_exact_roundings(term_count)
        if eps.dtype != np.float64:
            product_error = sum_error = estimate_statistical_error(eps, term_count, width)
        else:
            # The 4 covers what follows the product: an exact sum over rho or nu, and two additions.
            product_error = bound_rounding_error(eps, term_count + 4, width)
            sum_error = bound_rounding_error(eps, nu_size, 0)
        return RoundingErrors(
            weight_error=problem.weight_error,
            product_error=product_error,
            sum_error=sum_error,
            error_norm_order=1 if eps.dtype == np.float64 else 2,
            is_factored=kernel.finite,
        )


class _UnmatchedEmbedding(NamedTuple):
    """The embedding of rho's unmatched part."""

    # At nu's points, and in the kernel's features if it has them.
    values: Float[Array, " n"]
    features: Array | None
    squared_norm: Float[Array, ""]
    summary: MeasureSummary


@jit_highest_precision
def _embed_unmatched(problem: ResponseProblem, attempt: _AttemptPrecision) -> _UnmatchedEmbedding:
    kernel, nu, rho, _ = problem.inputs
    sparsity = problem.sparsity
    nu_size = len(nu.points)
    points = problem.inputs.points
    weights = jnp.pad(rho.weights, (nu_size, 0))[None]
    norms = safe_sqrt(kernel.diagonal(points))

    def multiply(kernel: Kernel, points: Points, v: RowVectors) -> RowVectors:
        """Multiply the Gram matrix of all points by rows `v` that are 0 on the points of nu."""
        if sparsity.blocks is not None:
            return StreamedGram(kernel, points, blocks=sparsity.blocks)(v)
        nu_points, rho_points = jnp.split(points, [nu_size])
        v = v[:, nu_size:]
        row_counts = sparsity.nu_row_count, sparsity.rho_row_count
        nu_values = multiply_gram(kernel, nu_points, rho_points, v, row_counts)
        return jnp.hstack([nu_values, multiply_symmetric_gram(kernel, rho_points, v, sparsity.rho_row_count)])

    if attempt.has_exact_products(problem):
        values = multiply_exactly(multiply, kernel, points, norms, weights)[0]
    else:
        values = multiply(kernel, points, weights)[0]
    features = rho.weights @ kernel.features(rho.points) if kernel.finite else None
    weighted_norms = jnp.abs(rho.weights) * norms[nu_size:]
    order = attempt.get_rounding(problem).error_norm_order
    l1_norm, power_sum, rho_l1_norm = sum_jointly(
        weighted_norms, weighted_norms**order, jnp.abs(problem.original_rho_weights) * norms[nu_size:]
    )
    summary = MeasureSummary(
        point_norms=norms[:nu_size],
        sqrt_weights=jnp.sqrt(nu.weights),
        matched_weights=problem.matched_weights,
        unmatched_l1_norm=l1_norm,
        unmatched_error_norm=power_sum ** (1 / order),
        rho_l1_norm=rho_l1_norm,
    )
    return _UnmatchedEmbedding(
        values=values[:nu_size],
        features=features,
        squared_norm=sum_compensated(rho.weights * values[nu_size:]),
        summary=summary,
    )


@jit_highest_precision
def _propose_candidates(
    problem: ResponseProblem,
    embedding: _UnmatchedEmbedding,
    gram: Operator,
    solver: Solver,
    rtol: Array,
    attempt: _AttemptPrecision,
) -> tuple[Proposal, Array]:
    """Return the solver's candidates for eq. (38), and its step count, for each eps."""
    summary = embedding.summary
    sqrt_weights = summary.sqrt_weights
    matrix = WeightedGram(gram, (summary.point_norms**2).astype(gram.dtype), sqrt_weights)
    y0 = safe_divide(problem.matched_weights, sqrt_weights)
    rhs = RightHandSide(
        b=sqrt_weights * embedding.values,
        y0=y0,
        squared_norm=embedding.squared_norm,
        l1_norm=summary.unmatched_l1_norm,
    )
    product_error = attempt.get_rounding(problem).product_error
    rule = functools.partial(
        propose_g, matrix, rhs, rtol, product_error=product_error, has_alternatives=attempt.is_precise
    )
    eps = problem.inputs.eps
    max_steps = solver.default_max_steps if attempt.is_precise else solver.capacity
    options = DavidsonOptions(rhs.b - eps[0] ** 2 * y0, eps[0] ** 2, max_steps, first_direction=y0)
    return solver.solve(matrix, solver.prepare(matrix), rule, eps, options)


@jit_highest_precision
def _certify_proposal(
    problem: ResponseProblem,
    embedding: _UnmatchedEmbedding,
    proposal: Proposal,
    rtol: Array,
    attempt: _AttemptPrecision,
) -> dict[str, Any]:
    """Bound eq. (38) from `proposal`. Returns the fields of `_CertifiedSolution` up to `is_converged`."""
    kernel, nu, rho, eps = problem.inputs
    sparsity = problem.sparsity
    summary = embedding.summary
    coefficients = proposal.coefficients.swapaxes(0, 1)
    candidate_count = len(coefficients)
    mismatch_count = max(candidate_count - 1, 1)
    unmatched_coefficients = (np.arange(candidate_count)[:, None] < mismatch_count).astype(eps.dtype)

    def multiply(kernel: Kernel, points: Points, v: RowVectors) -> RowVectors:
        return StreamedGram(kernel, points, row_count=sparsity.nu_row_count, blocks=sparsity.nu_blocks)(v)

    if (features := kernel.features(nu.points)) is not None and embedding.features is not None:
        feature_weights = unmatched_coefficients[..., None] * embedding.features + coefficients @ features
        values, unmatched_mean = jnp.inner(feature_weights, features), feature_weights @ embedding.features
    else:
        v = coefficients.reshape(-1, len(nu.points))
        if attempt.has_exact_products(problem):
            v = multiply_exactly(multiply, kernel, nu.points, summary.point_norms, v)
        else:
            v = multiply(kernel, nu.points, v)
        values = unmatched_coefficients[..., None] * embedding.values + v.reshape(coefficients.shape)
        unmatched_mean = unmatched_coefficients * embedding.squared_norm + sum_compensated(
            coefficients * embedding.values
        )
    candidate = CandidateFunction(
        unmatched_coefficient=unmatched_coefficients,
        coefficients=coefficients,
        values=values,
        unmatched_mean=unmatched_mean,
    )
    bounds = certify_candidate(candidate, summary, jnp.asarray(eps), attempt.get_rounding(problem))

    def select_rows(rows: AnyArray, index: Array) -> Array:
        """Return rows[index[e], e] for each eps index e."""
        return rows[0] if candidate_count == 1 else jnp.asarray(rows)[index, np.arange(len(eps))]

    upper_index = jnp.nan_to_num(bounds.upper[:mismatch_count], nan=np.inf).argmin(0)
    lower_index = jnp.nan_to_num(bounds.lower).argmax(0)
    # The last witness is paired with the g for a ridge of 0, which precedes it.
    paired_index = jnp.minimum(lower_index, mismatch_count - 1)
    lower, upper = select_rows(bounds.lower, lower_index), select_rows(bounds.upper, upper_index)
    scale = select_rows(bounds.scale, lower_index)[:, None]
    unmatched_coefficient = select_rows(
        np.broadcast_to(unmatched_coefficients, bounds.scale.shape), lower_index
    )[:, None]
    nu_multiplier = (select_rows(bounds.penalty, paired_index) / eps**2)[:, None]

    def compute_g(index: Array) -> Array:
        # Dividing by a tiny weight magnifies rounding. At the optimum, g is also a multiple of the witness.
        return jnp.where(
            nu.weights > jnp.finfo(eps.dtype).eps ** 1.5,
            safe_divide(problem.matched_weights - select_rows(coefficients, index), nu.weights),
            nu_multiplier * scale * select_rows(values, lower_index),
        )[:, problem.canonical_indices]

    witness = scale * jnp.hstack(
        [select_rows(coefficients, lower_index), unmatched_coefficient * rho.weights]
    )
    multipliers = jnp.hstack([safe_divide(unmatched_coefficient, scale), nu_multiplier])
    return {
        "lower": lower,
        "upper": upper,
        "g": compute_g(upper_index),
        "witness": witness,
        "witness_g": compute_g(paired_index),
        "multipliers": multipliers,
        "is_converged": upper - lower <= rtol * lower,
    }


def _run_attempts(inputs: ResponseInputs, options: SolverOptions) -> _CertifiedSolution:
    """Solve in float32 if allowed, then in the widest dtype, then by factorization, until converged."""
    sparsity = options.sparsity
    problem = merge_equal_points(inputs, sparsity)
    nu_size = len(inputs.nu.points)
    widest_dtype = inputs.eps.dtype
    dtypes: list[DTypeLike] = [widest_dtype]
    if options.try_float32 and widest_dtype != np.float32:
        dtypes.insert(0, np.float32)
    solvers = [options.solver or select_iterative_solver(nu_size, dtype) for dtype in dtypes]
    names = tuple(type(solver).__name__ for solver in [*solvers, Spectral()])

    def run_attempt(index: int, solver: Solver, dtype: DTypeLike) -> _CertifiedSolution:
        attempt = _AttemptPrecision(is_precise=dtype == widest_dtype)
        embedding = _embed_unmatched(problem, attempt)
        gram = select_gram_operator(
            *cast_floats((inputs.kernel, inputs.nu.points), dtype), sparsity.nu_row_count, sparsity.nu_blocks
        )
        proposal, step_count = _propose_candidates(problem, embedding, gram, solver, options.rtol, attempt)
        fields = _certify_proposal(problem, embedding, proposal, options.rtol, attempt)
        stats = SolverStats.create(step_count, index, dtype, names)
        is_worst_case = np.full(len(inputs.eps), widest_dtype == np.float64)
        return copy_to_host(_CertifiedSolution(**fields, stats=stats, is_worst_case=is_worst_case))

    attempts = (functools.partial(run_attempt, i, solver, dtypes[i]) for i, solver in enumerate(solvers))
    solution = run_until_converged(lambda solution: solution.is_converged.all(), attempts)
    # A trace would compile a factorization, and reserve its memory, for the rare call that needs it.
    if (
        not is_traced(solution)
        and options.solver is None
        and nu_size <= MAX_SPECTRAL_POINTS
        and get_device_count() == 1
    ):
        is_at_step_limit = solution.stats.step_count >= solvers[-1].default_max_steps
        if (~solution.is_converged & (is_at_step_limit | (nu_size <= _MAX_CHEAP_FACTORIZATION_POINTS))).any():
            candidates = solution, run_attempt(len(solvers), Spectral(), widest_dtype)
            solution = max(candidates, key=lambda candidate: np.min(candidate.lower / candidate.upper))
    g, witness, witness_g = map(TripleFloat32.from_array, (solution.g, solution.witness, solution.witness_g))
    return solution._replace(g=g, witness=witness, witness_g=witness_g)


_run_attempts_jitted = jax.jit(_run_attempts)
_solve_concrete = run_in_float64(_run_attempts)
_solve_traced = run_in_float64(_run_attempts_jitted)


def solve_response(inputs: ResponseInputs, options: SolverOptions) -> _CertifiedSolution:
    """Solve eq. (38) with certified bounds. A concrete call compiles only the attempts that it runs."""
    return (_solve_traced if is_traced(inputs, options) else _solve_concrete)(inputs, options)


@run_in_float64
@jit_highest_precision
def _compute_lagrangian(
    inputs: ResponseInputs, g: Array, witness: Array, multipliers: Array
) -> Float[Array, " E"]:
    """Return a function with the first derivatives in `inputs` of the Lagrangian of eq. (38).

    `g`, the coefficients `witness` and the `multipliers` of its two constraints are the optimum, held fixed.
    Unlike eq. (38), the function is smooth where the MMD or g is 0.
    """
    kernel, nu, rho, eps = inputs
    values = multiply_symmetric_gram(kernel, inputs.points, witness)
    nu_values, rho_values = jnp.split(values, [len(nu.points)], axis=1)
    fixed_nu_values, fixed_weights = jax.lax.stop_gradient((nu_values, nu.weights))
    constraints = jnp.stack([(witness * values).sum(1), fixed_nu_values**2 @ nu.weights - eps**2], axis=1)
    # The multiplier times the witness is g at the optimum, but g itself is the more accurate of the two.
    return rho_values @ rho.weights - (g * nu_values) @ fixed_weights - (multipliers * constraints).sum(1) / 2


def _raise_on_second_order(primals: Any, tangents: Any) -> NoReturn:
    raise NotImplementedError(
        "the response has first derivatives only: the envelope theorem does not give second derivatives. "
        "Take finite differences of jax.grad instead"
    )


def define_envelope_jvp(
    solve: Callable[[_Inputs, _Options], _Solution],
    solve_accurately: Callable[[_Inputs, _Options], _Solution],
    compute_lagrangian: Callable[[_Inputs, _Solution], Array],
    set_tangent: Callable[[_Solution, Array], _Solution],
) -> Callable[[_Inputs, _Options], _Solution]:
    """Give `solve` the first derivative of `compute_lagrangian(inputs, solution)` at a fixed solution.

    The value's error is quadratic in the solution's error, but the gradient's is linear, so differentiation
    uses `solve_accurately`. `set_tangent(zeros, tangent)` sets the fields that have this derivative.
    """
    differentiable_solve = jax.custom_jvp(solve)
    first_order_solve = jax.custom_jvp(solve_accurately)
    first_order_solve.defjvp(_raise_on_second_order)

    @differentiable_solve.defjvp
    def compute_jvp(primals: Any, tangents: Any) -> tuple[_Solution, _Solution]:
        solution = first_order_solve(*primals)
        _, tangent = jax.jvp(lambda inputs: compute_lagrangian(inputs, solution), primals[:1], tangents[:1])
        return solution, set_tangent(jax.tree.map(jax.custom_derivatives.zero_from_primal, solution), tangent)

    return differentiable_solve


# Only the bounds have derivatives, those of R. Pass other fields through `forbid_output_derivatives`.
solve_differentiably = define_envelope_jvp(
    solve_response,
    # float32 products can't reach this tolerance.
    lambda inputs, options: solve_response(
        inputs, options._replace(rtol=options.rtol**2 / 100, try_float32=False)
    ),
    lambda inputs, solution: _compute_lagrangian(
        inputs, solution.witness_g, solution.witness, solution.multipliers
    ),
    lambda zeros, tangent: zeros._replace(lower=tangent, upper=tangent),
)


def forbid_output_derivatives(tree: Any, source: AnyArray) -> Any:
    """Return `tree`, made to depend on `source`, so that differentiating it raises instead of giving 0."""
    return jax.tree.map(lambda leaf: _forbid_vjp(leaf, source), tree) if is_traced(source) else tree


@jax.custom_vjp
def _forbid_vjp(array: Array, source: Array) -> Array:
    return array


def _raise_on_vjp(residuals: None, cotangent: Any) -> tuple[None, None]:
    if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
        return None, None
    raise NotImplementedError(
        "g, the witness and a search's history and upper bound have no derivative: differentiate .value, "
        "or hold them fixed with jax.lax.stop_gradient"
    )


_forbid_vjp.defvjp(lambda array, source: (array.value, None), _raise_on_vjp, symbolic_zeros=True)
