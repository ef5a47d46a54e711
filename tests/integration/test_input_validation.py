"""Public calls accept frames, lists and column vectors, and describe the input that they refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pkjax as pk
from pkjax import kernels as K

pytestmark = pytest.mark.no_xla_optimizations
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(12, 2)) * [1, 3]
Z = RNG.normal(size=(5, 2)) * [1, 3]
Y = np.sin(X[:, 0])
ACTIONS = np.arange(12) % 2
TERMINATED = np.arange(12) % 4 == 3
OPTIONS = {"kernel": K.Laplace(), "eps": 0.1}


def make_frame(points):
    return pd.DataFrame(points, columns=["age", "dose"])


def make_swapped_frame(points):
    return make_frame(points)[["dose", "age"]]


def make_log(x=X, y=Y, next_observations=None, actions=ACTIONS):
    return pk.Transitions(
        x,
        actions,
        y,
        X[::-1] if next_observations is None else next_observations,
        TERMINATED,
        steps=np.arange(12) % 4,
    )


# Each call takes points `x` [12, 2], values `y` [12] and query points `z` [5, 2].
CALLS = {
    "gram_product": lambda x, y, z: pk.gram_product(K.Laplace(), z, x, y).ravel(),
    "mmd": lambda x, y, z: pk.mmd(pk.Measure(x, y, normalize=False), pk.Measure(z), kernel=K.Laplace()),
    "response": lambda x, y, z: pk.response(pk.Measure(z), pk.Measure(x, y**2), **OPTIONS).witness(z),
    "worst_case": lambda x, y, z: (
        pk.worst_case(pk.families.Points(z), pk.Measure(x, y**2), key=KEY, **OPTIONS).upper
    ),
    "listed": lambda x, y, z: (
        pk.worst_case(
            pk.families.Listed([pk.Measure(x), pk.Measure(z)]), pk.Measure(x, y**2), key=KEY, **OPTIONS
        ).upper
    ),
    "complexity": lambda x, y, z: (
        pk.complexity(pk.families.Listed([pk.Measure(x, y**2)]), domain=z, key=KEY, **OPTIONS).upper
    ),
    "fit": lambda x, y, z: pk.fit(x, y)(z).ravel(),
    "estimate": lambda x, y, z: pk.estimate(x, y, pk.Measure(z)).value,
    "fitted_q": lambda x, y, z: pk.fitted_q(make_log(x, y), horizon=3).q(0, z),
    "mercer": lambda x, y, z: pk.theory.mercer(K.Laplace(), pk.Measure(x, y**2)).eigenfunctions(z, 2) ** 2,
}
parametrize_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)

INVALID_KERNELS = {
    "positive semi-definite": lambda x, y: jnp.abs(x - y).sum(),
    "symmetric": lambda x, y: jnp.exp(-((x - 2 * y) ** 2).sum()),
    "NaN or infinity": lambda x, y: jnp.sin(x - y).sum() / (x - y).sum(),
}


@parametrize_call
def test_call_accepts_frames_lists_and_column_vectors(call):
    expected = call(X, Y, Z)
    assert np.isfinite(expected).all()
    for arguments in (
        (make_frame(X), pd.Series(Y), make_swapped_frame(Z)),
        (X.tolist(), Y[:, None], np.asfortranarray(Z)),
    ):
        assert_allclose(call(*arguments), expected, rtol=1e-5, atol=1e-7)


@parametrize_call
def test_call_describes_invalid_input(call):
    x_with_nan = X.copy()
    x_with_nan[3, 1] = np.nan
    inputs_by_message = {
        r"NaN or infinity, first at index \[3": [
            (x_with_nan, Y, Z),
            (X, np.where(np.arange(12) == 3, np.inf, Y), Z),
        ],
        "at least one": [(X[:0], Y[:0], Z), (X, Y, Z[:0])],
        "row|per point|per transition|columns": [(X.T, Y, Z), (X, Y[:-1], Z)],
        "columns|feature": [(X, Y, Z[:, :1]), (X, Y, Z.T)],
        "real numbers": [(make_frame(X).assign(dose=pd.Timestamp("2024-01-01")), Y, Z)],
        r"has the columns \[": [(make_frame(X), Y, pd.DataFrame(Z, columns=["dose", "weight"]))],
    }
    for message, inputs in inputs_by_message.items():
        for arguments in inputs:
            with pytest.raises((ValueError, TypeError), match=message):
                call(*arguments)


@pytest.mark.parametrize("name", ["fit", "estimate"])
def test_call_ignores_a_constant_column(name):
    x, z = (np.column_stack([points, np.full(len(points), 7.0)]) for points in (X, Z))
    assert_allclose(CALLS[name](x, Y, z), CALLS[name](X, Y, Z), rtol=1e-4)


def test_transitions_accepts_float_actions_and_permuted_columns(tmp_path):
    expected = pk.fitted_q(make_log(), horizon=3)
    pk.save(
        tmp_path / "out",
        pk.fitted_q(make_log(make_frame(X), Y, make_swapped_frame(X[::-1]), ACTIONS * 1.0), horizon=3),
    )
    loaded = pk.load(tmp_path / "out")
    assert_array_equal(loaded.q(0, make_swapped_frame(Z)), expected.q(0, Z))
    assert [loaded.policy.act(0, row) for _, row in make_swapped_frame(X).iterrows()] == expected.policy.act(
        0, X
    ).tolist()
    with pytest.raises(ValueError, match=r"transitions has the columns \['dose', 'age'\]"):
        pk.evaluate(loaded.policy, make_log(make_swapped_frame(X), Y, make_swapped_frame(X[::-1])))


@pytest.mark.parametrize("message", INVALID_KERNELS)
def test_call_refuses_an_invalid_kernel_function(message):
    kernel = K.Function(INVALID_KERNELS[message]) + 0.01 * K.Delta()
    with pytest.raises(ValueError, match=message):
        pk.response(pk.Measure(Z), pk.Measure(X), kernel=kernel, eps=0.1)
    with pytest.raises(ValueError, match=message):
        pk.fit(X, Y, kernel=kernel)


def test_mmd_raises_on_overflow():
    with pytest.raises(ValueError, match="rescale"):
        pk.mmd(pk.Measure([1e200]), pk.Measure([0]), kernel=K.Matern32())
