"""Interval evaluation of a JAX function over a box of arguments.

A primitive without a rule gives an unbounded interval, so the result may be loose but is always valid.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jaxtyping import Array

from pkjax._src.core.fingerprints import get_open_jaxpr
from pkjax._src.core.tracing import convert_literal, interpret_jaxpr

_CALL_PRIMITIVES = {
    *("jit", "pjit", "closed_call", "remat2", "checkpoint"),
    *("custom_jvp_call", "custom_vjp_call"),
}
# Non-decreasing in every operand. Those on the first two lines only rearrange entries.
_INCREASING_PRIMITIVES = {
    *("broadcast_in_dim", "concatenate", "copy", "pad", "reshape", "rev", "slice", "split", "squeeze"),
    *("stack", "stop_gradient", "transpose", "unstack"),
    *("add", "add_any", "and", "atan", "cumsum", "erf", "exp", "expm1", "log", "log1p", "logistic", "max"),
    *("min", "or", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum", "sign", "tanh"),
}
# Non-increasing in the last operand, and non-decreasing in any other.
_DECREASING_PRIMITIVES = {"acos", "erfc", "ge", "gt", "neg", "not", "rsqrt", "sub"}


class Interval(NamedTuple):
    """Elementwise bounds. For booleans, `low` means certainly true and `high` means possibly true."""

    low: Array
    high: Array

    @staticmethod
    def from_value(x: "Interval | Array") -> "Interval":
        return x if isinstance(x, Interval) else Interval(x, x)

    def add_interval(self, other: "Interval") -> "Interval":
        return Interval(self.low + other.low, self.high + other.high)

    def multiply_interval(self, other: "Interval") -> "Interval":
        # An infinite endpoint represents large finite numbers, so its product with 0 is 0.
        corners = [jnp.where((a == 0) | (b == 0), 0, a * b) for a in self for b in other]
        return Interval(functools.reduce(jnp.minimum, corners), functools.reduce(jnp.maximum, corners))

    def bound_magnitude(self) -> "Interval":
        return Interval(jnp.maximum(jnp.maximum(self.low, -self.high), 0), jnp.maximum(-self.low, self.high))

    def discard_invalid_bounds(self, is_valid: Array) -> "Interval":
        return Interval(jnp.where(is_valid, self.low, -jnp.inf), jnp.where(is_valid, self.high, jnp.inf))


def _bound_integer_power(x: Interval, exponent: int) -> Interval:
    x = x if exponent % 2 else x.bound_magnitude()
    x = Interval(x.low ** abs(exponent), x.high ** abs(exponent))
    if exponent >= 0:
        return x
    return Interval(1 / x.high, 1 / x.low).discard_invalid_bounds((x.low > 0) | (x.high < 0))


def _bound_real_power(x: Interval, y: Interval) -> Interval:
    logs = Interval(*map(jnp.log, x.bound_magnitude())).multiply_interval(y)
    magnitude = Interval(*map(jnp.exp, logs))
    is_integer_power = (y.low == y.high) & (y.low % 1 == 0)
    may_be_negative = (x.low < 0) & (y.low % 2 == 1)
    low = jnp.where(may_be_negative, -magnitude.high, magnitude.low)
    high = jnp.where(may_be_negative & (x.high < 0), -magnitude.low, magnitude.high)
    return Interval(low, high).discard_invalid_bounds((x.low >= 0) | is_integer_power)


def _bound_sinusoid(function: Callable[[Array], Array], x: Interval) -> Interval:
    center, radius = function(x.low / 2 + x.high / 2), (x.high - x.low) / 2
    return Interval(jnp.fmax(center - radius, -1), jnp.fmin(center + radius, 1))


def _bound_dot_product(bind: Callable[..., Array], x: Interval, y: Interval) -> Interval:
    (x_center, x_radius), (y_center, y_radius) = (
        (z.low / 2 + z.high / 2, (z.high - z.low) / 2) for z in (x, y)
    )
    center = bind(x_center, y_center)
    radius = bind(jnp.abs(x_center), y_radius) + bind(x_radius, jnp.abs(y_center) + y_radius)
    return Interval(center - radius, center + radius)


def _bound_reduce_prod(bind: Callable[..., Array], x: Interval) -> Interval:
    center = x.low / 2 + x.high / 2
    radius = bind(x.bound_magnitude().high) - bind(jnp.abs(center))
    return Interval(bind(center) - radius, bind(center) + radius)


def _bound_select(condition: Interval, if_false: Interval, if_true: Interval) -> Interval:
    """Bound `select_n` by the union of the branches that `condition` may select."""
    endpoints = [jnp.where(flag, a, b) for flag in condition for a, b in zip(if_true, if_false, strict=True)]
    return Interval(jnp.minimum(endpoints[0], endpoints[2]), jnp.maximum(endpoints[1], endpoints[3]))


def _bound_equality(x: Interval, y: Interval) -> Interval:
    return Interval((x.low == y.high) & (x.high == y.low), (x.low <= y.high) & (y.low <= x.high))


_INTERVAL_RULES: dict[str, Callable[..., Interval]] = {
    "abs": Interval.bound_magnitude,
    "cos": functools.partial(_bound_sinusoid, jnp.cos),
    "div": lambda x, y: x.multiply_interval(_bound_integer_power(y, -1)),
    "eq": _bound_equality,
    "le": lambda x, y: Interval(x.high <= y.low, x.low <= y.high),
    "lt": lambda x, y: Interval(x.high < y.low, x.low < y.high),
    "mul": Interval.multiply_interval,
    "pow": _bound_real_power,
    "sin": functools.partial(_bound_sinusoid, jnp.sin),
    "sqrt": lambda x: Interval(*(jnp.sqrt(jnp.maximum(end, 0)) for end in x)),
    "square": lambda x: _bound_integer_power(x, 2),
}


def _bound_equation(equation: Any, operands: list[Any]) -> Any:
    """Return the output interval, a list of them, or None if the primitive has no rule."""
    name, params = equation.primitive.name, equation.params
    intervals = [*map(Interval.from_value, operands)]
    bind = functools.partial(equation.primitive.bind, **params)
    has_equal_operands = len(operands) == 2 and operands[0] is operands[1]
    # Integer overflow and truncating division would invalidate the rules.
    if any(jnp.issubdtype(variable.aval.dtype, jnp.integer) for variable in equation.outvars):
        return None
    if name == "sub" and has_equal_operands:
        return jnp.zeros_like(intervals[0].low)
    # Complex numbers have no order, so only the modulus has a bound.
    if any(jnp.issubdtype(x.aval.dtype, jnp.complexfloating) for x in (*equation.invars, *equation.outvars)):
        return _make_unbounded_interval(equation.outvars[0].aval).bound_magnitude() if name == "abs" else None
    if name == "mul" and has_equal_operands:
        return _bound_integer_power(intervals[0], 2)
    if name == "integer_pow":
        return _bound_integer_power(intervals[0], params["y"])
    if name == "dot_general":
        return _bound_dot_product(bind, *intervals)
    if name == "reduce_prod":
        return _bound_reduce_prod(bind, *intervals)
    if name == "select_n" and intervals[0].low.dtype == bool and len(intervals) == 3:
        return _bound_select(*intervals)
    if name in _INTERVAL_RULES:
        return _INTERVAL_RULES[name](*intervals)
    if name in _DECREASING_PRIMITIVES:
        intervals[-1] = Interval(*intervals[-1][::-1])
    elif not (
        name in _INCREASING_PRIMITIVES
        or (name == "convert_element_type" and params["new_dtype"] != np.bool_)
        or (name in ("dynamic_slice", "gather") and not any(isinstance(x, Interval) for x in operands[1:]))
    ):
        return None
    low, high = (bind(*endpoints) for endpoints in zip(*intervals, strict=True))
    return [*map(Interval, low, high)] if equation.primitive.multiple_results else Interval(low, high)


def _make_unbounded_interval(aval: Any) -> Interval:
    endpoints: Any = (False, True) if aval.dtype == bool else (-jnp.inf, jnp.inf)
    if jnp.issubdtype(aval.dtype, jnp.integer):
        endpoints = jnp.iinfo(aval.dtype).min, jnp.iinfo(aval.dtype).max
    return Interval(*(jnp.full(aval.shape, endpoint, aval.dtype) for endpoint in endpoints))


def _replace_nan_bounds(x: Any) -> Any:
    if not isinstance(x, Interval) or not jnp.issubdtype(x.low.dtype, jnp.floating):
        return x
    return Interval(jnp.fmax(x.low, -jnp.inf), jnp.fmin(x.high, jnp.inf))


def _bound_jaxpr(program: Jaxpr | ClosedJaxpr, arguments: Sequence[Any], cache: dict[Any, Any]) -> list[Any]:
    """`cache` gives equal subexpressions one result object, so that z - z is bounded by exactly 0."""

    def read_literal(literal: Literal) -> Array:
        value = convert_literal(literal)
        return cache.setdefault((np.asarray(literal.val).tobytes(), value.dtype, value.shape), value)

    def evaluate_equation(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        primitive, params = equation.primitive, equation.params
        if primitive.name in _CALL_PRIMITIVES:
            return _bound_jaxpr(params.get("jaxpr") or params["call_jaxpr"], operands, cache)
        has_interval = any(isinstance(operand, Interval) for operand in operands)
        result = _bound_equation(equation, operands) if has_interval else primitive.bind(*operands, **params)
        results = result if primitive.multiple_results else [result]
        if result is None:
            results = [_make_unbounded_interval(variable.aval) for variable in equation.outvars]
        # The cache keeps the operands alive, so that their ids are not reused.
        key = primitive, *params.items(), *map(id, operands)
        return cache.setdefault(key, ([*map(_replace_nan_bounds, results)], operands))[0]

    inputs = [*getattr(program, "consts", ()), *arguments]
    return interpret_jaxpr(get_open_jaxpr(program), inputs, read_literal, evaluate_equation)


def bound_function(function: Callable[[Array], Array], low: Array, high: Array) -> Interval:
    """Bound each entry of `function(z)`, up to rounding, over `low <= z <= high`."""
    program = jax.make_jaxpr(lambda z: function(z))(low)
    return Interval.from_value(_bound_jaxpr(program, [Interval(low, high)], {})[0])
