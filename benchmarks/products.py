"""Row 1: `gram_product`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pykeops
import sklearn
from pykeops.numpy import LazyTensor
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel

import pkjax as pk
from benchmarks.ceilings import compute_min_seconds
from benchmarks.timing import print_comparison

pykeops.set_verbose(False)


def _multiply_with_keops(kernel_name: str, x: np.ndarray, y: np.ndarray, v: np.ndarray) -> np.ndarray:
    squared_distances = ((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1)
    return (-squared_distances / 2 if kernel_name == "Gaussian" else -squared_distances.sqrt()).exp() @ v


def _multiply_with_sklearn(
    kernel_name: str, block_size: int, x: np.ndarray, y: np.ndarray, v: np.ndarray
) -> np.ndarray:
    def compute_gram_block(x_block: np.ndarray) -> np.ndarray:
        if kernel_name == "Gaussian":
            return rbf_kernel(x_block, y, gamma=0.5)
        distances = euclidean_distances(x_block, y)
        return np.exp(np.negative(distances, out=distances), out=distances)

    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        return np.concatenate(
            [compute_gram_block(x[i : i + block_size]) @ v for i in range(0, len(x), block_size)]
        )


def _evaluate_kernel(kernel_name: str, squared_distances: jax.Array) -> jax.Array:
    return jnp.exp(-squared_distances / 2 if kernel_name == "Gaussian" else -jnp.sqrt(squared_distances))


@functools.partial(jax.jit, static_argnums=0)
def _multiply_with_vmap(kernel_name: str, x: jax.Array, y: jax.Array, v: jax.Array) -> jax.Array:
    return (
        jax.vmap(lambda a: jax.vmap(lambda b: _evaluate_kernel(kernel_name, ((a - b) ** 2).sum()))(y))(x) @ v
    )


def _benchmark_kernel(kernel_name: str, n: int, d: int) -> None:
    rng = np.random.default_rng(d)
    x, y = (rng.normal(size=(2, n, d)) / d**0.5).astype(np.float32)
    v = rng.normal(size=n).astype(np.float32)
    distances = cdist(x[:64], y)
    expected = np.exp(-(distances**2) / 2 if kernel_name == "Gaussian" else -distances) @ v

    def is_correct(result: np.ndarray) -> bool:
        return np.abs(np.ravel(result)[:64] - expected).max() < 1e-4 * np.abs(expected).max()

    def bind_data(function: Callable, *leading_args: object) -> Callable:
        return functools.partial(function, *leading_args, x, y, v)

    kernel = getattr(pk.kernels, kernel_name)()
    pkjax_calls = {
        "eager": bind_data(pk.gram_product, kernel),
        "jit": bind_data(jax.jit(pk.gram_product), kernel),
    }
    peers = {
        "KeOps": bind_data(_multiply_with_keops, kernel_name),
        "nested vmap": bind_data(_multiply_with_vmap, kernel_name),
    }
    peers |= {
        f"scikit-learn, {block_size} rows": bind_data(_multiply_with_sklearn, kernel_name, block_size)
        for block_size in (64, 256)
    }
    print_comparison(
        "1",
        f"`gram_product`, {kernel_name}, n = {n:,}, d = {d}",
        pkjax_calls,
        peers,
        is_correct,
        8,
        compute_min_seconds(n**2, d),
    )


def benchmark_gram_product() -> None:
    for d in (4, 32):
        for kernel_name in ("Gaussian", "Laplace"):
            _benchmark_kernel(kernel_name, 16_384, d)
