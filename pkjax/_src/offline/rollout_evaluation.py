"""Evaluate policies by running them in the posterior draws of a kernel model."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from pkjax._src.domains import Box
from pkjax._src.dynamics.kernel_model import DRAW_COUNT, KernelDynamics, SampledStep, sample_steps
from pkjax._src.mdp.actor import Actor
from pkjax._src.mdp.conversion import validate_actions
from pkjax._src.offline.model_return import ModelReturn, ReturnProblem

# Each compiled step runs this many episodes of every draw.
_TILE_EPISODES = 32
_MIN_EPISODES, _MAX_BATCH_EPISODES = 64, 2048
# After the first batch, each draw simulates at most this many steps, or this many for each row of the log.
_MIN_STEP_BUDGET, _STEPS_PER_ROW = 8192, 1.5
# The draws of a misspecified model are too close together, the more so the further the policy is from the
# log.
_MODEL_ERROR_MULTIPLIER, _EXCESS_ERROR_MULTIPLIER = 1.05, 0.5
# The point estimate keeps the rewards within this fraction of their range, outside the logged one.
_EXTRAPOLATION_MARGIN = 0.25
# The lowest and the highest draw are dropped, since one may diverge. A normal sample keeps this much
# variance.
_TRIMMED_VARIANCE = 0.73
_MAX_MODEL_PART_RATIO = 2
# The logged range is no limit if, in four of five draws, a larger fraction of the rewards is outside it.
_MAX_EXCEEDING_FRACTION = 0.05
_LIMIT_MARGIN = 0.35


class _Episodes(NamedTuple):
    """Statistics of P simulated episodes, for each actor and draw. All but `lengths` are discounted."""

    # The sums of the mean rewards, and of their noise.
    returns: Float[np.ndarray, "actors K P"]
    noise: Float[np.ndarray, "actors K P"]
    # The return before the first unsupported pair, plus each limit of the return from there.
    lowest_returns: Float[np.ndarray, "actors K P"]
    highest_returns: Float[np.ndarray, "actors K P"]
    has_left_support: Float[np.ndarray, "actors K P"]
    masses: Float[np.ndarray, "actors K P"]
    unsupported_masses: Float[np.ndarray, "actors K P"]
    # The masses of the steps whose reward is below, and above, all of the logged ones.
    low_reward_masses: Float[np.ndarray, "actors K P"]
    high_reward_masses: Float[np.ndarray, "actors K P"]
    lengths: Float[np.ndarray, "actors K P"]
    # Whether the actors' actions differed.
    has_diverged: Float[np.ndarray, "actors K P"]


def _sample_actions(actor: Actor, step: int, observations: np.ndarray, problem: ReturnProblem) -> np.ndarray:
    """Return actions [K, n, k]. They may be outside the log's space, which is often inferred."""
    width = problem.rows.observations.shape[1]
    rows = observations[..., :width].reshape(-1, width)
    actions = np.asarray(actor.sample_actions(step, rows), np.float64)
    if not isinstance(space := problem.rows.space, Box):
        validate_actions(actions, max(space, int(actions.max()) + 1), "the policy's actions")
    return actions.reshape(*observations.shape[:2], -1)


def _sample_tiles(
    model: KernelDynamics, step: int, observations: np.ndarray, actions: np.ndarray, uniforms: np.ndarray
) -> SampledStep:
    draws = np.arange(DRAW_COUNT, dtype=np.int32)[:, None]
    tiles = [
        sample_steps(model, draws, observations[:, tile], actions[:, tile], float(step), uniforms[:, tile])
        for tile in (
            slice(start, start + _TILE_EPISODES) for start in range(0, actions.shape[1], _TILE_EPISODES)
        )
    ]
    return SampledStep._make(np.concatenate(field, axis=1) for field in zip(*tiles, strict=True))


def _simulate_batch(
    problem: ReturnProblem, model: KernelDynamics, starts: Float[np.ndarray, "P d"], rng: np.random.Generator
) -> _Episodes:
    """Run every actor from every start in every draw. The actors share their random numbers."""
    shape = len(problem.actors), DRAW_COUNT, len(starts)
    totals = _Episodes._make(np.zeros((len(_Episodes._fields), *shape)))
    observations, is_running = np.tile(starts, (*shape[:2], 1, 1)), np.ones(shape, bool)
    min_reward, max_reward = problem.rows.rewards.min(), problem.rows.rewards.max()
    for step in range(problem.horizon):
        is_needed = is_running.any(0)
        if not (count := -(-is_needed.sum(1).max() // _TILE_EPISODES) * _TILE_EPISODES):
            break
        selection = np.arange(DRAW_COUNT)[:, None], np.argsort(~is_needed, axis=1, kind="stable")[:, :count]
        uniforms = rng.random((DRAW_COUNT, count, model.uniform_count))
        weight = problem.discount**step
        all_actions = []
        for index, actor in enumerate(problem.actors):
            slots = index, *selection
            all_actions.append(
                actions := _sample_actions(actor, step, current := observations[slots], problem)
            )
            result = _sample_tiles(model, step, current, actions, uniforms)
            is_live = is_running[slots]
            masses = weight * is_live
            is_exit = is_live & ~result.is_supported & (totals.has_left_support[slots] == 0)
            totals.has_left_support[slots] += is_exit
            supported_rewards = masses * result.mean_rewards * (1 - totals.has_left_support[slots])
            totals.returns[slots] += masses * result.mean_rewards
            totals.lowest_returns[slots] += supported_rewards + np.where(
                is_exit, weight * problem.limits[step, 0], 0
            )
            totals.highest_returns[slots] += supported_rewards + np.where(
                is_exit, weight * problem.limits[step, 1], 0
            )
            totals.noise[slots] += masses * result.reward_noise
            totals.masses[slots] += masses
            totals.unsupported_masses[slots] += masses * ~result.is_supported
            totals.low_reward_masses[slots] += masses * (result.mean_rewards < min_reward)
            totals.high_reward_masses[slots] += masses * (result.mean_rewards > max_reward)
            totals.lengths[slots] += is_live
            totals.has_diverged[slots] += is_live & (actions != all_actions[0]).any(-1)
            is_running[slots] = is_live = is_live & ~result.terminated
            observations[slots] = np.where(is_live[..., None], result.next_states, current)
    return totals


def _simulate_episodes(
    problem: ReturnProblem, model: KernelDynamics, starts: Float[np.ndarray, "E s"], rng: np.random.Generator
) -> _Episodes:
    """Run from `starts` in order, as far as the budget allows. The last batch is filled by repeating them."""
    # The model's starts are not an argument of the compiled step, since their number varies.
    with jax.enable_x64(True):
        model = jax.device_put(model._replace(starts=None, column_names=None, action_names=None))
    budget = max(_MIN_STEP_BUDGET, _STEPS_PER_ROW * len(problem.rows.steps))
    batches: list[_Episodes] = []
    count, size, limit = 0, _MIN_EPISODES, len(starts)
    while count < limit:
        batches.append(_simulate_batch(problem, model, starts[(count + np.arange(size)) % len(starts)], rng))
        count += size
        limit = min(len(starts), int(budget / batches[0].lengths.max(0).mean()))
        size = min(-(-(limit - count) // _TILE_EPISODES) * _TILE_EPISODES, _MAX_BATCH_EPISODES)
    return _Episodes._make(np.concatenate(batches, axis=-1))


def _get_episode_weights(episodes: _Episodes, start_count: int) -> Float[np.ndarray, " P"]:
    """Give each start that was used the same weight, though some were run more often."""
    start_indices = np.arange(episodes.returns.shape[-1]) % start_count
    counts = np.bincount(start_indices)
    return 1 / counts[start_indices] / len(counts)


def _build_mean_model(problem: ReturnProblem, model: KernelDynamics) -> KernelDynamics:
    """Return the posterior mean, with its rewards kept near the logged range, and of the same sign."""
    low, high = np.quantile(problem.rows.rewards, [0, 1])
    limits = np.array([low, high]) + _EXTRAPOLATION_MARGIN * (high - low) * np.array([-1, 1])
    limits = limits.clip(0 if low >= 0 else -np.inf, 0 if high <= 0 else np.inf)
    return model.combine_draws(DRAW_COUNT)._replace(reward_limits=limits.clip(*model.reward_limits))


def _estimate_half_widths(
    problem: ReturnProblem,
    returns: Float[np.ndarray, "K P"],
    noisy_returns: Float[np.ndarray, "K P"],
    weights: Float[np.ndarray, " P"],
    start_count: int,
) -> tuple[float, float, float]:
    """Return the half-widths from the starts, from the model, and from as many real episodes as the log's.

    The log can't confirm the model more precisely than the last of these.
    """
    # A two-way analysis of variance separates the draws and the starts from the simulation's noise.
    draw_means, start_means = returns @ weights, returns.mean(0)
    draw_variance = draw_means.var(ddof=1) / _TRIMMED_VARIANCE
    residual_variance = (returns - draw_means[:, None] - start_means).var() * DRAW_COUNT / (DRAW_COUNT - 1)
    model_variance = max(draw_variance - residual_variance * weights @ weights, 0)
    model_error = np.sqrt(model_variance + draw_variance / DRAW_COUNT)
    start_dof = min(start_count, len(weights)) - 1
    start_error = np.sqrt(max(start_means.var() - residual_variance / DRAW_COUNT, 0) / max(start_dof, 1))
    episode_error = np.sqrt(np.median(noisy_returns.var(1)) / problem.episode_count)
    model_error = _MODEL_ERROR_MULTIPLIER * model_error + _EXCESS_ERROR_MULTIPLIER * max(
        model_error - episode_error, 0
    )
    return (
        problem.get_quantile(start_dof) * start_error,
        problem.get_quantile(DRAW_COUNT // 2) * model_error,
        problem.get_quantile(problem.episode_count - 1) * episode_error,
    )


def _compute_unsupported_shifts(
    problem: ReturnProblem, episodes: _Episodes, weights: Float[np.ndarray, " P"], exit_probability: float
) -> Float[np.ndarray, " 2"]:
    """Return the change in the limits, if episodes get any possible return once they leave the support.

    Episodes like the log's leave it with `exit_probability`, which the interval already allows for.
    """
    if len(problem.actors) > 1 and not episodes.has_diverged.any():
        return np.zeros(2)
    fractions = (2 - 2 * exit_probability / (episodes.has_left_support.mean(1) @ weights).clip(1e-12)).clip(
        0, 1
    )
    # Simulated rewards may exceed the logged ones, and with them the limits.
    lowest = (episodes.lowest_returns - episodes.returns).clip(max=0).mean(1) @ weights
    highest = (episodes.highest_returns - episodes.returns).clip(0).mean(1) @ weights
    return problem.combine_limits(fractions[:, None] * np.c_[lowest, highest])


def evaluate_by_rollouts(
    problem: ReturnProblem, model: KernelDynamics, rng: np.random.Generator
) -> ModelReturn:
    starts = rng.permutation(model.starts)
    episodes = _simulate_episodes(problem, model, starts, rng)
    weights = _get_episode_weights(episodes, len(starts))
    returns, noise = (np.tensordot(problem.signs, sums, 1) for sums in (episodes.returns, episodes.noise))
    draws = np.argsort(returns @ weights)[1:-1]
    returns, noisy_returns = returns[draws], (returns + noise)[draws]
    value = center = returns.mean(0) @ weights
    start_part, model_part, noise_part = _estimate_half_widths(
        problem, returns, noisy_returns, weights, len(starts)
    )
    # By the rule of three, a few episodes may be unlike any in the log. They get an extreme return.
    extremes = np.quantile(noisy_returns, [0.01, 0.99])
    # Without steps, the logged returns can't be discounted or truncated.
    if len(problem.actors) == 1 and problem.rows.has_steps:
        logged = problem.compute_logged_returns()
        extremes = np.array([min(extremes[0], logged.min()), max(extremes[1], logged.max())])
    rare_parts = problem.unseen_event_count * abs(extremes - center) / problem.episode_count
    half_widths = np.hypot(max(noise_part, np.hypot(start_part, model_part)), rare_parts)
    interval = center + np.array([-1, 1]) * half_widths
    if model_part > _MAX_MODEL_PART_RATIO * noise_part or episodes.has_left_support.mean() > 0.5:
        # Draws that differ this much are mostly extrapolating, and their mean is a poor estimate.
        mean_episodes = _simulate_episodes(problem, _build_mean_model(problem, model), starts, rng)
        value = (
            problem.signs @ mean_episodes.returns.mean(1) @ _get_episode_weights(mean_episodes, len(starts))
        )
        interval = np.array([min(interval[0], value - noise_part), max(interval[1], value + noise_part)])

    low_fraction, high_fraction, unsupported_mass = (
        np.quantile(masses.sum(2) / episodes.masses.sum(2), quantile, 1).max()
        for masses, quantile in (
            (episodes.low_reward_masses, 0.2),
            (episodes.high_reward_masses, 0.2),
            (episodes.unsupported_masses, 0.5),
        )
    )
    is_exceeded = np.array([low_fraction, high_fraction]) > _MAX_EXCEEDING_FRACTION
    is_exceeded |= len(problem.actors) > 1 and is_exceeded.any()
    # Far from a limit, only a few diverging draws would cross it.
    limits = problem.value_limits
    is_exceeded &= np.array([1, -1]) * (center - limits) < _LIMIT_MARGIN * np.ptp(limits)
    shifts = _compute_unsupported_shifts(problem, episodes, weights, float(model.support.exit_probability))
    return ModelReturn(
        value=value,
        noise_part=noise_part,
        interval=interval + shifts,
        unsupported_mass=unsupported_mass,
        has_excess_mass=bool(shifts.any()),
        required_limits=tuple(np.where(is_exceeded, interval, [np.inf, -np.inf])),
    )
