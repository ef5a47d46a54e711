"""Mercer spectra, eq. (2), under a measure or the uniform distribution on a sphere."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import ColumnNames
from pkjax._src.core.precision import TripleFloat32, jit_highest_precision, run_in_float64
from pkjax._src.core.pytree import Pytree, format_array, static, take_rows
from pkjax._src.core.validation import as_float_array, as_positive, as_positive_int, check_concrete
from pkjax._src.domains import Sphere
from pkjax._src.kernels.base import Kernel, KernelLike
from pkjax._src.kernels.binding import bind_and_check_kernel
from pkjax._src.kernels.gram import Expansion
from pkjax._src.kernels.operators import BlockPartition, partition_points
from pkjax._src.linalg.ridge_selection import compute_squared_response, find_optimal_ridge
from pkjax._src.measures import Measure, as_probability, merge_duplicate_points, pad_measure
from pkjax._src.response.response import ConvergenceError
from pkjax._src.solvers.ridge_solvers import MAX_SPECTRAL_POINTS, compute_weighted_eigenpairs
from pkjax._src.theory.spherical_harmonics import (
    HarmonicSpectrum,
    build_zonal_profile,
    compute_harmonic_spectrum,
)

# The documented relative accuracy of Delta on a sphere.
SPHERE_RTOL = 1e-4
# The limit on n k(z, z). Above it, the eigenvalues near 1/n are smaller than their rounding error.
MAX_SPHERE_SAMPLES = 1e10
# The largest relative change of the effective dimension, on doubling the degrees, that counts as convergence.
_CONVERGENCE_RTOL = 2e-5
# The circle allows more degrees, because a cosine transform computes them.
_CIRCLE_LOG2_DEGREES = range(9, 21)
_SPHERE_LOG2_DEGREES = range(7, 16)
# An eigenvalue this close to 1/n, as for n equally weighted arms, counts as at least 1/n.
_TIE_RTOL = 1e-9
# Relative to the largest eigenvalue. Below it, an eigenfunction would have fewer than three correct digits.
_MIN_RELATIVE_EIGENVALUE = 1e-13


class Eigenfunctions(Pytree):
    """Eigenfunctions as kernel expansions on one block of points each, which avoids a dense matrix."""

    _: dataclasses.KW_ONLY
    kernel: Kernel
    points: Float[np.ndarray, "blocks n d"]
    block_indices: Int[np.ndarray, "rank"]
    coefficients: Float[np.ndarray, "rank n"]
    column_names: ColumnNames = static(default=None)

    def evaluate_selected(self, x: ArrayLike, indices: Int[np.ndarray, "k"]) -> Float[np.ndarray, "k m"]:
        """Evaluate the eigenfunctions with these `indices` at the m points `x`."""
        blocks, inverse_indices = np.unique(self.block_indices[indices], return_inverse=True)
        table = np.zeros((len(indices), len(blocks), self.points.shape[1]))
        table[np.arange(len(indices)), inverse_indices] = self.coefficients[indices]
        points = TripleFloat32.from_array(self.points[blocks].reshape(-1, self.points.shape[2]))
        coefficients = TripleFloat32.from_array(table.reshape(len(indices), -1))
        return Expansion(self.kernel, points, coefficients, self.column_names).evaluate_float64(x)


class Spectrum(Pytree):
    """Mercer eigenvalues, eq. (2), as `mercer` returns them.

    Attributes:
        eigenvalues: Shape `[r]`: in decreasing order for a measure, and by degree for a sphere.
        multiplicities: The number of eigenfunctions with each eigenvalue, shape `[r]`.
        rest: The sum of the eigenvalues that are not listed.
        max_sample_count: The largest n for which enough eigenvalues are listed.

    Example:
        >>> circle = pk.theory.mercer(pk.kernels.Laplace(), pk.Sphere(2), n=100)
        >>> [int(count) for count in circle.multiplicities[:3]]
        [1, 2, 2]
    """

    _: dataclasses.KW_ONLY
    eigenvalues: Float[np.ndarray, "r"]
    multiplicities: Float[np.ndarray, "r"]
    rest: np.float64
    # The mean of the unlisted eigenvalues, each weighted by its own value.
    _tail_mean: np.float64
    max_sample_count: np.float64
    _eigenfunctions: Eigenfunctions | None

    @property
    def trace(self) -> np.float64:
        """The sum of all eigenvalues, which is the mean of k(z, z)."""
        return self.eigenvalues @ self.multiplicities + self.rest

    def get_spectral_measure(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the eigenvalues and their contributions to the trace, with one last entry for the tail."""
        spectral_weights = self.eigenvalues * self.multiplicities
        return np.append(self.eigenvalues, self._tail_mean), np.append(spectral_weights, self.rest)

    def _check_sample_count(self, n: np.ndarray) -> None:
        if n.max() > self.max_sample_count * (1 + _TIE_RTOL):
            raise ValueError(
                f"this spectrum is resolved for up to n = {self.max_sample_count:g} samples, or 1 / ridge; "
                f"got {n.max():g}. For a Sphere, pass a larger n= to mercer"
            )

    def count(self, n: ArrayLike) -> Int[np.ndarray, "*k"]:
        """Count the eigenvalues that are at least 1/n: n(nu) of eq. (43), which may be 0.

        Args:
            n: A sample count, or a 1-D array of them.

        Returns:
            Integers with the shape of `n`.

        Raises:
            ValueError: If `n` exceeds `max_sample_count`.
        """
        self._check_sample_count(sample_counts := as_positive(n, "n", max_ndim=1))
        is_counted = sample_counts[..., None] * self.eigenvalues >= 1 - _TIE_RTOL
        return (is_counted @ self.multiplicities).astype(np.int64)[()]

    def effective_dimension(self, ridge: ArrayLike) -> Float[np.ndarray, "*k"]:
        """Sum `eigenvalue / (eigenvalue + ridge)` over all eigenvalues.

        Args:
            ridge: A positive number or a 1-D array. The usual ridge for n samples is 1/n.

        Returns:
            The sums, with the shape of `ridge`.

        Raises:
            ValueError: If `1 / ridge` exceeds `max_sample_count`.
        """
        ridges = as_positive(ridge, "ridge", max_ndim=1)
        self._check_sample_count(1 / ridges)
        eigenvalues, spectral_weights = self.get_spectral_measure()
        return (spectral_weights / (eigenvalues + ridges[..., None])).sum(-1)

    def count_resolved_eigenvalues(self) -> float:
        """Return how many of the largest eigenvalues are listed, or infinity if all are."""
        if self._eigenfunctions is not None or not self.rest:
            return np.inf
        last_quarter = self.eigenvalues[-len(self.eigenvalues) // 4 :]
        return float(self.multiplicities @ (self.eigenvalues > last_quarter.max()))

    def tail(self, count: ArrayLike) -> Float[np.ndarray, "*k"]:
        """Sum the eigenvalues after the `count` largest.

        Args:
            count: A non-negative number, or an array of them.

        Returns:
            The sums, with the shape of `count`.

        Raises:
            ValueError: If `count` is negative or exceeds the number of eigenvalues listed.
        """
        counts = as_float_array(count, "count")
        max_count = self.count_resolved_eigenvalues()
        if counts.min(initial=0) < 0 or counts.max(initial=0) > max_count:
            raise ValueError(f"count must be from 0 to the {max_count:g} eigenvalues listed; got {counts}")
        order = np.argsort(-self.eigenvalues)
        multiplicities = self.multiplicities[order]
        tail_multiplicities = (multiplicities.cumsum() - counts[..., None]).clip(0, multiplicities)
        return tail_multiplicities @ self.eigenvalues[order] + self.rest

    def eigenfunctions(self, x: ArrayLike, count: int | None = None) -> Float[np.ndarray, "m count"]:
        """Evaluate the leading eigenfunctions, which are orthonormal under the measure.

        Args:
            x: Any points, shape `[m, d]`.
            count: The number of eigenfunctions. The default is all that are listed.

        Returns:
            Their values, shape `[m, count]`.

        Raises:
            ValueError: If the spectrum is a sphere's, or `count` exceeds the rank.
        """
        if self._eigenfunctions is None:
            raise ValueError(
                "a sphere's eigenfunctions are the spherical harmonics, for every kernel; to evaluate "
                "some, give mercer a pk.Measure of points on the sphere"
            )
        rank = len(self.eigenvalues)
        if (count := as_positive_int(rank if count is None else count, "count")) > rank:
            raise ValueError(f"count must be at most the rank, {rank}; got {count}")
        return self._eigenfunctions.evaluate_selected(x, np.arange(count)).T

    def __repr__(self) -> str:
        leading = format_array(self.eigenvalues[:4]).removesuffix("]")
        ellipsis = ", ..." if len(self.eigenvalues) > 4 else ""
        return f"Spectrum(eigenvalues={leading}{ellipsis}], trace={format_array(self.trace)})"


def _convert_to_spectrum(harmonics: HarmonicSpectrum, n: float) -> Spectrum:
    """Clip negative eigenvalues to 0, and adjust the tail so that the trace is unchanged."""
    eigenvalues = harmonics.eigenvalues.clip(0)
    clipped_sum = (harmonics.eigenvalues - eigenvalues) @ harmonics.multiplicities
    tail_sum = np.maximum(harmonics.tail_sum + clipped_sum, 0)
    return Spectrum(
        eigenvalues=eigenvalues,
        multiplicities=harmonics.multiplicities,
        rest=tail_sum,
        _tail_mean=np.float64(harmonics.tail_sum_squares / tail_sum if tail_sum else 0),
        max_sample_count=np.float64(n),
        _eigenfunctions=None,
    )


def _is_tail_resolved(spectrum: Spectrum, n: float) -> bool:
    """Return whether Delta is within `SPHERE_RTOL` however the unlisted eigenvalues are distributed.

    Given their sum and their sum of squares, equal eigenvalues minimise Delta, by convexity. Eigenvalues
    that are either 0 or the largest that one degree allows maximise it.
    """
    eigenvalues, spectral_weights = spectrum.get_spectral_measure()
    tail_mean, tail_sum = eigenvalues[-1], spectral_weights[-1]
    if not tail_mean * tail_sum:
        return True

    def compute_squared_delta(log_ridge: float) -> float:
        return (np.exp(log_ridge) + 1 / n) * (spectral_weights / (eigenvalues + np.exp(log_ridge))).sum()

    limits = np.log(1e-12 / n), np.log(1e6 * max(spectrum.trace, 1 / n))
    optimum = scipy.optimize.minimize_scalar(compute_squared_delta, bounds=limits, options={"xatol": 0.1})
    ridge = np.exp(optimum.x)
    tail_max = np.sqrt(tail_sum * tail_mean / spectrum.multiplicities[-1])
    gap = (ridge + 1 / n) * tail_sum * tail_mean / ridge * (1 / (tail_mean + ridge) - 1 / (tail_max + ridge))
    return bool(gap <= 2 * (SPHERE_RTOL - _CONVERGENCE_RTOL) * optimum.fun)


def compute_sphere_spectrum(
    kernel: KernelLike, dim: int, n: float, *, resolve_leading: bool = False
) -> Spectrum:
    """Double the number of degrees until the spectrum is resolved for `n` samples.

    With `resolve_leading`, the n k(z, z) largest eigenvalues must be listed too.
    """
    profile = build_zonal_profile(kernel, dim)
    if (diagonal := profile(np.zeros(1))[0]) <= 0:
        raise ValueError(f"kernel must have k(z, z) above 0 on the sphere; got {diagonal:g}")
    if n * diagonal > MAX_SPHERE_SAMPLES * (1 + 1e-6):
        raise ValueError(
            f"n = 1 / eps^2 is {n:g}, past the limit of {MAX_SPHERE_SAMPLES / diagonal:g} that float64 "
            "resolves for this kernel; extrapolate with pk.theory.decay_rate"
        )
    previous_dimension = np.inf
    for log2_degrees in _CIRCLE_LOG2_DEGREES if dim == 2 else _SPHERE_LOG2_DEGREES:
        harmonics = compute_harmonic_spectrum(profile, 2**log2_degrees, dim)
        if harmonics.eigenvalues.min() < -1e-3 * abs(harmonics.eigenvalues).max() and log2_degrees > 8:
            raise ValueError(
                "kernel must be positive semi-definite on the sphere, but degree "
                f"{harmonics.eigenvalues.argmin()} has the eigenvalue {harmonics.eigenvalues.min():.3g}"
            )
        spectrum = _convert_to_spectrum(harmonics, n)
        dimension = float(spectrum.effective_dimension(1 / n))
        if (
            abs(dimension - previous_dimension) <= _CONVERGENCE_RTOL * dimension
            # One unlisted degree with a large fraction of the trace would make the tail's mean large.
            and n * spectrum._tail_mean < 0.1
            and (not resolve_leading or spectrum.count_resolved_eigenvalues() >= n * diagonal)
            and _is_tail_resolved(spectrum, n)
        ):
            return spectrum
        previous_dimension = dimension
    raise ConvergenceError(
        f"{2**log2_degrees:,} degrees don't resolve this kernel for n = 1 / eps^2 = {n:g}; use fewer samples "
        "or a larger lengthscale, or extrapolate with pk.theory.decay_rate"
    )


@run_in_float64
@jit_highest_precision
def _compute_spectral_responses(
    eigenvalues: Float[Array, "r"], spectral_weights: Float[Array, "r"], eps: Float[Array, "k"]
) -> Float[Array, "k"]:
    def compute_response(eps: Array) -> Array:
        scaled = eigenvalues / eps**2
        ridge = find_optimal_ridge(scaled, spectral_weights)
        return jnp.sqrt(compute_squared_response(scaled, spectral_weights, ridge))

    return jax.lax.map(compute_response, eps)


def sphere_complexity(kernel: KernelLike, dim: int, eps: ArrayLike) -> Float[np.ndarray, "*k"]:
    """Compute Delta(eps) for the family of all distributions on the unit sphere, to a relative 1e-4.

    For a rotation-invariant kernel, uniform sampling is optimal and a point mass is the worst case.

    Args:
        kernel: A kernel that depends only on the angle between points.
        dim: The number of coordinates, from 2 (the circle) to 2,000.
        eps: A positive number or a 1-D array.

    Returns:
        Delta in float64, with the shape of `eps`.

    Raises:
        ValueError: If `kernel` is not rotation-invariant or positive semi-definite, or `k(z, z) / eps^2`
            exceeds 1e10.
        ConvergenceError: If the largest number of degrees does not resolve the kernel.

    Example:
        >>> round(float(sphere_complexity(pk.kernels.Laplace(), 3, 0.1)), 5)
        0.77417
    """
    check_concrete("kernel and eps", kernel, eps)
    eps_values = as_positive(eps, "eps", max_ndim=1).astype(np.float64)
    measure = compute_sphere_spectrum(kernel, dim, float(eps_values.min()) ** -2).get_spectral_measure()
    # Padding to one of a few sizes limits recompilation.
    padded_size = max(2 ** (len(measure[0]) - 2).bit_length(), 4096) + 1
    padded = (np.pad(array, (0, padded_size - len(array))) for array in measure)
    responses = np.asarray(_compute_spectral_responses(*padded, eps_values.reshape(-1)))
    return responses.reshape(eps_values.shape)[()]


@run_in_float64
@jit_highest_precision
def _compute_mercer_eigenpairs(kernel: Kernel, blocks: BlockPartition, weights: Array) -> tuple[Array, Array]:
    sqrt_weights = jnp.sqrt(blocks.gather(weights))
    eigenvalues, eigenvectors = compute_weighted_eigenpairs(blocks.compute_gram(kernel, blocks), sqrt_weights)
    return eigenvalues, eigenvectors * sqrt_weights[:, None]


def _compute_measure_spectrum(kernel: KernelLike, nu: Measure) -> Spectrum:
    nu = merge_duplicate_points(nu)[0]
    support = take_rows(nu, nu.weights > 0)
    padded = pad_measure(support)
    kernel = bind_and_check_kernel(kernel, nu=padded.points)
    blocks = partition_points(kernel, [padded.points])[0]
    blocks.check_size("nu", MAX_SPECTRAL_POINTS, len(support.points))
    eigenvalues, eigenvectors = map(np.asarray, _compute_mercer_eigenpairs(kernel, blocks, padded.weights))
    if not eigenvalues.min() >= -1e-6 * eigenvalues.max():
        raise ValueError(
            f"kernel must be finite and positive semi-definite on nu; an eigenvalue is {eigenvalues.min():g}"
        )
    order = np.argsort(-eigenvalues.ravel(), kind="stable")
    descending = eigenvalues.ravel()[order]
    is_listed = descending > _MIN_RELATIVE_EIGENVALUE * eigenvalues.max()
    listed = descending[is_listed]
    block_indices, row_indices = np.divmod(order[is_listed], eigenvalues.shape[1])
    # An eigenfunction is its image under the kernel's integral operator, divided by its eigenvalue.
    coefficients = eigenvectors[block_indices, row_indices]
    signs = np.sign(np.take_along_axis(coefficients, abs(coefficients).argmax(1)[:, None], 1))
    return Spectrum(
        eigenvalues=listed,
        multiplicities=np.ones(len(listed)),
        rest=descending[~is_listed].sum().clip(0),
        _tail_mean=np.float64(0),
        max_sample_count=np.float64(1 / (_MIN_RELATIVE_EIGENVALUE * listed[0]) if len(listed) else np.inf),
        _eigenfunctions=Eigenfunctions(
            kernel=kernel,
            points=np.asarray(padded.points)[blocks.indices],
            block_indices=block_indices,
            coefficients=coefficients * (signs / listed[:, None]),
            column_names=nu.column_names,
        ),
    )


def mercer(kernel: KernelLike, nu: Measure | Sphere, *, n: float = 1e6) -> Spectrum:
    """Compute a kernel's Mercer decomposition, eq. (2).

    Args:
        kernel: A kernel or a function of two points. On a sphere it must be rotation-invariant.
        nu: A probability measure, or a `Sphere` for the uniform distribution on it.
        n: On a sphere, enough degrees are listed for this many samples.

    Returns:
        The eigenvalues and, for a measure, the eigenfunctions.

    Raises:
        ValueError: If `kernel` is not positive semi-definite, or not rotation-invariant on a sphere.
        ConvergenceError: If the largest number of degrees does not resolve the kernel on a sphere.

    Example:
        >>> spectrum = mercer(pk.kernels.Delta(), pk.Measure([0, 1, 2], [6, 3, 1]))
        >>> spectrum.eigenvalues.round(6), int(spectrum.count(5))
        (array([0.6, 0.3, 0.1]), 2)
    """
    check_concrete("kernel, nu and n", kernel, nu, n)
    if isinstance(nu, Sphere):
        return compute_sphere_spectrum(kernel, nu.dim, float(as_positive(n, "n")))
    return _compute_measure_spectrum(kernel, as_probability(nu, "nu"))
