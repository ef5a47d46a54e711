"""Population policy-gradient search for the worst policy in a simulator.

Every iteration runs B slots of m episodes. As the population shrinks, the surviving policies fill the free
slots, so the variance of their gradients and scores decreases with no recompilation.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pkjax._src.core.devices import shard_along_axis
from pkjax._src.core.progress import ProgressCallback
from pkjax._src.core.pytree import static, take_rows
from pkjax._src.core.tracing import TracedFunction
from pkjax._src.core.validation import AnyArray, as_positive_int, get_array_namespace
from pkjax._src.domains import Box, Cell
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.lengthscales import compute_weighted_mean, compute_weighted_std
from pkjax._src.kernels.operators import BlockPartition
from pkjax._src.linalg.floating_point import safe_divide
from pkjax._src.mdp.conversion import ActionSpace, convert_lists_to_arrays, get_action_dim
from pkjax._src.mdp.environment import BoundedEnvironment
from pkjax._src.mdp.environment_loading import is_environment
from pkjax._src.mdp.networks import DefaultNetwork, Network, UserNetwork, get_output_count
from pkjax._src.mdp.policies import NetworkPolicy, sample_actions
from pkjax._src.mdp.rollouts import (
    BatchedEnv,
    EpisodicEnv,
    FinalStates,
    GradientTerms,
    HostEnv,
    Trajectory,
    compute_policy_gradient,
    make_action_sampler,
    make_batched_env,
    run_rollouts,
)
from pkjax._src.mdp.simulator import Simulator
from pkjax._src.measures import Measure
from pkjax._src.response.solve import forbid_output_derivatives
from pkjax._src.search.abstract_family import (
    BuiltinFamily,
    GradientSearch,
    Index,
    Maximizer,
    MultiStartResult,
    Objective,
    Params,
    SearchOptions,
    SearchResult,
    make_response_objective,
    squeeze_batch,
)
from pkjax._src.search.batched_response import Factorization
from pkjax._src.search.gradient_families import bound_embedding_norm

_EpisodeValues = Float[Array, "B m"]
_SlotIndices = Int[Array, " B"]

# The episodes of a group share the simulator's random keys, and their mean reward is their baseline.
_BASELINE_GROUP_SIZE = 8
_DEFAULT_LEARNING_RATE = 0.02
# Relative to the standard deviation of the advantages. With less, actions in rare states stop changing.
_INITIAL_ENTROPY_WEIGHT = 0.7
# The standard deviation of continuous actions, in half-widths of their box.
_INITIAL_ACTION_NOISE = 0.4
_FINAL_ACTION_NOISE = 0.05
_GRADIENT_ESTIMATORS = "auto", "pathwise", "score"
# The population of each generation, and the survivors in it, as fractions of the start count.
_POPULATION_FRACTIONS = 1 / np.array([1, 1, 1, 2, 2, 4, 4, 8, 16, np.inf])
_SURVIVOR_FRACTIONS = 1 / np.array([1, 1, 2, 4, 4, 8, 8, 16, 32, np.inf])
# The number of kernel values for the independent episodes that give the lower bound.
_MAX_VALIDATION_KERNEL_ENTRIES = 4e8


class _RolloutConfig(NamedTuple):
    start_count: int
    episodes_per_slot: int
    iteration_count: int
    # The number of episodes that represent a policy's distribution, and that a pilot run takes.
    particle_count: int
    max_rollouts: int


_JAX_ROLLOUT_CONFIG = _RolloutConfig(
    start_count=32, episodes_per_slot=64, iteration_count=300, particle_count=2048, max_rollouts=2**17
)
_HOST_ROLLOUT_CONFIG = _RolloutConfig(
    start_count=8, episodes_per_slot=16, iteration_count=100, particle_count=512, max_rollouts=2048
)


class PolicySample(NamedTuple):
    """A policy, and its empirical distribution at its target step."""

    policy: NetworkPolicy
    member: Measure


def _make_change_detector(simulator: Simulator) -> Callable[[], bool]:
    """Return a function that tests whether `simulator` has changed since this call, by three traces."""
    with jax.ensure_compile_time_eval():
        key = jax.random.key(0)
        state = convert_lists_to_arrays(simulator.initial(key))
    action = simulator.actions.low if isinstance(simulator.actions, Box) else np.int32(0)
    calls = (
        (simulator.initial, key),
        (simulator.step, key, np.int32(0), state, action),
        (simulator.observe, state),
    )

    def compute_fingerprint(call: tuple[Any, ...]) -> object:
        # A function that JAX can't trace runs in Python, and so is never stale.
        with contextlib.suppress(Exception):
            return TracedFunction.create(*call).compute_fingerprint()
        return None

    fingerprints = list(map(compute_fingerprint, calls))
    # A function whose consecutive traces differ has a host random generator, and also runs in Python.
    return lambda: any(
        fingerprint != (current := compute_fingerprint(call)) and current == compute_fingerprint(call)
        for call, fingerprint in zip(calls, fingerprints, strict=True)
    )


def _build_network(policy: Any, env: BatchedEnv) -> Network:
    if policy is None:
        return DefaultNetwork(np.zeros(env.feature_count), np.ones(env.feature_count), env.space)
    return UserNetwork.from_policy(policy, env.feature_count, get_output_count(env.space))


def _make_episodic_env(source: Any, horizon: int | None, search_steps: int | None) -> EpisodicEnv:
    env = source if isinstance(source, BoundedEnvironment) else BoundedEnvironment(source, horizon)
    return EpisodicEnv(
        space=env.actions,
        horizon=env.horizon,
        feature_count=env.feature_count,
        dtype=env.dtype,
        environment=env,
        search_steps=None if search_steps is None else as_positive_int(search_steps, "search_steps"),
    )


@final
class Policies(BuiltinFamily):
    """A simulator's state-action distributions at every step, for all parameters of a policy network.

    Args:
        simulator: A `Simulator`, or for `worst_case` a gymnasium environment or id, which may be vectorized.
            Only an environment's `reset` and `step` are called.
        policy: A flax linen or nnx module, called as `(observation)` or `(step, observation)`, or a pair
            `(init, apply)` with `apply(params, step, observation)`. It returns logits, or an action that is
            clipped to the box. The default is a built-in network, or in an environment a table over the
            nearest observed states.
        rollouts: The number of independent episodes that give the lower confidence bound. The default
            depends on the cost of an episode.
        gradients: The policy gradient estimator: `"pathwise"`, `"score"`, or `"auto"`, which uses both if
            the simulator is differentiable and `"score"` otherwise.
        horizon: The number of steps in an episode. The default is the simulator's, or the time limit.
        search_steps: The maximum number of an environment's steps in the search. The episodes for `rho` and
            `lower` are additional. The default is `500 * horizon`, clipped to between 10,000 and 50,000.

    Raises:
        TypeError: If `simulator` is neither a `Simulator` nor an environment.
        ValueError: If `gradients` is unknown, or is `"pathwise"` without a `Box` of actions and a
            differentiable step, or an environment has no horizon or has an unsupported space.

    Example:
        >>> Policies(pk.Simulator(lambda key, h, x, a: (x + a, 0, False), lambda key: 0.0, pk.Box(-1, 1), 5))
        Policies(actions=Box(low=[-1], high=[1]), horizon=5, gradients='auto')
    """

    env: BatchedEnv
    network: Network
    rollouts: int | None = static()
    # "auto" only where both estimators are possible.
    gradients: str = static()
    _is_sampled = True

    def __init__(
        self,
        simulator: Any,
        policy: Any = None,
        *,
        rollouts: int | None = None,
        gradients: str = "auto",
        horizon: int | None = None,
        search_steps: int | None = None,
    ) -> None:
        if not (isinstance(simulator, Simulator | BoundedEnvironment) or is_environment(simulator)):
            raise TypeError(
                f"simulator must be a pk.Simulator, or a gymnasium environment or id; got {simulator!r}. "
                "Pass a FiniteMDP directly as the family"
            )
        if gradients not in _GRADIENT_ESTIMATORS:
            raise ValueError(f"gradients must be one of {_GRADIENT_ESTIMATORS}; got {gradients!r}")
        if not isinstance(simulator, Simulator):
            env: BatchedEnv = _make_episodic_env(simulator, horizon, search_steps)
        elif search_steps is not None:
            raise ValueError("search_steps applies to an environment; for a Simulator pass iterations=")
        else:
            simulator = simulator if horizon is None else dataclasses.replace(simulator, horizon=horizon)
            env = make_batched_env(simulator)
        estimator = gradients if gradients != "score" and env.is_differentiable else "score"
        if gradients == "pathwise" and estimator == "score":
            raise ValueError(
                'gradients="pathwise" needs a Box of actions and a step that jax.grad can differentiate; '
                'use "score"'
            )
        network = _build_network(policy, env)
        rollouts = None if rollouts is None else as_positive_int(rollouts, "rollouts")
        self._set_fields(env=env, network=network, rollouts=rollouts, gradients=estimator)
        if isinstance(env, EpisodicEnv):
            return
        has_changed = _make_change_detector(simulator)
        unchanged = self._replace()

        def retrace() -> Policies:
            if has_changed():
                return Policies(simulator, policy, rollouts=rollouts, gradients=gradients)
            return unchanged if policy is None else unchanged._replace(network=_build_network(policy, env))

        self._set_fields(_retrace_fn=retrace)

    @property
    def horizon(self) -> int:
        """The number of steps in an episode."""
        return self.env.horizon

    @property
    def point_dim(self) -> int:
        """The number of columns in a point: an observation followed by an action."""
        return self.env.feature_count + get_action_dim(self.env.space)

    def __repr__(self) -> str:
        return f"Policies(actions={self.env.space}, horizon={self.horizon}, gradients={self.gradients!r})"

    def _get_points(self) -> Float[np.ndarray, "0 D"]:
        return np.empty((0, self.point_dim), self.env.dtype)

    def _get_horizon(self) -> int:
        return self.horizon

    def _get_action_space(self) -> ActionSpace:
        return self.env.space

    def _build_search(self, blocks: BlockPartition | None, steps: tuple[int, ...] | None) -> "PolicySearch":
        return PolicySearch(self, steps or tuple(range(self.horizon)))

    def _build_maximizer(self, params: PolicySample, index: Index) -> Maximizer:
        if isinstance(self.env, EpisodicEnv):
            return Maximizer(params.member, index, params.policy, getattr(params.policy, "params", None))
        # Sampled episodes are not differentiable in the arrays that the simulator closes over.
        rho = functools.reduce(forbid_output_derivatives, jax.tree.leaves(self), params.member)
        return Maximizer(rho=rho, worst_index=index, policy=params.policy, params=params.policy.params)


class _TrainingSchedule(NamedTuple):
    # For each generation, the number of policies, and how many of them are survivors rather than mutants.
    population_sizes: Int[np.ndarray, " generations"]
    survivor_counts: Int[np.ndarray, " generations"]
    # The number of iterations in a generation.
    generation_length: int
    episodes_per_slot: int
    steps: tuple[int, ...]

    @property
    def iteration_count(self) -> int:
        return self.generation_length * len(self.population_sizes)


class _Goals(NamedTuple):
    """In the first generation some policies train to reach a point, so they find different local maxima."""

    points: Float[Array, "B D"]
    is_active: Bool[Array, " B"]
    point_std: Float[Array, " D"]

    def build_measures(self, point_count: int) -> Measure:
        points = self.points[:, None].repeat(point_count, 1)
        return Measure._create_unchecked(
            points=points, weights=jnp.full_like(points[..., 0], 1 / point_count)
        )


class _TrainingState(NamedTuple):
    policies: NetworkPolicy
    optimizer_state: optax.OptState
    # Each slot's previous episodes. Their witness scores the next ones, so that scores have no upward bias.
    members: Measure
    scores: Float[Array, " B"]

    def rank_policies(self, population_size: Array | int) -> _SlotIndices:
        is_in_population = jnp.arange(len(self.scores)) < population_size
        return jnp.argsort(-jnp.where(is_in_population, jnp.nan_to_num(self.scores), -jnp.inf))


def _build_empirical_measures(final_states: FinalStates, dtype: DTypeLike) -> Measure:
    weights = final_states.is_alive.astype(dtype) / final_states.is_alive.shape[-1]
    return Measure._create_unchecked(points=final_states.points.astype(dtype), weights=weights)


def _compute_advantages(rewards: _EpisodeValues) -> _EpisodeValues:
    groups = rewards.reshape(len(rewards), -1, _BASELINE_GROUP_SIZE)
    return (groups - groups.mean(2, keepdims=True)).reshape(rewards.shape)


def _normalize_gradient(gradient: Params) -> Params:
    """Scale one policy's gradient to norm 1, since rare large ones would stall an adaptive optimizer."""
    max_entry = optax.tree.max(jax.tree.map(jnp.abs, gradient))
    gradient = jax.tree.map(lambda leaf: safe_divide(leaf, max_entry), gradient)
    return jax.tree.map(lambda leaf: safe_divide(leaf, optax.tree.norm(gradient)), gradient)


def _mutate_target_steps(target_steps: Array, steps: tuple[int, ...], key: Array) -> Int[Array, " B"]:
    """Move each target to another of `steps`, usually a near one and more often a later one."""
    indices = jnp.searchsorted(np.array(steps), target_steps)
    noise = jax.random.normal(key, target_steps.shape) + 0.4
    offsets = jnp.sign(noise) * jnp.ceil(noise**2 * (indices + 2) / 5)
    step_array = jnp.asarray(steps, target_steps.dtype)
    return step_array[(indices + offsets.astype(indices.dtype)).clip(0, len(steps) - 1)]


def _compute_episode_rewards(
    objective: Objective, witnesses: Any, goals: _Goals, points: Float[Array, "B m D"], is_alive: Array
) -> _EpisodeValues:
    points = points.astype(goals.points.dtype)
    # A witness is flat far from its goal, so an inverse-distance term shapes the reward.
    offsets = safe_divide(points - goals.points[:, None], goals.point_std)
    shaping = 0.1 * goals.is_active[:, None] * jax.lax.rsqrt(0.1 + (offsets**2).mean(2))
    return jnp.where(is_alive, jax.vmap(objective.evaluate_witness)(witnesses, points) + shaping, 0)


def _average_by_policy(values: Array, policy_indices: _SlotIndices) -> Array:
    """Return the mean of `values` over each policy's slots."""
    slot_counts = jnp.bincount(policy_indices, length=len(policy_indices)).astype(values.dtype)
    return safe_divide(jax.ops.segment_sum(values, policy_indices, len(policy_indices)).T, slot_counts).T


class _Trainer(NamedTuple):
    family: Policies
    objective: Objective
    goals: _Goals
    schedule: _TrainingSchedule
    optimizer: optax.GradientTransformationExtraArgs
    report_progress: ProgressCallback

    def _build_gradient_terms(
        self,
        rewards: _EpisodeValues,
        point_gradients: Float[Array, "B m D"],
        target_steps: Int[Array, " B"],
        policy_indices: _SlotIndices,
        remaining_fraction: Array,
    ) -> GradientTerms:
        estimator = self.family.gradients
        advantages = _compute_advantages(rewards).astype(np.float32)
        entropy_weights = _INITIAL_ENTROPY_WEIGHT * remaining_fraction**2 * advantages.std(1)
        return GradientTerms(
            advantages=advantages,
            entropy_weights=(entropy_weights / jnp.sqrt(target_steps + 1.0)).astype(np.float32),
            point_gradients=None if estimator == "score" else point_gradients,
            # A pathwise gradient ignores terminations and discontinuities, so with "auto" a quarter of the
            # policies use the score function.
            is_pathwise=(estimator != "score") & ((estimator == "pathwise") | (policy_indices % 4 != 1)),
        )

    def run_iteration(self, state: _TrainingState, inputs: tuple[Array, ...]) -> tuple[_TrainingState, Array]:
        """Take one gradient step for every policy, and return the new score of the previous best one."""
        iteration, population_size, key = inputs
        env, schedule = self.family.env, self.schedule
        slot_count = len(state.scores)
        policy_indices = jnp.arange(slot_count) % population_size
        remaining_fraction = 1 - iteration / schedule.iteration_count
        goals = self.goals._replace(is_active=self.goals.is_active & (iteration < schedule.generation_length))
        noise = (
            _FINAL_ACTION_NOISE * (_INITIAL_ACTION_NOISE / _FINAL_ACTION_NOISE) ** remaining_fraction
            if isinstance(env.space, Box)
            else 1
        )
        slot_policies = shard_along_axis(
            take_rows(state.policies, policy_indices)._replace(noise=jnp.full(slot_count, noise))
        )
        target_steps = slot_policies.target_step
        episode_steps = jnp.broadcast_to(target_steps[:, None], (slot_count, schedule.episodes_per_slot))
        goal_measures = goals.build_measures(schedule.episodes_per_slot)
        members = jax.vmap(optax.tree.where)(goals.is_active, goal_measures, state.members)
        witnesses = jax.vmap(self.objective.value_and_witness)(members)[1]
        compute_rewards = functools.partial(_compute_episode_rewards, self.objective, witnesses, goals)

        def run_policies(policies: NetworkPolicy, record_length: int) -> tuple[FinalStates, Trajectory]:
            sampler = make_action_sampler(policies)
            return run_rollouts(env, sampler, episode_steps, key, _BASELINE_GROUP_SIZE, record_length)

        def compute_loss(rewards: _EpisodeValues) -> Array:
            return -rewards.mean(1).sum().astype(np.float32)

        final_states, trajectory = run_policies(slot_policies, schedule.steps[-1] + 1)
        rewards, vjp_fn = jax.vjp(
            lambda points: compute_rewards(points, final_states.is_alive), final_states.points
        )
        (point_gradients,) = vjp_fn(jnp.ones_like(rewards))
        terms = self._build_gradient_terms(
            rewards, point_gradients, target_steps, policy_indices, remaining_fraction
        )
        slot_gradients = jax.vmap(_normalize_gradient)(
            compute_policy_gradient(env, slot_policies, trajectory, terms, key, _BASELINE_GROUP_SIZE)
        )
        gradient = jax.tree.map(lambda leaf: -_average_by_policy(leaf, policy_indices), slot_gradients)

        def compute_line_search_loss(params: Params) -> Array:
            """Rerun the episodes with the same key. The derivative is `gradient` at all `params`."""
            constant_params = jax.lax.stop_gradient(params)
            policies = slot_policies._replace(params=take_rows(constant_params, policy_indices))
            points, is_alive, _ = run_policies(policies, 0)[0]
            loss = compute_loss(compute_rewards(points, is_alive))
            return loss + optax.tree.vdot(gradient, optax.tree.sub(params, constant_params))

        update, optimizer_state = self.optimizer.update(
            gradient,
            state.optimizer_state,
            state.policies.params,
            value=compute_loss(rewards),
            grad=gradient,
            value_fn=compute_line_search_loss,
        )
        # A score is a running mean over the generation, with larger weights on later iterations.
        mean_rewards = jnp.where(goals.is_active, 0, _average_by_policy(rewards.mean(1), policy_indices))
        scores = state.scores + (mean_rewards - state.scores) * 3 / (
            iteration % schedule.generation_length + 3
        )
        self.report_progress(1 / schedule.iteration_count, scores[0])
        policies = state.policies._replace(params=optax.apply_updates(state.policies.params, update))
        best_score = scores[state.scores.argmax()]
        members = _build_empirical_measures(final_states, members.points.dtype)
        return _TrainingState(
            policies=policies, optimizer_state=optimizer_state, members=members, scores=scores
        ), best_score

    def run_generation(
        self, state: _TrainingState, inputs: tuple[Array, ...]
    ) -> tuple[_TrainingState, Array]:
        """Keep the best policies, fill the population with copies at other target steps, and train."""
        generation, previous_size, population_size, survivor_count, key = inputs
        length = self.schedule.generation_length
        slots = jnp.arange(len(state.scores))
        parents = jnp.where(
            generation == 0,
            slots,
            state.rank_policies(previous_size)[slots % population_size % survivor_count],
        )
        param_shapes = {leaf.shape for leaf in jax.tree.leaves(state.policies.params)}
        optimizer_state = jax.tree.map(
            lambda leaf: leaf[parents] if leaf.shape in param_shapes else leaf, state.optimizer_state
        )
        policies = take_rows(state.policies, parents)
        keys = jax.random.split(key, length + 1)
        target_steps = jnp.where(
            slots < survivor_count,
            policies.target_step,
            _mutate_target_steps(policies.target_step, self.schedule.steps, keys[0]),
        )
        state = _TrainingState(
            policies=policies._replace(target_step=target_steps),
            optimizer_state=optimizer_state,
            scores=jnp.where(slots < survivor_count, state.scores[parents], 0),
            members=take_rows(state.members, parents),
        )
        inputs = generation * length + jnp.arange(length), jnp.full(length, population_size), keys[1:]
        # `scan` hashes its function, and a bound method of a tuple of arrays is unhashable.
        return jax.lax.scan(lambda *args: self.run_iteration(*args), state, inputs)

    def train(self, policies: NetworkPolicy, key: Array) -> tuple[NetworkPolicy, Float[Array, " T"]]:
        """Return the last generation in descending order of score, and the best score at each iteration."""
        network, params = policies.network.partition_params(policies.params)
        state = _TrainingState(
            policies=policies._replace(network=network, params=params),
            optimizer_state=self.optimizer.init(params),
            members=self.goals.build_measures(self.schedule.episodes_per_slot),
            scores=jnp.zeros_like(self.goals.points[:, 0]),
        )
        sizes = self.schedule.population_sizes
        keys = jax.random.split(key, len(sizes))
        inputs = np.arange(len(sizes)), np.roll(sizes, 1), sizes, self.schedule.survivor_counts, keys
        state, history = jax.lax.scan(lambda *args: self.run_generation(*args), state, inputs)
        policies = take_rows(state.policies, state.rank_policies(sizes[-1]))
        network, params = policies.network.combine_params(policies.params)
        return policies._replace(network=network, params=params), history.ravel()


def _compute_mean_and_std(points: Float[Array, "n d"]) -> tuple[Array, Array]:
    weights = jnp.full(len(points), 1 / len(points))
    mean = jnp.asarray(compute_weighted_mean(points, weights))
    return mean, jnp.asarray(compute_weighted_std(points, weights))


def compute_bernstein_bound(values: AnyArray, max_magnitude: Any, failure_probability: Any) -> Array:
    """Return the empirical Bernstein lower bound on the mean of independent `values`, clipped at 0."""
    xp = get_array_namespace(values)
    log_term = xp.log(2 / failure_probability)
    margin = xp.sqrt(2 * values.var(ddof=1) * log_term / values.size)
    margin += 14 * max_magnitude * log_term / (3 * values.size - 3)
    return xp.maximum(values.mean() - margin, 0)


class PolicySearch(GradientSearch):
    """The search over `Policies`. The parameters of a member are a `PolicySample`."""

    family: Policies
    steps: tuple[int, ...] = static()
    # Whether to return every start, with few episodes of each, instead of refining the best.
    is_exploratory: bool = static(default=False)

    @property
    def _config(self) -> _RolloutConfig:
        return _HOST_ROLLOUT_CONFIG if isinstance(self.family.env, HostEnv) else _JAX_ROLLOUT_CONFIG

    @property
    def point_count(self) -> int:
        return self._config.particle_count // (16 if self.is_exploratory else 1)

    def build_member(self, params: PolicySample) -> Measure:
        return params.member

    def _sample_members(self, policies: NetworkPolicy, episode_count: int, key: Array) -> Measure:
        steps = jnp.broadcast_to(policies.target_step[:, None], (len(policies.target_step), episode_count))
        final_states, _ = run_rollouts(self.family.env, make_action_sampler(policies), steps, key)
        return _build_empirical_measures(final_states, float)

    def _run_pilot_rollouts(self, key: Array) -> tuple[Float[Array, "n D"], Int[Array, " n"]]:
        """Return diverse points and their steps. A random action bias takes some episodes to far states."""
        env = self.family.env
        count = self._config.particle_count
        bias_key, key = jax.random.split(key)
        action_biases = jax.random.normal(bias_key, (1, count, get_output_count(env.space)), np.float32)
        action_biases *= np.linspace(0, 3, count, dtype=np.float32)[:, None]
        if isinstance(env.space, Box):
            low, high = np.float32(env.space.low), np.float32(env.space.high)
            action_biases = (low + high) / 2 + (high - low) / 4 * action_biases
        # Half of the target steps are uniform, and half are log-uniform.
        quantiles = np.arange(count) * (5**0.5 - 1) / 2 % 1
        step_count = len(self.steps)
        indices = np.where(np.arange(count) % 2, quantiles * step_count, (step_count + 1) ** quantiles - 1)
        target_steps = jnp.asarray(np.array(self.steps, np.int32)[indices.astype(int)])

        def sample_biased_actions(key: Array, h: Array, observations: Array) -> Array:
            return sample_actions(env.space, key, action_biases, jnp.float32(1))

        final_states = squeeze_batch(run_rollouts(env, sample_biased_actions, target_steps[None], key)[0])
        return final_states.points.astype(float), final_states.steps

    def _init_policies(
        self, pilot_points: Float[Array, "n D"], steps: Int[Array, " B"], key: Array
    ) -> NetworkPolicy:
        """Initialize a policy for each of `steps`, with the first searched step from there as its target."""
        env = self.family.env
        indices = jnp.searchsorted(np.array(self.steps), steps)
        target_steps = jnp.asarray(self.steps, np.int32)[indices.clip(max=len(self.steps) - 1)]
        mean, std = _compute_mean_and_std(pilot_points[:, : env.feature_count])
        network = self.family.network.standardize_inputs(mean, std)

        def init_policy(key: Array, start_index: Array, target_step: Array) -> NetworkPolicy:
            params = network.init(key, start_index)
            return NetworkPolicy(
                network=network,
                params=params,
                target_step=target_step,
                noise=jnp.zeros(()),
                space=env.space,
                horizon=env.horizon,
                features=env.feature_count,
            )

        keys = jax.random.split(key, len(steps))
        return jax.vmap(init_policy)(keys, jnp.arange(len(steps), dtype=np.int32), target_steps)

    def sample_param_batch(self, key: Array, count: int) -> PolicySample:
        pilot_key, init_key, key = jax.random.split(key, 3)
        points, steps = self._run_pilot_rollouts(pilot_key)
        policies = self._init_policies(points, jnp.resize(steps, (count,)), init_key)
        return PolicySample(policies, self._sample_members(policies, self.point_count, key))

    def _init_population(self, objective: Objective, count: int, key: Array) -> tuple[NetworkPolicy, _Goals]:
        """Give two thirds of the policies goals: pilot points that have large values and are far apart."""
        pilot_key, goal_key, init_key = jax.random.split(key, 3)
        points, steps = self._run_pilot_rollouts(pilot_key)
        point_std = _compute_mean_and_std(points)[1]
        values = objective.evaluate_point_masses(points)

        def select_goal(min_distances: Array, random_multipliers: Array) -> tuple[Array, Array]:
            index = (values**4 * min_distances * random_multipliers).argmax()
            distances = (((points - points[index]) / jnp.where(point_std > 0, point_std, 1)) ** 2).mean(1)
            return jnp.minimum(min_distances, 0.05 + distances), index

        random_multipliers = jax.random.uniform(goal_key, (count, len(points)), minval=0.7)
        goal_indices = jax.lax.scan(select_goal, jnp.ones(len(points)), random_multipliers)[1]
        has_goal = np.arange(count) % 3 != 0
        goal_indices = goal_indices[np.cumsum(has_goal) - 1]
        # The policies without a goal target quantiles of the pilot's steps.
        quantiles = 1 - (np.arange(count) + 0.5) / count
        quantile_steps = jnp.sort(steps)[(quantiles * len(steps)).astype(int)]
        policies = self._init_policies(
            points, jnp.where(has_goal, steps[goal_indices], quantile_steps), init_key
        )
        return policies, _Goals(points[goal_indices], jnp.asarray(has_goal), point_std)

    def _build_schedule(self, start_count: int, iteration_count: int | None) -> _TrainingSchedule:
        # Short episodes are cheap, so by default they get twice the iterations.
        multiplier = int(np.clip(40 // (self.steps[-1] + 1), 1, 2))
        iteration_count = iteration_count or self._config.iteration_count * multiplier
        population_sizes, survivor_counts = (
            np.ceil(start_count * fractions[: 2 if self.is_exploratory else None]).clip(1).astype(int)
            for fractions in (_POPULATION_FRACTIONS, _SURVIVOR_FRACTIONS)
        )
        if self.is_exploratory:
            iteration_count = -(-iteration_count // 8)
        return _TrainingSchedule(
            population_sizes=population_sizes,
            survivor_counts=survivor_counts,
            generation_length=-(-iteration_count // len(population_sizes)),
            episodes_per_slot=self._config.episodes_per_slot,
            steps=self.steps,
        )

    def maximize_objective(
        self, objective: Objective, options: SearchOptions, key: Array, warm_starts: Params = None
    ) -> MultiStartResult:
        init_key, train_key, sample_key = jax.random.split(key, 3)
        start_count = options.start_count or self._config.start_count
        policies, goals = self._init_population(objective, start_count, init_key)
        if warm_starts is not None:
            tail = slice(-len(warm_starts.policy.target_step), None)
            policies = jax.tree.map(lambda new, old: new.at[tail].set(old), policies, warm_starts.policy)
            goals = goals._replace(is_active=goals.is_active.at[tail].set(False))
        schedule = self._build_schedule(start_count, options.iteration_count)
        learning_rate = optax.cosine_decay_schedule(_DEFAULT_LEARNING_RATE, schedule.iteration_count, 0.1)
        trainer = _Trainer(
            family=self.family,
            objective=objective,
            goals=goals,
            schedule=schedule,
            optimizer=options.optimizer or optax.adam(learning_rate, b1=0.8, b2=0.99),
            report_progress=options.report_progress,
        )
        policies, history = trainer.train(policies, train_key)
        value_scales = jnp.ones(1)
        if not self.is_exploratory:
            # Evaluate the best policy at temperature 0 and, for discrete actions, at temperature 1. The
            # second value is scaled down, so that the deterministic policy wins near-ties.
            temperature = 0.0 if isinstance(self.family.env.space, Box) else 1.0
            policies = take_rows(policies, jnp.zeros(2, int))._replace(noise=jnp.array([0, temperature]))
            value_scales = jnp.array([1, 0.98])
        members = self._sample_members(policies, self.point_count, sample_key)
        values = objective.map_members(
            lambda member: objective.value_and_witness(member)[0], members, self.point_count
        )
        return MultiStartResult(PolicySample(policies, members), values * value_scales, history)

    def compute_upper_bound(
        self, kernel: Kernel, factorization: Factorization, lower: Array
    ) -> tuple[Array, None]:
        return bound_embedding_norm(kernel, factorization), None

    def bound_policy_mean(
        self,
        kernel: Kernel,
        f: Callable[[Float[Array, "m D"]], Float[Array, " m"]],
        policy: NetworkPolicy,
        episode_budget: float,
        failure_probability: float | Array,
        key: Array,
    ) -> tuple[Array, Array]:
        """Return the empirical Bernstein lower bound on `policy`'s mean of `f`, of RKHS norm at most 1.

        The second result is the bound on k(z, z) that it assumes: the largest sampled value, or infinity if
        the kernel proves a bound. `episode_budget` applies unless the family sets `rollouts`.
        """
        config = self._config
        episode_count = self.family.rollouts or int(
            np.clip(episode_budget, config.particle_count * 4, config.max_rollouts)
        )
        batch_count = -(-episode_count // config.particle_count)
        batch_size = max(-(-episode_count // batch_count), 2)
        policies = jax.tree.map(lambda leaf: leaf[None], policy)

        def evaluate_batch(key: Array) -> tuple[Float[Array, " m"], Array]:
            member = squeeze_batch(self._sample_members(policies, batch_size, key))
            points = jnp.asarray(member.points)
            return jnp.where(member.weights > 0, f(points), 0), kernel.diagonal(points).max()

        values, sampled_diagonals = jax.lax.map(evaluate_batch, jax.random.split(key, batch_count))
        diagonal_bound = kernel.peak(Cell.create_unbounded(jnp.zeros(self.family.point_dim, values.dtype)))
        is_bounded = jnp.isfinite(diagonal_bound)
        max_diagonal = jnp.where(is_bounded, diagonal_bound, sampled_diagonals.max())
        lower = compute_bernstein_bound(values, jnp.sqrt(max_diagonal), failure_probability)
        return lower, jnp.where(is_bounded, jnp.inf, max_diagonal)

    def find_worst_case(
        self, kernel: Kernel, factorization: Factorization, options: SearchOptions, key: Array
    ) -> SearchResult:
        search_key, validation_key = jax.random.split(key)
        ascents = self.maximize_response(kernel, factorization, options, search_key)
        best = ascents.get_best_params()
        objective = make_response_objective(kernel, factorization, factorization.estimate_feasible_response)
        witness = objective.value_and_witness(best.member)[1]
        entries_per_episode = objective.center_count + self.point_count + 100 * self.steps[-1]
        lower, assumed_max_diagonal = self.bound_policy_mean(
            kernel,
            functools.partial(objective.evaluate_witness, witness),
            best.policy,
            _MAX_VALIDATION_KERNEL_ENTRIES / entries_per_episode,
            options.failure_probability,
            validation_key,
        )
        upper = bound_embedding_norm(kernel, factorization)
        return SearchResult(
            lower=jnp.minimum(lower, upper),
            upper=upper,
            worst_index=best.policy.target_step,
            params=best,
            history=ascents.history,
            assumed_max_diagonal=assumed_max_diagonal,
        )
