"""`fitted_q` against Algorithm 3 as printed, exact planning and closed forms."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference

import pkjax as pk
from pkjax import kernels as K

pytestmark = pytest.mark.no_xla_optimizations
STATES = np.linspace(-1, 1, 9)[:, None] * [1, -0.5]


def sample_log_columns(n, continuous=False, seed=0):
    rng = np.random.default_rng(seed)
    states = rng.uniform(-1, 1, (n, 2))
    actions = rng.uniform(0, 2, n) if continuous else rng.integers(3, size=n)
    next_states = 0.8 * states + 0.2 * (actions[:, None] - 1) + 0.05 * rng.normal(size=(n, 2))
    return (
        states,
        actions,
        np.sin(3 * states[:, 0] * actions) - states[:, 1] ** 2,
        next_states,
        rng.random(n) < 0.1,
    )


def compute_per_action_gram(a, b):
    return reference.compute_gram("Laplace", a[:, :-1], b[:, :-1]) * (a[:, -1:] == b[:, -1])


def compute_joint_gram(a, b):
    return reference.compute_gram("Matern52", a, b)


@pytest.mark.parametrize(
    "n, kernel, compute_gram",
    [
        (90, K.StateAction(K.Laplace()), compute_per_action_gram),
        (90, K.Matern52(), compute_joint_gram),
        (3300, K.StateAction(K.Laplace()), compute_per_action_gram),
    ],
)
@pytest.mark.long
def test_fitted_q_on_log_matches_algorithm_3(n, kernel, compute_gram):
    states, actions, *outcome = columns = sample_log_columns(n)
    result = pk.fitted_q(pk.Transitions(*columns), horizon=4, kernel=kernel, radius=1.5, discount=0.9)
    expected_q = reference.run_q_iteration(
        compute_gram, np.c_[states, actions], [outcome], [6, 4.5, 3, 1.5], range(3), 0.9
    )
    for step in (0, 3):
        assert_allclose(result.q(step, STATES), expected_q(step, STATES), atol=3e-4 if n > 1000 else 1e-5)
    assert result.policy.act(0, STATES).tolist() == expected_q(0, STATES).argmax(1).tolist()
    assert result.policy.act(0, STATES[2]) == expected_q(0, STATES)[2].argmax()
    assert result.queries == 0


@pytest.mark.parametrize("kernel", [K.Matern52(), K.StateAction(K.Laplace(), K.Linear() + K.Constant())])
def test_fitted_q_maximum_over_action_box_matches_grid(kernel):
    states, actions, *outcome = columns = sample_log_columns(60, continuous=True)
    result = pk.fitted_q(
        pk.Transitions(*columns, action_space=pk.Box(0, 2)), horizon=2, kernel=kernel, radius=[9, 5]
    )

    def compute_linear_action_gram(a, b):
        return reference.compute_gram("Laplace", a[:, :-1], b[:, :-1]) * (1 + a[:, -1:] * b[:, -1])

    grid = np.linspace(0, 2, 1001)
    compute_gram = compute_joint_gram if isinstance(kernel, K.Matern52) else compute_linear_action_gram
    expected = reference.run_q_iteration(compute_gram, np.c_[states, actions], [outcome], [9, 5], grid)(
        0, STATES
    )
    assert_allclose(result.policy.value(0, STATES), expected.max(1), atol=1e-4)
    assert_allclose(result.policy.act(0, STATES)[:, 0], grid[expected.argmax(1)], atol=2e-3)
    assert_allclose(result.q(0, STATES, grid[:9]), expected.diagonal(), atol=1e-4)


def test_fitted_q_under_jit_matches_eager():
    log = pk.Transitions(*sample_log_columns(90), episodes=np.arange(90) // 10)

    def run_fitted_q(log):
        return pk.fitted_q(log, horizon=4)

    traced = jax.jit(run_fitted_q)(log)
    eager = run_fitted_q(log)
    assert_allclose(traced.q(0, STATES), eager.q(0, STATES), atol=2e-3)
    assert_allclose([traced.value, eager.value], eager.q(0, log.observations[::10]).max(1).mean(), atol=2e-3)
    act = jax.jit(jax.vmap(lambda policy, step, state: policy.act(step, state), (None, None, 0)))
    assert act(eager.policy, 1, STATES).tolist() == eager.policy.act(1, STATES).tolist()
    with pytest.raises(NotImplementedError, match="no derivative"):
        jax.grad(lambda discount: pk.fitted_q(log, horizon=4, discount=discount).value)(0.9)


@pytest.mark.long
def test_fitted_q_with_long_horizon_and_large_log_matches_algorithm_3_under_jit():
    states, actions, *outcome = columns = sample_log_columns(2100)

    @jax.jit
    def compute_initial_q(log):
        return pk.fitted_q(log, horizon=60, kernel=K.StateAction(K.Laplace()), radius=0.5).q(0, STATES)

    gram_cache = {}

    def compute_cached_gram(a, b):
        if a.tobytes() not in gram_cache:
            gram_cache[a.tobytes()] = compute_per_action_gram(a, b)
        return gram_cache[a.tobytes()]

    expected_q = reference.run_q_iteration(
        compute_cached_gram, np.c_[states, actions], [outcome], np.arange(60, 0, -1) / 2, range(3)
    )
    assert_allclose(compute_initial_q(pk.Transitions(*columns)), expected_q(0, STATES), atol=2e-3)


def test_fitted_q_with_full_rank_matches_exact_fit():
    log = pk.Transitions(*sample_log_columns(90))
    options = {"horizon": 4, "kernel": K.StateAction(K.Laplace()), "radius": 1.5}
    result = pk.fitted_q(log, rank=90, **options)
    assert result.rank == 90
    assert_allclose(result.q(0, STATES), pk.fitted_q(log, **options).q(0, STATES), atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"kernel": K.Delta(), "radius": 10}, {"kernel": K.Laplace(), "radius": 1}]
)
def test_fitted_q_avoids_unlogged_action(options):
    log = pk.Transitions([0, 0, 1, 1], [1, 2, 1, 1], [-1, -2, -1, -1], [1, 0, 0, 0], [0] * 4, action_space=4)
    result = pk.fitted_q(log, horizon=3, **options)
    actions = result.policy.act(0, [0, 1]).tolist()
    assert actions == result.q(0, [0, 1]).argmax(1).tolist() and set(actions) <= {1, 2}
    if options.get("radius") != 1:
        assert actions == [1, 1]
        assert_allclose(result.q(0, [0, 1])[:, 1], -3, rtol=1e-4)


def test_fitted_q_recovers_expert_return_from_tabular_log():
    mdp = pk.envs.finite("CliffWalking-v1", 30)
    env = gymnasium.make("CliffWalking-v1")
    rng = np.random.default_rng(0)
    expert_actions = mdp.optimal_policy().table[0].argmax(1).tolist()
    rows = []
    state, _ = env.reset(seed=0)
    for _ in range(160):
        action = expert_actions[state] if rng.random() < 0.9 else rng.integers(4)
        next_state, reward, terminated, _, _ = env.step(action)
        rows.append((state, action, reward, next_state, terminated))
        state = env.reset()[0] if terminated else next_state
    policy = pk.fitted_q(pk.Transitions(*zip(*rows, strict=True)), horizon=30).policy
    assert_allclose([mdp.value(policy), *policy.value(0, [36])], -13, atol=1e-3)


def test_fitted_q_bootstraps_at_timeout_but_not_at_termination():
    log = pk.Transitions([0, 1], [0, 0], [1, 1], [0, np.nan], [False, True])
    assert_allclose(pk.fitted_q(log, horizon=5).q(0, [0, 1])[:, 0], [5, 1], rtol=1e-5)


def make_walk_simulator(noise=0.0, bonus_step=None):
    def step(key, h, x, action):
        reward = -(x**2) + (0 if bonus_step is None else 5.0 * (h == bonus_step))
        return (
            0.8 * x + 0.3 * (action - 1) + (noise * jax.random.normal(key) if noise else 0),
            reward,
            x > 0.9,
        )

    return pk.Simulator(step, lambda key: 0.5, 3, 4)


def test_fitted_q_on_simulator_matches_algorithm_3(key):
    states = np.linspace(-1, 1, 20)
    kernel = K.StateAction(K.Laplace())
    result = pk.fitted_q(
        make_walk_simulator(bonus_step=2),
        samples=60,
        key=key,
        design=pk.Measure(states),
        kernel=kernel,
        radius=3,
    )
    x = np.repeat(states, 3)
    a = np.tile(np.arange(3), 20)
    batches = [(5 * (h == 2) - x**2, 0.8 * x + 0.3 * (a - 1), x > 0.9) for h in range(4)]
    expected_q = reference.run_q_iteration(
        compute_per_action_gram, np.c_[x, a], batches, [12, 9, 6, 3], range(3)
    )
    assert_allclose(result.q(0, states), expected_q(0, states), atol=1e-4)
    assert_allclose(result.value, expected_q(0, [0.5]).max(), atol=1e-4)
    assert_allclose(result.design.points, np.c_[x, a])


def test_fitted_q_counts_queries(key):
    def count_queries(simulator, **options):
        return pk.fitted_q(simulator, samples=61, key=key, design=pk.Box(-1, 1), **options).queries

    assert [
        count_queries(make_walk_simulator()),
        count_queries(make_walk_simulator(0.1)),
        count_queries(make_walk_simulator(0.1), reuse=True),
    ] == [61, 244, 61]


@pytest.mark.parametrize(
    "kind, batch_count", [("deterministic", 2), ("key_dependent", 4), ("step_dependent", 4), ("host_rng", 4)]
)
def test_fitted_q_requeries_python_simulator_only_if_random_or_step_dependent(kind, batch_count, key):
    calls = []
    rng = np.random.default_rng(0)

    def step(key, h, x, action):
        x = float(x)
        reward_offsets = {
            "deterministic": lambda: 0,
            "key_dependent": lambda: 1e-9 * int(jax.random.key_data(key)[1] % 1000),
            "step_dependent": lambda: 5 if h == 2 else 0,
            "host_rng": lambda: 1e-6 * rng.random(),
        }
        reward = reward_offsets[kind]() + action
        calls.append(x)
        return x, reward, False

    result = pk.fitted_q(pk.Simulator(step, lambda key: 0.5, 3, 4), samples=60, key=key, design=pk.Box(-1, 1))
    assert result.queries == len(calls) == 60 * batch_count
    assert_allclose(result.value, 8 + 5 * (kind == "step_dependent"), atol=0.01)


def test_fitted_q_does_not_trace_host_rng(key):
    rng = np.random.default_rng(0)
    simulator = pk.Simulator(
        lambda key, h, x, a: (x, 10.0 * (rng.random() < 0.1), False), lambda key: 0.0, 1, 2
    )
    for _ in range(5):
        assert abs(pk.fitted_q(simulator, samples=1000, key=key, design=pk.Measure([0])).value - 2) < 0.5


def test_fitted_q_accepts_integer_and_list_states(key):
    def step_on_host(key, h, x, action):
        return float(x) + 0.3 * (action - 0.5), 0.0, False

    def step_counter(key, h, state, action):
        return int(state) + 1, [1.0, 2.0, 3.0][state], False

    def step_vector(key, h, state, action):
        return state + jnp.array([1.0, 0.0]), state[0], False

    integer_start_simulator = pk.Simulator(step_on_host, lambda key: 0, 2, 2)
    for design in (pk.Box(0, 1), lambda key, n: np.linspace(0, 1, n)):
        states = pk.fitted_q(integer_start_simulator, samples=60, key=key, design=design).design.points[:, 0]
        assert len(np.unique(states)) == 30 and states.max() > 0.9
    for simulator, expected in (
        (pk.Simulator(step_counter, lambda key: 0, 1, 3), 6),
        (pk.Simulator(step_vector, lambda key: [0, 0], 1, 3), 3),
    ):
        assert_allclose(pk.fitted_q(simulator, samples=60, key=key).value, expected, rtol=1e-4)


def test_fitted_q_resamples_each_step_unless_reuse(key):
    simulator = pk.Simulator(lambda key, h, x, a: (x, jax.random.normal(key), True), lambda key: 0, 1, 3)
    for reuse, unique_count in ((False, 3), (True, 1)):
        result = pk.fitted_q(simulator, samples=20, key=key, kernel=K.Delta(), radius=100, reuse=reuse)
        assert len({float(result.q(step, [0])[0, 0]) for step in range(3)}) == unique_count


def test_fitted_q_explores_all_states_of_chain(key):
    def step(key, h, state, action):
        position = jnp.clip(state["position"] + 2 * action - 1, 0, 14)
        return {"position": position}, 1.0 * (position == 14) + 0.01 * (position == 0), False

    result = pk.fitted_q(pk.Simulator(step, lambda key: {"position": 0}, 2, 16), samples=300, key=key)
    assert_allclose(result.value, 3, atol=1e-3)
    assert np.unique(result.design.points[:, 0]).tolist() == list(range(15))


@pytest.mark.long
def test_fitted_q_matches_riccati_solution(key):
    def step(key, h, x, action):
        return x + action, -(x**2 + action**2).sum(), False

    simulator = pk.Simulator(step, lambda key: jax.random.uniform(key, (1,), minval=-1), pk.Box(-1, 1), 3)
    result = pk.fitted_q(simulator, samples=2000, key=key)
    x = np.linspace(-0.9, 0.9, 7)
    # The cost to go is x^2, 1.5 x^2 and 1.6 x^2, and the first action is -0.6 x.
    assert_allclose(result.policy.act(0, x)[:, 0], -0.6 * x, atol=0.02)
    assert_allclose(result.policy.value(0, x), -1.6 * x**2, atol=0.01)


def test_fitted_q_learns_two_dimensional_actions_from_log():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (900, 1))
    actions = rng.uniform(-1, 1, (900, 2))
    rewards = -((actions - x * [0.5, -2]) ** 2).sum(1)
    log = pk.Transitions(x, actions, rewards, x, np.ones(900), action_space=pk.Box(-1, [1, 1]))
    test_states = np.array([[-0.8], [0.1], [0.7]])
    assert_allclose(
        pk.fitted_q(log, horizon=1).policy.act(0, test_states),
        (test_states * [0.5, -2]).clip(-1, 1),
        atol=0.08,
    )


@pytest.mark.parametrize("env_id, min_score", [("MountainCar-v0", -110), ("CartPole-v1", 475)])
@pytest.mark.long
def test_fitted_q_defaults_solve_classic_control(env_id, min_score, key):
    result = pk.fitted_q(pk.envs.simulator(env_id), samples=4000, key=key)
    score = pk.envs.score(result.policy, env_id, episodes=10).mean()
    assert score >= min_score
    assert abs(result.value / score - 1) < 0.15
