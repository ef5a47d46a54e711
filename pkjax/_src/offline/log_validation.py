"""Validate a log against a model, and map its rows to the model's indices."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from pkjax._src.core.dataframes import check_column_names, check_column_order
from pkjax._src.core.rows import find_row_indices
from pkjax._src.core.validation import AnyArray, as_positive_int, check_concrete
from pkjax._src.domains import Box
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.binding import bind_and_check_kernel
from pkjax._src.learning.default_kernels import build_default_log_kernel
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.conversion import (
    ActionSpace,
    convert_lists_to_arrays,
    get_action_dim,
    get_mapping_names,
    validate_actions,
)
from pkjax._src.mdp.environment import BoundedEnvironment
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.simulator import FiniteSimulator, Simulator

DynamicsModel = FiniteMDP | Simulator | None

EXACT_TRANSITIONS_ASSUMPTION = "the model's transitions are exact"


def validate_model(model: object, horizon: int | None) -> DynamicsModel:
    """Return the model, with its horizon replaced by `horizon` if that is given."""
    model = model.mdp if isinstance(model, FiniteSimulator) else model
    if not isinstance(model, DynamicsModel):
        raise TypeError(
            "model must be a FiniteMDP, a Simulator or None, as from pk.envs.finite or pk.envs.simulator; "
            f"got {type(model).__name__}. With None, a model is fitted to the log and its error is included"
        )
    check_concrete("model", model)
    if model is None or horizon is None or (horizon := as_positive_int(horizon, "horizon")) == model.horizon:
        return model
    if isinstance(model, Simulator):
        return dataclasses.replace(model, horizon=horizon)

    def truncate_steps(table: AnyArray | None, stationary_ndim: int) -> AnyArray | None:
        if table is None or table.ndim == stationary_ndim:
            return table
        if horizon > len(table):
            raise ValueError(
                f"horizon is {horizon}, but the model varies by step and has only {len(table)} steps"
            )
        return table[:horizon]

    return model._replace(
        horizon=horizon,
        transitions=truncate_steps(model.transitions, 3),
        rewards=truncate_steps(model.rewards, 2),
        ends=truncate_steps(model.ends, 2),
    )


def check_log_actions(log: Transitions, space: ActionSpace) -> None:
    """The log's Box may contain `space`, as when it was widened for a Minari data set's unclipped actions."""
    log_space = log.action_space
    if isinstance(log_space, Box) and isinstance(space, Box) and log_space.dim == space.dim:
        space = log_space if ((log_space.low <= space.low) & (space.high <= log_space.high)).all() else space
    validate_actions(log.points[:, -get_action_dim(log_space) :], space, "the log's actions")


def check_log_against_simulator(log: Transitions, simulator: Simulator) -> None:
    """Check the log's actions, and its column names against the keys of the simulator's observations."""
    check_log_actions(log, simulator.actions)
    if log.column_names:
        state = convert_lists_to_arrays(simulator.initial(jax.random.key(0)))
        check_column_names(log, get_mapping_names(simulator.observe(state)), "transitions")  # type: ignore[misc]


def check_log_against_environment(log: Transitions, env: BoundedEnvironment) -> None:
    """Check the log's actions and columns, before any step is taken."""
    check_log_actions(log, env.actions)
    if (column_count := log.observations.shape[1]) != env.feature_count:
        raise ValueError(
            f"the log's observations have {column_count} column(s), but the environment's have "
            f"{env.feature_count}"
        )
    if log.column_names:
        check_column_names(log, env.column_names, "transitions")


def bind_simulator_kernel(
    kernel: Any, log: Transitions, space: ActionSpace, log_points: AnyArray, simulator_points: AnyArray
) -> Kernel:
    """Bind `kernel` to both sets of pairs. The default is the log's kernel for the simulator's `space`."""
    kernel = build_default_log_kernel(log, space) if kernel is None else kernel
    return bind_and_check_kernel(
        kernel, **{"the log's pairs": log_points, "the simulator's": simulator_points}
    )


def find_log_pair_indices(log: Transitions, mdp: FiniteMDP) -> Int[np.ndarray, " N"]:
    """Return each row's index in `mdp.points`."""
    check_log_actions(log, mdp.shape[1])
    check_column_order(log, [mdp], "transitions")
    for encoding in mdp.get_encodings(prefer_indices=log.states is not None):
        if (states := find_row_indices(np.asarray(log.observations), np.asarray(encoding))) is not None:
            return states * mdp.shape[1] + log.actions.reshape(-1).astype(int)
    raise ValueError(
        f"the log's observations must all be among the {mdp.shape[0]} states, as rows of their "
        f"{mdp.features.shape[1]} feature(s) or as indices"
    )
