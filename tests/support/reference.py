"""Reference implementations in NumPy and CVXPY, which share no code with pkjax."""

import itertools

import cvxpy as cp
import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.spatial.distance import cdist

PROFILES = {
    "Gaussian": lambda r: np.exp(-(r**2) / 2),
    "Laplace": lambda r: np.exp(-r),
    "Matern32": lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    "Matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
    "Delta": lambda r: 1.0 * (r == 0),
}


def compute_gram(name, x, y=None, lengthscale=1.0):
    x, y = (np.asarray(z, float).reshape(len(z), -1) for z in (x, x if y is None else y))
    return x @ y.T if name == "Linear" else PROFILES[name](cdist(x / lengthscale, y / lengthscale))


def compute_features(matrix):
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    is_retained = eigenvalues > 1e-15 * len(eigenvalues) ** 0.5 * eigenvalues.max()
    return eigenvectors[:, is_retained] * np.sqrt(eigenvalues[is_retained])


def solve_response_with_cvxpy(matrix, p, w, eps):
    """Solve Definition 1. `p` and `w` are the weights of rho and nu on the points of the Gram `matrix`."""
    phi = compute_features(matrix)
    f = cp.Variable(phi.shape[1])
    constraints = [cp.norm(f) <= 1, cp.norm((np.sqrt(w)[:, None] * phi) @ f) <= eps]
    return cp.Problem(cp.Maximize(p @ phi @ f), constraints).solve(solver=cp.CLARABEL)


def compute_responses(matrix, ps, w, eps):
    """Return the response to each row of `ps`, by minimizing over the ridge in feature coordinates."""
    phi = compute_features(matrix)
    _, singular_values, right_vectors = np.linalg.svd(np.sqrt(w)[:, None] * phi)
    spectral_weights = (np.atleast_2d(ps) @ phi @ right_vectors.T) ** 2
    eigenvalues = (singular_values / eps) ** 2

    def minimize_over_ridge(weights):
        def compute_squared_bound(log_ridge):
            return (1 + np.exp(log_ridge)) * (weights / (eigenvalues + np.exp(log_ridge))).sum()

        grid = np.linspace(-40, 40, 81)
        grid_minimizer = grid[np.argmin([compute_squared_bound(log_ridge) for log_ridge in grid])]
        bounds = grid_minimizer - 1, grid_minimizer + 1
        return minimize_scalar(compute_squared_bound, bounds=bounds, options={"xatol": 1e-9}).fun

    return np.sqrt([minimize_over_ridge(weights) for weights in spectral_weights])


def make_gram_function(name, lengthscale=1.0):
    return lambda x, y: compute_gram(name, x, y, lengthscale)


def merge_supports(name, rho, nu, lengthscale=1.0):
    """Return the Gram matrix of the distinct points of `rho` and `nu`, and the weights of each on them."""
    points, inverse_indices = np.unique(np.vstack([nu.points, rho.points]), axis=0, return_inverse=True)
    n = len(nu.points)
    w = np.bincount(inverse_indices[:n], nu.weights, len(points))
    p = np.bincount(inverse_indices[n:], rho.weights, len(points))
    return compute_gram(name, points, lengthscale=lengthscale), p, w


def compute_response(name, rho, nu, eps, lengthscale=1.0):
    return compute_responses(*merge_supports(name, rho, nu, lengthscale), eps)[0]


def enumerate_occupancies(transitions, initial, horizon):
    """Return, for each step, the distinct state-action distributions of all deterministic policies."""
    state_count, action_count = transitions.shape[-3:-1]
    transitions = np.broadcast_to(transitions, (horizon, state_count, action_count, state_count))
    decision_rules = np.eye(action_count)[list(itertools.product(range(action_count), repeat=state_count))]
    state_distributions, result = initial[None], []
    for h in range(horizon):
        occupancies = state_distributions[:, None, :, None] * decision_rules
        result.append(np.unique(occupancies.reshape(-1, state_count * action_count), axis=0))
        state_distributions = result[-1] @ transitions[h].reshape(-1, state_count)
    return result


def compute_max_response(matrix, ps, w, eps):
    """Return `compute_responses(...).max()`. Upper bounds from a grid of ridges exclude most rows first."""
    phi = compute_features(matrix)
    _, singular_values, right_vectors = np.linalg.svd(np.sqrt(w)[:, None] * phi)
    ridges = np.geomspace(1e-9, 1e9, 600)
    eigenvalues = (singular_values[:, None] / eps) ** 2
    grid_bounds = ((ps @ phi @ right_vectors.T) ** 2 @ ((1 + ridges) / (eigenvalues + ridges))).min(1)
    return compute_responses(matrix, ps[grid_bounds >= grid_bounds.max() * (1 - 1e-3)], w, eps).max()


def solve_fit_with_cvxpy(matrix, y, weights, radius):
    """Solve Eq. (16) on the first `len(y)` points of the Gram `matrix`. Return the values at all points."""
    phi = compute_features(matrix)
    f = cp.Variable(phi.shape[1])
    # Dividing `f` by `scale` keeps the problem well conditioned for a small `radius`.
    scale = min(radius, 1)
    fitted = phi[: len(y)] @ f
    error = scale * weights @ cp.square(fitted) - 2 * (weights * y) @ fitted
    tolerances = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), 1e-9)
    cp.Problem(cp.Minimize(error), [cp.norm(f) <= radius / scale]).solve(solver=cp.CLARABEL, **tolerances)
    return scale * phi @ f.value


def make_ball_solver(matrix):
    """Return `solve(y, radius)`, which gives the coefficients that solve Eq. (16) with equal weights."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    is_retained = eigenvalues > 1e-13 * eigenvalues.max()
    eigenvalues, eigenvectors = eigenvalues[is_retained], eigenvectors[:, is_retained]

    def solve(y, radius):
        b = eigenvectors.T @ y

        def compute_norm_excess(log_ridge):
            return eigenvalues @ (b / (eigenvalues + np.exp(log_ridge))) ** 2 - radius**2

        ridge = np.exp(brentq(compute_norm_excess, -60, 60)) if compute_norm_excess(-60) > 0 else 0
        return eigenvectors @ (b / (eigenvalues + ridge))

    return solve


def run_q_iteration(kernel, points, batches, radii, actions, discount=1.0):
    """Run Algorithm 3 and return `compute_q(step, states)`. A batch is `(rewards, next_states, done)`."""
    solve, coefficients = make_ball_solver(kernel(points, points)), {len(radii): np.zeros(len(points))}

    def compute_q(step, states):
        queries = [np.c_[states, np.broadcast_to(a, (len(states), np.size(a)))] for a in actions]
        return np.column_stack([kernel(pairs, points) @ coefficients[step] for pairs in queries])

    for step in reversed(range(len(radii))):
        rewards, next_states, done = batches[step % len(batches)]
        targets = rewards + discount * ~done * compute_q(step + 1, next_states).max(1)
        coefficients[step] = solve(targets, radii[step])
    return compute_q
