"""Q-functions as kernel expansions, and their greedy policy."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import ColumnNames, check_same_index
from pkjax._src.core.devices import get_max_stored_bytes, run_on_input_mesh
from pkjax._src.core.precision import (
    cast_to_default,
    get_working_dtype,
    jit_highest_precision,
    run_in_float64,
)
from pkjax._src.core.pytree import Pytree, static, take_rows
from pkjax._src.core.rows import find_first_match, pad_queries
from pkjax._src.core.validation import AnyArray, as_float_array, get_array_namespace
from pkjax._src.domains import Box, make_space_filling_points
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.kernels.binding import check_stored_identifiers, use_float32_equality
from pkjax._src.kernels.stationary import Delta, StateAction
from pkjax._src.kernels.tiles import multiply_gram
from pkjax._src.linalg.floating_point import safe_divide
from pkjax._src.mdp.conversion import (
    ActionNames,
    ActionSpace,
    as_observations,
    get_action_dim,
    validate_actions,
    validate_policy_step,
)

# The relative margin by which an unsupported action's value lies below the smallest supported one.
UNSUPPORTED_ACTION_MARGIN = 1e-5
# Keeps that margin positive, in float32 too, if the smallest supported value is 0.
_MIN_MAGNITUDE = 1e-30
# The number of steps that share one pass over the kernel values.
_STEP_BATCH_SIZE = 32

T = TypeVar("T")
_Actions = Float[Array, "n k"]
_Coefficients = Float[Array, " p"]


def _maximize_over_box(
    objective: Callable[[_Actions], Float[Array, " n"]], start: _Actions, box: Box, initial_step: float
) -> tuple[Float[Array, " n"], _Actions]:
    """Run monotone projected gradient ascent with secant step sizes. `initial_step` is relative to a side."""
    low, high = (jnp.asarray(corner, start.dtype) for corner in (box.low, box.high))
    sides = high - low

    def compute_value_and_gradient(actions: _Actions) -> tuple[Array, Array]:
        value, vjp_fn = jax.vjp(objective, actions)
        return value[:, None], vjp_fn(jnp.ones_like(value))[0] * sides

    def dot_rows(a: Array, b: Array) -> Array:
        return (a * b).sum(1, keepdims=True)

    def take_step(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        actions, value, gradient, step_size = state
        new_actions = (actions + step_size * gradient * sides).clip(low, high)
        new_value, new_gradient = compute_value_and_gradient(new_actions)
        displacement = safe_divide(new_actions - actions, sides)
        is_accepted = new_value >= value
        curvature = dot_rows(displacement, gradient - new_gradient)
        secant_step = jnp.where(
            curvature > 0, safe_divide(dot_rows(displacement, displacement), curvature), 2 * step_size
        )
        return (
            jnp.where(is_accepted, new_actions, actions),
            jnp.where(is_accepted, new_value, value),
            jnp.where(is_accepted, new_gradient, gradient),
            jnp.where(is_accepted, secant_step, jnp.minimum(secant_step, step_size / 2)),
        )

    value, gradient = compute_value_and_gradient(start)
    state = start, value, gradient, safe_divide(initial_step, jnp.sqrt(dot_rows(gradient, gradient)))
    actions, value, *_ = jax.lax.fori_loop(0, min(8 * box.dim - 2, 30), take_step, state)
    return value[:, 0], actions


def is_separable_kernel(kernel: Kernel, space: ActionSpace) -> TypeGuard[StateAction]:
    """Return whether the kernel is the product of a state kernel and an action kernel."""
    return type(kernel) is StateAction and kernel.action_dims == get_action_dim(space)


def _build_all_pairs(observations: Points, action_count: int) -> Points:
    """Pair every observation with every discrete action, in action-major order."""
    actions = jnp.repeat(jnp.arange(action_count, dtype=observations.dtype), len(observations))
    return jnp.column_stack([jnp.tile(observations, (action_count, 1)), actions])


def _make_gram_product(kernel: Kernel, x: Points, y: Points, store_gram: bool) -> Callable[[Array], Array]:
    """Return `rows -> rows @ k(y, x)`. With `store_gram`, the matrix is stored if it fits in memory."""
    if store_gram and len(x) * len(y) * x.dtype.itemsize <= get_max_stored_bytes():
        matrix = kernel.block(y, x)
        return lambda rows: rows @ matrix
    return lambda rows: multiply_gram(kernel, x, y, rows)


class _KernelFactors(NamedTuple):
    """`f(s, a) = compute_features(a) @ compute_weights(coefficients) @ state_kernel(states, s)`."""

    state_kernel: Kernel
    states: Points
    compute_weights: Callable[[_Coefficients], Array]
    compute_features: Callable[[_Actions], Any]


class StateActionBasis(Pytree):
    """The functions k(., center). For a separable kernel, one pass over the states serves every action."""

    _: dataclasses.KW_ONLY
    kernel: Kernel
    # [p, d + k]. A `TripleFloat32` outside a float64 computation, and an array inside one.
    centers: Any
    space: ActionSpace = static()
    # If not 0, the centers are a state-major grid with this many actions at every state.
    grid_action_count: int = static()
    # Whether a state among the centers supports only the actions that were taken in it.
    is_tabular: bool = static()

    def _factor_kernel(self) -> _KernelFactors | None:
        if not is_separable_kernel(self.kernel, self.space):
            return None
        action_kernel = self.kernel.action_kernel
        action_dim = get_action_dim(self.space)
        states, actions = self.centers[:, :-action_dim], self.centers[:, -action_dim:]
        make_factors = functools.partial(_KernelFactors, state_kernel=self.kernel.state_kernel, states=states)
        if action_count := self.grid_action_count:
            return make_factors(
                states=states[::action_count],
                compute_weights=lambda c: c.reshape(-1, action_count).T,
                compute_features=lambda a: action_kernel.block(a, actions[:action_count]),
            )
        if not isinstance(self.space, Box):
            action_grid = jnp.arange(self.space, dtype=actions.dtype)[:, None]
            return make_factors(
                compute_weights=lambda c: (action_grid == actions.T) * c,
                compute_features=lambda a: action_kernel.block(a, action_grid),
            )
        if (features := action_kernel.features(actions)) is not None:
            return make_factors(
                compute_weights=lambda c: features.T * c, compute_features=action_kernel.features
            )
        return None

    def make_state_evaluator(
        self, observations: Points, *, store_gram: bool = False
    ) -> Callable[[_Coefficients], Array]:
        """Return the linear map from coefficients to `state_terms`, the expensive part of evaluating Q.

        For discrete actions, `state_terms` is the expansion's value [A, n]. For a box, it holds the weights
        of the action features at each observation, or the coefficients if the kernel has no such factors.
        """
        space = self.space
        if (factors := self._factor_kernel()) is not None:
            sum_states = _make_gram_product(factors.state_kernel, observations, factors.states, store_gram)
            if isinstance(space, Box):
                return lambda c: sum_states(factors.compute_weights(c))
            return lambda c: (
                factors.compute_features(jnp.arange(space, dtype=c.dtype)[:, None])
                @ sum_states(factors.compute_weights(c))
            )
        if isinstance(space, Box):
            return lambda c: c
        sum_pairs = _make_gram_product(
            self.kernel, _build_all_pairs(observations, space), self.centers, store_gram
        )
        return lambda c: sum_pairs(c[None]).reshape(space, -1)

    def evaluate_actions(
        self, observations: Points, state_terms: Array, actions: _Actions
    ) -> Float[Array, " n"]:
        """Evaluate the expansion at one continuous action for each observation."""
        if (factors := self._factor_kernel()) is not None:
            return (factors.compute_features(actions) * state_terms.T).sum(1)
        return multiply_gram(
            self.kernel, jnp.hstack([observations, actions]), self.centers, state_terms[None]
        )[0]

    def maximize_actions(
        self, observations: Points, state_terms: Array
    ) -> tuple[Float[Array, " n"], _Actions]:
        """Maximize the expansion over the box, by a grid search followed by gradient ascent."""
        assert isinstance(self.space, Box)
        factors = self._factor_kernel()
        dim = self.space.dim
        objective = functools.partial(self.evaluate_actions, observations, state_terms)
        # Without factors, every candidate costs a pass over the centers.
        candidate_count = min((17 if factors is None else 65) * dim, 257)
        candidates = jnp.asarray(make_space_filling_points(self.space, candidate_count), state_terms.dtype)
        if factors is None:
            batches = jnp.broadcast_to(candidates[:, None], (len(candidates), len(observations), dim))
            values = jax.lax.map(objective, batches).T
        else:
            values = state_terms.T @ factors.compute_features(candidates).T
        half_spacing = len(candidates) ** (-1 / dim) / 2
        return _maximize_over_box(objective, candidates[values.argmax(1)], self.space, half_spacing)

    def mask_supported_actions(self, observations: Points) -> Bool[Array, "A n"]:
        """Return which discrete actions have a center in their kernel block, at each observation."""
        assert not isinstance(self.space, Box)
        action_count = self.space
        pairs = _build_all_pairs(observations, action_count)

        # A plain `Delta` remains only if all points are float64, which then distinguishes large identifiers.
        leaves = jax.tree.leaves(self.kernel, lambda node: type(node) is Delta)
        dtype = pairs.dtype if Delta in map(type, leaves) else jnp.float32

        def match_centers(columns: Bool[np.ndarray, " d"]) -> Array:
            if not columns.any():
                return (pairs[:: len(observations), -1:] == self.centers[:, -1]).any(1, keepdims=True)
            keys = (points[:, np.append(columns, True)].astype(dtype) for points in (pairs, self.centers))
            return (find_first_match(*keys) >= 0).reshape(action_count, -1)

        block_columns = self.kernel.separating(self.centers.shape[1])[:-1]
        is_supported = match_centers(block_columns)
        if self.is_tabular:
            is_center = match_centers(np.ones_like(block_columns))
            is_supported = jnp.where(is_center.any(0), is_center, is_supported)
        return jnp.broadcast_to(is_supported, (action_count, len(observations)))


class QParameters(NamedTuple):
    """Q is `offset` plus the expansion. An unsupported action's value is at most `unsupported_value`."""

    # [*H, p]. A `TripleFloat32` outside a float64 computation, and an array inside one.
    coefficients: Any
    offset: Float[Array, " *H"]
    unsupported_value: Float[Array, " *H"]


def _compute_q_table(
    params: QParameters, state_terms: Float[Array, "A n"], is_supported: Bool[Array, "A n"]
) -> Float[Array, "A n"]:
    q = params.offset + state_terms
    min_value = jnp.minimum(jnp.where(is_supported, q, jnp.inf).min(0), params.unsupported_value)
    margin = is_supported.any(0) * UNSUPPORTED_ACTION_MARGIN * (_MIN_MAGNITUDE + jnp.abs(min_value))
    return jnp.where(is_supported, q, min_value - margin)


def maximize_q(
    basis: StateActionBasis, params: QParameters, observations: Points, state_terms: Array
) -> tuple[Float[Array, " n"], Shaped[Array, "n *k"]]:
    """Return the maximum of Q at each observation, and the maximizing action."""
    if isinstance(basis.space, Box):
        value, actions = basis.maximize_actions(observations, state_terms)
        return params.offset + value, actions
    q = _compute_q_table(params, state_terms, basis.mask_supported_actions(observations))
    return q.max(0), q.argmax(0).astype(jnp.int32)


@jit_highest_precision
def _compute_greedy_actions(
    basis: StateActionBasis, params: QParameters, observations: Points
) -> tuple[Array, Array]:
    state_terms = basis.make_state_evaluator(observations)(params.coefficients)
    return maximize_q(basis, params, observations, state_terms)


_compute_greedy_actions_float64 = run_in_float64(_compute_greedy_actions)


@run_in_float64
@jit_highest_precision
def _compute_greedy_all_steps(basis: StateActionBasis, params: QParameters, observations: Points) -> Array:
    return jax.lax.map(
        lambda step_params: _compute_greedy_actions(basis, step_params, observations)[1],
        params,
        batch_size=_STEP_BATCH_SIZE,
    )


@run_in_float64
@jit_highest_precision
def _evaluate_q(
    basis: StateActionBasis, params: QParameters, observations: Points, actions: Array | None
) -> Array:
    state_terms = basis.make_state_evaluator(observations)(params.coefficients)
    if isinstance(basis.space, Box):
        assert actions is not None
        return params.offset + basis.evaluate_actions(observations, state_terms, actions)
    q = _compute_q_table(params, state_terms, basis.mask_supported_actions(observations)).T
    # An invalid traced action is NaN, which `0 * actions` propagates.
    return q if actions is None else jnp.take_along_axis(q, actions.astype(int), 1)[:, 0] + 0 * actions[:, 0]


class GreedyPolicy(Pytree):
    """The deterministic policy that takes the action with the largest fitted value.

    Attributes:
        basis: The kernel and the centers of the expansions.
        values: The parameters of each step's Q, with a leading axis for the step.
        features: The number of columns d of an observation.
        column_names: The names of those columns, if the log had any.
        action_names: The name of each action index, if the log had any.
        is_discounted: Whether the values are discounted. The policy then also acts past its horizon, as it
            does at step 0.
        is_stationary: Whether `values` holds a single Q, which applies at every step.

    Example:
        >>> log = pk.Transitions([0, 0], [0, 1], [1.0, 2.0], [0, 0], [False, False])
        >>> pk.fitted_q(log, horizon=3).policy.act(0, [[0], [0]]).tolist()
        [1, 1]
    """

    _: dataclasses.KW_ONLY
    basis: StateActionBasis
    values: QParameters
    features: int = static()
    column_names: ColumnNames = static(default=None)
    action_names: ActionNames = static(default=None)
    is_discounted: bool = static(default=False)
    is_stationary: bool = static(default=False)

    @property
    def horizon(self) -> int | None:
        """The number of steps H, or None if the policy is stationary."""
        return None if self.is_stationary else len(self.values.offset)

    def make_stationary(self) -> Self:
        """Return the policy that acts at every step as this one does at step 0."""
        return self._replace(values=take_rows(self.values, slice(1)), is_stationary=True)

    def _validate_observations(self, observations: Any) -> Float[AnyArray, "n d"]:
        return as_observations(observations, self.features, self.column_names)[0]

    def _get_basis(self, observations: Float[AnyArray, "n d"]) -> StateActionBasis:
        """Return the basis with a kernel that tests equality in the precision of `observations`."""
        check_stored_identifiers(self.basis.kernel, self.basis.centers, "observations", observations)
        if observations.dtype == np.float32:
            return self.basis._replace(kernel=use_float32_equality(self.basis.kernel))
        return self.basis

    def _evaluate_at_step(
        self, function: Callable[..., T], step: int | Array, observations: AnyArray, *actions: AnyArray | None
    ) -> T:
        """Call `function(basis, params, observations, *actions)` on padded rows."""
        step, observations = validate_policy_step(
            step, len(self.values.offset), observations, is_extended=self.is_discounted or self.is_stationary
        )
        params = jax.tree.map(lambda leaf: get_array_namespace(leaf, step).asarray(leaf)[step], self.values)
        outputs = function(self._get_basis(observations), params, *pad_queries(observations, *actions))
        return take_rows(outputs, slice(len(observations)))

    @run_on_input_mesh
    def q(
        self, step: int | Array, observations: Any, actions: ArrayLike | None = None
    ) -> Float[Array, "n *A"]:
        """Evaluate the fitted action values.

        Args:
            step: The step, from 0. It must be below `horizon`, unless that is None or `is_discounted` is set.
            observations: Observations `[n, d]`.
            actions: One action per observation, `[n]` or `[n, k]`.

        Returns:
            The values `[n]` of `actions`, or without them the values `[n, A]` of all discrete actions.

        Raises:
            TypeError: If the actions are continuous and `actions` is omitted.
            ValueError: If `actions` has the wrong shape or is outside the action space.
        """
        check_same_index(observations=observations, actions=actions)
        observations = self._validate_observations(observations)
        space = self.basis.space
        array = None
        if actions is not None:
            array = as_float_array(actions, "actions")
            shape = len(observations), get_action_dim(space)
            if array.size != math.prod(shape) or (array.ndim == 2 and len(array) != len(observations)):
                raise ValueError(f"actions must have shape {shape}; got {array.shape}")
            array = validate_actions(array.reshape(len(observations), -1), space, "actions")
        elif isinstance(space, Box):
            raise TypeError(
                "actions are continuous: call q(step, observations, actions), or value(step, observations)"
            )
        return cast_to_default(self._evaluate_at_step(_evaluate_q, step, observations, array))

    @run_on_input_mesh
    def value(self, step: int | Array, observations: Any) -> Float[Array, " n"]:
        """Maximize the fitted action values over the actions.

        Args:
            step: The step, from 0. It must be below `horizon`, unless that is None or `is_discounted` is set.
            observations: Observations `[n, d]`.

        Returns:
            The largest fitted value at each observation, `[n]`.
        """
        observations = self._validate_observations(observations)
        return cast_to_default(self._evaluate_at_step(_compute_greedy_actions_float64, step, observations)[0])

    @run_on_input_mesh
    def act(self, step: int | Array, observation: Any, key: Array | None = None) -> Shaped[AnyArray, "..."]:
        """Select the greedy action.

        Args:
            step: The step, from 0. It must be below `horizon`, unless that is None or `is_discounted` is set.
            observation: One observation `[d]`, or a batch `[n, d]`.
            key: Unused, since the policy is deterministic.

        Returns:
            One action, or a batch of `n`. Concrete actions are NumPy arrays, which gymnasium accepts.
        """
        observations, is_single = as_observations(observation, self.features, self.column_names)
        actions = self._evaluate_at_step(_compute_greedy_actions_float64, step, observations)[1]
        if isinstance(self.basis.space, Box):
            actions = actions.astype(
                np.float32 if observations.dtype == np.float32 else get_working_dtype(actions)
            )
        return actions[0] if is_single else actions

    def act_all_steps(self, observations: Any, horizon: int) -> Shaped[AnyArray, "horizon n *k"]:
        """Select the greedy actions at each of the first `horizon` steps.

        Args:
            observations: Observations `[n, d]`.
            horizon: The number of steps.

        Returns:
            Discrete actions `[horizon, n]`, or continuous actions `[horizon, n, k]`.
        """
        observations = self._validate_observations(observations)
        params = take_rows(self.values, slice(horizon))
        actions = _compute_greedy_all_steps(self._get_basis(observations), params, *pad_queries(observations))
        steps = np.arange(horizon if self.is_discounted or self.is_stationary else len(actions))
        return actions[np.where(steps < len(actions), steps, 0), : len(observations)]

    def __repr__(self) -> str:
        return f"GreedyPolicy(horizon={self.horizon}, actions={self.basis.space})"
