"""`envs.finite` checks an environment against its transition table."""

import gymnasium
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from numpy.testing import assert_array_equal

import pkjax as pk

pytestmark = pytest.mark.no_xla_optimizations


class PenalizedLake(FrozenLakeEnv):
    def step(self, action):
        state, reward, *flags = super().step(action)
        return state, 5 * reward, *flags


class BiasedLake(FrozenLakeEnv):
    def step(self, action):
        _, self.s, reward, terminated = self.P[self.s][action][0]
        return self.s, reward, terminated, False, {}


@pytest.mark.parametrize(
    "env, message",
    [
        (gymnasium.wrappers.TransformReward(FrozenLakeEnv(), lambda r: -r), "wrapped in TransformReward"),
        (PenalizedLake(), "reward 5.*probability 0"),
        (BiasedLake(), "table's probabilities"),
    ],
)
def test_finite_rejects_environment_that_differs_from_table(env, message):
    with pytest.raises(ValueError, match=message):
        pk.envs.finite(env, 10)


def test_finite_accepts_consistent_subclass_and_preserves_its_state():
    env = type("Lake", (FrozenLakeEnv,), {})()
    env.reset(seed=0)
    env.s = 9
    assert_array_equal(pk.envs.finite(env, 10).transitions, pk.envs.finite("FrozenLake-v1", 10).transitions)
    assert env.s == 9
