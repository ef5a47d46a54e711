"""Properties of `response`, `fit`, `mmd` and `estimate` on random problems.

Results do not depend on row order, units, origin, dtype, container or size, and match the references.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import reference

import pkjax as pk
from pkjax._src.offline import balancing_weights

pytestmark = pytest.mark.no_xla_optimizations
ROW_COUNT = 24
QUERY_COUNT = 6
EPS = 0.05
RADIUS = 2.0
NOISE = 0.3
# Coordinates are multiples of this, so that moving the origin or narrowing the dtype rounds nothing.
GRID_SPACING = 2.0**-10


def make_settings(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    queries: np.ndarray
    lengthscale: np.ndarray
    y_scale: float = 1.0
    kernel_scale: float = 1.0

    @property
    def kernel(self):
        return self.kernel_scale * pk.kernels.Matern32(self.lengthscale)

    @property
    def measures(self):
        return pk.Measure(self.queries), pk.Measure(self.x, self.weights)

    @property
    def radius(self):
        return RADIUS * self.y_scale / self.kernel_scale**0.5

    def take_rows(self, rows):
        return self._replace(x=self.x[rows], y=self.y[rows], weights=self.weights[rows])


def make_problem(seed, row_count=ROW_COUNT):
    """Return a random problem. Some rows repeat, some have weight 0, and one query is also a row."""
    rng = np.random.default_rng(seed)
    x, queries = (
        np.round(rng.normal(size=(count, 2)) / GRID_SPACING) * GRID_SPACING
        for count in (row_count, QUERY_COUNT)
    )
    x[:3], queries[0] = x[3:6], x[7]
    y = np.round((np.sin(2 * x[:, 0]) + NOISE * rng.normal(size=row_count)) / GRID_SPACING) * GRID_SPACING
    return Problem(x, y, rng.integers(0, 4, row_count).astype(float), queries, rng.uniform(0.5, 2, 2))


def compute_response(problem):
    scale = problem.kernel_scale**0.5
    result = pk.response(*problem.measures, kernel=problem.kernel, eps=EPS * scale)
    assert result.converged and result.lower <= result.value <= result.upper
    return np.array([result.lower, result.upper], float) / scale


def compute_mmd(problem):
    return float(pk.mmd(*problem.measures, kernel=problem.kernel)) / problem.kernel_scale**0.5


def compute_fit(problem):
    fitted = pk.fit(
        problem.x, problem.y, kernel=problem.kernel, radius=problem.radius, weights=problem.weights
    )
    return np.asarray(fitted(problem.queries), float) / problem.y_scale


def compute_default_fit(problem):
    fitted = pk.fit(problem.x, problem.y, weights=problem.weights)
    return np.asarray(fitted(problem.queries), float) / problem.y_scale


def compute_estimate(problem):
    options = {"kernel": problem.kernel, "radius": problem.radius, "noise": NOISE * problem.y_scale}
    result = pk.estimate(problem.x, problem.y, problem.queries, **options)
    return np.array([result.low, result.high]) / problem.y_scale


def compute_default_estimate(problem):
    result = pk.estimate(problem.x, problem.y, problem.queries)
    return np.array([result.low, result.high]) / problem.y_scale


WEIGHTED_CALLS = [compute_response, compute_mmd, compute_fit, compute_default_fit]
parametrize_call = pytest.mark.parametrize(
    "call", [*WEIGHTED_CALLS, compute_estimate, compute_default_estimate]
)
SEEDS = st.integers(0, 2**16)


def assert_same_result(call, problem, transformed, tolerance=2e-5):
    assert_allclose(call(transformed), call(problem), rtol=tolerance, atol=tolerance)


def convert_to_pandas(array):
    index = [f"row {i}" for i in range(len(array))][::-1]
    return pd.Series(array, index) if array.ndim == 1 else pd.DataFrame(array, index, ["age", "dose"])


CONTAINERS = {
    "list": np.ndarray.tolist,
    "jax": jnp.asarray,
    "strided": lambda array: np.repeat(array, 2, axis=0)[::2],
    "big-endian": lambda array: array.astype(">f8"),
    "unmasked": np.ma.masked_invalid,
    "pandas": convert_to_pandas,
    "nullable pandas": lambda array: convert_to_pandas(array).convert_dtypes(),
}


@parametrize_call
@make_settings(8)
@given(seed=SEEDS, order=st.permutations(range(ROW_COUNT)))
def test_call_ignores_row_order(call, seed, order):
    problem = make_problem(seed)
    assert_same_result(call, problem, problem.take_rows(order))


@parametrize_call
@make_settings(16)
@given(
    seed=SEEDS,
    x_exponents=st.tuples(*[st.integers(-90, 90)] * 2),
    y_exponent=st.integers(-200, 200),
    kernel_exponent=st.integers(-60, 90),
    weight_exponent=st.sampled_from([-310, -30, 0, 30, 307]),
)
def test_call_ignores_units(call, seed, x_exponents, y_exponent, kernel_exponent, weight_exponent):
    problem, x_scales, y_scale = make_problem(seed), 10.0 ** np.array(x_exponents), 10.0**y_exponent
    transformed = Problem(
        problem.x * x_scales,
        problem.y * y_scale,
        problem.weights * 10.0**weight_exponent,
        problem.queries * x_scales,
        problem.lengthscale * x_scales,
        y_scale,
        10.0**kernel_exponent,
    )
    assert_same_result(call, problem, transformed)


@parametrize_call
@make_settings(8)
@given(seed=SEEDS, origin=st.tuples(*[st.integers(-(10**12), 10**12)] * 2))
def test_call_ignores_the_origin_of_points(call, seed, origin):
    problem = make_problem(seed)
    assert_same_result(
        call, problem, problem._replace(x=problem.x + origin, queries=problem.queries + origin)
    )


@pytest.mark.parametrize("call", [compute_estimate, compute_default_estimate])
@make_settings(8)
@given(seed=SEEDS, origin=st.integers(-(10**9), 10**9))
def test_estimate_is_equivariant_to_the_origin_of_y(call, seed, origin):
    problem = make_problem(seed)
    assert_allclose(call(problem._replace(y=problem.y + origin)) - origin, call(problem), atol=1e-5)


@parametrize_call
@make_settings(8)
@given(seed=SEEDS, dtype=st.sampled_from([np.float32, np.int16, np.int32, np.int64, np.longdouble, object]))
def test_call_ignores_dtype(call, seed, dtype):
    problem = make_problem(seed)
    x, y, queries = (
        (array / GRID_SPACING).astype(dtype) for array in (problem.x, problem.y, problem.queries)
    )
    lengthscale, y_scale = problem.lengthscale / GRID_SPACING, 1 / GRID_SPACING
    assert_same_result(
        call, problem, Problem(x, y, problem.weights.astype(dtype), queries, lengthscale, y_scale)
    )


@parametrize_call
@make_settings(2)
@given(seed=SEEDS)
def test_call_ignores_container(call, seed):
    problem = make_problem(seed)
    for convert in CONTAINERS.values():
        assert_same_result(call, problem, Problem(*map(convert, problem[:4]), problem.lengthscale))


@pytest.mark.parametrize("call", WEIGHTED_CALLS)
@make_settings(8)
@given(seed=SEEDS, fill_value=st.sampled_from([-999.0, 1e20, -1e30, 1e38]))
def test_call_ignores_values_in_zero_weight_rows(call, seed, fill_value):
    problem = make_problem(seed)
    problem.weights[0] = 0
    x, y = problem.x.copy(), problem.y.copy()
    x[problem.weights == 0], y[problem.weights == 0] = fill_value, fill_value
    assert_same_result(call, problem, problem._replace(x=x, y=y))


# `response` iterates above 96 points and `fit` above 512, and `mmd` uses several tiles above 1,280.
@pytest.mark.parametrize(
    ("call", "row_count"), [(compute_response, 100), (compute_fit, 520), (compute_mmd, 1300)]
)
@make_settings(8)
@given(
    seed=SEEDS,
    scale=st.sampled_from([1, 2.0**-20, 1e-25, 1e25]),
    origin=st.sampled_from([0, 2**22]),
    y_scale=st.sampled_from([1, 1e-30, 1e30]),
    kernel_scale=st.sampled_from([1, 1e-50, 1e30]),
)
@example(seed=0, scale=2.0**-20, origin=2**22, y_scale=1, kernel_scale=1)
def test_call_ignores_its_size_threshold(call, row_count, seed, scale, origin, y_scale, kernel_scale):
    """Each row is split into nearly equal ones, in two clusters with zero kernel value between them."""
    problem, rng = make_problem(seed), np.random.default_rng(seed)
    problem.x[::2] += origin
    problem.queries[::2] += origin
    rows = np.arange(row_count) % ROW_COUNT
    transformed = Problem(
        (problem.x[rows] + 1e-6 * rng.normal(size=(row_count, 2))) * scale,
        problem.y[rows] * y_scale,
        (problem.weights / np.bincount(rows))[rows],
        problem.queries * scale,
        problem.lengthscale * scale,
        y_scale,
        kernel_scale,
    )
    assert_same_result(call, problem, transformed, tolerance=2e-3)


@make_settings(4)
@given(seed=SEEDS, scale=st.sampled_from([1, 1e-25, 1e25]))
def test_estimate_ignores_its_size_threshold(seed, scale):
    problem = make_problem(seed)
    expected = compute_estimate(problem)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(balancing_weights, "MAX_DIRECT_POINTS", 8)
        actual = compute_estimate(problem._replace(y=problem.y * scale, y_scale=scale, kernel_scale=scale))
    assert_allclose(actual, expected, atol=5e-3)


@make_settings(25)
@given(seed=SEEDS, log_eps=st.floats(-3, 0.5), row_count=st.sampled_from([ROW_COUNT, 100]))
def test_response_brackets_the_reference(seed, log_eps, row_count):
    problem, eps = make_problem(seed, row_count), 10**log_eps
    result = pk.response(*problem.measures, kernel=problem.kernel, eps=eps)
    expected = reference.compute_response("Matern32", *problem.measures, eps, problem.lengthscale)
    assert result.lower * (1 - 1e-9) <= expected <= result.upper * (1 + 1e-9)


@make_settings(8)
@given(seed=SEEDS)
def test_mmd_fit_and_estimate_match_the_references(seed):
    problem = make_problem(seed)
    matrix = reference.compute_gram(
        "Matern32", np.vstack([problem.x, problem.queries]), None, problem.lengthscale
    )
    weights, query_weights = problem.weights / problem.weights.sum(), np.full(QUERY_COUNT, 1 / QUERY_COUNT)

    def compute_distance(row_weights):
        signed_weights = np.append(row_weights, -query_weights)
        return np.sqrt(signed_weights @ matrix @ signed_weights)

    assert_allclose(compute_mmd(problem), compute_distance(weights), rtol=1e-6)
    expected = reference.solve_fit_with_cvxpy(matrix, problem.y, weights, RADIUS)[ROW_COUNT:]
    assert_allclose(compute_fit(problem), expected, atol=1e-3)
    result = pk.estimate(
        problem.x, problem.y, problem.queries, kernel=problem.kernel, radius=RADIUS, noise=NOISE
    )
    assert_allclose(result.value, result.weights @ problem.y, atol=1e-9)
    assert result.bias_part * (1 - 1e-6) <= RADIUS * compute_distance(result.weights) <= result.bias_part
