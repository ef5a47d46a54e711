"""Responses to a batch of rho, from one factorization of nu's weighted Gram matrix.

Shapes: B distributions rho; G diagonal blocks of the kernel, each with n of nu's points and z of a family's.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pkjax._src.core.pytree import Pytree, static
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.operators import BlockPartition, matmul_block_diagonal
from pkjax._src.linalg.floating_point import RoundingErrors, safe_divide, sum_jointly
from pkjax._src.linalg.matrices import LowerTriangleOperator
from pkjax._src.linalg.response_bounds import (
    CandidateFunction,
    MeasureSummary,
    ResponseBounds,
    certify_candidate,
)
from pkjax._src.linalg.ridge_selection import find_optimal_ridge, mask_numerical_rank
from pkjax._src.linalg.subspaces import DavidsonOptions
from pkjax._src.mdp.planning import Dynamics, PairBatch
from pkjax._src.response.problem import RightHandSide, propose_g
from pkjax._src.solvers.ridge_solvers import Solver, WeightedGram, compute_weighted_eigenpairs

BatchScalars = Float[Array, " B"]
_SupportValues = Float[Array, "B G n"]
# Maps eigenvalues [k] and spectral weights [B, k] to ridges.
_RidgeSearchFn = Callable[[Array, Array], BatchScalars]

# From 1e-6 to 1e6, beyond which R changes by under 1e-6, and densest where R has most curvature.
_LOG_RIDGES = 2.5 * np.sinh(np.linspace(-2.42, 2.42, 64))
_SOLVER_RTOL = 1e-5
_MAX_SOLVER_STEPS = 300


class MeanEmbeddings(NamedTuple):
    """The mean embeddings of a batch of rho: their values at nu's points, and their squared RKHS norms."""

    values: _SupportValues
    squared_norm: BatchScalars
    # The mean of sqrt(k(z, z)) under |rho|, which sets the scale of rounding errors.
    mean_feature_norm: BatchScalars


class _ResponseEstimate(NamedTuple):
    """Estimates of R, with the witnesses `embedding_coefficient * embedding + coefficients @ K`."""

    value: BatchScalars
    embedding_coefficient: BatchScalars
    coefficients: _SupportValues


ResponseFn = Callable[[MeanEmbeddings], _ResponseEstimate]


class _ResponseBounds(NamedTuple):
    lower: BatchScalars
    upper: BatchScalars


class _ResponseCertificate(NamedTuple):
    # g times nu's weights.
    weighted_g: _SupportValues
    # Upper bounds on the two terms of eq. (38).
    mmd_bound: BatchScalars
    penalty_bound: BatchScalars
    # `scale * (embedding - weighted_g @ K)` is a feasible perturbation, with a mean of at least `lower`.
    scale: BatchScalars
    lower: BatchScalars


class _Residuals(NamedTuple):
    """The functions `f = embedding - weighted_g @ K`, with bounds on their rounding errors."""

    values: _SupportValues
    value_errors: _SupportValues
    # A lower bound on rho's mean of f, and an upper bound on the RKHS norm of f.
    mean: BatchScalars
    norm: BatchScalars


class SupportGram(Pytree):
    """The Gram matrix of nu's points, which is independent of their weights."""

    blocks: BlockPartition
    gram: Float[Array, "G n n"]
    feature_norms: Float[Array, "G n"]
    # The worst-case relative error of any one inner product in the search.
    relative_error: float = static()
    # The worst-case relative error of the weights of a computed rho, such as an occupancy.
    weight_error: float = static()

    @staticmethod
    def from_blocks(
        kernel: Kernel, blocks: BlockPartition, relative_error: float, weight_error: float
    ) -> "SupportGram":
        return SupportGram(
            blocks=blocks,
            gram=blocks.compute_gram(kernel, blocks),
            feature_norms=blocks.compute_point_norms(kernel),
            relative_error=relative_error,
            weight_error=weight_error,
        )

    @property
    def factorization_seconds(self) -> float:
        """The estimated duration of `factorize` on two cores."""
        return self.blocks.indices.size * self.blocks.indices.shape[1] ** 2 / 4e9

    def factorize(self, weights: Float[Array, " Z"], eps: Float[Array, ""]) -> "Factorization":
        sqrt_weights = jnp.sqrt(self.blocks.gather(weights))
        eigenvalues, eigenvectors = compute_weighted_eigenpairs(self.gram, sqrt_weights)
        rank_mask = mask_numerical_rank(eigenvalues)
        return Factorization(
            support=self,
            sqrt_weights=sqrt_weights,
            eigenvalues=jnp.where(rank_mask, eigenvalues, 1),
            eigenvectors=eigenvectors * rank_mask[..., None],
            eps=eps,
        )


def _certify_residuals(
    support: SupportGram,
    embeddings: MeanEmbeddings,
    weighted_g: _SupportValues,
    sqrt_weights: Float[Array, "G n"],
    eps: Array | float,
) -> tuple[_SupportValues, ResponseBounds]:
    """Return `f = embedding - weighted_g @ K` at nu's points, and the bounds on R that f proves."""
    flat_shape = len(weighted_g), -1
    values = embeddings.values - matmul_block_diagonal(weighted_g, support.gram)
    mean = embeddings.squared_norm - sum_jointly((embeddings.values * weighted_g).reshape(flat_shape))[0]
    candidate = CandidateFunction(1.0, -weighted_g.reshape(flat_shape), values.reshape(flat_shape), mean)
    summary = MeasureSummary(
        support.feature_norms.ravel(), sqrt_weights.ravel(), 0.0, *[embeddings.mean_feature_norm] * 3
    )
    errors = RoundingErrors(support.weight_error, support.relative_error, support.relative_error)
    return values, certify_candidate(candidate, summary, eps, errors)


def compute_residuals(
    support: SupportGram, embeddings: MeanEmbeddings, weighted_g: _SupportValues
) -> _Residuals:
    unit_weights = jnp.ones_like(support.feature_norms)
    values, bounds = _certify_residuals(support, embeddings, weighted_g, unit_weights, 1.0)
    value_errors = bounds.value_error[:, None, None] * support.feature_norms
    return _Residuals(values=values, value_errors=value_errors, mean=bounds.mean, norm=bounds.norm)


def _interpolate_ridge(eigenvalues: Float[Array, " k"], spectral_weights: Float[Array, "B k"]) -> Array:
    """Approximate `find_optimal_ridge` by one matrix product. The response there is within about 1e-5 of R.

    The derivative of R^2 in log(ridge) changes sign once, and is interpolated linearly on `_LOG_RIDGES`.
    """
    ridges = np.exp(_LOG_RIDGES).astype(eigenvalues.dtype)
    terms = ridges * (eigenvalues[:, None] - 1) / (eigenvalues[:, None] + ridges) ** 2
    derivatives = spectral_weights @ terms
    left, right = derivatives[:, :-1], derivatives[:, 1:]
    fractions = jnp.where(right <= 0, 1, jnp.where(left >= 0, 0, left / (left - right)))
    return ridges[0] * jnp.exp(fractions @ np.diff(_LOG_RIDGES).astype(eigenvalues.dtype))


class Factorization(Pytree):
    """Solves eq. (38) for any rho, at one eps and one choice of nu's weights w."""

    support: SupportGram
    sqrt_weights: Float[Array, "G n"]
    # Eigenpairs of sqrt(w) K sqrt(w), with the vectors as rows. Beyond the numerical rank the vectors are 0.
    eigenvalues: Float[Array, "G n"]
    eigenvectors: Float[Array, "G n n"]
    eps: Float[Array, ""]

    def select_block(self, index: Int[Array, ""]) -> "Factorization":
        support = self.support
        return self._replace(
            support=support._replace(
                gram=support.gram[index, None], feature_norms=support.feature_norms[index, None]
            ),
            sqrt_weights=self.sqrt_weights[index, None],
            eigenvalues=self.eigenvalues[index, None],
            eigenvectors=self.eigenvectors[index, None],
        )

    def project_to_eigenbasis(self, values: _SupportValues) -> _SupportValues:
        return matmul_block_diagonal(values * self.sqrt_weights, self.eigenvectors.mT)

    def estimate_squared_norm_error(
        self, embeddings: MeanEmbeddings, coordinates: _SupportValues | None = None
    ) -> BatchScalars:
        """Estimate the rounding error of a residual's squared norm. `coordinates` adds the part due to g."""
        magnitude = embeddings.mean_feature_norm
        if coordinates is not None:
            g = (coordinates / (self.eigenvalues + 1e-4 * self.eps**2)).reshape(len(magnitude), -1)
            norms = (self.sqrt_weights * self.support.feature_norms).ravel()
            magnitude += jnp.minimum(jnp.sqrt(sum_jointly(g**2)[0] * (norms @ norms)), 100 * magnitude)
        return 2 * self.support.relative_error * magnitude**2

    def compute_spectrum(
        self, embeddings: MeanEmbeddings, coordinates: _SupportValues, squared_norm_error: BatchScalars
    ) -> tuple[Float[Array, " k"], Float[Array, "B k"]]:
        """Return the eigenvalues, in units of eps^2, and the spectral weights for the ridge search.

        The last eigenvalue is 0, and its weight is the part of the embedding outside the span of nu's
        features. Adding `squared_norm_error` to it keeps the ridge where the witness can be certified.
        """
        weights = (coordinates**2 / self.eigenvalues).reshape(len(coordinates), -1)
        null_weight = jnp.maximum(embeddings.squared_norm - sum_jointly(weights)[0], 0) + squared_norm_error
        return jnp.append(self.eigenvalues / self.eps**2, 0), jnp.column_stack([weights, null_weight])

    def _shift_eigenvalues(self, ridge: BatchScalars) -> _SupportValues:
        return self.eigenvalues + ridge[:, None, None] * self.eps**2

    def compute_minimizer(self, coordinates: _SupportValues, ridge: BatchScalars) -> _SupportValues:
        """Return `sqrt(w) * g` at `ridge`, which is in units of eps^2."""
        return matmul_block_diagonal(coordinates / self._shift_eigenvalues(ridge), self.eigenvectors)

    def estimate_in_eigenbasis(
        self, embeddings: MeanEmbeddings, find_ridge: _RidgeSearchFn = _interpolate_ridge
    ) -> _ResponseEstimate:
        """Like `estimate_response`, with `embeddings.values` and the coefficients in the eigenbasis."""
        error = self.estimate_squared_norm_error(embeddings)
        eigenvalues, spectral_weights = self.compute_spectrum(embeddings, embeddings.values, error)
        ridge = find_ridge(eigenvalues, spectral_weights)
        value = jnp.sqrt((1 + ridge) * sum_jointly(spectral_weights / (eigenvalues + ridge[:, None]))[0])
        scale = safe_divide(1 + ridge, ridge * value)
        shifted_eigenvalues = self._shift_eigenvalues(ridge)
        coefficients = -scale[:, None, None] * embeddings.values / shifted_eigenvalues
        return _ResponseEstimate(value, scale, coefficients)

    def estimate_response(self, embeddings: MeanEmbeddings) -> _ResponseEstimate:
        """Return R and its witness, without bounds on their rounding errors."""
        projected = embeddings._replace(values=self.project_to_eigenbasis(embeddings.values))
        estimate = self.estimate_in_eigenbasis(projected, find_optimal_ridge)
        return estimate._replace(
            coefficients=self.sqrt_weights * matmul_block_diagonal(estimate.coefficients, self.eigenvectors)
        )

    def certify_response(self, embeddings: MeanEmbeddings) -> _ResponseCertificate:
        """Bound R from above by the minimizer g of eq. (38), and from below by its residual as a witness."""
        coordinates = self.project_to_eigenbasis(embeddings.values)
        error = self.estimate_squared_norm_error(embeddings, coordinates)
        ridge = find_optimal_ridge(*self.compute_spectrum(embeddings, coordinates, error))
        weighted_g = self.sqrt_weights * self.compute_minimizer(coordinates, ridge)
        _, bounds = _certify_residuals(self.support, embeddings, weighted_g, self.sqrt_weights, self.eps)
        return _ResponseCertificate(
            weighted_g=weighted_g,
            mmd_bound=bounds.mmd,
            penalty_bound=bounds.penalty,
            scale=bounds.scale,
            lower=bounds.lower,
        )

    def bound_response(self, embeddings: MeanEmbeddings) -> _ResponseBounds:
        certificate = self.certify_response(embeddings)
        return _ResponseBounds(certificate.lower, certificate.mmd_bound + certificate.penalty_bound)

    def estimate_feasible_response(self, embeddings: MeanEmbeddings) -> _ResponseEstimate:
        """Like `estimate_response`, with witnesses that are proved to be feasible perturbations."""
        certificate = self.certify_response(embeddings)
        coefficients = -certificate.scale[:, None, None] * certificate.weighted_g
        return _ResponseEstimate(certificate.lower, certificate.scale, coefficients)


def make_response_fn(factorization: Factorization, solver: Solver | None) -> ResponseFn:
    """Return an estimator of R that uses `solver`, which requires one block, or else `factorization`."""
    if solver is None:
        return factorization.estimate_response
    support, eps = factorization.support, factorization.eps
    operator = LowerTriangleOperator([support.gram[0]], [])
    matrix = WeightedGram(operator, support.feature_norms[0] ** 2, factorization.sqrt_weights[0])
    solver_state = solver.prepare(matrix)

    def estimate_response(embedding: MeanEmbeddings) -> _ResponseEstimate:
        b = matrix.sqrt_weights * embedding.values[0]
        rhs = RightHandSide(b, jnp.zeros_like(b), embedding.squared_norm, embedding.mean_feature_norm)
        propose = functools.partial(
            propose_g, matrix, rhs, jnp.array(_SOLVER_RTOL, eps.dtype), product_error=support.relative_error
        )
        proposal, _ = solver.solve(
            matrix, solver_state, propose, eps[None], DavidsonOptions(b, eps**2, _MAX_SOLVER_STEPS)
        )
        return _ResponseEstimate(
            proposal.value[0], proposal.scale[0], proposal.scale * proposal.coefficients[0]
        )

    return jax.vmap(estimate_response)


class MDPLayout(Pytree):
    """A finite MDP's dynamics, the block partition of its state-action pairs, and the steps to search."""

    dynamics: Dynamics
    blocks: BlockPartition
    steps: tuple[int, ...] = static()

    @property
    def point_count(self) -> int:
        return len(self.blocks.points)


class EmbeddedPoints(Pytree):
    """A family's points, their Gram matrix, and their cross Gram matrix with nu's points."""

    blocks: BlockPartition
    gram: Float[Array, "G z z"]
    cross_gram: Float[Array, "G z n"]
    feature_norms: Float[Array, "G z"]

    @staticmethod
    def from_blocks(blocks: BlockPartition, kernel: Kernel, support: SupportGram) -> "EmbeddedPoints":
        return EmbeddedPoints(
            blocks=blocks,
            gram=blocks.compute_gram(kernel, blocks),
            cross_gram=blocks.compute_gram(kernel, support.blocks),
            feature_norms=blocks.compute_point_norms(kernel),
        )


class EmbeddedMDP(EmbeddedPoints):
    """An `MDPLayout` with the Gram matrices of its state-action pairs."""

    dynamics: Dynamics
    steps: tuple[int, ...] = static()

    @staticmethod
    def from_layout(layout: MDPLayout, kernel: Kernel, support: SupportGram) -> "EmbeddedMDP":
        fields = vars(EmbeddedPoints.from_blocks(layout.blocks, kernel, support))
        return EmbeddedMDP(**fields, dynamics=layout.dynamics, steps=layout.steps)

    @property
    def shape(self) -> tuple[int, int]:
        return self.dynamics.shape

    def cycle_steps(self, count: int) -> Int[np.ndarray, " count"]:
        """Repeat `steps`, in descending order, to length `count`."""
        return np.resize(self.steps[::-1], count).astype(np.int32)

    def project_to_eigenbasis(self, factorization: Factorization) -> "EmbeddedMDP":
        """Return a copy with `cross_gram` in the eigenbasis, for `Factorization.estimate_in_eigenbasis`."""
        coordinates = factorization.project_to_eigenbasis(self.cross_gram.swapaxes(0, 1))
        return self._replace(cross_gram=coordinates.swapaxes(0, 1))

    def _embed_occupancies(self, rho: PairBatch) -> tuple[Float[Array, "B G z"], MeanEmbeddings]:
        """Return each rho's embedding at the pairs, and its `MeanEmbeddings`."""
        weights = self.blocks.gather(rho.reshape(-1, rho.shape[-1]).T)
        pair_values = matmul_block_diagonal(weights, self.gram)
        squared_norm, mean_feature_norm = sum_jointly(
            *((weights * term).reshape(len(weights), -1) for term in (pair_values, self.feature_norms))
        )
        support_values = matmul_block_diagonal(weights, self.cross_gram)
        return pair_values, MeanEmbeddings(support_values, squared_norm, mean_feature_norm)

    def compute_embeddings(self, rho: PairBatch) -> MeanEmbeddings:
        return self._embed_occupancies(rho)[1]

    def estimate_responses(self, rho: PairBatch, response_fn: ResponseFn) -> tuple[BatchScalars, PairBatch]:
        """Return `response_fn`'s estimates of R, and their witnesses at the pairs."""
        pair_values, embeddings = self._embed_occupancies(rho)
        values, embedding_coefficient, coefficients = response_fn(embeddings)
        witnesses = embedding_coefficient[:, None, None] * pair_values
        witnesses += matmul_block_diagonal(coefficients, self.cross_gram.mT)
        return values, self.blocks.scatter(witnesses).T.reshape(rho.shape)

    def make_point_masses(self, pair_indices: Int[Array, " B"]) -> PairBatch:
        one_hot = jnp.arange(len(self.blocks.points))[:, None] == pair_indices
        return one_hot.astype(self.gram.dtype).reshape(*self.shape, -1)
