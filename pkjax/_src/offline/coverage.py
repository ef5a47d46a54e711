"""Find the policy with the largest response under a log, and queries that reduce it."""

from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from pkjax._src.core.precision import run_in_float64
from pkjax._src.core.pytree import take_rows
from pkjax._src.core.rows import find_unique_rows, pad_queries, pad_with_copies, pad_with_zeros
from pkjax._src.core.validation import (
    AnyArray,
    as_key,
    as_positive,
    as_positive_int,
    check_concrete,
    make_numpy_rng,
)
from pkjax._src.domains import Box
from pkjax._src.kernels.base import describe_assumed_peak
from pkjax._src.kernels.binding import bind_and_check_kernel
from pkjax._src.kernels.gram import Expansion, compute_max_point_norm
from pkjax._src.kernels.lengthscales import compute_std_lengthscale
from pkjax._src.kernels.tiles import multiply_gram
from pkjax._src.learning.default_kernels import (
    build_default_log_kernel,
)
from pkjax._src.learning.query_design import build_default_mdp_kernel
from pkjax._src.logs.transitions import Transitions, validate_log
from pkjax._src.mdp.actor import TransitionBatch, is_table
from pkjax._src.mdp.conversion import get_action_dim
from pkjax._src.mdp.environment import BoundedEnvironment
from pkjax._src.mdp.environment_loading import is_environment
from pkjax._src.mdp.finite_mdp import FiniteMDP, PaddedMDP
from pkjax._src.mdp.host_interpreter import jit_with_host_calls
from pkjax._src.mdp.planning import get_padded_state_count
from pkjax._src.mdp.policies import NetworkPolicy, TablePolicy
from pkjax._src.measures import Measure, make_uniform_weights
from pkjax._src.offline.coverage_problem import (
    CoverageProblem,
    build_log_measure,
    resolve_log_horizon,
    select_search_steps,
)
from pkjax._src.offline.coverage_result import Coverage
from pkjax._src.offline.empirical_mdp import (
    IndexedActionKernel,
    estimate_empirical_model,
    pad_cells,
    subsample_measure,
)
from pkjax._src.offline.log_validation import (
    EXACT_TRANSITIONS_ASSUMPTION,
    bind_simulator_kernel,
    check_log_against_environment,
    check_log_against_simulator,
    find_log_pair_indices,
    validate_model,
)
from pkjax._src.offline.policy_coverage import compute_policy_coverage
from pkjax._src.response.response import response
from pkjax._src.search.abstract_family import SearchOptions
from pkjax._src.search.environment_search import search_environment
from pkjax._src.search.policy_search import Policies, PolicySearch
from pkjax._src.search.search_problem import build_search_problem, pad_search_problem
from pkjax._src.search.worst_case import WorstCase, worst_case

# The search subsamples the log to this many points: with a simulator, and per action with an estimated model.
_MAX_SIMULATOR_SEARCH_POINTS = 1000
_MAX_LOG_SEARCH_POINTS = 2000
_VALIDATION_EPISODES = 4096
# The search in an environment adds at most this many of the log's rows to its model.
_MAX_MODEL_LOG_ROWS = 20_000
_LEVEL = 0.95
# A given policy runs this many episodes: in an environment fewer, down to a minimum, to limit its steps.
_DEFAULT_EPISODES, _MIN_ENVIRONMENT_EPISODES, _ENVIRONMENT_STEPS = 1024, 256, 50_000


class _CoverageSetup(NamedTuple):
    """A search problem, and what is needed to map its solution back to the log."""

    problem: CoverageProblem
    source: str
    assumptions: tuple[str, ...]
    # The number of rows of the log in each state of a finite model.
    visit_counts: Int[np.ndarray, " S"] | None = None
    # The measure of the whole log, if `problem.nu` is a subsample or has action indices.
    full_measure: Measure | None = None
    is_subsampled: bool = False
    # `problem.family` with padding states, if its size depends on the log's.
    padded_model: PaddedMDP | None = None
    # For a model estimated from the log, the `TablePolicy` fields that map it back to the environment.
    scales: Float[AnyArray, " d"] | None = None
    action_grid: Float[np.ndarray, "A k"] | None = None


class _LogResponse(NamedTuple):
    """The worst case with respect to the whole log, in its action space."""

    rho: Measure
    witness: Expansion
    value: Float[AnyArray, ""]
    lower: Float[AnyArray, ""]
    upper: Float[AnyArray, ""]
    assumed_max_diagonal: Float[AnyArray, ""] | float


def _build_finite_mdp_setup(log: Transitions, mdp: FiniteMDP, kernel: Any) -> _CoverageSetup:
    counts = np.bincount(find_log_pair_indices(log, mdp), minlength=len(mdp.points))
    kernel = bind_and_check_kernel(
        build_default_mdp_kernel(mdp) if kernel is None else kernel, model=mdp.points
    )
    nu = Measure(mdp.points, counts)
    return _CoverageSetup(
        problem=CoverageProblem(family=mdp, nu=nu, kernel=kernel, steps=None, row_count=len(log)),
        source="known dynamics",
        assumptions=(EXACT_TRANSITIONS_ASSUMPTION,),
        visit_counts=counts.reshape(mdp.shape).sum(1),
    )


def _build_sampled_setup(log: Transitions, family: Policies, kernel: Any, source: str) -> _CoverageSetup:
    full_measure = build_log_measure(log)
    space = family.env.space
    kernel = bind_simulator_kernel(kernel, log, space, full_measure.points, np.empty((0, family.point_dim)))
    nu = subsample_measure(
        full_measure, _MAX_SIMULATOR_SEARCH_POINTS, has_discrete_actions=not isinstance(space, Box)
    )
    return _CoverageSetup(
        problem=CoverageProblem(family=family, nu=nu, kernel=kernel, steps=None, row_count=len(log)),
        source=source,
        assumptions=(
            f"the search over the {source}'s policies is local, so upper is only the trivial bound",
        ),
        full_measure=None if nu is full_measure else full_measure,
        is_subsampled=nu is not full_measure,
    )


def _build_model_free_setup(log: Transitions, horizon: int | None, kernel: Any) -> _CoverageSetup:
    horizon = resolve_log_horizon(log, horizon)
    nu = full_measure = build_log_measure(log)
    mdp, pair_counts, action_grid, is_exact = estimate_empirical_model(log, horizon)
    kernel = bind_and_check_kernel(
        build_default_log_kernel(log) if kernel is None else kernel, transitions=nu.points
    )
    is_discrete = action_grid is None
    if not (is_exact and is_discrete):
        has_action_blocks = is_discrete and kernel.separating(nu.points.shape[1])[-1]
        point_count = _MAX_LOG_SEARCH_POINTS * (min(mdp.shape[1], 4) if has_action_blocks else 1)
        nu = subsample_measure(nu, point_count, has_discrete_actions=is_discrete)
    is_subsampled = nu is not full_measure
    if action_grid is not None:
        # The kernel's action table holds the model's actions, followed by the action of each point of nu.
        action_dim = get_action_dim(log.action_space)
        kernel = IndexedActionKernel(
            kernel, np.vstack([action_grid, *pad_queries(nu.points[:, -action_dim:])])
        )
        action_indices = len(action_grid) + np.arange(len(nu.points))
        nu = nu._replace(points=np.c_[nu.points[:, :-action_dim], action_indices].astype(nu.points.dtype))
    assumptions = [
        f"the dynamics are the log's moves between {mdp.shape[0]:,} {'states' if is_exact else 'cells'}",
        "an episode ends at a pair that the log never tries, so states beyond those are not searched",
    ]
    if (steps := select_search_steps(horizon)) is not None:
        assumptions.append(f"only {len(steps)} of the {horizon} steps are searched, so upper is trivial")
    if log.starts is None or not log.starts.any():
        assumptions.append("episodes start at any logged state, since the log doesn't say where")
    return _CoverageSetup(
        problem=CoverageProblem(family=mdp, nu=nu, kernel=kernel, steps=steps, row_count=len(log)),
        source="log alone",
        assumptions=tuple(assumptions),
        visit_counts=pair_counts.sum(1),
        full_measure=None if nu is full_measure else full_measure,
        is_subsampled=is_subsampled,
        padded_model=None if is_exact else PaddedMDP._create_unchecked(**vars(pad_cells(mdp, len(log)))),
        scales=compute_std_lengthscale(log.observations.astype(np.float64), make_uniform_weights(len(log))),
        action_grid=action_grid,
    )


def _search_worst_case(setup: _CoverageSetup, eps: np.float64, key: Array, progress: bool) -> WorstCase:
    """Run `worst_case`. For an estimated model, remove its padding and map the policy to the environment."""
    problem = setup.problem
    family = setup.padded_model or problem.family
    assert family is not None
    worst = worst_case(
        family, problem.nu, kernel=problem.kernel, eps=eps, key=key, steps=problem.steps, progress=progress
    )
    if setup.scales is None:
        return worst
    mdp, policy = problem.family, worst.policy
    assert isinstance(mdp, FiniteMDP) and isinstance(policy, TablePolicy)
    if setup.padded_model is not None:
        policy = TablePolicy(policy.table[:, : mdp.shape[0]], mdp.features)
        worst = worst._replace(rho=take_rows(worst.rho, slice(len(mdp.points))))
    return worst._replace(policy=policy._replace(scales=setup.scales, actions=setup.action_grid))


@run_in_float64
@jit_with_host_calls
def _compute_holdout_bound(
    search: PolicySearch,
    witness: Expansion,
    policy: NetworkPolicy,
    failure_probability: Array,
    key_data: Array,
) -> tuple[Array, Array]:
    """Return a lower confidence limit on the witness's mean in new episodes, and the assumed max k(z, z)."""

    def evaluate_witness(x: Array) -> Array:
        return multiply_gram(witness.kernel, x, witness.points, witness.coefficients[None])[0]  # type: ignore[arg-type, index]

    key = jax.random.wrap_key_data(key_data)
    return search.bound_policy_mean(
        witness.kernel, evaluate_witness, policy, _VALIDATION_EPISODES, failure_probability, key
    )


def _compute_full_log_response(setup: _CoverageSetup, worst: WorstCase, key: Array) -> _LogResponse:
    problem, family = setup.problem, setup.problem.family
    upper = worst.upper
    if isinstance(family, FiniteMDP) and (setup.is_subsampled or problem.steps):
        upper = compute_max_point_norm(problem.kernel, (setup.padded_model or family).points) * (1 + 1e-9)
    if setup.full_measure is None:
        return _LogResponse(
            rho=worst.rho,
            witness=worst.witness,
            value=worst.value,
            lower=worst.lower,
            upper=upper,
            assumed_max_diagonal=worst.assumed_peak,
        )
    rho = worst.rho._replace(points=problem.decode_actions(worst.rho.points))
    result = response(
        rho, setup.full_measure, kernel=problem.base_kernel, eps=worst.eps, rtol=1e-2, throw=False
    )
    lower = result.lower
    max_diagonal: Array | float = np.inf
    if isinstance(family, Policies):
        search = PolicySearch(family, tuple(range(family.horizon)))
        lower, max_diagonal = _compute_holdout_bound(
            search, result.witness, worst.policy, 1 - worst.level, jax.random.key_data(key)
        )
    return _LogResponse(
        rho=rho,
        witness=result.witness,
        value=np.minimum(result.value if result.converged else result.lower, upper),
        lower=lower,
        upper=upper,
        assumed_max_diagonal=max_diagonal,
    )


def _compute_state_contributions(
    setup: _CoverageSetup, rho: Measure, witness: Expansion
) -> tuple[Float[np.ndarray, "S d"], Float[np.ndarray, " S"]]:
    """Return the states, and each one's term in the response, which is the mean of `witness` under `rho`."""
    family = setup.problem.family
    points = rho.points
    if isinstance(family, FiniteMDP) and setup.padded_model is None:
        # Pad by the state count's bucket, whose boundaries differ from those of the witness's query buckets.
        points = pad_with_copies(points, get_padded_state_count(*family.shape) * family.shape[1])
    contributions = np.asarray(rho.weights) * witness.evaluate_float64(points)[: len(rho.points)]
    if isinstance(family, FiniteMDP):
        return np.asarray(family.features), contributions.reshape(family.shape).sum(1)
    assert family is not None
    states, state_indices = find_unique_rows(np.asarray(rho.points)[:, : family.env.feature_count])
    return states, np.bincount(state_indices, contributions)


def _build_coverage(
    setup: _CoverageSetup,
    result: _LogResponse,
    policy: Any,
    step: Any,
    level: Any,
    eps: np.float64,
    key: Array,
) -> Coverage:
    states, contributions = _compute_state_contributions(setup, result.rho, result.witness)
    significant_count = np.count_nonzero(contributions > 1e-9 * contributions.max())
    order = np.argsort(-contributions, kind="stable")[:significant_count]
    assumptions = list(setup.assumptions)
    if setup.is_subsampled:
        assumptions.append(
            f"the search used a summary of the log, in {len(setup.problem.nu.points):,} points"
        )
    if np.isfinite(result.assumed_max_diagonal):
        assumptions.append(describe_assumed_peak(result.assumed_max_diagonal))
    return Coverage(
        value=np.float64(result.value),
        lower=np.float64(result.lower),
        upper=np.float64(result.upper),
        level=level,
        eps=eps,
        source=setup.source,
        assumptions=tuple(assumptions),
        policy=policy,
        step=int(np.asarray(step)),
        rho=result.rho,
        witness=result.witness,
        states=states[order],
        shares=contributions[order] / contributions[order].sum(),
        indices=None if setup.visit_counts is None else order,
        visits=None if setup.visit_counts is None else setup.visit_counts[order],
        _problem=setup.problem,
        _key=np.asarray(jax.random.key_data(key)),
    )


def _cover_in_environment(
    log: Transitions,
    env: BoundedEnvironment,
    kernel: Any,
    eps: np.float64,
    key: Array,
    search_steps: int | None,
    progress: bool,
) -> Coverage:
    """Search with a model that starts from the log's rows. The result keeps samples, not the environment."""
    check_log_against_environment(log, env)
    setup = _build_sampled_setup(log, Policies(env, search_steps=search_steps), kernel, "environment")
    problem = setup.problem
    search = pad_search_problem(
        build_search_problem(
            (cast(Policies, problem.family),), problem.kernel, "transitions", problem.nu.points
        )
    )
    weights = pad_with_zeros(problem.nu.weights, len(search.nu.points))
    rows = log.drop_censored()
    # Only the environment's own resets give the model's initial distribution.
    labels = np.full(len(rows), -1)
    columns = (
        rows.observations,
        rows.actions.reshape(len(rows), get_action_dim(env.actions)),
        rows.rewards,
        rows.next_observations,
        rows.terminated,
    )
    batch = TransitionBatch._make(map(np.asarray, (*columns, labels, labels)))
    batch = take_rows(batch, slice(None, None, len(rows) // _MAX_MODEL_LOG_ROWS + 1))
    found = search_environment(search, weights, eps, SearchOptions(), make_numpy_rng(key), progress, batch)
    bounds, solution = found.bound_response(problem.kernel, setup.full_measure or problem.nu, eps, 1 - _LEVEL)
    result = _LogResponse(
        rho=found.rho,
        witness=solution.witness,
        value=np.clip(solution.value if solution.converged else solution.lower, bounds.lower, bounds.upper),
        lower=bounds.lower,
        upper=bounds.upper,
        assumed_max_diagonal=bounds.assumed_max_diagonal,
    )
    return _build_coverage(setup, result, found.policy, found.step, np.float64(_LEVEL), eps, key)._replace(
        _problem=problem._replace(family=None, distributions=(found.rho, *found.candidates)),
        _cell_model=found.model,
        environment_steps=found.step_count,
    )


def coverage(
    transitions: Transitions,
    model: Any = None,
    *,
    policy: Any = None,
    key: Array | None = None,
    horizon: int | None = None,
    kernel: Any = None,
    eps: float | None = None,
    episodes: int | None = None,
    search_steps: int | None = None,
    progress: bool = False,
) -> Coverage:
    """Find the policy and the step that a log covers worst, or how well it covers a given policy.

    This is `worst_case` with the log's state-action pairs as `nu`. With `policy`, the family is that policy's
    distributions at each step.

    Args:
        transitions: The log.
        model: A `FiniteMDP`, whose policies are searched, or a `Simulator`, in which network policies are.
            Or a gymnasium environment or id, single or vectorized, whose `reset` and `step` are called.
            By default a finite MDP is estimated from the log.
        policy: A table of probabilities `[S, A]` or `[H, S, A]`, an object with
            `.act(step, observations, key)`, or a function of the observations. By default all are searched.
        key: The random key. The default has seed 0.
        horizon: The number of steps H. The default is the model's, or else the policy's, or else the log's
            longest episode. The policy's horizon precedes an environment's time limit.
        kernel: A kernel on observations followed by actions. By default it is scaled to the data.
        eps: The perturbation scale. The default is `len(transitions) ** -0.5`.
        episodes: The number of episodes of `policy` to run. The default is 1,024. In an environment it is
            at most `50_000 / horizon`, but at least 256.
        search_steps: The budget of the search in an environment, as in `Policies`.
        progress: Whether to show progress bars for the search over policies.

    Returns:
        Bounds on the largest response, with the policy and the states or pairs that cause it.

    Raises:
        TypeError: If an argument is traced or has an unsupported type, or no horizon is known.
        ValueError: If the log does not match the model or the policy, or has too many pairs or states.

    Example:
        >>> log = pk.Transitions([0] * 100, [0] * 96 + [1] * 4, [0] * 100, [0] * 100, [True] * 100)
        >>> result = coverage(log, horizon=1)
        >>> round(float(result.value), 4), result.next_samples(2).tolist()
        (0.5, [[0.0, 1.0], [0.0, 1.0]])
        >>> result = coverage(log, policy=[[0.5, 0.5]], horizon=1)
        >>> result.actions.tolist(), result.visits.tolist(), result.shares.round(2).tolist()
        ([1, 0], [4, 96], [0.96, 0.04])
    """
    check_concrete("policy, kernel, eps and key", policy, kernel, eps, key)
    log = validate_log(transitions)
    if is_environment(model):
        policy_horizon = getattr(
            policy, "horizon", len(policy) if is_table(policy) and np.ndim(policy) == 3 else None
        )
        model = BoundedEnvironment(
            model, policy_horizon if horizon is None else horizon, log.max_episode_length
        )
        if episodes is None:
            episodes = int(
                np.clip(_ENVIRONMENT_STEPS // model.horizon, _MIN_ENVIRONMENT_EPISODES, _DEFAULT_EPISODES)
            )
    else:
        model = validate_model(model, horizon)
    key = jax.random.key(0) if key is None else as_key(key)
    episodes = _DEFAULT_EPISODES if episodes is None else as_positive_int(episodes, "episodes")
    eps = np.float64(len(log) ** -0.5 if eps is None else as_positive(eps, "eps"))
    if policy is not None:
        gaps = compute_policy_coverage(policy, log, model, horizon, kernel, eps, key, episodes)
        return gaps._with_names(log)._replace(_given_policy=policy)
    if isinstance(model, BoundedEnvironment):
        return _cover_in_environment(log, model, kernel, eps, key, search_steps, progress)._with_names(log)
    search_key, holdout_key, selection_key = jax.random.split(key, 3)
    if model is None:
        setup = _build_model_free_setup(log, horizon, kernel)
    elif isinstance(model, FiniteMDP):
        setup = _build_finite_mdp_setup(log, model, kernel)
    else:
        check_log_against_simulator(log, model)
        setup = _build_sampled_setup(log, Policies(model), kernel, "simulator")
    worst = _search_worst_case(setup, eps, search_key, progress)
    result = _compute_full_log_response(setup, worst, holdout_key)

    return _build_coverage(
        setup, result, worst.policy, worst.step, worst.level, eps, selection_key
    )._with_names(log)
