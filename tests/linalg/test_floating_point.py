"""Compensated summation."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from pkjax._src.linalg.floating_point import sum_compensated

pytestmark = pytest.mark.default_xla_settings


def test_sum_compensated_is_accurate_under_cancellation():
    x = np.random.default_rng(0).uniform(size=20_000).astype(np.float32)
    x = np.concatenate([x, [0.25], -x], dtype=np.float32)
    assert_allclose(sum_compensated(jnp.asarray(x)), 0.25, atol=1e-6)
