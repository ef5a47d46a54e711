"""Resolve and check the user kernels and networks that a saved file refers to."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from pkjax._src.core.precision import TripleFloat32, merge_float64
from pkjax._src.core.pytree import Pytree, take_rows
from pkjax._src.design.minimax_certificate import Certificate
from pkjax._src.design.witnesses import Witnesses, flatten_batch_points
from pkjax._src.io.schema import get_saved_fields, is_saved_type
from pkjax._src.kernels.base import BoundFunction, Function, Kernel
from pkjax._src.kernels.gram import Expansion
from pkjax._src.kernels.tiles import compute_float64_gram
from pkjax._src.kernels.traced import TracedKernel
from pkjax._src.learning.q_function import StateActionBasis
from pkjax._src.mdp.networks import UserNetwork
from pkjax._src.mdp.policies import NetworkPolicy
from pkjax._src.offline.coverage_problem import CoverageProblem
from pkjax._src.response.lp_space import Combination
from pkjax._src.search.policy_search import Policies
from pkjax._src.theory.spectra import Eigenfunctions

_LEGACY_POINT_COUNT = 8
# All pairs of up to 2,048 stored points are evaluated. With more, each is paired with a strided sample.
_MAX_KERNEL_ENTRIES = 2**22
_MIN_SAMPLE_SIZE = 16
_INPUT_COUNT = 32
_MAX_STEP_COUNT = 16


def _get_stored_points(value: Any) -> np.ndarray | None:
    """Return the points [*batch, n, d] at which `value` evaluates its `kernel`, if it has any."""
    if isinstance(value, Witnesses):
        return np.vstack([value.centers, *map(flatten_batch_points, value.batches)])
    if isinstance(value, Eigenfunctions):
        return np.reshape(value.points, (-1, value.points.shape[-1]))
    if isinstance(value, CoverageProblem):
        return np.asarray(value.nu.points)
    if isinstance(value, Expansion | StateActionBasis):
        return merge_float64(
            jax.device_get(value.points if isinstance(value, Expansion) else value.centers), np.float64
        )
    return None


def _make_probe_inputs(row_count: int, column_count: int) -> np.ndarray:
    return np.cos(np.arange(row_count * column_count, dtype=np.float32)).reshape(-1, column_count)


def compute_probe(value: Any) -> np.ndarray | None:
    """Evaluate the user code of `value` on fixed inputs, or return None if it calls none directly.

    Each row of the result has a separate scale. `load` compares it with the saved one to identify the code.
    """
    if isinstance(value, NetworkPolicy):
        if np.ndim(value.target_step):
            return compute_probe(take_rows(value, 0))
        steps = np.linspace(0, value.horizon - 1, min(value.horizon, _MAX_STEP_COUNT)).astype(np.int32)
        inputs = _make_probe_inputs(_INPUT_COUNT, value.features)
        outputs = jax.vmap(value.compute_outputs, (0, None))(steps, np.vstack([inputs, 10 * inputs]))
        return np.asarray(outputs).swapaxes(0, 1).reshape(2, -1)
    if isinstance(value, Combination):
        if len(value.coefficients.shape) > 1:
            return None
        inputs = _make_probe_inputs(_INPUT_COUNT, value.width)
        return np.asarray(value(np.vstack([inputs, 10 * inputs])), np.float32).reshape(2, -1)
    if (points := _get_stored_points(value)) is None:
        return None
    if points.ndim > 2:
        return compute_probe(take_rows(value, 0))
    points = points.astype(np.float64)
    sample = points[:: -(-len(points) // max(_MAX_KERNEL_ENTRIES // len(points), _MIN_SAMPLE_SIZE))]
    weights = 1 + np.cos(np.arange(len(sample)) ** 2.0) / 2
    # Weights that sum to 0 cancel the constant part of a wide kernel, which would hide its lengthscale.
    coefficients = np.stack([weights, weights - weights.mean()])
    expansion = Expansion(
        value.kernel, TripleFloat32.from_array(sample), TripleFloat32.from_array(coefficients)
    )
    return np.asarray(expansion.evaluate_float64(points))


def _compute_legacy_probe(value: Any) -> np.ndarray:
    """Compute the probe that files of formats 1 and 2 store."""
    if isinstance(value, NetworkPolicy):
        inputs = _make_probe_inputs(_LEGACY_POINT_COUNT, value.features) ** 2
        return np.asarray(value.compute_outputs(np.int32(0), inputs))
    if isinstance(value, Combination):
        return np.asarray(value(_make_probe_inputs(_LEGACY_POINT_COUNT, value.width) ** 2))
    if isinstance(value, Witnesses):
        return compute_float64_gram(value.kernel, value.centers[:_LEGACY_POINT_COUNT])
    points: Any = _get_stored_points(value)
    return compute_float64_gram(value.kernel, points[:: -(-len(points) // _LEGACY_POINT_COUNT)])


def _are_probes_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Compare rows of values, relative to the largest entry of each."""
    # A network's float32 outputs differ more between devices than a kernel's float64 values do.
    rtol = 1e-5 if expected.dtype == np.float64 else 1e-2
    scales = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(1, keepdims=True)
    atol = rtol / 10 * scales + 1e-13 * scales.max()
    return actual.shape == expected.shape and bool(np.isclose(actual, expected, rtol, atol, True).all())


class MissingCodeError(ValueError):
    """`like` doesn't supply the code that the saved result uses."""


def is_user_code(value: object) -> bool:
    if isinstance(value, Kernel):
        return not is_saved_type(value)
    return isinstance(value, UserNetwork) or (callable(value) and not isinstance(value, Pytree))


def _iterate_user_code(value: object) -> Iterator[Any]:
    if isinstance(value, TracedKernel):
        yield from _iterate_user_code(value.get_original())
    elif is_user_code(value):
        yield value
    elif isinstance(value, Policies):
        yield from _iterate_user_code(value.network)
    elif isinstance(value, Certificate):
        yield from _iterate_user_code(value.witnesses)
    elif is_saved_type(value):
        yield from _iterate_user_code(get_saved_fields(value))
    elif isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_user_code(part)


class UserCodeResolver:
    """Supplies the kernels, functions and networks in `like` in traversal order, cyclically."""

    def __init__(self, like: Any) -> None:
        self._like = like
        parts = list(_iterate_user_code(like))
        self._parts = itertools.cycle(part for part in parts if not isinstance(part, UserNetwork))
        self._networks = itertools.cycle(part for part in parts if isinstance(part, UserNetwork))

    def _get_next_part(self) -> Any:
        if (part := next(self._parts, None)) is None:
            raise MissingCodeError(
                "the file was made with a user-defined kernel function or class, and files contain no code: "
                "pass that kernel, or a result made with it, as like="
            )
        return part

    def resolve_function(self) -> Callable[..., Any]:
        if isinstance(part := self._get_next_part(), Kernel):
            raise MissingCodeError(f"like must hold the function of a Features kernel; got {part}")
        return part

    def resolve_network(self, feature_count: int, output_count: int) -> UserNetwork:
        try:
            return next(self._networks, None) or UserNetwork.from_policy(
                self._like, feature_count, output_count
            )
        except (TypeError, ValueError) as error:
            raise MissingCodeError(
                "the file was made with a user-defined policy network, and files contain no code: "
                "pass that network, its Policies family or a result made with it, as like="
            ) from error

    def resolve_function_kernel(self, column_count: int | None) -> Kernel:
        part = self._get_next_part()
        if isinstance(part, Kernel) and not isinstance(part, Function | BoundFunction):
            raise MissingCodeError(f"like must hold a function of two points; got {part}")
        part = part if isinstance(part, Kernel) else Function(part)
        return part if column_count is None else part.bind(column_count)

    def resolve_kernel(self, name: str, leaves: list[Any]) -> Kernel:
        """Return a kernel of the user's class `name`, with the saved hyperparameters `leaves`."""
        part = self._get_next_part()
        if type(part).__name__ != name or len(jax.tree.leaves(part)) != len(leaves):
            raise MissingCodeError(f"like must hold a kernel of your class {name}; got {part}")
        return jax.tree.unflatten(jax.tree.structure(part), leaves)


def bind_and_check_probe(value: Any, expected: np.ndarray, is_legacy: bool) -> Any:
    """Return `value` with its kernel traced, or raise if the supplied code doesn't reproduce `expected`."""
    message = "like holds a different kernel or network from the one that the file was made with"
    try:
        if isinstance(value, Combination):
            value = value._replace(kernel=value.kernel.bind(value.width))
        elif (points := _get_stored_points(value)) is not None and points.ndim == 2:
            value = value._replace(kernel=value.kernel.bind(points.shape[1]))
        actual: Any = _compute_legacy_probe(value) if is_legacy else compute_probe(value)
    except Exception as error:
        raise MissingCodeError(f"{message}: {error}") from error
    if is_legacy:
        actual, expected = actual.reshape(1, -1), expected.reshape(1, -1)
    if not _are_probes_close(actual, expected):
        raise MissingCodeError(message)
    return value


def has_user_code(value: object) -> bool:
    return any(True for _ in _iterate_user_code(value))
