"""A user's `Kernel` subclass or feature map, traced when a call begins.

JAX keys compiled code on an argument's class, which does not identify the globals that its methods read.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pkjax._src.core.interval_arithmetic import Interval
from pkjax._src.core.pytree import static
from pkjax._src.core.tracing import DualPrecisionFunction
from pkjax._src.core.validation import AnyArray, is_traced
from pkjax._src.domains import Cell
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.kernels.dot_product import Features, Linear

# These take arrays of any number of rows, so an override can't be traced in advance.
_HOOK_NAMES = "block", "diagonal", "peak", "span"
_Leaf: TypeAlias = AnyArray | np.generic | float


@dataclasses.dataclass(frozen=True)
class _KernelSource:
    """The original kernel, without its leaves."""

    cls: type[Kernel]
    width: int
    leaf_shapes: tuple[tuple[int, ...], ...]
    separating_columns: tuple[bool, ...]
    # Everything that compiled code depends on, apart from the programs.
    cache_key: Hashable
    structure: Any = dataclasses.field(compare=False)
    # Identifies the programs and their captured arrays. None if the class has no override that may run.
    fingerprint: Hashable


def _is_inherited(cls: type[Kernel], name: str) -> bool:
    """Return whether the hook is a default, which reads the kernel only through its other methods."""
    return getattr(cls, name) in (getattr(Kernel, name), getattr(Linear, name))


def _copy_leaf(path: jax.tree_util.KeyPath, leaf: Any) -> _Leaf:
    if isinstance(leaf, jax.Array | np.generic | int | float):
        return leaf
    if (array := np.array(leaf)).dtype.kind in "OSU":
        raise TypeError(
            f"kernel{jax.tree_util.keystr(path)} must be a number or an array, as every annotated field of a "
            f"Kernel must; got {type(leaf).__name__}. Make it a class attribute without an annotation"
        )
    return array


def _trace_programs(
    kernel: Kernel, width: int
) -> tuple[DualPrecisionFunction | None, DualPrecisionFunction | None]:
    """Return programs for k(x, y) and for the features of one point. Each takes the leaves first."""
    structure: Any
    leaves, structure = jax.tree.flatten(kernel)
    shapes = [jax.ShapeDtypeStruct(np.shape(x), getattr(x, "dtype", None) or type(x)) for x in leaves]
    point = jax.ShapeDtypeStruct((width,), np.float32)

    def compute_pair(leaves: list[Array], x: Array, y: Array) -> Array:
        rebuilt = structure.unflatten(leaves)
        return rebuilt(x, y) if type(kernel).block is Kernel.block else rebuilt._compute_pair(x, y)

    def compute_features(leaves: list[Array], x: Array) -> Array:
        return structure.unflatten(leaves).features(x[None])[0]

    pair_program = feature_program = None
    if type(kernel).block is not Linear.block:
        pair_program = DualPrecisionFunction.create(compute_pair, shapes, point, point)
    if kernel.finite:
        feature_program = DualPrecisionFunction.create(compute_features, shapes, point)
    return pair_program, feature_program


def _compute_programs_key(programs: tuple[DualPrecisionFunction | None, ...]) -> Hashable:
    return tuple(program and program.float64_trace.compute_fingerprint() for program in programs)


class TracedKernel(Kernel):
    """Evaluates traces of the original kernel, and forwards attribute reads to it."""

    leaves: list[_Leaf]
    # None if the kernel is the inner product of its features.
    pair_program: DualPrecisionFunction | None
    feature_program: DualPrecisionFunction | None
    source: _KernelSource = static()

    @staticmethod
    def create(kernel: Kernel, width: int) -> "TracedKernel":
        cls = type(kernel)
        kernel = jax.tree.map_with_path(_copy_leaf, kernel)
        structure: Any
        leaves, structure = jax.tree.flatten(kernel)
        programs = _trace_programs(kernel, width)
        # An override would compile its captured arrays as constants, which tracers can't be.
        runs_overrides = not is_traced(programs) and not all(_is_inherited(cls, name) for name in _HOOK_NAMES)
        source = _KernelSource(
            cls=cls,
            width=width,
            leaf_shapes=tuple(map(np.shape, leaves)),
            separating_columns=tuple(np.asarray(kernel.separating(width), bool).tolist()),
            # Equal feature maps share compiled code, even if they are different objects.
            cache_key=tuple(structure.children()) if cls is Features else structure,
            structure=structure,
            fingerprint=_compute_programs_key(programs) if runs_overrides else None,
        )
        return TracedKernel(
            leaves=leaves, pair_program=programs[0], feature_program=programs[1], source=source
        )

    def get_original(self) -> Kernel:
        return self.source.structure.unflatten(self.leaves)

    def _has_traced_shapes(self) -> bool:
        """Return False if the leaves have gained or lost a batch axis since they were traced."""
        return tuple(map(np.shape, self.leaves)) == self.source.leaf_shapes

    def bind(self, width: int) -> Kernel:
        is_bound = width == self.source.width and self._has_traced_shapes()
        return self if is_bound else self.get_original().bind(width)

    def _get_hook(self, name: str) -> Callable[..., Any]:
        """Return the user's override while the original still computes what was traced, else a default."""
        source, original = self.source, self.get_original()
        if _is_inherited(source.cls, name):
            return functools.partial(getattr(source.cls, name), self)
        if source.fingerprint and source.fingerprint == _compute_programs_key(
            _trace_programs(original, source.width)
        ):
            return getattr(original, name)
        return functools.partial(getattr(Kernel, name), self)

    def __call__(self, x: Any, y: Any) -> Array:
        return self._call_pair_program(x, y) if is_traced(x, y) else super().__call__(x, y)

    def _call_pair_program(self, x: Array, y: Array) -> Array:
        x, y = jnp.asarray(x).ravel(), jnp.asarray(y).ravel()
        if self.pair_program is None:
            return Linear.block(self, x[None], y[None])[0, 0]  # type: ignore[arg-type]
        return self.pair_program(self.leaves, x, y)

    def _compute_pair(self, x: Array, y: Array) -> Array:
        return self._call_pair_program(x, y).reshape(()).astype(x.dtype)

    def block(self, x: Points, y: Points) -> Array:
        return self._get_hook("block")(x, y)

    def diagonal(self, x: Points) -> Array:
        return self._get_hook("diagonal")(x)

    def peak(self, cell: Cell) -> Array:
        return self._get_hook("peak")(cell)

    def span(self, cell: Cell, y: Points) -> Interval:
        return self._get_hook("span")(cell, y)

    def features(self, x: Points) -> Array | None:
        if self.feature_program is None:
            return None
        return jax.vmap(functools.partial(self.feature_program, self.leaves))(x)

    @property
    def finite(self) -> bool:
        return self.feature_program is not None

    def separating(self, width: int) -> np.ndarray:
        return np.array(self.source.separating_columns)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "source" not in vars(self):
            raise AttributeError(name)
        return getattr(self.get_original(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        # A jaxpr can't be pickled, so unpickling traces again.
        original = self.get_original()
        return _restore_kernel, (original, self.source.width if self._has_traced_shapes() else None)

    def __deepcopy__(self, memo: dict[int, object]) -> "TracedKernel":
        return self

    def __repr__(self) -> str:
        return repr(self.get_original())


def _restore_kernel(kernel: Kernel, width: int | None) -> Kernel:
    return kernel if width is None else kernel.bind(width)
