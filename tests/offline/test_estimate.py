"""`estimate`: balancing weights and their confidence intervals."""

import causaldata
import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import reference

import pkjax as pk
from benchmarks import shifts
from pkjax import kernels as K
from pkjax._src.offline import balancing_weights

NORMAL_QUANTILE = stats.norm.ppf(0.975)


def make_covariate_shift(seed=0, row_count=60):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 2))
    return (
        x,
        np.sin(x[:, 0]) + 0.3 * rng.normal(size=row_count),
        pk.Measure(rng.normal(0.8, 0.5, (15, 2)), rng.random(15)),
    )


def compute_mmd(kernel_name, x, weights, target):
    signed_weights = np.append(weights, -target.weights)
    return np.sqrt(
        signed_weights @ reference.compute_gram(kernel_name, np.vstack([x, target.points])) @ signed_weights
    )


@pytest.mark.parametrize("kernel_name", ["Laplace", "Gaussian", "Linear"])
@pytest.mark.parametrize("radius, noise", [(1, 1), (30, 0.1), (0.01, 1)])
def test_estimate_matches_cvxpy_and_decomposes_half_width(kernel_name, radius, noise):
    x, y, target = make_covariate_shift()
    x[:10] = x[10:20]
    result = pk.estimate(x, y, target, kernel=getattr(K, kernel_name)(), radius=radius, noise=noise)
    phi = reference.compute_features(reference.compute_gram(kernel_name, np.vstack([x, target.points])))
    w = cp.Variable(len(x))
    half_width = radius * cp.norm(
        w @ phi[: len(x)] - target.weights @ phi[len(x) :]
    ) + NORMAL_QUANTILE * noise * cp.norm(w)
    assert_allclose(
        result.high - result.value,
        cp.Problem(cp.Minimize(half_width), [cp.sum(w) == 1]).solve(cp.CLARABEL),
        rtol=2e-3,
    )
    assert_allclose(
        [result.weights.sum(), result.value, result.effective_samples],
        [1, result.weights @ y, 1 / (result.weights @ result.weights)],
    )
    assert_allclose(result.noise_part, NORMAL_QUANTILE * noise * np.linalg.norm(result.weights))
    assert (
        0
        <= result.bias_part - radius * np.nan_to_num(compute_mmd(kernel_name, x, result.weights, target))
        <= 1e-5 * radius
    )


@pytest.mark.parametrize("options", [{}, {"radius": 3.0, "noise": 0.3}])
def test_estimate_iterative_solver_matches_direct_solver(options, monkeypatch):
    x, y, target = make_covariate_shift(row_count=1600)
    actual = pk.estimate(x, y, target, kernel=K.Laplace(), **options)
    monkeypatch.setattr(balancing_weights, "MAX_DIRECT_POINTS", 2000)
    expected = pk.estimate(x, y, target, kernel=K.Laplace(), radius=actual.radius, noise=actual.noise)
    assert_allclose(actual.half_width, expected.half_width, rtol=3e-3)
    assert abs(actual.value - expected.value) < 0.02 * expected.half_width
    assert_allclose(
        actual.bias_part, actual.radius * compute_mmd("Laplace", x, actual.weights, target), rtol=1e-5
    )
    if options:
        monkeypatch.undo()
        assert_array_equal(
            pk.estimate(x, -(y**2), target, kernel=K.Laplace(), **options).weights, actual.weights
        )


def test_estimate_is_invariant_to_origin_scale_row_order_and_container():
    x, y, target = make_covariate_shift()
    result = pk.estimate(x, y, target)
    rescaled = pk.estimate(x, 1e6 - 250 * y, target)
    assert_allclose(
        [(1e6 - values) / 250 for values in (rescaled.value, rescaled.high, rescaled.low)],
        [result.value, result.low, result.high],
        rtol=1e-5,
    )
    assert_allclose(rescaled.weights, result.weights, atol=1e-6)
    order = np.random.default_rng(0).permutation(60)
    scale = np.array([1e3, 1e-2])
    permuted = pk.estimate(
        1.7e9 * (scale > 1) + scale * x[order],
        y[order, None],
        pk.Measure(1.7e9 * (scale > 1) + scale * target.points, target.weights),
    )
    assert_allclose(permuted.weights, result.weights[order], atol=1e-5)
    frames = [pd.DataFrame(values, columns=["a", "b"]) for values in (x, target.points)]
    from_frames = pk.estimate(frames[0], pd.Series(y), frames[1][["b", "a"]].assign(name="text"))
    assert_allclose(from_frames.value, pk.estimate(x, y, target.points).value, rtol=1e-6)


def test_estimate_covers_worst_case_function_at_level():
    x, _, target = make_covariate_shift()
    rng = np.random.default_rng(1)
    result = pk.estimate(x, np.zeros(60), target, kernel=K.Laplace(), radius=2, noise=0.5, level=0.9)
    signed_weights = np.append(result.weights, -target.weights)
    gram = reference.compute_gram("Laplace", np.vstack([x, target.points]))
    worst_values = 7 + 2 * gram @ signed_weights / np.sqrt(signed_weights @ gram @ signed_weights)
    samples = worst_values[:60] + 0.5 * rng.normal(size=(20_000, 60))
    assert (
        0.9
        <= np.mean(abs(samples @ result.weights - target.weights @ worst_values[60:]) <= result.half_width)
        <= 0.953
    )
    assert_allclose(
        pk.estimate(x, samples[0], target, kernel=K.Laplace(), radius=2, noise=0.5, level=0.9).value,
        samples[0] @ result.weights,
    )


@pytest.mark.long
@pytest.mark.parametrize("layout", list(shifts.LAYOUTS)[:2])
def test_estimate_with_auto_radius_covers_and_reports_assumption(layout):
    is_covered = []
    for seed, shape in enumerate(list(shifts.SHAPES) * 20):
        *inputs, expected = shifts.make_problem(layout, shape, 1000 + seed + seed // 6)
        result = pk.estimate(*inputs)
        is_covered.append(result.low <= expected <= result.high)
    assert np.mean(is_covered) >= 0.95 and all(
        "estimated from the data" in assumption for assumption in result.assumptions
    )


def test_sensitivity_matches_estimate_at_each_radius():
    x, y, target = make_covariate_shift()
    curve = pk.estimate(x, y, target, radius=1, noise=0.3).sensitivity([0, 0.5, 20])
    expected = pk.estimate(x, y, target, radius=20, noise=0.3)
    assert_allclose([curve.low[2], curve.high[2]], [expected.low, expected.high])
    assert_allclose(
        [curve.value[0], curve.high[0] - curve.value[0]],
        [y.mean(), NORMAL_QUANTILE * 0.3 / 60**0.5],
        rtol=1e-4,
    )
    assert (np.diff(curve.high - curve.low) > 0).all()


@pytest.mark.long
def test_estimate_from_lalonde_controls_matches_randomized_trial():
    controls, trial = (data.load_pandas().data for data in (causaldata.cps_mixtape, causaldata.nsw_mixtape))
    columns = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
    result = pk.estimate(controls[columns], controls.re78, pk.Measure(trial[trial.treat == 1][columns]))
    expected = trial[trial.treat == 0].re78.mean()
    assert abs(result.value - expected) < 700 and result.low < expected < result.high < controls.re78.mean()


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"y": np.zeros(59)}, "one entry per row of x"),
        ({"target": pk.Measure([1.0])}, "same number of columns"),
        ({"radius": -1}, "radius must be"),
        ({"noise": "big"}, "noise must be"),
        ({"level": 95}, "level must be"),
        ({"x": [[0, 1], [1, 0]], "y": [0, 1]}, "at least 3 rows"),
    ],
)
def test_estimate_rejects_invalid_argument(changes, message):
    with pytest.raises(ValueError, match=message):
        pk.estimate(**dict(zip(("x", "y", "target"), make_covariate_shift(), strict=True)) | changes)
