"""Best-response and softmax ascent over the policies of a finite MDP.

R is convex in rho and the witness is its gradient, so a best response never decreases it. Each ascent targets
one step of the episode. Ascents only propose policies, so they plan in float32.
"""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, UInt32

from pkjax._src.core.devices import shard_along_axis
from pkjax._src.core.precision import cast_floats
from pkjax._src.core.validation import AnyArray
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.operators import BlockPartition
from pkjax._src.linalg.floating_point import safe_divide
from pkjax._src.mdp.planning import (
    Dynamics,
    PairBatch,
    compute_deterministic_occupancies,
    compute_occupancies,
    compute_step_occupancies,
    get_action_dtype,
    plan_for_step,
)
from pkjax._src.search.abstract_family import FamilySearch, SearchFn, SearchOptions, SearchResult
from pkjax._src.search.batched_response import (
    EmbeddedMDP,
    Factorization,
    MDPLayout,
    ResponseFn,
    SupportGram,
    make_response_fn,
)
from pkjax._src.search.upper_bounds import bound_point_responses, compute_mdp_upper_bound

_Seed = UInt32[Array, ""] | np.uint32
_Logits = Float[Array, "H S A B"]
_SoftmaxState = tuple[_Logits, optax.OptState]

# Responses within this relative difference are equal, up to float32 rounding.
_VALUE_RTOL = 4e-6
# The search ends after a generation whose relative gain is below this.
_MIN_GENERATION_GAIN = 1e-3
_MAX_GENERATIONS = 3
MAX_ITERATIONS = 30
_SCREENING_ITERATIONS = 3
_BATCH_COUNT = 6
# Populations with fewer reward entries than this run as one batch.
_MIN_SCREENED_ENTRIES = 2**15
_DEFAULT_START_COUNT = 256
# Random policies all converge to a few maxima of R, so each softmax ascent first maximizes its start reward.
_WARMUP_ITERATIONS = 40
_DEFAULT_SOFTMAX_ITERATIONS = 160
# The number of logits in memory at once for a batch of softmax policies.
_MAX_LOGIT_ENTRIES = 2**19


class Population(NamedTuple):
    """For each ascent, the reward to plan for next, the target step, and the response so far (at first 0)."""

    rewards: Float[AnyArray, "S A B"]
    steps: Int[AnyArray, " B"]
    values: Float[AnyArray, " B"]


class _BestAscent(NamedTuple):
    actions: Int[AnyArray, "H S"]
    step: Int[AnyArray, ""]
    value: Float[AnyArray, ""]


class _BestPolicy(NamedTuple):
    policy: Float[Array, "H S A"]
    step: Int[AnyArray, ""]
    # The running maximum of the response, after each generation or gradient step.
    history: Float[Array, " T"]


def _derive_seed(key: Array) -> _Seed:
    words = jax.random.key_data(key)
    return words[0] * np.uint32(0x85EBCA6B) + words[-1]


def _sample_uniform(seed: _Seed, stream: int, *shape: int) -> Array:
    """Return float32 samples in (0, 1) from an integer hash, which fuses. Threefry compiles a loop."""
    counters = jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    bits = counters * np.uint32(0x9E3779B9) + seed + np.uint32(stream * 0x2545F491 % 2**32)
    for shift, multiplier in (16, 0x7FEB352D), (15, 0x846CA68B):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return ((bits >> 9).astype(np.float32) + 0.5) * 2.0**-23


def _sample_noise(seed: _Seed, *shape: int) -> Array:
    """Return samples with mean 0 and variance 1."""
    return (_sample_uniform(seed, 0, *shape) - 0.5) * 12**0.5


def _select_top_k(scores: AnyArray, k: int) -> Int[Array, " k"]:
    # Only float32 has a precompiled kernel on a CPU.
    return jax.lax.top_k(scores.astype(np.float32), k)[1]


def _sample_reachable_pairs(
    mdp: EmbeddedMDP, point_responses: Float[Array, " Z"], seed: _Seed, count: int
) -> tuple[Int[Array, " count"], Int[Array, " count"]]:
    """Sample pair indices with large responses, each with a step at which the uniform policy visits it."""
    state_count, action_count = mdp.shape
    dynamics = cast_floats(mdp.dynamics, np.float32)
    uniform_policy = jnp.full((dynamics.horizon, *mdp.shape), 1 / action_count, np.float32)
    visits = compute_occupancies(dynamics, uniform_policy)[np.array(mdp.steps), :, 0].T
    # The argmax of weights divided by exponential variates is a sample in proportion to the weights.
    variates = -jnp.log(_sample_uniform(seed, 1, state_count, len(mdp.steps)))
    visits, step_indices = jax.lax.top_k(visits / variates, 1)
    scores = point_responses.reshape(mdp.shape) * (-jnp.log(_sample_uniform(seed, 2, *mdp.shape))) ** (-1 / 8)
    pair_indices = _select_top_k(jnp.where(visits > 0, scores, -1).ravel(), count)
    return pair_indices, jnp.array(mdp.steps, np.int32)[step_indices[pair_indices // action_count, 0]]


def init_population(
    mdp: EmbeddedMDP,
    factorization: Factorization,
    point_responses: Float[Array, " Z"],
    seed: _Seed,
    count: int,
) -> Population:
    """Return `count` start rewards of four kinds, since no single kind finds every maximum.

    They are `point_responses`, which is exact for deterministic dynamics; the witnesses of reachable point
    masses; random functions as smooth as the kernel; and white noise.
    """
    steps = mdp.cycle_steps(count)
    pair_count, step_count = math.prod(mdp.shape), len(mdp.steps)
    point_mass_count = min(count // 2, pair_count)
    random_count = count - step_count - point_mass_count
    pair_indices, pair_steps = _sample_reachable_pairs(mdp, point_responses, seed, point_mass_count)

    # The witness of a random signed measure is a smooth function, large where nu has little weight.
    random_weights, noise = jnp.split(_sample_noise(seed, *mdp.shape, random_count), [random_count // 2], 2)
    rho = jnp.dstack([mdp.make_point_masses(pair_indices), random_weights / pair_count])
    response_fn = functools.partial(
        factorization.estimate_in_eigenbasis, find_ridge=lambda *_: jnp.ones_like(rho[0, 0])
    )
    rewards = [
        jnp.broadcast_to(point_responses.reshape(*mdp.shape, 1), (*mdp.shape, step_count)),
        mdp.project_to_eigenbasis(factorization).estimate_responses(rho, response_fn)[1],
        noise,
    ]
    return Population(
        jnp.concatenate(rewards, 2, np.float32),
        jnp.concatenate([steps[:step_count], pair_steps, steps[step_count + point_mass_count :]]),
        jnp.zeros(count, point_responses.dtype),
    )


def mutate_population(mdp: EmbeddedMDP, population: Population, seed: _Seed) -> Population:
    """Keep the best eighth. The others restart from noisy copies of those, half of them at other steps."""
    count = len(population.values)
    elite_count = -(-count // 8)
    indices = np.arange(count)
    is_elite = indices < elite_count
    sorted_values, order = jax.lax.top_k(population.values.astype(np.float32), count)
    # Duplicates of one maximum rank last, so that the parents differ.
    is_duplicate = jnp.append(False, sorted_values[1:] >= sorted_values[:-1] * (1 - _VALUE_RTOL))
    elite = order[_select_top_k(jnp.where(is_duplicate, -1, sorted_values), elite_count)]
    sampled_ranks = _sample_uniform(seed, 1, count) ** 3 * elite_count
    parents = elite[jnp.where(is_elite, indices, sampled_ranks).astype(np.int32)]
    rewards = population.rewards[..., parents]
    noise_scales = jnp.abs(rewards).max((0, 1)) * _sample_uniform(seed, 2, count) ** 2 * ~is_elite
    keeps_step = is_elite | (indices >= (count + elite_count) // 2)
    return Population(
        rewards + noise_scales * _sample_noise(seed, *rewards.shape),
        jnp.where(keeps_step, population.steps[parents], np.roll(mdp.cycle_steps(count), elite_count)),
        jnp.zeros_like(population.values),
    )


def run_best_response_ascent(
    mdp: EmbeddedMDP, response_fn: ResponseFn, population: Population, max_iterations: int | Array
) -> tuple[Population, Int[Array, "H S B"]]:
    """Return the improved population, and the actions of the policies that attain its values."""
    population = shard_along_axis(population, -1)
    dynamics = cast_floats(mdp.dynamics, np.float32)
    steps = jnp.asarray(population.steps)

    def run_iteration(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        iteration, rewards, previous_values, *_ = carry
        actions = plan_for_step(dynamics, rewards, steps)
        rho = compute_deterministic_occupancies(dynamics, actions, steps).astype(previous_values.dtype)
        values, witnesses = mdp.estimate_responses(rho, response_fn)
        # Stop when no start would exceed the batch maximum after 16 more iterations at its last rate.
        is_improving = (values + 16 * (values - previous_values)).max() > values.max() * (1 + _VALUE_RTOL)
        return iteration + 1, witnesses.astype(np.float32), values, actions, is_improving

    actions = jnp.zeros((dynamics.horizon, mdp.shape[0], len(steps)), get_action_dtype(mdp.shape[1]))
    carry = 0, population.rewards, jnp.zeros_like(population.values), actions, True
    _, rewards, values, actions, _ = jax.lax.while_loop(
        lambda carry: (carry[0] < max_iterations) & carry[-1], run_iteration, carry
    )
    return Population(rewards, steps, values), actions


def _init_best_ascent(mdp: EmbeddedMDP) -> _BestAscent:
    actions = np.zeros((mdp.dynamics.horizon, mdp.shape[0]), np.int32)
    return _BestAscent(actions, np.zeros((), np.int32), np.zeros((), mdp.gram.dtype))


def _run_generation(
    mdp: EmbeddedMDP, response_fn: ResponseFn, population: Population
) -> tuple[Population, _BestAscent]:
    """Run a few iterations from every start, a batch at a time, and then the best batch to convergence."""

    def run_batch(batch: Population, max_iterations: int | Array) -> tuple[Population, _BestAscent]:
        batch, actions = run_best_response_ascent(mdp, response_fn, batch, max_iterations)
        best = batch.values.argmax()
        return batch, _BestAscent(actions[..., best].astype(np.int32), batch.steps[best], batch.values[best])

    # Batching is faster only where the arrays exceed a CPU's cache.
    if jax.default_backend() != "cpu" or population.rewards.size < _MIN_SCREENED_ENTRIES:
        return run_batch(population, MAX_ITERATIONS)
    batch_size = -(-len(population.steps) // _BATCH_COUNT)
    # Planning starts from a batch's last step, so batches group similar steps.
    order = _select_top_k(population.steps, len(population.steps))

    def update_batch(index: Array, carry: tuple[Population, _BestAscent]) -> tuple[Population, _BestAscent]:
        rewards, steps, values = map(jnp.asarray, carry[0])
        is_last = index == _BATCH_COUNT
        best_indices = _select_top_k(values, batch_size)
        batch_indices = order.take(index * batch_size + jnp.arange(batch_size), mode="clip")
        indices = jnp.where(is_last, best_indices, batch_indices)
        batch = Population(rewards[..., indices], steps[indices], values[indices])
        batch, best = run_batch(batch, jnp.where(is_last, MAX_ITERATIONS, _SCREENING_ITERATIONS))
        rewards = rewards.at[..., indices].set(batch.rewards)
        return Population(rewards, steps, values.at[indices].set(batch.values)), best

    return jax.lax.fori_loop(0, _BATCH_COUNT + 1, update_batch, (population, _init_best_ascent(mdp)))


def _search_best_responses(
    mdp: EmbeddedMDP, response_fn: ResponseFn, population: Population, seed: _Seed
) -> _BestPolicy:
    """Return the best policy from up to `_MAX_GENERATIONS` generations of ascents."""

    def evolve_population(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        generation, population, previous_best, history, _ = carry
        population, best = _run_generation(mdp, response_fn, population)
        history = jnp.where(np.arange(_MAX_GENERATIONS) >= generation, best.value, history)
        is_improving = (generation == 0) | (best.value > previous_best.value * (1 + _MIN_GENERATION_GAIN))
        population = mutate_population(mdp, population, seed + (generation + 1) * np.uint32(0xC2B2AE35))
        return generation + 1, population, best, history, is_improving

    history = jnp.zeros(_MAX_GENERATIONS, mdp.gram.dtype)
    carry = np.uint32(0), population, _init_best_ascent(mdp), history, True
    _, _, best, history, _ = jax.lax.while_loop(
        lambda carry: (carry[0] < _MAX_GENERATIONS) & carry[-1], evolve_population, carry
    )
    return _BestPolicy(jax.nn.one_hot(best.actions, mdp.shape[1], dtype=history.dtype), best.step, history)


def _search_softmax_policies(
    mdp: EmbeddedMDP,
    response_fn: ResponseFn,
    population: Population,
    key: Array,
    optimizer: optax.GradientTransformationExtraArgs,
    iteration_count: int,
) -> _BestPolicy:
    """Return the best policy from gradient ascents on the logits of softmax policies."""
    start_rewards, steps, start_values = map(jnp.asarray, shard_along_axis(population, -1))
    dtype = start_values.dtype

    def compute_rho(policies: Float[Array, "H S A B"]) -> PairBatch:
        return compute_step_occupancies(mdp.dynamics, lambda step: policies[step], steps)

    def update_logits(state: _SoftmaxState, rewards: PairBatch) -> _SoftmaxState:
        logits, optimizer_state = state
        rewards = safe_divide(rewards, jnp.abs(rewards).max((0, 1)))

        def compute_loss(logits: _Logits) -> Array:
            return -jnp.vdot(compute_rho(jax.nn.softmax(logits, 2)), rewards)

        loss, gradient = jax.value_and_grad(compute_loss)(logits)
        update, optimizer_state = optimizer.update(
            gradient, optimizer_state, logits, value=loss, grad=gradient, value_fn=compute_loss
        )
        return optax.apply_updates(logits, update), optimizer_state

    def run_iteration(state: _SoftmaxState, _: None) -> tuple[_SoftmaxState, Array]:
        # The witness is R's gradient in rho, so its mean has R's gradient in the logits.
        values, witnesses = mdp.estimate_responses(compute_rho(jax.nn.softmax(state[0], 2)), response_fn)
        return update_logits(state, witnesses), values.max()

    logits = jax.random.normal(key, (mdp.dynamics.horizon, *start_rewards.shape), dtype) / 2
    logits, _ = jax.lax.fori_loop(
        0,
        _WARMUP_ITERATIONS,
        lambda _, state: update_logits(state, start_rewards.astype(dtype)),
        (logits, optimizer.init(logits)),
    )
    # Clip the logits, because the gradient of a saturated softmax vanishes.
    logits = jnp.maximum(logits - logits.max(2, keepdims=True), -3)
    state = logits, optimizer.init(logits)
    (logits, _), history = jax.lax.scan(run_iteration, state, length=iteration_count)

    # The maximum is at a deterministic policy, which a softmax only approaches.
    greedy_policies = jax.nn.one_hot(logits.argmax(2), mdp.shape[1], dtype=dtype, axis=2)
    policies = jnp.stack([greedy_policies, jax.nn.softmax(logits, 2)])
    values = jax.lax.map(
        lambda batch: response_fn(mdp.compute_embeddings(compute_rho(batch))).value, policies
    )
    kind, best = jnp.unravel_index(jnp.nan_to_num(values).argmax(), values.shape)
    return _BestPolicy(
        policies[kind, ..., best], steps[best], jax.lax.cummax(jnp.append(history, values[kind, best]))
    )


def get_start_count(mdp: EmbeddedMDP, options: SearchOptions) -> int:
    """Return the number of ascents, which is at least three for each step."""
    default = _DEFAULT_START_COUNT
    if options.optimizer is not None:
        default = min(default, _MAX_LOGIT_ENTRIES // (mdp.dynamics.horizon * len(mdp.blocks.points)))
    return max(options.start_count or default, 3 * len(mdp.steps))


def _search_mdp_policies(
    mdp: EmbeddedMDP, factorization: Factorization, options: SearchOptions, key: Array
) -> SearchResult:
    point_responses = bound_point_responses(mdp, factorization)
    seed = _derive_seed(key)
    # Without a solver, the ascents work in the eigenbasis.
    ascent_mdp, response_fn = (
        (mdp.project_to_eigenbasis(factorization), factorization.estimate_in_eigenbasis)
        if options.solver is None
        else (mdp, make_response_fn(factorization, options.solver))
    )
    starts = init_population(mdp, factorization, point_responses, seed, get_start_count(mdp, options))
    if options.optimizer is None:
        best = _search_best_responses(ascent_mdp, response_fn, starts, seed)
    else:
        iteration_count = options.iteration_count or _DEFAULT_SOFTMAX_ITERATIONS
        best = _search_softmax_policies(
            ascent_mdp, response_fn, starts, key, options.optimizer, iteration_count
        )
    rho = compute_occupancies(mdp.dynamics, best.policy)[best.step]
    lower = factorization.bound_response(mdp.compute_embeddings(rho[..., None])).lower[0]
    options.report_progress(1, lower)
    upper = compute_mdp_upper_bound(mdp, factorization, point_responses, lower)
    return SearchResult(
        lower=lower, upper=upper, worst_index=best.step, params=best.policy, history=best.history
    )


class MDPSearch(MDPLayout, FamilySearch):
    """The search over the policies of a finite MDP."""

    needs_own_key = False

    def make_search_fn(self, kernel: Kernel, support: SupportGram) -> SearchFn:
        return functools.partial(_search_mdp_policies, EmbeddedMDP.from_layout(self, kernel, support))

    def get_blocks(self) -> BlockPartition:
        return self.blocks

    def get_dynamics(self) -> Dynamics:
        return self.dynamics

    def pad(self, blocks: BlockPartition | None, pad_states: bool) -> Self:
        dynamics = self.dynamics.pad_states() if pad_states else self.dynamics
        return self._replace(blocks=blocks, dynamics=dynamics)
