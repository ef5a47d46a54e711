"""float64 computation inside float32 traces, and on backends without float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pkjax as pk
from pkjax._src.core.precision import run_in_float64

pytestmark = pytest.mark.no_xla_optimizations


@pytest.mark.default_xla_settings
def test_run_in_float64_supports_nested_transformations():
    @run_in_float64
    def compute_shifted(x, offset):
        return (x.sum() + 1e9 - offset) * x[0] ** 2

    def compute_actual(x):
        return compute_shifted(x, np.array(1e9 + 0.25))

    def compute_expected(x):
        return (x.sum() - 0.25) * x[0] ** 2

    batch = jnp.array([[1.0, 2.0], [3.0, 0.5]])
    for transform in (
        jax.jit,
        jax.grad,
        jax.hessian,
        lambda function: jax.grad(jax.checkpoint(jax.jit(function))),
    ):
        assert_allclose(
            jax.vmap(transform(compute_actual))(batch),
            jax.vmap(transform(compute_expected))(batch),
            rtol=1e-6,
        )


@pytest.mark.parametrize("platform", ["cpu", "cuda", "rocm", "tpu", "METAL"])
def test_run_in_float64_lowers_float64_only_on_supporting_platforms(platform):
    traced = jax.jit(run_in_float64(jax.lax.square)).trace(1.0)
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("f64" in program) == (platform in ("cpu", "cuda", "rocm"))


def test_concrete_call_names_jax_platforms_when_it_excludes_the_cpu(monkeypatch):
    def get_local_devices(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "local_devices", get_local_devices)
    with pytest.raises(RuntimeError, match="set JAX_PLATFORMS=tpu,cpu"):
        pk.mmd(pk.Measure([0]), pk.Measure([1]), kernel=pk.kernels.Delta())
