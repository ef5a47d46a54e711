"""Impute what follows a log's censored rows from its donors, the rows with a known next observation.

Dropping the censored rows would lose their rewards, and would overstate the probability of termination.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, Int

from pkjax._src.core.pytree import Pytree
from pkjax._src.core.rows import find_first_match, pad_with_copies, pad_with_zeros
from pkjax._src.core.validation import AnyArray, get_array_namespace, is_traced
from pkjax._src.domains import Box
from pkjax._src.linalg.floating_point import safe_divide
from pkjax._src.logs.transitions import Transitions

# The distance between two discrete actions, in standard deviations of an observation column.
_ACTION_DISTANCE = 1e3
_QUERY_BATCH_SIZE = 64


class ValueImputer(Pytree):
    """Replaces a censored row's next value by the mean of those of the donors at its state-action pair."""

    _: dataclasses.KW_ONLY
    # The first row that has each row's pair.
    pair_indices: Int[AnyArray, " N"]
    is_censored: Bool[AnyArray, " N"]
    is_donor: Bool[AnyArray, " N"]

    def pad_rows(self, row_count: int) -> "ValueImputer":
        return ValueImputer(
            pair_indices=pad_with_copies(self.pair_indices, row_count),
            is_censored=pad_with_copies(self.is_censored, row_count),
            is_donor=pad_with_zeros(self.is_donor, row_count),
        )

    def impute_values(self, values: Float[Array, " N"]) -> Float[Array, " N"]:
        """A pair without donors gets the smallest value of any donor, or 0 if the log has none."""
        sums, counts = (
            jax.ops.segment_sum(jnp.where(self.is_donor, terms, 0), self.pair_indices, len(values))
            for terms in (values, jnp.ones_like(values))
        )
        min_value = jnp.where(self.is_donor.any(), jnp.where(self.is_donor, values, jnp.inf).min(), 0)
        means = jnp.where(counts > 0, safe_divide(sums, counts), min_value)
        return jnp.where(self.is_censored, means[self.pair_indices], values)


def _find_nearest_donors(log: Transitions, is_donor: Bool[AnyArray, " N"]) -> Int[AnyArray, " N"]:
    """Return the donor nearest to each censored row, in standardized units. Other entries are unused."""
    xp = get_array_namespace(log)
    points = log.points - log.points[0]
    scales = xp.where(points.std(0) > 0, points.std(0), 1)
    if not isinstance(log.action_space, Box):
        scales = xp.append(scales[:-1], 1 / _ACTION_DISTANCE)
    points = points / scales
    if is_traced(log):
        return jax.lax.map(
            lambda point: jnp.where(is_donor, jnp.square(points - point).sum(1), jnp.inf).argmin(),
            points,
            batch_size=_QUERY_BATCH_SIZE,
        )
    nearest = np.zeros(len(log), int)
    if len(donors := np.flatnonzero(is_donor)):
        nearest[log.censored] = donors[scipy.spatial.KDTree(points[donors]).query(points[log.censored])[1]]
    return nearest


def impute_censored_rows(log: Transitions) -> tuple[Float[AnyArray, "N d"], ValueImputer | None]:
    """Return the next observations, and an imputer for the values of those that remain placeholders.

    A continuous observation whose pair has no donor changes by as much as that of the nearest donor.
    """
    if log.censored is None:
        return log.next_observations, None
    xp = get_array_namespace(log)
    is_donor = ~(log.terminated | log.censored)
    imputer = ValueImputer(
        pair_indices=find_first_match(log.points, log.points).astype(np.int32),
        is_censored=log.censored,
        is_donor=is_donor,
    )
    if log.is_tabular or log.states is not None:
        return log.next_observations, imputer
    nearest = _find_nearest_donors(log, is_donor)
    pair_indices = xp.asarray(imputer.pair_indices)
    is_shifted = log.censored & is_donor.any() & (pair_indices[nearest] != pair_indices)
    changes = xp.asarray(log.next_observations - log.observations)[nearest]
    next_observations = xp.where(is_shifted[:, None], log.observations + changes, log.next_observations)
    return next_observations, imputer._replace(is_censored=log.censored & ~is_shifted)
