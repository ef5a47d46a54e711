"""`FiniteMDP`: values, occupancies, policies and its simulator."""

import itertools

import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pkjax as pk
from pkjax._src.mdp.oracle import Oracle

pytestmark = pytest.mark.no_xla_optimizations


@pytest.mark.parametrize(
    ("env_id", "horizon", "optimal_value", "uniform_value"),
    [
        ("FrozenLake-v1", 100, 0.7441902878, 0.0139397960),
        ("FrozenLake8x8-v1", 200, 0.9132201502, 0.0019013955),
        ("Taxi-v4", 50, 7.93, -196.6168323),
        ("CliffWalking-v1", 30, -13, -376.4795527),
    ],
)
def test_finite_mdp_values_match_toy_text_references(env_id, horizon, optimal_value, uniform_value):
    mdp = pk.envs.finite(env_id, horizon)
    values = (
        mdp.optimal_value(),
        mdp.value(mdp.optimal_policy()),
        mdp.value(np.full(mdp.shape, 1 / mdp.shape[1])),
    )
    assert_allclose(values, [optimal_value, optimal_value, uniform_value], rtol=2e-7)


def test_optimal_policy_attains_its_value_in_gymnasium():
    env = gymnasium.make("FrozenLake-v1")
    mdp = pk.envs.finite(env, 100)
    policy = mdp.optimal_policy()
    total_reward = 0
    actions = [np.asarray(policy.act(step, mdp.features)) for step in range(100)]
    assert (
        policy.act(3, 6) == policy.act(3, [1, 2]) == jax.jit(policy.act)(3, np.array([1, 2])) == actions[3][6]
    )
    for seed in range(1000):
        state, _ = env.reset(seed=seed)
        for step in range(100):
            state, reward, done, _, _ = env.step(int(actions[step][state]))
            total_reward += reward
            if done:
                break
    assert abs(total_reward / 1000 - 0.744) < 0.05


def test_finite_mdp_has_coordinate_features_and_state_major_points():
    assert pk.envs.finite("CliffWalking-v1", 2).points[14 * 4 + 3].tolist() == [1, 2, 3]
    assert pk.envs.finite("Taxi-v4", 2).features[328].tolist() == [3, 1, 2, 0]
    mdp = pk.envs.finite("FrozenLake-v1", 2)
    counts = np.zeros(mdp.shape)
    counts[6, 1] = 7
    assert (mdp.measure(counts).weights @ mdp.points).tolist() == [1, 2, 1]


def test_step_dependent_planning_matches_enumeration():
    rng = np.random.default_rng(0)
    termination_probabilities = rng.uniform(0, 0.4, (3, 2, 2))
    rewards = rng.normal(size=(3, 2, 2))
    initial = np.array([0.3, 0.7])
    transitions = rng.dirichlet(np.ones(2), (3, 2, 2)) * (1 - termination_probabilities[..., None])
    mdp = pk.FiniteMDP(transitions, initial, 3, rewards=rewards, ends=termination_probabilities)

    def compute_occupancy_from_paths(table):
        occupancy = np.zeros((3, 2, 2))
        for length in (1, 2, 3):
            for path in itertools.product(np.ndindex(2, 2), repeat=length):
                probabilities = [transitions[h, *path[h], path[h + 1][0]] for h in range(length - 1)]
                occupancy[length - 1, *path[-1]] += np.prod(
                    [initial[path[0][0]], *probabilities, *(table[h, *z] for h, z in enumerate(path))]
                )
        return occupancy

    stochastic_policy = rng.dirichlet(np.ones(2), (3, 2))
    assert_allclose(
        mdp.occupancy(stochastic_policy), compute_occupancy_from_paths(stochastic_policy), atol=1e-7
    )
    tables = np.eye(2)[list(itertools.product(range(2), repeat=6))].reshape(-1, 3, 2, 2)
    expected = max((compute_occupancy_from_paths(table) * rewards).sum() for table in tables)
    assert_allclose([mdp.optimal_value(), jax.jit(pk.FiniteMDP.optimal_value)(mdp)], expected, rtol=1e-6)
    compute_gradient = jax.grad(
        lambda rewards: pk.FiniteMDP(
            transitions, initial, 3, rewards=rewards, ends=termination_probabilities
        ).value(stochastic_policy)
    )
    assert_allclose(compute_gradient(rewards), compute_occupancy_from_paths(stochastic_policy), atol=1e-7)


def test_table_policy_samples_with_table_probabilities(key):
    policy = pk.TablePolicy(np.array([[[0.2, 0.8], [1.0, 0.0]]]), np.array([[10.0], [20.0]]))
    assert abs(policy.act(0, np.full(4000, 10), key).mean() - 0.8) < 0.03
    assert policy.act(0, [20, 10]).tolist() == [0, 1]


def test_finite_mdp_normalizes_rounded_rows_eagerly_and_under_jit():
    def compute_value(transitions):
        return pk.FiniteMDP(transitions, [1, 0, 0], 1000, rewards=np.ones((3, 1))).optimal_value()

    rows = np.full((3, 1, 3), 0.33331)
    assert_allclose([compute_value(rows), jax.jit(compute_value)(rows)], 1000, rtol=1e-4)


def test_finite_mdp_simulator_samples_from_tables(key):
    rng = np.random.default_rng(0)
    termination_probabilities = rng.random((2, 3, 2)) / 2
    rewards = rng.normal(size=(2, 3, 2))
    transitions = rng.dirichlet(np.ones(3), (2, 3, 2)) * (1 - termination_probabilities[..., None])
    mdp = pk.FiniteMDP(
        transitions, [0.2, 0, 0.8], 2, rewards=rewards, ends=termination_probabilities, features=[5, 7, 9]
    )
    oracle = Oracle(mdp.simulator(noise=0.5), key)
    n = 40_000
    next_states, samples, done = oracle.step(1, np.full((n, 1), 2.0), np.ones((n, 1)))
    assert_allclose(np.bincount(next_states[~done, 0].astype(int)) / n, transitions[1, 2, 1], atol=0.01)
    assert_allclose(
        [samples.mean(), samples.std(), done.mean()],
        [rewards[1, 2, 1], 0.5, termination_probabilities[1, 2, 1]],
        atol=0.01,
    )
    assert_allclose(oracle.observe(oracle.sample_initial_states(n)).mean(), 8.2, atol=0.03)
