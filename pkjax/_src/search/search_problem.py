"""Validate a family and nu's points, and assemble them into a `SearchProblem`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from pkjax._src.core.precision import cast_floats, get_unit_roundoff
from pkjax._src.core.rows import (
    MIN_BUCKET_SIZE,
    find_unique_rows,
    get_bucket_size,
    pad_with_copies,
    pad_with_zeros,
)
from pkjax._src.core.validation import AnyArray, check_unmasked, is_traced
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.binding import bind_and_check_kernel
from pkjax._src.kernels.operators import (
    SMALL_GROUP_ROWS,
    BlockPartition,
    get_padded_block_size,
    partition_points,
)
from pkjax._src.linalg.floating_point import bound_rounding_error
from pkjax._src.search.abstract_family import BuiltinFamily, FamilySearch
from pkjax._src.search.batched_response import SupportGram
from pkjax._src.search.families import FamilyPart, as_builtin_family
from pkjax._src.solvers.ridge_solvers import MAX_SPECTRAL_POINTS


def validate_family_steps(steps: object, families: Sequence[BuiltinFamily]) -> tuple[int, ...] | None:
    """Return `steps` sorted and without duplicates, after checking them against every horizon."""
    if steps is None:
        return None
    check_unmasked(steps, "steps")
    horizons = [horizon for family in families if (horizon := family._get_horizon())]
    if not horizons:
        raise ValueError("steps applies to an MDP or to Policies, and this family has neither; omit steps")
    if (
        is_traced(steps)
        or (step_array := np.asarray(steps)).dtype.kind not in "iu"
        or step_array.ndim > 1
        or not step_array.size
    ):
        raise TypeError(
            f"steps must be an integer or a non-empty list of integers, not traced; got {steps!r}"
        )
    if step_array.min() < 0 or step_array.max() >= min(horizons):
        raise ValueError(f"steps must be from 0 to {min(horizons) - 1} (horizon - 1); got {steps!r}")
    return tuple(np.unique(step_array).tolist())


class SearchProblem(NamedTuple):
    """A bound kernel, the block partition of nu's points, and a search for each part of a family."""

    kernel: Kernel
    nu: BlockPartition
    parts: tuple[FamilySearch, ...]

    def build_support(self) -> SupportGram:
        horizons = [dynamics.horizon for part in self.parts if (dynamics := part.get_dynamics()) is not None]
        member_point_count = max(part.point_count for part in self.parts)
        points = self.nu.points
        features = jax.eval_shape(self.kernel.features, points)
        feature_count = 0 if features is None else features.shape[1]
        # An inner product sums twice over a member's points and nu's.
        term_count = 2 * (member_point_count + len(points)) + feature_count
        relative_error = bound_rounding_error(points, term_count, points.shape[1])
        weight_error = max(horizons, default=0) * 2 * (member_point_count + 2) * get_unit_roundoff(points)
        return SupportGram.from_blocks(self.kernel, self.nu, relative_error, weight_error)


def build_search_problem(
    parts: tuple[FamilyPart, ...],
    kernel: object,
    name: str,
    points: Float[AnyArray, "n d"],
    steps: tuple[int, ...] | None = None,
    *,
    together: bool = False,
) -> SearchProblem:
    """`points` are nu's, from the argument `name`. `together` puts all points in a single block."""
    families = list(map(as_builtin_family, parts))
    narrowest_points = min((family._get_points() for family in families), key=lambda z: z.dtype.itemsize)
    bound_kernel = bind_and_check_kernel(kernel, family=narrowest_points, **{name: points})
    for family in families:
        family._check_search_limits()
    family_points = [family._get_points() for family in families if family._needs_blocks]
    nu, *partitions = partition_points(
        bound_kernel, [points, *family_points], together=together, padded=False
    )
    for partition in partitions:
        partition.check_size("family", MAX_SPECTRAL_POINTS)
    nu.check_size(name, MAX_SPECTRAL_POINTS)
    searches = [
        family._build_search(partitions.pop(0) if family._needs_blocks else None, steps)
        for family in families
    ]
    return SearchProblem(bound_kernel, nu, tuple(searches))


def _pad_blocks(
    blocks: BlockPartition, row_count: int, shape: tuple[int, int], *, is_nu: bool = False
) -> BlockPartition:
    """Extend `blocks` to `row_count` points in `shape` [G, n]. `gather` ignores the added points.

    For them `scatter` repeats the values of other points, or if `is_nu` reads the last position. That is
    masked and has weight 0, so their coefficients are 0.
    """
    if (row_count, shape) == (len(blocks.inverse_indices), blocks.indices.shape):
        return blocks
    indices, valid_mask = (
        pad_with_zeros(pad_with_zeros(table, shape[0]), shape[1], 1)
        for table in (blocks.indices, blocks.valid_mask)
    )
    block_coordinates = np.divmod(blocks.inverse_indices, blocks.indices.shape[1])
    positions = pad_with_copies(np.ravel_multi_index(block_coordinates, shape).astype(np.int32), row_count)
    if is_nu:
        positions[len(blocks.inverse_indices) :] = indices.size - 1
    points = pad_with_copies(blocks.points, row_count)
    return blocks._replace(points=points, indices=indices, valid_mask=valid_mask, inverse_indices=positions)


def _has_row_per_pair(nu: BlockPartition, pairs: BlockPartition) -> bool:
    """Whether `nu` has as many points as `pairs`, with or without the repeats in `pairs`."""
    if len(nu.inverse_indices) >= len(pairs.inverse_indices) or is_traced(pairs):
        return len(nu.inverse_indices) == len(pairs.inverse_indices)
    return len(nu.inverse_indices) == len(find_unique_rows(np.asarray(pairs.points))[0])


def pad_search_problem(problem: SearchProblem, *, pad_states: bool = True) -> SearchProblem:
    """Extend nu's points, listed members and, with `pad_states`, MDP states to bucket sizes.

    Added points of nu take weight 0 and added states are unreachable, so no response changes.
    """
    nu = problem.nu
    group_count, block_size = nu.indices.shape
    row_count = len(nu.inverse_indices)
    tabular_parts = [(part, blocks) for part in problem.parts if (blocks := part.get_blocks()) is not None]

    def scale_count(count: int, part: FamilySearch) -> int:
        """Multiply `count` by the factor by which the state count of `part` grows."""
        if pad_states and (dynamics := part.get_dynamics()) is not None:
            return -(-count * dynamics.padded_state_count // dynamics.shape[0])
        return count

    def scale_shape(blocks: BlockPartition, part: FamilySearch) -> tuple[int, tuple[int, int]]:
        padded_count = scale_count(len(blocks.inverse_indices), part)
        return padded_count, (group_count, max(blocks.indices.shape[1], -(-padded_count // group_count)))

    # If the kernel separates states or points, the number of groups grows with them.
    if tabular_parts:
        first_part, _ = tabular_parts[0]
        if (dynamics := first_part.get_dynamics()) is not None and group_count > dynamics.shape[1]:
            group_count = scale_count(group_count, first_part)
    elif (
        group_count > (1 if block_size == 1 else MIN_BUCKET_SIZE)
        and row_count < group_count * SMALL_GROUP_ROWS
    ):
        group_count = get_bucket_size(group_count)

    # A table over a part's pairs grows as that part does.
    if matching_parts := [part for part, blocks in tabular_parts if _has_row_per_pair(nu, blocks)]:
        padded_count, shape = scale_shape(nu, matching_parts[0])
    elif is_traced(nu):
        padded_count, shape = row_count, (group_count, block_size)
    else:
        padded_count = get_bucket_size(row_count)
        block_size = 1 if block_size == 1 else get_padded_block_size(block_size, group_count, padded_count)
        shape = group_count, max(block_size, -(-padded_count // group_count))

    def pad_part(part: FamilySearch) -> FamilySearch:
        blocks = part.get_blocks()
        padded_blocks = None if blocks is None else _pad_blocks(blocks, *scale_shape(blocks, part))
        return part.pad(padded_blocks, pad_states)

    padded_nu = _pad_blocks(nu, padded_count, shape, is_nu=True)
    return SearchProblem(problem.kernel, padded_nu, tuple(map(pad_part, problem.parts)))


def build_float64_problem(
    parts: tuple[FamilyPart, ...],
    kernel: object,
    points: Float[AnyArray, "n d"],
    steps: tuple[int, ...] | None = None,
    *,
    together: bool = False,
) -> SearchProblem:
    problem = build_search_problem(parts, kernel, "domain", points, steps, together=together)
    return cast_floats(problem, np.float64)
