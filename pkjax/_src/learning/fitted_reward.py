"""The fitted reward algorithm (Algorithm 2)."""

import math
from typing import Any

import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from pkjax._src.core.precision import cast_to_default, run_in_float64
from pkjax._src.core.pytree import take_rows
from pkjax._src.core.rows import pad_queries
from pkjax._src.core.validation import as_bounded_float
from pkjax._src.design.complexity import compute_quick_complexity
from pkjax._src.design.design_spaces import Access, validate_access
from pkjax._src.domains import Box
from pkjax._src.kernels.gram import compute_max_point_norm, gram_product
from pkjax._src.learning.adaptive_sampling import Sampler
from pkjax._src.learning.confidence_sets import RewardSamples, bound_extreme_means
from pkjax._src.learning.default_kernels import build_default_kernel
from pkjax._src.learning.learned import Learned
from pkjax._src.learning.q_function import UNSUPPORTED_ACTION_MARGIN, GreedyPolicy
from pkjax._src.learning.q_iteration import (
    QIterationOptions,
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
    get_query_pair_indices,
    validate_design,
)
from pkjax._src.learning.regret_bounds import RegretStatistics
from pkjax._src.mdp.conversion import get_action_dim
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.oracle import Oracle, get_all_rewards
from pkjax._src.mdp.planning import compute_optimal_action_values
from pkjax._src.mdp.policies import TablePolicy, TableValues
from pkjax._src.mdp.simulator import FiniteSimulator, Simulator
from pkjax._src.measures import Measure
from pkjax._src.regression.fit import Fit, as_radius, fit

# Planning in a simulator uses `samples` points, clipped to this range.
_PLANNING_POINT_RANGE = 4000, 10_000

_compute_float64_action_values = run_in_float64(compute_optimal_action_values)


def _plan_finite_mdp(reward: Fit, samples: RewardSamples) -> Float[np.ndarray, "H S A"]:
    """Return the optimal action values for the fitted rewards."""
    mdp = samples.mdp
    rewards = reward.function.evaluate_float64(mdp.points)
    is_sampled = samples.counts > 0
    # The fit is 0 at a pair whose kernel value with every sampled pair is 0. Rank such pairs last.
    is_supported = np.asarray(gram_product(reward.kernel, mdp.points, mdp.points, 1.0 * is_sampled)) != 0
    min_rewards = np.minimum(rewards, samples.means)[:, is_sampled].min(1, keepdims=True)
    margin = UNSUPPORTED_ACTION_MARGIN * (np.abs(rewards).max() or 1)
    rewards = np.where(is_sampled | is_supported, rewards, np.minimum(min_rewards - margin, 0))
    return np.asarray(_compute_float64_action_values(mdp.dynamics, rewards.reshape(-1, *mdp.shape)))


def _plan_with_q_iteration(oracle: Oracle, reward: Fit, samples: int, progress: bool) -> GreedyPolicy:
    """Plan with the default kernel, since the reward's kernel may ignore the action, as in Proposition 4."""
    options = QIterationOptions.from_arguments(oracle.horizon, progress=progress)

    def learn_policy(queries: Queries) -> GreedyPolicy:
        outcomes = oracle.sample_outcomes(queries.states, queries.actions)
        return run_q_iteration_on_queries(oracle, queries, outcomes, options, reward.function).policy

    point_count = int(np.clip(samples, *_PLANNING_POINT_RANGE))
    return learn_policy(build_queries_by_exploration(oracle, point_count, learn_policy, progress))


def _check_episodic_arguments(mdp: FiniteMDP | Simulator, design: Any) -> None:
    if not isinstance(mdp, FiniteMDP):
        raise TypeError(f'with access="episodic", mdp must be a FiniteMDP; got {type(mdp).__name__}')
    if isinstance(design, Measure | Box | Sampler):
        raise TypeError(
            'with access="episodic", design must be a policy, such as the design_policy of pk.complexity; '
            f"got {type(design).__name__}"
        )
    if (rewards := mdp.get_rewards()).ndim == 3 and (rewards != rewards[0]).any():
        raise ValueError(
            'access="episodic" pools the rows of all steps, so rewards must be the same at every step; '
            "add the step to the state"
        )


def _collect_episodes(
    oracle: Oracle, policy: Float[np.ndarray, "H S A"], episode_count: int
) -> tuple[Queries, Float[np.ndarray, "1 n"]]:
    """Run `policy` from the initial distribution, and return the pairs and the rewards of all rows."""
    rng = oracle.make_rng()
    cdfs = policy.cumsum(2)[..., :-1]
    states, is_running = oracle.sample_initial_states(episode_count), np.ones(episode_count, bool)
    batches = []
    for step in range(oracle.horizon):
        quantiles = rng.random((episode_count, 1))
        actions = (cdfs[step, states[:, 0].astype(int)] <= quantiles).sum(1, np.float64, keepdims=True)
        # Terminated episodes stay in the batch, so that its shape is constant. Their rows are discarded.
        result = oracle.step(step, states, actions)
        batches.append((states[is_running], actions[is_running], result.rewards[is_running]))
        states, is_running = result.states, is_running & ~result.done
    states, actions, rewards = map(np.concatenate, zip(*batches, strict=True))
    return Queries.from_pairs(states, actions), rewards[None]


def _repeat_fit(reward: Fit, column_count: int) -> Fit:
    """Return `column_count` copies of the only column of `reward`."""
    columns = take_rows(reward._replace(function=reward.function.coefficients), np.zeros(column_count, int))
    return columns._replace(function=reward.function._replace(coefficients=columns.function))


def fitted_reward(
    mdp: FiniteMDP | Simulator,
    *,
    samples: int,
    key: Array,
    access: Access = "generative",
    design: Any = None,
    kernel: Any = None,
    radius: ArrayLike | str = "auto",
    noise: float = 1.0,
    rank: int | None = None,
    progress: bool = False,
) -> Learned:
    """Fit each step's reward from noisy samples, and plan with the known dynamics (Algorithm 2).

    Args:
        mdp: A `FiniteMDP`, with exact planning, or a `Simulator`, with planning by fitted Q-iteration.
        samples: The number of reward samples for each step. With episodic access, the number of episodes.
        key: The random key.
        access: "generative" samples any pair at any step. "episodic", for a `FiniteMDP` whose rewards are the
            same at every step, runs complete episodes and fits one reward to all their rows.
        design: Where to sample, as in `fitted_q`. The default is the design that `complexity` finds for a
            `FiniteMDP`, and an even cover of the reachable states for a `Simulator`. With episodic access it
            is the policy to run, by default the `design_policy` that `complexity` finds.
        kernel: A kernel on observations followed by actions. By default it is scaled to the data.
        radius: The maximum RKHS norm of each step's reward: a scalar, an array `[H]` or "auto".
        noise: The standard deviation of the Gaussian noise added to each sample.
        rank: The number of Nystrom centers, as in `fit`.
        progress: Whether to show progress bars.

    Returns:
        The optimal policy for the fitted rewards. Its `queries` counts only the reward samples.

    Raises:
        TypeError: If `mdp` or `design` has an unsupported type, or an argument is traced.
        ValueError: If an argument is out of range, or if access is episodic and the rewards vary by step.

    Example:
        >>> arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 1.0]])
        >>> result = fitted_reward(arms, samples=400, key=jax.random.key(0), design=pk.Measure(arms.points))
        >>> result.policy.table.tolist(), result.queries
        ([[[0.0, 1.0]]], 400)
        >>> fitted_reward(arms, samples=400, key=jax.random.key(0), access="episodic").policy.table.tolist()
        [[[0.0, 1.0]]]
    """
    validate_access(access)
    noise = as_bounded_float(noise, "noise", 0, math.inf)
    if isinstance(mdp, FiniteSimulator):
        noise = math.hypot(mdp.noise, noise)
        mdp = mdp.mdp
    if not isinstance(mdp, FiniteMDP | Simulator):
        raise TypeError(f"mdp must be a FiniteMDP or a Simulator; got {type(mdp).__name__}")
    simulator = FiniteSimulator(mdp, noise) if isinstance(mdp, FiniteMDP) else mdp
    oracle, samples = create_oracle(simulator, samples, key, kernel, radius)
    if is_episodic := access == "episodic":
        _check_episodic_arguments(mdp, design)
    else:
        design = validate_design(design)
    radii = as_radius(radius, mdp.horizon, "step")

    rewards = None
    if isinstance(mdp, FiniteMDP):
        kernel = build_default_mdp_kernel(mdp) if kernel is None else kernel
        if design is None:
            row_count = samples * mdp.horizon if is_episodic else samples
            eps = (noise / float(radii.mean()) if noise and radii is not None else 1) / math.sqrt(row_count)
            result = compute_quick_complexity(
                mdp, kernel=kernel, eps=eps, key=oracle.draw_key(), access=access, progress=progress
            )
            design = result.design_policy if is_episodic else result.design
        if is_episodic:
            queries, rewards = _collect_episodes(oracle, np.asarray(mdp.tabulate_policy(design)), samples)
            radius = radius if radii is None else radii.min()
        else:
            queries = build_finite_queries(design, mdp, oracle, samples)
        points = mdp.points[get_query_pair_indices(queries, mdp)]
    else:
        if design is None:
            queries = build_queries_by_exploration(oracle, samples, None, progress)
        else:
            queries = build_queries_from_design(design, oracle, samples)
        points = queries.compute_points(oracle)
        if kernel is None:
            observations = points[:, : -get_action_dim(oracle.space)]
            kernel = build_default_kernel(observations, queries.weights, oracle.space)
    if rewards is None:
        rewards = get_all_rewards(oracle.sample_outcomes(queries.states, queries.actions), mdp.horizon)
    if not isinstance(simulator, FiniteSimulator):
        rewards = rewards + noise * oracle.make_rng().standard_normal(rewards.shape)
    reward = fit(points, rewards.T, kernel=kernel, radius=radius, weights=queries.weights, rank=rank)

    action_values: GreedyPolicy | TableValues
    reward_samples = table = None
    if isinstance(simulator, FiniteSimulator):
        mdp = simulator.mdp
        reward_samples = aggregate_reward_samples(simulator, queries, rewards)
        if is_episodic:
            reward = _repeat_fit(reward, mdp.horizon)
            means = reward_samples.means.repeat(mdp.horizon, 0)
            reward_samples = reward_samples._replace(means=means, is_pooled=True)
        q = _plan_finite_mdp(reward, reward_samples)
        table = TablePolicy(np.eye(mdp.shape[1])[q.argmax(-1)], mdp.features)
        action_values = TableValues(q, mdp.features)
        value = cast_to_default(mdp.initial @ q[0].max(1))
        design = build_empirical_design(queries, mdp)
    else:
        action_values = _plan_with_q_iteration(oracle, reward, samples, progress)
        value = estimate_initial_value(oracle, action_values)
        design = queries.to_measure()
    statistics = RegretStatistics(
        radii=radii,
        reward_range=np.array([rewards.min(), rewards.max()]),
        max_feature_norm=compute_max_point_norm(reward.kernel, *pad_queries(points)),
        reward_samples=reward_samples,
        extreme_means=bound_extreme_means(rewards),
    )
    return Learned(
        _values=action_values,
        _table=table,
        _value=value,
        queries=rewards.size,
        kernel=reward.kernel,
        radius=reward.radius,
        rank=rank,
        design=design,
        reward=reward,
        _regret_statistics=statistics,
    )
