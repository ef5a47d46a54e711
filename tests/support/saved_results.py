"""The results stored in tests/fixtures: the code that builds them, and the outputs compared after loading."""

from pathlib import Path

import jax
import numpy as np

import pkjax as pk
from pkjax import kernels as K

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
X = np.linspace(-1, 1, 12)


def build_examples():
    """Return the results in version1.pkjax, which also stores their `compute_outputs` as "readings"."""
    key = jax.random.key(0)
    kernel = K.StateAction(K.Laplace())
    mdp = pk.FiniteMDP([[[1, 0], [0.5, 0.5]], [[0, 1], [1, 0]]], [1, 0], 2, rewards=[[0, 0.1], [1, 0]])
    arms = pk.families.Points([0, 1, 2])
    nu = pk.Measure([0, 1, 2], [6, 3, 1])
    design = pk.complexity(arms, kernel=K.Delta(), eps=0.1, key=key)
    log = pk.Transitions(X, X[::-1] ** 3, X**2, -X, X > 0.8)
    tabular = pk.fitted_q(mdp.simulator(), samples=100, key=key)
    walk = pk.Simulator(lambda key, h, x, a: (x + a, 0.0, False), lambda key: 0.0, 2, 2)
    policies = pk.families.Policies(walk, rollouts=100)
    return {
        "network": pk.worst_case(
            policies, pk.Measure([[0, 0]]), kernel=kernel, eps=0.1, key=key, starts=2
        ).policy,
        "moving": pk.complexity(arms, kernel=K.Gaussian(), eps=0.1, key=key, domain=pk.Box(0, 2), size=2),
        "barron": pk.response(pk.Measure([3]), nu, space=pk.spaces.Barron(8), eps=[0.1, 0.2]),
        "inputs": [pk.Sphere(3), pk.families.DensityRatio(nu, 2), pk.spaces.Lp(), pk.spaces.Barron()],
        "fit": pk.fit(1.7e9 + X, np.sin(3 * X)),
        "response": pk.response(pk.Measure([0.5]), nu, kernel=K.Gaussian(), eps=[0.1, 0.2]),
        "worst": pk.worst_case(arms, nu, kernel=K.Delta(), eps=0.1, key=key),
        "design": design,
        "baseline": pk.against_uniform(arms, design, kernel=K.Delta(), key=key),
        "reward": pk.fitted_reward(mdp, samples=100, key=key, design=pk.Measure(mdp.points), kernel=kernel),
        "tabular": tabular,
        "bound": tabular.regret_bound(),
        "continuous": pk.fitted_q(log, horizon=2),
        "log": log,
        "family": pk.families.Union([arms, pk.families.Listed([nu])]),
        "kernel": K.Matern52() * K.NTK() + K.Linear() + K.PowerLaw(2.0),
    }


def compute_outputs(saved):
    outputs = [
        saved["fit"](1.7e9 + X / 2),
        saved["response"][1].witness(X),
        saved["response"].g,
        [saved["worst"].lower, saved["worst"].upper, *saved["worst"].witness([2])],
        [
            *saved["design"].design.weights,
            saved["design"].certificate.compute_lower_bound(0.05),
            *saved["baseline"],
        ],
        *([*saved[name].q(0, [0, 1]).ravel(), saved[name].regret_bound()] for name in ("reward", "tabular")),
        [
            *saved["reward"].policy.table.ravel(),
            saved["tabular"].queries,
            saved["bound"],
            saved["bound"].level,
        ],
        saved["continuous"].policy.act(0, X),
        [*saved["log"].points.ravel(), *saved["log"].action_space.high],
        saved["family"].families[1].points,
        pk.gram(saved["kernel"], X[:3]),
        saved["network"].compute_outputs(0, X[:, None]),
        saved["moving"].certificate.witnesses(X),
        saved["barron"][1].witness(X),
        [saved["inputs"][0].dim, saved["inputs"][1].bound, saved["inputs"][2].p],
    ]
    return np.concatenate([np.ravel(output) for output in outputs]).astype(np.float64)


def build_theory_examples():
    """Return the results in version1-theory.pkjax, which also stores their outputs as "readings"."""
    theory = pk.theory
    key = jax.random.key(0)
    kernel = K.Delta()
    nu = pk.Measure([0, 1, 2], [6, 3, 1])
    tables = [np.eye(3)[[[state, state], [1, 1], [2, 2]]] for state in (1, 2)]
    mdps = [pk.FiniteMDP(transitions, [1, 0, 0], 2, rewards=np.eye(3, 2) / 2) for transitions in tables]
    pair = theory.hard_pair(mdps, theory.TwoStageSampler(), kernel=kernel, n=20, key=key)
    return {
        "family": theory.complexity(mdps, kernel=kernel, n=100, key=key),
        "pair": pair,
        "spectrum": theory.mercer(K.Laplace(), nu),
        "policy": theory.SphereWalk(3, 4, 0.1).greedy([0, 1, 0]),
        "others": [
            pair.test(lambda log, key: log.rewards.mean(), key=key, trials=20),
            theory.bellman_check(mdps[0], kernel=kernel, key=key),
            theory.samples_needed(pk.Sphere(3), 0.1, kernel=K.Linear(), key=key),
            theory.concentrability(pk.families.Points([0, 1]), nu),
            theory.decay_rate([1, 10, 100], [3, 2, 1]),
            theory.eigenvalue_bounds(nu, kernel=kernel, n=[10, 100]),
            theory.regression_errors(lambda x: x / 3, nu, kernel=kernel, n=[3, 6, 12], key=key, trials=5),
            theory.regret_link(mdps[0], np.zeros((3, 2))),
            theory.sampler_response(mdps, None, kernel=kernel, n=20, key=key),
        ],
        "inputs": [theory.FixedSampler(nu, steps=[1]), theory.SphereWalk(3, 4, 0.1)],
    }


def compute_theory_outputs(saved):
    pair, family = saved["pair"], saved["family"]
    outputs = [
        [family.lower, family.upper, *family.design.compute_distribution(pair.null, 100).upper],
        [
            pair.least_failure,
            pair.alternative.optimal_value(),
            *pair.plan.compute_distribution(pair.null, 20).upper,
        ],
        saved["spectrum"].eigenfunctions(X),
        saved["policy"].act(1, np.eye(3)),
        *jax.tree.leaves([saved["others"], saved["inputs"]]),
    ]
    return np.concatenate([np.ravel(output) for output in outputs]).astype(np.float64)


def build_log_examples():
    """Return the results in version1-logs.pkjax, which also stores their outputs as "readings"."""
    log = pk.Transitions(X, X[::-1] ** 3, X**2, -X, X > 0.8, steps=np.arange(12) % 4)
    estimate = pk.estimate(X, np.sin(3 * X), pk.Measure([0.5]))
    return {
        "estimate": estimate,
        "curve": estimate.sensitivity([1, 2]),
        "coverage": pk.coverage(log, key=jax.random.key(0), horizon=2),
    }


def compute_log_outputs(saved):
    estimate, coverage = saved["estimate"], saved["coverage"]
    outputs = [
        estimate.low,
        estimate.weights,
        estimate.sensitivity([3]),
        saved["curve"],
        coverage.shares,
        coverage.witness(np.c_[X, X]),
    ]
    return np.concatenate([np.ravel(output) for output in outputs]).astype(np.float64)
