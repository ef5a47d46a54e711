"""The quality of learned policies: returns in gymnasium, and regret against exact planning."""

import time

import jax
import numpy as np

import pkjax as pk
from benchmarks.timing import format_duration, format_target

_TARGET_RETURNS = {"CartPole-v1": 475, "MountainCar-v0": -110, "Acrobot-v1": -100, "Pendulum-v1": -250}
_SEED_COUNT = 200


def measure_returns() -> None:
    print(
        "\n| Environment | Mean return, keys 0 to 4 | Target | Mean `value` | Queries | Longest run |\n"
        + "|---" * 6
        + "|"
    )
    for name, target in _TARGET_RETURNS.items():
        scores, values, durations = [], [], []
        for seed in range(5):
            start_time = time.perf_counter()
            result = pk.fitted_q(pk.envs.simulator(name), samples=10_000, key=jax.random.key(seed))
            durations.append(time.perf_counter() - start_time)
            scores.append(pk.envs.score(result.policy, name, episodes=100, seed=seed).mean())
            values.append(result.value)
        target_cell = format_target(target, min(scores) < target)
        cells = (
            ", ".join(f"{score:.1f}" for score in scores),
            target_cell,
            f"{np.mean(values):.0f}",
            f"{result.queries:,}",
        )
        print(f"| {name} |", " | ".join(cells), f"| {format_duration(max(durations))} |", flush=True)


def _create_problems() -> dict[str, tuple[pk.FiniteMDP, pk.kernels.Kernel]]:
    rng = np.random.default_rng(0)
    random_mdp = pk.FiniteMDP(rng.dirichlet(np.full(8, 0.3), (8, 2)), np.eye(8)[0], 4)
    frozen_lake = pk.envs.finite("FrozenLake-v1", 6)
    return {
        "8 random states, H = 4": (random_mdp, pk.kernels.StateAction(pk.kernels.Delta())),
        "FrozenLake, H = 6": (frozen_lake, pk.kernels.StateAction(pk.kernels.Laplace(2.0))),
    }


def _add_random_reward(mdp: pk.FiniteMDP, gram: np.ndarray, seed: int, sign: int = 1) -> pk.FiniteMDP:
    """Return `mdp` with a random reward function of RKHS norm 1, multiplied by `sign`."""
    direction = np.random.default_rng(seed).normal(size=len(gram))
    rewards = sign * np.linalg.cholesky(gram) @ direction / np.linalg.norm(direction)
    options = {"rewards": rewards.reshape(mdp.shape), "features": mdp.features, "ends": mdp.ends}
    return pk.FiniteMDP(mdp.transitions, mdp.initial, mdp.horizon, **options)


def measure_regret() -> None:
    print(
        "\n| MDP | Best less worst | Samples | Design | Mean regret | Mean bound | Covered |\n"
        + "|---" * 7
        + "|"
    )
    for name, (dynamics, kernel) in _create_problems().items():
        gram = np.asarray(pk.gram(kernel, dynamics.points), float)
        mdps = [_add_random_reward(dynamics, gram, seed) for seed in range(_SEED_COUNT)]
        value_range = np.mean(
            [
                mdp.optimal_value() + _add_random_reward(mdp, gram, seed, -1).optimal_value()
                for seed, mdp in enumerate(mdps)
            ]
        )
        for sample_count in (1000, 10_000, 100_000):
            optimal_design = pk.complexity(
                dynamics, kernel=kernel, eps=sample_count**-0.5, key=jax.random.key(0)
            ).design
            for label, design in {
                "`complexity`'s": optimal_design,
                "uniform": pk.Measure(dynamics.points),
            }.items():
                regrets, bounds = np.zeros((2, _SEED_COUNT))
                for seed, mdp in enumerate(mdps):
                    result = pk.fitted_reward(
                        mdp,
                        samples=sample_count,
                        key=jax.random.key(seed),
                        design=design,
                        kernel=kernel,
                        radius=1,
                    )
                    regrets[seed] = mdp.optimal_value() - mdp.value(result.policy)
                    bounds[seed] = result.regret_bound()
                regret_cell = f"{regrets.mean():.4f} ± {regrets.std() / _SEED_COUNT**0.5:.4f}"
                cells = (
                    name,
                    f"{value_range:.2f}",
                    f"{sample_count:,}",
                    label,
                    regret_cell,
                    f"{bounds.mean():.3f}",
                )
                print("|", " | ".join(cells), f"| {(regrets <= bounds).sum()} of {_SEED_COUNT} |", flush=True)
