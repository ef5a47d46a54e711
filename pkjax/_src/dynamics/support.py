"""The region of state-action pairs that a log has data near."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, Int

from pkjax._src.core.pytree import Pytree
from pkjax._src.core.rows import pad_with_copies
from pkjax._src.core.validation import AnyArray
from pkjax._src.domains import select_farthest_points

_CENTER_COUNT = 256
_MAX_SAMPLE_ROWS = 16_384
_RANGE_MARGIN = 0.3
# Rows with different discrete actions or categories are at least this far apart.
_INDICATOR_DISTANCE = 1e3
# The variance of a direction in which standardized inputs are collinear is raised to this.
_MIN_VARIANCE = 1e-3
# The radius is this multiple of this quantile of the held-out clusters' largest distances.
_RADIUS_MULTIPLIER, _RADIUS_QUANTILE = 1.25, 0.99


class Support(Pytree):
    """A union of balls in whitened coordinates, which contains nearly all of a new episode like the log's."""

    _: dataclasses.KW_ONLY
    whitener: Float[AnyArray, "D D"]
    centers: Float[AnyArray, "m D"]
    radius: Float[AnyArray, ""]
    # In many dimensions the balls are large, so each input also has limits.
    limits: Float[AnyArray, "2 D"]
    # The estimated probability that such an episode leaves the region.
    exit_probability: Float[AnyArray, ""]

    def contains(self, inputs: Float[Array, "*n D"]) -> Bool[Array, "*n"]:
        points = inputs @ self.whitener
        squares = jnp.square(self.centers).sum(1) - 2 * points @ self.centers.T
        is_near = squares.min(-1) + jnp.square(points).sum(-1) <= self.radius**2
        return is_near & ((self.limits[0] <= inputs) & (inputs <= self.limits[1])).all(-1)


def fit_support(
    inputs: Float[np.ndarray, "n D"],
    is_indicator: Bool[np.ndarray, " D"],
    clusters: Int[np.ndarray, " n"],
    rng: np.random.Generator,
) -> Support:
    """Cover standardized `inputs`, with a radius that is calibrated on held-out clusters."""
    numeric = inputs * ~is_indicator
    variances, directions = np.linalg.eigh(numeric.T @ numeric / len(inputs))
    whitener = directions / np.sqrt(variances.clip(_MIN_VARIANCE)) @ directions.T
    whitener[is_indicator, is_indicator] = _INDICATOR_DISTANCE
    points = inputs @ whitener
    cluster_count = clusters.max() + 1

    def select_centers(rows: np.ndarray) -> np.ndarray:
        sample = points[rng.permutation(rows)[:_MAX_SAMPLE_ROWS]]
        return sample[select_farthest_points(sample, _CENTER_COUNT)]

    distances = np.zeros(cluster_count)
    is_held_out = rng.permutation(cluster_count)[clusters] % 2 == 0
    for mask in (is_held_out, ~is_held_out) if cluster_count > 1 else ():
        tree = scipy.spatial.KDTree(select_centers(np.flatnonzero(~mask)))
        np.maximum.at(distances, clusters[mask], tree.query(points[mask])[0])
    finite_distances = np.append(distances[distances < _INDICATOR_DISTANCE], 0)
    radius = _RADIUS_MULTIPLIER * np.quantile(finite_distances, _RADIUS_QUANTILE, method="higher") + 1e-3
    return Support(
        whitener=whitener,
        centers=pad_with_copies(select_centers(np.arange(len(points))), _CENTER_COUNT),
        radius=np.asarray(radius),
        limits=np.quantile(inputs, [0, 1], 0)
        + np.outer([-1, 1], _RANGE_MARGIN * np.ptp(inputs, axis=0) + 1e-6),
        exit_probability=np.asarray((np.count_nonzero(distances > radius) + 1) / (cluster_count + 1)),
    )
