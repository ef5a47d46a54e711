"""The complexity, coverage and reproduce subcommands."""

import argparse
import math
from functools import partial
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np
from jaxtyping import Float

from pkjax._src.cli import reports
from pkjax._src.cli.arguments import (
    add_shared_arguments,
    check_figure_output,
    check_horizon_limit,
    load_log,
    parse_positive_float,
    parse_positive_int,
)
from pkjax._src.cli.experiments import EXPERIMENTS
from pkjax._src.cli.reports import Summary, check_summary, print_saved_files, print_summary, write_summary
from pkjax._src.core.progress import make_progress_bar
from pkjax._src.core.validation import as_positive
from pkjax._src.design.complexity import Complexity, against_uniform, complexity
from pkjax._src.design.design_spaces import Access
from pkjax._src.envs import simulator_adapters, tabular_adapters
from pkjax._src.envs.tabular_adapters import has_transition_table
from pkjax._src.io import datasets
from pkjax._src.io.serialization import save, stage_output_directory
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.lengthscales import compute_median_lengthscale
from pkjax._src.kernels.stationary import Delta, Gaussian, Laplace, Matern32, Matern52, StateAction
from pkjax._src.learning.default_kernels import is_index_encoding
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.environment_loading import make_gymnasium_env
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.measures import Measure, merge_duplicate_points
from pkjax._src.offline.coverage import coverage
from pkjax._src.offline.coverage_result import Coverage
from pkjax._src.offline.log_validation import DynamicsModel
from pkjax._src.plot import charts, heatmaps
from pkjax._src.theory.lower_bounds import error_floor

_DEFAULT_ROUNDS = 14
# The cost of the search grows with the horizon, and quadratically for a finite MDP.
_DEFAULT_COVERAGE_HORIZON = 30
_RADIAL_KERNELS = {kernel.__name__.lower(): kernel for kernel in (Laplace, Gaussian, Matern32, Matern52)}

_Queries = Float[np.ndarray, "m d"] | None


def add_complexity_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_int, add_float = (
        partial(add_argument, type=parse) for parse in (parse_positive_int, parse_positive_float)
    )
    add_argument("mdp", help="a gymnasium toy-text id such as FrozenLake8x8-v1, or an .npz file")
    add_int("--horizon", help="steps in an episode (default the .npz file's)")
    add_int("--budget", default=1000, help="total number of queries (default 1000)")
    add_argument(
        "--access",
        choices=get_args(Access),
        default="generative",
        help="query any pair, or only run complete episodes (default %(default)s)",
    )
    add_float("--noise", default=1.0, help="standard deviation of a reward's noise (default 1)")
    add_float("--radius", default=1.0, help="largest norm of a step's reward (default 1)")
    add_argument(
        "--kernel",
        type=str.lower,
        choices=[*_RADIAL_KERNELS, "delta"],
        help="kernel on states (default laplace, or delta without features)",
    )
    add_float("--lengthscale", nargs="+", help="one value, or one per feature (default from the features)")
    add_int(
        "--rounds", default=_DEFAULT_ROUNDS, help="per stage; more tighten the bounds (default %(default)s)"
    )
    add_float("--seconds", help="approximate time limit, which shortens the rounds")
    add_int("--top", default=10, help="number of pairs to list (default 10)")
    add_shared_arguments(
        parser, seed_use="the search's starting points", outputs="design.npz, design.png and summary.json"
    )
    parser.set_defaults(run=_run_complexity)


def _load_finite_mdp(source: str, horizon: int | None) -> FiniteMDP:
    if source.lower().endswith(".npz") or Path(source).is_file():
        return datasets.finite(source, horizon)
    if horizon is None:
        raise ValueError("--horizon is required for an environment, as in --horizon 30")
    return tabular_adapters.finite(source, horizon)


def _build_kernel(mdp: FiniteMDP, name: str | None, lengthscale: list[float] | None) -> Kernel:
    if name == "delta" and lengthscale:
        raise ValueError("--lengthscale has no meaning with --kernel delta; omit one of them")
    if name == "delta" or (not name and not lengthscale and is_index_encoding(mdp.features)):
        return StateAction(Delta())
    # Rounded to three digits, so that the printed kernel is exactly the one used.
    scales = lengthscale or [
        float(f"{scale:.3g}") for scale in compute_median_lengthscale(np.asarray(mdp.features))
    ]
    return StateAction(_RADIAL_KERNELS[name or "laplace"](np.squeeze(scales)))


def _compute_complexity_summary(options: argparse.Namespace, mdp: FiniteMDP) -> tuple[Complexity, Summary]:
    kernel = _build_kernel(mdp, options.kernel, options.lengthscale)
    key = jax.random.key(options.seed)
    noise_ratio = options.noise / options.radius
    # The error floor allows for the steps that would complete the last episode.
    extra_steps = mdp.horizon - 1 if options.access == "episodic" else 0
    row_count = options.budget + extra_steps
    eps = float(as_positive(noise_ratio * row_count**-0.5, "eps = --noise / (--radius * sqrt(--budget))"))
    limits = {"max_rounds": options.rounds, "max_seconds": options.seconds}
    result = complexity(
        mdp, kernel=kernel, eps=eps, key=key, access=options.access, progress=not options.json, **limits
    )
    check_summary(bounds := {"lower": float(result.lower), "upper": float(result.upper)})
    if result.interrupted:
        print_summary(options, bounds | {"interrupted": True}, reports.format_interrupted_report)
        raise KeyboardInterrupt
    uniform = against_uniform(mdp, result, kernel=kernel, key=key, progress=not options.json)
    weights = result.design.weights
    state_count, action_count = mdp.shape
    return result, {
        "mdp": options.mdp,
        "states": state_count,
        "actions": action_count,
        "horizon": mdp.horizon,
        "access": options.access,
        "budget": options.budget,
        "noise": options.noise,
        "radius": options.radius,
        "eps": eps,
        "kernel": repr(kernel),
        "seed": options.seed,
        **bounds,
        "found": float(result.found),
        "uniform": {
            "lower": uniform.lower,
            "upper": uniform.upper,
            "matching_budget": round(uniform.matching_budget * noise_ratio**2) - extra_steps,
            "least_budget": max(math.floor(uniform.least_budget * noise_ratio**2) - extra_steps, 0),
        },
        "error_floor": float(error_floor(result, radius=options.radius)),
        "top": [
            {
                "state": pair // action_count,
                "features": mdp.features[pair // action_count].tolist(),
                "action": pair % action_count,
                "weight": float(weights[pair]),
            }
            for pair in np.argsort(-weights, kind="stable")[: options.top].tolist()
        ],
    }


def _save_complexity_outputs(directory: Path, mdp: FiniteMDP, result: Complexity, summary: Summary) -> None:
    design = result.design
    figure = heatmaps.pairs(
        mdp, design, title=f"Where to sample {summary['mdp']}", label="share of the budget"
    )
    table = design.weights.reshape(mdp.shape)
    with stage_output_directory(directory) as staging:
        np.savez(staging / "design.npz", points=design.points, weights=design.weights, table=table)
        figure.savefig(staging / "design.png")
        if result.design_policy is not None:
            save(staging / "design_policy.pkjax", result.design_policy)
        write_summary(staging, summary)


def _run_complexity(options: argparse.Namespace) -> None:
    mdp = _load_finite_mdp(options.mdp, options.horizon)
    check_figure_output(options.out)
    result, summary = _compute_complexity_summary(options, mdp)
    print_summary(options, summary, reports.format_complexity_report)
    if options.out:
        _save_complexity_outputs(options.out, mdp, result, summary)
        policy_files = [] if result.design_policy is None else ["design_policy.pkjax"]
        print_saved_files(options, "design.npz", "design.png", *policy_files, "summary.json")


def add_coverage_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_int = partial(add_argument, type=parse_positive_int)
    add_argument("dataset", metavar="DATASET", help="a Minari id or directory, or an .npz or .hdf5 log")
    dynamics = parser.add_mutually_exclusive_group()
    dynamics.add_argument(
        "--env", metavar="ID", help="source of the dynamics (default a Minari data set's, or none)"
    )
    dynamics.add_argument("--log-only", action="store_true", help="estimate the dynamics from the log")
    add_int("--horizon", help=f"steps to search (default an episode's, up to {_DEFAULT_COVERAGE_HORIZON})")
    add_argument(
        "--eps", type=parse_positive_float, help="noise / (radius * sqrt(rows)) (default rows ** -0.5)"
    )
    add_int("--next", metavar="M", help="also choose the M queries that reduce the response most")
    add_int("--top", default=10, help="number of states and queries to list (default 10)")
    add_shared_arguments(parser, seed_use="the search", outputs="the result, its figure and summary.json")
    parser.set_defaults(run=_run_coverage)


def _build_dynamics_model(options: argparse.Namespace, env: Any, horizon: int) -> DynamicsModel:
    if env is None or options.log_only:
        return None
    try:
        if has_transition_table(env):
            return tabular_adapters.finite(env, horizon)
        return simulator_adapters.simulator(env, horizon)
    except ValueError:
        # A data set's recorded environment may not support queries. The summary reports the fallback.
        if options.env:
            raise
        return None


def _summarize_queries(queries: Float[np.ndarray, "m d"], feature_count: int) -> list[Summary]:
    """Return the distinct queries with their counts, most frequent first."""
    merged = merge_duplicate_points(Measure(queries))[0]
    return [
        {
            "features": merged.points[i, :feature_count].tolist(),
            "action": merged.points[i, feature_count:].tolist(),
            "count": round(float(merged.weights[i]) * len(queries)),
        }
        for i in np.argsort(-merged.weights, kind="stable")
    ]


def _build_coverage_summary(
    options: argparse.Namespace, log: Transitions, horizon: int, result: Coverage, queries: _Queries
) -> Summary:
    columns = {
        "state": result.indices,
        "features": result.states,
        "share": result.shares,
        "visits": result.visits,
    }
    return {
        "dataset": options.dataset,
        "rows": len(log),
        "horizon": horizon,
        "seed": options.seed,
        "kernel": repr(result.kernel),
        **{name: float(getattr(result, name)) for name in ("eps", "value", "lower", "upper", "level")},
        **{name: getattr(result, name) for name in ("step", "source", "assumptions")},
        "states": [
            {name: None if column is None else column[i].tolist() for name, column in columns.items()}
            for i in range(min(options.top, len(result.shares)))
        ],
        "next": None
        if queries is None
        else _summarize_queries(queries, result.states.shape[1])[: options.top],
    }


def _save_coverage_outputs(directory: Path, result: Coverage, queries: _Queries, summary: Summary) -> None:
    figure = heatmaps.create_figure((12, 4.2))
    left, right = figure.subplots(1, 2)
    charts.coverage(result, queries=queries, ax=left)
    charts.blame(result, ax=right)
    with stage_output_directory(directory) as staging:
        figure.savefig(staging / "coverage.png", dpi=120)
        save(staging / "coverage.pkjax", result)
        write_summary(staging, summary)
        if queries is not None:
            np.save(staging / "next.npy", queries)


def _run_coverage(options: argparse.Namespace) -> None:
    check_horizon_limit(options.horizon)
    log, env, horizon = load_log(options.dataset, options.env, options.horizon, _DEFAULT_COVERAGE_HORIZON)
    check_figure_output(options.out)
    horizon = options.horizon or min(horizon, _DEFAULT_COVERAGE_HORIZON)
    model = _build_dynamics_model(options, env, horizon)
    key = jax.random.key(options.seed)
    result = coverage(log, model, key=key, horizon=horizon, eps=options.eps, progress=not options.json)
    queries = result.next_samples(options.next, progress=not options.json) if options.next else None
    summary = _build_coverage_summary(options, log, horizon, result, queries)
    print_summary(options, summary, reports.format_coverage_report)
    if options.out:
        _save_coverage_outputs(options.out, result, queries, summary)
        query_files = ["next.npy"] if options.next else []
        print_saved_files(options, "coverage.png", "coverage.pkjax", *query_files, "summary.json")


def add_reproduce_arguments(parser: argparse.ArgumentParser) -> None:
    help_text = f"experiments to run, from: {', '.join(EXPERIMENTS)}"
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, metavar="NAME", help=help_text)
    add_shared_arguments(
        parser, seed_use="the searches and the trials", outputs="the figures, claims.md and claims.json"
    )
    parser.set_defaults(run=_run_reproduce)


def _run_experiment(name: str, options: argparse.Namespace) -> list[Summary]:
    figure = heatmaps.create_figure()
    claims = list(EXPERIMENTS[name](jax.random.key(options.seed), figure))
    filename = f"{name}.png" if options.out and figure.axes else None
    if filename:
        with stage_output_directory(options.out) as staging:
            figure.savefig(staging / filename, dpi=120)
    return [
        claim._asdict() | {"held": bool(claim.held), "experiment": name, "figure": filename}
        for claim in claims
    ]


def _run_reproduce(options: argparse.Namespace) -> int:
    names = [name for name in EXPERIMENTS if name in (options.only or EXPERIMENTS)]
    if "environments" in names:
        # Fail on a missing extra before the long computation, not after it.
        make_gymnasium_env("Sepsis/ICU-Sepsis-v2", "")
    check_figure_output(options.out)
    progress_bar = make_progress_bar("reproducing", len(names), not options.json, names)
    claims = [claim for name in progress_bar for claim in _run_experiment(name, options)]
    unexpected_count = sum(claim["held"] == claim["erratum"] for claim in claims)
    summary = {"seed": options.seed, "surprises": unexpected_count, "claims": claims}
    if options.out:
        with stage_output_directory(options.out) as staging:
            (staging / "claims.md").write_text(reports.format_claims_table(summary), encoding="utf-8")
            write_summary(staging, summary, "claims.json")
    print_summary(options, summary, reports.format_reproduce_report)
    if options.out:
        print_saved_files(options, "the figures", "claims.md", "claims.json")
    return 1 if unexpected_count else 0
