"""`bound_function` encloses the range of a traced function on an interval."""

import jax.numpy as jnp
import numpy as np

from pkjax._src.core.interval_arithmetic import bound_function


def test_bound_function_is_infinite_without_interval_rule():
    low, high = bound_function(jnp.tan, jnp.array([1.0]), jnp.array([2.0]))
    assert low == -np.inf and high == np.inf


def test_bound_function_distinguishes_constants_with_equal_repr():
    with np.printoptions(precision=2):
        low, high = bound_function(lambda z: z * 1.004 - z * 1.001, jnp.array([100.0]), jnp.array([200.0]))
    assert low <= 0.3 and high >= 0.6
