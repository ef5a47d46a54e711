"""Cache keys for user code: equal keys mean that compiled code is interchangeable.

User code is identified by its jaxpr. Closures are inspected only where no jaxpr exists: for a host callback,
and for an optimizer, whose trace depends on shapes that are not known yet.
"""

import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

# The module-level objects of these packages are assumed to be constant.
CONSTANT_PACKAGES = {"builtins", "chex", "functools", "jax", "jaxlib", "math", "numpy", "optax"}
_SCALAR_TYPES = type(None), bool, int, float, complex, str, bytes
# The functions whose derivative rules are being described. It ends the recursion where a rule calls its
# function. None skips all rules.
_RuleNames = tuple[str, ...] | None


class UnknownStateError(ValueError):
    """A closure reads an object whose state can't be inspected."""


def get_open_jaxpr(program: Any) -> Jaxpr:
    """Return the `Jaxpr` of a `ClosedJaxpr`, or `program` itself if it is a `Jaxpr`."""
    return getattr(program, "jaxpr", program)


def describe_array(value: Any) -> Hashable:
    """Return the dtype, shape and bytes. A tracer has no bytes."""
    if isinstance(value, jax.core.Tracer):
        return value.dtype, value.shape
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        return value.dtype, describe_array(jax.random.key_data(value))
    array = np.asarray(value)
    return array.dtype, array.shape, getattr(value, "weak_type", False), array.tobytes()


def get_package(value: object) -> str:
    """Return the top-level package that defines a module, class or function."""
    module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(module).partition(".")[0]


def _iterate_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_names(constant)


def _read_cell(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        # The enclosing function never assigned the variable.
        return ()


def get_function_inputs(function: types.FunctionType) -> tuple[Any, ...]:
    """Return the values that `function` can read, other than its arguments."""
    module = function.__globals__.get("__name__", "")
    scope = function.__globals__
    cells = tuple(map(_read_cell, function.__closure__ or ()))
    if module.startswith(("jax.", "optax.")):
        # These packages never update a dict that they close over.
        scope = {}
        cells = tuple(tuple(x.items()) if type(x) is dict else (x,) for cell in cells for x in cell)
    global_values = {name: scope[name] for name in _iterate_names(function.__code__) if name in scope}
    mappings = function.__kwdefaults__ or {}, global_values, vars(function)
    return module, function.__defaults__, cells, *(tuple(mapping.items()) for mapping in mappings)


def describe_closure(value: Any, by_reference: bool = False, parents: tuple[int, ...] = ()) -> Any:
    """Return the code in `value` and the values that it reads, or raise `UnknownStateError`.

    With `by_reference`, a mutable object is described by its id, so the key is valid only while it is alive.
    """
    if id(value) in parents:
        return "parent", parents.index(id(value))
    describe_child = functools.partial(
        describe_closure, by_reference=by_reference, parents=(*parents, id(value))
    )
    is_constant = get_package(value) in CONSTANT_PACKAGES
    if type(value) in _SCALAR_TYPES:
        # Unlike ==, repr distinguishes 1 from 1.0, and 0.0 from -0.0.
        return repr(value)
    if isinstance(value, tuple) or (type(value) is list and not by_reference):
        return type(value), *map(describe_child, value)
    if isinstance(value, functools.partial):
        return type(value), describe_child((value.func, value.args, *value.keywords.items()))
    if isinstance(value, types.MethodType):
        return describe_child((value.__func__, value.__self__))
    if isinstance(value, types.FunctionType):
        if is_constant and "<locals>" not in value.__qualname__ and not value.__closure__:
            return value
        return value.__code__, describe_child(get_function_inputs(value))
    is_named = hasattr(value, "__name__") and isinstance(getattr(value, "__self__", np), types.ModuleType)
    if isinstance(value, np.dtype | np.ufunc | jax.tree_util.PyTreeDef) or (is_named and is_constant):
        return value
    if get_package(type(value)) == "optax" and hasattr(value, "__dict__"):
        return type(value), describe_child(tuple(vars(value).items()))
    if is_constant and dataclasses.is_dataclass(value):
        return type(value), describe_child(
            tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        )
    if by_reference:
        # A callback can use only the shape and dtype of a tracer that it closes over.
        is_described_by_value = isinstance(value, jax.core.Tracer | np.generic)
        return describe_array(value) if is_described_by_value else id(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(value, jax.core.Tracer):
        return type(value), describe_array(value)
    if type(value) is dict:
        return dict, *map(describe_child, value.items())
    raise UnknownStateError(f"a {type(value).__name__} may have mutable state")


class _Callback:
    """A host callback, compared by its current state, since compiled code calls the one that was traced."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Callback) and (
            self.function is other.function
            or describe_closure(self.function, True) == describe_closure(other.function, True)
        )


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Identifies a jaxpr, with its constants and its custom derivative rules."""

    structure: Hashable
    # The derivative rules, and the equations' parameters that are objects, such as callbacks and shardings.
    objects: list[Any] = dataclasses.field(hash=False)

    @property
    def has_callbacks(self) -> bool:
        return any(isinstance(value, _Callback) for value in self.objects)


def _trace_derivative_rule(jaxpr: Jaxpr, equation: JaxprEqn) -> Any:
    """Return the jaxpr and the constants of a `custom_jvp` or `custom_vjp` rule."""
    constant_count = equation.params["num_consts"]
    avals = [variable.aval for variable in equation.invars]
    if equation.primitive.name == "custom_jvp_call":
        return equation.params["jvp_jaxpr_fun"].call_wrapped(*[False] * (len(avals) - constant_count))[:2]
    primal = get_open_jaxpr(equation.params["call_jaxpr"])
    call = equation.replace(invars=list(primal.invars))
    call_jaxpr = jaxpr.replace(constvars=[], invars=call.invars, outvars=call.outvars, eqns=[call])

    def compute_vjp(*args: Any) -> Any:
        def evaluate_call(*inputs: Any) -> list[Any]:
            outputs = jax.core.eval_jaxpr(call_jaxpr, [], *args[:constant_count], *inputs)
            return [output for output in outputs if jnp.issubdtype(output.dtype, jnp.inexact)]

        outputs, vjp = jax.vjp(evaluate_call, *args[constant_count:])
        return vjp(outputs)

    return jax.make_jaxpr(compute_vjp)(*avals)


def _describe_parameter(value: Any, objects: list[Any], rules: _RuleNames) -> Any:
    if type(value) in _SCALAR_TYPES or isinstance(value, np.dtype | enum.Enum):
        return value
    if isinstance(value, tuple | list):
        return tuple([_describe_parameter(item, objects, rules) for item in value])
    if hasattr(value, "eqns"):
        constants = tuple(map(describe_array, getattr(value, "consts", ())))
        return constants, _describe_jaxpr(get_open_jaxpr(value), objects, rules)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return describe_array(value)
    is_function = isinstance(value, types.FunctionType | functools.partial)
    is_callback = is_function or (callable(value) and dataclasses.is_dataclass(value))
    objects.append(_Callback(value) if is_callback else value)
    return type(value)


def _describe_derivative_rule(jaxpr: Jaxpr, equation: JaxprEqn, objects: list[Any], rules: _RuleNames) -> Any:
    primal = equation.params["call_jaxpr"]
    if rules is None or (name := get_open_jaxpr(primal).debug_info.func_src_info) in rules:
        return None
    try:
        rule = _trace_derivative_rule(jaxpr, equation)
    except Exception as error:
        # The rule raises again if the function is ever differentiated.
        return type(error)
    return _describe_parameter(rule, objects, (*rules, name))


def _describe_jaxpr(jaxpr: Jaxpr, objects: list[Any], rules: _RuleNames) -> Any:
    indices: dict[Var, int] = {}

    def define_variables(variables: Sequence[Var]) -> Hashable:
        for variable in variables:
            indices.setdefault(variable, len(indices))
        return tuple([variable.aval for variable in variables])

    def describe_atoms(atoms: Sequence[Var | Literal]) -> Hashable:
        return tuple(
            [(x.aval, describe_array(x.val)) if isinstance(x, Literal) else indices[x] for x in atoms]
        )

    parts: list[Hashable] = [define_variables([*jaxpr.constvars, *jaxpr.invars])]
    for equation in jaxpr.eqns:
        parameters = tuple(equation.params.items())
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            parameters = equation.params["call_jaxpr"]
            objects.append(_describe_derivative_rule(jaxpr, equation, objects, rules))
        description = _describe_parameter(parameters, objects, rules)
        parts.append(
            (
                equation.primitive,
                description,
                describe_atoms(equation.invars),
                define_variables(equation.outvars),
            )
        )
    return *parts, describe_atoms(jaxpr.outvars)


def compute_fingerprint(*values: Any, trace_rules: bool = True) -> Fingerprint:
    """Return the fingerprint of jaxprs, arrays and lists of them. `trace_rules` includes derivative rules."""
    objects: list[Any] = []
    return Fingerprint(_describe_parameter(values, objects, () if trace_rules else None), objects)
