"""Network and tabular policies."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import check_same_index
from pkjax._src.core.precision import cast_to_default, copy_to_host, get_unit_roundoff, jit_highest_precision
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.rows import find_row_indices, find_unique_rows, pad_queries
from pkjax._src.core.validation import (
    AnyArray,
    as_float_array,
    as_key,
    as_step,
    as_vector,
    get_array_namespace,
    is_traced,
)
from pkjax._src.domains import Box
from pkjax._src.mdp.conversion import (
    ActionSpace,
    as_observations,
    flatten_observation,
    get_step_index,
    validate_actions,
    validate_policy_step,
)
from pkjax._src.mdp.networks import Network

_NetworkOutputs = Float[Array, "*n k"]


def _get_half_widths(space: Box) -> Float[np.ndarray, " k"]:
    return np.asarray((space.high - space.low) / 2, np.float32)


def sample_actions(space: ActionSpace, key: Array, outputs: _NetworkOutputs, noise: Array) -> _NetworkOutputs:
    """Sample discrete actions as indices in one column, or continuous actions before clipping.

    `noise` is the softmax temperature, or the Gaussian standard deviation in half-widths of the box.
    """
    if isinstance(space, Box):
        std = noise * _get_half_widths(space)
        return outputs + std * jax.random.normal(key, outputs.shape, outputs.dtype)
    weights = jnp.exp((outputs - outputs.max(-1, keepdims=True)) / jnp.maximum(noise, 1e-30))
    cdfs = weights @ np.tri(space, dtype=np.float32).T
    # If `noise` is 0, the first of several tied actions is selected.
    quantiles = jnp.where(noise > 0, jax.random.uniform(key, cdfs[..., :1].shape, outputs.dtype), 0)
    return (cdfs[..., :-1] <= quantiles * cdfs[..., -1:]).sum(-1, keepdims=True, dtype=outputs.dtype)


def clip_actions(space: ActionSpace, actions: _NetworkOutputs) -> _NetworkOutputs:
    return actions.clip(np.float32(space.low), np.float32(space.high)) if isinstance(space, Box) else actions


def compute_log_prob(
    space: ActionSpace, outputs: _NetworkOutputs, actions: _NetworkOutputs, noise: Array
) -> tuple[Float[Array, "*n"], Float[Array, "*n"]]:
    """Return the log probability of `actions` under `sample_actions`, and the entropy, up to constants."""
    if isinstance(space, Box):
        half_widths = _get_half_widths(space)
        z_scores = (actions - outputs) / (noise * np.where(half_widths > 0, half_widths, 1))
        return -(z_scores**2).sum(-1) / 2, jnp.zeros_like(outputs[..., 0])
    log_probs = jax.nn.log_softmax(outputs / noise)
    log_prob = jnp.where(actions == np.arange(space), log_probs, 0).sum(-1)
    return log_prob, -(jnp.exp(log_probs) * log_probs).sum(-1)


class NetworkPolicy(Pytree):
    """A policy network with its parameters, as `worst_case` over `Policies` returns it.

    Attributes:
        network: The architecture.
        params: The network's parameters, a pytree.
        target_step: The step whose state-action distribution the search optimized.
        noise: The softmax temperature, or for a `Box` the standard deviation of the actions in half-widths.
            It is 0 if the policy is deterministic.
        space: The number of discrete actions, or a `Box`.
        horizon: The number of steps in an episode.
        features: The length `d` of an observation.

    Example:
        >>> walk = pk.Simulator(lambda key, h, x, a: (x + a, 0.0, False), lambda key: 0.0, 2, 2)
        >>> family, nu = pk.families.Policies(walk, rollouts=100), pk.Measure([[0, 0]])
        >>> key = jax.random.key(0)
        >>> result = pk.worst_case(family, nu, kernel=pk.kernels.Laplace(), eps=0.1, key=key, starts=2)
        >>> result.policy.act(0, [[0.0], [1.0]]).shape
        (2,)
    """

    network: Network
    params: Any
    target_step: Int[Array, ""]
    noise: Float[Array, ""]
    space: ActionSpace = static()
    horizon: int = static()
    features: int = static()

    def act(self, step: int | Array, observation: Any, key: Array | None = None) -> AnyArray:
        """Select an action for each observation.

        Args:
            step: The step, from 0 to `horizon - 1`.
            observation: One observation `[d]` or a batch `[n, d]`.
            key: The key for sampling. If None, the most probable action is returned.

        Returns:
            Discrete actions `[n]` or continuous actions `[n, k]`, with no batch axis for one observation.

        Raises:
            ValueError: If `step` is out of range, or an observation does not have `d` features.
        """
        rows, is_single = as_observations(observation, self.features)
        step, rows = validate_policy_step(step, self.horizon, rows)
        key = None if key is None else as_key(key)
        actions = copy_to_host(_sample_network_actions(self, step, *pad_queries(rows), key))
        return actions[0] if is_single else actions[: len(rows)]

    def compute_outputs(
        self, step: jax.typing.ArrayLike, observations: Float[AnyArray, "n d"]
    ) -> _NetworkOutputs:
        """Return the network's logits `[n, A]` or mean actions `[n, k]`, without validating the arguments."""
        return jax.vmap(lambda row: self.network(self.params, step, self.target_step, row))(observations)

    def compute_probabilities(self, step: int, observations: ArrayLike) -> Float[AnyArray, "n A"]:
        """Return the probabilities `[n, A]` with which `act` samples each discrete action."""
        rows = as_observations(observations, self.features)[0]
        return copy_to_host(_compute_probabilities(self, step, *pad_queries(rows)))[: len(rows)]

    def __repr__(self) -> str:
        return f"NetworkPolicy(horizon={self.horizon}, actions={self.space})"


@jit_highest_precision
def _compute_probabilities(policy: NetworkPolicy, step: Array, observations: Array) -> Array:
    logits = policy.compute_outputs(step, observations)
    greedy_probabilities = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1])
    return jnp.where(policy.noise > 0, jax.nn.softmax(logits / policy.noise), greedy_probabilities)


@jit_highest_precision
def _sample_network_actions(
    policy: NetworkPolicy, step: Array, observations: Array, key: Array | None
) -> Array:
    noise = 0 if key is None else policy.noise
    key = jax.random.key(0) if key is None else key
    space = policy.space
    actions = sample_actions(space, key, policy.compute_outputs(step, observations), jnp.float32(noise))
    return clip_actions(space, actions) if isinstance(space, Box) else actions[:, 0].astype(np.int32)


def _find_nearest_rows(
    observations: Float[AnyArray, "*n d"], features: Float[AnyArray, "S d"], scales: Float[AnyArray, " d"]
) -> Int[AnyArray, "*n"]:
    """Return the index of the row of `features` nearest to each observation, in units of `scales`."""
    centers, points = ((rows - features[0]) / scales for rows in (features, observations))
    return ((centers**2).sum(-1) / 2 - points @ centers.T).argmin(-1)


def _find_state_indices(
    value: Any,
    features: Shaped[AnyArray, "S d"],
    table: Float[AnyArray, "H S A"],
    scales: Float[AnyArray, " d"] | None = None,
) -> Int[AnyArray, "*n"]:
    """Return the row of `features` that each observation in `value` equals, or with `scales` the nearest."""
    observation = as_float_array(flatten_observation(value, features.shape[1]), "observation")
    xp = get_array_namespace(features, observation)
    features = xp.asarray(features)
    if observation.ndim == 0 and features.shape[1] > 1 and scales is None:
        features = xp.arange(len(features))[:, None]
    if features.shape[1] == 1 and observation.shape[-1:] != (1,):
        observation = observation[..., None]
    if observation.shape[-1] != features.shape[1]:
        raise ValueError(f"observation must have {features.shape[1]} features, got shape {observation.shape}")
    if scales is not None:
        return _find_nearest_rows(observation, features, scales)
    if observation.dtype == np.float32 and features.dtype == np.float64:
        # States whose features are equal in float32 then tie, which is checked below.
        features = features.astype(np.float32)
    distances = abs(observation[..., None, :] - features).max(-1)
    states = distances.argmin(-1)
    if not is_traced(features, table, observation):
        tolerance = 2 * get_unit_roundoff(observation) * abs(features).max() + 1e-6 * np.ptp(features)
        if (distances.min(-1) > tolerance).any():
            raise ValueError(
                f"observation {observation} is not a state of this MDP; pass a row of its features"
            )
        table = np.asarray(table)
        last_matches = len(features) - 1 - distances[..., ::-1].argmin(-1)
        if (table[:, states] != table[:, last_matches]).any():
            raise ValueError(
                "observation matches states with equal features that act differently; index .table, "
                "or pass float64 if float32 rounds their features to one value"
            )
    return states


class TablePolicy(Pytree):
    """A policy on finitely many states, given by its action probabilities.

    Each argument is also an attribute. `coverage` sets `scales` and `actions` for a model that it estimated
    from a log.

    Args:
        table: Probabilities `[H, S, A]`. `table[h, s, a]` is that of action `a` in state `s` at step `h`.
            A table `[S, A]` is stationary: it applies at every step.
        features: The observation `[S, d]` of each state.
        scales: If given, any observation maps to the nearest state, with distances in these units `[d]`.
        actions: If given, the continuous action `[A, k]` that each column of `table` represents.
        is_discounted: Whether the policy also acts past its horizon, as it does at step 0.

    Example:
        >>> bandit = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 0.9]])
        >>> policy = bandit.optimal_policy()
        >>> policy.table.tolist(), int(policy.act(0, 0))
        ([[[0.0, 1.0]]], 1)
    """

    table: Float[AnyArray, "*H S A"]
    features: Shaped[AnyArray, "S d"]
    scales: Float[AnyArray, " d"] | None = None
    actions: Float[AnyArray, "A k"] | None = None
    is_discounted: bool = static(default=False)

    @property
    def horizon(self) -> int | None:
        """The number of steps `H`, or None if the policy is stationary."""
        return None if np.ndim(self.table) == 2 else len(self.table)

    def make_stationary(self) -> Self:
        """Return the policy that acts at every step as this one does at step 0."""
        return self if self.horizon is None else self._replace(table=self.table[0])

    def act(self, step: int | Array, observation: Any, key: Array | None = None) -> Array:
        """Select an action for each observation.

        Args:
            step: The step, from 0. It must be below `horizon`, unless that is None or `is_discounted` is set.
            observation: One observation `[d]` or a batch `[n, d]`. If `d > 1`, a scalar is a state index, as
                gymnasium returns it.
            key: The key for sampling. If None, the most probable action is returned.

        Returns:
            Action indices `[n]` or rows of `actions` `[n, k]`, with no batch axis for one observation.

        Raises:
            ValueError: If `step` is out of range, or an observation matches no state, or matches several
                with different probabilities.
        """
        table = get_array_namespace(self, step, observation).asarray(self.table)
        table = table[None] if self.horizon is None else table
        step = get_step_index(step, len(table), is_extended=self.is_discounted or self.horizon is None)
        states = _find_state_indices(observation, self.features, table, self.scales)
        probabilities = table[step, states]
        if key is None:
            actions = probabilities.argmax(-1)
        else:
            rows = probabilities.reshape(-1, probabilities.shape[-1])
            actions = jax.random.categorical(as_key(key), jnp.log(*pad_queries(rows)))
            actions = copy_to_host(actions)[: len(rows)].reshape(probabilities.shape[:-1])
        if self.actions is not None:
            actions = get_array_namespace(self, actions).asarray(self.actions)[actions]
        return cast_to_default(actions)


class TableValues(Pytree):
    """A tabular Q function: `table[h, s, a]` is the value of action a in state s at step h."""

    table: Float[AnyArray, "H S A"]
    features: Float[AnyArray, "S d"]

    def q(
        self, step: int | Array, observations: Any, actions: ArrayLike | None = None
    ) -> Float[Array, "n *A"]:
        """Return the values [n] of `actions`, or those of every action [n, A] if it is None."""
        step = as_step(step, len(self.table))
        check_same_index(observations=observations, actions=actions)
        states = _find_state_indices(observations, self.features, self.table).reshape(-1)
        xp = get_array_namespace(self, step, states, actions)
        values = xp.asarray(self.table)[step, states]
        if actions is not None:
            indices = as_vector(actions, "actions", len(values), "observation")[:, None]
            indices = validate_actions(indices, values.shape[1], "actions")
            # The zero term propagates the NaN that marks an invalid traced action.
            values = xp.take_along_axis(values, indices.astype(int), 1)[:, 0] + 0 * indices[:, 0]
        return cast_to_default(values)


def find_table_rows(policy: TablePolicy, observations: Shaped[np.ndarray, "n d"]) -> Int[np.ndarray, " n"]:
    """Return the table's row for each of the concrete `observations`, which are features or else indices."""
    features = np.asarray(policy.features).reshape(len(policy.features), -1)
    if policy.scales is not None:
        return np.asarray(_find_state_indices(observations, features, policy.table, policy.scales))
    if (rows := find_row_indices(observations, features)) is None:
        rows = find_row_indices(observations, np.arange(len(features))[:, None])
    elif len(find_unique_rows(features)[0]) < len(features):
        # Raises if states with equal features have different rows.
        _find_state_indices(
            features[np.unique(rows)], features, np.reshape(policy.table, (-1, *policy.table.shape[-2:]))
        )
    if rows is None:
        raise ValueError(
            f"the observations must all be among the {len(features)} states of the policy's table, as rows "
            f"of their {features.shape[1]} feature(s) or as indices"
        )
    return rows


def _match_states(policy: TablePolicy, encodings: Sequence[AnyArray]) -> Int[np.ndarray, " S"] | None:
    """Return the table's row for each enumerated state, or None if row i is state i."""
    if is_traced(policy.features, encodings):
        return None
    candidates = [np.asarray(encoding) for encoding in encodings]
    if any(np.array_equal(policy.features, encoding) for encoding in candidates):
        return None
    features = np.asarray(policy.features).reshape(len(policy.features), -1)
    if policy.scales is not None:
        supersets = [encoding for encoding in candidates if find_row_indices(features, encoding) is not None]
        same_width = [encoding for encoding in candidates if encoding.shape[1] == features.shape[1]]
        return find_table_rows(policy, [*supersets, *same_width, *candidates][0])
    if np.array_equal(features[:, 0], np.arange(len(features))) and features.shape[1] == 1:
        return None
    # Two MDPs may list the same states in different orders. An integer encoding is the index itself.
    matches = (find_row_indices(encoding, features) for encoding in candidates if encoding.dtype.kind == "f")
    return next((rows for rows in matches if rows is not None and len(set(rows)) == len(features)), None)


def align_table(
    policy: TablePolicy, encodings: Sequence[AnyArray], space: ActionSpace | None
) -> Float[AnyArray, "*H S A"]:
    """Return the policy's table, checked against `space`, with a row for each state in `encodings` if any."""
    table = as_float_array(policy.table, "policy")
    if isinstance(space, Box) and policy.actions is None:
        raise ValueError(f"policy is a table, which needs discrete actions; the action space is {space}")
    if encodings and (rows := _match_states(policy, encodings)) is not None:
        table = table[..., rows, :]
    state_count = len(encodings[0]) if encodings else table.shape[-2]
    action_count = space if isinstance(space, int) else table.shape[-1]
    if policy.scales is not None and table.shape[-1] < action_count:
        # The last actions do not occur in the log.
        table = np.pad(table, ((0, 0), (0, 0), (0, action_count - table.shape[-1])))
    if table.shape[-2:] != (state_count, action_count):
        raise ValueError(
            f"policy must have shape {state_count, action_count}, states by actions, with a leading axis "
            f"to vary by step; got {table.shape}"
        )
    return table


def tabulate_deterministic_policy(
    policy: Any, features: Float[AnyArray, "S d"], action_count: int, horizon: int
) -> TablePolicy:
    """Evaluate `policy.act` at every step and state, and return its actions as a one-hot table."""
    actions = [
        validate_actions(policy.act(step, features).reshape(-1, 1), action_count, "the policy's actions")
        for step in range(horizon)
    ]
    is_selected = get_array_namespace(actions).stack(actions) == np.arange(action_count)
    return TablePolicy(1.0 * is_selected, features)
