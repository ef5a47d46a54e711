"""Compiled rollouts of a batch of network policies, and their policy gradients.

Shapes: B policies with m episodes each; d columns in an observation, k in an action and D = d + k in a point.
"""

import abc
import copy
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pkjax._src.core.precision import is_x64_enabled
from pkjax._src.core.pytree import Pytree, static, take_rows
from pkjax._src.core.tracing import TracedFunction
from pkjax._src.core.validation import AnyArray
from pkjax._src.domains import Box
from pkjax._src.mdp.conversion import ActionSpace
from pkjax._src.mdp.environment import BoundedEnvironment
from pkjax._src.mdp.host_interpreter import HostCaller, call_on_host
from pkjax._src.mdp.oracle import Oracle
from pkjax._src.mdp.policies import NetworkPolicy, clip_actions, compute_log_prob, sample_actions
from pkjax._src.mdp.simulator import Simulator

T = TypeVar("T")
_EpisodeMask = Bool[Array, "B m"]
# Maps a key, a step and observations [B, m, d] to unclipped actions [B, m, k].
_ActionSampler = Callable[[Array, Array, Array], Array]


class _StateLeaves(NamedTuple):
    """The leaves of a batch of states, split by whether they are differentiable."""

    float_leaves: list[Array]
    integer_leaves: list[Array]


class BatchedEnv(Pytree, abc.ABC):
    """A simulator that steps [B, m] episodes at once, each with its own random key."""

    space: ActionSpace = static()
    horizon: int = static()
    # The column count and dtype of an observation.
    feature_count: int = static()
    dtype: np.dtype = static()

    @abc.abstractmethod
    def reset(self, keys: Array) -> _StateLeaves: ...

    @abc.abstractmethod
    def observe(self, states: _StateLeaves) -> Float[Array, "B m d"]: ...

    @abc.abstractmethod
    def step(
        self, keys: Array, h: Array, states: _StateLeaves, actions: Array, is_stepping: _EpisodeMask
    ) -> tuple[_StateLeaves, _EpisodeMask]:
        """Return the next states and termination flags. Both are unspecified where `is_stepping` is false."""

    @property
    def is_differentiable(self) -> bool:
        """Whether `step` has a reverse-mode derivative. It may still be 0, or ignore a discontinuity."""
        return False


class _JaxEnv(BatchedEnv):
    initial_fn: TracedFunction
    step_fn: TracedFunction
    observe_fn: TracedFunction
    leaf_dtypes: tuple[np.dtype, ...] = static()

    def _partition_leaves(self, states: Any) -> _StateLeaves:
        leaves = [jnp.asarray(*pair) for pair in zip(jax.tree.leaves(states), self.leaf_dtypes, strict=True)]
        return _StateLeaves(
            [leaf for leaf in leaves if leaf.dtype.kind == "f"],
            [leaf for leaf in leaves if leaf.dtype.kind != "f"],
        )

    def _merge_leaves(self, states: _StateLeaves) -> list[Array]:
        float_leaves, integer_leaves = map(iter, states)
        return [next(float_leaves if dtype.kind == "f" else integer_leaves) for dtype in self.leaf_dtypes]

    def reset(self, keys: Array) -> _StateLeaves:
        return self._partition_leaves(jax.vmap(jax.vmap(self.initial_fn))(keys))

    def observe(self, states: _StateLeaves) -> Float[Array, "B m d"]:
        return jax.vmap(jax.vmap(self.observe_fn))(self._merge_leaves(states))

    def step(
        self, keys: Array, h: Array, states: _StateLeaves, actions: Array, is_stepping: _EpisodeMask
    ) -> tuple[_StateLeaves, _EpisodeMask]:
        step_batch = jax.vmap(jax.vmap(self.step_fn, (0, None, 0, 0)), (0, None, 0, 0))
        actions = actions if isinstance(self.space, Box) else actions[..., 0]
        next_states, _, done = step_batch(keys, h, self._merge_leaves(states), actions)
        return self._partition_leaves(next_states), done

    @property
    def is_differentiable(self) -> bool:
        if not isinstance(self.space, Box):
            return False
        keys = jax.random.split(jax.random.key(0), (1, 1))

        def sum_next_observation(
            float_leaves: list[Array], actions: Array, integer_leaves: list[Array]
        ) -> Array:
            states = _StateLeaves(float_leaves, integer_leaves)
            next_states, _ = self.step(keys, jnp.int32(0), states, actions, jnp.ones((1, 1), bool))
            return self.observe(next_states).sum()

        float_leaves, integer_leaves = jax.eval_shape(self.reset, keys)
        actions = jnp.zeros((1, 1, self.space.dim))
        try:
            jax.eval_shape(jax.grad(sum_next_observation, (0, 1)), float_leaves, actions, integer_leaves)
        except (ValueError, TypeError, NotImplementedError):
            return False
        return bool(float_leaves)


class HostEnv(BatchedEnv, HostCaller):
    """An untraceable simulator. A state's leaves are its float64 row as uint32, and its observation."""

    oracle: Oracle = static()
    # Whether the user's functions expect 64-bit JAX.
    is_x64_enabled: bool = static()

    def explain_fallback(self) -> str:
        return self.oracle.explain_fallback()

    def _query_oracle(self, key: Array, mask: AnyArray, *query: AnyArray) -> tuple[np.ndarray, ...]:
        """Step the episodes in `mask` with `query = (h, state_bits, actions)`, or without it reset them."""
        oracle = copy.copy(self.oracle).reset_key(key)
        mask = np.asarray(mask)
        states = np.zeros((*mask.shape, oracle.codec.state_dim))
        observations = np.zeros((*mask.shape, self.feature_count), np.float32)
        done = np.zeros(mask.shape, bool)
        if mask.any():
            with jax.enable_x64(self.is_x64_enabled):
                if query:
                    h, state_bits, actions = map(np.asarray, query)
                    transitions = oracle.step(h, state_bits[mask].view(np.float64), actions[mask])
                    states[mask], done[mask] = transitions.states, transitions.done
                else:
                    states[mask] = oracle.sample_initial_states(mask.size)
                observations[mask] = oracle.observe(states[mask])
        return states.view(np.uint32), observations, done

    def _call_host(self, keys: Array, mask: _EpisodeMask, *query: Array) -> tuple[_StateLeaves, _EpisodeMask]:
        shapes: list[tuple[tuple[int, ...], np.dtype]] = [
            ((*keys.shape, 2 * self.oracle.codec.state_dim), np.dtype(np.uint32)),
            ((*keys.shape, self.feature_count), np.dtype(np.float32)),
            (keys.shape, np.dtype(bool)),
        ]
        state_bits, observations, done = call_on_host(self._query_oracle, shapes, keys[0, 0], mask, *query)
        return _StateLeaves([], [state_bits, observations]), done

    def reset(self, keys: Array) -> _StateLeaves:
        return self._call_host(keys, jnp.ones(keys.shape, bool))[0]

    def observe(self, states: _StateLeaves) -> Float[Array, "B m d"]:
        return states.integer_leaves[1]

    def step(
        self, keys: Array, h: Array, states: _StateLeaves, actions: Array, is_stepping: _EpisodeMask
    ) -> tuple[_StateLeaves, _EpisodeMask]:
        return self._call_host(keys, is_stepping, h, states.integer_leaves[0], actions.astype(np.float32))


class EpisodicEnv(BatchedEnv):
    """An environment with only `reset` and `step`. Its states can't be stored, so it has no batches."""

    environment: BoundedEnvironment = static()
    # The budget of the search, or None for the default.
    search_steps: int | None = static()

    def _raise_error(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "only worst_case accepts Policies of an environment; pass a pk.Simulator, as from "
            "pk.envs.simulator(id) or pk.fit_dynamics(log).make_simulator(horizon)"
        )

    reset = observe = step = _raise_error


def _make_host_env(oracle: Oracle) -> HostEnv:
    states = oracle.sample_initial_states(1)
    oracle.check_hidden_state(0, states)
    if not oracle.are_observations_resolved():
        raise ValueError(
            "simulator has observations whose changes float32 can't resolve, and the policy search observes "
            "in float32; subtract an origin in observe=, or rescale the observations "
            f"({oracle.explain_fallback()})"
        )
    return HostEnv(
        space=oracle.space,
        horizon=oracle.horizon,
        feature_count=oracle.observe(states).shape[1],
        dtype=np.dtype(np.float32),
        oracle=oracle,
        is_x64_enabled=is_x64_enabled(),
    )


def make_batched_env(simulator: Simulator) -> BatchedEnv:
    # Inside a user's jit, functions written with NumPy still need concrete arrays.
    with jax.ensure_compile_time_eval():
        oracle = Oracle(simulator, jax.random.key(0))
        if (functions := oracle.get_traced_functions()) is None:
            return _make_host_env(oracle)
    initial_fn, step_fn, observe_fn = functions
    state = oracle.codec.example
    observation = jax.eval_shape(observe_fn, state)
    return _JaxEnv(
        space=oracle.space,
        horizon=oracle.horizon,
        feature_count=observation.size,
        dtype=observation.dtype,
        initial_fn=initial_fn,
        step_fn=step_fn,
        observe_fn=observe_fn,
        leaf_dtypes=tuple(jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in jax.tree.leaves(state)),
    )


class FinalStates(NamedTuple):
    """Each episode's point at its target step. A terminated episode keeps its last point and step."""

    points: Float[Array, "B m D"]
    is_alive: _EpisodeMask
    steps: Int[Array, "B m"]


class _StepRecord(NamedTuple):
    states: _StateLeaves
    observations: Float[Array, "*H B m d"]
    unclipped_actions: Float[Array, "*H B m k"]
    is_running: Bool[Array, "*H B m"]


class Trajectory(NamedTuple):
    """The inputs of the policy gradient, along a leading axis of steps. The first `length` are valid."""

    length: Int[Array, ""]
    records: _StepRecord


class GradientTerms(NamedTuple):
    """The coefficients of the policy gradient estimators."""

    # For the score function: each episode's reward minus a baseline, and each policy's entropy weight.
    advantages: Float[Array, "B m"]
    entropy_weights: Float[Array, " B"]
    # For pathwise gradients, if any: the reward's gradient in the final point, and which policies use it.
    point_gradients: Float[Array, "B m D"] | None
    is_pathwise: Bool[Array, " B"]


def _select_episodes(mask: _EpisodeMask, on_true: T, on_false: T | float) -> T:
    return jax.tree.map(
        lambda a, b: jnp.where(mask.reshape(mask.shape + (1,) * (a.ndim - 2)), a, b), on_true, on_false
    )


def _zero_nonfinite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _split_step_keys(
    key: Array, h: Array | int, shape: tuple[int, ...], group_size: int
) -> tuple[Array, Array]:
    """Return simulator keys of `shape`, equal in groups of `group_size`, and one key for the policies."""
    env_key, policy_key = jax.random.split(jax.random.fold_in(key, h))
    return jax.random.split(env_key, (shape[0], shape[1] // group_size)).repeat(group_size, 1), policy_key


def _compute_batch_outputs(policies: NetworkPolicy, h: Array, observations: Float[Array, "B m d"]) -> Array:
    return jax.vmap(NetworkPolicy.compute_outputs, (0, None, 0))(policies, h, observations)


def make_action_sampler(policies: NetworkPolicy) -> _ActionSampler:
    """Return the action sampler of `policies`, whose leaves have a leading batch axis."""

    def sample_batch_actions(key: Array, h: Array, observations: Array) -> Array:
        outputs = _compute_batch_outputs(policies, h, observations)
        return sample_actions(policies.space, key, outputs, policies.noise.astype(np.float32)[:, None, None])

    return sample_batch_actions


def run_rollouts(
    env: BatchedEnv,
    action_sampler: _ActionSampler,
    target_steps: Int[Array, "B m"],
    key: Array,
    group_size: int = 1,
    record_length: int = 0,
) -> tuple[FinalStates, Trajectory]:
    """Run each episode to its target step, and record the first `record_length` steps.

    Groups of `group_size` episodes share the simulator's random keys, and so their initial state.
    """

    def split_keys(h: Array | int) -> tuple[Array, Array]:
        return _split_step_keys(key, h, target_steps.shape, group_size)

    def observe_and_act(h: Array, states: _StateLeaves) -> tuple[Array, Array, Array]:
        observations = env.observe(states)
        unclipped_actions = action_sampler(split_keys(h)[1], h, observations)
        points = jnp.dstack([observations, clip_actions(env.space, unclipped_actions)])
        return observations, unclipped_actions, points

    def run_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        h, states, final, records = carry
        is_running = final.is_alive & (h <= target_steps)
        is_stepping = final.is_alive & (h < target_steps)
        observations, unclipped_actions, points = observe_and_act(h, states)
        if record_length:
            record = _StepRecord(states, observations, unclipped_actions, is_running)
            records = jax.tree.map(lambda buffer, value: buffer.at[h].set(value), records, record)
        env_keys = split_keys(h)[0]
        actions = clip_actions(env.space, unclipped_actions)
        next_states, done = env.step(env_keys, h, states, actions, is_stepping)
        final = FinalStates(
            _select_episodes(is_running, points, final.points),
            final.is_alive & ~(is_stepping & done),
            final.steps + (is_stepping & ~done),
        )
        return h + 1, _select_episodes(is_stepping & ~done, next_states, states), final, records

    def should_continue(carry: tuple[Any, ...]) -> Array:
        h, _, final, _ = carry
        return (final.is_alive & (h <= target_steps)).any()

    states = env.reset(split_keys(env.horizon)[0])
    h = jnp.int32(0)
    is_alive = jnp.ones(target_steps.shape, bool)
    observations, unclipped_actions, points = jax.eval_shape(observe_and_act, h, states)
    records = jax.tree.map(
        lambda leaf: jnp.zeros((record_length, *leaf.shape), leaf.dtype),
        _StepRecord(states, observations, unclipped_actions, is_alive),
    )
    final = FinalStates(jnp.zeros_like(points), is_alive, jnp.zeros_like(target_steps))
    length, _, final, records = jax.lax.while_loop(should_continue, run_step, (h, states, final, records))
    return final, Trajectory(length, records)


def compute_policy_gradient(
    env: BatchedEnv,
    policies: NetworkPolicy,
    trajectory: Trajectory,
    terms: GradientTerms,
    key: Array,
    group_size: int,
) -> Any:
    """Return the gradient of each policy's total reward in its parameters, by a backward pass over steps.

    `key` and `group_size` are those that `run_rollouts` received.
    """
    records = trajectory.records
    target_steps = policies.target_step[:, None]
    is_pathwise = terms.is_pathwise[:, None]
    noise = policies.noise.astype(np.float32)[:, None, None]
    # Only pathwise gradients propagate cotangents through the states.
    state_buffers = [] if terms.point_gradients is None else records.states.float_leaves

    def compute_surrogate(params: Any, float_leaves: list[Array], h: Array, cotangents: list[Array]) -> Array:
        """Its gradient is the contribution of step `h`, given the `cotangents` of the next states."""
        states, observations, unclipped_actions, is_running = take_rows(records, h)
        if terms.point_gradients is not None:
            states = states._replace(float_leaves=float_leaves)
            observations = env.observe(states)
        outputs = _compute_batch_outputs(policies._replace(params=params), h, observations)
        log_prob, entropy = compute_log_prob(env.space, outputs, unclipped_actions, noise)
        score_terms = terms.advantages * log_prob + terms.entropy_weights[:, None] * entropy
        score_total = jnp.where(is_running & ~is_pathwise, score_terms, 0).sum()
        if terms.point_gradients is None:
            return score_total
        # The selection keeps the simulator's derivatives, which may be NaN, out of score-function episodes.
        reparameterized = unclipped_actions + (outputs - jax.lax.stop_gradient(outputs))
        actions = _select_episodes(is_running & is_pathwise, reparameterized, unclipped_actions)
        actions = clip_actions(env.space, actions)
        env_keys, _ = _split_step_keys(key, h, is_running.shape, group_size)
        next_states, _ = env.step(env_keys, h, states, actions, is_running)
        is_final = is_running & (h == target_steps)
        point_terms = _select_episodes(
            is_final, jnp.dstack([observations, actions]) * terms.point_gradients, 0.0
        )
        return score_total + point_terms.sum() + sum(map(jnp.vdot, next_states.float_leaves, cotangents))

    def backpropagate_step(index: Array, carry: tuple[Any, list[Array]]) -> tuple[Any, list[Array]]:
        gradient, cotangents = carry
        h = trajectory.length - 1 - index
        step_gradient, cotangents = jax.grad(compute_surrogate, (0, 1))(
            policies.params, take_rows(state_buffers, h), h, cotangents
        )
        mask = records.is_running[h] & is_pathwise
        cotangents = [_select_episodes(mask, _zero_nonfinite(cotangent), 0.0) for cotangent in cotangents]
        return jax.tree.map(lambda a, b: a + _zero_nonfinite(b), gradient, step_gradient), cotangents

    cotangents = [jnp.zeros_like(buffer[0]) for buffer in state_buffers]
    gradient = jax.tree.map(jnp.zeros_like, policies.params)
    return jax.lax.fori_loop(0, trajectory.length, backpropagate_step, (gradient, cotangents))[0]
