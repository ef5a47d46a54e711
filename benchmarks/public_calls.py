"""Time each public call at three sizes, eagerly and under jit, and three of them on other kernels and inputs.

Results are only checked to be finite. The test suite compares them with independent references.
"""

import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import pkjax as pk
from benchmarks import simulated
from benchmarks.timing import format_duration, measure_call

_KEY = jax.random.key(0)
_SIZES = 100, 1000, 10_000


def _is_finite(result):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))


def _measure_cell(function, *arguments):
    first_seconds, median_seconds = measure_call(
        "pkjax",
        functools.partial(function, *arguments),
        _is_finite,
        min_total_seconds=0.5,
        max_repeat_seconds=3,
    )
    return (
        f"{format_duration(median_seconds)} ({first_seconds:.1f} s)"
        if median_seconds != first_seconds
        else f"({first_seconds:.1f} s)"
    )


def _generate_data(n, d=8, dtype=np.float32):
    rng = np.random.default_rng(n + d)
    x, y = (rng.normal(size=(2, n, d)) * min(1, 2 / d**0.5)).astype(dtype)
    return x, y[: max(n // 10, 16)] + 0.3 / d**0.5, np.sin(x.sum(1)) + 0.1 * y[:, 0]


def _compute_response(kernel, x, y, eps=None):
    return pk.response(pk.Measure(y), pk.Measure(x), kernel=kernel, eps=eps or len(x) ** -0.5).value


def _create_log(x, v):
    return pk.Transitions(x, (v > 0) * 1, v, x[::-1], v > 0.9, action_space=2)


def _generate_point_calls(n):
    """Yield `(name, function, arguments, is_traceable)` for the calls on `n` points."""
    x, y, v = _generate_data(n)
    kernel = pk.kernels.Laplace()
    model = pk.fit(x, v, kernel=kernel, radius=1)
    policy = pk.fitted_q(_create_log(x, v)[:1000], horizon=3).policy
    yield "`gram`", functools.partial(pk.gram, kernel), [x], True
    yield "`gram_product`", lambda x, v: pk.gram_product(kernel, x, x, v), [x, v], True
    yield "`mmd`", lambda x, y: pk.mmd(pk.Measure(x), pk.Measure(y), kernel=kernel), [x, y], True
    yield "`response`", functools.partial(_compute_response, kernel), [x, y], True
    yield "Its gradient", jax.grad(functools.partial(_compute_response, kernel)), [x, y], True
    yield "`fit`, radius 1", lambda x, v: pk.fit(x, v, kernel=kernel, radius=1).norm, [x, v], True
    yield "`fit`, defaults", lambda x, v: pk.fit(x, v).norm, [x, v], True
    yield "Predicting", lambda x: model(x), [x], True
    yield (
        "`fitted_q`, a log, H = 50",
        lambda x, v: pk.fitted_q(_create_log(x, v), horizon=50).radius,
        [x, v],
        True,
    )
    yield "`policy.act`", lambda x: policy.act(0, x), [x], True
    yield "`estimate`", lambda: pk.estimate(x, v, y).value, [], False
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "fit")
        yield "`save` and `load`", lambda: pk.save(path, model) or pk.load(path).norm, [], False


def _sample_log(mdp, n):
    rng = np.random.default_rng(n)
    states, actions = rng.integers(mdp.shape, size=(n, 2)).T
    next_states = (mdp.transitions[states, actions].cumsum(1) < rng.random((n, 1))).sum(1)
    rewards = mdp.rewards[states, actions] + rng.normal(size=n)
    return pk.Transitions(
        mdp.features[states], actions, rewards, mdp.features[next_states], np.zeros(n, bool)
    )


def _generate_mdp_calls(n):
    """Yield `(name, function, arguments, is_traceable)` for a finite MDP of about `n / 10` pairs."""
    mdp, nu = simulated.make_random_mdp(n, max(n // 40, 12), 4, 10, 2)
    rewards = np.random.default_rng(n).normal(size=mdp.shape)
    mdp = pk.FiniteMDP(mdp.transitions, mdp.initial, 10, rewards=rewards, features=mdp.features)
    options = {"kernel": pk.kernels.StateAction(pk.kernels.Laplace()), "key": _KEY}
    policy = mdp.optimal_policy()
    log = _sample_log(mdp, n)
    yield "`mdp.value`", mdp.value, [policy.table], True
    yield "`seminorm`", lambda scale: pk.seminorm(lambda z: scale * z[:, 0], mdp), [1.0], True
    yield "`worst_case`", lambda eps: pk.worst_case(mdp, nu, eps=eps, **options).lower, [0.03], True
    yield (
        "`complexity`, 10 rounds",
        lambda: pk.complexity(mdp, eps=0.03, max_rounds=10, **options).upper,
        [],
        False,
    )
    yield "`fitted_reward`", lambda: pk.fitted_reward(mdp, samples=n, **options).value, [], False
    yield "`evaluate`", lambda: pk.evaluate(policy, log, mdp).value, [], False
    yield "`coverage`", lambda: pk.coverage(log, mdp, key=_KEY).lower, [], False


def benchmark_input_sizes():
    print("\n| Call | Mode |", " | ".join(f"n = {n:,}" for n in _SIZES), "|\n" + "|---" * 5 + "|")
    for generate_calls in _generate_point_calls, _generate_mdp_calls:
        for row in zip(*map(generate_calls, _SIZES), strict=True):
            name, _, _, is_traceable = row[0]
            modes = {"eager": lambda function: function}
            if is_traceable:
                modes["jit"] = jax.jit
            for mode, transform in modes.items():
                cells = (_measure_cell(transform(function), *arguments) for _, function, arguments, _ in row)
                print(f"| {name} | {mode} |", " | ".join(cells), "|", flush=True)
            jax.clear_caches()


def _evaluate_cauchy_kernel(x, y):
    return 1 / (1 + jnp.sum((x - y) ** 2))


# Name: (kernel, keyword arguments of `_generate_data`, eps).
_INPUT_VARIANTS = {
    "Laplace, d = 8": (pk.kernels.Laplace(), {}, None),
    "d = 1": (pk.kernels.Laplace(), {"d": 1}, None),
    "d = 50": (pk.kernels.Laplace(), {"d": 50}, None),
    "d = 500": (pk.kernels.Laplace(), {"d": 500}, None),
    "Gaussian": (pk.kernels.Gaussian(), {}, None),
    "Matern 5/2 + Laplace * Linear": (
        pk.kernels.Matern52() + pk.kernels.Laplace() * pk.kernels.Linear(),
        {},
        None,
    ),
    "NTK": (pk.kernels.NTK(), {}, None),
    "A user's function": (_evaluate_cauchy_kernel, {}, None),
    "The same, d = 100": (_evaluate_cauchy_kernel, {"d": 100}, None),
    "float64": (pk.kernels.Laplace(), {"dtype": np.float64}, None),
    "Gaussian, d = 2, eps = 1e-5": (pk.kernels.Gaussian(), {"d": 2}, 1e-5),
}


def benchmark_input_variants(columns=slice(None)):
    print("\n| n = 3,000 | `gram_product` | `response` | `fit`, radius 1 |\n" + "|---" * 4 + "|")
    for name, (kernel, data_options, eps) in _INPUT_VARIANTS.items():
        x, y, v = _generate_data(3000, **data_options)
        calls = [
            functools.partial(pk.gram_product, kernel, x, x, v),
            functools.partial(_compute_response, kernel, x, y, eps),
            lambda x=x, v=v, kernel=kernel: pk.fit(x, v, kernel=kernel, radius=1).norm,
        ]
        jax.clear_caches()
        with jax.enable_x64(x.dtype == np.float64):
            print(f"| {name} |", " | ".join(map(_measure_cell, calls[columns])), "|", flush=True)
