"""Fitted Q-iteration (Algorithm 3) from a simulator or a log."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from pkjax._src.core.devices import run_on_input_mesh
from pkjax._src.core.precision import cast_to_default
from pkjax._src.core.rows import get_bucket_size, pad_with_copies
from pkjax._src.core.validation import is_traced
from pkjax._src.learning.confidence_sets import bound_extreme_means
from pkjax._src.learning.learned import Learned
from pkjax._src.learning.q_function import GreedyPolicy
from pkjax._src.learning.q_iteration import (
    QIterationOptions,
    QIterationResult,
    build_q_problem_from_log,
    run_q_iteration,
    run_q_iteration_on_queries,
)
from pkjax._src.learning.query_design import (
    Queries,
    aggregate_reward_samples,
    build_default_mdp_kernel,
    build_empirical_design,
    build_finite_queries,
    build_queries_by_exploration,
    build_queries_from_design,
    create_oracle,
    estimate_initial_value,
    validate_design,
)
from pkjax._src.learning.regret_bounds import RegretStatistics
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.oracle import StoredOutcomes, get_all_rewards
from pkjax._src.mdp.policies import tabulate_deterministic_policy
from pkjax._src.mdp.simulator import FiniteSimulator, Simulator


def _build_learned_result(
    result: QIterationResult,
    options: QIterationOptions,
    value: Float[Array, ""] | None,
    extreme_means: Float[np.ndarray, " 2"] | None,
) -> Learned:
    statistics = RegretStatistics(
        radii=options.stated_radius,
        reward_range=result.observed_reward_range,
        max_feature_norm=result.max_feature_norm,
        reward_samples=None,
        extreme_means=extreme_means,
    )
    return Learned(
        _values=result.policy,
        _table=None,
        _value=value,
        queries=0,
        kernel=result.policy.basis.kernel,
        radius=result.radii,
        rank=result.rank,
        design=None,
        reward=None,
        _regret_statistics=statistics,
    )


def _estimate_log_value(log: Transitions, policy: GreedyPolicy) -> Float[Array, ""] | None:
    """Return the mean fitted value of the log's start states, or None if they are unknown."""
    if (starts := log.starts) is None:
        return None
    if is_traced(log):
        return (policy.value(0, log.observations) * starts).sum() / starts.sum()
    if not starts.any():
        return None
    observations = np.asarray(log.observations)[np.asarray(starts)]
    # Two sizes for each bucket of the log, so that the number of episodes rarely causes a compilation.
    size = get_bucket_size(len(log))
    padded = pad_with_copies(observations, size // 8 if len(observations) <= len(log) // 8 else size)
    return cast_to_default(np.asarray(policy.value(0, padded))[: len(observations)].mean())


def _learn_from_log(log: Transitions, options: QIterationOptions) -> Learned:
    result = run_q_iteration(build_q_problem_from_log(log, options), options.progress)
    policy = result.policy._replace(column_names=log.column_names, action_names=log.action_names)
    result = result._replace(policy=policy)
    extreme_means = None if is_traced(log) else bound_extreme_means(log.rewards)
    return _build_learned_result(result, options, _estimate_log_value(log, result.policy), extreme_means)


def _learn_from_simulator(
    simulator: Simulator,
    samples: int | None,
    key: Array | None,
    design: Any,
    options: QIterationOptions,
    reuse: bool,
) -> Learned:
    oracle, samples = create_oracle(simulator, samples, key, options)
    design = validate_design(design)

    def learn_policy(queries: Queries) -> GreedyPolicy:
        outcomes = oracle.sample_outcomes(queries.states, queries.actions, reuse=reuse)
        return run_q_iteration_on_queries(oracle, queries, outcomes, options).policy

    if isinstance(simulator, FiniteSimulator):
        queries = build_finite_queries(design, simulator.mdp, oracle, samples)
        if options.kernel is None:
            options = options._replace(kernel=build_default_mdp_kernel(simulator.mdp))
    elif design is None:
        queries = build_queries_by_exploration(oracle, samples, learn_policy, options.progress)
    else:
        queries = build_queries_from_design(design, oracle, samples)
    outcomes = oracle.sample_outcomes(queries.states, queries.actions, reuse=reuse)
    result = run_q_iteration_on_queries(oracle, queries, outcomes, options)
    extreme_means = None
    if isinstance(outcomes, StoredOutcomes):
        # Without `reuse`, the oracle shares one batch between steps only if the outcomes are noiseless.
        is_exact = simulator.deterministic or (outcomes.is_stationary and not reuse and simulator.horizon > 1)
        extreme_means = bound_extreme_means(outcomes.batches.rewards, is_exact=is_exact)
    value = estimate_initial_value(oracle, result.policy)
    learned = _build_learned_result(result, options, value, extreme_means)
    learned = learned._replace(queries=oracle.query_count)
    if not isinstance(simulator, FiniteSimulator):
        return learned._replace(design=queries.to_measure())

    mdp = simulator.mdp
    # A reused batch has only step 0's rewards.
    rewards = get_all_rewards(outcomes, 1 if reuse else mdp.horizon)
    reward_samples = aggregate_reward_samples(simulator, queries, rewards)
    table = tabulate_deterministic_policy(result.policy, mdp.features, mdp.shape[1], mdp.horizon)
    return learned._replace(
        _table=table._replace(is_discounted=result.policy.is_discounted),
        _regret_statistics=learned._regret_statistics._replace(reward_samples=reward_samples),
        design=build_empirical_design(queries, mdp),
    )


@run_on_input_mesh
def fitted_q(
    source: Simulator | Transitions,
    *,
    samples: int | None = None,
    key: Array | None = None,
    design: Any = None,
    horizon: int | None = None,
    kernel: Any = None,
    radius: ArrayLike | str = "auto",
    discount: ArrayLike = 1.0,
    reuse: bool = False,
    rank: int | None = None,
    progress: bool = False,
) -> Learned:
    """Learn a policy from a simulator or a log by fitted Q-iteration (Algorithm 3).

    Args:
        source: A `Simulator`, which needs `samples` and `key`, or a `Transitions` log, which needs
            `horizon` or a `discount` below 1.
        samples: The number of design points. A simulator is queried at the same points for every step, and
            only once in total if it is deterministic.
        key: The random key for a simulator.
        design: Where to query a simulator: a `Measure` or a sampler `design(key, n)` on states or on states
            followed by actions, a `Box` of states, or an adaptive sampler from `pk.theory`. By default the
            states are found by exploration.
        horizon: The number of steps H to plan for. A simulator has its own. If it is omitted with a log,
            the policy is stationary: Q is backed up until `discount ** H <= 1e-5`, and used at every step.
        kernel: A kernel on observations followed by actions. By default it is scaled to the data.
        radius: A scalar B bounds the norm of each step's reward, and gives Q the radius
            `B * (horizon - step)` of eq. (30). An array `[H]` bounds the norm of each step's Q. "auto"
            cross-validates each step, and keeps values within the range that the rewards allow. Without a
            horizon, B gives Q the radius `B / (1 - discount)`.
        discount: The discount factor, from 0 to 1, and at most 0.9999 without a horizon. If it is below 1,
            the policy acts at any step.
        reuse: Whether to use one batch of simulator outcomes for all steps.
        rank: The number of Nystrom centers, as in `fit`.
        progress: Whether to show progress bars.

    Returns:
        The greedy policy, with its action values and regret bound.

    Raises:
        TypeError: If `source` has another type, lacks a required argument or gets one that does not apply.
        ValueError: If an argument is out of range, or a reward, observation or kernel value is not finite.

    Example:
        >>> log = pk.Transitions([0, 0], [0, 1], [1.0, 2.0], [0, 0], [False, False])
        >>> fitted_q(log, horizon=3).q(0, [0]).round().tolist()
        [[5.0, 6.0]]
        >>> fitted_q(log, discount=0.9).q(1000, [0]).round().tolist()
        [[19.0, 20.0]]
    """
    if isinstance(source, FiniteMDP):
        raise TypeError("source must be a Simulator or Transitions; pass mdp.simulator(noise=...)")
    if isinstance(source, Simulator):
        if horizon is not None and horizon != source.horizon:
            raise ValueError(f"horizon is {horizon}, but the simulator's is {source.horizon}; omit horizon")
        horizon = source.horizon
    elif not isinstance(source, Transitions):
        raise TypeError(
            f"source must be a Simulator or Transitions, got {type(source).__name__}; "
            "see pk.envs.simulator and pk.data.transitions"
        )
    elif samples is not None or design is not None:
        raise TypeError("samples and design apply only to a simulator; omit them with a log")
    options = QIterationOptions.from_arguments(
        horizon,
        kernel=kernel,
        radius=radius,
        discount=discount,
        rank=rank,
        progress=progress,
    )
    if isinstance(source, Simulator):
        return _learn_from_simulator(source, samples, key, design, options, reuse)
    return _learn_from_log(source, options)
