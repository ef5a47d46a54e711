"""Simulators and data for the policy search, shared by tests and benchmarks."""

import jax
import jax.numpy as jnp
import numpy as np

import pkjax as pk


def make_random_mdp(seed, states=12, actions=3, horizon=6, feature_count=None):
    """Return `(mdp, nu)`. Episodes start in states 0 to 2; nu decays exponentially with the state index."""
    rng = np.random.default_rng(seed)
    transitions = np.zeros((states, actions, states))
    for state, action in np.ndindex(states, actions):
        neighbours = np.arange(max(state - 2, 0), min(state + states // 4 + 1, states))
        transitions[state, action, rng.choice(neighbours, 3, replace=False)] = rng.dirichlet(np.ones(3))
    initial = np.pad(rng.dirichlet(np.ones(3)), (0, states - 3))
    feature_matrix = None if feature_count is None else rng.normal(size=(states, feature_count))
    mdp = pk.FiniteMDP(transitions, initial, horizon, features=feature_matrix)
    weights = rng.gamma(1, size=(states, actions)) * np.exp(-3 * np.arange(states) / states)[:, None]
    return mdp, mdp.measure(weights)


def make_opaque_simulator(mdp):
    """Wrap `mdp` as a `Simulator`, which does not expose the transition table."""
    transitions, initial, features = map(jnp.asarray, (mdp.transitions, mdp.initial, mdp.features))

    def sample_transition(key, h, state, action):
        return jax.random.choice(key, len(initial), p=transitions[state, action]), 0.0, False

    def sample_initial_state(key):
        return jax.random.choice(key, len(initial), p=initial)

    return pk.Simulator(
        sample_transition,
        sample_initial_state,
        mdp.shape[1],
        mdp.horizon,
        observe=lambda state: features[state],
    )


def make_room_problem(uncovered_centre, horizon=15, radius=0.2):
    """Return `(simulator, nu)`: 4 noisy moves in the unit square, and a grid that excludes a disc."""
    displacements = 0.1 * jnp.array([[1, 0], [-1, 0], [0, 1], [0, -1]])

    def sample_transition(key, h, state, action):
        return (state + displacements[action] + 0.01 * jax.random.normal(key, (2,))).clip(0, 1), 0.0, False

    def sample_initial_state(key):
        return jax.random.uniform(key, (2,), minval=0.05, maxval=0.25)

    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 16)] * 2), -1).reshape(-1, 2)
    grid = grid[np.linalg.norm(grid - uncovered_centre, axis=1) > radius]
    pairs = np.c_[grid.repeat(4, 0), np.tile(np.arange(4), len(grid))]
    return pk.Simulator(sample_transition, sample_initial_state, 4, horizon), pk.Measure(pairs)


def sample_episodes(simulator, select_action, key, episode_count):
    """Return pairs [H, episode_count, D] and their validity mask, independently of pkjax's rollout code."""

    def run_episode(key):
        def take_step(carry, inputs):
            (state, is_active), (h, key) = carry, inputs
            observation = jnp.ravel(simulator.observe(state))
            action = select_action(jax.random.fold_in(key, 1), h, observation)
            next_state, _, done = simulator.step(key, h, state, action)
            next_state = jax.tree.map(
                lambda new, old: jnp.where(is_active, new, old).astype(old.dtype), next_state, state
            )
            return (next_state, is_active & ~jnp.asarray(done)), (jnp.append(observation, action), is_active)

        initial_key, key = jax.random.split(key)
        inputs = jnp.arange(simulator.horizon), jax.random.split(key, simulator.horizon)
        return jax.lax.scan(take_step, (simulator.initial(initial_key), True), inputs)[1]

    return jax.vmap(run_episode, out_axes=1)(jax.random.split(key, episode_count))


def sample_random_policy(simulator, key, point_count=1000):
    """Return `(nu, kernel)`: pairs from a uniformly random policy, and a kernel scaled to their columns."""
    action_space = simulator.actions
    is_continuous = isinstance(action_space, pk.Box)

    def select_action(key, h, observation):
        return (
            action_space.sample(key, 1)[0] if is_continuous else jax.random.randint(key, (), 0, action_space)
        )

    pairs, is_active = map(np.asarray, sample_episodes(simulator, select_action, key, 200))
    points = np.random.default_rng(0).permutation(pairs[is_active])[:point_count]
    lengthscale = 2 * points.std(0)
    if is_continuous:
        return pk.Measure(points), pk.kernels.Laplace(lengthscale)
    return pk.Measure(points), pk.kernels.StateAction(pk.kernels.Laplace(lengthscale[:-1]))


def search_random_networks(simulator, nu, kernel, eps, key, network_count=1000, steps=12, episode_count=64):
    """Return the maximum response of random tanh policies over at most `steps` time steps (biased upward)."""
    gram = np.asarray(pk.gram(kernel, nu.points), float)
    eigenvalues, eigenvectors = np.linalg.eigh(gram / len(gram))
    eigenvectors = jnp.asarray(eigenvectors / len(gram) ** 0.5, float)
    eigenvalues = jnp.asarray(eigenvalues.clip(0), float)
    is_continuous = isinstance(simulator.actions, pk.Box)
    ridges = eps**2 * jnp.geomspace(1e-2, 1e3, 60)
    observation_mean, observation_std = nu.points.mean(0)[:-1], nu.points.std(0)[:-1]
    step_indices = np.unique(np.geomspace(4, simulator.horizon, steps).astype(int) - 1)

    def compute_response(points, is_active):
        weights = is_active / episode_count
        b = weights @ pk.gram(kernel, points, nu.points) @ eigenvectors
        resolvent = 1 / (eigenvalues[:, None] + ridges)
        schur_complements = weights @ pk.gram(kernel, points) @ weights - b**2 @ resolvent
        return jnp.sqrt(((1 + eps**2 / ridges) * schur_complements).min().clip(0))

    def evaluate_random_network(key):
        keys = jax.random.split(key, 4)
        w, b = jax.random.normal(keys[0], (len(observation_mean), 32)), jax.random.normal(keys[1], (32,))
        v = jax.random.normal(keys[2], (32, 1 if is_continuous else simulator.actions)) / 4

        def select_action(key, h, observation):
            outputs = jnp.tanh((observation - observation_mean) / observation_std @ w / 2 + b / 2) @ v
            return simulator.actions.high * jnp.tanh(outputs) if is_continuous else outputs.argmax()

        pairs, is_active = sample_episodes(simulator, select_action, keys[3], episode_count)
        return jax.vmap(compute_response)(pairs[step_indices], is_active[step_indices]).max()

    return float(
        jax.lax.map(evaluate_random_network, jax.random.split(key, network_count), batch_size=10).max()
    )


def make_sphere_problem(horizon, delta, point_count):
    """Return the walk of Proposition 4 on the 2-sphere, and a uniform sample nu."""
    nu = pk.Measure(np.c_[pk.Sphere(3).sample(jax.random.key(1), point_count), np.zeros(point_count)])
    return pk.theory.SphereWalk(3, horizon, delta), nu


def search_greedy_policies(walk, nu, eps, key):
    """Return the larger response in the last 2 steps of the greedy policy toward the worst-case point."""
    states = pk.Measure(nu.points[:, :3])
    target = pk.worst_case(pk.Sphere(3), states, kernel=pk.kernels.Laplace(), eps=eps, key=key).rho.points[0]
    final_distributions = [
        walk.distribution(target, key=key, size=2048, step=walk.horizon - offset) for offset in (1, 2)
    ]
    return max(float(pk.response(rho, nu, kernel=walk.kernel, eps=eps).value) for rho in final_distributions)


def compute_point_responses(compute_gram, nu, points, eps):
    """Return the response to a Dirac at each point, for k(z, z) = 1. The ridge grid adds less than 1e-4."""
    sqrt_weights = np.sqrt(np.asarray(nu.weights, float))
    support = np.asarray(nu.points, float)
    eigenvalues, eigenvectors = np.linalg.eigh(
        sqrt_weights[:, None] * compute_gram(support, support) * sqrt_weights
    )
    spectral_weights = (compute_gram(points, support) * sqrt_weights @ eigenvectors) ** 2
    ridges = eps**2 * np.geomspace(1e-4, 1e5, 500)
    resolvent = 1 / (eigenvalues[:, None] + ridges)
    return np.sqrt(((1 + eps**2 / ridges) * (1 - spectral_weights @ resolvent)).min(1))
