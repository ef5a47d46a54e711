"""Inputs that exceed the device memory are streamed, or raise `MemoryError`."""

import jax
import numpy as np
import pytest
from support import reference
from support.responses import assert_brackets, make_measures

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.core import devices
from pkjax.solvers import Preconditioned

pytestmark = pytest.mark.default_xla_settings


@pytest.fixture
def small_device_memory(monkeypatch):
    """Limit the device memory to less than a stored Gram matrix of 700 points requires."""
    monkeypatch.setattr(devices, "get_device_memory", lambda: 4_000_000)
    monkeypatch.setattr(devices, "_CPU_TILE_SIZE", 256)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("small_device_memory")
@pytest.mark.long
def test_response_with_streamed_gram_converges_at_low_rank():
    eps = np.array([0.3, 0.03, 0.003])
    for shared_support in False, True:
        rho, nu = make_measures(0, n=700, m=30, shared_support=shared_support)
        expected_values = [reference.compute_response("Laplace", rho, nu, eps_value) for eps_value in eps]
        # Rank 8 requires many restarts.
        results = pk.response(
            rho, nu, kernel=K.Laplace(), eps=eps, solver=Preconditioned(rank=8, max_steps=900)
        )
        for result, expected in zip(results, expected_values, strict=True):
            assert_brackets(result, expected)


def test_gram_reports_size_when_out_of_memory():
    x = np.arange(3e6, dtype=np.float32)
    with pytest.raises(MemoryError, match=r"36,000\.0 GB.*gram_product"):
        pk.gram(K.Laplace(), x)


@pytest.mark.usefixtures("small_device_memory")
def test_fit_reports_size_when_out_of_memory():
    _, nu = make_measures(0, n=2100)
    with pytest.raises(MemoryError, match=r"GB.*rank="):
        pk.fit(nu.points, nu.weights)
    with pytest.raises(MemoryError, match=r"GB.*max_steps"):
        pk.fit(nu.points, nu.weights, solver=pk.solvers.Krylov(1000))
