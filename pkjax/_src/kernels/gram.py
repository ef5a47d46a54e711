"""Kernel evaluation on user input: `gram`, `gram_product`, `mmd` and `Expansion`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import ColumnNames, align_columns, check_same_index, get_column_names
from pkjax._src.core.devices import (
    check_fits_in_memory,
    get_device_count,
    run_on_input_mesh,
    shard_along_axis,
)
from pkjax._src.core.precision import (
    TripleFloat32,
    cast_floats,
    cast_to_default,
    check_no_nan,
    copy_to_host,
    get_working_dtype,
    jit_highest_precision,
    run_in_float64,
)
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.rows import pad_queries, pad_with_zeros
from pkjax._src.core.validation import AnyArray, as_float_array, as_points, get_array_namespace, is_traced
from pkjax._src.kernels.base import Kernel, KernelLike, Points
from pkjax._src.kernels.binding import (
    bind_kernel,
    bind_query_points,
    check_positive_semidefinite,
    check_stored_identifiers,
    needs_float64,
)
from pkjax._src.kernels.tiles import RowCount, multiply_gram, multiply_symmetric_gram
from pkjax._src.linalg.floating_point import safe_sqrt
from pkjax._src.measures import Measure, as_measure

# Copying a larger Gram matrix out of its padding would take longer than compiling for its size.
_MAX_PADDED_ENTRIES = 2**24


def _dispatch_on_dtype(function: Callable[..., Array]) -> Callable[..., Array]:
    """Run `function(kernel, points, *arrays)` in its inputs' dtype, or in float64 if the kernel needs it."""
    float64_function = run_in_float64(function)

    def call(kernel: Kernel, points: list[Float[AnyArray, "n d"]], *arrays: Any) -> Array:
        dtype = get_working_dtype(*points, *arrays[:1])
        if dtype == np.float32 and needs_float64(kernel, points):
            return cast_to_default(float64_function(kernel, points, *arrays))
        return function(*cast_floats((kernel, points, *arrays), dtype))

    return call


def _remove_padding(result: Array, *sizes: int) -> Array:
    """Slice the leading axes to `sizes` on the host, since the device would compile for each size."""
    if result.shape[: len(sizes)] == sizes:
        return result
    return cast_to_default(copy_to_host(result)[tuple(map(slice, sizes))])


@_dispatch_on_dtype
@jit_highest_precision
def _compute_sharded_gram(kernel: Kernel, points: list[Points]) -> Array:
    return shard_along_axis(kernel.block(points[0], points[-1]))


@run_in_float64
@jit_highest_precision
def compute_max_point_norm(kernel: Kernel, x: Points) -> Array:
    """Return the maximum of sqrt(k(z, z)) over the rows z of `x`."""
    return kernel.diagonal(x).max() ** 0.5


@_dispatch_on_dtype
@jit_highest_precision
def _compute_gram_product(
    kernel: Kernel, points: list[Points], v: Array, row_counts: tuple[RowCount, RowCount]
) -> Array:
    rows = v.reshape(len(v), -1).T
    x, y = points[0], points[-1]
    if x is y:
        result = multiply_symmetric_gram(kernel, x, rows, row_counts[0])
    else:
        result = multiply_gram(kernel, x, y, rows, row_counts)
    return result.T.reshape(-1, *v.shape[1:])


def _validate_gram_inputs(
    kernel: KernelLike, x: ArrayLike, y: ArrayLike | None
) -> tuple[Kernel, list[Float[AnyArray, "n d"]]]:
    points = {"x": as_points(x, "x")}
    if y is not None and y is not x:
        points["y"] = as_points(align_columns(y, get_column_names(x), "y"), "y")
    return bind_kernel(kernel, **points), list(points.values())


@run_on_input_mesh
def gram(kernel: KernelLike, x: ArrayLike, y: ArrayLike | None = None) -> Float[Array, "n m"]:
    """Compute the Gram matrix of a kernel between two sets of points.

    Args:
        kernel: A `Kernel`, or a function of two points.
        x: Points [n, d], or [n] for one column.
        y: Points [m, d]. Defaults to `x`.

    Returns:
        The matrix [n, m] with entries `k(x[i], y[j])`.

    Raises:
        ValueError: If the points are not finite, or their column counts differ.

    Example:
        >>> gram(pk.kernels.Delta(), [0, 1]).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    kernel, points = _validate_gram_inputs(kernel, x, y)
    n, m = len(points[0]), len(points[-1])
    byte_count = n * m * get_working_dtype(*points).itemsize / get_device_count()
    check_fits_in_memory(
        f"the Gram matrix of {n:,} by {m:,} points", byte_count, "gram_product applies it in tiles"
    )
    if not is_traced(kernel, points) and n * m <= _MAX_PADDED_ENTRIES and get_device_count() == 1:
        points = [pad_queries(array)[0] for array in points]
    return _remove_padding(_compute_sharded_gram(kernel, points), n, m)


@run_on_input_mesh
def gram_product(kernel: KernelLike, x: ArrayLike, y: ArrayLike | None, v: ArrayLike) -> Float[Array, "n *k"]:
    """Compute `gram(kernel, x, y) @ v` in memory linear in n and m.

    Args:
        kernel: A `Kernel`, or a function of two points.
        x: Points [n, d].
        y: Points [m, d]. Passing None or the same object as `x` halves the work.
        v: A vector [m] or a matrix [m, k].

    Returns:
        The product, of shape [n] or [n, k].

    Raises:
        ValueError: If the shapes are inconsistent, or a concrete result is NaN.

    Example:
        >>> gram_product(pk.kernels.Linear(), [1, 2], [3, 4], [1, 1]).tolist()
        [7.0, 14.0]
    """
    check_same_index(**({"x": x} if y is None else {"y": y}), v=v)
    kernel, points = _validate_gram_inputs(kernel, x, y)
    v = as_float_array(v, "v", may_round=True)
    if v.ndim not in (1, 2) or len(v) != len(points[-1]) or v.size == 0:
        m = len(points[-1])
        raise ValueError(f"v must have a row for each point of y, shape ({m},) or ({m}, k); got {v.shape}")
    if len(points) == 1:
        check_positive_semidefinite(kernel, points, subspace=None)
    n = len(points[0])
    row_counts: tuple[RowCount, RowCount] = None, None
    if not is_traced(kernel, points, v):
        row_counts = np.int32(n), np.int32(len(v))
        points = [pad_queries(array)[0] for array in points]
        v = pad_with_zeros(v, len(points[-1]))
    return check_no_nan(_remove_padding(_compute_gram_product(kernel, points, v, row_counts), n))


@jit_highest_precision
def _compute_mmd(kernel: Kernel, points: Points, signed_weights: Array, row_count: RowCount) -> Array:
    return safe_sqrt(
        signed_weights @ multiply_symmetric_gram(kernel, points, signed_weights[None], row_count)[0]
    )


@run_in_float64
def _compute_padded_mmd(kernel: Kernel, p: Measure, q: Measure) -> Array:
    xp = get_array_namespace(kernel, p, q)
    (points,) = pad_queries(xp.vstack([p.points, q.points]))
    signed_weights = pad_with_zeros(xp.concatenate([p.weights, -q.weights]), len(points))
    return _compute_mmd(kernel, points, signed_weights, np.int32(len(p.points) + len(q.points)))


@run_on_input_mesh
def mmd(p: Measure, q: Measure, *, kernel: KernelLike) -> Float[Array, ""]:
    """Compute the maximum mean discrepancy between two measures.

    This is the largest difference between the means under `p` and `q` of a function of norm at most 1. It is
    computed in float64, because its square suffers from cancellation.

    Args:
        p: A measure on points [n, d].
        q: A measure on points [m, d].
        kernel: A `Kernel`, or a function of two points. It may be conditionally positive definite.

    Returns:
        A non-negative scalar.

    Raises:
        ValueError: If the column counts differ, or `kernel` is found to be indefinite.

    Example:
        >>> round(float(mmd(pk.Measure([0]), pk.Measure([1]), kernel=pk.kernels.Delta())), 4)
        1.4142
    """
    p, q = as_measure(p, "p"), as_measure(q, "q", get_column_names(p))
    kernel = bind_kernel(kernel, p=p.points, q=q.points)
    # Definiteness on zero-sum weights suffices, as for the negated distance of the energy distance.
    check_positive_semidefinite(kernel, [p.points, q.points], subspace="zero_sum")
    return cast_to_default(check_no_nan(_compute_padded_mmd(kernel, p, q)))


class Expansion(Pytree):
    """The function `f(x) = sum_i coefficients[..., i] k(x, points[i])`, callable on points [m, d].

    It is stored and evaluated in float64, because large coefficients of both signs cancel.

    Attributes:
        kernel: The kernel k.
        points: The centers [n, d], which may include padding with a coefficient of 0. `np.asarray`
            converts them to float64.
        coefficients: The coefficients [..., n]. `np.asarray` converts them to float64.
        column_names: The names to which the columns of a DataFrame argument are aligned, or None.
    """

    kernel: Kernel
    points: TripleFloat32
    coefficients: TripleFloat32
    column_names: ColumnNames = static(default=None)

    def __call__(self, x: ArrayLike) -> Float[Array, "*batch m"]:
        return cast_to_default(self.evaluate_float64(x))

    @run_on_input_mesh
    def evaluate_float64(self, x: ArrayLike) -> Float[Any, "*batch m"]:
        """Return the values at `x` [m, d], without rounding them to JAX's default precision."""
        kernel, x = bind_query_points(self.kernel, x, self.points.high.shape[-1], self.column_names)
        check_stored_identifiers(kernel, self.points, "x", x)
        values = _evaluate_padded(kernel, x, self.points, self.coefficients)
        # A traced call reports non-convergence with NaN coefficients, so those do not raise.
        return values if is_traced(values) or np.isnan(self.coefficients.high).any() else check_no_nan(values)

    def __repr__(self) -> str:
        return f"Expansion({self.points.high.shape[-2]} points)"


_multiply_gram_jitted = jit_highest_precision(multiply_gram)


@run_in_float64
def _evaluate_padded(
    kernel: Kernel,
    x: Float[AnyArray, "m d"],
    points: Float[AnyArray, "n d"],
    coefficients: Float[AnyArray, "*batch n"],
) -> Float[AnyArray, "*batch m"]:
    rows = coefficients.reshape(-1, len(points))
    query_count = len(x)
    row_counts: tuple[RowCount, RowCount] = None, None
    if not is_traced(kernel, x, points, rows):
        # Trailing points whose coefficients are all 0 are excluded from the row count.
        row_counts = np.int32(query_count), np.int32(len(np.trim_zeros(np.asarray(rows.any(0)), "b")))
        (x,), (points,) = pad_queries(x), pad_queries(points)
        rows = pad_with_zeros(rows, len(points), 1)
    values = copy_to_host(_multiply_gram_jitted(kernel, x, points, rows, row_counts))
    return values[:, :query_count].reshape(*coefficients.shape[:-1], query_count)
