"""The `Space` interface, and lp balls of features with their smoothed Newton solver.

Both norms in the objective are non-smooth where the minimum usually lies, so they are smoothed by a
decreasing amount. Without the Hessian as preconditioner, the last digits would take thousands of steps.
"""

import abc
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import ColumnNames
from pkjax._src.core.precision import (
    TripleFloat32,
    cast_to_default,
    get_unit_roundoff,
    jit_highest_precision,
    run_in_float64,
)
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.rows import pad_queries
from pkjax._src.core.validation import AnyArray, is_traced
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.kernels.binding import bind_and_check_kernel, bind_query_points
from pkjax._src.kernels.dot_product import Linear
from pkjax._src.linalg.floating_point import bound_rounding_error, safe_divide, safe_sqrt
from pkjax._src.measures import Measure

_MAX_NEWTON_STEPS = 300
_LINE_SEARCH_STEP_SIZES = 0.5 ** np.arange(30)
# Each Newton step factorizes a square matrix of order min(feature count, number of points in nu).
_MAX_RANK = 4000
_MAX_FEATURE_ENTRIES = 2 * 10**8


class Combination(Pytree):
    """The function `f(x) = kernel.features(x) @ coefficients`, callable on points [m, d]."""

    kernel: Kernel
    coefficients: TripleFloat32
    width: int = static()
    column_names: ColumnNames = static(default=None)

    def __call__(self, x: ArrayLike) -> Float[Array, " m"]:
        kernel, points = bind_query_points(self.kernel, x, self.width, self.column_names)
        values = _evaluate_combination_float64(kernel, *pad_queries(points), self.coefficients)
        return cast_to_default(values[: len(points)])

    def __repr__(self) -> str:
        return f"Combination({self.coefficients.high.shape[-1]} features)"


@jit_highest_precision
def evaluate_combination(kernel: Kernel, x: Points, coefficients: Float[Array, " k"]) -> Float[Array, " m"]:
    return jnp.dot(kernel.features(x), coefficients)  # type: ignore[arg-type]


_evaluate_combination_float64 = run_in_float64(evaluate_combination)


class SpaceSolution(NamedTuple):
    lower: Float[Array, ""]
    upper: Float[Array, ""]
    # The g that proves `upper`.
    g: Float[Array, " n"]
    # The features and coefficients of the witness, which proves `lower`.
    kernel: Kernel
    coefficients: Float[Array, " k"]


class Space(Pytree, abc.ABC):
    """A Banach space of functions on points [n, d], which `response` accepts in place of a kernel.

    In the example, nu limits the first coefficient to `eps`, and the norm limits the second.

    Example:
        >>> rho, nu = pk.Measure([[1.0, 1.0]]), pk.Measure([[1.0, 0.0]])
        >>> [round(float(pk.response(rho, nu, space=pk.spaces.Lp(p), eps=0.6).value), 2) for p in (1, 2)]
        [1.0, 1.4]
    """

    # Whether the dual norm is known, so that the bracket can be expected to close.
    has_exact_dual_norm: ClassVar[bool] = True

    @abc.abstractmethod
    def bind(self, nu: Float[AnyArray, "n d"], rho: Float[AnyArray, "m d"]) -> "Space":
        """Return the space, validated against the points of nu and rho.

        Raises:
            ValueError: If the points do not suit the space, or the problem is too large.
        """

    def get_witness_kernel(self, solution: SpaceSolution) -> Kernel:
        """Return the kernel of the witness's features, differentiable in the leaves of this space."""
        return solution.kernel

    @abc.abstractmethod
    def solve(self, nu: Measure, rho: Measure, eps: Array, rtol: Array) -> SpaceSolution:
        """Bound the response of Proposition 1 to `rho`, for one `eps`, to the relative tolerance `rtol`."""


def _get_conjugate_exponent(p: float) -> float:
    return np.inf if p == 1 else 1 / (1 - 1 / p)


def _compute_lp_norm(x: Float[Array, " k"], p: float) -> Array:
    max_magnitude = jnp.abs(x).max()
    return max_magnitude * jnp.linalg.norm(safe_divide(x, max_magnitude), p)


class _NewtonState(NamedTuple):
    step_count: Array
    y: Array
    smoothing: Array
    # The best bounds so far, with the coefficients and the y that attain them.
    lower: Array
    theta: Array
    upper: Array
    best_y: Array


def _minimize_lp_dual(
    features: Float[Array, "n k"], m: Float[Array, " k"], eps: Array, p: float, rtol: Array
) -> tuple[Float[Array, " n"], Float[Array, " k"]]:
    """Minimize `|m - y A|_q + eps |y|_2`, the dual form of Proposition 1, where q is conjugate to `p`.

    A is `features`, the features of the points of nu times sqrt(w), and `m` is their mean under rho. Returns
    y = sqrt(w) g and the coefficients of the witness.
    """
    basis, matrix = jnp.linalg.qr(features)
    q = _get_conjugate_exponent(p)
    roundoff = get_unit_roundoff(m)
    m_norm = _compute_lp_norm(m, q)
    # In these units the value at g = 0 is 1, and the second term is |y|.
    matrix, m = matrix / eps, safe_divide(m, m_norm)

    def take_newton_step(state: _NewtonState) -> _NewtonState:
        softening = state.smoothing * state.upper
        power = jnp.minimum(q, 1 / state.smoothing)

        def compute_mismatch(residual: Array) -> Array:
            log_magnitudes = jnp.log(residual**2 + (softening / len(m) ** (1 / q)) ** 2) / 2
            return jnp.exp(jax.nn.logsumexp(power * log_magnitudes) / power)

        def compute_objective(y: Array) -> Array:
            return compute_mismatch(m - y @ matrix) + jnp.sqrt(y @ y + softening**2)

        gradient, hessian = jax.grad(compute_objective)(state.y), jax.hessian(compute_objective)(state.y)
        hessian += 64 * roundoff * jnp.diag(jnp.diag(hessian).clip(hessian.max() * roundoff))
        direction = jnp.nan_to_num(jax.scipy.linalg.solve(hessian, -gradient, assume_a="pos"))
        candidates = state.y + _LINE_SEARCH_STEP_SIZES[:, None].astype(m.dtype) * direction
        values = jax.vmap(compute_objective)(candidates)
        y = candidates[values.argmin()]

        # The mismatch's gradient is the witness. Linearized along the step, it converges faster than y.
        mismatch_gradient, tangent = jax.jvp(
            jax.grad(compute_mismatch), (m - state.y @ matrix,), (-direction @ matrix,)
        )
        theta = mismatch_gradient + tangent
        theta = safe_divide(theta, jnp.maximum(_compute_lp_norm(theta, p), jnp.linalg.norm(matrix @ theta)))
        lower, upper = m @ theta, _compute_lp_norm(m - y @ matrix, q) + safe_sqrt(y @ y)
        is_stationary = (-gradient @ direction < 0.1 * softening) | ~(
            values.min() < compute_objective(state.y)
        )
        return _NewtonState(
            step_count=state.step_count + 1,
            y=y,
            smoothing=jnp.where(is_stationary, state.smoothing / 4, state.smoothing),
            lower=jnp.fmax(lower, state.lower),
            theta=jnp.where(lower > state.lower, theta, state.theta),
            upper=jnp.fmin(upper, state.upper),
            best_y=jnp.where(upper < state.upper, y, state.best_y),
        )

    def should_continue(state: _NewtonState) -> Array:
        has_gap = state.upper > (1 + rtol) * state.lower
        return (
            (state.step_count < _MAX_NEWTON_STEPS)
            & (state.smoothing > roundoff**0.7)
            & has_gap
            & (m_norm > 0)
        )

    zero, one = jnp.zeros_like(matrix[:, 0]), jnp.ones_like(eps)
    state = _NewtonState(
        step_count=jnp.array(0), y=zero, smoothing=one / 4, lower=0 * one, theta=0 * m, upper=one, best_y=zero
    )
    state = jax.lax.while_loop(should_continue, take_newton_step, state)
    return basis @ state.best_y * m_norm / eps, state.theta


def check_feature_matrix_size(point_count: int, feature_count: int) -> None:
    if point_count * feature_count > _MAX_FEATURE_ENTRIES:
        raise ValueError(
            f"{point_count:,} points with {feature_count:,} features are past the limit of "
            f"{_MAX_FEATURE_ENTRIES:,} entries; use fewer points"
        )


class Lp(Space):
    """The linear functions `theta @ phi(z)`, with the lp norm of theta.

    Args:
        p: The exponent, from 1 to infinity.
        features: A kernel with finitely many features phi, such as `pk.kernels.Features(apply, params)`.
            By default phi(z) = z.

    Raises:
        ValueError: If `p` is traced, or is not a single number of at least 1.
        TypeError: If `features` is not a kernel.

    Example:
        >>> rho, nu = pk.Measure([[1.0, 1.0]]), pk.Measure([[1.0, 0.0]])
        >>> round(float(pk.response(rho, nu, space=Lp(np.inf), eps=0.1).value), 2)
        1.1
    """

    p: float = static()
    features: Kernel

    def __init__(self, p: float = 1, features: Kernel | None = None) -> None:
        if is_traced(p) or not (np.ndim(p) == 0 and np.asarray(p).dtype.kind in "iuf" and p >= 1):
            raise ValueError(f"p must be one number from 1 to infinity, not traced; got {p!r}")
        if features is not None and not isinstance(features, Kernel):
            raise TypeError(
                f"features must be a kernel such as pk.kernels.Features(apply, params); got {features!r}"
            )
        self._set_fields(p=float(p), features=features or Linear())

    def bind(self, nu: Float[AnyArray, "n d"], rho: Float[AnyArray, "m d"]) -> Space:
        kernel = bind_and_check_kernel(self.features, rho=rho, nu=nu)
        if (shape := jax.eval_shape(kernel.features, nu)) is None:
            raise ValueError(
                f"features must be a kernel with finitely many features, such as Features; got {kernel}"
            )
        check_feature_matrix_size(len(nu) + len(rho), shape.shape[1])
        if min(shape.shape) > _MAX_RANK:
            raise ValueError(
                f"nu has {shape.shape[0]:,} points and {shape.shape[1]:,} features, both past the limit of "
                f"{_MAX_RANK:,}; reduce either"
            )
        return self._replace(features=kernel)

    def get_witness_kernel(self, solution: SpaceSolution) -> Kernel:
        return self.features

    def solve(self, nu: Measure, rho: Measure, eps: Array, rtol: Array) -> SpaceSolution:
        nu_features, rho_features = (
            jnp.asarray(self.features.features(measure.points)) for measure in (nu, rho)
        )
        sqrt_weights = safe_sqrt(nu.weights)
        matrix, m = sqrt_weights[:, None] * nu_features, rho.weights @ rho_features
        y, theta = _minimize_lp_dual(matrix, m, eps, self.p, rtol)

        relative_error = bound_rounding_error(
            m, len(nu_features) + len(rho_features) + len(m), nu.points.shape[1]
        )
        m_error = relative_error * jnp.abs(rho.weights) @ jnp.abs(rho_features)
        residual = jnp.abs(m - y @ matrix) + m_error + relative_error * jnp.abs(y) @ jnp.abs(matrix)
        dual_norm = _compute_lp_norm(residual, _get_conjugate_exponent(self.p))
        upper = (dual_norm + eps * jnp.linalg.norm(y)) * (1 + relative_error)
        nu_norm = jnp.linalg.norm(jnp.abs(matrix @ theta) + relative_error * jnp.abs(matrix) @ jnp.abs(theta))
        theta = safe_divide(
            theta * (1 - relative_error), jnp.maximum(_compute_lp_norm(theta, self.p), nu_norm / eps)
        )
        lower = jnp.maximum(m @ theta - m_error @ jnp.abs(theta), 0)
        return SpaceSolution(
            lower=lower, upper=upper, g=safe_divide(y, sqrt_weights), kernel=self.features, coefficients=theta
        )
