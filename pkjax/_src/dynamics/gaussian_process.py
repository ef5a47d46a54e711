"""Sparse Gaussian process regression of one output, which can discount outliers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy
from jaxtyping import Array, Bool, Float

from pkjax._src.core.precision import jit_highest_precision, run_in_float64
from pkjax._src.core.rows import pad_with_copies
from pkjax._src.domains import select_farthest_points
from pkjax._src.kernels.base import Kernel, Points

CENTER_COUNT = 256
# The hyperparameters maximize the exact marginal likelihood of batches of this many rows.
_HYPERPARAMETER_ROWS = 256
_HYPERPARAMETER_STEPS = 40
_TILE_ROWS = 1024
# The sizes of the subsamples on which outliers are identified, before the pass over all rows.
_OUTLIER_PASS_ROWS = _HYPERPARAMETER_ROWS, _TILE_ROWS, _TILE_ROWS
# Inputs and targets are standardized. The linear prior is fixed, so a collinear input stays uncertain.
_LINEAR_PRIOR_STD = 3.0
# The noise is at least this. Errors in the transitions compound, so they are fitted more closely.
_MIN_NOISE_STD, _MIN_TRANSITION_NOISE_STD = 1e-2, 1e-3
# A residual beyond this many standard deviations gets a noise variance of its own.
_OUTLIER_THRESHOLD = 3.0
# Directions of the centers' Gram matrix with smaller relative eigenvalues are dropped.
_MIN_EIGENVALUE = 1e-12
# A row's own effect on its prediction is removed only above this leverage. Rows with equal inputs would
# otherwise get predictions that reveal their targets.
_MIN_LEVERAGE = 0.05
# The ridge is the smallest whose log-likelihood is within this of the maximum.
_LIKELIHOOD_SLACK = 1.35
# A return averages the fit over many points, which removes variance but not bias, so the ridge is divided by
# this.
_UNDERSMOOTHING = 4

_Inputs = Float[np.ndarray, "n D"]
_Vector = Float[np.ndarray, " n"]


class Cauchy(Kernel):
    """`1 / (1 + |x - y|^2 / 2)`, a mixture of Gaussian kernels of every lengthscale, on standardized inputs.

    In float64 it is several times as fast as a kernel that needs an exponential.
    """

    def block(self, x: Points, y: Points) -> Array:
        x_squares, y_squares = (jnp.square(points).sum(1, keepdims=True) / 2 for points in (x, y))
        x_terms = jnp.hstack([-x, x_squares + 1, jnp.ones_like(x_squares)])
        return 1 / (x_terms @ jnp.hstack([y, jnp.ones_like(y_squares), y_squares]).T)


class ProcessFit(NamedTuple):
    """Functions `coefficients @ [1, x, k(x / lengthscales, centers / lengthscales)]`."""

    lengthscales: Float[np.ndarray, " D"]
    mean_coefficients: Float[np.ndarray, " m"]
    # Posterior draws, minus the mean.
    deviations: Float[np.ndarray, "K m"]
    # The mean at each row, from the fit that excludes that row.
    held_out_means: _Vector


class _Posterior(NamedTuple):
    mean: Float[np.ndarray, " m"]
    # The covariance is `noise_variance * factor @ factor.T`.
    factor: Float[np.ndarray, "m m"]
    noise_variance: float


def select_centers(
    inputs: _Inputs, is_indicator: Bool[np.ndarray, " D"], rng: np.random.Generator
) -> _Inputs:
    """Return typical rows, extreme rows, and points outside the data, which keep the variance there."""
    rows = inputs[rng.permutation(len(inputs))[: 32 * CENTER_COUNT]]
    extremes = rows[select_farthest_points(rows, CENTER_COUNT // 2)]
    outside = extremes[: CENTER_COUNT // 6] * np.where(is_indicator, 1, 1.6)
    return pad_with_copies(np.vstack([extremes, outside, rows])[:CENTER_COUNT], CENTER_COUNT)


def _compute_outlier_variances(residuals: Any, variances: Any) -> Any:
    return (residuals**2 - _OUTLIER_THRESHOLD**2 * variances).clip(0)


def _fit_linear_function(inputs: _Inputs, targets: _Vector, is_robust: bool) -> tuple[float, _Vector]:
    """Return the typical error and the outliers' variances, by iteratively reweighted least squares."""
    features = np.c_[np.ones(len(inputs)), inputs]
    scales = np.ones(len(inputs))
    for _ in range(12 if is_robust else 1):
        residuals = targets - features @ np.linalg.lstsq(features * scales[:, None], targets * scales)[0]
        variance = (1.48 * np.median(abs(residuals))) ** 2 + _MIN_TRANSITION_NOISE_STD**2
        scales = (variance + _compute_outlier_variances(residuals, variance)) ** -0.5
    if not is_robust:
        return residuals.std() + _MIN_NOISE_STD, np.zeros(len(inputs))
    return variance**0.5, _compute_outlier_variances(residuals, variance)


@run_in_float64
@jit_highest_precision
def _fit_hyperparameters(
    batch_inputs: Array,
    batch_targets: Array,
    is_row: Array,
    is_indicator: Array,
    linear_error: Array,
    outlier_variances: Array,
    is_robust: Array,
    min_variance: Array,
) -> tuple[Array, Array]:
    """Return the lengthscales of a `Cauchy` kernel, and each row's weight. `is_row` is 0 for padding."""
    _, row_count, width = batch_inputs.shape
    identity = jnp.eye(row_count)
    mask = is_row[:, None] * is_row
    # Log-normal priors on the lengthscales, the amplitude and the noise.
    prior_means = jnp.log(
        jnp.append(jnp.where(is_indicator, 1, jnp.sqrt((~is_indicator).sum())), np.array([0.5, 0.1]))
    )
    prior_stds = np.array([*[1.5] * width, 1.5, 4])
    optimizer = optax.adam(optax.cosine_decay_schedule(0.4, _HYPERPARAMETER_STEPS, 0.1), b1=0.6, b2=0.8)

    def get_noise_variance(params: Array) -> Array:
        return jnp.exp(2 * params[-1]) + min_variance

    def take_step(state: tuple, batch: tuple[Array, Array]) -> tuple[tuple, None]:
        (params, optimizer_state, outlier_variances), (inputs, targets) = state, batch
        linear_gram = _LINEAR_PRIOR_STD**2 * (1 + inputs @ inputs.T)
        scaled, amplitude = inputs * jnp.exp(-params[:width]), jnp.exp(2 * params[-2])
        correlations = Cauchy().block(scaled, scaled)
        gram = correlations * mask * amplitude
        covariance = gram + linear_gram * mask + identity * (get_noise_variance(params) + outlier_variances)
        root = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(covariance), identity, lower=True)
        precision = root.T @ root
        solution = precision @ (targets * is_row)
        # Twice the derivative of the negative log-likelihood with respect to the covariance.
        sensitivity = precision - jnp.outer(solution, solution)
        pair_terms = sensitivity * gram * correlations
        gradient = jnp.hstack(
            [
                pair_terms.sum(1) @ scaled**2 - (scaled * (pair_terms @ scaled)).sum(0),
                (sensitivity * gram).sum(),
                jnp.diag(sensitivity) @ is_row * jnp.exp(2 * params[-1]),
            ]
        )
        updates, optimizer_state = optimizer.update(
            gradient + (params - prior_means) / prior_stds**2, optimizer_state
        )
        variances = 1 / jnp.diag(precision)
        outlier_variances = is_robust * _compute_outlier_variances(
            solution * variances, variances - outlier_variances
        )
        return (params + updates, optimizer_state, outlier_variances), None

    params = prior_means.at[-2:].set(jnp.log(linear_error * np.array([0.5, 0.7])))
    state = params, optimizer.init(params), outlier_variances
    (params, _, outlier_variances), _ = jax.lax.scan(take_step, state, (batch_inputs, batch_targets))
    return jnp.exp(params[:width]), 1 / (1 + outlier_variances / get_noise_variance(params))


@run_in_float64
@jit_highest_precision
def _compute_tile(kernel: Kernel, inputs: Array, centers: Array) -> Array:
    return kernel.block(inputs, centers)


def _solve_posterior(
    moments: Float[np.ndarray, "m+1 m+1"], row_count: int, linear_count: int, min_variance: float
) -> _Posterior:
    """Select the ridge by marginal likelihood. `moments` is the Gram matrix of features and target."""
    linear, other = slice(linear_count), slice(linear_count, None)
    # The linear features' ridge depends on the noise, which the unregularized linear fit overestimates.
    noise_variance = 1e-2
    for _ in range(2):
        linear_ridge = noise_variance / _LINEAR_PRIOR_STD**2
        linear_moments = moments[linear, linear] + linear_ridge * np.eye(linear_count)
        partial = moments[other, other] - moments[other, linear] @ np.linalg.solve(
            linear_moments, moments[linear, other]
        )
        noise_variance = max(partial[-1, -1] / row_count, min_variance)
    eigenvalues, eigenvectors = np.linalg.eigh(partial[:-1, :-1])
    eigenvalues = eigenvalues.clip(0)
    ridges = max(eigenvalues[-1], moments[other, other][:-1, :-1].trace(), 1e-30) * np.geomspace(
        1e-13, 10, 100
    )
    explained = ((partial[-1, :-1] @ eigenvectors) ** 2 / (eigenvalues + ridges[:, None])).sum(1)
    dof = max(row_count - linear_count, 1)
    variances = (partial[-1, -1] - explained).clip(0) / dof + min_variance
    scores = dof * np.log(variances) / 2 + np.log1p(eigenvalues / ridges[:, None]).sum(1) / 2
    best = np.argmax(scores <= scores.min() + _LIKELIHOOD_SLACK)
    prior = np.full(len(moments) - 1, ridges[best] / _UNDERSMOOTHING)
    prior[linear] = variances[best] / _LINEAR_PRIOR_STD**2
    cholesky = scipy.linalg.cholesky(moments[:-1, :-1] + np.diag(prior))
    factor = scipy.linalg.lapack.dtrtri(cholesky)[0]
    return _Posterior(factor @ (moments[-1, :-1] @ factor), factor, variances[best])


def fit_process(
    kernel: Kernel,
    centers: _Inputs,
    inputs: _Inputs,
    is_indicator: Bool[np.ndarray, " D"],
    targets: _Vector,
    rng: np.random.Generator,
    *,
    draw_count: int,
    is_training: Bool[np.ndarray, " n"],
    is_robust: bool,
) -> ProcessFit:
    """Fit a linear function plus one in the span of `kernel` at `centers`, to standardized data.

    Lengthscales are fitted only for `Cauchy`. If `is_robust`, as for transitions, the fit follows the
    majority of the rows.
    """
    row_count, width = int(is_training.sum()), inputs.shape[1]
    order = np.append(rng.permutation(np.flatnonzero(is_training)), np.flatnonzero(~is_training))
    inputs, targets, weights = inputs[order], targets[order], np.zeros(len(order))
    count = min(row_count, _HYPERPARAMETER_ROWS)
    lengthscales: Any = np.ones(width)
    weights[:count] = 1
    min_variance = (_MIN_TRANSITION_NOISE_STD if is_robust else _MIN_NOISE_STD) ** 2
    if isinstance(kernel, Cauchy):
        # Each step gets the next batch of rows, unless the outliers of one batch are being tracked.
        offsets = np.arange(_HYPERPARAMETER_STEPS)[:, None] * count * (not is_robust)
        batches = (offsets + np.arange(_HYPERPARAMETER_ROWS)) % row_count
        sample = inputs[batches], targets[batches]
        linear_fit = _fit_linear_function(sample[0][0], sample[1][0], is_robust)
        is_row = 1.0 * (np.arange(_HYPERPARAMETER_ROWS) < count)
        lengthscales, sample_weights = _fit_hyperparameters(
            *sample, is_row, is_indicator, *linear_fit, 1.0 * is_robust, min_variance
        )
        weights[:count] = sample_weights[:count]

    def compute_kernel_values(rows: _Inputs) -> np.ndarray:
        padded = pad_with_copies(rows / lengthscales, _TILE_ROWS)
        return np.asarray(_compute_tile(kernel, padded, centers / lengthscales))[: len(rows)]

    eigenvalues, eigenvectors = np.linalg.eigh(compute_kernel_values(centers))
    is_kept = eigenvalues > _MIN_EIGENVALUE * eigenvalues[-1]
    whitener = eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])

    def iterate_tiles(count: int) -> Iterator[tuple[slice, np.ndarray]]:
        for start in range(0, count, _TILE_ROWS):
            tile = inputs[rows := slice(start, min(start + _TILE_ROWS, count))]
            yield rows, np.hstack([np.ones((len(tile), 1)), tile, compute_kernel_values(tile) @ whitener])

    def compute_held_out_residuals(
        posterior: _Posterior, rows: slice, features: np.ndarray
    ) -> tuple[_Vector, _Vector]:
        """Return the leave-one-out residuals and their variances."""
        relative_variances = np.square(features @ posterior.factor).sum(1)
        leverages = weights[rows] * relative_variances
        inflation = 1 / (1 - leverages * (leverages > _MIN_LEVERAGE)).clip(1e-6)
        residuals = (targets[rows] - features @ posterior.mean) * inflation
        return residuals, posterior.noise_variance * (1 + relative_variances * inflation)

    posterior = None
    weights = weights if is_robust else 1.0 * is_training[order]
    for count in (min(size, row_count) for size in (*(_OUTLIER_PASS_ROWS if is_robust else ()), row_count)):
        moments = np.zeros((width + whitener.shape[1] + 2,) * 2)
        for rows, features in iterate_tiles(count):
            if posterior is not None:
                excess = _compute_outlier_variances(*compute_held_out_residuals(posterior, rows, features))
                weights[rows] = 1 / (1 + excess / posterior.noise_variance)
            weighted = np.c_[features, targets[rows]] * np.sqrt(weights[rows, None])
            moments += weighted.T @ weighted
        posterior = _solve_posterior(moments, count, width + 1, min_variance)
    assert posterior is not None

    held_out_means = np.empty(len(order))
    for rows, features in iterate_tiles(len(order)):
        held_out_means[order[rows]] = targets[rows] - compute_held_out_residuals(posterior, rows, features)[0]
    transform = scipy.linalg.block_diag(np.eye(width + 1), whitener)
    # Antithetic pairs make the draws' mean exact.
    noise = rng.standard_normal((draw_count // 2, CENTER_COUNT + width + 1))[:, : len(posterior.mean)]
    deviations = noise @ (transform @ posterior.factor).T * posterior.noise_variance**0.5
    return ProcessFit(
        lengthscales=lengthscales,
        mean_coefficients=transform @ posterior.mean,
        deviations=np.vstack([deviations, -deviations]),
        held_out_means=held_out_means,
    )
