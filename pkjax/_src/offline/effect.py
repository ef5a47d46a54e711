"""Estimate a treatment's mean effect under a target distribution of the covariates."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import check_same_index
from pkjax._src.core.validation import as_vector, check_concrete
from pkjax._src.measures import Measure
from pkjax._src.offline.estimate import Estimate, IntervalOptions, estimate_by_balancing, validate_sample
from pkjax._src.offline.interval_model import DifferenceModel
from pkjax._src.offline.return_limits import as_outcome_range, compute_sum_limits
from pkjax._src.offline.support import compute_mass_fraction, find_support

_NO_CONFOUNDING_ASSUMPTION = "given x, the treatment is independent of the outcomes that a row would have"


def _split_rows(treatment: ArrayLike, row_count: int, min_count: int) -> dict[str, Bool[np.ndarray, " n"]]:
    """Return the masks of the treated and the control rows."""
    flags = np.asarray(as_vector(treatment, "treatment", row_count, "row of x"))
    if len(other_values := np.setdiff1d(flags, (0, 1))):
        raise ValueError(f"treatment must be True or False, or 0 or 1; got {other_values[0]:g}")
    masks = {"treated": flags == 1, "control": flags == 0}
    for name, mask in masks.items():
        if mask.sum() < min_count:
            raise ValueError(
                f"treatment has {mask.sum()} {name} rows, but each group needs at least {min_count}"
            )
    return masks


def estimate_effect(
    x: Any,
    treatment: ArrayLike,
    y: ArrayLike,
    *,
    target: Any = "treated",
    kernel: Any = None,
    radius: float | str = "auto",
    noise: float | str = "auto",
    level: float = 0.95,
    outcome_range: tuple[float, float] | None = None,
) -> Estimate:
    """Estimate the mean outcome with a treatment minus the mean outcome without it.

    Each group's rows are weighted to the target as in `estimate`. The two bias bounds are added, and the two
    noise parts are combined in quadrature. The difference is a causal effect if `x` holds every confounder.

    Args:
        x: The covariates `[n, d]`, as an array or a data frame.
        treatment: Whether each row was treated, `[n]`, as booleans or as 0 and 1.
        y: The outcomes `[n]`.
        target: The covariates to average over: those of the "treated" rows, of the "control" rows or of "all"
            rows, a `Measure`, or equally weighted points `[m, d]`.
        kernel: The kernel. The default is `Matern32`, scaled to the columns of `x`.
        radius: The norm bound for each group's regression function, or "auto" to estimate one for each.
        noise: The standard deviation of the noise in `y`, or "auto" to estimate one for each group.
        level: The confidence level.
        outcome_range: The least and the greatest possible value of `y`, as in `estimate`.

    Returns:
        The estimate. The weights of the treated rows sum to 1, and those of the control rows to -1. `radius`
        and `noise` are the larger of the two groups' values.

    Raises:
        TypeError: If an argument is traced.
        ValueError: If `treatment` is not binary, a group is empty or has fewer than 3 rows with "auto", or an
            argument is invalid for `estimate`.

    Example:
        >>> x, treatment, y = [0, 0, 1, 1, 1], [1, 0, 1, 0, 0], [3, 1, 9, 5, 5]
        >>> result = estimate_effect(x, treatment, y, kernel=pk.kernels.Delta(), radius=100, noise=1)
        >>> round(float(result.value), 3), result.weights.round(3).tolist()
        (3.0, [0.5, -0.5, 0.5, -0.25, -0.25])
    """
    check_concrete("x, treatment, y, target and kernel", x, treatment, y, target, kernel)
    check_same_index(x=x, treatment=treatment, y=y)
    is_named = isinstance(target, str)
    if is_named and target not in ("treated", "control", "all"):
        raise ValueError(f'target must be "treated", "control", "all", a Measure or points; got {target!r}')
    kernel, points, outcomes, measure = validate_sample(x, y, x if is_named else target, kernel)
    outcome_range = as_outcome_range(outcome_range, outcomes, "y")
    options = IntervalOptions.from_arguments(radius, noise, level, outcome_range)
    masks = _split_rows(treatment, len(points), 3 if options.needs_calibration else 1)
    if is_named and target != "all":
        measure = Measure(points[masks[target]])

    results, assumptions = [], []
    weights, is_unsupported = np.zeros(len(points)), np.zeros(len(measure.points), bool)
    for sign, (name, mask) in zip((1, -1), masks.items(), strict=True):
        group_options = options
        if outcome_range is None and np.ptp(outcomes) and not np.ptp(outcomes[mask]):
            # The other group shows that the outcome can vary, as for a rare event.
            group_options = dataclasses.replace(options, outcome_range=(outcomes.min(), outcomes.max()))
        support = find_support(points[mask], measure, kernel.separating(points.shape[1]))
        result = estimate_by_balancing(kernel, points[mask], outcomes[mask], measure, support, group_options)[
            0
        ]
        results.append(result)
        weights[mask] = sign * result.weights  # type: ignore[operator]
        is_unsupported |= support.is_unsupported
        assumptions += [f"in the {name} rows, {assumption}" for assumption in result.assumptions]
    treated, control = results
    radii = np.array([treated.radius, control.radius])
    model = DifferenceModel(
        treated=treated._interval_model,  # type: ignore[arg-type]
        control=control._interval_model,  # type: ignore[arg-type]
        radius_ratios=radii / radii.max() if radii.any() else np.ones(2),
    )
    result = treated._replace(
        weights=weights,
        radius=radii.max(),
        noise=np.max(np.array([treated.noise, control.noise])),
        unsupported_mass=compute_mass_fraction(measure, is_unsupported),
        assumptions=(*assumptions, _NO_CONFOUNDING_ASSUMPTION),
    )._with_model(model)
    if outcome_range is None:
        return result
    return result._clip_to_range(compute_sum_limits(np.r_[measure.weights, -measure.weights], outcome_range))
