"""Detection of hidden state and host randomness in simulators, and flattening of their states."""

import functools
import os
import random
from collections import OrderedDict

import jax
import numpy as np
import pytest

import pkjax as pk
from pkjax._src.mdp.oracle import Oracle

pytestmark = pytest.mark.no_xla_optimizations


class StatefulWalk:
    """A stateful environment on a line."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def reset(self, key):
        self.position = self.rng.uniform(-1, 1)
        return self.position

    def ignore_state(self, key, h, state, action):
        self.position += action
        return self.position, 0.0, False

    def discard_state(self, key, h, state, action):
        self.unused = float(state)
        self.position += action + 0.1 * self.rng.normal()
        return self.position, 0.0, False

    def read_context(self, key, h, state, action):
        return 0.0, self.position * action, True

    def use_state(self, key, h, state, action):
        self.position = float(state) + action + self.rng.normal()
        return self.position, 0.0, False


@pytest.mark.parametrize("method_name", ["ignore_state", "discard_state", "read_context"])
def test_step_with_hidden_state_is_rejected(method_name):
    for call in (lambda simulator: pk.envs.score(lambda x: 1, simulator, episodes=2), pk.families.Policies):
        env = StatefulWalk()
        with pytest.raises(ValueError, match="ignores `state`"):
            call(pk.Simulator(getattr(env, method_name), env.reset, 2, 3))


def test_step_with_host_noise_is_accepted():
    env = StatefulWalk()
    noisy_bandit = pk.Simulator(lambda key, h, x, a: (1.0, a + env.rng.normal(), True), lambda key: 0.0, 2, 1)
    for simulator in pk.Simulator(env.use_state, env.reset, 2, 3), noisy_bandit:
        assert len(pk.envs.collect(lambda x: 1, simulator, episodes=2)) == 2 * simulator.horizon


@pytest.mark.parametrize("rng", [np.random.default_rng(0), np.random, random])
def test_oracle_does_not_trace_rare_host_draw(rng, key):
    simulator = pk.Simulator(
        lambda key, h, x, a: (x, 1.0 * (rng.random() < 1e-9), False), lambda key: 0.0, 1, 2
    )
    assert Oracle(simulator, key).get_traced_functions() is None


class ClassLevelGenerator:
    rng = np.random.default_rng(0)


def make_cached_draw():
    get_rng = functools.cache(np.random.default_rng)
    return lambda: get_rng().random()


HOST_DRAWS = {
    "default_rng": lambda: np.random.default_rng().random(),
    "RandomState": lambda: np.random.RandomState().random(),
    "Random": lambda: random.Random().random(),
    "SystemRandom": random.SystemRandom().random,
    "urandom": lambda: 1 + os.urandom(1)[0],
    "class attribute": lambda: ClassLevelGenerator.rng.random(),
    "stored at the first call": make_cached_draw(),
}


def make_keyed_simulator(draw):
    def step(key, h, x, action):
        return x + jax.random.normal(key), 1.0 * (draw() < 1e-9), False

    return pk.Simulator(step, lambda key: 0.0, 1, 2)


@pytest.mark.parametrize("draw", HOST_DRAWS.values(), ids=HOST_DRAWS)
def test_oracle_does_not_trace_rare_host_draw_combined_with_key(draw, key):
    assert Oracle(make_keyed_simulator(draw), key).get_traced_functions() is None


def test_oracle_traces_generator_with_fixed_seed(key):
    original_functions = os.urandom, random.Random.seed
    simulator = make_keyed_simulator(lambda: np.random.default_rng(0).random() + random.Random(0).random())
    assert Oracle(simulator, key).get_traced_functions() is not None
    assert (os.urandom, random.Random.seed) == original_functions


@pytest.mark.parametrize("convert", [lambda x: x, float], ids=["traced", "untraced"])
def test_ordered_dict_state_is_flattened_in_sorted_key_order(convert):
    def step(key, h, state, action):
        velocity, position = map(convert, state.values())
        return {"position": position + velocity, "velocity": velocity}, 0.0, False

    simulator = pk.Simulator(step, lambda key: OrderedDict(velocity=1.0, position=5.0), 1, 3)
    assert pk.envs.collect(lambda x: 0, simulator, episodes=1).observations.tolist() == [
        [5, 1],
        [6, 1],
        [7, 1],
    ]
