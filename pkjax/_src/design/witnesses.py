"""Witness functions, and their mean squares under a design or over a domain.

A member is one distribution rho of a family. A batch of J members is a `Measure` with weights [J, m], and
either shared points [m, d] or per-member points [J, m, d].

The response R is not convex in nu and has plateaus, so designs optimize exposures instead. The exposure of
rho at a threshold v is the minimum of |f|_nu^2 over f with |f| <= 1 and rho(f) >= v. R(rho) <= v if and only
if the exposure is at least eps^2. The exposure is concave in nu, and its gradient f^2 never vanishes.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from pkjax._src.core.precision import cast_to_default, jit_highest_precision, run_in_float64
from pkjax._src.core.pytree import Pytree
from pkjax._src.core.validation import AnyArray, as_points, check_same_width
from pkjax._src.domains import Cell, Region, bound_supremum
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.kernels.operators import BlockPartition
from pkjax._src.kernels.tiles import multiply_gram, multiply_symmetric_gram
from pkjax._src.linalg.floating_point import safe_divide, safe_sqrt
from pkjax._src.linalg.ridge_selection import find_ridge_for_mean
from pkjax._src.measures import Measure
from pkjax._src.search.abstract_family import map_in_batches, map_members
from pkjax._src.search.batched_response import (
    BatchScalars,
    Factorization,
    MeanEmbeddings,
    SupportGram,
    compute_residuals,
)
from pkjax._src.search.gradient_families import bound_feature_distance, estimate_region_scale

_MINIMAX_ITERATIONS = 150


def _has_shared_points(batch: Measure) -> bool:
    return batch.points.ndim == 2


def flatten_batch_points(batch: Measure) -> Points:
    return batch.points.reshape(-1, batch.points.shape[-1])


def select_members(batch: Measure, index: np.ndarray) -> Measure:
    """Return the members at `index`, an integer array or a boolean mask."""
    points = batch.points if _has_shared_points(batch) else batch.points[index]
    return batch._replace(points=points, weights=batch.weights[index])


def _compute_member_means(batch: Measure, values: Float[Array, "*k P"]) -> Float[Array, "*k J"]:
    """Return each member's mean of functions whose `values` are given at `flatten_batch_points(batch)`."""
    if _has_shared_points(batch):
        return values @ batch.weights.T
    return (values.reshape(*values.shape[:-1], *batch.weights.shape) * batch.weights).sum(-1)


def _compute_mean_feature_norms(kernel: Kernel, batch: Measure) -> Float[Array, " J"]:
    return _compute_member_means(
        batch._replace(weights=abs(batch.weights)), safe_sqrt(kernel.diagonal(flatten_batch_points(batch)))
    )


def evaluate_embeddings(kernel: Kernel, batches: tuple[Measure, ...], x: Points) -> Float[Array, "J n"]:
    """Evaluate the kernel mean embedding of every member of `batches` at `x`."""

    def evaluate_member(member: Measure) -> Float[Array, " n"]:
        return multiply_gram(kernel, x, member.points, member.weights[None])[0]

    def evaluate_batch(batch: Measure) -> Float[Array, "B n"]:
        if _has_shared_points(batch):
            return multiply_gram(kernel, x, batch.points, batch.weights)
        if batch.weights.shape[1] == 1:
            return batch.weights * kernel.block(batch.points[:, 0], x)
        return map_in_batches(jax.checkpoint(evaluate_member), batch, batch.weights.shape[1], len(x))

    return jnp.vstack([evaluate_batch(batch) for batch in batches])


@jit_highest_precision
def embed_batch(kernel: Kernel, support: SupportGram, batch: Measure) -> MeanEmbeddings:
    """Return the members' mean embeddings at the points of `support`, with their norms."""
    if not _has_shared_points(batch):
        return map_members(lambda embeddings: embeddings, kernel, support, batch)
    values = support.blocks.gather(evaluate_embeddings(kernel, (batch,), support.blocks.points))
    squared_norm = (multiply_symmetric_gram(kernel, batch.points, batch.weights) * batch.weights).sum(1)
    return MeanEmbeddings(values, squared_norm, _compute_mean_feature_norms(kernel, batch))


class Witnesses(Pytree):
    """J functions, one for each member: `scale * (embedding - weighted_g @ k(centers, .))`.

    Calling it on points [n, d] returns the values [J, n].
    """

    _: dataclasses.KW_ONLY
    kernel: Kernel
    batches: tuple[Measure, ...]
    scale: Float[Array, " J"]
    centers: Points
    weighted_g: Float[Array, "J Z"]

    def __call__(self, x: ArrayLike) -> Float[AnyArray, "J n"]:
        points = as_points(x, "x")
        check_same_width(x=points, domain=self.centers)
        return cast_to_default(_evaluate_witnesses_in_float64(self, points))

    def compute_values(self, x: Points) -> Float[Array, "J n"]:
        approximation = multiply_gram(self.kernel, x, self.centers, self.weighted_g)
        return self.scale[:, None] * (evaluate_embeddings(self.kernel, self.batches, x) - approximation)

    def compute_error_scales(self) -> Float[Array, " J"]:
        """Return the magnitude of each function's terms, to which its rounding errors are proportional."""
        member_norms = jnp.concatenate(
            [_compute_mean_feature_norms(self.kernel, batch) for batch in self.batches]
        )
        center_norms = jnp.abs(self.weighted_g) @ safe_sqrt(self.kernel.diagonal(self.centers))
        return self.scale * (member_norms + center_norms)

    def compute_gram(self) -> Float[Array, "J J"]:
        """Return the functions' inner products in the RKHS."""
        means = jnp.hstack(
            [
                _compute_member_means(batch, self.compute_values(flatten_batch_points(batch)))
                for batch in self.batches
            ]
        )
        return self.scale * (means - self.compute_values(self.centers) @ self.weighted_g.T)

    def select_subset(self, mask: Bool[np.ndarray, " J"]) -> Self:
        batch_masks = np.split(mask, np.cumsum([len(batch.weights) for batch in self.batches])[:-1])
        batches = tuple(
            select_members(batch, batch_mask)
            for batch, batch_mask in zip(self.batches, batch_masks, strict=True)
            if batch_mask.any()
        )
        return self._replace(batches=batches, scale=self.scale[mask], weighted_g=self.weighted_g[mask])

    def __len__(self) -> int:
        return len(self.scale)

    def __repr__(self) -> str:
        return f"Witnesses({len(self)} functions)"


evaluate_witnesses = jit_highest_precision(Witnesses.compute_values)
_evaluate_witnesses_in_float64 = run_in_float64(evaluate_witnesses)


class Exposures(NamedTuple):
    """Each member's exposure, and the witness `f = scale * (embedding - weighted_g @ K)` that attains it.

    Arrays over nu's points have shape [B, G, n], or [B, Z] after `scatter_blocks`.
    """

    # f at nu's points, and an upper bound on f^2 there. The member's mean of f is at least the threshold.
    values: Float[Array, "B *points"]
    square_bounds: Float[Array, "B *points"]
    # Whether |f| <= 1 is proved. It is false if the norm of the member's embedding is below the threshold.
    is_valid: Bool[Array, " B"]
    exposure: BatchScalars
    # The derivative of log(exposure) with respect to log(threshold^2).
    elasticity: BatchScalars
    scale: BatchScalars
    weighted_g: Float[Array, "B *points"]

    def scatter_blocks(self, blocks: BlockPartition) -> "Exposures":
        return self._replace(
            values=blocks.scatter(self.values),
            square_bounds=blocks.scatter(self.square_bounds),
            weighted_g=blocks.scatter(self.weighted_g),
        )

    def build_witnesses(self, kernel: Kernel, batches: tuple[Measure, ...], centers: Points) -> Witnesses:
        """Return the witnesses as functions, after `scatter_blocks`. `centers` are nu's points."""
        return Witnesses(
            kernel=kernel, batches=batches, scale=self.scale, centers=centers, weighted_g=self.weighted_g
        )


@jit_highest_precision
def compute_exposures(
    factorization: Factorization, embeddings: MeanEmbeddings, threshold: Float[Array, "*B"]
) -> Exposures:
    """Minimize |f|_nu^2 subject to |f| <= 1 and rho(f) >= `threshold`, for each rho in `embeddings`."""
    support = factorization.support
    coordinates = factorization.project_to_eigenbasis(embeddings.values)
    squared_norm_error = factorization.estimate_squared_norm_error(embeddings, coordinates)
    # Exceed the threshold by more than the rounding error of the mean.
    target_mean = (
        threshold * (1 + 1e-7)
        + 4 * squared_norm_error / threshold
        + 2 * support.weight_error * embeddings.mean_feature_norm
    )
    spectrum = factorization.compute_spectrum(embeddings, coordinates, squared_norm_error)
    ridge = find_ridge_for_mean(*spectrum, target_mean)
    weighted_g = factorization.sqrt_weights * factorization.compute_minimizer(coordinates, ridge)
    f = compute_residuals(support, embeddings, weighted_g)
    is_valid = (f.mean > 0) & (threshold * f.norm <= f.mean)
    scale = jnp.where(is_valid, safe_divide(threshold, f.mean), 0)[:, None, None]
    # The factor 1.5 leaves a margin for `Complexity.verify`, which sums in a different order.
    square_bounds = (scale * (jnp.abs(f.values) + 1.5 * f.value_errors)) ** 2
    mean_square = (square_bounds * factorization.sqrt_weights**2).sum((1, 2)) + 1e-100
    exposure = jnp.where(is_valid, mean_square, jnp.inf)
    elasticity = 1 + ridge * factorization.eps**2 / exposure
    return Exposures(
        values=scale * f.values,
        square_bounds=square_bounds,
        is_valid=is_valid,
        exposure=exposure,
        elasticity=elasticity,
        scale=scale[:, 0, 0],
        weighted_g=weighted_g,
    )


def _solve_minimax_multiplicative(
    squares: Float[Array, "J C"], initial_weights: Float[Array, " J"]
) -> Float[Array, " J"]:
    """Minimize a soft maximum of `mixture @ squares` by multiplicative weights.

    The exact solution of the linear program would have large values between the C probe points.
    """

    def update_mixture(mixture: Array, exponent: Array) -> tuple[Array, None]:
        mean_squares = mixture @ squares + 1e-300
        gradient = squares @ jax.nn.softmax(exponent * jnp.log(mean_squares))
        mixture *= (safe_divide(gradient, mixture @ gradient) + 1e-3) ** (-1 / exponent)
        return mixture / mixture.sum(), None

    initial_mixture = initial_weights / initial_weights.sum()
    mixture, _ = jax.lax.scan(update_mixture, initial_mixture, jnp.geomspace(2, 20, _MINIMAX_ITERATIONS))
    return jnp.where(jnp.isfinite(mixture).all(), mixture, initial_mixture)


@jit_highest_precision
def optimize_witness_mixture(
    witnesses: Witnesses, is_valid: Bool[Array, " J"], domain: Region, probes: Points, support: SupportGram
) -> tuple[Float[Array, " J"], Float[Array, ""]]:
    """Return a mixture q fitted on `probes`, and an upper bound on sum_j q_j f_j(z)^2 over `domain`.

    The proof is in docs/methods.md#the-certificate.
    """
    kernel = witnesses.kernel
    roundoff = 4 * support.relative_error
    mixture = _solve_minimax_multiplicative(
        witnesses.compute_values(probes) ** 2, is_valid.astype(probes.dtype)
    )
    sqrt_mixture = jnp.sqrt(mixture)
    error_scale = jnp.sqrt(mixture @ witnesses.compute_error_scales() ** 2)
    # The norm of the linear map from k(z, .) to the vector of sqrt(q_j) f_j(z).
    weighted_gram = sqrt_mixture[:, None] * witnesses.compute_gram() * sqrt_mixture
    operator_norm = jnp.sqrt(jnp.linalg.eigvalsh(weighted_gram).max() + roundoff * error_scale**2)

    def bound_cell(cell: Cell, point: Array) -> tuple[Array, Array]:
        value = jnp.linalg.norm(sqrt_mixture * witnesses.compute_values(point[None])[:, 0])
        error = roundoff * error_scale * jnp.sqrt(kernel.diagonal(point[None])[0])
        local_bound = value + error + operator_norm * bound_feature_distance(kernel, cell, point, roundoff)
        return jnp.fmin(local_bound, operator_norm * jnp.sqrt(kernel.peak(cell))), value

    point_count = sum(len(flatten_batch_points(batch)) for batch in witnesses.batches)
    cell_cost = 2 * witnesses.weighted_g.size + 40 * point_count
    lengthscale = estimate_region_scale(domain, kernel, probes.dtype)
    supremum = bound_supremum(bound_cell, domain, lengthscale, cell_cost, 1e-2)
    return mixture, supremum.upper**2 * (1 + 1e-9) + 1e-100
