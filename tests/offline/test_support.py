"""`estimate` where there is no data: `unsupported_mass`, `outcome_range` and rare outcomes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pkjax as pk
from pkjax._src.offline import balancing_weights, estimate
from pkjax._src.offline.support import find_support

UNIFORM = np.linspace(0, 1, 300)
ALTERNATING = np.arange(300) % 2
NOISE = np.random.default_rng(0).normal(size=300)


@pytest.mark.parametrize(
    "x, supported, unsupported",
    [
        (UNIFORM, 1.01, 1.2),
        (0.1 + np.arange(300) % 15 / 10, 0.15, 0),
        (UNIFORM + 2 * ALTERNATING, 0.5, 1.5),
        (np.array([0, 1, 3, 4])[np.arange(300) % 4], 3.5, 2),
        (np.c_[UNIFORM, 0 * UNIFORM + 0.1], [0.5, np.float32(0.1)], [0.5, 0.2]),
        (np.c_[ALTERNATING, ALTERNATING * (NOISE > 0)], [1, 0], [0, 1]),
        (np.c_[np.arange(300) % 5, (np.arange(300) % 5 + ALTERNATING) % 5], [2, 3], [2, 1]),
        (np.c_[UNIFORM, UNIFORM + 0.02 * NOISE], [0.3, 0.3], [0.2, 0.8]),
    ],
    ids=["range", "tied_minimum", "gap", "code", "constant", "binary_pair", "integer_pair", "joint"],
)
def test_find_support_flags_point_without_data(x, supported, unsupported):
    x = x.reshape(300, -1).astype(float)
    target = pk.Measure(np.array([supported, unsupported] * 20, float))
    for mask in find_support(x, target, np.zeros(x.shape[1], bool)):
        assert mask.tolist() == [False, True] * 20


def test_find_support_attributes_rare_values_to_chance():
    rng = np.random.default_rng(0)
    x, points = (np.c_[rng.lognormal(size=(300, 20)), np.eye(60)[rng.zipf(1.5, 300) % 60]] for _ in range(2))
    support = find_support(x, pk.Measure(points), np.zeros(80, bool))
    assert support.is_unsupported.mean() > 0.02 and not support.is_extrapolated.any()


@pytest.mark.parametrize("max_direct_points", [1500, 200])
def test_estimate_allows_any_outcome_without_data(max_direct_points, monkeypatch, tmp_path):
    for module in (balancing_weights, estimate):
        monkeypatch.setattr(module, "MAX_DIRECT_POINTS", max_direct_points)
    y, target = 3 + UNIFORM + 0.1 * NOISE, pk.Measure([0.5, -0.2], [3, 1])
    result = pk.estimate(UNIFORM, y, target, outcome_range=(0, 8))
    assert result.unsupported_mass == 0.25 and "25% of the target" in result.assumptions[-1]
    assert 0 < 0.75 * 3.5 - result.low < 0.07 and 0 < result.high - (0.75 * 3.5 + 0.25 * 8) < 0.07
    pk.save(tmp_path / "result", result)
    curve = pk.load(tmp_path / "result").sensitivity(result.radius)
    assert_allclose(np.ravel(curve[1:]), [result.value, result.low, result.high])
    observed = pk.estimate(UNIFORM, y, target)
    assert observed.low < 0.75 * 3.5 + 0.25 * y.min() and 0.75 * 3.5 + 0.25 * y.max() < observed.high
    stated = pk.estimate(UNIFORM, y, target, radius=1)
    assert (
        stated.unsupported_mass == 0.25
        and stated.half_width < observed.half_width
        and len(stated.assumptions) == 2
    )


def test_estimate_of_unseen_category_is_outcome_range():
    x = pd.DataFrame({"site": pd.Categorical(np.array(["a", "b"])[ALTERNATING], ["a", "b", "c"])})
    target = pd.DataFrame({"site": pd.Categorical(["c"], ["a", "b", "c"])})
    result = pk.estimate(x, NOISE > 0, target, outcome_range=(0, 1))
    assert (result.low, result.high, result.unsupported_mass) == (0, 1, 1)


def test_estimate_clips_to_outcome_range():
    result = pk.estimate(UNIFORM, NOISE > 2.5, [0.5], radius=50, outcome_range=(0, 1))
    assert result.low == 0 == result.sensitivity().low.min() and result.sensitivity().high.max() <= 1
    # Without events, the upper limit is close to the rule of three.
    result = pk.estimate(UNIFORM, 0 * UNIFORM, UNIFORM, outcome_range=(0, 1))
    assert result.low == 0 and 2.5 / 300 < result.high < 4 / 300


@pytest.mark.parametrize(
    "outcome_range, message",
    [((0, 0.5), "values of y are from 0 to 1"), ((1, 0), "low <= high"), (1, "must be a pair")],
)
def test_estimate_rejects_invalid_outcome_range(outcome_range, message):
    with pytest.raises(ValueError, match=message):
        pk.estimate(UNIFORM, ALTERNATING, [0.5], outcome_range=outcome_range)


@pytest.mark.parametrize("y", [NOISE > 2, np.arange(300) == 150, (NOISE > 1.6) * np.exp(NOISE[::-1])])
def test_estimate_without_shift_is_close_to_normal_interval(y):
    assert 1 < pk.estimate(UNIFORM, y, UNIFORM).half_width / (1.96 * stats.sem(1.0 * y)) < 2
