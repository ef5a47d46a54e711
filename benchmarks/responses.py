"""Rows 2 to 4: `response`."""

import functools
from collections.abc import Callable

import jax
import numpy as np

import pkjax as pk
from benchmarks import response_peers
from benchmarks.ceilings import compute_min_seconds
from benchmarks.timing import print_comparison


def _compute_response(rho: np.ndarray, nu: np.ndarray, eps: float) -> jax.Array:
    return pk.response(pk.Measure(rho), pk.Measure(nu), kernel=pk.kernels.Laplace(), eps=eps).value


def _benchmark_row(row: str, n: int, peers: dict[str, Callable], target_speedup: int) -> None:
    rng = np.random.default_rng(n)
    nu, rho = rng.normal(size=(n, 8)), rng.normal(0.3, size=(200, 8))
    expected = response_peers.solve_lanczos(rho, nu, n**-0.5, rtol=1e-9)
    data = rho.astype(np.float32), nu.astype(np.float32), n**-0.5

    def bind_data(functions: dict[str, Callable]) -> dict[str, Callable]:
        return {name: functools.partial(function, *data) for name, function in functions.items()}

    # Clear the caches so that each row's first call includes compilation.
    jax.clear_caches()
    pkjax_calls = bind_data({"eager": _compute_response, "jit": jax.jit(_compute_response)})
    print_comparison(
        row,
        f"`response`, n = {n:,}",
        pkjax_calls,
        bind_data(peers),
        lambda value: abs(value / expected - 1) < 1e-3,
        target_speedup,
        compute_min_seconds((n + 200) ** 2 / 2, 8),
    )


def compare_with_cvxpy() -> None:
    scs = functools.partial(response_peers.solve_socp, solver="SCS", eps_abs=1e-4, eps_rel=1e-3)
    clarabel = functools.partial(
        response_peers.solve_socp, solver="CLARABEL", tol_gap_abs=1e-5, tol_gap_rel=1e-3, tol_feas=1e-4
    )
    _benchmark_row("2", 2000, {"CVXPY with SCS": scs, "CVXPY with Clarabel": clarabel}, 300)


def compare_with_eigh() -> None:
    _benchmark_row("3", 4000, {"SciPy `eigh`, float32": response_peers.solve_eigh}, 120)


def compare_with_numpy() -> None:
    _benchmark_row("4", 4000, {"Lanczos in NumPy, float32": response_peers.solve_lanczos}, 2)
    _benchmark_row(
        "4b",
        4000,
        {"The same, then bounds in float64": functools.partial(response_peers.solve_lanczos, certify=True)},
        2,
    )
