"""The first call of each public function, in a new process: `python -m benchmarks.first_calls [NAME ...]`.

Compiling costs about the same for each XLA fusion, so the fusion count is a measure that doesn't vary with
the machine's load. tests/integration/test_compilation.py asserts a maximum count for each call.
"""

import functools
import os
import subprocess
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_backend

import pkjax as pk

_KERNEL = pk.kernels.Laplace()
_PAIR_KERNEL = pk.kernels.StateAction(pk.kernels.Laplace(3.0))
TARGET_SECONDS = {"response": 3, "jit(response)": 6, "jit(grad(response))": 8, "fit": 3, "worst_case": 8}
DEFAULT_TARGET_SECONDS = 10


def create_calls() -> dict[str, Callable[[], Any]]:
    """`response` and `fit` have 2,872 points and other calls 1,000. The MDP is FrozenLake 8x8, H = 30."""
    rng = np.random.default_rng(0)
    key = jax.random.key(0)
    large_x, targets = (
        rng.normal(mean, size=(n, 8)).astype(np.float32) for mean, n in ((0, 2872), (0.3, 200))
    )
    large_y = np.sin(large_x.sum(1) / 2)
    x, y = large_x[:1000], large_y[:1000]
    mdp = pk.envs.finite("FrozenLake8x8-v1", 30)
    log = pk.Transitions(x, (y > 0) * 1, y, x[::-1], y > 0.9, steps=np.arange(1000) % 10)
    states, actions = rng.integers(mdp.shape, size=(1000, 2)).T
    table_log = pk.Transitions(
        mdp.features[states], actions, y, mdp.features[states[::-1]], np.zeros(1000, bool)
    )
    constant_policy = types.SimpleNamespace(
        act=lambda step, observations, key: np.zeros(len(observations), int)
    )
    uniform_policy = np.full(mdp.shape, 1 / 4)
    options = {"kernel": _PAIR_KERNEL, "key": key}

    def compute_response(kernel: pk.kernels.Kernel, points: Any, targets: Any) -> jax.Array:
        return pk.response(
            pk.Measure(targets), pk.Measure(points), kernel=kernel, eps=len(large_x) ** -0.5
        ).value

    return {
        "response": lambda: compute_response(_KERNEL, large_x, targets),
        "jit(response)": functools.partial(jax.jit(compute_response), _KERNEL, large_x, targets),
        "jit(grad(response))": functools.partial(
            jax.jit(jax.grad(compute_response)), _KERNEL, large_x, targets
        ),
        "fit": lambda: pk.fit(large_x, large_y, kernel=_KERNEL, radius=1)(targets),
        "worst_case": lambda: pk.worst_case(mdp, pk.Measure(mdp.points), eps=0.03, **options).value,
        "gram": lambda: pk.gram(_KERNEL, x),
        "gram_product": lambda: pk.gram_product(_KERNEL, x, x, y),
        "mmd": lambda: pk.mmd(pk.Measure(x), pk.Measure(targets), kernel=_KERNEL),
        "fit, defaults": lambda: pk.fit(x, y)(targets),
        "fit, rank 100": lambda: pk.fit(x, y, rank=100)(targets),
        "fitted_q": lambda: pk.fitted_q(log, horizon=10).policy.act(0, targets),
        "fitted_reward": lambda: (
            pk.fitted_reward(mdp, samples=1000, design=pk.Measure(mdp.points), **options).value
        ),
        "estimate": lambda: pk.estimate(x, y, targets).value,
        "evaluate": lambda: pk.evaluate(constant_policy, log, horizon=10).value,
        "evaluate, with a model": lambda: pk.evaluate(uniform_policy, table_log, mdp).value,
        "coverage": lambda: pk.coverage(table_log, mdp, key=key).value,
        "seminorm": lambda: pk.seminorm(lambda points: points[:, 0], mdp),
        "complexity, 2 rounds": lambda: pk.complexity(mdp, eps=0.03, max_rounds=2, **options).upper,
    }


def measure_first_call(call: Callable[[], Any]) -> tuple[float, int]:
    """Return the seconds that `call` takes, and the fusions in the programs that it compiles."""
    previous_executables = get_backend().live_executables()
    start_time = time.perf_counter()
    jax.block_until_ready(call())
    seconds = time.perf_counter() - start_time
    executables = [
        executable
        for executable in get_backend().live_executables()
        if executable not in previous_executables
    ]
    return seconds, sum(
        executable.hlo_modules()[0].to_string().count(" fusion(") for executable in executables
    )


def benchmark_first_calls() -> None:
    print("\n| First call | Time | Target | XLA fusions |\n|---|---|---|---|", flush=True)
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    for name in create_calls():
        subprocess.run([sys.executable, "-m", "benchmarks.first_calls", name], env=environment, check=True)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        seconds, fusion_count = measure_first_call(create_calls()[name])
        target = TARGET_SECONDS.get(name, DEFAULT_TARGET_SECONDS)
        target_cell = f"{target} s, missed" if seconds > target else f"{target} s"
        print(f"| `{name}` | {seconds:.1f} s | {target_cell} | {fusion_count} |")
    if len(sys.argv) == 1:
        benchmark_first_calls()
