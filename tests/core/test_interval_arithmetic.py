"""Interval bounds of traced functions."""

import jax.numpy as jnp
import numpy as np
import pytest

from pkjax._src.core.interval_arithmetic import bound_function

pytestmark = pytest.mark.no_xla_optimizations


@pytest.mark.parametrize("reduce", [jnp.abs, jnp.real, lambda z: jnp.real(z * z)])
def test_bound_function_contains_functions_of_complex_numbers(reduce):
    low, high = bound_function(lambda z: reduce(1 + jnp.exp(1j * z)), jnp.float32(0), jnp.float32(3))
    values = reduce(1 + np.exp(1j * np.linspace(0, 3, 7)))
    assert low <= values.min() and values.max() <= high
