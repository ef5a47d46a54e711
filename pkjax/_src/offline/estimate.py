"""Estimate a mean outcome under a target distribution, with a bias-aware confidence interval."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import align_columns, check_same_index, encode_categories, get_column_names
from pkjax._src.core.precision import TripleFloat32
from pkjax._src.core.pytree import Pytree, format_array, static, take_rows
from pkjax._src.core.rows import find_unique_rows
from pkjax._src.core.validation import (
    AnyArray,
    as_bounded_float,
    as_confidence_level,
    as_float_array,
    as_points,
    as_vector,
    check_concrete,
    check_same_width,
)
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.binding import bind_and_check_kernel
from pkjax._src.kernels.gram import Expansion
from pkjax._src.kernels.lengthscales import compute_std_lengthscale, compute_weighted_std
from pkjax._src.kernels.stationary import Matern32
from pkjax._src.measures import Measure, as_measure, clip_unweighted_rows, make_uniform_weights
from pkjax._src.offline.balancing_weights import (
    MAX_DIRECT_POINTS,
    BalancingSolver,
    Calibration,
    calibrate_hyperparameters,
    compute_prior_variances,
)
from pkjax._src.offline.interval_model import DifferenceModel, IntervalModel, PartialSupportModel
from pkjax._src.offline.return_limits import OutcomeRange, as_outcome_range, compute_sum_limits
from pkjax._src.offline.support import Support, compute_mass_fraction, find_support

# At this many unique points, each of about twenty passes takes half a minute.
_MAX_DISTINCT_POINTS = 200_000
_MAX_REPR_ASSUMPTION_LENGTH = 260
# The estimated radius covers this many standard deviations of the bias under the fitted Gaussian process.
_AMPLITUDE_MULTIPLIER = 2.0

# Maps the fitted function's values at the target's points to the standard error of sampling those points.
_SamplingErrorFn = Callable[[Float[np.ndarray, " t"]], float]


class Sensitivity(NamedTuple):
    """The estimate and its interval as functions of the radius. The weights are optimized for each radius.

    Attributes:
        radius: The radii, `[r]`.
        value: The estimates, `[r]`.
        low: The lower confidence limits, `[r]`.
        high: The upper confidence limits, `[r]`.
    """

    radius: Float[np.ndarray, " r"]
    value: Float[np.ndarray, " r"]
    low: Float[np.ndarray, " r"]
    high: Float[np.ndarray, " r"]


class Estimate(Pytree):
    """A point estimate with the confidence interval `[low, high]`.

    Attributes:
        value: The estimate. It is `weights @ y`, unless that is outside the possible values.
        bias_part: The part of the half-width that bounds the bias. From a log alone, it is the part that the
            model's error and unsupported pairs add.
        noise_part: The part of the half-width that is due to noise.
        weights: The weight of each row, `[n]`. Weights may be negative. From a log alone, only the count
            model has them.: The probability that the interval contains the true value, given `assumptions`.
        kernel: The kernel, as given or as selected; None from a log alone.
        radius: The norm bound, as given or as estimated; None from a log alone.
        noise: The noise's standard deviation, as given or as estimated; None from a log alone.
        method: "balancing", "known dynamics" or "simulator". From a log alone, "count model",
            "kernel model", "doubly robust" or "mean return".
        assumptions: The conditions of the interval, as sentences.
        unsupported_mass: The fraction of the target that has no data near it. With an "auto" radius, the
            interval allows that part any outcome in `outcome_range`, or else in the observed range.

    Example:
        >>> result = pk.estimate([0, 0, 1], [1, 3, 9], [0], kernel=pk.kernels.Delta(), radius=100, noise=1)
        >>> result.weights.round(3).tolist()
        [0.5, 0.5, 0.0]
    """

    _: dataclasses.KW_ONLY
    value: np.float64
    bias_part: np.float64 | None
    noise_part: np.float64
    weights: Float[np.ndarray, " n"] | None
    level: np.float64
    kernel: Kernel | None
    radius: np.float64 | None
    noise: np.float64 | None
    method: str = static()
    assumptions: tuple[str, ...] = static()
    _interval_model: IntervalModel | PartialSupportModel | DifferenceModel | None
    unsupported_mass: np.float64 | None = None
    # `low` and `high`, if the interval is not symmetric about `value`.
    _limits: Float[np.ndarray, " 2"] | None = None
    # The least and the greatest possible value, to which `sensitivity` clips.
    _value_range: Float[np.ndarray, " 2"] | None = None

    def _with_model(self, model: IntervalModel | PartialSupportModel | DifferenceModel) -> "Estimate":
        """Return the estimate with the value and the interval that `model` gives at `radius`."""
        terms = model.compute_terms(float(self.radius or 0))
        value, lower_bias, upper_bias, noise_part = map(np.float64, terms)
        result = self._replace(
            value=value, bias_part=lower_bias, noise_part=noise_part, _interval_model=model, _limits=None
        )
        return result if lower_bias == upper_bias >= 0 else result._with_limits(*terms.limits)

    def _clip_to_range(self, value_range: Float[np.ndarray, " 2"]) -> "Estimate":
        """Return the estimate with its value and its interval clipped to `value_range`."""
        value, low, high = np.clip([self.value, self.low, self.high], *value_range)
        result = self._replace(value=value, _value_range=value_range)
        return result if (low, high) == (self.low, self.high) else result._with_limits(low, high)

    def _with_limits(self, low: float, high: float) -> "Estimate":
        """Return the estimate with the interval `[low, high]`, whose half-width the two parts sum to."""
        half_width = np.float64(high - low) / 2
        noise_part = np.minimum(self.noise_part, half_width)
        bias_part = np.float64(0) if noise_part == half_width else half_width - noise_part
        return self._replace(noise_part=noise_part, bias_part=bias_part, _limits=np.array([low, high], float))

    @property
    def half_width(self) -> np.float64:
        """The sum of `bias_part` and `noise_part`."""
        return self.noise_part + (self.bias_part or 0)

    @property
    def low(self) -> np.float64:
        """The lower confidence limit."""
        return self.value - self.half_width if self._limits is None else self._limits[0]

    @property
    def high(self) -> np.float64:
        """The upper confidence limit."""
        return self.value + self.half_width if self._limits is None else self._limits[1]

    @property
    def effective_samples(self) -> np.float64 | None:
        """The number of equally weighted rows whose mean has the same variance.

        It is None without `weights`, or if they sum to 0, as for a difference of means.
        """
        if self.weights is None or abs(self.weights.sum()) <= 1e-6 * abs(self.weights).sum():
            return None
        return self.weights.sum() ** 2 / (self.weights @ self.weights)

    def sensitivity(self, radii: ArrayLike | None = None) -> Sensitivity:
        """Recompute the estimate and its interval for other radii.

        The allowance for unsupported points and the clipping to the possible values are kept.

        Args:
            radii: A scalar or an array `[r]`. The default is 21 radii from 0.1 to 10 times `radius`.

        Returns:
            The estimate and the confidence limits at each radius.

        Raises:
            ValueError: If this is an estimate from a log alone, or `radii` is empty, negative or not 1-D.
        """
        if (model := self._interval_model) is None or self.radius is None:
            raise ValueError(
                "an estimate from a log alone has no radius; give evaluate a model to get one that does"
            )
        grid = as_float_array(
            (self.radius or 1) * np.geomspace(0.1, 10, 21) if radii is None else radii, "radii"
        )
        if grid.ndim > 1 or not grid.size or grid.min() < 0:
            raise ValueError(f"radii must be a number or a 1-D array, none negative; got {grid}")
        grid = grid.reshape(-1).astype(np.float64)
        curves = np.transpose([(terms.value, *terms.limits) for terms in map(model.compute_terms, grid)])
        value, low, high = curves if self._value_range is None else curves.clip(*self._value_range)
        return Sensitivity(radius=grid, value=value, low=low, high=high)

    def __repr__(self) -> str:
        numbers = ", ".join(
            f"{name}={format_array(getattr(self, name))}" for name in ("value", "low", "high", "level")
        )
        numbers += f", unsupported_mass={self.unsupported_mass:.3g}" if self.unsupported_mass else ""
        is_short = len(str(self.assumptions)) <= _MAX_REPR_ASSUMPTION_LENGTH
        assumptions = self.assumptions if is_short else f"<{len(self.assumptions)} sentences>"
        return f"Estimate({numbers}, method={self.method!r}, assumptions={assumptions})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class IntervalOptions:
    """The validated arguments of an interval. `radius` and `noise` are None for "auto"."""

    radius: float | None
    noise: float | None
    level: float
    outcome_range: OutcomeRange | None

    @property
    def needs_calibration(self) -> bool:
        return self.radius is None or self.noise is None

    def get_range(self, y: Float[AnyArray, " N"]) -> OutcomeRange:
        """Return the stated range of the outcomes, or else the observed one."""
        return self.outcome_range or (float(y.min()), float(y.max()))

    @staticmethod
    def from_arguments(
        radius: float | str, noise: float | str, level: float, outcome_range: OutcomeRange | None
    ) -> "IntervalOptions":
        def parse_scale(value: float | str | None, name: str) -> float | None:
            if value is None or (isinstance(value, str) and value != "auto"):
                raise ValueError(f'{name} must be "auto" or a number; got {value!r}')
            return None if isinstance(value, str) else as_bounded_float(value, name, 0, np.inf)

        return IntervalOptions(
            radius=parse_scale(radius, "radius"),
            noise=parse_scale(noise, "noise"),
            level=as_confidence_level(level),
            outcome_range=outcome_range,
        )


class _GroupedOutcomes(NamedTuple):
    """The rows grouped by unique point, with y in standard units."""

    points: Float[np.ndarray, "n d"]
    counts: Int[np.ndarray, " n"]
    means: Float[np.ndarray, " n"]
    within_sum_squares: Float[np.ndarray, " n"]


def _calibrate_on_subsample(solver: BalancingSolver, groups: _GroupedOutcomes) -> Calibration:
    if not solver.is_direct:
        # The points are sorted, so this systematic sample does not depend on the order of the rows.
        groups = take_rows(groups, np.linspace(0, len(groups.points) - 1, MAX_DIRECT_POINTS).astype(int))
        solver = BalancingSolver(
            solver.kernel, groups.points, groups.counts, groups.means, Measure(groups.points[:1])
        )
    return calibrate_hyperparameters(solver.path, groups.within_sum_squares.sum(), groups.counts.sum())


def _compute_residuals(
    solver: BalancingSolver, groups: _GroupedOutcomes, ridge: float
) -> Float[np.ndarray, " n"]:
    """Return each point's mean outcome minus the value of the ridge regression."""
    solution, intercept = solver.path.fit_outcomes(ridge)
    return groups.means - intercept - solver.multiply_coordinates(solution) / solver.sqrt_counts


def _estimate_weighted_noise(
    solver: BalancingSolver,
    groups: _GroupedOutcomes,
    calibration: Calibration,
    prior_variances: Float[np.ndarray, " n"],
    outcome_width: float,
    ridge: float,
) -> float:
    """Return the standardized noise, increased if the heavily weighted rows may be noisier than average."""
    residuals = _compute_residuals(solver, groups, calibration.ridge)
    sum_squares = groups.within_sum_squares + groups.counts * residuals**2
    squared_weights = solver.expand_coordinates(solver.path.compute_weights(ridge)) ** 2
    squared_weights /= squared_weights.sum() + 1e-300
    mean_square = sum_squares.sum() / groups.counts.sum()
    variance_ratio = squared_weights @ (sum_squares / groups.counts) / (mean_square + 1e-300)
    within_variance = squared_weights @ (groups.within_sum_squares / (groups.counts + 1))
    variance = max(calibration.noise**2 * max(variance_ratio, 1), within_variance)
    # Pseudo-observations at every point would dominate a rare outcome's variance. So they add at most two
    # rows that deviate by the whole range, as in the Agresti-Coull interval, with a typical large weight.
    max_variance = variance + 2 * outcome_width**2 * squared_weights @ (squared_weights / groups.counts)
    return float(np.clip(within_variance + squared_weights @ prior_variances, variance, max_variance)) ** 0.5


def _describe_assumptions(
    options: IntervalOptions, radius: float, noise: float, is_varying: bool
) -> tuple[str, ...]:
    if not is_varying and options.needs_calibration:
        return ("the outcome never varied, and is assumed to be constant",)
    radius_source, noise_source = (
        ", as estimated from the data" if stated is None else "" for stated in (options.radius, options.noise)
    )
    return (
        f"the mean outcome is a constant plus a function of norm at most {radius:.6g}{radius_source}",
        f"the noise is independent and Gaussian, of size {noise:.6g}{noise_source}",
    )


def _describe_extrapolation(fraction: float, outcome_range: OutcomeRange, is_stated: bool) -> str:
    return (
        f"{100 * fraction:.3g}% of the target has no data near it, and its mean outcome may be anywhere from "
        f"{outcome_range[0]:.6g} to {outcome_range[1]:.6g}, the {'stated' if is_stated else 'observed'} range"
    )


def estimate_by_balancing(
    kernel: Kernel,
    x: Float[AnyArray, "N d"],
    y: Float[AnyArray, " N"],
    target: Measure,
    support: Support,
    options: IntervalOptions,
    estimate_sampling_error: _SamplingErrorFn | None = None,
) -> tuple[Estimate, Float[np.ndarray, " N"]]:
    """Return the unclipped estimate and y's standardized residuals. The kernel must be bound."""
    points, indices = find_unique_rows(np.asarray(x))
    if len(points) > _MAX_DISTINCT_POINTS:
        raise ValueError(
            f"the data has {len(points):,} distinct points, past the limit of {_MAX_DISTINCT_POINTS:,}; "
            "use a sample"
        )
    if options.needs_calibration and len(y) < 3:
        raise ValueError(f'"auto" needs at least 3 rows, got {len(y)}; give radius and noise as numbers')
    # Standardizing y makes the result exactly equivariant under its shifts and rescalings.
    y_std = compute_weighted_std(y[:, None], make_uniform_weights(len(y)))[0]
    is_varying = bool(y_std)
    shifted = y.astype(np.float64) - y[0]
    y_mean = y[0] + shifted.mean()
    y_scale = y_std if is_varying else 1.0
    scores = (shifted - shifted.mean()) / y_scale * is_varying
    counts = np.bincount(indices)
    means = np.bincount(indices, scores) / counts
    sum_squares = np.bincount(indices, (scores - means[indices]) ** 2)
    groups = _GroupedOutcomes(points=points, counts=counts, means=means, within_sum_squares=sum_squares)
    solver = BalancingSolver(kernel, points, counts, means, target)

    # Without a regression of y, the weights do not depend on y.
    needs_fit = is_varying and (options.needs_calibration or estimate_sampling_error is not None)
    outcome_range = options.get_range(y)
    # A constant y has no scale, unless a range is stated.
    outcome_width = np.ptp(scores) if is_varying else np.ptp(options.outcome_range or 0)
    if needs_fit:
        calibration = _calibrate_on_subsample(solver, groups)
    else:
        calibration = Calibration(noise=0, residual_dof=np.inf, ridge=1, amplitude=outcome_width / 2)
    dof = calibration.residual_dof if options.noise is None else np.inf
    quantile = scipy.stats.t.ppf((1 + options.level) / 2, dof)
    initial_noise = y_scale * calibration.noise if options.noise is None else options.noise
    prior_variances = compute_prior_variances(scores if is_varying else np.array([0, outcome_width]), counts)

    def get_radius() -> float:
        if options.radius is not None:
            return options.radius
        fit_norm = np.sqrt(solver.path.eigenvalues @ solver.path.fit_outcomes(calibration.ridge)[0] ** 2)
        return float(y_scale * max(fit_norm, _AMPLITUDE_MULTIPLIER * calibration.amplitude))

    solver.refine_subspace(
        lambda: (get_radius(), quantile * initial_noise), calibration.ridge if needs_fit else None
    )
    radius = get_radius()
    residuals = scores - (means - _compute_residuals(solver, groups, calibration.ridge))[indices]
    fitted_values = np.zeros(len(target.points))
    if estimate_sampling_error is not None:
        solution, intercept = solver.path.fit_outcomes(calibration.ridge)
        coefficients = solver.sqrt_counts * solver.expand_coordinates(solution)
        fitted = Expansion(kernel, TripleFloat32.from_array(points), TripleFloat32.from_array(coefficients))
        fitted_values = y_mean + y_scale * (intercept + fitted.evaluate_float64(target.points))

    def build_model(*candidate_values: Float[np.ndarray, " t"]) -> IntervalModel:
        """Return the model for the solver's target, with the largest sampling error of `candidate_values`."""
        noise = initial_noise
        # The weights and the noise estimate depend on each other, so run two fixed-point iterations.
        for _ in range(2 if options.noise is None and outcome_width else 0):
            ridge = solver.path.select_ridge(radius, quantile * noise)
            noise = y_scale * _estimate_weighted_noise(
                solver, groups, calibration, prior_variances, outcome_width, ridge
            )
        errors = [0.0] if estimate_sampling_error is None else map(estimate_sampling_error, candidate_values)
        return IntervalModel(
            path=solver.path,
            outcome_mean=np.float64(y_mean),
            outcome_scale=np.float64(y_scale),
            noise_margin=quantile * noise,
            sampling_margin=quantile * max(errors),
        )

    model = build_model(fitted_values)
    noise = model.noise_margin / quantile if options.noise is None else options.noise
    coordinates = solver.path.compute_weights(solver.path.select_ridge(radius, model.noise_margin))
    result = Estimate(
        value=np.float64(0),
        bias_part=None,
        noise_part=np.float64(0),
        weights=(solver.expand_coordinates(coordinates) / solver.sqrt_counts)[indices],
        level=np.float64(options.level),
        kernel=kernel,
        radius=np.float64(radius),
        noise=np.float64(noise),
        method="balancing",
        assumptions=_describe_assumptions(options, radius, noise, bool(outcome_width)),
        unsupported_mass=compute_mass_fraction(target, support.is_unsupported),
        _interval_model=None,
    )
    # An estimated radius is evidence only where there are rows. A stated one is an assumption everywhere.
    if options.radius is not None or not outcome_width or not (mask := support.is_extrapolated).any():
        return result._with_model(model), residuals
    solver.set_target_weights(target.weights * ~mask)
    solver.refine_subspace(lambda: (radius, model.noise_margin), None)
    partial_model = PartialSupportModel(
        whole=model,
        supported=build_model(*(np.where(mask, limit, fitted_values) for limit in outcome_range)),
        unsupported_limits=compute_sum_limits(target.weights[mask], outcome_range),
        is_range_stated=options.outcome_range is not None,
    )
    assumption = _describe_extrapolation(
        compute_mass_fraction(target, mask), outcome_range, partial_model.is_range_stated
    )
    return result._replace(assumptions=(*result.assumptions, assumption))._with_model(
        partial_model
    ), residuals


def _validate_target(target: Any, x: Any) -> Measure:
    if isinstance(target, Measure):
        target = as_measure(target, "target", get_column_names(x))
        return target._replace(points=clip_unweighted_rows(target.points, target.weights))
    if hasattr(target, "columns") and hasattr(x, "columns"):
        if missing := [name for name in x.columns if name not in list(target.columns)]:
            raise ValueError(f"target lacks the columns {missing} of x")
        target = target[list(x.columns)]
    return Measure(as_points(target, "target"))


def _build_default_kernel(x: Float[np.ndarray, "N d"], target: Measure) -> Kernel:
    """Return the default kernel of `fit`. A column that is constant in `x` is scaled with the target too."""
    check_same_width(x=x, target=target.points)
    all_points = np.vstack([x, target.points])
    x_weights = make_uniform_weights(len(x))
    is_varying = compute_weighted_std(x, x_weights) > 0
    # Remove x's rounding errors, which would count as variation in a wider dtype.
    all_points[: len(x), ~is_varying] = x[0, ~is_varying]
    joint_lengthscale = compute_std_lengthscale(all_points, make_uniform_weights(len(all_points)))
    return Matern32(np.where(is_varying, compute_std_lengthscale(x, x_weights), joint_lengthscale))


def validate_sample(
    x: Any, y: ArrayLike, target: Any, kernel: Any
) -> tuple[Kernel, Float[np.ndarray, "N d"], Float[np.ndarray, " N"], Measure]:
    """Return the bound kernel, and `x`, `y` and `target` as numbers."""
    if kernel is None and (encoded := encode_categories(x, "x", target)) is not x:
        x = encoded
        target = align_columns(target, get_column_names(x), "target")
    points = as_points(x, "x")
    target = _validate_target(target, x)
    outcomes = as_vector(y, "y", len(points), "row of x")
    kernel = _build_default_kernel(points, target) if kernel is None else kernel
    return bind_and_check_kernel(kernel, x=points, target=target.points), points, outcomes, target


def estimate(
    x: Any,
    y: ArrayLike,
    target: Any,
    *,
    kernel: Any = None,
    radius: float | str = "auto",
    noise: float | str = "auto",
    level: float = 0.95,
    outcome_range: tuple[float, float] | None = None,
) -> Estimate:
    """Estimate the mean of y's regression function under a target distribution.

    The interval is valid for every regression function that is a constant plus a function of RKHS norm at
    most `radius`, however the rows of `x` are distributed. The weights minimize its width. An "auto" radius
    is trusted only near the rows: elsewhere the outcome may take any value in its range.

    Args:
        x: The inputs `[n, d]`, as an array or a data frame.
        y: The outcomes `[n]`.
        target: A `Measure`, or equally weighted points `[m, d]`.
        kernel: The kernel. The default is `Matern32`, scaled to the columns of `x`.
        radius: The norm bound, or "auto" to estimate it.
        noise: The standard deviation of the Gaussian noise in `y`, or "auto" to estimate it.
        level: The confidence level.
        outcome_range: The least and the greatest possible value of `y`. It replaces the observed range where
            there is no data, and the interval is clipped to it.

    Returns:
        The estimate, with its interval, weights and assumptions.

    Raises:
        TypeError: If an argument is traced.
        ValueError: If shapes or columns do not match, `x` has more than 200,000 distinct rows, "auto" is
            used with fewer than 3 rows, or `y` is outside `outcome_range`.

    Example:
        >>> result = estimate([0, 0, 1], [1, 3, 9], [0], kernel=pk.kernels.Delta(), radius=100, noise=1)
        >>> [round(float(number), 3) for number in (result.value, result.low, result.high)]
        [2.0, 0.614, 3.386]
    """
    check_concrete("x, y, target and kernel", x, y, target, kernel)
    check_same_index(x=x, y=y)
    kernel, points, outcomes, target = validate_sample(x, y, target, kernel)
    outcome_range = as_outcome_range(outcome_range, outcomes, "y")
    options = IntervalOptions.from_arguments(radius, noise, level, outcome_range)
    support = find_support(points, target, kernel.separating(points.shape[1]))
    result = estimate_by_balancing(kernel, points, outcomes, target, support, options)[0]
    if outcome_range is None:
        return result
    return result._clip_to_range(compute_sum_limits(target.weights, outcome_range))
