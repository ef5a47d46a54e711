"""Estimate a return from a log alone: fit and test a model, and correct it where the log allows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from pkjax._src.core.validation import make_numpy_rng
from pkjax._src.domains import Box
from pkjax._src.dynamics.base import Dynamics
from pkjax._src.dynamics.count_model import MAX_TABLE_ENTRIES, CountDynamics, fit_count_dynamics
from pkjax._src.dynamics.fit_dynamics import is_countable
from pkjax._src.dynamics.kernel_fit import MAX_INPUT_COLUMNS, fit_kernel_dynamics
from pkjax._src.dynamics.kernel_model import KernelDynamics
from pkjax._src.dynamics.training_rows import build_training_rows, extend_history
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.actor import Actor
from pkjax._src.offline.count_evaluation import MAX_POLICY_ENTRIES, evaluate_in_count_model
from pkjax._src.offline.estimate import Estimate
from pkjax._src.offline.importance_weighting import (
    estimate_doubly_robust,
    estimate_mean_return,
    has_complete_episodes,
    is_confounded,
    matches_logged_actions,
    subsample_unconfounded,
)
from pkjax._src.offline.log_validation import check_log_actions
from pkjax._src.offline.model_return import ModelReturn, ReturnProblem
from pkjax._src.offline.return_limits import OutcomeRange, compute_return_limits
from pkjax._src.offline.rollout_evaluation import evaluate_by_rollouts

# The model gets another step of history while `history_share` exceeds the first. The second rejects the
# model.
_MIN_HISTORY_SHARE, _MAX_HISTORY_SHARE = 0.02, 0.1
_MAX_HISTORY_LENGTH, _MAX_HISTORY_RATIO = 2, 0.8
# A doubly robust interval that is more than this many times as wide as the model's is used only to test it.
_MAX_WIDTH_RATIO = 3
# The interval of a policy that may have made the log is at most this many times as wide as the mean return's.
_MAX_ON_POLICY_RATIO = 1.12
_MAX_ON_POLICY_UNSUPPORTED_MASS = 0.02
# That interval keeps the model's asymmetry, up to this fraction of its half-width.
_MAX_SKEW = 0.2
_MIN_REPORTED_MASS = 5e-4
_MAX_HORIZON = 200_000
# A deterministic log gives an interval of width 0, which must still allow for rounding.
_ROUNDING_RTOL = 1e-12


class _Evaluation(NamedTuple):
    # Its rows have the history that `model` takes.
    problem: ReturnProblem
    model: Dynamics
    result: ModelReturn
    method: str
    assumptions: tuple[str, ...]
    has_hidden_state: bool


def _match_action_space(log: Transitions, actors: Sequence[Actor]) -> Transitions:
    """Take the action count from a table, since the log's is often inferred from its actions."""
    counts = [
        actor.table.shape[-1]
        for actor in actors
        if actor.table is not None and not isinstance(actor.space, Box)
    ]
    if not counts:
        return log
    check_log_actions(log, min(counts))
    is_exact = any(actor.table is not None and actor.policy.scales is None for actor in actors)
    actions = log.actions.reshape(-1).astype(np.int32)
    return log._replace(action_space=max(counts), actions=actions, is_tabular=log.is_tabular or is_exact)


def _fit_and_evaluate(
    problem: ReturnProblem, kernel: Any, rng: np.random.Generator
) -> tuple[Dynamics, ModelReturn]:
    rows = problem.rows
    if is_countable(rows, kernel):
        # The extra action stands for any that the log's space lacks.
        count_model, outcomes = fit_count_dynamics(rows, extra_action_count=1)
        return count_model, evaluate_in_count_model(problem, count_model, outcomes)
    model = fit_kernel_dynamics(rows, kernel, rng)
    return model, evaluate_by_rollouts(problem, model, rng)


def _can_add_history(problem: ReturnProblem, model: Dynamics, kernel: Any) -> bool:
    """A user's kernel has no columns for the history, and both models have limits on their size."""
    if isinstance(model, CountDynamics):
        # Each outcome becomes at most one state, and so does each start.
        class_count, state_count, action_count = model.table_shape
        size = (len(model.pairs) + state_count) * action_count
        return size * 2 * class_count <= MAX_TABLE_ENTRIES and size * problem.horizon <= MAX_POLICY_ENTRIES
    assert isinstance(model, KernelDynamics)
    return kernel is None and 3 * len(model.encoder.means) <= MAX_INPUT_COLUMNS


def _evaluate_in_model(problem: ReturnProblem, kernel: Any, rng: np.random.Generator) -> _Evaluation:
    """Fit models with more and more history, until earlier steps explain little."""
    model, result = _fit_and_evaluate(problem, kernel, rng)
    length = 0
    while (
        model.history_share > _MIN_HISTORY_SHARE
        and length < _MAX_HISTORY_LENGTH
        and _can_add_history(problem, model, kernel)
    ):
        previous_share, previous_value = float(model.history_share), result.value
        problem, length = problem._replace(rows=extend_history(problem.rows)), length + 1
        model, result = _fit_and_evaluate(problem, kernel, rng)
        # Extrapolate the change in the value geometrically, to the steps that the model still lacks.
        ratio = min((float(model.history_share) / previous_share) ** 0.5, _MAX_HISTORY_RATIO)
        tail = abs(result.value - previous_value) * (1 + ratio) / (1 - ratio) * (ratio > 0)
        result = result._replace(interval=result.interval + np.array([-tail, tail]))

    history = f" and the last {length} step(s)" if length else ""
    assumptions = [f"rewards and transitions depend only on the observation, the action, the step{history}"]
    if isinstance(model, KernelDynamics):
        assumptions.append("near the log, the model's error is like the spread of its posterior draws")
    if not problem.rows.terminated.any() and np.ptp(problem.rows.rewards):
        assumptions.append("no episode terminates, since none in the log does")
    if result.unsupported_mass > _MIN_REPORTED_MASS:
        assumptions.append(
            f"about {result.unsupported_mass:.1%} of the policy's steps are on unsupported pairs; "
            "beyond what chance explains, the interval allows them any return that the rewards do"
        )
    if is_rejected := bool(model.history_share > _MAX_HISTORY_SHARE):
        result = result._replace(interval=np.array([-np.inf, np.inf]))
        assumptions = [
            f"earlier steps explain {model.history_share:.0%} of an outcome's variance, so the observations "
            "are not a Markov state, and the interval is the range of the possible returns"
        ]
    return _Evaluation(
        problem=problem,
        model=model,
        result=result,
        method="kernel model" if isinstance(model, KernelDynamics) else "count model",
        assumptions=tuple(assumptions),
        has_hidden_state=is_rejected or length > 0,
    )


def _replace_interval(result: ModelReturn, value: float, center: float, half_width: float) -> ModelReturn:
    interval = center + np.array([-half_width, half_width])
    return result._replace(value=value, noise_part=half_width, interval=interval, weights=None)


def _remove_confounding(
    evaluation: _Evaluation, propensities: np.ndarray, kernel: Any, rng: np.random.Generator
) -> _Evaluation:
    """If the residuals depend on the propensities, fit the model again to rows that they reweight."""
    problem = evaluation.problem
    if not is_confounded(problem.rows, evaluation.model, propensities):
        return evaluation
    # The subsample has no consecutive rows, so it has no history either.
    problem = problem._replace(rows=problem.rows._replace(states=problem.rows.observations))
    rows = subsample_unconfounded(problem.rows, propensities, rng)
    refitted = _evaluate_in_model(problem._replace(rows=rows), kernel, rng)
    assumption = (
        f"outcomes depend on propensities, so the model uses {len(rows.steps):,} reweighted rows; "
        "the unlogged variables that the logging policy depends on do not persist between steps"
    )
    if evaluation.has_hidden_state:
        # The subsample can't be tested for hidden state, so the first model's interval still applies.
        interval = np.sort([*evaluation.result.interval, *refitted.result.interval])[[0, -1]]
        refitted = refitted._replace(
            result=refitted.result._replace(interval=interval),
            assumptions=evaluation.assumptions,
            has_hidden_state=True,
        )
    return refitted._replace(
        problem=problem,
        result=refitted.result._replace(weights=None),
        assumptions=(*refitted.assumptions, assumption),
    )


def _apply_propensities(evaluation: _Evaluation, propensities: np.ndarray) -> _Evaluation:
    """Use the doubly robust estimate if it is nearly as precise as the model's, or contradicts it."""
    problem, result = evaluation.problem, evaluation.result
    if isinstance(problem.rows.space, Box):
        reason = "a policy's density over continuous actions is unknown"
    elif not has_complete_episodes(problem):
        reason = "some episodes stop before the horizon without terminating, or have no known order"
    elif not (weighted := estimate_doubly_robust(problem, evaluation.model, propensities)):
        reason = "the importance weights are too uneven, or miss some of the policy's actions"
    elif (
        2 * weighted.half_width > _MAX_WIDTH_RATIO * np.ptp(result.interval)
        and abs(weighted.value - result.value) <= weighted.half_width
    ):
        reason = "the doubly robust estimate agrees with the model's, and is much less precise"
    else:
        # The model's value has less variance, so it is kept unless the weighted one suggests that it is
        # biased.
        value = (
            result.value if abs(result.value - weighted.value) <= weighted.half_width / 2 else weighted.value
        )
        return evaluation._replace(
            result=_replace_interval(result, value, *weighted),
            method="doubly robust",
            assumptions=("the propensities are right, and the weighted episodes' mean is about Gaussian",),
        )
    return evaluation._replace(
        assumptions=(*evaluation.assumptions, f"the estimate is not doubly robust: {reason}")
    )


def _apply_mean_return(evaluation: _Evaluation) -> _Evaluation:
    """If the policy may have made the log, use the mean return where the model's result is worse."""
    problem, result = evaluation.problem, evaluation.result
    is_far = result.has_excess_mass and result.unsupported_mass > _MAX_ON_POLICY_UNSUPPORTED_MASS
    if (
        len(problem.actors) > 1
        or (is_far and not evaluation.has_hidden_state)
        or not has_complete_episodes(problem)
    ):
        return evaluation
    mean = estimate_mean_return(problem)
    half_width = _MAX_ON_POLICY_RATIO * mean.half_width
    is_wider = np.ptp(result.interval.clip(*problem.value_limits)) > 2 * half_width
    may_be_biased = isinstance(evaluation.model, KernelDynamics) or evaluation.has_hidden_state
    # A rejected model has an infinite interval, and its value is no evidence.
    disagrees = abs(result.value - mean.value) > mean.half_width and np.isfinite(result.interval).all()
    is_worse = half_width > 0 and (may_be_biased if disagrees else is_wider)
    if not (is_worse and matches_logged_actions(problem, problem.actors[0])):
        return evaluation
    if disagrees:
        # Either the model is wrong or the policies differ undetectably, so the interval allows for both.
        interval = np.quantile(
            [*result.interval, mean.value - mean.half_width, mean.value + mean.half_width], [0, 1]
        )
        assumption = (
            "the policy may have made the log, whose mean return differs, so the interval includes that"
        )
        return evaluation._replace(
            result=result._replace(interval=interval), assumptions=(*evaluation.assumptions, assumption)
        )
    low, high = result.interval.clip(*problem.value_limits)
    skew = np.clip((low + high - 2 * result.value) / (high - low), -_MAX_SKEW, _MAX_SKEW)
    # A difference between the policies that is too small to detect moves the return towards the model's.
    value = mean.value + np.clip(result.value - mean.value, -mean.half_width / 2, mean.half_width / 2)
    return evaluation._replace(
        result=_replace_interval(result, value, value + skew * half_width, half_width),
        method="mean return",
        assumptions=("the policy made the log, which a test of its actions does not refute",),
    )


def _extend_observed_limits(problem: ReturnProblem, result: ModelReturn) -> Float[np.ndarray, " 2"]:
    """Allow for mean rewards outside the logged range. Rewards of one sign are assumed to keep it."""
    (low, high), rewards = problem.value_limits, problem.rows.rewards
    low, high = min(low, result.required_limits[0]), max(high, result.required_limits[1])
    if len(problem.actors) > 1:
        return np.array([low, high])
    return np.array(
        [max(low, 0) if rewards.min() >= 0 else low, min(high, 0) if rewards.max() <= 0 else high]
    )


def evaluate_from_log(
    actors: Sequence[Actor],
    log: Transitions,
    horizon: int,
    discount: float,
    kernel: Any,
    level: float,
    outcome_range: OutcomeRange | None,
    key: Array,
) -> Estimate:
    """Estimate the first actor's return, minus the second's if there is one."""
    if log.starts is None and log.terminated.all():
        log = log._replace(steps=np.zeros(len(log), np.int32))
    if log.starts is None or not log.starts.any():
        raise ValueError(
            f"without a model the log must show where episodes start: {log.explain_missing_starts()}"
        )
    if horizon > _MAX_HORIZON:
        raise ValueError(f"without a model, horizon must be at most {_MAX_HORIZON:,}; got {horizon:,}")
    log = _match_action_space(log, actors)
    limits = compute_return_limits(log, horizon, discount, outcome_range)
    is_bounded = np.isfinite(limits).all()
    problem = ReturnProblem(
        actors=actors,
        rows=build_training_rows(log),
        horizon=horizon,
        discount=discount,
        level=level,
        limits=limits if is_bounded else np.zeros_like(limits),
        has_all_states=log.states is not None
        and log.states == len(np.union1d(log.observations, log.next_observations)),
    )
    rng = make_numpy_rng(key)
    evaluation = _evaluate_in_model(problem, kernel, rng)
    if log.propensities is not None:
        propensities = np.asarray(log.propensities, np.float64)[problem.rows.log_indices]
        evaluation = _remove_confounding(evaluation, propensities, kernel, rng)
        evaluation = _apply_propensities(evaluation, propensities)
    if evaluation.method != "doubly robust":
        evaluation = _apply_mean_return(evaluation)

    result, assumptions = evaluation.result, evaluation.assumptions
    interval = result.interval + _ROUNDING_RTOL * abs(result.value) * np.array([-1, 1])
    low, high = interval.clip(
        *(problem.value_limits if outcome_range else _extend_observed_limits(problem, result))
    )
    if not is_bounded:
        low, high = -np.inf, np.inf
        assumptions = (
            "every logged reward is 0, so the interval is infinite; give outcome_range to bound it",
        )
    return Estimate(
        value=np.float64(np.clip(result.value, low, high)),
        bias_part=None,
        noise_part=np.float64(result.noise_part),
        weights=None if result.weights is None else result.weights[np.argsort(problem.rows.log_indices)],
        level=np.float64(level),
        kernel=None,
        radius=None,
        noise=None,
        method=evaluation.method,
        assumptions=assumptions,
        unsupported_mass=np.float64(result.unsupported_mass),
        _interval_model=None,
    )._with_limits(low, high)
