"""Check and time pkjax on the default device: `python -m benchmarks.accelerator`.

Only pkjax is required. PyTorch, GPyTorch and CuPy are timed too if they are installed.
"""

import argparse
import functools
import importlib
import importlib.util
import os

import jax
import numpy as np
import scipy.linalg
from scipy.optimize import brentq
from scipy.spatial.distance import cdist

import pkjax as pk
from benchmarks import response_peers
from benchmarks.ceilings import compute_min_seconds, measure_ceilings
from benchmarks.timing import TABLE_HEADER, print_comparison

_KERNEL = pk.kernels.Laplace()
_DIMENSION = 8


def _generate_data(n):
    rng = np.random.default_rng(n)
    x = rng.normal(size=(n, _DIMENSION)).astype("f4")
    y = rng.normal(0.3, size=(200, _DIMENSION)).astype("f4")
    return x, y, np.sin(x.sum(1) / 2)


def _compute_response(x, y, kernel=_KERNEL):
    return pk.response(pk.Measure(y), pk.Measure(x), kernel=kernel, eps=len(x) ** -0.5).value


def _fit_unit_ball(x, v):
    return pk.fit(x, v, kernel=_KERNEL, radius=1)


def _generate_accuracy_cases(n):
    """Yield `(name, function, arguments, expected)`, with `expected` from NumPy and SciPy in float64."""
    x, y, v = _generate_data(n)
    gram = np.exp(-cdist(x, x))
    float64_points = (y.astype(float), x.astype(float))
    eigenvalues, eigenvectors = scipy.linalg.eigh(gram)

    def compute_reference_fit(v):
        b = v @ eigenvectors

        def compute_norm_excess(log_ridge):
            return eigenvalues @ (b / (eigenvalues + np.exp(log_ridge))) ** 2 - 1

        ridge = np.exp(brentq(compute_norm_excess, -20, 20))
        return eigenvectors @ (eigenvalues * b / (eigenvalues + ridge))

    def compute_q_values(x, v):
        log = pk.Transitions(x, np.zeros(n, int), v, x, np.zeros(n, bool), action_space=1)
        return pk.fitted_q(log, horizon=2, kernel=_KERNEL, radius=[1, 1]).q(0, x)[:, 0]

    def compute_worst_case(x):
        options = {"kernel": pk.kernels.Delta(), "eps": 0.01, "key": jax.random.key(0)}
        bandit = pk.FiniteMDP(np.ones((1, 4, 1)), [1], 3)
        return pk.worst_case(bandit, pk.Measure(bandit.points, x), **options).value

    def compute_reference_response(lengthscale):
        return response_peers.solve_eigh(*(z / lengthscale for z in float64_points), n**-0.5)

    compute_gradient = jax.grad(lambda lengthscale: _compute_response(x, y, pk.kernels.Laplace(lengthscale)))
    yield "`gram_product`", lambda x, v: pk.gram_product(_KERNEL, x, x, v), (x, v), gram @ v
    yield "`response`", _compute_response, (x, y), compute_reference_response(1)
    yield (
        "Its gradient",
        compute_gradient,
        (1.0,),
        (compute_reference_response(1.01) - compute_reference_response(0.99)) / 0.02,
    )
    yield "`fit`", lambda x, v: _fit_unit_ball(x, v)(x), (x, v), compute_reference_fit(v)
    yield "`fitted_q`", compute_q_values, (x, v), compute_reference_fit(v + compute_reference_fit(v))
    yield "`worst_case`", compute_worst_case, (np.arange(1.0, 5),), 0.01 / 0.1**0.5


def check_accuracy(n=2000):
    print("| Call | Error against float64, eager | Under jit |\n|---|---|---|")
    for name, function, arguments, expected in _generate_accuracy_cases(n):
        errors = [
            np.abs(call(*arguments) - expected).max() / np.abs(expected).max()
            for call in (function, jax.jit(function))
        ]
        print(f"| {name} | {errors[0]:.1e} | {errors[1]:.1e} |", flush=True)
        if not np.max(errors) < 2e-3:
            raise SystemExit(f"{name}: the relative error against float64 is not below 2e-3 on this device")


def _import_if_installed(name):
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


class _ArrayPeer:
    """A peer for any array namespace `xp`. Its solver stores the Gram matrix and certifies no bounds."""

    def __init__(self, xp, to_device, to_host):
        self.xp = xp
        self.to_device = to_device
        self.to_host = to_host

    def compute_gram(self, x, y):
        squared_distances = (x**2).sum(1)[:, None] + (y**2).sum(1) - 2 * x @ y.T
        return self.xp.exp(-self.xp.sqrt(squared_distances.clip(0)))

    def compute_product(self, x, v):
        return self.to_host(
            self.xp.concatenate([self.compute_gram(x[i : i + 1024], x) @ v for i in range(0, len(x), 1024)])
        )

    def solve_cg(self, x, b, ridge, step_count):
        """Solve `(K + ridge * I) solution = b` by `step_count` conjugate gradient steps."""
        gram = self.compute_gram(x, x)
        solution = 0 * b
        residual = direction = b
        for _ in range(step_count):
            product = gram @ direction + ridge * direction
            squared_residual_norm = residual @ residual
            step_size = squared_residual_norm / (direction @ product)
            solution = solution + step_size * direction
            residual = residual - step_size * product
            direction = residual + residual @ residual / squared_residual_norm * direction
        return solution

    def fit_coefficients(self, x, v, ridge, step_count):
        return self.to_host(self.solve_cg(x, v, ridge, step_count))

    def compute_response(self, x, y, ridge, step_count):
        b = self.compute_gram(x, y).mean(1)
        schur_complement = self.compute_gram(y, y).mean() - b @ self.solve_cg(x, b, ridge, step_count)
        return float(self.to_host((1 + 1 / ridge) * schur_complement)) ** 0.5


class _GPyTorchPeer(_ArrayPeer):
    def __init__(self, gpytorch, *backend):
        super().__init__(*backend)
        self.kernel = gpytorch.kernels.MaternKernel(0.5).initialize(lengthscale=1.0).requires_grad_(False)

    def compute_gram(self, x, y):
        return self.kernel.to(x.device)(x, y).to_dense()


def _create_peers():
    peers = {}
    on_cpu = jax.default_backend() == "cpu"
    if (torch := _import_if_installed("torch")) and (on_cpu or torch.cuda.is_available()):
        to_device = functools.partial(torch.as_tensor, device="cpu" if on_cpu else "cuda")
        backend = torch, to_device, lambda x: x.cpu().numpy()
        peers["PyTorch"] = _ArrayPeer(*backend)
        if gpytorch := _import_if_installed("gpytorch"):
            peers["GPyTorch"] = _GPyTorchPeer(gpytorch, *backend)
    if not on_cpu and (cupy := _import_if_installed("cupy")):
        peers["CuPy"] = _ArrayPeer(cupy, cupy.asarray, cupy.asnumpy)
    return peers or {"NumPy": _ArrayPeer(np, np.asarray, np.asarray)}


def _compare_call(name, pkjax_function, method_name, arrays, expected, min_seconds, ridge=None):
    def is_correct(result):
        return np.abs(np.ravel(result) - expected).max() < 2e-3 * np.abs(expected).max()

    def create_peer_call(peer):
        call = functools.partial(getattr(peer, method_name), *map(peer.to_device, arrays))
        if ridge is None:
            return call
        # Use the smallest step count that reaches the same accuracy as pkjax.
        candidates = (
            functools.partial(call, ridge, step_count)
            for step_count in np.unique(np.geomspace(2, 400, 20, dtype=int))
        )
        return next(candidate for candidate in candidates if is_correct(candidate()))

    jax.clear_caches()
    device_arrays = jax.device_put(arrays)
    pkjax_calls = {
        "eager": functools.partial(pkjax_function, *device_arrays),
        "jit": functools.partial(jax.jit(pkjax_function), *device_arrays),
    }
    peer_calls = {label: create_peer_call(peer) for label, peer in _create_peers().items()}
    print_comparison("", name, pkjax_calls, peer_calls, is_correct, 2, min_seconds)


def benchmark_size(n):
    x, y, v = _generate_data(n)
    reference_response = pk.response(pk.Measure(y), pk.Measure(x), kernel=_KERNEL, eps=n**-0.5, rtol=1e-5)
    # At the optimum, the ridge is the ratio of eq. (38)'s two terms.
    penalty = np.sqrt(np.mean(np.square(reference_response.g)) / n)
    reference_fit = pk.fit(x, v, kernel=_KERNEL, radius=1, rtol=1e-6)
    min_seconds = compute_min_seconds(n**2 / 2, _DIMENSION)
    with jax.enable_x64(True):
        expected_product = np.asarray(pk.gram_product(_KERNEL, *[x.astype(float)] * 2, v))

    def fit_coefficients(x, v):
        return _fit_unit_ball(x, v).function.coefficients.high

    _compare_call(
        f"`gram_product`, n = {n:,}",
        lambda x, v: pk.gram_product(_KERNEL, x, x, v),
        "compute_product",
        (x, v),
        expected_product,
        min_seconds,
    )
    _compare_call(
        f"`response`, n = {n:,}",
        _compute_response,
        "compute_response",
        (x, y),
        float(reference_response.value),
        min_seconds,
        float(reference_response.value / penalty - 1),
    )
    _compare_call(
        f"`fit`, n = {n:,}",
        fit_coefficients,
        "fit_coefficients",
        (x, v),
        reference_fit.function.coefficients.high,
        min_seconds,
        n * float(reference_fit.ridge),
    )


if __name__ == "__main__":
    # Disable preallocation, which would leave too little GPU memory for the peers.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    default_sizes = [2000, 8000] if jax.default_backend() == "cpu" else [8000, 32_000]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument(
        "--sizes", nargs="*", type=int, default=default_sizes, help="numbers of points to time"
    )
    sizes = parser.parse_args().sizes
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    check_accuracy()
    print(f"\n{measure_ceilings()}\n\n{TABLE_HEADER}")
    for size in sizes:
        benchmark_size(size)
