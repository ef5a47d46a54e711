"""`worst_case` over `Policies` of an environment that has only `reset` and `step`."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import reference
from support.environments import Corridor, OpaqueMDP, make_lock_mdp

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.search.environment_search import compute_betting_bound
from pkjax.families import Policies

RNG = np.random.default_rng(1)
MDP = pk.FiniteMDP(0.9 * RNG.dirichlet(np.full(4, 0.3), (4, 2)), [1, 0, 0, 0], 3, ends=np.full((4, 2), 0.1))
NU = MDP.measure([[40, 40], [1, 9], [6, 2], [5, 1]])
OPTIONS = {"kernel": K.Laplace(2.0), "eps": 0.05}


def compute_exact_response(rho):
    gram = reference.compute_gram("Laplace", MDP.points, lengthscale=2.0)
    return reference.compute_max_response(gram, np.atleast_2d(rho), NU.weights, OPTIONS["eps"])


@pytest.mark.parametrize("worker_count", [None, 8])
def test_worst_case_lower_is_near_enumeration_and_counts_steps(worker_count, key):
    envs = [OpaqueMDP(MDP) for _ in range(worker_count or 1)]
    env = gymnasium.vector.SyncVectorEnv([lambda env=env: env for env in envs]) if worker_count else envs[0]
    result = pk.worst_case(Policies(env, horizon=3, search_steps=3000), NU, key=key, **OPTIONS)
    optimum = compute_exact_response(
        np.vstack(reference.enumerate_occupancies(MDP.transitions, MDP.initial, 3))
    )
    attained = compute_exact_response(MDP.distribution(result.policy, result.step).weights)
    assert 0.9 * optimum < result.lower <= attained <= 1.0001 * optimum < result.upper
    assert result.level == 0.95
    # A sub-environment's autoreset also takes a call of the vector environment's `step`.
    step_count = sum(env.step_count for env in envs)
    assert step_count <= result.environment_steps <= (1.2 if worker_count else 1) * step_count


def test_worst_case_explores_to_state_that_random_actions_miss(key):
    mdp = make_lock_mdp(12, 12)
    nu = mdp.measure(np.outer(np.arange(12) < 11, np.ones(3)))
    family = Policies(OpaqueMDP(mdp), horizon=12, search_steps=6000, rollouts=500)
    result = pk.worst_case(family, nu, kernel=K.Delta(), eps=0.01, key=key)
    assert result.step == 11 and 0.8 * 0.9**11 < result.lower < 0.9**11 + 0.05
    assert result.environment_steps <= 6000 + 750 * 12


@pytest.mark.long
def test_worst_case_trains_user_network_in_union(key):
    network = (lambda key: jax.random.normal(key, (2,)), lambda w, step, x: w[0] + w[1] * x)
    family = Policies(Corridor(), network, horizon=10, search_steps=2000, rollouts=200)
    nu = pk.Measure(np.c_[np.linspace(0, 0.4, 9), np.zeros(9)])
    union = pk.families.Union([pk.families.Points([[0.2, 0]]), family])
    result = pk.worst_case(union, nu, kernel=K.StateAction(K.Gaussian(0.1), K.Constant()), eps=0.01, key=key)
    assert result.part == 1 and result.lower > 0.85 and jnp.shape(result.params) == (2,)
    log = pk.envs.collect(result.policy, Corridor(), episodes=5)
    assert log.observations[log.steps == result.step].min() > 0.55


@pytest.mark.parametrize(
    ("spaces", "arguments", "message"),
    [
        ({"action_space": gymnasium.spaces.MultiDiscrete([2, 2])}, {}, "action space must be"),
        ({"observation_space": gymnasium.spaces.Dict(a=gymnasium.spaces.Text(3))}, {}, "observation space"),
        ({}, {"horizon": None}, "horizon is required"),
        ({}, {"search_steps": 5}, "search_steps must be at least 30"),
    ],
)
def test_worst_case_refuses_environment_before_first_step(spaces, arguments, message, key):
    vars(env := OpaqueMDP(MDP)).update(spaces)
    with pytest.raises(ValueError, match=message):
        pk.worst_case(Policies(env, **{"horizon": 3} | arguments), NU, key=key, **OPTIONS)
    assert env.step_count == 0


def test_calls_that_need_simulator_refuse_environment(key):
    family = Policies(env := OpaqueMDP(MDP), horizon=3)
    with pytest.raises(TypeError, match="only worst_case accepts"):
        pk.seminorm(lambda z: z[:, 0], family, key=key)
    with pytest.raises(TypeError, match="only worst_case accepts"):
        pk.complexity(family, domain=MDP.points, key=key, **OPTIONS)
    with pytest.raises(ValueError, match="eps must be a scalar"):
        pk.worst_case(family, NU, kernel=K.Delta(), eps=[0.1, 0.2], key=key)
    assert env.step_count == 0


def test_betting_bound_holds_at_its_level_for_rare_low_values():
    samples = np.where(np.random.default_rng(0).random((200, 100)) < 0.03, -1, 0.8)
    bounds = np.array([compute_betting_bound(values, 1, 0.1) for values in samples])
    mean = 0.97 * 0.8 - 0.03
    assert (bounds > mean).mean() <= 0.1 and np.median(bounds) > mean - 0.15
