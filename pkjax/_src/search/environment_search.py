"""The search for the worst policy in an environment that has only `reset` and `step`.

It explores, plans in a model of the steps taken so far, and adds the episodes of each plan to the model.
The model only selects a policy: `rho` and `lower` come from two further, independent sets of episodes.
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy
from jaxtyping import Array, Float

from pkjax._src.core.precision import jit_highest_precision, run_in_float64
from pkjax._src.core.progress import make_progress_bar
from pkjax._src.core.pytree import take_rows
from pkjax._src.core.rows import pad_queries
from pkjax._src.core.validation import draw_key
from pkjax._src.domains import Box, Cell
from pkjax._src.kernels.base import Kernel
from pkjax._src.mdp.actor import Actor, TransitionBatch
from pkjax._src.mdp.environment import concatenate_batches, stack_pairs
from pkjax._src.mdp.networks import UserNetwork
from pkjax._src.mdp.policies import NetworkPolicy, TablePolicy, find_table_rows
from pkjax._src.mdp.rollouts import EpisodicEnv
from pkjax._src.measures import Measure
from pkjax._src.response.brackets import Response
from pkjax._src.response.response import compute_kernel_response
from pkjax._src.search.abstract_family import SearchOptions, SearchResult
from pkjax._src.search.cell_model import CellModel, fit_cell_model, make_action_grid
from pkjax._src.search.policy_search import Policies, PolicySample, PolicySearch
from pkjax._src.search.search_problem import SearchProblem
from pkjax._src.search.witness_batches import WitnessSolver
from pkjax._src.solvers.ridge_solvers import Spectral

_Policy = TablePolicy | NetworkPolicy

# The default budget of the search is this many episodes, within these limits on its steps.
_SEARCH_EPISODES, _MIN_SEARCH_STEPS, _MAX_SEARCH_STEPS = 500, 10_000, 50_000
# By default `lower` takes this many steps, or twice the budget if less, and this many episodes.
_HOLDOUT_STEPS, _MIN_HOLDOUT_EPISODES, _MAX_HOLDOUT_EPISODES = 20_000, 200, 4096
_MAX_RHO_EPISODES = 1024
_EXPLORATION_ROUNDS, _PLANNING_ROUNDS = 24, 5
# Exploration has larger cells, since counts near 0 would not tell the visited regions from the others.
_EXPLORATION_ROWS_PER_PAIR, _PLANNING_ROWS_PER_PAIR = 6, 2
_START_COUNT, _ASCENT_ITERATIONS = 24, 3
# A plan is scored at this many steps, on at most this many episodes.
_SCORED_STEP_COUNT, _SCORED_EPISODE_COUNT = 8, 128
_CLONING_ROWS, _CLONING_ITERATIONS = 2048, 500
_MAX_SPECTRAL_POINTS = 512
# The fractions of its capital that each strategy of `compute_betting_bound` stakes.
_BET_FRACTIONS = scipy.special.expit(np.linspace(-4, 4, 9))[:, None]


def is_environment_family(family: object) -> bool:
    return isinstance(family, Policies) and isinstance(family.env, EpisodicEnv)


def compute_betting_bound(values: Float[np.ndarray, " n"], limit: float, failure_probability: float) -> float:
    """Return a lower confidence bound, clipped at 0, on the mean of independent `values >= -limit`.

    At the true mean each strategy's capital has expectation 1, so by Markov's inequality their average
    exceeds `1 / failure_probability` with at most that probability. It decreases with the tested mean.
    """

    def compute_log_excess(mean: float) -> float:
        log_capitals = np.log1p(_BET_FRACTIONS * (values - mean) / (mean + limit)).sum(1)
        return scipy.special.logsumexp(log_capitals) + np.log(failure_probability / len(log_capitals))

    if values.mean() <= 0 or compute_log_excess(0) <= 0:
        return 0.0
    return scipy.optimize.brentq(compute_log_excess, 0, values.mean())


@run_in_float64
@jit_highest_precision
def _bound_diagonal(kernel: Kernel, points: Array) -> tuple[Array, Array]:
    """Return the kernel's bound on k(z, z), which may be infinite, and the maximum over `points`."""
    return kernel.peak(Cell.create_unbounded(points[0])), kernel.diagonal(points).max()


class EnvironmentSearchResult(NamedTuple):
    policy: _Policy
    step: int
    # Independent samples of the policy at `step`, with one point for each episode.
    rho: Measure
    holdout: Measure
    # Samples of the other plans at their steps.
    candidates: tuple[Measure, ...]
    model: CellModel
    history: Float[np.ndarray, " T"]
    step_count: int

    def bound_response(
        self, kernel: Kernel, nu: Measure, eps: Any, failure_probability: Any
    ) -> tuple[SearchResult, Response]:
        """Solve for the witness of `rho`, and bound its mean on `holdout`."""
        solver = Spectral() if len(nu.points) <= _MAX_SPECTRAL_POINTS else None
        response = compute_kernel_response(self.rho, nu, kernel, eps, solver, np.float64(1e-2), throw=False)
        peak, sampled_peak = map(float, _bound_diagonal(kernel, *pad_queries(self.holdout.points)))
        assumed_peak = np.inf if np.isfinite(peak) else sampled_peak
        values = response.witness.evaluate_float64(self.holdout.points) * (self.holdout.weights > 0)
        limit = min(peak, assumed_peak) ** 0.5 * (1 + 1e-9)
        result = SearchResult(
            lower=cast(Any, np.float64(compute_betting_bound(values, limit, failure_probability))),
            upper=cast(Any, np.float64(peak**0.5 * (1 + 1e-9))),
            worst_index=np.array(self.step),
            params=PolicySample(cast(Any, self.policy), self.rho),
            history=cast(Any, self.history),
            assumed_max_diagonal=np.float64(assumed_peak),
        )
        return result, response


def _build_step_measure(rows: TransitionBatch, step: int) -> Measure:
    """Return one point for each episode. It has weight 0 if the episode ended before `step`."""
    pairs, lengths = stack_pairs(rows)
    return Measure._create_unchecked(
        points=pairs[min(step, len(pairs) - 1)], weights=(lengths > step) / len(lengths)
    )


@jit_highest_precision
def _clone_actions(policy: NetworkPolicy, steps: Array, observations: Array, actions: Array) -> NetworkPolicy:
    """Train `policy` to take `actions`, by cross-entropy or by least squares."""
    network, params = policy.network.partition_params(policy.params)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, _CLONING_ITERATIONS))

    def compute_loss(params: Any) -> Array:
        outputs = jax.vmap(network, (None, 0, None, 0))(params, steps, policy.target_step, observations)
        if isinstance(policy.space, Box):
            return jnp.square(outputs - actions).mean()
        return optax.softmax_cross_entropy_with_integer_labels(outputs, actions[:, 0].astype(int)).mean()

    def update_params(_: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), optimizer_state

    params = jax.lax.fori_loop(0, _CLONING_ITERATIONS, update_params, (params, optimizer.init(params)))[0]
    return policy._replace(params=network.combine_params(params)[1])


class _Candidate(NamedTuple):
    policy: _Policy
    step: int
    score: float
    rows: TransitionBatch


class _Searcher:
    def __init__(
        self,
        search: PolicySearch,
        solver: WitnessSolver,
        rng: np.random.Generator,
        log: TransitionBatch | None,
    ) -> None:
        self.env = cast(EpisodicEnv, search.family.env).environment
        self.steps = search.steps
        self.solver = solver
        self.rng = rng
        self.batches = [] if log is None else [log]

    def sample_episodes(self, policy: _Policy, episode_count: int, length: int) -> TransitionBatch:
        actor = Actor(policy, self.env.actions, self.rng)
        return self.env.sample_episodes(actor, episode_count, length, self.rng)

    def collect_rows(self, policy: _Policy, length: int, step_limit: float) -> TransitionBatch:
        """Add one batch of episodes to the model's data, and more while they fit below `step_limit`."""
        env, actor = self.env, Actor(policy, self.env.actions, self.rng)
        batches: list[TransitionBatch] = []
        episode_count = 0
        while (count := int(step_limit - env.step_count) // (length * env.worker_count)) > 0 or not batches:
            count = max(count, 1) * env.worker_count
            rows = env.sample_episodes(actor, count, length, self.rng)
            batches.append(rows._replace(episodes=rows.episodes + episode_count))
            episode_count += count
        self.batches.append(concatenate_batches(batches))
        return self.batches[-1]

    def fit_model(self, rows_per_pair: int) -> CellModel:
        return fit_cell_model(concatenate_batches(self.batches), self.env.actions, self.rng, rows_per_pair)

    def make_exploration_policy(self) -> TablePolicy:
        """Return the policy that maximizes a count-based bonus, or the uniform one before any step."""
        length = self.steps[-1] + 1
        if not any((rows.steps == 0).any() for rows in self.batches):
            grid, scales = make_action_grid(self.env.actions), np.ones(self.env.feature_count)
            table = np.full((length, 1, len(grid)), 1 / len(grid))
            return TablePolicy(
                table, scales[None], scales, grid if isinstance(self.env.actions, Box) else None
            )
        model = self.fit_model(_EXPLORATION_ROWS_PER_PAIR)
        # In a count model an untried pair ends the episode, so its bonus stands for all later steps.
        bonuses = np.where(model.counts > 0, 1 / (1 + model.counts), length if model.is_exact else 1)
        noise = min(0.1, 1 / length)
        return model.make_policy(
            (1 - noise) * model.plan_total_reward(bonuses, length) + noise / bonuses.shape[1]
        )

    def plan_worst_case(self, model: CellModel, start_count: int) -> tuple[TablePolicy, int, float]:
        """Alternate planning and solving for witnesses, from point masses with large responses."""
        points = model.points
        responses = self.solver.evaluate_point_masses(points)
        # Gumbel noise samples the goals without replacement, more greedily for the first half.
        logits, noise = np.log(responses + 1e-30), self.rng.gumbel(size=len(points))
        orders = np.c_[np.argsort(-32 * logits - noise), np.argsort(-2 * logits - noise[::-1])]
        goals = np.resize(orders, start_count)
        _, rewards = self.solver.evaluate_witnesses(points, 1.0 * (goals[:, None] == np.arange(len(points))))
        rewards[0] = responses
        for _ in range(_ASCENT_ITERATIONS):
            actions, steps = model.plan_final_rewards(rewards, self.steps)
            values, rewards = self.solver.evaluate_witnesses(
                points, model.compute_final_occupancies(actions, steps)
            )
        best = values.argmax()
        remaining_steps = (steps[best] - np.arange(self.env.horizon)).clip(0)
        table = actions[remaining_steps, :, best, None] == np.arange(len(model.action_grid))
        return model.make_policy(table.astype(np.float32)), int(steps[best]), values[best]

    def score_policy(self, policy: _Policy, rows: TransitionBatch, last_step: int) -> _Candidate:
        """Select the best step. Its score is each half's mean of the other half's witness."""
        rows = take_rows(rows, rows.episodes < _SCORED_EPISODE_COUNT)
        steps = np.array([step for step in self.steps if step <= last_step])[::-1]
        steps = steps[np.unique(np.geomspace(1, len(steps), _SCORED_STEP_COUNT).round().astype(int) - 1)]

        def compute_score(step: int) -> float:
            sample = _build_step_measure(rows, step)
            halves = 2 * np.asarray(sample.weights) * (np.arange(len(sample.weights)) % 2 == [[0], [1]])
            return (
                self.solver.evaluate_witnesses(np.asarray(sample.points), halves)[1] * halves[::-1]
            ).sum() / 2

        scores = np.array(list(map(compute_score, steps)))
        return _Candidate(policy, int(steps[scores.argmax()]), scores.max(), rows)

    def clone_policy(self, network: UserNetwork, teacher: _Candidate) -> NetworkPolicy:
        env = self.env
        policy = NetworkPolicy(
            network=network,
            params=network.init(draw_key(self.rng), jnp.int32(0)),
            target_step=jnp.int32(teacher.step),
            noise=jnp.zeros(()),
            space=env.actions,
            horizon=env.horizon,
            features=env.feature_count,
        )
        indices = self.rng.choice(np.flatnonzero(teacher.rows.steps <= teacher.step), _CLONING_ROWS)
        rows = take_rows(teacher.rows, indices)
        return _clone_actions(policy, rows.steps.astype(np.int32), rows.observations, rows.actions)


def search_environment(
    problem: SearchProblem,
    weights: Any,
    eps: Any,
    options: SearchOptions,
    rng: np.random.Generator,
    progress: bool,
    log: TransitionBatch | None = None,
) -> EnvironmentSearchResult:
    """Search the one part of `problem`. The rows of `log` are added to the model's data."""
    search = cast(PolicySearch, problem.parts[0])
    family, length = search.family, search.steps[-1] + 1
    # The parent stream may be the one that seeded the episodes of the user's log.
    searcher = _Searcher(search, WitnessSolver(problem, weights, eps), rng.spawn(1)[0], log)
    env, initial_count = searcher.env, searcher.env.step_count
    round_count = options.iteration_count or _PLANNING_ROUNDS
    run_count = round_count + isinstance(family.network, UserNetwork)
    batch_steps = length * env.worker_count
    # Half of the budget is for exploration, and each run of a plan needs at least one batch of episodes.
    min_budget = 2 * run_count * batch_steps
    default_budget = int(np.clip(_SEARCH_EPISODES * length, _MIN_SEARCH_STEPS, _MAX_SEARCH_STEPS))
    budget = cast(EpisodicEnv, family.env).search_steps or max(default_budget, 2 * min_budget)
    if budget < min_budget:
        raise ValueError(f"search_steps must be at least {min_budget:,} for this horizon; got {budget:,}")

    def get_step_limits(start: float, count: int) -> np.ndarray:
        return initial_count + budget * (start + np.arange(1, count + 1) / (2 * count))

    exploration_limits = get_step_limits(0, min(_EXPLORATION_ROUNDS, budget // (2 * batch_steps)))
    run_limits = get_step_limits(0.5, run_count)
    candidates = []
    with make_progress_bar("searching", len(exploration_limits) + round_count + 1, progress) as bar:
        for step_limit in exploration_limits:
            searcher.collect_rows(searcher.make_exploration_policy(), length, step_limit)
            bar.update()
        for step_limit in run_limits[:round_count]:
            model = searcher.fit_model(_PLANNING_ROWS_PER_PAIR)
            plan, step, value = searcher.plan_worst_case(model, options.start_count or _START_COUNT)
            rows = searcher.collect_rows(plan, step + 1, step_limit)
            is_exact = model.is_exact
            candidates.append(
                _Candidate(plan, step, value, rows) if is_exact else searcher.score_policy(plan, rows, step)
            )
            bar.update()
        history = np.array([candidate.score for candidate in candidates])
        if model.is_exact:
            # The last counts include every plan's episodes, so they score the plans better than those alone.
            best = max(candidates, key=lambda candidate: _score_in_model(candidate, model, searcher.solver))
        else:
            best = candidates[history.argmax()]
        if isinstance(family.network, UserNetwork):
            clone = searcher.clone_policy(family.network, best)
            best = searcher.score_policy(clone, searcher.collect_rows(clone, length, run_limits[-1]), length)
        holdout_steps = min(_HOLDOUT_STEPS, 2 * budget)
        holdout_count = family.rollouts or int(
            np.clip(holdout_steps // (best.step + 1), _MIN_HOLDOUT_EPISODES, _MAX_HOLDOUT_EPISODES)
        )
        rho, holdout = (
            _build_step_measure(searcher.sample_episodes(best.policy, count, best.step + 1), best.step)
            for count in (min(-(-holdout_count // 2), _MAX_RHO_EPISODES), holdout_count)
        )
    samples = (
        _build_step_measure(take_rows(rows, rows.episodes < _SCORED_EPISODE_COUNT), step)
        for _, step, _, rows in candidates
    )
    return EnvironmentSearchResult(
        policy=best.policy,
        step=best.step,
        rho=Measure(rho.points, rho.weights, normalize=False),
        holdout=holdout,
        candidates=tuple(Measure(s.points, s.weights, normalize=False) for s in samples if s.weights.any()),
        model=model,
        history=np.maximum.accumulate(history),
        step_count=env.step_count - initial_count,
    )


def _score_in_model(candidate: _Candidate, model: CellModel, solver: WitnessSolver) -> float:
    """Return the response to a plan, which may be from an earlier model, in `model`."""
    policy = cast(TablePolicy, candidate.policy)
    rows = find_table_rows(policy, model.centers)
    actions = np.asarray(policy.table)[candidate.step :: -1, rows].argmax(2)[..., None]
    return solver.evaluate_witnesses(
        model.points, model.compute_final_occupancies(actions, np.array([candidate.step]))
    )[0][0]
