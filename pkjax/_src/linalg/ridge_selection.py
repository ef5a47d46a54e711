"""Selection of the ridge from a spectrum: for a response, a norm constraint or cross-validation.

For a response R, `eigenvalues` are those of nu's covariance S, and `spectral_weights` are the squared
coordinates of rho's embedding m in its eigenvectors. Eigenvalues and ridges are in units of eps^2, so
R^2 = min over ridge of (1 + ridge) sum(spectral_weights / (eigenvalues + ridge)). Leading axes are batches.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pkjax._src.core.precision import get_unit_roundoff
from pkjax._src.linalg.floating_point import safe_divide, safe_sqrt, sum_jointly

_SpectralArray = Float[Array, "*batch k"]
_RidgeArray = Float[Array, "*batch"]
_Scalar = Float[Array, ""]

_MAX_NEWTON_STEPS = 62
_MAX_LOG_STEP = 4

# Relative to the maximum eigenvalue. A smaller ridge would amplify rounding error in the null space.
_MIN_NULL_SPACE_RIDGE = 1e-8
# Relative to the maximum eigenvalue. This ridge shrinks the fit to about 0.
_MAX_RELATIVE_RIDGE = 1e4
_RIDGE_GRID_SIZE = 48
# The noise can't be estimated from fewer rows.
_MIN_VALIDATION_ROWS = 3.5
_SMALL_SAMPLE_SIZE = 60


def mask_numerical_rank(eigenvalues: _SpectralArray) -> Bool[Array, "*batch k"]:
    """Return which eigenvalues exceed the rounding error of the decomposition."""
    return eigenvalues > 8 * get_unit_roundoff(eigenvalues) * eigenvalues.max(-1, keepdims=True)


def find_monotone_root(
    function: Callable[[_RidgeArray], _RidgeArray],
    template: _RidgeArray,
    log_range: tuple[_RidgeArray, _RidgeArray] | None = None,
) -> _RidgeArray:
    """Return the ridge at which the increasing `function` is 0, or else the nearest endpoint.

    `template` gives the shape and dtype of the ridge, and `log_range` the endpoints of its logarithm.
    """
    roundoff = get_unit_roundoff(template)
    # These endpoints act as 0 and infinity, and their squares neither overflow nor underflow.
    low, high = log_range or (
        jnp.full_like(template, exponent * math.log(roundoff)) for exponent in (1.5, -1.5)
    )

    def take_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        """Newton step on log(ridge). Steps 0 and 1 test the endpoints, so `function` is compiled once."""
        index, x, low, high, is_done = state
        value, derivative = jax.jvp(lambda x: function(jnp.exp(x)), (x,), (jnp.ones_like(x),))
        low, high = jnp.where(value < 0, x, low), jnp.where(value < 0, high, x)
        # The function is flat near both endpoints, where Newton overshoots. x is an endpoint of the bracket.
        max_step = jnp.minimum((high - low) / 2, _MAX_LOG_STEP)
        step = jnp.minimum(jnp.where(derivative > 0, jnp.abs(value / derivative), jnp.inf), max_step)
        is_endpoint_root = jnp.where(index == 0, ~(value > 0), value >= 0)
        is_root = jnp.where(index < 2, is_endpoint_root, abs(value) < 8 * roundoff)
        next_x = jnp.where(index < 2, low + index * (high - low) / 2, x - jnp.sign(value) * step)
        is_stalled = (index >= 2) & ~(jnp.abs(next_x - x) > roundoff**0.5)
        is_done |= is_root
        return index + 1, jnp.where(is_done, x, next_x), low, high, is_done | is_stalled

    def should_continue(state: tuple[Array, ...]) -> Array:
        index, *_, is_done = state
        return (index < _MAX_NEWTON_STEPS) & ~is_done.all()

    state: tuple[Array, ...] = (jnp.array(0, jnp.int32), high, low, high, jnp.zeros_like(high, bool))
    return jnp.exp(jax.lax.while_loop(should_continue, take_step, state)[1])


def _compute_squared_norms(
    eigenvalues: _SpectralArray, spectral_weights: _SpectralArray, ridge: _RidgeArray
) -> tuple[_RidgeArray, ...]:
    """Return the squared norms of u = (S + ridge)^-1 m in the RKHS and in L2(nu)."""
    squares = spectral_weights / (eigenvalues + ridge[..., None]) ** 2
    return sum_jointly(squares, squares * eigenvalues)


def find_optimal_ridge(eigenvalues: _SpectralArray, spectral_weights: _SpectralArray) -> _RidgeArray:
    """Return the ridge that attains R, at which both norm constraints are active for one multiple of u."""
    (total,) = sum_jointly(spectral_weights)
    normalized_weights = safe_divide(spectral_weights, total[..., None])

    def compute_log_ratio(ridge: _RidgeArray) -> _RidgeArray:
        rkhs_square, nu_square = _compute_squared_norms(eigenvalues, normalized_weights, ridge)
        return jnp.log(nu_square / rkhs_square)

    return find_monotone_root(compute_log_ratio, total)


def find_ridge_for_mean(
    eigenvalues: _SpectralArray, spectral_weights: _SpectralArray, target_mean: Array
) -> _RidgeArray:
    """Return the ridge of the witness of minimum L2(nu) norm, given norm <= 1 and rho-mean `target_mean`."""
    (total,) = sum_jointly(spectral_weights)
    normalized_weights = safe_divide(spectral_weights, total[..., None])

    def compute_log_ratio(ridge: _RidgeArray) -> _RidgeArray:
        rkhs_square, nu_square = _compute_squared_norms(eigenvalues, normalized_weights, ridge)
        return jnp.log((nu_square + ridge * rkhs_square) * jnp.sqrt(total / rkhs_square) / target_mean)

    return find_monotone_root(compute_log_ratio, total)


def compute_squared_response(
    eigenvalues: _SpectralArray, spectral_weights: _SpectralArray, ridge: _RidgeArray
) -> _RidgeArray:
    """Return an upper bound on R^2, which is attained at the optimal ridge."""
    return (1 + ridge) * (spectral_weights / (eigenvalues + ridge[..., None])).sum(-1)


class DegreesOfFreedom(NamedTuple):
    """The terms of the residual's degrees of freedom.

    These are null_space_dof + sum(multiplicities * ridge / (eigenvalues + ridge)).
    """

    eigenvalues: Float[Array, " k"]
    multiplicities: Float[Array, " k"]
    null_space_dof: _Scalar

    @staticmethod
    def from_eigenvalues(eigenvalues: Array, row_count: Array) -> "DegreesOfFreedom":
        multiplicities = mask_numerical_rank(eigenvalues).astype(eigenvalues.dtype)
        return DegreesOfFreedom(jnp.maximum(eigenvalues, 0), multiplicities, row_count - multiplicities.sum())


class TargetSpectrum(NamedTuple):
    """The coordinates of sqrt(w) y in eigenvectors of sqrt(w) K sqrt(w), and its squared residual norm."""

    eigenvalues: Float[Array, " k"]
    coordinates: Float[Array, " k"]
    unexplained_square: _Scalar

    @property
    def resolved_eigenvalues(self) -> Float[Array, " k"]:
        return jnp.where(mask_numerical_rank(self.eigenvalues), self.eigenvalues, 0)

    def compute_solution(self, ridge: _Scalar) -> Float[Array, " k"]:
        is_used = mask_numerical_rank(self.eigenvalues) | (
            ridge > _MIN_NULL_SPACE_RIDGE * self.eigenvalues.max()
        )
        return jnp.where(is_used, safe_divide(self.coordinates, jnp.maximum(self.eigenvalues, 0) + ridge), 0)

    def compute_norm(self, solution: Array) -> _Scalar:
        return safe_sqrt(sum_jointly(self.resolved_eigenvalues * solution**2)[0])


class _RidgeChoice(NamedTuple):
    ridge: _Scalar
    # Whether the ridge solves its equation, as opposed to being an endpoint of its range.
    is_interior: Bool[Array, ""]


def find_ridge_for_radius(spectrum: TargetSpectrum, radius: _Scalar) -> _RidgeChoice:
    """Return the multiplier of eq. (16), or 0 if the minimum-norm solution has norm at most `radius`."""
    max_eigenvalue = jnp.maximum(spectrum.eigenvalues.max(), jnp.finfo(radius.dtype).tiny)
    eigenvalues = spectrum.resolved_eigenvalues / max_eigenvalue
    spectral_weights = eigenvalues * spectrum.coordinates**2
    total, least_norm_square = sum_jointly(spectral_weights, safe_divide(spectral_weights, eigenvalues**2))
    normalized_weights = safe_divide(spectral_weights, total)
    relative_square = total / max_eigenvalue / radius**2

    def compute_log_ratio(ridge: _Scalar) -> _Scalar:
        """log(radius / norm)."""
        return -jnp.log(relative_square * sum_jointly(normalized_weights / (eigenvalues + ridge) ** 2)[0]) / 2

    is_active = least_norm_square / max_eigenvalue > radius**2
    return _RidgeChoice(
        jnp.where(is_active, max_eigenvalue * find_monotone_root(compute_log_ratio, radius), 0), is_active
    )


def compute_log_gcv(residual: _Scalar, residual_dof: _Scalar, ridge: _Scalar) -> _Scalar:
    """Return the log of the generalized cross-validation score, for the squared norm `residual`.

    The score is flat where noise and signal are indistinguishable. A small term then favors a small `ridge`.
    """
    tiny = jnp.finfo(ridge.dtype).tiny ** 0.5
    return (
        jnp.log(residual + tiny)
        - 2 * jnp.log(residual_dof)
        + get_unit_roundoff(ridge) ** 0.7 * jnp.log(ridge)
    )


def get_likelihood_weight(row_count: _Scalar) -> _Scalar:
    """Return the marginal likelihood's weight in the score. GCV alone often interpolates a small sample."""
    return _SMALL_SAMPLE_SIZE / row_count


class CrossValidation(NamedTuple):
    """Selects the ridge, at least `min_ridge`, that minimizes GCV plus an optional likelihood term."""

    degrees_of_freedom: DegreesOfFreedom
    min_ridge: _Scalar
    # The decrease in the score that is required to select a ridge above `min_ridge`.
    margin: _Scalar | float = 0
    has_likelihood_term: bool = True

    def select_ridge(self, spectrum: TargetSpectrum) -> _RidgeChoice:
        """Minimize the score on a logarithmic grid, then refine between the minimum's neighbors."""
        eigenvalues = spectrum.resolved_eigenvalues
        dof = self.degrees_of_freedom
        tiny = jnp.finfo(spectrum.unexplained_square.dtype).tiny ** 0.5
        total = sum_jointly(spectrum.coordinates**2)[0] + spectrum.unexplained_square
        row_count = dof.null_space_dof + sum_jointly(dof.multiplicities)[0]
        squares = safe_divide(spectrum.coordinates**2, total)
        unexplained = safe_divide(spectrum.unexplained_square, total)

        def compute_score(log_ridge: _Scalar, sum_weighted: Callable[..., Sequence[Array]]) -> _Scalar:
            ridge = jnp.exp(log_ridge)
            shrinkage = ridge / (eigenvalues + ridge)
            dof_shrinkage = ridge / (dof.eigenvalues + ridge)
            if not self.has_likelihood_term:
                (residual,) = sum_weighted(squares, shrinkage**2)
                (residual_dof,) = sum_weighted(dof.multiplicities, dof_shrinkage)
                return compute_log_gcv(unexplained + residual, dof.null_space_dof + residual_dof, ridge)
            residual, quadratic_form = sum_weighted(squares, shrinkage**2, shrinkage)
            residual_dof, log_det = sum_weighted(dof.multiplicities, dof_shrinkage, jnp.log(dof_shrinkage))
            negative_log_likelihood = jnp.log(unexplained + quadratic_form + tiny) - log_det / row_count
            log_gcv = compute_log_gcv(unexplained + residual, dof.null_space_dof + residual_dof, ridge)
            return log_gcv + get_likelihood_weight(row_count) * negative_log_likelihood

        # The grid dominates run time, so it uses matrix products. The root search dominates compile time.
        def sum_by_products(weights: Array, *terms: Array) -> list[Array]:
            return [weights @ term for term in terms]

        def sum_in_one_fusion(weights: Array, *terms: Array) -> tuple[Array, ...]:
            return sum_jointly(*(weights * term for term in terms))

        def compute_derivative(ridge: _Scalar) -> _Scalar:
            function = functools.partial(compute_score, sum_weighted=sum_in_one_fusion)
            return jax.jvp(function, (jnp.log(ridge),), (jnp.ones_like(ridge),))[1]

        min_ridge = jnp.maximum(self.min_ridge, tiny)
        max_ridge = _MAX_RELATIVE_RIDGE * jnp.maximum(eigenvalues.max(), min_ridge)
        grid = jnp.linspace(jnp.log(min_ridge), jnp.log(max_ridge), _RIDGE_GRID_SIZE)
        scores = jax.vmap(lambda log_ridge: compute_score(log_ridge, sum_by_products))(grid)
        best = scores.argmin()
        log_range = grid[jnp.maximum(best - 1, 0)], grid[jnp.minimum(best + 1, _RIDGE_GRID_SIZE - 1)]
        ridge = find_monotone_root(compute_derivative, min_ridge, log_range)
        is_inconclusive = (scores[0] - scores[best] < self.margin) | (row_count < _MIN_VALIDATION_ROWS)
        ridge = jnp.where(is_inconclusive, min_ridge, ridge)
        return _RidgeChoice(ridge, (jnp.log(ridge) > grid[0] + 1e-3) & (jnp.log(ridge) < grid[-1] - 1e-3))
