"""Radial, delta and periodic kernels, and their product over states and actions."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pkjax._src.core.interval_arithmetic import Interval
from pkjax._src.core.pytree import static
from pkjax._src.core.validation import AnyArray, as_float_array, as_positive, as_positive_int, is_traced
from pkjax._src.domains import Cell
from pkjax._src.kernels.base import Kernel, Points, as_kernel
from pkjax._src.linalg.floating_point import MAX_DIFFERENCE_COLUMNS, safe_divide, safe_sqrt

# The matrix product is used only where it loses at most four bits to cancellation.
_MAX_CANCELLATION_RATIO = 16
# Below these sizes, a second loop over the pairs costs more than it saves.
_MIN_UNFUSED_PAIRS, _MIN_UNFUSED_COLUMNS = 2**15, 4
# True while a CPU tile of a product is traced. It selects between two forms of the same arithmetic.
IS_CPU_TILE = ContextVar("is_cpu_tile", default=False)
# The Poisson kernels that `PowerLaw` sums in each step of its scan.
_MIXTURE_CHUNK_SIZE = 8


def _sum_squared_differences(x: Points, y: Points, inverse_scale: Array) -> Array:
    # Subtracting before scaling keeps close pairs accurate however far they are from the origin.
    columns = y.T
    differences = [x[:, j, None] - columns[j] for j in range(x.shape[1])]
    if inverse_scale.ndim == 0:
        return sum(difference**2 for difference in differences) * inverse_scale**2
    terms = ((difference * inverse_scale[j]) ** 2 for j, difference in enumerate(differences))
    return sum(terms)  # type: ignore[return-value]


def _compute_squared_distances(x: Points, y: Points, inverse_scale: Array) -> Float[Array, "n m"]:
    """Return `|(x - y) * inverse_scale|^2` for every pair of rows, from explicit differences."""
    width = x.shape[1]
    if width <= 4 * MAX_DIFFERENCE_COLUMNS:
        return _sum_squared_differences(x, y, inverse_scale)

    def split_columns(rows: AnyArray) -> Array:
        return jnp.pad(rows, ((0, 0), (0, -width % 16))).reshape(len(rows), -1, 16).swapaxes(0, 1)

    @jax.checkpoint
    def add_chunk(total: Array, chunk: tuple[Array, Array, Array]) -> tuple[Array, None]:
        return total + _sum_squared_differences(chunk[0], chunk[1], chunk[2][0]), None

    chunks = split_columns(x), split_columns(y), split_columns(jnp.broadcast_to(inverse_scale, (1, width)))
    return jax.lax.scan(add_chunk, jnp.zeros((len(x), len(y)), x.dtype), chunks)[0]


@jax.custom_jvp
def _compute_unfused_distances(x: Points, y: Points, inverse_scale: Array) -> Float[Array, "n m"]:
    """Run `_compute_squared_distances` in a separate loop, through a cond that XLA cannot remove.

    Fused with the exponential, it makes a dependency chain too long for a CPU to overlap its iterations.
    """
    zeros = functools.partial(jnp.zeros, (len(x), len(y)), x.dtype)
    is_computed = jax.lax.optimization_barrier(jnp.array(True))
    return jax.lax.cond(is_computed, lambda: _compute_squared_distances(x, y, inverse_scale), zeros)


# Differentiating the cond would store every column's differences.
_compute_unfused_distances.defjvp(functools.partial(jax.jvp, _compute_squared_distances))


def apply_radial_profile(
    profile: Callable[[Array], Array], x: Points, y: Points, inverse_scale: Array, *, is_smooth: bool
) -> Float[Array, "n m"]:
    """Return `profile(|(x - y) * inverse_scale|^2)`, by a matrix product where that is faster and accurate.

    `is_smooth` means that the profile has a finite derivative at 0, so that the distances of close pairs do
    not need full relative accuracy.
    """

    def compute_from_differences() -> Array:
        return profile(_compute_squared_distances(x, y, inverse_scale))

    is_large_cpu_tile = IS_CPU_TILE.get() and len(x) * len(y) >= _MIN_UNFUSED_PAIRS
    if is_large_cpu_tile and _MIN_UNFUSED_COLUMNS <= x.shape[1] <= MAX_DIFFERENCE_COLUMNS:
        return profile(_compute_unfused_distances(x, y, inverse_scale))
    if x.shape[1] <= MAX_DIFFERENCE_COLUMNS or min(len(x), len(y)) < 16:
        return compute_from_differences()
    center = jax.lax.stop_gradient(y.mean(0))
    x_scaled, y_scaled = (x - center) * inverse_scale, (y - center) * inverse_scale
    x_squares, y_squares = (x_scaled**2).sum(1, keepdims=True), (y_scaled**2).sum(1, keepdims=True)
    # Two extra columns make the product add the squared norms.
    x_augmented = jnp.hstack([-2 * x_scaled, x_squares, jnp.ones_like(x_squares)])
    squared_distances = x_augmented @ jnp.vstack([y_scaled.T, jnp.ones_like(y_squares.T), y_squares.T])
    # The diagonal is exactly 0, so it is excluded from the cancellation test.
    is_diagonal = jnp.eye(len(x), dtype=bool) if x is y else False
    row_minima = jnp.where(is_diagonal, jnp.inf, squared_distances).min(1, keepdims=True)
    # A pair that cancels has nearly equal norms, so testing those of x suffices.
    is_accurate = (_MAX_CANCELLATION_RATIO * (row_minima + is_smooth) > 2 * x_squares).all()
    return jax.lax.cond(
        is_accurate,
        lambda: profile(jnp.where(is_diagonal, 0, jnp.maximum(squared_distances, 0))),
        compute_from_differences,
    )


# Matern profiles of a squared distance. The derivative of each is a multiple of the profile of the next lower
# order, which gives exact derivatives at 0, where the square root is not differentiable.


@jax.custom_jvp
def _evaluate_matern12(squared_distance: Array) -> Array:
    return jnp.exp(-jnp.sqrt(squared_distance))


@jax.custom_jvp
def _evaluate_matern32(squared_distance: Array) -> Array:
    return (1 + jnp.sqrt(squared_distance)) * _evaluate_matern12(squared_distance)


@jax.custom_jvp
def _evaluate_matern52(squared_distance: Array) -> Array:
    return (1 + jnp.sqrt(squared_distance) + squared_distance / 3) * _evaluate_matern12(squared_distance)


_evaluate_matern12.defjvps(
    lambda tangent, value, squared_distance: tangent * safe_divide(-value / 2, safe_sqrt(squared_distance))
)
_evaluate_matern32.defjvps(
    lambda tangent, _, squared_distance: tangent * (-_evaluate_matern12(squared_distance) / 2)
)
_evaluate_matern52.defjvps(
    lambda tangent, _, squared_distance: tangent * (-_evaluate_matern32(squared_distance) / 6)
)


class _RadialKernel(Kernel):
    lengthscale: float | Float[AnyArray, "*d"] = 1.0
    is_smooth: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._set_fields(lengthscale=as_positive(self.lengthscale, "lengthscale", max_ndim=1))

    def evaluate_profile(self, squared_distance: Array) -> Array:
        raise NotImplementedError

    def block(self, x: Points, y: Points) -> Array:
        inverse_scale = (1 / jnp.squeeze(self.lengthscale)).astype(x.dtype)
        return apply_radial_profile(self.evaluate_profile, x, y, inverse_scale, is_smooth=self.is_smooth)

    def bind(self, width: int) -> Kernel:
        entry_count = as_positive(self.lengthscale, "lengthscale", max_ndim=1).size
        if entry_count not in (1, width):
            raise ValueError(
                f"lengthscale has {entry_count} entries but the input of the kernel has {width} columns; "
                "give one number, or one per column"
            )
        return self

    def peak(self, cell: Cell) -> Array:
        return self.evaluate_profile(jnp.zeros_like(cell.low[0]))

    def span(self, cell: Cell, y: Points) -> Interval:
        distances = Interval(cell.low[:, None] - y.T, cell.high[:, None] - y.T).bound_magnitude()
        scale = jnp.reshape(self.lengthscale, (-1, 1))
        return Interval(
            *(self.evaluate_profile(((distance / scale) ** 2).sum(0)) for distance in distances[::-1])
        )


class Gaussian(_RadialKernel):
    """The Gaussian kernel, `exp(-r^2 / 2)`.

    Args:
        lengthscale: A positive number, or one per column [d]. `r = |(x - y) / lengthscale|`.

    Example:
        >>> round(float(Gaussian(2.0)([0], [2])), 4)
        0.6065
    """

    def evaluate_profile(self, squared_distance: Array) -> Array:
        return jnp.exp(-squared_distance / 2)


class Laplace(_RadialKernel):
    """The Laplace kernel, `exp(-r)`. At its cusp, r = 0, derivatives in the points are defined as 0.

    Args:
        lengthscale: A positive number, or one per column [d]. `r = |(x - y) / lengthscale|`.

    Example:
        >>> round(float(Laplace([3, 4])([0, 0], [3, 0])), 4)
        0.3679
    """

    is_smooth: ClassVar[bool] = False

    def evaluate_profile(self, squared_distance: Array) -> Array:
        return _evaluate_matern12(squared_distance)


class Matern32(_RadialKernel):
    """The Matern kernel of order 3/2, `(1 + sqrt(3) r) exp(-sqrt(3) r)`.

    Args:
        lengthscale: A positive number, or one per column [d]. `r = |(x - y) / lengthscale|`.

    Example:
        >>> round(float(Matern32()([0], [1])), 4)
        0.4834
    """

    def evaluate_profile(self, squared_distance: Array) -> Array:
        return _evaluate_matern32(3 * squared_distance)


class Matern52(_RadialKernel):
    """The Matern kernel of order 5/2, `(1 + sqrt(5) r + 5 r^2 / 3) exp(-sqrt(5) r)`.

    Args:
        lengthscale: A positive number, or one per column [d]. `r = |(x - y) / lengthscale|`.

    Example:
        >>> round(float(Matern52()([0], [1])), 4)
        0.524
    """

    def evaluate_profile(self, squared_distance: Array) -> Array:
        return _evaluate_matern52(5 * squared_distance)


class Delta(Kernel):
    """The tabular kernel: 1 if the two points are equal, and 0 otherwise.

    Example:
        >>> round(float(Delta()([1, 2], [1, 3])), 4)
        0.0
    """

    def block(self, x: Points, y: Points) -> Array:
        is_equal = (x.T[:, :, None] == y.T[:, None, :]).all(0)
        # A comparison alone would not propagate the NaN that marks invalid traced input.
        return is_equal + 0 * jax.lax.stop_gradient(x.max(1)[:, None] + y.max(1))

    def separating(self, width: int) -> np.ndarray:
        return np.ones(width, bool)

    def peak(self, cell: Cell) -> Array:
        return jnp.ones_like(cell.low[0])

    def span(self, cell: Cell, y: Points) -> Interval:
        # Points may be compared in either precision.
        low, high, rounded = (jax.lax.reduce_precision(z, 8, 23) for z in (cell.low, cell.high, y))
        is_always_equal = (cell.low == y) & (cell.high == y)
        may_be_equal = (low <= rounded) & (rounded <= high)
        return Interval(*(flags.all(1).astype(y.dtype) for flags in (is_always_equal, may_be_equal)))


def _compute_poisson_mixture(alpha: Array) -> tuple[Array, Array, Array]:
    """Write j^-alpha as the integral of t^alpha exp(-j t) over log t, by the trapezoid rule.

    Summed over j, each quadrature node is a Poisson kernel, so the result is positive definite and accurate
    to rounding. With s = sin^2(pi (x - y)), each node subtracts height * s / (width + s) from 1. Returns the
    heights, the widths, and the total height of the truncated nodes, whose widths are negligible.
    """
    spacing, node_count = (0.2, 248) if alpha.dtype == jnp.float64 else (0.4, 56)
    t = (150 if alpha.dtype == jnp.float64 else 40) * np.exp(-spacing * np.arange(node_count))
    log_weights = alpha * np.log(t).astype(alpha.dtype) - np.log(np.expm1(t)).astype(alpha.dtype)
    # Past the last node, the contributions to k(z, z) decay geometrically.
    log_tail = log_weights[-1] - jnp.log(jnp.expm1(jnp.minimum(spacing * (alpha - 1), 50)))
    weights = jax.nn.softmax(jnp.append(log_weights, log_tail))
    heights = weights[:-1] * ((1 + np.exp(t)) / 2).astype(alpha.dtype)
    return heights, jnp.asarray(np.sinh(t / 2) ** 2, alpha.dtype), weights[-1]


class PowerLaw(Kernel):
    """The periodic kernel `sum over j >= 1 of j^-alpha cos(2 pi j (x - y)) / zeta(alpha)`.

    Its period is 1 and k(z, z) = 1. On several columns it is the product over the columns.

    Args:
        alpha: The decay exponent of the eigenvalues, a number above 1.

    Raises:
        ValueError: If `alpha` is not a single number above 1.

    Example:
        >>> round(float(PowerLaw(2.0)([0], [0.5])), 4)
        -0.5
    """

    alpha: float | Float[AnyArray, ""]

    def __post_init__(self) -> None:
        self._set_fields(alpha=as_float_array(self.alpha, "alpha"))
        if np.ndim(self.alpha) or (not is_traced(self.alpha) and not self.alpha > 1):
            raise ValueError(f"alpha must be one number above 1, or the series diverges; got {self.alpha}")

    def bind(self, width: int) -> Kernel:
        return self._replace(alpha=PowerLaw(self.alpha).alpha)

    def block(self, x: Points, y: Points) -> Array:
        heights, widths, tail = _compute_poisson_mixture(jnp.asarray(self.alpha, x.dtype))

        @jax.checkpoint
        def multiply_column(total: Array, columns: tuple[Array, Array]) -> tuple[Array, None]:
            # For a small alpha the kernel is steep at integer differences, so reduce modulo 1 exactly.
            a, b = (column - jnp.round(column) for column in (columns[0][:, None], columns[1]))
            half_period = jnp.round(a - b) / 2
            s = jnp.sin(jnp.pi * ((a - half_period) - (b + half_period))) ** 2

            @jax.checkpoint
            def subtract_chunk(value: Array, chunks: tuple[Array, Array]) -> tuple[Array, None]:
                return value - sum(
                    h / w * (s / (1 + s * (1 / w))) for h, w in zip(*chunks, strict=True)
                ), None

            chunks = heights.reshape(-1, _MIXTURE_CHUNK_SIZE), widths.reshape(-1, _MIXTURE_CHUNK_SIZE)
            return total * jax.lax.scan(subtract_chunk, 1 - tail * (s > 0), chunks)[0], None

        return jax.lax.scan(multiply_column, jnp.ones((len(x), len(y)), x.dtype), (x.T, y.T))[0]

    def peak(self, cell: Cell) -> Array:
        return jnp.ones_like(cell.low[0])

    def span(self, cell: Cell, y: Points) -> Interval:
        # Each Poisson kernel decreases as the distance modulo 1 grows to 1/2.
        distances = (cell.low / 2 + cell.high / 2 - y).T
        radius = (cell.high - cell.low)[:, None] / 2
        distances = jnp.abs(distances - jnp.round(distances))
        endpoints = jnp.stack([distances + radius, distances - radius], 1).clip(0, 0.5)
        values = self.block(endpoints.reshape(-1, 1), jnp.zeros_like(y[:1, :1])).reshape(endpoints.shape)
        return functools.reduce(Interval.multiply_interval, (Interval(*column) for column in values))


_DEFAULT_ACTION_KERNEL = Delta()


class StateAction(Kernel):
    """The product `k(s, s') k(a, a')` on points that concatenate a state and an action.

    Args:
        state_kernel: The kernel on the leading columns.
        action_kernel: The kernel on the last `action_dims` columns. Defaults to `Delta()`.
        action_dims: The number of action columns.

    Example:
        >>> round(float(StateAction(pk.kernels.Laplace())([0, 1], [1, 1])), 4)
        0.3679
    """

    state_kernel: Kernel
    action_kernel: Kernel = _DEFAULT_ACTION_KERNEL
    action_dims: int = static(default=1)

    def __post_init__(self) -> None:
        self._set_fields(
            state_kernel=as_kernel(self.state_kernel, "state_kernel"),
            action_kernel=as_kernel(self.action_kernel, "action_kernel"),
            action_dims=as_positive_int(self.action_dims, "action_dims"),
        )

    def block(self, x: Points, y: Points) -> Array:
        states, actions = (
            kernel.block(x[:, columns], y[:, columns]) for kernel, columns in self._get_factors()
        )
        return states * actions

    def bind(self, width: int) -> Kernel:
        if width <= self.action_dims:
            raise ValueError(
                f"StateAction needs points with a state's columns followed by action_dims={self.action_dims} "
                f"more, but they have {width} in all"
            )
        return self._replace(
            state_kernel=self.state_kernel.bind(width - self.action_dims),
            action_kernel=self.action_kernel.bind(self.action_dims),
        )

    def separating(self, width: int) -> np.ndarray:
        states = self.state_kernel.separating(width - self.action_dims)
        return np.concatenate([states, self.action_kernel.separating(self.action_dims)])

    def _get_factors(self) -> tuple[tuple[Kernel, slice], ...]:
        action_start = -self.action_dims
        return (self.state_kernel, slice(action_start)), (self.action_kernel, slice(action_start, None))

    def peak(self, cell: Cell) -> Array:
        states, actions = (
            kernel.peak(cell.select_columns(columns)) for kernel, columns in self._get_factors()
        )
        return states * actions

    def span(self, cell: Cell, y: Points) -> Interval:
        states, actions = (
            kernel.span(cell.select_columns(columns), y[:, columns])
            for kernel, columns in self._get_factors()
        )
        return states.multiply_interval(actions)
