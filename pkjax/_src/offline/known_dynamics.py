"""Estimate a signed sum of policies' returns from logged rewards, given a model of the dynamics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from pkjax._src.core.rows import find_unique_rows
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.binding import bind_and_check_kernel
from pkjax._src.kernels.stationary import StateAction
from pkjax._src.learning.query_design import build_default_mdp_kernel
from pkjax._src.logs.step_dependence import find_step_boundaries
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.actor import Actor, simulate_episodes
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.oracle import Oracle
from pkjax._src.mdp.simulator import Simulator
from pkjax._src.measures import Measure
from pkjax._src.offline.estimate import Estimate, IntervalOptions, estimate_by_balancing
from pkjax._src.offline.log_validation import (
    EXACT_TRANSITIONS_ASSUMPTION,
    bind_simulator_kernel,
    check_log_against_simulator,
    find_log_pair_indices,
)
from pkjax._src.offline.return_limits import compute_return_limits, compute_sum_limits
from pkjax._src.offline.support import find_support

# The number of pairs that represent a policy's occupancy in a simulator.
_MAX_TARGET_POINTS = 8192
# Rows whose pairs don't recur are grouped by the medians of at most this many columns.
_MAX_GROUPING_COLUMNS = 4
# Steps stay pooled if separating them widens the interval and moves it by less than this many half-widths.
_NEGLIGIBLE_CHANGE = 0.1
# The rounding error of an occupancy that is computed from float32 probabilities.
_OCCUPANCY_RTOL = 1e-6
_EXOGENOUS_NOISE_ASSUMPTION = (
    "noise doesn't affect which pairs are logged later; where it does, the interval is approximate"
)
_CONSTANT_REWARD_REASON = (
    "the logged rewards are all equal, which says nothing of the others, so the interval is infinite; "
    "give outcome_range to bound it"
)

# The steps at which the reward function changes.
_Boundaries = Int[np.ndarray, " b"]


class _Problem(NamedTuple):
    """The arguments that a finite MDP and a simulator share."""

    actors: Sequence[tuple[Actor, int]]
    log: Transitions
    # The discount factor to the power of each step.
    discounts: Float[np.ndarray, " H"]
    kernel: Any
    options: IntervalOptions
    has_step_rewards: bool


class _Evaluation(NamedTuple):
    """An estimate, and what determines the returns that are possible."""

    result: Estimate
    boundaries: _Boundaries
    may_terminate: bool
    # Whether the policies may receive a reward that a log of constant rewards does not show.
    has_unlogged_rewards: bool
    # The target's signed weights, if they are not sampled.
    exact_weights: Float[np.ndarray, " t"] | None = None


def has_step_dependent_rewards(model: FiniteMDP | Simulator) -> bool:
    rewards = getattr(getattr(model, "mdp", model), "rewards", None)
    return rewards is not None and rewards.ndim == 3 and bool(np.ptp(rewards, axis=0).any())


def _find_reward_boundaries(
    problem: _Problem, groups: Int[np.ndarray, " N"], rewards: Float[np.ndarray, " N"]
) -> _Boundaries:
    """Return the steps at which the mean of `rewards` within `groups` changes, or the model's does."""
    steps, horizon = problem.log.steps, len(problem.discounts)
    if steps is None:
        if problem.has_step_rewards:
            raise ValueError(
                "the model's rewards vary by step, so the log needs steps= or episodes= in time order"
            )
        return np.zeros(0, int)
    if problem.has_step_rewards:
        return np.arange(1, horizon + 1)
    boundaries = find_step_boundaries(groups, np.asarray(steps), np.asarray(rewards)[:, None])
    # A reward that depends on the step is unknown after the log's last step.
    return np.append(boundaries, steps.max() + 1) if len(boundaries) else boundaries


def _append_step_class(points: Any, steps: Any, boundaries: _Boundaries) -> Float[np.ndarray, "n _"]:
    """Append each step's class as a column, if there is more than one class."""
    if not len(boundaries):
        return np.asarray(points)
    return np.c_[points, np.searchsorted(boundaries, steps, "right").astype(points.dtype)]


def _extend_kernel(kernel: Kernel, boundaries: _Boundaries) -> Kernel:
    """Give each class of steps a separate reward function. The functions share the radius."""
    return StateAction(kernel) if len(boundaries) else kernel


def _evaluate_with_tables(problem: _Problem, mdp: FiniteMDP, tables: Sequence[Any]) -> _Evaluation:
    log = problem.log
    pairs = find_log_pair_indices(log, mdp)
    boundaries = _find_reward_boundaries(problem, pairs, np.asarray(log.rewards))
    first_steps = np.append(0, boundaries[boundaries < mdp.horizon])
    weights, may_terminate = np.zeros((len(first_steps), len(mdp.points))), False
    for table, (_, sign) in zip(tables, problem.actors, strict=True):
        occupancy = np.asarray(mdp.compute_float64_occupancy(table)).reshape(mdp.horizon, -1)
        weights += sign * np.add.reduceat(problem.discounts[:, None] * occupancy, first_steps)
        may_terminate |= bool(occupancy[-1].sum() < 1 - _OCCUPANCY_RTOL)
    steps, target_pairs = first_steps.repeat(len(mdp.points)), np.arange(weights.size) % len(mdp.points)

    def build_sample(pair_rows: np.ndarray) -> tuple[np.ndarray, Measure]:
        points = _append_step_class(pair_rows[target_pairs], steps, boundaries)
        x = _append_step_class(pair_rows[pairs], log.steps, boundaries)
        return x, Measure(points, weights.ravel(), normalize=False)

    # Pairs are compared by index, because an unlogged pair is unsupported whatever its features.
    labels, label_target = build_sample(np.arange(len(mdp.points), dtype=np.float64)[:, None])
    support = find_support(labels, label_target, np.ones(labels.shape[1], bool), np.inf)
    x, target = build_sample(np.asarray(mdp.points))
    kernel = build_default_mdp_kernel(mdp) if problem.kernel is None else problem.kernel
    kernel = bind_and_check_kernel(_extend_kernel(kernel, boundaries), model=target.points)
    result = estimate_by_balancing(kernel, x, log.rewards, target, support, problem.options)[0]
    assumptions = (*result.assumptions, EXACT_TRANSITIONS_ASSUMPTION)
    result = result._replace(method="known dynamics", assumptions=assumptions)
    return _Evaluation(result, boundaries, may_terminate, bool(support.is_unsupported.any()), weights.ravel())


class _OccupancySample(NamedTuple):
    """Weighted pairs from each episode. A function's weighted sum estimates the episode's discounted sum."""

    points: Float[np.ndarray, "episodes m d"]
    steps: Int[np.ndarray, "episodes m"]
    weights: Float[np.ndarray, "episodes m"]
    # All the simulated rewards.
    rewards: Float[np.ndarray, " r"]


def sample_pairs(actor: Actor, oracle: Oracle, episodes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pairs [H, episodes, d + k], the episodes' lengths, and all their rewards."""
    lengths = np.zeros(episodes, int)
    pairs, rewards = [], []
    for batch in simulate_episodes(actor, oracle, episodes, oracle.horizon):
        rows = np.hstack([batch.observations, batch.actions.astype(batch.observations.dtype)])
        pairs.append(np.zeros((episodes, rows.shape[1]), rows.dtype))
        pairs[-1][batch.episodes] = rows
        lengths[batch.episodes] += 1
        rewards.append(batch.rewards)
    return np.stack(pairs), lengths, np.concatenate(rewards)


def _sample_occupancy(
    actor: Actor, oracle: Oracle, episodes: int, discounts: Float[np.ndarray, " H"]
) -> _OccupancySample:
    offsets = oracle.make_rng().random((episodes, 1))
    pairs, lengths, rewards = sample_pairs(actor, oracle, episodes)
    lengths = lengths[:, None]
    slots = np.arange(min(max(_MAX_TARGET_POINTS // episodes, 1), len(pairs)))
    # A short episode is enumerated. A long one is sampled systematically, in proportion to the discounts.
    is_short, cumulative = lengths <= len(slots), discounts.cumsum()
    spacings = cumulative[lengths - 1] / len(slots)
    steps = np.where(is_short, slots, np.searchsorted(cumulative, (slots + offsets) * spacings, "right"))
    steps = np.minimum(steps, lengths - 1)
    weights = np.where(is_short, (slots < lengths) * discounts[steps], spacings)
    points = pairs[steps, np.arange(episodes)[:, None]]
    return _OccupancySample(points, steps, weights, rewards)


def _cancel_weights(points: Float[np.ndarray, "t d"], weights: Float[np.ndarray, " t"]) -> Measure:
    """Return a measure that has each point's net weight on its first occurrence."""
    indices = find_unique_rows(points)[1]
    net_weights = np.zeros(len(points))
    # Summing each sign separately makes equal samples cancel exactly.
    positive, negative = (np.bincount(indices, (sign * weights).clip(0)) for sign in (1, -1))
    net_weights[np.unique(indices, return_index=True)[1]] = positive - negative
    return Measure(points, net_weights, normalize=False)


def _evaluate_with_simulator(
    problem: _Problem, simulator: Simulator, key: Array, episodes: int
) -> _Evaluation:
    log = problem.log
    check_log_against_simulator(log, simulator)
    oracle, samples = Oracle(simulator, key), []
    for actor, sign in problem.actors:
        # Every policy gets the same random numbers.
        oracle.reset_key(key)
        sample = _sample_occupancy(actor, oracle, episodes, problem.discounts)
        samples.append(sample._replace(weights=sign * sample.weights))
    points, steps, weights, rewards = (np.hstack(arrays) for arrays in zip(*samples, strict=True))
    points, log_points = points.reshape(weights.size, -1), np.asarray(log.points)
    pair_kernel = bind_simulator_kernel(problem.kernel, log, simulator.actions, log_points, points)

    def estimate_sampling_error(fitted_rewards: np.ndarray) -> float:
        products = weights * fitted_rewards.reshape(weights.shape)
        parts = np.split(products, np.cumsum([sample.weights.shape[1] for sample in samples])[:-1], axis=1)
        return np.std(sum(part.sum(1) for part in parts), ddof=1) / np.sqrt(episodes)

    def estimate_return(boundaries: _Boundaries) -> tuple[Estimate, np.ndarray]:
        x = _append_step_class(log_points, log.steps, boundaries)
        target = _cancel_weights(
            _append_step_class(points, steps.ravel(), boundaries), weights.ravel() / episodes
        )
        kernel = _extend_kernel(pair_kernel, boundaries)
        support = find_support(x, target, kernel.separating(x.shape[1]), episodes)
        return estimate_by_balancing(
            kernel, x, log.rewards, target, support, problem.options, estimate_sampling_error
        )

    unique_pairs, pairs = find_unique_rows(log_points)
    boundaries = _find_reward_boundaries(problem, pairs, np.asarray(log.rewards))
    result, residuals = estimate_return(boundaries)
    if not len(boundaries) and 2 * len(unique_pairs) > len(log):
        # Few pairs recur, so test the residuals of the regression on the pair.
        columns = log_points[:, -_MAX_GROUPING_COLUMNS:]
        cells = find_unique_rows(columns > np.median(columns, axis=0))[1]
        if len(boundaries := _find_reward_boundaries(problem, cells, residuals)):
            split_result = estimate_return(boundaries)[0]
            # Without noise, the test also detects the regression's approximation error, which is harmless.
            is_unchanged = abs(split_result.value - result.value) < _NEGLIGIBLE_CHANGE * result.half_width
            if is_unchanged and result.half_width < split_result.half_width:
                boundaries = boundaries[:0]
            else:
                result = split_result
    assumption = (
        f"the simulator's dynamics are exact, and the error of its {episodes:,} episodes is about Gaussian"
    )
    result = result._replace(method="simulator", assumptions=(*result.assumptions, assumption))
    may_terminate = len(rewards) < len(samples) * episodes * simulator.horizon
    return _Evaluation(result, boundaries, may_terminate, not np.allclose(rewards, log.rewards[0]))


def _limit_interval(problem: _Problem, evaluation: _Evaluation, discount: float) -> Estimate:
    """Clip the interval to the possible returns, or make it infinite if the log does not limit them."""
    log, options, result = problem.log, problem.options, evaluation.result
    if options.outcome_range is None:
        # Constant rewards cannot calibrate a radius or a noise. They are all 0 if no episode reaches a goal.
        if not np.ptp(log.rewards) and (evaluation.has_unlogged_rewards or not log.rewards.any()):
            # Identical policies have no weights, and a difference of 0 for any rewards.
            if options.needs_calibration and np.any(result.weights):
                return result._replace(noise_part=np.float64(np.inf), assumptions=(_CONSTANT_REWARD_REASON,))
            return result
        # A stated radius may allow rewards outside the observed range.
        if options.radius is not None:
            return result
    return_limits = compute_return_limits(
        log, len(problem.discounts), discount, options.outcome_range, may_terminate=evaluation.may_terminate
    )[0]
    limits = compute_sum_limits(np.array([sign for _, sign in problem.actors]), tuple(return_limits))
    if evaluation.exact_weights is not None:
        sum_limits = compute_sum_limits(evaluation.exact_weights, options.get_range(log.rewards))
        limits = (sum_limits + _OCCUPANCY_RTOL * abs(sum_limits) * [-1, 1]).clip(*limits)
    return result._clip_to_range(limits)


def _describe_step_dependence(boundaries: _Boundaries, horizon: int) -> str:
    if not len(boundaries):
        return "the reward doesn't depend on the step"
    if np.isin(np.arange(1, horizon), boundaries).all():
        return "each step has its own reward function"
    return f"the reward function changes only at the steps {boundaries[:-1].tolist()}, as detected in the log"


def evaluate_with_model(
    actors: Sequence[tuple[Actor, int]],
    log: Transitions,
    model: FiniteMDP | Simulator,
    discount: float,
    kernel: Any,
    options: IntervalOptions,
    key: Array,
    episodes: int,
    has_step_rewards: bool,
) -> Estimate:
    """Estimate the sum of `sign` times the return of `actor`, over the pairs `(actor, sign)` in `actors`."""
    problem = _Problem(actors, log, discount ** np.arange(model.horizon), kernel, options, has_step_rewards)
    if isinstance(model, FiniteMDP):
        tables = [actor.tabulate_probabilities(model.horizon) for actor, _ in actors]
        if all(table is not None for table in tables):
            evaluation = _evaluate_with_tables(problem, model, tables)
        else:
            # A policy that samples its own actions has unknown probabilities, and is simulated.
            mdp = model._replace(rewards=np.zeros(model.shape)) if model.rewards is None else model
            problem = problem._replace(
                log=log._replace(observations=mdp.points[find_log_pair_indices(log, mdp), :-1]),
                kernel=build_default_mdp_kernel(mdp) if kernel is None else kernel,
            )
            evaluation = _evaluate_with_simulator(problem, mdp.simulator(noise=0), key, episodes)
    else:
        evaluation = _evaluate_with_simulator(problem, model, key, episodes)
    assumptions = (
        *evaluation.result.assumptions,
        _describe_step_dependence(evaluation.boundaries, model.horizon),
        _EXOGENOUS_NOISE_ASSUMPTION,
    )
    evaluation = evaluation._replace(result=evaluation.result._replace(assumptions=assumptions))
    return _limit_interval(problem, evaluation, discount)
