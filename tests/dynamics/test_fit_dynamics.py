"""`fit_dynamics`: predictions, uncertainty, checks and simulators, against the systems that made the logs."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.saved_results import FIXTURE_DIRECTORY
from support.systems import make_gaussian_policy, sample_log, step_along_wall, step_linearly

import pkjax as pk


@pytest.fixture(scope="module")
def wall_model():
    return pk.fit_dynamics(sample_log(step_along_wall, make_gaussian_policy(0, std=0.8), 80))


def test_predict_matches_drift_wall_reward_and_termination(wall_model):
    prediction = wall_model.predict([0, 0.2, 0.95, -0.95, 0.6, 0.4], [0.5, -1, 0.9, -0.9, 0, 0])
    assert_allclose(prediction.next_observations[:3, 0], [0.15, -0.1, 1], atol=0.01)
    assert_allclose(prediction.next_observations_std[:2, 0], 0.02, atol=0.003)
    assert_allclose(prediction.termination, [0, 0, 0, 1, 0, 0], atol=0.02)
    assert_allclose(prediction.rewards, [0, 0, 1, 0, 1, 0], atol=1e-6)
    assert wall_model.history_share == 0


def test_check_reports_noise_level_coverage_and_accumulated_error():
    policy = make_gaussian_policy(0)
    model = pk.fit_dynamics(sample_log(step_linearly, policy))
    check = model.check(sample_log(step_linearly, policy, 100, seed=1))
    assert_allclose(check.errors, [0.1, 0], atol=0.005)
    assert abs(check.coverage[0] - 0.95) < 0.02 and check.termination_error == 0
    # The noise of an autoregression accumulates to its stationary standard deviation.
    assert_allclose(check.replay_errors[[0, -1], 0], [0.1, 0.1 / 0.6], rtol=0.2)


def test_predict_is_uncertain_about_action_that_state_determines():
    model = pk.fit_dynamics(sample_log(step_linearly, make_gaussian_policy(0, gain=0.5, std=0)))
    logged, unlogged = model.predict([0.2, 0.2], [-0.1, 0.3]).next_observations_std[:, 0]
    assert logged < 0.12 and unlogged > 0.3


def test_fit_dynamics_ignores_row_order_origin_and_units():
    log = sample_log(step_linearly, make_gaussian_policy(0))
    expected = pk.fit_dynamics(log).predict([0.3], [0.2])
    moved = log[np.random.default_rng(0).permutation(len(log))]
    moved = moved._replace(
        observations=1e6 + 64 * moved.observations,
        next_observations=1e6 + 64 * moved.next_observations,
        rewards=1e-9 * moved.rewards,
    )
    actual = pk.fit_dynamics(moved).predict([1e6 + 64 * 0.3], [0.2])
    assert_allclose((actual.next_observations - 1e6) / 64, expected.next_observations, atol=1e-5)
    assert_allclose(1e9 * actual.rewards, expected.rewards, atol=1e-5)


def test_make_simulator_samples_noise_and_fixes_each_draw(key):
    model = pk.fit_dynamics(sample_log(step_linearly, make_gaussian_policy(0), 5))

    def sample_next_states(simulator):
        step = jax.vmap(lambda key: simulator.step(key, 0, np.array([0.3]), np.array([1.0]))[0])
        return jax.jit(step)(jax.random.split(key, 4000))[:, 0]

    samples = sample_next_states(model.make_simulator(5))
    assert_allclose(samples.mean(), model.predict([0.3], [1]).next_observations[0, 0], atol=0.01)
    assert_allclose(samples.std(), 0.1, rtol=0.25)
    draw_means = [
        sample_next_states(model.make_simulator(5, jax.random.key(seed))).mean() for seed in (1, 2, 1)
    ]
    assert draw_means[0] == draw_means[2] != draw_means[1]
    assert_allclose(draw_means, 0.54, atol=0.2)


def test_fit_dynamics_uses_given_kernel():
    x, a = np.random.default_rng(0).uniform(-1, 1, (2, 200))
    log = pk.Transitions(x, a, x * a, x, np.zeros(200))
    product = pk.kernels.StateAction(pk.kernels.Linear(), pk.kernels.Linear())
    # Only that kernel extrapolates the product exactly.
    assert_allclose(pk.fit_dynamics(log, kernel=product).predict([3], [1]).rewards, 3, atol=0.01)


def test_kernel_model_keeps_categories_and_integers_valid(key):
    rng = np.random.default_rng(0)
    wards, actions = rng.choice(["icu", "home", "ward"], 600), rng.choice(["stay", "admit"], 600)
    frame = pd.DataFrame({"ward": wards, "days": rng.integers(9, size=600), "age": rng.normal(size=600)})
    successors = frame.assign(ward=np.where(actions == "admit", "icu", wards), days=frame.days + 1)
    model = pk.fit_dynamics(pk.Transitions(frame, actions, frame.age, successors, np.zeros(600)))
    query = pd.DataFrame({"age": [0.5], "days": [3], "ward": ["home"]})
    prediction = model.predict(query, ["admit"])
    actual = dict(zip(model.column_names, prediction.next_observations[0].round(1), strict=True))
    assert actual == {"ward == 'home'": 0, "ward == 'icu'": 1, "ward == 'ward'": 0, "days": 4, "age": 0.5}
    simulated = pk.envs.collect(lambda x: x[:, 4] > 0, model.make_simulator(3)).next_observations
    assert (simulated[:, :4] % 1 == 0).all() and (simulated[:, :3].sum(1) == 1).all()


def test_make_simulator_keeps_cosine_and_sine_on_their_ellipse():
    angles, actions = np.random.default_rng(0).uniform([[-3], [-1]], [[3], [1]], (2, 300))
    next_angles = angles + actions + 0.2 * np.random.default_rng(1).normal(size=300)
    x, next_x = (np.c_[5 + 2 * np.cos(a), np.sin(a)] for a in (angles, next_angles))
    model = pk.fit_dynamics(pk.Transitions(x, actions, x[:, 1], next_x, np.zeros(300)))
    x = pk.envs.collect(lambda x: 0 * x[:, 0], model.make_simulator(30)).observations
    assert_allclose(np.hypot((x[:, 0] - 5) / 2, x[:, 1]), 1, atol=1e-4)


def test_make_simulator_rejects_observations_that_float32_rounds():
    log = sample_log(step_linearly, make_gaussian_policy(0), 5)
    log = log._replace(observations=1e7 + log.observations, next_observations=1e7 + log.next_observations)
    with pytest.raises(ValueError, match="too far from 0"):
        pk.fit_dynamics(log).make_simulator(5)


def test_count_model_matches_frozen_lake(key):
    mdp = pk.envs.finite("FrozenLake-v1", 20)
    policy = 0.5 * mdp.optimal_policy().table[0] + 0.125
    model = pk.fit_dynamics(pk.envs.collect(policy, "FrozenLake-v1", episodes=3000, horizon=20))
    prediction = model.predict([14, 4, 0], [2, 2, 1])
    assert_allclose(prediction.rewards, [1 / 3, 0, 0], atol=0.1)
    assert_allclose(prediction.termination, [1 / 3, 1 / 3, 0], atol=0.1)
    assert_allclose(prediction.next_observations[2], 5 / 3, atol=0.1)
    for draw_key in None, key:
        returns = pk.envs.score(policy, model.make_simulator(20, draw_key), episodes=4000)
        assert abs(returns.mean() - mdp.value(policy)) < 0.02


def build_saved_models():
    """Return the contents of version3-dynamics.pkjax, apart from the predictions."""
    x, a = np.random.default_rng(0).uniform(-1, 1, (2, 12))
    log = pk.Transitions(x, a, x * a, x + a, x > 0.8)
    counted = pk.fit_dynamics(pk.Transitions([0, 1] * 4, [0] * 8, np.arange(8), [1, 0] * 4, [0] * 8))
    models = [pk.fit_dynamics(log), pk.fit_dynamics(log, kernel=pk.kernels.Linear()), counted]
    return {"models": models, "check": models[0].check(log)}


def test_load_restores_predictions(wall_model, tmp_path):
    pk.save(tmp_path / "model.pkjax", wall_model)
    loaded = pk.load(tmp_path / "model.pkjax")
    assert_array_equal(*(np.column_stack(model.predict([0.9], [0.5])) for model in (loaded, wall_model)))
    saved = pk.load(FIXTURE_DIRECTORY / "version3-dynamics.pkjax")
    for model, expected in zip(saved["models"], saved["predictions"], strict=True):
        assert_allclose(np.column_stack(model.predict([1], [0])), np.column_stack(expected), atol=1e-6)


def test_dynamics_reject_invalid_input(wall_model):
    wide_log = pk.Transitions(np.eye(300), np.zeros(300), np.ones(300), np.eye(300) / 2, np.zeros(300))
    for call, message in [
        (lambda: wall_model.predict([0, 0], [0]), "a row for each of the 2"),
        (lambda: wall_model.predict([[0, 0]], [0]), "1 feature"),
        (lambda: wall_model.predict([0], [[0, 0]]), "1 column"),
        (lambda: pk.fit_dynamics({}), "must be a pk.Transitions"),
        (lambda: pk.fit_dynamics(wide_log), "past the limit of 256"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
