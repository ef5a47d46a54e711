"""Padding and matching of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pkjax._src.core.rows import find_first_match, find_row_indices, pad_with_copies

pytestmark = pytest.mark.no_xla_optimizations


def test_pad_with_copies_preserves_the_proportions_of_sorted_rows():
    for labels in np.arange(1030) // 515, np.arange(1030) % 2:
        assert abs(pad_with_copies(labels, 1280).sum() - 640) <= 5
    assert np.bincount(pad_with_copies(np.arange(1030), 1280)).max() == 2


@pytest.mark.default_xla_settings
def test_find_first_match_finds_equal_rows():
    table = jnp.array([[1.0, 2.0], [2.0, 1.0], [1.0, 2.0], [0.0, 5.0]])
    queries = jnp.array([[1.0, 2.0], [-0.0, 5.0], [2.0, 2.0]])
    assert (
        find_first_match(queries, table).tolist()
        == jax.jit(find_first_match)(queries, table).tolist()
        == [0, 3, -1]
    )


def test_find_row_indices_refuses_ambiguous_rounding():
    identifiers = 2.0**30 + np.array([[0], [2], [1000]])
    assert find_row_indices(identifiers[:1] + 1, identifiers) is None
    assert find_row_indices(identifiers[2:] + 1, identifiers) is None
    assert find_row_indices(identifiers[:1].astype(np.float32), identifiers) is None
    assert find_row_indices(identifiers[2:].astype(np.float32), identifiers).tolist() == [2]
