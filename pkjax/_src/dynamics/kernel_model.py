"""The kernel dynamics model: Gaussian processes that residual trees correct. `kernel_fit` fits it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pkjax._src.core.precision import jit_highest_precision, run_in_float64
from pkjax._src.core.pytree import Pytree, static, take_rows
from pkjax._src.core.rows import pad_with_copies
from pkjax._src.core.validation import AnyArray, get_array_namespace
from pkjax._src.domains import Box
from pkjax._src.dynamics.base import Dynamics, Prediction, StepFunction, check_float32_resolution
from pkjax._src.dynamics.support import Support
from pkjax._src.dynamics.training_rows import advance_states, encode_action_features
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.mdp.conversion import ActionSpace

# Draw k uses tree k % TREE_COUNT, and the second half of the draws mirrors the first about the mean.
DRAW_COUNT, TREE_COUNT = 32, 8
# The inputs that hold the state and the action, and those that hold the step.
PAIR_COLUMNS, STEP_COLUMNS = slice(-3), slice(-3, -1)
_PREDICTION_TILE_ROWS = 256
# One uniform number selects the transition's noise, one the termination, and one the reward's noise.
_SHARED_UNIFORM_COUNT = 3


class InputEncoder(Pytree):
    """Maps a query to standardized inputs: state, action features, step, last-step flag, terminal flag."""

    _: dataclasses.KW_ONLY
    space: ActionSpace = static()
    means: Float[AnyArray, " D"]
    # Infinite for the step and its flag, unless the smooth fit depends on them.
    scales: Float[AnyArray, " D"]
    # Later steps are treated as this one.
    max_step: Float[AnyArray, ""]

    def encode(self, observations: AnyArray, actions: AnyArray, steps: AnyArray) -> Float[Any, "*n D"]:
        """Return the inputs, with the terminal flag 0."""
        xp = get_array_namespace(self, observations, actions, steps)
        steps = xp.minimum(steps, self.max_step)[..., None]
        columns = [
            observations,
            encode_action_features(actions, self.space),
            steps,
            steps == self.max_step,
            0 * steps,
        ]
        return (xp.concatenate(columns, axis=-1) - self.means) / self.scales


class EncodedKernel(Kernel):
    """A user's kernel on observations followed by actions, as a kernel on standardized inputs."""

    kernel: Kernel
    encoder: InputEncoder

    def _decode(self, inputs: Points) -> Array:
        points = jnp.asarray(
            inputs[:, PAIR_COLUMNS] * self.encoder.scales[PAIR_COLUMNS] + self.encoder.means[PAIR_COLUMNS]
        )
        if isinstance(space := self.encoder.space, Box):
            return points
        return jnp.c_[points[:, :-space], points[:, -space:].argmax(1)]

    def block(self, x: Points, y: Points) -> Array:
        return self.kernel.block(self._decode(x), self._decode(y))


class Predictor(Pytree):
    """The standardized model of o outputs that share a tree, for K draws and T trees of N nodes."""

    _: dataclasses.KW_ONLY
    centers: Float[AnyArray, "m D"]
    lengthscales: Float[AnyArray, "o D"]
    coefficients: Float[AnyArray, "K o 1+D+m"]
    split_features: Int[AnyArray, "T N"]
    thresholds: Float[AnyArray, "T N"]
    left: Int[AnyArray, "T N"]
    depths: Int[AnyArray, " T"]
    slopes: Float[AnyArray, "T N o D+1"]
    offsets: Float[AnyArray, "K N o"]
    # Each leaf owns a range of centered residuals.
    noise: Float[AnyArray, "T Q o"]
    noise_ranges: Int[AnyArray, "T N 2"]
    noise_variances: Float[AnyArray, "T N o"]

    def evaluate_processes(self, kernel: Kernel, inputs: Float[Array, "#K n D"]) -> Float[Array, "K n o"]:
        return evaluate_processes(kernel, self.centers, self.lengthscales, self.coefficients, inputs)

    def apply_trees(
        self, draws: Int[Array, "K 1"], features: Array, inputs: Array, smooth_values: Array
    ) -> tuple[Float[Array, "K n o"], Int[Array, "K n"]]:
        """Return the outputs' means, and the leaves."""
        trees = draws % TREE_COUNT

        def descend(_: int, nodes: Array) -> Array:
            values = jnp.take_along_axis(features, self.split_features[trees, nodes][..., None], -1)[..., 0]
            return self.left[trees, nodes] + (values > self.thresholds[trees, nodes])

        leaves = jax.lax.fori_loop(
            0, self.depths.max(), descend, jnp.zeros(features.shape[:-1], self.left.dtype)
        )
        slopes = self.slopes[trees, leaves]
        linear_terms = (slopes[..., 1:] * inputs[..., None, :]).sum(-1)
        return self.offsets[draws, leaves] + slopes[..., 0] * smooth_values + linear_terms, leaves

    def sample_noise(self, draws: Array, leaves: Array, uniforms: Array) -> Float[Array, "K n o"]:
        ranges = self.noise_ranges[draws % TREE_COUNT, leaves]
        return self.noise[
            draws % TREE_COUNT, ranges[..., 0] + (uniforms * ranges[..., 1]).astype(ranges.dtype)
        ]

    def combine_draws(self, tree: int, weights: Float[np.ndarray, " 2"], count: int) -> "Predictor":
        """Return `count` copies of the mean plus a combination of `tree`'s two independent deviations."""

        def combine(draws: AnyArray) -> np.ndarray:
            means = np.mean(draws.reshape(-1, TREE_COUNT, *draws.shape[1:]), 0)
            deviation = np.tensordot(weights, draws[[tree, tree + TREE_COUNT]] - means[tree], 1)
            return np.resize(means + deviation, draws.shape)

        return self._replace(coefficients=combine(self.coefficients)[:count], offsets=combine(self.offsets))


def evaluate_processes(
    kernel: Kernel, centers: AnyArray, lengthscales: AnyArray, coefficients: AnyArray, inputs: Array
) -> Float[Array, "K n o"]:
    """Evaluate each draw's functions on its own rows of `inputs` [K, n, D], or on shared ones [1, n, D]."""
    width = inputs.shape[-1]

    def evaluate_output(parameters: tuple[Array, Array]) -> Array:
        lengthscale, weights = parameters
        gram = kernel.block((inputs / lengthscale).reshape(-1, width), centers / lengthscale).reshape(
            *inputs.shape[:2], -1
        )
        values = gram @ weights[:, width + 1 :, None] + inputs @ weights[:, 1 : width + 1, None]
        return weights[:, :1] + values[..., 0]

    return jnp.moveaxis(jax.lax.map(evaluate_output, (lengthscales, coefficients.swapaxes(0, 1))), 0, -1)


def build_split_features(
    inputs: AnyArray,
    steps: AnyArray,
    smooth_changes: AnyArray,
    smooth_value: AnyArray,
    change_ratios: AnyArray,
) -> Float[Any, "*n F"]:
    """Return the inputs, the step, the smooth fit's next observation, and its termination or reward.

    `change_ratios` converts a standardized change to the units of a standardized observation.
    """
    xp = get_array_namespace(inputs, smooth_changes)
    next_inputs = inputs[..., : len(change_ratios)] + smooth_changes * change_ratios
    columns = [inputs, steps[..., None], next_inputs, smooth_value]
    shape = smooth_value.shape[:-1]
    return xp.concatenate(
        [xp.broadcast_to(column, (*shape, column.shape[-1])) for column in columns], axis=-1
    )


class SampledStep(NamedTuple):
    next_states: Float[AnyArray, "K n s"]
    mean_rewards: Float[AnyArray, "K n"]
    reward_noise: Float[AnyArray, "K n"]
    terminated: Bool[AnyArray, "K n"]
    is_supported: Bool[AnyArray, "K n"]


class _StepMeans(NamedTuple):
    """In the outputs' own units."""

    changes: Float[Any, "K n d"]
    change_leaves: Int[Array, "K n"]
    termination: Float[Array, "K n"]
    terminated: Bool[Array, "K n"]
    rewards: Float[Array, "K n"]
    reward_leaves: Int[Array, "K n"]


class KernelDynamics(Dynamics):
    """Predicts the termination, the reward given the termination, and the change in the observation."""

    _: dataclasses.KW_ONLY
    kernel: Kernel
    encoder: InputEncoder
    transition: Predictor
    termination: Predictor
    reward: Predictor
    # Of the changes, the terminal flag and the reward.
    output_means: Float[AnyArray, " d+2"]
    output_scales: Float[AnyArray, " d+2"]
    observation_limits: Float[AnyArray, "2 d"]
    reward_limits: Float[AnyArray, " 2"]
    # Pairs of columns on an ellipse, such as an angle's cosine and sine, with its center and its semi-axes.
    ellipse_columns: Int[AnyArray, "e 2"]
    ellipse_frames: Float[AnyArray, "2 e 2"]
    is_integer: Bool[AnyArray, " d"]
    # An indicator column's mean is its probability, so it gets no other noise.
    is_indicator: Bool[AnyArray, " d"]
    category_groups: tuple[tuple[int, ...], ...] = static()
    # If the observations recur, next observations are rounded to these.
    states: Float[AnyArray, "S d"] | None
    support: Support

    @property
    def uniform_count(self) -> int:
        """The number of uniform random numbers that one step takes."""
        return _SHARED_UNIFORM_COUNT + len(self.is_integer)

    def _compute_means(
        self,
        draws: Array,
        inputs: Array,
        steps: Array,
        uniforms: Array,
    ) -> _StepMeans:
        """Compute the reward given a terminal flag, which is set if `uniforms` is below its probability."""
        steps = jnp.minimum(steps, self.encoder.max_step)
        change_ratios = self.output_scales[:-2] / self.encoder.scales[: len(self.is_integer)]
        smooth_changes = self.transition.evaluate_processes(self.kernel, inputs)
        smooth_flags = self.termination.evaluate_processes(self.kernel, inputs)
        features = build_split_features(inputs, steps, smooth_changes, smooth_flags, change_ratios)
        changes, change_leaves = self.transition.apply_trees(draws, features, inputs, smooth_changes)
        flags = self.termination.apply_trees(draws, features, inputs, smooth_flags)[0][..., 0]
        termination = (self.output_means[-2] + self.output_scales[-2] * flags).clip(0, 1)
        terminated = uniforms < termination
        # If the draws share their inputs, they share their flags too.
        inputs = inputs.at[..., -1].set(terminated[: len(inputs)])
        smooth_rewards = self.reward.evaluate_processes(self.kernel, inputs)
        features = build_split_features(inputs, steps, smooth_changes, smooth_rewards, change_ratios)
        rewards, reward_leaves = self.reward.apply_trees(draws, features, inputs, smooth_rewards)
        return _StepMeans(
            changes=self.output_means[:-2] + self.output_scales[:-2] * changes,
            change_leaves=change_leaves,
            termination=termination,
            terminated=terminated,
            rewards=(self.output_means[-1] + self.output_scales[-1] * rewards[..., 0]).clip(
                *self.reward_limits
            ),
            reward_leaves=reward_leaves,
        )

    def _project_observations(self, observations: Array) -> Array:
        """Move the observations inside their walls, and onto their ellipses, where the fit is valid."""
        centers, axes = self.ellipse_frames
        directions = (observations[..., self.ellipse_columns] - centers) / axes
        directions /= jnp.linalg.norm(directions, axis=-1, keepdims=True).clip(1e-30)
        observations = observations.at[..., self.ellipse_columns].set(centers + axes * directions)
        return observations.clip(*self.observation_limits)

    def _round_observations(self, observations: Array, uniforms: Array) -> Array:
        """Return valid observations. Integers and categories are rounded at random, to keep their mean."""
        observations = self._project_observations(observations)
        rounded = jnp.where(self.is_integer, jnp.floor(observations + uniforms), observations)
        for group in map(np.array, self.category_groups):
            cdfs = observations[..., group].cumsum(-1)
            category = (cdfs[..., :-1] <= uniforms[..., group[:1]] * cdfs[..., -1:]).sum(-1)
            rounded = rounded.at[..., group].set(jax.nn.one_hot(category, len(group), dtype=rounded.dtype))
        if self.states is None:
            return rounded
        differences = (rounded[..., None, :] - self.states) / self.encoder.scales[: len(self.is_integer)]
        return self.states[jnp.square(differences).sum(-1).argmin(-1)]

    def _predict_rows(self, observations: np.ndarray, actions: np.ndarray, steps: np.ndarray) -> Prediction:
        tiles = []
        for start in range(0, len(steps), _PREDICTION_TILE_ROWS):
            tile = take_rows(
                (observations, actions, 1.0 * steps), slice(start, start + _PREDICTION_TILE_ROWS)
            )
            padded = (pad_with_copies(column, _PREDICTION_TILE_ROWS) for column in tile)
            tiles.append(take_rows(_predict_tile(self._replace(starts=None), *padded), slice(len(tile[0]))))
        return Prediction._make(map(np.concatenate, zip(*tiles, strict=True)))

    def combine_draws(self, count: int, tree: int = 0, weights: Sequence[float] = (0, 0)) -> "KernelDynamics":
        """Apply `Predictor.combine_draws`. By default, every draw becomes the posterior mean for its tree."""
        names = "transition", "termination", "reward"
        return self._replace(
            **{name: getattr(self, name).combine_draws(tree, np.array(weights), count) for name in names}
        )

    def _make_step_function(self, rng: np.random.Generator | None) -> StepFunction:
        tree, angle = (0, 0.0) if rng is None else (int(rng.integers(TREE_COUNT)), rng.uniform(0, 2 * np.pi))
        weights = (0, 0) if rng is None else (np.cos(angle), np.sin(angle))
        means, scales = (array[: len(self.is_integer)] for array in (self.encoder.means, self.encoder.scales))
        check_float32_resolution(means + np.outer([-1 / 3, 2 / 3], scales))
        model = self.combine_draws(1, tree, weights)._replace(starts=None)

        def sample_step(key: Array, h: Array, state: Array, action: Array) -> tuple[Array, Array, Array]:
            uniforms = jax.random.uniform(key, (1, 1, 1 + self.uniform_count))
            # The posterior mean is the mixture of the trees.
            draws = (uniforms[..., 0] * TREE_COUNT * (rng is None)).astype(np.int32) + np.int32(tree)
            query = (jnp.asarray(value, float).reshape(1, 1, -1) for value in (state, action))
            result = sample_steps(model, draws, *query, jnp.asarray(h, float), uniforms[..., 1:])
            return (
                result.next_states[0, 0],
                (result.mean_rewards + result.reward_noise)[0, 0],
                result.terminated[0, 0],
            )

        return sample_step


@run_in_float64
@jit_highest_precision
def sample_steps(
    model: KernelDynamics,
    draws: Int[Array, "K 1"],
    states: Float[Array, "K n s"],
    actions: Float[Array, "K n k"],
    step: Float[Array, ""],
    uniforms: Float[Array, "K n U"],
) -> SampledStep:
    """Sample one step from each draw, on that draw's rows."""
    steps = jnp.broadcast_to(step, states.shape[:-1])
    inputs = model.encoder.encode(states, actions, steps)
    means = model._compute_means(draws, inputs, steps, uniforms[..., 0])
    change_noise = model.transition.sample_noise(draws, means.change_leaves, uniforms[..., 1])
    reward_noise = model.reward.sample_noise(draws, means.reward_leaves, uniforms[..., 2])
    changes = means.changes + ~model.is_indicator * model.output_scales[:-2] * change_noise
    observations = model._round_observations(
        states[..., : changes.shape[-1]] + changes, uniforms[..., _SHARED_UNIFORM_COUNT:]
    )
    return SampledStep(
        next_states=advance_states(states, actions, observations, model.action_space),
        mean_rewards=means.rewards,
        reward_noise=model.output_scales[-1] * reward_noise[..., 0],
        terminated=means.terminated,
        is_supported=model.support.contains(inputs[..., PAIR_COLUMNS]),
    )


@run_in_float64
@jit_highest_precision
def _predict_tile(model: KernelDynamics, observations: Array, actions: Array, steps: Array) -> Prediction:
    draws = jnp.arange(DRAW_COUNT)[:, None]
    inputs = model.encoder.encode(observations, actions, steps)[None]
    # A leading axis holds the two values of the terminal flag.
    means = jax.vmap(lambda uniform: model._compute_means(draws, inputs, steps, uniform))(
        jnp.array([2.0, -1.0])
    )
    termination, changes, trees = means.termination[0], means.changes[0], draws % TREE_COUNT
    probabilities = jnp.stack([1 - termination, termination]) / DRAW_COUNT
    rewards = (probabilities * means.rewards).sum((0, 1))
    reward_noise = model.output_scales[-1] ** 2 * model.reward.noise_variances[trees, means.reward_leaves, 0]
    change_noise = (
        model.output_scales[:-2] ** 2 * model.transition.noise_variances[trees, means.change_leaves[0]]
    )
    return Prediction(
        next_observations=model._project_observations(observations[:, : changes.shape[-1]] + changes.mean(0)),
        next_observations_std=jnp.sqrt(changes.var(0) + change_noise.mean(0)),
        rewards=rewards,
        rewards_std=jnp.sqrt((probabilities * ((means.rewards - rewards) ** 2 + reward_noise)).sum((0, 1))),
        termination=termination.mean(0),
    )
