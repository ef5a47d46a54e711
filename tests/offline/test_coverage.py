"""`coverage`: the states that a log covers least, and the queries that `next_samples` selects."""

import itertools
import json

import gymnasium
import minari
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference

import pkjax as pk
from benchmarks import simulated
from pkjax import kernels as K
from pkjax._src.cli import main
from pkjax._src.offline import coverage


def make_log_from_counts(counts, successors):
    """Return a log with `counts[s, a]` rows for each pair, whose next state is `successors[s, a]`."""
    states, actions = np.divmod(np.arange(counts.size).repeat(counts.ravel()), counts.shape[1])
    return pk.Transitions(
        states,
        actions,
        0 * states,
        successors[states, actions],
        0 * states,
        steps=1 * (states > 0),
        states=len(counts),
    )


def test_coverage_finds_least_visited_state_with_and_without_model(key):
    successors = np.array([[0, 1], [0, 2], [2, 2]])
    counts = np.array([[50, 40], [30, 20], [16, 4]])
    mdp = pk.FiniteMDP(np.eye(3)[successors], [1, 0, 0], 3)
    log = make_log_from_counts(counts, successors)
    for model, source in (mdp, "known dynamics"), (None, "log alone"):
        result = pk.coverage(log, model, key=key, horizon=3)
        assert (result.source, result.step, result.indices.tolist(), result.visits.tolist()) == (
            source,
            2,
            [2],
            [20],
        )
        assert_allclose(
            [result.lower, result.value, result.upper, *result.shares], [0.5, 0.5, 0.5, 1], rtol=1e-5
        )
        assert result.policy.table[:, :, 1].diagonal().all() and source in repr(result)
    # A pair's response is count^(-1/2), so the optimal queries maximize the minimum count.
    queries = result.next_samples(32)
    assert_array_equal(np.bincount((queries @ [2, 1]).astype(int), minlength=6), [0, 0, 0, 4, 8, 20])


def test_next_samples_is_within_5_percent_of_exhaustive_search(key):
    rng = np.random.default_rng(3)
    mdp = pk.FiniteMDP(rng.dirichlet(np.ones(3), (3, 2)), [0.5, 0.3, 0.2], 3)
    counts = np.array([[9, 2], [1, 12], [3, 1]])
    result = pk.coverage(make_log_from_counts(counts, 0 * counts), mdp, key=key, kernel=K.Laplace(2.0))
    gram = reference.compute_gram("Laplace", mdp.points, lengthscale=2.0)
    rhos = np.vstack(reference.enumerate_occupancies(mdp.transitions, mdp.initial, 3))

    def compute_max_response(pairs):
        totals = counts.ravel() + np.bincount(pairs, minlength=6)
        return reference.compute_max_response(gram, rhos, totals / totals.sum(), totals.sum() ** -0.5)

    assert_allclose(result.value, compute_max_response(np.zeros(0, int)), rtol=1e-4)
    optimum = min(map(compute_max_response, itertools.combinations_with_replacement(range(6), 4)))
    assert (
        compute_max_response((result.next_samples(4) @ [2, 1]).astype(int))
        <= 1.05 * optimum
        < 0.9 * result.value
    )


@pytest.mark.long
def test_coverage_locates_and_samples_uncovered_region(key, tmp_path, monkeypatch):
    uncovered_center = np.array([0.45, 0.4])
    simulator, nu = simulated.make_room_problem(uncovered_center, horizon=6)
    log = pk.Transitions(nu.points[:, :2], nu.points[:, 2], nu.weights, nu.points[:, :2], 0 * nu.weights)
    # The search uses a 300-point summary of the log, but the bounds apply to the full log.
    monkeypatch.setattr(coverage, "_MAX_SIMULATOR_SEARCH_POINTS", 300)
    kernel = K.StateAction(K.Gaussian(0.12))
    result = pk.coverage(log, simulator, key=key, kernel=kernel)
    assert result.source == "simulator" and result.level == 0.95 and "summary" in repr(result)
    assert (
        np.linalg.norm(result.shares @ result.states - uncovered_center) < 0.1
        and 0.7 < result.lower <= 1.02 * result.value
    )
    assert nu.weights @ np.asarray(result.witness(nu.points)) ** 2 <= 1.001 * result.eps**2
    queries = result.next_samples(80)
    grid = np.array([[x, y, a] for x, y, a in np.ndindex(9, 9, 4) if x + y <= 11]) * [0.08, 0.08, 1]

    def compute_max_response(new_points):
        combined = pk.Measure(np.vstack([nu.points, new_points]))
        return simulated.compute_point_responses(
            lambda x, y: np.asarray(pk.gram(kernel, x, y), float),
            combined,
            grid,
            len(combined.points) ** -0.5,
        ).max()

    assert compute_max_response(queries) < 0.9 * compute_max_response(
        np.random.default_rng(0).permutation(grid)[:80]
    )
    pk.save(tmp_path / "coverage", result)
    with pytest.raises(ValueError, match="needs the simulator"):
        pk.load(tmp_path / "coverage").next_samples(1)


@pytest.mark.long
def test_coverage_without_model_locates_unlogged_continuous_actions(key):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 400)
    a = rng.uniform(-1, 0.2, 400)
    log = pk.Transitions(x, a, x, (x + a / 4).clip(-1, 1), 0 * x, action_space=pk.Box(-1, 1))
    result = pk.coverage(log, key=key, horizon=2, kernel=K.Gaussian(0.4))
    assert result.rho.weights @ result.rho.points[:, 1] > 0.99 and "any logged state" in repr(result)
    assert_allclose(
        result.value,
        reference.compute_response("Gaussian", result.rho, pk.Measure(log.points), 0.05, 0.4),
        rtol=1e-2,
    )
    assert result.next_samples(10)[:, 1].min() > 0.5


@pytest.mark.filterwarnings("ignore:.*is set to None")
@pytest.mark.long
def test_minari_dataset_runs_through_coverage_fitted_q_and_evaluate(key, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=8))
    rng = np.random.default_rng(0)
    for episode in range(300):
        env.reset(seed=episode)
        while not any(env.step(rng.choice(4, p=[0.1, 0.4, 0.4, 0.1]))[2:4]):
            pass
    env.create_dataset("trial/lake-v0")
    log = pk.data.transitions("trial/lake-v0")
    mdp = pk.envs.finite(gymnasium.make("FrozenLake-v1", is_slippery=False), 8)
    policy = pk.fitted_q(log, horizon=8).policy
    assert mdp.value(policy) == 1
    assert_allclose(pk.evaluate(policy, log).value, 1, atol=1e-3)
    assert (estimate := pk.evaluate(policy, log, mdp)).low <= 1 <= estimate.high < 1.2

    assert (
        main.main(["coverage", "trial/lake-v0", "--json", "--next", "20", "--out", str(tmp_path / "out")])
        == 0
    )
    summary = json.loads(capsys.readouterr().out)
    result = pk.load(tmp_path / "out" / "coverage.pkjax")
    assert (summary["source"], summary["horizon"], summary["lower"]) == ("known dynamics", 8, result.lower)
    assert summary["states"][0]["visits"] == (log.observations == summary["states"][0]["state"]).sum() < 30
    assert (
        np.load(tmp_path / "out" / "next.npy").shape == (20, 3)
        and (tmp_path / "out" / "coverage.png").exists()
    )
    assert main.main(["coverage", "trial/lake-v0", "--log-only"]) == 0
    assert "Dynamics: log alone" in capsys.readouterr().out
    assert main.main(["coverage", "trial/lake-v0", "--env", "CartPole-v1"]) == 2
