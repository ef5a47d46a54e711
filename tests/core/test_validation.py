"""Conversion of PRNG keys."""

import jax
import pytest

from pkjax._src.core.validation import as_key

pytestmark = pytest.mark.no_xla_optimizations


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_as_key_converts_to_the_default_implementation(impl, key):
    keys = [as_key(jax.random.key(seed, impl=impl)) for seed in (0, 0, 1)]
    assert keys[0].dtype == as_key(jax.random.PRNGKey(0, impl=impl)).dtype == key.dtype
    assert keys[0] == keys[1] != keys[2] and as_key(key) is key
