"""Small continuous systems with one observation column and a scalar action, which share compiled code."""

import numpy as np

import pkjax as pk

ACTION_SPACE = pk.Box(-1, 1)


def step_along_wall(rng, step, x, a):
    """A noisy drift that stops at a wall at 1. The reward is 1 above 0.5, and the episode ends below -1."""
    next_x = np.minimum(x + 0.3 * a + 0.02 * rng.normal(size=len(x)), 1)
    return next_x, 1.0 * (x > 0.5), next_x < -1


def step_linearly(rng, step, x, a):
    return 0.8 * x + 0.3 * a + 0.1 * rng.normal(size=len(x)), -(x**2), np.zeros(len(x), bool)


def make_gaussian_policy(mean, gain=0.0, std=0.5):
    rng = np.random.default_rng(0)
    return lambda x: (mean - gain * x[:, 0] + std * rng.normal(size=len(x))).clip(-1, 1)


def sample_log(take_step, policy, episode_count=40, horizon=20, seed=0):
    rng = np.random.default_rng(seed)
    x, episodes, columns = rng.uniform(-0.5, 0.5, episode_count), np.arange(episode_count), []
    for step in range(horizon):
        a = policy(x[:, None])
        next_x, rewards, done = take_step(rng, step, x, a)
        columns.append((x, a, rewards, next_x, done, 0 * episodes + step, episodes))
        x, episodes = next_x[~done], episodes[~done]
    *arrays, steps, episodes = map(np.concatenate, zip(*columns, strict=True))
    log = pk.Transitions(*arrays, action_space=ACTION_SPACE)
    return log._replace(steps=steps, episodes=episodes)


def compute_mean_return(take_step, policy, horizon=20, discount=1.0):
    log = sample_log(take_step, policy, 5000, horizon, seed=99)
    return (discount**log.steps * log.rewards).sum() / 5000
