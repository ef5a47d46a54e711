"""The learn subcommand: from a simulator or a log, or with --online from reset and step alone."""

import argparse
import contextlib
import importlib.util
import itertools
import math
import re
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pkjax._src.cli import reports
from pkjax._src.cli.arguments import (
    add_shared_arguments,
    check_horizon_limit,
    check_output_directory,
    load_input_source,
    parse_nonnegative_int,
    parse_positive_float,
    parse_positive_int,
)
from pkjax._src.cli.reports import Summary, check_summary, print_summary, write_summary
from pkjax._src.envs.collection import score
from pkjax._src.io import datasets
from pkjax._src.io.serialization import load, save, stage_output_directory
from pkjax._src.learning.fitted_q import fitted_q
from pkjax._src.learning.online_run import OnlineRun
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.conversion import convert_action_space
from pkjax._src.mdp.environment import Environment
from pkjax._src.online.interaction import learn_online
from pkjax._src.plot.heatmaps import create_figure
from pkjax._src.plot.learning_curves import learning_curve

_DEFAULT_SAMPLES = 10_000
_SCORE_KEYS = ("env", "episodes", "score", "score_error")
_ONLINE_OPTIONS = ("steps", "resume")
_OFFLINE_OPTIONS = ("samples", "env", "radius", "discount", "rank")


def add_learn_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_int, add_float = (
        partial(add_argument, type=parse) for parse in (parse_positive_int, parse_positive_float)
    )
    add_argument(
        "source",
        metavar="ENV_OR_DATASET",
        help="a gymnasium id, a Minari id or directory, or an .npz or .hdf5 log",
    )
    add_int("--horizon", help="steps to plan for (default the time limit, or a log's longest episode)")
    add_int(
        "--samples", help=f"design points for each step, from an environment (default {_DEFAULT_SAMPLES})"
    )
    add_argument(
        "--env", metavar="ID", help="where to score a log's policy (default a Minari data set's own)"
    )
    add_argument(
        "--episodes", type=parse_nonnegative_int, default=100, help="episodes to score (default 100)"
    )
    add_float("--radius", help="B, for a radius of B * (horizon - step) (default from the data)")
    add_argument("--discount", type=float, help="for learning; scores are undiscounted (default 1)")
    add_int("--rank", help="fit with this many centres (default exact, unless the data is too large)")
    add_argument("--online", action="store_true", help="learn from the environment's reset and step alone")
    add_int("--steps", metavar="N", help="with --online, the number of calls to step for learning")
    add_argument(
        "--resume", type=Path, metavar="FILE", help="with --online, a run.pkjax or a log to continue"
    )
    add_shared_arguments(
        parser,
        seed_use="the queries and the scored episodes",
        outputs="policy.pkjax, summary.json and any online run (default a new one in the working directory)",
    )
    parser.set_defaults(run=_run_learn)


def _choose_output_directory(source: str) -> Path:
    stem = re.sub(r"[^\w-]+", "-", Path(source).stem) + "-policy"
    candidates = (Path(f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def _compute_score_summary(
    policy: Any, env: Any, env_id: str | None, options: argparse.Namespace, horizon: int
) -> Summary:
    if env is None or not options.episodes:
        return dict.fromkeys(_SCORE_KEYS)
    returns = score(
        policy, env, episodes=options.episodes, horizon=horizon, seed=options.seed, progress=not options.json
    )
    error = float(np.std(returns, ddof=1) / math.sqrt(len(returns))) if len(returns) > 1 else None
    return {
        "env": env_id,
        "episodes": len(returns),
        "score": float(returns.mean()),
        "score_error": error,
    }


def _run_fitted_q(options: argparse.Namespace) -> int:
    check_horizon_limit(options.horizon)
    source, env, horizon = load_input_source(options.source, options.env, options.horizon)
    # A data set's time limit can be too large as well.
    check_horizon_limit(horizon)
    discount = 1.0 if options.discount is None else options.discount
    fit_options = {"radius": options.radius or "auto", "discount": discount, "rank": options.rank}
    if not isinstance(source, Transitions):
        fit_options |= {"samples": options.samples or _DEFAULT_SAMPLES, "key": jax.random.key(options.seed)}
    elif options.samples:
        raise ValueError("--samples is for an environment: every row of a log is used. Omit --samples")
    output_directory = options.out or _choose_output_directory(options.source)
    check_output_directory(options.out or Path())
    policy_path = output_directory / "policy.pkjax"
    start_time = time.perf_counter()
    result = fitted_q(source, horizon=horizon, progress=not options.json, **fit_options)
    summary = {
        "source": options.source,
        "horizon": horizon,
        "transitions": len(source) if isinstance(source, Transitions) else None,
        "queries": result.queries,
        "kernel": repr(result.kernel),
        "rank": result.rank,
        "seed": options.seed,
        "seconds": time.perf_counter() - start_time,
        "value": float(result.value) if result.has_value else None,
        "policy": str(policy_path),
    }
    check_summary(summary)
    # Save the policy before scoring, which may fail or be interrupted.
    output_directory.mkdir(exist_ok=True)
    save(policy_path, result.policy)
    (output_directory / "summary.json").unlink(missing_ok=True)
    summary |= _compute_score_summary(result.policy, env, env and env.spec.id, options, horizon)
    check_summary(summary)
    with stage_output_directory(output_directory) as staging:
        write_summary(staging, summary)
    print_summary(options, summary, reports.format_learn_report)
    return 0


def _save_online_outputs(directory: Path, run: OnlineRun, summary: Summary) -> None:
    log = run.transitions
    names = "observations", "actions", "rewards", "next_observations", "steps", "episodes"
    with stage_output_directory(directory) as staging:
        # The checkpoint has the same result, unless saving it failed.
        save(staging / "run.pkjax", run)
        np.savez(
            staging / "log.npz", terminals=log.terminated, **{name: getattr(log, name) for name in names}
        )
        if run.policy is not None:
            save(staging / "policy.pkjax", run.policy)
        write_summary(staging, summary)
    if importlib.util.find_spec("matplotlib"):
        with stage_output_directory(directory) as staging:
            learning_curve(run, ax=(figure := create_figure((10, 3.8))).subplots())
            figure.savefig(staging / "learning.png", dpi=120)


def _load_earlier_run(path: Path | None, environment: Environment) -> Any:
    if path is None:
        return None
    if path.suffix.lower() in datasets.DATASET_SUFFIXES:
        return datasets.transitions(path, action_space=convert_action_space(environment.action_space))
    return load(path)


def _run_online_learning(options: argparse.Namespace) -> int:
    if options.steps is None:
        raise ValueError("--online requires --steps, as in --steps 5000")
    environment = Environment(options.source)
    if (horizon := options.horizon or environment.time_limit) is None:
        raise ValueError(f"{options.source} has no time limit; give one, as in --horizon 50")
    check_horizon_limit(horizon)
    environment.extend_time_limit(horizon)
    resume = _load_earlier_run(options.resume, environment)
    directory = options.out or _choose_output_directory(options.source)
    is_new_directory = not directory.exists()
    check_output_directory(directory)
    start_time = time.perf_counter()
    try:
        run = learn_online(
            environment.env,
            max_steps=options.steps,
            key=jax.random.key(options.seed),
            horizon=horizon,
            resume=resume,
            checkpoint=directory / "run.pkjax",
            progress=not options.json,
        )
    except BaseException:
        if is_new_directory:
            # It is removed only if it is empty.
            with contextlib.suppress(OSError):
                directory.rmdir()
        raise
    earlier_count = 0 if resume is None else len(getattr(resume, "transitions", resume))
    value = float(run.history.values[-1])
    summary = {
        "source": options.source,
        "horizon": horizon,
        "steps": len(run.transitions) - earlier_count,
        "transitions": len(run.transitions),
        "seed": options.seed,
        "seconds": time.perf_counter() - start_time,
        "value": value if math.isfinite(value) else None,
        "response": float(run.history.responses[-1]),
        "interruption": run.interruption,
        "policy": None if run.policy is None else str(directory / "policy.pkjax"),
        "run": str(directory / "run.pkjax"),
        **dict.fromkeys(_SCORE_KEYS),
    }
    # Save before scoring, which may fail or be interrupted.
    _save_online_outputs(directory, run, summary)
    if not run.interrupted:
        summary |= _compute_score_summary(run.policy, environment.env, options.source, options, horizon)
        with stage_output_directory(directory) as staging:
            write_summary(staging, summary)
    print_summary(options, summary, reports.format_online_report)
    if (run.interruption or "").startswith(KeyboardInterrupt.__name__):
        raise KeyboardInterrupt
    return int(run.interrupted)


def _run_learn(options: argparse.Namespace) -> int:
    for name in _OFFLINE_OPTIONS if options.online else _ONLINE_OPTIONS:
        if getattr(options, name) is not None:
            raise ValueError(f"--{name} {'does not apply with' if options.online else 'requires'} --online")
    return _run_online_learning(options) if options.online else _run_fitted_q(options)
