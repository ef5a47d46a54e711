"""Rows 7 and 8: `fitted_q` on CartPole transitions from a uniformly random policy."""

from collections.abc import Callable

import gymnasium
import jax
import numpy as np
import scipy.linalg
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from sklearn.kernel_ridge import KernelRidge

import pkjax as pk
from benchmarks.ceilings import compute_min_seconds
from benchmarks.timing import print_comparison

_ROW_COUNT = 6000
_HORIZON = 500
_LENGTHSCALE = 4.0


def _collect_log() -> pk.Transitions:
    env = gymnasium.make("CartPole-v1")
    rng = np.random.default_rng(0)
    rows = []
    state, _ = env.reset(seed=0)
    for action in rng.integers(2, size=_ROW_COUNT):
        next_state, reward, terminated, _, _ = env.step(action)
        rows.append((state, action, reward, next_state, terminated))
        state = env.reset()[0] if terminated else next_state
    states, actions, rewards, next_states, terminations = map(np.array, zip(*rows, strict=True))
    return pk.Transitions(states / states.std(0), actions, rewards, next_states / states.std(0), terminations)


def _compute_gram(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.exp(cdist(x, y) / -_LENGTHSCALE)


def _iterate_backups(
    log: pk.Transitions, solve_step: Callable, prediction_matrices: list[np.ndarray]
) -> np.ndarray:
    """Return Q at step 0 for `log.next_observations`. `prediction_matrices` map solutions to Q-values."""
    q = np.zeros((2, len(log)))
    for step in reversed(range(_HORIZON)):
        y = log.rewards + ~log.terminated * q.max(0)
        solutions = solve_step([y[log.actions == action] for action in range(2)], step)
        q = np.stack(
            [
                matrix @ solution.astype(matrix.dtype)
                for matrix, solution in zip(prediction_matrices, solutions, strict=True)
            ]
        )
    return q.T


def solve_with_eigh(log: pk.Transitions, radii: np.ndarray, ridges: np.ndarray) -> np.ndarray:
    """Run fitted Q-iteration with one eigendecomposition per action. Write each step's ridge to `ridges`."""
    states = [log.observations[log.actions == action] for action in range(2)]
    block_eigenvalues, block_eigenvectors = zip(
        *(scipy.linalg.eigh(_compute_gram(x, x), driver="evd") for x in states), strict=True
    )
    prediction_matrices = [
        _compute_gram(log.next_observations, x) @ u for x, u in zip(states, block_eigenvectors, strict=True)
    ]
    eigenvalues = np.concatenate(block_eigenvalues)

    def solve_step(targets: list[np.ndarray], step: int) -> list[np.ndarray]:
        b = np.concatenate([y @ u for y, u in zip(targets, block_eigenvectors, strict=True)])

        def compute_norm_excess(log_ridge: float) -> float:
            return eigenvalues @ (b / (eigenvalues + np.exp(log_ridge))) ** 2 - radii[step] ** 2

        ridges[step] = np.exp(brentq(compute_norm_excess, -30, 30) if compute_norm_excess(-30) > 0 else -30)
        return np.split(b / (eigenvalues + ridges[step]), [len(states[0])])

    return _iterate_backups(log, solve_step, prediction_matrices)


def solve_with_kernel_ridge(log: pk.Transitions, ridges: np.ndarray) -> np.ndarray:
    """Run fitted Q-iteration with `KernelRidge`, given precomputed Gram matrices and each step's ridge."""
    states = [log.observations[log.actions == action] for action in range(2)]
    grams = [_compute_gram(x, x) for x in states]

    def solve_step(targets: list[np.ndarray], step: int) -> list[np.ndarray]:
        model = KernelRidge(alpha=ridges[step], kernel="precomputed")
        return [model.fit(gram, y).dual_coef_ for gram, y in zip(grams, targets, strict=True)]

    return _iterate_backups(log, solve_step, [_compute_gram(log.next_observations, x) for x in states])


def _benchmark_row(row: str, peer_name: str, target_speedup: int, radius: float = 1.0) -> None:
    log = _collect_log()
    radii = radius * np.arange(_HORIZON, 0, -1)
    ridges = np.zeros(_HORIZON)
    expected = solve_with_eigh(log, radii, ridges)

    def run_fitted_q(log: pk.Transitions) -> pk.Learned:
        kernel = pk.kernels.StateAction(pk.kernels.Laplace(_LENGTHSCALE))
        return pk.fitted_q(log, horizon=_HORIZON, kernel=kernel, radius=radius)

    def is_correct(result: object) -> bool:
        q = result.q(0, log.next_observations) if isinstance(result, pk.Learned) else result
        return np.abs(q - expected).max() < 1e-3 * np.abs(expected).max()

    peer_calls = {
        "7": lambda: solve_with_kernel_ridge(log, ridges),
        "8": lambda: solve_with_eigh(log, radii, ridges),
    }
    jax.clear_caches()
    jitted = jax.jit(run_fitted_q)
    pkjax_calls = {"eager": lambda: run_fitted_q(log), "jit": lambda: jitted(log)}
    # Two eigendecompositions of half the rows, at about 4 n^3 flops each.
    min_seconds = compute_min_seconds(1.5 * _ROW_COUNT**2, 4, 8 * (_ROW_COUNT / 2) ** 3)
    print_comparison(
        row,
        "`fitted_q`, 6,000 transitions, H = 500",
        pkjax_calls,
        {peer_name: peer_calls[row]},
        is_correct,
        target_speedup,
        min_seconds,
    )


def compare_with_kernel_ridge() -> None:
    _benchmark_row("7", "`KernelRidge` at each step", 150)


def compare_with_numpy() -> None:
    _benchmark_row("8", "NumPy float64, factorised once", 5)
