"""Proved upper bounds on a finite MDP's worst response, by the two-copy relaxation and its multipliers.

R(rho)^2 is at most a quadratic form in rho: the mean of a payoff M(z, z') over two independent copies of the
MDP that follow one policy. The relaxation lets each copy's action depend on both states. Under independence
the mean of b(z) . b(z') is a squared norm for any vectors b. So adding it to the payoff cannot lower a
policy's value, and it penalizes correlated copies.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pkjax._src.core.precision import cast_floats, get_unit_roundoff
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.rows import pad_with_zeros
from pkjax._src.core.validation import AnyArray
from pkjax._src.linalg.floating_point import sum_jointly
from pkjax._src.mdp.planning import Dynamics, bound_two_copy_means, compute_max_means, maximize_joint_actions
from pkjax._src.search.batched_response import (
    EmbeddedMDP,
    EmbeddedPoints,
    Factorization,
    MDPLayout,
    MeanEmbeddings,
)

# Over two copies' state-action pairs. With the action axes adjacent, each pair of actions is a slice.
_JointTable = Float[Array, "S A A S"]
# The values of the next step, and the reward of the current step.
_SweepState = tuple[Float[Array, "S S"], _JointTable]

_GOLDEN_SECTION_RATIO = (5**0.5 - 1) / 2
_MAX_RIDGE_TRIALS = 8
_MAX_RIDGE = 1e2


def bound_point_responses(embedded: EmbeddedPoints, factorization: Factorization) -> Float[Array, " Z"]:
    """Return an upper bound on the response to a point mass at each point."""

    # The embedding of a point mass is 0 outside its block.
    def bound_block(i: Array) -> Array:
        embeddings = MeanEmbeddings(
            embedded.cross_gram[i][:, None], embedded.feature_norms[i] ** 2, embedded.feature_norms[i]
        )
        return factorization.select_block(i).bound_response(embeddings).upper

    return embedded.blocks.scatter(jax.lax.map(bound_block, jnp.arange(len(embedded.cross_gram))))


def build_quadratic_form(
    embedded: EmbeddedPoints, factorization: Factorization, ridge: Array, weight_scales: Float[Array, "G n"]
) -> Float[Array, "G z z"]:
    """Return M with R(rho)^2 <= rho' M rho for all rho >= 0, from eq. (38) with the linear g at `ridge`.

    The bound holds for nu's weights times `weight_scales`, with the measure g nu held constant. That measure
    is optimal where the scales are 1, so derivatives there, in the scales and in `ridge`, are those of the
    optimal M.
    """
    support, cross_gram = factorization.support, embedded.cross_gram
    coordinates = factorization.project_to_eigenbasis(cross_gram.swapaxes(0, 1))
    scaled_g = factorization.compute_minimizer(coordinates, jax.lax.stop_gradient(ridge)[None]).swapaxes(0, 1)
    weighted_g = factorization.sqrt_weights[:, None] * scaled_g
    scaled_g *= jax.lax.rsqrt(weight_scales)[:, None]
    mmd_form = embedded.gram - cross_gram @ weighted_g.mT
    mmd_form -= weighted_g @ (cross_gram - weighted_g @ support.gram).mT
    # Rank-one terms bound the rounding errors of both forms.
    magnitudes = embedded.feature_norms[..., None] + jnp.abs(weighted_g) @ support.feature_norms[..., None]
    g_norms = jnp.sqrt(sum_jointly(jax.lax.stop_gradient(scaled_g) ** 2)[0])[..., None]
    mmd_form += support.relative_error * magnitudes * magnitudes.mT
    penalty_form = scaled_g @ scaled_g.mT + support.relative_error * g_norms * g_norms.mT
    return (1 + 1 / ridge) * mmd_form + (1 + ridge) * factorization.eps**2 * penalty_form


def _maximize_form_over_actions(mdp: EmbeddedMDP, form: Float[Array, "G z z"]) -> Float[Array, "S S"]:
    """Compute `maximize_joint_actions` of a block-diagonal form, without materializing the dense matrix."""
    state_count, action_count = mdp.shape
    if len(form) == 1:
        dense_form = form.reshape(*mdp.shape, *mdp.shape)
        return maximize_joint_actions(lambda action: dense_form[..., action], action_count)
    # Padding gets an out-of-bounds state, which the scatter drops. Between blocks the form is 0.
    states = jnp.where(mdp.blocks.valid_mask, mdp.blocks.indices // action_count, state_count)
    zeros = jnp.zeros((state_count, state_count), form.dtype)
    off_diagonal = zeros.at[states[:, :, None], states[:, None]].max(form, mode="drop")
    diagonal = mdp.blocks.scatter(form.diagonal(0, 1, 2)).reshape(mdp.shape).max(1)
    return jnp.where(jnp.eye(state_count, dtype=bool), diagonal, off_diagonal)


def _bound_planning_error(dynamics: Dynamics, max_value: Array, rank: int = 0) -> Array:
    """Bound the rounding error of planning for two copies, if no absolute value exceeds `max_value`."""
    return 2 * dynamics.horizon * (dynamics.shape[0] + rank + 2) * get_unit_roundoff(max_value) * max_value


def compute_two_copy_bounds(
    mdp: EmbeddedMDP,
    factorization: Factorization,
    ridge: Array,
    weight_scales: Float[Array, "G n"],
    last_step: Array | None = None,
) -> Float[Array, " H"]:
    """Bound R at each step up to `last_step`, by the relaxation of `build_quadratic_form`'s M."""
    form = build_quadratic_form(mdp, factorization, ridge, weight_scales)
    means = bound_two_copy_means(mdp.dynamics, _maximize_form_over_actions(mdp, form), last_step)
    means = jnp.maximum(means, 0)
    return jnp.sqrt(means + _bound_planning_error(mdp.dynamics, jax.lax.stop_gradient(jnp.abs(form).max())))


def compute_mdp_upper_bound(
    mdp: EmbeddedMDP,
    factorization: Factorization,
    point_responses: Float[Array, " Z"],
    lower: Array,
    known_bounds: Array | float = np.inf,
) -> Array:
    """Bound R at all steps, each by the minimum of the point-mass bound, the two-copy bound and a known one.

    The refinement stops at `lower`, a response that some policy attains.
    """
    steps = np.array(mdp.steps)
    weight_scales = jnp.ones_like(factorization.sqrt_weights)
    # R is a norm, so it is at most the mean response to a point mass.
    point_mass_bounds = compute_max_means(mdp.dynamics, point_responses.reshape(*mdp.shape, 1))[:, 0]

    def compute_bounds(ridge: Array, bounds: Array) -> Array:
        # A step whose bound is at most `lower` needs no refinement.
        last_step = jnp.where(bounds > lower, steps, 0).max()
        is_refined = steps <= last_step
        new_bounds = compute_two_copy_bounds(mdp, factorization, ridge, weight_scales, last_step)
        return jnp.where(is_refined, new_bounds[steps], bounds)

    initial_bounds = jnp.fmin(point_mass_bounds, known_bounds)[steps]
    upper = minimize_over_ridges(compute_bounds, initial_bounds, lower, min_ridge=1e-3)
    return upper * (1 + factorization.support.relative_error + factorization.support.weight_error)


def minimize_over_ridges(
    compute_bounds: Callable[[Array, Array], Array], bounds: Array, lower: Array, min_ridge: float
) -> Array:
    """Tighten `bounds` by golden-section search on log(ridge), down to `lower`, and return their maximum.

    `compute_bounds(ridge, bounds)` returns valid bounds for any ridge.
    """

    def shrink_interval(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        # One array holds the search's state, since each scalar would compile separate kernels.
        trial, bounds, (near_end, far_end, best_point, best_value) = carry
        point = jnp.where(trial == 0, best_point, far_end + _GOLDEN_SECTION_RATIO * (best_point - far_end))
        new_bounds = compute_bounds(jnp.exp(point), bounds)
        accepted = jnp.stack([jnp.where(trial == 0, near_end, best_point), far_end, point, new_bounds.max()])
        is_improved = (trial == 0) | (new_bounds.max() < best_value)
        state = jnp.where(is_improved, accepted, jnp.stack([point, near_end, best_point, best_value]))
        return trial + 1, jnp.fmin(bounds, new_bounds), state

    def should_continue(carry: tuple[Array, ...]) -> Array:
        trial, bounds, _ = carry
        return (trial < _MAX_RIDGE_TRIALS) & (bounds.max() > lower * (1 + 1e-4))

    near_end, far_end = np.log([_MAX_RIDGE, min_ridge])
    first_point = far_end + _GOLDEN_SECTION_RATIO * (near_end - far_end)
    state = jnp.asarray(np.array([near_end, far_end, first_point, np.inf]), lower.dtype)
    carry: tuple[Array, ...] = jnp.array(0), bounds, state
    return jax.lax.while_loop(should_continue, shrink_interval, carry)[1].max()


class Multipliers(Pytree):
    """For each of C backward sweeps, a ridge, and a vector b for each count of remaining steps and each pair.

    Any values give a valid bound. A sweep bounds its step in `final_steps`, and the steps after the previous
    sweep's, which requires stationary dynamics. The pairs are in action-major order.
    """

    log_ridges: Float[AnyArray, " C"]
    vectors: Float[AnyArray, "C H Z rank"]
    final_steps: tuple[int, ...] = static()

    def resize_states(self, state_count: int, action_count: int) -> "Multipliers":
        """Truncate the states to `state_count`, or extend them with zero vectors."""
        *leading, _, rank = self.vectors.shape
        vectors = np.asarray(self.vectors).reshape(*leading, action_count, -1, rank)[..., :state_count, :]
        return self._replace(vectors=pad_with_zeros(vectors, state_count, -2).reshape(*leading, -1, rank))


def _maximize_over_actions(q: _JointTable) -> Float[Array, "S S"]:
    return q.reshape(len(q), -1, len(q)).max(1)


def _soft_maximum_forward(q: _JointTable, temperature: Array) -> tuple[Array, tuple[Array, Array]]:
    maximum = _maximize_over_actions(q)
    weights = jnp.exp(jnp.maximum((q - maximum[:, None, None]) * (1 / temperature), -30))
    total = weights.reshape(len(q), -1, len(q)).sum(1)
    return maximum + temperature * jnp.log(total), (weights, total)


def _soft_maximum_backward(residuals: tuple[Array, Array], cotangent: Array) -> tuple[_JointTable, None]:
    weights, total = residuals
    return weights * (cotangent / total)[:, None, None], None


_soft_maximum = jax.custom_vjp(lambda q, temperature: _soft_maximum_forward(q, temperature)[0])
_soft_maximum.defvjp(_soft_maximum_forward, _soft_maximum_backward)


def _compute_payoffs(
    dynamics: Dynamics, step: Array, values: Float[Array, "S Z"], vectors: Float[Array, "Z rank"]
) -> _JointTable:
    """Return the mean of `values` at the first copy's next state, plus b(z) . b(z')."""
    state_count, action_count = dynamics.shape
    state_major = vectors.reshape(action_count, state_count, -1).swapaxes(0, 1)
    payoffs = dynamics.compute_expectation(step, values) + state_major @ vectors.T
    return payoffs.reshape(state_count, action_count, action_count, state_count)


def _payoffs_backward(
    inputs: tuple[Dynamics, Array, Array, Array], cotangent: _JointTable
) -> tuple[None, None, Array, Array]:
    """The cotangent is the copies' joint distribution. Its symmetry saves one of the two matrix products."""
    dynamics, step, _, vectors = inputs
    joint = cotangent.reshape(*dynamics.shape, -1)
    values_cotangent = dynamics.push_forward(step, joint)
    return None, None, values_cotangent, 2 * (joint @ vectors).swapaxes(0, 1).reshape(vectors.shape)


_joint_payoffs = jax.custom_vjp(_compute_payoffs)
_joint_payoffs.defvjp(lambda *inputs: (_compute_payoffs(*inputs), inputs), _payoffs_backward)


def _expand_form(mdp: EmbeddedMDP, form: Float[Array, "G z z"]) -> _JointTable:
    state_count, action_count = mdp.shape
    block_size = form.shape[1]
    rows = mdp.blocks.inverse_indices
    columns = rows.reshape(mdp.shape).T.ravel()
    entries = form.reshape(-1, block_size)[rows][:, columns % block_size]
    is_same_block = rows[:, None] // block_size == columns // block_size
    return jnp.where(is_same_block, entries, 0).reshape(state_count, action_count, action_count, state_count)


def compute_squared_bounds(
    mdp: EmbeddedMDP,
    factorization: Factorization,
    multipliers: Multipliers,
    weight_scales: Float[Array, "G n"],
    temperature: Array | None,
) -> Float[Array, " H"]:
    """Bound R^2 at each step, in the multipliers' precision. A `temperature` gives a smooth surrogate."""
    state_count, action_count = mdp.shape
    dtype = multipliers.vectors.dtype
    dynamics = cast_floats(mdp.dynamics, dtype)
    steps = jnp.arange(dynamics.horizon)

    # Copies in the same state must take the same action.
    is_same_state = jnp.eye(state_count, dtype=bool)[:, None, None]
    mask = jnp.where(is_same_state & ~jnp.eye(action_count, dtype=bool)[..., None], -np.inf, 0).astype(dtype)

    def build_transition_matrix(step: Array) -> Float[Array, "Z S"]:
        probabilities = dynamics.compute_expectation(step, jnp.eye(state_count, dtype=dtype))
        return probabilities.swapaxes(0, 1).reshape(-1, state_count)

    transitions = jax.vmap(build_transition_matrix)(steps[: 1 if dynamics.is_stationary else None])

    def apply_backup(state: _SweepState, step: Array, vectors: Array) -> _SweepState:
        """The reward includes `mask`, and after the first backup it is `mask` alone."""
        next_values, reward = state
        expected_values = next_values @ transitions[0 if dynamics.is_stationary else step].T
        q = reward + _joint_payoffs(dynamics, step, expected_values, vectors)
        return _maximize_over_actions(q) if temperature is None else _soft_maximum(q, temperature), mask

    def run_step(state: _SweepState, inputs: tuple[Array, Array]) -> tuple[_SweepState, Array]:
        step, vectors = inputs
        if len(multipliers.final_steps) == 1:
            state = apply_backup(state, step, vectors)
        else:
            state = jax.lax.cond(step >= 0, apply_backup, lambda state, *_: state, state, step, vectors)
        return state, dynamics.initial @ state[0] @ dynamics.initial

    def run_sweep(final_step: Array, log_ridge: Array, vectors: Array) -> Array:
        blocks = build_quadratic_form(mdp, factorization, jnp.exp(log_ridge), weight_scales)
        form = _expand_form(mdp, blocks.astype(dtype))
        final_state = jnp.zeros((state_count, state_count), dtype), mask + form
        means = jax.lax.scan(run_step, final_state, (final_step - steps, vectors))[1]
        if temperature is not None:
            return means
        max_value = jnp.abs(form).max() + (vectors**2).sum(2).max(1).sum()
        return jnp.maximum(means, 0) + _bound_planning_error(dynamics, max_value, vectors.shape[2])

    final_steps = np.array(multipliers.final_steps)
    sweep_inputs = final_steps, multipliers.log_ridges, multipliers.vectors
    if len(final_steps) == 1:
        return run_sweep(*(batch[0] for batch in sweep_inputs))
    bounds = jax.lax.map(lambda inputs: jax.checkpoint(run_sweep)(*inputs), sweep_inputs)
    return bounds[np.searchsorted(final_steps, np.arange(dynamics.horizon)), steps]


def get_final_steps(mdp: MDPLayout | EmbeddedMDP) -> tuple[int, ...]:
    """Return the `Multipliers.final_steps` of the fewest sweeps that bound every step."""
    horizon = mdp.dynamics.horizon
    return (horizon - 1,) if mdp.dynamics.is_stationary else tuple(range(horizon))


def compute_multiplier_bounds(
    mdp: EmbeddedMDP, factorization: Factorization, multipliers: Multipliers
) -> Float[Array, " H"]:
    """Bound R at each step, in the precision of `factorization`."""
    vectors = multipliers.vectors.astype(factorization.sqrt_weights.dtype)
    multipliers = multipliers._replace(vectors=vectors, final_steps=get_final_steps(mdp))
    weight_scales = jnp.ones_like(factorization.sqrt_weights)
    return jnp.sqrt(compute_squared_bounds(mdp, factorization, multipliers, weight_scales, None))
