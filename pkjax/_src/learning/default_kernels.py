"""Default kernels on state-action pairs."""

import math

import numpy as np
from jaxtyping import Float

from pkjax._src.core.validation import AnyArray
from pkjax._src.domains import Box
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.dot_product import Chebyshev
from pkjax._src.kernels.lengthscales import compute_std_lengthscale
from pkjax._src.kernels.stationary import Delta, Laplace, StateAction
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.conversion import ActionSpace
from pkjax._src.measures import make_uniform_weights

_MAX_CHEBYSHEV_DEGREE = 10
_MAX_ACTION_FEATURES = 96


def is_index_encoding(features: Float[AnyArray, "S d"]) -> bool:
    """Return whether each state's only feature is its index, which carries no notion of similarity."""
    return np.array_equal(features, np.arange(len(features))[:, None])


def build_default_kernel(
    observations: Float[AnyArray, "n d"],
    weights: Float[AnyArray, " n"],
    space: ActionSpace,
    *,
    indices: bool = False,
) -> Kernel:
    """Return a `StateAction` kernel. `indices` says that the observations are state indices.

    Value functions are not smooth in the state, so the state kernel is `Laplace`. Over a box of actions the
    kernel has finite rank, which makes maximization cheap.
    """
    state_kernel = Delta() if indices else Laplace(compute_std_lengthscale(observations, weights))
    if not isinstance(space, Box):
        return StateAction(state_kernel)
    degrees = range(_MAX_CHEBYSHEV_DEGREE, 2, -1)
    degree = next((p for p in degrees if math.comb(space.dim + p, p) <= _MAX_ACTION_FEATURES), 2)
    return StateAction(state_kernel, Chebyshev(space, degree), space.dim)


def build_default_log_kernel(log: Transitions, space: ActionSpace | None = None) -> Kernel:
    """Return the default kernel for the log's observations and `space`, by default the log's action space."""
    space = log.action_space if space is None else space
    weights = make_uniform_weights(len(log))
    return build_default_kernel(log.observations, weights, space, indices=log.states is not None)
