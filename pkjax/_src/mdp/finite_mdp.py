"""An episodic MDP with finitely many states and actions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import ColumnNames, check_labels_sorted, check_same_index, get_column_names
from pkjax._src.core.precision import cast_to_default, jit_highest_precision, run_in_float64
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.rows import pad_with_zeros
from pkjax._src.core.validation import (
    AnyArray,
    as_float_array,
    as_points,
    as_positive_int,
    as_step,
    as_vector,
    get_array_namespace,
    is_traced,
)
from pkjax._src.mdp.actor import Actor
from pkjax._src.mdp.conversion import ROW_SUM_TOLERANCE, validate_probabilities
from pkjax._src.mdp.planning import Dynamics, build_dynamics, compute_occupancies, compute_optimal_actions
from pkjax._src.mdp.policies import TablePolicy
from pkjax._src.mdp.simulator import FiniteSimulator, Simulator
from pkjax._src.measures import Measure

_compute_policy_occupancy = jit_highest_precision(compute_occupancies)


@jit_highest_precision
def _compute_policy_value(
    dynamics: Dynamics, policy: Float[Array, "H S A"], rewards: Float[Array, "*H S A"]
) -> Float[Array, ""]:
    return (compute_occupancies(dynamics, policy) * rewards).sum()


@jit_highest_precision
def _solve_mdp(
    dynamics: Dynamics, rewards: Float[Array, "*H S A"]
) -> tuple[Float[Array, ""], Float[Array, "H S A"]]:
    """Return the optimal expected return, and a one-hot policy that attains it."""
    rewards = jnp.broadcast_to(rewards, (dynamics.horizon, *rewards.shape[-2:]))
    values, actions = compute_optimal_actions(dynamics, lambda step: rewards[step, ..., None])
    return values[0], jax.nn.one_hot(actions[..., 0], rewards.shape[-1], dtype=rewards.dtype)


def _validate_table(value: ArrayLike, name: str, shape: tuple[int, ...], horizon: int) -> AnyArray:
    check_labels_sorted(value, name)
    table = as_float_array(value, name)
    if table.shape not in (shape, (horizon, *shape)):
        raise ValueError(
            f"{name} must have shape {shape}, or {(horizon, *shape)} to vary by step; got {table.shape}"
        )
    return table


class FiniteMDP(Pytree):
    """An episodic MDP with `S` states and `A` actions.

    As a family, it is the set of state-action distributions of every policy at every step. Each argument is
    also an attribute.

    Args:
        transitions: Transition probabilities `[S, A, S]`, or `[H, S, A, S]` to vary by step. Each row sums to
            `1 - ends`.
        initial: The initial state distribution `[S]`.
        horizon: The number of steps `H` in an episode.
        rewards: Mean rewards `[S, A]` or `[H, S, A]`. Only values, optimal policies and simulators need them.
        features: The states' coordinates `[S, d]`, on which kernels are evaluated. Defaults to their indices.
        ends: The probability that the episode terminates at each pair, `[S, A]` or `[H, S, A]`. Defaults
            to 0.

    Attributes:
        feature_names: The column names of `features` if it was a DataFrame, and otherwise None.

    Raises:
        ValueError: If the shapes are inconsistent, or a row is not a probability distribution.

    Example:
        >>> stay_or_swap = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
        >>> float(FiniteMDP(stay_or_swap, [1, 0], 3, rewards=[[0, 0], [1, 1]]).optimal_value())
        2.0
    """

    transitions: Float[AnyArray, "*H S A S"]
    initial: Float[AnyArray, " S"]
    horizon: int = static()
    rewards: Float[AnyArray, "*H S A"] | None
    features: Float[AnyArray, "S d"]
    ends: Float[AnyArray, "*H S A"]
    feature_names: ColumnNames = static(default=None)

    def __init__(
        self,
        transitions: ArrayLike,
        initial: ArrayLike,
        horizon: int,
        *,
        rewards: ArrayLike | None = None,
        features: ArrayLike | None = None,
        ends: ArrayLike | None = None,
    ) -> None:
        check_same_index(initial=initial, rewards=rewards, features=features, ends=ends)
        check_labels_sorted(initial, "initial", 1)
        check_labels_sorted(features, "features", 1)
        horizon = as_positive_int(horizon, "horizon")
        table = as_float_array(transitions, "transitions")
        if table.ndim not in (3, 4) or table.shape[-1] != table.shape[-3] or not table.size:
            raise ValueError(
                "transitions must have shape [S, A, S] or [H, S, A, S], indexed by state, action and next "
                f"state; got {table.shape}"
            )
        state_count, _ = shape = table.shape[-3:-1]
        table = _validate_table(table, "transitions", table.shape[-3:], horizon)
        ends = np.zeros(shape) if ends is None else _validate_table(ends, "ends", shape, horizon)
        if not is_traced(ends) and (ends.min() < -ROW_SUM_TOLERANCE or ends.max() > 1 + ROW_SUM_TOLERANCE):
            raise ValueError(f"ends must be probabilities from 0 to 1; got {ends.min():g} to {ends.max():g}")
        feature_rows = as_points(np.arange(state_count) if features is None else features, "features")
        if len(feature_rows) != state_count:
            raise ValueError(
                f"features must have a row for each of the {state_count} states; got {feature_rows.shape}"
            )
        remedy = "divide the row by its sum, or put the termination probability in `ends`"
        self._set_fields(
            transitions=validate_probabilities(table, "transitions", (1 - ends).clip(0, 1), remedy),
            initial=validate_probabilities(as_vector(initial, "initial", state_count, "state"), "initial"),
            horizon=horizon,
            rewards=None if rewards is None else _validate_table(rewards, "rewards", shape, horizon),
            features=feature_rows,
            ends=ends,
            feature_names=get_column_names(features),
        )

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of states and of actions, `(S, A)`."""
        return self.transitions.shape[-3], self.transitions.shape[-2]

    @property
    def points(self) -> Float[AnyArray, "S*A d+1"]:
        """Each state's features followed by each action, `[S * A, d + 1]`, in state-major order."""
        xp = get_array_namespace(self.features)
        state_count, action_count = self.shape
        actions = np.tile(np.arange(action_count), state_count).astype(self.features.dtype)
        return xp.column_stack([xp.repeat(xp.asarray(self.features), action_count, axis=0), actions])

    def measure(self, table: ArrayLike, *, normalize: bool = True) -> Measure:
        """Convert a table of weights to a measure on `points`.

        Args:
            table: Nonnegative weights or counts `[S, A]`.
            normalize: Whether to rescale the weights to sum to 1.

        Returns:
            A `Measure` with `S * A` points.

        Raises:
            ValueError: If `table` does not have shape `[S, A]`.
        """
        check_labels_sorted(table, "table")
        weights = as_float_array(table, "table")
        if weights.shape != self.shape:
            raise ValueError(f"table must have shape {self.shape}, states by actions; got {weights.shape}")
        return Measure(self.points, weights.ravel(), normalize=normalize)

    def occupancy(self, policy: Any) -> Float[Array, "H S A"]:
        """Compute the probability of each state-action pair at each step.

        Args:
            policy: A table of action probabilities `[S, A]` or `[H, S, A]`, an object with
                `act(step, observations, key)`, or a function of the observations.

        Returns:
            Probabilities `[H, S, A]`.

        Raises:
            ValueError: If `policy` samples its own actions, so that its probabilities are unknown.
        """
        return cast_to_default(self.compute_float64_occupancy(policy))

    def distribution(self, policy: Any, step: int | Array) -> Measure:
        """Compute a policy's state-action distribution at one step.

        Args:
            policy: A policy, as in `occupancy`.
            step: The step, from 0 to `H - 1`.

        Returns:
            A `Measure` on `points`. Its total weight is the probability that an episode reaches `step`.
        """
        step = as_step(step, self.horizon)
        occupancy = self.compute_float64_occupancy(policy)
        return self.measure(get_array_namespace(occupancy, step).asarray(occupancy)[step], normalize=False)

    def value(self, policy: Any) -> Float[Array, ""]:
        """Compute a policy's expected return.

        Args:
            policy: A policy, as in `occupancy`.

        Returns:
            The expected sum of rewards over the horizon, a scalar.

        Raises:
            ValueError: If the MDP has no rewards.
        """
        return cast_to_default(
            self.run_planner(_compute_policy_value, self.tabulate_policy(policy), self.get_rewards())
        )

    def optimal_value(self) -> Float[Array, ""]:
        """Compute the largest expected return of any policy, by backward induction.

        Raises:
            ValueError: If the MDP has no rewards.
        """
        return cast_to_default(self.run_planner(_solve_mdp, self.get_rewards())[0])

    def optimal_policy(self) -> TablePolicy:
        """Compute a deterministic policy that attains `optimal_value`.

        Raises:
            ValueError: If the MDP has no rewards.
        """
        table = self.run_planner(_solve_mdp, self.get_rewards())[1]
        return TablePolicy(cast_to_default(table[:, : self.shape[0]]), self.features)

    def simulator(self, noise: float = 1.0) -> Simulator:
        """Build a generative model of this MDP.

        Args:
            noise: The standard deviation of the Gaussian noise in the rewards.

        Returns:
            A `Simulator` whose states are indices and whose observations are rows of `features`.

        Raises:
            ValueError: If the MDP has no rewards.
        """
        return FiniteSimulator(self, noise)

    @property
    def dynamics(self) -> Dynamics:
        """The transition operator that the planners use."""
        return build_dynamics(self.transitions, self.initial, self.horizon)

    def run_planner(self, planner: Callable[..., Any], *tables: Float[AnyArray, "... S A"]) -> Any:
        """Return `planner(dynamics, *tables)`, computed in float64. `planner` keys the compilation cache.

        Concrete inputs are padded with unreachable states, which the caller slices from the result.
        """
        dynamics = self.dynamics
        if not is_traced(dynamics, tables):
            dynamics = dynamics.pad_states()
        padded_tables = (pad_with_zeros(table, dynamics.shape[0], -2) for table in tables)
        return run_in_float64(planner)(dynamics, *padded_tables)

    def compute_float64_occupancy(self, policy: Any) -> Float[AnyArray, "H S A"]:
        """Return `occupancy(policy)` before it is rounded to JAX's default precision."""
        return self.run_planner(_compute_policy_occupancy, self.tabulate_policy(policy))[:, : self.shape[0]]

    def find_reachable_states(self) -> Bool[np.ndarray, "H S"]:
        """Return whether some policy reaches each state at each step."""
        adjacency = np.logical_or.reduce(np.asarray(self.transitions) > 0, -2)
        masks = [np.asarray(self.initial) > 0]
        for step in range(self.horizon - 1):
            step_adjacency = adjacency[step] if adjacency.ndim == 3 else adjacency
            masks.append(np.logical_or.reduce(step_adjacency[masks[-1]]))
        return np.stack(masks)

    def validate_table(self, values: ArrayLike, name: str) -> Float[AnyArray, "*H S A"]:
        """Convert `values` to a float array, and check that its shape is `[S, A]` or `[H, S, A]`."""
        return _validate_table(values, name, self.shape, self.horizon)

    def get_encodings(self, *, prefer_indices: bool = False) -> list[Shaped[AnyArray, "S _"]]:
        """Return the states' features and their indices, in the order in which a policy is offered them."""
        encodings = [self.features, np.arange(self.shape[0])[:, None]]
        return encodings[::-1] if prefer_indices else encodings

    def tabulate_policy(self, policy: Any) -> Float[AnyArray, "H S A"]:
        """Return the action probabilities of `policy` at every step and state."""
        actor = Actor(policy, self.shape[1], np.random.default_rng(0), self.get_encodings())
        if (table := actor.tabulate_probabilities(self.horizon)) is None:
            raise ValueError(
                "policy samples its own actions, so its exact distribution is unknown: return probabilities "
                "[n, A] from it, or estimate its value with pk.envs.score(policy, mdp)"
            )
        if not is_traced(self, table) and not table.any(-1).all():
            # A row of zeros is valid at an unreachable state, and becomes uniform.
            table = table + (~table.any(-1) & ~self.find_reachable_states())[..., None] / self.shape[1]
        return get_array_namespace(table).broadcast_to(
            validate_probabilities(table, "policy"), (self.horizon, *self.shape)
        )

    def get_rewards(self) -> Float[AnyArray, "*H S A"]:
        """Return `rewards`, or raise `ValueError` if it is None."""
        if self.rewards is None:
            raise ValueError("this MDP has no rewards; pass rewards= to FiniteMDP")
        return self.rewards

    def __repr__(self) -> str:
        return "FiniteMDP(states={}, actions={}, horizon={})".format(*self.shape, self.horizon)


class PaddedMDP(FiniteMDP):
    """An MDP whose caller has already padded the state count, so that a search does not pad it again."""


def as_finite_mdp(value: object, name: str = "mdp") -> FiniteMDP:
    if not isinstance(value, FiniteMDP):
        raise TypeError(
            f"{name} must be a FiniteMDP, as from pk.envs.finite(id, horizon); got {type(value).__name__}"
        )
    return value
