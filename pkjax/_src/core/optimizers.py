"""Optax optimizers with one calling convention, compared by value so that they share compiled code."""

import contextlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
import optax

from pkjax._src.core.fingerprints import UnknownStateError, describe_closure
from pkjax._src.core.tracing import TracedFunction


def _compute_optimizer_key(optimizer: optax.GradientTransformation) -> Hashable:
    """Prefer the closure to a trace on example parameters: masks and factored moments depend on shapes."""
    with contextlib.suppress(UnknownStateError):
        return describe_closure((optimizer.init, optimizer.update))

    def take_step(params: optax.Params) -> Any:
        adapted = _adapt_optimizer(optimizer)
        return adapted.update(
            params, adapted.init(params), params, value=params.sum(), grad=params, value_fn=sum
        )

    # This key equals only that of the same optimizer. The trace shows whether its captured state has changed.
    with contextlib.suppress(Exception):
        trace = TracedFunction.create(take_step, np.zeros(2))
        return optimizer.init, optimizer.update, trace.compute_fingerprint()
    return optimizer.init, optimizer.update


def _is_lookahead_state(node: object) -> bool:
    return isinstance(node, optax.LookaheadState)


def _call_update(optimizer: optax.GradientTransformation, *args: Any, **line_search_args: Any) -> Any:
    """Try each set of extra arguments, since the signature of a chain doesn't show which it accepts."""
    if not isinstance(optimizer, optax.GradientTransformationExtraArgs | optax.MultiSteps):
        return optimizer.update(*args)
    value_fn = line_search_args["value_fn"]
    sophia_args = {"obj_fn": value_fn}
    sam_args = {"grad_fn": lambda params, _: jax.grad(value_fn)(params)}
    errors = []
    for extra_args in line_search_args, sophia_args, sam_args:
        try:
            return optimizer.update(*args, **extra_args)
        except (TypeError, ValueError) as error:
            errors.append(error)
    raise errors[0]


def _adapt_optimizer(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wrap `optimizer` to take plain parameters and the extra arguments `value`, `grad` and `value_fn`."""

    def init(params: optax.Params) -> Any:
        # `lookahead` logs a warning if given plain parameters.
        is_lookahead = getattr(optimizer.init, "__module__", None) == optax.lookahead.__module__
        state = optimizer.init(optax.LookaheadParams.init_synced(params) if is_lookahead else params)
        has_slow_params = any(map(_is_lookahead_state, jax.tree.leaves(state, _is_lookahead_state)))
        return state, params if has_slow_params else None

    def update(
        gradient: optax.Updates, state: optax.OptState, params: optax.Params, **extra_args: Any
    ) -> Any:
        inner_state, slow_params = state
        params = params if slow_params is None else optax.LookaheadParams(params, slow_params)
        updates, inner_state = _call_update(optimizer, gradient, inner_state, params, **extra_args)
        if slow_params is None:
            return updates, (inner_state, None)
        return updates.fast, (inner_state, optax.apply_updates(slow_params, updates.slow))

    return optax.GradientTransformationExtraArgs(init, update)


class _Optimizer(optax.GradientTransformationExtraArgs):
    """Equal to another if both run the same code on the same values. `update` accepts extra arguments."""

    fingerprint: Hashable

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Optimizer) and self.fingerprint == other.fingerprint

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __deepcopy__(self, memo: object) -> "_Optimizer":
        return self


def as_optimizer(value: object) -> _Optimizer:
    """Wrap an optax optimizer. One that reads an object with unknown state is equal only to itself."""
    if isinstance(value, _Optimizer):
        return value
    if not isinstance(value, optax.GradientTransformation | optax.MultiSteps):
        raise TypeError(f"optimizer must be an optax optimiser, such as optax.adam(0.1); got {value!r}")
    init, update = _adapt_optimizer(value)

    def check_and_init(params: optax.Params) -> Any:
        # If a captured variable has changed, the code being traced must not be reused under the old key.
        if _compute_optimizer_key(value) != optimizer.fingerprint:
            optimizer.fingerprint = object()
        return init(params)

    optimizer = _Optimizer(check_and_init, update)
    optimizer.fingerprint = _compute_optimizer_key(value)
    return optimizer
