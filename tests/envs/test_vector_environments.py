"""`collect` and `score` in vector environments."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from numpy.testing import assert_allclose, assert_array_equal

import pkjax as pk


class Countdown(gymnasium.Env):
    """Counts from a random start down to 0, where it terminates. The reward is the action."""

    observation_space = gymnasium.spaces.Dict(
        {"count": gymnasium.spaces.Discrete(7), "half": gymnasium.spaces.Box(0, 3, (1,))}
    )
    action_space = gymnasium.spaces.Discrete(2)

    def _observe(self):
        return {"count": self._count, "half": np.float32([self._count / 2])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._count = int(self.np_random.integers(1, 7))
        return self._observe(), {}

    def step(self, action):
        self._count -= 1
        return self._observe(), float(action), self._count == 0, False, {}


def make_countdown():
    return gymnasium.wrappers.TimeLimit(Countdown(), 4)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [lambda env: env, DictInfoToList])
def test_collect_records_true_transitions_in_every_autoreset_mode(mode, wrap):
    env = wrap(SyncVectorEnv([make_countdown] * 7, autoreset_mode=mode))
    log = pk.envs.collect(lambda rows: rows[:, 0] % 2, env, episodes=300)
    assert_array_equal(log.next_observations, log.observations - [1, 0.5])
    assert_array_equal(log.terminated, log.next_observations[:, 0] == 0)
    assert_array_equal(log.rewards, log.observations[:, 0] % 2)
    starts = log.observations[log.steps == 0, 0]
    assert_array_equal(np.bincount(log.episodes), np.minimum(starts, 4))
    # Short episodes are not favored.
    assert len(starts) == 300 and abs(starts.mean() - 3.5) < 0.3
    returns = pk.envs.score(lambda rows: rows[:, 0] % 2, env, episodes=300)
    assert_array_equal(returns, np.bincount(log.episodes, log.rewards))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "mode", ["sync", "vector_entry_point", pytest.param("async", marks=pytest.mark.long)]
)
def test_score_reads_time_limit_of_vector_environment(mode):
    if mode == "async":
        env = AsyncVectorEnv([functools.partial(gymnasium.make, "CartPole-v1")] * 2, context="spawn")
    else:
        env = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode=mode)
    returns = pk.envs.score(lambda rows: 1 * (rows @ [0.1, 0.5, 5, 1] > 0), env, episodes=2)
    env.close()
    assert_allclose(returns, 500)
