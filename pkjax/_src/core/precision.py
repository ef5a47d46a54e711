"""The dtype policy, and float64 evaluation under any JAX transformation.

Entering `jax.enable_x64` inside a trace is unsound: subsequent transformations replay the function with the
flag disabled. A primitive keeps the function opaque, and each of its rules enables the flag again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float

from pkjax._src.core.devices import eager_context, get_device_count
from pkjax._src.core.pytree import Pytree
from pkjax._src.core.validation import AnyArray, ArrayT, is_traced

T = TypeVar("T")

# TPUs and plugins such as Apple's have no IEEE float64.
_FLOAT64_PLATFORMS = "cpu", "gpu"
_FLOAT32_MIN, _FLOAT32_MAX = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)

# Several times as fast as `jax.device_put`, but it would compile for each shape of array.
_put_scalar = jax.jit(lambda scalar: scalar)

# Maps the widest dtype that the platform has, and a list of 32-bit arrays, to a list of 32-bit arrays.
_FlatFunction = Callable[..., Sequence[jax.Array]]

_float64_call_p = Primitive("pkjax_in_double")
_float64_call_p.multiple_results = True


def get_unit_roundoff(array: AnyArray) -> float:
    """Return the maximum relative error of one operation in the dtype of `array`."""
    return float(jnp.finfo(array.dtype).eps) / 2


def get_working_dtype(*arrays: AnyArray) -> np.dtype:
    """Return the common dtype of `arrays`, narrowed to 32 bits unless x64 is enabled."""
    return jax.dtypes.canonicalize_dtype(np.result_type(*(array.dtype for array in arrays)))


def is_x64_enabled() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


@functools.cache
def _is_floating(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def cast_floats(tree: T, dtype: DTypeLike) -> T:
    """Cast every floating leaf to `dtype`, so that equal shapes share one compilation."""

    def cast_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, float) and not _is_floating(getattr(leaf, "dtype", int)):
            return leaf
        # A view, since JAX would reuse its float32 copy of an array that an earlier trace closed over.
        return leaf.astype(dtype) if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf, dtype).view()

    return jax.tree.map(cast_leaf, tree)


def _get_cpu_device() -> jax.Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        platform = jax.default_backend()
        raise RuntimeError(
            f"the {platform} backend has no float64, and JAX_PLATFORMS excludes the CPU, which supports it; "
            f"set JAX_PLATFORMS={platform},cpu"
        ) from error


@contextlib.contextmanager
def float64_context() -> Iterator[None]:
    """Evaluate concrete values eagerly in float64, even inside a trace. It must not be used on tracers."""
    with eager_context(), jax.enable_x64(True):
        if jax.default_backend() in _FLOAT64_PLATFORMS:
            yield
            return
        with jax.set_mesh(None), jax.default_device(_get_cpu_device()):
            yield


def jit_highest_precision(function: Callable[..., T]) -> Callable[..., T]:
    """Apply `jax.jit` with full-precision matrix products and, on concrete input, 512-bit CPU vectors."""
    precise_function = jax.default_matmul_precision("highest")(function)
    nested_jit = jax.jit(precise_function)
    # JAX takes compiler options on the outermost jit only.
    outermost_jit = jax.jit(precise_function, compiler_options={"xla_cpu_prefer_vector_width": 512})

    @functools.wraps(function)
    def call_jitted(*args: Any) -> T:
        if is_traced(args):
            return nested_jit(*args)
        with eager_context():
            return outermost_jit(*args)

    return call_jitted


def check_no_nan(result: ArrayT) -> ArrayT:
    """Return `result`, or raise if it is concrete and contains NaN. The inputs are known to be finite."""
    if not is_traced(result) and np.isnan(result).any():
        raise ValueError(
            "the result is NaN: check the kernel on repeated points, and rescale any very large inputs"
        )
    return result


def copy_to_host(tree: T) -> T:
    """Convert a concrete tree to NumPy arrays, which can be sliced and combined without compilation."""
    return tree if is_traced(tree) else jax.tree.map(np.asarray, tree)


def cast_to_default(values: ArrayLike, *, toward: float | None = None) -> Any:
    """Cast a float64 result to JAX's default precision, rounding `toward` an infinity if given.

    A result whose magnitude is outside float32's range stays a float64 NumPy array.
    """
    if is_traced(values):
        return values
    exact = np.asarray(values)
    if (dtype := get_working_dtype(exact)) != exact.dtype:
        magnitude = float(max(exact.max(initial=0), -exact.min(initial=0)) if exact.ndim else abs(exact))
        if 0 < magnitude < _FLOAT32_MIN or _FLOAT32_MAX < magnitude < np.inf:
            return exact[()]
    rounded = exact.astype(dtype)
    if toward is not None:
        is_rounded_inward = rounded > exact if toward < 0 else rounded < exact
        rounded = np.where(is_rounded_inward, np.nextafter(rounded, rounded.dtype.type(toward)), rounded)
    with eager_context():
        if not rounded.ndim:
            return _put_scalar(rounded)
        return jax.device_put(rounded, PartitionSpec() if get_device_count() > 1 else None)


def _get_leading_part(array: AnyArray) -> AnyArray:
    """Round `array` to a value that float32 represents, and keep its dtype."""
    if is_traced(array):
        return jax.lax.reduce_precision(array, 8, 23)
    return np.asarray(array.clip(-_FLOAT32_MAX, _FLOAT32_MAX), np.float32).astype(array.dtype)


class TripleFloat32(Pytree):
    """A float64 array stored as the exact sum of three float32 values, which a 32-bit trace doesn't round.

    `np.asarray` of a concrete instance returns the float64 array.
    """

    high: Float[Any, "*shape"]
    middle: Float[Any, "*shape"]
    low: Float[Any, "*shape"]

    @staticmethod
    def from_array(array: "AnyArray | TripleFloat32") -> "TripleFloat32":
        if isinstance(array, TripleFloat32):
            return array
        high = _get_leading_part(array)
        middle = _get_leading_part(array - high)
        return TripleFloat32(high, middle, array - high - middle)

    @property
    def dtype(self) -> np.dtype:
        return self.high.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.high.shape

    def sum_parts(self) -> Float[Any, "*shape"]:
        return self.high + (self.middle + self.low)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("copy=False is not supported: the array is computed as a sum of three parts")
        return np.asarray(jax.tree.map(lambda part: np.asarray(part, np.float64), self).sum_parts(), dtype)


def _is_triple_float32(node: object) -> bool:
    return isinstance(node, TripleFloat32)


def split_float64(tree: Any) -> Any:
    """Convert concrete float64 leaves to `TripleFloat32`, unless x64 is enabled."""

    def split_leaf(leaf: Any) -> Any:
        is_float64 = isinstance(leaf, np.ndarray) and leaf.dtype == np.float64
        return TripleFloat32.from_array(leaf) if is_float64 else leaf

    return tree if is_x64_enabled() else jax.tree.map(split_leaf, tree, is_leaf=_is_triple_float32)


def merge_float64(tree: Any, dtype: DTypeLike) -> Any:
    """Cast the floating leaves to `dtype`, and replace every `TripleFloat32` by the sum of its parts."""
    return jax.tree.map(
        lambda x: x.sum_parts() if _is_triple_float32(x) else x,
        cast_floats(tree, dtype),
        is_leaf=_is_triple_float32,
    )


def _cast_to_32_bits(leaf: jax.Array) -> jax.Array:
    return leaf.astype({"f": jnp.float32, "i": jnp.int32}.get(leaf.dtype.kind, leaf.dtype))


@functools.partial(jax.jit, static_argnums=0)
def _bind_float64_call(function: Callable[..., Any], *arguments: Any) -> Any:
    leaves, structure = jax.tree.flatten(arguments)
    output_structures: list[Any] = []

    def call_flat(dtype: DTypeLike, *leaves: jax.Array) -> list[jax.Array]:
        inputs = merge_float64(jax.tree.unflatten(structure, leaves), dtype)
        results, output_structure = jax.tree.flatten(function(*inputs))
        output_structures[:] = [output_structure]
        return [_cast_to_32_bits(jnp.asarray(result)) for result in results]

    results = _float64_call_p.bind(*leaves, flat=call_flat)
    return output_structures[0].unflatten(results)


def run_in_float64(function: Callable[..., T]) -> Callable[..., T]:
    """Decorate a function of pytrees so that it receives their floating leaves in float64.

    Concrete results are float64 NumPy arrays, and traced ones have JAX's default precision. On a device
    without float64, a traced call runs in float32. The decorated function takes positional arguments only.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        if not is_traced(arguments):
            with float64_context():
                return jax.device_get(function(*merge_float64(arguments, np.float64)))
        if is_x64_enabled():
            return function(*merge_float64(arguments, np.float64))
        return _bind_float64_call(function, *split_float64(arguments))

    return call


@_float64_call_p.def_impl
def _evaluate_call(*args: jax.Array, flat: _FlatFunction) -> Sequence[jax.Array]:
    with float64_context():
        return flat(np.float64, *args)


@_float64_call_p.def_abstract_eval
def _infer_call_avals(*avals: jax.core.ShapedArray, flat: _FlatFunction) -> list[jax.core.AbstractValue]:
    with jax.enable_x64(True):
        return jax.make_jaxpr(functools.partial(flat, np.float64))(*avals).out_avals


def _lower_call(dtype: DTypeLike, context: mlir.LoweringRuleContext, *args: Any, flat: _FlatFunction) -> Any:
    with jax.enable_x64(dtype == np.float64):
        return mlir.lower_fun(functools.partial(flat, dtype), multiple_results=True)(context, *args)


def _batch_call(args: Sequence[Any], axes: Sequence[int | None], *, flat: _FlatFunction) -> Any:
    def call_batched(dtype: DTypeLike, *args: Any) -> Any:
        return jax.vmap(functools.partial(flat, dtype), tuple(axes))(*args)

    results = _float64_call_p.bind(*args, flat=call_batched)
    return results, [0] * len(results)


def _restrict_arguments(
    flat: _FlatFunction, dtype: DTypeLike, args: Sequence[Any], free_indices: list[int]
) -> Callable[..., list[jax.Array]]:
    """Return `flat` as a function of the arguments at `free_indices`, with the others fixed at `args`."""

    def call_restricted(*free_args: jax.Array) -> list[jax.Array]:
        overrides = dict(zip(free_indices, free_args, strict=True))
        return list(flat(dtype, *(overrides.get(i, arg) for i, arg in enumerate(args))))

    return call_restricted


def _compute_call_jvp(args: Sequence[Any], tangents: Sequence[Any], *, flat: _FlatFunction) -> Any:
    results = _float64_call_p.bind(*args, flat=flat)
    free_indices = [
        i
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and args[i].dtype.kind == "f"
    ]
    float_indices = [i for i, result in enumerate(results) if result.dtype.kind == "f"]

    def compute_tangents(dtype: DTypeLike, *operands: jax.Array) -> list[jax.Array]:
        primals, free_tangents = operands[: -len(free_indices)], operands[-len(free_indices) :]
        function = _restrict_arguments(flat, dtype, primals, free_indices)
        _, output_tangents = jax.jvp(function, tuple(primals[i] for i in free_indices), free_tangents)
        return [output_tangents[i] for i in float_indices]

    float_tangents = _float64_call_p.bind(*args, *(tangents[i] for i in free_indices), flat=compute_tangents)
    by_index = dict(zip(float_indices, float_tangents, strict=True))
    return results, [by_index.get(i, ad.Zero(jax.typeof(x).to_tangent_aval())) for i, x in enumerate(results)]


def _transpose_call(cotangents: Sequence[Any], *args: Any, flat: _FlatFunction) -> list[jax.Array | None]:
    free_indices = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    args = tuple(ad.zeros_like_aval(arg.aval) if i in free_indices else arg for i, arg in enumerate(args))

    def compute_cotangents(dtype: DTypeLike, *operands: jax.Array) -> Sequence[jax.Array]:
        primals, output_cotangents = operands[: len(args)], list(operands[len(args) :])
        function = _restrict_arguments(flat, dtype, primals, free_indices)
        _, vjp_fn = jax.vjp(function, *(primals[i] for i in free_indices))
        return vjp_fn(output_cotangents)

    results = _float64_call_p.bind(*args, *map(ad.instantiate_zeros, cotangents), flat=compute_cotangents)
    by_index = dict(zip(free_indices, results, strict=True))
    return [by_index.get(i) for i in range(len(args))]


mlir.register_lowering(_float64_call_p, functools.partial(_lower_call, np.float32))
for _platform in _FLOAT64_PLATFORMS:
    mlir.register_lowering(_float64_call_p, functools.partial(_lower_call, np.float64), platform=_platform)
batching.primitive_batchers[_float64_call_p] = _batch_call
ad.primitive_jvps[_float64_call_p] = _compute_call_jvp
ad.primitive_transposes[_float64_call_p] = _transpose_call
