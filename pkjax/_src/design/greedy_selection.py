"""Select additional queries greedily against the working set.

At the ridge eps^2, a member's squared response is within a factor of 2 of its posterior variance, and one
query changes all posterior variances by a rank-one update. Each member's ratio of squared response to
variance is taken from the previous round's design.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pkjax._src.core.precision import jit_highest_precision
from pkjax._src.core.validation import make_numpy_rng
from pkjax._src.design.design_spaces import DesignWeights
from pkjax._src.design.loop_control import iterate_keys
from pkjax._src.design.working_set import WorkingSet
from pkjax._src.kernels.operators import matmul_block_diagonal
from pkjax._src.search.batched_response import BatchScalars, Factorization, MeanEmbeddings

# With more queries than this, each step adds several at one point.
_MAX_GREEDY_STEPS = 1000
# The exponent of the soft maximum over the members' squared responses.
_SOFT_MAX_EXPONENT = 12


class _Posterior(NamedTuple):
    point_covariance: Float[Array, "G n n"]
    cross_covariance: Float[Array, "G B n"]
    member_variances: BatchScalars


def _whiten_values(factorization: Factorization, values: Float[Array, "B G n"]) -> Float[Array, "B G n"]:
    coordinates = factorization.project_to_eigenbasis(values)
    return coordinates / jnp.sqrt(factorization.eigenvalues + factorization.eps**2)


def _compute_posterior_variances(factorization: Factorization, embeddings: MeanEmbeddings) -> BatchScalars:
    explained_variances = (_whiten_values(factorization, embeddings.values) ** 2).sum((1, 2))
    return (embeddings.squared_norm - explained_variances).clip(1e-300)


@jit_highest_precision
def _compute_response_ratios(factorization: Factorization, embeddings: MeanEmbeddings) -> BatchScalars:
    squared_responses = factorization.estimate_response(embeddings).value ** 2
    return (squared_responses / _compute_posterior_variances(factorization, embeddings)).clip(1, 2)


@jit_highest_precision
def _select_greedily(
    factorization: Factorization,
    embeddings: MeanEmbeddings,
    response_ratios: BatchScalars,
    is_candidate: Bool[Array, " Z"],
    step_weights: Float[Array, " steps"],
) -> tuple[Int[Array, " steps"], BatchScalars]:
    """Return the index of the point that gets each of `step_weights`, and the final dual weights."""
    blocks, gram = factorization.support.blocks, factorization.support.gram
    whitened_gram = _whiten_values(factorization, gram.swapaxes(0, 1)).swapaxes(0, 1)
    cross_covariance = embeddings.values - matmul_block_diagonal(
        _whiten_values(factorization, embeddings.values), whitened_gram.mT
    )
    posterior = _Posterior(
        gram - whitened_gram @ whitened_gram.mT,
        cross_covariance.swapaxes(0, 1),
        _compute_posterior_variances(factorization, embeddings),
    )
    additive_mask = jnp.where(blocks.gather(is_candidate), 0, -jnp.inf)

    def compute_dual_weights(variances: BatchScalars) -> BatchScalars:
        return jax.nn.softmax(_SOFT_MAX_EXPONENT * jnp.log(response_ratios * variances))

    def select_point(i: Array, carry: tuple[_Posterior, Array]) -> tuple[_Posterior, Array]:
        (covariance, cross_covariance, variances), indices = carry
        query_variances = covariance.diagonal(0, 1, 2).clip(0) + factorization.eps**2 / step_weights[i]
        sensitivities = compute_dual_weights(variances) / variances
        gains = sensitivities @ cross_covariance**2 / query_variances + additive_mask
        block, index = jnp.divmod(gains.argmax(), gains.shape[1])
        query_std = jnp.sqrt(query_variances[block, index])
        point_update = covariance[block, index] / query_std
        member_update = cross_covariance[block, :, index] / query_std
        posterior = _Posterior(
            covariance.at[block].add(-jnp.outer(point_update, point_update)),
            cross_covariance.at[block].add(-jnp.outer(member_update, point_update)),
            (variances - member_update**2).clip(1e-300),
        )
        return posterior, indices.at[i].set(blocks.indices[block, index])

    indices = jnp.zeros(len(step_weights), blocks.indices.dtype)
    posterior, indices = jax.lax.fori_loop(0, (step_weights > 0).sum(), select_point, (posterior, indices))
    return indices, compute_dual_weights(posterior.member_variances)


def _relocate_candidates(
    working_set: WorkingSet, movable_count: int, factorizations: list[Factorization], rng: np.random.Generator
) -> None:
    """Resample the last `movable_count` points from the members with large responses under these designs."""
    (buffer,) = working_set.buffers
    scores = sum(
        (responses / responses.max(initial=1e-300)) ** _SOFT_MAX_EXPONENT
        for responses in map(buffer.compute_lower_bounds, factorizations)
    )
    point_scores = (np.asarray(scores)[:, None] * buffer.batch.weights).ravel() + 1e-100
    indices = rng.choice(len(point_scores), movable_count, replace=False, p=point_scores / point_scores.sum())
    points = np.array(working_set.blocks.points)
    points[-movable_count:] = buffer.batch.points.reshape(len(point_scores), -1)[indices]
    working_set.set_points(points)


def get_max_selection_rounds(movable_count: int) -> int:
    """Return the round limit of `select_queries`. Movable points converge more slowly than fixed ones."""
    return 8 if movable_count else 6


def select_queries(
    working_set: WorkingSet,
    weights: DesignWeights,
    query_weight: float,
    query_count: int,
    movable_count: int,
    key: Array,
    report_progress: Callable[[], object],
) -> Int[np.ndarray, " query_count"]:
    """Return the indices of `query_count` design points, each of which adds `query_weight` to `weights`.

    If `movable_count` is positive, only that many trailing points are candidates, and each round moves them
    to the points of the worst-case members.
    """
    keys, rng = iterate_keys(key), make_numpy_rng(key)
    step_counts = np.bincount(np.arange(query_count) % _MAX_GREEDY_STEPS, minlength=_MAX_GREEDY_STEPS)
    # `gather` masks the padding points.
    first_candidate = len(weights) - movable_count if movable_count else 0
    is_candidate = np.arange(len(working_set.support.blocks.points)) >= first_candidate
    base_design = augmented_design = working_set.factorize(weights)
    working_set.add_cuts(base_design, next(keys))

    def factorize_with(indices: np.ndarray) -> Factorization:
        return working_set.factorize(weights + query_weight * np.bincount(indices, minlength=len(weights)))

    selections: list[np.ndarray] = []
    max_rounds = get_max_selection_rounds(movable_count)
    for round_index in range(max_rounds):
        ratios = _compute_response_ratios(augmented_design, working_set.embeddings)
        if movable_count:
            _relocate_candidates(working_set, movable_count, [base_design, augmented_design], rng)
            base_design = working_set.factorize(weights)
            selections.clear()
        indices, dual_weights = jax.device_get(
            _select_greedily(
                base_design, working_set.embeddings, ratios, is_candidate, query_weight * step_counts
            )
        )
        selections.append(indices.repeat(step_counts))
        augmented_design = factorize_with(selections[-1])
        working_set.dual_weights = dual_weights + 1e-300
        report_progress()
        if movable_count and round_index == max_rounds - 1:
            break
        predicted_response = working_set.compute_max_response(augmented_design)
        response = working_set.add_cuts(augmented_design, next(keys))
        if round_index > 0 and response <= 1.002 * predicted_response:
            break
    return np.sort(
        min(selections[-3:], key=lambda indices: working_set.compute_max_response(factorize_with(indices)))
    )
