"""`envs.simulator` reproduces a Gymnasium or gymnax environment, or rejects it."""

import random

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from numpy.testing import assert_allclose

import pkjax as pk

pytestmark = pytest.mark.no_xla_optimizations
CLASSIC_CONTROL_IDS = "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1", "Pendulum-v1"
STATE = np.array([0.0, 0.0, 0.05, 0.0])


@pytest.mark.parametrize("env_id", CLASSIC_CONTROL_IDS)
def test_classic_control_simulator_reproduces_transitions_in_any_order(env_id, key):
    env = gymnasium.make(env_id)
    simulator = pk.envs.simulator(env)
    history = []
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(150):
        state = np.array(env.unwrapped.state)
        action = env.action_space.sample()
        history.append((state, action, *env.step(action)[:3]))
        # A query must not modify the state of `env`.
        simulator.step(key, 0, simulator.initial(key), action)
        assert_allclose(simulator.observe(env.unwrapped.state), history[-1][2], atol=1e-6)
        if history[-1][4]:
            env.reset()
    for state, action, observation, reward, terminated in sorted(history, key=lambda row: -row[4]):
        next_state, *outcome = simulator.step(key, 0, state, action)
        assert_allclose(
            [*simulator.observe(next_state), *outcome], [*observation, reward, terminated], atol=1e-6
        )
    assert simulator.horizon == env.spec.max_episode_steps


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "MemoryChain-bsuite"])
def test_gymnax_simulator_ignores_auto_reset_and_time_limit(env_id, key):
    env, params = pytest.importorskip("gymnax").make(env_id)
    simulator = pk.envs.simulator((env, params.replace(max_steps_in_episode=3)))
    expected_state = env.reset_env(key, params)[1]
    state = simulator.initial(key)
    action = env.action_space(params).sample(key)
    step = jax.jit(simulator.step)
    done = False
    for h in range(30):
        if not done:
            _, expected_state, _, _, _ = expected = env.step_env(key, expected_state, action, params)
            state, reward, done = step(key, h, state, action)
            assert_allclose([reward, done], np.ravel(expected[2:4]), atol=1e-4)
            assert_allclose(simulator.observe(state), expected[0], atol=1e-4)
    assert simulator.horizon == 3 and done == (env_id != "Pendulum-v1")


def test_gymnax_simulator_accepts_float_step_counter():
    pytest.importorskip("gymnax")
    assert pk.envs.simulator("gymnax:PointRobot-misc").actions.dim == 2


def test_gymnax_simulator_is_traced_and_queried_once(key):
    pytest.importorskip("gymnax")
    simulator = pk.envs.simulator("gymnax:CartPole-v1", horizon=100)
    result = pk.fitted_q(
        simulator, samples=1500, key=key, design=pk.Box([-1, -2, -0.21, -2], [1, 2, 0.21, 2])
    )
    assert result.queries == 1500
    assert pk.envs.score(result.policy, "CartPole-v1", episodes=5).min() == 100


class RarelyNoisyCartPole(CartPoleEnv):
    def step(self, action):
        if self.state[0] > 1:
            self.state = self.state + self.np_random.normal(0, 0.01, 4)
        return super().step(action)


class ScaledCartPole(CartPoleEnv):
    def reset(self, **options):
        return -10 * super().reset(**options)[0], {}

    def step(self, action):
        observation, *outcome = super().step(action)
        return -10 * observation, *outcome


class ClippedCartPole(CartPoleEnv):
    def step(self, action):
        observation, *outcome = super().step(action)
        return observation.clip(-2, 2), *outcome


class CountingCartPole(CartPoleEnv):
    step_count = 0

    def step(self, action):
        self.step_count += 1
        return super().step(action if self.step_count < 100 else 0)


class GlobalNoiseCartPole(CartPoleEnv):
    def step(self, action):
        self.state = self.state + random.gauss(0, 0.01)
        return super().step(action)


def test_classic_control_subclass_samples_noise_from_key(key):
    simulator = pk.envs.simulator(RarelyNoisyCartPole(), horizon=10)
    first, repeated, other = (
        simulator.step(step_key, 0, STATE + 1.5, 1)[0] for step_key in (key, key, jax.random.key(1))
    )
    assert not simulator.deterministic and np.array_equal(first, repeated) and not np.allclose(first, other)
    assert pk.envs.simulator("CartPole-v1").deterministic


def test_classic_control_subclass_keeps_custom_observation(key):
    env = ScaledCartPole()
    simulator = pk.envs.simulator(ScaledCartPole(), horizon=10)
    env.reset(seed=0)
    state = simulator.initial(key)
    env.state = state[:4]
    assert_allclose(simulator.observe(state), -10 * env.state, rtol=1e-6)
    assert_allclose(simulator.observe(simulator.step(key, 0, state, 1)[0]), env.step(1)[0])


@pytest.mark.parametrize(
    "env, message",
    [
        (CountingCartPole(), "'step_count', outside `state`"),
        (GlobalNoiseCartPole(), "depends on more than `state`"),
        (ClippedCartPole(), "changes the observation"),
        (gymnasium.make_vec("CartPole-v1", 2), "vector environment"),
    ],
)
def test_classic_control_simulator_rejects_irreproducible_environment(env, message, key):
    with pytest.raises((ValueError, TypeError), match=message):
        pk.envs.simulator(env, horizon=10).step(key, 0, STATE + 3, 1)


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize("env_id", ["gymnasium.envs:CartPole-v1", "CartPole"])
def test_simulator_accepts_every_gymnasium_id_form(env_id):
    assert pk.envs.simulator(env_id).horizon == 500


def test_gymnax_wrapper_is_rejected_by_simulator_and_accepted_by_collect():
    wrappers = pytest.importorskip("gymnax.wrappers.purerl")
    env, params = pytest.importorskip("gymnax").make("CartPole-v1")

    class StepOverridingEnv(type(env)):
        def step(self, *args):
            return super().step(*args)

    sticky_env = wrappers.StickyActionWrapper(env, 1.0)
    for unsupported_env, message in (
        (sticky_env, "StickyActionWrapper"),
        (StepOverridingEnv(), "overrides step"),
    ):
        with pytest.raises(ValueError, match=message):
            pk.envs.simulator(unsupported_env)
    assert pk.envs.simulator(wrappers.LogWrapper(env)).horizon == 500
    # The wrapper repeats action 0, which accelerates the cart to the left.
    log = pk.envs.collect(
        lambda x: 1, (sticky_env, params.replace(max_steps_in_episode=3)), episodes=1, horizon=5
    )
    assert_allclose(log.next_observations[:, 1] - log.observations[:, 1], [-0.195] * 3, atol=0.005)
