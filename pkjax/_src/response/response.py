"""`response`, eq. (38), under a kernel or in a Banach space."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import get_column_names
from pkjax._src.core.devices import run_on_input_mesh
from pkjax._src.core.precision import (
    TripleFloat32,
    cast_floats,
    cast_to_default,
    get_working_dtype,
    jit_highest_precision,
    run_in_float64,
    split_float64,
)
from pkjax._src.core.validation import (
    AnyArray,
    as_positive,
    forbid_input_derivatives,
    get_array_namespace,
    is_traced,
)
from pkjax._src.kernels.base import Kernel, KernelLike
from pkjax._src.kernels.binding import bind_and_check_kernel
from pkjax._src.kernels.gram import Expansion
from pkjax._src.measures import Measure, as_measure, as_probability, deduplicate_and_pad, pad_measure
from pkjax._src.response.brackets import Bracket, Response, round_outward
from pkjax._src.response.lp_space import Combination, Space, SpaceSolution, evaluate_combination
from pkjax._src.response.problem import GramSparsity, ResponseInputs, find_gram_sparsity
from pkjax._src.response.solve import (
    SolverOptions,
    define_envelope_jvp,
    forbid_output_derivatives,
    solve_differentiably,
    solve_response,
)
from pkjax._src.solvers.ridge_solvers import Solver, Spectral, as_solver, check_spectral_size

_Tolerance: TypeAlias = Float[AnyArray, ""] | np.float64
# The space, nu, rho and eps.
_BanachInputs: TypeAlias = tuple[Space, Measure, Measure, Float[AnyArray, ""]]
# Up to this many points in nu, one eigendecomposition is faster than iterating.
_MAX_DEFAULT_SPECTRAL_POINTS = 96
# Below this rtol, float32 can neither compute the result nor represent it.
_MIN_FLOAT32_RTOL = 1e-5


class ConvergenceError(RuntimeError):
    """Raised when a concrete call does not reach `rtol`.

    Increase `rtol`, or pass `throw=False` to get the best result with `converged=False`.

    Example:
        >>> rho, nu, solver = pk.Measure([0.5]), pk.Measure([0, 1, 2, 4]), pk.solvers.Krylov(max_steps=1)
        >>> try:
        ...     pk.response(rho, nu, kernel=pk.kernels.Gaussian(), eps=0.01, solver=solver)
        ... except ConvergenceError as error:
        ...     print(error)
        at eps=0.01 the response is only bracketed by ...
    """


def _raise_if_not_converged(result: Response, rtol: _Tolerance) -> None:
    if np.all(result.converged):
        return
    index = np.argmin(result.converged)
    lower, upper, eps = (np.ravel(values)[index] for values in (result.lower, result.upper, result.eps))
    message = (
        f"at eps={eps:g} the response is only bracketed by [{lower:.9g}, {upper:.9g}], wider than "
        f"rtol={rtol:g}; increase rtol or max_steps of the solver, or pass throw=False"
    )
    if lower == 0:
        message += ". The response may be exactly 0, in which case no rtol can be met"
    raise ConvergenceError(message)


def _is_converged(
    lower: Float[AnyArray, "*E"], upper: Float[AnyArray, "*E"], rtol: _Tolerance
) -> Bool[AnyArray, "*E"]:
    """Test concrete float64 bounds, leaving a margin for rounding them outward."""
    return upper - lower <= 0.95 * rtol * lower


def _check_traced_bounds(
    lower: AnyArray, upper: AnyArray, rtol: _Tolerance, throw: bool
) -> tuple[AnyArray, AnyArray, AnyArray, Array]:
    """Return the bounds rounded outward, whether they meet `rtol`, and a mask for the other outputs.

    The mask is NaN where a concrete call would raise, and 1 elsewhere. Multiplying by it, unlike selecting,
    makes the gradient NaN too.
    """
    lower, upper = round_outward(lower, upper, rtol / 25)
    converged = upper - lower <= rtol * lower
    return lower, upper, converged, jnp.where(converged | (not throw), 1, jnp.nan).astype(lower.dtype)


class BanachResponse(Response):
    """A `Response` in a Banach space. `value` equals `lower`, the mean of the witness under rho."""

    @property
    def witness(self) -> Any:
        """The worst-case function, a `Combination` of features."""
        return forbid_output_derivatives(self._witness, self.value)

    _select_index = Bracket._select_index


@run_in_float64
@jit_highest_precision
def _solve_banach(inputs: _BanachInputs, rtol: Array) -> tuple[SpaceSolution, Array]:
    """Return the solution, and whether it was computed in float64."""
    space, nu, rho, eps = inputs
    solution = space.solve(nu, rho, jnp.asarray(eps), rtol)
    # The coefficients are split so that they keep their digits in a float32 trace.
    coefficients: Any = TripleFloat32.from_array(solution.coefficients)
    return solution._replace(coefficients=coefficients), jnp.array(eps.dtype == jnp.float64)


@run_in_float64
@jit_highest_precision
def _compute_banach_lagrangian(
    kernel: Kernel, nu: Measure, rho: Measure, eps: Array, g: Array, coefficients: Array
) -> Array:
    """Return a function with the derivatives of Proposition 1 at the optimal `g` and `coefficients`."""
    nu_values = evaluate_combination(kernel, nu.points, coefficients)
    rho_values = evaluate_combination(kernel, rho.points, coefficients)
    fixed_nu_values, fixed_weights, fixed_eps = jax.lax.stop_gradient((nu_values, nu.weights, eps))
    multiplier = jnp.sqrt(fixed_weights @ g**2) / fixed_eps
    slack = fixed_nu_values**2 @ nu.weights - eps**2
    return rho_values @ rho.weights - (g * nu_values) @ fixed_weights - multiplier * slack / 2


def _evaluate_at_optimum(inputs: _BanachInputs, outputs: tuple[SpaceSolution, Array]) -> Array:
    space, nu, rho, eps = inputs
    solution, _ = outputs
    kernel = space.get_witness_kernel(solution)
    return _compute_banach_lagrangian(kernel, nu, rho, eps, solution.g, solution.coefficients)


_solve_banach_differentiably = define_envelope_jvp(
    _solve_banach,
    lambda inputs, rtol: _solve_banach(inputs, rtol**2 / 10),
    _evaluate_at_optimum,
    lambda zeros, tangent: (zeros[0]._replace(lower=tangent, upper=tangent), zeros[1]),
)


def _compute_banach_at_eps(
    space: Space, nu: Measure, rho: Measure, eps: Float[AnyArray, ""], rtol: _Tolerance, throw: bool
) -> BanachResponse:
    inputs = space, pad_measure(nu), pad_measure(rho), eps
    if is_traced(inputs, rtol):
        if not space.has_exact_dual_norm:
            inputs = forbid_input_derivatives(
                inputs,
                "in the Barron space the response has no derivative, because the search over neurons is "
                "local; use pk.spaces.Lp(1, features) with fixed neurons",
            )
        solution, is_float64 = _solve_banach_differentiably(split_float64(inputs), 0.8 * rtol)
        lower, upper, converged, mask = _check_traced_bounds(solution.lower, solution.upper, rtol, throw)
        value = lower * mask
    else:
        solution, is_float64 = _solve_banach(inputs, 0.8 * rtol)
        value = lower = solution.lower
        upper = solution.upper
        converged = _is_converged(lower, upper, rtol)
    witness: Any = Combination(
        kernel=space.get_witness_kernel(solution),
        coefficients=TripleFloat32.from_array(solution.coefficients),
        width=nu.points.shape[1],
        column_names=nu.column_names,
    )
    return BanachResponse(
        lower=lower,
        _upper=upper,
        eps=eps,
        worst_case_rounding=is_float64,
        value=value,
        converged=converged,
        _g=solution.g[: len(nu.points)],
        _witness=witness,
    )


def _compute_banach_response(
    space: Space, rho: Measure, nu: Measure, eps: Float[AnyArray, "*E"], rtol: _Tolerance, throw: bool
) -> Response:
    if not isinstance(space, Space):
        raise TypeError(f"space must be pk.spaces.Lp(p) or pk.spaces.Barron(); got {space!r}")
    space = space.bind(nu.points, rho.points)
    throw = throw and space.has_exact_dual_norm
    results = [_compute_banach_at_eps(space, nu, rho, value, rtol, throw) for value in eps.reshape(-1)]
    result = BanachResponse.stack_results(results) if eps.ndim else results[0]
    if throw and not is_traced(result.lower):
        _raise_if_not_converged(result, rtol)
    return _cast_response_to_default(result, rtol)


def _create_witness(inputs: ResponseInputs, coefficients: TripleFloat32) -> Expansion:
    point_sets = [TripleFloat32.from_array(points) for points in (inputs.nu.points, inputs.rho.points)]
    return Expansion(
        kernel=inputs.kernel,
        points=jax.tree.map(lambda *parts: get_array_namespace(parts).vstack(parts), *point_sets),
        coefficients=coefficients,
        column_names=get_column_names(inputs.nu, inputs.rho),
    )


def _solve_kernel_response(
    inputs: ResponseInputs, options: SolverOptions, rtol: _Tolerance, throw: bool
) -> Response:
    """Return the response for each of `inputs.eps`, with g on the padded points of nu."""
    if is_traced(inputs, options):
        solution = solve_differentiably(split_float64(inputs), options)
        dtype = get_working_dtype(inputs.nu.points, inputs.rho.points)
        lower, upper, g = cast_floats((solution.lower, solution.upper, solution.g.high), dtype)
        lower, upper, converged, mask = _check_traced_bounds(lower, upper, rtol, throw)
        coefficients = jax.tree.map(lambda part: part * mask[:, None], solution.witness)
        value = (lower + upper) / 2 * mask
        g = g * mask[:, None]
    else:
        solution = solve_response(inputs, options)
        lower, upper = solution.lower, solution.upper
        converged = _is_converged(lower, upper, rtol)
        coefficients = solution.witness
        value = (lower + upper) / 2
        g = solution.g.sum_parts()
    return Response(
        lower=lower,
        _upper=upper,
        eps=inputs.eps,
        worst_case_rounding=solution.is_worst_case,
        value=value,
        converged=converged,
        _g=g,
        _witness=_create_witness(inputs, coefficients),
        stats=solution.stats,
    )


def _cast_response_to_default(result: Response, rtol: _Tolerance) -> Response:
    if is_traced(result) or rtol < _MIN_FLOAT32_RTOL:
        return result
    lower, upper = round_outward(result.lower, result.upper)
    return result._replace(
        lower=lower, _upper=upper, value=cast_to_default(result.value), _g=cast_to_default(result.g)
    )


def _count_unpadded_rows(measure: Measure, row_indices: np.ndarray | slice) -> int:
    """Count the rows of `measure` before its padding. `row_indices` maps the caller's rows to its rows."""
    return int(np.arange(len(measure.points))[row_indices].max()) + 1


def compute_kernel_response(
    rho: Measure,
    nu: Measure,
    kernel: Kernel,
    eps: Float[AnyArray, "*E"],
    solver: Solver | None,
    rtol: _Tolerance,
    throw: bool,
) -> Response:
    """Compute `response` on validated input. In a trace, `rho` may hold `TripleFloat32` arrays."""
    rho, rho_indices = deduplicate_and_pad(rho)
    nu, nu_indices = deduplicate_and_pad(nu)
    inputs = ResponseInputs(kernel=kernel, nu=nu, rho=rho, eps=eps.reshape(-1))
    is_small = len(nu.points) <= _MAX_DEFAULT_SPECTRAL_POINTS
    solver = solver or (Spectral() if is_small else None)
    nu_row_count = _count_unpadded_rows(nu, nu_indices)
    check_spectral_size(solver, nu_row_count, "nu")
    try_float32 = not (is_small or kernel.finite or isinstance(solver, Spectral))
    try_float32 &= is_traced(rtol) or bool(rtol >= _MIN_FLOAT32_RTOL)
    options = SolverOptions(solver=solver, rtol=0.9 * rtol, try_float32=try_float32, sparsity=GramSparsity())
    if is_concrete := not is_traced(inputs, options):
        sparsity = find_gram_sparsity(inputs, nu_row_count, _count_unpadded_rows(rho, rho_indices))
        options = options._replace(sparsity=sparsity)
    result = _solve_kernel_response(inputs, options, rtol, throw)
    if throw and is_concrete:
        _raise_if_not_converged(result, rtol)
    result = result._replace(_g=result._g[:, nu_indices])
    return _cast_response_to_default(result if eps.ndim else result[0], rtol)


@run_on_input_mesh
def response(
    rho: Measure,
    nu: Measure,
    *,
    kernel: KernelLike | None = None,
    eps: ArrayLike,
    space: Space | None = None,
    solver: Solver | None = None,
    rtol: float = 1e-3,
    throw: bool = True,
) -> Response:
    """Compute the perturbation response of eq. (38), with certified bounds.

    The response is the largest mean under `rho` of a function with norm at most 1 and L2(nu) norm at most
    `eps`. It equals the infimum over g of `MMD(rho, g nu) + eps |g|_nu`. Its first derivatives are defined.

    Args:
        rho: The target measure, on points [m, d]. Its weights may be signed.
        nu: The sampling distribution, a probability measure on points [n, d].
        kernel: A `Kernel` or a function of two points, whose RKHS defines the norm.
        eps: The perturbation scale: a positive number, or a 1-D array of them.
        space: A space from `pk.spaces` that defines the norm in place of `kernel`, as in Proposition 1.
            The bounds in the Barron space are returned whether or not they reach `rtol`.
        solver: A solver from `pk.solvers`. By default it is chosen by the problem size.
        rtol: The relative tolerance on the gap between the bounds. float64 is used where necessary.
        throw: What happens if `rtol` is not reached. If True, a concrete call raises, and a traced call's
            value and gradient are NaN. If False, both return the best value, with `converged=False`.

    Returns:
        A `Response`, whose fields have a leading axis if `eps` is an array.

    Raises:
        ConvergenceError: If a concrete call does not reach `rtol`, and `throw` is True.
        ValueError: If an argument is invalid, or `space` is combined with `kernel` or `solver`.

    Example:
        >>> nu, rho = pk.Measure([0, 1, 2]), pk.Measure([0])
        >>> round(float(response(rho, nu, kernel=pk.kernels.Delta(), eps=0.1).value), 6)
        0.173205
    """
    rho, nu = as_measure(rho, "rho", get_column_names(nu)), as_probability(nu, "nu")
    eps, rtol = as_positive(eps, "eps", max_ndim=1), as_positive(rtol, "rtol")
    if space is None:
        kernel = bind_and_check_kernel(kernel, rho=rho.points, nu=nu.points)
        return compute_kernel_response(rho, nu, kernel, eps, as_solver(solver), rtol, throw)
    if kernel is not None or solver is not None:
        raise ValueError("space defines the norm and the solver, so leave out kernel and solver")
    return _compute_banach_response(space, rho, nu, eps, rtol, throw)
