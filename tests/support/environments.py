"""Data sets recorded from Gymnasium environments."""

import gymnasium
import minari
import numpy as np

import pkjax as pk


def record_random_dataset(env_id, dataset_id, episode_count, time_limit):
    """Record uniformly random actions. Return the Minari data set and its expected columns."""
    env = minari.DataCollector(gymnasium.make(env_id, max_episode_steps=time_limit))
    rows = []
    env.action_space.seed(0)
    for episode in range(episode_count):
        observation, _ = env.reset(seed=episode)
        for step in range(time_limit):
            action = env.action_space.sample()
            next_observation, reward, terminated, truncated, _ = env.step(action)
            rows.append((observation, action, reward, next_observation, terminated, truncated, step, episode))
            observation = next_observation
            if terminated:
                break
    column_names = (
        "observations",
        "actions",
        "rewards",
        "next_observations",
        "terminals",
        "timeouts",
        "steps",
        "episodes",
    )
    columns = dict(zip(column_names, map(np.array, zip(*rows, strict=True)), strict=True))
    return env.create_dataset(dataset_id), columns


class OpaqueMDP(gymnasium.Env):
    """A `FiniteMDP` behind `reset` and `step`. It counts its steps, and can't be copied."""

    def __init__(self, mdp):
        self.observation_space, self.action_space = map(gymnasium.spaces.Discrete, mdp.shape)
        self._cdfs, self._initial_cdf = np.cumsum(mdp.transitions, 2), np.cumsum(mdp.initial)
        self.step_count = 0

    def __reduce_ex__(self, protocol):
        raise TypeError("OpaqueMDP can't be copied")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state = int(self._initial_cdf.searchsorted(self.np_random.random()))
        return self._state, {}

    def step(self, action):
        self.step_count += 1
        successor = int(self._cdfs[self._state, action].searchsorted(self.np_random.random()))
        terminated = successor == self.observation_space.n
        self._state = self._state if terminated else successor
        return self._state, 0.0, terminated, False, {}


class Corridor(gymnasium.Env):
    """A noisy walk on [0, 1] from 0, with Dict observations and a Box of actions."""

    observation_space = gymnasium.spaces.Dict({"position": gymnasium.spaces.Box(0, 1, ())})
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._position = 0.0
        return {"position": np.float32(0)}, {}

    def step(self, action):
        self._position = min(max(self._position + 0.1 * action[0] + self.np_random.normal(0, 0.01), 0), 1)
        return {"position": np.float32(self._position)}, 0.0, False, False, {}


def make_lock_mdp(state_count, horizon):
    """Return a chain in which one of three actions advances with probability 0.9, and the others restart."""
    transitions = np.zeros((state_count, 3, state_count))
    transitions[:, :, 0] = 1
    for state in range(state_count):
        transitions[state, state % 3, 0] = 0.1
        transitions[state, state % 3, min(state + 1, state_count - 1)] = 0.9
    return pk.FiniteMDP(transitions, np.eye(state_count)[0], horizon)


class FaultInjector(gymnasium.Wrapper):
    """Records each step. After `fault_step` steps, `method` raises `fault`, or applies it to its result."""

    def __init__(self, env, fault=None, fault_step=0, method="step"):
        super().__init__(env)
        self._fault, self._fault_step, self._method = fault, fault_step, method
        self.rows, self.call_count = [], 0

    def _apply_fault(self, method, result):
        if self._fault is None or method != self._method or len(self.rows) < self._fault_step:
            return result
        if isinstance(self._fault, BaseException):
            raise self._fault
        return self._fault(*result)

    def reset(self, **options):
        self._observation, info = self._apply_fault("reset", self.env.reset(**options))
        return self._observation, info

    def step(self, action):
        self.call_count += 1
        result = self._apply_fault("step", self.env.step(action))
        self.rows.append((self._observation, action, result[1], result[0], result[2]))
        self._observation = result[0]
        return result
