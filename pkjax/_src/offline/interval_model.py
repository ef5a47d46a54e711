"""The maps from a radius to a confidence interval, for a mean and for a difference of means."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pkjax._src.core.pytree import Pytree, static
from pkjax._src.offline.balancing_weights import RidgePath


class IntervalTerms(NamedTuple):
    """The interval from `value - lower_bias - noise_part` to `value + upper_bias + noise_part`."""

    value: float
    lower_bias: float
    upper_bias: float
    noise_part: float

    @property
    def limits(self) -> tuple[float, float]:
        return self.value - (self.lower_bias + self.noise_part), self.value + (
            self.upper_bias + self.noise_part
        )


class IntervalModel(Pytree):
    """The interval for a mean. `path` is in standard units, and the interval in those of y."""

    _: dataclasses.KW_ONLY
    path: RidgePath
    outcome_mean: float
    outcome_scale: float
    # The quantile times the noise's standard deviation, and times the standard error of a sampled target.
    noise_margin: float
    sampling_margin: float

    def compute_terms(self, radius: float) -> IntervalTerms:
        weights = self.path.compute_weights(self.path.select_ridge(radius, self.noise_margin))
        standardized_value = weights @ self.path.outcome_coordinates
        value = self.outcome_mean * self.path.target_mass + self.outcome_scale * standardized_value
        bias = radius * self.path.bound_mmd(weights)
        noise_part = np.hypot(self.noise_margin * np.linalg.norm(weights), self.sampling_margin)
        return IntervalTerms(value, bias, bias, noise_part)


class PartialSupportModel(Pytree):
    """The interval for a mean under a target of which a part has no data."""

    _: dataclasses.KW_ONLY
    whole: IntervalModel
    supported: IntervalModel
    # The least and the greatest contribution of the other part.
    unsupported_limits: Float[np.ndarray, " 2"]
    # The observed range may be too narrow. Unless a range is stated, the interval also contains `whole`'s.
    is_range_stated: bool = static()

    def compute_terms(self, radius: float) -> IntervalTerms:
        whole, supported = self.whole.compute_terms(radius), self.supported.compute_terms(radius)
        low, high = supported.limits + self.unsupported_limits
        if not self.is_range_stated:
            low, high = min(low, whole.limits[0]), max(high, whole.limits[1])
        value, noise_part = np.clip(whole.value, low, high), min(whole.noise_part, supported.noise_part)
        return IntervalTerms(value, value - low - noise_part, high - value - noise_part, noise_part)


class DifferenceModel(Pytree):
    """The interval for a difference of means that are estimated from disjoint rows."""

    _: dataclasses.KW_ONLY
    treated: IntervalModel | PartialSupportModel
    control: IntervalModel | PartialSupportModel
    # Each group's radius, relative to the larger one.
    radius_ratios: Float[np.ndarray, " 2"]

    def compute_terms(self, radius: float) -> IntervalTerms:
        treated = self.treated.compute_terms(radius * self.radius_ratios[0])
        control = self.control.compute_terms(radius * self.radius_ratios[1])
        return IntervalTerms(
            value=treated.value - control.value,
            lower_bias=treated.lower_bias + control.upper_bias,
            upper_bias=treated.upper_bias + control.lower_bias,
            noise_part=np.hypot(treated.noise_part, control.noise_part),
        )
