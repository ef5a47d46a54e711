"""Evaluate policies in the count model of a log, with an influence-function interval."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from pkjax._src.dynamics.count_model import CountDynamics, sum_within_squares
from pkjax._src.offline.model_return import ModelReturn, ReturnProblem
from pkjax._src.offline.policy_probabilities import ActionProbabilities

MAX_POLICY_ENTRIES = 3e8
# Rewards with more distinct values are continuous.
_MAX_REWARD_LEVELS = 20
# This many repetitions without any noise show that the system is deterministic.
_MIN_DETERMINISTIC_ROWS = 30
# The first-order standard error is too small where counts are low.
_STANDARD_ERROR_MULTIPLIER = 1.15
# Mass on unlogged pairs starts to count as unsupported this many standard deviations above what chance gives.
_MIN_EXCESS_SCORE, _FULL_EXCESS_SCORE = 2.5, 4.0

_StateVector = Float[np.ndarray, " S"]


class _ClassTable(NamedTuple):
    """The u outcomes of one class of steps."""

    outcomes: slice
    pairs: Int[np.ndarray, " u"]
    sources: Int[np.ndarray, " u"]
    successors: Int[np.ndarray, " u"]
    counts: Float[np.ndarray, " u"]
    rewards: Float[np.ndarray, " u"]
    pair_counts: Float[np.ndarray, "S A"]
    state_counts: _StateVector

    def sum_by_state(self, values: Float[np.ndarray, " u"]) -> _StateVector:
        return np.bincount(self.sources, self.counts * values, len(self.state_counts))

    def average_by_state(self, values: Float[np.ndarray, " u"]) -> _StateVector:
        """A state without rows gets the mean of all rows."""
        means = self.sum_by_state(values) / self.state_counts.clip(1)
        return np.where(self.state_counts > 0, means, self.counts @ values / self.counts.sum())


class _StepWeights(NamedTuple):
    """A policy's weights at one step, for a unit of mass on each state."""

    table: _ClassTable
    # The weight of each row of an outcome, through its own pair.
    own: Float[np.ndarray, " u"]
    # The part of `own` by which a pair that was logged once stands for the unlogged ones.
    singleton_weights: Float[np.ndarray, " u"]
    # The weights of the state's pooled rows, and the part of that which is due to unlogged pairs.
    pooled: _StateVector
    missing: _StateVector
    # The mean and the variance of `missing`, had this policy made the log.
    expected_missing: _StateVector
    missing_variance: _StateVector

    def compute_row_weights(self, masses: _StateVector) -> Float[np.ndarray, " u"]:
        table = self.table
        pooled = masses * self.pooled / table.state_counts.clip(1)
        unvisited_mass = masses @ (table.state_counts == 0)
        return masses[table.sources] * self.own + pooled[table.sources] + unvisited_mass / table.counts.sum()


class _PolicyTerms(NamedTuple):
    """Terms that are linear in the policy's sign."""

    value: float
    unsmoothed_value: float
    start_values: Float[np.ndarray, " E"]
    weights: Float[np.ndarray, " U"]
    # The first-order error of one row of each outcome, apart from its reward's noise.
    influence: Float[np.ndarray, " U"]
    # The same for one more row of the outcome's pair, with the noise that is usual in its state.
    prior_influence: Float[np.ndarray, " U"]
    # The standard deviation of the error from each state's unlogged pairs.
    missing_influence: Float[np.ndarray, "C S"]


def _split_classes(model: CountDynamics) -> list[_ClassTable]:
    class_count, state_count, action_count = model.table_shape
    size = state_count * action_count
    pairs, successors, counts, rewards = map(
        np.asarray, (model.pairs, model.successors, model.counts, model.reward_means)
    )
    boundaries = np.searchsorted(pairs, np.arange(class_count + 1) * size)
    tables = []
    for outcomes in map(slice, boundaries[:-1], boundaries[1:]):
        local_pairs = pairs[outcomes].astype(np.intp) % size
        pair_counts = np.bincount(local_pairs, counts[outcomes], size).reshape(state_count, action_count)
        table = _ClassTable(
            outcomes=outcomes,
            pairs=local_pairs,
            sources=local_pairs // action_count,
            successors=successors[outcomes].astype(np.intp),
            counts=counts[outcomes],
            rewards=rewards[outcomes],
            pair_counts=pair_counts,
            state_counts=pair_counts.sum(1),
        )
        tables.append(table)
    return tables


def _compute_step_weights(
    table: _ClassTable, probabilities: Float[np.ndarray, "S A"], prior_count: float, singleton_scale: float
) -> _StepWeights:
    """Pooled rows are mostly of common actions, so they are a biased substitute for a rare, unlogged one.

    As in Good and Turing's estimate, the pairs that were logged once are a sample of such actions. With a
    `singleton_scale` of 1, moving weight from the pool to them removes the bias for the logging policy.
    """
    is_missing = table.pair_counts == 0
    prior_counts = np.where(is_missing, 1, prior_count)
    weights = probabilities / (table.pair_counts + prior_counts)
    miss_probabilities = (1 - probabilities) ** table.state_counts[:, None]
    is_singleton = (table.pair_counts == 1) & (probabilities > 0) & (table.state_counts[:, None] > 1)
    singleton_weights = (
        singleton_scale * is_singleton * (1 - probabilities) / (table.state_counts[:, None] - 1).clip(1)
    )
    return _StepWeights(
        table=table,
        own=(weights + singleton_weights).ravel()[table.pairs],
        singleton_weights=singleton_weights.ravel()[table.pairs],
        pooled=(weights * prior_counts - singleton_weights).sum(1),
        missing=(probabilities * is_missing).sum(1),
        expected_missing=(probabilities * miss_probabilities).sum(1),
        missing_variance=(probabilities**2 * miss_probabilities * (1 - miss_probabilities)).sum(1),
    )


class _PolicyEvaluator:
    """Dynamic programming for one policy. Masses are discounted."""

    def __init__(
        self,
        problem: ReturnProblem,
        model: CountDynamics,
        tables: list[_ClassTable],
        probabilities: ActionProbabilities,
        start_states: Int[np.ndarray, " E"],
    ) -> None:
        self.problem, self.model, self.tables = problem, model, tables
        self.probabilities, self.start_states = probabilities, start_states
        self.classes = np.searchsorted(model.step_boundaries, np.arange(problem.horizon), "right")

        @functools.lru_cache(1)
        def compute_weights(class_index: int, step: int, *scales: float) -> _StepWeights:
            return _compute_step_weights(tables[class_index], probabilities.values[step], *scales)

        self._compute_weights = compute_weights
        self.sampling_variance = 0.0
        self._singleton_scale = 1.0
        self._propagate_masses()
        # For another policy, the singletons may stand for no more than the mass that is missing.
        self._singleton_scale = min(self._replaceable_mass / max(self._singleton_mass, 1e-300), 1)
        self.unsupported_fraction = self._propagate_masses()

    def _get_weights(self, step: int, is_smoothed: bool = True) -> _StepWeights:
        prior_count = float(self.model.prior_count) * is_smoothed
        return self._compute_weights(
            self.classes[step],
            min(step, len(self.probabilities.values) - 1),
            prior_count,
            self._singleton_scale,
        )

    def _propagate_masses(self) -> float:
        """Fill `masses`, and return the fraction of the mass on unlogged pairs that chance does not explain.

        Chance is what this policy would leave unlogged, or what the logging policy did, by Good and Turing.
        """
        state_count = len(self.model.states)
        masses: np.ndarray = np.bincount(self.start_states, minlength=state_count) / len(self.start_states)
        class_masses, deviations = np.zeros((2, len(self.tables), state_count))
        self.masses: list[_StateVector] = []
        expected = self.missing_mass = self._replaceable_mass = self._singleton_mass = 0.0
        for step in range(self.problem.horizon):
            if masses.sum() <= 1e-12:
                break
            weights = self._get_weights(step)
            self.masses.append(masses)
            self.missing_mass += masses @ weights.missing
            counts = weights.table.state_counts
            self._replaceable_mass += masses @ (weights.missing * (counts > 1))
            self._singleton_mass += masses @ (
                weights.table.sum_by_state(weights.singleton_weights) * (1 - 1 / counts.clip(1))
            )
            expected += masses @ weights.expected_missing
            class_masses[self.classes[step]] += masses
            deviations[self.classes[step]] += masses * np.sqrt(weights.missing_variance)
            flows = weights.table.counts * weights.compute_row_weights(masses)
            masses = (
                self.problem.discount * np.bincount(weights.table.successors, flows, state_count + 1)[:-1]
            )
        self.total_mass = class_masses.sum()
        pair_counts = np.stack([table.pair_counts for table in self.tables])
        state_counts = pair_counts.sum(2)
        singletons, doubletons = ((pair_counts == count).sum(2) for count in (1, 2))
        row_masses = class_masses / state_counts.clip(1)
        # A state without rows follows the last row of a truncated episode. Chance explains that row's mass.
        is_unvisited = np.append(state_counts.sum(0) == 0, False)
        entry_count = self.model.counts @ is_unvisited[self.model.successors]
        unvisited_mass = (class_masses * (state_counts == 0)).sum()
        explained_mass = min(unvisited_mass, 2 * entry_count * self.total_mass / self.model.counts.sum())
        variance = np.square(deviations).sum()
        expected_masses = (
            np.array([expected - unvisited_mass, (row_masses * singletons).sum()]) + explained_mass
        )
        variances = variance + np.array([0, (row_masses**2 * (singletons + 2 * doubletons)).sum()])
        excess = self.missing_mass - expected_masses
        scores = excess / (np.sqrt(variances) + 1e-12)
        ramp = ((scores - _MIN_EXCESS_SCORE) / (_FULL_EXCESS_SCORE - _MIN_EXCESS_SCORE)).clip(0, 1)
        return float((ramp * excess).max() / max(self.missing_mass, 1e-300))

    def _back_up(
        self, weights: _StepWeights, values: _StateVector, missing_value: float | None = None
    ) -> tuple[_StateVector, Float[np.ndarray, " u"], _StateVector]:
        """Return the values one step earlier, the outcomes' values, and their means in each state."""
        table = weights.table
        targets = table.rewards + self.problem.discount * np.append(values, 0)[table.successors]
        means = table.average_by_state(targets)
        values = table.sum_by_state(weights.own * targets) + weights.pooled * means
        if missing_value is not None:
            values += self.unsupported_fraction * weights.missing * (missing_value - means)
        return values, targets, means

    def _limit_unlogged_pair(self, step: int, next_values: _StateVector) -> Float[np.ndarray, " 2"]:
        """Return the limits of its return. They are tighter if it can lead only to a state of the model."""
        problem, rows = self.problem, self.problem.rows
        if not problem.has_all_states or rows.states.shape[1] > 1 or not np.ptp(problem.limits[-2]):
            return problem.limits[step]
        if self.model.successors.max() == len(next_values):
            next_values = np.append(next_values, 0)
        limits = problem.limits[-2] + problem.discount * np.array([next_values.min(), next_values.max()])
        return limits.clip(*problem.limits[step])

    def compute_value(self, *, is_smoothed: bool = True, side: int | None = None) -> float:
        """Return the expected return. With a `side`, unsupported mass gets that limit of the returns."""
        values = np.zeros(len(self.model.states))
        for step in reversed(range(len(self.masses))):
            limit = None if side is None else self._limit_unlogged_pair(step, values)[side]
            values = self._back_up(self._get_weights(step, is_smoothed), values, limit)[0]
        return values[self.start_states].mean()

    def _estimate_row_noise(
        self, values: _StateVector, outcomes: Int[np.ndarray, " n"]
    ) -> tuple[Float[np.ndarray, " U"], float]:
        """Return the standard deviation of a row's target within its pair, pooled over the pair's state.

        Return also that of a pair's mean target, about its state's.
        """
        model = self.model
        targets = self.problem.rows.rewards + np.append(values, 0)[model.successors][outcomes]
        states = np.unique(model.pairs // model.table_shape[2], return_inverse=True)[1]
        row_states = states[outcomes]
        counts = np.bincount(row_states)
        deviations = targets - (np.bincount(row_states, targets) / counts)[row_states]
        squares = np.bincount(row_states, deviations**2)
        dof = len(targets) - len(counts)
        state_variance = squares.sum() / dof if dof else targets.var()
        (pair_squares,), pair_dof = sum_within_squares(np.asarray(model.pairs)[outcomes], targets[:, None])
        ratio = pair_squares / pair_dof / max(state_variance, 1e-300) if pair_dof else 1
        pairs = np.unique(model.pairs, return_inverse=True)[1][outcomes]
        pair_deviations = np.bincount(pairs, deviations) / np.bincount(pairs)
        pair_variance = (
            max(1 - ratio, 0) * pair_deviations @ pair_deviations / max(len(pair_deviations) - len(counts), 1)
        )
        return np.sqrt(min(ratio, 1) * (squares + state_variance) / counts)[states], float(
            pair_variance
        ) ** 0.5

    def compute_terms(self, outcomes: Int[np.ndarray, " n"]) -> _PolicyTerms:
        values, mean_values = np.zeros((2, len(self.model.states)))
        total_weights, influence = np.zeros((2, len(self.model.pairs)))
        # The standard deviations of the states' terms under one sampled action.
        action_deviations = np.zeros((len(self.probabilities.values), len(values)))
        missing_weights = np.zeros((len(self.tables), len(values)))
        for step, masses in reversed(list(enumerate(self.masses))):
            table = (weights := self._get_weights(step)).table
            mean_values += self.problem.discount * values * masses.sum() / self.total_mass
            values, targets, means = self._back_up(weights, values)
            pair_means = (
                np.bincount(table.pairs, table.counts * targets)[table.pairs]
                / table.pair_counts.ravel()[table.pairs]
            )
            squares = table.sum_by_state(weights.own * (pair_means - values[table.sources]) ** 2)
            action_deviations[min(step, len(action_deviations) - 1)] += masses * np.sqrt(squares)
            missing_weights[self.classes[step]] += masses * np.sqrt(
                weights.missing * (weights.missing + 1 / table.state_counts.clip(1))
            )
            own = masses[table.sources] * (weights.own - weights.singleton_weights)
            row_weights = weights.compute_row_weights(masses)
            total_weights[table.outcomes] += row_weights
            influence[table.outcomes] += own * (targets - pair_means)
            influence[table.outcomes] += (row_weights - own) * (targets - means[table.sources])
        self.sampling_variance = np.square(action_deviations).sum() / self.probabilities.sample_count
        row_noise, pair_noise = self._estimate_row_noise(mean_values, outcomes)
        return _PolicyTerms(
            value=values[self.start_states].mean(),
            unsmoothed_value=self.compute_value(is_smoothed=False),
            start_values=values[self.start_states],
            weights=total_weights,
            influence=influence,
            prior_influence=total_weights * row_noise,
            missing_influence=missing_weights * pair_noise,
        )


def _compute_score_interval(value: float, half_width: float, limits: Float[np.ndarray, " 2"]) -> np.ndarray:
    """Return Wilson's interval, which is longer on the side of `value` that is further from its limit."""
    span = limits[1] - limits[0]
    spread = (value - limits[0]) * (limits[1] - value)
    if not spread > 1e-12 * span**2:
        return value + np.array([-half_width, half_width])
    ratio = half_width**2 / spread
    center = value + ratio * limits.mean()
    return (center + np.array([-1, 1]) * np.hypot(half_width, ratio * span / 2)) / (1 + ratio)


def _compute_rare_parts(
    problem: ReturnProblem, model: CountDynamics, weights: Float[np.ndarray, " U"]
) -> Float[np.ndarray, " 2"]:
    """By the rule of three, a few rows of typical weight might have had the least or the greatest reward."""
    rewards, masses = problem.rows.rewards, model.counts * abs(weights)
    pair_squares, pair_dof = model.counts @ model.reward_variances, len(rewards) - len(np.unique(model.pairs))
    is_deterministic = not (pair_squares > 1e-20 * rewards.var() or model.prior_count) and np.ptp(rewards) > 0
    if not masses.any() or (is_deterministic and pair_dof >= _MIN_DETERMINISTIC_ROWS):
        return np.zeros(2)
    gaps = abs(problem.limits[-2, :, None] - model.reward_means)
    # The rows that are furthest from the limit determine the typical change.
    changes = gaps**2 @ (masses * abs(weights)) / (gaps @ masses).clip(1e-300)
    return problem.unseen_event_count * (changes if len(problem.actors) == 1 else np.full(2, changes.max()))


def _limit_by_class(
    problem: ReturnProblem, model: CountDynamics, tables: list[_ClassTable]
) -> Float[np.ndarray, " 2"]:
    """Return limits of the estimate that are tighter if some classes of steps have a constant reward."""
    ranges = np.tile(problem.limits[-2], (len(tables), 1))
    for index, table in enumerate(tables):
        if len(tables) > 1 and not (np.ptp(table.rewards) or model.reward_variances[table.outcomes].any()):
            ranges[index] = table.rewards[0]
    if (ranges == problem.limits[-2]).all():
        return np.array([-np.inf, np.inf])
    if problem.rows.terminated.any():
        ranges = np.c_[ranges[:, 0].clip(max=0), ranges[:, 1].clip(0)]
    steps = np.arange(problem.horizon)
    limits = problem.discount**steps @ ranges[np.searchsorted(model.step_boundaries, steps, "right")]
    return problem.combine_limits(np.tile(limits, (len(problem.actors), 1)))


def evaluate_in_count_model(
    problem: ReturnProblem, model: CountDynamics, outcomes: Int[np.ndarray, " n"]
) -> ModelReturn:
    """Estimate the problem's return. `outcomes` is the index of each row's outcome in `model`."""
    rows = problem.rows
    _, state_count, action_count = model.table_shape
    if (entry_count := problem.horizon * state_count * action_count) > MAX_POLICY_ENTRIES:
        raise ValueError(
            f"steps times states times actions is {entry_count:,}, past the limit of "
            f"{MAX_POLICY_ENTRIES:,.0f}; use a shorter horizon, or fewer states"
        )
    tables = _split_classes(model)
    start_states = np.asarray(model.pairs)[outcomes[rows.is_start]] // action_count % state_count
    observations = np.asarray(model.states)[:, : rows.observations.shape[1]]
    probabilities = [
        ActionProbabilities.tabulate(actor, observations, problem.horizon, action_count)
        for actor in problem.actors
    ]
    evaluators = [_PolicyEvaluator(problem, model, tables, table, start_states) for table in probabilities]
    policy_terms = [evaluator.compute_terms(outcomes) for evaluator in evaluators]
    terms = _PolicyTerms._make(
        np.tensordot(problem.signs, field, 1) for field in zip(*policy_terms, strict=True)
    )

    influence = terms.influence[outcomes] + terms.weights[outcomes] * (
        rows.rewards - model.reward_means[outcomes]
    )
    # Summing over clusters allows for noise that persists through an episode.
    variance = max(influence @ influence, np.square(np.bincount(rows.clusters, influence)).sum())
    variance += np.square(terms.prior_influence[np.unique(model.pairs, return_index=True)[1]]).sum()
    variance += np.square(terms.missing_influence).sum() + terms.start_values.var() / max(
        len(start_states) - 1, 1
    )
    variance += sum(evaluator.sampling_variance for evaluator in evaluators)
    noise_part = _STANDARD_ERROR_MULTIPLIER * problem.get_quantile(rows.clusters.max()) * np.sqrt(variance)
    intervals = [
        _compute_score_interval(value, noise_part, problem.value_limits)
        for value in (terms.value, terms.unsmoothed_value)
    ]
    # The observed range of rewards with continuous noise does not limit the mean of a pair with few rows.
    is_noisy = model.reward_variances.any() and len(np.unique(rows.rewards)) > min(
        _MAX_REWARD_LEVELS, len(outcomes) / 2
    )
    normal_interval = terms.value + np.array([-1, 1]) * noise_part * is_noisy
    interval = np.quantile([*intervals, normal_interval], [0, 1])
    interval = terms.value + np.array([-1, 1]) * np.hypot(
        interval - terms.value, _compute_rare_parts(problem, model, terms.weights)
    )
    if terms.weights.any() or terms.value:
        shifts = [
            [
                evaluator.compute_value(side=side) - own.value if evaluator.unsupported_fraction else 0
                for side in (0, 1)
            ]
            for evaluator, own in zip(evaluators, policy_terms, strict=True)
        ]
        interval += problem.combine_limits(np.array(shifts))
    has_excess_mass = any(evaluator.unsupported_fraction for evaluator in evaluators)
    return ModelReturn(
        value=terms.value,
        noise_part=noise_part,
        # An unsupported pair may have any reward, whatever its class's logged ones.
        interval=interval if has_excess_mass else interval.clip(*_limit_by_class(problem, model, tables)),
        unsupported_mass=max(evaluator.missing_mass / evaluator.total_mass for evaluator in evaluators),
        has_excess_mass=has_excess_mass,
        weights=terms.weights[outcomes],
        required_limits=tuple(normal_interval),
    )
