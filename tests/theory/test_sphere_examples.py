"""The sphere walk of Proposition 4, and the sphere bandit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference

import pkjax as pk
from pkjax import theory

pytestmark = pytest.mark.no_xla_optimizations


def spherical_to_cartesian(angles):
    return np.append(np.cos(angles), 1) * np.append(1, np.sin(angles).cumprod())


@pytest.mark.parametrize("dim", [2, 3, 5])
def test_sphere_walk_changes_one_coordinate_and_crosses_poles(dim, key):
    simulator = theory.SphereWalk(dim, 12, 0.3).simulator()
    rng = np.random.default_rng(0)
    step = jax.jit(simulator.step)
    for h in range(12):
        angles = np.append(rng.uniform(0.2, 3, dim - 2), rng.uniform(-3, 3))
        action = h % 3 % 2
        angles[h % (dim - 1)] *= 0.05 if h > 5 else 1
        next_angles = angles + 0.3 * (1 - 2 * action) * (np.arange(dim - 1) == h % (dim - 1))
        assert_allclose(
            step(key, h, spherical_to_cartesian(angles), action)[0],
            spherical_to_cartesian(next_angles),
            atol=1e-5,
        )
    assert_allclose(step(key, 0, np.eye(dim)[0], 0)[0] @ np.eye(dim)[0], np.cos(0.3), rtol=1e-6)


def test_sphere_walk_greedy_policy_reaches_target_and_matches_simulator(key):
    walk = theory.SphereWalk(4, 600, 0.03)
    target = np.array([1, -2, 2, 4]) / 5
    final_pairs = walk.distribution(target, key=key, size=300).points
    assert np.linalg.norm(final_pairs[:, :4] - target, axis=1).max() < 4 * 0.03
    pairs, next_pairs = (walk.distribution(target, key=key, size=300, step=step).points for step in (4, 5))
    assert_array_equal(walk.greedy(target).act(4, pairs[:, :4]), pairs[:, 4])
    next_states = jax.vmap(lambda z: walk.simulator().step(key, 4, z[:4], z[4])[0])(pairs)
    assert_allclose(next_states, next_pairs[:, :4], atol=1e-5)


def test_sphere_walk_response_converges_to_bandit_response(key):
    states = np.asarray(pk.Sphere(3).sample(key, 300), float)
    target = np.array([0.6, 0, 0.8])
    nu = pk.Measure(states)
    responses = []
    for horizon in (4, 16, 64, 256, 4096):
        final_pairs = (
            theory.SphereWalk(3, horizon, 10 / horizon).distribution(target, key=key, size=200).points
        )
        responses.append(reference.compute_response("Laplace", pk.Measure(final_pairs[:, :3]), nu, 0.1))
    bandit_response = reference.compute_response("Laplace", pk.Measure([target]), nu, 0.1)
    assert (
        (np.diff(responses) > 0).all()
        and responses[0] < bandit_response / 3
        and abs(responses[-1] / bandit_response - 1) < 0.01
    )


def test_fitted_q_solves_linear_sphere_bandit(key):
    bandit = theory.sphere_bandit(2, lambda x: x @ jnp.array([0.6, -0.8]), noise=0.05)
    action = np.ravel(pk.fitted_q(bandit, samples=400, key=key).policy.act(0, [0.0]))
    assert action @ [0.6, -0.8] / np.linalg.norm(action) > 0.95
