"""Adaptive, fixed, two-stage and probing samplers."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from pkjax._src.core.pytree import static
from pkjax._src.core.validation import as_nonempty_list, as_positive_int, check_unmasked
from pkjax._src.domains import Box
from pkjax._src.learning.adaptive_sampling import History, QueryBatch, QueryDistribution, Sampler
from pkjax._src.learning.query_design import (
    build_finite_queries,
    build_queries_from_design,
    compute_pair_weights,
    resample_systematic,
    validate_design,
)
from pkjax._src.mdp.conversion import validate_actions
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.oracle import Oracle
from pkjax._src.mdp.simulator import FiniteSimulator
from pkjax._src.measures import Measure

# Replaces log(0), so that its product with a count of 0 is 0.
_MIN_LOG_PROBABILITY = -700.0

FixedDesign = Measure | Box | Callable[[Array, int], ArrayLike] | None


class AdaptiveSampler(Sampler):
    """A sampling algorithm, eq. (13), that a plain Python function defines.

    Args:
        choose: A function `choose(key, history, left)` that returns `(steps, states, actions)`, for one query
            or a batch. `history` is the `History` so far, and `left` is the number of queries that remain.
        n: The number of queries in one run. The default is the whole budget.

    Raises:
        TypeError: If `choose` is not callable.

    Example:
        >>> def continue_walk(key, history, left):
        ...     state = history.next_states[-1] if len(history.steps) else 0
        ...     return 0, state, jax.random.randint(key, (), 0, 2)
        >>> AdaptiveSampler(continue_walk, n=20).n
        20
    """

    rule: Callable[[Array, History, int], QueryBatch] = static()

    def __init__(self, choose: Callable[[Array, History, int], QueryBatch], *, n: int | None = None) -> None:
        if not callable(choose):
            raise TypeError(f"choose must be a function choose(key, history, left); got {choose!r}")
        self._set_fields(n=None if n is None else as_positive_int(n, "n"), rule=choose)

    def choose(self, oracle: Oracle, history: History, left: int) -> QueryBatch:
        return self.rule(oracle.draw_key(), history, left)


class FixedSampler(Sampler):
    """A sampler that draws every query from one design, and cycles through the steps.

    Args:
        design: A `Measure`, a `Box` or a function `design(key, n)`, as `fitted_q` takes it. The default is
            equal weights on every pair of a finite MDP.
        steps: The steps to query. The default is every step.

    Raises:
        TypeError: If `design` is a sampler.

    Example:
        >>> FixedSampler(pk.Measure([0, 1]), steps=[0]).steps
        (0,)
    """

    design: FixedDesign
    steps: tuple[int, ...] | None = static()

    def __init__(self, design: FixedDesign = None, *, steps: ArrayLike | None = None) -> None:
        if isinstance(design, Sampler):
            raise TypeError("design must be a Measure, a Box or a function design(key, n), not a sampler")
        check_unmasked(steps, "steps")
        steps = None if steps is None else tuple(as_nonempty_list(np.atleast_1d(steps).tolist(), "steps"))
        self._set_fields(n=None, design=validate_design(design), steps=steps)

    def _cycle_steps(self, horizon: int, count: int) -> Int[np.ndarray, "count"]:
        steps = validate_actions(np.array(self.steps or range(horizon))[:, None], horizon, "steps")
        return np.resize(steps, count).astype(int)

    def _get_design(self, mdp: FiniteMDP) -> FixedDesign:
        # The default includes unreachable pairs, because a sampler does not know the transitions.
        return Measure(mdp.points) if self.design is None else self.design

    def _sample_batch(self, oracle: Oracle, count: int) -> QueryBatch:
        if isinstance(simulator := oracle.simulator, FiniteSimulator):
            queries = build_finite_queries(self._get_design(simulator.mdp), simulator.mdp, oracle, count)
        elif self.design is None:
            raise ValueError(
                f"{type(self).__name__} needs a design unless the MDP is finite, such as a Box of states"
            )
        else:
            queries = build_queries_from_design(self.design, oracle, count)
        order = oracle.make_rng().permutation(count)
        return self._cycle_steps(oracle.horizon, count), queries.states[order], queries.actions[order]

    def choose(self, oracle: Oracle, history: History, left: int) -> QueryBatch:
        return self._sample_batch(oracle, left)

    def compute_distribution(self, mdp: FiniteMDP, n: int) -> QueryDistribution | None:
        if not isinstance(design := self._get_design(mdp), Measure | Box):
            return None
        weights = compute_pair_weights(design, mdp)
        weights = weights / weights.sum()
        return QueryDistribution(weights, weights)


class TwoStageSampler(FixedSampler):
    """A sampler that draws half its queries from a design, and half at their next states.

    The second half has uniform actions. The next state of a query that ends the episode is its own state.

    Args:
        design: As for `FixedSampler`. Together with `steps`, it is the paper's lambda.
        steps: The steps that the first half queries.

    Example:
        >>> stay_or_swap = pk.FiniteMDP([[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [1, 0], 2)
        >>> TwoStageSampler(pk.Measure([[0, 1]])).compute_distribution(stay_or_swap, 100).lower
        array([0.  , 0.5 , 0.25, 0.25])
    """

    # Without this, the dataclass would generate its own constructor.
    __init__ = FixedSampler.__init__

    def choose(self, oracle: Oracle, history: History, left: int) -> QueryBatch:
        if not len(history.steps):
            return self._sample_batch(oracle, -(-left // 2))
        actions = (
            oracle.space.sample(oracle.draw_key(), left)
            if isinstance(oracle.space, Box)
            else oracle.make_rng().integers(oracle.space, size=left)
        )
        return np.minimum(history.steps[:left] + 1, oracle.horizon - 1), history.next_states[:left], actions

    def compute_distribution(self, mdp: FiniteMDP, n: int) -> QueryDistribution | None:
        if (first_stage := super().compute_distribution(mdp, n)) is None:
            return None
        step_fractions = np.bincount(self._cycle_steps(mdp.horizon, n // 2), minlength=mdp.horizon) / n
        table = first_stage.lower.reshape(mdp.shape)
        continued = np.einsum("sa,...sat->...t", table, mdp.transitions)
        terminated = (table * (1 - mdp.transitions.sum(-1)).clip(0)).sum(-1)
        next_state_weights = (step_fractions[:, None] * (continued + terminated)).sum(0)
        weights = (n - n // 2) / n * first_stage.lower + next_state_weights.repeat(mdp.shape[1]) / mdp.shape[
            1
        ]
        return QueryDistribution(weights, weights)


def _get_outcome_probabilities(mdp: FiniteMDP, queries: Int[np.ndarray, "P 3"]) -> Float[np.ndarray, "P S+1"]:
    """Return the probability of each next state, and of termination, for rows of (step, state, action)."""
    transitions = mdp.transitions[tuple(queries.T[4 - mdp.transitions.ndim :])]
    termination = 1 - transitions.sum(1)
    return np.column_stack([transitions, termination * (termination > 1e-12)])


def _compute_clipped_log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, np.exp(_MIN_LOG_PROBABILITY)))


class ProbingSampler(Sampler):
    """The adaptive sampler that `pk.theory.complexity` builds for a family of M finite MDPs.

    It probes where the members' transitions differ, and then samples the design of the likeliest member.

    Attributes:
        probe_queries: Rows of (step, state, action), shape `[P, 3]`.
        counts: How often each row is probed, shape `[P]`.
        outcome_probabilities: Each member's probabilities of the next states and of termination at the
            probes, shape `[M, P, S + 1]`.
        designs: Each member's design, shape `[M, S * A]`.
        confusion: Entry (i, j) bounds the probability of selecting member j when the true member is i.

    Example:
        >>> family = [pk.FiniteMDP(np.eye(5)[np.full((5, 1), s)], np.eye(5)[0], 2) for s in range(1, 5)]
        >>> c = pk.theory.complexity(family, kernel=pk.kernels.Delta(), n=100, key=jax.random.key(0))
        >>> c.probing.n
        100
    """

    _: dataclasses.KW_ONLY
    probe_queries: Int[np.ndarray, "P 3"]
    counts: Int[np.ndarray, "P"]
    outcome_probabilities: Float[np.ndarray, "M P S+1"]
    designs: Float[np.ndarray, "M pairs"]
    confusion: Float[np.ndarray, "M M"]

    @property
    def probes(self) -> int:
        """The total number of probes."""
        return int(self.counts.sum())

    @property
    def error_probabilities(self) -> Float[np.ndarray, "M"]:
        """For each true member, an upper bound on the probability of selecting another."""
        return self.confusion.sum(1).clip(0, 1)

    def choose(self, oracle: Oracle, history: History, left: int) -> QueryBatch:
        state_count = self.outcome_probabilities.shape[-1] - 1
        shape = state_count, self.designs.shape[1] // state_count
        if not isinstance(oracle.simulator, FiniteSimulator) or oracle.simulator.mdp.shape != shape:
            raise ValueError(
                f"this sampler needs the simulator of a FiniteMDP with its family's shape, {shape}"
            )
        if len(history.steps) < self.probes:
            return tuple(self.probe_queries.repeat(self.counts, 0).T)
        probe_indices = np.arange(len(self.counts)).repeat(self.counts)
        outcomes = np.where(history.done, state_count, history.next_states)
        log_likelihoods = _compute_clipped_log(self.outcome_probabilities[:, probe_indices, outcomes]).sum(1)
        rng = oracle.make_rng()
        pairs = rng.permutation(resample_systematic(self.designs[log_likelihoods.argmax()], left, rng))
        return np.arange(left) % oracle.horizon, *np.divmod(pairs, shape[1])

    def compute_distribution(self, mdp: FiniteMDP, n: int) -> QueryDistribution | None:
        if self.designs.shape[1] != len(mdp.points) or n < self.probes:
            return None
        is_match = (self.outcome_probabilities == _get_outcome_probabilities(mdp, self.probe_queries)).all(
            (1, 2)
        )
        if not is_match.any():
            return None
        member = is_match.argmax()
        design_fraction = 1 - self.probes / n
        probe_pairs = self.probe_queries[:, 1] * mdp.shape[1] + self.probe_queries[:, 2]
        probe_weights = np.bincount(probe_pairs, self.counts, len(mdp.points)) / n
        # The weights if the true member is selected. An error moves weight to another member's design.
        weights = probe_weights + design_fraction * self.designs[member]
        return QueryDistribution(
            weights - design_fraction * self.error_probabilities[member] * self.designs[member],
            weights + design_fraction * self.confusion[member].clip(0, 1) @ self.designs,
        )

    def __repr__(self) -> str:
        error = self.error_probabilities.max()
        return f"ProbingSampler(n={self.n}, probes={self.probes}, error_probability={error:.3g})"


def plan_probes(
    mdps: list[FiniteMDP], upper_bounds: Float[np.ndarray, "M"], designs: Float[np.ndarray, "M pairs"], n: int
) -> tuple[ProbingSampler, float]:
    """Return the probing sampler for `n` queries, and an upper bound on its response (Definition 3).

    `upper_bounds` are those of the members' responses under their own `designs`. The probability that another
    member is likelier than the true one is at most the product, over the probes, of their Bhattacharyya
    coefficients. Probes are added greedily, and the number that gives the smallest bound is kept.
    """
    step_count = max(mdp.horizon if mdp.transitions.ndim == 4 else 1 for mdp in mdps)
    queries = np.indices((step_count, *mdps[0].shape)).reshape(3, -1).T
    sqrt_probabilities = np.stack([np.sqrt(_get_outcome_probabilities(mdp, queries)) for mdp in mdps], 1)
    coefficients = (sqrt_probabilities @ sqrt_probabilities.mT * (1 + 1e-14)).clip(0, 1)
    coefficients, query_indices = np.unique(coefficients, axis=0, return_index=True)
    log_coefficients = _compute_clipped_log(coefficients)
    counts = np.zeros(len(query_indices), int)
    confusion: np.ndarray = 1 - np.eye(len(mdps))
    best_bound, best_counts, best_confusion = np.inf, counts, confusion
    while True:
        # A lower bound on the expected fraction of the queries that come from the true member's design.
        fractions = (1 - counts.sum() / n) * (1 - confusion.sum(1)).clip(0)
        bound = (
            float((upper_bounds / np.sqrt(fractions.clip(1e-300))).max()) if fractions.min() > 0 else np.inf
        )
        if bound < best_bound or not counts.any():
            best_bound, best_counts, best_confusion = bound, counts.copy(), confusion
        increment = 1 + counts.sum() // 50
        probe_count = counts.sum() + increment
        # Stop when this many probes could not improve the bound even with an error probability of 0.
        if probe_count >= n or upper_bounds.max() / np.sqrt(1 - probe_count / n) >= best_bound:
            break
        candidates = confusion * np.exp(increment * log_coefficients)
        choice = candidates.sum((1, 2)).argmin()
        counts[choice] += increment
        confusion = candidates[choice]
    probe_queries = queries[query_indices][best_counts > 0]
    sampler = ProbingSampler(
        n=n,
        probe_queries=probe_queries,
        counts=best_counts[best_counts > 0],
        outcome_probabilities=np.stack([_get_outcome_probabilities(mdp, probe_queries) for mdp in mdps]),
        designs=designs,
        confusion=best_confusion,
    )
    return sampler, best_bound * (1 + 1e-9)
