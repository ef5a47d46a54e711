"""Similar sizes and equivalent arguments share compiled code, and padding changes no result."""

import contextlib
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference
from support.compile_counts import assert_compiles_once, run_and_count_compilations

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.core import rows
from pkjax._src.design import working_set
from pkjax._src.design.complexity import against_uniform
from pkjax._src.kernels.operators import partition_points
from pkjax._src.mdp import planning
from pkjax._src.mdp.networks import UserNetwork
from pkjax._src.mdp.planning import _DeduplicatedDynamics
from pkjax._src.mdp.policies import NetworkPolicy
from pkjax._src.regression.direct import UniquePoints
from pkjax._src.search.search_problem import build_search_problem, pad_search_problem

pytestmark = pytest.mark.no_xla_optimizations
# No other test module uses this point dimension, so the first call of each test here compiles.
WIDTH = 7
SIZES_IN_ONE_BUCKET = 101, 104, 109, 112
SIZES_IN_ONE_DOUBLING = np.linspace(90, 180, 40, endpoint=False).astype(int).tolist()
STATE_ACTION_KERNEL = K.StateAction(K.Laplace(3.0))


def assert_few_sizes_compile(function):
    counts = run_and_count_compilations(function, SIZES_IN_ONE_DOUBLING)[1]
    assert counts[0] > 0 and np.count_nonzero(counts) <= 6, counts


@contextlib.contextmanager
def disable_padding():
    get_bucket_size = rows.get_bucket_size
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("pkjax.") and vars(module).get("get_bucket_size") is get_bucket_size:
                patch.setattr(module, "get_bucket_size", lambda row_count: row_count)
        yield


def make_points(row_count, width=WIDTH):
    return np.random.default_rng(row_count).normal(size=(row_count, width))


def make_log(row_count):
    """All rewards are positive, and the action counts depend on `row_count`."""
    rng, states = np.random.default_rng(row_count), make_points(row_count)
    actions = rng.integers(3, size=row_count)
    rewards = 5 + np.sin(states[:, 0] * actions) + 0.3 * rng.normal(size=row_count)
    successors = 1.3 * states + 0.3 * rng.normal(size=states.shape)
    terminated, steps = rng.random(row_count) < 0.1, np.arange(row_count) % 10
    return pk.Transitions(states, actions, rewards, successors, terminated, steps=steps)


def make_simulator(scale=0.1):
    def step(key, h, state, action):
        noise = jax.random.normal(key, (WIDTH,))
        return state + scale * noise + action - 0.5, 3 + noise[0] - state[0] ** 2, False

    return pk.Simulator(step, lambda key: jax.random.normal(key, (WIDTH,)), 2, 3)


def make_mdp(state_count, horizon=2, successor_count=3):
    """There are three actions, so the buckets of the pair count differ from those of the state count."""
    rng, transitions = np.random.default_rng(state_count), np.zeros((state_count, 3, state_count))
    for pair in np.ndindex(state_count, 3):
        successors = rng.choice(state_count, successor_count, replace=False)
        transitions[pair][successors] = rng.dirichlet(np.ones(successor_count))
    rewards, features = rng.normal(size=(state_count, 3)), make_points(state_count)
    return pk.FiniteMDP(transitions, np.eye(state_count)[-1], horizon, rewards=rewards, features=features)


def enumerate_occupancies(mdp):
    """Return the occupancies [J, S * A] of every deterministic policy of `make_mdp` at horizon 2."""
    rows = [np.outer(mdp.initial, action).ravel() for action in np.eye(3)]
    for states in mdp.transitions[-1]:
        for actions in itertools.product(range(3), repeat=3):
            table = np.zeros(mdp.shape)
            table[states > 0, actions] = states[states > 0]
            rows.append(table.ravel())
    return np.array(rows)


def compute_max_response(mdp, weights, eps):
    states, actions = mdp.points[:, :-1], mdp.points[:, -1]
    gram = reference.compute_gram("Laplace", states, None, 3.0) * (actions[:, None] == actions)
    return reference.compute_responses(gram, enumerate_occupancies(mdp), weights, eps).max()


@pytest.fixture(scope="module")
def greedy_policy():
    return pk.fitted_q(make_log(101), horizon=3).policy


def make_closure_kernel(scales):
    return lambda x, y: jnp.exp(-(((x - y) / scales) ** 2).sum() / 2)


@pytest.mark.parametrize("distinct_count", [37, 700])
def test_unique_points_pads_with_zero_weights(distinct_count):
    points, targets = np.arange(700.0)[:, None] % distinct_count, np.sin(np.arange(700, dtype=np.float32))
    unique_points = UniquePoints.create(points, np.full(700, 1 / 700))
    assert (len(unique_points.points), len(unique_points.row_weights)) == (
        rows.get_bucket_size(distinct_count),
        768,
    )
    assert unique_points.weighted_row_count == 700 and not unique_points.weights[distinct_count:].any()
    means = unique_points.aggregate_targets(rows.pad_with_copies(targets, 768))[0]
    labels = points[:, 0].astype(int)
    assert_allclose(means[:distinct_count], np.bincount(labels, targets) / np.bincount(labels), atol=1e-6)


@pytest.mark.parametrize("action_count", [2, 5])
def test_partition_points_has_one_shape_for_balanced_actions(action_count):
    rng = np.random.default_rng(0)
    samples = (np.c_[np.zeros(4096), rng.integers(action_count, size=4096)] for _ in range(50))
    ((group_count, block_size),) = {
        partition_points(STATE_ACTION_KERNEL, [points])[0].indices.shape for points in samples
    }
    assert group_count == action_count and group_count * block_size <= 1.12 * 4096


def test_check_size_ignores_padding_rows():
    (blocks,) = partition_points(K.Laplace(), [rows.pad_with_copies(make_points(100), 112)])
    blocks.check_size("nu", 100, row_count=100)
    with pytest.raises(ValueError, match="nu has 100 points"):
        blocks.check_size("nu", 99, row_count=100)


def test_fitted_q_on_a_log_matches_algorithm_3_and_compiles_once():
    def run_fitted_q(row_count):
        return pk.fitted_q(make_log(row_count), horizon=3, kernel=STATE_ACTION_KERNEL, radius=9)

    def compute_gram(x, y):
        return reference.compute_gram("Laplace", x[:, :-1], y[:, :-1], 3.0) * (x[:, -1:] == y[:, -1])

    for row_count, result in zip(
        SIZES_IN_ONE_BUCKET, assert_compiles_once(run_fitted_q, SIZES_IN_ONE_BUCKET), strict=True
    ):
        log = make_log(row_count)
        outcomes = [(log.rewards, log.next_observations, log.terminated)]
        q = reference.run_q_iteration(compute_gram, log.points, outcomes, [27, 18, 9], range(3))
        assert_allclose(result.q(0, make_points(21)), q(0, make_points(21)), rtol=1e-5)
        assert_allclose(result.value, q(0, log.observations[log.starts]).max(1).mean(), rtol=1e-5)


@pytest.mark.long
def test_fitted_q_compiles_for_few_sizes():
    assert_few_sizes_compile(lambda row_count: pk.fitted_q(make_log(row_count), horizon=4).value)


def test_fitted_q_cross_validation_ignores_padding(greedy_policy):
    with disable_padding():
        expected = pk.fitted_q(make_log(101), horizon=3).policy
    assert (len(expected.basis.centers.high), len(greedy_policy.basis.centers.high)) == (101, 112)
    assert_allclose(greedy_policy.values.unsupported_value, expected.values.unsupported_value, rtol=1e-6)
    assert_allclose(greedy_policy.q(0, make_points(21)), expected.q(0, make_points(21)), rtol=1e-5)


def test_fitted_q_on_a_simulator_ignores_padding_and_compiles_once(key):
    def run_fitted_q(samples):
        design = pk.Box(-np.ones(WIDTH), np.ones(WIDTH))
        return pk.fitted_q(make_simulator(), samples=samples, key=key, design=design)

    actual = assert_compiles_once(run_fitted_q, SIZES_IN_ONE_BUCKET)[0]
    with disable_padding():
        expected = run_fitted_q(SIZES_IN_ONE_BUCKET[0])
    assert actual.queries == expected.queries == 3 * SIZES_IN_ONE_BUCKET[0]
    assert_allclose(actual.value, expected.value, rtol=1e-5)
    assert_allclose(actual.regret_bound(), expected.regret_bound(), rtol=1e-6)


@pytest.mark.long
def test_fitted_q_exploration_compiles_once(key):
    assert_compiles_once(lambda samples: pk.fitted_q(make_simulator(), samples=samples, key=key), (390, 440))


def test_fitted_reward_compiles_once(key):
    mdp = pk.FiniteMDP(
        np.full((9, 2, 9), 1 / 9), np.eye(9)[0], 2, rewards=np.eye(9, 2), features=make_points(9)
    )
    options = {"key": key, "design": pk.Measure(mdp.points), "noise": 0, "radius": 100}
    results = assert_compiles_once(lambda n: pk.fitted_reward(mdp, samples=n, **options), SIZES_IN_ONE_BUCKET)
    assert [result.queries for result in results] == [2 * n for n in SIZES_IN_ONE_BUCKET]
    assert_allclose([result.value for result in results], 1 + 2 / 9, rtol=1e-4)


def test_greedy_policy_matches_single_rows_and_compiles_once(greedy_policy):
    def evaluate_policy(row_count):
        x, policy = make_points(row_count), greedy_policy
        selected_q = policy.q(1, x, np.arange(row_count) % 3)
        return policy.q(1, x), selected_q, policy.value(1, x), policy.act(1, x), policy.act_all_steps(x, 2)

    q, selected_q, values, actions, all_actions = assert_compiles_once(evaluate_policy, SIZES_IN_ONE_BUCKET)[
        0
    ]
    expected = np.vstack([greedy_policy.q(1, row) for row in make_points(101)])
    assert_allclose(q, expected, rtol=1e-6)
    assert_allclose(selected_q, expected[np.arange(101), np.arange(101) % 3], rtol=1e-6)
    assert_allclose(values, expected.max(1), rtol=1e-6)
    assert_array_equal([actions, all_actions[1]], [expected.argmax(1)] * 2)


def test_table_policy_matches_categorical_and_compiles_for_few_sizes(key):
    table = np.random.default_rng(0).dirichlet(np.ones(WIDTH), (1, 4))
    policy = pk.FiniteMDP(np.full((4, WIDTH, 4), 0.25), np.eye(4)[0], 1, rewards=table[0]).optimal_policy()
    policy = policy._replace(table=table)
    assert_few_sizes_compile(
        lambda n: [policy.act(0, np.arange(n) % 4, action_key) for action_key in (None, key)]
    )
    states = np.arange(101) % 4
    assert_array_equal(policy.act(0, states), table[0, states].argmax(1))
    assert_array_equal(policy.act(0, states, key), jax.random.categorical(key, np.log(table[0, states])))


def test_network_policy_matches_its_network_and_compiles_once():
    network = UserNetwork.from_policy(
        (lambda key: jnp.eye(3, WIDTH), lambda params, step, x: params @ x), WIDTH, 3
    )
    policy = NetworkPolicy(
        network, np.eye(3, WIDTH, dtype=np.float32), np.int32(0), np.float32(0), 3, 2, WIDTH
    )
    actions = assert_compiles_once(lambda n: policy.act(0, make_points(n)), SIZES_IN_ONE_BUCKET)[0]
    assert_array_equal(actions, make_points(101)[:, :3].argmax(1))


def test_measure_sample_matches_choice_and_compiles_once(key):
    def make_measure(size):
        return pk.Measure(make_points(size), 1 + np.arange(size) % 3)

    samples = assert_compiles_once(lambda n: make_measure(n).sample(key, 7 * n), (101, 104, 109))[0]
    measure = make_measure(101)
    assert_array_equal(samples, measure.points[jax.random.choice(key, 101, (707,), p=measure.weights)])


def test_evaluate_ignores_padding_and_compiles_once(greedy_policy):
    actual = assert_compiles_once(lambda n: pk.evaluate(greedy_policy, make_log(n)), SIZES_IN_ONE_BUCKET)[1]
    with disable_padding():
        expected = pk.evaluate(greedy_policy, make_log(SIZES_IN_ONE_BUCKET[1]))
    assert_allclose([actual.low, actual.high], [expected.low, expected.high], rtol=1e-6)
    assert_allclose(actual.value, expected.value, rtol=1e-6)


def test_worst_case_over_points_matches_enumeration_and_compiles_once(key):
    def run_search(size):
        family, nu = pk.families.Points(make_points(size)[: size - 80]), pk.Measure(make_points(size))
        return pk.worst_case(family, nu, kernel=K.Laplace(3.0), eps=0.1, key=key)

    for size, result in zip(
        SIZES_IN_ONE_BUCKET, assert_compiles_once(run_search, SIZES_IN_ONE_BUCKET), strict=True
    ):
        # The first rows of nu are the family's points.
        gram = reference.compute_gram("Laplace", make_points(size), None, 3.0)
        weights = np.full(size, 1 / size)
        expected = reference.compute_responses(gram, np.eye(size - 80, size), weights, 0.1)
        assert result.index == expected.argmax()
        assert_allclose([result.lower, result.upper], expected.max(), rtol=1e-4)


def test_search_problem_does_not_pad_a_table_over_the_pairs():
    mdp = pk.FiniteMDP(np.full((4, 2, 4), 0.25), np.eye(4)[0], 1, features=[0, 1, 2, 2])
    problems = [
        pad_search_problem(build_search_problem((mdp,), STATE_ACTION_KERNEL, "nu", mdp.points[:size]))
        for size in (6, 5)
    ]
    assert [len(problem.nu.points) for problem in problems] == [6, 16]


@pytest.mark.parametrize("successor_count", [3, 40], ids=["sparse", "dense"])
def test_planning_matches_numpy_and_compiles_once(successor_count):
    def check_planning(state_count):
        mdp = make_mdp(state_count, 2, successor_count)
        last_values = mdp.rewards.max(1)
        q = mdp.rewards + mdp.transitions @ last_values
        policy = mdp.optimal_policy()
        assert_array_equal(np.asarray(policy.table).argmax(2), [q.argmax(1), mdp.rewards.argmax(1)])
        assert_allclose([mdp.optimal_value(), mdp.value(policy)], q[-1].max(), rtol=1e-6)
        expected_states = mdp.transitions[-1, q[-1].argmax()]
        assert_allclose(np.sum(np.asarray(mdp.occupancy(policy))[1], 1), expected_states, atol=1e-6)
        means = np.append(mdp.transitions[-1] @ mdp.features[:, 0], mdp.features[-1, 0])
        assert_allclose(pk.seminorm(lambda z: z[:, 0], mdp), abs(means).max(), rtol=1e-6)

    assert_compiles_once(check_planning, (41, 44, 48))


def test_pad_states_preserves_pair_means_of_repeated_dynamics(x64):
    rng = np.random.default_rng(0)
    row_indices, pair_values = rng.integers(9, size=(11, 3)), rng.random((12, 12))
    dynamics = _DeduplicatedDynamics(np.full(11, 1 / 11), rng.dirichlet(np.ones(11), (1, 9)), 2, row_indices)
    padded = dynamics.pad_states()
    assert padded.probabilities.shape == (1, 10, 12)
    bound_means = jax.jit(planning.bound_two_copy_means)
    assert_allclose(
        bound_means(padded, pair_values), bound_means(dynamics, pair_values[:11, :11]), rtol=1e-12
    )


@pytest.mark.parametrize(
    "kernel", [STATE_ACTION_KERNEL, K.Laplace(), K.Delta(), K.StateAction(K.Delta(), K.Laplace())]
)
def test_search_problem_has_one_shape_per_bucket_of_state_counts(kernel):
    mdps = map(make_mdp, range(41, 49))
    problems = [pad_search_problem(build_search_problem((mdp,), kernel, "nu", mdp.points)) for mdp in mdps]
    assert len({str(jax.tree.map(np.shape, problem)) for problem in problems}) == 1


def test_worst_case_over_an_mdp_matches_enumeration_and_compiles_once(key):
    def run_search(state_count):
        mdp = make_mdp(state_count)
        nu = mdp.measure(np.exp(mdp.rewards))
        result = pk.worst_case(mdp, nu, kernel=STATE_ACTION_KERNEL, eps=0.1, key=key)
        expected = compute_max_response(mdp, nu.weights, 0.1)
        assert_allclose([result.lower, result.value], expected, rtol=1e-4)
        assert result.upper >= expected and result.policy.table.shape == (2, state_count, 3)
        assert_array_equal(result.rho.points, mdp.points)

    assert_compiles_once(run_search, (41, 44, 48))


def test_complexity_over_points_matches_closed_form_and_compiles_once(key):
    def compute_complexity(point_count):
        family, options = pk.families.Points(make_points(point_count)), {"kernel": K.Delta(), "key": key}
        result = pk.complexity(family, eps=0.01, **options)
        assert_allclose([result.lower, result.upper], 0.01 * point_count**0.5, rtol=2e-3)
        assert_array_equal(result.design.points, family.points)
        assert result.certificate.witnesses.shape == (point_count, point_count) and result.verify()
        assert_allclose(against_uniform(family, result, **options).matching_budget, 1e4, rtol=1e-2)

    assert_compiles_once(compute_complexity, SIZES_IN_ONE_BUCKET)


@pytest.mark.long
def test_complexity_over_an_mdp_brackets_its_design_and_compiles_once(key, monkeypatch):
    monkeypatch.setattr(working_set, "enumerate_occupancies", lambda *_: None)

    def compute_complexity(state_count):
        mdp = make_mdp(state_count)
        result = pk.complexity(mdp, kernel=STATE_ACTION_KERNEL, eps=0.1, key=key, max_rounds=4)
        expected = compute_max_response(mdp, result.design.weights, 0.1)
        assert_allclose(result.found, expected, rtol=1e-4)
        assert result.lower <= expected <= result.upper and result.verify()
        return result.certificate.multipliers

    (multipliers,) = assert_compiles_once(compute_complexity, (17, 19, 20))[0]
    assert multipliers.vectors.shape[2] == 17 * 3


@pytest.mark.long
def test_next_samples_with_a_model_selects_unlogged_pairs_and_compiles_once(key):
    def select_queries(state_count):
        mdp = make_mdp(state_count)
        # The log has every pair but the start state's last action.
        states, actions = np.divmod(np.arange(3 * state_count - 1).repeat(20), 3)
        x = mdp.features[states]
        log = pk.Transitions(x, actions, np.zeros(len(x)), x, np.ones(len(x), bool))
        queries = pk.coverage(log, mdp, kernel=STATE_ACTION_KERNEL, key=key).next_samples(2)
        assert_array_equal(queries, mdp.points[[-1, -1]])

    assert_compiles_once(select_queries, (41, 44, 48))


@pytest.mark.long
def test_worst_case_over_listed_measures_compiles_once(key):
    nu = pk.Measure(make_points(101))

    def make_measures(size):
        return [pk.Measure(make_points(size - i) + np.sin(i)) for i in range(9 + size % 2)]

    def run_search(size):
        family = pk.families.Listed(make_measures(size))
        return pk.worst_case(family, nu, kernel=K.Laplace(), eps=0.1, key=key)

    result = assert_compiles_once(run_search, (106, 109))[0]
    expected = [reference.compute_response("Laplace", rho, nu, 0.1) for rho in make_measures(106)]
    assert result.index == np.argmax(expected) and len(result.rho.points) == 106 - result.index
    assert_allclose([result.lower, result.upper], max(expected), rtol=1e-4)


@pytest.mark.long
def test_coverage_hides_padding_states_and_compiles_once(key):
    sizes = 330, 384
    results = assert_compiles_once(lambda n: pk.coverage(make_log(n), key=key, horizon=2), sizes)
    for size, result in zip(sizes, results, strict=True):
        assert result.model.shape == result.policy.table.shape[1:] == (size // 24, 3)
        assert_allclose(
            result.rho.weights, result.model.occupancy(result.policy)[result.step].ravel(), atol=1e-6
        )
        nu = pk.Measure(make_log(size).points)
        points = np.vstack([nu.points, result.rho.points])
        gram = np.float64(pk.gram(result.kernel, points))
        rho_weights = np.pad(result.rho.weights, (size, 0))
        nu_weights = np.pad(nu.weights, (0, size // 24 * 3))
        expected = reference.compute_responses(gram, rho_weights, nu_weights, result.eps)[0]
        assert_allclose(result.lower, expected, rtol=1e-3)


def test_seminorm_over_density_ratios_matches_closed_form_and_compiles_once():
    def compute_seminorm(size):
        family = pk.families.DensityRatio(pk.Measure(make_points(size)), 1.01)
        return pk.seminorm(lambda z: 9 + z[:, 0], family)

    values = 9 + make_points(101)[:, 0]
    expected = values.mean() + (1.01**2 - 1) ** 0.5 * values.std()
    assert_allclose(assert_compiles_once(compute_seminorm, SIZES_IN_ONE_BUCKET)[0], expected, rtol=1e-5)


def test_response_in_a_space_matches_the_linear_kernel_and_compiles_once():
    def compute_response(size):
        rho, nu = pk.Measure(make_points(size - 80) + 1), pk.Measure(make_points(size))
        result = pk.response(rho, nu, space=pk.spaces.Lp(2), eps=0.5)
        assert result.g.shape == result.witness(nu.points).shape == (size,)
        assert_allclose(result.value, reference.compute_response("Linear", rho, nu, 0.5), rtol=1e-3)

    assert_compiles_once(compute_response, SIZES_IN_ONE_BUCKET)


def test_mercer_matches_eigvalsh_and_compiles_once():
    def compute_spectrum(size):
        return pk.theory.mercer(K.Laplace(3.0), pk.Measure(make_points(size)))

    expected = np.linalg.eigvalsh(reference.compute_gram("Laplace", make_points(101), None, 3.0) / 101)[::-1]
    assert_allclose(
        assert_compiles_once(compute_spectrum, SIZES_IN_ONE_BUCKET)[0].eigenvalues, expected, rtol=1e-9
    )


def test_sphere_walk_greedy_policy_compiles_once():
    policy = pk.theory.SphereWalk(WIDTH, 3, 0.1).greedy(np.ones(WIDTH))
    actions = assert_compiles_once(lambda n: policy.act(0, make_points(n)), SIZES_IN_ONE_BUCKET)[0]
    assert_array_equal(actions, [policy.act(0, point) for point in make_points(101)])


def test_function_kernel_shares_code_between_captured_arrays():
    points, values = np.float32(make_points(5)), (1, 2, 3)
    grams = assert_compiles_once(
        lambda value: pk.gram(make_closure_kernel(np.full(WIDTH, value, np.float32)), points), values
    )
    assert_allclose(
        grams, [reference.compute_gram("Gaussian", points, None, value) for value in values], atol=1e-6
    )
    with jax.checking_leaks():
        jax.grad(lambda scales: pk.gram(make_closure_kernel(scales), points).sum())(jnp.ones(WIDTH))


def test_features_kernel_shares_code_only_between_equal_functions():
    points = make_points(5)

    def compute_gram(scale):
        return pk.gram(K.Features(lambda params, z: jnp.tanh(scale * params @ z), points[:3]), points)

    scales = 0.1, 0.1, 0.2
    grams, counts = run_and_count_compilations(compute_gram, scales)
    assert counts[0] > 0 and counts[1] == 0
    features = [np.tanh(scale * points @ points[:3].T) for scale in scales]
    assert_allclose(grams, [matrix @ matrix.T for matrix in features], atol=1e-5)


@pytest.mark.long
def test_worst_case_shares_code_between_inline_optimizers_and_families(key):
    def run_search(learning_rate):
        family = pk.families.Parametric(
            lambda x: pk.Measure(x), lambda key: jax.random.normal(key, (1, WIDTH))
        )
        options = {"kernel": K.Laplace(9.0), "eps": 0.1, "key": key, "starts": 2, "iterations": 3}
        return pk.worst_case(
            family, pk.Measure(make_points(9)), optimizer=optax.adam(learning_rate), **options
        ).history

    histories, counts = run_and_count_compilations(run_search, (0.1, 0.1, 0.5))
    assert counts[0] > 0 and counts[1] == 0
    assert histories[0][-1] == histories[1][-1] != histories[2][-1]
