"""Optimize a design's weights on fixed points by cutting planes and L-BFGS.

The first stage maximizes a soft minimum of the working set's exposures, at a threshold that converges to
Delta. The second stage minimizes the proved upper bound of the MDPs that are too large to enumerate.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from pkjax._src.core.precision import jit_highest_precision
from pkjax._src.core.validation import make_numpy_rng
from pkjax._src.design.cut_buffers import MemberValues
from pkjax._src.design.design_spaces import DesignSpace, DesignWeights
from pkjax._src.design.dual_optimization import DEFAULT_DUAL_ROUNDS, minimize_dual_bound
from pkjax._src.design.loop_control import StoppingCriteria, iterate_keys
from pkjax._src.design.minimax_certificate import Certificate, build_certificate
from pkjax._src.design.working_set import WorkingSet
from pkjax._src.response.brackets import round_outward
from pkjax._src.search.batched_response import EmbeddedMDP, Factorization
from pkjax._src.search.upper_bounds import Multipliers, compute_two_copy_bounds

# The exponent of the soft maximum over members. The dual weights act as multipliers and remove its bias.
_MEMBER_SOFT_MAX_EXPONENT = 30
# The exponent of the soft maximum over time steps and MDPs.
_STEP_SOFT_MAX_EXPONENT = 100
# Damps the update of the dual weights. A full step can concentrate them on one member.
_DUAL_STEP_SIZE = 0.3
# The norm of L-BFGS's variables. Its first step has length 1, which this makes relatively small.
_SQRT_WEIGHT_NORM = 10
# The range of the trust radius, which limits the change in log(weights) in one round.
_MIN_TRUST_RADIUS, _MAX_TRUST_RADIUS = 0.15, 1.5
# The fraction of the rounds that add cuts. The working set is then frozen, because the certificate needs the
# design that is optimal for it.
_SEARCH_ROUND_FRACTION = 0.75
# A run with fewer rounds cannot recover from a step that overfits the working set.
_SHORT_RUN_ROUNDS = 14
# Without multipliers, the second stage runs only if upper / lower exceeds this ratio.
_GAP_RATIO_THRESHOLD = 1.02
# The cost of one round of that stage, relative to a round of the first.
_ROUND_COST_RATIO = 6
# With multipliers, the second stage evaluates the proved bound once in this many rounds.
_BOUND_CHECK_INTERVAL = 4

_LogRidges = Float[np.ndarray, " M"]
# A loss, and its gradients with respect to nu and the log ridges.
_LossAndGradients = tuple[float, Float[np.ndarray, " Z"], _LogRidges]

_sum_weighted_squares = jit_highest_precision(lambda weights, squares: jnp.tensordot(weights, squares, 1))


class BoundedDesign(NamedTuple):
    """A design, with bounds on the whole family's response under it."""

    points: Float[np.ndarray, "Z d"]
    weights: DesignWeights
    lower: float
    upper: float
    # Empty, or one entry for each of `WorkingSet.multiplier_buffers`.
    multipliers: tuple[Multipliers, ...]


class _DesignLoss(NamedTuple):
    """A design's loss against the working set. Members with small exposures get large dual weights."""

    # A soft maximum over members of log(eps^2 / exposure), and its gradient in nu.
    loss: float
    gradient: Float[np.ndarray, " Z"]
    dual_weights: MemberValues
    # The means under `dual_weights` of log(eps^2 / exposure) and of `Exposures.elasticity`.
    mean_log_ratio: float
    elasticity: float


def _evaluate_design(working_set: WorkingSet, factorization: Factorization, threshold: float) -> _DesignLoss:
    exposures = working_set.compute_exposures(factorization, threshold)
    exposure, is_valid, elasticity = jax.device_get(
        (exposures.exposure, exposures.is_valid, exposures.elasticity)
    )
    # With no valid member, the loss is -inf and the other fields are NaN.
    with np.errstate(divide="ignore", invalid="ignore"):
        log_ratios = np.log(working_set.eps**2 / exposure)
        logits = np.log(working_set.dual_weights) + _MEMBER_SOFT_MAX_EXPONENT * log_ratios
        dual_weights = softmax(logits)
        loss = logsumexp(logits) / _MEMBER_SOFT_MAX_EXPONENT
    gradient = np.asarray(_sum_weighted_squares(-dual_weights / exposure, exposures.square_bounds))
    return _DesignLoss(
        loss=float(loss),
        gradient=working_set.blocks.scatter(gradient),
        dual_weights=dual_weights,
        mean_log_ratio=dual_weights @ np.where(is_valid, log_ratios, 0),
        elasticity=dual_weights @ elasticity,
    )


def _minimize_in_trust_region(
    objective: Callable[[DesignWeights, _LogRidges], _LossAndGradients],
    space: DesignSpace,
    weights: DesignWeights,
    log_ridges: _LogRidges,
    radius: float,
    max_evaluations: int,
) -> tuple[DesignWeights, _LogRidges]:
    """Minimize `objective` while each weight and ridge changes by a factor of at most exp(`radius`).

    The variables are the square roots of the weights, in which the curvature is approximately uniform.
    """
    point_count = len(weights)

    def unpack_variables(x: np.ndarray) -> tuple[DesignWeights, _LogRidges]:
        sqrt_weights = x[:point_count]
        return sqrt_weights**2 / (sqrt_weights @ sqrt_weights), x[point_count:]

    def compute_value_and_grad(x: np.ndarray) -> tuple[float, np.ndarray]:
        weights, log_ridges = unpack_variables(x)
        loss, gradient, ridge_gradient = objective(weights, log_ridges)
        gradient = space.pull_back_gradient(weights, gradient)
        return loss, np.append(
            2 * weights / x[:point_count] * (gradient - gradient @ weights), ridge_gradient
        )

    sqrt_weights = _SQRT_WEIGHT_NORM * np.sqrt(space.precondition_weights(weights))
    offsets = np.array([-radius, radius])
    solution = minimize(
        compute_value_and_grad,
        np.append(sqrt_weights, log_ridges),
        jac=True,
        method="L-BFGS-B",
        bounds=np.vstack([sqrt_weights[:, None] * np.exp(offsets / 2), log_ridges[:, None] + offsets]),
        options={"maxfun": max_evaluations, "maxls": 8, "ftol": 1e-10, "gtol": 0},
    )
    return unpack_variables(solution.x)


def _update_dual_weights(working_set: WorkingSet, weights: DesignWeights, threshold: float) -> float:
    """Update the dual weights. Return `threshold` after a Newton step toward a mean exposure of eps^2."""
    result = _evaluate_design(working_set, working_set.factorize(weights), threshold)
    if not np.isfinite(result.loss):
        return threshold / 2
    retained_weights = (1 - _DUAL_STEP_SIZE) * working_set.dual_weights / working_set.dual_weights.sum()
    working_set.dual_weights = retained_weights + _DUAL_STEP_SIZE * result.dual_weights
    log_step = np.clip(result.mean_log_ratio / (2 * result.elasticity), -1, 1)
    return min(threshold * np.exp(log_step), working_set.max_threshold)


def _minimize_working_set_loss(
    working_set: WorkingSet, weights: DesignWeights, threshold: float, radius: float, max_evaluations: int
) -> tuple[DesignWeights, float]:
    """Return improved weights and an updated `threshold`, which is the estimate of Delta."""
    no_ridges = np.zeros(0)

    def compute_loss(weights: DesignWeights, _: _LogRidges) -> _LossAndGradients:
        result = _evaluate_design(working_set, working_set.factorize(weights), threshold)
        return result.loss, result.gradient, no_ridges

    weights, _ = _minimize_in_trust_region(
        compute_loss, working_set.space, weights, no_ridges, radius, max_evaluations
    )
    return weights, _update_dual_weights(working_set, weights, threshold)


@jit_highest_precision
def _compute_mdp_smooth_bound(
    mdp: EmbeddedMDP, factorization: Factorization, log_ridge: Array
) -> tuple[Array, Array, Array]:
    """`_compute_smooth_bound` for one MDP. `weight_scale` multiplies nu's weights."""

    def compute_log_bound(weight_scale: Array, log_ridge: Array) -> Array:
        step_bounds = compute_two_copy_bounds(mdp, factorization, jnp.exp(log_ridge), weight_scale)
        return jax.nn.logsumexp(_STEP_SOFT_MAX_EXPONENT * jnp.log(step_bounds)) / _STEP_SOFT_MAX_EXPONENT

    weight_scale = jnp.ones_like(factorization.sqrt_weights)
    log_bound, gradients = jax.value_and_grad(compute_log_bound, (0, 1))(weight_scale, log_ridge)
    return log_bound, *gradients


def _compute_smooth_bound(
    working_set: WorkingSet, factorization: Factorization, log_ridges: _LogRidges
) -> _LossAndGradients:
    """Return a soft maximum of the MDPs' log(upper), and its gradients in log(weights) and `log_ridges`."""
    results = [
        _compute_mdp_smooth_bound(buffer.embedded_mdp, factorization, log_ridge)
        for buffer, log_ridge in zip(working_set.best_response_buffers, log_ridges, strict=True)
    ]
    log_bounds, weight_gradients, ridge_gradients = map(np.array, zip(*results, strict=True))
    mdp_weights = softmax(_STEP_SOFT_MAX_EXPONENT * log_bounds)
    return (
        logsumexp(_STEP_SOFT_MAX_EXPONENT * log_bounds) / _STEP_SOFT_MAX_EXPONENT,
        mdp_weights @ working_set.blocks.scatter(weight_gradients),
        mdp_weights * ridge_gradients,
    )


def _minimize_loss_and_bound(
    working_set: WorkingSet, weights: DesignWeights, threshold: float, log_ridges: _LogRidges
) -> tuple[DesignWeights, float, _LogRidges]:
    """Minimize the product of the working set's response and the proved bound, with one ridge for each MDP.

    This is for MDPs that are too large for multipliers. Minimizing the bound alone would gain a few percent
    on the bound and substantially increase the true response.
    """
    # Converts the loss to the units of log(response).
    scale = 2 * float(_evaluate_design(working_set, working_set.factorize(weights), threshold).elasticity)

    def compute_loss(weights: DesignWeights, log_ridges: _LogRidges) -> _LossAndGradients:
        factorization = working_set.factorize(weights)
        result = _evaluate_design(working_set, factorization, threshold)
        log_bound, log_gradient, ridge_gradient = _compute_smooth_bound(
            working_set, factorization, log_ridges
        )
        # A pair that no policy reaches has weight 0.
        point_weights = working_set.space.compute_point_weights(weights)
        gradient = log_gradient / np.where(point_weights > 0, point_weights, np.inf) + result.gradient / scale
        return log_bound + result.loss / scale, gradient, ridge_gradient

    weights, log_ridges = _minimize_in_trust_region(
        compute_loss, working_set.space, weights, log_ridges, _MAX_TRUST_RADIUS, max_evaluations=8
    )
    return weights, _update_dual_weights(working_set, weights, threshold), log_ridges


def bound_design_response(
    working_set: WorkingSet,
    weights: DesignWeights,
    key: Array,
    multipliers: tuple[Multipliers, ...] = (),
    *,
    thorough: bool = True,
) -> BoundedDesign:
    """Search under the design with these `weights`, and bound the whole family's response."""
    factorization = working_set.factorize(weights)
    keys = iterate_keys(key)
    working_set.add_cuts(factorization, next(keys), thorough=thorough)
    lower = working_set.compute_lower_bound(factorization, next(keys))
    # Round as `Complexity.found` is rounded, so that `Complexity.verify` evaluates the same ridges.
    rounded_lower, _ = round_outward(np.float64(lower), np.float64(lower))
    upper = working_set.compute_upper_bound(factorization, float(rounded_lower), multipliers)
    points = np.asarray(working_set.blocks.points)
    return BoundedDesign(points=points, weights=weights, lower=lower, upper=upper, multipliers=multipliers)


def _run_cutting_planes(
    working_set: WorkingSet,
    weights: DesignWeights,
    rtol: float,
    keys: Iterator[Array],
    criteria: StoppingCriteria,
    end_fraction: float,
) -> tuple[DesignWeights, Certificate]:
    """Alternate descent and search until the largest response is within `rtol` of the certified bound."""
    response = min_response = working_set.add_cuts(working_set.factorize(weights), next(keys), thorough=True)
    threshold = min(0.9 * response, working_set.max_threshold)
    round_count = criteria.max_rounds or working_set.default_rounds
    is_short_run = round_count < _SHORT_RUN_ROUNDS
    radius = _MAX_TRUST_RADIUS / 4 if is_short_run else _MAX_TRUST_RADIUS
    max_evaluations = 4 if is_short_run else 10
    iterates = [weights]
    certificates = []
    next_certificate_round = 0

    def update_best_certificate() -> Certificate:
        certificates.append(
            build_certificate(working_set, working_set.factorize(weights), threshold, next(keys))
        )
        return max(certificates, key=lambda certificate: certificate.compute_lower_bound(working_set.eps))

    rounds = criteria.iterate_rounds(round_count, end_fraction) if response > 0 else ()
    for round_index, (progress, _) in enumerate(rounds):
        criteria.report_progress(response)
        is_searching = progress < _SEARCH_ROUND_FRACTION or working_set.is_exhaustive
        weights, threshold = _minimize_working_set_loss(
            working_set, weights, threshold, radius if is_searching else _MAX_TRUST_RADIUS, max_evaluations
        )
        iterates.append(weights)
        factorization = working_set.factorize(weights)
        predicted_response = working_set.compute_max_response(factorization)
        response = working_set.add_cuts(factorization, next(keys)) if is_searching else predicted_response
        if response > 1.005 * predicted_response:
            # The step left the region in which the working set approximates the family.
            radius = max(0.8 * radius, _MIN_TRUST_RADIUS)
        if working_set.is_exhaustive:
            # Delta may equal one member's norm, around which the threshold would otherwise oscillate.
            min_response = min(min_response, response)
            threshold = min(threshold, min_response * (1 - min(rtol / 4, 1e-3)))
        # A certificate from episodes uses up the failure probability, so policies get only the final one.
        can_certify = round_index >= next_certificate_round and not working_set.policy_buffers
        if can_certify and response <= threshold * (1 + rtol):
            certificate = update_best_certificate()
            next_certificate_round = round_index + 3 + round_index // 8
            target = certificate.compute_lower_bound(working_set.eps) * (1 + rtol)
            if (
                response <= target
                and working_set.add_cuts(factorization, next(keys), thorough=True) <= target
            ):
                return weights, certificate
    certificate = update_best_certificate()
    # The iterates are not monotone, and the last ones overfit the working set until it has their cuts.
    working_set.add_cuts(working_set.factorize(weights), next(keys), thorough=not criteria.should_stop)
    if not working_set.is_exhaustive:
        iterates = iterates[:1] + iterates[len(iterates) // 2 :]
    weights = min(
        iterates, key=lambda iterate: working_set.compute_max_response(working_set.factorize(iterate))
    )
    return weights, certificate


def tighten_upper_bound(
    working_set: WorkingSet,
    design: BoundedDesign,
    target: float,
    key: Array,
    criteria: StoppingCriteria,
    *,
    update_design: bool,
) -> BoundedDesign:
    """Optimize the multipliers until the upper bound reaches `target`, and return the best iterate.

    The weights are optimized too if `update_design` and every part of the family has multipliers.
    """
    buffers = working_set.multiplier_buffers
    if not buffers or design.upper <= target or criteria.should_stop or not design.lower > 0:
        return design
    best, unchecked_iterate = design, None

    def select_best(weights: DesignWeights, multipliers: tuple[Multipliers, ...]) -> BoundedDesign:
        # An infinite lower bound skips the search over ridges without multipliers.
        upper = working_set.compute_upper_bound(working_set.factorize(weights), np.inf, multipliers)
        if upper < best.upper:
            return best._replace(weights=weights, upper=upper, multipliers=multipliers)
        return best

    iterates = minimize_dual_bound(
        buffers,
        working_set.support,
        working_set.space,
        design.weights,
        eps=working_set.eps,
        response_scale=design.lower,
        update_design=update_design and len(buffers) == len(working_set.buffers),
        intervals=criteria.iterate_rounds(criteria.max_rounds or DEFAULT_DUAL_ROUNDS, 1),
        rng=make_numpy_rng(key),
    )
    for round_count, iterate in enumerate(iterates, 1):
        unchecked_iterate = iterate if round_count % _BOUND_CHECK_INTERVAL else None
        if unchecked_iterate is None and (best := select_best(*iterate)).upper <= target:
            break
        criteria.report_progress(best.upper)
    if unchecked_iterate is not None:
        best = select_best(*unchecked_iterate)
    if best is design:
        return design
    tightened = bound_design_response(
        working_set, best.weights, key, best.multipliers, thorough=not criteria.is_interrupted
    )
    return tightened if tightened.upper < design.upper else design


def _tighten_without_multipliers(
    working_set: WorkingSet, design: BoundedDesign, keys: Iterator[Array], criteria: StoppingCriteria
) -> BoundedDesign:
    round_count = criteria.max_rounds or working_set.default_rounds
    is_tight = design.upper <= _GAP_RATIO_THRESHOLD * design.lower
    if round_count < _SHORT_RUN_ROUNDS or is_tight or criteria.should_stop:
        return design
    weights = working_set.space.mix_with_uniform(design.weights)
    log_ridges = np.zeros(len(working_set.best_response_buffers))
    threshold = min(design.lower, working_set.max_threshold)
    for _ in criteria.iterate_rounds(round_count // _ROUND_COST_RATIO, 1):
        criteria.report_progress(design.lower)
        weights, threshold, log_ridges = _minimize_loss_and_bound(working_set, weights, threshold, log_ridges)
        working_set.add_cuts(working_set.factorize(weights), next(keys))
    tightened = bound_design_response(working_set, weights, next(keys), thorough=not criteria.is_interrupted)
    return tightened if tightened.upper < design.upper else design


def optimize_finite_design(
    working_set: WorkingSet, weights: DesignWeights, rtol: float, key: Array, criteria: StoppingCriteria
) -> tuple[BoundedDesign, Certificate]:
    """Return the iterate with the smallest proved upper bound, and the certificate of the lower bound."""
    keys = iterate_keys(key)
    has_second_stage = bool(working_set.best_response_buffers)
    # Reserve most of a loose tolerance for the gap between the relaxation and the working set's response.
    stage_rtol = min(rtol, max(rtol / 4, 2e-3)) if has_second_stage else rtol
    weights, certificate = _run_cutting_planes(
        working_set, weights, stage_rtol, keys, criteria, end_fraction=0.5 if has_second_stage else 1
    )
    design = bound_design_response(working_set, weights, next(keys), thorough=not criteria.should_stop)
    target = float(certificate.compute_lower_bound(working_set.eps)) * (1 + rtol)
    lacks_multipliers = working_set.best_response_buffers != working_set.multiplier_buffers
    # At `max_threshold` the response is the largest embedding's norm, which no design reduces.
    if lacks_multipliers and target < min(design.upper, working_set.max_threshold):
        design = _tighten_without_multipliers(working_set, design, keys, criteria)
    design = tighten_upper_bound(working_set, design, target, next(keys), criteria, update_design=True)
    return design, certificate
