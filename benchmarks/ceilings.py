"""The device's peak rates (roofline ceilings), and the lower bound that they imply on a call's time."""

import functools
import timeit
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pkjax._src.core.precision import jit_highest_precision


class Ceilings(NamedTuple):
    """Peak rates, per second."""

    float32_flops: float
    float64_flops: float
    exponentials: float
    memory_bytes: float

    def __str__(self) -> str:
        float32_gflops, float64_gflops, exponentials, gigabytes = (rate / 1e9 for rate in self)
        return (
            f"Ceilings: {float32_gflops:,.0f} GFLOP/s in a float32 matrix product "
            f"and {float64_gflops:,.0f} in float64, "
            f"{exponentials:,.1f} G float32 exponentials a second, {gigabytes:,.0f} GB/s of memory"
        )


def _measure_min_seconds(function, shape, dtype=np.float32):
    """Return the minimum of 30 timings, which is robust to machine load, at pkjax's SIMD vector width."""
    x = jax.random.uniform(jax.random.key(0), shape, dtype)
    jitted = jit_highest_precision(function)
    return min(timeit.repeat(lambda: jitted(x).block_until_ready(), number=1, repeat=30))


@functools.cache
def measure_ceilings() -> Ceilings:
    matrix_size = 2048 if jax.default_backend() == "cpu" else 8192

    def square_matrix(x):
        return x @ x

    def sum_exponentials(x):
        return sum(jnp.exp(x * -k) for k in range(1, 9))

    with jax.enable_x64(True):
        float64_seconds = (
            np.nan
            if jax.default_backend() == "tpu"
            else _measure_min_seconds(square_matrix, (matrix_size, matrix_size), np.float64)
        )
    return Ceilings(
        2 * matrix_size**3 / _measure_min_seconds(square_matrix, (matrix_size, matrix_size)),
        2 * matrix_size**3 / float64_seconds,
        8 * matrix_size**2 / _measure_min_seconds(sum_exponentials, (matrix_size, matrix_size)),
        64 * matrix_size**2 / _measure_min_seconds(lambda x: x @ x[0], (4 * matrix_size, 4 * matrix_size)),
    )


def compute_min_seconds(kernel_value_count: float = 0, dimension: int = 0, extra_flops: float = 0) -> float:
    """Return the minimum time for `kernel_value_count` kernel values, each used once, and `extra_flops`."""
    rates = measure_ceilings()
    flop_count = 2 * kernel_value_count * (dimension + 1) + extra_flops
    return kernel_value_count / rates.exponentials + flop_count / rates.float32_flops
