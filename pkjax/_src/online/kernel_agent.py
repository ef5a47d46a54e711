"""Explores and learns on continuous states, by fitted Q-iteration in a fitted dynamics model."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pkjax._src.core.rows import pad_with_copies
from pkjax._src.domains import Box, make_space_filling_points, select_farthest_points
from pkjax._src.dynamics.kernel_fit import fit_kernel_dynamics
from pkjax._src.dynamics.kernel_model import TREE_COUNT, KernelDynamics, SampledStep, sample_steps
from pkjax._src.dynamics.training_rows import build_training_rows, encode_action_features
from pkjax._src.kernels.gram import gram_product
from pkjax._src.kernels.stationary import Gaussian
from pkjax._src.learning.fitted_q import fitted_q
from pkjax._src.learning.q_function import GreedyPolicy
from pkjax._src.learning.query_design import sample_random_actions
from pkjax._src.logs.transitions import Transitions
from pkjax._src.online.environment import RecordingEnvironment, Row

# The number of states at which the model is queried for every action, and the most queries.
_STATE_COUNT, _MAX_QUERY_COUNT = 1024, 8192
_ROLLOUT_COUNT = 64
_MAX_CANDIDATE_COUNT = 16_384
# The fraction of those states that come from the policies' rollouts. The others cover the log.
_ON_POLICY_FRACTION = 0.6
# A longer horizon gets a stationary policy. A backup over a box costs more, so there are half as many.
_MAX_BACKUP_COUNT = 256
_DISCOUNT, _EXPLORATION_DISCOUNT = 0.99, 0.98
# The lengthscale at which coverage is measured, as a fraction of each column's range times sqrt(columns).
_COVERAGE_LENGTHSCALE = 0.04
_COVERAGE_TILE_ROWS = 2048
# The probabilities of starting a run of one random action, and the longest such run.
_EXPLORING_EPSILON, _GREEDY_EPSILON, _MAX_REPEAT_COUNT = 0.04, 0.02, 16
_FINAL_PLAN_COUNT = 2
_MIN_FIT_ROWS = 16

_States = Float[np.ndarray, "n d"]


class _Rollouts(NamedTuple):
    states: _States
    value: float


class KernelAgent:
    def __init__(self, environment: RecordingEnvironment, rng: np.random.Generator) -> None:
        self._environment, self._rng = environment, rng
        self._space = space = environment.space
        if isinstance(space, Box):
            self._action_grid = make_space_filling_points(space, min(2 * space.dim**2 + 3, 32))
        else:
            self._action_grid = np.arange(space, dtype=np.float64)[:, None]
        divisor = 2 if isinstance(space, Box) else 1
        self._state_count = min(_STATE_COUNT // divisor, max(_MAX_QUERY_COUNT // len(self._action_grid), 16))
        self._backup_count = min(environment.horizon, _MAX_BACKUP_COUNT // divisor)
        self._behavior: GreedyPolicy | None = None
        self._recent_states: list[_States] = []
        self._epsilon, self._repeat_count = 1.0, 0
        self.policy: GreedyPolicy | None = None
        self.value, self.response = np.nan, 1.0

    def record_row(self, row: Row) -> None:
        """The model is fitted to the environment's rows in each round, so only a random run ends here."""
        self._repeat_count *= not row.terminated

    def _fit_model(self) -> None:
        log = self._environment.build_log()
        # The policy is stationary, so the model is too.
        self._rows = rows = build_training_rows(log._replace(steps=None, start_mask=log.starts))
        model = fit_kernel_dynamics(rows, None, self._rng)
        self._starts = np.asarray(model.starts)
        self._model: KernelDynamics = model.combine_draws(TREE_COUNT)._replace(starts=None)
        self._visited = np.vstack([rows.observations, rows.next_observations])
        ranges = np.ptp(self._visited, axis=0)
        self._ranges = np.where(ranges > 0, ranges, 1)

    def _sample_steps(self, states: _States, actions: Float[np.ndarray, "n k"]) -> SampledStep:
        """Query the posterior mean, with each tree on its share of the rows."""
        size = -(-len(states) // TREE_COUNT) * TREE_COUNT
        queries = (
            pad_with_copies(rows, size).reshape(TREE_COUNT, size // TREE_COUNT, -1)
            for rows in (states, actions)
        )
        uniforms = self._rng.random((TREE_COUNT, size // TREE_COUNT, self._model.uniform_count))
        result = sample_steps(
            self._model, np.arange(TREE_COUNT, dtype=np.int32)[:, None], *queries, 0.0, uniforms
        )
        result = SampledStep._make(field.reshape(size, *field.shape[2:])[: len(states)] for field in result)
        return result._replace(
            mean_rewards=result.mean_rewards.clip(self._rows.rewards.min(), self._rows.rewards.max())
        )

    def _run_policy(self, policy: GreedyPolicy, step_count: int) -> _Rollouts:
        """Run in the model. A quarter of the episodes take random actions too, and are not in the value."""
        states = pad_with_copies(self._starts[-_ROLLOUT_COUNT:], _ROLLOUT_COUNT)
        epsilons = 0.4 * (np.arange(_ROLLOUT_COUNT) % 4 == 3)
        returns, is_running, visited = np.zeros(_ROLLOUT_COUNT), np.ones(_ROLLOUT_COUNT, bool), []
        for step in range(step_count):
            actions = np.asarray(policy.act(step, states), np.float64).reshape(_ROLLOUT_COUNT, -1)
            is_random = self._rng.random(_ROLLOUT_COUNT) < epsilons
            actions = np.where(
                is_random[:, None], sample_random_actions(self._space, self._rng, _ROLLOUT_COUNT), actions
            )
            result = self._sample_steps(states, actions)
            visited.append(states[is_running & result.is_supported])
            returns += is_running * result.mean_rewards
            is_running &= ~result.terminated
            if not is_running.any():
                break
            states = np.where(is_running[:, None], result.next_states, states)
        return _Rollouts(np.vstack(visited), float(returns[epsilons == 0].mean()))

    def _select_states(self, rollout_states: list[_States]) -> _States:
        """Spread the states over the rollouts, and then over the log. Noise makes them distinct."""

        def select_candidates(candidates: _States, count: int) -> _States:
            candidates = candidates[self._rng.permutation(len(candidates))[:_MAX_CANDIDATE_COUNT]]
            return (
                candidates[select_farthest_points(candidates / self._ranges, count)]
                if len(candidates)
                else candidates
            )

        on_policy = select_candidates(
            np.vstack([self._visited[:0], *rollout_states]), int(_ON_POLICY_FRACTION * self._state_count)
        )
        states = np.vstack([on_policy, select_candidates(self._visited, self._state_count - len(on_policy))])
        states = pad_with_copies(states, self._state_count)
        noise = 1e-3 * self._ranges * self._rng.standard_normal(states.shape) * ~self._model.is_integer
        return states + noise

    def _compute_squared_responses(self, states: _States, actions: np.ndarray) -> Float[np.ndarray, " n"]:
        """Return about the squared response to a point mass, `1 / (1 + the rows near it)`."""
        space = self._space
        action_scales = (
            np.maximum(space.high - space.low, 1e-300) / 2 if isinstance(space, Box) else np.full(space, 0.5)
        )
        scales = np.append(_COVERAGE_LENGTHSCALE * len(self._ranges) ** 0.5 * self._ranges, action_scales)
        queries, logged = (
            np.c_[x - self._visited[0], encode_action_features(a, space)] / scales
            for x, a in ((states, actions), (self._rows.observations, self._rows.actions))
        )
        counts = np.zeros(len(queries))
        for start in range(0, len(logged), _COVERAGE_TILE_ROWS):
            tile = logged[start : start + _COVERAGE_TILE_ROWS].astype(np.float32)
            weights = (np.arange(_COVERAGE_TILE_ROWS) < len(tile)).astype(np.float32)
            counts += gram_product(
                Gaussian(), queries.astype(np.float32), pad_with_copies(tile, _COVERAGE_TILE_ROWS), weights
            )
        return 1 / (1 + counts)

    def _plan_policy(self, rollout_states: list[_States], *, is_exploring: bool) -> GreedyPolicy:
        states = np.repeat(self._select_states(rollout_states), len(self._action_grid), 0)
        actions = np.tile(self._action_grid, (self._state_count, 1))
        result = self._sample_steps(states, actions)
        # The response is that of the state reached, with the action repeated, so it rewards leaving the log.
        squared_responses = self._compute_squared_responses(np.asarray(result.next_states), actions)
        self.response = float(np.sqrt(squared_responses[~result.terminated].max(initial=0)))
        rewards = squared_responses if is_exploring else result.mean_rewards
        log = Transitions(
            states, actions, rewards, result.next_states, result.terminated, action_space=self._space
        )
        discount = _EXPLORATION_DISCOUNT if is_exploring else _DISCOUNT
        learned = fitted_q(log, horizon=self._backup_count, discount=discount)
        is_stationary = is_exploring or self._backup_count < self._environment.horizon
        policy = learned.stationary_policy if is_stationary else learned.policy
        assert isinstance(policy, GreedyPolicy)
        return policy

    def _improve_policy(self, plan_count: int) -> None:
        """Plan around the rollouts of the best policy and of new ones, and keep the best in the model."""
        horizon = self._environment.horizon
        states, self.value = (
            ([], -np.inf)
            if self.policy is None
            else ([(rollouts := self._run_policy(self.policy, horizon)).states], rollouts.value)
        )
        for _ in range(plan_count):
            candidate = self._plan_policy([*states, *self._recent_states], is_exploring=False)
            rollouts = self._run_policy(candidate, horizon)
            self._recent_states = [rollouts.states]
            # In a tie the current policy stays, because the model has been fitted to its real episodes.
            if rollouts.value > self.value:
                self.policy, self.value, states = candidate, rollouts.value, [*states[-1:], rollouts.states]

    def plan_round(self, *, is_exploring: bool, progress: float, needs_policy: bool) -> None:
        """`progress` is the fraction of the run's steps that are taken."""
        if len(self._environment.rows) < _MIN_FIT_ROWS and not (needs_policy and progress == 1):
            return
        self._fit_model()
        if needs_policy and (not is_exploring or progress == 1):
            self._improve_policy(_FINAL_PLAN_COUNT if progress == 1 or self.policy is None else 1)
            self._behavior, self._epsilon = self.policy, _GREEDY_EPSILON * (progress < 0.8)
        else:
            self._behavior, self._epsilon = self._plan_policy([], is_exploring=True), _EXPLORING_EPSILON

    def select_action(self, step: int, observation: np.ndarray) -> Float[np.ndarray, " k"]:
        if self._repeat_count <= 0 and self._rng.random() < self._epsilon:
            # Repeating an action moves further than independent ones, and short runs are the most common.
            self._repeat_count = int(_MAX_REPEAT_COUNT ** self._rng.random())
            self._random_action = sample_random_actions(self._space, self._rng, 1)[0]
        if self._repeat_count > 0 or self._behavior is None:
            self._repeat_count -= 1
            return self._random_action
        return np.ravel(self._behavior.act(step, observation.astype(np.float64)[None]))
