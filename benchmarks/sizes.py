"""Recompilations as the input size grows, and the memory that a process retains after many sizes."""

import functools
import time

import jax
import numpy as np
import psutil

import pkjax as pk

_KERNEL = pk.kernels.Laplace()


def _create_calls():
    """Map each call's name to a function of the row count."""
    rng = np.random.default_rng(0)
    key = jax.random.key(0)
    mdp = pk.FiniteMDP(rng.dirichlet(np.ones(12), (12, 3)), np.ones(12) / 12, 3, rewards=rng.random((12, 3)))

    def sample_points(row_count):
        return rng.normal(size=(row_count, 2))

    def sample_log(row_count):
        x = sample_points(row_count)
        steps = np.arange(row_count) % 3
        actions = rng.integers(3, size=row_count)
        successors = x + 0.3 * sample_points(row_count)
        return pk.Transitions(x, actions, np.sin(x[:, 0]), successors, steps == 2, steps=steps)

    @functools.cache
    def get_policy():
        return pk.fitted_q(sample_log(50), horizon=3).policy

    rho, design = pk.Measure(sample_points(20)), pk.Measure(mdp.points)
    return {
        "response": lambda n: pk.response(rho, pk.Measure(sample_points(n)), kernel=_KERNEL, eps=0.1).value,
        "fit": lambda n: pk.fit(sample_points(n), rng.normal(size=n), kernel=_KERNEL, radius=1)(
            sample_points(n)
        ),
        "estimate": lambda n: pk.estimate(sample_points(n), rng.normal(size=n), rho).value,
        "fitted_q, a log": lambda n: pk.fitted_q(sample_log(n), horizon=3).value,
        "fitted_q, a finite simulator": lambda n: pk.fitted_q(mdp.simulator(), samples=n, key=key).value,
        "fitted_reward": lambda n: pk.fitted_reward(mdp, samples=n, key=key, design=design).value,
        "evaluate": lambda n: pk.evaluate(get_policy(), sample_log(n), horizon=3).value,
    }


def count_compiling_sizes():
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    print("\n| Call | Sizes that compile, of 40 from 200 to 395 |\n|---|---|")
    for name, call in _create_calls().items():
        size_count = 0
        for row_count in range(200, 400, 5):
            events.clear()
            call(row_count)
            size_count += any(event.endswith("jaxpr_to_mlir_module_duration") for event in events)
        print(f"| `{name}` | {size_count} |", flush=True)


def measure_many_sizes():
    calls = _create_calls()
    process = psutil.Process()
    start_time = time.perf_counter()
    print("\n| Sizes so far | Time | Resident memory | Memory mappings |\n|---|---|---|---|")
    for size_count in range(1, 1001):
        jax.block_until_ready([calls[name](100 + size_count) for name in ("response", "fit")])
        if size_count in (1, 250, 500, 1000):
            seconds = time.perf_counter() - start_time
            resident_bytes = process.memory_info().rss
            mapping_count = len(process.memory_maps(grouped=False))
            print(f"| {size_count:,} | {seconds:.0f} s | {resident_bytes / 1e9:.2f} GB | {mapping_count:,} |")
