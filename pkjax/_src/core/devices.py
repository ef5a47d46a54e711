"""Sharding over a device mesh, and the memory limits and tile sizes of a device.

The points, whose size is linear in n, are replicated on every device. Larger arrays are sharded.
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
import psutil
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial

T = TypeVar("T")
P = ParamSpec("P")

# A tile of this side length fits in a CPU's cache.
_CPU_TILE_SIZE = 1280
# A CPU recomputes a larger matrix about as fast as it reads one.
_MAX_CPU_STORED_BYTES = 2**30


def _get_mesh(value: object) -> Any:
    """Return the mesh of an array that is sharded over several devices, else None."""
    if not isinstance(value, jax.Array):
        return None
    is_tracer = isinstance(value, jax.core.Tracer)
    mesh = getattr((jax.typeof(value) if is_tracer else value).sharding, "mesh", None)
    return mesh if mesh is not None and mesh.size > 1 and not mesh.manual_axes else None


def get_device_count() -> int:
    """Return the number of devices that share the current call, which is 1 inside `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    return max(mesh.size, 1) if mesh.are_all_axes_auto else 1


def replicate_array(value: T) -> T:
    """Replicate a sharded array on every device of its mesh. Other values are returned unchanged."""
    if (mesh := _get_mesh(value)) is None:
        return value
    if not isinstance(value, jax.core.Tracer):
        with jax.core.eval_context():
            return jax.device_put(value, NamedSharding(mesh, PartitionSpec()))
    return jax.sharding.reshard(value, NamedSharding(mesh, PartitionSpec())) if mesh.explicit_axes else value


def replicate_like(source: Any, array: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """Replicate `array`, converted from `source`, on the mesh of `source`, for subsequent calls to use."""
    mesh = _get_mesh(source)
    if mesh is None or isinstance(array, jax.Array) or array.dtype != source.dtype:
        return array
    with jax.core.eval_context():
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec()))


def shard_along_axis(tree: T, axis: int | None = 0) -> T:
    """Shard every leaf along `axis`, or replicate it if None. XLA then partitions the dependent work."""
    if get_device_count() == 1:
        return tree

    def constrain_leaf(leaf: jax.Array) -> jax.Array:
        axis_names = jax.sharding.get_abstract_mesh().axis_names
        axes = [] if axis is None or not leaf.ndim else [*[None] * (axis % leaf.ndim), axis_names]
        return jax.lax.with_sharding_constraint(leaf, PartitionSpec(*axes))

    return jax.tree.map(constrain_leaf, tree)


def map_sharded(function: Partial, *stacks: jax.Array | np.ndarray) -> Any:
    """Apply `lax.map` over the first axis of `stacks`, with the work and the results sharded along it.

    Every other array that `function` reads must be a bound argument: `shard_map` can't index a closure.
    """

    def map_locally(function: Partial, stacks: Any) -> Any:
        if len(stacks[0]) == 1:
            return jax.tree.map(lambda leaf: leaf[None], function(*(stack[0] for stack in stacks)))
        return jax.lax.map(lambda items: function(*items), stacks)

    if get_device_count() == 1:
        return map_locally(function, stacks)
    item_count = len(stacks[0])
    spec = PartitionSpec(jax.sharding.get_abstract_mesh().axis_names)
    padded_indices = np.arange(item_count + -item_count % get_device_count()) % item_count
    map_on_mesh = jax.shard_map(
        map_locally, in_specs=(PartitionSpec(), spec), out_specs=spec, check_vma=False
    )
    return shard_along_axis(
        jax.tree.map(
            lambda leaf: leaf[:item_count], map_on_mesh(function, [stack[padded_indices] for stack in stacks])
        )
    )


def sum_sharded(function: Partial, *stacks: jax.Array | np.ndarray) -> jax.Array:
    """Sum the results of `map_sharded` with one all-reduce. The sum is replicated."""
    return shard_along_axis(map_sharded(function, *stacks).sum(0), None)


@contextlib.contextmanager
def eager_context() -> Iterator[None]:
    """Evaluate eagerly, even inside a trace. If the trace has only an abstract mesh, use any devices."""
    with jax.core.eval_context():
        abstract_mesh = jax.sharding.get_abstract_mesh()
        if abstract_mesh.empty or not (abstract_mesh.manual_axes or jax.sharding.get_mesh().empty):
            yield
            return
        devices = np.reshape(jax.devices()[: abstract_mesh.size], abstract_mesh.axis_sizes)
        with jax.set_mesh(None if abstract_mesh.manual_axes else Mesh(devices, abstract_mesh.axis_names)):
            yield


def _is_list_or_dict(node: object) -> bool:
    return type(node) in (list, dict)


def _call_on_mesh(
    mesh: Mesh | AbstractMesh, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> T:
    """Call `function` with automatic mesh axes, since explicit axes need a sharding rule per operation."""
    auto_mesh = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    has_tracers = not isinstance(mesh, Mesh) or any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, list(kwargs.values())))
    )

    def move_tracer(leaf: Any, target_mesh: Mesh | AbstractMesh) -> Any:
        if not isinstance(leaf, jax.core.Tracer):
            return leaf
        if isinstance(target_mesh, Mesh):
            return jax.device_put(leaf, NamedSharding(target_mesh, PartitionSpec()))
        return (
            jax.sharding.reshard(leaf, NamedSharding(target_mesh, PartitionSpec()))
            if mesh.explicit_axes
            else leaf
        )

    def convert_input(leaf: Any) -> Any:
        is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return (
            np.asarray(replicate_array(leaf))
            if is_concrete and _get_mesh(leaf)
            else move_tracer(leaf, auto_mesh)
        )

    def convert_output(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer) or not _get_mesh(leaf):
            return move_tracer(leaf, mesh)
        if has_tracers:
            return np.asarray(replicate_array(leaf))
        return jax.device_put(leaf, NamedSharding(mesh, leaf.sharding.spec))

    def use_mesh(mesh: Any) -> contextlib.AbstractContextManager[Any]:
        return jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if has_tracers else jax.set_mesh(mesh)

    with use_mesh(auto_mesh):
        args, values = jax.tree.map(convert_input, (args, tuple(kwargs.values())), is_leaf=_is_list_or_dict)
        result = function(*args, **dict(zip(kwargs, values, strict=True)))
    with use_mesh(mesh):
        return jax.tree.map(convert_output, result)


def run_on_input_mesh(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` to run on the mesh of a sharded argument, or else on that of `jax.set_mesh`."""

    @functools.wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> T:
        if jax.device_count() == 1 or get_device_count() > 1:
            return function(*args, **kwargs)
        meshes = [*map(_get_mesh, jax.tree.leaves((args, tuple(kwargs.values())), _is_list_or_dict))]
        if jax.sharding.get_abstract_mesh().are_all_axes_explicit:
            with jax.core.eval_context():
                meshes.append(jax.sharding.get_mesh())
        mesh = next((mesh for mesh in meshes if mesh is not None and mesh.size > 1), None)
        return function(*args, **kwargs) if mesh is None else _call_on_mesh(mesh, function, args, kwargs)

    return call_function


def read_cgroup_limits(root: Path = Path("/")) -> list[int]:
    """Return the memory limits in bytes of this process's cgroup, v1 or v2, and of its ancestors."""
    mount, membership = root / "sys/fs/cgroup", root / "proc/self/cgroup"
    limits = []
    for line in membership.read_text().splitlines() if os.access(membership, os.R_OK) else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        # A container may mount its own group as the root, and the deeper directories then don't exist.
        for directory in Path(group.lstrip("/"), file_name).parents:
            file = mount / controllers / directory / file_name
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdecimal():
                limits.append(int(text))
    return limits


@functools.cache
def get_device_memory() -> int:
    """Return the memory of one device in bytes. For a CPU it is the host's, capped by any cgroup limit."""
    device_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return device_bytes or min([psutil.virtual_memory().total, *read_cgroup_limits()])


def get_tile_size() -> int:
    """Return the side length of a Gram tile. On an accelerator, 64 float64 tiles would fill the memory."""
    if jax.default_backend() == "cpu":
        return _CPU_TILE_SIZE
    return max(math.isqrt(get_device_memory() // 512) // 256, 1) * 256


def get_max_stored_bytes() -> int:
    """Return the size limit of a stored Gram matrix. It is 0 on several devices, which shard the tiles."""
    if get_device_count() > 1:
        return 0
    max_bytes = get_device_memory() // 8
    return min(max_bytes, _MAX_CPU_STORED_BYTES) if jax.default_backend() == "cpu" else max_bytes


def get_max_unpreconditioned_size(has_large_ridge: bool) -> int:
    """Return the point count up to which extra stored-Gram products cost less than a preconditioner.

    With a large ridge, a preconditioned solve takes about three products, so a CPU needn't store the matrix.
    """
    if jax.default_backend() != "cpu":
        return 16_384
    return 3072 if has_large_ridge else 8192


def check_fits_in_memory(description: str, byte_count: float, remedy: str) -> None:
    """Raise `MemoryError` if `byte_count` exceeds the memory of one device."""
    if byte_count > get_device_memory():
        raise MemoryError(
            f"{description} would need {byte_count / 1e9:,.1f} GB, "
            f"and the device has {get_device_memory() / 1e9:,.1f}; {remedy}"
        )
