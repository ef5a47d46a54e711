"""`estimate_effect`: a difference of means with one interval."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.saved_results import FIXTURE_DIRECTORY

import pkjax as pk


def make_confounded_sample(seed):
    """The effect at x is 1 + x[0]."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (120, 2))
    treatment = rng.random(120) < 0.5 + 0.3 * x[:, 0]
    return x, treatment, np.sin(2 * x[:, 0]) + treatment * (1 + x[:, 0]) + 0.3 * rng.normal(size=120)


def test_estimate_effect_matches_two_sample_interval():
    _, treatment, y = make_confounded_sample(0)
    result = pk.estimate_effect(0 * y, treatment, y, radius=0, noise=2)
    assert_allclose(result.value, y[treatment].mean() - y[~treatment].mean())
    standard_error = 2 * np.sqrt(1 / treatment.sum() + 1 / (~treatment).sum())
    assert_allclose(result.half_width, stats.norm.ppf(0.975) * standard_error)
    assert result.effective_samples is None


@pytest.mark.parametrize("target", ["treated", "control", "all"])
def test_estimate_effect_covers_known_effect(target):
    is_covered = []
    for seed in range(10):
        x, treatment, y = make_confounded_sample(seed)
        result = pk.estimate_effect(x, treatment, y, target=target)
        rows = {"treated": x[treatment], "control": x[~treatment], "all": x}[target]
        is_covered.append(result.low <= 1 + rows[:, 0].mean() <= result.high < result.low + 1)
    assert sum(is_covered) >= 9
    assert_allclose([result.weights @ y, result.weights @ treatment], [result.value, 1])


def test_estimate_effect_accepts_frames_and_measure():
    x, treatment, y = make_confounded_sample(0)
    frame = pd.DataFrame(x, columns=["a", "b"]).assign(site=pd.Categorical(np.where(x[:, 1] > 0, "n", "s")))
    actual = pk.estimate_effect(frame, pd.Series(1 * treatment), pd.Series(y + 1000 * treatment))
    points = np.c_[x, x[:, 1] > 0, x[:, 1] <= 0]
    expected = pk.estimate_effect(points, treatment, y, target=pk.Measure(points[treatment]))
    assert_allclose([actual.low - 1000, actual.high - 1000], [expected.low, expected.high], rtol=1e-5)


def test_estimate_effect_without_overlap_allows_any_control_outcome():
    x = np.repeat([0, 0, 1], 40)
    treatment, y = np.arange(120) >= 40, np.arange(120) % 2
    result = pk.estimate_effect(x, treatment, y, outcome_range=(0, 1))
    assert_allclose(result.unsupported_mass, 0.5)
    assert -0.5 < result.low < -0.25 and 0.25 < result.high < 0.5
    for estimate in (result, pk.load(FIXTURE_DIRECTORY / "version3-effect.pkjax")):
        curve = estimate.sensitivity(estimate.radius)
        assert_allclose([curve.low[0], curve.high[0]], [estimate.low, estimate.high])


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"treatment": np.arange(120) % 3}, "treatment must be True or False"),
        ({"treatment": np.ones(120)}, "0 control rows"),
        ({"treatment": np.ones(5)}, "one entry per row"),
        ({"target": "everyone"}, 'target must be "treated"'),
    ],
)
def test_estimate_effect_rejects_invalid_argument(changes, message):
    with pytest.raises(ValueError, match=message):
        pk.estimate_effect(
            **dict(zip(("x", "treatment", "y"), make_confounded_sample(0), strict=True)) | changes
        )
