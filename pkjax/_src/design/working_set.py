"""The cutting-plane working set: the worst-case distributions found so far."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pkjax._src.core.precision import jit_highest_precision
from pkjax._src.core.rows import pad_with_copies, pad_with_zeros
from pkjax._src.design.cut_buffers import (
    BestResponseCutBuffer,
    CutBuffer,
    EnumeratedCutBuffer,
    GradientCutBuffer,
    PolicyCutBuffer,
)
from pkjax._src.design.design_spaces import DesignSpace, DesignWeights
from pkjax._src.design.dual_optimization import fits_multiplier_limit
from pkjax._src.design.loop_control import iterate_keys
from pkjax._src.design.witnesses import Exposures, compute_exposures, flatten_batch_points
from pkjax._src.domains import Region
from pkjax._src.kernels.base import Points
from pkjax._src.mdp.planning import MAX_PADDED_PAIRS, enumerate_occupancies
from pkjax._src.search.abstract_family import FamilySearch, GradientSearch
from pkjax._src.search.batched_response import Factorization, MDPLayout, MeanEmbeddings, SupportGram
from pkjax._src.search.families import MemberSearch
from pkjax._src.search.policy_search import PolicySearch
from pkjax._src.search.search_problem import SearchProblem, pad_search_problem
from pkjax._src.search.upper_bounds import Multipliers

_PROBE_COUNT = 4096
_MIN_ROUNDS, _MAX_ROUNDS = 13, 48
_DEFAULT_GRADIENT_ROUNDS = 26
# The limit on multiply-adds per matrix product when all deterministic policies are evaluated.
_MAX_ENUMERATION_FLOPS = 5e10

_jit_build_support = jit_highest_precision(SearchProblem.build_support)
_jit_factorize = jit_highest_precision(SupportGram.factorize)


@jit_highest_precision
def _sample_probe_points(domain: Region, member_points: Points, key: Array) -> Points:
    domain_key, member_key = jax.random.split(key)
    member_probes = domain.project(jax.random.permutation(member_key, member_points)[: _PROBE_COUNT // 2])
    domain_probes = domain.sample_start_points(domain_key, _PROBE_COUNT - len(member_probes))
    return jnp.vstack([member_probes, domain_probes])


class WorkingSet:
    """One `CutBuffer` for each part of a family, and the points of the current design.

    `domain` is None if the design's points are fixed. A bound that is estimated from episodes is false with
    at most `failure_probability`. `space` is the set of designs, by default that of generative access.

    `support` and the members are padded to bucket sizes. Weights are indexed by the unpadded points of
    `blocks`, whose `scatter` removes the padding from an array in the layout of `support`.
    """

    def __init__(
        self,
        problem: SearchProblem,
        eps: float,
        key: Array,
        domain: Region | None = None,
        failure_probability: float = 0,
        space: DesignSpace | None = None,
    ) -> None:
        self.space = space or DesignSpace()
        self.kernel = problem.kernel
        self.eps = eps
        self.domain = domain
        self.failure_probability = failure_probability
        is_padded = domain is None and len(problem.nu.points) <= MAX_PADDED_PAIRS
        self._problem = pad_search_problem(problem) if is_padded else problem
        self._unpadded_blocks = problem.nu
        self._build_support(np.asarray(problem.nu.points))

        self.buffers = list(map(self._make_buffer, self._problem.parts, problem.parts, iterate_keys(key)))
        self.is_exhaustive = all(buffer.is_exhaustive for buffer in self.buffers)
        self.policy_buffers = [buffer for buffer in self.buffers if isinstance(buffer, PolicyCutBuffer)]
        # The MDPs that are too large to enumerate, and those of them that are small enough for multipliers.
        self.best_response_buffers = [
            buffer for buffer in self.buffers if isinstance(buffer, BestResponseCutBuffer)
        ]
        self.multiplier_buffers = [
            buffer for buffer in self.best_response_buffers if fits_multiplier_limit(buffer.unpadded_layout)
        ]
        self._concatenate_buffers()

        # False for the padding copies of listed members.
        self.is_original = np.concatenate(
            [
                np.arange(len(batch.weights))
                < len((part.members if isinstance(part, MemberSearch) else batch).weights)
                for part, batch in zip(problem.parts, self.batches, strict=True)
            ]
        )
        # The dual variables of the minimax problem: a mixture of members, not always normalized.
        self.dual_weights = self.is_original.astype(np.float64)

    def _build_support(self, points: Float[np.ndarray, "Z d"]) -> None:
        nu = self._problem.nu
        self.blocks = nu._replace(points=points, inverse_indices=nu.inverse_indices[: len(points)])
        padded_blocks = nu._replace(points=pad_with_copies(points, len(nu.points)))
        self.support = _jit_build_support(self._problem._replace(nu=padded_blocks))
        self._cached_factorization: tuple[DesignWeights, Factorization] | None = None

    def _make_buffer(self, part: FamilySearch, unpadded_part: FamilySearch, key: Array) -> CutBuffer:
        """Select the buffer class for a search, which cannot name it because `search` is a lower layer."""
        if isinstance(part, PolicySearch):
            return PolicyCutBuffer(self.kernel, self.support, part, key)
        if isinstance(part, GradientSearch):
            return GradientCutBuffer(self.kernel, self.support, part, key)
        if isinstance(part, MemberSearch):
            return CutBuffer(self.kernel, self.support, part.members)
        assert isinstance(part, MDPLayout) and isinstance(unpadded_part, MDPLayout)
        occupancies = enumerate_occupancies(unpadded_part.dynamics, part.steps)
        block_count, block_size = self._unpadded_blocks.indices.shape
        gram_size = block_count * block_size**2
        if occupancies is None or len(occupancies.state_distributions) * gram_size > _MAX_ENUMERATION_FLOPS:
            return BestResponseCutBuffer(self.kernel, self.support, part, unpadded_part)
        return EnumeratedCutBuffer(self.kernel, self.support, part, occupancies)

    def _concatenate_buffers(self) -> None:
        self.batches = tuple(buffer.batch for buffer in self.buffers)
        embeddings = [buffer.embeddings for buffer in self.buffers]
        self.embeddings: MeanEmbeddings = jax.device_put(
            jax.tree.map(lambda *leaves: np.concatenate(leaves), *embeddings)
        )
        # No response exceeds the largest norm of an embedding.
        max_norm = float(np.sqrt(np.asarray(self.embeddings.squared_norm).max().clip(0)))
        self.max_threshold = max_norm * (1 - 1e-5)

    def split_by_buffer(self, values: np.ndarray) -> Iterator[tuple[CutBuffer, np.ndarray]]:
        """Pair each buffer with a view of its members' entries of `values`."""
        offsets = np.cumsum([len(batch.weights) for batch in self.batches])[:-1]
        return zip(self.buffers, np.split(values, offsets), strict=True)

    def set_points(self, points: Float[np.ndarray, "Z d"]) -> None:
        """Replace the design's points, and evaluate the members' embeddings there."""
        self._build_support(points)
        for buffer in self.buffers:
            buffer.set_support(self.support)
        self._concatenate_buffers()

    def sample_probes(self, key: Array) -> Points:
        """Sample points of the domain, up to half of them by projecting the members' points."""
        member_points = np.vstack([flatten_batch_points(batch) for batch in self.batches])
        return _sample_probe_points(self.domain, member_points, key)

    def factorize(self, weights: DesignWeights) -> Factorization:
        """Factorize the design with these `weights` at the current `eps`. The last result is cached."""
        eps = np.float64(self.eps)
        if self._cached_factorization is None or not np.array_equal(weights, self._cached_factorization[0]):
            padded_weights = pad_with_zeros(
                self.space.compute_point_weights(weights), len(self._problem.nu.points)
            )
            self._cached_factorization = weights, _jit_factorize(self.support, padded_weights, eps)
        return self._cached_factorization[1]._replace(eps=eps)

    def compute_exposures(self, factorization: Factorization, threshold: float) -> Exposures:
        """Return the members' exposures under the design at `threshold`."""
        return compute_exposures(factorization, self.embeddings, np.float64(threshold))

    def compute_max_response(self, factorization: Factorization) -> float:
        """Return the largest response under the design of any member in the working set."""
        return float(np.max([buffer.compute_lower_bounds(factorization).max() for buffer in self.buffers]))

    def add_cuts(self, factorization: Factorization, key: Array, *, thorough: bool = False) -> float:
        """Add worst cases under the design, and return the updated `compute_max_response`."""
        self.dual_weights = self.dual_weights.copy()
        initial_weight = self.dual_weights.mean()
        keys = iterate_keys(key)
        for buffer, dual_weights in self.split_by_buffer(self.dual_weights):
            replaced = buffer.add_cuts(factorization, dual_weights, next(keys), thorough)
            dual_weights[replaced] = initial_weight
        self._concatenate_buffers()
        return self.compute_max_response(factorization)

    def compute_lower_bound(self, factorization: Factorization, key: Array) -> float:
        """Return a lower bound on the whole family's response under the design."""
        failure_probability = self.failure_probability / max(len(self.policy_buffers), 1)
        keys = iterate_keys(key)
        return max(
            buffer.compute_lower_bound(factorization, failure_probability, next(keys))
            for buffer in self.buffers
        )

    def compute_upper_bound(
        self, factorization: Factorization, lower_bound: float, multipliers: Sequence[Multipliers] = ()
    ) -> float:
        """Return a proved upper bound on the whole family's response under the design.

        `multipliers` is empty, or has one entry for each of `multiplier_buffers`.
        """
        tuned = dict(zip(self.multiplier_buffers, multipliers, strict=False))
        untuned = [buffer for buffer in self.buffers if buffer not in tuned]
        return max(
            [buffer.compute_upper_bound(factorization, lower_bound, tuned[buffer]) for buffer in tuned]
            + [buffer.compute_upper_bound(factorization, lower_bound) for buffer in untuned]
        )

    @property
    def default_rounds(self) -> int:
        """The rounds that take about two minutes on two cores, estimated from sizes for reproducibility."""
        if any(isinstance(buffer, GradientCutBuffer) for buffer in self.buffers):
            return _DEFAULT_GRADIENT_ROUNDS
        planning_size = sum(
            buffer.embedded_mdp.dynamics.horizon * buffer.unpadded_layout.point_count
            for buffer in self.best_response_buffers
        )
        factorization_seconds = self.support._replace(blocks=self._unpadded_blocks).factorization_seconds
        round_seconds = 14 * factorization_seconds + planning_size / 6e4 + 1e-9
        max_rounds = _MAX_ROUNDS * (5 if self.is_exhaustive else 1)
        return int(np.clip(120 / round_seconds, _MIN_ROUNDS, max_rounds))
