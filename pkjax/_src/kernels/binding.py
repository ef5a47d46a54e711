"""Binding a kernel to its input points, with checks of definiteness and float32 resolution."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import ColumnNames, align_columns
from pkjax._src.core.precision import TripleFloat32
from pkjax._src.core.pytree import is_user_class
from pkjax._src.core.rows import find_unique_rows
from pkjax._src.core.validation import AnyArray, as_points, check_same_width, is_traced
from pkjax._src.kernels.base import BoundFunction, Kernel, Points, Product, Scaled, Sum, as_kernel
from pkjax._src.kernels.dot_product import Constant, Linear
from pkjax._src.kernels.stationary import Delta, Gaussian, Laplace, Matern32, Matern52, StateAction
from pkjax._src.kernels.tiles import compute_float64_gram
from pkjax._src.kernels.traced import TracedKernel

# Rounding may move a point by this fraction of a lengthscale, of its column's range, and of 1.
_MAX_RELATIVE_SHIFT = 4e-6
# The same limit relative to the width of a cluster, which is used if the lengthscale is unknown.
_MAX_SHIFT_PER_CLUSTER_WIDTH = 3e-5
# float32 can square magnitudes from the reciprocal of this number up to it.
_MAX_MAGNITUDE = 1e15
_MAX_FLOAT32_INTEGER = 2**24
# The number of points on which definiteness is checked.
_CHECK_SAMPLE_SIZE = 48
# Loose enough for a user's function that computes in float32.
_CHECK_RTOL = 1e-5


def is_in_float32_range(magnitudes: np.ndarray | np.floating) -> bool:
    """Return whether float32 can represent the squares of these concrete positive numbers."""
    return bool(((magnitudes >= 1 / _MAX_MAGNITUDE) & (magnitudes <= _MAX_MAGNITUDE)).all())


def _is_rounding_significant(kernel: Kernel, columns: np.ndarray, shifts: np.ndarray) -> bool:
    """Return whether shifting `columns` [d, n] by up to `shifts` [d] changes `kernel` significantly."""
    if type(kernel) is Sum or type(kernel) is Product:
        return any(_is_rounding_significant(part, columns, shifts) for part in (kernel.left, kernel.right))
    if type(kernel) is Scaled:
        is_in_range = is_traced(kernel.scale) or is_in_float32_range(np.asarray(kernel.scale))
        return not is_in_range or _is_rounding_significant(kernel.kernel, columns, shifts)
    if type(kernel) is StateAction:
        return any(
            _is_rounding_significant(part, columns[column_slice], shifts[column_slice])
            for part, column_slice in kernel._get_factors()
        )
    if isinstance(kernel, Gaussian | Laplace | Matern32 | Matern52) and not is_traced(kernel.lengthscale):
        lengthscale = np.asarray(kernel.lengthscale)
        is_resolved = (shifts <= _MAX_RELATIVE_SHIFT * lengthscale).all()
        return not (is_resolved and is_in_float32_range(lengthscale))
    if not shifts.any() or type(kernel) in (Constant, Linear):
        return False
    if isinstance(kernel, Delta):
        unique_rows = find_unique_rows(columns.T)[0]
        return type(kernel) is Delta and len(find_unique_rows(unique_rows.astype(np.float32))[0]) < len(
            unique_rows
        )
    return any(
        shift > _MAX_SHIFT_PER_CLUSTER_WIDTH * _estimate_cluster_width(column)
        for column, shift in zip(columns[shifts > 0], shifts[shifts > 0], strict=True)
    )


def _check_identifiers_distinct(kernel: Kernel, name: str, points: Float[AnyArray, "n d"]) -> None:
    """Raise if `Delta`, comparing in float32, would merge distinct large integers in `points`."""
    if is_traced(points) or points.dtype != np.float64 or not len(points):
        return
    for column in np.flatnonzero(kernel.separating(points.shape[1])):
        values = np.unique(points[np.abs(points[:, column]) >= _MAX_FLOAT32_INTEGER, column])
        if (np.diff(values.astype(np.float32)) == 0)[np.diff(values) >= 1].any():
            raise ValueError(
                f"column {column} of {name} holds integers above 2**24, which Delta would merge because "
                "other points are float32; pass all points as float64, or renumber them from 0"
            )


def check_stored_identifiers(
    kernel: Kernel, stored: TripleFloat32, name: str, queries: Float[AnyArray, "m d"]
) -> None:
    """Apply `_check_identifiers_distinct` to a function's `stored` points, if `queries` are float32."""
    if queries.dtype == np.float64 or is_traced(stored):
        return
    columns = np.flatnonzero(kernel.separating(stored.high.shape[-1]))
    if any(np.abs(np.asarray(stored.high)[..., column]).max() >= _MAX_FLOAT32_INTEGER for column in columns):
        rows = np.asarray(stored).reshape(-1, stored.shape[-1])
        _check_identifiers_distinct(kernel, f"the stored points that {name} is compared with", rows)


def _estimate_cluster_width(column: np.ndarray) -> float:
    """Return the range of the distinct values if every gap between them were the lower quartile."""
    gaps = np.diff(np.unique(column))
    return len(gaps) * np.partition(gaps, len(gaps) // 4)[len(gaps) // 4] if len(gaps) else np.inf


def needs_float64(kernel: Kernel, points: Sequence[Float[AnyArray, "n d"]]) -> bool:
    """Return whether evaluating `kernel` on `points` in float32 would lose more than its last digits."""
    concrete = [z for z in points if not is_traced(z) and z.dtype == np.float64]
    if not concrete:
        width = points[0].shape[1]
        return _is_rounding_significant(kernel, np.empty((width, 0)), np.zeros(width))
    columns = np.ascontiguousarray(np.concatenate(concrete).T)
    low, high = columns.min(1), columns.max(1)
    if (magnitude := max(high.max(), -low.min())) and not is_in_float32_range(magnitude):
        return True
    shifts, ranges = np.abs(columns - columns.astype(np.float32)).max(1), high - low
    if (shifts > _MAX_RELATIVE_SHIFT * np.where((ranges > 0) & (ranges < 1), ranges, 1)).any():
        return True
    return _is_rounding_significant(kernel, columns, shifts)


def _is_user_kernel(node: Any) -> bool:
    if isinstance(node, TracedKernel):
        return is_user_class(node.source.cls)
    return isinstance(node, BoundFunction) or (isinstance(node, Kernel) and is_user_class(type(node)))


def check_positive_semidefinite(
    kernel: Kernel,
    points: Sequence[Float[AnyArray, "n d"]],
    *,
    subspace: Literal["all", "zero_sum"] | None = "all",
) -> None:
    """Raise unless a user's kernel is finite, symmetric and positive semi-definite on a sample of `points`.

    Definiteness is required on the weight vectors in `subspace`, and is not checked if that is None. Only
    concrete points are sampled, and passing is not a proof.
    """
    points = [array for array in points if len(array) and not is_traced(array)]
    has_user_kernel = any(map(_is_user_kernel, jax.tree.leaves(kernel, _is_user_kernel)))
    if not has_user_kernel or not points or is_traced(kernel):
        return
    rows = np.vstack([array[:: -(-len(array) // _CHECK_SAMPLE_SIZE)] for array in points])
    indices = np.linspace(0, len(rows) - 1, _CHECK_SAMPLE_SIZE).round().astype(int)
    gram = compute_float64_gram(kernel, rows[indices])
    if not np.isfinite(gram).all():
        raise ValueError("the kernel gave NaN or infinity; check it on repeated and extreme points")
    atol = _CHECK_RTOL * np.abs(gram).max()
    if np.abs(gram - gram.T).max() > atol:
        raise ValueError("kernel must be symmetric, but k(x, y) and k(y, x) differ; use their mean")
    if subspace == "zero_sum":
        gram = gram - gram.mean(0) - gram.mean(1)[:, None] + gram.mean()
    if subspace and (eigenvalue := np.linalg.eigvalsh(gram)[0]) < -atol * _CHECK_SAMPLE_SIZE:
        raise ValueError(
            "kernel must be positive semi-definite, but its Gram matrix has an eigenvalue of "
            f"{eigenvalue:.3g}; pass a similarity such as exp(-distance), in a numerically stable form"
        )


class Float32Delta(Delta):
    """Equality after rounding to float32."""

    peak, span = Delta.peak, Delta.span

    def block(self, x: Points, y: Points) -> Array:
        return super().block(jax.lax.reduce_precision(x, 8, 23), jax.lax.reduce_precision(y, 8, 23))

    def __repr__(self) -> str:
        return "Delta()"


def bind_and_check_kernel(kernel: object, **points: Float[AnyArray, "n d"]) -> Kernel:
    """Return `bind_kernel(kernel, **points)`, after checking that it is positive semi-definite."""
    kernel = bind_kernel(kernel, **points)
    check_positive_semidefinite(kernel, list(points.values()))
    return kernel


def bind_kernel(kernel: object, **points: Float[AnyArray, "n d"]) -> Kernel:
    """Bind `kernel` to the width and dtypes of `points`, whose keys name them in error messages."""
    check_same_width(**points)
    kernel = as_kernel(kernel).bind(next(iter(points.values())).shape[1])
    if all(array.dtype == np.float64 for array in points.values()):
        return kernel
    for name, array in points.items():
        _check_identifiers_distinct(kernel, name, array)
    return use_float32_equality(kernel)


def bind_query_points(
    kernel: Kernel, x: ArrayLike, width: int, column_names: ColumnNames
) -> tuple[Kernel, Float[AnyArray, "m d"]]:
    """Validate `x` as the argument of a function of `width` columns, and bind the function's kernel to it."""
    points = as_points(align_columns(x, column_names, "x"), "x")
    # The function's own points are exact, so only the dtype of x matters.
    return bind_kernel(kernel, x=points, **{"this function's domain": np.empty((0, width))}), points


def use_float32_equality(kernel: Kernel) -> Kernel:
    """Replace each `Delta` by `Float32Delta`, so that 0.1 in float32 equals 0.1 in float64."""

    def convert_node(node: Any) -> Any:
        if type(node) is not TracedKernel:
            return Float32Delta() if type(node) is Delta else node
        converted = use_float32_equality(node.get_original())
        is_unchanged = jax.tree.structure(converted) == node.source.structure
        return node if is_unchanged else converted.bind(node.source.width)

    return jax.tree.map(convert_node, kernel, is_leaf=lambda node: type(node) in (Delta, TracedKernel))
