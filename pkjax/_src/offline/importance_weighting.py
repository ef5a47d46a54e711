"""Estimates from whole logged episodes, which need neither a correct model nor a Markov state."""

from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from pkjax._src.core.rows import find_unique_rows
from pkjax._src.dynamics.base import Dynamics
from pkjax._src.dynamics.count_model import CountDynamics
from pkjax._src.dynamics.training_rows import TrainingRows, encode_action_features
from pkjax._src.mdp.actor import Actor
from pkjax._src.offline.model_return import ReturnProblem
from pkjax._src.offline.policy_probabilities import compute_probabilities, get_sample_count

# Weights are reliable if they amount to this many episodes, or to this fraction of at least ten.
_MIN_EFFECTIVE_EPISODES, _MIN_EFFECTIVE_FRACTION = 30, 0.7
# The normal interval of a weighted mean is too narrow where the weights or the returns are skewed.
_STANDARD_ERROR_MULTIPLIER = 1.2
# A smaller discounted weight after an episode's last logged row is negligible.
_MAX_TAIL_WEIGHT = 1e-4
_TEST_SAMPLE_COUNT, _MAX_TEST_ROWS = 16, 50_000
# A larger standard score refutes that the logging policy can take all of the policy's actions.
_MAX_SCORE = 3.5
_TEST_BIN_COUNT, _TEST_SIZE = 24, 0.05
# Confounding must have this standard score, and this effect in standard deviations of an outcome.
_CONFOUNDING_SCORE, _MIN_CONFOUNDING_EFFECT = 3.0, 0.02
_MAX_CONFOUNDING_ROWS = 10_000
_MIN_PROPENSITY_QUANTILE = 0.02


class WeightedReturn(NamedTuple):
    value: float
    half_width: float


def _group_rows_by_step(rows: TrainingRows, indices: np.ndarray) -> list[np.ndarray]:
    indices = indices[np.argsort(rows.steps[indices], kind="stable")]
    return np.split(indices, np.flatnonzero(np.diff(rows.steps[indices])) + 1)


def has_complete_episodes(problem: ReturnProblem) -> bool:
    """Return whether every episode is logged from its start, until it terminates or reaches the horizon."""
    rows = problem.rows
    is_last = ~np.isin(np.arange(len(rows.steps)), rows.predecessors)
    is_truncated = is_last & ~rows.terminated & (rows.steps < problem.horizon - 1)
    return bool(
        rows.has_steps
        and (rows.is_start | (rows.predecessors >= 0)).all()
        and rows.is_start.sum() == rows.episodes.max() + 1
        and (problem.discount ** (rows.steps[is_truncated] + 1) < _MAX_TAIL_WEIGHT).all()
    )


def _summarize_influence(problem: ReturnProblem, value: float, influence: np.ndarray) -> WeightedReturn:
    variance = influence @ influence * len(influence) / max(len(influence) - 1, 1)
    half_width = _STANDARD_ERROR_MULTIPLIER * problem.get_quantile(len(influence) - 1) * np.sqrt(variance)
    return WeightedReturn(value, half_width if len(influence) > 1 else np.inf)


def estimate_mean_return(problem: ReturnProblem) -> WeightedReturn:
    returns = problem.compute_logged_returns()
    return _summarize_influence(problem, returns.mean(), (returns - returns.mean()) / len(returns))


def matches_logged_actions(problem: ReturnProblem, actor: Actor) -> bool:
    """Test whether the logged actions could be the actor's, by comparing them with its samples."""
    rows = problem.rows
    indices = np.flatnonzero(rows.steps < problem.horizon)
    groups = _group_rows_by_step(rows, indices[:: len(indices) // _MAX_TEST_ROWS + 1])
    observations = rows.observations
    samples = [
        np.reshape(
            actor.sample_actions(
                int(rows.steps[group[0]]), np.tile(observations[group], (_TEST_SAMPLE_COUNT, 1))
            ),
            (_TEST_SAMPLE_COUNT, len(group), -1),
        )
        for group in groups
    ]
    indices = np.concatenate(groups)
    logged, sampled = (
        encode_action_features(a, rows.space) for a in (rows.actions[indices], np.hstack(samples))
    )
    means = sampled[::2].mean(0)
    # Each column has mean 0 given the observation and `means`, if the actor made the log.
    moments = np.stack([np.c_[actions, (actions - means) ** 2] for actions in (logged, *sampled[1::2])])
    differences = moments[0] - moments[1:].mean(0)
    differences *= abs(differences) > 1e-6 * abs(logged).max()
    # The logged actions alone would underestimate the variance where a rare action is absent.
    variances = (differences**2 + moments[1:].var(0, ddof=1) * (1 + 1 / len(moments[1:]))) / 2
    features = np.c_[observations[indices], means, rows.is_start[indices]]
    features = np.c_[np.ones(len(indices)), features - features.mean(0)]
    sums, squares = [features.T @ differences], [(features**2).T @ variances]
    # Bins of each column find a difference that is confined to a few states.
    for column in observations[indices].T:
        bins = np.searchsorted(np.quantile(column, np.linspace(0, 1, _TEST_BIN_COUNT)), column)
        for totals, terms in (sums, differences), (squares, variances):
            totals.append(np.column_stack([np.bincount(bins, term) for term in terms.T]))
    scores = np.vstack(sums) / np.sqrt(np.vstack(squares) + 1e-300)
    return bool(abs(scores).max() < scipy.stats.norm.isf(_TEST_SIZE / np.count_nonzero(np.append(scores, 1))))


def _predict_rewards(rows: TrainingRows, model: Dynamics) -> Float[np.ndarray, "n A"]:
    """Return each row's mean reward for every action. A table overfits, so it uses other episodes."""
    action_count = rows.space
    assert isinstance(action_count, int)
    if not isinstance(model, CountDynamics):
        predictions = (
            model.predict(rows.states, np.full(len(rows.steps), a), rows.steps) for a in range(action_count)
        )
        return np.column_stack([prediction.rewards for prediction in predictions])
    indices = rows.episodes % 2, find_unique_rows(rows.observations)[1], rows.actions[:, 0].astype(int)
    sums, counts = np.zeros((2, 2, indices[1].max() + 1, action_count))
    np.add.at(sums, indices, rows.rewards - rows.rewards.mean())
    np.add.at(counts, indices, 1)
    return rows.rewards.mean() + (sums / counts.clip(1))[1 - indices[0], indices[1]]


def is_confounded(rows: TrainingRows, model: Dynamics, propensities: Float[np.ndarray, " n"]) -> bool:
    """Test whether an action's residuals depend on its propensity, as under an unlogged confounder."""
    indices = np.arange(len(propensities))[:: len(propensities) // _MAX_CONFOUNDING_ROWS + 1]
    prediction = model.predict(rows.states[indices], rows.actions[indices], rows.steps[indices])
    changes = rows.next_observations[indices] - prediction.next_observations[:, : rows.observations.shape[1]]
    outcomes = np.c_[rows.rewards, rows.terminated, rows.next_observations - rows.observations][indices]
    residuals = np.c_[
        outcomes[:, :2] - np.c_[prediction.rewards, prediction.termination],
        changes * rows.has_next_observation[indices, None],
    ]
    # Within a pair of a count model, a constant propensity is no evidence.
    labels = rows.actions[indices] * isinstance(rows.space, int)
    pairs = find_unique_rows(np.c_[labels, rows.states[indices] * isinstance(model, CountDynamics)])[1]
    surprisals = -np.log(propensities[indices])
    surprisals -= (np.bincount(pairs, surprisals) / np.bincount(pairs))[pairs]
    surprisals *= abs(surprisals) > 1e-6
    features = np.c_[np.ones(len(indices)), encode_action_features(rows.actions[indices], rows.space)]
    features = surprisals[:, None] * (
        features if isinstance(rows.space, int) else features - np.append(0, features[:, 1:].mean(0))
    )
    covariances = features.T @ residuals
    is_material = abs(covariances) > _MIN_CONFOUNDING_EFFECT * np.outer(abs(features).sum(0), outcomes.std(0))
    return bool(
        (is_material & (covariances**2 > _CONFOUNDING_SCORE**2 * (features**2).T @ residuals**2)).any()
    )


def subsample_unconfounded(
    rows: TrainingRows, propensities: Float[np.ndarray, " n"], rng: np.random.Generator
) -> TrainingRows:
    """Keep rows in inverse proportion to their propensity, so that actions are as if random."""
    is_kept = rng.random(len(propensities)) * propensities < np.quantile(
        propensities, _MIN_PROPENSITY_QUANTILE
    )
    is_kept[rows.is_start.argmax()] = True
    columns: dict[str, Any] = {
        name: column[is_kept] for name, column in rows._asdict().items() if isinstance(column, np.ndarray)
    }
    for name in "episodes", "clusters":
        columns[name] = np.unique(columns[name], return_inverse=True)[1]
    return rows._replace(**columns)._replace(predecessors=np.full(is_kept.sum(), -1))


def _weight_episodes(
    problem: ReturnProblem, groups: list[np.ndarray], ratios: np.ndarray
) -> list[Float[np.ndarray, " m"]] | None:
    """Return the weights of each step's rows, or None if they are unreliable. Ended episodes keep theirs."""
    episodes = problem.rows.episodes
    weights, step_weights = np.ones(episodes.max() + 1), []
    for group in groups:
        weights[episodes[group]] *= ratios[group]
        step_weights.append(weights[episodes[group]])
    effective_count = weights.sum() ** 2 / (weights @ weights + 1e-300)
    is_dense = effective_count >= min(
        _MIN_EFFECTIVE_EPISODES, _MIN_EFFECTIVE_FRACTION * max(len(weights), 10)
    )
    # The mean weight is the probability that the policy takes only actions that the logging policy can.
    is_covered = 1 - weights.mean() <= _MAX_SCORE * weights.std() / len(weights) ** 0.5 + 1e-4
    return step_weights if is_dense and is_covered else None


def estimate_doubly_robust(
    problem: ReturnProblem, model: Dynamics, propensities: Float[np.ndarray, " n"]
) -> WeightedReturn | None:
    """Return the self-normalized per-decision estimate, or None if the importance weights are unreliable."""
    rows = problem.rows
    assert isinstance(rows.space, int)
    groups = _group_rows_by_step(rows, np.flatnonzero(rows.steps < problem.horizon))
    observations = rows.observations
    logged = np.arange(len(rows.steps)), rows.actions[:, 0].astype(int)
    policies = []
    for actor in problem.actors:
        sample_count = get_sample_count(actor, len(groups), observations, len(observations))
        probabilities = np.zeros((len(observations), rows.space + 1))
        for step, group in enumerate(groups):
            probabilities[group] = compute_probabilities(
                actor, step, observations[group], rows.space + 1, sample_count
            )
        step_weights = _weight_episodes(problem, groups, probabilities[logged] / propensities)
        if step_weights is None or probabilities[:, -1].any():
            return None
        policies.append((probabilities[:, :-1], step_weights))

    predictions = _predict_rewards(rows, model)
    residuals = rows.rewards - predictions[logged]
    value, influence, rare_weight = 0.0, np.zeros(rows.episodes.max() + 1), 0.0
    for sign, (probabilities, step_weights) in zip(problem.signs, policies, strict=True):
        weights, policy_means = np.ones(len(influence)), (probabilities * predictions).sum(1)
        for step, (group, new_weights) in enumerate(zip(groups, step_weights, strict=True)):
            episodes = rows.episodes[group]
            # The policy's mean has the weights before the step's action, and the residual those after it.
            for terms, term_weights in (policy_means, weights[episodes]), (residuals, new_weights):
                weights[episodes] = term_weights
                shares = weights / weights.sum()
                mean = shares[episodes] @ terms[group]
                scale = sign * problem.discount**step
                value += scale * mean
                influence -= scale * shares * mean
                influence[episodes] += scale * shares[episodes] * terms[group]
        rare_weight = max(rare_weight, shares @ shares)
    result = _summarize_influence(problem, value, influence)
    # By the rule of three, a few episodes of typical weight might have had an extreme reward.
    rare_part = problem.unseen_event_count * rare_weight * np.ptp(problem.limits[-2])
    is_identical = len(policies) > 1 and np.array_equal(policies[0][0], policies[1][0])
    return result._replace(half_width=max(result.half_width, 0 if is_identical else rare_part))
