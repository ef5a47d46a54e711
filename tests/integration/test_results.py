"""`repr` and indexing of results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ROOT

import pkjax as pk
from pkjax import kernels as K

pytestmark = pytest.mark.no_xla_optimizations


def test_result_repr_and_indexing_work_on_batches():
    def compute_response(eps):
        return pk.response(pk.Measure([1.0]), pk.Measure([0.0, 0.5]), kernel=K.Gaussian(), eps=eps)

    shapes = jax.eval_shape(jax.vmap(compute_response), jnp.ones((2, 3)))
    assert "lower=float32[2, 3]" in repr(shapes) and repr(shapes.stats)
    result = jax.tree.map(lambda x: np.arange(x.size).reshape(x.shape).astype(x.dtype), shapes)
    assert result[1, -1].lower == 5
    assert_array_equal(result[1, :2].lower, [3, 4])
    assert_array_equal(result[1, :2].witness.coefficients.high, result.witness.coefficients.high[1, :2])
    with pytest.raises(TypeError, match="slice"):
        result[:, 0]


def test_worst_case_repr_reports_non_convergence(key):
    family, nu = pk.families.Points([0.33, 0.5]), pk.Measure(np.linspace(0, 1, 14))
    result = pk.worst_case(family, nu, kernel=K.Gaussian(), eps=[1e-9, 0.1], key=key)
    assert "converged=False" in repr(result[0]) and "converged" not in repr(result[1])


def test_result_repr_is_one_short_line():
    contents = map(pk.load, ROOT.glob("tests/fixtures/*"))
    results = [
        item for saved in contents for item in (saved.values() if isinstance(saved, dict) else [saved])
    ]
    reprs = [repr(result) for result in results if type(result).__module__.startswith("pkjax")]
    assert len(reprs) > 20 and [text for text in reprs if len(text) > 400 or "\n" in text] == []
