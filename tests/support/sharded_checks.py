"""Checks that test_sharding.py runs in processes with several devices.

Usage: `python -m support.sharded_checks NAME[,NAME...] [PORT PROCESS_INDEX]`.
"""

import math
import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import pkjax as pk
from support import reference

if len(sys.argv) > 2:
    jax.distributed.initialize(f"127.0.0.1:{sys.argv[2]}", 2, int(sys.argv[3]), initialization_timeout=120)

N = 1500
DEVICE_COUNT = jax.device_count()
KERNEL = pk.kernels.Laplace([1.0, 1.0, 1.0])
EXPLICIT_MESH = jax.make_mesh((DEVICE_COUNT,), ("rows",), (AxisType.Explicit,))
AUTO_MESH = jax.make_mesh((2, DEVICE_COUNT // 2), ("hosts", "devices"), (AxisType.Auto,) * 2)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, 3)).astype(np.float32)
Y = RNG.normal(0.3, size=(400, 3)).astype(np.float32)
V = np.sin(X.sum(1))
GRAM = reference.compute_gram("Laplace", X)


def shard_rows(array, mesh=EXPLICIT_MESH):
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def run_partitioned(function, *arguments):
    """Run `function` under jit. Assert that the program has a collective and no array of GRAM's size."""
    program = jax.jit(function).lower(*arguments).compile()
    text = program.as_text()
    shapes = [list(map(int, shape.split(","))) for shape in set(re.findall(r"f\d\d\[([\d,]+)\]", text))]
    assert max(map(math.prod, shapes)) <= N**2 * 0.6
    assert re.search("all-reduce|all-gather", text)
    return program(*arguments)


def check_gram_product():
    def multiply_gram(x, y, v):
        return pk.gram_product(KERNEL, x, x if y is None else y, v)

    cross_gram = reference.compute_gram("Laplace", X, Y)
    for mesh in EXPLICIT_MESH, AUTO_MESH:
        x, y, v = (shard_rows(array, mesh) for array in (X, Y, V))
        for arguments, expected in (
            ((x, None, v), GRAM @ V),
            ((y, x, v), V @ cross_gram),
            ((x, y, y), cross_gram @ Y),
        ):
            for result in multiply_gram(*arguments), run_partitioned(multiply_gram, *arguments):
                assert_allclose(result, expected, atol=1e-3)
                assert result.sharding.mesh == mesh
        with jax.set_mesh(mesh):
            assert len(multiply_gram(X, None, V).devices()) == DEVICE_COUNT
            assert_allclose(jax.jit(multiply_gram)(x, None, v), GRAM @ V, atol=1e-3)
            gradient = jax.grad(lambda scale, x, v: multiply_gram(x, None, scale * v).sum())
            assert_allclose([gradient(1.0, x, v), jax.jit(gradient)(1.0, x, v)], (GRAM @ V).sum(), rtol=1e-3)
        assert {shard.data.shape for shard in pk.gram(KERNEL, x).addressable_shards} == {
            (N // DEVICE_COUNT, N)
        }


def check_response():
    def compute_value(y, x, eps):
        return pk.response(pk.Measure(y), pk.Measure(x), kernel=KERNEL, eps=eps).value

    expected = reference.compute_response("Laplace", pk.Measure(Y), pk.Measure(X), 0.05)
    assert_allclose(compute_value(shard_rows(Y), shard_rows(X), 0.05), expected, rtol=1e-3)
    actual, gradient = run_partitioned(
        jax.value_and_grad(compute_value, 2), shard_rows(Y), shard_rows(X), 0.05
    )
    perturbed = reference.compute_response("Laplace", pk.Measure(Y), pk.Measure(X), 0.0501)
    assert_allclose([actual, gradient], [expected, (perturbed - expected) / 1e-4], rtol=3e-3)


def check_fit():
    def fit_and_predict(x, v, rank):
        return pk.fit(x, v, kernel=KERNEL, radius=1.5, rank=rank)(x)

    fitted = pk.fit(shard_rows(X), shard_rows(V), kernel=KERNEL, radius=1.5)
    expected = GRAM @ np.linalg.solve(GRAM + N * float(fitted.ridge) * np.eye(N), V)
    assert_allclose(fitted.norm, 1.5, rtol=1e-3)
    assert_allclose(fitted(shard_rows(X)), expected, atol=2e-3)
    assert_allclose(
        run_partitioned(lambda x, v: fit_and_predict(x, v, None), shard_rows(X), shard_rows(V)),
        expected,
        atol=2e-3,
    )
    assert_allclose(fit_and_predict(shard_rows(X), shard_rows(V), 200), fit_and_predict(X, V, 200), atol=1e-4)


def check_fitted_q():
    actions = RNG.integers(2, size=N)
    columns = X, actions.astype(np.int32), V * actions, X[::-1].copy(), V > 0.9

    def compute_q(*columns, rank=None):
        log = pk.Transitions(*columns, action_space=2)
        return pk.fitted_q(log, horizon=4, radius=3.0, rank=rank).q(0, columns[0])

    expected = compute_q(*columns)
    assert_allclose(compute_q(*map(shard_rows, columns)), expected, atol=1e-4)
    assert_allclose(jax.jit(compute_q)(*map(shard_rows, columns)), expected, atol=1e-3)
    low_rank = run_partitioned(lambda *columns: compute_q(*columns, rank=200), *map(shard_rows, columns))
    assert_allclose(low_rank, compute_q(*columns, rank=200), atol=1e-3)


def check_worst_case():
    transitions = RNG.dirichlet(np.full(3, 0.3), (3, 2))
    mdp, key = pk.FiniteMDP(transitions, [0.5, 0.3, 0.2], 3), jax.random.key(0)
    nu = mdp.measure(RNG.gamma(1, size=(3, 2)))

    def compute_lower_bound(family, eps):
        return pk.worst_case(family, nu, kernel=pk.kernels.Laplace(), eps=eps, key=key).lower

    for family in mdp, pk.Box([0, 0], [2, 1]):
        expected = compute_lower_bound(family, 0.05)
        with jax.set_mesh(EXPLICIT_MESH):
            assert_allclose(compute_lower_bound(family, 0.05), expected, rtol=1e-5)
            assert_allclose(
                run_partitioned(lambda eps, family=family: compute_lower_bound(family, eps), 0.05),
                expected,
                rtol=1e-4,
            )


for name in sys.argv[1].split(","):
    globals()[f"check_{name}"]()
