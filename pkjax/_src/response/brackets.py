"""`Response`, and the base classes of results with a lower and an upper bound."""

import dataclasses
import operator
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from pkjax._src.core.precision import cast_to_default, get_unit_roundoff
from pkjax._src.core.pytree import Pytree, format_array, has_concrete_leaves, take_rows
from pkjax._src.core.validation import AnyArray, get_array_namespace
from pkjax._src.kernels.gram import Expansion
from pkjax._src.response.solve import forbid_output_derivatives
from pkjax._src.solvers.ridge_solvers import SolverStats

# A scalar, or one value for each eps. `vmap` adds leading axes.
_Values: TypeAlias = Float[AnyArray, "*E"]


def round_outward(
    lower: _Values | np.floating, upper: _Values | np.floating, max_margin: float | Float[AnyArray, ""] = 1.0
) -> tuple[_Values, _Values]:
    """Round non-negative bounds to JAX's default precision, such that they still hold.

    A trace has already rounded the bounds, and may have rounded the caller's inputs. The relative margin
    always covers the former. It usually covers the latter, but does not exceed `max_margin` to do so.
    """
    if not isinstance(lower, jax.core.Tracer):
        return cast_to_default(lower, toward=-np.inf), cast_to_default(upper, toward=np.inf)
    roundoff = get_unit_roundoff(lower)
    margin = jnp.clip(max_margin, 4 * roundoff, 256 * roundoff).astype(lower.dtype)
    return lower * (1 - margin), upper * (1 + margin)


class Bracket(Pytree):
    """A result whose true value lies between `lower` and `upper`.

    For an array of `eps` the fields have a leading axis, and `result[i]` is the result for `eps[i]`.

    Attributes:
        lower: The lower bound.
        eps: The perturbation scale.
        worst_case_rounding: Whether the bounds cover worst-case rounding errors. False only in a trace on
            a TPU, where the rounding errors of float32 are assumed to be independent.
    """

    lower: _Values
    _upper: _Values
    eps: _Values
    worst_case_rounding: Bool[AnyArray, "*E"] | np.bool_

    @property
    def upper(self) -> _Values:
        """The upper bound."""
        return self._upper

    @classmethod
    def stack_results(cls, results: list[Self]) -> Self:
        """Combine the results for each eps: arrays gain a leading axis, and other fields become tuples."""

        def stack_field(name: str) -> Any:
            values = tuple(vars(result)[name] for result in results)
            if all(value is None for value in values):
                return None
            if not all(hasattr(value, "dtype") and value.shape == values[0].shape for value in values):
                return values
            xp = jnp if isinstance(values[0], jax.Array) else get_array_namespace(values)
            return xp.stack(values)

        return cls._create_unchecked(**{name: stack_field(name) for name in vars(results[0])})

    def __len__(self) -> int:
        if np.ndim(self.lower) == 0:
            raise TypeError(
                "this result is for one eps and has no length; pass a 1-D array of eps to index it"
            )
        return len(self.lower)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Self:
        if not isinstance(index, tuple):
            return self._select_index(
                index if isinstance(index, slice) else range(len(self))[operator.index(index)]
            )
        if any(isinstance(entry, slice) for entry in index[:-1]):
            raise TypeError(f"only the last entry of a result's index may be a slice; got {index}")
        return self[index[0]][index[1:]] if index else self

    def _select_index(self, index: int | slice) -> Self:
        # A tuple has an entry for each eps. A further axis in front of that one comes from vmap.
        is_eps_axis = np.ndim(self.lower) == 1

        def select_field(value: Any) -> Any:
            if is_eps_axis and type(value) is tuple:
                return value[index]
            # A scalar flag applies to every index.
            return value if isinstance(value, np.bool_) else take_rows(value, index)

        return self._create_unchecked(**{name: select_field(value) for name, value in vars(self).items()})

    def _format_repr(self, **fields: Any) -> str:
        fields = {"lower": self.lower, "upper": self._upper, **fields}
        if has_concrete_leaves(self.worst_case_rounding) and not np.all(self.worst_case_rounding):
            fields["worst_case_rounding"] = False
        entries = (f"{name}={format_array(value)}" for name, value in fields.items() if value is not None)
        return f"{type(self).__name__}({', '.join(entries)})"


class SearchBracket(Bracket):
    """The bounds from a search. `upper` always holds, and `lower` holds under the stated conditions.

    Attributes:
        level: The probability that `lower` holds. It is below 1 if `lower` comes from sampled episodes.
        assumed_peak: The limit on k(z, z) that `lower` assumes, which is the largest value observed. It is
            infinite if no such assumption was needed.
    """

    level: _Values | np.float64
    assumed_peak: _Values | np.float64

    def _format_repr(self, **fields: Any) -> str:
        for name, default in {"level": 1, "assumed_peak": np.inf}.items():
            value = getattr(self, name)
            fields[name] = value if not has_concrete_leaves(value) or np.any(value != default) else None
        return super()._format_repr(**fields)


class Response(Bracket):
    """The result of `response`.

    For an array of `eps` the fields have a leading axis, and `result[i]` is the result for `eps[i]`.

    Attributes:
        value: The response R(rho) of eq. (38). It is differentiable.
        lower: A certified lower bound on the response, as `upper` is a certified upper bound.
        eps: The perturbation scale.
        converged: Whether `upper - lower <= rtol * lower`.
        worst_case_rounding: Whether the bounds cover worst-case rounding errors. False only in a trace on
            a TPU.
        stats: The solver that produced the result, and its step count. None for a Banach space, and for a
            result loaded from a file that does not record them.

    Example:
        >>> r = pk.response(pk.Measure([0]), pk.Measure([0, 1, 2]), kernel=pk.kernels.Delta(), eps=0.1)
        >>> bool(r.converged), r.g.shape, r.witness([0, 1]).shape
        (True, (3,), (2,))
    """

    _: dataclasses.KW_ONLY
    value: _Values
    converged: Bool[AnyArray, "*E"]
    _g: Float[AnyArray, "*E n"]
    _witness: Expansion
    stats: SolverStats | None = None

    @property
    def g(self) -> Float[AnyArray, "*E n"]:
        """The minimizer of eq. (38) at the n points of nu: weights such that `g nu` approximates rho."""
        return forbid_output_derivatives(self._g, self.value)

    @property
    def witness(self) -> Expansion:
        """The worst-case function: norm <= 1, L2(nu) norm <= `eps`, and mean >= `lower` under rho."""
        return self._witness._replace(
            coefficients=forbid_output_derivatives(self._witness.coefficients, self.value)
        )

    def _select_index(self, index: int | slice) -> Self:
        # An array of eps shares one kernel and one set of points; vmap gives every leaf the axis.
        if self._witness.points.high.ndim > 2:
            return super()._select_index(index)
        result = Bracket._select_index(self._replace(_witness=None), index)
        witness = self._witness._replace(coefficients=take_rows(self._witness.coefficients, index))
        return result._replace(_witness=witness)

    def __repr__(self) -> str:
        return self._format_repr(value=self.value, converged=self.converged)
