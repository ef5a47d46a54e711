"""`complexity` with episodic access, against closed forms, enumeration and a direct search over policies."""

import itertools
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from support import reference
from support.mdps import (
    PAIR_KERNEL,
    compute_pair_gram,
    enumerate_step_responses,
    make_random_problem,
    stack_occupancies,
)

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.core.precision import float64_context
from pkjax._src.design import design_spaces, working_set

pytestmark = pytest.mark.default_xla_settings
# Action 0 reaches state 1 with probability 1/4, and every other outcome terminates the episode.
RARE_STATE_MDP = pk.FiniteMDP([[[0, 0.25], [0, 0]], [[0, 0], [0, 0]]], [1, 0], 2, ends=[[0.75, 1], [1, 1]])


def compute_row_distribution(mdp, table):
    transitions = np.broadcast_to(mdp.transitions, (mdp.horizon, *mdp.transitions.shape[-3:]))
    states, visits = mdp.initial, 0
    for rule, step_transitions in zip(table, transitions, strict=True):
        occupancy = states[:, None] * rule
        states, visits = np.tensordot(occupancy, step_transitions), visits + occupancy
    return visits.ravel() / visits.sum()


def enumerate_row_distributions(mdp):
    """Return the row distribution of every deterministic policy of an MDP with two actions."""
    policies = itertools.product(range(2), repeat=mdp.horizon * mdp.shape[0])
    tables = np.eye(2)[list(policies)].reshape(-1, mdp.horizon, *mdp.shape)
    return np.array([compute_row_distribution(mdp, table) for table in tables])


def search_policies(mdp, eps):
    """Minimize the largest response by SLSQP over the probabilities of action 0, and return that response."""
    features = reference.compute_features(compute_pair_gram(mdp))
    embeddings, ridges = stack_occupancies(mdp) @ features, np.geomspace(1e-7, 1e7, 300)

    def compute_responses(x):
        probabilities = x[1:].reshape(mdp.horizon, -1).clip(0, 1)
        weights = compute_row_distribution(mdp, np.dstack([probabilities, 1 - probabilities]))
        eigenvalues, eigenvectors = np.linalg.eigh(features.T * weights @ features / eps**2)
        squares = (embeddings @ eigenvectors) ** 2 @ ((1 + ridges) / (eigenvalues.clip(0)[:, None] + ridges))
        return np.sqrt(squares.min(1))

    x = np.full(1 + mdp.horizon * mdp.shape[0], 0.5)
    constraint = {"type": "ineq", "fun": lambda x: x[0] - compute_responses(x)}
    bounds = [(0, 1)] * len(x)
    solution = minimize(lambda x: x[0], x, bounds=bounds, constraints=constraint, method="SLSQP", tol=1e-10)
    return compute_responses(solution.x).max()


def assert_bounds_hold(result, mdp, eps):
    """Recompute the upper bound from `design_policy`, and the certificate's mean square, by enumeration."""
    weights = compute_row_distribution(mdp, result.design_policy.table)
    assert_allclose(result.design.weights, weights, rtol=1e-12)
    response = enumerate_step_responses(mdp, pk.Measure(mdp.points, weights), eps).max()
    assert result.lower <= result.found <= response * (1 + 1e-7) <= result.upper * (1 + 2e-7)
    certificate = result.certificate
    mean_square = (enumerate_row_distributions(mdp) @ (certificate.mixture @ certificate.witnesses**2)).max()
    assert mean_square <= certificate.max_mean_square <= mean_square * (1 + 1e-5)
    assert result.verify()


# Multiples of 3 terminate early, multiples of 5 have an unreachable state, and odd seeds have one start.
@pytest.mark.parametrize(
    ("seeds", "by_step"),
    [
        ((0, 1, 3), False),
        pytest.param(range(4, 16), False, marks=pytest.mark.long),
        pytest.param(range(6), True, marks=pytest.mark.long),
    ],
)
def test_episodic_complexity_matches_direct_search(key, seeds, by_step):
    for seed in seeds:
        mdp, _, eps = make_random_problem(seed, by_step, state_count=3, horizon=3)
        result = pk.complexity(mdp, kernel=PAIR_KERNEL, eps=eps, key=key, access="episodic")
        assert_bounds_hold(result, mdp, eps)
        assert result.lower <= search_policies(mdp, eps) <= 1.01 * result.lower
        assert result.upper <= 1.01 * result.lower


@pytest.mark.long
@pytest.mark.parametrize("has_multipliers", [True, False])
def test_episodic_complexity_holds_without_enumeration_or_linear_program(key, monkeypatch, has_multipliers):
    monkeypatch.setattr(working_set, "enumerate_occupancies", lambda *_: None)
    if not has_multipliers:
        monkeypatch.setattr(working_set, "fits_multiplier_limit", lambda _: False)
        monkeypatch.setattr(design_spaces, "_MAX_BELLMAN_ENTRIES", 0)
    mdp, _, eps = make_random_problem(0, state_count=3, horizon=4)
    result = pk.complexity(mdp, kernel=PAIR_KERNEL, eps=eps, key=key, access="episodic", max_rounds=24)
    assert_bounds_hold(result, mdp, eps)
    assert (result.upper if has_multipliers else result.found) <= 1.03 * result.lower


@pytest.mark.parametrize("iteration_count", [1, 20])
def test_bound_max_mean_holds_before_dinkelbach_converges(monkeypatch, iteration_count):
    monkeypatch.setattr(design_spaces, "_MAX_DINKELBACH_ITERATIONS", iteration_count)
    mdp, _, _ = make_random_problem(3, state_count=3, horizon=3)
    distributions = enumerate_row_distributions(mdp)
    with float64_context():
        space = design_spaces.EpisodicDesignSpace(mdp)
        for values in np.random.default_rng(0).random((50, 6)):
            expected = (distributions @ values).max()
            tolerance = 1e-9 if iteration_count > 1 else 1
            assert expected <= space.bound_max_mean(values) <= expected * (1 + tolerance)


@pytest.fixture(scope="module")
def rare_state_sweep():
    return pk.complexity(
        RARE_STATE_MDP, kernel=K.Delta(), eps=[0.01, 0.02], key=jax.random.key(0), access="episodic"
    )


def test_episodic_complexity_matches_closed_form(rare_state_sweep, key):
    # If action 0 has probability p, then (Delta / eps)^2 = (1 + p / 4) max(1 / p, 1 / (1 - p)).
    expected = 1.5 * rare_state_sweep.eps
    assert (rare_state_sweep.lower <= expected).all() and (expected <= rare_state_sweep.upper).all()
    assert_allclose(rare_state_sweep.lower, rare_state_sweep.upper, rtol=3e-3)
    result = rare_state_sweep[0]
    assert_allclose(result.design_policy.table[0, 0], 0.5, atol=5e-3)
    assert result.access == "episodic" and "access='episodic'" in repr(result)
    # The uniformly random policy is optimal here, and uniform weights on the pairs would give 2 eps.
    baseline = pk.against_uniform(RARE_STATE_MDP, result, kernel=K.Delta(), key=key)
    assert_allclose([baseline.lower, baseline.upper], expected[0], rtol=1e-4)


def test_episodic_complexity_verifies_after_loading(rare_state_sweep, tmp_path):
    pk.save(tmp_path / "result", rare_state_sweep)
    loaded = pk.load(tmp_path / "result")
    assert loaded.access == "episodic" and loaded.verify()
    assert np.array_equal(loaded[1].design_policy.table, rare_state_sweep[1].design_policy.table)


def test_verify_rejects_altered_episodic_result(rare_state_sweep):
    result = rare_state_sweep[0]
    policy, certificate = result.design_policy, result.certificate
    biased_table = np.broadcast_to([0.9, 0.1], policy.table.shape)
    biased = {
        "design_policy": policy._replace(table=biased_table),
        "design": pk.Measure(RARE_STATE_MDP.points, compute_row_distribution(RARE_STATE_MDP, biased_table)),
    }
    smaller_mean_square = certificate._replace(max_mean_square=0.99 * certificate.max_mean_square)
    for fields, message in [
        ({"design_policy": biased["design_policy"]}, "rows that design_policy logs"),
        ({"design_policy": policy._replace(table=2 * policy.table)}, "action probabilities"),
        (biased, "upper bound"),
        ({"certificate": smaller_mean_square}, "max_mean_square"),
        # The witnesses prove nothing of this size about generative access.
        ({"design_policy": None}, "max_mean_square"),
    ]:
        with pytest.raises(pk.VerificationError, match=message):
            result._replace(**fields).verify()


def test_error_floor_states_episodic_conditions(rare_state_sweep):
    floors = pk.theory.error_floor(rare_state_sweep, radius=2)
    assert_allclose(floors, rare_state_sweep.lower / 6, rtol=1e-6)
    for floor in floors[0], pickle.loads(pickle.dumps(floors)), pk.theory.error_floor(rare_state_sweep[1]):
        assert floor.access == "episodic" and "episodic" in repr(floor)
        assert "never resets early" in floor.assumptions[1] and "sqrt(n + 1)" in floor.assumptions[1]


def test_episodic_complexity_rejects_invalid_arguments(key):
    options = {"kernel": K.Delta(), "eps": 0.1, "key": key}
    with pytest.raises(ValueError, match='access must be "generative" or "episodic"'):
        pk.complexity(RARE_STATE_MDP, access="online", **options)
    with pytest.raises(ValueError, match="omit domain"):
        pk.complexity(RARE_STATE_MDP, access="episodic", domain=RARE_STATE_MDP.points, **options)
    for family in pk.families.Points([0, 1]), pk.families.Union([RARE_STATE_MDP] * 2):
        with pytest.raises(TypeError, match="one FiniteMDP"):
            pk.complexity(family, access="episodic", **options)
