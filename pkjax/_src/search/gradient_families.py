"""Multi-start gradient ascent, and the families `Parametric` and `RegionFamily`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self, final

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pkjax._src.core.devices import shard_along_axis
from pkjax._src.core.pytree import static
from pkjax._src.core.tracing import TracedFunction
from pkjax._src.core.validation import (
    AnyArray,
    check_same_width,
)
from pkjax._src.domains import Cell, Region, bound_supremum
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.lengthscales import estimate_correlation_length
from pkjax._src.kernels.operators import BlockPartition
from pkjax._src.linalg.floating_point import safe_sqrt
from pkjax._src.measures import TOTAL_WEIGHT_TOLERANCE, Measure, as_measure
from pkjax._src.search.abstract_family import (
    BuiltinFamily,
    Family,
    GradientSearch,
    Index,
    Maximizer,
    MultiStartResult,
    Objective,
    Params,
    SearchOptions,
    SearchResult,
    embed_measure,
    make_point_mass,
    squeeze_batch,
)
from pkjax._src.search.batched_response import Factorization

_DEFAULT_PARAMETRIC_ITERATIONS = 200
# The number of kernel values for one iteration of all the starts.
_MAX_STEP_KERNEL_ENTRIES = 4e6
# Allows for the float32 rounding of a member's points on the boundary of the declared support.
_SUPPORT_RTOL = 1e-6

_DEFAULT_REGION_STARTS = 64
_DEFAULT_REGION_ITERATIONS = 80
# The number of multiply-adds for choosing the starts.
_MAX_CANDIDATE_FLOPS = 4e9
_SUPREMUM_RTOL = 2e-3


def _make_cosine_decay_adam(
    learning_rate: float, iteration_count: int
) -> optax.GradientTransformationExtraArgs:
    """Return Adam with fast-decaying moments and a tiny `eps`, because R is nearly flat far from the data."""
    schedule = optax.cosine_decay_schedule(learning_rate, iteration_count, 1e-3)
    return optax.adam(schedule, b1=0.7, b2=0.9, eps=1e-16)


def run_gradient_ascent(
    loss_fn: Callable[..., tuple[Array, Array]],
    starts: Params,
    optimizer: optax.GradientTransformationExtraArgs,
    iteration_count: int,
    report_progress: Callable[[float, Array], Any],
    project: Callable[..., Params] = lambda params, *_: params,
    batched_args: tuple[Any, ...] = (),
) -> MultiStartResult:
    """Minimize the loss from each start, and return the parameters with the largest objective value.

    `loss_fn(params, *args)` returns the loss and that value, and `project(params, *args)` follows each
    update. `args` is the start's row of `batched_args`.
    """

    def update_start(
        params: Params, state: optax.OptState, best_params: Params, best_value: Array, *args: Any
    ) -> tuple[Params, optax.OptState, Params, Array]:
        (loss, value), gradient = jax.value_and_grad(loss_fn, has_aux=True)(params, *args)
        best_params = optax.tree.where(value > best_value, params, best_params)
        gradient = jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), gradient)
        update, state = optimizer.update(
            gradient, state, params, value=loss, grad=gradient, value_fn=lambda x: loss_fn(x, *args)[0]
        )
        params = project(optax.apply_updates(params, update), *args)
        return params, state, best_params, jnp.fmax(value, best_value)

    def run_iteration(carry: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], Array]:
        carry = jax.vmap(update_start)(*shard_along_axis((*carry, *batched_args)))
        best_values = carry[-1]
        report_progress(1 / iteration_count, best_values.max())
        return carry, best_values.max()

    value_shape = jax.eval_shape(jax.vmap(loss_fn), starts, *batched_args)[1]
    carry = starts, jax.vmap(optimizer.init)(starts), starts, jnp.full_like(value_shape, -jnp.inf)
    (_, _, best_params, best_values), history = jax.lax.scan(run_iteration, carry, length=iteration_count)
    return MultiStartResult(best_params, best_values, history)


def _compute_surrogate_loss(objective: Objective, member: Measure) -> tuple[Array, Array]:
    """Return minus the value, with the witness as the value's gradient in `member`, and the value."""
    value, witness = objective.value_and_witness(jax.lax.stop_gradient(member))
    mean = objective.evaluate_witness(witness, member.points) @ member.weights
    return jax.lax.stop_gradient(mean) - mean - value, value


def bound_embedding_norm(kernel: Kernel, factorization: Factorization) -> Array:
    """Bound the response of every distribution by the supremum of sqrt(k(z, z)): g = 0 in eq. (38)."""
    support = factorization.support
    max_diagonal = kernel.peak(Cell.create_unbounded(support.blocks.points[0]))
    return jnp.sqrt(max_diagonal) * (1 + support.relative_error)


def _compute_step_scales(candidates: Params, start_count: int) -> Params:
    """Return a step scale for each leaf and each start.

    The standard deviation of `candidates` gives the parameters' scale, unless they are small initialization
    noise. So the scales range from that standard deviation to 1.
    """
    fractions = jnp.resize(jnp.array([0, 1, 0, 0.5]), (start_count,))
    return jax.tree.map(
        lambda leaf: jnp.where(jnp.ptp(leaf, 0).any(), leaf.std(0).mean(), 1) ** (1 - fractions), candidates
    )


def _cast_to_float(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(float), tree)


def _promote_outputs_to_float(function: Callable[[Any], Params]) -> Callable[[Any], Params]:
    return lambda argument: jax.tree.map(lambda leaf: jnp.asarray(leaf) * 1.0, function(argument))


@contextlib.contextmanager
def _explain_tracing_error(names: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"{names} are differentiated and batched, so write them with jax.numpy and "
            "jax.random, with no Python branch on a value"
        ) from error


@final
class Parametric(BuiltinFamily, GradientSearch):
    """The distributions `to_measure(params)`, searched by gradient ascent from `init(key)`.

    For constrained parameters or a tighter upper bound, subclass `Family`.

    Args:
        to_measure: Maps a pytree of parameters to a `Measure`. Write it with `jax.numpy`.
        init: Maps a JAX random key to the parameters of one start. Write it with `jax.random`.

    Raises:
        TypeError: If an argument is not a function that JAX can trace.

    Example:
        >>> offsets = np.linspace(-0.1, 0.1, 5)
        >>> Parametric(lambda shift: pk.Measure(jnp.tanh(shift) + offsets), jax.random.normal)
        Parametric(parameters=1, points=5)
    """

    to_measure: TracedFunction
    init: TracedFunction
    # From `_from_subclass`: the subclass's projection, support and name.
    _project: TracedFunction | None = None
    _support: Region | None = None
    _name: str = static(default="Parametric")

    def __init__(self, to_measure: Callable[[Params], Measure], init: Callable[[Array], Params]) -> None:
        for name, parameter, function in ("to_measure", "params", to_measure), ("init", "key", init):
            if not callable(function):
                raise TypeError(f"{name} must be a function {name}({parameter}); got {function!r}")
        with _explain_tracing_error("to_measure and init"):
            self._trace_functions(to_measure, init, "to_measure(params)")
        self._set_fields(_retrace_fn=lambda: Parametric(to_measure, init))

    def _trace_functions(
        self, to_measure: Callable[[Params], Measure], init: Callable[[Array], Params], name: str
    ) -> None:
        traced_init = TracedFunction.create(_promote_outputs_to_float(init), jax.random.key(0))
        traced_measure = TracedFunction.create(
            lambda params: as_measure(to_measure(params), name), traced_init.get_output_shapes()
        )
        self._set_fields(to_measure=traced_measure, init=traced_init)

    @classmethod
    def _from_subclass(cls, family: Family) -> Self:
        """Trace the methods of a user's subclass, so that compiled code is keyed on what they compute now."""
        name = type(family).__name__
        if not isinstance(support := family.get_support(), Region | None):
            raise TypeError(f"{name}.get_support() must return a Box, a Sphere or None; got {support!r}")
        traced = cls._create_unchecked(_support=support, _name=name)
        with _explain_tracing_error(f"the methods of {name}"):
            traced._trace_functions(family.build_member, family.sample_params, f"{name}.build_member(params)")
            shapes = traced.init.get_output_shapes()
            project = TracedFunction.create(_promote_outputs_to_float(family.project_params), shapes)
        expected, actual = (jax.tree.map(np.shape, tree) for tree in (shapes, project.get_output_shapes()))
        if actual != expected:
            raise ValueError(f"{name}.project_params(params) must return the shapes {expected}; got {actual}")
        if support is not None:
            check_same_width(**{name: traced._get_points(), "get_support()": np.empty((0, support.dim))})
        return traced._replace(_project=project)

    def __repr__(self) -> str:
        parameter_count = sum(leaf.size for leaf in jax.tree.leaves(self.init.get_output_shapes()))
        return f"{self._name}(parameters={parameter_count}, points={self.point_count})"

    @property
    def point_count(self) -> int:
        return len(self.to_measure.get_output_shapes().weights)

    def sample_params(self, key: Array) -> Params:
        return self.project_params(_cast_to_float(self.init(key)))

    def build_member(self, params: Params) -> Measure:
        return _cast_to_float(self.to_measure(params))

    def project_params(self, params: Params) -> Params:
        return params if self._project is None else _cast_to_float(self._project(params))

    def sample_param_batch(self, key: Array, count: int) -> Params:
        return jax.vmap(self.sample_params)(jax.random.split(key, count))

    def _get_name(self) -> str:
        return self._name

    def _get_points(self) -> Float[np.ndarray, "0 d"]:
        points = self.to_measure.get_output_shapes().points
        return np.empty((0, points.shape[1]), points.dtype)

    def _build_search(self, blocks: BlockPartition | None, steps: tuple[int, ...] | None) -> Self:
        return self

    def _build_maximizer(self, params: Params, index: Index) -> Maximizer:
        return Maximizer(self.build_member(params), index, params=params)

    def maximize_objective(
        self, objective: Objective, options: SearchOptions, key: Array, warm_starts: Params = None
    ) -> MultiStartResult:
        entries_per_start = self.point_count * (self.point_count + objective.center_count)
        start_count = options.start_count or int(np.clip(_MAX_STEP_KERNEL_ENTRIES / entries_per_start, 8, 64))
        iteration_count = options.get_iteration_count(_DEFAULT_PARAMETRIC_ITERATIONS)
        candidates = self.sample_param_batch(key, 8 * start_count)
        starts = self.select_top_k(objective, candidates, start_count, warm_starts)
        # The optimizer updates the parameters divided by `scales`.
        scales = _compute_step_scales(candidates, len(jax.tree.leaves(starts)[0]))
        scales = scales if options.optimizer is None else optax.tree.ones_like(scales)

        def compute_loss(scaled_params: Params, scale: Params) -> tuple[Array, Array]:
            params = jax.tree.map(jnp.multiply, scaled_params, scale)
            return _compute_surrogate_loss(objective, self.build_member(params))

        def project(scaled_params: Params, scale: Params) -> Params:
            if self._project is None:
                return scaled_params
            params = jax.tree.map(jnp.multiply, scaled_params, scale)
            return jax.tree.map(jnp.divide, self.project_params(params), scale)

        result = run_gradient_ascent(
            compute_loss,
            jax.tree.map(jax.vmap(jnp.divide), starts, scales),
            options.optimizer or _make_cosine_decay_adam(0.1, iteration_count),
            iteration_count,
            options.report_progress,
            project,
            batched_args=(scales,),
        )
        params = jax.tree.map(jax.vmap(jnp.multiply), result.params, scales)
        return result._replace(params=jax.vmap(self.project_params)(params))

    def _check_member(self, params: Params) -> tuple[Array, Array]:
        """Return a member's total absolute weight, and whether it violates the upper bound's assumptions."""
        member = self.build_member(params)
        total_weight = jnp.abs(member.weights).sum()
        is_invalid = total_weight > 1 + TOTAL_WEIGHT_TOLERANCE
        if self._support is not None:
            distances = jnp.abs(self._support.project(member.points) - member.points).max(1)
            is_outside = distances > _SUPPORT_RTOL * jnp.abs(member.points).max()
            is_invalid |= (is_outside & (member.weights != 0)).any()
        return total_weight, is_invalid

    def compute_upper_bound(
        self, kernel: Kernel, factorization: Factorization, lower: Array
    ) -> tuple[Array, None]:
        """R is a norm in rho, so it is at most the total weight times the largest point-mass response."""
        samples = self.sample_param_batch(jax.random.key(0), 64)
        total_weights, is_invalid = jax.lax.map(self._check_member, samples)
        upper = bound_embedding_norm(kernel, factorization)
        if self._support is not None:
            support_upper, _ = RegionFamily(self._support).compute_upper_bound(kernel, factorization, lower)
            upper = jnp.fmin(upper, support_upper)
        # Weights that were normalized in float32 may sum to slightly more than 1.
        upper *= jnp.nanmax(total_weights).clip(1) + self.point_count * np.finfo(np.float32).eps
        return jnp.where(is_invalid.any() | (lower > upper), jnp.inf, upper), None

    def find_worst_case(
        self, kernel: Kernel, factorization: Factorization, options: SearchOptions, key: Array
    ) -> SearchResult:
        result = super().find_worst_case(kernel, factorization, options, key)
        is_invalid = self._check_member(result.params)[1] | (result.lower > result.upper)
        return result._replace(upper=jnp.where(is_invalid, jnp.inf, result.upper))


def estimate_region_scale(region: Region, kernel: Kernel | None, dtype: DTypeLike) -> Float[Array, " d"]:
    """Return the kernel's correlation length in each column, or without a kernel an eighth of the width."""
    low, high, _ = region.get_bounding_cell(dtype)
    if kernel is None:
        return jnp.where(high > low, high - low, 1) / 8
    return estimate_correlation_length(kernel, region.sample(jax.random.key(0), 8).astype(dtype), high - low)


def bound_feature_distance(
    kernel: Kernel, cell: Cell, point: Float[Array, " d"], relative_error: float
) -> Array:
    """Return an upper bound on the RKHS norm of k(z, .) - k(point, .) for every z in `cell`."""
    diagonal_sum = kernel.peak(cell) + kernel.diagonal(point[None])[0]
    return safe_sqrt(diagonal_sum * (1 + 2 * relative_error) - 2 * kernel.span(cell, point[None]).low[0])


def _bound_response_in_cell(
    kernel: Kernel, factorization: Factorization, cell: Cell, point: Float[Array, " d"]
) -> tuple[Array, Array]:
    """Bound the response to point masses from above in all of `cell`, and from below at `point`.

    The upper bound is eq. (38) with the g that is optimal at `point`. docs/methods.md proves it.
    """
    support = factorization.support
    relative_error = support.relative_error
    max_diagonal = kernel.peak(cell)
    embedding = embed_measure(kernel, support, make_point_mass(point))
    certificate = squeeze_batch(factorization.certify_response(embedding))
    weighted_g, values = map(support.blocks.scatter, (certificate.weighted_g, embedding.values[0]))
    low, high = kernel.span(cell, support.blocks.points)
    # The largest decrease of the embedding of g nu, from `point` to any z in the cell.
    max_decrease = (weighted_g * (values - jnp.where(weighted_g > 0, low, high))).sum()
    magnitude = jnp.sqrt(jnp.maximum(max_diagonal, embedding.squared_norm[0]))
    magnitude += (jnp.abs(certificate.weighted_g) * support.feature_norms).sum()
    triangle_bound = certificate.mmd_bound + bound_feature_distance(kernel, cell, point, relative_error)
    squared_bound = certificate.mmd_bound**2 + max_diagonal - embedding.squared_norm[0] + 2 * max_decrease
    mmd_bound = jnp.fmin(triangle_bound, jnp.sqrt(squared_bound + 2 * relative_error * magnitude**2))
    upper = jnp.fmin(mmd_bound + certificate.penalty_bound, jnp.sqrt(max_diagonal))
    return upper * (1 + relative_error), certificate.lower


class RegionFamily(BuiltinFamily, GradientSearch):
    """The adapter for a `Box` or a `Sphere`. A member is a point mass, and its parameter is the point."""

    region: Region

    def __repr__(self) -> str:
        return repr(self.region)

    def _get_name(self) -> str:
        return type(self.region).__name__

    def _get_points(self) -> Float[np.ndarray, "0 d"]:
        return np.empty((0, self.region.dim))

    def _get_default_domain(self) -> Region:
        return self.region

    def _build_search(self, blocks: BlockPartition | None, steps: tuple[int, ...] | None) -> Self:
        return self

    def _build_maximizer(self, params: Float[AnyArray, " d"], index: Index) -> Maximizer:
        return Maximizer(self.build_member(self.region.attach_to_bounds(params)), index)

    @property
    def point_count(self) -> int:
        return 1

    def build_member(self, params: Float[AnyArray, " d"]) -> Measure:
        return make_point_mass(params)

    def sample_param_batch(self, key: Array, count: int) -> Float[Array, "count d"]:
        return self.region.sample_start_points(key, count)

    def maximize_objective(
        self, objective: Objective, options: SearchOptions, key: Array, warm_starts: Params = None
    ) -> MultiStartResult:
        start_count = options.start_count or _DEFAULT_REGION_STARTS
        iteration_count = options.get_iteration_count(_DEFAULT_REGION_ITERATIONS)
        max_candidates = 2048 if options.is_warm_started else 8192
        candidate_count = int(np.clip(_MAX_CANDIDATE_FLOPS / objective.center_count**2, 512, max_candidates))
        candidates = self.sample_param_batch(key, max(candidate_count, start_count))
        # The optimizer updates the point divided by `scale`.
        scale = estimate_region_scale(self.region, objective.kernel, candidates.dtype)
        result = run_gradient_ascent(
            lambda x: _compute_surrogate_loss(objective, make_point_mass(self.region.project(x * scale))),
            self.select_top_k(objective, candidates, start_count, warm_starts) / scale,
            options.optimizer or _make_cosine_decay_adam(0.2, iteration_count),
            iteration_count,
            options.report_progress,
            project=lambda x: self.region.project(x * scale) / scale,
        )
        return result._replace(params=self.region.project(result.params * scale))

    def compute_upper_bound(
        self, kernel: Kernel, factorization: Factorization, lower: Array
    ) -> tuple[Array, Float[Array, "1 d"]]:
        cell_flops = (
            3 * factorization.eigenvectors.size + 200 * self.region.dim * factorization.sqrt_weights.size
        )
        scale = estimate_region_scale(self.region, kernel, lower.dtype)
        bound_cell = functools.partial(_bound_response_in_cell, kernel, factorization)
        result = bound_supremum(bound_cell, self.region, scale, cell_flops, _SUPREMUM_RTOL)
        return result.upper, result.point[None]
