"""Confidence sets for a finite MDP's rewards, and the maximum regret over them.

A deviation takes a given action at a given step and state, and then follows the policy. The difference
between any other policy's occupancy and the policy's is the sum of the deviations' occupancy changes,
weighted by the other policy's occupancy. docs/learning-methods.md has the proof.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike
from scipy import linalg, optimize, special

from pkjax._src.core.precision import jit_highest_precision, run_in_float64
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.validation import AnyArray
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.operators import BlockPartition, compute_float64_blocks, matmul_block_diagonal
from pkjax._src.linalg.floating_point import safe_sqrt
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.planning import (
    Dynamics,
    compute_action_values,
    compute_occupancies,
    compute_optimal_actions,
)

# Candidate ridges for the reward estimate and for the residual test, relative to max k(z, z).
_RELATIVE_RIDGE_GRID = np.geomspace(1e-9, 1e1, 21)
_RESIDUAL_TEST_RIDGES = np.geomspace(1e-12, 1e3, 46)
# The ellipsoid bound is skipped above this many multiply-adds or stored entries.
_MAX_ELLIPSOID_FLOPS = 1e11
_MAX_ELLIPSOID_ENTRIES = 3e7
# The relative rounding error of a simulated reward, which is float32.
_REWARD_ROUNDOFF = 2.0**-22
# The probability with which one test refutes a true assumption.
FALSE_REFUTATION_RATE = 1e-4
# Relative to the largest reward. It admits rewards and radii that were computed in float32.
ROUNDING_TOLERANCE = 2.0**-17
# An estimated radius that is refuted is doubled up to this many times.
_MAX_DOUBLINGS = 4

_StepTable = Float[Array, "H S A"]
_BatchedStepTable = Float[Array, "H S A B"]
_StepVector = Float[np.ndarray, " H"]
_PairVector = Float[np.ndarray, " S*A"]
_PairTable = Float[np.ndarray, "H S*A"]


def _compute_advantages(
    dynamics: Dynamics, policy: _StepTable, rewards: _BatchedStepTable
) -> _BatchedStepTable:
    def average_actions(step: Array, q: Array) -> Array:
        return (policy[step, ..., None] * q).sum(1)

    q = compute_action_values(dynamics, rewards, average_actions)
    return q - jax.vmap(average_actions)(jnp.arange(len(q)), q)[:, :, None]


def _compute_occupancy_changes(
    dynamics: Dynamics, policy: _StepTable, deviation_step: Array
) -> _BatchedStepTable:
    """Return the change in occupancy from each of the B = S * A deviations at `deviation_step`."""
    state_count, action_count = policy.shape[1:]
    one_hot = jnp.eye(state_count * action_count, dtype=policy.dtype).reshape(state_count, action_count, -1)

    def propagate_changes(state_changes: Array, step: Array) -> tuple[Array, Array]:
        probabilities = policy[step, ..., None]
        pair_changes = jnp.where(
            step == deviation_step,
            one_hot - probabilities * one_hot.sum(1, keepdims=True),
            probabilities * state_changes[:, None],
        )
        return dynamics.push_forward(step, pair_changes), pair_changes

    return jax.lax.scan(propagate_changes, jnp.zeros_like(one_hot[:, 0]), jnp.arange(len(policy)))[1]


@run_in_float64
@jit_highest_precision
def bound_regret_over_ellipsoid(
    dynamics: Dynamics, policy: _StepTable, rewards: _StepTable, quadratic_form: Float[Array, "S A S A"]
) -> Float[Array, ""]:
    """Bound `<d, rewards> + sqrt(sum_h d_h' quadratic_form d_h)` over d = any occupancy - the policy's."""
    steps = jnp.arange(len(policy))

    def apply_form(step: Array) -> tuple[_BatchedStepTable, _BatchedStepTable]:
        changes = _compute_occupancy_changes(dynamics, policy, step)
        return changes, jnp.einsum("sazb,hzbn->hsan", quadratic_form, changes)

    advantages = _compute_advantages(dynamics, policy, rewards[..., None])[..., 0]
    squared_widths = jax.lax.map(lambda step: jnp.multiply(*apply_form(step)).sum((0, 1, 2)), steps)
    widths = safe_sqrt(squared_widths).reshape(policy.shape)
    # A deviation whose upper confidence limit is not positive is bounded separately, by its width. The other
    # deviations are bounded jointly, under one square root.
    may_improve = advantages + widths > 0

    def bound_cross_terms(step: Array) -> Array:
        products = _compute_advantages(dynamics, policy, apply_form(step)[1])
        cross_terms = jnp.maximum(products, 0) * may_improve[..., None]
        return compute_optimal_actions(dynamics, lambda h: cross_terms[h])[0]

    # sqrt(q) <= q / (2 t) + t / 2 for every scale t > 0.
    scales = len(policy) * (widths.max() + jnp.finfo(widths.dtype).eps) * jnp.geomspace(1e-7, 1, 96)
    joint_bonuses = jax.lax.map(bound_cross_terms, steps).reshape(*policy.shape, 1) / (2 * scales)
    bonuses = jnp.concatenate(
        [jnp.where(may_improve[..., None], joint_bonuses, widths[..., None]), widths[..., None]], -1
    )
    totals = compute_optimal_actions(dynamics, lambda step: advantages[step, ..., None] + bonuses[step])[0]
    return (totals + jnp.append(scales / 2, 0)).min()


@run_in_float64
@jit_highest_precision
def bound_regret_over_box(
    dynamics: Dynamics, policy: _StepTable, rewards: _StepTable, half_widths: _StepTable
) -> Float[Array, ""]:
    """Bound `<d, rewards> + <|d|, half_widths>` over d = any occupancy - the policy's.

    For probabilities a and b, `|a - b| <= a + b - 2 a b`, which is linear in a.
    """
    occupancy = compute_occupancies(dynamics, policy)
    optimistic_rewards = rewards + half_widths * (1 - 2 * occupancy)
    optimum = compute_optimal_actions(dynamics, lambda step: optimistic_rewards[step, ..., None])[0][0]
    return optimum - (occupancy * (rewards - half_widths)).sum()


def _compute_normal_quantile(log_tail_probability: float) -> float:
    return -float(special.ndtri_exp(log_tail_probability))


def bound_extreme_means(rewards: ArrayLike, *, is_exact: bool = False) -> Float[np.ndarray, " 2"]:
    """Return `(a, b)`: some query's mean reward is at most a, and some query's is at least b.

    Unless `is_exact`, the noise is unknown, and they are Student's confidence limits on the overall mean.
    """
    rewards = np.asarray(rewards, np.float64).ravel()
    if is_exact:
        return np.array([rewards.min(), rewards.max()])
    if rewards.size == 1:
        return np.array([np.inf, -np.inf])
    quantile = special.stdtrit(rewards.size - 1, 1 - FALSE_REFUTATION_RATE / 2)
    return rewards.mean() + np.array([1, -1]) * quantile * rewards.std(ddof=1) / math.sqrt(rewards.size)


class RewardSamples(Pytree):
    """Independent Gaussian samples of each step's rewards, at pairs that are independent of their noise."""

    mdp: FiniteMDP
    # The number of samples of each pair at each step.
    counts: Int[np.ndarray, " S*A"]
    # The sample means. If step 0's batch was reused, there is only one row.
    means: _PairTable
    # The standard deviation of one sample.
    noise: float
    # Whether every step has the same reward and the same samples: the rows of episodes, pooled over steps.
    is_pooled: bool = static(default=False)

    @property
    def has_all_steps(self) -> bool:
        return len(self.means) == self.mdp.horizon

    @property
    def unsampled_count(self) -> int:
        """The number of reachable pairs with no samples."""
        return int((np.asarray(self.counts)[self.mask_reachable().any(0)] == 0).sum())

    @property
    def magnitude(self) -> float:
        """The scale of one sample, to which rounding errors are relative."""
        return float(np.abs(self.means).max()) + 4 * float(self.noise)

    def mask_reachable(self) -> Bool[np.ndarray, "H S*A"]:
        """Return whether some policy reaches each pair at each step."""
        return np.repeat(self.mdp.find_reachable_states(), self.mdp.shape[1], axis=1)

    def describe_model(self) -> str:
        subject = "rewards are the same at every step and" if self.is_pooled else "rewards"
        return f"the transitions are exact, and {subject} have Gaussian noise of size {float(self.noise):g}"

    def compute_intervals(self, failure_probability: float) -> tuple[_PairTable, _PairTable]:
        """Return simultaneous confidence limits on the mean rewards, infinite at unsampled pairs."""
        counts = np.asarray(self.counts)
        means = np.asarray(self.means, np.float64)
        tail_count = 2 * len(means) * np.count_nonzero(counts)
        quantile = _compute_normal_quantile(math.log(failure_probability / tail_count))
        widths = quantile * float(self.noise) / np.sqrt(counts.clip(1)) + ROUNDING_TOLERANCE * self.magnitude
        widths = np.where(counts > 0, widths, np.inf)
        return means - widths, means + widths

    def bound_regret(
        self,
        policy: Float[AnyArray, "H S A"],
        low: _StepVector,
        high: _StepVector,
        failure_probability: float,
    ) -> float:
        """Bound the regret by per-pair intervals, if step h's mean rewards lie in `[low[h], high[h]]`."""
        lower, upper = (
            limit.clip(low[:, None], high[:, None]).reshape(-1, *self.mdp.shape)
            for limit in self.compute_intervals(failure_probability)
        )
        bound = bound_regret_over_box(
            self.mdp.dynamics, np.asarray(policy, np.float64), (lower + upper) / 2, (upper - lower) / 2
        )
        return max(float(bound), 0) + _REWARD_ROUNDOFF * self.mdp.horizon * self.magnitude


class RidgeRewardEstimator:
    """Ridge estimates of the rewards. In the paper's terms, u = (S + ridge)^-1 k(z, .) for each pair z."""

    def __init__(self, samples: RewardSamples, kernel: Kernel, blocks: BlockPartition) -> None:
        self.samples = samples
        self.blocks = blocks
        self.gram = compute_float64_blocks(kernel, blocks)
        self.max_diagonal = self.gram.max()

        # In each block, only the sampled pairs are factorized.
        counts = np.asarray(samples.counts)
        sqrt_weights = blocks.gather(np.sqrt(counts / counts.sum()))
        sampled = np.argsort(sqrt_weights == 0, stable=True)[
            :, : np.count_nonzero(sqrt_weights, axis=1).max()
        ]
        cross_gram = np.take_along_axis(self.gram * sqrt_weights[:, None], sampled[:, None], 2)
        weighted_gram = np.take_along_axis(cross_gram * sqrt_weights[..., None], sampled[..., None], 1)
        eigenvalues, self.eigenvectors = np.linalg.eigh(weighted_gram)
        self.eigenvalues = np.maximum(eigenvalues, 0)
        self.cross_gram = cross_gram @ self.eigenvectors
        self.squared_cross_gram = self.cross_gram**2
        means = blocks.gather(np.asarray(samples.means, np.float64)) * sqrt_weights
        self.coordinates = matmul_block_diagonal(
            np.take_along_axis(means, sampled[None], 2), self.eigenvectors
        )

        self.standard_error = float(samples.noise) / math.sqrt(counts.sum())
        # Both errors are absolute.
        self.reward_rounding_error = _REWARD_ROUNDOFF * samples.magnitude
        self.gram_rounding_error = 2.0**-50 * self.gram.shape[1] * self.max_diagonal

    def _solve_ridge(self, ridge: float) -> np.ndarray:
        return self.coordinates / (self.eigenvalues + ridge)

    def _sum_spectral_terms(self, scales: np.ndarray) -> _PairVector:
        return self.blocks.scatter(matmul_block_diagonal(scales[None], self.squared_cross_gram.mT)[0])

    def bound_rounding_error(self, ridge: float) -> float:
        """Bound the backward error of the estimate, as a perturbation of the samples."""
        solution_norms = np.linalg.norm(self._solve_ridge(ridge), axis=(1, 2))
        return self.reward_rounding_error + self.gram_rounding_error * solution_norms.max()

    def estimate_rewards(self, ridge: float) -> Float[np.ndarray, "H S A"]:
        rewards = self.blocks.scatter(matmul_block_diagonal(self._solve_ridge(ridge), self.cross_gram.mT))
        return rewards.reshape(-1, *self.samples.mdp.shape)

    def is_radius_refuted(self, radii: _StepVector) -> bool:
        """Return whether some step's samples are too far from every function of norm at most its radius."""
        sampled_count = np.count_nonzero(self.samples.counts)
        eigenvalues = self.eigenvalues + self.gram_rounding_error
        failure_probability = FALSE_REFUTATION_RATE / len(radii)
        tolerance = ROUNDING_TOLERANCE * self.samples.magnitude

        # By Lagrange duality, each ridge gives a lower bound on the squared residual of the constrained fit.
        ridges = _RESIDUAL_TEST_RIDGES * self.max_diagonal
        squares = self.coordinates.reshape(len(radii), -1) ** 2
        dual_values = ridges * (squares @ (1 / (eigenvalues.reshape(-1, 1) + ridges)) - radii[:, None] ** 2)
        max_noise_norm = self.standard_error * math.sqrt(special.chdtri(sampled_count, failure_probability))
        if dual_values.max() > (max_noise_norm + tolerance) ** 2:
            return True

        # The sum of squares has little power against one outlier, so also test each residual of a ridge fit.
        ridge = np.clip((self.standard_error / (radii.max() or 1)) ** 2, ridges[0], ridges[-1])
        gains = ridge / (eigenvalues + ridge)
        residuals = matmul_block_diagonal(self.coordinates * gains, self.eigenvectors.mT)
        biases, deviations = np.sqrt(
            matmul_block_diagonal(np.stack([gains**2 * eigenvalues, gains**2]), self.eigenvectors.mT**2)
        )
        quantile = _compute_normal_quantile(math.log(failure_probability / (2 * sampled_count)))
        noise_margins = self.standard_error * quantile * deviations
        return bool((abs(residuals) > radii[:, None, None] * biases + noise_margins + tolerance).any())

    def estimate_radius(self) -> float:
        """Return twice the largest norm of a ridge fit whose prior has the scale of the samples.

        If the samples refute that radius, return twice its first doubling that they accept, if there is one.
        """
        scale = math.sqrt((self.coordinates**2).sum((1, 2)).max() / self.max_diagonal)
        min_ridge = _RELATIVE_RIDGE_GRID[0] * self.max_diagonal
        ridge = max((self.standard_error / scale) ** 2 if scale else 1, min_ridge)
        squared_norms = (self._solve_ridge(ridge) ** 2 * self.eigenvalues).sum((1, 2))
        radius = 2 * max(math.sqrt(squared_norms.max()), scale)
        for doubling in range(_MAX_DOUBLINGS + 1):
            if not self.is_radius_refuted(np.full(len(squared_norms), radius * 2**doubling)):
                return radius * 2 ** (doubling + 1) if doubling else radius
        return radius

    def compute_error_diagonal(self, ridge: float) -> _PairVector:
        """Return `|u|_nu^2 + ridge |u|^2` for each pair."""
        diagonal = self.blocks.scatter(self.gram.diagonal(0, 1, 2))
        explained = self._sum_spectral_terms(1 / (self.eigenvalues + ridge + self.gram_rounding_error))
        return (diagonal - explained + self.gram_rounding_error) / ridge

    def compute_error_matrix(self, ridge: float) -> Float[np.ndarray, "S*A S*A"]:
        """Return the quadratic form that extends `compute_error_diagonal` to signed measures."""
        shifted_eigenvalues = self.eigenvalues[:, None] + ridge + self.gram_rounding_error
        schur_blocks = self.gram - self.cross_gram / shifted_eigenvalues @ self.cross_gram.mT
        order = self.blocks.inverse_indices
        schur_complement = linalg.block_diag(*schur_blocks)[np.ix_(order, order)]
        return (schur_complement + self.gram_rounding_error * np.eye(len(schur_complement))) / ridge

    def compute_half_widths(self, ridge: float, radii: _StepVector, noise_margin: float) -> _PairTable:
        """Return each pair's half-width, if the noise in its estimate is at most `noise_margin |u|_nu`."""
        squared_nu_norms = self._sum_spectral_terms((self.eigenvalues + ridge) ** -2.0)
        bias = np.sqrt(ridge * np.maximum(self.compute_error_diagonal(ridge) - squared_nu_norms, 0))
        return radii[:, None] * bias + noise_margin * np.sqrt(squared_nu_norms)

    def compute_ellipsoid_radius(
        self, ridge: float, radii: _StepVector, quantile: float, failure_probability: float
    ) -> float:
        """Return the smaller of two radii: by a union bound over policies, and uniform over directions."""
        shrinkage = self.eigenvalues / (self.eigenvalues + ridge)
        # Pooled steps share their noise, which multiplies its variance by at most their number.
        batch_count = 1 if self.samples.is_pooled else len(radii)
        standard_error = self.standard_error * math.sqrt(len(radii) / batch_count)

        def compute_chernoff_bound(tilt: float) -> float:
            return (
                -2 * math.log(failure_probability) - batch_count * np.log1p(-tilt * shrinkage).sum()
            ) / tilt

        max_tilt = (1 - 1e-9) / max(shrinkage.max(), 1e-3)
        squared_noise = optimize.minimize_scalar(compute_chernoff_bound, bounds=(1e-6, max_tilt)).fun
        bias = math.sqrt(ridge * radii @ radii)
        return min(
            math.hypot(bias, quantile * standard_error),
            bias + standard_error * math.sqrt(squared_noise),
        )


def compute_ridge_regret_bounds(
    estimator: RidgeRewardEstimator,
    policy: Float[AnyArray, "H S A"],
    radii: _StepVector,
    failure_probability: float,
    *,
    is_radius_estimated: bool,
) -> dict[str, float]:
    """Return regret bounds by method name. All hold simultaneously, except with `failure_probability`."""
    mdp = estimator.samples.mdp
    policy = np.asarray(policy, np.float64)
    pair_count = math.prod(mdp.shape)
    ridges = _RELATIVE_RIDGE_GRID * estimator.max_diagonal
    use_ellipsoid = (
        mdp.horizon**2 * pair_count**3 <= _MAX_ELLIPSOID_FLOPS
        and mdp.horizon * pair_count**2 <= _MAX_ELLIPSOID_ENTRIES
    )
    # The selected ridge and ellipsoid radius depend on the samples only through estimated `radii`. In that
    # case, take a union bound over all candidates.
    failure_probability /= (2 if use_ellipsoid else 1) * (2 * len(ridges) if is_radius_estimated else 1)
    reachable = estimator.samples.mask_reachable()

    quantile = _compute_normal_quantile(math.log(failure_probability / (2 * reachable.sum())))
    noise_margin = estimator.standard_error * quantile
    ridge = min(ridges, key=lambda r: estimator.compute_half_widths(r, radii, noise_margin)[reachable].sum())
    half_widths = estimator.compute_half_widths(
        ridge, radii, noise_margin + estimator.bound_rounding_error(ridge)
    )
    rewards = estimator.estimate_rewards(ridge)
    bounds = {
        "intervals": bound_regret_over_box(mdp.dynamics, policy, rewards, half_widths.reshape(policy.shape))
    }

    if use_ellipsoid:
        log_policy_count = mdp.find_reachable_states().sum() * math.log(mdp.shape[1])
        quantile = max(_compute_normal_quantile(math.log(failure_probability) - log_policy_count), 0)
        scales = {
            r: estimator.compute_ellipsoid_radius(r, radii, quantile, failure_probability) for r in ridges
        }
        ridge = min(
            ridges, key=lambda r: scales[r] ** 2 * estimator.compute_error_diagonal(r)[reachable.any(0)].sum()
        )
        scale = scales[ridge] + estimator.bound_rounding_error(ridge) * math.sqrt(mdp.horizon)
        quadratic_form = scale**2 * estimator.compute_error_matrix(ridge).reshape(*mdp.shape, *mdp.shape)
        rewards = estimator.estimate_rewards(ridge)
        bounds["ellipsoid"] = bound_regret_over_ellipsoid(mdp.dynamics, policy, rewards, quadratic_form)
    # The float64 rounding error of planning is far below the float32 rounding error of the rewards.
    rounding_error = mdp.horizon * estimator.reward_rounding_error
    return {method: max(float(bound), 0) + rounding_error for method, bound in bounds.items()}
