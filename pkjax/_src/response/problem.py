"""Eq. (38) as a ridge problem: its merged inputs, right-hand side and rule for the ridge.

y is sought as y0 + u, where y0 cancels the matched part of rho. With b the unmatched embedding times sqrt(w),
u solves (K_w + ridge) u = b - ridge y0. The embedding of rho - g nu, which is also the witness, then has the
coefficients -sqrt(w) u on nu's points, and keeps its relative accuracy as the ridge tends to 0.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pkjax._src.core.precision import get_unit_roundoff
from pkjax._src.core.pytree import Pytree
from pkjax._src.core.rows import find_first_matches
from pkjax._src.core.validation import AnyArray, get_array_namespace
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.kernels.operators import BlockPartition, partition_points
from pkjax._src.kernels.tiles import RowCount
from pkjax._src.linalg.floating_point import safe_divide, sum_jointly, sum_segments
from pkjax._src.linalg.ridge_selection import find_monotone_root
from pkjax._src.linalg.subspaces import DavidsonProgress, Eigenbasis, Iterate, Vector
from pkjax._src.measures import Measure
from pkjax._src.solvers.ridge_solvers import WeightedGram

# Up to this many points in both measures, skipping the zeros between actions saves too little.
_MAX_UNGROUPED_POINTS = 4000
# A point is matched if rho / sqrt(nu) there, relative to the l1 norm of rho, is below
# max(ratio, penalty / eps). Larger values would cost the solver more digits than matching saves.
_MAX_MATCHED_RATIO, _MAX_MATCHED_PENALTY = 30, 1e-3


class ResponseInputs(NamedTuple):
    kernel: Kernel
    nu: Measure
    rho: Measure
    eps: Float[AnyArray, " E"]

    @property
    def points(self) -> Points:
        """The points of nu followed by those of rho, on which the witness is an expansion."""
        return get_array_namespace(self).vstack([self.nu.points, self.rho.points])


class GramSparsity(NamedTuple):
    """Which parts of the Gram matrix can be skipped."""

    nu_row_count: RowCount = None
    rho_row_count: RowCount = None
    # Groups between which the kernel is 0: of nu's points, and of `ResponseInputs.points`.
    nu_blocks: BlockPartition | None = None
    blocks: BlockPartition | None = None


def find_gram_sparsity(inputs: ResponseInputs, nu_row_count: int, rho_row_count: int) -> GramSparsity:
    """Find the skippable parts of the Gram matrix of concrete inputs. Rows past the counts are padding."""
    sparsity = GramSparsity(nu_row_count=np.int32(nu_row_count), rho_row_count=np.int32(rho_row_count))
    nu_size, width = inputs.nu.points.shape
    if nu_size + len(inputs.rho.points) <= _MAX_UNGROUPED_POINTS or not inputs.kernel.separating(width).any():
        return sparsity
    nu_blocks, blocks = partition_points(inputs.kernel, [inputs.nu.points, inputs.points])
    return sparsity._replace(nu_blocks=nu_blocks, blocks=blocks) if len(blocks.indices) > 2 else sparsity


class ResponseProblem(Pytree):
    """`ResponseInputs` with equal points merged, so that g can cancel `matched_weights` of rho exactly."""

    # nu's weights are on the first of each set of equal points, and rho's are the unmatched ones.
    inputs: ResponseInputs
    matched_weights: Float[Array, " n"]
    # For each point of nu, the index of the first equal point.
    canonical_indices: Int[AnyArray, " n"]
    # The relative error of the merged weights, and the weights of rho before merging.
    weight_error: Float[Array, ""]
    original_rho_weights: Float[Array, " m"]
    sparsity: GramSparsity


def merge_equal_points(inputs: ResponseInputs, sparsity: GramSparsity) -> ResponseProblem:
    """Merge equal points, and split rho into matched and unmatched parts. Concrete inputs stay in NumPy."""
    kernel, nu, rho, eps = inputs
    xp = get_array_namespace(inputs)
    nu_size = len(nu.points)
    if kernel.finite:
        # Features keep a small difference of embeddings accurate, wherever the points are.
        return ResponseProblem(
            inputs=inputs,
            matched_weights=xp.zeros_like(nu.weights),
            canonical_indices=xp.arange(nu_size),
            weight_error=xp.zeros_like(eps[0]),
            original_rho_weights=rho.weights,
            sparsity=sparsity,
        )
    nu_indices, rho_indices = find_first_matches(nu.points, nu.points, rho.points)
    nu_indices = xp.where(nu_indices < 0, xp.arange(nu_size), nu_indices)
    weights = sum_segments(nu.weights, nu_indices, nu_size)
    is_shared = rho_indices >= 0
    rho_indices = xp.maximum(rho_indices, 0)
    shared = rho.weights * is_shared
    totals, magnitudes = (sum_segments(terms, rho_indices, nu_size) for terms in (shared, abs(shared)))
    max_ratio = xp.maximum(_MAX_MATCHED_RATIO, _MAX_MATCHED_PENALTY / eps.min()) * abs(rho.weights).sum()
    matched = xp.where(abs(totals) < max_ratio * xp.sqrt(weights), totals, 0)
    # An unmatched total is redistributed over its rows of rho with one sign, so that they no longer cancel.
    fractions = (totals - matched) / xp.where(magnitudes > 0, magnitudes, 1)
    unmatched = xp.where(is_shared, fractions[rho_indices] * abs(shared), rho.weights)
    term_counts = (
        sum_segments((terms != 0).astype(eps.dtype), indices, nu_size).max()
        for terms, indices in ((nu.weights, nu_indices), (shared, rho_indices))
    )
    merged = inputs._replace(nu=nu._replace(weights=weights), rho=rho._replace(weights=unmatched))
    weight_error = 4 * (xp.maximum(*term_counts) - 1) * get_unit_roundoff(eps)
    return ResponseProblem(
        inputs=merged,
        matched_weights=matched,
        canonical_indices=nu_indices,
        weight_error=weight_error,
        original_rho_weights=rho.weights,
        sparsity=sparsity,
    )


class RightHandSide(NamedTuple):
    b: Vector
    y0: Vector
    # The unmatched embedding's squared norm, and the l1 norm of its weights times sqrt(k(z, z)).
    squared_norm: Float[Array, ""]
    l1_norm: Float[Array, ""]


class Proposal(NamedTuple):
    """Candidate solutions, which the certificate verifies independently."""

    # On nu's points, for each candidate. With the unmatched embedding added, a row is the embedding of
    # rho - g nu at some ridge. The last of several rows is a witness without that term.
    coefficients: Float[Array, "candidates n"]
    # For the first candidate: estimates of the response, and of the scale that satisfies both constraints.
    value: Float[Array, ""]
    scale: Float[Array, ""]


def propose_g(
    matrix: WeightedGram,
    rhs: RightHandSide,
    rtol: Array,
    basis: Eigenbasis,
    _: DavidsonProgress,
    eps: Float[Array, ""],
    *,
    product_error: float,
    has_alternatives: bool = False,
) -> Iterate:
    """Minimize eq. (38) over a subspace that contains `rhs.y0`. A `RidgeRule` once three arguments are bound.

    `basis` holds the Ritz pairs of `matrix` in the subspace. `product_error` is the certificate's relative
    error of a Gram product: adding its allowance to the MMD keeps the ridge where the witness can be
    certified. Where that allowance dominates the gap, the upper bound improves with a smaller ridge and the
    lower bound with a larger one. `has_alternatives` adds those candidates, and two for a ridge of 0.
    """
    roundoff = get_unit_roundoff(eps)
    sqrt_weights = matrix.sqrt_weights
    max_eigenvalue = basis.eigenvalues.max()
    min_eigenvalue = (
        8 * get_unit_roundoff(matrix.diagonal) * max_eigenvalue + jnp.finfo(eps.dtype).tiny ** 0.25
    )
    is_resolved = basis.eigenvalues > min_eigenvalue
    eigenvalues = jnp.maximum(basis.eigenvalues, min_eigenvalue)
    b, y0 = jnp.where(is_resolved, basis.project(rhs.b), 0), basis.project(rhs.y0)
    spectral_weights = (b + eigenvalues * y0) ** 2 / eigenvalues

    def solve_at_ridge(ridge: Array) -> Array:
        return (b - ridge * y0) / (eigenvalues + ridge)

    # The l1 norm of sqrt(w k(z, z)) u over |u| is nearly independent of the ridge, so it is measured once.
    probe = basis.expand(solve_at_ridge(eps**2))
    probe_l1_norm, probe_square = sum_jointly(
        jnp.abs(probe) * sqrt_weights * jnp.sqrt(matrix.diagonal), probe**2
    )
    squared_norm_ratio = safe_divide(probe_l1_norm**2, probe_square)
    # The squared distance from rho's embedding to those of all g nu in the subspace.
    squared_distance = jnp.maximum(rhs.squared_norm - b @ (b / eigenvalues), 0)
    errors = np.array([4 * roundoff, 2 * product_error, 32 * product_error], eps.dtype)
    errors = errors if has_alternatives else errors[1:2]

    def compute_squares(ridges: Array) -> tuple[Array, Array]:
        """Return the squares of the MMD's bound and of |y|, for each of `errors` at its ridge."""
        u, shifted = solve_at_ridge(ridges[:, None]), eigenvalues + ridges[:, None]
        terms = (
            spectral_weights * (ridges[:, None] / shifted) ** 2 + errors[:, None] * squared_norm_ratio * u**2
        )
        mmd_squares, y_squares = sum_jointly(terms, spectral_weights * eigenvalues / shifted**2)
        return mmd_squares + squared_distance + errors * rhs.l1_norm**2, y_squares

    def compute_imbalance(relative_ridges: Array) -> Array:
        """Return 0 at the ridge at which both constraints on the witness are active."""
        mmd_squares, y_squares = compute_squares(relative_ridges * eps**2)
        return jnp.log(relative_ridges**2 * eps**2 * y_squares / mmd_squares)

    log_limits = jnp.full(len(errors), -math.log(roundoff), eps.dtype)
    ridges = eps**2 * find_monotone_root(compute_imbalance, log_limits, (-log_limits, log_limits))
    coordinates, ridge = solve_at_ridge(ridges[:, None]), ridges[0]
    mmd_square, y_square = (squares[0] for squares in compute_squares(ridges))
    # y0 + u cancels at a large ridge, so y has its own formula.
    rows = [(b + eigenvalues * y0) / (eigenvalues + ridge), coordinates]
    if has_alternatives:
        # At a ridge of 0 the embedding of rho - g nu vanishes, and the witness is its derivative.
        y = jnp.where(is_resolved, y0 + b / eigenvalues, 0)
        rows += [y - y0, -y / eigenvalues]
    vectors = basis.expand(jnp.vstack(rows))
    residual = rhs.b - basis.multiply(coordinates[0]) - ridge * vectors[0]
    residual_square, u_square, b_square = sum_jointly(residual**2, vectors[1] ** 2, rhs.b**2)

    # The witness at nu's points, times sqrt(w), is ridge y + residual, and those two are orthogonal.
    nu_square = ridge**2 * y_square
    max_nu_square = jnp.maximum(mmd_square * eps**2, nu_square)
    rounding = (16 * roundoff + get_unit_roundoff(matrix.diagonal) / 2) ** 2 * (
        max_eigenvalue**2 * u_square + b_square + nu_square
    )
    is_finished = ~(residual_square > jnp.maximum(max_nu_square - nu_square + rtol * max_nu_square, rounding))
    value = jnp.sqrt(mmd_square) + eps * jnp.sqrt(y_square)
    scale = safe_divide(eps, jnp.sqrt(max_nu_square))
    proposal = Proposal(-sqrt_weights * vectors[1:], value, scale)
    return Iterate(
        result=proposal, coordinates=coordinates[0], residual=residual, ridge=ridge, is_finished=is_finished
    )
