"""Every jittable call lowers for a GPU and a TPU, with no host callback and with full-precision products."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.core import devices

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(9000, 2)).astype(np.float32)
MDP = pk.FiniteMDP(RNG.dirichlet(np.ones(3), (3, 2)), [1, 0, 0], 3, rewards=RNG.normal(size=(3, 2)))
SIMULATOR = pk.Simulator(lambda key, h, x, a: (x + a[0], 0.0, False), lambda key: 0.0, pk.Box(-1, 1), 3)


def compute_products(scale):
    kernels = K.Gaussian(scale) * K.Delta() + K.NTK() + K.Matern32() + K.Function(jnp.dot), K.Linear()
    wide_points = scale * jnp.tile(X[:3000], 8)
    outputs = [
        pk.gram(kernels[0], scale * X[:9]),
        *(pk.gram_product(k, wide_points, wide_points, wide_points) for k in kernels),
    ]
    mmd = pk.mmd(pk.Measure(scale * X[:9]), pk.Measure(X[9:20]), kernel=K.Laplace())
    return sum(map(jnp.sum, outputs)) + mmd


def compute_response(scale, n, **options):
    return pk.response(pk.Measure(X[-9:]), pk.Measure(X[:n]), eps=scale, **options)


def compute_responses(scale):
    results = [compute_response(scale, n, kernel=K.Laplace()) for n in (20, 600, 9000)]
    results += [compute_response(scale, 20, kernel=K.Laplace(), solver=pk.solvers.GradientDescent())]
    return sum(result.value for result in [*results, compute_response(scale, 20, space=pk.spaces.Lp())])


def compute_witnesses(scale):
    values = compute_response(scale, 20, kernel=K.Laplace()).witness(X)
    return values, compute_response(scale, 20, space=pk.spaces.Barron(8)).upper


def run_searches(scale):
    base = pk.Measure(MDP.points)
    finite_families = [MDP, pk.families.Points(X[:5]), pk.families.DensityRatio(base, 2)]
    continuous_families = [
        pk.Sphere(2),
        pk.families.Policies(SIMULATOR),
        pk.families.Parametric(pk.Measure, lambda key: jax.random.normal(key, (3, 2))),
    ]
    options = {"kernel": K.Laplace(), "eps": scale, "key": KEY}
    return sum(
        pk.worst_case(pk.families.Union(parts), base, **options).value
        for parts in (finite_families, continuous_families)
    )


def run_fits(scale):
    settings = (50, {}), (1500, {"radius": scale}), (2500, {}), (9000, {"rank": 128})
    return sum(pk.fit(X[:n], scale * X[:n, 0], **options)(X[:5]).sum() for n, options in settings)


def run_q_iterations(scale):
    def run_fitted_q(n, actions, space, **options):
        log = pk.Transitions(scale * X[:n], actions[:n], X[:n, 0], X[-n:], X[:n, 1] > 1, action_space=space)
        return pk.fitted_q(log, horizon=30, **options).policy.act(0, X[:5])

    signs, box = X[:, 0] > 0, pk.Box(-9, 9)
    return (
        run_fitted_q(2500, signs, 2, radius=1),
        run_fitted_q(900, signs, 2, rank=50),
        run_fitted_q(50, X[:, 0], box),
    )


def run_planning(scale):
    mdp = pk.FiniteMDP(MDP.transitions, MDP.initial, 3, rewards=scale * MDP.rewards)
    policy = mdp.optimal_policy()
    norm = pk.seminorm(lambda z: scale * z[:, 0], MDP)
    return mdp.value(policy), mdp.optimal_value(), mdp.occupancy(policy), policy.act(0, scale, KEY), norm


FUNCTIONS = {
    function.__name__: jax.value_and_grad(function)
    for function in (compute_products, compute_responses, run_searches, run_fits)
}
FUNCTIONS |= {function.__name__: function for function in (compute_witnesses, run_q_iterations, run_planning)}
SLOW_NAMES = "compute_responses", "run_searches", "run_fits"


@pytest.fixture(scope="module", params=["cuda", "tpu"])
def platform(request):
    """Select the accelerator's branches and tile sizes, and clear JAX's caches, which hold CPU traces."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: {"cuda": "gpu", "tpu": "tpu"}[request.param])
        patch.setattr(devices, "get_device_memory", lambda: 16 * 10**9)
        yield request.param
    jax.clear_caches()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.long if name in SLOW_NAMES else ()) for name in FUNCTIONS]
)
def test_export_lowers_for_platform(name, platform):
    program = jax.export.export(jax.jit(FUNCTIONS[name]), platforms=[platform])(0.1).mlir_module()
    assert not re.search(r"custom_call @\w*callback", program)
    assert ("xf64>" in program) == (platform == "cuda")
    assert all("HIGHEST" in line for line in program.splitlines() if "dot_general %" in line)


@pytest.mark.parametrize("gigabytes", [8, 80])
def test_accelerator_tile_size_scales_with_device_memory(gigabytes, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(devices, "get_device_memory", lambda: gigabytes * 10**9)
    x = jax.ShapeDtypeStruct((10**6 + gigabytes, 3), np.float32)
    multiply_gram = jax.jit(lambda x: pk.gram_product(K.Laplace(), x, x, x))
    program = jax.export.export(multiply_gram, platforms=["cuda"])(x).mlir_module()
    tile_size = max(int(n) for n, m in re.findall(r"tensor<(\d+)x(\d+)xf32>", program) if n == m)
    assert 1 / 100 < 8 * tile_size**2 / (gigabytes * 1e9) <= 1 / 64
