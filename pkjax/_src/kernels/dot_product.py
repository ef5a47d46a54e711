"""Kernels of an inner product: linear, feature-map, Chebyshev and neural tangent kernels."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pkjax._src.core.interval_arithmetic import Interval, bound_function
from pkjax._src.core.pytree import map_rows, static
from pkjax._src.core.validation import AnyArray, as_float_array, as_positive_int, get_array_namespace
from pkjax._src.domains import Box, Cell
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.kernels.stationary import apply_radial_profile
from pkjax._src.linalg.floating_point import compute_first_quadrant_angle, safe_divide, safe_sqrt


class Linear(Kernel):
    """The linear kernel, `k(x, y) = x @ y`.

    Example:
        >>> round(float(Linear()([1, 2], [3, 4])), 4)
        11.0
    """

    def features(self, x: Points) -> Array:
        return x  # type: ignore[return-value]

    def block(self, x: Points, y: Points) -> Array:
        return jnp.matmul(self.features(x), self.features(y).T, precision="highest")

    def peak(self, cell: Cell) -> Array:
        squared_norm = bound_function(lambda z: (self.features(z[None]) ** 2).sum(), cell.low, cell.high).high
        return jnp.minimum(squared_norm, cell.max_norm**2) if type(self) is Linear else squared_norm


class Constant(Linear):
    """The kernel `k(x, y) = 1`. Adding a multiple of it to a kernel gives functions a low-norm intercept.

    Example:
        >>> round(float(Constant()([0], [5])), 4)
        1.0
    """

    def features(self, x: Points) -> Array:
        return jnp.ones_like(x[:, :1])


class Features(Linear):
    """The inner product of a feature map, `k(x, y) = apply(params, x) @ apply(params, y)`.

    Args:
        apply: Maps `params` and one point [d] to its features [k]. A flax module's `apply` is accepted.
        params: A pytree of arrays. Changing their values does not recompile.

    Raises:
        TypeError: If `apply` is not callable.

    Example:
        >>> round(float(Features(lambda scale, x: scale * x**2, 3.0)([1], [2])), 4)
        36.0
    """

    apply: Callable[[Any, Array], Array] = static()
    params: Any = None

    def __post_init__(self) -> None:
        if not callable(self.apply):
            raise TypeError(f"apply must be a function apply(params, point); got {type(self.apply).__name__}")

    def features(self, x: Points) -> Array:
        return map_rows(lambda z: jnp.ravel(jnp.asarray(self.apply(self.params, z))), x).astype(x.dtype)

    def bind(self, width: int) -> Kernel:
        for leaf in jax.tree.leaves(self.params):
            as_float_array(leaf, "params")
        return self._trace_kernel(width)

    def __repr__(self) -> str:
        return f"Features({getattr(self.apply, '__qualname__', 'apply')})"


class NTK(Kernel):
    """The neural tangent kernel of a two-layer ReLU network without biases.

    With t the cosine between x and y, `k(x, y) = |x| |y| (2 t (pi - arccos t) + sqrt(1 - t^2)) / (2 pi)`,
    so `k(z, z) = |z|^2`.

    Example:
        >>> round(float(NTK()([1, 0], [0, 1])), 4)
        0.1592
    """

    def block(self, x: Points, y: Points) -> Array:
        x_norm, y_norm = (safe_sqrt((z**2).sum(1, keepdims=True)) for z in (x, y))
        x_unit, y_unit = safe_divide(jnp.asarray(x), x_norm), safe_divide(jnp.asarray(y), y_norm)
        # Sine and cosine of the half angle, from chords: arccos loses half the digits near t = 1.
        half = jnp.asarray(0.5, x.dtype)
        sine, cosine = (
            apply_radial_profile(safe_sqrt, x_unit, z, half, is_smooth=False) for z in (y_unit, -y_unit)
        )
        supplement = 2 * compute_first_quadrant_angle(sine, cosine)
        return x_norm * y_norm.T * ((cosine**2 - sine**2) * supplement + sine * cosine) / jnp.pi

    def peak(self, cell: Cell) -> Array:
        return Linear().peak(cell)

    def span(self, cell: Cell, y: Points) -> Interval:
        # The radial derivative is at most |y|, and the angular derivative at most 0.74 |y|.
        center_values = self.block((cell.low / 2 + cell.high / 2)[None], y)[0]
        max_deviation = 1.25 * jnp.linalg.norm(cell.high - cell.low) / 2 * jnp.linalg.norm(y, axis=1)
        return Interval(center_values - max_deviation, center_values + max_deviation)


class Chebyshev(Linear):
    """The kernel whose features are products of Chebyshev polynomials on a box.

    A product of total degree j has weight `(1 + j)^-5`.

    Args:
        box: The domain, which is mapped to [-1, 1] in each column.
        degree: The maximum total degree, at least 1.

    Example:
        >>> round(float(Chebyshev(pk.Box(-1, 1), 1)([1], [1])), 4)
        1.0312
    """

    centre: Float[AnyArray, " d"]
    radius: Float[AnyArray, " d"]
    degree: int = static()

    def __init__(self, box: Box, degree: int) -> None:
        radius = get_array_namespace(box).where(box.high > box.low, (box.high - box.low) / 2, 1)
        self._set_fields(
            centre=(box.low + box.high) / 2, radius=radius, degree=as_positive_int(degree, "degree")
        )

    def features(self, x: Points) -> Array:
        x = (x - self.centre) / self.radius
        polynomials = [jnp.ones_like(x), x]
        while len(polynomials) <= self.degree:
            polynomials.append(2 * x * polynomials[-1] - polynomials[-2])
        # A term is a multiset of column indices, in which the index `column_count` is the constant 1.
        column_count = x.shape[1]
        terms = itertools.combinations_with_replacement(range(column_count + 1), self.degree)
        degrees = np.array([np.bincount(term, minlength=column_count + 1)[:column_count] for term in terms])
        table = jnp.stack(polynomials, 2)
        features = jnp.asarray((1.0 + degrees.sum(1)) ** -2.5, x.dtype)
        for column in range(column_count):
            features = features * table[:, column, degrees[:, column]]
        return features

    def bind(self, width: int) -> Kernel:
        if width != len(self.centre):
            raise ValueError(f"Chebyshev's box has {len(self.centre)} columns but its input has {width}")
        return self
