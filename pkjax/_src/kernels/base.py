"""`Kernel`, its sums, products and multiples, and plain functions as kernels."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from pkjax._src.core.devices import get_tile_size
from pkjax._src.core.interval_arithmetic import Interval, bound_function
from pkjax._src.core.precision import cast_floats, cast_to_default, get_working_dtype, run_in_float64
from pkjax._src.core.pytree import Pytree, format_array, is_user_class, static
from pkjax._src.core.tracing import MAX_UNROLLED_TERMS, DualPrecisionFunction, call_unrolled
from pkjax._src.core.validation import AnyArray, as_float_array, as_positive, is_traced
from pkjax._src.domains import Cell

Points: TypeAlias = Float[AnyArray, "n d"]


class Kernel(Pytree):
    """A positive semi-definite function of two points.

    A subclass declares its hyperparameters as annotated fields and defines `__call__` on two points of
    shape [d]. Overriding the other methods is optional: they enable faster products and tighter bounds.
    Kernels support `+`, `*` and multiplication by a positive number.

    Example:
        >>> class Cauchy(Kernel):
        ...     scale: float
        ...
        ...     def __call__(self, x, y):
        ...         return 1 / (1 + ((x - y) ** 2).sum() / self.scale**2)
        >>> pk.gram(Cauchy(2.0), [0], [0, 2]).tolist()
        [[1.0, 0.5]]
    """

    # Makes `numpy_scalar * kernel` call __rmul__.
    __array_ufunc__ = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A subclass that redefines the kernel must not inherit hooks specific to its parent's formula.
        invalid_hooks = {"peak", "span"} if {"__call__", "block"} & set(vars(cls)) else set()
        invalid_hooks |= {"block", "features", "separating"} if "__call__" in vars(cls) else set()
        for name in invalid_hooks - set(vars(cls)):
            setattr(cls, name, vars(Kernel)[name])
        if is_user_class(cls):
            bind = cls.bind

            def bind_and_trace(self: Kernel, width: int) -> Kernel:
                bound = bind(self, width)
                return bound._trace_kernel(width) if is_user_class(type(bound)) else bound

            cls.bind = bind_and_trace  # type: ignore[method-assign]

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        """Return k(x, y) for two points of shape [d]."""
        if type(self).block is Kernel.block:
            raise NotImplementedError(f"{type(self).__name__} must define __call__(self, x, y)")
        x, y = as_float_array(x, "x"), as_float_array(y, "y")
        if x.ndim > 1 or y.ndim > 1 or x.size != y.size:
            raise ValueError(
                f"a kernel takes two points of shape [d], got {x.shape} and {y.shape}; for many use pk.gram"
            )
        kernel, dtype = self.bind(x.size), get_working_dtype(x, y)
        if not is_traced(x, y) and x.dtype == y.dtype == np.float64:
            return cast_to_default(_evaluate_pair_float64(kernel, x, y))
        return _evaluate_pair(*cast_floats((kernel, x, y), dtype))

    def block(self, x: Points, y: Float[AnyArray, "m d"]) -> Float[Array, "n m"]:
        """Return the Gram matrix [n, m] between the rows of `x` [n, d] and `y` [m, d]."""

        def compute_row(x_point: AnyArray) -> Array:
            return jax.vmap(lambda y_point: call_unrolled(self, jnp.asarray(x_point), y_point))(y)

        if x.shape[1] <= MAX_UNROLLED_TERMS:
            values = jax.vmap(compute_row)(x)
        else:
            # Each pair may need O(d) memory, so rows are processed in batches.
            values = jax.lax.map(
                jax.checkpoint(compute_row), x, batch_size=max(get_tile_size() ** 2 // y.size, 1)
            )
        if values.size != len(x) * len(y):
            raise ValueError(f"kernel must return one number for two points; got shape {values.shape[2:]}")
        return values.reshape(len(x), len(y)).astype(x.dtype)

    def diagonal(self, x: Points) -> Float[Array, " n"]:
        """Return k(z, z), shape [n], for each row z of `x` [n, d]."""
        return jax.vmap(lambda z: self.block(z[None], z[None])[0, 0])(x)

    def features(self, x: Points) -> Float[Array, "n k"] | None:
        """Return F [n, k] such that `F @ F.T` is the Gram matrix of `x`, or None if no finite F is known."""
        return None

    @property
    def finite(self) -> bool:
        """Whether the kernel has finitely many features, which `features` returns."""
        return type(self).features is not Kernel.features

    def bind(self, width: int) -> "Kernel":
        """Return the kernel, validated and prepared for points with `width` columns.

        Raises:
            ValueError: If the hyperparameters are incompatible with `width`.
        """
        return self

    def _trace_kernel(self, width: int) -> "Kernel":
        # Imported here to break a cycle: TracedKernel subclasses Kernel.
        from pkjax._src.kernels.traced import TracedKernel

        return TracedKernel.create(self, width)

    def separating(self, width: int) -> np.ndarray:
        """Return a mask [width] of the columns j for which `x[j] != y[j]` implies k(x, y) = 0."""
        return np.zeros(width, bool)

    def peak(self, cell: Cell) -> Float[Array, ""]:
        """Return an upper bound, possibly infinite, on k(z, z) for every z in `cell`."""
        return bound_function(lambda z: self._compute_pair(z, z), cell.low, cell.high).high

    def span(self, cell: Cell, y: Points) -> Interval:
        """Return bounds [n] on `k(z, y[i])` for every z in a bounded `cell`, given `y` [n, d]."""
        return bound_function(lambda z: self.block(z[None], y)[0], cell.low, cell.high)

    def _compute_pair(self, x: Array, y: Array) -> Array:
        value = self(x, y) if type(self).block is Kernel.block else self.block(x[None], y[None])
        return jnp.reshape(value, ()).astype(x.dtype)

    def __add__(self, other: Any) -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, other: Any) -> "Kernel":
        # The built-in sum starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __mul__(self, other: Any) -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else Scaled(other, self)

    def __rmul__(self, other: Any) -> "Kernel":
        return Scaled(other, self)


KernelLike: TypeAlias = Kernel | Callable[[Array, Array], Array]


def describe_assumed_peak(peak: float | Float[AnyArray, ""]) -> str:
    """Return the entry of a result's `assumptions` for a limit on k(z, z) that `Kernel.peak` can't prove."""
    return f"k(z, z) is nowhere above {float(peak):.6g}"


def _evaluate_pair(kernel: Kernel, x: Float[AnyArray, " d"], y: Float[AnyArray, " d"]) -> Array:
    return kernel.block(jnp.asarray(x).reshape(1, -1), jnp.asarray(y).reshape(1, -1))[0, 0]


_evaluate_pair_float64 = run_in_float64(_evaluate_pair)


class _BinaryKernel(Kernel):
    left: Kernel
    right: Kernel

    def bind(self, width: int) -> Kernel:
        return self._replace(left=self.left.bind(width), right=self.right.bind(width))


class Sum(_BinaryKernel):
    def block(self, x: Points, y: Points) -> Array:
        return self.left.block(x, y) + self.right.block(x, y)

    def features(self, x: Points) -> Array | None:
        left, right = self.left.features(x), self.right.features(x)
        return None if left is None or right is None else jnp.hstack([left, right])

    @property
    def finite(self) -> bool:
        return self.left.finite and self.right.finite

    def separating(self, width: int) -> np.ndarray:
        return self.left.separating(width) & self.right.separating(width)

    def peak(self, cell: Cell) -> Array:
        return self.left.peak(cell) + self.right.peak(cell)

    def span(self, cell: Cell, y: Points) -> Interval:
        return self.left.span(cell, y).add_interval(self.right.span(cell, y))

    def __repr__(self) -> str:
        return f"({self.left} + {self.right})"


class Product(_BinaryKernel):
    def block(self, x: Points, y: Points) -> Array:
        return self.left.block(x, y) * self.right.block(x, y)

    def separating(self, width: int) -> np.ndarray:
        return self.left.separating(width) | self.right.separating(width)

    def peak(self, cell: Cell) -> Array:
        return self.left.peak(cell) * self.right.peak(cell)

    def span(self, cell: Cell, y: Points) -> Interval:
        return self.left.span(cell, y).multiply_interval(self.right.span(cell, y))

    def __repr__(self) -> str:
        return f"{self.left} * {self.right}"


class Scaled(Kernel):
    scale: Float[Array, ""]
    kernel: Kernel

    def __post_init__(self) -> None:
        self._set_fields(scale=as_positive(self.scale, "a kernel's multiplier"))

    def block(self, x: Points, y: Points) -> Array:
        return self.scale * self.kernel.block(x, y)

    def features(self, x: Points) -> Array | None:
        features = self.kernel.features(x)
        return None if features is None else jnp.sqrt(self.scale) * features

    @property
    def finite(self) -> bool:
        return self.kernel.finite

    def bind(self, width: int) -> Kernel:
        return Scaled(self.scale, self.kernel.bind(width))

    def separating(self, width: int) -> np.ndarray:
        return self.kernel.separating(width)

    def peak(self, cell: Cell) -> Array:
        return self.scale * self.kernel.peak(cell)

    def span(self, cell: Cell, y: Points) -> Interval:
        return self.kernel.span(cell, y).multiply_interval(Interval.from_value(self.scale))

    def __repr__(self) -> str:
        return f"{format_array(self.scale)} * {self.kernel}"


class Function(Kernel):
    """A kernel defined by a function of two points.

    A bare function is accepted wherever a kernel is expected. Wrap it explicitly to use `+` and `*`.

    Args:
        function: Maps two points of shape [d] to a scalar, using `jax.numpy`.

    Example:
        >>> pk.gram(Function(lambda x, y: (1 + x @ y) ** 2) + pk.kernels.Delta(), [0, 1]).tolist()
        [[2.0, 1.0], [1.0, 5.0]]
    """

    function: Callable[[Array, Array], Array] = static()

    def __call__(self, x: Any, y: Any) -> Array:
        return self.function(x, y)

    def bind(self, width: int) -> Kernel:
        point = jax.ShapeDtypeStruct((width,), np.float32)
        return BoundFunction(DualPrecisionFunction.create(self, point, point), width)

    def __repr__(self) -> str:
        return f"Function({getattr(self.function, '__name__', '...')})"


class BoundFunction(Kernel):
    """A `Function` traced in float32 and in float64 by `bind`."""

    program: DualPrecisionFunction
    width: int = static()

    def __call__(self, x: Any, y: Any) -> Array:
        return self.program(x, y)

    def __repr__(self) -> str:
        return "Function(...)"


def as_kernel(value: object, name: str = "kernel") -> Kernel:
    if isinstance(value, Kernel):
        return value
    if isinstance(value, type) or not callable(value):
        raise TypeError(
            f"{name} must be a kernel such as pk.kernels.Gaussian(1.0), or a function of two points; "
            f"got {value!r}"
        )
    return Function(value)
