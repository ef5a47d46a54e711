"""Estimate a policy's expected return, or its difference from a baseline's, with or without a model."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from pkjax._src.core.dataframes import check_column_names, get_column_names
from pkjax._src.core.validation import as_key, as_positive_int, check_concrete, make_numpy_rng
from pkjax._src.domains import Box
from pkjax._src.learning.q_iteration import compute_discounted_horizon
from pkjax._src.logs.transitions import Transitions, validate_log
from pkjax._src.mdp.actor import Actor, is_table
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.labels import LogLabels
from pkjax._src.mdp.simulator import Simulator
from pkjax._src.offline.estimate import Estimate, IntervalOptions
from pkjax._src.offline.known_dynamics import evaluate_with_model, has_step_dependent_rewards
from pkjax._src.offline.log_evaluation import evaluate_from_log
from pkjax._src.offline.log_validation import DynamicsModel, validate_model
from pkjax._src.offline.return_limits import as_discount, as_outcome_range


def _make_actor(policy: Any, log: Transitions, model: DynamicsModel, key: Array) -> Actor:
    """Return an actor whose policy observes states as the log records them, if it can."""
    rng = make_numpy_rng(key)
    labels = LogLabels(log.column_names, log.action_names, log.observations)
    if isinstance(model, FiniteMDP):
        has_indices = log.states is not None or log.observations.shape[1] != model.features.shape[1]
        return Actor(policy, model.shape[1], rng, model.get_encodings(prefer_indices=has_indices), labels)
    encodings = [] if log.states is None else [np.arange(log.states)[:, None]]
    if model is not None:
        return Actor(policy, model.actions, rng, encodings, labels)
    # A log's action space may be inferred from its actions, so a table's columns take precedence.
    has_box_actions = getattr(policy, "actions", None) is not None and isinstance(log.action_space, Box)
    return Actor(
        policy, None if is_table(policy) and not has_box_actions else log.action_space, rng, encodings, labels
    )


def _evaluate_signed_sum(
    policies: Sequence[tuple[Any, int]],
    log: Transitions,
    model: DynamicsModel,
    horizon: int | None,
    discount: float,
    kernel: Any,
    radius: float | str,
    noise: float | str,
    level: float,
    outcome_range: tuple[float, float] | None,
    key: Array | None,
    episodes: int,
) -> Estimate:
    """Estimate the sum of `sign` times the return of `policy`, over the pairs `(policy, sign)`."""
    check_concrete("policy, model, kernel and key", policies, model, kernel, key)
    # The log may have more steps than `horizon`, so test the rewards before they are truncated.
    has_step_rewards = model is not None and has_step_dependent_rewards(model)
    episodes = max(as_positive_int(episodes, "episodes"), 2)
    log = validate_log(log)
    model = validate_model(model, horizon)
    discount = as_discount(discount)
    outcome_range = as_outcome_range(outcome_range, log.rewards, "the log's rewards")
    options = IntervalOptions.from_arguments(radius, noise, level, outcome_range)
    key = jax.random.key(0) if key is None else as_key(key)
    actors = []
    for policy, sign in policies:
        check_column_names(log, get_column_names(policy), "transitions")
        # With the same key, the actors draw the same random numbers.
        actors.append((_make_actor(policy, log, model, key), sign))
    tail_weight = 0.0
    if model is not None:
        horizon = model.horizon
    elif options.radius is not None or options.noise is not None:
        raise ValueError("radius and noise are for an interval with a model; without one, omit them")
    elif horizon is None:
        horizons = [actor.horizon for actor, _ in actors if actor.horizon is not None]
        if not horizons and discount == 1:
            raise TypeError("horizon is required: there is no model or discount, and the policy has none")
        horizon = max(horizons) if horizons else compute_discounted_horizon(np.asarray(discount))
        tail_weight = 0 if horizons else discount**horizon / (1 - discount)
    horizon = as_positive_int(horizon, "horizon")
    for actor, _ in actors:
        actor.check_horizon(horizon)
    if model is not None:
        return evaluate_with_model(
            actors, log, model, discount, kernel, options, key, episodes, has_step_rewards
        )
    result = evaluate_from_log(
        [actor for actor, _ in actors], log, horizon, discount, kernel, options.level, outcome_range, key
    )
    # An unbounded horizon was truncated, so allow for the rewards after it.
    tail = len(actors) * tail_weight * np.abs(outcome_range or log.rewards).max()
    return result._with_limits(result.low - tail, result.high + tail)


def evaluate(
    policy: Any,
    log: Transitions,
    model: FiniteMDP | Simulator | None = None,
    *,
    horizon: int | None = None,
    discount: float = 1.0,
    kernel: Any = None,
    radius: float | str = "auto",
    noise: float | str = "auto",
    level: float = 0.95,
    outcome_range: tuple[float, float] | None = None,
    key: Array | None = None,
    episodes: int = 512,
) -> Estimate:
    """Estimate a policy's expected return from logged rewards. The logging policy need not be known.

    With a `model`, this is `estimate` with the policy's occupancy as the target. Without one the policy runs
    in the model of `fit_dynamics`, and the interval includes that model's error. Logged `propensities` give
    a doubly robust estimate.

    Args:
        policy: A table of probabilities `[S, A]` or `[H, S, A]`, an object with
            `.act(step, observations, key)`, or a function of the observations.
        log: The logged transitions.
        model: The dynamics. The estimate does not use the model's rewards.
        horizon: The number of steps H. The default is the model's, or else the policy's, or else
            as many as `discount` makes significant.
        discount: The discount factor, from 0 to 1. The reward of step h is multiplied by `discount ** h`.
        kernel: A kernel on observations followed by actions. By default it is scaled to the data.
        radius: The norm bound on the reward, as in `estimate`. It requires a `model`.
        noise: The standard deviation of the rewards, as in `estimate`. It requires a `model`.
        level: The confidence level.
        outcome_range: The least and the greatest possible reward of one step, by default the logged ones.
            Pairs without data may have any reward in it. The interval is clipped to the returns it allows.
        key: The random key for a simulator's episodes and for sampled actions. The default has seed 0.
        episodes: The number of episodes to run in a simulator.

    Returns:
        The estimated return, with its interval and assumptions.

    Raises:
        TypeError: If an argument is traced or has an unsupported type, or no horizon is known.
        ValueError: If the log does not match the model or the policy. Without a model, also if the log has no
            start states, or `radius` or `noise` is given.

    Example:
        >>> log = pk.Transitions([0, 0], [0, 1], [1.0, 2.0], [0, 0], [False, False], steps=[0, 1])
        >>> round(float(evaluate([[0.5, 0.5]], log, horizon=4).value), 6)
        6.0
    """
    return _evaluate_signed_sum(
        [(policy, 1)],
        log,
        model,
        horizon,
        discount,
        kernel,
        radius,
        noise,
        level,
        outcome_range,
        key,
        episodes,
    )


def compare_policies(
    policy: Any,
    baseline: Any,
    log: Transitions,
    model: FiniteMDP | Simulator | None = None,
    *,
    horizon: int | None = None,
    discount: float = 1.0,
    kernel: Any = None,
    radius: float | str = "auto",
    noise: float | str = "auto",
    level: float = 0.95,
    outcome_range: tuple[float, float] | None = None,
    key: Array | None = None,
    episodes: int = 512,
) -> Estimate:
    """Estimate the expected return of `policy` minus that of `baseline`, with a paired interval.

    Errors that the two returns share cancel, so the interval is usually narrower than two from `evaluate`
    imply. If `low` is positive, `policy` is better at the confidence level.

    Args:
        policy: A policy, as in `evaluate`.
        baseline: The policy whose return is subtracted.
        log: The logged transitions.
        model: The dynamics. A simulator runs both policies with the same random numbers.
        horizon: The number of steps H. The default is the model's, or else the policies'.
        discount: The discount factor, from 0 to 1.
        kernel: A kernel on observations followed by actions. By default it is scaled to the data.
        radius: The norm bound on the reward, as in `estimate`. It requires a `model`.
        noise: The standard deviation of the rewards, as in `estimate`. It requires a `model`.
        level: The confidence level.
        outcome_range: The least and the greatest possible reward of one step, as in `evaluate`.
        key: The random key for a simulator's episodes and for sampled actions. The default has seed 0.
        episodes: The number of episodes to run in a simulator, for each policy.

    Returns:
        The estimated difference, with its interval and assumptions.

    Raises:
        TypeError: If an argument is traced or has an unsupported type, or no horizon is known.
        ValueError: If an argument is invalid for `evaluate`.

    Example:
        >>> bandit = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1)
        >>> log = pk.Transitions([0, 0], [0, 1], [1.0, 3.0], [0, 0], [True, True])
        >>> result = compare_policies([[0, 1]], [[0.5, 0.5]], log, bandit, radius=100, noise=0.1)
        >>> [round(float(number), 2) for number in (result.value, result.low, result.high)]
        [1.0, 0.86, 1.14]
    """
    return _evaluate_signed_sum(
        [(policy, 1), (baseline, -1)],
        log,
        model,
        horizon,
        discount,
        kernel,
        radius,
        noise,
        level,
        outcome_range,
        key,
        episodes,
    )
