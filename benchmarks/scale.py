"""Large inputs, each in its own process, and the commands from a cold start."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

import pkjax as pk
from benchmarks.timing import format_duration

_COMMANDS = ["complexity FrozenLake8x8-v1 --horizon 30 --budget 1000", "learn MountainCar-v0"]


def measure_scratch_memory() -> None:
    def sum_product(lengthscale: jax.Array, x: jax.Array, y: jax.Array, v: jax.Array) -> jax.Array:
        return pk.gram_product(pk.kernels.Laplace(lengthscale), x, y, v).sum()

    print("\n| n | Scratch memory of `gram_product`, d = 8 | With its gradient |\n|---|---|---|")
    for n in (10_000, 100_000, 1_000_000):
        shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((), (n, 8), (n, 8), (n,))]
        executables = (
            jax.jit(function).lower(*shapes).compile()
            for function in (sum_product, jax.grad(sum_product, (0, 1, 2, 3)))
        )
        cells = (
            f"{executable.memory_analysis().temp_size_in_bytes / 1e6:,.0f} MB" for executable in executables
        )
        print(f"| {n:,} |", " | ".join(cells), "|", flush=True)


def _generate_data(n: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(n).standard_normal((n, 8), np.float32)
    return x, np.sin(x[:, :3].sum(1)) + x[::-1, 7] / 4


def _run_response(n: int, kernel_name: str, dimension: int) -> str:
    x = _generate_data(n)[0][:, :dimension]
    result = pk.response(
        pk.Measure(x[:200] + 0.3), pk.Measure(x), kernel=getattr(pk.kernels, kernel_name)(), eps=n**-0.5
    )
    return f"[{result.lower:.6f}, {result.upper:.6f}]"


def _run_fit(n: int) -> str:
    x, y = _generate_data(n)
    model = pk.fit(x, y, kernel=pk.kernels.Gaussian(3.0), rank=1000)
    return f"RMS error {np.std(model(x) - y):.3f}, noise 0.25"


def _run_fitted_q(n: int) -> str:
    """Next states are independent of the current state and action, so Q is the reward plus a constant."""
    x, y = _generate_data(n)
    x = x[:, :4]
    actions = np.arange(n) % 2
    log = pk.Transitions(x, actions, y * actions, np.roll(x, 1, 0), np.zeros(n, bool))
    q = pk.fitted_q(log, horizon=10, rank=1000).q(0, x[:10_000])
    return f"RMS error {np.std(q[:, 1] - np.sin(x[:10_000, :3].sum(1))):.3f}"


_LARGE_CASES = {
    "`response`, Laplace, d = 8": (_run_response, 100_000, "Laplace", 8),
    "`response`, Gaussian, d = 3": (_run_response, 100_000, "Gaussian", 3),
    "`fit` and prediction, rank 1,000, a quarter": (_run_fit, 250_000),
    "`fit` and prediction, rank 1,000": (_run_fit, 1_000_000),
    "`fitted_q`, rank 1,000, H = 10": (_run_fitted_q, 1_000_000),
}


def _measure_large_case(name: str) -> str:
    function, *arguments = _LARGE_CASES[name]
    start_time = time.perf_counter()
    result = function(*arguments)
    seconds = time.perf_counter() - start_time
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (
        f"| {name} | {arguments[0]:,} | {format_duration(seconds)} | {peak_bytes / 1e9:.2f} GB | {result} |"
    )


def benchmark_large_inputs(names: Iterable[str] = _LARGE_CASES) -> None:
    print("\n| Call | n | Time | Peak memory | Result |\n" + "|---" * 5 + "|")
    for name in names:
        program = f"from benchmarks.scale import _measure_large_case; print(_measure_large_case({name!r}))"
        subprocess.run([sys.executable, "-c", program], check=True)


def benchmark_commands() -> None:
    print("\n| Command | First run | With its cache |\n|---|---|---|")
    for command in _COMMANDS:
        with tempfile.TemporaryDirectory() as cache_directory:
            subprocess_options = {
                "env": os.environ | {"XDG_CACHE_HOME": cache_directory},
                "check": True,
                "capture_output": True,
            }
            cells = []
            for _ in range(2):
                start_time = time.perf_counter()
                subprocess.run([sys.executable, "-m", "pkjax", *command.split()], **subprocess_options)
                cells.append(format_duration(time.perf_counter() - start_time))
        print(f"| `pkjax {command}` |", " | ".join(cells), "|", flush=True)
