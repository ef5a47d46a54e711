"""`worst_case` over neural network policies in a simulator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from numpy.testing import assert_allclose, assert_array_equal
from support import reference

import pkjax as pk
from benchmarks import simulated
from pkjax import kernels as K
from pkjax.families import Policies

pytestmark = pytest.mark.long
LINE_NU = pk.Measure([[x, a] for x in np.linspace(-3, 3, 25) if not 1.2 < x < 2.7 for a in (-1, 0, 1)])
LINE_KERNEL = K.StateAction(K.Gaussian(0.5), K.Constant())
SEARCH_OPTIONS = {"kernel": LINE_KERNEL, "eps": 0.02, "starts": 6, "iterations": 100}


def step_on_line(key, h, x, action):
    return jnp.clip(x + action[0], -3, 3), 0.0, False


def make_line_simulator(step=step_on_line, actions=None):
    """`LINE_NU` has a gap around x = 2, which takes two steps to reach from any initial state."""
    return pk.Simulator(step, lambda key: jax.random.uniform(key, maxval=0.5), actions or pk.Box(-1, 1), 4)


def compute_max_gap_response():
    points = np.linspace(1, 3, 201)[:, None]
    return simulated.compute_point_responses(
        reference.make_gram_function("Gaussian", 0.5), pk.Measure(LINE_NU.points[:, :1]), points, 0.02
    ).max()


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_policy_search_is_within_5_percent_of_finite_mdp_search(seed):
    mdp, nu = simulated.make_random_mdp(seed)
    key = jax.random.key(seed)
    options = {"kernel": K.StateAction(K.Laplace(2.0)), "eps": 0.03, "key": key}
    expected = pk.worst_case(mdp, nu, **options)
    actual = pk.worst_case(Policies(simulated.make_opaque_simulator(mdp)), nu, **options)
    assert expected.step >= 3 and 0.95 * expected.lower <= actual.lower <= expected.upper <= actual.upper
    assert actual.level == 0.95 and "level=0.95" in repr(actual) and expected.level == 1

    # The exact occupancy of the returned policy confirms the lower bound.
    keys = jax.random.split(key, 400)
    actions = [
        jax.vmap(lambda key, h=h: actual.policy.act(h, mdp.features, key))(keys) for h in range(mdp.horizon)
    ]
    table = np.eye(3)[np.array(actions)].mean(1)
    assert mdp.occupancy(table)[int(actual.step)].ravel() @ actual.witness(mdp.points) >= 0.98 * actual.lower


def test_policy_search_reaches_uncovered_region(key):
    uncovered_center = np.array([0.75, 0.7])
    simulator, nu = simulated.make_room_problem(uncovered_center)
    result = pk.worst_case(Policies(simulator), nu, kernel=K.StateAction(K.Gaussian(0.2)), eps=0.01, key=key)
    pairs, _ = simulated.sample_episodes(
        simulator, lambda key, h, observation: result.policy.act(h, observation, key), key, 500
    )
    assert (np.linalg.norm(pairs[result.step, :, :2] - uncovered_center, axis=1) < 0.15).mean() > 0.95


def test_policy_search_outperforms_random_networks_on_cartpole(key):
    pytest.importorskip("gymnax")
    simulator = pk.envs.simulator("gymnax:CartPole-v1", 40)
    nu, kernel = simulated.sample_random_policy(simulator, key, 300)
    result = pk.worst_case(
        Policies(simulator), nu, kernel=kernel, eps=0.03, key=key, starts=12, iterations=150
    )
    assert result.lower > 1.1 * simulated.search_random_networks(simulator, nu, kernel, 0.03, key, steps=6)


def test_policy_search_matches_greedy_policy_of_proposition_4(key):
    walk, nu = simulated.make_sphere_problem(16, 0.4, 100)
    simulator = walk.simulator()
    kernel = walk.kernel
    result = pk.worst_case(Policies(simulator), nu, kernel=kernel, eps=0.1, key=key)
    assert result.lower >= simulated.search_greedy_policies(walk, nu, 0.1, key)


class LinenPolicy(linen.Module):
    @linen.compact
    def __call__(self, step, observation):
        return linen.Dense(1)(jnp.tanh(linen.Dense(8)(jnp.append(observation, step / 3))))


def make_nnx_policy():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(1, 16, rngs=rngs), nnx.tanh, nnx.Linear(16, 1, rngs=rngs))


@pytest.mark.parametrize("make_network, gradients", [(LinenPolicy, "pathwise"), (make_nnx_policy, "score")])
def test_policy_search_trains_and_saves_user_module(make_network, gradients, key, tmp_path):
    family = Policies(make_line_simulator(), make_network(), gradients=gradients)
    result = pk.worst_case(family, LINE_NU, key=key, steps=[2, 3], **SEARCH_OPTIONS)
    assert 0.9 * compute_max_gap_response() <= result.lower <= compute_max_gap_response() and result.step in (
        2,
        3,
    )

    pk.save(tmp_path / "worst", result)
    for like in (make_network(), family, result):
        loaded = pk.load(tmp_path / "worst", like=like)
        assert_array_equal(loaded.policy.act(1, [[0.2], [1.9]]), result.policy.act(1, [[0.2], [1.9]]))
    assert result.policy.act(1, {"x": 0.2}) == result.policy.act(1, [0.2])
    for like in (None, (lambda key: 0.0, lambda params, step, x: x)):
        with pytest.raises(ValueError, match="like"):
            pk.load(tmp_path / "worst", like=like)


def test_policy_search_uses_score_function_for_python_simulator(key):
    def step(key, h, x, action):
        return min(max(float(x) + float(action[0]), -3), 3), 0.0, False

    family = Policies(make_line_simulator(step))
    assert family.gradients == "score" and Policies(make_line_simulator()).gradients == "auto"
    result = pk.worst_case(family, LINE_NU, key=key, **SEARCH_OPTIONS)
    assert 0.85 * compute_max_gap_response() <= result.lower <= compute_max_gap_response()
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda key: pk.worst_case(family, LINE_NU, key=key, **SEARCH_OPTIONS))(key)


def test_policy_search_excludes_terminated_episodes_and_covers_at_level():
    def step(key, h, x, action):
        return x + 1, 0.0, jax.random.bernoulli(key, 0.3)

    # There is one action, so the response at step 2 is known: probability 0.49 lies outside nu's support.
    family = Policies(pk.Simulator(step, lambda key: 0.0, 1, 3), rollouts=400)
    nu = pk.Measure([[0, 0], [1, 0]])

    def compute_lower_and_value(key):
        result = pk.worst_case(
            family, nu, kernel=K.Delta(), eps=0.1, key=key, level=0.8, starts=2, iterations=20, steps=2
        )
        return result.lower, result.value

    compute_lower_and_value = jax.jit(compute_lower_and_value)
    lower_bounds, values = np.array(
        [compute_lower_and_value(key) for key in jax.random.split(jax.random.key(0), 25)]
    ).T
    assert (lower_bounds <= 0.49).mean() >= 0.8 and lower_bounds.mean() > 0.39 and lower_bounds.std() > 0
    assert_allclose(values, 0.49, atol=0.05)


def test_policy_search_gradient_in_lengthscale_matches_finite_differences(key):
    def compute_value(lengthscale):
        options = {**SEARCH_OPTIONS, "kernel": K.StateAction(K.Gaussian(lengthscale), K.Constant())}
        result = pk.worst_case(Policies(make_line_simulator()), LINE_NU, key=key, **options)
        return result.value, result.rho

    gradient, rho = jax.jit(jax.grad(compute_value, has_aux=True))(0.5)
    state_measures = pk.Measure(np.asarray(rho.points[:200, :1])), pk.Measure(LINE_NU.points[:, :1])
    forward_value, backward_value = (
        reference.compute_response("Gaussian", *state_measures, 0.02, shifted_lengthscale)
        for shifted_lengthscale in (0.501, 0.499)
    )
    assert_allclose(gradient, (forward_value - backward_value) / 0.002, rtol=0.02)
