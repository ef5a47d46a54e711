"""The largest response over the steps of one policy, and the state-action pairs that cause it."""

import dataclasses
from typing import Any, cast

import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from pkjax._src.core.dataframes import check_column_names, get_column_names
from pkjax._src.core.precision import jit_highest_precision, run_in_float64
from pkjax._src.core.rows import (
    find_first_match,
    find_unique_rows,
    get_bucket_size,
    pad_queries,
    pad_with_copies,
    pad_with_zeros,
)
from pkjax._src.core.validation import make_numpy_rng
from pkjax._src.domains import Box
from pkjax._src.dynamics.fit_dynamics import fit_dynamics
from pkjax._src.kernels.base import Kernel, describe_assumed_peak
from pkjax._src.kernels.binding import bind_and_check_kernel
from pkjax._src.kernels.gram import compute_max_point_norm
from pkjax._src.learning.default_kernels import build_default_log_kernel
from pkjax._src.learning.q_function import GreedyPolicy
from pkjax._src.learning.query_design import build_default_mdp_kernel
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.actor import Actor
from pkjax._src.mdp.conversion import get_action_dim
from pkjax._src.mdp.environment import BoundedEnvironment, stack_pairs
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.oracle import Oracle
from pkjax._src.mdp.policies import NetworkPolicy, TablePolicy
from pkjax._src.mdp.simulator import Simulator
from pkjax._src.measures import Measure, merge_duplicate_points
from pkjax._src.offline.coverage_problem import (
    CoverageProblem,
    build_log_measure,
    resolve_log_horizon,
    select_search_steps,
)
from pkjax._src.offline.coverage_result import Coverage
from pkjax._src.offline.empirical_mdp import estimate_empirical_model, subsample_measure
from pkjax._src.offline.evaluate import _make_actor
from pkjax._src.offline.known_dynamics import sample_pairs
from pkjax._src.offline.log_validation import (
    EXACT_TRANSITIONS_ASSUMPTION,
    DynamicsModel,
    bind_simulator_kernel,
    check_log_actions,
    check_log_against_environment,
    check_log_against_simulator,
    find_log_pair_indices,
)
from pkjax._src.offline.policy_probabilities import ActionProbabilities
from pkjax._src.response.brackets import Response, round_outward
from pkjax._src.response.response import response
from pkjax._src.search.abstract_family import map_members
from pkjax._src.search.batched_response import EmbeddedMDP, MDPLayout
from pkjax._src.search.families import Listed, MemberSearch
from pkjax._src.search.policy_search import compute_bernstein_bound
from pkjax._src.search.search_problem import SearchProblem, build_search_problem, pad_search_problem
from pkjax._src.solvers.ridge_solvers import Spectral

# In a simulator, the steps are compared on this many episodes, under a subsample of the log of this size.
_MAX_SEARCH_EPISODES = 256
_MAX_SEARCH_POINTS = 512
_LEVEL = 0.95
# The minimum number of observations at which a policy is tested for actions that the log lacks.
_PROBE_COUNT = 1024
# A log's box of actions may be inferred, so a fitted simulator accepts actions this far outside it.
_ACTION_MARGIN_RATIO = 1e6
# Up to this many points an eigendecomposition is fast, and compiles in half the time.
_MAX_SPECTRAL_POINTS = 512
# `next_samples` ignores the steps that an episode reaches with a smaller probability.
_MIN_STEP_MASS = 1e-12


@run_in_float64
@jit_highest_precision
def _bound_padded_responses(
    problem: SearchProblem, weights: Array, eps: Array, occupancy: Float[Array, "S A H"] | None
) -> tuple[Array, Array]:
    support = problem.build_support()
    bound_response = support.factorize(weights, eps).bound_response
    (part,) = problem.parts
    if isinstance(part, MemberSearch):
        return map_members(bound_response, problem.kernel, support, part.members)
    assert isinstance(part, MDPLayout) and occupancy is not None
    return bound_response(
        EmbeddedMDP.from_layout(part, problem.kernel, support).compute_embeddings(occupancy)
    )


def _bound_step_responses(
    family: FiniteMDP | Listed,
    nu: Measure,
    kernel: Kernel,
    eps: np.float64,
    occupancy: Float[np.ndarray, "H S A"] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return lower and upper bounds for each listed measure, or for each step of an MDP's `occupancy`."""
    nu = merge_duplicate_points(nu)[0]
    problem = pad_search_problem(build_search_problem((family,), kernel, "transitions", nu.points))
    if occupancy is not None and (dynamics := problem.parts[0].get_dynamics()) is not None:
        occupancy = pad_with_zeros(np.moveaxis(occupancy, 0, -1), dynamics.shape[0])
    weights = pad_with_zeros(nu.weights, len(problem.nu.points))
    lower, upper = _bound_padded_responses(problem, weights, eps, occupancy)
    return np.asarray(lower), np.asarray(upper)


def _compute_response(rho: Measure, nu: Measure, kernel: Kernel, eps: np.float64, rtol: float) -> Response:
    solver = Spectral() if len(nu.points) <= _MAX_SPECTRAL_POINTS else None
    return response(rho, nu, kernel=kernel, eps=eps, solver=solver, rtol=rtol, throw=False)


def _compute_shares(rho: Measure, result: Response) -> Float[np.ndarray, " n"]:
    """Return each point's fraction of the witness's mean under `rho`. Negligible or negative ones are 0."""
    contributions = np.asarray(rho.weights) * result.witness.evaluate_float64(rho.points)
    contributions = np.where(contributions > 1e-9 * contributions.max(), contributions, 0)
    return contributions / (contributions.sum() or 1)


def _tabulate_actor(
    actor: Actor, horizon: int, states: Shaped[np.ndarray, "S d"], action_count: int
) -> tuple[Float[np.ndarray, "H S A"], tuple[str, ...]]:
    """Return the action probabilities at `states`, and an assumption if they are estimates."""
    table, sample_count = ActionProbabilities.tabulate(actor, states, horizon, action_count + 1)
    if table[..., -1].any():
        raise ValueError(f"the policy's actions must be integers from 0 to {action_count - 1}")
    assumption = f"the policy's probabilities are its frequencies in {sample_count:,} samples"
    table = np.broadcast_to(table[..., :-1], (horizon, len(states), action_count))
    return table, (assumption,) if np.isfinite(sample_count) else ()


def _cover_in_finite_mdp(
    table: Float[np.ndarray, "*H S A"],
    mdp: FiniteMDP,
    pair_counts: Int[np.ndarray, " S*A"],
    kernel: Any,
    eps: np.float64,
    source: str,
    assumptions: tuple[str, ...],
) -> Coverage:
    kernel = bind_and_check_kernel(kernel, model=mdp.points)
    nu = Measure(mdp.points, pair_counts)
    table = np.array(mdp.tabulate_policy(table))
    occupancy = np.asarray(mdp.compute_float64_occupancy(table))
    weights = occupancy.reshape(mdp.horizon, -1)
    masses = weights.sum(1)
    lowers, uppers = np.where(masses > 0, _bound_step_responses(mdp, nu, kernel, eps, occupancy), 0)
    step = int(lowers.argmax())
    lower, upper = round_outward(lowers[step], uppers.max())
    rho = mdp.measure(occupancy[step], normalize=False)
    result = _compute_response(rho, nu, kernel, eps, 2e-5)

    shares = _compute_shares(rho, result)
    expected_visits = weights.sum(0)
    is_unlogged = (expected_visits > 0) & (pair_counts == 0)
    # An estimated model ends the episode at an unlogged pair, so the response omits all that follows it.
    order = np.lexsort((-expected_visits, -shares, ~(is_unlogged & (source == "log alone"))))
    order = order[(shares[order] > 0) | is_unlogged[order]]
    indices, actions = np.divmod(order, mdp.shape[1])

    support = np.flatnonzero(expected_visits)
    points = np.asarray(mdp.points)[support]
    steps = sorted({step, *(select_search_steps(mdp.horizon) or range(mdp.horizon))})
    distributions = tuple(
        Measure(points, weights[h, support], normalize=False) for h in steps if masses[h] > _MIN_STEP_MASS
    )
    return Coverage(
        value=np.float64(np.clip(result.value if result.converged else lower, lower, upper)),
        lower=np.float64(lower),
        upper=np.float64(upper),
        level=np.float64(1),
        eps=eps,
        source=source,
        assumptions=assumptions,
        policy=TablePolicy(table, mdp.features),
        step=step,
        rho=rho,
        witness=result.witness,
        states=np.asarray(mdp.features)[indices],
        actions=actions,
        shares=shares[order],
        indices=indices,
        visits=pair_counts[order],
        _problem=CoverageProblem(
            family=mdp,
            nu=nu,
            kernel=kernel,
            steps=None,
            row_count=int(pair_counts.sum()),
            distributions=distributions,
        ),
        _key=np.zeros(2, np.uint32),
    )


def _cover_in_simulator(
    policy: Any,
    log: Transitions,
    simulator: Simulator | BoundedEnvironment,
    kernel: Any,
    eps: np.float64,
    key: Array,
    episode_count: int,
    source: str = "simulator",
    assumptions: tuple[str, ...] = (),
) -> Coverage:
    """Select the step and the witness on half of the episodes, and bound the witness's mean on the others."""
    actor = _make_actor(policy, log, cast(Simulator, simulator), key)
    actor.check_horizon(simulator.horizon)
    full_measure = build_log_measure(log)
    half_count = max(episode_count // 2, 2)
    if isinstance(simulator, BoundedEnvironment):
        check_log_against_environment(log, simulator)
        # An invalid kernel is refused before the first step.
        bind_simulator_kernel(kernel, log, simulator.actions, full_measure.points, full_measure.points[:1])
        rng = make_numpy_rng(key).spawn(1)[0]
        pairs, lengths = stack_pairs(simulator.sample_episodes(actor, 2 * half_count, simulator.horizon, rng))
    else:
        check_log_against_simulator(log, simulator)
        pairs, lengths, _ = sample_pairs(actor, Oracle(simulator, key), 2 * half_count)
    is_running = np.arange(len(pairs))[:, None] < lengths
    # The kernel may be undefined at the zeros that follow an episode's end.
    pairs = np.where(is_running[..., None], pairs, pairs[0])
    space = simulator.actions
    if source == "log alone" and isinstance(space, Box):
        actions = pairs[is_running][:, -space.dim :]
        box = cast(Box, log.action_space)
        space = Box(np.minimum(box.low, actions.min(0)), np.maximum(box.high, actions.max(0)))
    kernel = bind_simulator_kernel(kernel, log, space, full_measure.points, pairs[0])

    def build_distribution(step: int, count: int) -> Measure:
        return Measure(pairs[step, :count], is_running[step, :count] / count, normalize=False)

    search_count = min(half_count, _MAX_SEARCH_EPISODES)
    step_count = int(lengths[:search_count].max())
    steps = np.array(select_search_steps(step_count) or range(step_count))
    distributions = tuple(build_distribution(step, search_count) for step in steps)
    nu = subsample_measure(full_measure, _MAX_SEARCH_POINTS, has_discrete_actions=not isinstance(space, Box))
    # With coarse buckets, policies whose episodes differ in length share compiled code.
    indices = pad_with_copies(np.arange(len(steps)), get_bucket_size(len(steps)))
    lowers, _ = _bound_step_responses(Listed(distributions[index] for index in indices), nu, kernel, eps)
    step = int(steps[lowers[: len(steps)].argmax()])
    rho = build_distribution(step, half_count)
    result = _compute_response(rho, full_measure, kernel, eps, 1e-2)

    max_norm = np.float64(compute_max_point_norm(kernel, *pad_queries(pairs[is_running]))) * (1 + 1e-9)
    holdout_values = result.witness.evaluate_float64(pairs[step, half_count:]) * is_running[step, half_count:]
    lower = np.float64(compute_bernstein_bound(holdout_values, max_norm, 1 - _LEVEL))
    points, point_indices = find_unique_rows(np.asarray(rho.points))
    shares = np.bincount(point_indices, _compute_shares(rho, result))
    order = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
    states, actions = np.split(points[order], [-get_action_dim(space)], axis=1)
    log_rows = find_first_match(points[order].astype(np.float32), full_measure.points.astype(np.float32))

    assumptions += (
        f"the policy's distributions are sampled in {2 * half_count:,} episodes, so upper is trivial",
        describe_assumed_peak(max_norm**2),
    )
    if len(steps) < step_count:
        assumptions += (f"only {len(steps)} of the {step_count} steps are searched",)
    if nu is not full_measure:
        assumptions += (f"the search used a summary of the log, in {len(nu.points):,} points",)
    return Coverage(
        value=np.float64(np.clip(result.value if result.converged else result.lower, lower, max_norm)),
        lower=lower,
        upper=max_norm,
        level=np.float64(_LEVEL),
        eps=eps,
        source=source,
        assumptions=assumptions,
        policy=policy if type(policy) in (TablePolicy, NetworkPolicy, GreedyPolicy) else None,
        step=step,
        rho=rho,
        witness=result.witness,
        states=states,
        actions=actions if isinstance(space, Box) else actions[:, 0].astype(int),
        shares=shares[order],
        indices=None,
        visits=np.where(log_rows >= 0, full_measure.weights[log_rows] * len(log), 0).round().astype(int),
        _problem=CoverageProblem(
            family=None, nu=nu, kernel=kernel, steps=None, row_count=len(log), distributions=distributions
        ),
        _key=np.zeros(2, np.uint32),
    )


def _extend_log_actions(actor: Actor, log: Transitions, horizon: int) -> Transitions:
    """Extend a discrete action space, which the log may have inferred, to include the policy's actions."""
    if isinstance(actor.space, Box):
        return log
    if actor.table is not None:
        check_log_actions(log, action_count := actor.table.shape[-1])
        return log._replace(action_space=action_count, actions=log.actions.reshape(-1).astype(np.int32))
    probes = find_unique_rows(np.vstack([log.observations, log.next_observations[~log.terminated]]))[0]
    # Every recurring state is a probe. Few states are repeated, for a policy that samples its actions.
    probe_count = max(len(probes), _PROBE_COUNT) if _has_recurring_states(log) else _PROBE_COUNT
    probes = probes[np.arange(probe_count) * len(probes) // probe_count]
    steps = range(1 if actor.is_stationary else horizon)
    max_action = max(actor.sample_actions(step, probes).max() for step in steps)
    return log._replace(action_space=max(cast(int, log.action_space), int(max_action) + 1))


def _has_recurring_states(log: Transitions) -> bool:
    return log.is_tabular or log.states is not None


def _cover_from_log(
    policy: Any,
    log: Transitions,
    horizon: int | None,
    kernel: Any,
    eps: np.float64,
    key: Array,
    episodes: int,
) -> Coverage:
    actor = _make_actor(policy, log, None, key)
    horizon = resolve_log_horizon(log, actor.horizon if horizon is None else horizon)
    actor.check_horizon(horizon)
    log = _extend_log_actions(actor, log, horizon)
    assumptions: tuple[str, ...] = ()
    if log.starts is None or not log.starts.any():
        assumptions = ("episodes start at any logged state, since the log doesn't say where",)

    is_discrete = _has_recurring_states(log) and isinstance(log.action_space, int)
    if not (is_discrete and (model := estimate_empirical_model(log, horizon)).is_exact):
        simulator = fit_dynamics(log, key=key).make_simulator(horizon)
        if isinstance(box := log.action_space, Box):
            margin = _ACTION_MARGIN_RATIO * (abs(box.low) + abs(box.high) + 1)
            simulator = dataclasses.replace(simulator, actions=Box(box.low - margin, box.high + margin))
        assumptions += ("the dynamics are a model fitted to the log",)
        return _cover_in_simulator(
            policy, log, simulator, kernel, eps, key, episodes, "log alone", assumptions
        )

    mdp = model.mdp
    states = np.asarray(mdp.features, None if log.states is None else int)
    table, table_assumptions = _tabulate_actor(actor, horizon, states, mdp.shape[1])
    assumptions += (
        *table_assumptions,
        f"the dynamics are the log's moves between {len(states):,} states",
        "an episode ends at a pair that the log never tries, so states beyond those are not searched",
    )
    kernel = build_default_log_kernel(log) if kernel is None else kernel
    return _cover_in_finite_mdp(table, mdp, model.pair_counts.ravel(), kernel, eps, "log alone", assumptions)


def compute_policy_coverage(
    policy: Any,
    log: Transitions,
    model: DynamicsModel | BoundedEnvironment,
    horizon: int | None,
    kernel: Any,
    eps: np.float64,
    key: Array,
    episodes: int,
) -> Coverage:
    """Compute `coverage(policy=)` on validated arguments. A `model` already has the requested horizon."""
    check_column_names(log, get_column_names(policy), "transitions")
    if model is None:
        return _cover_from_log(policy, log, horizon, kernel, eps, key, episodes)
    if isinstance(model, BoundedEnvironment):
        result = _cover_in_simulator(policy, log, model, kernel, eps, key, episodes, "environment")
        return result._replace(environment_steps=model.step_count)
    if isinstance(model, Simulator):
        return _cover_in_simulator(policy, log, model, kernel, eps, key, episodes)
    pair_counts = np.bincount(find_log_pair_indices(log, model), minlength=len(model.points))
    actor = _make_actor(policy, log, model, key)
    table, assumptions = actor.tabulate_probabilities(model.horizon), cast(tuple[str, ...], ())
    if table is None:
        states = np.arange(model.shape[0])[:, None]
        table, assumptions = _tabulate_actor(actor, model.horizon, states, model.shape[1])
    kernel = build_default_mdp_kernel(model) if kernel is None else kernel
    assumptions = (EXACT_TRANSITIONS_ASSUMPTION, *assumptions)
    return _cover_in_finite_mdp(
        np.asarray(table), model, pair_counts, kernel, eps, "known dynamics", assumptions
    )
