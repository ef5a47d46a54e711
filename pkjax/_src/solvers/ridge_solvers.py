"""The `Solver` interface and its four solvers of (K_w + ridge) u = b."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pkjax._src.core.devices import check_fits_in_memory, get_max_unpreconditioned_size
from pkjax._src.core.optimizers import as_optimizer
from pkjax._src.core.pytree import Pytree, format_array, has_concrete_leaves, map_rows, static
from pkjax._src.core.validation import AnyArray, as_positive_int
from pkjax._src.linalg.floating_point import safe_divide
from pkjax._src.linalg.matrices import FactoredOperator, NystromPreconditioner, Operator
from pkjax._src.linalg.subspaces import (
    BASIS_GROUP_SIZE,
    SMALL_CAPACITY,
    DavidsonOptions,
    DavidsonProgress,
    Eigenbasis,
    RidgeRule,
    Subspace,
    Vector,
    solve_in_subspace,
)

# An eigendecomposition of this size takes minutes and several gigabytes.
MAX_SPECTRAL_POINTS = 12_000

_MAX_FACTOR_BYTES = 4.5e8
# float64 products are for ill-conditioned problems, on which a larger rank saves many steps.
_MIN_FLOAT64_RANK = 256
_MIN_RANK = 32

_STEPS_PER_DIRECTION = 10
_POWER_STEP_COUNT = 6
_DEFAULT_OPTIMIZER = optax.sgd(0.8, momentum=0.7, nesterov=True)


class WeightedGram(Pytree):
    """The matrix `K_w = sqrt(w) K sqrt(w)`, which has the eigenvalues of the covariance under weights w.

    K and its diagonal may be float32 while the weights, and so the solver's vectors, are float64.

    Attributes:
        gram: The Gram matrix K, as an `Operator`.
        diagonal: The diagonal of K, of shape [n].
        sqrt_weights: The square roots of w, of shape [n]. Padding rows have the weight 0.

    Example:
        >>> gram = pk.solvers.FactoredOperator(np.ones((4, 1)))
        >>> WeightedGram(gram, np.ones(4), np.full(4, 0.5)).multiply(np.ones(4)).tolist()
        [1.0, 1.0, 1.0, 1.0]
    """

    gram: Operator
    diagonal: Float[Array, " n"]
    sqrt_weights: Float[Array, " n"]

    def multiply(self, vector: Vector) -> Vector:
        """Return `K_w` times `vector` [n]."""
        scaled = (self.sqrt_weights * vector).astype(self.diagonal.dtype)
        return self.sqrt_weights * self.gram(scaled[None])[0]

    def create_preconditioner(self, rank: int) -> NystromPreconditioner:
        """Approximate `K_w` by a pivoted Cholesky factor of about `rank` rows."""
        scales = self.sqrt_weights.astype(self.diagonal.dtype)
        if isinstance(self.gram, FactoredOperator):
            # Pivots are drawn at random, so spanning the features may take more pivots than features.
            rank = min(rank, 2 * self.gram.features.shape[1] + 32)
        return NystromPreconditioner.create(
            lambda rows: scales[rows, None] * self.gram.compute_rows(rows) * scales,
            scales**2 * self.diagonal,
            rank,
        )


class Solver(Pytree, abc.ABC):
    """The base class of solvers of `(K_w + ridge) u = b`, which `response` and `fit` take as `solver`.

    A solver only finds a subspace for u. The caller's rule selects the ridge and u in it, and bounds and
    derivatives are computed afterwards, so a solver needs no code for those. Subclass `IterativeSolver`
    for a new preconditioner, and this class for any other method.

    Example:
        >>> nu, solver = pk.Measure([0, 1, 2, 3]), pk.solvers.Krylov()
        >>> pk.response(pk.Measure([0]), nu, kernel=pk.kernels.Delta(), eps=0.1, solver=solver).stats.solver
        'Krylov'
    """

    _infers_static_fields: ClassVar[bool] = True
    # Whether recomputing the Gram matrix at each step may cost less than storing it.
    takes_few_steps: ClassVar[bool] = False
    # The steps before a restart, and the step limit of an attempt with float32 products.
    capacity: ClassVar[int] = SMALL_CAPACITY
    # The step limit with float64 products, for `max_steps=None`.
    default_max_steps: ClassVar[int] = 512

    def prepare(self, matrix: WeightedGram) -> Any:
        """Return a pytree that depends only on `matrix`. It is shared by all right-hand sides."""
        return None

    @abc.abstractmethod
    def solve(
        self, matrix: WeightedGram, prepared: Any, rule: RidgeRule, parameters: Any, options: DavidsonOptions
    ) -> tuple[Any, Int[Array, " P"]]:
        """Solve P problems that share `matrix`.

        Args:
            matrix: The matrix `K_w`.
            prepared: The result of `prepare(matrix)`.
            rule: Maps an `Eigenbasis`, a `DavidsonProgress` and one row of `parameters` to an `Iterate`.
            parameters: A pytree whose leaves have a leading axis of length P.
            options: The initial residual and ridge, and the step limit.

        Returns:
            The final `Iterate.result` of each problem, stacked along a leading axis, and the step counts [P].
        """


class IterativeSolver(Solver):
    """The base class of solvers that expand a subspace by Davidson's method.

    A subclass implements `create_direction_function`, and optionally `prepare`. It is a frozen dataclass
    and a pytree, so it may declare fields for its hyperparameters. Floats and arrays are traced; integers,
    strings and functions are static.

    Example:
        A solver with the Jacobi preconditioner:

        >>> class Jacobi(pk.solvers.IterativeSolver):
        ...     def prepare(self, matrix):
        ...         return matrix.sqrt_weights**2 * matrix.diagonal
        ...
        ...     def create_direction_function(self, matrix, diagonal):
        ...         return lambda residual, ridge: residual / (diagonal + ridge)
        >>> nu, delta = pk.Measure([0, 1, 2, 3]), pk.kernels.Delta()
        >>> result = pk.response(pk.Measure([0]), nu, kernel=delta, eps=0.1, solver=Jacobi())
        >>> round(float(result.value), 3), result.stats.solver
        (0.2, 'Jacobi')
    """

    def __post_init__(self) -> None:
        counts = {name: getattr(self, name, None) for name in ("max_steps", "rank")}
        self._set_fields(
            **{name: as_positive_int(count, name) for name, count in counts.items() if count is not None}
        )

    def get_step_limit(self, default: int) -> int:
        """Return the maximum number of directions: the field `max_steps` if it is set, else `default`."""
        return getattr(self, "max_steps", None) or default

    @abc.abstractmethod
    def create_direction_function(
        self, matrix: WeightedGram, prepared: Any
    ) -> Callable[[Vector, Array], Vector]:
        """Return the preconditioner.

        Args:
            matrix: The matrix `K_w`.
            prepared: The result of `prepare(matrix)`.

        Returns:
            A function of a residual [n] and a ridge that approximates `(K_w + ridge)^-1 residual`, up to a
            scalar factor.
        """

    def solve(
        self, matrix: WeightedGram, prepared: Any, rule: RidgeRule, parameters: Any, options: DavidsonOptions
    ) -> tuple[Any, Array]:
        options = options._replace(max_steps=self.get_step_limit(options.max_steps))
        capacity = min(self.capacity, len(options.residual))
        if options.axis_name is not None:
            max_size = min(options.max_steps, len(options.residual))
            capacity = -(-max_size // BASIS_GROUP_SIZE) * BASIS_GROUP_SIZE
            byte_count = 2 * capacity * options.residual.nbytes * jax.lax.axis_size(options.axis_name)
            check_fits_in_memory(
                "the solver's basis", byte_count, "lower max_steps, or pass a rank such as rank=1000"
            )
        subspace = Subspace.create(capacity, options.residual)
        precondition = self.create_direction_function(matrix, prepared)
        return solve_in_subspace(matrix.multiply, precondition, rule, parameters, subspace, options)


class SolverStats(Pytree):
    """How a result was computed. `solver`, `dtype` and `step_count` can also be read by key.

    Attributes:
        step_count: The number of directions that the solver added, each at the cost of one product with
            the Gram matrix. It is 0 for a factorization.

    Example:
        >>> stats = pk.fit([0, 1], [1, 2], radius=1).stats
        >>> stats.solver, stats.dtype.name, int(stats.step_count)
        ('Spectral', 'float64', 0)
    """

    _: dataclasses.KW_ONLY
    step_count: Int[AnyArray, "*batch"]
    # The index in `solver_names` of the solver that gave the result, and the bit width of its products.
    solver_index: Int[AnyArray, "*batch"]
    bit_count: Int[AnyArray, "*batch"]
    solver_names: tuple[str, ...] = static()

    @property
    def solver(self) -> str | np.ndarray:
        """The solver's name, or an array of names for a batch."""
        names = np.array(self.solver_names)[np.asarray(self.solver_index)]
        return names if names.ndim else str(names)

    @property
    def dtype(self) -> Any:
        """The dtype of the products with the Gram matrix, or an array of dtypes for a batch."""
        dtypes = np.array([np.dtype(np.float32), np.dtype(np.float64)], object)
        return dtypes[(np.asarray(self.bit_count) == 64).astype(int)]

    def __getitem__(self, name: str) -> Any:
        return {"solver": self.solver, "dtype": self.dtype, "step_count": self.step_count}[name]

    def __repr__(self) -> str:
        if not has_concrete_leaves(self):
            return "SolverStats(...)"
        solvers, dtypes = ("/".join(np.unique(np.ravel(x).astype(str))) for x in (self.solver, self.dtype))
        return f"SolverStats(solver={solvers}, dtype={dtypes}, step_count={format_array(self.step_count)})"

    @staticmethod
    def create(
        step_count: Int[AnyArray, "*batch"],
        solver_index: int,
        dtype: DTypeLike,
        solver_names: tuple[str, ...],
    ) -> "SolverStats":
        indices, bits = (
            np.full(step_count.shape, x, np.int32) for x in (solver_index, jnp.finfo(dtype).bits)
        )
        return SolverStats(
            step_count=step_count, solver_index=indices, bit_count=bits, solver_names=solver_names
        )


def as_solver(solver: object) -> Solver | None:
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(f"solver must be None or a solver such as pk.solvers.Krylov(); got {solver!r}")
    return solver


def compute_weighted_eigenpairs(gram: Array, sqrt_weights: Array) -> tuple[Array, Array]:
    """Return the eigenvalues of sqrt(w) K sqrt(w), and its eigenvectors as rows. Leading axes are batches."""
    eigenvalues, eigenvectors = jnp.linalg.eigh(
        sqrt_weights[..., None] * gram * sqrt_weights[..., None, :], symmetrize_input=False
    )
    return eigenvalues, eigenvectors.mT


class Spectral(Solver):
    """A dense eigendecomposition: exact up to rounding, at a cost cubic in the number of points.

    It takes at most 12,000 points. `jax.vmap` over `rho` factorizes once for the whole batch.

    Example:
        >>> nu, delta = pk.Measure([0, 1, 2, 3]), pk.kernels.Delta()
        >>> round(float(pk.response(pk.Measure([0]), nu, kernel=delta, eps=0.1, solver=Spectral()).value), 3)
        0.2
    """

    def prepare(self, matrix: WeightedGram) -> Eigenbasis:
        eigenvalues, basis = compute_weighted_eigenpairs(matrix.gram.compute_dense(), matrix.sqrt_weights)
        return Eigenbasis(
            eigenvalues=eigenvalues, rotation=None, basis=basis, images=eigenvalues[:, None] * basis
        )

    def solve(
        self,
        matrix: WeightedGram,
        prepared: Eigenbasis,
        rule: RidgeRule,
        parameters: Any,
        options: DavidsonOptions,
    ) -> tuple[Any, Array]:
        progress = DavidsonProgress(jnp.array(len(prepared.basis)), options.ridge)
        results = map_rows(lambda row: rule(prepared, progress, row).result, parameters)
        return results, jnp.zeros(len(jax.tree.leaves(parameters)[0]), jnp.int32)


def check_spectral_size(solver: Solver | None, point_count: int, name: str) -> None:
    """Raise if `solver` is `Spectral` and the argument `name` has too many points for it."""
    if isinstance(solver, Spectral) and point_count > MAX_SPECTRAL_POINTS:
        raise ValueError(
            f"solver=Spectral() takes at most {MAX_SPECTRAL_POINTS:,} points in {name}, got {point_count:,}; "
            "use Krylov() or Preconditioned()"
        )


class Krylov(IterativeSolver):
    """An unpreconditioned solver, which usually needs 10 to 40 products with the Gram matrix.

    Args:
        max_steps: The maximum number of products. None selects the caller's default.

    Example:
        >>> nu, delta = pk.Measure([0, 1, 2, 3]), pk.kernels.Delta()
        >>> round(float(pk.response(pk.Measure([0]), nu, kernel=delta, eps=0.1, solver=Krylov()).value), 3)
        0.2
    """

    max_steps: int | None = static(default=None)
    capacity: ClassVar[int] = 64
    default_max_steps: ClassVar[int] = 3072

    def create_direction_function(
        self, matrix: WeightedGram, prepared: Any
    ) -> Callable[[Vector, Array], Vector]:
        return lambda residual, ridge: residual


class Preconditioned(IterativeSolver):
    """A solver that usually needs under ten products with the Gram matrix, and memory linear in n.

    The preconditioner only selects the directions, so the result is for the exact problem.

    Args:
        rank: The rows of the pivoted Cholesky preconditioner. The default is 2 to 3 times `sqrt(n)`.
        max_steps: The maximum number of products. None selects the caller's default.

    Example:
        >>> nu, delta, solver = pk.Measure([0, 1, 2, 3]), pk.kernels.Delta(), Preconditioned()
        >>> round(float(pk.response(pk.Measure([0]), nu, kernel=delta, eps=0.1, solver=solver).value), 3)
        0.2
    """

    rank: int | None = static(default=None)
    max_steps: int | None = static(default=None)
    takes_few_steps: ClassVar[bool] = True

    def prepare(self, matrix: WeightedGram) -> NystromPreconditioner:
        point_count = len(matrix.diagonal)
        dtype = matrix.diagonal.dtype
        # At this rank the factorization costs about as much as one product.
        rank = (
            max(3 * math.isqrt(point_count), _MIN_FLOAT64_RANK)
            if dtype == np.float64
            else 2 * math.isqrt(point_count)
        )
        rank = max(min(rank, int(_MAX_FACTOR_BYTES / (point_count * dtype.itemsize))), _MIN_RANK)
        return matrix.create_preconditioner(self.rank or rank)

    def create_direction_function(
        self, matrix: WeightedGram, prepared: NystromPreconditioner
    ) -> Callable[[Vector, Array], Vector]:
        return prepared.apply


def _normalize_vector(vector: Vector) -> Vector:
    vector = safe_divide(vector, jnp.abs(vector).max())
    return safe_divide(vector, jnp.sqrt(vector @ vector))


class GradientDescent(IterativeSolver):
    """A solver that minimizes the quadratic of `(K_w + ridge) u = b` with an optax optimizer.

    Each round takes ten steps of `optimizer`, then computes the step length and the next ridge exactly, so
    the learning rate has little effect.

    Args:
        optimizer: An optax optimizer. The default is SGD with Nesterov momentum.
        max_steps: The maximum number of the optimizer's steps.
        rank: The rows of the pivoted Cholesky preconditioner.

    Example:
        >>> nu, delta, solver = pk.Measure([0, 1, 2, 3]), pk.kernels.Delta(), GradientDescent()
        >>> round(float(pk.response(pk.Measure([0]), nu, kernel=delta, eps=0.1, solver=solver).value), 3)
        0.2
    """

    optimizer: optax.GradientTransformation | None = static(default=None)
    max_steps: int = static(default=3000)
    rank: int = static(default=256)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.optimizer is not None:
            self._set_fields(optimizer=as_optimizer(self.optimizer))

    def get_step_limit(self, default: int) -> int:
        return min(-(-self.max_steps // _STEPS_PER_DIRECTION), default)

    def prepare(self, matrix: WeightedGram) -> NystromPreconditioner:
        """Add the norm of the factorization's residual to the shift, which bounds the curvature by 1."""
        preconditioner = matrix.create_preconditioner(self.rank)
        factor = preconditioner.factor

        def take_power_step(_: Array, vector: Vector) -> Vector:
            vector = _normalize_vector(vector)
            return matrix.multiply(vector) - factor @ vector.astype(factor.dtype) @ factor

        initial_vector = jnp.cos(jnp.arange(len(matrix.sqrt_weights), dtype=matrix.sqrt_weights.dtype) ** 2)
        residual_norm = jnp.linalg.norm(
            jax.lax.fori_loop(0, _POWER_STEP_COUNT, take_power_step, initial_vector)
        )
        return preconditioner._replace(shift=preconditioner.shift + residual_norm.astype(factor.dtype))

    def create_direction_function(
        self, matrix: WeightedGram, prepared: NystromPreconditioner
    ) -> Callable[[Vector, Array], Vector]:
        optimizer = self.optimizer or optax.with_extra_args_support(_DEFAULT_OPTIMIZER)

        def compute_direction(residual: Vector, ridge: Array) -> Vector:
            def whiten_vector(vector: Vector) -> Vector:
                return prepared.apply(vector, ridge, square_root=True)

            def multiply_hessian(x: Vector) -> Vector:
                y = whiten_vector(x)
                return whiten_vector(matrix.multiply(y) + ridge * y) / (prepared.shift + ridge)

            # This scaling gives curvature of at most about 1, and gradient entries of about 1.
            target = _normalize_vector(whiten_vector(_normalize_vector(residual))) * len(residual) ** 0.5

            def compute_loss(x: Vector) -> Array:
                return x @ (multiply_hessian(x) / 2 - target)

            def take_step(_: Array, carry: tuple[Vector, optax.OptState]) -> tuple[Vector, optax.OptState]:
                x, state = carry
                gradient = multiply_hessian(x) - target
                loss = x @ (gradient - target) / 2
                update, state = optimizer.update(
                    gradient, state, x, value=loss, grad=gradient, value_fn=compute_loss
                )
                updated = x + update.astype(x.dtype)
                return jnp.where(jnp.isfinite(updated).all(), updated, x), state

            x = jnp.zeros_like(target)
            step_count = min(_STEPS_PER_DIRECTION, self.max_steps)
            return whiten_vector(jax.lax.fori_loop(0, step_count, take_step, (x, optimizer.init(x)))[0])

        return compute_direction


def select_iterative_solver(
    point_count: int, dtype: DTypeLike, *, has_large_ridge: bool = False
) -> IterativeSolver:
    """Select a solver for products in `dtype`. float64 implies an ill-conditioned problem."""
    max_size = get_max_unpreconditioned_size(has_large_ridge)
    return Krylov() if dtype == np.float32 and point_count <= max_size else Preconditioned()
