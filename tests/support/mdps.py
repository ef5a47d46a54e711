"""Small finite MDPs, and their responses by enumeration of all deterministic policies."""

import numpy as np

import pkjax as pk
from pkjax import kernels as K
from support import reference

PAIR_KERNEL = K.StateAction(K.Laplace())


def make_random_problem(seed, by_step=False, state_count=4, action_count=2, horizon=4):
    """Return `(mdp, nu, eps)`. Some seeds give terminations, an unreachable state or a zero weight in nu."""
    rng = np.random.default_rng(seed)
    shape = (horizon,) * by_step + (state_count, action_count)
    transitions = rng.dirichlet(np.full(state_count, rng.choice([0.1, 0.5])), shape)
    if seed % 5 == 0:
        transitions[..., 0] += transitions[..., -1]
        transitions[..., -1] = 0
    termination_probabilities = rng.uniform(0, 0.3, shape) * (seed % 3 == 0)
    features = rng.normal(size=(state_count, 2))
    initial = np.eye(state_count)[0] if seed % 2 else rng.dirichlet(np.ones(state_count))
    mdp = pk.FiniteMDP(
        transitions * (1 - termination_probabilities[..., None]),
        initial,
        horizon,
        features=features,
        ends=termination_probabilities,
    )
    nu_weights = rng.dirichlet(np.ones(state_count * action_count)).reshape(state_count, action_count)
    nu_weights[0] += rng.choice([0, 2])
    nu_weights[-1, 0] *= seed % 4 > 0
    return mdp, mdp.measure(nu_weights), rng.choice([0.02, 0.1, 0.3])


def compute_pair_gram(mdp, kernel_name="Laplace"):
    return np.kron(reference.compute_gram(kernel_name, mdp.features), np.eye(mdp.shape[1]))


def enumerate_step_responses(mdp, nu, eps, kernel_name="Laplace"):
    """Return the maximum response over all deterministic policies at each step."""
    occupancies = reference.enumerate_occupancies(mdp.transitions, mdp.initial, mdp.horizon)
    return np.array(
        [
            reference.compute_max_response(compute_pair_gram(mdp, kernel_name), rhos, nu.weights, eps)
            for rhos in occupancies
        ]
    )


def make_three_state_mdp(seed, *, by_step=False, features=None):
    rng = np.random.default_rng(seed)
    rows = rng.dirichlet(np.full(4, 0.5), (3, 3, 2) if by_step else (3, 2))
    rewards = rng.uniform(-0.4, 0.4, (3, 2))
    return pk.FiniteMDP(
        rows[..., :3], [0.7, 0.3, 0], 3, rewards=rewards, ends=rows[..., 3], features=features
    )


def make_branching_mdps(crossover=0.0):
    """Two MDPs: MDP i moves from state 0 to absorbing state i + 1 with probability 1 - crossover."""
    rows = [[0, 1 - crossover, crossover], [0, crossover, 1 - crossover]]
    tables = [np.array([row, [0, 1, 0], [0, 0, 1]])[:, None].repeat(2, 1) for row in rows]
    return [
        pk.FiniteMDP(transitions, [1, 0, 0], 3, rewards=[[0, 0.3], [0.5, 0], [0, 0.5]])
        for transitions in tables
    ]


def stack_occupancies(mdp):
    return np.vstack(reference.enumerate_occupancies(mdp.transitions, mdp.initial, mdp.horizon))
