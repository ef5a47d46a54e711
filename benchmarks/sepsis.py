"""ICU-Sepsis: `evaluate` against importance sampling, and the searches on 17,900 pairs."""

import resource
import time

import jax
import numpy as np
from scipy import stats

import pkjax as pk
from benchmarks.timing import format_duration
from pkjax._src.learning.query_design import build_default_mdp_kernel
from pkjax._src.mdp.environment_loading import make_gymnasium_env

_ENV_ID = "Sepsis/ICU-Sepsis-v2"
_KEY = jax.random.key(0)
_NORMAL_QUANTILE = stats.norm.ppf(0.975)


def _estimate_by_importance_sampling(log, policy_table, behaviour_policy):
    """Return a normal interval's `(value, half_width)` for per-decision and weighted importance sampling."""
    states = log.observations[:, 0].astype(int)
    ratios = (
        np.broadcast_to(policy_table, (500, 716, 25))[log.steps, states, log.actions]
        / behaviour_policy[states, log.actions]
    )
    cumulative_ratios = [
        np.cumprod(episode) for episode in np.split(ratios, np.flatnonzero(log.steps == 0)[1:])
    ]
    per_decision_returns = np.bincount(log.episodes, np.concatenate(cumulative_ratios) * log.rewards)
    returns = np.bincount(log.episodes, log.rewards)
    weights = np.array([episode[-1] for episode in cumulative_ratios])
    weights = weights / weights.sum()
    weighted_mean = weights @ returns
    return {
        "Per-decision importance sampling": (
            per_decision_returns.mean(),
            _NORMAL_QUANTILE * stats.sem(per_decision_returns),
        ),
        "Weighted importance sampling": (
            weighted_mean,
            _NORMAL_QUANTILE * np.linalg.norm(weights * (returns - weighted_mean)),
        ),
    }


def measure_interval_coverage(episode_and_seed_counts=((1000, 20), (10_000, 10))):
    env = make_gymnasium_env(_ENV_ID, "")
    mdp = pk.envs.finite(_ENV_ID, 500)
    clinician_policy = env.unwrapped.expert_policy
    policies = {
        "Clinicians": clinician_policy,
        "Uniform": np.full(mdp.shape, 1 / 25),
        "Optimal": np.asarray(mdp.optimal_policy().table),
    }
    print("\n| Episodes | Policy | Method | RMS error | Median width | Covered |\n" + "|---" * 6 + "|")
    for episode_count, seed_count in episode_and_seed_counts:
        logs = [
            pk.envs.collect(clinician_policy, env, episodes=episode_count, seed=seed)
            for seed in range(seed_count)
        ]
        for name, policy_table in policies.items():
            estimates = []
            true_value = float(mdp.value(policy_table))
            for log in logs:
                result = pk.evaluate(policy_table, log, mdp)
                intervals = {"`evaluate`": (result.value, result.low, result.high)}
                baselines = _estimate_by_importance_sampling(log, policy_table, clinician_policy)
                for method, (value, half_width) in baselines.items():
                    intervals[method] = value, value - half_width, value + half_width
                estimates.append(intervals)
            for method in estimates[0]:
                values, lows, highs = np.transpose([by_method[method] for by_method in estimates])
                rms_error = np.sqrt(np.mean((values - true_value) ** 2))
                covered_count = ((lows <= true_value) & (true_value <= highs)).sum()
                print(
                    f"| {episode_count:,} | {name} | {method} | {rms_error:.3f} | "
                    f"{np.median(highs - lows):.3f} | {covered_count} of {seed_count} |",
                    flush=True,
                )


def _measure_and_print(name, function):
    start_time = time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start_time
    peak_gibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    bounds = f"{result.lower:.4f} | {result.upper:.4f}" if hasattr(result, "lower") else " | "
    print(f"| {name} | {bounds} | {format_duration(seconds)} | {peak_gibibytes:.1f} GiB |", flush=True)
    return result


def benchmark_searches(extra_count=1000):
    env = make_gymnasium_env(_ENV_ID, "")
    mdp = pk.envs.finite(_ENV_ID, 20)
    log, extra_log = (
        pk.envs.collect(env.unwrapped.expert_policy, env, episodes=10_000, seed=seed) for seed in (0, 1)
    )
    print("\n| Call | `lower` | `upper` | Time | Peak memory so far |\n" + "|---" * 5 + "|")
    kernel = build_default_mdp_kernel(mdp)
    rng = np.random.default_rng(0)
    logged_points, extra_points = (
        mdp.points[(25 * transitions.observations[:, 0] + transitions.actions).astype(int)]
        for transitions in (log, extra_log[:extra_count])
    )

    def find_worst_case(added_points, horizon):
        nu = pk.Measure(np.vstack([logged_points, added_points]))
        return pk.worst_case(
            pk.envs.finite(env, horizon), nu, kernel=kernel, eps=len(nu.points) ** -0.5, key=_KEY
        )

    coverage = _measure_and_print(
        "`coverage`, which is `worst_case` on the log", lambda: pk.coverage(log, mdp, key=_KEY)
    )
    selected_points = _measure_and_print(
        f"`next_samples({extra_count})`", lambda: coverage.next_samples(extra_count)
    )
    _measure_and_print("`worst_case` after those", lambda: find_worst_case(selected_points, 20))
    # The response at step 0 is a lower bound on the maximum over all steps.
    uniform_points = mdp.points[rng.integers(len(mdp.points), size=extra_count)]
    for name, added_points in {"uniform pairs": uniform_points, "logged rows": extra_points}.items():
        _measure_and_print(
            f"At step 0, after as many {name}",
            lambda added_points=added_points: find_worst_case(added_points, 1),
        )


def benchmark_complexity():
    mdp = pk.envs.finite(_ENV_ID, 20)
    _measure_and_print(
        "`complexity`, eps = 0.01",
        lambda: pk.complexity(mdp, kernel=build_default_mdp_kernel(mdp), eps=0.01, key=_KEY),
    )
