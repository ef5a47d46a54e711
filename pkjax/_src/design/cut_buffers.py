"""Fixed-size buffers of worst-case distributions (cuts), one class for each kind of family."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pkjax._src.core.precision import jit_highest_precision
from pkjax._src.core.pytree import take_rows
from pkjax._src.core.rows import pad_with_copies
from pkjax._src.core.validation import AnyArray, make_numpy_rng
from pkjax._src.design.loop_control import iterate_keys
from pkjax._src.design.witnesses import Witnesses, embed_batch
from pkjax._src.kernels.base import Kernel
from pkjax._src.mdp.host_interpreter import jit_with_host_calls
from pkjax._src.mdp.planning import DeterministicOccupancies, PairBatch, compute_deterministic_occupancies
from pkjax._src.measures import Measure
from pkjax._src.search.abstract_family import (
    GradientSearch,
    SearchOptions,
    SearchResult,
)
from pkjax._src.search.batched_response import (
    EmbeddedMDP,
    Factorization,
    MDPLayout,
    MeanEmbeddings,
    SupportGram,
)
from pkjax._src.search.mdp_search import (
    MAX_ITERATIONS,
    Population,
    get_start_count,
    init_population,
    mutate_population,
    run_best_response_ascent,
)
from pkjax._src.search.policy_search import PolicySearch
from pkjax._src.search.upper_bounds import (
    Multipliers,
    bound_point_responses,
    compute_mdp_upper_bound,
    compute_multiplier_bounds,
)

_MAX_BUFFER_MEMBERS = 2048
# The limit on the points of all members of a `GradientCutBuffer` together.
_MAX_BUFFER_POINTS = 2**15
# The limit on multiply-adds per matrix product when a design is evaluated against an MDP's buffer.
_MAX_BUFFER_FLOPS = 1e9
# The number of ascents if one factorization takes more than a second.
_REDUCED_START_COUNT = 96
# The iterations of each ascent unless `thorough` is set.
_ASCENT_ITERATIONS_PER_ROUND = 5
_VALIDATION_EPISODE_COUNT = 2**14

MemberValues = Float[np.ndarray, " B"]
_Indices = Int[np.ndarray, " k"]
_Occupancies = Float[np.ndarray, "S A B"]

_jit_bound_response = jit_highest_precision(Factorization.bound_response)
_jit_embed_mdp = jit_highest_precision(EmbeddedMDP.from_layout)
_jit_compute_embeddings = jit_highest_precision(EmbeddedMDP.compute_embeddings)
_jit_mutate_population = jit_highest_precision(mutate_population)
_jit_compute_multiplier_bounds = jit_highest_precision(compute_multiplier_bounds)
_jit_bound_point_responses = jit_highest_precision(bound_point_responses)
_jit_compute_mdp_upper_bound = jit_highest_precision(compute_mdp_upper_bound)
_jit_build_member_batch = jit_highest_precision(lambda search, params: search.build_member_batch(params))
_jit_compute_upper_bound = jit_highest_precision(lambda search, *args: search.compute_upper_bound(*args)[0])


def _bound_responses(
    factorization: Factorization, embeddings: MeanEmbeddings
) -> tuple[MemberValues, MemberValues]:
    """Return lower and upper bounds on each member's response, on the host."""
    lower, upper = _jit_bound_response(factorization, embeddings)
    return np.asarray(lower), np.asarray(upper)


def _select_unique_rows(
    old_rows: Float[AnyArray, "B z"], new_rows: Float[AnyArray, "C z"], new_values: np.ndarray, decimals: int
) -> _Indices:
    """Return the indices of `new_rows` that duplicate no other row, in descending order of `new_values`.

    Rows are compared by a fixed linear hash, rounded to `decimals`. Of equal new rows, the best is kept.
    """
    order = np.argsort(-new_values)
    projection = np.cos(np.arange(old_rows.shape[1]) ** 2)
    old_hashes, new_hashes = (np.einsum("bz,z", rows, projection) for rows in (old_rows, new_rows))
    hashes = np.append(old_hashes, new_hashes[order]).round(decimals)
    first_indices = np.unique(hashes, return_index=True)[1] - len(old_rows)
    return order[np.sort(first_indices[first_indices >= 0])]


def _select_evictions(
    responses: MemberValues,
    dual_weights: MemberValues,
    candidates: _Indices,
    candidate_values: np.ndarray,
    search_size: int,
) -> tuple[_Indices, _Indices]:
    """Return the indices of the members to evict, and the `candidates` that replace them.

    `candidates` index `candidate_values` in descending order. Members whose dual weight is at most 3% of the
    maximum are evicted first, in ascending order of `responses`. Any other member is evicted only for one of
    the first `search_size // 4` candidates.
    """
    is_active = (dual_weights > 0.03 * dual_weights.max()) & (responses > 0)
    order = np.lexsort((responses, np.where(is_active, dual_weights, 0)))[: len(candidates)]
    is_evictable = ~is_active[order] | (np.arange(len(order)) < search_size // 4)
    is_replaced = (candidate_values[candidates] > responses[order]) & is_evictable
    return order[is_replaced], candidates[is_replaced]


class CutBuffer:
    """A batch of members of one part of a family. This base class stores all members of a listed family."""

    # Whether `add_cuts` evaluates every member of the family.
    is_exhaustive = True
    # The factorization, embeddings and result of the last `compute_lower_bounds`.
    _cached_bounds: tuple[Factorization, MeanEmbeddings, MemberValues] | None = None

    def __init__(self, kernel: Kernel, support: SupportGram, batch: Measure) -> None:
        self.kernel = kernel
        self.batch = jax.device_get(batch)
        self.set_support(support)

    def set_support(self, support: SupportGram) -> None:
        """Evaluate the members' embeddings at the points of `support`."""
        self.embeddings = embed_batch(self.kernel, support, self.batch)

    def compute_lower_bounds(self, factorization: Factorization) -> MemberValues:
        """Return a lower bound on each member's response."""
        cached = self._cached_bounds
        if cached is None or cached[0] is not factorization or cached[1] is not self.embeddings:
            lower, _ = _bound_responses(factorization, self.embeddings)
            cached = self._cached_bounds = factorization, self.embeddings, lower
        return cached[2]

    def add_cuts(
        self, factorization: Factorization, dual_weights: MemberValues, key: Array, thorough: bool
    ) -> _Indices:
        """Search for worst cases under the design, insert them, and return the indices that they replaced."""
        return np.zeros(0, int)

    def compute_lower_bound(
        self, factorization: Factorization, failure_probability: float, key: Array
    ) -> float:
        """Return a lower bound on the part's response, false with at most `failure_probability`."""
        return float(self.compute_lower_bounds(factorization).max())

    def compute_upper_bound(self, factorization: Factorization, lower_bound: float) -> float:
        """Return an upper bound on the part's response. Refinement may stop near `lower_bound`."""
        _, upper = _bound_responses(factorization, self.embeddings)
        return float(upper.max())


def _select_start_count(mdp: EmbeddedMDP, support: SupportGram) -> int:
    start_count = _REDUCED_START_COUNT if support.factorization_seconds > 1 else None
    return get_start_count(mdp, SearchOptions(start_count=start_count))


@jit_highest_precision
def _init_population(
    mdp: EmbeddedMDP, factorization: Factorization, point_responses: Float[Array, " Z"], seed: Array
) -> Population:
    start_count = _select_start_count(mdp, factorization.support)
    return init_population(mdp, factorization, point_responses, seed, start_count)


@jit_highest_precision
def _run_ascent(
    mdp: EmbeddedMDP, factorization: Factorization, population: Population, max_iterations: Array
) -> tuple[Population, PairBatch]:
    """Return the improved population, and its occupancies in float64."""
    projected_mdp = mdp.project_to_eigenbasis(factorization)
    population, actions = run_best_response_ascent(
        projected_mdp, factorization.estimate_in_eigenbasis, population, max_iterations
    )
    return population, compute_deterministic_occupancies(mdp.dynamics, actions, jnp.asarray(population.steps))


def _flatten_occupancies(rho: _Occupancies) -> Float[np.ndarray, "B Z"]:
    return rho.reshape(-1, rho.shape[-1]).T


class _MDPCutBuffer(CutBuffer, abc.ABC):
    """A fixed number of occupancies of a finite MDP."""

    def __init__(self, kernel: Kernel, support: SupportGram, layout: MDPLayout) -> None:
        self.kernel = kernel
        self._layout = layout
        self.embedded_mdp = _jit_embed_mdp(layout, kernel, support)
        self._start_count = _select_start_count(self.embedded_mdp, support)
        # The optimal mixture can have about as many members as there are points.
        capacity = min(4 * layout.point_count, _MAX_BUFFER_FLOPS / support.gram.size, _MAX_BUFFER_MEMBERS)
        self._capacity = max(2 * self._start_count, int(capacity))
        self._set_occupancies(np.zeros((*self.embedded_mdp.shape, self._capacity)))

    def _set_occupancies(self, rho: _Occupancies) -> None:
        self._rho = rho
        self.embeddings = _jit_compute_embeddings(self.embedded_mdp, rho)
        self.batch = Measure._create_unchecked(
            points=self._layout.blocks.points, weights=_flatten_occupancies(rho)
        )

    def set_support(self, support: SupportGram) -> None:
        self.embedded_mdp = _jit_embed_mdp(self._layout, self.kernel, support)
        self._set_occupancies(self._rho)

    def _insert_candidates(
        self, factorization: Factorization, dual_weights: MemberValues, rho: _Occupancies, values: np.ndarray
    ) -> tuple[_Indices, _Indices]:
        """Insert the best of `rho` by `values`. Return their indices in the buffer and in `rho`."""
        responses = self.compute_lower_bounds(factorization)
        candidates = _select_unique_rows(self.batch.weights, _flatten_occupancies(rho), values, decimals=6)
        evicted, accepted = _select_evictions(
            responses, dual_weights, candidates[: self._start_count], values, self._start_count
        )
        # Copy, because a JAX array may alias the old one.
        updated_rho = self._rho.copy()
        updated_rho[..., evicted] = rho[..., accepted]
        self._set_occupancies(updated_rho)
        return evicted, accepted


class EnumeratedCutBuffer(_MDPCutBuffer):
    """An MDP with few enough deterministic policies for every search to enumerate them."""

    def __init__(
        self, kernel: Kernel, support: SupportGram, layout: MDPLayout, occupancies: DeterministicOccupancies
    ) -> None:
        super().__init__(kernel, support, layout)
        self._occupancies = occupancies

    def _bound_all_responses(self, factorization: Factorization) -> Float[np.ndarray, "2 N"]:
        """Bound every occupancy's response, in batches of the buffer's shape to reuse its compiled code."""

        def bound_batch(indices: _Indices) -> Float[np.ndarray, "2 B"]:
            rho = self._occupancies.build_tables(indices, self.embedded_mdp.shape)
            embeddings = _jit_compute_embeddings(self.embedded_mdp, rho)
            lower, upper = _bound_responses(factorization, embeddings)
            error = factorization.support.weight_error * np.asarray(embeddings.mean_feature_norm)
            return np.stack([lower, upper + error])

        count = len(self._occupancies.state_distributions)
        batches = np.arange(count + -count % self._capacity).reshape(-1, self._capacity) % count
        return np.hstack(list(map(bound_batch, batches)))[:, :count]

    def add_cuts(
        self, factorization: Factorization, dual_weights: MemberValues, key: Array, thorough: bool
    ) -> _Indices:
        values, _ = self._bound_all_responses(factorization)
        order = np.argsort(-values)
        # Include geometrically spaced ranks, because the occupancies with the largest responses are similar.
        ranks = np.unique(np.geomspace(1, len(order), 2 * self._start_count).astype(int)) - 1
        indices = np.union1d(order[ranks], order[: self._start_count])
        rho = self._occupancies.build_tables(indices, self.embedded_mdp.shape)
        evicted, _ = self._insert_candidates(factorization, dual_weights, rho, values[indices])
        return evicted

    def compute_upper_bound(self, factorization: Factorization, lower_bound: float) -> float:
        _, upper = self._bound_all_responses(factorization)
        return float(upper.max())


class BestResponseCutBuffer(_MDPCutBuffer):
    """An MDP that is searched by best-response ascent and bounded by the two-copy relaxation."""

    is_exhaustive = False
    _point_embeddings: MeanEmbeddings | None = None

    def __init__(
        self, kernel: Kernel, support: SupportGram, layout: MDPLayout, unpadded_layout: MDPLayout
    ) -> None:
        super().__init__(kernel, support, layout)
        # Work limits and saved multipliers depend on the unpadded size.
        self.unpadded_layout = unpadded_layout
        # Each member's last witness and time step, which warm-start its next ascent.
        self._rewards = np.zeros(self._rho.shape, np.float32)
        self._steps = np.zeros(self._capacity, np.int32)

    def _bound_point_masses(self, factorization: Factorization) -> Float[np.ndarray, " Z"]:
        """`bound_point_responses`, with the buffer's compiled code if all pairs fit in one batch."""
        pair_count, padded_count = self.unpadded_layout.point_count, self._layout.point_count
        if padded_count > self._capacity:
            return np.asarray(_jit_bound_point_responses(self.embedded_mdp, factorization))
        if self._point_embeddings is None:
            one_hot = np.arange(padded_count)[:, None] == np.arange(self._capacity) % pair_count
            self._point_embeddings = _jit_compute_embeddings(
                self.embedded_mdp, one_hot.astype(np.float64).reshape(self._rho.shape)
            )
        _, upper = _bound_responses(factorization, self._point_embeddings)
        return pad_with_copies(upper[:pair_count], padded_count)

    def set_support(self, support: SupportGram) -> None:
        super().set_support(support)
        self._point_embeddings = None

    def _run_ascents(
        self, factorization: Factorization, dual_weights: MemberValues, key: Array, thorough: bool
    ) -> tuple[Population, _Occupancies]:
        """Ascend from new starts, from the members of largest dual weight, and from mutations of the best."""
        mdp = self.embedded_mdp
        iterations = MAX_ITERATIONS if thorough else _ASCENT_ITERATIONS_PER_ROUND
        init_seed, *seeds = make_numpy_rng(key).integers(2**32, size=4 if thorough else 2, dtype=np.uint32)

        def ascend_from(population: Population, max_iterations: int) -> tuple[Population, _Occupancies]:
            return jax.device_get(_run_ascent(mdp, factorization, population, np.array(max_iterations)))

        population = _init_population(mdp, factorization, self._bound_point_masses(factorization), init_seed)
        results = [ascend_from(population, iterations)]
        if self._rho.any():
            indices = np.argsort(-dual_weights)[: self._start_count]
            population = Population(self._rewards[..., indices], self._steps[indices], np.zeros(len(indices)))
            # The first iteration only updates the witnesses for this design.
            results.append(ascend_from(population, iterations + 1))
        for seed in seeds:
            parents, _ = max(reversed(results), key=lambda result: result[0].values.max())
            results.append(ascend_from(_jit_mutate_population(mdp, parents, seed), iterations))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, -1), *results)

    def add_cuts(
        self, factorization: Factorization, dual_weights: MemberValues, key: Array, thorough: bool
    ) -> _Indices:
        population, rho = self._run_ascents(factorization, dual_weights, key, thorough)
        values = np.asarray(population.values)
        evicted, accepted = self._insert_candidates(factorization, dual_weights, rho, values)
        self._rewards[..., evicted] = population.rewards[..., accepted]
        self._steps[evicted] = population.steps[accepted]
        return evicted

    def compute_upper_bound(
        self, factorization: Factorization, lower_bound: float, multipliers: Multipliers | None = None
    ) -> float:
        mdp = self.embedded_mdp
        step_bounds = np.full(mdp.dynamics.horizon, np.inf)
        if multipliers is not None:
            padded_multipliers = multipliers.resize_states(*mdp.shape)
            step_bounds = np.asarray(_jit_compute_multiplier_bounds(mdp, factorization, padded_multipliers))
        point_bounds = self._bound_point_masses(factorization)
        return float(
            _jit_compute_mdp_upper_bound(
                mdp, factorization, point_bounds, np.float64(lower_bound), step_bounds
            )
        )


@jit_with_host_calls
def _maximize_response(
    search: GradientSearch,
    kernel: Kernel,
    factorization: Factorization,
    options: SearchOptions,
    key: Array,
    initial_params: Any,
) -> Any:
    return search.maximize_response(kernel, factorization, options, key, initial_params).params


@jit_with_host_calls
def _sample_params(search: GradientSearch, keys: Array) -> Any:
    return search.sample_param_batch(keys[0], len(keys))


class GradientCutBuffer(CutBuffer):
    """A fixed number of members of a family that is searched by gradient ascent, initially random."""

    is_exhaustive = False

    def __init__(self, kernel: Kernel, support: SupportGram, search: GradientSearch, key: Array) -> None:
        self._search = search
        capacity = max(6 * len(support.blocks.points), 256)
        memory_limit = (
            max(_MAX_BUFFER_POINTS // search.point_count, 64) if search.get_blocks() is None else 512
        )
        keys = jax.random.split(key, min(capacity, memory_limit, _MAX_BUFFER_MEMBERS))
        self._start_count = max(len(keys) // 16, 16)
        self._params = jax.device_get(_sample_params(search, keys))
        super().__init__(kernel, support, _jit_build_member_batch(search, self._params))

    def _replace_members(
        self, factorization: Factorization, dual_weights: MemberValues, key: Array
    ) -> _Indices:
        """Run one multi-start ascent, half of it warm-started, and insert its best results."""
        responses = self.compute_lower_bounds(factorization)
        initial_params = take_rows(self._params, np.argsort(-responses)[: self._start_count // 2])
        options = SearchOptions(start_count=self._start_count, is_warm_started=True)
        params = jax.device_get(
            _maximize_response(self._search, self.kernel, factorization, options, key, initial_params)
        )
        batch = _jit_build_member_batch(self._search, params)
        embeddings = embed_batch(self.kernel, factorization.support, batch)
        values = np.nan_to_num(_bound_responses(factorization, embeddings)[0])
        old_rows = np.reshape(self.embeddings.values, (len(responses), -1))
        new_rows = np.reshape(embeddings.values, (len(values), -1))
        candidates = _select_unique_rows(old_rows, new_rows, values, decimals=4)[: len(responses) // 4]
        evicted, accepted = _select_evictions(responses, dual_weights, candidates, values, len(values))

        def replace_rows(old_leaf: np.ndarray, new_leaf: np.ndarray) -> np.ndarray:
            leaf = np.array(old_leaf)
            leaf[evicted] = new_leaf[accepted]
            return leaf

        self._params = jax.tree.map(replace_rows, self._params, params)
        self.batch = jax.device_get(_jit_build_member_batch(self._search, self._params))
        self.set_support(factorization.support)
        return evicted

    def add_cuts(
        self, factorization: Factorization, dual_weights: MemberValues, key: Array, thorough: bool
    ) -> _Indices:
        keys = iterate_keys(key)
        search_count = 3 if thorough else 1
        return np.concatenate(
            [self._replace_members(factorization, dual_weights, next(keys)) for _ in range(search_count)]
        )

    def compute_upper_bound(self, factorization: Factorization, lower_bound: float) -> float:
        return float(
            _jit_compute_upper_bound(self._search, self.kernel, factorization, np.float64(lower_bound))
        )


@jit_with_host_calls
def _find_worst_policy(
    search: PolicySearch, kernel: Kernel, factorization: Factorization, failure_probability: Array, key: Array
) -> SearchResult:
    options = SearchOptions(failure_probability=failure_probability)
    return search.find_worst_case(kernel, factorization, options, key)


@jit_with_host_calls
def _bound_policy_mean(
    search: PolicySearch, f: Witnesses, policy: Any, failure_probability: Array, key: Array
) -> tuple[Array, Array]:
    return search.bound_policy_mean(
        f.kernel,
        lambda x: f.compute_values(x)[0],
        policy,
        _VALIDATION_EPISODE_COUNT,
        failure_probability,
        key,
    )


class PolicyCutBuffer(GradientCutBuffer):
    """Policies in a simulator. Each member is a sample of episodes, so bounds need independent episodes."""

    def __init__(self, kernel: Kernel, support: SupportGram, search: PolicySearch, key: Array) -> None:
        self._full_search = search
        self.assumed_max_diagonal = np.inf
        super().__init__(kernel, support, search._replace(is_exploratory=True), key)

    def compute_lower_bound(
        self, factorization: Factorization, failure_probability: float, key: Array
    ) -> float:
        result = _find_worst_policy(
            self._full_search, self.kernel, factorization, np.float64(failure_probability), key
        )
        return float(result.lower)

    def bound_member_mean(self, index: int, f: Witnesses, failure_probability: float, key: Array) -> float:
        """Return a lower confidence bound on the mean of the single function `f` under member `index`."""
        policy = take_rows(self._params.policy, index)
        mean, max_diagonal = _bound_policy_mean(
            self._full_search, f, policy, np.float64(failure_probability), key
        )
        self.assumed_max_diagonal = min(self.assumed_max_diagonal, float(max_diagonal))
        return float(mean)
