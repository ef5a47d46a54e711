"""The families with finitely many vertices, `Union`, and the conversion of any argument to families."""

import abc
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Self, cast, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pkjax._src.core.dataframes import ColumnNames, check_column_order, get_column_names, resolve_column_names
from pkjax._src.core.precision import TripleFloat32, jit_highest_precision
from pkjax._src.core.pytree import static
from pkjax._src.core.rows import get_bucket_size, get_fine_bucket_size, pad_with_copies, pad_with_zeros
from pkjax._src.core.validation import (
    AnyArray,
    as_nonempty_list,
    as_points,
    check_same_width,
    get_array_namespace,
    is_traced,
)
from pkjax._src.domains import Region
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.operators import BlockPartition
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.planning import Dynamics, compute_max_means, get_padded_state_count
from pkjax._src.mdp.policies import TablePolicy
from pkjax._src.measures import Measure, as_measure
from pkjax._src.search.abstract_family import (
    BuiltinFamily,
    Family,
    FamilySearch,
    Index,
    Maximizer,
    Params,
    SearchFn,
    SearchOptions,
    SearchResult,
    map_members,
)
from pkjax._src.search.batched_response import Factorization, MeanEmbeddings, SupportGram, make_response_fn
from pkjax._src.search.gradient_families import Parametric, RegionFamily
from pkjax._src.search.mdp_search import MDPSearch
from pkjax._src.solvers.ridge_solvers import MAX_SPECTRAL_POINTS

FamilyPart = Family | FiniteMDP | Region
_Points = Float[AnyArray, "n d"]
_Values = Float[AnyArray, " n"]
_Scalar = Float[AnyArray, ""]
# Maps points to the values of J functions.
_Evaluator = Callable[[_Points], Float[np.ndarray, "J n"]]

# Every step has separate ascents, so the cost is quadratic in the horizon.
_MAX_HORIZON = 1000


def stack_measures(measures: Sequence[Measure]) -> Measure:
    """Stack `measures` along a leading axis, padded to one row count with zero-weight copies of a point."""
    xp = get_array_namespace(measures)
    row_count = max(len(measure.weights) for measure in measures)

    def pad_leaf(leaf: AnyArray) -> AnyArray:
        padding = 0, row_count - len(leaf)
        return xp.pad(leaf, padding) if leaf.ndim == 1 else xp.pad(leaf, (padding, (0, 0)), mode="edge")

    unnamed = (measure._replace(column_names=None) for measure in measures)
    return jax.tree.map(lambda *leaves: xp.stack([pad_leaf(leaf) for leaf in leaves]), *unnamed)


def split_points(measure: Measure) -> Measure:
    """Split the points into float32 parts, so that a traced operation does not round them."""
    return measure._replace(points=TripleFloat32.from_array(measure.points))


def select_measure(index: Index, stacked: Measure) -> Measure:
    stacked = split_points(stacked) if is_traced(index) else stacked
    return jax.tree.map(lambda leaf: get_array_namespace(leaf, index).asarray(leaf)[index], stacked)


def _pad_members(stacked: Measure) -> Measure:
    """Extend concrete stacked members to bucket sizes. Member i is a copy of member `i % member_count`."""
    member_count, row_count = stacked.weights.shape
    padded_row_count = get_fine_bucket_size(row_count)
    padded_member_count = (get_bucket_size if row_count == 1 else get_fine_bucket_size)(member_count)
    indices = np.arange(padded_member_count) % member_count
    return stacked._replace(
        points=stacked.points[indices][:, np.arange(padded_row_count) % row_count],
        weights=pad_with_zeros(stacked.weights[indices], padded_row_count, 1),
    )


class MemberSearch(FamilySearch):
    """An exhaustive search over `members`, which are stacked along a leading axis."""

    members: Measure

    @property
    def point_count(self) -> int:
        return self.members.points.shape[1]

    def pad(self, blocks: BlockPartition | None, pad_states: bool) -> Self:
        return self if is_traced(self) else self._replace(members=_pad_members(self.members))

    def make_search_fn(self, kernel: Kernel, support: SupportGram) -> SearchFn:
        def search_members(factorization: Factorization, options: SearchOptions, key: Array) -> SearchResult:
            estimate_response = make_response_fn(factorization, options.solver)

            def evaluate_members(embeddings: MeanEmbeddings) -> tuple[Array, ...]:
                lower, upper = factorization.bound_response(embeddings)
                return lower, upper, lower if options.solver is None else estimate_response(embeddings).value

            lower, upper, values = map_members(evaluate_members, kernel, support, self.members)
            best = values.argmax()
            options.report_progress(1, best)
            return SearchResult(
                lower=lower[best],
                upper=upper.max(),
                worst_index=best,
                params=None,
                history=values[best, None],
            )

        return search_members


class _EnumeratedFamily(BuiltinFamily):
    """A family whose vertices are listed. A padding copy can be the worst by rounding, so indices wrap."""

    _is_polytope = True

    @abc.abstractmethod
    def _stack_members(self) -> Measure: ...

    def _build_search(self, blocks: BlockPartition | None, steps: tuple[int, ...] | None) -> MemberSearch:
        return MemberSearch(self._stack_members())

    def _build_maximizer(self, params: Params, index: Index) -> Maximizer:
        members = self._stack_members()
        index = index % len(members.weights)
        return Maximizer(select_measure(index, members), index)

    def _compute_max_means(self, evaluate: _Evaluator) -> Float[np.ndarray, " J"]:
        members = _pad_members(self._stack_members())
        values = evaluate(members.points.reshape(members.weights.size, -1))
        return np.abs((values.reshape(-1, *members.weights.shape) * members.weights).sum(2)).max(1)


@final
class Listed(_EnumeratedFamily):
    """A finite list of distributions.

    Args:
        measures: One or more `Measure` objects, whose points have the same number of columns.

    Raises:
        ValueError: If `measures` is empty, or the column counts differ.

    Example:
        >>> Listed([pk.Measure([0.0]), pk.Measure([1.0, 2.0])]).points.shape
        (3, 1)
    """

    measures: tuple[Measure, ...]

    def __init__(self, measures: Iterable[Measure]) -> None:
        by_label = {f"measures[{i}]": item for i, item in enumerate(as_nonempty_list(measures, "measures"))}
        column_names = get_column_names(*by_label.values())
        by_label = {label: as_measure(item, label, column_names) for label, item in by_label.items()}
        check_same_width(**{label: measure.points for label, measure in by_label.items()})
        self._set_fields(measures=tuple(by_label.values()))

    @property
    def column_names(self) -> ColumnNames:
        """The column names of the measures, or None."""
        return get_column_names(*self.measures)

    @property
    def points(self) -> Float[AnyArray, "n d"]:
        """The concatenated points of all measures, shape [n, d]."""
        points = [measure.points for measure in self.measures]
        return get_array_namespace(points).vstack(points)

    def _get_points(self) -> _Points:
        return self.points

    def _stack_members(self) -> Measure:
        return stack_measures(self.measures)

    def _build_maximizer(self, params: Params, index: Index) -> Maximizer:
        if is_traced(index):
            return super()._build_maximizer(params, index)
        index = index % len(self.measures)
        return Maximizer(self.measures[int(index)], index)

    def _compute_seminorm(self, values: _Values) -> _Scalar:
        ends = itertools.accumulate(len(measure.points) for measure in self.measures)
        means = [
            (measure.weights * values[end - len(measure.points) : end]).sum()
            for measure, end in zip(self.measures, ends, strict=True)
        ]
        return abs(get_array_namespace(means).stack(means)).max()


@final
class Points(_EnumeratedFamily):
    """Every distribution on a finite set of points. The worst case is always a point mass.

    Args:
        points: Shape [n, d], or [n] for one column. An array or a DataFrame.
        column_names: The names of the d columns. The default is those of a DataFrame.

    Example:
        >>> float(pk.seminorm(lambda z: z[:, 0], Points([1, -3])))
        3.0
    """

    points: _Points
    column_names: ColumnNames = static(default=None)

    def __post_init__(self) -> None:
        self._set_fields(
            points=as_points(self.points, "points"),
            column_names=resolve_column_names(self.column_names, self.points),
        )

    def _get_points(self) -> _Points:
        return self.points

    def _get_default_domain(self) -> _Points:
        return self.points

    def _stack_members(self) -> Measure:
        return Measure._create_unchecked(points=self.points[:, None], weights=np.ones((len(self.points), 1)))

    def _compute_seminorm(self, values: _Values) -> _Scalar:
        return get_array_namespace(values).abs(values).max()


@jit_highest_precision
def _compute_mdp_seminorm(dynamics: Dynamics, table: Float[Array, "S A"]) -> Array:
    return compute_max_means(dynamics, jnp.dstack([table, -table])).max()


@jit_highest_precision
def compute_mdp_max_means(dynamics: Dynamics, tables: Float[Array, "J S A"]) -> Float[Array, " J"]:
    return compute_max_means(dynamics, tables.transpose(1, 2, 0)).max(0)


class _MDPFamily(BuiltinFamily):
    """The adapter for a `FiniteMDP`: every policy's distribution at every step."""

    mdp: FiniteMDP
    _is_polytope = _needs_blocks = True

    def _get_points(self) -> _Points:
        return self.mdp.points

    def _get_default_domain(self) -> _Points:
        return self.mdp.points

    def _get_horizon(self) -> int:
        return self.mdp.horizon

    def _get_action_space(self) -> int:
        return self.mdp.shape[1]

    def _check_search_limits(self) -> None:
        if (state_count := self.mdp.shape[0]) > MAX_SPECTRAL_POINTS:
            raise ValueError(
                f"family has {state_count:,} states, past the limit of {MAX_SPECTRAL_POINTS:,}; "
                "aggregate states"
            )
        if (horizon := self.mdp.horizon) > _MAX_HORIZON:
            raise ValueError(
                f"family has horizon {horizon:,}, past the limit of {_MAX_HORIZON:,}; use a shorter horizon"
            )

    def _build_search(self, blocks: BlockPartition | None, steps: tuple[int, ...] | None) -> MDPSearch:
        assert blocks is not None
        return MDPSearch(self.mdp.dynamics, blocks, steps or tuple(range(self.mdp.horizon)))

    def _build_maximizer(self, params: Params, index: Index) -> Maximizer:
        policy = TablePolicy(params[:, : self.mdp.shape[0]], self.mdp.features)
        return Maximizer(self.mdp.distribution(policy, cast(Array, index)), index, policy)

    def _compute_seminorm(self, values: _Values) -> _Scalar:
        return self.mdp.run_planner(_compute_mdp_seminorm, values.reshape(self.mdp.shape))

    def _compute_max_means(self, evaluate: _Evaluator) -> Float[np.ndarray, " J"]:
        state_count, action_count = self.mdp.shape
        values = evaluate(
            pad_with_copies(self.mdp.points, get_padded_state_count(*self.mdp.shape) * action_count)
        )
        tables = values.reshape(len(values), -1, action_count)[:, :state_count]
        return self.mdp.run_planner(compute_mdp_max_means, tables)


def as_builtin_family(part: FamilyPart) -> BuiltinFamily:
    """Wrap a `FiniteMDP` or a region in its adapter, and trace a user's subclass of `Family`."""
    if isinstance(part, FiniteMDP):
        return _MDPFamily(part)
    if isinstance(part, Region):
        return RegionFamily(part)
    return part if isinstance(part, BuiltinFamily) else Parametric._from_subclass(part)


def get_family_points(part: FamilyPart) -> _Points:
    """Return the points of all members, or an empty array of their width and dtype if infinitely many."""
    return as_builtin_family(part)._get_points()


@final
class Union(Family):
    """Every distribution of any of several families.

    Args:
        families: One or more of `FiniteMDP`, `Box`, `Sphere` and `Family`, whose points have the same
            columns. Nested unions are flattened.

    Raises:
        TypeError: If an item is not a family.
        ValueError: If `families` is empty, or the columns differ in count or order.

    Example:
        >>> union = Union([pk.families.Points([1]), pk.families.Listed([pk.Measure([2, 4])])])
        >>> float(pk.seminorm(lambda z: z[:, 0], union))
        3.0
    """

    families: tuple[FamilyPart, ...]

    def __init__(self, families: Iterable[FamilyPart]) -> None:
        parts = [
            part for family in as_nonempty_list(families, "families") for part in _flatten_family(family)
        ]
        check_same_width(**{f"families[{i}]": get_family_points(part) for i, part in enumerate(parts)})
        for i, part in enumerate(parts):
            check_column_order(part, parts[:i], f"families[{i}]")
        self._set_fields(families=tuple(parts))


def as_family_parts(family: object) -> tuple[FamilyPart, ...]:
    """Return the parts of `family`, with the user's functions traced again."""
    return tuple(
        as_builtin_family(part)._retrace() if isinstance(part, Family) else part
        for part in _flatten_family(family)
    )


def _flatten_family(family: object) -> tuple[FamilyPart, ...]:
    if isinstance(family, Union):
        return family.families
    if not isinstance(family, FamilyPart):
        hint = (
            ". For MDPs with unknown transitions see pk.theory.complexity" if isinstance(family, list) else ""
        )
        raise TypeError(
            "family must be a FiniteMDP, a Box, a Sphere, or a pk.families.Family, such as "
            "Listed([measure, ...]), Points(points) or Policies(simulator); "
            f"got {type(family).__name__}{hint}"
        )
    return (family,)
