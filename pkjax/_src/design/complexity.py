"""Delta(eps) of Definition 2, and its comparison with uniform sampling."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import align_columns, check_column_order, get_column_names
from pkjax._src.core.devices import run_on_input_mesh
from pkjax._src.core.precision import cast_floats, float64_context
from pkjax._src.core.progress import make_progress_bar
from pkjax._src.core.pytree import static
from pkjax._src.core.validation import (
    AnyArray,
    as_confidence_level,
    as_key,
    as_points,
    as_positive,
    as_positive_int,
    check_concrete,
    check_same_width,
    is_traced,
)
from pkjax._src.design.continuous_design import optimize_continuous_design
from pkjax._src.design.design_spaces import Access, DesignSpace, EpisodicDesignSpace, validate_access
from pkjax._src.design.finite_design import BoundedDesign, bound_design_response, optimize_finite_design
from pkjax._src.design.loop_control import StoppingCriteria, iterate_keys, limit_blas_threads
from pkjax._src.design.minimax_certificate import (
    VERIFICATION_RTOL,
    Certificate,
    is_verifiable,
    verify_condition,
    verify_lower_bound,
    verify_probabilities,
)
from pkjax._src.design.witnesses import Witnesses
from pkjax._src.design.working_set import WorkingSet
from pkjax._src.domains import Box, Cell, Region
from pkjax._src.mdp.conversion import ActionSpace, get_action_dim
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.policies import TablePolicy
from pkjax._src.measures import Measure, as_probability, make_uniform_weights
from pkjax._src.response.brackets import SearchBracket, round_outward
from pkjax._src.search.families import (
    FamilyPart,
    Points,
    as_builtin_family,
    as_family_parts,
    get_family_points,
)
from pkjax._src.search.search_problem import build_float64_problem
from pkjax._src.solvers.ridge_solvers import MAX_SPECTRAL_POINTS

# Each of the 360 steps on a continuous domain factorizes the Gram matrix of all these points.
_MAX_MOVABLE_POINTS, _MAX_ANCHOR_POINTS = 2048, 1024
# Enough for a good design, though not for a tight bracket.
_QUICK_MAX_ROUNDS = 20
_MAX_BASELINE_ROUNDS = 6

_Domain = Float[AnyArray, "n d"] | Region


class Complexity(SearchBracket):
    """Bounds on Delta(eps) over the designs on a domain, with a design that attains the upper bound.

    For an array of eps of shape [E], numbers have shape [E] and `result[i]` is the result for one eps.

    Attributes:
        lower: A lower bound on Delta(eps).
        upper: An upper bound on the family's response under `design`, and therefore on Delta(eps).
        design: The sampling distribution nu, as a `Measure`.
        design_policy: With episodic access, the `TablePolicy` whose rows have the distribution `design`, when
            its episodes are pooled over the steps. Otherwise None.
        found: A lower bound on the family's response under `design`.
        certificate: The witnesses and multipliers that prove the bounds.
        interrupted: Whether Ctrl-C stopped the search early. The bounds hold in either case.

    Example:
        >>> arms, key = pk.families.Points([0, 1, 2, 3]), jax.random.key(0)
        >>> pk.complexity(arms, kernel=pk.kernels.Delta(), eps=0.1, key=key).design.counts(100)
        array([25, 25, 25, 25])
    """

    _: dataclasses.KW_ONLY
    design: Measure
    found: Float[AnyArray, "*E"]
    certificate: Certificate
    interrupted: Bool[AnyArray, "*E"] | np.bool_ = np.False_
    design_policy: TablePolicy | None = None

    @property
    def access(self) -> Access:
        """The `access` argument of `complexity`, which determines the designs that the bounds are over."""
        return "generative" if self.design_policy is None else "episodic"

    def verify(self, kernel: Any = None) -> bool:
        """Recompute both bounds from the certificate, in float64 and without a search.

        It supports finite MDPs, `Listed` and `Points` on a finite domain. With episodic access it also
        checks that `design` is the distribution of the rows that `design_policy` logs.

        Args:
            kernel: The kernel. Required for a loaded result with a user-defined kernel, which is not saved.

        Returns:
            True.

        Raises:
            VerificationError: If the certificate does not prove the bounds. The message names the condition.
            ValueError: If the family or domain is unsupported, `kernel` is missing, or the result was rounded
                to float32.

        Example:
            >>> arms = pk.families.Points([0, 1, 2, 3])
            >>> pk.complexity(arms, kernel=pk.kernels.Delta(), eps=0.1, key=jax.random.key(0)).verify()
            True
        """
        if np.ndim(self.lower):
            return all(self[i].verify(kernel) for i in range(len(self)))
        certificate, weights, eps = cast_floats(
            (self.certificate, self.design.weights, float(self.eps)), np.float64
        )
        parts, witnesses = certificate.family, certificate.functions
        if parts is None or witnesses is None:
            raise ValueError(
                "verify needs a result for finite MDPs, Listed or Points on a finite domain, "
                "made by pkjax 0.4 or later"
            )
        if kernel is None and witnesses.kernel is None:
            raise ValueError("this result has a user-defined kernel, which is not saved; pass it as kernel=")
        if self.certificate.mixture.dtype != np.float64:
            raise ValueError(
                "this result was rounded to float32, as by jit or device_put; verify the original"
            )
        points = self.design.points
        # Restore a float32 domain's dtype, in which `Delta` compared the points.
        if kernel is not None and np.array_equal(points, points.astype(np.float32)):
            points = points.astype(np.float32)
        problem = build_float64_problem(parts, witnesses.kernel if kernel is None else kernel, points)
        with float64_context():
            space = _build_design_space(parts, self.access)
            working_set = WorkingSet(problem, float(eps), jax.random.key(0), space=space)
            verify_lower_bound(certificate, witnesses._replace(kernel=problem.kernel), parts, working_set)
            verify_probabilities(weights, "design")
            if isinstance(space, EpisodicDesignSpace):
                weights = self._verify_design_policy(space, parts[0])
            upper = working_set.compute_upper_bound(
                working_set.factorize(weights), float(self.found), certificate.multipliers
            )
        lower = certificate.compute_lower_bound(eps)
        verify_condition(float(self.lower) <= lower, f"it proves a lower bound of {lower:.6g}")
        verify_condition(
            upper <= float(self.upper) * (1 + VERIFICATION_RTOL), f"it proves an upper bound of {upper:.6g}"
        )
        return True

    def _verify_design_policy(self, space: EpisodicDesignSpace, mdp: Any) -> Float[np.ndarray, " W"]:
        """Return the weights of `design_policy` in `space`, after checking that it logs `design`."""
        assert self.design_policy is not None
        table = np.asarray(self.design_policy.table, np.float64)
        verify_condition(
            table.shape == (mdp.horizon, *mdp.shape) and (table >= 0).all() and np.allclose(table.sum(2), 1),
            "design_policy is not a table of action probabilities for each step and state",
        )
        weights = space.get_policy_weights(table)
        verify_condition(
            np.array_equal(self.design.points, mdp.points)
            and np.allclose(
                self.design.weights, space.compute_point_weights(weights), VERIFICATION_RTOL, 1e-200
            ),
            "design is not the distribution of the rows that design_policy logs",
        )
        return weights

    def __repr__(self) -> str:
        is_interrupted = not is_traced(self) and np.any(self.interrupted)
        access = None if self.design_policy is None else self.access
        return self._format_repr(
            found=self.found, access=access, interrupted=True if is_interrupted else None
        )


class Baseline(NamedTuple):
    """The comparison of a design with uniform sampling. A budget is a sample count, 1 / eps^2.

    Attributes:
        lower: A lower bound on the response under uniform sampling, at the design's eps.
        upper: An upper bound on that response.
        matching_budget: An estimate of the budget at which uniform sampling attains the design's `found`.
        least_budget: A proved bound: with a smaller budget, the response under uniform sampling exceeds the
            design's `upper`.
    """

    lower: float
    upper: float
    matching_budget: float
    least_budget: float


def _concatenate_cells(first: Cell, second: Cell) -> Cell:
    return Cell(jnp.append(first.low, second.low), jnp.append(first.high, second.high))


class _StateActionRegion(Region):
    """The product of a region of states and a box of actions, restricted to integers if `is_discrete`."""

    states: Region
    actions: Box
    is_discrete: bool = static()

    @property
    def dim(self) -> int:
        return self.states.dim + self.actions.dim

    def sample(self, key: Array, n: int) -> Array:
        state_key, action_key = jax.random.split(key)
        # The margin makes all integers equally probable after rounding.
        margin = 0.5 if self.is_discrete else 0.0
        actions = Box._create_unchecked(low=self.actions.low - margin, high=self.actions.high + margin)
        return self.project(jnp.hstack([self.states.sample(state_key, n), actions.sample(action_key, n)]))

    def project(self, points: AnyArray) -> Array:
        states, actions = jnp.split(points, [self.states.dim], axis=-1)
        actions = self.actions.project(actions)
        return jnp.concatenate(
            [self.states.project(states), actions.round() if self.is_discrete else actions], -1
        )

    def get_bounding_cell(self, dtype: DTypeLike) -> Cell:
        return _concatenate_cells(self.states.get_bounding_cell(dtype), self.actions.get_bounding_cell(dtype))

    def intersect_box(self, low: Array, high: Array) -> tuple[Cell, Array]:
        state_dim = self.states.dim
        state_cell, intersects = self.states.intersect_box(low[:state_dim], high[:state_dim])
        low, high = low[state_dim:], high[state_dim:]
        if self.is_discrete:
            low, high = jnp.ceil(low), jnp.floor(high)
        action_cell = Cell(low, jnp.maximum(low, high))
        return _concatenate_cells(state_cell, action_cell), intersects & (low <= high).all()


def _get_default_domain(parts: tuple[FamilyPart, ...]) -> _Domain:
    point_sets = []
    for family in map(as_builtin_family, parts):
        domain = family._get_default_domain()
        if isinstance(domain, Region) and len(parts) == 1:
            return domain
        if domain is None or isinstance(domain, Region):
            context = " in a Union" if len(parts) > 1 else ""
            raise ValueError(
                f"domain is required with a {family._get_name()} family{context}: "
                "pass the points, the Box or the Sphere where you can sample"
            )
        point_sets.append(domain)
    if all(np.array_equal(points, point_sets[0]) for points in point_sets):
        return point_sets[0]
    return np.unique(np.vstack(point_sets), axis=0)


def _append_action_space(region: Region, space: ActionSpace, pair_dim: int) -> Region:
    """Return the state-action pairs of a `region` of states or of pairs, with discrete actions rounded."""
    is_discrete = not isinstance(space, Box)
    actions = space if isinstance(space, Box) else Box(0, space - 1)
    if region.dim == pair_dim - get_action_dim(space):
        return _StateActionRegion(region, actions, is_discrete)
    if not (is_discrete and isinstance(region, Box) and region.dim == pair_dim):
        return region
    low, high = max(np.ceil(region.low[-1]), 0), min(np.floor(region.high[-1]), actions.high[0])
    if low > high:
        raise ValueError(
            f"domain's last column must include an action from 0 to {actions.high[0]:g}; got {region}"
        )
    return _StateActionRegion(Box(region.low[:-1], region.high[:-1]), Box(low, high), is_discrete)


def _as_domain(domain: ArrayLike | Region | None, parts: tuple[FamilyPart, ...]) -> _Domain:
    """Return points or a region. For a family with actions, a region of observations is extended by them."""
    if domain is None:
        return _get_default_domain(parts)
    if not isinstance(domain, Region):
        return as_points(domain, "domain")
    for family in map(as_builtin_family, parts):
        if (space := family._get_action_space()) is not None:
            return _append_action_space(domain, space, family._get_points().shape[1])
    return domain


def _as_concrete_parts(family: Any, *other_args: Any) -> tuple[FamilyPart, ...]:
    """Return the parts of `family`, after checking their sizes and that no argument is traced."""
    parts = as_family_parts(family)
    check_concrete("family, kernel, eps and key", parts, other_args)
    point_count = max(len(part.points) if isinstance(part, Points) else 0 for part in parts)
    if point_count > MAX_SPECTRAL_POINTS:
        raise ValueError(
            f"family has {point_count:,} points, past the limit of {MAX_SPECTRAL_POINTS:,}; use fewer"
        )
    return parts


def _build_design_space(parts: tuple[FamilyPart, ...], access: Access) -> DesignSpace:
    validate_access(access)
    if access == "generative":
        return DesignSpace()
    if len(parts) > 1 or not isinstance(parts[0], FiniteMDP):
        name = "Union" if len(parts) > 1 else type(parts[0]).__name__
        raise TypeError(f'with access="episodic", family must be one FiniteMDP; got {name}')
    return EpisodicDesignSpace(parts[0])


def _init_design(domain: Region, start: Measure | None, size: int | None, eps: float, key: Array) -> Measure:
    if start is not None and size is not None:
        raise ValueError("start sets the design's size, so pass only one of start and size")
    # To approximate a density, a design needs at least the 1 / eps^2 points that eps corresponds to.
    size = round(np.clip(2 / eps**2, 64, 512)) if size is None else as_positive_int(size, "size")
    if start is not None:
        check_same_width(start=start.points, domain=np.empty((0, domain.dim)))
        size = len(start.points)
    if size > _MAX_MOVABLE_POINTS:
        raise ValueError(
            f"the design would have {size:,} points, past the limit of {_MAX_MOVABLE_POINTS:,}; use fewer"
        )
    with float64_context():
        return start or Measure(domain.sample(key, size))


def _add_anchor_points(start: Measure, parts: tuple[FamilyPart, ...], domain: Region) -> Measure:
    """Append the points that the family lists. For a non-smooth kernel, the optimal design includes them."""
    anchors = np.vstack([get_family_points(part) for part in parts])
    check_same_width(family=anchors, domain=start.points)
    with float64_context():
        points, anchors = (np.asarray(domain.project(jnp.asarray(z, float))) for z in (start.points, anchors))
    anchors = np.unique(anchors, axis=0)
    stride = max(-(-len(anchors) // _MAX_ANCHOR_POINTS), 1)
    anchors = anchors[::stride]
    anchor_weights = np.full(len(anchors), 1 / max(len(anchors), 1))
    return Measure(np.vstack([points, anchors]), np.append(start.weights, anchor_weights))


@run_on_input_mesh
def complexity(
    family: Any,
    *,
    kernel: Any,
    eps: ArrayLike,
    key: Array,
    access: Access = "generative",
    domain: ArrayLike | Region | None = None,
    size: int | None = None,
    start: Measure | None = None,
    rtol: float = 2e-3,
    max_rounds: int | None = None,
    max_seconds: float | None = None,
    level: float = 0.95,
    progress: bool = False,
) -> Complexity:
    """Bound the perturbational complexity Delta(eps) of Definition 2, and find a sampling design.

    Delta(eps) is the infimum, over distributions nu on the domain, of the family's worst-case response.
    The bounds are proved after the search, however it stops, so the call can outlast `max_seconds`. Ctrl-C
    stops the search and returns valid bounds.

    Args:
        family: A family of distributions, or a `FiniteMDP`.
        kernel: A `Kernel`, or a positive semidefinite function of two points.
        eps: The positive scale of the perturbation: a scalar, or shape [E].
        key: A JAX random key.
        access: "generative" allows any design on the domain. "episodic", for a `FiniteMDP`, allows only the
            distributions of the rows that a policy logs in complete episodes, and returns `design_policy`.
        domain: Where the design may have points: an array [n, d], a `Box` or a `Sphere`. By default, the
            family's domain.
        size: On a `Box` or a `Sphere`, the number of movable points. The design also has the points that the
            family lists. By default, 2 / eps^2 clipped to between 64 and 512.
        start: On a `Box` or a `Sphere`, the initial design, instead of `size`.
        rtol: On a finite domain, the search stops when `upper <= (1 + rtol) * lower`.
        max_rounds: The round limit of each of the two stages. The default depends on the problem's size.
        max_seconds: The time limit of the search for each eps. The schedules are shortened to meet it.
        level: For `Policies`, the probability with which `lower` holds.
        progress: Whether to show a progress bar on standard error.

    Returns:
        A `Complexity`, with the bounds, the design and the certificate.

    Raises:
        TypeError: If an argument is traced by `jit`, `vmap` or `grad`, or if `access` is "episodic" and
            `family` is not a `FiniteMDP`.
        ValueError: If the family has no default domain and `domain` is None, if `size` or `start` is given
            with a finite domain, if `domain` is given with episodic access, or if the family or the design
            has too many points.

    Example:
        >>> arms, key = pk.families.Points([0, 1, 2, 3]), jax.random.key(0)
        >>> round(float(complexity(arms, kernel=pk.kernels.Delta(), eps=0.1, key=key).upper), 4)
        0.2

        Every episode of this MDP spends one of its three steps in state 0, and two in state 1:

        >>> chain = pk.FiniteMDP([[[0, 1]], [[0, 1]]], [1, 0], 3)
        >>> c = complexity(chain, kernel=pk.kernels.Delta(), eps=0.1, key=key, access="episodic")
        >>> c.design.counts(300), round(float(c.upper), 4)
        (array([100, 200]), 0.1732)
    """
    eps_values = as_positive(eps, "eps", max_ndim=1)
    tolerance = as_positive(rtol, "rtol")
    key = as_key(key)
    parts = _as_concrete_parts(family, kernel, domain, start, eps_values, tolerance, key)
    space = _build_design_space(parts, access)
    if access == "episodic" and not (domain is None and size is None and start is None):
        raise ValueError(
            'with access="episodic" the design is on the MDP\'s pairs; omit domain, size and start'
        )
    level = as_confidence_level(level)
    max_rounds = None if max_rounds is None else as_positive_int(max_rounds, "max_rounds")
    max_seconds = np.inf if max_seconds is None else float(as_positive(max_seconds, "max_seconds"))
    column_names = get_column_names(*parts, domain, start)
    start = None if start is None else as_probability(start, "start", column_names)
    domain = align_columns(domain, column_names, "domain")
    check_column_order(domain, parts, "domain")
    check_column_order(start, (*parts, domain), "start")
    domain = _as_domain(domain, parts)

    keys = iterate_keys(key)
    start_key, working_set_key, search_key = itertools.islice(keys, 3)
    if isinstance(domain, Region):
        region = cast_floats(domain, np.float64)
        start = _init_design(region, start, size, float(eps_values.min()), start_key)
        movable_count = len(start.points)
        start = _add_anchor_points(start, parts, region)
    elif start is None and size is None:
        region, movable_count, start = None, 0, Measure(domain)
    else:
        raise ValueError("start and size are for a Box or a Sphere; omit them on a finite domain")
    problem = build_float64_problem(parts, kernel, start.points, together=region is not None)

    solutions: list[tuple[BoundedDesign, Certificate, bool]] = []
    bar = make_progress_bar("designing", eps_values.size, progress)

    def report_progress(completed_fraction: float, response: float) -> None:
        bar.set_postfix_str(f"response {response:.4g}", refresh=False)
        bar.update(len(solutions) + completed_fraction - bar.n)

    criteria = StoppingCriteria(max_rounds, max_seconds, report_progress)
    with float64_context(), limit_blas_threads(problem), bar, criteria.catch_interrupt():
        # `lower` and `found` each get half of the failure probability.
        working_set = WorkingSet(problem, 1.0, working_set_key, region, (1 - level) / 2, space)
        initial_weights = space.init_weights() if isinstance(space, EpisodicDesignSpace) else start.weights
        for eps_value in eps_values.reshape(-1).tolist():
            working_set.eps = eps_value
            criteria.reset_deadline()
            # All eps share the working set, so independent episodes need a new key for each.
            key = next(keys) if working_set.policy_buffers else search_key
            if region is None:
                solution = optimize_finite_design(
                    working_set, initial_weights, float(tolerance), key, criteria
                )
            else:
                solution = optimize_continuous_design(working_set, start, movable_count, key, criteria)
            solutions.append((*solution, criteria.is_interrupted))

    max_diagonal = min((buffer.assumed_max_diagonal for buffer in working_set.policy_buffers), default=np.inf)
    verifiable_parts = parts if region is None and is_verifiable(parts) else None
    results = []
    for eps_value, (design, certificate, is_interrupted) in zip(
        eps_values.reshape(-1), solutions, strict=True
    ):
        certified_lower = certificate.compute_lower_bound(float(eps_value))
        # The margin covers the rounding of the design policy's row distribution.
        lower, upper = round_outward(certified_lower, np.float64(design.upper * (1 + space.relative_error)))
        # Every design's response is at least Delta.
        response_lower, _ = round_outward(
            np.float64(max(design.lower, certified_lower)), np.float64(design.upper)
        )
        result = Complexity(
            lower=lower,
            _upper=upper,
            eps=eps_value,
            worst_case_rounding=np.True_,
            level=np.float64(level if working_set.policy_buffers else 1),
            assumed_peak=np.float64(max_diagonal),
            design=Measure(
                design.points,
                space.compute_point_weights(design.weights),
                normalize=False,
                column_names=column_names,
            ),
            found=response_lower,
            certificate=certificate._replace(multipliers=design.multipliers, family=verifiable_parts),
            interrupted=np.bool_(is_interrupted),
            design_policy=space.build_policy(design.weights),
        )
        results.append(result)
    return Complexity.stack_results(results) if eps_values.ndim else results[0]


def compute_quick_complexity(family: Any, **options: Any) -> Complexity:
    """Run `complexity` as one step of a longer job: with fewer rounds, and propagating Ctrl-C."""
    result = complexity(family, **options, max_rounds=_QUICK_MAX_ROUNDS)
    if np.any(result.interrupted):
        raise KeyboardInterrupt
    return result


def against_uniform(
    family: Any, result: Complexity, *, kernel: Any, key: Array, progress: bool = False
) -> Baseline:
    """Compare a design with uniform sampling on the same finite domain.

    The response is not proportional to eps, so the budgets are solved for rather than scaled. With episodic
    access, uniform sampling means the rows that the uniformly random policy logs.

    Args:
        family: The family that was passed to `complexity`.
        result: The result of `complexity` for one eps.
        kernel: The kernel that was passed to `complexity`.
        key: A JAX random key.
        progress: Whether to show a progress bar on standard error.

    Returns:
        A `Baseline`, with the response under uniform sampling and the budget that matches the design.

    Raises:
        TypeError: If `result` is not a `Complexity` for one eps.
        ValueError: If `result` is for a continuous domain or for `Policies`.

    Example:
        >>> arms, key = pk.families.Points([0, 1, 2, 3]), jax.random.key(0)
        >>> c = pk.complexity(arms, kernel=pk.kernels.Delta(), eps=0.1, key=key)
        >>> round(against_uniform(arms, c, kernel=pk.kernels.Delta(), key=key).matching_budget)
        100
    """
    if not isinstance(result, Complexity) or np.ndim(result.eps):
        raise TypeError(
            "result must be what pk.complexity returns for one eps; index a sweep, as in result[0]"
        )
    if isinstance(result.certificate.witnesses, Witnesses) or result.level < 1:
        raise ValueError(
            "result must be for a finite domain, and not for Policies; otherwise give pk.worst_case a "
            "uniform sample of the domain"
        )
    keys = iterate_keys(as_key(key))
    points = result.design.points
    parts = _as_concrete_parts(family, kernel, key)
    problem = build_float64_problem(parts, kernel, points)
    space = _build_design_space(parts, result.access)
    weights = (
        space.get_policy_weights(1.0)
        if isinstance(space, EpisodicDesignSpace)
        else make_uniform_weights(len(points))
    )
    eps, design_lower, design_upper = float(result.eps), float(result.found), float(result.upper)
    target = design_lower * (1 + 1e-4)

    with (
        float64_context(),
        limit_blas_threads(problem),
        make_progress_bar("comparing with uniform sampling", _MAX_BASELINE_ROUNDS + 1, progress) as bar,
    ):
        working_set = WorkingSet(problem, eps, as_key(key), space=space)
        uniform = bound_design_response(working_set, weights, next(keys))

        def compute_budget(threshold: float) -> float:
            """Return the budget below which a witness with mean `threshold` satisfies |f|_nu <= eps."""
            exposures = working_set.compute_exposures(working_set.factorize(weights), threshold)
            return 1 / float(np.asarray(exposures.exposure).min())

        matching_budget = compute_budget(design_lower) if uniform.lower > target else eps**-2
        for _ in range(_MAX_BASELINE_ROUNDS):
            bar.update()
            # Other members may be the worst cases at the larger budget.
            working_set.eps = max(matching_budget, eps**-2) ** -0.5
            if working_set.add_cuts(working_set.factorize(weights), next(keys), thorough=True) <= target:
                break
            matching_budget = compute_budget(design_lower)
        return Baseline(
            lower=uniform.lower * (1 - space.relative_error),
            upper=uniform.upper * (1 + space.relative_error),
            matching_budget=matching_budget,
            least_budget=compute_budget(design_upper) * (1 - 1e-9 - space.relative_error),
        )
