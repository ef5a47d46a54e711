"""The worst response over a family: R(Pi, H, eps, nu) of Definition 1."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from pkjax._src.core.dataframes import check_column_order, get_column_names
from pkjax._src.core.devices import run_on_input_mesh
from pkjax._src.core.optimizers import as_optimizer
from pkjax._src.core.precision import TripleFloat32, cast_to_default, run_in_float64
from pkjax._src.core.progress import open_progress_callback
from pkjax._src.core.pytree import has_concrete_leaves, static, take_rows
from pkjax._src.core.rows import pad_with_zeros
from pkjax._src.core.validation import (
    AnyArray,
    as_confidence_level,
    as_key,
    as_positive,
    as_positive_int,
    check_concrete,
    get_array_namespace,
    is_traced,
    stop_gradient_if_traced,
)
from pkjax._src.kernels.base import Kernel
from pkjax._src.mdp.finite_mdp import PaddedMDP
from pkjax._src.mdp.host_interpreter import jit_with_host_calls
from pkjax._src.mdp.policies import NetworkPolicy, TablePolicy
from pkjax._src.measures import Measure, as_probability, merge_duplicate_points, pad_measure
from pkjax._src.response.brackets import SearchBracket, round_outward
from pkjax._src.response.response import compute_kernel_response
from pkjax._src.response.solve import forbid_output_derivatives
from pkjax._src.search.abstract_family import (
    BuiltinFamily,
    FamilySearch,
    Index,
    Maximizer,
    Params,
    SearchOptions,
    SearchResult,
)
from pkjax._src.search.environment_search import is_environment_family, search_environment
from pkjax._src.search.families import (
    FamilyPart,
    as_builtin_family,
    as_family_parts,
    select_measure,
    split_points,
    stack_measures,
)
from pkjax._src.search.search_problem import (
    SearchProblem,
    build_search_problem,
    pad_search_problem,
    validate_family_steps,
)
from pkjax._src.solvers.ridge_solvers import Solver, Spectral, as_solver

T = TypeVar("T")

_VALUE_RTOL = 2e-5
_CONVERGENCE_RTOL = 1e-3
# Up to this many points an eigendecomposition costs little beside the search, and compiles in half the time.
_MAX_SPECTRAL_POINTS = 512


class WorstCase(SearchBracket):
    """The result of `worst_case`: bounds on the largest response over a family, and the worst member found.

    For an array of eps [E], each scalar gains a leading axis [E], and `result[i]` is the result for `eps[i]`.

    Attributes:
        lower: A lower bound on the response to `rho`. It holds with probability `level`.
        value: The response to `rho`, differentiable in nu, the kernel and eps.
        converged: Whether `value` has a relative error of at most 1e-3. If not, `value` is a proved lower
            bound, or NaN under a JAX transformation.
        rho: The worst distribution found.
        policy: For a decision process, the policy that generates `rho`. Otherwise None.
        step: For a decision process, the step at which `policy` has the distribution `rho`. Otherwise None.
        params: For `Parametric`, `Policies` or a subclass of `Family`, the parameters of `rho`.
        part: The index of the family that contains `rho` in a `Union`.
        index: The index of `rho` among that family's measures or points, or for an MDP the step.
        environment_steps: The number of steps taken in environments given to `Policies`, or None.

    Example:
        >>> arms, nu = pk.families.Points([0, 1]), pk.Measure([0, 1], [3, 1])
        >>> result = pk.worst_case(arms, nu, kernel=pk.kernels.Delta(), eps=0.1, key=jax.random.key(0))
        >>> int(result.index), round(float(result.upper), 4)
        (1, 0.2)
    """

    _: dataclasses.KW_ONLY
    value: Float[AnyArray, "*E"]
    converged: Bool[AnyArray, "*E"]
    rho: Measure
    # The `Response` to `rho`, or a tuple of them for an array of eps.
    _response: Any
    policy: TablePolicy | NetworkPolicy | None
    step: Int[AnyArray, "*E"] | None
    params: Params
    part: Int[AnyArray, "*E"]
    index: Int[AnyArray, "*E"]
    _history: Float[AnyArray, "*E T"] | None
    environment_steps: int | None = static(default=None)

    @property
    def upper(self) -> Float[AnyArray, "*E"]:
        """A proved upper bound on the response to every member of the family. It is not differentiable."""
        return forbid_output_derivatives(self._upper, self.value)

    @property
    def history(self) -> Any:
        """The maximum response so far, by generation or gradient step. For `Policies`, an estimate."""
        return forbid_output_derivatives(self._history, self.value)

    @property
    def witness(self) -> Any:
        """The worst perturbation, a function from points [n, d] to values [n], or a tuple of E of them."""
        if isinstance(self._response, tuple):
            return tuple(response.witness for response in self._response)
        return self._response.witness

    def __repr__(self) -> str:
        is_converged = has_concrete_leaves(self.converged) and np.all(self.converged)
        converged = None if is_converged else self.converged
        return self._format_repr(
            step=self.step, converged=converged, environment_steps=self.environment_steps
        )


@run_in_float64
@jit_with_host_calls
def _search_parts(
    problem: SearchProblem,
    weights: Float[Array, " n"],
    eps: Float[Array, " E"],
    key_data: Array,
    options: SearchOptions,
) -> tuple[list[SearchResult], Bool[Array, ""]]:
    """Return each part's results along an axis of eps, and whether the search ran in float64."""
    support = problem.build_support()
    factorization = support.factorize(weights, eps[0])
    root_key = jax.random.wrap_key_data(key_data)

    def search_part(part: FamilySearch, part_key: Array) -> SearchResult:
        search_fn = part.make_search_fn(problem.kernel, support)
        key = part_key if part.needs_own_key else root_key
        return jax.lax.map(lambda eps: search_fn(factorization._replace(eps=eps), options, key), eps)

    keys = jax.random.split(root_key, len(problem.parts))
    return list(map(search_part, problem.parts, keys)), jnp.array(eps.dtype == jnp.float64)


def _search_with_environments(
    families: Sequence[BuiltinFamily],
    nu: Measure,
    problem: SearchProblem,
    weights: Float[Array, " n"],
    eps: Float[AnyArray, " 1"],
    key_data: Array,
    options: SearchOptions,
    progress: bool,
) -> tuple[list[SearchResult], int]:
    """Search the parts one at a time, environments on the host. Also return the number of their steps."""
    rng = np.random.default_rng(np.asarray(key_data))
    results, step_count = [], 0
    for family, part in zip(families, problem.parts, strict=True):
        part_problem = problem._replace(parts=(part,))
        if is_environment_family(family):
            found = search_environment(part_problem, weights, eps[0], options, rng, progress)
            results.append(found.bound_response(problem.kernel, nu, eps[0], options.failure_probability)[0])
            step_count += found.step_count
        else:
            part_key = rng.integers(2**32, size=key_data.shape, dtype=np.uint32)
            results += take_rows(_search_parts(part_problem, weights, eps, part_key, options)[0], 0)
    return results, step_count


def _build_maximizer(family: BuiltinFamily, result: SearchResult) -> Maximizer:
    """Return the worst member. One from a gradient search is checked, and copied to the host, if concrete."""
    maximizer = family._build_maximizer(result.params, result.worst_index)
    if family._is_polytope or is_traced(rho := maximizer.rho):
        return maximizer
    if not all(np.isfinite(x).all() for x in (result.lower, rho.points, rho.weights)):
        raise ValueError(f"family gave NaN or infinity, or the kernel did at its points: check {family}")
    return maximizer._replace(rho=jax.device_get(rho))


def _select_tree(index: Index, trees: Sequence[T]) -> T | None:
    """Return `trees[index]`, or None if `index` is traced and the trees differ in structure or shapes."""
    if len(trees) == 1:
        return trees[0]
    if not is_traced(index):
        return trees[int(index)]
    if len({str(jax.tree.map(np.shape, tree)) + str(jax.tree.structure(tree)) for tree in trees}) > 1:
        return None
    return jax.tree.map(lambda *leaves: jnp.stack(leaves)[index], *trees)


def _pad_table(measure: Measure, families: Sequence[BuiltinFamily], problem: SearchProblem) -> Measure:
    """Extend a measure with a row for each pair of an MDP to that MDP's padded size, with zero weights."""
    for family, search in zip(families, problem.parts, strict=True):
        is_mdp = search.get_dynamics() is not None
        if is_mdp and len(measure.weights) == len(family._get_points()) < search.point_count:
            return pad_measure(measure, search.point_count)
    return measure


def _build_worst_case(
    families: Sequence[BuiltinFamily],
    results: list[SearchResult],
    nu: Measure,
    problem: SearchProblem,
    eps: Float[AnyArray, ""],
    level: float,
    worst_case_rounding: Bool[AnyArray, ""],
) -> WorstCase:
    """Select the worst part for one eps, and solve for its member's response again to get derivatives."""
    xp = get_array_namespace(results)
    lowers = xp.stack([result.lower for result in results])
    uppers = xp.stack([result.upper for result in results])
    lower, upper = round_outward(lowers.max(), uppers.max())
    part = lowers.argmax()
    rhos, indices, policies, params = zip(*map(_build_maximizer, families, results), strict=True)
    policy = _select_tree(part, policies)
    index = xp.stack(indices)[part]
    if is_traced(part):
        exact_rho = select_measure(part, stack_measures(list(map(split_points, rhos))))
        rho = exact_rho._replace(points=TripleFloat32.from_array(exact_rho.points).high)
    else:
        rho = exact_rho = rhos[int(part)]

    solver = Spectral() if len(nu.points) <= _MAX_SPECTRAL_POINTS else None
    # The response's bucket sizes have other boundaries than those of the state count.
    exact_rho, nu = (_pad_table(measure, families, problem) for measure in (exact_rho, nu))
    response = compute_kernel_response(
        exact_rho, nu, problem.kernel, eps, solver, np.float64(_VALUE_RTOL), throw=False
    )
    # The search and the response are separate computations, and must agree, unless rho is only a sample.
    xp = get_array_namespace(response)
    is_sampled = xp.array([family._is_sampled for family in families])[part]
    rho_lower = xp.where(is_sampled, response.lower, lower)
    gap = xp.maximum(response.upper, rho_lower) - xp.minimum(response.lower, upper)
    converged = gap <= _CONVERGENCE_RTOL * xp.asarray(response.lower)
    if is_traced(response):
        # `value` and `lower` take the response's derivative, and stay inside the search's bounds.
        value = response.value * jnp.where(converged, 1, jnp.nan)
        tangent = value - jax.lax.stop_gradient(value)
        value = jax.lax.stop_gradient(value).clip(rho_lower, upper) + tangent
        lower = lower + jnp.where(converged, tangent, 0)
    else:
        # The midpoint of a wide bracket may be many times the response, so it is used only if converged.
        value = cast_to_default(np.clip(response.value if converged else response.lower, rho_lower, upper))
    return WorstCase(
        lower=lower,
        _upper=upper,
        eps=eps,
        worst_case_rounding=worst_case_rounding,
        level=np.float64(level),
        _history=_select_tree(part, [result.history for result in results]),
        assumed_peak=cast_to_default(xp.stack([result.assumed_max_diagonal for result in results])[part]),
        value=value,
        converged=converged,
        rho=rho,
        _response=response,
        policy=policy,
        step=None if policy is None else index,
        params=_select_tree(part, params),
        part=part,
        index=index,
    )


@run_on_input_mesh
def worst_case(
    family: FamilyPart,
    nu: Measure,
    *,
    kernel: Kernel | Callable[[Array, Array], Array],
    eps: ArrayLike | Sequence[float],
    key: Array,
    steps: ArrayLike | Sequence[int] | None = None,
    solver: Solver | None = None,
    optimizer: optax.GradientTransformation | None = None,
    starts: int | None = None,
    iterations: int | None = None,
    level: float = 0.95,
    progress: bool = False,
) -> WorstCase:
    """Bound R(Pi, H, eps, nu) of Definition 1, the largest response over a family, and find its maximizer.

    The defaults of `solver`, `optimizer`, `starts` and `iterations` depend on the family.

    Args:
        family: The set Pi of distributions: a `FiniteMDP`, a `Box`, a `Sphere` or a `Family`.
        nu: The probability measure under which perturbations are at most `eps` in L2.
        kernel: The kernel of the RKHS H: a `Kernel`, or a function of two points [d].
        eps: A positive scalar, or an array [E] unless the family has an environment.
        key: A JAX random key.
        steps: Restricts a decision process to these steps, from 0 to `horizon - 1`.
        solver: The solver that finds g of eq. (38) for each candidate distribution.
        optimizer: An optax optimizer for the ascents. Without one, a finite MDP uses best responses.
        starts: The number of ascents.
        iterations: The number of optimizer steps in each ascent.
        level: For `Policies`, the probability with which `lower` holds.
        progress: Whether to draw a progress bar on standard error.

    Returns:
        A `WorstCase`, with the bounds `lower` and `upper` and the worst distribution found, `rho`.

    Raises:
        TypeError: If `family` is not a family, or has an untraceable simulator under a JAX transformation.
        ValueError: If an argument is out of range, the family or `nu` exceeds a size limit, or the worst
            member is not finite.

    Example:
        >>> arms, nu = pk.families.Points([0, 1, 2]), pk.Measure([0, 1, 2], [6, 3, 1])
        >>> worst_case(arms, nu, kernel=pk.kernels.Delta(), eps=0.1, key=jax.random.key(0)).rho.points
        array([[2.]])
    """
    parts = as_family_parts(family)
    eps_array = as_positive(eps, "eps", max_ndim=1)
    nu = as_probability(nu, "nu", get_column_names(*parts))
    check_column_order(nu, parts, "nu")
    families = tuple(map(as_builtin_family, parts))
    level = as_confidence_level(level)
    sampled_count = sum(family._is_sampled for family in families)
    options = SearchOptions(
        solver=as_solver(solver),
        optimizer=None if optimizer is None else as_optimizer(optimizer),
        start_count=None if starts is None else as_positive_int(starts, "starts"),
        iteration_count=None if iterations is None else as_positive_int(iterations, "iterations"),
        failure_probability=np.float64((1 - level) / max(sampled_count, 1)),
    )
    merged_nu = nu if is_traced(nu) else merge_duplicate_points(nu)[0]
    sorted_steps = validate_family_steps(steps, families)
    problem = build_search_problem(
        families, kernel, "nu", merged_nu.points, sorted_steps, together=solver is not None
    )
    key_data = jax.random.key_data(as_key(key))
    is_padded = any(isinstance(part, PaddedMDP) for part in parts)
    problem = pad_search_problem(
        problem, pad_states=not (is_padded or is_traced(problem, nu, eps_array, key_data))
    )
    weights = pad_with_zeros(merged_nu.weights, len(problem.nu.points))

    arguments = problem, weights, eps_array.reshape(-1), key_data
    show_progress = progress and not is_traced(arguments)
    level = level if sampled_count else 1
    if any(map(is_environment_family, families)):
        check_concrete("with an environment, nu, kernel, eps and key", arguments)
        if eps_array.ndim:
            raise ValueError(f"eps must be a scalar for Policies of an environment; got {eps_array.tolist()}")
        results, step_count = _search_with_environments(families, nu, *arguments, options, progress)
        result = _build_worst_case(families, results, nu, problem, eps_array, level, np.array(True))
        return result._replace(environment_steps=step_count)
    with open_progress_callback("searching", len(parts) * eps_array.size, show_progress) as report_progress:
        results, worst_case_rounding = _search_parts(
            *stop_gradient_if_traced(arguments), options._replace(report_progress=report_progress)
        )

    worst_cases = [
        _build_worst_case(families, take_rows(results, i), nu, problem, eps_value, level, worst_case_rounding)
        for i, eps_value in enumerate(eps_array.reshape(-1))
    ]
    return WorstCase.stack_results(worst_cases) if eps_array.ndim else worst_cases[0]
