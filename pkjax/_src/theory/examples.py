"""The sphere bandit and the sphere walk of Proposition 4."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from pkjax._src.core.precision import cast_to_default, copy_to_host, jit_highest_precision, run_in_float64
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.rows import pad_queries
from pkjax._src.core.validation import (
    AnyArray,
    as_bounded_float,
    as_float_array,
    as_key,
    as_positive,
    as_positive_int,
    as_step,
    as_vector,
)
from pkjax._src.domains import Box, Sphere
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.dot_product import Constant
from pkjax._src.kernels.stationary import Laplace, StateAction
from pkjax._src.linalg.floating_point import safe_divide, safe_sqrt
from pkjax._src.mdp.simulator import Simulator
from pkjax._src.measures import Measure

# Maps points of the sphere [n, dim] to their mean rewards [n].
_RewardFn = Callable[[Array], Array]


def _validate_dim(dim: int) -> int:
    if as_positive_int(dim, "dim") < 2:
        raise ValueError(f"dim must be at least 2, for the circle; got {dim}")
    return int(dim)


def _make_reward_sampler(reward: _RewardFn | None, noise: float) -> Callable[[Array, Array], Array]:
    noise = as_bounded_float(noise, "noise", 0, np.inf)
    if reward is not None and not callable(reward):
        raise TypeError(f"reward must be a function from points [n, dim] to values [n]; got {reward!r}")

    def sample_reward(key: Array, point: Array) -> Array:
        mean = jnp.zeros(()) if reward is None else jnp.reshape(reward(point[None]), ())
        return mean + noise * jax.random.normal(key) if noise else mean

    return sample_reward


def sphere_bandit(dim: int, reward: _RewardFn, *, noise: float = 1.0) -> Simulator:
    """Build the sphere bandit, which has one state and one step.

    An action is a point of the cube `[-1, 1]^dim`, and is projected onto the unit sphere. The bandit's
    family of distributions is `pk.Sphere(dim)`, and `sphere_complexity` computes its Delta.

    Args:
        dim: The number of coordinates, at least 2.
        reward: Maps unit vectors `[n, dim]` to mean rewards `[n]`.
        noise: The standard deviation of the Gaussian reward noise.

    Returns:
        The bandit's simulator.

    Example:
        >>> bandit = sphere_bandit(2, lambda x: x[:, 0], noise=0)
        >>> round(float(bandit.step(None, 0, 0.0, np.array([0.3, 0.4]))[1]), 6)
        0.6
    """
    sphere = Sphere(_validate_dim(dim))
    sample_reward = _make_reward_sampler(reward, noise)

    def step(key: Array, h: Array, state: Array, action: Array) -> tuple[Array, Array, bool]:
        return state, sample_reward(key, sphere.project(jnp.asarray(action, float))), True

    return Simulator(step, lambda key: 0.0, Box(-np.ones(dim), np.ones(dim)), 1)


def _rotate_coordinate(x: Float[Array, "d"], step: Array, angle: AnyArray) -> Float[Array, "d"]:
    """Add `angle` to spherical coordinate `step % (d - 1)`: rotate between that axis and the rest of `x`."""
    axes = jnp.arange(len(x))
    axis = step % (len(x) - 1)
    tail = jnp.where(axes > axis, x, 0)
    tail_norm = safe_sqrt(tail @ tail)
    # The last angle ranges over the full circle, and at a pole the direction is arbitrary.
    use_next_axis = (axis == len(x) - 2) | (tail_norm == 0)
    direction = jnp.where(use_next_axis, axes == axis + 1, safe_divide(tail, tail_norm))
    axial, radial = x[axis], x @ direction
    cosine, sine = jnp.cos(angle), jnp.sin(angle)
    rotated = (axial * cosine - radial * sine) * (axes == axis) + (axial * sine + radial * cosine) * direction
    return Sphere(len(x)).project(jnp.where(axes < axis, x, rotated))


class HomingPolicy(Pytree):
    """Proposition 4's greedy policy: it takes the action whose next state is nearer to `target`.

    Attributes:
        target: A unit vector, shape `[dim]`.
        delta: The angle of one move.

    Example:
        >>> policy = pk.theory.SphereWalk(3, horizon=10, delta=0.1).greedy([0, 0, 1])
        >>> policy.act(0, [[1, 0, 0], [0, 1, 0]]).shape
        (2,)
    """

    target: Float[AnyArray, "dim"]
    delta: Float[AnyArray, ""]

    def _choose_action(self, step: Array, x: Float[Array, "dim"]) -> Int[Array, ""]:
        forward, backward = (_rotate_coordinate(x, step, sign * self.delta) @ self.target for sign in (1, -1))
        return (backward > forward).astype(jnp.int32)

    def act(self, step: int | Array, observation: ArrayLike, key: Array | None = None) -> Int[Array, "*n"]:
        """Choose actions: 0 adds `delta` to the step's angle, and 1 subtracts it.

        Args:
            step: The step, from 0.
            observation: One point `[dim]` of the sphere, or several `[n, dim]`.
            key: Unused, since the policy is deterministic.

        Returns:
            One action for each point.

        Raises:
            ValueError: If the last axis of `observation` is not of length `dim`.
        """
        points = as_float_array(observation, "observation")
        if points.shape[-1:] != self.target.shape:
            raise ValueError(f"observation must have {len(self.target)} features, got shape {points.shape}")
        rows = points.reshape(-1, len(self.target))
        actions = copy_to_host(_choose_actions(self, step, *pad_queries(rows)))
        return cast_to_default(actions[: len(rows)].reshape(points.shape[:-1]))


@jit_highest_precision
def _choose_actions(policy: HomingPolicy, step: Array, points: Float[Array, "n dim"]) -> Int[Array, "n"]:
    return jax.vmap(policy._choose_action, (None, 0))(step, points)


@run_in_float64
@jit_highest_precision
def _run_homing_rollouts(
    policy: HomingPolicy, starts: Float[Array, "n dim"], step_count: Int[Array, ""]
) -> Float[Array, "n dim+1"]:
    """Return each episode's state and action after `step_count` steps."""

    def advance_state(step: Array, x: Array) -> Array:
        return _rotate_coordinate(x, step, policy.delta * (1 - 2 * policy._choose_action(step, x)))

    def run_episode(x: Array) -> Array:
        x = jax.lax.fori_loop(0, step_count, advance_state, x)
        return jnp.append(x, policy._choose_action(step_count, x))

    return jax.vmap(run_episode)(starts)


class SphereWalk(Pytree):
    """Proposition 4's MDP. From a uniform start, step h changes angle `h mod (dim - 1)` by +delta or -delta.

    Args:
        dim: The number of coordinates, at least 2.
        horizon: The number of steps in an episode.
        delta: The angle of one move, in radians.

    Example:
        >>> walk = SphereWalk(3, horizon=200, delta=0.05)
        >>> final_pairs = walk.distribution([0, 1, 0], key=jax.random.key(0), size=50).points
        >>> bool(final_pairs[:, 1].min() > 0.99)
        True
    """

    dim: int = static()
    horizon: int = static()
    delta: Float[AnyArray, ""]

    def __init__(self, dim: int, horizon: int, delta: float) -> None:
        self._set_fields(
            dim=_validate_dim(dim),
            horizon=as_positive_int(horizon, "horizon"),
            delta=as_positive(delta, "delta"),
        )

    @property
    def kernel(self) -> Kernel:
        """The paper's kernel: Laplace on the state, and constant in the action."""
        return StateAction(Laplace(), Constant())

    def simulator(self, reward: _RewardFn | None = None, *, noise: float = 0.0) -> Simulator:
        """Build a simulator of the walk.

        Args:
            reward: Maps states `[n, dim]` to mean rewards `[n]`. The default is 0.
            noise: The standard deviation of the Gaussian reward noise.

        Returns:
            A simulator with two actions.
        """
        sample_reward = _make_reward_sampler(reward, noise)

        def step(key: Array, h: Array, x: Array, action: Array) -> tuple[Array, Array, bool]:
            x = jnp.asarray(x, float)
            return _rotate_coordinate(x, h, self.delta * (1 - 2 * action)), sample_reward(key, x), False

        return Simulator(step, lambda key: Sphere(self.dim).sample(key, 1)[0], 2, self.horizon)

    def greedy(self, target: ArrayLike) -> HomingPolicy:
        """Build the greedy policy for a direction.

        Args:
            target: A vector `[dim]`, which is normalized.

        Returns:
            The policy that moves toward `target`.

        Raises:
            ValueError: If `target` is zero.
        """
        direction = as_vector(np.ravel(target), "target", self.dim, "column")
        if not direction.any():
            raise ValueError("target must be a direction, not all zero")
        return HomingPolicy(direction / np.linalg.norm(direction), self.delta)

    def distribution(
        self, target: ArrayLike, *, key: Array, size: int = 1000, step: int | None = None
    ) -> Measure:
        """Sample the greedy policy's state-action distribution at one step.

        Args:
            target: As for `greedy`.
            key: A JAX random key, for the initial states.
            size: The number of episodes.
            step: The step, from 0. The default is the last.

        Returns:
            Equal weights on pairs `[size, dim + 1]`.
        """
        step = self.horizon - 1 if step is None else as_step(step, self.horizon)
        starts = Sphere(self.dim).sample(as_key(key), as_positive_int(size, "size"))
        return Measure(_run_homing_rollouts(self.greedy(target), starts, np.int32(step)))
