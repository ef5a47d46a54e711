"""Conditional and sequential execution that is preserved under `jit` and `vmap`."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from pkjax._src.core.validation import get_array_namespace, is_traced

T = TypeVar("T")


def run_if(condition: ArrayLike, function: Callable[[T], T], state: T) -> T:
    """Return `function(state)` if `condition`, else `state`. A concrete False compiles nothing."""
    if not is_traced(condition):
        return function(state) if condition else state
    # A loop that runs at most once: a cond would copy the state, and under vmap would run both branches.
    return jax.lax.while_loop(
        lambda carry: carry[0], lambda carry: (jnp.array(False), function(carry[1])), (condition, state)
    )[1]


def run_until_converged(is_converged: Callable[[T], ArrayLike], attempts: Iterable[Callable[[], T]]) -> T:
    """Run `attempts` in order, and return the first result that `is_converged`, or else the last."""
    first, *fallbacks = attempts
    result = first()
    for attempt in fallbacks:

        def retry(_: T, attempt: Callable[[], T] = attempt) -> T:
            return attempt()

        is_accepted = is_converged(result)
        result = run_if(get_array_namespace(is_accepted).logical_not(is_accepted), retry, result)
    return result


@jax.custom_batching.custom_vmap
def get_batch_maximum(index: Int[Array, ""]) -> Int[Array, ""]:
    """Return `index`, or under `vmap` its maximum over the batch, which is not batched.

    `lax.switch` runs every branch for a batched index, and only one branch for an unbatched index.
    """
    return index


@get_batch_maximum.def_vmap
def _reduce_batch(axis_size: int, is_batched: list[bool], indices: Array) -> tuple[Array, bool]:
    return get_batch_maximum(indices.max(initial=0)), False


def solve_dense(matrix: Float[Array, "n n"], rhs: Float[Array, "n *k"]) -> Float[Array, "n *k"]:
    """`jnp.linalg.solve`, with the triangular solves run in sequence under `vmap`.

    A derivative has several. On jaxlib 0.10 concurrent batched solves can deadlock: each occupies a thread
    of XLA's pool while it waits for that pool.
    """
    factors = jax.scipy.linalg.lu_factor(jax.lax.stop_gradient(matrix))

    def solve_factored(_: object, b: Array, trans: int = 0) -> Array:
        lu_solve = functools.partial(jax.scipy.linalg.lu_solve, trans=trans)
        return jax.custom_batching.sequential_vmap(lu_solve)(factors, b)

    return jax.lax.custom_linear_solve(
        lambda u: matrix @ u, rhs, solve_factored, functools.partial(solve_factored, trans=1)
    )
