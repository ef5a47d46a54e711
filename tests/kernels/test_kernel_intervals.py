"""Interval bounds on the values and the diagonal of a kernel over a cell."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.domains import Cell


def custom_kernel(x, y):
    damped_cosine = jnp.cos(3 * (x - y)).prod() * jnp.exp(-jnp.abs(x - y).sum())
    return damped_cosine + (x ** np.array([1, 3])) @ (y ** np.array([1, 3])) / (1 + x @ x) / (1 + y @ y)


@pytest.mark.parametrize(
    "kernel",
    [
        K.Gaussian([0.3, 1.0]) + 0.5 * K.Matern32(0.4) * K.Linear(),
        K.StateAction(K.PowerLaw(1.5), K.Laplace()),
        K.NTK() + K.Chebyshev(pk.Box([-2, -2], [2, 2]), 3),
        K.Features(
            lambda result, z: jax.nn.relu(result @ z) + jnp.tanh(result @ z),
            np.cos(np.arange(10.0)).reshape(5, 2),
        ),
        K.Function(custom_kernel),
    ],
    ids=["radial", "periodic", "dot_product", "features", "function"],
)
def test_kernel_interval_bounds_contain_values_on_cell(kernel):
    rng = np.random.default_rng(0)
    kernel = kernel.bind(2)
    low = rng.uniform(-1.5, 1, (60, 2))
    y = rng.normal(size=(7, 2))
    high = low + np.geomspace(1e-3, 1, 60)[:, None]
    z = low[:, None] + (high - low)[:, None] * rng.uniform(-0.2, 1.2, (60, 50, 2)).clip(0, 1)

    def compute_margins(low, high, z):
        bounds = kernel.span(Cell(low, high), y)
        values = kernel.block(z, jnp.asarray(y))
        margins = (
            (values - bounds.low).min(),
            (bounds.high - values).min(),
            kernel.peak(Cell(low, high)) - kernel.diagonal(z).max(),
        )
        return jnp.array(margins), (bounds.high - bounds.low).max()

    with jax.enable_x64(True):
        margins, widths = map(np.asarray, jax.jit(jax.vmap(compute_margins))(low, high, z))
    assert margins.min() >= -1e-12 and widths[0] < 0.2
