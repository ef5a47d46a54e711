"""The interfaces of a family and of its search, and the objectives that a search maximizes.

A member is one distribution of a family. `Family` is what users subclass. Every entry point converts its
argument to `BuiltinFamily` instances, whose `_build_search` gives the `FamilySearch` that compiled code
receives. A family is its own search unless the search has other state, such as a block partition, selected
steps or padding.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from pkjax._src.core.progress import ProgressCallback
from pkjax._src.core.pytree import Pytree, static, take_rows
from pkjax._src.core.validation import AnyArray, get_array_namespace
from pkjax._src.domains import Region
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.kernels.operators import BlockPartition
from pkjax._src.kernels.tiles import multiply_gram, multiply_symmetric_gram
from pkjax._src.linalg.floating_point import safe_sqrt
from pkjax._src.mdp.conversion import ActionSpace
from pkjax._src.mdp.planning import Dynamics
from pkjax._src.mdp.policies import NetworkPolicy, TablePolicy
from pkjax._src.measures import Measure
from pkjax._src.search.batched_response import (
    Factorization,
    MeanEmbeddings,
    ResponseFn,
    SupportGram,
    make_response_fn,
)
from pkjax._src.solvers.ridge_solvers import Solver

T = TypeVar("T")
# A pytree of arrays that identifies one member, or a batch of members along a leading axis.
Params = Any
Index = Int[AnyArray, ""]

_NO_PROGRESS = ProgressCallback()
# The number of kernel values in memory at once for a batch of members.
_MAX_BATCH_ENTRIES = 2**23


class SearchOptions(Pytree):
    """The settings of a search. None selects the family's default."""

    solver: Solver | None = None
    optimizer: optax.GradientTransformationExtraArgs | None = static(default=None)
    start_count: int | None = static(default=None)
    iteration_count: int | None = static(default=None)
    # Whether the search continues from earlier results, and so needs fewer iterations.
    is_warm_started: bool = static(default=False)
    # The allowed failure probability of a confidence bound.
    failure_probability: float | Float[Array, ""] = 0.05
    report_progress: ProgressCallback = _NO_PROGRESS

    def get_iteration_count(self, default: int) -> int:
        return self.iteration_count or (default // 3 if self.is_warm_started else default)


class SearchResult(NamedTuple):
    lower: Float[Array, ""]
    upper: Float[Array, ""]
    # The index of the worst member, or for a decision process the worst step.
    worst_index: Index
    # With `worst_index` it identifies the worst member. For a decision process it holds the policy.
    params: Params
    history: Float[Array, " T"]
    # The upper bound on k(z, z) that `lower` assumes.
    assumed_max_diagonal: float | Float[Array, ""] = np.inf


SearchFn = Callable[[Factorization, SearchOptions, Array], SearchResult]


class MultiStartResult(NamedTuple):
    """The best parameters and value of each start."""

    params: Params
    values: Float[Array, " B"]
    # The running maximum over all starts, after each iteration.
    history: Float[Array, " T"]

    def get_best_params(self) -> Params:
        return take_rows(self.params, self.values.argmax())


class Maximizer(NamedTuple):
    """The worst member, and the policy or parameters that generate it."""

    rho: Measure
    worst_index: Index
    policy: TablePolicy | NetworkPolicy | None = None
    params: Params = None


class Objective(NamedTuple):
    """A convex function of a distribution, which is a maximum of the means of witness functions."""

    # Maps a distribution to its value and a witness, whose mean under any other is at most that one's value.
    value_and_witness: Callable[[Measure], tuple[Array, Any]]
    # Maps a witness and points [m, d] to its values [m].
    evaluate_witness: Callable[[Any, Points], Array]
    # The number of centers in a witness's kernel expansion, excluding the distribution's points.
    center_count: int
    # Its correlation length sets the step size.
    kernel: Kernel | None = None

    def map_members(self, function: Callable[[Any], T], items: Any, point_count: int) -> T:
        return map_in_batches(function, items, point_count, self.center_count)

    def evaluate_point_masses(self, points: Points) -> Float[Array, " n"]:
        return self.map_members(lambda point: self.value_and_witness(make_point_mass(point))[0], points, 1)


def map_in_batches(function: Callable[[Any], T], items: Any, point_count: int, center_count: int) -> T:
    """Map `function` over `items`, each with `point_count * (point_count + center_count)` kernel values."""
    item_count = len(jax.tree.leaves(items)[0])
    max_batch_size = max(_MAX_BATCH_ENTRIES // (point_count * (point_count + center_count)), 1)
    batch_count = -(-item_count // max_batch_size)
    # Batches have equal sizes, because a remainder would be compiled separately.
    indices = (jnp.arange(-(-item_count // batch_count) * batch_count) % item_count).reshape(batch_count, -1)
    results = jax.lax.map(jax.vmap(function), jax.tree.map(lambda leaf: jnp.asarray(leaf)[indices], items))
    return jax.tree.map(lambda leaf: leaf.reshape(indices.size, *leaf.shape[2:])[:item_count], results)


def squeeze_batch(batch: T) -> T:
    return take_rows(batch, 0)


def make_point_mass(point: Float[AnyArray, " d"]) -> Measure:
    points = point[None]
    return Measure._create_unchecked(points=points, weights=get_array_namespace(point).ones(1, point.dtype))


def embed_measure(kernel: Kernel, support: SupportGram, member: Measure) -> MeanEmbeddings:
    """Return the mean embedding of `member`, as a batch of one."""
    points, weights = member.points, member.weights[None]
    values = support.blocks.gather(multiply_gram(kernel, support.blocks.points, points, weights))
    squared_norm = multiply_symmetric_gram(kernel, points, weights) @ member.weights
    return MeanEmbeddings(values, squared_norm, abs(weights) @ safe_sqrt(kernel.diagonal(points)))


def map_members(
    function: Callable[[MeanEmbeddings], T], kernel: Kernel, support: SupportGram, members: Measure
) -> T:
    """Apply a function of a batch of `MeanEmbeddings` to all `members`, in batches that fit in memory."""

    def apply_to_member(member: Measure) -> T:
        return squeeze_batch(function(embed_measure(kernel, support, member)))

    return map_in_batches(apply_to_member, members, members.weights.shape[1], support.feature_norms.size)


def make_response_objective(
    kernel: Kernel, factorization: Factorization, response_fn: ResponseFn
) -> Objective:
    """Return the response R of eq. (38). A witness is the embedding of a signed measure, stored as one."""
    support = factorization.support
    centers = support.blocks.points

    def compute_value_and_witness(member: Measure) -> tuple[Array, Measure]:
        estimate = squeeze_batch(response_fn(embed_measure(kernel, support, member)))
        center_weights = support.blocks.scatter(estimate.coefficients)
        weights = jnp.append(center_weights, estimate.embedding_coefficient * member.weights)
        return estimate.value, member._replace(weights=weights)

    def evaluate_witness(witness: Measure, points: Points) -> Array:
        center_weights, member_weights = jnp.split(witness.weights[None], [len(centers)], axis=1)
        center_term = multiply_gram(kernel, points, centers, center_weights)
        return (center_term + multiply_gram(kernel, points, witness.points, member_weights))[0]

    return Objective(
        value_and_witness=compute_value_and_witness,
        evaluate_witness=evaluate_witness,
        center_count=len(centers),
        kernel=kernel,
    )


def make_absolute_mean_objective(f: Callable[[Points], Array]) -> Objective:
    """Return the absolute mean of `f`. A witness is `f` times a sign, stored as the sign."""

    def compute_value_and_sign(member: Measure) -> tuple[Array, Array]:
        mean = f(member.points) @ member.weights
        return jnp.abs(mean), jnp.where(mean < 0, -1, 1).astype(mean.dtype)

    return Objective(compute_value_and_sign, lambda sign, points: sign * f(points), center_count=1)


class FamilySearch(Pytree, abc.ABC):
    """A family in the form that compiled code searches."""

    # If false it takes the caller's key, so that a union of such searches compiles no key split.
    needs_own_key: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def point_count(self) -> int:
        """The number of points in a member."""

    @abc.abstractmethod
    def make_search_fn(self, kernel: Kernel, support: SupportGram) -> SearchFn:
        """Do the work that is independent of nu's weights and eps, and return the search."""

    def get_blocks(self) -> BlockPartition | None:
        """Return the partition of the points that all members share, if the search has one."""
        return None

    def get_dynamics(self) -> Dynamics | None:
        """Return the dynamics of a finite MDP."""
        return None

    def pad(self, blocks: BlockPartition | None, pad_states: bool) -> Self:
        """Extend the search to bucket sizes. `blocks` is the padded result of `get_blocks`."""
        return self if blocks is None else self._replace(blocks=blocks)


class GradientSearch(FamilySearch):
    """A multi-start search over the parameters of members."""

    def make_search_fn(self, kernel: Kernel, support: SupportGram) -> SearchFn:
        return functools.partial(self.find_worst_case, kernel)

    @abc.abstractmethod
    def build_member(self, params: Params) -> Measure: ...

    def build_member_batch(self, params: Params) -> Measure:
        """Return the members for a batch of parameters. Points that they all share may lack a batch axis."""
        return jax.vmap(self.build_member)(params)

    @abc.abstractmethod
    def sample_param_batch(self, key: Array, count: int) -> Params: ...

    @abc.abstractmethod
    def maximize_objective(
        self, objective: Objective, options: SearchOptions, key: Array, warm_starts: Params = None
    ) -> MultiStartResult:
        """Run ascents from random starts, and from the batch of parameters `warm_starts`."""

    @abc.abstractmethod
    def compute_upper_bound(
        self, kernel: Kernel, factorization: Factorization, lower: Array
    ) -> tuple[Array, Params]:
        """Return a proved bound on every member's response, and a batch of warm starts or None.

        `lower` is a response that some member attains, so the bound need not be refined below it.
        """

    def maximize_response(
        self,
        kernel: Kernel,
        factorization: Factorization,
        options: SearchOptions,
        key: Array,
        warm_starts: Params = None,
    ) -> MultiStartResult:
        response_fn = make_response_fn(factorization, options.solver)
        objective = make_response_objective(kernel, factorization, response_fn)
        return self.maximize_objective(objective, options, key, warm_starts)

    def find_worst_case(
        self, kernel: Kernel, factorization: Factorization, options: SearchOptions, key: Array
    ) -> SearchResult:
        upper, warm_starts = self.compute_upper_bound(
            kernel, factorization, jnp.zeros_like(factorization.eps)
        )
        ascents = self.maximize_response(kernel, factorization, options, key, warm_starts)
        params = ascents.get_best_params()
        embedding = embed_measure(kernel, factorization.support, self.build_member(params))
        lower = squeeze_batch(factorization.bound_response(embedding)).lower
        return SearchResult(
            lower=lower, upper=upper, worst_index=jnp.array(0), params=params, history=ascents.history
        )

    def select_top_k(self, objective: Objective, candidates: Params, k: int, warm_starts: Params) -> Params:
        """Return `warm_starts`, followed by the `k` candidates with the largest objective values."""
        values = objective.map_members(
            lambda params: objective.value_and_witness(self.build_member(params))[0],
            candidates,
            self.point_count,
        )
        top_k = take_rows(candidates, jax.lax.top_k(jnp.fmax(values, -jnp.inf), k)[1])
        if warm_starts is None:
            return top_k
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), warm_starts, top_k)


class Family(Pytree):
    """The base class of families. Subclass it to search a set of distributions of your own.

    A subclass declares its fields as a dataclass does, and implements `sample_params` and `build_member`
    with `jax.numpy`. It may override `project_params` and `get_support`. Every call of `worst_case`,
    `complexity` or `seminorm` traces these methods again, and maximizes over the parameters by multi-start
    projected gradient ascent. Array fields are pytree leaves. The built-in families have searches of their
    own, and need not implement these methods.

    Upper bounds assume that the absolute weights of each member sum to at most 1, and that its points lie
    in `get_support()`. If the search encounters a member that violates this, `upper` is infinite.

    Example:
        >>> class Shifts(pk.families.Family):
        ...     limit: float
        ...     def sample_params(self, key):
        ...         return jax.random.normal(key)
        ...     def project_params(self, shift):
        ...         return jnp.clip(shift, -self.limit, self.limit)
        ...     def build_member(self, shift):
        ...         return pk.Measure(shift + jnp.array([0.0, 1.0]))
        >>> float(pk.seminorm(lambda z: z[:, 0], Shifts(2.0), key=jax.random.key(0)))
        2.5
    """

    def sample_params(self, key: Array) -> Params:
        """Sample a start for the search.

        Args:
            key: A JAX random key.

        Returns:
            The parameters of one member, a pytree of float arrays.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement sample_params(key)")

    def build_member(self, params: Params) -> Measure:
        """Build one distribution of the family. The search differentiates it with respect to `params`.

        Args:
            params: A pytree with the structure and shapes that `sample_params` returns.

        Returns:
            The member, with the same number of points for all `params`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement build_member(params)")

    def project_params(self, params: Params) -> Params:
        """Enforce constraints, on each start and after each gradient step. The default is the identity.

        Args:
            params: A pytree with the structure and shapes that `sample_params` returns.

        Returns:
            The nearest feasible parameters, with the same shapes.
        """
        return params

    def get_support(self) -> Region | None:
        """Declare a set that contains the points of every member.

        Returns:
            A `Box`, a `Sphere` or None (the default). The upper bound is the largest response to a point
            mass in this set, proved by branch and bound. With None it is the supremum of `sqrt(k(z, z))`
            over all z.
        """
        return None


class BuiltinFamily(Family, abc.ABC):
    """What `worst_case`, `complexity` and `seminorm` require of a family."""

    # Whether the convex hull has finitely many vertices, so that `_compute_max_means` is exact.
    _is_polytope: ClassVar[bool] = False
    # Whether members are estimated from samples, so that lower bounds are confidence bounds.
    _is_sampled: ClassVar[bool] = False
    # Whether `_build_search` needs a block partition of `_get_points()`.
    _needs_blocks: ClassVar[bool] = False

    @abc.abstractmethod
    def _get_points(self) -> Float[AnyArray, "n d"]:
        """Return the points of all members, or an empty array of their width and dtype if infinitely many."""

    @abc.abstractmethod
    def _build_search(self, blocks: BlockPartition | None, steps: tuple[int, ...] | None) -> FamilySearch:
        """Return the search. `steps` restricts a decision process."""

    @abc.abstractmethod
    def _build_maximizer(self, params: Params, index: Index) -> Maximizer:
        """Rebuild a search's result from the family's leaves, so that it is differentiable in them."""

    def _retrace(self) -> Self:
        """Return the family that the user's functions define now.

        A constructor that traces user code sets `_retrace_fn`, which is not a field. So a copy that JAX
        rebuilds, perhaps with other leaves, keeps its traces, and so does the family returned here.
        """
        retrace = vars(self).get("_retrace_fn")
        return self if retrace is None else retrace()._replace(_retrace_fn=None)

    def _get_name(self) -> str:
        return type(self).__name__

    def _get_horizon(self) -> int | None:
        return None

    def _get_action_space(self) -> ActionSpace | None:
        return None

    def _get_default_domain(self) -> Float[AnyArray, "n d"] | Region | None:
        return None

    def _check_search_limits(self) -> None:
        """Raise `ValueError` if the family is too large to search."""

    def _compute_seminorm(self, values: Float[AnyArray, " n"]) -> Float[AnyArray, ""]:
        """Return the exact seminorm of a function with these `values` at the non-empty `_get_points()`."""
        raise NotImplementedError

    def _compute_max_means(self, evaluate: Callable[[AnyArray], Float[np.ndarray, "J n"]]) -> np.ndarray:
        """Return each of J functions' largest mean over the vertices of a concrete polytope."""
        raise NotImplementedError
