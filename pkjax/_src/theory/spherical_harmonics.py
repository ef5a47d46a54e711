"""Expand a rotation-invariant kernel in spherical harmonics, by quadrature over the angle between points."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy
from jaxtyping import Array, Float

from pkjax._src.core.precision import jit_highest_precision, run_in_float64
from pkjax._src.core.validation import as_positive_int
from pkjax._src.kernels.base import Kernel, KernelLike, as_kernel
from pkjax._src.kernels.stationary import PowerLaw

_MAX_SPHERE_DIM = 2000
# Angles are padded to batches of one size, so that the kernel is compiled once.
_PROFILE_BATCH_SIZE = 2048
# Large enough to accept a kernel with float32 constants.
_INVARIANCE_RTOL = 1e-5
_LEGENDRE_NODES, _LEGENDRE_WEIGHTS = np.polynomial.legendre.leggauss(32)
# Relative to k(z, z). Coefficients below the minimum are rounding error, and those above the maximum are not.
_MIN_COEFFICIENT_NOISE = 2e-15
_MAX_COEFFICIENT_NOISE = 1e-12
# The coefficient of a degree with more harmonics than this is always rounding error.
_MAX_MULTIPLICITY = 1e30

# Maps the angles between pairs of points to the kernel's values.
_ZonalProfile = Callable[[np.ndarray], np.ndarray]


class NotInvariantError(ValueError):
    """The kernel is not invariant under rotations of the sphere."""


class HarmonicSpectrum(NamedTuple):
    """Eigenvalues by degree. Quadrature error can make some negative."""

    eigenvalues: Float[np.ndarray, "degrees"]
    multiplicities: Float[np.ndarray, "degrees"]
    # The sums of the higher degrees' eigenvalues, and of their squares.
    tail_sum: float
    tail_sum_squares: float


@run_in_float64
@jit_highest_precision
def evaluate_kernel_pairs(
    kernel: Kernel, x: Float[Array, "n d"], y: Float[Array, "n d"]
) -> Float[Array, "n"]:
    """Return k(x[i], y[i]) for each row i."""
    return jax.vmap(kernel._compute_pair)(x, y)


def _contains_power_law(kernel: Kernel) -> bool:
    leaves = jax.tree.leaves(kernel, is_leaf=lambda node: isinstance(node, PowerLaw))
    return any(isinstance(leaf, PowerLaw) for leaf in leaves)


def build_zonal_profile(kernel: KernelLike, dim: int) -> _ZonalProfile:
    """Return `kernel` as a function of the angle, or raise `NotInvariantError` if it is not one.

    On the circle, a kernel that contains `PowerLaw` takes the polar angle divided by 2 pi as its input.
    """
    if not 2 <= (dim := as_positive_int(dim, "dim")) <= _MAX_SPHERE_DIM:
        raise ValueError(f"dim must be from 2, for the circle, to {_MAX_SPHERE_DIM:,}; got {dim:,}")
    takes_polar_angle = dim == 2 and _contains_power_law(as_kernel(kernel))
    bound_kernel = as_kernel(kernel).bind(1 if takes_polar_angle else dim)

    def evaluate_along_geodesics(start: np.ndarray, tangent: np.ndarray, angles: np.ndarray) -> np.ndarray:
        angles = angles[:, None]
        if takes_polar_angle:
            start = np.arctan2(start[:, 1:], start[:, :1]) / (2 * np.pi)
            end = (start + angles / (2 * np.pi)) % 1
        else:
            end = np.cos(angles) * start + np.sin(angles) * tangent
        values = np.asarray(evaluate_kernel_pairs(bound_kernel, np.broadcast_to(start, end.shape), end))
        if not np.isfinite(values).all():
            raise ValueError(
                "kernel returned NaN or infinity on the sphere; check it on equal and antipodal points"
            )
        return values

    def evaluate_profile(angles: np.ndarray) -> np.ndarray:
        batches = np.pad(angles, (0, -len(angles) % _PROFILE_BATCH_SIZE)).reshape(-1, _PROFILE_BATCH_SIZE)
        start, tangent = np.eye(2, dim)[:, None]
        values = [evaluate_along_geodesics(start, tangent, batch) for batch in batches]
        return np.concatenate(values)[: len(angles)]

    # Test invariance on fixed pairs in general position, at every scale of angle.
    frames = np.linalg.qr(np.random.default_rng(0).normal(size=(_PROFILE_BATCH_SIZE, dim, 2)))[0]
    angles = np.geomspace(1e-4, 3.1, _PROFILE_BATCH_SIZE)
    expected = evaluate_profile(angles)
    error = abs(evaluate_along_geodesics(frames[..., 0], frames[..., 1], angles) - expected).max()
    if error > _INVARIANCE_RTOL * abs(expected).max():
        raise NotInvariantError(
            f"kernel must depend only on the angle between points of the unit sphere in {dim} dimensions, "
            f"but a rotation changes it by {error:.2g}. pk.complexity(pk.Sphere({dim}), ...) takes any kernel"
        )
    return evaluate_profile


def _build_quadrature_rule(panel_count: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Return angles and their probabilities. Panels shrink toward 0, to resolve a cusp or a narrow kernel."""
    graded_edges = np.concatenate([[0], 0.25 ** np.arange(16, 0, -1), np.arange(1, panel_count + 1)])
    edges = np.pi / panel_count * graded_edges
    half_widths = np.diff(edges)[:, None] / 2
    angles = (edges[:-1, None] + half_widths * (1 + _LEGENDRE_NODES)).ravel()
    weights = (half_widths * _LEGENDRE_WEIGHTS).ravel() * np.sin(angles) ** (dim - 2)
    return angles, weights / weights.sum()


def _compute_fourier_coefficients(
    profile: _ZonalProfile, degree_count: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the coefficients in the orthonormal cosines, the multiplicities and the squared residual."""
    # The remaining aliasing error decreases roughly as the fourth power of this oversampling ratio.
    grid_size = 8 * degree_count
    coefficients = scipy.fft.dct(profile(np.linspace(0, np.pi, grid_size + 1)), type=1) / (2 * grid_size)
    # A cusp at 0 aliases about equally into every degree, by the error of degree 0 against the true mean.
    angles, weights = _build_quadrature_rule(degree_count // 16, 2)
    # A dot product of this length would lose two digits that pairwise summation keeps.
    coefficients -= coefficients[0] - (weights * profile(angles)).sum()
    multiplicities = np.minimum(1.0 + np.arange(degree_count), 2)
    squared_residual = 2 * (coefficients[degree_count:] ** 2).sum()
    return coefficients[:degree_count] * multiplicities**0.5, multiplicities, squared_residual


def _compute_gegenbauer_coefficients(
    profile: _ZonalProfile, degree_count: int, dim: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """As `_compute_fourier_coefficients`, projecting out each orthonormal Gegenbauer polynomial in turn."""
    angles, weights = _build_quadrature_rule(degree_count // 8, dim)
    degree = np.arange(degree_count)
    order = dim / 2 - 1
    with np.errstate(over="ignore"):
        multiplicities = ((degree + order) / order * scipy.special.binom(degree + dim - 3, degree)).round()
    multiplicities = multiplicities[multiplicities <= _MAX_MULTIPLICITY]
    recurrence = np.sqrt((degree + 1) * (degree + 2 * order) / ((degree + order + 1) * (degree + order))) / 2
    cosines = np.cos(angles)
    previous, current = np.zeros_like(weights), np.sqrt(weights)
    residual = current * profile(angles)
    coefficients = np.zeros(len(multiplicities))
    for i in range(len(multiplicities)):
        coefficients[i] = np.einsum("q,q", residual, current)
        residual -= coefficients[i] * current
        previous, current = current, (cosines * current - recurrence[i - 1] * previous) / recurrence[i]
    return coefficients, multiplicities, residual @ residual


def compute_harmonic_spectrum(profile: _ZonalProfile, degree_count: int, dim: int) -> HarmonicSpectrum:
    """Return the eigenvalues, eq. (2), of the degrees below `degree_count`, which is a power of two."""
    coefficients, multiplicities, squared_residual = (
        _compute_fourier_coefficients(profile, degree_count)
        if dim == 2
        else _compute_gegenbauer_coefficients(profile, degree_count, dim)
    )
    diagonal = profile(np.zeros(1))[0]
    sqrt_multiplicities = np.sqrt(multiplicities)
    # No true eigenvalue is negative, so a negative coefficient measures the kernel's own rounding error.
    noise = np.clip(-2 * coefficients.min() / diagonal, _MIN_COEFFICIENT_NOISE, _MAX_COEFFICIENT_NOISE)
    is_resolved = abs(coefficients) > noise * diagonal
    # The eigenvalues sum to k(z, z), which gives the sum of even a heavy tail. Within rounding error it is 0.
    tail_sum = diagonal - (coefficients * sqrt_multiplicities)[is_resolved].sum()
    tail_noise = min(noise * sqrt_multiplicities[is_resolved].sum(), _MAX_COEFFICIENT_NOISE)
    return HarmonicSpectrum(
        eigenvalues=is_resolved * coefficients / sqrt_multiplicities,
        multiplicities=multiplicities,
        tail_sum=tail_sum if abs(tail_sum) > diagonal * tail_noise else 0.0,
        tail_sum_squares=squared_residual,
    )
