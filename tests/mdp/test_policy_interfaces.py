"""Every function that takes a policy accepts each policy type, in each environment type."""

from collections import OrderedDict

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.toy_text import CliffWalkingEnv
from numpy.testing import assert_allclose, assert_array_equal

import pkjax as pk
from pkjax._src.mdp.conversion import as_observation_rows
from pkjax._src.mdp.networks import UserNetwork
from pkjax._src.mdp.policies import NetworkPolicy

pytestmark = pytest.mark.no_xla_optimizations
# A 2 x 2 grid without slipping. The only rewarded path is down (1), then right (2).
LAKE = gymnasium.make("FrozenLake-v1", desc=["SH", "FG"], is_slippery=False)
MDP = pk.envs.finite(LAKE, 2)
ACTIONS = np.array([1, 0, 2, 0])
TABLE = np.eye(4)[ACTIONS]


class KeyedAgent:
    # Action values, which are not probabilities.
    table = -TABLE

    def act(self, step, observations, key):
        return np.full(len(observations), 1 + step)


class SingleObservationAgent:
    def act(self, step, observation):
        return 1 + step


POLICIES = {
    "table": TABLE,
    "list by step": [TABLE.tolist()] * 2,
    "permuted TablePolicy": pk.TablePolicy(np.stack([TABLE[::-1]] * 2), MDP.features[::-1]),
    "act with key": KeyedAgent(),
    "act of one observation": SingleObservationAgent(),
    "function of features": lambda x: 1 + x[:, 0] + 0 * x[:, 1],
    "function of indices": lambda x: ACTIONS[x[:, 0]],
    "JAX lookup": lambda x: jnp.asarray(ACTIONS)[x[:, 0].astype(int)],
    "function of probabilities": lambda x: TABLE[x[:, 0]],
}


@pytest.fixture(scope="module")
def lake_log():
    return pk.envs.collect(np.full((4, 4), 0.25), LAKE, episodes=100, horizon=2)


@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_policy_has_the_same_value_in_every_call(policy, lake_log):
    for env in LAKE, MDP:
        assert pk.envs.score(policy, env, episodes=2, horizon=2).tolist() == [1, 1]
        assert pk.envs.collect(policy, env, episodes=2, horizon=2).actions.tolist() == [1, 2, 1, 2]
    assert MDP.value(policy) == 1
    assert_allclose(pk.evaluate(policy, lake_log, MDP).value, 1, atol=0.1)


def test_evaluate_passes_logged_observations_to_policy_function(lake_log):
    def policy(x):
        return ACTIONS[x[:, 0].astype(int)]

    for model in MDP, None:
        assert_allclose(pk.evaluate(policy, lake_log, model, horizon=2).value, 1, atol=0.1)


def make_chain(features):
    return pk.FiniteMDP(np.full((4, 4, 4), 0.25), np.full(4, 0.25), 1, rewards=TABLE, features=features)


@pytest.mark.parametrize(
    "features", [np.linspace(0, 1, 4), [0, 10, 20, 30], [[0, 1], [0, 2], [2, 0], [1, 1]]]
)
@pytest.mark.parametrize("table", [ACTIONS, jnp.asarray(ACTIONS)], ids=["numpy", "jax"])
def test_lookup_receives_indices(table, features):
    assert make_chain(features).value(lambda x: table[x[:, 0].astype(int)]) == 1


def test_lookup_with_key_receives_indices():
    def policy(x, key):
        shifts = np.random.default_rng(np.asarray(jax.random.key_data(key))).integers(2, size=len(x))
        return np.asarray(jnp.asarray(ACTIONS)[x[:, 0].astype(int)]) + shifts

    log = pk.envs.collect(policy, MDP, episodes=64)
    states = (log.observations @ [2, 1]).astype(int)
    assert set(log.actions - ACTIONS[states]) == {0, 1}


@pytest.mark.parametrize(
    "features, policy, expected",
    [
        (MDP.features, lambda x: 1 + x[:, 0] % 2, [1, 1, 2, 2]),
        (MDP.features, lambda state: {0: 1, 2: 2}.get(int(state[0]), 0), [1, 1, 0, 0]),
        ([3, 2, 1, 0], lambda x: ACTIONS[x[:, 0].astype(int)], ACTIONS[::-1]),
    ],
)
def test_ambiguous_policy_is_rejected_unless_observes_is_set(features, policy, expected):
    mdp = make_chain(features)
    with pytest.raises(ValueError, match="policy is ambiguous"):
        mdp.value(policy)
    policy.observes = "features"
    assert_array_equal(mdp.tabulate_policy(policy)[0].argmax(1), expected)
    policy.observes = "indices"
    assert_array_equal(mdp.tabulate_policy(policy), make_chain(None).tabulate_policy(policy))


def test_smooth_function_of_one_feature_receives_features():
    def policy(x):
        return np.exp(x * np.arange(4)) / np.exp(x * np.arange(4)).sum(1, keepdims=True)

    mdp = make_chain(np.linspace(0, 1, 4))
    assert_allclose(mdp.tabulate_policy(policy)[0], policy(mdp.features))


def test_finite_mdp_evaluates_stochastic_policy_exactly_or_rejects_it():
    logits = np.log(np.float32([0.1, 0.4, 0.3, 0.2]))
    network = UserNetwork.from_policy((lambda key: logits, lambda params, step, x: params), 2, 4)
    policy = NetworkPolicy(network, logits, np.int32(0), np.float32(1), 4, 2, 2)
    assert_allclose(MDP.value(policy), 0.4 * 0.3, rtol=1e-5)
    assert abs(pk.envs.score(policy, LAKE, episodes=300).mean() - 0.12) < 0.06
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="samples its own actions"):
        MDP.value(lambda x: rng.integers(4, size=len(x)))


def test_function_of_one_observation_does_not_mix_rows():
    starts = iter(np.linspace(1, 2, 99))
    simulator = pk.Simulator(
        lambda key, h, x, a: (x, float(a[0]), True), lambda key: next(starts), pk.Box(-1, 1), 1
    )
    assert_allclose(pk.envs.score(lambda x: x / np.linalg.norm(x), simulator, episodes=4), 1)


class PointEnv(gymnasium.Env):
    """Updates its action and its observation in place."""

    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.position = np.zeros(1)
        return self.position, {}

    def step(self, action):
        action *= 0.5
        self.position += action
        return self.position, 1.0, False, False, {}


def test_collect_is_unaffected_by_in_place_updates():
    action = np.full((1, 1), 0.8)

    def policy(observations):
        observations += 100
        return action

    log = pk.envs.collect(policy, PointEnv(), episodes=1, horizon=3)
    assert_allclose(np.c_[log.points, log.next_observations], [[x, 0.8, x + 0.4] for x in (0, 0.4, 0.8)])


class OffsetEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(3, start=-1)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return -1, {}

    def step(self, action):
        return 0, float(action), True, False, {}


def test_collect_does_not_treat_offset_observations_as_indices():
    with pytest.raises(ValueError, match="start=-1"):
        pk.envs.collect(np.eye(3), OffsetEnv(), horizon=1)
    log = pk.envs.collect(pk.TablePolicy(np.eye(3)[None], np.c_[[-1, 0, 1]]), OffsetEnv(), episodes=1)
    assert (log.observations.item(), log.actions.item(), log.states) == (-1, 0, None)


def test_horizon_replaces_the_time_limit_of_an_id_only():
    def count_rows(env, states, **options):
        return len(pk.envs.collect(np.tile([0, 0, 0, 1], (states, 1)), env, episodes=1, **options))

    assert [count_rows("FrozenLake-v1", 16), count_rows("FrozenLake-v1", 16, horizon=150)] == [100, 150]
    limited = gymnasium.wrappers.TimeLimit(CliffWalkingEnv(), 7)
    assert [count_rows(limited, 48), count_rows(limited, 48, horizon=9)] == [7, 7]


@pytest.mark.parametrize(
    "policy, message",
    [
        (lambda x: -1, "integers from 0 to 3"),
        (lambda step, x, other: 0, "a function of the observations"),
        (TABLE[:3], r"shape \(4, 4\)"),
        (2 * TABLE, "sum to 1"),
        (0 * TABLE, "every action probability 0 in state 0"),
        (TABLE[None], "only 1 steps"),
    ],
)
def test_score_rejects_invalid_policy(policy, message):
    for env in LAKE, MDP:
        with pytest.raises((ValueError, TypeError), match=message):
            pk.envs.score(policy, env, episodes=2, horizon=2)


def test_mapping_observations_are_sorted_at_every_depth():
    observation = OrderedDict(b=(OrderedDict(z=4.0, y=[2.0, 3.0]),), a=1.0)
    assert as_observation_rows(observation, batch=False).tolist() == [[1, 2, 3, 4]]
    policy = pk.TablePolicy(np.eye(2)[None], np.array([[4.0, 2, 3, 1], [1, 2, 3, 4]]))
    assert policy.act(0, observation) == 1


def test_greedy_policy_matches_mapping_keys_to_columns():
    frame = pd.DataFrame({"velocity": [1.0, 1, 0, 0], "position": [0.0, 0, 1, 1]})
    named_policy = pk.fitted_q(
        pk.Transitions(frame, [0, 1, 0, 1], [1, 0, 0, 1], frame, [1] * 4), horizon=1
    ).policy
    observation = OrderedDict(velocity=0.0, position=1.0)
    # Without names, the first column is the first key in sorted order.
    assert [
        policy.act(0, observation) for policy in (named_policy, named_policy._replace(column_names=None))
    ] == [1, 0]
    simulator = pk.Simulator(lambda key, h, x, a: (x, float(a), True), lambda key: observation, 2, 1)
    assert pk.envs.score(named_policy, simulator, episodes=1) == 1


@pytest.mark.long
def test_coverage_policy_runs_in_logged_environment(key, tmp_path):
    rng = np.random.default_rng(0)
    log = pk.envs.collect(lambda x: rng.uniform(-1, 0.5, x.shape), PointEnv(), episodes=20, horizon=2)
    result = pk.coverage(log, key=key)
    pk.save(tmp_path / "policy", result.policy)
    collected = pk.envs.collect(pk.load(tmp_path / "policy"), PointEnv(), episodes=1)
    cells = abs(collected.observations - result.model.features.T).argmin(1)
    expected = result.policy.actions[np.asarray(result.policy.table)[[0, 1], cells].argmax(1)]
    assert_allclose(collected.actions, expected, rtol=1e-6)
    assert_allclose(result.policy.act(1, collected.observations[1]), expected[1], rtol=1e-6)
    assert_allclose(pk.evaluate(result.policy, log).value, 2, atol=1e-3)


def test_estimated_policy_maps_its_rows_to_the_states_of_the_environment():
    # The log contains only states 0 and 2, and actions 0 to 2.
    policy = pk.TablePolicy(np.stack([np.eye(3)[[1, 2]]] * 2), np.array([[0.0], [2.0]]), np.ones(1))
    assert_array_equal([MDP.value(policy), *pk.envs.score(policy, LAKE, episodes=1)], 1)
