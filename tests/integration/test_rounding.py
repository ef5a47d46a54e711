"""Under rounding and overflow, a call returns the correct result or refuses the input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.kernels.lengthscales import compute_median_lengthscale
from pkjax._src.learning import q_iteration

pytestmark = pytest.mark.no_xla_optimizations
OFFSETS = np.random.default_rng(0).normal(size=(16, 2))
# Latitudes and longitudes about a metre apart, in two cities.
LENGTHSCALE = 1e-5
LOCATIONS = np.array([[48.8566, 2.3522], [52.52, 13.405]])[np.arange(16) % 2] + LENGTHSCALE * OFFSETS
SIGNAL = np.linspace(-2, 2, 16)
IS_PERTURBED = np.arange(16) % 5 == 0


def fit_bandit(observations, rewards, **options):
    actions, terminated = np.arange(len(rewards)) // 2 % 2, np.ones(len(rewards), bool)
    return pk.fitted_q(
        pk.Transitions(observations, actions, rewards, observations, terminated), horizon=1, **options
    )


@pytest.mark.parametrize(
    "kernel",
    [
        K.Gaussian(LENGTHSCALE),
        1.0 * K.Gaussian([LENGTHSCALE] * 2) * K.Constant(),
        K.StateAction(K.Gaussian(LENGTHSCALE), K.Gaussian(LENGTHSCALE)),
        lambda x, y: jnp.exp(-(((x - y) / LENGTHSCALE) ** 2).sum() / 2),
    ],
)
def test_gram_resolves_a_lengthscale_near_float32_rounding(kernel):
    assert_allclose(
        pk.gram(kernel, LOCATIONS),
        reference.compute_gram("Gaussian", LOCATIONS, None, LENGTHSCALE),
        atol=1e-6,
    )


def test_gram_resolves_a_traced_lengthscale_and_nearly_equal_points():
    actual = jax.jit(lambda lengthscale: pk.gram(K.Gaussian(lengthscale), LOCATIONS))(LENGTHSCALE)
    assert_allclose(actual, reference.compute_gram("Gaussian", LOCATIONS, None, LENGTHSCALE), atol=1e-6)
    assert_array_equal(pk.gram(K.Delta(), [0, 1, 1 + 1e-9]), np.eye(3))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [2.0**-80, 2.0**80])
def test_gram_ignores_units_whose_squares_overflow_float32(scale, dtype):
    actual = pk.gram(K.Gaussian(scale), (scale * OFFSETS).astype(dtype))
    assert_allclose(actual, reference.compute_gram("Gaussian", OFFSETS), atol=1e-6)


def test_kernel_call_preserves_timestamp_precision():
    assert_allclose(K.Laplace()([1.7e9], [1.7e9 + 1]), np.exp(-1), rtol=1e-6)


def test_traced_integers_are_exact_or_give_nan():
    compute_gram = jax.jit(lambda x: pk.gram(K.Laplace(128.0), x)[0, 1])
    assert_allclose(compute_gram(np.int32([0, 128]) + 1_700_000_000), np.exp(-1), rtol=1e-6)
    assert np.isnan(compute_gram(np.int32([0, 5]) + 1_700_000_000))
    counts = np.int32([1_000_000_001, 1_000_000_001])
    assert_allclose(jax.jit(lambda weights: pk.Measure([0, 1], weights).weights)(counts), 0.5)


def test_delta_refuses_to_merge_identifiers_beside_float32_points():
    with pytest.raises(ValueError, match=r"column 0 of q holds integers above 2\*\*24"):
        pk.mmd(pk.Measure(np.float32([0])), pk.Measure([2**24, 2**24 + 1]), kernel=K.Delta())


@pytest.mark.parametrize("magnitude", [1e-200, 1e200])
def test_response_refuses_magnitudes_whose_squares_overflow(magnitude):
    nu, rho = pk.Measure([0]), pk.Measure([1], [magnitude], normalize=False)
    with pytest.raises(ValueError, match=r"rho\.weights must be from 1e-100"):
        pk.response(rho, nu, kernel=K.Delta(), eps=0.1)
    with pytest.raises(ValueError, match="eps must be from 1e-100"):
        pk.response(nu, nu, kernel=K.Delta(), eps=magnitude)


@pytest.mark.parametrize(
    "column",
    [
        np.where(IS_PERTURBED, 0.1 + 0.2, 0.3),
        np.where(IS_PERTURBED, 0.1 + 0.2, 0.3) * 1e20,
        np.where(IS_PERTURBED, np.float32(0.3), np.float64(0.3)),
        np.where(IS_PERTURBED, np.nextafter(np.float32(0.3), np.float32(1)), np.float32(0.3)),
    ],
)
def test_defaults_ignore_a_column_that_is_constant_to_rounding(column):
    x, y = np.column_stack([SIGNAL.astype(column.dtype), column]), np.sin(3 * SIGNAL)
    queries, baseline = np.float32([[0.5, column[1]], [1.5, column[1]]]), np.c_[SIGNAL, np.zeros(16)]
    baseline_queries = queries * [1, 0]
    assert_allclose(pk.fit(x, y)(queries), pk.fit(baseline, y)(baseline_queries), atol=1e-4)
    assert_allclose(pk.estimate(x, y, x[1:3]).high, pk.estimate(baseline, y, baseline[1:3]).high, atol=1e-4)
    assert_allclose(compute_median_lengthscale(x)[0], compute_median_lengthscale(baseline)[0], rtol=1e-6)
    assert "never varied" in pk.estimate(baseline, column, baseline_queries).assumptions[0]


@pytest.mark.parametrize(("lengthscale", "scale"), [(LENGTHSCALE, 1), (1, 1e-25), (1, 1e25)])
def test_fitted_q_skips_float32_where_it_would_change_the_result(lengthscale, scale, monkeypatch):
    monkeypatch.setattr(q_iteration, "_FLOAT32_BLOCK_THRESHOLD", 0)
    observations, kernel = LOCATIONS if lengthscale < 1 else OFFSETS, K.StateAction(K.Laplace(lengthscale))
    result = fit_bandit(observations, scale * SIGNAL, kernel=kernel, radius=scale)
    actions = np.arange(16) // 2 % 2
    matrix = reference.compute_gram("Laplace", observations, None, lengthscale) * reference.compute_gram(
        "Delta", actions
    )
    expected = matrix @ reference.make_ball_solver(matrix)(SIGNAL, 1)
    assert_allclose(np.asarray(result.q(0, observations, actions), float) / scale, expected, atol=1e-5)


def test_fitted_q_distinguishes_large_state_identifiers():
    """Each state has taken only one action, and must prefer it to the one that its neighbour has taken."""
    states = 10**9 + np.arange(16) // 2 % 2
    policy = fit_bandit(states, 1.0 * (states > 10**9)).policy
    assert_array_equal(policy.act(0, [[10**9], [10**9 + 1]]), [0, 1])
    assert policy.q(0, [10**9])[0, 1] < 0
