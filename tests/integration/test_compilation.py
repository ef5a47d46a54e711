"""Fusion counts of the public calls, and the sizes at which they recompile."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference
from support.compile_counts import run_and_count_compilations

import pkjax as pk
from benchmarks import first_calls
from pkjax import kernels as K

pytestmark = pytest.mark.default_xla_settings
# No other test module uses this point dimension, so the first call of each test here compiles.
WIDTH = 6
KERNEL = K.Laplace()

# About 10% above the counts on jax 0.10.2, since other versions fuse a little differently.
FUSION_BUDGETS = {
    "response": 185,
    "jit(response)": 475,
    "jit(grad(response))": 340,
    "fit": 135,
    "worst_case": 485,
    "gram": 5,
    "gram_product": 5,
    "mmd": 10,
    "fit, defaults": 90,
    "fit, rank 100": 215,
    "fitted_q": 185,
    "fitted_reward": 210,
    "estimate": 25,
    "evaluate": 270,
    "evaluate, with a model": 45,
    "coverage": 505,
    "seminorm": 10,
    "complexity, 2 rounds": 530,
}


def make_data(row_count):
    points = np.random.default_rng(row_count).normal(size=(row_count, WIDTH))
    return points, np.sin(points.sum(1))


def check_response(x, y):
    rho, nu = pk.Measure(x[:9] + 0.3), pk.Measure(x)
    result = pk.response(rho, nu, kernel=KERNEL, eps=0.1)
    assert result.lower <= reference.compute_response("Laplace", rho, nu, 0.1) <= result.upper
    assert result.g.shape == result.witness(x).shape == y.shape


def check_fit(x, y):
    gram = reference.compute_gram("Laplace", x)
    assert_allclose(
        pk.fit(x, y, kernel=KERNEL, radius=2)(x), gram @ reference.make_ball_solver(gram)(y, 2), atol=1e-4
    )


def check_gram(x, y):
    expected = reference.compute_gram("Laplace", x)
    assert_allclose(pk.gram(KERNEL, x), expected, atol=1e-5)
    assert_allclose(pk.gram_product(KERNEL, x, x, y), expected @ y, atol=1e-4)
    assert_allclose(pk.gram_product(KERNEL, x[:5], x, y), expected[:5] @ y, atol=1e-4)


def check_mmd(x, y):
    p, q = pk.Measure(x[:9] + 0.3), pk.Measure(x)
    gram, p_weights, q_weights = reference.merge_supports("Laplace", p, q)
    difference = p_weights - q_weights
    assert_allclose(pk.mmd(p, q, kernel=KERNEL), np.sqrt(difference @ gram @ difference), rtol=1e-5)


def check_estimate(x, y):
    result = pk.estimate(x, y, x[:9], kernel=K.Delta(), radius=1e4, noise=1)
    assert_allclose([result.value, result.weights @ y], y[:9].mean(), atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("name", FUSION_BUDGETS)
def test_first_call_stays_within_its_fusion_budget(name):
    calls = first_calls.create_calls()
    assert set(calls) == set(FUSION_BUDGETS)
    jax.clear_caches()
    assert 0 < first_calls.measure_first_call(calls[name])[1] <= FUSION_BUDGETS[name]


@pytest.mark.parametrize("check", [check_response, check_fit, check_gram, check_mmd, check_estimate])
@pytest.mark.no_xla_optimizations
def test_padding_limits_the_sizes_that_compile_in_one_doubling(check):
    sizes = np.linspace(57, 114, 40, endpoint=False).astype(int)
    _, counts = run_and_count_compilations(lambda size: check(*make_data(size)), sizes)
    assert counts[0] > 0 and np.count_nonzero(counts) <= 6, counts
