"""Labelled tables, large origins and small units in MDPs, simulators, searches and fitted functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.core.rows import find_row_indices

pytestmark = pytest.mark.no_xla_optimizations
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
TRANSITIONS = RNG.dirichlet(np.ones(4), (4, 2))
REWARDS = RNG.uniform(-1, 1, (4, 2))
INITIAL = np.array([0.1, 0.2, 0.6, 0.1])
FEATURES = np.array([[0, 0], [0, 1], [1, 0], [2, 1.0]])
UNIFORM = np.full((4, 2), 0.5)
PERMUTATION = [2, 0, 3, 1]
ORIGIN = 1.7e9


def make_mdp(initial=INITIAL, rewards=REWARDS, features=FEATURES):
    return pk.FiniteMDP(TRANSITIONS, initial, 3, rewards=rewards, features=features)


def make_mapping_simulator():
    return pk.Simulator(
        lambda key, h, state, action: (state, 0.0, False), lambda key: {"x": 0.0, "v": 0.0}, 2, 2
    )


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("index of initial", lambda: make_mdp(initial=pd.Series([2, 2, 2, 1, 1, 0, 3]).value_counts(True))),
        ("index of rewards", lambda: make_mdp(rewards=pd.DataFrame(REWARDS).iloc[PERMUTATION])),
        ("index of features", lambda: make_mdp(features=pd.DataFrame(FEATURES).iloc[PERMUTATION])),
        ("index of table", lambda: make_mdp().measure(pd.DataFrame(UNIFORM).iloc[PERMUTATION])),
        ("columns of policy", lambda: make_mdp().value(pd.DataFrame(UNIFORM)[[1, 0]])),
        (
            "initial and rewards",
            lambda: make_mdp(pd.Series(INITIAL, list("abcd")), pd.DataFrame(REWARDS, list("bacd"))),
        ),
    ],
)
def test_finite_mdp_refuses_permuted_labels(message, call):
    with pytest.raises(ValueError, match=message):
        call()


def test_finite_mdp_refuses_nested_masks():
    with pytest.raises(ValueError, match="transitions has masked entries"):
        pk.FiniteMDP(
            [[np.ma.array(row, mask=[1, 0, 0, 0]) for row in rows] for rows in TRANSITIONS], INITIAL, 3
        )


def test_calls_refuse_permuted_columns(tmp_path):
    frame = pd.DataFrame(FEATURES, columns=["x", "v"])
    pk.save(tmp_path / "saved", [make_mdp(features=frame), pk.Box(frame.min(), frame.max())])
    mdp, box = pk.load(tmp_path / "saved")
    swapped = frame[["v", "x"]]
    nu, options = pk.Measure(swapped.assign(action=0)), {"kernel": K.Laplace(), "eps": 0.1, "key": KEY}
    logs = [
        pk.Transitions(observations, [0, 1, 0, 1], np.arange(4), observations, [True] * 4)
        for observations in (swapped, frame)
    ]
    witness = pk.fit(frame, frame.x, kernel=K.Linear(), radius=10)
    for name, call in [
        ("nu", lambda: pk.worst_case(mdp, nu, **options)),
        ("nu", lambda: pk.worst_case(box, pk.Measure(swapped), **options)),
        ("nu", lambda: pk.theory.concentrability(mdp, nu)),
        ("domain", lambda: pk.complexity(box, domain=swapped, **options)),
        ("family", lambda: pk.seminorm(witness, pk.families.Points(swapped))),
        ("design", lambda: pk.fitted_reward(mdp, samples=16, key=KEY, design=nu)),
        ("design", lambda: pk.fitted_q(make_mapping_simulator(), samples=16, key=KEY, design=box)),
        ("transitions", lambda: pk.evaluate(UNIFORM, logs[0], mdp)),
        ("transitions", lambda: pk.coverage(logs[1], make_mapping_simulator(), key=KEY)),
    ]:
        with pytest.raises(ValueError, match=f"{name} has the columns"):
            call()
    assert_allclose(pk.seminorm(witness, pk.families.Points(frame)), 2, rtol=1e-5)


@pytest.mark.parametrize("features", [FEATURES + ORIGIN, FEATURES * 1e-50])
def test_collect_preserves_precision_of_finite_mdp(features):
    rewards = REWARDS + ORIGIN
    expected = pk.envs.collect(UNIFORM, make_mdp(features=np.arange(4)), episodes=8)
    states = expected.observations[:, 0].astype(int)
    log = pk.envs.collect(UNIFORM, make_mdp(features=features, rewards=rewards), episodes=8)
    assert_array_equal(np.unique(log.observations, axis=0), features)
    assert_array_equal(log.observations[log.steps == 0], features[states[expected.steps == 0]])
    assert_array_equal(
        log.rewards, rewards[find_row_indices(log.observations, features), log.actions.ravel()]
    )


def test_fitted_q_solves_finite_mdp_at_large_origin():
    mdp = make_mdp(features=FEATURES + ORIGIN)
    learned = pk.fitted_q(mdp.simulator(noise=0.01), samples=400, key=KEY)
    assert_allclose(mdp.value(learned.policy), mdp.optimal_value(), rtol=1e-6)


def test_simulator_preserves_precision_of_python_arithmetic():
    simulator = pk.Simulator(
        lambda key, h, x, action: (x + 1 + action, x - ORIGIN, False), lambda key: ORIGIN, 2, 3
    )
    assert pk.envs.score(lambda x: np.ones(len(x)), simulator, episodes=1).tolist() == [0 + 2 + 4]
    with pytest.raises(ValueError, match="float32 can't resolve"):
        pk.families.Policies(simulator)


@pytest.mark.parametrize(
    "update_state", [lambda x, action: x.at[0].add(action), lambda x, action: x + jnp.eye(2)[action]]
)
def test_simulator_in_jax_stays_traced(update_state):
    def step(key, h, x, action):
        return update_state(x, action), 0.0, False

    family = pk.families.Policies(pk.Simulator(step, lambda key: np.array([100.1, 20.1]), 1, 3))
    assert type(family.env).__name__ == "_JaxEnv"


@pytest.mark.parametrize(
    "policy",
    [
        lambda states: np.array([0, 0, 1, 1])[states[:, 0].astype(int)],
        lambda state: {0: 0, 1: 0, 2: 1, 3: 1}[int(state[0])],
        lambda state: {0: 0, 1: 0, 2: 1, 3: 1}[state],
        lambda features: features[:, 0] > 0,
        lambda features: np.array([0, 1, 1])[features[:, 0].astype(int)],
    ],
)
def test_finite_mdp_distinguishes_policies_of_indices_and_of_features(policy):
    assert_array_equal(make_mdp().tabulate_policy(policy)[0], np.eye(2)[[0, 0, 1, 1]])


def test_functions_refuse_float32_queries_that_merge_identifiers():
    identifiers, query = 2**24 + np.arange(4), np.float32([2**24])
    fitted = pk.fit(identifiers, [1, 2, 3, 4], kernel=K.Delta(), radius=100)
    assert_allclose(fitted(identifiers), [1, 2, 3, 4], rtol=1e-6)
    log = pk.Transitions(identifiers, [0, 1, 0, 1], [1, 2, 3, 4], identifiers, [True] * 4)
    policy = pk.fitted_q(log, horizon=1, kernel=K.StateAction(K.Delta()), radius=100).policy
    table = pk.TablePolicy(np.eye(2)[None, [0, 1, 0, 1]], 1.0 * identifiers[:, None])
    for call in fitted, lambda x: policy.act(0, x), lambda x: table.act(0, x):
        with pytest.raises(ValueError, match="float32"):
            call(query)


def test_fitted_q_values_unlogged_action_in_units_of_rewards():
    def compute_q(scale):
        rewards = scale * np.array([1, 2, 3, 3])
        log = pk.Transitions([0, 0, 1, 1], [0, 1, 0, 0], rewards, [1, 1, 0, 0], [False] * 4, states=2)
        return np.asarray(pk.fitted_q(log, horizon=2).q(0, [0, 1])) / scale

    assert_allclose(compute_q(1e-9), compute_q(1), rtol=1e-5)


def test_worst_case_value_is_lower_bound_if_not_converged():
    # Point 0.5 is within 1e-13 of the span of nu's points, and its interpolation weights have norm below 1.
    nu, eps = pk.Measure(np.linspace(0, 1, 14)), 1e-9
    result = pk.worst_case(pk.families.Points([0.5]), nu, kernel=K.Gaussian(1.0), eps=eps, key=KEY)
    assert not result.converged and 0.99 * eps <= result.value <= 14**0.5 * eps
