"""Rows 5 and 6: `fit`."""

import jax
import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import pkjax as pk
from benchmarks.ceilings import compute_min_seconds
from benchmarks.timing import format_target, print_comparison

_LENGTHSCALE = 2.0
_GAMMA = 1 / (2 * _LENGTHSCALE**2)


def _generate_data(n: int) -> tuple[np.ndarray, ...]:
    """Return `(x, y, x_test, y_test)` for a sum of 40 sinusoids. `y_test` has no noise.

    With a single sinusoid, the test error would depend mainly on the random choice of Nystrom centres.
    """
    rng = np.random.default_rng(n)
    x = rng.normal(size=(n + 20_000, 8)).astype(np.float32)
    sinusoids = np.sin(x @ rng.normal(0, 0.5, (8, 40)) + rng.uniform(0, 2 * np.pi, 40))
    noiseless_y = (sinusoids.sum(1) / 20**0.5).astype(np.float32)
    return x[:n], noiseless_y[:n] + 0.3 * rng.standard_normal(n, np.float32), x[n:], noiseless_y[n:]


def _create_calls(x: np.ndarray, y: np.ndarray, **options: object) -> dict:
    def fit_model(x: np.ndarray, y: np.ndarray) -> pk.Fit:
        return pk.fit(x, y, kernel=pk.kernels.Gaussian(_LENGTHSCALE), **options)

    jitted = jax.jit(fit_model)
    return {"eager": lambda: fit_model(x, y), "jit": lambda: jitted(x, y)}


def benchmark_exact_fit() -> None:
    x, y, x_test, _ = _generate_data(8000)
    ridge = float(_create_calls(x, y, radius=1, rtol=1e-8)["eager"]().ridge)
    model = KernelRidge(alpha=len(x) * ridge, kernel="rbf", gamma=_GAMMA)
    expected = model.fit(x.astype(float), y.astype(float)).predict(x_test)

    def is_correct(predictor: object) -> bool:
        return (
            np.abs(getattr(predictor, "predict", predictor)(x_test) - expected).max()
            < 1e-3 * np.abs(expected).max()
        )

    jax.clear_caches()
    peers = {"`KernelRidge`, given the ridge": lambda: model.fit(x, y)}
    print_comparison(
        "5",
        "`fit`, n = 8,000, radius 1",
        _create_calls(x, y, radius=1),
        peers,
        is_correct,
        30,
        compute_min_seconds(len(x) ** 2 / 2, 8),
    )


def benchmark_low_rank_fit() -> None:
    x, y, x_test, y_test = _generate_data(200_000)
    auto_fit = _create_calls(x, y, rank=1000)["eager"]()
    ridge_model = Ridge(len(x) * float(auto_fit.ridge), fit_intercept=False, copy_X=False, solver="cholesky")
    model = make_pipeline(Nystroem(gamma=_GAMMA, n_components=1000, random_state=0), ridge_model)

    def compute_test_error(predictor: object) -> float:
        return float(np.sqrt(np.mean((getattr(predictor, "predict", predictor)(x_test) - y_test) ** 2)))

    pkjax_error = compute_test_error(auto_fit)
    peer_errors = [
        compute_test_error(model.set_params(nystroem__random_state=seed).fit(x, y)) for seed in range(5)
    ]
    peers = {"`Nystroem` and `Ridge`, given the ridge": lambda: model.fit(x, y)}

    def is_correct(predictor: object) -> bool:
        return compute_test_error(predictor) <= 1.001 * max(pkjax_error, *peer_errors)

    for name, radius in {'"auto"': "auto", "given": float(auto_fit.radius)}.items():
        jax.clear_caches()
        description = f"`fit`, n = 200,000, rank 1,000, radius {name}"
        print_comparison(
            "6",
            description,
            _create_calls(x, y, rank=1000, radius=radius),
            peers,
            is_correct,
            5,
            compute_min_seconds(1000 * len(x), 8),
        )
    target_cell = format_target("no worse", pkjax_error > np.mean(peer_errors))
    peer_cell = f"{np.mean(peer_errors):.4f} ({min(peer_errors):.4f} to {max(peer_errors):.4f})"
    print(
        f"| 6 | Its test error | | | {pkjax_error:.4f} | The same, five seeds | {peer_cell} | | "
        f"{target_cell} | |",
        flush=True,
    )
