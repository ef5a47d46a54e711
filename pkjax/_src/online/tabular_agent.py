"""Explores and learns on finitely many states, by planning on the frequencies of the transitions."""

import array

import numpy as np
import scipy
from jaxtyping import Float

from pkjax._src.mdp.policies import TablePolicy
from pkjax._src.online.environment import RecordingEnvironment, Row

# Above this many states, every state is taken to be reachable with probability 1.
_MAX_REACH_STATES = 3000
# The search for the best probabilities of reaching the states stops after this many steps without a gain.
_MAX_STALLED_STEPS = 10
# A pair's exploration reward is this power of its squared response, which makes a soft maximum over the
# pairs.
_SOFTMAX_POWER = 2
# The values are updated by this many sweeps, at least this many steps apart.
_SWEEP_COUNT, _MIN_SWEEP_INTERVAL = 12, 4
_MAX_DISCOUNT = 0.97
# An outcome is taken to be unlogged with this probability, to the power of its pair's row count.
_UNSEEN_OUTCOME_RATE = 0.7
_MAX_TABLE_ENTRIES = 3e7


class TabularAgent:
    def __init__(self, environment: RecordingEnvironment, rng: np.random.Generator) -> None:
        assert isinstance(environment.space, int)
        self._action_count, self._horizon, self._rng = environment.space, environment.horizon, rng
        self._indices: dict[tuple[float, ...], int] = {}
        # Each row's pair, next state (or -1) and reward, and the starts' states.
        self._pairs, self._successors, self._starts = (array.array("q") for _ in range(3))
        self._rewards = array.array("d")
        self._counts = np.zeros((0, self._action_count))
        self._reach_probabilities, self._values = np.zeros(0), np.zeros(0)
        self._q_values = np.zeros((0, self._action_count))
        self._model_rows = self._sweep_rows = 0
        self._is_exploring = True
        states = (
            environment.states
            if environment.index_count is None
            else np.arange(environment.index_count)[:, None]
        )
        self._has_all_states = states is not None
        for state in () if states is None else states:
            self._find_state(state)
        self.policy: TablePolicy | None = None
        self.value, self.response = np.nan, 1.0

    def _find_state(self, observation: np.ndarray) -> int:
        # The observations of a finite MDP may be rounded to float32.
        key = tuple((observation.astype(np.float32) if self._has_all_states else observation).tolist())
        index = self._indices.setdefault(key, len(self._indices))
        if index == len(self._counts):
            self._counts = np.pad(self._counts, ((0, index + 1), (0, 0)))
        return index

    def record_row(self, row: Row) -> None:
        state, action = self._find_state(row.observation), int(row.action[0])
        self._pairs.append(state * self._action_count + action)
        self._successors.append(-1 if row.terminated else self._find_state(row.next_observation))
        self._rewards.append(row.reward)
        self._counts[state, action] += 1
        if row.step == 0:
            self._starts.append(state)

    def _fit_model(self) -> None:
        state_count = len(self._indices)
        pairs, successors = np.array(self._pairs), np.array(self._successors)
        counts = self._counts[:state_count].ravel().copy()
        is_running = successors >= 0
        entries = 1 / counts[pairs[is_running]], (pairs[is_running], successors[is_running])
        self._transitions = scipy.sparse.csr_array(entries, (len(counts), state_count))
        self._is_unlogged = counts == 0
        self._termination = np.bincount(pairs, ~is_running, len(counts)) / counts.clip(1)
        self._mean_rewards = np.bincount(pairs, self._rewards, len(counts)) / counts.clip(1)
        self._initial = np.bincount(self._starts, minlength=state_count) / max(len(self._starts), 1)
        self._model_rows = len(pairs)

    def _compute_reach_probabilities(self) -> Float[np.ndarray, " S"]:
        """Return each state's largest probability, over the policies and the steps."""
        if (state_count := len(self._initial)) > _MAX_REACH_STATES:
            return np.ones(state_count)
        transitions = self._transitions.astype(np.float32)
        reach, probabilities, stalled_count = self._initial, np.eye(state_count, dtype=np.float32), 0
        for _ in range(self._horizon - 1):
            probabilities = (transitions @ probabilities).reshape(state_count, -1, state_count).max(1)
            candidates = self._initial @ probabilities
            stalled_count = 0 if (candidates > 1.01 * reach).any() else stalled_count + 1
            reach = np.maximum(reach, candidates)
            if stalled_count == _MAX_STALLED_STEPS:
                break
        return reach

    def _compute_squared_responses(self) -> Float[np.ndarray, "S A"]:
        """With a delta kernel, a mass p on a pair of n rows has a response of about `p / sqrt(n + 1)`."""
        state_count = len(self._initial)
        reach = np.pad(self._reach_probabilities, (0, state_count - len(self._reach_probabilities)))
        return reach[:, None] ** 2 / (self._counts[:state_count] + 1)

    def _compute_exploration_rewards(self) -> Float[np.ndarray, " S*A"]:
        """Return the decrease in a soft maximum of the responses from one more row, scaled to at most 1."""
        counts = self._counts[: len(self._initial)]
        gains = self._compute_squared_responses() ** _SOFTMAX_POWER / (counts + 1) * (counts > 0)
        # An unlogged pair may lead to states that the model can't reach.
        return np.where(counts > 0, gains / (gains.max() or 1), 1).ravel()

    def _sweep_values(self) -> None:
        """Continue value iteration. Exploration goes on after an episode ends, from the starts."""
        if len(self._pairs) >= 1.01 * self._model_rows:
            self._fit_model()
        state_count = len(self._initial)
        rewards = self._compute_exploration_rewards()
        discount = min(1 - 1 / self._horizon, _MAX_DISCOUNT)
        values = np.pad(self._values, (0, state_count - len(self._values)))
        for _ in range(_SWEEP_COUNT):
            next_values = self._transitions @ values + self._termination * (self._initial @ values)
            next_values = np.where(self._is_unlogged, values.max(), next_values)
            self._q_values = (rewards + discount * next_values).reshape(state_count, -1)
            values = self._q_values.max(1)
        self._values, self._sweep_rows = values, len(self._pairs)

    def _plan_for_rewards(self, bonus_scale: float) -> tuple[Float[np.ndarray, "H S A"], float]:
        """Return the greedy table and its value. Without a bonus, an unlogged pair has the worst return."""
        state_count = len(self._initial)
        counts = self._counts[:state_count].ravel()
        rewards = self._mean_rewards + bonus_scale / (counts + 1)
        extreme = max(max(self._rewards), 0) if bonus_scale else min(min(self._rewards), 0)
        # In a stochastic system, a pair with few rows may have an outcome that is not yet logged.
        is_random = (self._transitions.data < 1 - 1e-9).any() and not bonus_scale
        unseen_probabilities = is_random * _UNSEEN_OUTCOME_RATE**counts
        step_count = self._horizon if self._horizon * len(counts) <= _MAX_TABLE_ENTRIES else 1
        table, values = (
            np.zeros((step_count, state_count, self._action_count), np.float32),
            np.zeros(state_count),
        )
        for step in reversed(range(self._horizon)):
            q_values = rewards + self._transitions @ values
            q_values += unseen_probabilities * (values.min(initial=0) + min(extreme, 0) - q_values).clip(
                max=0
            )
            q_values = np.where(self._is_unlogged, extreme * (self._horizon - step), q_values)
            q_values = q_values.reshape(state_count, -1)
            values = q_values.max(1)
            # Among equal values, the most frequent action is the most certain.
            is_best = q_values >= values[:, None] - 1e-12 * abs(values[:, None])
            table[step % step_count] = np.eye(self._action_count)[
                (is_best * (1 + self._counts[:state_count])).argmax(1)
            ]
        return table, float(self._initial @ values)

    def plan_round(self, *, is_exploring: bool, progress: float, needs_policy: bool) -> None:
        """`progress` is the fraction of the run's steps that are taken."""
        self._is_exploring = is_exploring
        if not self._pairs:
            return
        self._fit_model()
        self._reach_probabilities = self._compute_reach_probabilities()
        self.response = float(np.sqrt(self._compute_squared_responses().max()))
        if needs_policy:
            table, self.value = self._plan_for_rewards(0)
            states = np.array(list(self._indices), np.float64)
            scales = None if self._has_all_states else np.ones(states.shape[1])
            self.policy = TablePolicy(table if len(table) == self._horizon else table[0], states, scales)
            if not is_exploring:
                self._table = self._plan_for_rewards((1 - progress) * np.ptp(self._rewards) / 4 + 1e-300)[0]

    def select_action(self, step: int, observation: np.ndarray) -> Float[np.ndarray, " 1"]:
        state = self._find_state(observation)
        counts = self._counts[state]
        if counts.min() == 0:
            scores = 1.0 * (counts == 0)
        elif not self._is_exploring and state < self._table.shape[1]:
            scores = self._table[step % len(self._table), state]
        else:
            interval = _MIN_SWEEP_INTERVAL + len(self._pairs) // 4000
            if len(self._pairs) >= self._sweep_rows + interval:
                self._sweep_values()
            scores = self._q_values[state] if state < len(self._q_values) else -counts
        return self._rng.choice(np.flatnonzero(scores == scores.max()), 1).astype(np.float64)
