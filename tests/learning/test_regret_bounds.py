"""`fitted_reward` (Algorithm 2), and the regret bounds of both algorithms, against exact planning."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.learning import confidence_sets

pytestmark = pytest.mark.no_xla_optimizations
TABULAR_KERNEL = K.StateAction(K.Delta())


def make_normalized_reward_mdp(seed, state_count=8, horizon=4, max_termination=0.0, reward_norm=1.0):
    """Each step's reward has norm `reward_norm` under the delta kernel."""
    rng = np.random.default_rng(seed)
    rewards = rng.normal(size=(horizon, state_count, 2))
    rewards *= reward_norm / np.linalg.norm(rewards, axis=(1, 2), keepdims=True)
    termination_probabilities = max_termination * rng.random((state_count, 2))
    transitions = rng.dirichlet(np.full(state_count, 0.3), (state_count, 2)) * (
        1 - termination_probabilities[..., None]
    )
    return pk.FiniteMDP(
        transitions,
        rng.dirichlet(np.ones(state_count)),
        horizon,
        rewards=rewards,
        ends=termination_probabilities,
    )


def compute_regret(mdp, result):
    return float(mdp.optimal_value() - mdp.value(result.policy))


def run_fitted_reward(mdp, **options):
    return pk.fitted_reward(mdp, design=pk.Measure(mdp.points), **options)


def run_fitted_q(mdp, **options):
    return pk.fitted_q(mdp.simulator(), **options)


@pytest.mark.parametrize("learn", [run_fitted_reward, run_fitted_q])
@pytest.mark.long
def test_regret_decreases_with_samples_and_bound_covers_it(learn):
    mean_regrets = []
    for samples, seed_count in ((1000, 100), (100_000, 8)):
        regrets, bounds = np.zeros((2, seed_count))
        for seed in range(seed_count):
            mdp = make_normalized_reward_mdp(seed)
            result = learn(mdp, samples=samples, key=jax.random.key(seed), kernel=TABULAR_KERNEL, radius=1)
            regrets[seed], bounds[seed] = compute_regret(mdp, result), result.regret_bound(0.95)
            assert result.queries == 4 * samples
            if samples == 100_000:
                negated_min_value = pk.FiniteMDP(
                    mdp.transitions, mdp.initial, 4, rewards=-mdp.rewards
                ).optimal_value()
                assert bounds[seed] < (mdp.optimal_value() + negated_min_value) / 4
                assert abs(result.value - mdp.optimal_value()) < 0.1
        assert np.mean(regrets <= bounds) >= 0.95
        mean_regrets.append(regrets.mean())
    assert mean_regrets[1] < mean_regrets[0] / 10


@pytest.mark.long
def test_regret_bound_covers_nearly_equal_arms():
    # A gap of about one standard error is the hardest case.
    arms = pk.FiniteMDP(np.ones((1, 2, 1)), [1], 1, rewards=[[0, 0.1]])
    results = [
        run_fitted_reward(arms, samples=600, key=jax.random.key(seed), radius=0.1) for seed in range(300)
    ]
    for level in (0.5, 0.9):
        failure_rate = np.mean(
            [compute_regret(arms, result) > result.regret_bound(level) for result in results]
        )
        assert failure_rate <= 1 - level
    assert np.mean([result.regret_bound(0.9) for result in results]) < results[0].regret_bound().trivial


@pytest.mark.parametrize("seed", range(6))
def test_confidence_set_bounds_hold_for_every_policy(seed):
    mdp = make_normalized_reward_mdp(seed, state_count=3, horizon=3, max_termination=0.3)
    rng = np.random.default_rng(seed)
    tables = np.eye(2)[np.reshape(list(itertools.product(range(2), repeat=9)), (-1, 3, 3))]
    policy = np.asarray(mdp.optimal_policy().table, float) if seed % 2 else tables[rng.integers(512)]
    occupancy_differences = np.float64(jax.vmap(mdp.occupancy)(tables) - mdp.occupancy(policy)).reshape(
        512, 3, 6
    )
    value_differences = occupancy_differences.reshape(512, -1) @ mdp.rewards.ravel()
    covariance_factor = rng.normal(size=(6, 6)) * 10.0 ** (seed // 2 - 2)

    expected = (
        value_differences + np.linalg.norm(occupancy_differences @ covariance_factor, axis=(1, 2))
    ).max()
    bound = confidence_sets.bound_regret_over_ellipsoid(
        mdp.dynamics,
        policy,
        mdp.rewards,
        (covariance_factor @ covariance_factor.T).reshape(3, 2, 3, 2),
    )
    assert expected - 1e-6 <= bound <= 3 * expected + 0.02
    widths = np.abs(covariance_factor[:3])
    expected = (value_differences + (abs(occupancy_differences) * widths).sum((1, 2))).max()
    bound = confidence_sets.bound_regret_over_box(mdp.dynamics, policy, mdp.rewards, widths.reshape(3, 3, 2))
    # The bound is the maximum with |a - b| relaxed to a + b - 2 a b, for occupancies a and b.
    occupancy = np.float64(mdp.occupancy(policy)).reshape(3, 6)
    relaxed_differences = (
        occupancy_differences + 2 * occupancy - 2 * occupancy * (occupancy_differences + occupancy)
    )
    assert (
        expected - 1e-6
        <= bound
        == pytest.approx((value_differences + (relaxed_differences * widths).sum((1, 2))).max(), abs=1e-5)
    )


def test_regret_bound_accounts_for_unsampled_pair(key):
    arms = pk.FiniteMDP(np.ones((1, 2, 1)), [1], 1, rewards=[[0.1, 0.99]])
    result = pk.fitted_reward(arms, samples=600, key=key, design=arms.measure([[1, 0]]), radius=1, noise=0.01)
    assert compute_regret(arms, result) == pytest.approx(0.89)
    assert 0.89 <= result.regret_bound() <= result.regret_bound().trivial == 2


def test_fitted_reward_avoids_unsampled_action(key):
    arms = pk.FiniteMDP(np.ones((1, 3, 1)), [1], 1, rewards=[[-1, -2, -50]])
    result = pk.fitted_reward(arms, samples=600, key=key, design=arms.measure([[1, 1, 0]]))
    assert compute_regret(arms, result) == 0
    assert "1 reachable pair(s) were never sampled" in repr(result.regret_bound())


def test_regret_bound_reports_assumptions_and_is_at_most_trivial_bound(key):
    mdp = make_normalized_reward_mdp(0)
    auto_bound = run_fitted_reward(mdp, samples=1000, key=key).regret_bound(0.9)
    assert auto_bound.level == 0.9 and "auto" in repr(auto_bound) and auto_bound < auto_bound.trivial
    reused_result = run_fitted_q(mdp, samples=1000, key=key, kernel=TABULAR_KERNEL, radius=1, reuse=True)
    assert (reused_result.regret_bound(), reused_result.regret_bound().method) == (8, "trivial")
    assert reused_result.regret_bound(reward_range=(-0.5, 0.25)) == 3

    def compute_log_bound(rewards):
        return pk.fitted_q(pk.Transitions([0, 1], [0, 0], rewards, [1, 0], [0, 0]), horizon=5).regret_bound()

    assert compute_log_bound([1, 3]) == 15 and "observed range" in compute_log_bound([1, 3]).assumptions[0]
    assert compute_log_bound([0, 0]) == np.inf


def test_fitted_reward_defaults_to_complexity_design(key):
    # Only the first state is ever reached, so the best design is its two actions.
    mdp = pk.FiniteMDP(
        np.broadcast_to(np.eye(3)[0], (3, 2, 3)), [1, 0, 0], 2, rewards=[[0, 0.5], [1, 1], [1, 1]]
    )
    result = pk.fitted_reward(mdp, samples=1000, key=key)
    assert_allclose(result.design.weights, [0.5, 0.5, 0, 0, 0, 0], atol=0.01)
    assert compute_regret(mdp, result) == 0
    assert_allclose(result.q(0, [0]), [[0.5, 1]], atol=0.2)


def test_fitted_reward_and_fitted_q_are_optimal_without_noise(key):
    mdp = pk.envs.finite("CliffWalking-v1", 20)
    for result in (
        run_fitted_reward(mdp, samples=1000, key=key, noise=0),
        pk.fitted_q(mdp.simulator(0), samples=1000, key=key),
    ):
        assert_allclose([mdp.value(result.policy), result.value], -13, atol=1e-3)
        assert result.regret_bound() < 0.05
    assert result.queries == 1000


@pytest.mark.long
def test_fitted_reward_is_optimal_on_circle_with_action_independent_kernel(key):
    # Proposition 4's MDP for d = 2. Turning towards angle 0 is optimal.
    def step(key, h, angle, action):
        return angle + 0.3 * (1 - 2 * action), jnp.cos(angle), False

    def sample_initial_angle(key):
        return jax.random.uniform(key, minval=-np.pi, maxval=np.pi)

    circle = pk.Simulator(
        step, sample_initial_angle, 2, 6, observe=lambda angle: jnp.array([jnp.cos(angle), jnp.sin(angle)])
    )
    result = pk.fitted_reward(
        circle, samples=1000, key=key, kernel=K.StateAction(K.Laplace(), K.Constant()), noise=0.3
    )
    angles = optimal_angles = np.linspace(-np.pi, np.pi, 200)
    learned_return = optimal_return = 0
    for h in range(6):
        learned_return = learned_return + np.cos(angles).mean()
        optimal_return = optimal_return + np.cos(optimal_angles).mean()
        angles = angles + 0.3 * (1 - 2 * result.policy.act(h, np.c_[np.cos(angles), np.sin(angles)]))
        optimal_angles = optimal_angles - 0.3 * np.sign(optimal_angles)
    assert learned_return > optimal_return - 0.03 and abs(result.value - optimal_return) < 0.4
    assert result.queries == 6000
