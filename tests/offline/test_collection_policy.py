"""`coverage` in an environment, and `Coverage.make_collection_policy` for every source."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.environments import Corridor, OpaqueMDP, make_lock_mdp

import pkjax as pk

MDP = make_lock_mdp(6, 8)
UNIFORM = np.full((6, 3), 1 / 3)
LOGGING = np.tile([0.5, 0.35, 0.15], (6, 1))
TARGET = np.eye(3)[np.arange(6) % 3]
CORRIDOR_KERNEL = pk.kernels.StateAction(pk.kernels.Gaussian(0.2), pk.kernels.Constant())


@pytest.fixture(scope="module")
def log():
    return pk.envs.collect(LOGGING, OpaqueMDP(MDP), episodes=60, horizon=8)


def extend_log(log, policy, env):
    horizon = log.max_episode_length
    new_log = pk.envs.collect(policy, env, episodes=len(log) // horizon, horizon=horizon, seed=1)
    return pk.data.concatenate([log, new_log])


@pytest.mark.parametrize("policy", [None, TARGET], ids=["worst case", "one policy"])
@pytest.mark.parametrize("source", ["known dynamics", "environment", "log alone"])
def test_collection_policy_lowers_exact_response_more_than_baselines(log, source, policy):
    env = OpaqueMDP(MDP)
    model = {"known dynamics": MDP, "environment": env, "log alone": None}[source]
    result = pk.coverage(log, model, policy=policy, search_steps=2000)
    assert (result.source, result.environment_steps or 0) == (source, env.step_count)
    if source == "environment":
        exact = pk.coverage(log, MDP, policy=policy)
        assert 0.85 * exact.lower < result.lower <= exact.upper
    collected, *baselines = (
        pk.coverage(extend_log(log, collector, env), MDP, policy=policy)
        for collector in (result.make_collection_policy(), UNIFORM, LOGGING)
    )
    assert collected.upper < 0.7 * min(baseline.lower for baseline in baselines)


def test_collection_policy_tries_unlogged_actions_and_is_uniform_at_unlogged_states():
    log = pk.envs.collect(np.eye(3)[[0] * 6], OpaqueMDP(MDP), episodes=20, horizon=8)
    policy = pk.coverage(log).make_collection_policy()
    new_log = pk.envs.collect(policy, OpaqueMDP(MDP), episodes=200)
    counts = np.bincount((new_log.points @ [3, 1]).astype(int), minlength=18).reshape(6, 3)
    assert counts[:2, 1:].min() > 30 and counts[2].min() > 8


def sample_uniform_actions(rows, key):
    return np.asarray(jax.random.uniform(key, (len(rows), 1), minval=-1))


@pytest.mark.parametrize(
    ("source", "max_ratio"), [("environment", 0.6), pytest.param("simulator", 0.85, marks=pytest.mark.long)]
)
def test_collection_policy_lowers_response_in_continuous_corridor(source, max_ratio):
    def step(key, h, x, action):
        return jnp.clip(x + 0.1 * action[0] + 0.01 * jax.random.normal(key), 0, 1), 0.0, False

    model = Corridor() if source == "environment" else pk.Simulator(step, lambda key: 0.0, pk.Box(-1, 1), 10)
    log = pk.envs.collect(sample_uniform_actions, Corridor(), episodes=25, horizon=10)
    result = pk.coverage(log, model, kernel=CORRIDOR_KERNEL, search_steps=2000)
    assert result.lower > 0.85 and result.states[0, 0] > 0.55

    def compute_max_response(policy):
        """The worst point that 9 steps reach bounds every policy's response."""
        points = extend_log(log, policy, Corridor()).points
        family = pk.families.Points(np.c_[np.linspace(0, 0.9, 19), np.zeros(19)])
        options = {"kernel": CORRIDOR_KERNEL, "eps": len(points) ** -0.5, "key": jax.random.key(0)}
        return pk.worst_case(family, pk.Measure(points), **options).value

    assert compute_max_response(result.make_collection_policy()) < max_ratio * compute_max_response(
        sample_uniform_actions
    )


def test_environment_coverage_needs_no_environment_after_saving(log, tmp_path):
    env = OpaqueMDP(MDP)
    result = pk.coverage(log, env, search_steps=2000)
    pk.save(tmp_path / "result", result)
    loaded = pk.load(tmp_path / "result")
    assert loaded.environment_steps == result.environment_steps and "environment_steps" in repr(loaded)
    assert loaded.next_samples(4)[:, 0].min() >= 3 and env.step_count == result.environment_steps
    assert extend_log(log, loaded.make_collection_policy(), env).observations.max() == 5


def test_collection_policy_refuses_function_that_was_not_pickled(log):
    result = pk.coverage(log, OpaqueMDP(MDP), policy=lambda states: states % 3, episodes=32)
    with pytest.raises(ValueError, match="needs the policy"):
        pickle.loads(pickle.dumps(result)).make_collection_policy()


def test_coverage_refuses_mismatched_environment_before_first_step():
    env, log = OpaqueMDP(MDP), pk.Transitions([[0, 1]], [0], [0], [[0, 1]], [True], steps=[0])
    for policy in None, lambda rows: 0 * rows[:, 0]:
        with pytest.raises(ValueError, match="the environment's have 1"):
            pk.coverage(log, env, policy=policy)
    assert env.step_count == 0


@pytest.mark.long
def test_collection_policy_from_continuous_log_alone_extends_its_range():
    log = pk.envs.collect(sample_uniform_actions, Corridor(), episodes=25, horizon=10)
    policy = pk.coverage(log).make_collection_policy()
    new_log = pk.envs.collect(policy, Corridor(), episodes=25, seed=1)
    assert (new_log.observations > np.quantile(log.observations, 0.95)).mean() > 0.12
