"""`evaluate` without a model: coverage, width, and error against importance sampling and fitted Q."""

import argparse
import resource
import time

import numpy as np
from scipy import linalg, sparse, stats
from scipy.spatial import distance

import pkjax as pk
from benchmarks.systems import SYSTEMS, GaussianPolicy, compute_probabilities

_NORMAL_QUANTILE = stats.norm.ppf(0.975)
_CENTER_COUNT = 500
_RIDGE = 1e-2
# The lengthscale, in units of the median distance between standardised inputs.
_RELATIVE_LENGTHSCALE = 2.0
_ACTION_SAMPLE_COUNT = 4
_COLUMNS = (
    "System",
    "Policy",
    "True value",
    "Covered",
    "Median width",
    "Over the mean return's",
    "Wider than the returns",
    "RMS error",
    "WIS",
    "FQE",
    "Seconds",
)


def _compute_likelihoods(policy, log):
    if isinstance(policy, GaussianPolicy):
        return policy.compute_likelihoods(log.observations, log.actions)
    return compute_probabilities(policy, log.observations)[np.arange(len(log)), log.actions]


def estimate_by_importance_sampling(system, name, log):
    """Return the per-decision and the trajectory-wise weighted estimates, from the true propensities."""
    shape = (log.episodes.max() + 1, log.steps.max() + 1)
    ratios, rewards = np.ones(shape), np.zeros(shape)
    target, logging = (_compute_likelihoods(system.policies[key], log) for key in (name, "logging"))
    ratios[log.episodes, log.steps] = target / logging
    rewards[log.episodes, log.steps] = log.rewards
    weights = np.ones(shape[0])
    per_decision_value = 0.0
    for step_ratios, step_rewards in zip(ratios.T, rewards.T, strict=True):
        # If the policy has probability 0 in every episode, the weights restart from uniform.
        weights = weights * step_ratios if weights @ step_ratios else np.ones(shape[0])
        weights /= weights.sum()
        per_decision_value += weights @ step_rewards
    weights = ratios.prod(1)
    return per_decision_value, np.average(rewards.sum(1), weights=weights if weights.any() else None)


def _build_tabular_backup(system, policy, log, queries):
    """Return a map from targets to values at `queries`. An unlogged pair gets its state's mean target."""
    states = log.observations[:, 0].astype(int)
    pair_counts = np.zeros(policy.shape)
    np.add.at(pair_counts, (states, log.actions), 1)
    state_counts = pair_counts.sum(1)
    unlogged_mass = (policy * (pair_counts == 0)).sum(1)
    weights = policy[states, log.actions] / pair_counts[states, log.actions]
    weights += unlogged_mass[states] / state_counts[states]
    matrix = sparse.csr_array((weights, (states, np.arange(len(log)))), (system.state_count, len(log)))
    query_states = queries[:, 0].astype(int)
    return lambda targets: np.where(state_counts, matrix @ targets, targets.mean())[query_states]


def _factorize_kernel_ridge(inputs, query_samples, center_count, rng):
    """Return a map from targets to Nystrom ridge predictions, averaged over the arrays in `query_samples`."""
    scales = inputs.std(0)
    centers = rng.permutation(inputs)[:center_count] / scales
    lengthscale = _RELATIVE_LENGTHSCALE * np.median(distance.pdist(centers))

    def compute_features(points):
        return np.exp(distance.cdist(points / scales, centers) / -lengthscale)

    features = compute_features(inputs)
    penalty = _RIDGE * compute_features(centers * scales) + 1e-8 * np.eye(len(centers))
    factor = linalg.cho_factor(features.T @ features + penalty)
    query_features = sum(map(compute_features, query_samples)) / len(query_samples)

    def predict_values(targets):
        mean = targets.mean()
        coefficients = linalg.cho_solve(factor, (targets - mean) @ features, check_finite=False)
        return mean + query_features @ coefficients

    return predict_values


def _build_kernel_backup(system, policy, log, queries):
    """Return a map from targets to values at `queries`, with one regression for each discrete action."""
    rng = np.random.default_rng(0)
    if isinstance(policy, GaussianPolicy):
        samples = [
            np.hstack([queries, policy.sample_actions(queries, rng)]) for _ in range(_ACTION_SAMPLE_COUNT)
        ]
        return _factorize_kernel_ridge(
            np.hstack([log.observations, log.actions]), samples, _CENTER_COUNT, rng
        )
    masks = [log.actions == action for action in range(system.action_space)]
    regressions = [
        _factorize_kernel_ridge(log.observations[mask], [queries], _CENTER_COUNT // len(masks), rng)
        for mask in masks
    ]
    terms = list(zip(policy(queries).T, regressions, masks, strict=True))
    return lambda targets: sum(weights * predict(targets[mask]) for weights, predict, mask in terms)


def estimate_by_fitted_q(system, name, log):
    """Return the estimate of fitted Q-evaluation, with values clipped to what the logged rewards allow."""
    queries = np.vstack([log.next_observations, log.observations[log.steps == 0]])
    build_backup = _build_tabular_backup if system.state_count else _build_kernel_backup
    compute_values = build_backup(system, system.policies[name], log, queries)
    reward_range = np.array([min(log.rewards.min(), 0), max(log.rewards.max(), 0)])
    values = np.zeros(len(queries))
    for remaining_steps in range(1, system.horizon + 1):
        targets = log.rewards + ~log.terminated * values[: len(log)]
        values = compute_values(targets).clip(*remaining_steps * reward_range)
    return values[len(log) :].mean().clip(*system.return_range)


def _compute_rms_error(estimates, true_value):
    return np.sqrt(np.mean((np.array(estimates) - true_value) ** 2, 0))


def measure_peer_errors(system, name, logs, true_value):
    """Return the RMS errors of the better variant of weighted importance sampling, and of fitted Q."""
    return {
        label: float(_compute_rms_error([estimate(system, name, log) for log in logs], true_value).min())
        for label, estimate in {"wis": estimate_by_importance_sampling, "fqe": estimate_by_fitted_q}.items()
    }


def _measure_evaluate(system, name, log):
    """Return `(value, low, high, seconds)`."""
    start_time = time.perf_counter()
    result = pk.evaluate(system.policies[name], log, horizon=system.horizon)
    return float(result.value), float(result.low), float(result.high), time.perf_counter() - start_time


def _print_row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def benchmark_intervals(system_names=tuple(SYSTEMS), log_count=20, first_seed=0, *, include_peers=True):
    print()
    _print_row(_COLUMNS)
    _print_row(["---"] * len(_COLUMNS))
    error_ratios = {}
    for system_name in system_names:
        system = SYSTEMS[system_name]
        logs = [system.sample_log(first_seed + index) for index in range(log_count)]
        standard_errors = np.array([stats.sem(np.bincount(log.episodes, log.rewards)) for log in logs])
        for name in system.policies:
            true_value = system.compute_true_value(name)
            values, lows, highs, seconds = np.transpose(
                [_measure_evaluate(system, name, log) for log in logs]
            )
            widths, error = highs - lows, _compute_rms_error(values, true_value)
            with np.errstate(divide="ignore", invalid="ignore"):
                relative_width = np.median(widths / (2 * _NORMAL_QUANTILE * standard_errors))
            peer_errors = []
            if include_peers:
                peer_errors = list(measure_peer_errors(system, name, logs, true_value).values())
                error_ratios[f"{system_name}, {name}"] = error / min(peer_errors)
            _print_row(
                [
                    system_name,
                    name,
                    f"{true_value:.4g}",
                    f"{((lows <= true_value) & (true_value <= highs)).sum()} of {log_count}",
                    f"{np.median(widths):.3g}",
                    f"{relative_width:.2f}" if name == "logging" else "",
                    "yes" if widths.max() > np.ptp(system.return_range) * (1 + 1e-6) else "no",
                    f"{error:.3g}",
                    *([f"{peer_error:.3g}" for peer_error in peer_errors] or ["", ""]),
                    f"{np.median(seconds):.2f}",
                ]
            )
    if error_ratios:
        worst_cell = max(error_ratios, key=error_ratios.get)
        print(
            f"\nRMS error over the best peer's: {np.median(list(error_ratios.values())):.2f} in the median "
            f"cell, and {error_ratios[worst_cell]:.2f} in the worst ({worst_cell})."
        )


def benchmark_scale(episode_counts=(200, 200, 2000, 20_000)):
    """Time CartPole's near policy. The first row includes compiling. Memory is the process's peak."""
    system = SYSTEMS["cartpole"]
    print("\n| Rows | Seconds | Peak memory | Interval |\n" + "|---" * 4 + "|")
    for episode_count in episode_counts:
        _, low, high, seconds = _measure_evaluate(system, "near", log := system.sample_log(0, episode_count))
        gibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        _print_row([f"{len(log):,}", f"{seconds:.1f}", f"{gibibytes:.2f} GiB", f"{low:.1f} to {high:.1f}"])


def _run_command():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.intervals", description=__doc__)
    parser.add_argument("--systems", default=",".join(SYSTEMS), help="comma-separated; default: %(default)s")
    parser.add_argument("--logs", type=int, default=20, help="the number of logs of each system")
    parser.add_argument("--first-seed", type=int, default=0, help="the seed of the first log")
    parser.add_argument("--no-peers", action="store_true", help="skip importance sampling and fitted Q")
    arguments = parser.parse_args()
    system_names = arguments.systems.split(",")
    if unknown_names := [name for name in system_names if name not in SYSTEMS]:
        parser.error(f"--systems must be among {list(SYSTEMS)}; got {unknown_names}")
    if arguments.logs < 1:
        parser.error(f"--logs must be at least 1; got {arguments.logs}")
    benchmark_intervals(
        system_names, arguments.logs, arguments.first_seed, include_peers=not arguments.no_peers
    )


if __name__ == "__main__":
    _run_command()
