"""Invalid input raises ValueError or TypeError, with a message that names the parameter and the remedy."""

import gymnasium
import jax
import numpy as np
import pandas as pd
import pytest

import pkjax as pk
from pkjax import kernels as K
from pkjax.families import DensityRatio, Listed, Parametric, Points, Policies, Union

pytestmark = pytest.mark.no_xla_optimizations
KEY = jax.random.key(0)
MEASURE_1D = pk.Measure([0, 1])
MEASURE_2D = pk.Measure([[0, 1]])
P = np.full((2, 3, 2), 0.5)
MDP = pk.FiniteMDP(P, [1, 0], 4, rewards=np.ones((2, 3)))


def call_response(rho=MEASURE_1D, nu=MEASURE_1D, **options):
    return pk.response(rho, nu, **{"kernel": K.Gaussian(), "eps": 0.1, **options})


def call_worst_case(family=MDP, nu=None, **options):
    return pk.worst_case(
        family, nu or pk.Measure(MDP.points), **{"kernel": K.Gaussian(), "eps": 0.1, "key": KEY, **options}
    )


def make_log(actions=(0, 1), terminated=(0, 1), **options):
    return pk.Transitions([0, 1], actions, [0, 1], [1, 0], terminated, **options)


def call_fitted_q(step=lambda key, h, x, a: (x, 1.0, False), **options):
    return pk.fitted_q(pk.Simulator(step, lambda key: 0.0, 2, 2), **{"samples": 8, "key": KEY, **options})


def call_complexity(family=MDP, **options):
    return pk.complexity(family, **{"kernel": K.Gaussian(), "eps": 0.1, "key": KEY, **options})


SIMULATOR = pk.Simulator(lambda key, h, x, a: (x + a, 0.0, False), lambda key: 0.0, 2, 3)
SHIFT_FAMILY = Parametric(lambda shift: pk.Measure(shift[None]), jax.random.normal)

CALLS_BY_MESSAGE = {
    "simulator must be a pk.Simulator": lambda: Policies(MDP),
    "policy must be an instance of a flax": lambda: Policies(SIMULATOR, "mlp"),
    "policy must return 2 number": lambda: Policies(SIMULATOR, (lambda key: 0.0, lambda params, h, x: x)),
    '"pathwise" needs a Box of actions': lambda: Policies(SIMULATOR, gradients="pathwise"),
    "write them with jax.numpy": lambda: Parametric(lambda x: pk.Measure([float(x)]), jax.random.normal),
    "bound must be one number, at least 1": lambda: DensityRatio(MEASURE_1D, 0.5),
    "p must be one number above 1": lambda: DensityRatio(MEASURE_1D, 2, p=1),
    "family has 3 but nu has 2": lambda: call_worst_case(pk.Sphere(3)),
    "level must be strictly between": lambda: call_worst_case(level=1),
    "key is required with a Sphere": lambda: pk.seminorm(lambda z: z[:, 0], pk.Sphere(2)),
    "domain is required with a Parametric": lambda: call_complexity(SHIFT_FAMILY),
    "family has 1 but domain has 2": lambda: call_complexity(SHIFT_FAMILY, domain=pk.Sphere(2)),
    "must include an action from 0 to 1": lambda: call_complexity(
        Policies(SIMULATOR), domain=pk.Box([0, 2], [1, 3])
    ),
    "start and size are for a Box": lambda: call_complexity(size=10),
    "only one of start and size": lambda: call_complexity(pk.Box(0, 1), size=10, start=MEASURE_1D),
    "past the limit of 2,048": lambda: call_complexity(pk.Box(0, 1), size=10**9),
    "leave out kernel and solver": lambda: call_response(space=pk.spaces.Lp()),
    "space must be pk.spaces": lambda: call_response(kernel=None, space="l1"),
    "kernel with finitely many": lambda: call_response(kernel=None, space=pk.spaces.Lp(1, K.Laplace())),
    "p must be one number from 1": lambda: pk.spaces.Lp(0.5),
    r"points holds NaN.*index \[1\].*drop": lambda: pk.Measure([0, np.nan]),
    r"points must have shape \[n, d\].*\(0,\)": lambda: pk.Measure([]),
    r"points must have shape \[n, d\].*\(2, 2, 2\)": lambda: pk.Measure(np.ones((2, 2, 2))),
    "points must be .*real numbers.*drop": lambda: pk.Measure(pd.DataFrame({"a": [1], "b": ["x"]})),
    "points must be a rectangular": lambda: pk.Measure([[1, 2], [3]]),
    "weights must have one entry per point": lambda: pk.Measure([0, 1], [1, 1, 1]),
    "weights must be non-negative.*normalize=False": lambda: pk.Measure([0, 1], [2, -1]),
    "weights are all zero": lambda: pk.Measure([0, 1], [0, 0]),
    "lengthscale must be positive": lambda: K.Gaussian(0),
    "lengthscale has 3 entries.*2 columns": lambda: pk.gram(K.Laplace([1, 2, 3]), [[0, 1]]),
    "alpha must be .*above 1": lambda: K.PowerLaw(1),
    "multiplier must be positive": lambda: -1 * K.Gaussian(),
    "StateAction needs": lambda: pk.gram(K.StateAction(K.Gaussian()), [0, 1]),
    "kernel must be a kernel such as": lambda: pk.gram(K.Gaussian, [0]),
    "kernel must return one number": lambda: pk.gram(lambda x, y: x * y, [[0, 1]]),
    "same number of columns.*x has 2 but y has 1": lambda: pk.gram(K.Gaussian(), [[0, 1]], [0, 1]),
    r"v must have a row for each point.*\(2,\)": lambda: pk.gram_product(K.Gaussian(), [0], [0, 1], [1]),
    "eps must be positive; got 0": lambda: call_response(eps=0),
    "eps must be positive; got -1": lambda: call_worst_case(eps=[0.1, -1]),
    "eps holds NaN": lambda: call_complexity(eps=np.nan),
    "eps must be a number or a non-empty 1-D": lambda: call_response(eps=[[0.1]]),
    "rtol must be positive": lambda: call_response(rtol=0),
    r"rho must be a Measure.*pk.Measure\(points\)": lambda: call_response(rho=np.zeros(2)),
    "nu must be a probability measure": lambda: call_response(nu=pk.Measure([0], [2], normalize=False)),
    "rho has 2 but nu has 1": lambda: call_response(rho=MEASURE_2D),
    "x has 1 but this function's domain has 2": lambda: call_response(MEASURE_2D, MEASURE_2D).witness(
        [0.0, 1.0]
    ),
    "solver must be None or a solver": lambda: call_response(solver="krylov"),
    "at most 12,000 points in nu.*Krylov": lambda: call_response(
        nu=pk.Measure(np.arange(12_001)), solver=pk.solvers.Spectral()
    ),
    "optimizer must be an optax": lambda: pk.solvers.GradientDescent("adam"),
    r"transitions must have shape \[S, A, S\]": lambda: pk.FiniteMDP(P.swapaxes(0, 1), [1, 0], 4),
    r"transitions must have shape .*\(4, 2, 3, 2\)": lambda: pk.FiniteMDP([P] * 3, [1, 0], 4),
    r"transitions\[0, 0\] .*sum to 1, but they sum to 0.9.*ends": lambda: pk.FiniteMDP(0.9 * P, [1, 0], 4),
    r"transitions\[0, 0\] .*holds -1": lambda: pk.FiniteMDP(P * [4, -2], [1, 0], 4),
    r"transitions\[0, 0\] .*sum to 0.5": lambda: pk.FiniteMDP(P, [1, 0], 4, ends=P[..., 0]),
    "initial must be probabilities.*divide": lambda: pk.FiniteMDP(P, [1, 1], 4),
    "initial must have one entry per state": lambda: pk.FiniteMDP(P, 0, 4),
    "horizon must be at least 1": lambda: pk.FiniteMDP(P, [1, 0], 0),
    "horizon must be an integer": lambda: pk.FiniteMDP(P, [1, 0], 2.5),
    r"rewards must have shape \(2, 3\)": lambda: pk.FiniteMDP(P, [1, 0], 4, rewards=np.ones((3, 2))),
    "features must have a row for each of the 2": lambda: pk.FiniteMDP(P, [1, 0], 4, features=[1, 2, 3]),
    "no rewards; pass rewards=": lambda: pk.FiniteMDP(P, [1, 0], 4).optimal_value(),
    r"policy\[0\] must be probabilities": lambda: MDP.value(np.ones((2, 3))),
    r"table must have shape \(2, 3\)": lambda: MDP.measure(np.ones((3, 2))),
    "step must be an integer from 0 to 3": lambda: MDP.optimal_policy().act(4, 0),
    "observation .* is not a state": lambda: MDP.optimal_policy().act(0, 7),
    "env_or_id 'Frozen' is not an environment.*FrozenLake-v1": lambda: pk.envs.finite("Frozen", 4),
    "env_or_id CartPole-v1 has no table": lambda: pk.envs.finite("CartPole-v1", 4),
    "fickle_passenger=False": lambda: pk.envs.finite(gymnasium.make("Taxi-v4", fickle_passenger=True), 4),
    "family must be a FiniteMDP": lambda: call_worst_case([MEASURE_1D]),
    "family has 2 but nu has 1": lambda: call_worst_case(nu=MEASURE_1D),
    "family has horizon 5,000, past the limit": lambda: call_worst_case(pk.FiniteMDP(P, [1, 0], 5000)),
    "nu has 12,001 points.*limit": lambda: call_worst_case(Points([0]), pk.Measure(np.arange(12_001))),
    r"key must be .*jax.random.key\(0\)": lambda: call_worst_case(key=0),
    "steps must be from 0 to 3": lambda: call_worst_case(steps=4),
    "steps applies to an MDP": lambda: call_worst_case(Points(MDP.points), steps=0),
    "measures is empty": lambda: Listed([]),
    r"families\[0\] has 1 but families\[1\] has 2": lambda: Union([Points([0]), MDP]),
    "domain is required": lambda: call_complexity(Listed([MEASURE_1D])),
    "family has 2 but domain has 1": lambda: call_complexity(domain=[0, 1]),
    "outside jit": lambda: jax.jit(lambda eps: call_complexity(eps=eps))(0.1),
    r"f\(points\) must have one entry per point": lambda: pk.seminorm(lambda z: z, MDP),
    r"y must have a row for each point of x, shape \(2,\)": lambda: pk.fit([0, 1], [1, 2, 3]),
    "y holds NaN": lambda: pk.fit([0, 1], [1, np.nan]),
    'radius must be "auto" or positive': lambda: pk.fit([0, 1], [1, 2], radius="gcv"),
    "radius must be one number, or one for each step": lambda: pk.fitted_q(
        make_log(), horizon=3, radius=[1, 2]
    ),
    "same number of columns.*this function's domain": lambda: pk.fit([[0, 1]], [1], radius=1)([[0]]),
    "past the limit of 200,000 for an exact fit; pass a rank": lambda: pk.fit(*[np.arange(200_001)] * 2),
    "low must be at most high": lambda: pk.Box(1, 0),
    r"actions must be integers from 0 to 1, but row 1 has \[2": lambda: make_log([0, 2], action_space=2),
    "some negative: number the discrete actions from 0": lambda: make_log([-1, 1]),
    "actions must be inside Box": lambda: make_log([0, 2], action_space=pk.Box(-1, 1)),
    "terminated must be True or False": lambda: make_log(terminated=[0, 0.99]),
    "action_space is required when actions are traced": lambda: jax.jit(make_log)(np.arange(2)),
    "horizon is required with a log": lambda: pk.fitted_q(make_log()),
    "discount must be one number from 0 to 1": lambda: pk.fitted_q(make_log(), horizon=2, discount=99),
    "value needs start states.*steps= or episodes=": lambda: pk.fitted_q(make_log(), horizon=2).value,
    "an observation must have 1 feature": lambda: pk.fitted_q(make_log(), horizon=2).policy.act(0, [[0, 1]]),
    r"pass mdp.simulator": lambda: pk.fitted_q(MDP, samples=10, key=KEY),
    "samples is required": lambda: call_fitted_q(samples=None),
    "samples must be at least the number of actions": lambda: call_fitted_q(samples=1),
    "design must have 1 column.*or 2": lambda: call_fitted_q(design=pk.Box(0, [1, 1, 1])),
    "design has points that are not the MDP's": lambda: pk.fitted_reward(
        MDP, samples=9, key=KEY, design=pk.Measure([[7, 0]])
    ),
    r"step must return \(next_state, reward, done\)": lambda: call_fitted_q(lambda key, h, x, a: (x, 1.0)),
    "simulator's step gave NaN or infinity at state": lambda: call_fitted_q(
        lambda key, h, x, a: (x, np.nan, False)
    ),
    "FrozenLake.* is not classic control.*pk.envs.finite": lambda: pk.envs.simulator("FrozenLake-v1"),
    "wrapped in NormalizeObservation": lambda: pk.envs.simulator(
        gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
    ),
    "no array named rewards or terminals": lambda: pk.data.transitions({"observations": [0], "actions": [0]}),
    "'timeout'; rename it 'timeouts'": lambda: pk.data.transitions(
        dict.fromkeys(["observations", "actions", "rewards", "terminals", "timeout"], (0, 0))
    ),
}


@pytest.mark.parametrize("message", CALLS_BY_MESSAGE)
def test_invalid_input_raises_with_message(message):
    with pytest.raises((ValueError, TypeError), match=message):
        CALLS_BY_MESSAGE[message]()
