"""Random problems and assertions for tests of `response`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pkjax as pk
from pkjax.solvers import GradientDescent, Krylov, Preconditioned, Spectral

parametrize_solver = pytest.mark.parametrize(
    "solver",
    [Spectral(), Krylov(), GradientDescent(), Preconditioned()],
    ids=lambda solver: type(solver).__name__,
)


def make_measures(seed, n=12, m=5, shared_support=False):
    """Return random `(rho, nu)` with `m` and `n` points. With `shared_support`, those of rho are in nu."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2))
    y = x[:m] if shared_support else rng.normal(size=(m, 2))
    return pk.Measure(y, rng.dirichlet(np.ones(m))), pk.Measure(x, rng.dirichlet(np.full(n, 3)))


def assert_brackets(result, expected, rtol=1e-3, bound_rtol=1e-8):
    """Assert that the bounds contain `expected` up to `bound_rtol`, and agree to within `rtol`."""
    assert result.converged
    assert result.lower <= expected * (1 + bound_rtol) and expected <= result.upper * (1 + bound_rtol)
    assert result.upper - result.lower <= rtol * expected
    assert_allclose(result.value, expected, rtol=rtol)
