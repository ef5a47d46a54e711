"""A jaxpr interpreter for compiled code that calls simulators which JAX cannot trace.

A `pure_callback` can deadlock if it calls JAX, as any function of a random key may. So the control flow
around a host call runs in Python, and only the sequences of equations between calls are compiled.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive, Var
from jax.interpreters import mlir

from pkjax._src.core.precision import jit_highest_precision
from pkjax._src.core.tracing import convert_literal
from pkjax._src.core.validation import is_traced

T = TypeVar("T")
# Maps the values of a jaxpr's or an equation's inputs to those of its outputs.
_JaxprRunner = Callable[..., Sequence[Any]]


def _raise_untraceable(reason: str = "") -> NoReturn:
    raise TypeError(
        "a simulator that JAX can't trace is searched outside jit, vmap and grad only: write it with "
        "jax.numpy, or search first and pass the result's rho to pk.response" + (reason and f" ({reason})")
    )


_host_call_p = Primitive("pkjax_on_host")
_host_call_p.multiple_results = True
_host_call_p.def_abstract_eval(lambda *_, function, shapes: [jax.core.ShapedArray(*pair) for pair in shapes])
mlir.register_lowering(_host_call_p, lambda *_, **__: _raise_untraceable())


class HostCaller:
    """Marks a pytree node whose methods use `call_on_host`."""

    def explain_fallback(self) -> str:
        """Return why JAX cannot trace the functions that this node calls."""
        raise NotImplementedError


def call_on_host(
    function: _JaxprRunner, shapes: Sequence[tuple[tuple[int, ...], np.dtype]], *arrays: jax.Array
) -> Sequence[jax.Array]:
    """Call `function(*arrays)` inside `jit_with_host_calls`. `shapes` has each result's shape and dtype."""
    return _host_call_p.bind(*arrays, function=function, shapes=tuple(shapes))


def _get_open_jaxpr(program: Any) -> Any:
    return getattr(program, "jaxpr", program)


def _has_host_call(equation: JaxprEqn) -> bool:
    return equation.primitive is _host_call_p or any(
        _has_host_call(inner_equation)
        for param in jax.tree.leaves(equation.params)
        for inner_equation in getattr(_get_open_jaxpr(param), "eqns", ())
    )


def _make_while_runner(equation: JaxprEqn) -> _JaxprRunner:
    run_cond, run_body = (_make_jaxpr_runner(equation.params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
    # The inputs are the condition's constants, the body's constants and the carry.
    body_start = equation.params["cond_nconsts"]
    carry_start = len(equation.invars) - len(equation.outvars)

    def run_while(*inputs: Any) -> Sequence[Any]:
        carry: Sequence[Any] = inputs[carry_start:]
        while run_cond(*inputs[:body_start], *carry)[0]:
            carry = run_body(*inputs[body_start:carry_start], *carry)
        return carry

    return run_while


def _count_equal_shapes(outer_atoms: Sequence[Any], inner_atoms: Sequence[Any]) -> int:
    return sum(a.aval.shape == b.aval.shape for a, b in zip(outer_atoms, inner_atoms, strict=True))


def _make_scan_runner(equation: JaxprEqn) -> _JaxprRunner:
    run_body = _make_jaxpr_runner(equation.params["jaxpr"])
    body = _get_open_jaxpr(equation.params["jaxpr"])
    # The inputs are the constants, the carry and the scanned arrays. Only the last lose an axis in the body.
    carry_end = _count_equal_shapes(equation.invars, body.invars)
    carry_count = _count_equal_shapes(equation.outvars, body.outvars)
    carry_start = carry_end - carry_count

    def run_scan(*inputs: Any) -> Sequence[Any]:
        carry: Sequence[Any] = inputs[carry_start:carry_end]
        outputs = []
        for i in range(equation.params["length"]):
            results = run_body(*inputs[:carry_start], *carry, *(x[i] for x in inputs[carry_end:]))
            carry = results[:carry_count]
            outputs.append(results[carry_count:])
        return [*carry, *map(jnp.stack, zip(*outputs, strict=True))]

    return run_scan


def _make_equation_runner(equation: JaxprEqn) -> _JaxprRunner:
    params = equation.params
    match equation.primitive.name:
        case _host_call_p.name:
            return params["function"]
        case "while":
            return _make_while_runner(equation)
        case "scan":
            return _make_scan_runner(equation)
        case "cond":
            branches = list(map(_make_jaxpr_runner, params["branches"]))
            return lambda index, *inputs: branches[int(index)](*inputs)
    return _make_jaxpr_runner(params.get("jaxpr") or params["call_jaxpr"])


def _get_unique_variables(atoms: Iterable[Var | Literal]) -> list[Var]:
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal)))


def _compile_segment(jaxpr: Any, equations: list[JaxprEqn]) -> tuple[list[Var], list[Var], _JaxprRunner]:
    """Return the inputs, the outputs and a jitted runner of consecutive `equations` of `jaxpr`."""
    equation_ids = set(map(id, equations))
    defined = {variable for equation in equations for variable in equation.outvars}
    used_inside = (atom for equation in equations for atom in equation.invars)
    used_outside = (atom for other in jaxpr.eqns if id(other) not in equation_ids for atom in other.invars)
    invars = [variable for variable in _get_unique_variables(used_inside) if variable not in defined]
    outvars = [
        variable for variable in _get_unique_variables([*used_outside, *jaxpr.outvars]) if variable in defined
    ]
    segment = jaxpr.replace(constvars=[], invars=invars, outvars=outvars, eqns=equations)
    return invars, outvars, jax.jit(functools.partial(jax.core.eval_jaxpr, segment, []))


@functools.lru_cache(64)
def _make_jaxpr_runner(program: Any) -> _JaxprRunner:
    jaxpr = _get_open_jaxpr(program)
    stages = []
    for has_host_call, equations in itertools.groupby(jaxpr.eqns, _has_host_call):
        if has_host_call:
            stages += [(eqn.invars, eqn.outvars, _make_equation_runner(eqn)) for eqn in equations]
        else:
            stages.append(_compile_segment(jaxpr, list(equations)))

    def run_jaxpr(*arguments: Any) -> Sequence[Any]:
        inputs = [*getattr(program, "consts", ()), *arguments]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read_atoms(atoms: Iterable[Var | Literal]) -> list[Any]:
            return [convert_literal(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for invars, outvars, run_stage in stages:
            values.update(zip(outvars, run_stage(*read_atoms(invars)), strict=True))
        return read_atoms(jaxpr.outvars)

    return run_jaxpr


def _is_host_caller(node: object) -> bool:
    return isinstance(node, HostCaller)


def jit_with_host_calls(function: Callable[..., T]) -> Callable[..., T]:
    """Like `jit_highest_precision`, for a function whose arguments may contain a `HostCaller`."""
    jitted = jit_highest_precision(function)
    make_jaxpr = jax.make_jaxpr(jax.default_matmul_precision("highest")(function), return_shape=True)

    @functools.wraps(function)
    def call(*args: Any) -> T:
        host_caller = next(filter(_is_host_caller, jax.tree.leaves(args, _is_host_caller)), None)
        if host_caller is None:
            return jitted(*args)
        if is_traced(args):
            _raise_untraceable(host_caller.explain_fallback())
        with jax.core.eval_context():
            program, output_shapes = make_jaxpr(*args)
            outputs = _make_jaxpr_runner(program)(*jax.tree.leaves(args))
            return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)

    return call
