"""`coverage(policy=)` against closed forms, and against `response` on exact occupancies."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import pkjax as pk
from pkjax import kernels as K

pytestmark = pytest.mark.no_xla_optimizations
SUCCESSORS = np.array([[0, 1], [0, 2], [2, 2]])
MDP = pk.FiniteMDP(np.eye(3)[SUCCESSORS], [1, 0, 0], 3)
COUNTS = np.array([[50, 40], [30, 20], [16, 4]])
TABLE = np.array([[0.0, 1.0], [0.0, 1.0], [0.5, 0.5]])
# The response to `TABLE` at step 2 under a delta kernel, which is sqrt(sum(rho ** 2 / counts)).
RESPONSE = np.sqrt(0.25 / 16 + 0.25 / 4)


class TableAgent:
    def act(self, step, observations):
        return TABLE[observations[:, 0].astype(int)]


def make_log(counts=COUNTS, labels=(0, 1, 2), **options):
    states, actions = np.divmod(np.arange(counts.size).repeat(counts.ravel()), counts.shape[1])
    observations, next_observations = np.take(labels, [states, SUCCESSORS[states, actions]])
    return pk.Transitions(
        observations, actions, 0 * states, next_observations, 0 * states, steps=1 * (states > 0), **options
    )


def get_named_pairs(result):
    return np.c_[result.states, result.actions, result.visits].tolist()


@pytest.mark.parametrize("model", [MDP, None])
@pytest.mark.parametrize("policy", [TABLE, TableAgent(), lambda x: TABLE[x[:, 0].astype(int)]])
def test_policy_coverage_matches_delta_closed_form(policy, model):
    result = pk.coverage(make_log(states=3), model, policy=policy, horizon=3)
    assert_allclose([result.lower, result.value, result.upper], RESPONSE, rtol=1e-5)
    assert result.step == 2 and get_named_pairs(result) == [[2, 1, 4], [2, 0, 16]]
    assert_allclose(result.shares, [0.8, 0.2], rtol=1e-4)


def test_policy_coverage_matches_response_on_occupancy():
    rng = np.random.default_rng(0)
    mdp = pk.FiniteMDP(0.9 * rng.dirichlet(np.ones(3), (3, 2)), [1, 0, 0], 3, ends=np.full((3, 2), 0.1))
    table, kernel = rng.dirichlet(np.ones(2), (3, 3)), K.Laplace(2.0)
    result = pk.coverage(make_log(states=3), mdp, policy=table, kernel=kernel, eps=0.2)
    expected = [
        pk.response(mdp.measure(rho, normalize=False), mdp.measure(COUNTS), kernel=kernel, eps=0.2).value
        for rho in mdp.occupancy(table)
    ]
    assert_allclose([result.lower, result.value, result.upper], max(expected), rtol=1e-3)
    assert result.step == np.argmax(expected)


def test_policy_coverage_estimates_probabilities_of_sampling_policy():
    def sample_actions(observations, key):
        is_heads = np.random.default_rng(jax.random.key_data(key).tolist()).random(len(observations)) < 0.5
        return (observations[:, 0] < 2) | is_heads

    result = pk.coverage(make_log(states=3), MDP, policy=sample_actions)
    assert_allclose(result.value, RESPONSE, rtol=0.15)
    assert "frequencies" in repr(result)


def test_policy_coverage_from_log_names_rare_unlogged_pair_first():
    log = make_log(np.array([[0, 40], [30, 20], [16, 4]]), states=3)
    table = np.array([[0.01, 0.99], *TABLE[1:]])
    result = pk.coverage(log, policy=table, horizon=3)
    assert result.step == 2 and get_named_pairs(result) == [[0, 0, 0], [2, 1, 4], [2, 0, 16]]


@pytest.mark.parametrize(
    "policy",
    [lambda x: np.where(x[:, 0] == 20, 2, 1), pk.TablePolicy(np.eye(3)[[1, 2, 1]], np.c_[[10.0, 20, 30]])],
)
def test_policy_coverage_from_log_names_action_outside_logged_space(policy):
    result = pk.coverage(make_log(labels=(10, 20, 30)), policy=policy, horizon=3)
    assert result.step == 1 and get_named_pairs(result) == [[20, 2, 0]]
    assert_allclose(result.value, 1, rtol=1e-5)


def test_policy_coverage_next_samples_matches_enumeration_after_loading(tmp_path):
    pk.save(tmp_path / "result", pk.coverage(make_log(states=3), MDP, policy=lambda x: 0 * x[:, 0] + 1))
    result = pk.load(tmp_path / "result")
    assert get_named_pairs(result) == [[2, 1, 4]]
    # The policy's pairs have 40, 20 and 4 rows, and the optimal queries maximize the minimum.
    assert_array_equal(np.bincount((result.next_samples(32) @ [2, 1]).astype(int)), [0, 0, 0, 8, 0, 24])
    left, right = Figure().subplots(2)
    assert pk.plot.blame(result, ax=left).get_yticklabels()[0].get_text() == "2; action 1 (4 rows)"
    assert pk.plot.coverage(result, ax=right).get_title() == "The policy at step 2 (known dynamics)"


def test_policy_coverage_in_simulator_brackets_closed_form():
    simulator = pk.Simulator(
        lambda key, h, state, action: (jnp.asarray(SUCCESSORS)[state, action], 0.0, False),
        lambda key: 0,
        2,
        3,
    )
    result = pk.coverage(make_log(states=3), simulator, policy=TABLE)
    assert result.step == 2 and get_named_pairs(result) == [[2, 1, 4], [2, 0, 16]]
    assert 0.7 * RESPONSE < result.lower <= RESPONSE <= result.upper and result.level == 0.95
    assert_allclose(result.value, RESPONSE, rtol=0.1)


@pytest.mark.long
def test_policy_coverage_locates_and_samples_unlogged_continuous_pairs(tmp_path):
    rng = np.random.default_rng(0)
    x, a = rng.uniform(-1, 1, 400), rng.uniform(-1, 0.2, 400)
    log = pk.Transitions(x, a, x, (x + a / 4).clip(-1, 1), 0 * x, action_space=pk.Box(-1, 1))
    simulator = pk.Simulator(
        lambda key, h, x, a: ((x + a / 4).clip(-1, 1), 0.0, False),
        lambda key: jax.random.uniform(key, (1,), minval=-1),
        pk.Box(-1, 1),
        4,
    )
    for model in None, simulator:
        near, far = (
            pk.coverage(log, model, policy=policy, horizon=4, kernel=K.Gaussian(0.4))
            for policy in (lambda x: 0 * x - 0.1, lambda x: np.where(x > 0, 0.9, -0.1))
        )
        assert near.value < 0.2 < far.lower <= far.value
        assert far.states[0] > 0 and np.allclose(far.actions[0], 0.9) and far.visits[0] == 0
        pk.save(tmp_path / "result", far)
        assert np.median(pk.load(tmp_path / "result").next_samples(10)[:, 1]) > 0.8


@pytest.mark.long
def test_policy_coverage_from_log_accepts_actions_outside_inferred_box():
    rng = np.random.default_rng(0)
    x, a = rng.uniform(-1, 1, (2, 400))
    log = pk.Transitions(x, a, x, (x + a / 4).clip(-1, 1), 0 * x)
    result = pk.coverage(
        log, policy=lambda x: 2 * x + rng.normal(size=x.shape), horizon=4, kernel=K.Gaussian(0.4)
    )
    assert abs(result.actions[0, 0]) > 1 and result.lower > 0.1


def test_policy_coverage_rejects_policy_with_shorter_horizon():
    with pytest.raises(ValueError, match="the policy has only 2 steps"):
        pk.coverage(make_log(states=3), MDP, policy=np.stack([TABLE] * 2))


def test_policy_coverage_labels_states_and_actions_of_table(tmp_path):
    log = make_log()
    wards, next_wards = (
        pd.DataFrame({"ward": np.take(["007", "NA", "icu"], states[:, 0].astype(int))})
        for states in (log.observations, log.next_observations)
    )
    actions = np.take(["treat", "wait"], log.actions)
    log = pk.Transitions(wards, actions, log.rewards, next_wards, log.terminated, steps=log.steps)
    pk.save(tmp_path / "result", pk.coverage(log, policy=lambda row: "wait", horizon=3))
    result = pk.load(tmp_path / "result")
    assert result.list_records() == [{"state": {"ward": "icu"}, "action": "wait", "share": 1, "visits": 4}]
    assert "top=[(ward='icu'; action 'wait'): 100%]" in repr(result)
    label = pk.plot.blame(result, ax=Figure().subplots()).get_yticklabels()[0]
    assert label.get_text() == "ward='icu'; action 'wait' (4 rows)"


@pytest.mark.long
def test_policy_coverage_from_continuous_log_names_unlogged_discrete_action():
    rng = np.random.default_rng(0)
    x, actions = rng.uniform(-1, 1, 400), rng.integers(2, size=400)
    log = pk.Transitions(x, actions, x, 0.8 * x + 0.1 * actions, 0 * x)
    result = pk.coverage(log, policy=lambda x: np.where(x[:, 0] > 0, 3, 1), horizon=3)
    assert result.actions[0] == 3 and result.states[0] > 0 and result.lower > 0.2
