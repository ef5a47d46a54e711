"""Systems with known policy values, each with a logging policy and three policies at growing distance."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from scipy import special, stats

import pkjax as pk
from pkjax._src.mdp.environment_loading import make_gymnasium_env

POLICY_NAMES = ("logging", "near", "intermediate", "far")
_MONTE_CARLO_EPISODE_COUNT = 40_000
# Distinct from the seeds of the logs.
_MONTE_CARLO_SEED = 2**40


@dataclasses.dataclass(frozen=True)
class GaussianPolicy:
    """A scalar Gaussian action with mean `compute_mean(observations)`, clipped to `[-limit, limit]`."""

    compute_mean: Callable
    std: float
    limit: float

    def __call__(self, observations, key):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        return self.sample_actions(np.asarray(observations), rng)

    def sample_actions(self, observations, rng):
        actions = self.compute_mean(observations) + self.std * rng.standard_normal(len(observations))
        return actions.clip(-self.limit, self.limit)[:, None]

    def compute_likelihoods(self, observations, actions):
        """Return the density of an interior action, and the probability of a clipped one."""
        scores = (actions[:, 0] - self.compute_mean(observations)) / self.std
        is_clipped = abs(actions[:, 0]) >= self.limit
        tail_probabilities = special.ndtr(-np.sign(actions[:, 0]) * scores)
        return np.where(is_clipped, tail_probabilities, stats.norm.pdf(scores) / self.std)


def compute_probabilities(policy, observations):
    """Return the action probabilities `[n, A]` of a table or a function."""
    return policy(observations) if callable(policy) else policy[observations[:, 0].astype(int)]


def _sample_categorical(probabilities, rng):
    cdfs = probabilities.cumsum(1)
    return (cdfs <= rng.random((len(cdfs), 1)) * cdfs[:, -1:]).sum(1)


def _make_epsilon_greedy(select_actions, epsilon, action_count):
    table = (1 - epsilon) * np.eye(action_count) + epsilon / action_count
    return lambda observations: table[select_actions(np.asarray(observations)).astype(int)]


def _name_policies(policies):
    return dict(zip(POLICY_NAMES, policies, strict=True))


class System:
    """A batched simulator whose states are its observations `[n, d]`.

    A subclass defines `horizon`, `return_range`, `action_space`, `episode_count`, `policies`,
    `sample_starts(count, rng)` and `simulate_step(observations, actions, rng)`, which returns
    `(rewards, next_observations, terminated)`.
    """

    state_count = None

    def simulate_episodes(self, name, episode_count, seed):
        """Yield, at each step, the columns of the episodes that have not terminated."""
        policy, rng = self.policies[name], np.random.default_rng(seed)
        observations, episodes = self.sample_starts(episode_count, rng), np.arange(episode_count)
        for step in range(self.horizon):
            if isinstance(policy, GaussianPolicy):
                actions = policy.sample_actions(observations, rng)
            else:
                actions = _sample_categorical(compute_probabilities(policy, observations), rng)
            rewards, successors, terminated = self.simulate_step(observations, actions, rng)
            terminated = np.broadcast_to(terminated, rewards.shape)
            yield (
                observations,
                actions,
                rewards,
                successors,
                terminated,
                np.full_like(episodes, step),
                episodes,
            )
            if terminated.all():
                return
            observations, episodes = successors[~terminated], episodes[~terminated]

    def sample_log(self, seed, episode_count=None):
        """Return episodes of the logging policy, ordered by episode and step."""
        batches = self.simulate_episodes("logging", episode_count or self.episode_count, seed)
        columns = [np.concatenate(column) for column in zip(*batches, strict=True)]
        order = np.argsort(columns[-1], kind="stable")
        *columns, steps, episodes = (column[order] for column in columns)
        return pk.Transitions(
            *columns, action_space=self.action_space, steps=steps, episodes=episodes, states=self.state_count
        )

    def compute_true_value(self, name):
        """Return the expected return of `policies[name]`, by Monte Carlo."""
        batches = self.simulate_episodes(name, _MONTE_CARLO_EPISODE_COUNT, _MONTE_CARLO_SEED)
        return float(sum(rewards.sum() for _, _, rewards, *_ in batches) / _MONTE_CARLO_EPISODE_COUNT)


class TabularSystem(System):
    """A subclass defines `tables`: transitions and rewards `[S, A, S]`, initial and is_terminal `[S]`."""

    reward_std = 0.0

    def sample_starts(self, count, rng):
        return rng.choice(self.state_count, (count, 1), p=self.tables[2])

    def simulate_step(self, observations, actions, rng):
        transitions, rewards, _, is_terminal = self.tables
        states = observations[:, 0]
        successors = _sample_categorical(transitions[states, actions], rng)
        noise = self.reward_std * rng.standard_normal(len(states))
        return rewards[states, actions, successors] + noise, successors[:, None], is_terminal[successors]

    @functools.cached_property
    def _mean_rewards(self):
        return np.einsum("sat,sat->sa", *self.tables[:2])

    def compute_true_value(self, name):
        """Return the exact expected return of `policies[name]`."""
        transitions, _, initial, is_terminal = self.tables
        policy, values = self.policies[name], np.zeros(self.state_count)
        state_transitions = np.einsum("sa,sat->st", policy, transitions) * ~is_terminal
        state_rewards = (policy * self._mean_rewards).sum(1)
        for _ in range(self.horizon):
            values = state_rewards + state_transitions @ values
        return float(initial @ values)

    def _compute_optimal_policy(self):
        """Return the greedy table `[S, A]` after at most 100 steps of value iteration."""
        transitions, _, _, is_terminal = self.tables
        values = np.zeros(self.state_count)
        for _ in range(min(self.horizon, 100)):
            q_values = self._mean_rewards + transitions @ (values * ~is_terminal)
            values = q_values.max(1)
        return np.eye(self.action_space)[q_values.argmax(1)]

    @functools.cached_property
    def policies(self):
        optimal_policy = self._compute_optimal_policy()
        logging_policy = self._build_logging_policy(optimal_policy)
        return _name_policies((1 - w) * logging_policy + w * optimal_policy for w in (0, 0.2, 0.55, 1))


class RandomMDP(TabularSystem):
    """Sparse random transitions, Gaussian reward noise, and a log that rarely takes the optimal action."""

    horizon, episode_count, state_count, action_space = 20, 100, 30, 4
    return_range = (-np.inf, np.inf)
    reward_std = 0.5

    @functools.cached_property
    def tables(self):
        rng, shape = np.random.default_rng(0), (self.state_count, self.action_space)
        transitions = rng.dirichlet(np.full(self.state_count, 0.05), shape)
        rewards = np.broadcast_to(rng.random((*shape, 1)), transitions.shape)
        return (
            transitions,
            rewards,
            rng.dirichlet(np.ones(self.state_count)),
            np.zeros(self.state_count, bool),
        )

    def _build_logging_policy(self, optimal_policy):
        return np.where(optimal_policy, 0.04, 0.32)


class FrozenLake(TabularSystem):
    """The slippery 4x4 map of `FrozenLake-v1`. The actions are left, down, right and up."""

    horizon, episode_count, state_count, action_space = 100, 300, 16, 4
    return_range = (0.0, 1.0)

    @functools.cached_property
    def tables(self):
        cells, states = np.array(list("SFFFFHFHFFFHHFFG")), np.arange(16)
        transitions = np.zeros((16, 4, 16))
        for direction, (row_offset, column_offset) in enumerate([(0, -1), (1, 0), (0, 1), (-1, 0)]):
            successors = 4 * (states // 4 + row_offset).clip(0, 3) + (states % 4 + column_offset).clip(0, 3)
            for slip in (-1, 0, 1):
                transitions[states, (direction + slip) % 4, successors] += 1 / 3
        rewards = np.broadcast_to(1.0 * (cells == "G"), transitions.shape)
        return transitions, rewards, 1.0 * (cells == "S"), np.isin(cells, ["H", "G"])

    def _build_logging_policy(self, optimal_policy):
        return 0.4 * optimal_policy + 0.6 / 4


class Sepsis(TabularSystem):
    """ICU-Sepsis, logged under the clinicians' policy."""

    horizon, episode_count, state_count, action_space = 500, 1000, 716, 25
    return_range = (0.0, 1.0)

    @functools.cached_property
    def _env(self):
        return make_gymnasium_env("Sepsis/ICU-Sepsis-v2", "").unwrapped

    @functools.cached_property
    def tables(self):
        dynamics = self._env.dynamics
        return dynamics["tx_mat"], dynamics["r_mat"], dynamics["d_0"], np.arange(self.state_count) >= 713

    def _build_logging_policy(self, optimal_policy):
        return np.where(self.tables[3][:, None], 1 / self.action_space, self._env.expert_policy)


class LinearSystem(System):
    """A damped double integrator with Gaussian noise and a quadratic cost. The far policy has an offset."""

    horizon, episode_count, action_space = 40, 50, pk.Box(-3, 3)
    return_range = (-np.inf, 0.0)
    policies = _name_policies(
        GaussianPolicy(lambda x, gain=gain, offset=offset: offset - gain * (x[:, 0] + x[:, 1]), std, 3)
        for gain, offset, std in [(0.3, 0, 0.6), (0.45, 0, 0.5), (1.2, 0, 0.3), (0.8, 2.5, 0.3)]
    )

    def sample_starts(self, count, rng):
        return rng.normal(0, 0.7, (count, 2))

    def simulate_step(self, observations, actions, rng):
        successors = observations @ [[0.98, 0], [0.2, 0.95]] + actions * [0, 0.2]
        rewards = -(observations**2 @ [1, 0.5]) - 0.1 * actions[:, 0] ** 2
        return rewards, successors + rng.normal(0, 0.05, successors.shape), False


class CartPole(System):
    """`CartPole-v1`. The far policy ignores the angular velocity, so its oscillation grows."""

    horizon, episode_count, action_space = 100, 30, 2
    return_range = (1.0, 100.0)
    policies = _name_policies(
        _make_epsilon_greedy(lambda x, gain=gain: x[:, 2] + gain * x[:, 3] > 0, epsilon, 2)
        for gain, epsilon in [(0.5, 0.7), (0.5, 0.6), (0.5, 0.3), (0, 0)]
    )

    def sample_starts(self, count, rng):
        return rng.uniform(-0.05, 0.05, (count, 4))

    def simulate_step(self, observations, actions, rng):
        _, velocity, angle, angular_velocity = observations.T
        total_mass, pole_mass, half_length = 1.1, 0.1, 0.5
        sine, cosine = np.sin(angle), np.cos(angle)
        drive = (20 * actions - 10 + pole_mass * half_length * angular_velocity**2 * sine) / total_mass
        effective_length = half_length * (4 / 3 - pole_mass * cosine**2 / total_mass)
        angular_acceleration = (9.8 * sine - cosine * drive) / effective_length
        acceleration = drive - pole_mass * half_length * angular_acceleration * cosine / total_mass
        derivatives = np.column_stack([velocity, acceleration, angular_velocity, angular_acceleration])
        successors = observations + 0.02 * derivatives
        terminated = (abs(successors[:, 0]) > 2.4) | (abs(successors[:, 2]) > np.radians(12))
        return np.ones(len(actions)), successors, terminated


def _compute_swing_up_torque(observations):
    """Return a PD torque near the upright angle, and elsewhere one that regulates the energy."""
    cosine, sine, velocity = observations.T
    energy = velocity**2 / 2 + 15 * (cosine - 1)
    return np.where(cosine > 0.85, -10 * sine - 2 * velocity, -energy * velocity).clip(-2, 2)


class Pendulum(System):
    """`Pendulum-v1`. The far policy rotates at the maximum speed."""

    horizon, episode_count, action_space = 100, 30, pk.Box(-2, 2)
    return_range = (-100 * (np.pi**2 + 6.404), 0.0)
    policies = _name_policies(
        [
            GaussianPolicy(lambda x: 0.3 * _compute_swing_up_torque(x), 1.0, 2),
            GaussianPolicy(lambda x: 0.45 * _compute_swing_up_torque(x), 0.9, 2),
            GaussianPolicy(_compute_swing_up_torque, 0.5, 2),
            GaussianPolicy(lambda x: 2 * np.sign(x[:, 2]), 0.3, 2),
        ]
    )

    def sample_starts(self, count, rng):
        angle = rng.uniform(-np.pi, np.pi, count)
        return np.column_stack([np.cos(angle), np.sin(angle), rng.uniform(-1, 1, count)])

    def simulate_step(self, observations, actions, rng):
        cosine, sine, velocity = observations.T
        angle, torque = np.arctan2(sine, cosine), actions[:, 0]
        rewards = -(angle**2 + 0.1 * velocity**2 + 0.001 * torque**2)
        velocity = (velocity + 0.05 * (15 * sine + 3 * torque)).clip(-8, 8)
        angle = angle + 0.05 * velocity
        return rewards, np.column_stack([np.cos(angle), np.sin(angle), velocity]), False


def _select_waypoint_actions(observations, gap_height):
    """Return the actions that steer through the gap at `gap_height`, and then to the goal."""
    x, y, x_velocity, y_velocity = observations.T
    is_past_wall, is_aligned = x > 0.53, abs(y - gap_height) < 0.1
    x_error = np.where(is_past_wall | is_aligned, 0.8, 0.35) - x - 2 * x_velocity
    y_error = np.where(is_past_wall, 0.5, gap_height) - y - 2 * y_velocity
    return np.where(abs(x_error) > abs(y_error), x_error < 0, 2 + (y_error < 0))


class PointMass(System):
    """A point `(x, y, x_velocity, y_velocity)` in the unit square, accelerated along +x, -x, +y or -y.

    An inner wall at x = 0.5 spans 0.2 < y < 0.75. Each step that starts within 0.15 of (0.8, 0.5) has
    reward 1. The logging policy passes above the wall, and the far policy below it.
    """

    horizon, episode_count, action_space = 60, 50, 4
    return_range = (0.0, 60.0)
    policies = _name_policies(
        _make_epsilon_greedy(functools.partial(_select_waypoint_actions, gap_height=gap_height), epsilon, 4)
        for gap_height, epsilon in [(0.88, 0.6), (0.88, 0.5), (0.88, 0.2), (0.08, 0)]
    )

    def sample_starts(self, count, rng):
        return rng.uniform([0.1, 0.4, 0, 0], [0.3, 0.6, 0, 0], (count, 4))

    def simulate_step(self, observations, actions, rng):
        positions = observations[:, :2]
        accelerations = 0.02 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])[actions]
        velocities = 0.8 * observations[:, 2:] + accelerations + rng.normal(0, 0.002, positions.shape)
        free_positions = positions + velocities
        next_positions = free_positions.clip(0, 1)
        x, y = next_positions.T
        is_blocked = ((positions[:, 0] < 0.5) != (x < 0.5)) & (y > 0.2) & (y < 0.75)
        next_positions[is_blocked, 0] = positions[is_blocked, 0]
        velocities = np.where(next_positions == free_positions, velocities, 0)
        rewards = 1.0 * (np.hypot(*(positions - [0.8, 0.5]).T) < 0.15)
        return rewards, np.hstack([next_positions, velocities]), False


class BouncingBall(System):
    """A ball `(height, velocity)` with restitution 0.7, and a thrust that is weaker than gravity.

    The reward is largest at height 1.5. Thrust along the velocity adds energy.
    """

    horizon, episode_count, action_space = 80, 40, pk.Box(-1, 1)
    return_range = (0.0, 80.0)
    policies = _name_policies(
        GaussianPolicy(lambda x, gain=gain: gain * np.tanh(2 * x[:, 1]), std, 1)
        for gain, std in [(0.3, 0.5), (0.4, 0.45), (0.55, 0.3), (0.85, 0.15)]
    )

    def sample_starts(self, count, rng):
        return rng.uniform([0.5, -1], [1.5, 1], (count, 2))

    def simulate_step(self, observations, actions, rng):
        height, velocity = observations.T
        rewards = np.exp(-((height - 1.5) ** 2))
        acceleration = 6 * actions[:, 0] - 9.8 + rng.normal(0, 0.3, len(actions))
        next_height = height + 0.05 * velocity + 0.05**2 / 2 * acceleration
        successors = np.column_stack([next_height, velocity + 0.05 * acceleration])
        return rewards, np.where(next_height[:, None] < 0, -0.7 * successors, successors), False


class MountainCar(System):
    """`MountainCar-v0`. Every policy accelerates along the velocity, except for its random actions."""

    horizon, episode_count, action_space = 200, 25, 3
    return_range = (-200.0, -1.0)
    policies = _name_policies(
        _make_epsilon_greedy(lambda x: 2 * (x[:, 1] > 0), epsilon, 3) for epsilon in (0.55, 0.45, 0.3, 0)
    )

    def sample_starts(self, count, rng):
        return rng.uniform([-0.6, 0], [-0.4, 0], (count, 2))

    def simulate_step(self, observations, actions, rng):
        position, velocity = observations.T
        velocity = (velocity + 0.001 * (actions - 1) - 0.0025 * np.cos(3 * position)).clip(-0.07, 0.07)
        position = (position + velocity).clip(-1.2, 0.6)
        velocity = np.where(position == -1.2, velocity.clip(0), velocity)
        terminated = (position >= 0.5) & (velocity >= 0)
        return np.full(len(actions), -1.0), np.column_stack([position, velocity]), terminated


SYSTEMS = {
    "random-mdp": RandomMDP(),
    "frozen-lake": FrozenLake(),
    "sepsis": Sepsis(),
    "linear": LinearSystem(),
    "cartpole": CartPole(),
    "pendulum": Pendulum(),
    "point-mass": PointMass(),
    "bouncing-ball": BouncingBall(),
    "mountain-car": MountainCar(),
}
