"""Optimize a design's points and weights on a continuous domain."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from pkjax._src.core.precision import jit_highest_precision
from pkjax._src.core.validation import AnyArray
from pkjax._src.design.design_spaces import DesignWeights
from pkjax._src.design.finite_design import BoundedDesign, bound_design_response, tighten_upper_bound
from pkjax._src.design.loop_control import StoppingCriteria, iterate_keys
from pkjax._src.design.minimax_certificate import Certificate, build_certificate
from pkjax._src.design.witnesses import compute_exposures, evaluate_embeddings
from pkjax._src.design.working_set import WorkingSet
from pkjax._src.domains import Region
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.linalg.floating_point import safe_sqrt
from pkjax._src.measures import Measure
from pkjax._src.search.batched_response import BatchScalars, MeanEmbeddings, SupportGram
from pkjax._src.search.gradient_families import estimate_region_scale

# Policies get fewer rounds, because training them makes a round several times as expensive.
_DEFAULT_ROUNDS, _DEFAULT_POLICY_ROUNDS = 36, 28
_STEPS_PER_ROUND = 10
# Geometric schedules from the first round to the last. The soft maximum is over the members' responses.
_LEARNING_RATE_RANGE = 0.15, 0.004
_SOFT_MAX_EXPONENT_RANGE = 8, 200
_ADAM = optax.scale_by_adam(b1=0.7, b2=0.95, eps=1e-16)

# Maps points to the rate at which additional weight there decreases the loss.
_GainFn = Callable[[Points], Float[Array, " n"]]


class _RoundInputs(NamedTuple):
    """The values that are constant during a round."""

    kernel: Kernel
    support: SupportGram
    batches: tuple[Measure, ...]
    embeddings: MeanEmbeddings
    domain: Region
    is_movable: Bool[AnyArray, " n"]
    eps: float
    learning_rate: float
    soft_max_exponent: float


class _DesignState(NamedTuple):
    points: Float[Array, "n d"]
    logits: Float[Array, " n"]
    optimizer_state: optax.OptState


def _make_gain_fn(inputs: _RoundInputs, state: _DesignState) -> tuple[_GainFn, BatchScalars]:
    """Return the gain function of the design in `state`, and the members' dual weights."""
    kernel = inputs.kernel
    blocks = inputs.support.blocks._replace(points=state.points)
    support = SupportGram.from_blocks(
        kernel, blocks, inputs.support.relative_error, inputs.support.weight_error
    )
    values = evaluate_embeddings(kernel, inputs.batches, state.points)
    embeddings = inputs.embeddings._replace(values=values[:, None])
    factorization = support.factorize(jax.nn.softmax(state.logits), jnp.asarray(inputs.eps))
    # Each member's threshold is its response. Below that, its witness may vanish on all design points.
    thresholds = jnp.minimum(
        factorization.estimate_response(embeddings).value, safe_sqrt(embeddings.squared_norm) * (1 - 1e-4)
    )
    exposures = compute_exposures(factorization, embeddings, thresholds).scatter_blocks(blocks)
    dual_weights = jax.nn.softmax(inputs.soft_max_exponent * jnp.log(thresholds), where=exposures.is_valid)
    # A witness's constraints do not depend on the design, so the gradient treats it as constant.
    witnesses = exposures.build_witnesses(kernel, inputs.batches, state.points)
    return lambda x: (dual_weights / exposures.exposure) @ witnesses.compute_values(x) ** 2, dual_weights


def _relocate_points(
    state: _DesignState,
    is_movable: Bool[AnyArray, " n"],
    compute_gains: _GainFn,
    candidates: Points,
    max_relocations: Array,
    key: Array,
) -> _DesignState:
    """Replace the points of least gain by `candidates`, since gradients cannot cross a plateau."""
    point_count = len(state.points)
    gains, candidate_gains = jnp.split(compute_gains(jnp.vstack([state.points, candidates])), [point_count])
    gains = jnp.where(is_movable, gains, jnp.inf)
    order = jnp.argsort(gains)
    # Gumbel top-k: sample candidates without replacement, in proportion to their gains.
    scores = jnp.log(candidate_gains) + jax.random.gumbel(key, candidate_gains.shape)
    _, sampled = jax.lax.top_k(scores, point_count)
    is_replaced = (jnp.arange(point_count) < max_relocations) & (candidate_gains[sampled] > 2 * gains[order])
    points = jnp.where(is_replaced[:, None], candidates[sampled], state.points[order])
    logits = jnp.where(is_replaced, jax.nn.logsumexp(state.logits) - np.log(point_count), state.logits[order])
    return state._replace(
        points=state.points.at[order].set(points), logits=state.logits.at[order].set(logits)
    )


@jit_highest_precision
def _run_round(
    inputs: _RoundInputs, state: _DesignState, candidates: Points, max_relocations: Array, key: Array
) -> tuple[_DesignState, BatchScalars]:
    """Take Adam steps, and relocate points after the first. Return the state and the mean dual weights."""
    domain = inputs.domain
    lengthscale = estimate_region_scale(domain, inputs.kernel, state.points.dtype)

    def take_step(state: _DesignState, is_first_step: Array) -> tuple[_DesignState, BatchScalars]:
        compute_gains, dual_weights = _make_gain_fn(inputs, state)

        def compute_mean_gain(points: Array, logits: Array) -> Array:
            return compute_gains(domain.project(points)) @ jax.nn.softmax(logits)

        gradients = jax.grad(compute_mean_gain, (0, 1))(state.points, state.logits)
        (point_update, logit_update), optimizer_state = _ADAM.update(
            jax.tree.map(jnp.nan_to_num, gradients), state.optimizer_state
        )
        points = state.points + inputs.learning_rate * lengthscale * point_update * inputs.is_movable[:, None]
        state = _DesignState(
            domain.project(points), state.logits + inputs.learning_rate * logit_update, optimizer_state
        )
        state = jax.lax.cond(
            is_first_step & (max_relocations > 0),
            lambda: _relocate_points(
                state, inputs.is_movable, compute_gains, candidates, max_relocations, key
            ),
            lambda: state,
        )
        return state, dual_weights

    state, dual_weights = jax.lax.scan(take_step, state, np.arange(_STEPS_PER_ROUND) == 0)
    return state, jnp.nan_to_num(dual_weights).mean(0)


def _set_design(working_set: WorkingSet, state: _DesignState) -> DesignWeights:
    """Move `working_set` to the points of `state`, and return their weights."""
    working_set.set_points(np.asarray(state.points))
    return np.asarray(jax.nn.softmax(state.logits))


def optimize_continuous_design(
    working_set: WorkingSet, start: Measure, movable_count: int, key: Array, criteria: StoppingCriteria
) -> tuple[BoundedDesign, Certificate]:
    """Optimize all weights of `start` and its first `movable_count` points. Certify the lower bound."""
    assert working_set.domain is not None
    keys = iterate_keys(key)
    logits = np.log(start.weights + 1e-3 / len(start.weights))
    state = _DesignState(start.points, logits, _ADAM.init((start.points, logits)))
    default_rounds = _DEFAULT_POLICY_ROUNDS if working_set.policy_buffers else _DEFAULT_ROUNDS
    round_count = criteria.max_rounds or default_rounds
    for progress, _ in criteria.iterate_rounds(round_count, 0.5 if working_set.multiplier_buffers else 1):
        response = working_set.add_cuts(working_set.factorize(_set_design(working_set, state)), next(keys))
        criteria.report_progress(response)
        if not response > 0:
            break
        schedule_fraction = min(progress * round_count / max(round_count - 1, 1), 1)
        learning_rate, soft_max_exponent = (
            np.float64(initial * (final / initial) ** schedule_fraction)
            for initial, final in (_LEARNING_RATE_RANGE, _SOFT_MAX_EXPONENT_RANGE)
        )
        inputs = _RoundInputs(
            kernel=working_set.kernel,
            support=working_set.support,
            batches=working_set.batches,
            embeddings=working_set.embeddings,
            domain=working_set.domain,
            is_movable=np.arange(len(logits)) < movable_count,
            eps=np.float64(working_set.eps),
            learning_rate=learning_rate,
            soft_max_exponent=soft_max_exponent,
        )
        candidates = working_set.sample_probes(next(keys))
        max_relocations = np.float64(movable_count * (0.25 - 0.6 * progress))
        state, dual_weights = jax.device_get(
            _run_round(inputs, state, candidates, max_relocations, next(keys))
        )
        working_set.dual_weights = dual_weights + 1e-300
    design = bound_design_response(working_set, _set_design(working_set, state), next(keys))
    factorization = working_set.factorize(design.weights)
    threshold = min(working_set.compute_max_response(factorization) * 0.98, working_set.max_threshold)
    certificate = build_certificate(working_set, factorization, threshold, next(keys))
    target = 1.002 * design.lower
    design = tighten_upper_bound(working_set, design, target, next(keys), criteria, update_design=False)
    return design, certificate
