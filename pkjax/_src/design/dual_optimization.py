"""Minimize the two-copy upper bound over its multipliers, its ridges and the design."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from scipy.special import softmax

from pkjax._src.core.precision import jit_highest_precision
from pkjax._src.core.validation import AnyArray
from pkjax._src.design.cut_buffers import BestResponseCutBuffer
from pkjax._src.design.design_spaces import DesignSpace, DesignWeights, compute_row_distribution
from pkjax._src.linalg.floating_point import safe_divide
from pkjax._src.mdp.planning import Dynamics
from pkjax._src.search.batched_response import EmbeddedMDP, MDPLayout, SupportGram
from pkjax._src.search.upper_bounds import Multipliers, compute_squared_bounds, get_final_steps

DEFAULT_DUAL_ROUNDS = 40
_ADAM = optax.scale_by_adam(b1=0.9, b2=0.9, eps=1e-12)
# The first is in units of the response. The others apply to log(ridge) and log(weights).
_VECTOR_LEARNING_RATE = 0.2
_RIDGE_LEARNING_RATE = 0.15
_DESIGN_LEARNING_RATE = 0.04
# The temperature of the soft maximum over actions, in units of the squared response.
_INITIAL_TEMPERATURE, _FINAL_TEMPERATURE = 3e-2, 5e-4
# The exponent of the soft maximum over time steps and MDPs.
_SOFT_MAX_EXPONENT = 200
_MAX_MULTIPLIER_RANK = 48
# Limits on the entries of the two copies' joint table. A round repeats gradient steps up to the first, and an
# MDP whose single step exceeds the second has no multipliers.
_MAX_ROUND_ENTRIES = 4e7
_MAX_STEP_ENTRIES = 1.3e8
_MAX_STEPS_PER_ROUND = 8


class _DualVariables(NamedTuple):
    logits: Float[AnyArray, " W"]
    multipliers: tuple[Multipliers, ...]


_DualState = tuple[_DualVariables, optax.OptState]


def _count_joint_entries(layout: MDPLayout) -> int:
    return layout.point_count**2 * sum(step + 1 for step in get_final_steps(layout))


def fits_multiplier_limit(layout: MDPLayout) -> bool:
    return _count_joint_entries(layout) <= _MAX_STEP_ENTRIES


def _linearize_design(dynamics: Dynamics | None, logits: AnyArray) -> tuple[Array, Callable[[Array], Array]]:
    """Return nu's weights, and the map from a gradient in their logarithms to a gradient in `logits`."""
    if dynamics is not None:
        weights, pull_back = jax.vjp(lambda x: compute_row_distribution(dynamics, jnp.exp(x)), logits)
        return weights, lambda gradient: pull_back(safe_divide(gradient, weights))[0]
    weights = jax.nn.softmax(logits)

    def pull_back_softmax(gradient: Array) -> Array:
        gradient = jnp.where(jnp.isfinite(logits), gradient, 0)
        return gradient - weights * gradient.sum()

    return weights, pull_back_softmax


def _init_multipliers(mdp: EmbeddedMDP, response_scale: float, rng: np.random.Generator) -> Multipliers:
    """Return small random multipliers, because the gradient vanishes at 0."""
    final_steps = get_final_steps(mdp)
    pair_count = len(mdp.blocks.points)
    rank = min(_MAX_MULTIPLIER_RANK, pair_count - mdp.shape[0] + 1)
    vectors = rng.standard_normal((len(final_steps), mdp.dynamics.horizon, pair_count, rank), np.float32)
    std = np.float32(0.05 * response_scale / rank**0.5)
    return Multipliers(np.full(len(final_steps), -1.0), std * vectors, final_steps)


@jit_highest_precision
def _run_adam_steps(
    mdps: tuple[EmbeddedMDP, ...],
    support: SupportGram,
    design_dynamics: Dynamics | None,
    eps: Array,
    response_scale: Array,
    update_design: Array,
    state: _DualState,
    interval: Float[Array, " 2"],
    step_count: Array,
) -> _DualState:
    """Take `step_count` steps, during which the schedules advance through `interval`, a part of [0, 1]."""

    def take_step(i: Array, state: _DualState) -> _DualState:
        (logits, multipliers), optimizer_state = state
        progress = interval[0] + (interval[1] - interval[0]) * i / step_count
        weights, pull_back = _linearize_design(design_dynamics, logits)
        temperature = (
            response_scale**2 * _INITIAL_TEMPERATURE * (_FINAL_TEMPERATURE / _INITIAL_TEMPERATURE) ** progress
        )
        factorization = support.factorize(weights, eps)

        def compute_loss(weight_scale: Array, multipliers: tuple[Multipliers, ...]) -> Array:
            squared_bounds = [
                compute_squared_bounds(
                    mdp, factorization, mdp_multipliers, weight_scale, temperature.astype(np.float32)
                )
                for mdp, mdp_multipliers in zip(mdps, multipliers, strict=True)
            ]
            log_bounds = jnp.log(jnp.maximum(jnp.concatenate(squared_bounds) / response_scale**2, 1e-6))
            return jax.nn.logsumexp(_SOFT_MAX_EXPONENT * log_bounds) / _SOFT_MAX_EXPONENT

        # `weight_scale` multiplies nu's weights, so its gradient at 1 is the gradient in log(weights).
        scale_gradient, multiplier_gradients = jax.grad(compute_loss, (0, 1))(
            jnp.ones_like(factorization.sqrt_weights), multipliers
        )
        gradients = _DualVariables(pull_back(support.blocks.scatter(scale_gradient)), multiplier_gradients)
        updates, optimizer_state = _ADAM.update(jax.tree.map(jnp.nan_to_num, gradients), optimizer_state)
        decay = 0.02 + 0.98 * jnp.cos(progress * np.pi / 2) ** 2

        def apply_update(params: Multipliers, update: Multipliers) -> Multipliers:
            rank = params.vectors.shape[-1]
            step_size = (decay * _VECTOR_LEARNING_RATE * response_scale / rank**0.5).astype(np.float32)
            log_ridges = params.log_ridges - decay * _RIDGE_LEARNING_RATE * update.log_ridges
            return params._replace(
                log_ridges=log_ridges.clip(-14, 7), vectors=params.vectors - step_size * update.vectors
            )

        logits -= update_design * decay * _DESIGN_LEARNING_RATE * updates.logits
        multipliers = tuple(map(apply_update, multipliers, updates.multipliers))
        return _DualVariables(logits, multipliers), optimizer_state

    return jax.lax.fori_loop(0, step_count, take_step, state)


def minimize_dual_bound(
    buffers: Sequence[BestResponseCutBuffer],
    support: SupportGram,
    space: DesignSpace,
    weights: DesignWeights,
    *,
    eps: float,
    response_scale: float,
    update_design: bool,
    intervals: Iterator[tuple[float, float]],
    rng: np.random.Generator,
) -> Iterator[tuple[DesignWeights, tuple[Multipliers, ...]]]:
    """Yield the design's weights and each MDP's multipliers after each round.

    There is one round for each of `intervals`. `response_scale` is an estimate of the response, and `weights`
    change only if `update_design`.
    """
    entry_count = sum(_count_joint_entries(buffer.unpadded_layout) for buffer in buffers)
    step_count = int(np.clip(_MAX_ROUND_ENTRIES // entry_count, 1, _MAX_STEPS_PER_ROUND))
    mdps = tuple(buffer.embedded_mdp for buffer in buffers)
    logits = np.full(max(len(support.blocks.points), len(weights)), -np.inf)
    logits[: len(weights)] = np.log(space.mix_with_uniform(weights) if update_design else weights + 1e-300)
    variables = _DualVariables(logits, tuple(_init_multipliers(mdp, response_scale, rng) for mdp in mdps))
    # Adam's initial state is zero. Creating it with NumPy compiles nothing.
    optimizer_state = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(_ADAM.init, variables)
    )
    state = variables, optimizer_state
    scalars = np.array([eps, response_scale, update_design])
    for interval in intervals:
        state = _run_adam_steps(
            mdps, support, space.dynamics, *scalars, state, np.array(interval), np.array(step_count)
        )
        logits, padded_multipliers = jax.device_get(state[0])
        multipliers = tuple(
            padded.resize_states(*buffer.unpadded_layout.dynamics.shape)
            for buffer, padded in zip(buffers, padded_multipliers, strict=True)
        )
        yield softmax(logits[: len(weights)]) if update_design else weights, multipliers
