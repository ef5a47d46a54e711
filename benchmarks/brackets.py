"""The tightness and run time of `complexity`'s bracket, the price of episodic access, and row 10."""

import time

import cvxpy as cp
import gymnasium
import jax
import numpy as np
from scipy.spatial.distance import cdist

import pkjax as pk
from benchmarks.timing import format_duration, format_target, print_comparison


def load_nonterminating_mdp(name: str, horizon: int) -> pk.FiniteMDP:
    """Load the transition table with `terminated=False`, so that absorbing states keep their occupancy."""
    env = gymnasium.make(name).unwrapped
    for outcomes in (outcomes for actions in env.P.values() for outcomes in actions.values()):
        outcomes[:] = [(*outcome[:3], False) for outcome in outcomes]
    return pk.envs.finite(env, horizon)


def generate_random_mdp(seed: int, single_initial_state: bool, horizon: int = 10) -> pk.FiniteMDP:
    """Generate 100 states with 2 Gaussian features, 4 actions, and 3 random successors for each pair."""
    rng = np.random.default_rng(seed)
    transitions = np.zeros((100, 4, 100))
    for state, action in np.ndindex(100, 4):
        transitions[state, action, rng.choice(100, 3, replace=False)] = rng.dirichlet(np.ones(3))
    initial = np.eye(100)[0] if single_initial_state else rng.dirichlet(np.ones(100))
    return pk.FiniteMDP(transitions, initial, horizon, features=rng.normal(size=(100, 2)))


# Name: (MDP factory, lengthscale, eps, target for upper / lower).
CASES = {
    "FrozenLake 4x4, 0.03": (lambda: load_nonterminating_mdp("FrozenLake-v1", 10), 2, 0.03, 1.05),
    "FrozenLake 4x4, 0.1": (lambda: load_nonterminating_mdp("FrozenLake-v1", 10), 2, 0.1, 1.05),
    "FrozenLake 8x8, 0.03": (lambda: load_nonterminating_mdp("FrozenLake8x8-v1", 30), 3, 0.03, 1.15),
    "FrozenLake 8x8, 0.1": (lambda: load_nonterminating_mdp("FrozenLake8x8-v1", 30), 3, 0.1, 1.15),
    "CliffWalking, 0.03": (lambda: load_nonterminating_mdp("CliffWalking-v1", 15), 3, 0.03, 1.005),
    "CliffWalking, 0.1": (lambda: load_nonterminating_mdp("CliffWalking-v1", 15), 3, 0.1, 1.005),
    "Random, one start, 0.03": (lambda: generate_random_mdp(11, True), 1, 0.03, 1.25),
    "Random, every start, 0.03": (lambda: generate_random_mdp(12, False), 1, 0.03, 1.25),
    "Random, every start, 0.1": (lambda: generate_random_mdp(13, False), 1, 0.1, 1.25),
    "Taxi-v4, 0.03": (lambda: pk.envs.finite("Taxi-v4", 30), 3, 0.03, 1.25),
}


def benchmark_brackets(names=CASES) -> None:
    print(
        "\n| MDP, eps | H | Lengthscale | lower | found | upper | upper / lower | Target | Time | `verify` |"
    )
    print("|---" * 10 + "|")
    for name in names:
        create_mdp, lengthscale, eps, target = CASES[name]
        mdp = create_mdp()
        kernel = pk.kernels.StateAction(pk.kernels.Laplace(lengthscale))
        jax.clear_caches()
        start_time = time.perf_counter()
        result = pk.complexity(mdp, kernel=kernel, eps=eps, key=jax.random.key(0))
        solve_end_time = time.perf_counter()
        result.verify()
        verify_end_time = time.perf_counter()
        bounds = (
            np.floor(result.lower * 1e4) / 1e4,
            np.floor(result.found * 1e4) / 1e4,
            np.ceil(result.upper * 1e4) / 1e4,
        )
        target_cell = format_target(target, result.upper > target * result.lower)
        ratio_cells = f"{result.upper / result.lower:.3f} | {target_cell}"
        cells = (
            *(f"{bound:.4f}" for bound in bounds),
            ratio_cells,
            format_duration(solve_end_time - start_time),
            format_duration(verify_end_time - solve_end_time),
        )
        print(f"| {name} | {mdp.horizon} | {lengthscale} |", " | ".join(cells), "|", flush=True)


# Name: (horizon, lengthscale, max_rounds).
EPISODIC_CASES = {
    "FrozenLake-v1": (10, 2, 30),
    "FrozenLake8x8-v1": (16, 3, 20),
    "CliffWalking-v1": (15, 3, 60),
    "Taxi-v4": (6, 3, 8),
}


def _format_bounds(lower: float, upper: float, decimals: int) -> str:
    scale = 10**decimals
    return f"{np.floor(lower * scale) / scale:.{decimals}f} to {np.ceil(upper * scale) / scale:.{decimals}f}"


def measure_episodic_price(names=EPISODIC_CASES, eps: float = 0.01) -> None:
    """Bound the ratio of the episodic Delta to the generative one, and the random policy's response."""
    print("\n| MDP | H | Lengthscale | Rounds | Generative | Episodic | Price | Random policy | Time |")
    print("|---" * 9 + "|")
    for name in names:
        horizon, lengthscale, max_rounds = EPISODIC_CASES[name]
        mdp = pk.envs.finite(name, horizon)
        options = {
            "kernel": pk.kernels.StateAction(pk.kernels.Laplace(lengthscale)),
            "key": jax.random.key(0),
        }
        generative = pk.complexity(mdp, eps=eps, max_rounds=max_rounds, **options)
        start_time = time.perf_counter()
        episodic = pk.complexity(mdp, eps=eps, max_rounds=max_rounds, access="episodic", **options)
        duration = time.perf_counter() - start_time
        episodic.verify()
        random_rows = mdp.measure(mdp.occupancy(np.full(mdp.shape, 1 / mdp.shape[1])).sum(0))
        random_policy = pk.worst_case(mdp, random_rows, eps=eps, **options)
        cells = (
            *(_format_bounds(result.lower, result.upper, 4) for result in (generative, episodic)),
            _format_bounds(max(episodic.lower / generative.upper, 1), episodic.upper / generative.lower, 2),
            _format_bounds(random_policy.lower, random_policy.upper, 3),
            format_duration(duration),
        )
        print(f"| {name} | {horizon} | {lengthscale} | {max_rounds} |", " | ".join(cells), "|", flush=True)


def _solve_sdp(x: np.ndarray, eps: float, /, **solver_options: object) -> float:
    """Solve for the complexity as an SDP. All points share one ridge, encoded in `sum(weights)`.

    This parameterisation keeps the constraints linear in the variables.
    """
    n = len(x)
    gram = np.exp(-cdist(x, x))
    weights = cp.Variable(n, nonneg=True)
    squared_complexity = cp.Variable()
    covariance = cp.Variable((n, n), symmetric=True)
    precision = cp.diag(weights) / eps**2 + (1 - cp.sum(weights)) * np.linalg.inv(gram)
    constraints = [
        cp.bmat([[precision, np.eye(n)], [np.eye(n), covariance]]) >> 0,
        cp.diag(covariance) <= squared_complexity,
    ]
    return cp.Problem(cp.Minimize(squared_complexity), constraints).solve(cp.SCS, **solver_options) ** 0.5


def compare_with_cvxpy() -> None:
    x = np.random.default_rng(0).normal(size=(200, 2))
    eps = 0.1

    def compute_complexity(rtol: float) -> pk.Complexity:
        family = pk.families.Points(x)
        return pk.complexity(family, kernel=pk.kernels.Laplace(), eps=eps, key=jax.random.key(0), rtol=rtol)

    expected = float(compute_complexity(1e-3).lower)

    def is_correct(value: float) -> bool:
        return abs(value / expected - 1) <= 0.011

    # Give SCS the largest tolerance whose result passes `is_correct`.
    tolerance = next(
        candidate
        for candidate in (1e-2, 3e-3, 1e-3, 3e-4, 1e-4)
        if is_correct(_solve_sdp(x, eps, eps_abs=candidate, eps_rel=candidate))
    )
    peers = {"CVXPY with SCS": lambda: _solve_sdp(x, eps, eps_abs=tolerance, eps_rel=tolerance)}
    jax.clear_caches()
    print_comparison(
        "10",
        "`complexity`, 200 points, to 1%",
        {"eager": lambda: compute_complexity(0.01).upper},
        peers,
        is_correct,
        70,
    )
