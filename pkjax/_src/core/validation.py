"""Validation of user input, and its conversion to arrays, counts and random keys.

Concrete data stays on the host as NumPy, so float64 is not rounded to JAX's default precision.
"""

import functools
import importlib
import operator
from collections.abc import Iterable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pkjax._src.core.dataframes import check_categories, get_columns
from pkjax._src.core.devices import replicate_array

# NumPy for concrete data, JAX under a transformation. Give it a shape as `Float[AnyArray, "n d"]`.
# Converted input is `Float[Any, "n d"]` instead: its caller knows which kind it is, and mypy doesn't.
AnyArray: TypeAlias = jax.Array | np.ndarray
# For a function that returns the kind of array that it receives.
ArrayT = TypeVar("ArrayT", bound=AnyArray)
T = TypeVar("T")

# float64 represents every integer up to this magnitude.
_MAX_EXACT_INTEGER = 2.0**53
# Hyperparameters and weights are squared and multiplied together, which must stay within float64's range.
_MAX_MAGNITUDE = 1e100


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def check_concrete(names: str, *trees: Any) -> None:
    """Raise if `trees`, the arguments `names`, contain a tracer."""
    if is_traced(trees):
        raise TypeError(f"{names} must be concrete here: call it outside jit, vmap and grad")


def stop_gradient_if_traced(tree: T) -> T:
    """Stop the gradient of traced leaves. Concrete leaves are unchanged, and so are not rounded."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forbid_jvp(reason: str, array: Array) -> Array:
    return array


@_forbid_jvp.defjvp
def _raise_on_jvp(reason: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise NotImplementedError(reason)


def forbid_input_derivatives(tree: T, reason: str) -> T:
    """Return `tree` such that differentiating through it raises `NotImplementedError(reason)`."""
    return jax.tree.map(lambda leaf: _forbid_jvp(reason, leaf) if is_traced(leaf) else leaf, tree)


def get_array_namespace(*trees: Any) -> Any:
    """Return `jax.numpy` if any leaf is traced, else `numpy`."""
    return jnp if is_traced(*trees) else np


def _convert_traced(array: jax.Array, name: str, may_round: bool) -> jax.Array:
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be an array of real numbers; got {array.dtype}")
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(jnp.promote_types(array.dtype, jnp.float32))
    floats = array.astype(float)
    if may_round or array.dtype.itemsize < floats.dtype.itemsize:
        return floats
    return jnp.where(floats.astype(array.dtype) == array, floats, jnp.nan)


def _convert_concrete(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype == object and array.ndim == 1 and array.size and isinstance(array[0], list | np.ndarray):
        # A column of lists, as pandas, polars and pyarrow read from Parquet.
        array = np.array(array.tolist())
    if value is None or array.dtype.kind in "cSUmM":
        raise TypeError(f"got {'None' if value is None else array.dtype}")
    # NumPy would parse text such as the postal code "02134" as a quantity.
    if array.dtype == object and any(
        issubclass(entry_type, str | bytes) for entry_type in set(map(type, array.flat))
    ):
        raise TypeError("got text")
    return array.astype(np.float32 if array.dtype == np.float32 else np.float64)


def _describe_first_entry(flags: np.ndarray, value: Any) -> str:
    """Describe the index of the first true flag, with its column label if `value` is a DataFrame."""
    index = np.argwhere(np.atleast_1d(flags))[0].tolist()
    labels = [label for label, _ in get_columns(value)]
    return f"first at index {index}" + (f" (column {labels[index[-1]]!r})" if labels else "")


def _has_masked_array(items: list[Any]) -> bool:
    """Search nested lists level by level. NumPy itself converts a masked scalar to NaN."""
    if any(issubclass(item_type, np.ma.MaskedArray) for item_type in set(map(type, items))):
        return True
    first = items[0]
    if not (isinstance(first, list | tuple) and first) or (len(items) > 1 and np.isscalar(first[0])):
        return False
    return _has_masked_array([child for item in items if isinstance(item, list | tuple) for child in item])


def check_unmasked(value: Any, name: str) -> None:
    if not _has_masked_array([value]):
        return
    if (mask := np.array(jax.tree.map(np.ma.getmaskarray, value))).any():
        raise ValueError(
            f"{name} has masked entries, {_describe_first_entry(mask, value)}; drop or fill those entries"
        )


def _check_columns(value: Any, name: str) -> None:
    for label, column in get_columns(value):
        as_float_array(column, f"column {label!r} of {name}")


def _check_integers_exact(value: Any, floats: np.ndarray, name: str) -> None:
    if not (is_rounded := np.abs(floats) >= _MAX_EXACT_INTEGER).any():
        return
    # A DataFrame converts its columns to their common dtype, even on the way to an object array.
    _check_columns(value, name)
    # Python compares an int with a float exactly, and NumPy doesn't.
    is_rounded[is_rounded] = [
        isinstance(entry, int | np.integer) and int(entry) != float(entry)
        for entry in np.asarray(value, object)[is_rounded]
    ]
    if is_rounded.any():
        raise ValueError(
            f"{name} holds integers above 2**53 that float64 would round, "
            f"{_describe_first_entry(is_rounded, value)}; subtract an origin from timestamps, "
            "or renumber identifiers from 0"
        )


def as_float_array(value: Any, name: str, *, may_round: bool = False) -> Float[Any, "..."]:
    """Copy the argument `name` to a finite float32 or float64 array.

    It raises for what the array can't represent: masked entries, unordered categories, and integers that
    would be rounded. Traced integers that would be rounded become NaN, unless `may_round` is set.
    """
    value = replicate_array(value)
    if is_traced(value):
        return _convert_traced(jnp.asarray(value), name, may_round)
    check_unmasked(value, name)
    check_categories(value, name)
    try:
        array = _convert_concrete(value)
    except (TypeError, ValueError, OverflowError) as error:
        _check_columns(value, name)
        raise TypeError(
            f"{name} must be a rectangular array of real numbers; convert or drop anything else ({error})"
        ) from None
    if not np.isfinite(array).all():
        entry = _describe_first_entry(~np.isfinite(array), value)
        raise ValueError(f"{name} holds NaN or infinity, {entry}; drop or fill those entries")
    if array.ndim and getattr(getattr(value, "dtype", None), "kind", None) != "f":
        _check_integers_exact(value, array, name)
    return array


def as_points(value: Any, name: str) -> Float[Any, "n d"]:
    """Convert the argument `name` to points [n, d]. The shape [n] is read as [n, 1]."""
    points = as_float_array(value, name)
    if points.ndim not in (1, 2) or points.size == 0:
        raise ValueError(
            f"{name} must have shape [n, d] or [n], with one point per row and at least one row; "
            f"got shape {points.shape}"
        )
    return points.reshape(len(points), -1)


def as_vector(value: Any, name: str, length: int, item_name: str) -> Float[Any, " n"]:
    """Convert the argument `name`, of shape [length] or [length, 1], to one number per `item_name`."""
    vector = as_float_array(value, name, may_round=True)
    if vector.shape not in ((length,), (length, 1)):
        raise ValueError(f"{name} must have one entry per {item_name}, shape ({length},); got {vector.shape}")
    return vector.reshape(length)


def as_positive(
    value: Any, name: str, *, max_ndim: int = 0, max_magnitude: float = _MAX_MAGNITUDE
) -> Float[Any, "..."]:
    """Convert to floats in [1 / max_magnitude, max_magnitude]. Traced non-positive values become NaN."""
    array = as_float_array(value, name, may_round=True)
    if array.ndim > max_ndim or array.size == 0:
        expected = "a number or a non-empty 1-D array" if max_ndim else "a single number"
        raise ValueError(f"{name} must be {expected}; got shape {array.shape}")
    if is_traced(array):
        return array * jnp.where(array > 0, 1, jnp.nan)
    minimum, maximum = (float(array.min()), float(array.max())) if array.ndim else [float(array)] * 2
    if minimum <= 0:
        raise ValueError(f"{name} must be positive; got {minimum:g}")
    if minimum < 1 / max_magnitude or maximum > max_magnitude:
        raise ValueError(
            f"{name} must be from {1 / max_magnitude:g} to {max_magnitude:g}, or float64 overflows; "
            f"got {maximum if maximum > max_magnitude else minimum:g}. Rescale the inputs"
        )
    return array


def as_bounded_float(value: Any, name: str, low: float, high: float) -> float:
    number = as_float_array(value, name)
    if is_traced(number) or number.ndim or not low <= number <= high:
        raise ValueError(f"{name} must be one number from {low:g} to {high:g}, not traced; got {value}")
    return float(number)


def as_confidence_level(value: Any) -> float:
    if not 0 < (level := as_bounded_float(value, "level", 0, 1)) < 1:
        raise ValueError(f"level must be strictly between 0 and 1, such as 0.95; got {value}")
    return level


def as_positive_int(value: Any, name: str) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer such as 10, not traced; got {value!r}") from None
    if count < 1:
        raise ValueError(f"{name} must be at least 1; got {count}")
    return count


def as_step(step: Any, horizon: int) -> Int[Any, ""]:
    if is_traced(step):
        return step
    if not (np.ndim(step) == 0 and step in range(horizon)):
        raise ValueError(f"step must be an integer from 0 to {horizon - 1}; got {step}")
    return int(step)


def as_nonempty_list(values: Any, name: str) -> list[Any]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list; got {type(values).__name__}. Wrap it in a list")
    if not (values := list(values)):
        raise ValueError(f"{name} is empty; give at least one item")
    return values


def as_key(key: Any) -> jax.Array:
    """Return a key of JAX's default implementation, which traced functions and stored key data assume."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and key.shape == ():
        if jax.random.key_impl(key) == jax.config.jax_default_prng_impl:  # type: ignore[attr-defined]
            return key
    elif dtype == np.uint32 and key.shape in ((2,), (4,)):
        return as_key(jax.random.wrap_key_data(key, impl="threefry2x32" if len(key) == 2 else "rbg"))
    else:
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0); got {key!r}")
    shape = jax.random.key_data(jax.random.key(0)).shape
    return jax.random.wrap_key_data(jax.random.bits(key, shape, np.uint32))


def make_numpy_rng(key: jax.Array) -> np.random.Generator:
    """Return a host random generator that is seeded by `key`."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def check_same_width(**arrays: Float[AnyArray, "_ _"]) -> None:
    if len({points.shape[1] for points in arrays.values()}) > 1:
        widths = " but ".join(f"{name} has {points.shape[1]}" for name, points in arrays.items())
        raise ValueError(f"points must have the same number of columns, with one point per row: {widths}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an error that names the optional dependency group `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error.name} is not installed; run pip install ".[{extra}]" in your copy of pkjax'
        ) from None


def draw_key(rng: np.random.Generator, shape: tuple[int, ...] = (2,), impl: Any = "threefry2x32") -> Array:
    """Return a key with data of this `shape`. Unlike `jax.random.split`, it compiles nothing."""
    key_data: Any = rng.integers(2**32, size=shape, dtype=np.uint32)
    return jax.random.wrap_key_data(key_data, impl=impl)
