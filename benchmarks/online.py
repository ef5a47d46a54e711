"""`explore_environment` against random play and count-based bonuses, and `learn_online` on control tasks."""

import argparse
import time
from unittest import mock

import gymnasium
import jax
import numpy as np

import pkjax as pk
from pkjax._src.online.tabular_agent import TabularAgent

# The step budget, and the target for the median return.
_CONTROL_TASKS = {
    "CartPole-v1": (5000, 475),
    "MountainCar-v0": (12_000, -110),
    "Acrobot-v1": (10_000, -100),
    "Pendulum-v1": (2000, -200),
    "MountainCarContinuous-v0": (5000, 88),
}
# The horizon, and the steps of the baselines.
_EXPLORATION_TASKS = {"FrozenLake8x8-v1": (50, 80_000), "Taxi-v4": (50, 160_000)}


def _compute_count_rewards(agent):
    return agent._counts[: len(agent._initial)].clip(1).ravel() ** -0.5


def _compute_worst_response(mdp, log):
    counts = np.bincount(
        log.observations[:, 0].astype(int) * mdp.shape[1] + log.actions, minlength=len(mdp.points)
    )
    nu = pk.Measure(mdp.points, counts)
    return float(
        pk.worst_case(mdp, nu, kernel=pk.kernels.Delta(), eps=len(log) ** -0.5, key=jax.random.key(0)).lower
    )


def benchmark_exploration(env_ids=tuple(_EXPLORATION_TASKS), seed=0):
    """Print the worst-case response under the true dynamics, at four fractions of the steps."""
    print("\n| Environment | Method | A tenth | A fifth | Half | All steps |\n" + "|---" * 6 + "|")
    for env_id in env_ids:
        horizon, step_count = _EXPLORATION_TASKS[env_id]
        mdp = pk.envs.finite(env_id, horizon)
        options = {
            "max_steps": step_count,
            "horizon": horizon,
            "key": jax.random.key(seed),
            "progress": False,
        }
        logs = {"`explore_environment`": pk.explore_environment(env_id, **options).transitions}
        # The baseline has the same planner, and differs only in its bonus.
        with mock.patch.object(TabularAgent, "_compute_exploration_rewards", _compute_count_rewards):
            logs["Count-based bonus"] = pk.explore_environment(env_id, **options).transitions
        uniform = np.full(mdp.shape, 1 / mdp.shape[1])
        logs["Random play"] = pk.envs.collect(
            uniform, env_id, episodes=step_count // 20, horizon=horizon, seed=seed
        )
        for method, log in logs.items():
            responses = (
                _compute_worst_response(mdp, log[: step_count // divisor]) for divisor in (10, 5, 2, 1)
            )
            cells = " | ".join(f"{response:.3f}" for response in responses)
            print(f"| {env_id}, {step_count:,} steps | {method} | {cells} |", flush=True)


def benchmark_learning(env_ids=tuple(_CONTROL_TASKS), seeds=range(5)):
    print("\n| Environment | Steps | Mean return by key | Target | Longest run |\n" + "|---" * 5 + "|")
    for env_id in env_ids:
        (step_count, target), returns, seconds = _CONTROL_TASKS[env_id], [], []
        for seed in seeds:
            start_time = time.perf_counter()
            run = pk.learn_online(
                gymnasium.make(env_id), max_steps=step_count, key=jax.random.key(seed), progress=False
            )
            seconds.append(time.perf_counter() - start_time)
            returns.append(f"{pk.envs.score(run.policy, env_id, episodes=30).mean():.0f}")
        print(
            f"| {env_id} | {step_count:,} | {', '.join(returns)} | {target} | {max(seconds):.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.online", description=__doc__)
    parser.add_argument("environments", nargs="+", choices=[*_CONTROL_TASKS, *_EXPLORATION_TASKS])
    parser.add_argument("--keys", type=int, nargs="+", default=range(5), help="the seeds of `learn_online`")
    arguments = parser.parse_args()
    for name in arguments.environments:
        if name in _EXPLORATION_TASKS:
            benchmark_exploration([name])
        else:
            benchmark_learning([name], arguments.keys)
