"""The environments that `explore_environment` and `learn_online` accept, and what they learn in them."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward
from numpy.testing import assert_array_equal
from support.environments import Corridor, FaultInjector, make_lock_mdp

import pkjax as pk

# Each is an observation space, and the encoding of a state of the 2x2 lake in it.
ENCODINGS = {
    "offset": (spaces.Discrete(4, start=-2), lambda state: state - 2),
    "tuple": (spaces.Tuple([spaces.Discrete(2)] * 2), lambda state: divmod(state, 2)),
    "dict": (
        spaces.Dict(row=spaces.Discrete(2), column=spaces.Discrete(2)),
        lambda state: {"row": state // 2, "column": state % 2},
    ),
    "multi_discrete": (spaces.MultiDiscrete([2, 2]), lambda state: np.array(divmod(state, 2))),
    "multi_binary": (spaces.MultiBinary(4), lambda state: np.eye(4, dtype=np.int8)[state]),
    "boolean_box": (spaces.Box(0, 1, (2, 2), bool), lambda state: np.eye(4, dtype=bool)[state].reshape(2, 2)),
}


class SampledEnvironment(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        pytest.fail("step was called")


@pytest.mark.parametrize(
    "observation_space, action_space, message",
    [
        (spaces.Text(5), spaces.Discrete(2), "observation space must be"),
        (spaces.Dict(name=spaces.Text(5)), spaces.Discrete(2), "observation space must be"),
        (spaces.Box(0, 255, (84, 84, 3), np.uint8), spaces.Discrete(2), "fewer features"),
        (spaces.Discrete(2), spaces.MultiDiscrete([2, 2]), "action space must be"),
        (spaces.Discrete(2), spaces.Discrete(2, start=1), "action space must be"),
        (spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (1,)), "action space must be bounded"),
    ],
)
def test_unsupported_space_is_rejected_before_first_step(observation_space, action_space, message, key):
    with pytest.raises(ValueError, match=message):
        pk.learn_online(SampledEnvironment(observation_space, action_space), max_steps=9, key=key, horizon=3)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_learn_online_policy_acts_on_raw_observations(encoding, key):
    space, encode = ENCODINGS[encoding]
    env = TransformObservation(
        gymnasium.make("FrozenLake-v1", desc=["SF", "HG"], is_slippery=False), encode, space
    )
    run = pk.learn_online(env, max_steps=40, key=key, horizon=2, progress=False)
    run = pk.learn_online(env, max_steps=20, key=key, horizon=2, progress=False, resume=run)
    assert [int(run.policy.act(step, encode(step))) for step in range(2)] == [2, 1] and not run.interrupted
    assert pk.envs.score(run.policy, env, episodes=1).tolist() == [1]


def test_learn_online_beats_random_play_in_blackjack(key):
    run = pk.learn_online("Blackjack-v1", max_steps=3000, key=key, horizon=6, progress=False)
    assert run.policy.act(0, (20, 10, 0)) == 0
    # Random play has a mean return of about -0.39.
    assert pk.envs.score(run.policy, "Blackjack-v1", episodes=500).mean() > -0.25


@pytest.mark.parametrize(
    "features", [None, np.c_[np.arange(4) / 3, np.arange(4) % 2]], ids=["index", "features"]
)
@pytest.mark.parametrize("as_simulator", [False, True])
def test_learn_online_is_optimal_in_finite_mdp(features, as_simulator, key):
    lock = make_lock_mdp(4, 6)
    mdp = pk.FiniteMDP(
        lock.transitions, lock.initial, 6, rewards=np.outer([0, 0, 0, 1], [1, 1, 1]), features=features
    )
    env = mdp.simulator(noise=0) if as_simulator else mdp
    run = pk.learn_online(env, max_steps=200, key=key, progress=False)
    run = pk.learn_online(env, max_steps=100, key=key, progress=False, resume=run)
    assert mdp.value(run.policy) > 0.99 * mdp.value(mdp.optimal_policy())
    assert pk.envs.score(run.policy, env, episodes=20).max() == 3


@pytest.mark.long
def test_explore_environment_covers_frozen_lake_better_than_random_play(key):
    mdp = pk.envs.finite("FrozenLake8x8-v1", 40)
    run = pk.explore_environment("FrozenLake8x8-v1", max_steps=3000, key=key, horizon=40, progress=False)
    random_log = pk.envs.collect(np.full(mdp.shape, 0.25), "FrozenLake8x8-v1", episodes=150, horizon=40)[
        :3000
    ]
    explored, random = (
        pk.coverage(log, mdp, kernel=pk.kernels.Delta(), key=key) for log in (run.transitions, random_log)
    )
    assert len(random_log) == 3000 and explored.upper < random.lower


def test_explored_log_gives_policy_for_rewards_revealed_afterwards(key):
    lock = make_lock_mdp(6, 10)
    log = pk.explore_environment(lock, max_steps=400, key=key, progress=False).transitions
    for goal in (2, 5):
        mdp = pk.FiniteMDP(lock.transitions, lock.initial, 10, rewards=np.outer(np.eye(6)[goal], [1, 1, 1]))
        learned = pk.fitted_q(log.replace_rewards(log.observations[:, 0] == goal), horizon=10)
        assert mdp.value(learned.policy) > 0.95 * mdp.value(mdp.optimal_policy())
    with pytest.raises(ValueError, match="rewards must"):
        log.replace_rewards([1.0, 2.0])


@pytest.mark.parametrize("kind", ["gymnax", "simulator"])
def test_explore_environment_logs_consecutive_continuous_states(kind, key):
    if kind == "gymnax":
        pytest.importorskip("gymnax")
        env = "gymnax:CartPole-v1"
    else:
        env = pk.Simulator(
            step=lambda key, step, state, action: (state + 0.1 * action + 0.05, 0.0, False),
            initial=lambda key: jnp.zeros(1),
            actions=2,
            horizon=4,
        )
    # These are too few rows for a model to be fitted.
    run = pk.explore_environment(env, max_steps=8, key=key, horizon=4, progress=False)
    log = run.transitions
    assert log.steps.tolist() == [0, 1, 2, 3] * 2 and not run.interrupted
    assert_array_equal(log.observations[1:4], log.next_observations[:3])


@pytest.mark.long
def test_learn_online_keeps_continuous_rows_and_policy_after_error(key, tmp_path):
    corridor = Corridor()
    rewarded = TransformReward(corridor, lambda _: corridor._position)
    env = FaultInjector(rewarded, RuntimeError("motor failure"), 18)
    options = {"key": key, "horizon": 4, "progress": False, "checkpoint": tmp_path / "run"}
    run = pk.learn_online(env, max_steps=30, **options)
    assert len(run.transitions) == 18 and "motor failure" in run.interruption and run.policy is not None
    run = pk.learn_online(rewarded, max_steps=10, resume=pk.load(tmp_path / "run"), **options)
    assert len(run.transitions) == 28 and not run.interrupted
    assert run.policy.act(0, corridor.reset()[0]) > 0.5
    # Moving right at full speed has a return of 1, and random play about 0.3.
    assert pk.envs.score(run.policy, rewarded, episodes=3).mean() > 0.7
