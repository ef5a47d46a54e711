"""float64 arrays that are stored as three float32 parts."""

import jax
import numpy as np
from numpy.testing import assert_array_equal

from pkjax._src.core.precision import TripleFloat32


def test_triple_float32_converts_to_the_original_array_after_jit():
    expected = np.random.default_rng(0).normal(size=(3, 2))
    actual = jax.jit(lambda parts: parts)(TripleFloat32.from_array(expected))
    assert actual.shape == expected.shape
    assert_array_equal(np.asarray(actual), expected)
