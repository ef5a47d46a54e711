"""The Barron space of two-layer ReLU networks, solved by column generation."""

from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from pkjax._src.core.pytree import static
from pkjax._src.core.validation import AnyArray, as_positive_int, check_same_width
from pkjax._src.domains import Cell, Sphere, bound_supremum
from pkjax._src.kernels.base import Points
from pkjax._src.kernels.dot_product import Linear
from pkjax._src.kernels.lengthscales import compute_weighted_mean, compute_weighted_std
from pkjax._src.linalg.floating_point import bound_rounding_error, safe_divide
from pkjax._src.measures import Measure
from pkjax._src.response.lp_space import Lp, Space, SpaceSolution, check_feature_matrix_size

# A row is a neuron's weights followed by its bias.
_NeuronParams = Float[Array, "K D"]
# The neurons, the optimizer state, and the best neurons so far with their absolute means.
_AscentCarry: TypeAlias = tuple[Array, optax.OptState, Array, Array]
# The round index, the neurons, and the best solution so far.
_RoundCarry: TypeAlias = tuple[Array, Array, SpaceSolution]
_MAX_ROUNDS, _ASCENT_STEP_COUNT = 30, 60
_MAX_NEURONS = 4000


def _append_bias_column(x: Points) -> Array:
    return jnp.column_stack([x, jnp.ones_like(x[:, 0])])


class Neurons(Linear):
    """The kernel with the features `relu(w @ z + b) / (|w|_1 + |b|)`, for each row (w, b) of `rows`."""

    rows: _NeuronParams

    def features(self, x: Points) -> Array:
        return jax.nn.relu(
            _append_bias_column(x) @ safe_divide(self.rows, jnp.abs(self.rows).sum(1, keepdims=True)).T
        )


def _sample_neurons(points: Points, count: int, key: Array) -> _NeuronParams:
    """Sample neurons whose hyperplanes pass through `points`. Half are sparse, as the l1 norm favors."""
    direction_key, point_key, mask_key = jax.random.split(key, 3)
    weights = jax.random.normal(direction_key, (count, points.shape[1]), points.dtype)
    weights *= (
        jnp.abs(jax.random.normal(mask_key, weights.shape, points.dtype))
        ** (np.arange(count) % 2 * 6)[:, None]
    )
    anchors = jax.random.choice(point_key, points, (count,))
    return jnp.column_stack([weights, -(weights * anchors).sum(1)])


def _make_axis_neurons(points: Points) -> _NeuronParams:
    """Return the single-column and constant neurons. One of them maximizes any positive measure's mean."""
    return jnp.vstack([eye := jnp.eye(points.shape[1] + 1, dtype=points.dtype), -eye[:-1]])


def _optimize_neurons(
    signed_measure: Measure, rows: _NeuronParams
) -> tuple[_NeuronParams, Float[Array, " K"]]:
    """Maximize the absolute mean of each neuron from `rows`. Returns the neurons and their absolute means."""
    uniform = jnp.full_like(signed_measure.weights, 1 / len(signed_measure.weights))
    center = compute_weighted_mean(signed_measure.points, uniform)
    stds = compute_weighted_std(signed_measure.points, uniform)
    stds = jnp.where(stds > 0, stds, 1)

    # The ascent is on standardized columns.
    def unstandardize(params: _NeuronParams) -> _NeuronParams:
        weights = params[:, :-1] / stds
        return jnp.column_stack([weights, params[:, -1] - weights @ center])

    def compute_loss(params: _NeuronParams) -> tuple[Array, Array]:
        abs_means = jnp.abs(
            signed_measure.weights @ Neurons(unstandardize(params)).features(signed_measure.points)
        )
        return -abs_means.sum(), abs_means

    optimizer = optax.adam(optax.exponential_decay(0.05, _ASCENT_STEP_COUNT, 4e-3), 0.6, 0.9, eps=1e-16)

    def take_step(carry: _AscentCarry, _: None) -> tuple[_AscentCarry, None]:
        params, state, best_params, best_means = carry
        gradient, abs_means = jax.grad(compute_loss, has_aux=True)(params)
        update, state = optimizer.update(gradient, state)
        best_params = jnp.where((abs_means > best_means)[:, None], params, best_params)
        return (params + update, state, best_params, jnp.fmax(abs_means, best_means)), None

    start = jnp.column_stack([rows[:, :-1] * stds, rows[:, -1] + rows[:, :-1] @ center])
    start = safe_divide(start, jnp.linalg.norm(start, axis=1, keepdims=True))
    carry_init = start, optimizer.init(start), start, jnp.zeros_like(start[:, 0])
    *_, best_params, best_means = jax.lax.scan(take_step, carry_init, length=_ASCENT_STEP_COUNT)[0]
    return unstandardize(best_params), best_means


def _bound_dual_norm(signed_measure: Measure, rtol: Array) -> Array:
    """Bound the absolute mean of every unit-norm neuron, by branch and bound over the neuron parameters.

    docs/methods.md has the proof.
    """
    x, weights = _append_bias_column(signed_measure.points), signed_measure.weights
    error = bound_rounding_error(x, len(x), x.shape[1]) * 4 * jnp.abs(weights) @ jnp.abs(x).max(1)

    def bound_on_cell(cell: Cell, point: Array) -> tuple[Array, Array]:
        center, radius = cell.low / 2 + cell.high / 2, (cell.high - cell.low) / 2
        activations, activation_radii = x @ center, jnp.abs(x) @ radius
        # Each ReLU is at least slope * t, and at most slope * t + gap.
        slope = jnp.where(
            activation_radii > 0,
            safe_divide(activations + activation_radii, 2 * activation_radii).clip(0, 1),
            activations > 0,
        )
        gap = slope * jnp.maximum(activation_radii - activations, 0)
        linear_term = (weights * slope) @ x
        signs = jnp.sign(center)
        value = jnp.abs(weights @ Neurons(point[None]).features(signed_measure.points))[0]

        def bound_excess(sign: int) -> Array:
            coefficients = sign * linear_term - value * signs
            return (
                coefficients @ center + jnp.abs(coefficients) @ radius + jnp.maximum(sign * weights, 0) @ gap
            )

        return value + jnp.maximum(jnp.maximum(bound_excess(1), bound_excess(-1)), 0), value

    scale = 1 / (jnp.abs(weights) @ jnp.abs(x) + error + jnp.finfo(x.dtype).tiny)
    branching_bound = bound_supremum(bound_on_cell, Sphere(x.shape[1]), scale, 20 * x.size, rtol).upper
    # The positive and the negative part of the measure each bound the mean too.
    parts = jnp.stack([weights, -weights]).clip(0)
    part_means = parts @ Neurons(_make_axis_neurons(signed_measure.points)).features(signed_measure.points)
    return jnp.fmin(branching_bound, part_means.max()) + error * x.shape[1]


class Barron(Space):
    """The Barron space: sums of `a relu(w @ z + b)`, normed by the least total of `|a| (|w|_1 + |b|)`.

    The bounds meet only for points with a few columns, and the response has no derivative.

    Args:
        neurons: The width of the witness network, from 8 to 4,000.

    Raises:
        ValueError: If `neurons` is out of range.

    Example:
        >>> r = pk.response(pk.Measure([2.0]), pk.Measure([0.0]), space=Barron(), eps=0.1)
        >>> round(float(r.value), 2)
        2.0
    """

    has_exact_dual_norm: ClassVar[bool] = False
    neurons: int = static()

    def __init__(self, neurons: int = 256) -> None:
        if not 8 <= (count := as_positive_int(neurons, "neurons")) <= _MAX_NEURONS:
            raise ValueError(f"neurons must be from 8 to {_MAX_NEURONS:,}; got {count:,}")
        self._set_fields(neurons=count)

    def bind(self, nu: Float[AnyArray, "n d"], rho: Float[AnyArray, "m d"]) -> Space:
        check_same_width(rho=rho, nu=nu)
        check_feature_matrix_size(len(nu) + len(rho), self.neurons)
        return self

    def solve(self, nu: Measure, rho: Measure, eps: Array, rtol: Array) -> SpaceSolution:
        """Alternate between solving for g on fixed neurons and replacing the least used neurons."""
        points = jnp.vstack([nu.points, rho.points])
        new_count = self.neurons // 4
        key = jax.random.key(0)

        def make_mismatch(g: Array) -> Measure:
            """Return rho - g nu."""
            return Measure._create_unchecked(points=points, weights=jnp.append(-g * nu.weights, rho.weights))

        def compute_penalty(g: Array) -> Array:
            return eps * jnp.sqrt(nu.weights @ g**2)

        def run_round(carry: _RoundCarry) -> _RoundCarry:
            index, rows, best = carry
            # Rounding now lets a float32 trace represent the witness's neurons exactly.
            rows = jax.lax.reduce_precision(safe_divide(rows, jnp.abs(rows).sum(1, keepdims=True)), 8, 23)
            inner_rtol = jnp.clip(0.05 * (1 - best.lower / best.upper), rtol / 4, 3e-3)
            new = Lp(1, Neurons(rows)).solve(nu, rho, eps, inner_rtol)
            sorted_rows = rows[jnp.argsort(-jnp.abs(new.coefficients))]
            mismatch = make_mismatch(new.g)
            candidates = jnp.vstack(
                [
                    _make_axis_neurons(points),
                    _sample_neurons(points, 8 * new_count, jax.random.fold_in(key, index)),
                ]
            )
            scores = jnp.abs(mismatch.weights @ Neurons(candidates).features(points))
            candidates = candidates[jax.lax.top_k(scores, new_count // 2)[1]]
            start_rows = jnp.vstack([candidates, sorted_rows[: new_count - len(candidates)]])
            new_rows, abs_means = _optimize_neurons(mismatch, start_rows)
            # Inside the loop, `upper` is only an estimate.
            estimate = jnp.maximum(abs_means.max() + compute_penalty(new.g), new.upper)
            best = optax.tree.where(new.lower > best.lower, new._replace(upper=best.upper, g=best.g), best)
            best = optax.tree.where(estimate < best.upper, best._replace(upper=estimate, g=new.g), best)
            return index + 1, sorted_rows.at[-new_count:].set(new_rows), best

        def should_continue(carry: _RoundCarry) -> Array:
            index, _, best = carry
            return (index < _MAX_ROUNDS) & (best.upper > (1 + rtol / 2) * best.lower)

        rows = _sample_neurons(points, self.neurons, jax.random.fold_in(key, _MAX_ROUNDS))
        zero = 0 * eps
        best = SpaceSolution(
            lower=zero - 1,
            upper=zero + jnp.inf,
            g=0 * nu.weights,
            kernel=Neurons(rows),
            coefficients=0 * rows[:, 0],
        )
        best = jax.lax.while_loop(should_continue, run_round, (jnp.array(0), rows, best))[2]
        # With many columns, the certified bound at the best g can exceed the bound at g = 0.
        g_candidates = jnp.stack([best.g, 0 * best.g])
        uppers = jax.lax.map(
            lambda g: _bound_dual_norm(make_mismatch(g), rtol / 4) + compute_penalty(g), g_candidates
        )
        relative_error = bound_rounding_error(points, len(points), 0)
        return best._replace(upper=uppers.min() * (1 + relative_error), g=g_candidates[uppers.argmin()])
