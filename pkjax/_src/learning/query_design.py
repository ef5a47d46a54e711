"""Build simulator queries from a design or by exploration, and aggregate their results."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, Int

from pkjax._src.core.dataframes import check_column_names, check_column_order
from pkjax._src.core.progress import make_progress_bar
from pkjax._src.core.rows import find_row_indices, find_unique_rows, get_bucket_size, pad_with_copies
from pkjax._src.core.validation import AnyArray, as_key, as_points, as_positive_int, check_concrete
from pkjax._src.domains import Box, make_space_filling_points, select_farthest_points
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.lengthscales import compute_std_lengthscale
from pkjax._src.learning.adaptive_sampling import Sampler
from pkjax._src.learning.confidence_sets import RewardSamples
from pkjax._src.learning.default_kernels import build_default_kernel, is_index_encoding
from pkjax._src.learning.q_function import GreedyPolicy
from pkjax._src.mdp.conversion import ActionSpace, get_action_dim, get_mapping_names, validate_actions
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.oracle import Oracle
from pkjax._src.mdp.simulator import FiniteSimulator, Simulator
from pkjax._src.measures import Measure, as_probability, make_uniform_weights, merge_duplicate_points

_MAX_SAMPLES = 10_000_000
# The number of start states over which a policy's value is averaged.
_INITIAL_STATE_COUNT = 1000
# Simulator queries per design point, for random exploration and for the rollouts of a pilot policy.
_EXPLORATION_QUERY_RATIO = 8
_ROLLOUT_QUERY_RATIO = 2
_EXPLORATION_ROUNDS = 24
# The fractions of the design's states on which successive pilot policies are learned.
_PILOT_STATE_FRACTIONS = 1 / 4, 1 / 3, 1 / 2
# The fraction of the states that come from the pilots' rollouts. The others cover the reachable set.
_ON_POLICY_FRACTION = 3 / 4

_States = Float[np.ndarray, "n D"]
_Actions = Float[np.ndarray, "n k"]


class Queries(NamedTuple):
    """Weighted state-action pairs at which to query a simulator."""

    states: _States
    actions: _Actions
    weights: Float[np.ndarray, " n"]
    # The fit is padded to at least this many rows.
    capacity: int = 0

    @staticmethod
    def from_pairs(states: _States, actions: _Actions) -> "Queries":
        return Queries(states, actions, make_uniform_weights(len(states)))

    def compute_points(self, oracle: Oracle) -> Float[np.ndarray, "n d+k"]:
        """Return the kernel's inputs: each observation followed by its action."""
        observations = oracle.observe(self.states)
        return np.hstack([observations, self.actions.astype(observations.dtype)])

    def to_measure(self) -> Measure:
        return merge_duplicate_points(Measure(np.hstack([self.states, self.actions]), self.weights))[0]


@dataclasses.dataclass(frozen=True, eq=False)
class _VisitedStates:
    states: _States
    observations: Float[np.ndarray, "n d"]
    # The number of steps from the start of the episode.
    depths: Int[np.ndarray, " n"]

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, rows: np.ndarray) -> "_VisitedStates":
        return _VisitedStates(self.states[rows], self.observations[rows], self.depths[rows])

    @staticmethod
    def concatenate(batches: list["_VisitedStates"]) -> "_VisitedStates":
        fields = zip(*(vars(batch).values() for batch in batches), strict=True)
        return _VisitedStates(*map(np.concatenate, fields))

    def select_farthest(self, count: int, first_index: int = 0) -> "_VisitedStates":
        """Select up to `count` states by farthest-point sampling of the standardized observations."""
        scales = compute_std_lengthscale(self.observations, make_uniform_weights(len(self)))
        return self[select_farthest_points(self.observations / scales, count, first_index)]


def _sample_initial_states(oracle: Oracle, count: int) -> _VisitedStates:
    states = oracle.sample_initial_states(count)
    return _VisitedStates(states, oracle.observe(states), np.zeros(count, int))


def sample_random_actions(space: ActionSpace, rng: np.random.Generator, count: int) -> _Actions:
    if not isinstance(space, Box):
        return rng.integers(space, size=(count, 1)).astype(np.float64)
    # Half of the coordinates are on the boundary, where actions change the state most.
    return space.low + (space.high - space.low) * rng.uniform(-0.5, 1.5, (count, space.dim)).clip(0, 1)


def _step_with_reset(
    oracle: Oracle, batch: _VisitedStates, actions: _Actions, reset_states: _VisitedStates
) -> _VisitedStates:
    """Advance every row by one step. A row whose episode ends is replaced by that row of `reset_states`."""
    outcome = oracle.step(batch.depths, batch.states, actions)
    batch = _VisitedStates(outcome.states, oracle.observe(outcome.states), batch.depths + 1)
    needs_reset = outcome.done | (batch.depths >= oracle.horizon)
    return _VisitedStates.concatenate([batch, reset_states])[np.arange(len(batch)) + len(batch) * needs_reset]


def _explore_reachable_states(oracle: Oracle, samples: int, count: int, progress: bool) -> _VisitedStates:
    """Cover the reachable set with up to `count` states, by random walks from the farthest visited states."""
    rng = oracle.make_rng()
    walk_length = int(np.clip(oracle.horizon // 8, 2, 32))
    batch_size = max(_EXPLORATION_QUERY_RATIO * samples // (_EXPLORATION_ROUNDS * walk_length), 16)
    visited = _sample_initial_states(oracle, max(count, batch_size)).select_farthest(count)
    max_depth = oracle.horizon - 1
    rounds = range(_EXPLORATION_ROUNDS if max_depth else 0)
    for _ in make_progress_bar("exploring", _EXPLORATION_ROUNDS, progress, rounds):
        shallow_states = visited[(visited.depths < max_depth) | (visited.depths == visited.depths.min())]
        frontier = shallow_states.select_farthest(batch_size, int(rng.integers(len(shallow_states))))
        reset_states = batch = frontier[np.arange(batch_size) % len(frontier)]
        # The duration of an action is log-uniform across walks, since short or long ones may reach further.
        mean_action_repeat = walk_length ** rng.random((batch_size, 1))
        actions = sample_random_actions(oracle.space, rng, batch_size)
        batches = [visited]
        for _ in range(walk_length):
            batch = _step_with_reset(oracle, batch, actions, reset_states)
            batches.append(batch)
            should_resample = rng.random((batch_size, 1)) * mean_action_repeat < 1
            actions = np.where(should_resample, sample_random_actions(oracle.space, rng, batch_size), actions)
        visited = _VisitedStates.concatenate(batches).select_farthest(count)
    return visited


def _collect_policy_states(oracle: Oracle, policy: GreedyPolicy, samples: int) -> _VisitedStates:
    """Return the states of epsilon-greedy rollouts, with epsilon from 0 to 0.5."""
    rng = oracle.make_rng()
    batch_size, padded_size = (
        max(_ROLLOUT_QUERY_RATIO * n // oracle.horizon, 16) for n in (samples, get_bucket_size(samples))
    )
    batches = [_sample_initial_states(oracle, batch_size)]
    epsilon = np.linspace(0, 0.5, batch_size)[:, None]
    for step in range(oracle.horizon - 1):
        batch = dataclasses.replace(batches[-1], depths=np.full(batch_size, step))
        observations = pad_with_copies(batch.observations, padded_size)
        greedy_actions = policy.act(step, observations)[:batch_size].reshape(batch_size, -1)
        is_random = rng.random((batch_size, 1)) < epsilon
        actions = np.where(is_random, sample_random_actions(oracle.space, rng, batch_size), greedy_actions)
        batches.append(_step_with_reset(oracle, batch, actions, batches[0]))
    return _VisitedStates.concatenate(batches)


def resample_systematic(
    weights: Float[AnyArray, " n"], count: int, rng: np.random.Generator
) -> Int[np.ndarray, " count"]:
    """Return `count` sorted indices. Each occurs its expected number of times, randomly rounded."""
    order = rng.permutation(np.flatnonzero(weights))
    cumulative = weights[order].cumsum()
    positions = (np.arange(count) + rng.random()) / count * cumulative[-1]
    return np.sort(order[np.searchsorted(cumulative, positions)])


def _build_action_grid(oracle: Oracle, samples: int) -> _Actions:
    """Return the actions to query at every state."""
    if not isinstance(space := oracle.space, Box):
        if samples < space:
            raise ValueError(f"samples must be at least the number of actions, {space}; got {samples}")
        return np.arange(space, dtype=np.float64)[:, None]
    # As finely spaced as the states, but enough to fit a quadratic.
    isotropic_count = samples ** (space.dim / (space.dim + oracle.codec.state_dim + 1))
    count = min(round(max(isotropic_count, 2 * space.dim**2 + 5)), max(round(samples**0.5), 2), samples)
    return make_space_filling_points(space, count)


def _build_product_queries(states: _States, action_grid: _Actions, samples: int) -> Queries:
    """Pair every state with every action. Surplus queries repeat pairs, and all pairs have equal weight."""
    pairs = np.arange(samples) % (len(states) * len(action_grid))
    counts = np.bincount(pairs)
    state_indices, action_indices = np.divmod(pairs, len(action_grid))
    return Queries(states[state_indices], action_grid[action_indices], 1 / (len(counts) * counts[pairs]))


def _sample_design_points(
    design: Any, count: int, oracle: Oracle, integer_columns: Bool[np.ndarray, " D"] | bool = False
) -> Float[np.ndarray, "count columns"]:
    """`integer_columns` marks the state columns that are rounded if `design` is a box."""
    if isinstance(design, Measure):
        return design.points[resample_systematic(design.weights, count, oracle.make_rng())]
    if isinstance(design, Box):
        unit_points = scipy.stats.qmc.Halton(design.dim, seed=oracle.make_rng()).random(count)
        is_integer = np.append(integer_columns, np.full(design.dim, not isinstance(oracle.space, Box)))[
            : design.dim
        ]
        # Widen the integer columns, so that rounding does not halve the probability of the two endpoints.
        points = (
            design.low - 0.499 * is_integer + (design.high - design.low + 0.998 * is_integer) * unit_points
        )
        return np.where(is_integer, points.round(), points)
    points = as_points(getattr(design, "sample", design)(oracle.draw_key(), count), "the output of design")
    if len(points) != count:
        raise ValueError(f"design(key, n) must return n points; got {len(points)} for n = {count}")
    return points


def validate_design(design: Any) -> Any:
    """Return None, a probability measure, a `Sampler`, or a user's object that samples points."""
    check_concrete("design", design)
    if isinstance(design, Measure):
        return as_probability(design, "design")
    if isinstance(design, Sampler | None) or callable(getattr(design, "sample", design)):
        return design
    raise TypeError(
        "design must be a Measure, a Box of states, or a sampler design(key, n); got "
        f"{type(design).__name__}. Wrap points as pk.Measure(points)"
    )


def _make_design_width_error(column_count: int, state_dim: int, action_dim: int) -> ValueError:
    return ValueError(
        f"design must have {state_dim} column(s) for a state, or {state_dim + action_dim} for a state and "
        f"its action; got {column_count}"
    )


def build_queries_from_design(design: Any, oracle: Oracle, samples: int) -> Queries:
    """Sample `samples` queries from `design`. A design on states is combined with a grid of actions."""
    if isinstance(design, Sampler):
        return Queries.from_pairs(*design.sample_queries(oracle, samples))
    check_column_names(design, get_mapping_names(oracle.codec.example), "design")
    state_dim, action_dim = oracle.codec.state_dim, get_action_dim(oracle.space)
    action_grid = _build_action_grid(oracle, samples)
    integer_columns = oracle.find_integer_columns(action_grid) if isinstance(design, Box) else False
    points = _sample_design_points(design, samples, oracle, integer_columns).astype(np.float64)
    if points.shape[1] == state_dim:
        # The first sample only revealed the width. A prefix of it would not be stratified, so sample again.
        states = _sample_design_points(design, samples // len(action_grid), oracle, integer_columns)
        return _build_product_queries(states.astype(np.float64), action_grid, samples)
    if points.shape[1] != state_dim + action_dim:
        raise _make_design_width_error(points.shape[1], state_dim, action_dim)
    actions = validate_actions(points[:, state_dim:], oracle.space, "design's actions")
    return Queries.from_pairs(points[:, :state_dim], np.asarray(actions))


def build_queries_by_exploration(
    oracle: Oracle, samples: int, learn_policy: Callable[[Queries], GreedyPolicy] | None, progress: bool
) -> Queries:
    """Cover the reachable states, most densely along the rollouts of pilot policies from `learn_policy`."""
    action_grid = _build_action_grid(oracle, samples)
    state_count = samples // len(action_grid)
    reachable = _explore_reachable_states(oracle, samples, state_count, progress)
    rollouts: list[_VisitedStates] = []

    def select_states(count: int) -> _States:
        candidates = reachable
        if rollouts:
            on_policy = _VisitedStates.concatenate(rollouts).select_farthest(int(count * _ON_POLICY_FRACTION))
            candidates = _VisitedStates.concatenate([on_policy, reachable])
        first_indices = np.unique(find_unique_rows(candidates.observations)[1], return_index=True)[1]
        return candidates.states[np.sort(first_indices)[:count]]

    # If exploration found fewer than `state_count` states, it found all of them, and pilots would add none.
    if learn_policy is not None and len(reachable) == state_count and oracle.horizon > 1:
        for fraction in _PILOT_STATE_FRACTIONS:
            states = select_states(max(round(fraction * state_count), 1))
            queries = _build_product_queries(states, action_grid, len(states) * len(action_grid))
            # With this capacity, the pilot's bucket changes only when that of `samples` does.
            policy = learn_policy(queries._replace(capacity=int(fraction * get_bucket_size(samples))))
            rollouts.append(_collect_policy_states(oracle, policy, samples))
    return _build_product_queries(select_states(state_count), action_grid, samples)


def _match_design_to_pairs(design: Measure, mdp: FiniteMDP) -> Float[np.ndarray, " S*A"]:
    """`design` may identify states by their features or by their index, with or without an action."""
    state_count, action_count = mdp.shape
    pair_count = state_count * action_count
    index_pairs = np.column_stack(np.divmod(np.arange(pair_count), action_count))
    for table in (mdp.points, mdp.features, index_pairs, np.arange(state_count)[:, None]):
        if (rows := find_row_indices(design.points, np.asarray(table))) is not None:
            return np.repeat(np.bincount(rows, design.weights, len(table)), pair_count // len(table))
    if design.points.shape[1] - mdp.features.shape[1] not in (0, 1):
        raise _make_design_width_error(design.points.shape[1], mdp.features.shape[1], 1)
    raise ValueError(
        "design has points that are not the MDP's states or pairs; build it with mdp.measure(table)"
    )


def compute_pair_weights(design: Measure | Box | None, mdp: FiniteMDP) -> Float[np.ndarray, " S*A"]:
    """Return each pair's unnormalized weight. Without a design, the reachable pairs have equal weights."""
    check_column_order(design, [mdp], "design")
    if isinstance(design, Measure):
        return _match_design_to_pairs(design, mdp)
    if design is None:
        return np.repeat(mdp.find_reachable_states().any(0), mdp.shape[1]).astype(np.float64)
    if design.dim != mdp.features.shape[1]:
        raise ValueError(f"design must be a box of the {mdp.features.shape[1]} feature(s); got {design.dim}")
    is_inside = ((mdp.features >= design.low) & (mdp.features <= design.high)).all(1)
    if not is_inside.any():
        raise ValueError("design is a box that contains none of the MDP's states")
    return np.repeat(is_inside, mdp.shape[1]).astype(np.float64)


def build_finite_queries(design: Any, mdp: FiniteMDP, oracle: Oracle, samples: int) -> Queries:
    """Sample `samples` pairs of a finite MDP from `design`, as state and action indices."""
    if isinstance(design, Sampler):
        return build_queries_from_design(design, oracle, samples)
    if not isinstance(design, Measure | Box | None):
        design = Measure(_sample_design_points(design, samples, oracle))
    pairs = resample_systematic(compute_pair_weights(design, mdp), samples, oracle.make_rng())
    return Queries.from_pairs(
        *(column[:, None].astype(np.float64) for column in np.divmod(pairs, mdp.shape[1]))
    )


def create_oracle(
    simulator: Simulator, samples: int | None, key: Array | None, *options: Any
) -> tuple[Oracle, int]:
    """Return an oracle and the validated `samples`. `key` and `options` must be concrete."""
    check_concrete("with a simulator, key and the settings", key, options)
    if samples is None:
        raise TypeError(
            "samples is required with a simulator: the design points for each step, such as 10_000"
        )
    if (samples := as_positive_int(samples, "samples")) > _MAX_SAMPLES:
        raise ValueError(f"samples must be at most {_MAX_SAMPLES:,}; got {samples:,}")
    return Oracle(simulator, as_key(key)), samples


def build_default_mdp_kernel(mdp: FiniteMDP) -> Kernel:
    weights = make_uniform_weights(len(mdp.features))
    return build_default_kernel(mdp.features, weights, mdp.shape[1], indices=is_index_encoding(mdp.features))


def estimate_initial_value(oracle: Oracle, policy: GreedyPolicy) -> Float[Array, ""]:
    """Average the fitted value over the start states: exactly in a finite MDP, and otherwise by sampling."""
    if isinstance(simulator := oracle.simulator, FiniteSimulator):
        return (policy.value(0, simulator.mdp.features) * simulator.mdp.initial).sum()
    return policy.value(0, oracle.observe(oracle.sample_initial_states(_INITIAL_STATE_COUNT))).mean()


def get_query_pair_indices(queries: Queries, mdp: FiniteMDP) -> Int[np.ndarray, " n"]:
    """Return each query's row in `mdp.points`."""
    return (queries.states[:, 0] * mdp.shape[1] + queries.actions[:, 0]).astype(int)


def _count_pair_queries(queries: Queries, mdp: FiniteMDP) -> Int[np.ndarray, " S*A"]:
    return np.bincount(get_query_pair_indices(queries, mdp), minlength=np.prod(mdp.shape))


def aggregate_reward_samples(
    simulator: FiniteSimulator, queries: Queries, rewards: Float[np.ndarray, "H n"]
) -> RewardSamples:
    mdp = simulator.mdp
    pairs = get_query_pair_indices(queries, mdp)
    counts = _count_pair_queries(queries, mdp)
    sums = np.stack([np.bincount(pairs, step_rewards, len(counts)) for step_rewards in rewards])
    return RewardSamples(
        mdp=mdp, counts=counts, means=sums / np.maximum(counts, 1), noise=np.float64(simulator.noise)
    )


def build_empirical_design(queries: Queries, mdp: FiniteMDP) -> Measure:
    return Measure(mdp.points, _count_pair_queries(queries, mdp))
