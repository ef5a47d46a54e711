"""`as_optimizer`: equality by value, and optax wrappers."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from pkjax._src.core.optimizers import as_optimizer

pytestmark = pytest.mark.no_xla_optimizations


def minimize_square(optimizer):
    def compute_loss(x):
        return (x**2).sum() / 2

    def take_step(carry, _):
        x, state = carry
        update, state = optimizer.update(x, state, x, value=compute_loss(x), grad=x, value_fn=compute_loss)
        return (x + update, state), None

    return jax.lax.scan(take_step, (jnp.ones(1), optimizer.init(jnp.ones(1))), length=4)[0][0]


@pytest.mark.parametrize(
    "make_optimizer",
    [
        optax.adam,
        optax.lbfgs,
        optax.inject_hyperparams(optax.sgd),
        lambda rate: optax.adam(optax.exponential_decay(rate, 10, 0.5)),
        lambda rate: optax.sgd(lambda step: rate / jnp.sqrt(1 + step)),
        lambda rate: optax.chain(optax.clip(np.array([rate, 1])), optax.sgd(1.0)),
        # These two differ only on parameters of some shapes.
        lambda rate: optax.adafactor(0.1, min_dim_size_to_factor=int(1000 * rate)),
        lambda rate: optax.adamw(0.1, mask=lambda params: params.size > 1000 * rate),
    ],
)
def test_as_optimizer_compares_by_value(make_optimizer):
    first, same, different = (as_optimizer(make_optimizer(rate)) for rate in (0.1, 0.1, 0.2))
    assert first == same and hash(first) == hash(same) and first != different


def test_as_optimizer_never_matches_on_stale_state():
    config, rates = types.SimpleNamespace(rate=0.1), [0.1]
    assert len({as_optimizer(optax.sgd(lambda step: config.rate)) for _ in range(2)}) == 2

    def make_optimizer(rates):
        return as_optimizer(optax.sgd(lambda step: rates[0]))

    mutated = make_optimizer(rates)
    assert mutated == make_optimizer([0.1])
    rates[0] = 0.2
    mutated.init(np.zeros(1))
    assert mutated != make_optimizer([0.1])


@pytest.mark.parametrize(
    "make_optimizer, expected",
    [
        # Two steps multiply x by 1/4, and synchronizing averages that with 1.
        (lambda: optax.lookahead(optax.sgd(0.5), 2, 0.5), (5 / 8) ** 2),
        (lambda: optax.MultiSteps(optax.sgd(0.5), 2), 1 / 4),
        # Each step takes the gradient at 3/2 x.
        (lambda: optax.contrib.sam(optax.sgd(0.5), optax.sgd(0.5), opaque_mode=True), 4**-4),
    ],
)
def test_as_optimizer_runs_optax_wrappers(make_optimizer, expected):
    optimizer = as_optimizer(make_optimizer())
    assert optimizer == as_optimizer(make_optimizer())
    assert_allclose(minimize_square(optimizer), expected, rtol=1e-6)
