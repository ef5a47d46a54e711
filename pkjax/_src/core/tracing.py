"""Tracing of user functions to jaxprs, a jaxpr interpreter, and unrolling of short reductions.

Mapped over all pairs of points, a short reduction makes XLA store an [n, m, d] array and reduce its last
axis. Unrolled into separate terms, it fuses into one loop over the pairs, which is several times as fast.
Unrolling also removes casts to a dtype narrower than the points', since the bounds allow only for the
rounding of the points' dtype.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import DTypeLike

from pkjax._src.core.fingerprints import Fingerprint, compute_fingerprint, describe_array
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.validation import AnyArray, is_traced

T = TypeVar("T")

MAX_UNROLLED_TERMS = 32
_ELEMENTWISE_PRIMITIVES = {
    *("abs", "add", "convert_element_type", "cos", "div", "eq", "exp", "ge", "gt", "integer_pow", "le"),
    *("log", "log1p", "lt", "max", "min", "mul", "ne", "neg", "pow", "select_n", "sin", "sqrt", "square"),
    "sub",
}
_REDUCTION_OPERATORS: dict[str, Callable[..., jax.Array]] = {
    "reduce_sum": jnp.add,
    "reduce_prod": jnp.multiply,
    "reduce_and": jnp.logical_and,
}
# Primitives that accept any floating dtype and contain no jaxpr.
_PROMOTABLE_PRIMITIVES = {
    *_ELEMENTWISE_PRIMITIVES,
    *_REDUCTION_OPERATORS,
    *("acos", "asin", "atan", "erf", "expm1", "logistic", "rsqrt", "tanh"),
    *("broadcast_in_dim", "dot_general", "reduce_max", "reduce_min", "reshape", "slice", "squeeze"),
}


@dataclasses.dataclass(frozen=True)
class _FingerprintedJaxpr:
    fingerprint: Fingerprint
    # The leading inputs of the jaxpr are its constants.
    jaxpr: Any = dataclasses.field(compare=False)
    # None for each constant that is in `TracedFunction.captured_arrays`.
    constants: list[AnyArray | None] = dataclasses.field(compare=False)

    def __deepcopy__(self, memo: object) -> "_FingerprintedJaxpr":
        return self


def convert_literal(literal: Any) -> jax.Array:
    return jnp.asarray(literal.val, literal.aval.dtype)


def interpret_jaxpr(
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    read_literal: Callable[[Literal], T],
    evaluate_equation: Callable[[JaxprEqn, list[T]], Sequence[T]],
) -> list[T]:
    """Evaluate `jaxpr` on values of any type. `inputs` are its constants followed by its arguments."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read_atoms(atoms: Sequence[Var | Literal]) -> list[T]:
        return [read_literal(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        outputs = evaluate_equation(equation, read_atoms(equation.invars))
        values.update(zip(equation.outvars, outputs, strict=True))
    return read_atoms(jaxpr.outvars)


def _is_leaf_constant(value: AnyArray) -> bool:
    # As a leaf, a 64-bit constant would be rounded on entering a 32-bit trace.
    return is_traced(value) or value.dtype in (np.float32, np.int32, np.bool_)


class TracedFunction(Pytree):
    """A function stored as its jaxpr, so that its code and constants key the compilation cache.

    An equivalent lambda reuses compiled code, and a change to a captured variable never runs stale code.
    """

    code: _FingerprintedJaxpr = static()
    output_structure: Any = static()
    # Arrays that the function closes over. As leaves they can be batched and differentiated.
    captured_arrays: list[AnyArray]

    @staticmethod
    def create(function: Callable[..., Any], *examples: Any, trace_rules: bool = True) -> "TracedFunction":
        """Trace `function` on `examples`. `trace_rules` includes derivative rules in the fingerprint."""
        # A fresh lambda, because JAX caches traces by function identity.
        program, output_shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
        constants = [x if isinstance(x, jax.Array) else np.array(x) for x in program.consts]
        static_constants = [None if _is_leaf_constant(x) else x for x in constants]
        # A jaxpr may hold the values of its constvars, and those can be tracers.
        jaxpr = program.jaxpr.replace(constvars=[], invars=[*program.jaxpr.constvars, *program.jaxpr.invars])
        code = _FingerprintedJaxpr(
            compute_fingerprint(jaxpr, static_constants, trace_rules=trace_rules), jaxpr, static_constants
        )
        return TracedFunction(
            code, jax.tree.structure(output_shapes), [x for x in constants if _is_leaf_constant(x)]
        )

    def __call__(self, *args: Any) -> Any:
        jaxpr = self.code.jaxpr
        captured = iter(self.captured_arrays)

        def cast_input(value: Any, variable: Any) -> AnyArray:
            dtype = variable.aval.dtype
            return value if getattr(value, "dtype", None) == dtype else jnp.asarray(value, dtype)

        constants = [
            cast_input(next(captured), variable) if constant is None else constant
            for constant, variable in zip(self.code.constants, jaxpr.invars, strict=False)
        ]
        inputs = map(cast_input, jax.tree.leaves(args), jaxpr.invars[len(constants) :])
        return self.output_structure.unflatten(jax.core.eval_jaxpr(jaxpr, [], *constants, *inputs))

    def get_output_shapes(self) -> Any:
        avals = (variable.aval for variable in self.code.jaxpr.outvars)
        return self.output_structure.unflatten(
            jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals
        )

    def get_used_inputs(self, output_mask: Any = True) -> list[bool]:
        """Return whether the result can depend on each leaf of the arguments.

        `output_mask` is a pytree prefix of the result, whose flags select the outputs to consider.
        """
        flags = jax.tree.broadcast(output_mask, self.get_output_shapes())
        is_used = dce_jaxpr(self.code.jaxpr, jax.tree.leaves(flags))[1]
        return is_used[len(self.code.constants) :]

    def compute_fingerprint(self) -> tuple[Any, ...]:
        """Return a hashable key for the code together with the values of the captured arrays."""
        return self.code, *map(describe_array, self.captured_arrays)

    def has_same_trace(self, other: "TracedFunction") -> bool:
        """Return whether two traces of one function have the same equations and the same constants."""
        first, second = (
            (function.code.fingerprint.structure, *map(describe_array, function.captured_arrays))
            for function in (self, other)
        )
        return first == second


@functools.lru_cache(64)
def _get_cache_entry(fingerprint: Hashable) -> list["DualPrecisionFunction"]:
    """Return the list that stores the cached function for `fingerprint`. It is empty on a cache miss."""
    return []


class DualPrecisionFunction(Pytree):
    """A function traced in float32 and in float64. The dtype of its last argument selects the trace."""

    float32_trace: TracedFunction
    float64_trace: TracedFunction

    @staticmethod
    def create(function: Callable[..., Any], *examples: Any) -> "DualPrecisionFunction":
        """Trace `function` in float64, and in float32 too unless that trace equals a recent one.

        The leaves of `examples` are `jax.ShapeDtypeStruct`s, whose floating dtypes are replaced.
        """

        def trace_in_dtype(dtype: DTypeLike) -> TracedFunction:
            def replace_dtype(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
                return leaf.update(dtype=dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

            # An equation keeps the mesh that it was traced under, and `shard_map` evaluates under another.
            no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
            with no_mesh, jax.enable_x64(dtype == np.float64), jax.default_matmul_precision("highest"):
                return TracedFunction.create(
                    lambda *args: jnp.asarray(function(*args)), *jax.tree.map(replace_dtype, examples)
                )

        float64_trace = trace_in_dtype(np.float64)
        # A callback's result can change with no change in the trace, so it is never cached.
        is_cacheable = not is_traced(float64_trace) and not float64_trace.code.fingerprint.has_callbacks
        entry = _get_cache_entry(float64_trace.compute_fingerprint()) if is_cacheable else []
        if not entry:
            entry.append(DualPrecisionFunction(trace_in_dtype(np.float32), float64_trace))
        return entry[0]

    def __call__(self, *args: Any) -> Any:
        return (self.float64_trace if args[-1].dtype == np.float64 else self.float32_trace)(*args)


class _UnrolledValue(NamedTuple):
    array: Any
    # The indices of the points, 0 for x and 1 for y, that the value depends on.
    sources: frozenset[int] = frozenset()
    # The separately computed entries of a short vector that depends on both points.
    terms: list[jax.Array] | None = None

    def get_term(self, i: int) -> jax.Array:
        if self.terms is not None:
            return self.terms[i % len(self.terms)]
        return self.array[i % len(self.array)] if jnp.ndim(self.array) else self.array


def _cast_value(value: _UnrolledValue, dtype: DTypeLike) -> _UnrolledValue:
    if jnp.result_type(value.array) == dtype:
        return value
    terms = value.terms and [jnp.asarray(term, dtype) for term in value.terms]
    return _UnrolledValue(jnp.asarray(value.array, dtype), value.sources, terms)


def _promote_dtype(parameter: Any, dtype: DTypeLike) -> Any:
    """Return at least `dtype` for a floating dtype, and any other `parameter` unchanged."""
    is_floating = isinstance(parameter, np.dtype) and jnp.issubdtype(parameter, jnp.floating)
    return jnp.promote_types(parameter, dtype) if is_floating else parameter


def _evaluate_equation(jaxpr: Jaxpr, equation: JaxprEqn, operands: Sequence[_UnrolledValue]) -> list[Any]:
    inputs = {
        x: y.array for x, y in zip(equation.invars, operands, strict=True) if not isinstance(x, Literal)
    }
    equation_jaxpr = jaxpr.replace(
        constvars=[], invars=list(inputs), outvars=equation.outvars, eqns=[equation]
    )
    return jax.core.eval_jaxpr(equation_jaxpr, [], *inputs.values())


def _unroll_equation(
    jaxpr: Jaxpr, dtype: DTypeLike, equation: Any, operands: Sequence[_UnrolledValue]
) -> list[_UnrolledValue]:
    name = equation.primitive.name
    shape = equation.outvars[0].aval.shape if equation.outvars else None
    sources = frozenset().union(*(operand.sources for operand in operands))
    is_pairwise = len(sources) == 2
    if name == "jit" and is_pairwise:
        return _unroll_jaxpr(equation.params["jaxpr"], operands, dtype)
    is_promoted = is_pairwise and name in _PROMOTABLE_PRIMITIVES
    promote = functools.partial(_promote_dtype, dtype=dtype) if is_promoted else lambda parameter: parameter
    operands = [_cast_value(x, promote(y.aval.dtype)) for x, y in zip(operands, equation.invars, strict=True)]
    params = {key: promote(value) for key, value in equation.params.items()}
    bind = functools.partial(equation.primitive.bind, **params)

    terms = next((operand.terms for operand in operands if operand.terms), None)
    # Reductions in other dtypes may accumulate in a wider dtype, so they are not unrolled.
    dtypes = {str(x.aval.dtype) for x in (*equation.invars, *equation.outvars)} if terms else None
    if terms and shape == () and (name == "reduce_and" or dtypes in ({"float32"}, {"float64"})):
        if name in _REDUCTION_OPERATORS:
            return [_UnrolledValue(functools.reduce(_REDUCTION_OPERATORS[name], terms), sources)]
        if name == "dot_general":
            products = (operands[0].get_term(i) * operands[1].get_term(i) for i in range(len(terms)))
            return [_UnrolledValue(sum(products), sources)]

    arrays = (
        [bind(*(x.array for x in operands))] if is_promoted else _evaluate_equation(jaxpr, equation, operands)
    )
    is_unrollable = is_pairwise and name in _ELEMENTWISE_PRIMITIVES
    if is_unrollable and shape and len(shape) == 1 and shape[0] <= MAX_UNROLLED_TERMS:
        # Dead code elimination removes whichever of the vector and its terms is unused.
        terms = [bind(*(x.get_term(i) for x in operands)) for i in range(shape[0])]
        return [_UnrolledValue(arrays[0], sources, terms)]
    return [_UnrolledValue(array, sources) for array in arrays]


def _unroll_jaxpr(
    program: ClosedJaxpr, arguments: Sequence[_UnrolledValue], dtype: DTypeLike
) -> list[_UnrolledValue]:
    return interpret_jaxpr(
        program.jaxpr,
        [*map(_UnrolledValue, program.consts), *arguments],
        lambda literal: _UnrolledValue(convert_literal(literal)),
        functools.partial(_unroll_equation, program.jaxpr, dtype),
    )


def call_unrolled(function: Callable[[Any, Any], Any], x: jax.Array, y: jax.Array) -> jax.Array:
    """Evaluate `function(x, y)` for two points [d], with reductions over short vectors unrolled."""
    program = jax.make_jaxpr(lambda x, y: jnp.asarray(function(x, y)))(x, y)
    arguments = _UnrolledValue(x, frozenset([0])), _UnrolledValue(y, frozenset([1]))
    return _unroll_jaxpr(program, arguments, x.dtype)[0].array
