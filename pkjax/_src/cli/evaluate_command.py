"""The evaluate subcommand."""

import argparse
import math
from typing import Any

import jax
import numpy as np

from pkjax._src.cli.arguments import (
    add_shared_arguments,
    check_horizon_limit,
    check_output_directory,
    parse_positive_int,
)
from pkjax._src.cli.policy_files import (
    convert_probability_table,
    get_column_categories,
    make_constant_policy,
    read_policy_file,
)
from pkjax._src.cli.reports import (
    Summary,
    format_evaluate_report,
    print_saved_files,
    print_summary,
    write_summary,
)
from pkjax._src.cli.table_files import COLUMN_ROLES, is_table_file, read_table_log
from pkjax._src.core.pytree import Pytree
from pkjax._src.io import datasets
from pkjax._src.io.serialization import save, stage_output_directory
from pkjax._src.logs.transitions import Transitions
from pkjax._src.offline.estimate import Estimate
from pkjax._src.offline.evaluate import compare_policies, evaluate

_COLUMN_HELP = {
    "observations": "numbers or categories",
    "actions": "names or indices, or the coordinates of a continuous action",
    "rewards": "numbers",
    "terminals": "true in a terminal row (default each episode's last)",
    "timeouts": "true in a truncated episode's last row",
    "next_observations": "one for each of --observations (default the next row's)",
    "steps": "numbers or ISO 8601 times (default the row order)",
    "episodes": "identifiers",
    "propensities": "the logging policy's probability of the logged action",
}
# Each policy's option for a file, and its option for a constant action.
_ACTION_OPTIONS = {"policy": "--action", "baseline": "--baseline-action"}


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "dataset", metavar="LOG", help="a CSV or Parquet table, an .npz or .hdf5 log, or a Minari data set"
    )
    file_help = {
        "policy": "a .pkjax policy or result, or a CSV, Parquet or .npy table of probabilities",
        "baseline": "a second policy, for the paired difference",
    }
    for role, option in _ACTION_OPTIONS.items():
        group = parser.add_mutually_exclusive_group(required=role == "policy")
        group.add_argument(f"--{role}", metavar="FILE", help=file_help[role])
        group.add_argument(
            option,
            dest=f"{role}_action",
            nargs="+",
            metavar="ACTION",
            help=f"a constant action as the {role}",
        )
    add_argument("--horizon", type=parse_positive_int, help="steps in an episode (default the log's longest)")
    add_argument("--discount", type=float, default=1.0, help="from 0 to 1 (default 1)")
    add_argument("--level", type=float, default=0.95, help="confidence level (default 0.95)")
    add_argument(
        "--outcome-range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the possible rewards of one step (default the logged range)",
    )
    add_shared_arguments(
        parser, seed_use="the model and its episodes", outputs="the results and summary.json"
    )
    add_argument = parser.add_argument_group(
        "columns of a table",
        "The default is the column that has the option's name, such as next_observations.",
    ).add_argument
    for role in COLUMN_ROLES:
        option = "--" + role.replace("_", "-")
        add_argument(option, nargs="+", action="extend", metavar="COLUMN", help=_COLUMN_HELP[role])
    add_argument("--categorical", nargs="+", default=[], metavar="COLUMN", help="read numbers as labels")
    add_argument("--action-names", nargs="+", metavar="NAME", help="every action, logged or not, in order")
    add_argument = parser.add_argument_group("CSV files").add_argument
    add_argument("--delimiter", help="the separator of cells (default from the header)")
    add_argument("--decimal", choices=[".", ","], default=".", metavar="MARK", help=". or , (default .)")
    add_argument("--encoding", default="utf-8-sig", help="such as cp1252 or utf-16 (default UTF-8)")
    parser.set_defaults(run=_run_evaluate)


def _load_log(options: argparse.Namespace, policies: list[Any]) -> Transitions:
    """A table takes its categories and action names from a saved policy, so that their indices agree."""
    if is_table_file(options.dataset):
        saved = [policy for policy in policies if isinstance(policy, Pytree)]
        column_names, action_names = (
            next(filter(None, (getattr(policy, name, None) for policy in saved)), None)
            for name in ("column_names", "action_names")
        )
        categories = get_column_categories(column_names)
        return read_table_log(options.dataset, options, options.action_names or action_names, categories)
    for name in (*COLUMN_ROLES, "categorical", "action_names"):
        if getattr(options, name):
            raise ValueError(
                f"--{name.replace('_', '-')} is for a .csv, .tsv or .parquet table, and {options.dataset} is "
                "not one; omit it"
            )
    return datasets.transitions(options.dataset)


def _load_inputs(options: argparse.Namespace) -> tuple[Transitions, dict[str, Any], dict[str, str]]:
    """Return the log, and by role each policy and its description."""
    sources = {role: name for role in _ACTION_OPTIONS if (name := getattr(options, role)) is not None}
    policies = {role: read_policy_file(name, options) for role, name in sources.items()}
    log = _load_log(options, list(policies.values()))
    for role, option in _ACTION_OPTIONS.items():
        if texts := getattr(options, f"{role}_action"):
            policies[role] = make_constant_policy(texts, option, log)
            sources[role] = f"always {' '.join(texts)}"
        elif role in sources and is_table_file(sources[role]):
            policies[role] = convert_probability_table(policies[role], sources[role], log, options.decimal)
    return log, policies, sources


def _summarize_estimate(result: Estimate, source: str) -> Summary:
    """An infinite limit is None, since JSON has no infinity."""
    numbers = {name: float(getattr(result, name)) for name in ("value", "low", "high", "unsupported_mass")}
    return {
        "source": source,
        **{name: None if math.isinf(number) else number for name, number in numbers.items()},
        "method": result.method,
        "assumptions": result.assumptions,
    }


def _run_evaluate(options: argparse.Namespace) -> None:
    log, policies, sources = _load_inputs(options)
    if log.max_episode_length is None:
        raise ValueError(f"the log must show where episodes start: {log.explain_missing_starts()}")
    check_horizon_limit(horizon := options.horizon or log.max_episode_length)
    for role, policy in policies.items():
        step_count = len(policy) if getattr(policy, "ndim", 0) == 3 else getattr(policy, "horizon", None)
        if step_count and step_count < horizon and not getattr(policy, "is_discounted", False):
            raise ValueError(
                f"the horizon is {horizon}, but {sources[role]} has {step_count} steps; pass --horizon"
            )
    if options.out:
        check_output_directory(options.out)
    settings = {name: getattr(options, name) for name in ("discount", "level", "outcome_range")}
    arguments: dict[str, Any] = settings | {"horizon": horizon, "key": jax.random.key(options.seed)}
    results = {role: evaluate(policy, log, **arguments) for role, policy in policies.items()}
    if "baseline" in policies:
        results["difference"] = compare_policies(policies["policy"], policies["baseline"], log, **arguments)
        sources["difference"] = "policy minus baseline"
    if options.outcome_range:
        settings["outcome_range"] = [None if math.isinf(limit) else limit for limit in options.outcome_range]
    summary = {
        "dataset": options.dataset,
        "rows": len(log),
        "episodes": int(np.count_nonzero(np.asarray(log.starts))),
        "horizon": horizon,
        **settings,
        "seed": options.seed,
        **dict.fromkeys(("policy", "baseline", "difference")),
        **{role: _summarize_estimate(result, sources[role]) for role, result in results.items()},
    }
    print_summary(options, summary, format_evaluate_report)
    if options.out:
        with stage_output_directory(options.out) as staging:
            save(staging / "estimates.pkjax", results)
            write_summary(staging, summary)
        print_saved_files(options, "estimates.pkjax", "summary.json")
