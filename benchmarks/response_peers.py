"""The response with a Laplace kernel and equal weights, implemented without pkjax."""

import numpy as np
import scipy.linalg
from scipy.optimize import minimize_scalar


def _compute_laplace_gram(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Compute in place, in row blocks that fit in cache: about twice as fast as whole-matrix operations."""
    x_squares, y_squares = (x**2).sum(1, keepdims=True), (y**2).sum(1, keepdims=True)
    left = np.hstack([-2 * x, x_squares, np.ones_like(x_squares)])
    right = np.hstack([y, np.ones_like(y_squares), y_squares]).T.copy()
    result = np.empty((len(x), len(y)), x.dtype)
    for i in range(0, len(x), 32):
        rows = np.matmul(left[i : i + 32], right, out=result[i : i + 32])
        np.exp(np.negative(np.sqrt(np.abs(rows, out=rows), out=rows), out=rows), out=rows)
    if x is y:
        np.fill_diagonal(result, 1)
    return result


def _build_problem(rho: np.ndarray, nu: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return nu's Gram matrix, rho's mean embedding `b` at nu's points, scaled, and its squared norm `c`."""
    return (
        _compute_laplace_gram(nu, nu),
        _compute_laplace_gram(nu, rho).mean(1) / len(nu) ** 0.5,
        float(_compute_laplace_gram(rho, rho).mean()),
    )


def _minimize_over_ridge(eigenvalues: np.ndarray, b: np.ndarray, c: float, eps: float) -> tuple[float, float]:
    """Return the response and the optimal ridge, for `b` in the eigenbasis."""
    eigenvalues = eigenvalues.astype(float).clip(0)
    spectral_weights = b.astype(float) ** 2

    def compute_squared_response(log_ridge: float) -> float:
        return (1 + eps**2 / np.exp(log_ridge)) * (
            c - (spectral_weights / (eigenvalues + np.exp(log_ridge))).sum()
        )

    solution = minimize_scalar(compute_squared_response, bounds=(np.log(eps**2) - 8, np.log(eps**2) + 8))
    return solution.fun**0.5, np.exp(solution.x)


def solve_socp(rho: np.ndarray, nu: np.ndarray, eps: float, **solver_options: object) -> float:
    """Solve eq. (38) as a second-order cone programme. The triangular Cholesky factor halves its nonzeros."""
    # Imported here because `benchmarks.accelerator` imports this module and must run without CVXPY.
    import cvxpy as cp

    points = np.vstack([nu, rho]).astype(float)
    n = len(nu)
    factor = scipy.linalg.cholesky(_compute_laplace_gram(points, points))
    y = cp.Variable(n)
    objective = cp.norm(factor[:, n:].mean(1) - factor[:, :n] / n**0.5 @ y) + eps * cp.norm(y)
    return cp.Problem(cp.Minimize(objective)).solve(**solver_options)


def solve_eigh(rho: np.ndarray, nu: np.ndarray, eps: float) -> float:
    gram, b, c = _build_problem(rho, nu)
    eigenvalues, eigenvectors = scipy.linalg.eigh(gram.T, driver="evd", overwrite_a=True, check_finite=False)
    return _minimize_over_ridge(eigenvalues / len(nu), b @ eigenvectors, c, eps)[0]


def _compute_bracket_midpoint(rho: np.ndarray, nu: np.ndarray, y: np.ndarray, eps: float) -> float:
    """Return the midpoint of the bracket, from one float64 pass over the Gram matrix's lower triangle."""
    points = np.vstack([nu, rho]).astype(float)
    signed_weights = np.append(-y / len(nu) ** 0.5, np.full(len(rho), 1 / len(rho)))
    f = np.zeros(len(points))
    for i in range(0, len(points), 128):
        block_slice = slice(i, i + 128)
        block_points = points[block_slice]
        off_diagonal_block = _compute_laplace_gram(block_points, points[:i])
        f[block_slice] += (
            off_diagonal_block @ signed_weights[:i]
            + _compute_laplace_gram(block_points, block_points) @ signed_weights[block_slice]
        )
        f[:i] += signed_weights[block_slice] @ off_diagonal_block
    rkhs_norm = (signed_weights @ f) ** 0.5
    l2_norm = (f[: len(nu)] ** 2).mean() ** 0.5
    return (f[len(nu) :].mean() / max(rkhs_norm, l2_norm / eps) + rkhs_norm + eps * np.linalg.norm(y)) / 2


def solve_lanczos(
    rho: np.ndarray, nu: np.ndarray, eps: float, rtol: float = 1e-3, certify: bool = False
) -> float:
    """Run Lanczos to `rtol`, without input validation. If `certify`, also compute both bounds in float64."""
    gram, b, c = _build_problem(rho, nu)
    basis = np.empty((200, len(b)), b.dtype)
    diagonal = []
    off_diagonal = [np.linalg.norm(b)]
    for k in range(len(basis)):
        basis[k] = b / off_diagonal[-1]
        b = gram @ basis[k] / len(nu)
        diagonal.append(basis[k] @ b)
        for _ in range(2):
            b -= basis[: k + 1] @ b @ basis[: k + 1]
        off_diagonal.append(np.linalg.norm(b))
        if k % 2:
            eigenvalues, eigenvectors = scipy.linalg.eigh_tridiagonal(diagonal, off_diagonal[1:-1])
            upper, ridge = _minimize_over_ridge(eigenvalues, off_diagonal[0] * eigenvectors[0], c, eps)
            residual = (
                off_diagonal[-1]
                * eigenvectors[-1]
                @ (off_diagonal[0] * eigenvectors[0] / (eigenvalues + ridge))
            )
            if (1 + eps**2 / ridge) * residual**2 / ridge <= 2 * rtol * upper**2:
                break
    if certify:
        return _compute_bracket_midpoint(
            rho,
            nu,
            eigenvectors @ (off_diagonal[0] * eigenvectors[0] / (eigenvalues + ridge)) @ basis[: k + 1],
            eps,
        )
    return upper
