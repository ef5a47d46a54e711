"""Eigenvalue bounds on the response (Proposition 3)."""

import dataclasses

import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import align_columns, get_column_names
from pkjax._src.core.precision import jit_highest_precision, run_in_float64
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.rows import find_unique_rows, pad_queries
from pkjax._src.core.validation import as_points, as_positive, check_concrete, check_same_width
from pkjax._src.domains import Cell, Sphere
from pkjax._src.kernels.base import Kernel, KernelLike
from pkjax._src.kernels.binding import bind_and_check_kernel
from pkjax._src.measures import Measure, as_probability
from pkjax._src.theory.spectra import SPHERE_RTOL, Spectrum, compute_sphere_spectrum, mercer

# Eigenpairs below this fraction of the largest eigenvalue move to the residual term, which the corrected
# eq. (47) allows for any eigenpair. The rounding error of the others is then well below the margin.
_EIGENVALUE_CUTOFF = 1e-8
_ROUNDING_MARGIN = 1e-6
_EIGENFUNCTION_BATCH_SIZE = 1024


class EigenvalueBounds(Pytree):
    """Proposition 3's bounds on the response under nu at `eps = n ** -0.5`. Arrays have the shape of `n`.

    Attributes:
        lower: The lower bound, eq. (44).
        upper: The upper bound: eq. (47), corrected for a nu without full support.
        any_design: Eq. (45), a lower bound on the response under every design, and so on Delta. It is 0 if
            k(z, z) is unbounded. For a `Sphere` it covers the designs on the sphere.
        printed: Eq. (47) as the paper prints it. It is not a bound unless nu has full support.
        n: The sample counts.
        count: n(nu), eq. (43).
        any_design_on_domain: Eq. (45) for the designs on the domain. None if a file did not record it.
        proved: False for a `Sphere`, whose spectrum comes from quadrature, or if a file did not record it.

    Example:
        >>> b = pk.theory.eigenvalue_bounds(pk.Measure([0, 1]), kernel=pk.kernels.Delta(), n=[10, 100])
        >>> b.lower.shape, bool((b.lower <= b.upper).all())
        ((2,), True)
    """

    _: dataclasses.KW_ONLY
    lower: Float[np.ndarray, "*k"]
    upper: Float[np.ndarray, "*k"]
    any_design: Float[np.ndarray, "*k"]
    printed: Float[np.ndarray, "*k"]
    n: Float[np.ndarray, "*k"]
    count: Int[np.ndarray, "*k"]
    any_design_on_domain: Float[np.ndarray, "*k"] | None = None
    proved: bool = static(default=False)


@run_in_float64
@jit_highest_precision
def _compute_diagonal(kernel: Kernel, x: Float[Array, "m d"]) -> tuple[Float[Array, "m"], ArrayLike]:
    """Return k(z, z) at the rows of `x`, and an upper bound on it over all points."""
    return kernel.diagonal(x), kernel.peak(Cell.create_unbounded(x[0]))


def _summarize_eigenfunctions(spectrum: Spectrum, points: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the largest |psi_i(z)| on `points`, and the sum of Lam_i psi_i(z)^2 at each point."""
    eigenfunctions = spectrum._eigenfunctions
    assert eigenfunctions is not None
    indices = np.flatnonzero(spectrum.eigenvalues > _EIGENVALUE_CUTOFF * spectrum.eigenvalues.max(initial=0))
    indices = indices[eigenfunctions.block_indices[indices].argsort()]
    sup_norm = 0.0
    explained_diagonal = np.zeros(len(points))
    for start in range(0, len(indices), _EIGENFUNCTION_BATCH_SIZE):
        batch = indices[start : start + _EIGENFUNCTION_BATCH_SIZE]
        values = eigenfunctions.evaluate_selected(points, batch)
        sup_norm = max(sup_norm, abs(values).max())
        explained_diagonal += spectrum.eigenvalues[batch] @ values**2
    return sup_norm, explained_diagonal


def _build_eigenvalue_bounds(
    spectra: list[Spectrum],
    n: np.ndarray,
    *,
    max_diagonals: tuple[float, float],
    sup_norm: float,
    residual: float,
    margin: float,
) -> EigenvalueBounds:
    """Evaluate eqs. (44), (45) and (47).

    Args:
        spectra: The spectra of the candidates for rho. The first is nu's.
        n: The sample counts.
        max_diagonals: Upper bounds on k(z, z): everywhere, and on the domain.
        sup_norm: The largest absolute value of nu's eigenfunctions on the domain.
        residual: The largest part of k(z, z) on the domain that those eigenfunctions omit.
        margin: The relative amount by which the bounds are widened.
    """

    def compute_lower_bound(count: np.ndarray) -> np.ndarray:
        tail_sum = np.max([spectrum.tail(count) - 1e-12 * spectrum.trace for spectrum in spectra], 0)
        return np.sqrt(tail_sum.clip(0)) / 2 * (1 - margin)

    count = spectra[0].count(n)
    capped_trace = count / n + spectra[0].tail(count)
    any_design, any_design_on_domain = (
        compute_lower_bound(np.floor(n * diagonal * (1 + 1e-12))) if np.isfinite(diagonal) else 0 * n
        for diagonal in max_diagonals
    )
    return EigenvalueBounds(
        lower=compute_lower_bound(count),
        upper=np.sqrt(2 * (sup_norm**2 * capped_trace + residual)) * (1 + margin),
        any_design=any_design,
        printed=2 * sup_norm * np.sqrt(capped_trace),
        n=n[()],
        count=count,
        any_design_on_domain=any_design_on_domain,
        proved=True,
    )


def eigenvalue_bounds(
    nu: Measure | Sphere,
    *,
    kernel: KernelLike,
    n: ArrayLike,
    domain: ArrayLike | None = None,
    rho: Measure | None = None,
) -> EigenvalueBounds:
    """Bound the response, under `nu`, of the family of all distributions on a domain (Proposition 3).

    The lower bounds take the best of three candidates: `nu`, equal weights on the domain, and `rho`.

    Args:
        nu: A probability measure, or a `Sphere` for the uniform distribution with the sphere as the domain.
        kernel: A kernel or a function of two points.
        n: A sample count, or a 1-D array of them.
        domain: Points `[m, d]`. The points of `nu` and `rho` are always part of the domain.
        rho: An additional candidate for the supremum in eqs. (44) and (45).

    Returns:
        The bounds at `eps = n ** -0.5`.

    Raises:
        ValueError: If `domain` or `rho` is given with a `Sphere`.

    Example:
        >>> bounds = eigenvalue_bounds(pk.Measure([0]), kernel=pk.kernels.Delta(), n=100, domain=[0, 1])
        >>> round(float(bounds.printed), 6), bool(bounds.upper >= 1)
        (0.2, True)
    """
    check_concrete("nu, kernel, n, domain and rho", nu, kernel, n, domain, rho)
    sample_counts = as_positive(n, "n", max_ndim=1).astype(np.float64)
    if isinstance(nu, Sphere):
        if domain is not None or rho is not None:
            raise ValueError("domain and rho must be None when nu is a Sphere, which determines both")
        spectrum = compute_sphere_spectrum(kernel, nu.dim, float(sample_counts.max()), resolve_leading=True)
        # The proof needs only that the squares of one degree's harmonics average 1 at every point.
        max_diagonals = spectrum.trace, spectrum.trace
        return _build_eigenvalue_bounds(
            [spectrum], sample_counts, max_diagonals=max_diagonals, sup_norm=1, residual=0, margin=SPHERE_RTOL
        )._replace(proved=False)

    nu = as_probability(nu, "nu")
    point_sets = {"nu": nu.points}
    if rho is not None:
        rho = as_probability(rho, "rho", get_column_names(nu))
        point_sets["rho"] = rho.points
    if domain is not None:
        point_sets["domain"] = as_points(align_columns(domain, nu.column_names, "domain"), "domain")
    check_same_width(**point_sets)
    points = find_unique_rows(np.vstack(list(point_sets.values())))[0]
    kernel = bind_and_check_kernel(kernel, **point_sets)
    padded_diagonal, diagonal_bound = _compute_diagonal(kernel, *pad_queries(points))
    diagonal = np.asarray(padded_diagonal)[: len(points)]
    spectra = [mercer(kernel, measure) for measure in (nu, Measure(points), rho) if measure is not None]
    sup_norm, explained_diagonal = _summarize_eigenfunctions(spectra[0], points)
    return _build_eigenvalue_bounds(
        spectra,
        sample_counts,
        max_diagonals=(np.maximum(diagonal_bound, diagonal.max()), diagonal.max()),
        sup_norm=sup_norm,
        residual=(diagonal - explained_diagonal).max() + _EIGENVALUE_CUTOFF * diagonal.max(),
        margin=_ROUNDING_MARGIN,
    )
