"""Subspace methods: incremental orthonormal bases, Davidson iteration and subspace recycling.

To solve (A + ridge) u = b, a `RidgeRule` selects the ridge and the best u in the subspace. The preconditioned
residual is the next direction. Without a preconditioner this is Lanczos with full reorthogonalization.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pkjax._src.core.control_flow import get_batch_maximum, run_if
from pkjax._src.linalg.floating_point import sum_jointly

Vector = Float[Array, " n"]
_Coordinates = Float[Array, "*batch k"]

# A basis of over twice this many rows is read in groups, so that early steps skip its unused rows.
BASIS_GROUP_SIZE = 32

# Up to this capacity the rule runs after every step. A larger subspace is for many cheap steps.
SMALL_CAPACITY = BASIS_GROUP_SIZE

_RECYCLER_CAPACITY = 32


class Eigenbasis(NamedTuple):
    """Eigenpairs of a symmetric matrix A restricted to a subspace, which a solver passes to a rule.

    Attributes:
        eigenvalues: Shape [k]. Unused rows have the eigenvalue 0.
        rotation: Shape [k, k]. Its columns are the eigenvectors in terms of `basis`. None if the rows of
            `basis` are the eigenvectors.
        basis: Orthonormal rows, of shape [k, n].
        images: A times each row of `basis`, of shape [k, n].

    Example:
        >>> diagonal = np.array([1.0, 3.0])
        >>> pairs = Eigenbasis(eigenvalues=diagonal, rotation=None, basis=np.eye(2), images=np.diag(diagonal))
        >>> b, ridge = np.ones(2), 1.0
        >>> pairs.expand(pairs.project(b) / (pairs.eigenvalues + ridge)).tolist()
        [0.5, 0.25]
    """

    eigenvalues: Float[Array, " k"]
    rotation: Float[Array, "k k"] | None
    basis: Float[Array, "k n"]
    images: Float[Array, "k n"]

    def project(self, vector: Vector) -> _Coordinates:
        """Return the coordinates [k] of `vector` [n] in the eigenvectors."""
        coordinates = self.basis @ vector
        return coordinates if self.rotation is None else coordinates @ self.rotation

    def unrotate(self, coordinates: _Coordinates) -> _Coordinates:
        """Convert coordinates in the eigenvectors to coordinates in `basis`."""
        return coordinates if self.rotation is None else jnp.inner(coordinates, self.rotation)

    def expand(self, coordinates: _Coordinates) -> Vector:
        """Return the vector [n] with these `coordinates` [k] in the eigenvectors."""
        return self.unrotate(coordinates) @ self.basis

    def multiply(self, coordinates: _Coordinates) -> Vector:
        """Return A times `expand(coordinates)`, with no new product with A."""
        return self.unrotate(coordinates) @ self.images


class Subspace(NamedTuple):
    size: Int[Array, ""]
    # Orthonormal rows, and the matrix times each. Unused rows are 0.
    basis: Float[Array, "capacity n"]
    images: Float[Array, "capacity n"]

    @staticmethod
    def create(
        capacity: int, vector: Vector, image: Array | jax.ShapeDtypeStruct | None = None
    ) -> "Subspace":
        """Return an empty subspace for arrays shaped like `vector`, whose images are shaped like `image`."""
        templates = vector, vector if image is None else image
        return Subspace(
            jnp.array(0, jnp.int32), *(jnp.zeros((capacity, *x.shape), x.dtype) for x in templates)
        )

    def orthonormalize(self, direction: Vector) -> tuple[Vector, Bool[Array, ""]]:
        """Return a unit vector orthogonal to the basis and True, or 0 and False if `direction` is in it."""

        def subtract_group(index: Array, vector: Vector) -> Vector:
            group = jax.lax.dynamic_slice_in_dim(self.basis, index * BASIS_GROUP_SIZE, BASIS_GROUP_SIZE)
            return vector - (group @ vector) @ group

        def subtract_projection(vector: Vector) -> Vector:
            if len(self.basis) <= 2 * BASIS_GROUP_SIZE:
                return vector - (self.basis @ vector) @ self.basis
            return jax.lax.fori_loop(0, self.size // BASIS_GROUP_SIZE + 1, subtract_group, vector)

        first_pass = subtract_projection(direction)
        second_pass = subtract_projection(first_pass)
        first_square, second_square = sum_jointly(first_pass**2, second_pass**2)
        # The second pass halves the norm only if the first left only rounding error. NaN also gives False.
        is_new = second_square > first_square / 4
        return jnp.where(is_new, second_pass / jnp.sqrt(second_square), 0), is_new

    def append(self, vector: Vector, image: Array) -> "Subspace":
        set_row = functools.partial(jax.lax.dynamic_update_index_in_dim, index=self.size, axis=0)
        return Subspace(self.size + 1, set_row(self.basis, vector), set_row(self.images, image))

    def extend(self, directions: Float[Array, "k n"], multiply: Callable[[Array], Array]) -> "Subspace":
        """Add several directions for one call of `multiply`, which applies the matrix to each row."""

        def add_row(subspace: Subspace, direction: Vector) -> tuple[Subspace, Vector]:
            vector, _ = subspace.orthonormalize(direction)
            return subspace.append(vector, vector), vector

        subspace, vectors = jax.lax.scan(add_row, self, directions)
        images = jax.lax.dynamic_update_slice_in_dim(subspace.images, multiply(vectors), self.size, 0)
        return subspace._replace(images=images)

    def diagonalize(self) -> Eigenbasis:
        """Apply the Rayleigh-Ritz method. For a large basis the cost depends on the rows in use."""
        capacity = len(self.basis)
        # Above 32 rows LAPACK starts BLAS threads, which then spin on the cores that XLA needs.
        sizes = [size for size in (32, 128, 256) if 2 * size <= capacity] + [capacity]

        def decompose_leading_rows(size: int, basis: Array, images: Array) -> tuple[Array, Array]:
            rotation, eigenvalues = jax.lax.linalg.eigh(
                basis[:size] @ images[:size].T, symmetrize_input=False
            )
            return jnp.pad(eigenvalues, (0, capacity - size)), jnp.pad(rotation, (0, capacity - size))

        branches = [functools.partial(decompose_leading_rows, size) for size in sizes]
        row_count = get_batch_maximum(self.size)
        index = sum(row_count > size for size in sizes[:-1]) + np.int32(0)
        eigenvalues, rotation = jax.lax.switch(index, branches, self.basis, self.images)
        return Eigenbasis(eigenvalues=eigenvalues, rotation=rotation, basis=self.basis, images=self.images)

    def restrict(self, coordinates: Float[Array, "r capacity"]) -> "Subspace":
        """Return the span of these combinations of the rows. Its first row is parallel to the first."""
        orthonormal_rows = jnp.linalg.qr(coordinates.T)[0].T
        orthonormal_rows = jnp.pad(orthonormal_rows, ((0, len(self.basis) - len(orthonormal_rows)), (0, 0)))
        return Subspace(
            jnp.full_like(self.size, len(coordinates)),
            orthonormal_rows @ self.basis,
            orthonormal_rows @ self.images,
        )


class Iterate(NamedTuple):
    """The solution that a rule selects in one subspace.

    Attributes:
        result: The pytree that `Solver.solve` returns to its caller.
        coordinates: u in the eigenvectors, of shape [k].
        residual: `b - (A + ridge) u`, of shape [n].
        ridge: The ridge for which to compute the next direction.
        is_finished: Whether the solver should stop.

    Example:
        A rule for `b = 1` and a fixed ridge:

        >>> def solve_at_ridge(pairs, progress, ridge):
        ...     b = np.ones(pairs.basis.shape[1])
        ...     coordinates = pairs.project(b) / (pairs.eigenvalues + ridge)
        ...     u = pairs.expand(coordinates)
        ...     residual = b - pairs.multiply(coordinates) - ridge * u
        ...     return Iterate(u, coordinates, residual, ridge, is_finished=residual @ residual < 1e-10)
        >>> pairs = pk.solvers.Eigenbasis(np.ones(1), None, basis=np.eye(1, 2), images=np.eye(1, 2))
        >>> solve_at_ridge(pairs, None, 1.0).residual.tolist()
        [0.0, 1.0]
    """

    result: Any
    coordinates: _Coordinates
    residual: Vector
    ridge: Float[Array, ""]
    is_finished: Bool[Array, ""]


class DavidsonProgress(NamedTuple):
    """The state of a solve, which a solver passes to a rule.

    Attributes:
        basis_size: The number of rows of the basis that are in use.
        ridge: The ridge of the previous iterate.

    Example:
        A direct solver passes the whole basis, and the initial ridge:

        >>> options = pk.solvers.DavidsonOptions(residual=np.ones(4), ridge=0.1, max_steps=20)
        >>> DavidsonProgress(basis_size=len(options.residual), ridge=options.ridge)
        DavidsonProgress(basis_size=4, ridge=0.1)
    """

    basis_size: Int[Array, ""]
    ridge: Float[Array, ""]


# Maps an eigenbasis, the progress so far and one problem's parameters to a solution.
RidgeRule = Callable[[Eigenbasis, DavidsonProgress, Any], Iterate]


class DavidsonOptions(NamedTuple):
    """The initial values and the limits that a caller passes to `Solver.solve`.

    Attributes:
        residual: The residual at `u = 0`, of shape [n].
        ridge: The initial estimate of the ridge.
        max_steps: The maximum number of directions to add for each problem.
        first_direction: The first direction, of shape [n], unless it is 0 or None. Every restart keeps it.
        axis_name: A `vmap` axis whose solves are synchronized and share results. They must not restart.

    Example:
        >>> options = DavidsonOptions(residual=np.ones(4), ridge=0.1, max_steps=512)
        >>> pk.solvers.Krylov(max_steps=20).get_step_limit(options.max_steps)
        20
    """

    residual: Vector
    ridge: Float[Array, ""]
    max_steps: int
    first_direction: Vector | None = None
    axis_name: str | None = None


class _DavidsonState(NamedTuple):
    subspace: Subspace
    iterate: Iterate
    # The coordinates of the vectors that a restart keeps: the last two solutions, which preserve the
    # convergence rate of conjugate gradients, and the eigenvectors of the largest eigenvalues.
    retained: Float[Array, "r capacity"] | None
    step_count: Int[Array, ""]
    # The steps to take before the rule runs again, or -1 when the solve has ended.
    round_size: Int[Array, ""]


def _restart_subspace(state: _DavidsonState) -> _DavidsonState:
    assert state.retained is not None
    first_row = jnp.eye(1, state.retained.shape[1], dtype=state.retained.dtype)
    return state._replace(subspace=state.subspace.restrict(jnp.vstack([first_row, state.retained])))


def solve_in_subspace(
    multiply: Callable[[Vector], Vector],
    precondition: Callable[[Vector, Array], Vector],
    rule: RidgeRule,
    parameters: Any,
    subspace: Subspace,
    options: DavidsonOptions,
) -> tuple[Any, Int[Array, " P"]]:
    """Return the rule's result and the step count for each of P problems, along `parameters`' first axis.

    `multiply` applies A, and `precondition(residual, ridge)` approximates (A + ridge)^-1 up to a factor. The
    problems are solved in sequence, each starting from the final subspace of the previous one.
    """
    capacity, dimension = subspace.basis.shape
    problem_count = len(jax.tree.leaves(parameters)[0])
    can_restart = capacity < min(options.max_steps * problem_count, dimension)
    eigenvector_count = capacity * 3 // 8
    has_first_direction = (
        options.first_direction is not None and sum_jointly(options.first_direction**2)[0] > 0
    )
    # Traced once, for the shapes and for the loop.
    rule = jax.jit(rule)

    def get_round_size(size: Array) -> Array | int:
        """The last round before a restart has one step, so that its two solutions are consecutive."""
        if capacity <= SMALL_CAPACITY:
            return 1
        return jnp.clip(capacity - size - can_restart, 1, max(4, capacity // 32) + size // 6)

    def add_direction(
        _: Array, carry: tuple[Subspace, Vector, Array, Array]
    ) -> tuple[Subspace, Vector, Array, Array]:
        subspace, residual, ridge, has_grown = carry
        direction = precondition(residual, ridge)
        if options.first_direction is not None:
            direction = jnp.where(
                (subspace.size == 0) & has_first_direction, options.first_direction, direction
            )
        vector, is_new = subspace.orthonormalize(direction)
        image = multiply(vector)
        # A restart needs every row to have norm 1. Synchronized solves need equal sizes instead.
        size = subspace.size + (is_new if options.axis_name is None else 1)
        subspace = subspace.append(vector, image)._replace(size=size)
        return subspace, image + ridge * vector, ridge, has_grown | is_new

    def solve_problem(subspace: Subspace, parameters: Any) -> tuple[Subspace, tuple[Any, Array]]:
        def run_round(state: _DavidsonState) -> _DavidsonState:
            if can_restart:
                state = run_if(state.subspace.size + state.round_size > capacity, _restart_subspace, state)
            carry = state.subspace, state.iterate.residual, state.iterate.ridge, state.round_size == 0
            subspace, _, ridge, has_grown = jax.lax.fori_loop(0, state.round_size, add_direction, carry)
            basis = subspace.diagonalize()
            iterate = rule(basis, DavidsonProgress(subspace.size, ridge), parameters)
            retained = state.retained
            if retained is not None and basis.rotation is not None:
                eigenvectors = basis.rotation[:, -eigenvector_count:].T
                retained = jnp.vstack([basis.unrotate(iterate.coordinates), retained[0], eigenvectors])
            is_done = iterate.is_finished | ~has_grown
            if options.axis_name is not None:
                is_done = jax.lax.pmin(is_done.astype(jnp.int32), options.axis_name) > 0
            step_count = state.step_count + state.round_size
            round_size = jnp.minimum(get_round_size(subspace.size), options.max_steps - step_count)
            is_done |= (round_size <= 0) | (subspace.size >= dimension)
            return _DavidsonState(
                subspace=subspace,
                iterate=iterate,
                retained=retained,
                step_count=step_count,
                round_size=jnp.where(is_done, -1, round_size),
            )

        zeros = jnp.zeros((capacity, capacity), subspace.basis.dtype)
        zero = jnp.zeros_like(subspace.size)
        basis = Eigenbasis(eigenvalues=zeros[0], rotation=zeros, basis=subspace.basis, images=subspace.images)
        iterate = jax.tree.map(
            jnp.zeros_like, jax.eval_shape(rule, basis, DavidsonProgress(zero, options.ridge), parameters)
        )
        iterate = iterate._replace(residual=options.residual, ridge=options.ridge)
        # A subspace that is not empty may already suffice.
        round_size = jnp.where(subspace.size == 0, jnp.minimum(get_round_size(zero), options.max_steps), zero)
        state = _DavidsonState(
            subspace=subspace,
            iterate=iterate,
            retained=zeros[: 2 + eigenvector_count] if can_restart else None,
            step_count=zero,
            round_size=round_size,
        )
        state = jax.lax.while_loop(lambda state: state.round_size >= 0, run_round, state)
        return state.subspace, (state.iterate.result, state.step_count)

    if problem_count > 1:
        return jax.lax.scan(solve_problem, subspace, parameters)[1]
    outputs = solve_problem(subspace, jax.tree.map(lambda leaf: leaf[0], parameters))[1]
    return jax.tree.map(lambda leaf: leaf[None], outputs)


class SubspaceRecycler(NamedTuple):
    """Caches a linear function on recent directions, and calls it only for a vector outside their span."""

    subspace: Subspace

    @staticmethod
    def create(vector: Float[Array, " n"], image: Array | jax.ShapeDtypeStruct) -> "SubspaceRecycler":
        return SubspaceRecycler(Subspace.create(_RECYCLER_CAPACITY, vector, image))

    def __call__(
        self, function: Callable[[Array], Array], vector: Array, rtol: Array
    ) -> tuple["SubspaceRecycler", Array]:
        """Return the updated cache, and `function` of a vector within `rtol` of `vector`."""

        def add_direction(_: Array, subspace: Subspace) -> Subspace:
            # A full subspace is cleared. Stale images have no effect, since their basis rows are 0.
            size = subspace.size % _RECYCLER_CAPACITY
            is_used = jnp.arange(_RECYCLER_CAPACITY) < size
            subspace = Subspace(size, subspace.basis * is_used[:, None], subspace.images)
            direction, _ = subspace.orthonormalize(vector)
            return subspace.append(direction, function(direction))

        residual = vector - (self.subspace.basis @ vector) @ self.subspace.basis
        is_new = ~(jnp.linalg.norm(residual) <= rtol * jnp.linalg.norm(vector))
        # A loop that runs at most once updates the subspace in place, where a cond would copy it.
        subspace = jax.lax.fori_loop(0, is_new.astype(int), add_direction, self.subspace)
        return SubspaceRecycler(subspace), jnp.tensordot(subspace.basis @ vector, subspace.images, 1)
