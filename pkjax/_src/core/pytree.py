"""The frozen pytree base class, and functions that index, map and format pytrees."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np

# Records which undeclared attributes of an unflattened instance are children: they may be placeholders.
_CHILD_NAMES_ATTRIBUTE = "_child_attribute_names"
_ARRAY_TYPES = float, complex, np.ndarray, np.number, jax.Array


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that is part of the tree structure, so that changing it causes recompilation."""
    return dataclasses.field(default=default, metadata={"static": True})


def is_user_class(cls: type) -> bool:
    return not cls.__module__.startswith("pkjax.")


def _is_numeric(value: object) -> bool:
    leaves = [leaf for leaf in jax.tree.leaves(value) if not isinstance(leaf, int)]
    return bool(leaves) and all(isinstance(leaf, _ARRAY_TYPES) for leaf in leaves)


def _register_with_attributes(cls: type, child_fields: list[str], static_fields: list[str]) -> None:
    """Register a user's class, whose constructor may set undeclared attributes. Numeric ones are children."""
    declared = {*child_fields, *static_fields, _CHILD_NAMES_ATTRIBUTE}

    def flatten_with_keys(tree: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        attributes = {
            name: value
            for name, value in vars(tree).items()
            if name not in declared and not isinstance(getattr(cls, name, None), functools.cached_property)
        }
        recorded_children = vars(tree).get(_CHILD_NAMES_ATTRIBUTE, ())
        numeric_names = [
            name for name, value in attributes.items() if name in recorded_children or _is_numeric(value)
        ]
        names = (*child_fields, *numeric_names)
        non_numeric_names = [name for name in attributes if name not in numeric_names]
        constants = tuple((name, getattr(tree, name)) for name in [*static_fields, *non_numeric_names])
        return [(jax.tree_util.GetAttrKey(name), getattr(tree, name)) for name in names], (names, constants)

    def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Any:
        tree: Any = object.__new__(cls)
        names, constants = structure
        vars(tree).update([*zip(names, children, strict=True), *constants, (_CHILD_NAMES_ATTRIBUTE, names)])
        return tree

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten)


@dataclass_transform(field_specifiers=(static, dataclasses.field))
class Pytree:
    """A frozen dataclass that is registered as a JAX pytree.

    JAX unflattens trees with gradients, batches and placeholders as leaves. Unflattening skips the
    constructor, which `register_dataclass` would call, so constructors may validate and normalize input.
    """

    # Whether a user's subclass has only floats and arrays as children, even among its declared fields.
    _infers_static_fields: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init="__init__" not in vars(cls))(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        child_fields = [field.name for field in fields if not field.metadata.get("static")]
        static_fields = [field.name for field in fields if field.metadata.get("static")]
        if is_user_class(cls):
            return _register_with_attributes(
                cls, [] if cls._infers_static_fields else child_fields, static_fields
            )
        keys = list(map(jax.tree_util.GetAttrKey, child_fields))
        names = child_fields + static_fields

        def flatten(tree: Any) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(tree, name) for name in child_fields], tuple(
                [getattr(tree, name) for name in static_fields]
            )

        def flatten_with_keys(tree: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            children, structure = flatten(tree)
            return list(zip(keys, children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Any:
            tree = object.__new__(cls)
            vars(tree).update(zip(names, (*children, *structure), strict=True))
            return tree

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    @classmethod
    def _create_unchecked(cls, **fields: Any) -> Self:
        tree = object.__new__(cls)
        tree._set_fields(**fields)
        return tree

    def _set_fields(self, **fields: Any) -> None:
        vars(self).update(fields)

    def _replace(self, **fields: Any) -> Self:
        return self._create_unchecked(**{**vars(self), **fields})

    def __repr__(self) -> str:
        fields = ", ".join(
            f"{name}={format_array(value)}"
            for name, value in vars(self).items()
            if value is not None and not name.startswith("_")
        )
        return f"{type(self).__name__}({fields})"


def take_rows(batch: Any, indices: Any) -> Any:
    """Index every leaf along its leading axis."""
    return jax.tree.map(lambda leaf: leaf[indices], batch)


def map_rows(function: Callable[..., Any], *batches: Any, axis_name: str | None = None) -> Any:
    """Apply `jax.vmap`. An unnamed batch of one is not mapped, since XLA has faster routines for vectors."""
    if axis_name is None and len(jax.tree.leaves(batches)[0]) == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(*take_rows(batches, 0)))
    return jax.vmap(function, axis_name=axis_name)(*batches)


def has_concrete_leaves(tree: Any) -> bool:
    """Return whether every leaf is a concrete number or array, as opposed to a tracer or a placeholder."""
    return all(
        isinstance(leaf, (int, np.generic, *_ARRAY_TYPES)) and not isinstance(leaf, jax.core.Tracer)
        for leaf in jax.tree.leaves(tree)
    )


def format_array(value: Any) -> str:
    """Format a scalar or a short vector by value, and any other array by its dtype and shape."""
    if not hasattr(value, "shape"):
        return repr(value)
    if isinstance(value, jax.core.Tracer) or not hasattr(value, "tolist") or value.ndim > 1 or value.size > 8:
        return f"{value.dtype}{list(value.shape)}"
    entries = ", ".join(f"{x:.6g}" if isinstance(x, float) else str(x) for x in value.ravel().tolist())
    return f"[{entries}]" if value.ndim else entries
