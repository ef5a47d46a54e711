"""Build and verify the mixture of witnesses that proves the lower bound on Delta."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from pkjax._src.core.precision import jit_highest_precision
from pkjax._src.core.pytree import Pytree
from pkjax._src.core.rows import pad_with_copies, pad_with_zeros
from pkjax._src.core.validation import AnyArray
from pkjax._src.design.cut_buffers import MemberValues, PolicyCutBuffer
from pkjax._src.design.design_spaces import DesignSpace
from pkjax._src.design.loop_control import iterate_keys
from pkjax._src.design.witnesses import (
    Exposures,
    Witnesses,
    embed_batch,
    evaluate_witnesses,
    flatten_batch_points,
    optimize_witness_mixture,
    select_members,
)
from pkjax._src.design.working_set import WorkingSet
from pkjax._src.measures import Measure
from pkjax._src.search.batched_response import Factorization, SupportGram, compute_residuals
from pkjax._src.search.families import FamilyPart, as_builtin_family
from pkjax._src.search.upper_bounds import Multipliers

# Verification may sum in a different order from the search.
VERIFICATION_RTOL = 1e-6
# A linear program with this many matrix entries takes a few seconds.
_MAX_LP_ENTRIES = 700_000
# Limits for each part on a continuous domain, at which the witnesses' Gram matrix takes about a second.
_MAX_WITNESS_COUNT, _MAX_WITNESS_POINTS = 1536, 2**13
_MAX_NEWTON_STEPS = 4
# The number of witnesses that are verified together.
_MAX_CHUNK_SIZE = 256


class Certificate(Pytree):
    """The proof of a `Complexity`'s bounds.

    The witnesses f_j have RKHS norm at most 1 and Pi-norm at least v = `seminorm_lower_bound`, and
    `sum_j mixture[j] * f_j(z)**2` is at most e^2 = `max_mean_square` at every point z of the domain. Under
    any nu, some f_j therefore has `|f_j|_nu <= e`, so `Delta(eps) >= v * min(1, eps / e)` for every eps.
    With episodic access, e^2 bounds only that sum's mean over the rows of any policy, which is sufficient.

    Attributes:
        witnesses: On a finite domain, the witnesses' values, shape [J, Z]. Otherwise a function from points
            [n, d] to values [J, n].
        mixture: A probability distribution over the witnesses, shape [J].
        seminorm_lower_bound: A lower bound on every witness's Pi-norm.
        max_mean_square: An upper bound over the designs on the witnesses' mean square under `mixture`.
        multipliers: The multipliers that prove the upper bound, one for each MDP that needed them.
        family: The family's parts, if `Complexity.verify` supports them.
        functions: On a finite domain, the witnesses as functions, for `Complexity.verify`.
    """

    _: dataclasses.KW_ONLY
    witnesses: Float[AnyArray, "J Z"] | Witnesses
    mixture: Float[np.ndarray, " J"]
    seminorm_lower_bound: float
    max_mean_square: float
    multipliers: tuple[Multipliers, ...] = ()
    family: tuple[FamilyPart, ...] | None = None
    functions: Witnesses | None = None

    def compute_lower_bound(self, eps: float | Float[np.ndarray, " E"]) -> np.float64:
        """Return the lower bound on Delta(eps) that the witnesses prove, with the shape of `eps`."""
        return self.seminorm_lower_bound * np.minimum(1, eps / np.sqrt(self.max_mean_square))


class VerificationError(ValueError):
    """Raised by `Complexity.verify` if the certificate does not prove the result's bounds.

    Example:
        >>> arms, key = pk.families.Points([0, 1, 2, 3]), jax.random.key(0)
        >>> c = pk.complexity(arms, kernel=pk.kernels.Delta(), eps=0.1, key=key)
        >>> c.verify(pk.kernels.Gaussian())
        Traceback (most recent call last):
        pkjax._src.design.minimax_certificate.VerificationError: the certificate fails: ...
    """


class _CertificateCandidate(NamedTuple):
    certificate: Certificate
    exposures: Exposures
    # Indexed by all members of the working set, including those of weight 0.
    mixture: MemberValues


def _solve_minimax_lp(
    space: DesignSpace, squares: Float[AnyArray, "B Z"], initial_mixture: MemberValues
) -> MemberValues:
    """Minimize the largest mean of `mixture @ squares` under any design, or return `initial_mixture`."""
    point_count = squares.shape[1]
    indices = np.argsort(-initial_mixture)[: max(_MAX_LP_ENTRIES // point_count, 64)]
    # The initial mixture is an additional row, which represents the omitted ones.
    rows = np.vstack([squares[indices], initial_mixture @ squares])
    if (solution := space.solve_mixture_lp(rows)) is None:
        return initial_mixture
    mixture = solution[-1].clip(0) * initial_mixture
    mixture[indices] += solution[:-1].clip(0)
    return min(mixture / mixture.sum(), initial_mixture, key=lambda q: space.bound_max_mean(q @ squares))


def _build_witnesses(working_set: WorkingSet, exposures: Exposures) -> Witnesses:
    return exposures.build_witnesses(working_set.kernel, working_set.batches, working_set.blocks.points)


def _assemble_certificate(
    working_set: WorkingSet,
    exposures: Exposures,
    mixture: MemberValues,
    threshold: float,
    max_mean_square: float,
) -> Certificate:
    is_used = mixture > 0
    functions = _build_witnesses(working_set, exposures).select_subset(is_used)
    is_finite_domain = working_set.domain is None
    return Certificate(
        witnesses=exposures.values[is_used] if is_finite_domain else functions,
        mixture=mixture[is_used],
        seminorm_lower_bound=np.float64(threshold),
        max_mean_square=np.float64(max_mean_square),
        functions=functions if is_finite_domain else None,
    )


def _get_max_witness_count(batch: Measure) -> int:
    points_per_member = len(flatten_batch_points(batch)) // len(batch.weights)
    return min(_MAX_WITNESS_COUNT, max(_MAX_WITNESS_POINTS // max(points_per_member, 1), 1))


def _build_candidate(
    working_set: WorkingSet, exposures: Exposures, threshold: float, key: Array
) -> _CertificateCandidate:
    """Mix the valid witnesses so as to minimize their largest mean square on the domain."""
    is_valid = np.asarray(exposures.is_valid)
    mixture = np.zeros(len(is_valid))
    if working_set.domain is None:
        is_valid = is_valid & working_set.is_original
        squares = exposures.square_bounds[is_valid]
        initial_weights = (working_set.dual_weights / exposures.exposure)[is_valid]
        space = working_set.space
        mixture[is_valid] = _solve_minimax_lp(
            space, squares + 1e-100, initial_weights / initial_weights.sum()
        )
        max_mean_square = (space.bound_max_mean(mixture[is_valid] @ squares) + 1e-100) * (1 + 1e-9)
    else:
        # Select a fixed number from each buffer, so that all thresholds share one compilation.
        is_selected = np.concatenate(
            [
                np.argsort(np.argsort(-scores)) < _get_max_witness_count(buffer.batch)
                for buffer, scores in working_set.split_by_buffer(
                    is_valid * (working_set.dual_weights + 1e-300)
                )
            ]
        )
        witnesses = _build_witnesses(working_set, exposures).select_subset(is_selected)
        probes = working_set.sample_probes(key)
        mixture[is_selected], max_mean_square = jax.device_get(
            optimize_witness_mixture(
                witnesses, is_valid[is_selected], working_set.domain, probes, working_set.support
            )
        )
    certificate = _assemble_certificate(
        working_set, exposures, mixture, threshold * (1 - 1e-12), max_mean_square
    )
    return _CertificateCandidate(certificate, exposures, mixture)


def _validate_with_rollouts(
    working_set: WorkingSet, candidate: _CertificateCandidate, key: Array
) -> list[_CertificateCandidate]:
    """Return candidates at thresholds that new episodes confirm. The witnesses are independent of those."""
    exposures = candidate.exposures
    witnesses = _build_witnesses(working_set, exposures)
    means = np.where(candidate.mixture > 0, float(candidate.certificate.seminorm_lower_bound), 0)
    indices = np.arange(len(means))
    policy_members = [
        (buffer, local_index, index)
        for buffer, buffer_indices in working_set.split_by_buffer(indices)
        for local_index, index in enumerate(buffer_indices)
        if isinstance(buffer, PolicyCutBuffer) and means[index] > 0
    ]
    keys = iterate_keys(key)
    probe_key = next(keys)
    for buffer, local_index, index in policy_members:
        witness = witnesses.select_subset(indices == index)
        failure_probability = working_set.failure_probability / len(policy_members)
        means[index] = buffer.bound_member_mean(local_index, witness, failure_probability, next(keys))

    def rescale_candidate(threshold: float) -> _CertificateCandidate:
        is_valid = means >= threshold
        shrinkage = is_valid * threshold / np.maximum(means, threshold)
        rescaled = exposures._replace(
            is_valid=is_valid,  # type: ignore[arg-type]
            scale=exposures.scale * shrinkage,
            values=exposures.values * shrinkage[:, None],
            square_bounds=exposures.square_bounds * shrinkage[:, None] ** 2,
        )
        return _build_candidate(working_set, rescaled, threshold, probe_key)

    if not means.any():
        return []
    return list(map(rescale_candidate, np.unique(np.quantile(means[means > 0], [0, 0.2, 0.5]))))


def build_certificate(
    working_set: WorkingSet, factorization: Factorization, threshold: float, key: Array
) -> Certificate:
    """Return the best certificate from the working set's witnesses under the design, near `threshold`."""
    eps = float(factorization.eps)
    probe_key, rollout_key = itertools.islice(iterate_keys(key), 2)
    candidates = []
    for _ in range(_MAX_NEWTON_STEPS):
        exposures = jax.device_get(working_set.compute_exposures(factorization, threshold))
        exposures = exposures.scatter_blocks(working_set.blocks)
        is_valid = exposures.is_valid
        if not is_valid.any():
            break
        candidates.append(candidate := _build_candidate(working_set, exposures, threshold, probe_key))
        # The bound is largest where `max_mean_square` is eps^2, so take a Newton step in log(threshold).
        residual = 2 * np.log(eps) - np.log(candidate.certificate.max_mean_square)
        if working_set.domain is None:
            step = residual / (2 * candidate.mixture[is_valid] @ exposures.elasticity[is_valid])
        else:
            # The elasticity is unknown between the design's points, so assume that it is 2.
            step = residual / 4
        if abs(residual) < 1e-3 or (step > 0 and threshold >= working_set.max_threshold):
            break
        next_threshold = threshold * np.exp(np.clip(step, -1, 1))
        if residual > 1 and step < 1e-2:
            # Witnesses that vanish on the whole domain stall Newton's method. Restart from the response.
            response = working_set.compute_max_response(factorization) * (1 - 1e-4)
            next_threshold = response if threshold < response else next_threshold
        threshold = min(next_threshold, working_set.max_threshold)

    def compute_bound(candidate: _CertificateCandidate) -> float:
        return candidate.certificate.compute_lower_bound(eps)

    if candidates and working_set.policy_buffers:
        candidates = _validate_with_rollouts(working_set, max(candidates, key=compute_bound), rollout_key)
    if candidates:
        return max(candidates, key=compute_bound).certificate
    # No witness is valid, so certify the trivial bound 0.
    mixture = np.eye(1, len(exposures.scale))[0]
    return _assemble_certificate(working_set, exposures, mixture, threshold=0, max_mean_square=1)


def is_verifiable(parts: tuple[FamilyPart, ...]) -> bool:
    return all(as_builtin_family(part)._is_polytope for part in parts)


def verify_condition(condition: ArrayLike, message: str) -> None:
    if not np.all(condition):
        raise VerificationError(f"the certificate fails: {message}")


def verify_probabilities(weights: Float[np.ndarray, " n"], name: str) -> None:
    verify_condition(
        (weights >= 0) & (abs(weights.sum() - 1) < 1e-9), f"the {name} is not a probability distribution"
    )


@jit_highest_precision
def _compute_norms_and_values(witnesses: Witnesses, support: SupportGram) -> tuple[Array, Array, Array]:
    """Return bounds on the norms of one batch of witnesses, their values on `support`, and those errors."""
    embeddings = embed_batch(witnesses.kernel, support, *witnesses.batches)
    residuals = compute_residuals(support, embeddings, support.blocks.gather(witnesses.weighted_g))
    scale = witnesses.scale[:, None]
    values, errors = map(support.blocks.scatter, (residuals.values, residuals.value_errors))
    return abs(witnesses.scale) * residuals.norm, scale * values, abs(scale) * errors


def _compute_family_norms(witnesses: Witnesses, part: FamilyPart) -> Float[np.ndarray, " J"]:
    """Maximize each witness's mean over `part` by planning or enumeration, independently of the search."""
    return as_builtin_family(part)._compute_max_means(
        lambda points: np.asarray(evaluate_witnesses(witnesses, points))
    )


def _split_witnesses(witnesses: Witnesses, working_set: WorkingSet) -> Iterator[tuple[Witnesses, int]]:
    """Yield chunks with the padded shapes of `working_set`, each with its number of unpadded witnesses."""
    point_count = len(working_set.support.blocks.points)
    chunk_size = min(_MAX_CHUNK_SIZE, point_count, max(len(batch.weights) for batch in working_set.batches))
    centers = pad_with_copies(witnesses.centers, point_count)
    weighted_g = pad_with_zeros(witnesses.weighted_g, point_count, 1)
    offset = 0
    for batch in witnesses.batches:
        member_count = len(batch.weights)
        for start in range(0, member_count, chunk_size):
            indices = np.arange(start, start + chunk_size).clip(max=member_count - 1)
            chunk = witnesses._replace(
                batches=(select_members(batch, indices),),
                scale=witnesses.scale[offset + indices],
                centers=centers,
                weighted_g=weighted_g[offset + indices],
            )
            yield chunk, min(chunk_size, member_count - start)
        offset += member_count


def verify_lower_bound(
    certificate: Certificate, witnesses: Witnesses, parts: tuple[FamilyPart, ...], working_set: WorkingSet
) -> None:
    """Recompute the norms, values, Pi-norms and mean square of `witnesses`, and check `certificate`."""
    verify_probabilities(certificate.mixture, "mixture")
    point_count = len(working_set.blocks.points)
    results = []
    for chunk, count in _split_witnesses(witnesses, working_set):
        norms, values, errors = jax.device_get(_compute_norms_and_values(chunk, working_set.support))
        seminorms = np.max([_compute_family_norms(chunk, part) for part in parts], 0)
        results.append(
            (norms[:count], values[:count, :point_count], errors[:count, :point_count], seminorms[:count])
        )
    norms, values, errors, seminorms = map(np.concatenate, zip(*results, strict=True))
    verify_condition(norms <= 1 + VERIFICATION_RTOL, "a witness has norm above 1")
    verify_condition(
        abs(values - certificate.witnesses) <= 2 * errors + 1e-300,
        "the witnesses' stored values differ from the recomputed ones",
    )
    verify_condition(
        seminorms.min() >= certificate.seminorm_lower_bound * (1 - VERIFICATION_RTOL),
        f"a witness has a mean of only {seminorms.min():.6g}, below seminorm_lower_bound",
    )
    max_mean_square = working_set.space.bound_max_mean(certificate.mixture @ (abs(values) + errors) ** 2)
    verify_condition(
        max_mean_square <= certificate.max_mean_square * (1 + VERIFICATION_RTOL),
        f"the mixture's exposure is {max_mean_square:.6g}, above max_mean_square",
    )
