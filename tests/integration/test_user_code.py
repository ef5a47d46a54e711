"""A call uses the current state of user code, and a result keeps the state at its creation."""

import copy
import functools
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from numpy.testing import assert_allclose, assert_array_equal
from support.compile_counts import run_and_count_compilations

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.core.optimizers import as_optimizer
from pkjax._src.core.precision import TripleFloat32
from pkjax._src.core.tracing import TracedFunction
from pkjax._src.io import user_code
from pkjax._src.kernels.binding import bind_kernel
from pkjax._src.kernels.gram import Expansion
from pkjax._src.search.families import as_family_parts

pytestmark = pytest.mark.no_xla_optimizations
X = np.float32([[0, 1], [1, 0], [2, 2]])
SQUARED_DISTANCES = ((X[:, None] - X) ** 2).sum(2)
CONFIG = types.SimpleNamespace(rate=1.0)


@pytest.fixture(autouse=True)
def _reset_config():
    CONFIG.rate = 1.0


def evaluate_gaussian(x, y):
    return jnp.exp(-CONFIG.rate * ((x - y) ** 2).sum())


def map_features(params, point):
    return CONFIG.rate * point


class GlobalGaussian(K.Kernel):
    def __call__(self, x, y):
        return evaluate_gaussian(x, y)


class GlobalBlock(K.Kernel):
    def block(self, x, y):
        return jnp.exp(-CONFIG.rate * ((x[:, None] - y) ** 2).sum(2))


class GlobalLinear(K.Linear):
    def features(self, x):
        return CONFIG.rate * x


class DerivedGaussian(K.Kernel):
    lengthscale: float
    rate = 1.0

    def __post_init__(self):
        object.__setattr__(self, "rate", self.lengthscale**-2)
        object.__setattr__(self, "norm_name", "euclidean")

    @functools.cached_property
    def order(self):
        return {"euclidean": 2}[self.norm_name]

    def __call__(self, x, y):
        return jnp.exp(-self.rate * ((x - y) ** self.order).sum())


def make_expansion(kernel, points=X):
    """Return the sum of the kernel's sections at `points`."""
    points = np.float64(points)
    return Expansion(
        bind_kernel(kernel, x=points),
        TripleFloat32.from_array(points),
        TripleFloat32.from_array(np.ones(len(points))),
    )


def make_callback_kernel(rate):
    def compute_on_host(x, y):
        return np.exp(-rate * ((np.asarray(x) - np.asarray(y)) ** 2).sum(-1))

    def evaluate(x, y):
        shape = jax.ShapeDtypeStruct((), x.dtype)
        return jax.pure_callback(
            lambda *points: compute_on_host(*points).astype(x.dtype), shape, x, y, vmap_method="broadcast_all"
        )

    def set_rate(value):
        nonlocal rate
        rate = value

    return evaluate, set_rate


def make_jvp_rounding(derivative):
    round_point = jax.custom_jvp(lambda x: jnp.round(x))
    round_point.defjvp(lambda primals, tangents: (round_point(*primals), derivative * tangents[0]))
    return round_point


def make_vjp_rounding(derivative):
    round_point = jax.custom_vjp(lambda x: jnp.round(x))
    round_point.defvjp(lambda x: (round_point(x), None), lambda _, cotangent: (derivative * cotangent,))
    return round_point


@pytest.mark.parametrize(
    "kernel, is_linear",
    [
        (GlobalGaussian(), False),
        (1.0 * GlobalBlock(), False),
        (GlobalLinear(), True),
        (K.Features(map_features), True),
    ],
)
def test_kernel_reads_updated_global_but_expansion_does_not(kernel, is_linear):
    def compute_expected(rate):
        return rate**2 * X @ X.T if is_linear else np.exp(-rate * SQUARED_DISTANCES)

    expansion = make_expansion(kernel)
    for CONFIG.rate in 1.0, 0.5:
        assert_allclose(pk.gram(kernel, X), compute_expected(CONFIG.rate), rtol=1e-5)
    assert_allclose(copy.deepcopy(expansion)(X), compute_expected(1.0).sum(1), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_kernel_reads_array_updated_in_place(dtype):
    scales = np.ones(2, dtype)

    def compute_product(x, y):
        return jnp.where(x > -1, x * scales, 0) @ y

    for scales[:] in 1, 2, 3:
        assert_allclose(pk.gram(compute_product, X), scales[0] * X @ X.T)


def test_expansion_copies_kernel_arrays():
    scales = np.ones(2)
    expansion = make_expansion(K.Features(jnp.multiply, scales))
    scales[:] = 2
    assert_allclose(expansion(X), (X @ X.T).sum(1))


def test_kernel_keeps_undeclared_attributes():
    kernel = DerivedGaussian(2.0)
    assert_allclose(pk.gram(kernel, X), np.exp(-SQUARED_DISTANCES / 4), rtol=1e-5)
    assert_allclose(jax.jit(pk.gram)(kernel, X), np.exp(-SQUARED_DISTANCES / 4), rtol=1e-5)
    gradient = jax.grad(lambda lengthscale: pk.gram(DerivedGaussian(lengthscale), X)[0, 1])(2.0)
    assert_allclose(gradient, np.exp(-0.5) / 2, rtol=1e-5)
    bound = pickle.loads(pickle.dumps(kernel.bind(2)))
    assert (bound.lengthscale, bound.rate) == (2, 0.25)
    assert_allclose(bound([0, 1], [1, 0]), np.exp(-0.5), rtol=1e-5)
    assert jax.tree.structure(jax.tree.map(lambda _: 0, kernel)) == jax.tree.structure(kernel)


def test_kernel_subclass_shares_code_between_hyperparameters():
    counts = run_and_count_compilations(lambda scale: pk.gram(DerivedGaussian(scale), X), (2.0, 3.0))[1]
    assert counts[1] == 0


def test_kernel_subclass_runs_its_overrides():
    row_counts = []

    class TiledKernel(K.Kernel):
        def block(self, x, y):
            row_counts.append(len(x))
            return jax.nn.relu(x * jnp.arange(2)) @ jax.nn.relu(y * jnp.arange(2)).T

    for compute_gram in pk.gram, jax.jit(pk.gram):
        row_counts.clear()
        assert_allclose(compute_gram(TiledKernel(), X), np.outer(X[:, 1], X[:, 1]))
        assert max(row_counts) >= len(X)
    row_counts.clear()
    assert_allclose(make_expansion(TiledKernel())(X), 3 * X[:, 1])
    assert max(row_counts) >= len(X)


def test_power_law_subclass_keeps_its_formula():
    class ScaledLinear(K.PowerLaw):
        def __call__(self, x, y):
            return self.alpha * x @ y

    assert_allclose(pk.gram(ScaledLinear(2.0), X), 2 * X @ X.T)


def test_callback_kernel_shares_code_only_while_closures_are_equal():
    first, set_first_rate = make_callback_kernel(1.0)
    kernels = first, make_callback_kernel(1.0)[0], make_callback_kernel(0.1)[0]
    grams, counts = run_and_count_compilations(lambda kernel: pk.gram(kernel, X), kernels)
    assert counts[1] == 0
    assert_allclose(grams, [np.exp(-rate * SQUARED_DISTANCES) for rate in (1, 1, 0.1)], rtol=1e-5)
    set_first_rate(2.0)
    assert_allclose(pk.gram(kernels[1], X), np.exp(-SQUARED_DISTANCES), rtol=1e-5)


@pytest.mark.parametrize("make_rounding", [make_jvp_rounding, make_vjp_rounding])
def test_kernel_uses_custom_derivative_rule(make_rounding):
    def compute_gradient(derivative):
        round_point = make_rounding(derivative)
        return jax.grad(lambda z: pk.gram(lambda x, y: round_point(x) @ round_point(y), z).sum())(X)[0, 0]

    gradients, counts = run_and_count_compilations(compute_gradient, (1.0, 1.0, 5.0))
    assert_allclose(gradients, [6, 6, 30])
    assert counts[1] == 0


def test_traced_function_fingerprints_match_for_equal_functions():
    def make_function():
        def apply_primitives(x):
            jax.debug.callback(lambda _: None, x)
            x = jax.lax.scan(lambda carry, _: (2 * carry, None), jax.nn.relu(x), length=2)[0]
            x = jnp.linalg.solve(jnp.eye(2), jax.checkpoint(jnp.sin)(x)).at[0].add(1)
            return jax.lax.cond(x[0] > 0, jnp.sort, jnp.cumsum, x) + jax.random.normal(jax.random.key(0))

        return apply_primitives

    first, second = (TracedFunction.create(make_function(), X[0]).compute_fingerprint() for _ in range(2))
    assert first == second and hash(first) == hash(second)


def test_parametric_reads_updated_global():
    family = pk.families.Parametric(lambda x: pk.Measure(CONFIG.rate * x[None]), jax.random.normal)
    union = pk.families.Union([family])
    CONFIG.rate = 3.0
    assert as_family_parts(union)[0].to_measure(1.0).points == 3


def test_policies_reads_updated_globals_in_simulator_and_network(key):
    settings = {"speed": 1.0}

    def step(key, h, x, action):
        return x + settings["speed"] * action, 0.0, False

    network = lambda key: jnp.ones(2), lambda params, step, x: CONFIG.rate * params
    family = pk.families.Policies(pk.Simulator(step, lambda key: 0.0, 2, 2, deterministic=True), network)
    CONFIG.rate = 2.0
    (part,) = as_family_parts(family)
    assert part.env is family.env
    assert_array_equal(part.network(np.ones(2), 0, 0, np.zeros(1)), [2, 2])
    settings["speed"] = 3.0
    env, keys = as_family_parts(family)[0].env, key[None, None]
    states = env.step(keys, 0, env.reset(keys), jnp.ones((1, 1, 1)), jnp.ones((1, 1), bool))[0]
    assert env.observe(states) == 3


@pytest.mark.long
def test_policy_search_trains_only_the_params_collection():
    class BoundedPolicy(linen.Module):
        @linen.compact
        def __call__(self, observation):
            self.variable("counters", "count", lambda: jnp.int32(7))
            limit = self.variable("constants", "limit", lambda: jnp.float32(0.125)).value
            return limit * jnp.tanh(linen.Dense(1)(observation))

    simulator = pk.Simulator(lambda key, h, x, a: (x + a[0], 0.0, False), lambda key: 0.0, pk.Box(-1, 1), 1)
    result = pk.worst_case(
        pk.families.Policies(simulator, BoundedPolicy(), rollouts=100),
        pk.Measure([[0, 0]]),
        kernel=K.Gaussian(),
        eps=0.01,
        key=jax.random.key(0, impl="rbg"),
        starts=2,
        iterations=30,
        optimizer=optax.lookahead(optax.adamw(0.5, weight_decay=0.1), 5, 0.5),
    )
    assert result.policy.params["constants"]["limit"] == 0.125
    assert result.policy.params["counters"]["count"] == 7
    assert 0.1 < abs(result.policy.act(0, [0.0])) <= 0.125


def test_as_optimizer_reads_updated_attribute():
    optimizer = optax.sgd(lambda step: CONFIG.rate)
    first, second = as_optimizer(optimizer), as_optimizer(optimizer)
    CONFIG.rate = 0.5
    assert first == second != as_optimizer(optimizer)


@pytest.mark.parametrize("spacing, rate", [(30, 1.0), (1, 1e-8)])
def test_load_distinguishes_kernels_on_the_stored_points(spacing, rate, tmp_path):
    # Only the last two points are close to each other.
    points = np.c_[np.append(spacing * np.arange(15), spacing * 14 + 1), np.zeros(16)]
    CONFIG.rate = rate
    expansion = make_expansion(GlobalGaussian(), points)
    pk.save(tmp_path / "expansion", expansion)
    loaded = pk.load(tmp_path / "expansion", like=GlobalGaussian())
    CONFIG.rate = 2 * rate
    assert_array_equal(loaded(points), expansion(points))
    with pytest.raises(ValueError, match="different kernel"):
        pk.load(tmp_path / "expansion", like=GlobalGaussian())


def test_legacy_probe_is_the_gram_matrix_of_eight_points():
    assert_allclose(
        user_code._compute_legacy_probe(make_expansion(GlobalGaussian())),
        np.exp(-SQUARED_DISTANCES),
        rtol=1e-6,
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_response_bounds_hold_for_a_kernel_that_casts_to_a_narrow_float(dtype):
    def evaluate_narrow_gaussian(x, y):
        return jnp.exp(-jnp.sum((x.astype(dtype) - y.astype(dtype)) ** 2) / 2)

    # Both dtypes represent these points exactly.
    rho, nu = pk.Measure([2.5]), pk.Measure(np.arange(-32, 32) / 16)
    result = pk.response(rho, nu, kernel=evaluate_narrow_gaussian, eps=1e-4)
    expected = pk.response(rho, nu, kernel=pk.kernels.Gaussian(), eps=1e-4)
    assert result.lower <= expected.upper and expected.lower <= result.upper
