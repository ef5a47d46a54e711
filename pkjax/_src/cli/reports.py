"""Validate command summaries, and format them as text or JSON."""

import argparse
import decimal
import json
import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

_LINE_WIDTH = 88

# The object that a command prints with --json.
Summary = dict[str, Any]


def check_summary(summary: Summary) -> None:
    """Raise if `summary` contains NaN, so that it is neither printed nor saved."""
    for path, value in jax.tree.leaves_with_path(summary):
        if isinstance(value, float) and math.isnan(value):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            raise ValueError(f"the result's {name} is NaN; rescale any extreme option or input value")


def print_summary(
    options: argparse.Namespace, summary: Summary, format_report: Callable[[Summary], str]
) -> None:
    check_summary(summary)
    print(json.dumps(summary) if options.json else format_report(summary))


def print_saved_files(options: argparse.Namespace, *names: str) -> None:
    if not options.json:
        print(f"\nSaved {', '.join(names[:-1])} and {names[-1]} in {options.out}")


def write_summary(directory: Path, summary: Summary, filename: str = "summary.json") -> None:
    (directory / filename).write_text(json.dumps(summary, indent=2) + "\n")


def _format_rounded(number: float, rounding: str) -> str:
    """Format four significant digits, with directed `rounding` so that a bound remains valid."""
    if math.isinf(number):
        return str(number)
    return f"{decimal.Context(prec=4, rounding=rounding).create_decimal(number):g}"


def _format_lower_bound(number: float) -> str:
    return _format_rounded(number, decimal.ROUND_FLOOR)


def _format_bracket(lower: float, upper: float) -> str:
    return f"{_format_lower_bound(lower)} to {_format_rounded(upper, decimal.ROUND_CEILING)}"


def _format_vector(values: list[float]) -> str:
    numbers = (f"{x:.10g}" if abs(x) >= 1000 else f"{x:.4g}" for x in values[:6])
    return f"({', '.join(numbers)}{', ...' if len(values) > 6 else ''})"


def _format_table(rows: list[tuple[object, ...]]) -> list[str]:
    """Return the lines of a right-aligned table, without the columns that contain None."""
    columns = [list(map(str, column)) for column in zip(*rows, strict=True) if None not in column]
    aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    return ["  " + "  ".join(row) for row in zip(*aligned, strict=True)]


def _format_bullets(sentences: list[str]) -> list[str]:
    return [
        textwrap.fill(text, _LINE_WIDTH, initial_indent="  - ", subsequent_indent="    ")
        for text in sentences
    ]


def _format_top_pairs(summary: Summary) -> list[str]:
    rows: list[tuple[object, ...]] = [("state", "features", "action", "share", "queries")]
    for pair in summary["top"]:
        amounts = f"{pair['weight']:.2%}", f"{pair['weight'] * summary['budget']:,.1f}"
        rows.append((pair["state"], _format_vector(pair["features"]), pair["action"], *amounts))
    return _format_table(rows)


def format_coverage_report(summary: Summary) -> str:
    confidence = f", the lower with probability {summary['level']:g}" if summary["level"] < 1 else ""
    bracket = _format_bracket(summary["lower"], summary["upper"])
    states = [
        (state["state"], _format_vector(state["features"]), f"{state['share']:.1%}", state["visits"])
        for state in summary["states"]
    ]
    explanation = (
        "That is how much a reward of norm 1, too small on the log's rows to be detected, can change "
        "one policy's mean reward at one step. Near 1, the log has no information about that mean."
    )
    lines = [
        "{dataset}: {rows:,} rows, so eps = {eps:.4g}; horizon {horizon}".format(**summary),
        f"Dynamics: {summary['source']}",
        textwrap.shorten(f"Kernel: {summary['kernel']}", 200),
        "",
        f"Worst response: {bracket}{confidence}, at step {summary['step']}",
        textwrap.fill(explanation, _LINE_WIDTH),
        "",
        "States responsible",
        *_format_table([("state", "features", "share", "rows logged"), *states]),
    ]
    if summary["next"]:
        queries = [
            (_format_vector(query["features"]), _format_vector(query["action"])[1:-1], query["count"])
            for query in summary["next"]
        ]
        table = _format_table([("features", "action", "count"), *queries])
        lines += ["", "Queries that would help most", *table]
    return "\n".join([*lines, "", "Assumptions and omissions", *_format_bullets(summary["assumptions"])])


def format_evaluate_report(summary: Summary) -> str:
    results = {role: summary[role] for role in ("policy", "baseline", "difference") if summary[role]}
    rows: list[tuple[object, ...]] = [("", "return", f"{100 * summary['level']:g}% interval", "unsupported")]
    notes = []
    for role, result in results.items():
        low = -math.inf if result["low"] is None else result["low"]
        high = math.inf if result["high"] is None else result["high"]
        rows.append(
            (role, f"{result['value']:.4g}", _format_bracket(low, high), f"{result['unsupported_mass']:.1%}")
        )
        notes += ["", f"{role.capitalize()}: {result['source']}. Method: {result['method']}, assuming"]
        notes += _format_bullets(result["assumptions"])
        if role == "difference":
            comparison = "is better" if low > 0 else "is worse" if high < 0 else "may be better or worse"
            notes = ["", f"The policy {comparison} than the baseline, at this confidence level.", *notes]
    header = "{dataset}: {rows:,} rows in {episodes:,} episodes; horizon {horizon}, discount {discount:g}"
    return "\n".join([header.format(**summary), "", *_format_table(rows), *notes])


def format_interrupted_report(summary: Summary) -> str:
    return f"So far, Delta is {_format_bracket(summary['lower'], summary['upper'])}"


def format_complexity_report(summary: Summary) -> str:
    uniform = summary["uniform"]
    budget = f"{summary['budget']:,}"
    is_episodic = summary["access"] == "episodic"
    queries = "steps in complete episodes" if is_episodic else "queries"
    baseline = "The uniformly random policy" if is_episodic else "Uniform sampling"
    matching = (
        f"{baseline} would match the design at about {uniform['matching_budget']:,} queries, "
        "estimated from the worst responses found."
    )
    if uniform["least_budget"] > summary["budget"]:
        matching += f" It provably needs at least {uniform['least_budget']:,}."
    floor = (
        f"Theorem 1: any algorithm with {budget} {queries} and Gaussian noise of standard deviation "
        f"{summary['noise']:g} has an expected error in the optimal return of at least "
        f"{_format_lower_bound(summary['error_floor'])}, for some step-dependent reward of norm at most "
        f"{summary['radius']:g}. This is a worst case over those rewards, "
        "not the error on the environment's own."
    )
    return "\n".join(
        [
            "{mdp}: {states:,} states, {actions} actions, horizon {horizon}".format(**summary),
            f"Budget: {budget} {queries}, so eps = {summary['eps']:.4g}",
            f"Kernel: {summary['kernel']}",
            "",
            "Proved bounds (lower to upper)",
            f"  Delta, the best any sampling can do  {_format_bracket(summary['lower'], summary['upper'])}",
            f"  Response under the design below      {_format_bracket(summary['found'], summary['upper'])}",
            f"  Response under uniform sampling      {_format_bracket(uniform['lower'], uniform['upper'])}",
            "",
            textwrap.fill(matching, _LINE_WIDTH),
            "",
            "Pairs most worth sampling",
            *_format_top_pairs(summary),
            "",
            textwrap.fill(floor, _LINE_WIDTH),
        ]
    )


def _get_score_template(summary: Summary, missing_score_note: str) -> str:
    if summary["score"] is None:
        return f"Not scored: {missing_score_note}"
    error = "" if summary["score_error"] is None else " (standard error {score_error:.2g})"
    return "Mean return over {episodes} episodes of {env}: {score:.5g}" + error


def format_learn_report(summary: Summary) -> str:
    data = "{transitions:,} logged transitions" if summary["transitions"] else "{queries:,} queries"
    templates = ["{source}: horizon {horizon}, learned from " + data + " in {seconds:.0f} s"]
    if summary["rank"]:
        templates.append("Fitted with {rank:,} centres")
    if summary["value"] is not None:
        templates.append("Fitted estimate of the best return: {value:.5g}")
    templates.append(_get_score_template(summary, "name the environment with --env, and omit --episodes 0"))
    return "\n".join([*templates, "Saved {policy}; open it with pk.load"]).format(**summary)


def format_online_report(summary: Summary) -> str:
    templates = [
        "{source}: horizon {horizon}, {steps:,} steps in {seconds:.0f} s; the log has {transitions:,} rows",
        "Estimated worst response: {response:.3g}",
    ]
    if summary["value"] is not None:
        templates.append("Return in the fitted model: {value:.5g}")
    cause = "stopped early by {interruption}" if summary["interruption"] else "--episodes is 0"
    templates.append(_get_score_template(summary, cause))
    if summary["policy"]:
        templates.append("Saved {policy}; open it with pk.load")
    return "\n".join([*templates, "Continue with --resume {run}"]).format(**summary)


def _format_claim_status(claim: Summary) -> str:
    return ("yes" if claim["held"] else "no") + (" (an erratum)" if claim["erratum"] else "")


def format_claims_table(summary: Summary) -> str:
    """Return the claims as a Markdown table."""
    rows = [("Source", "Claim", "Measured", "Held", "Figure"), ("---",) * 5]
    for claim in summary["claims"]:
        link = "[{figure}]({figure})".format(**claim) if claim["figure"] else ""
        rows.append(
            (claim["source"], claim["statement"], claim["measured"], _format_claim_status(claim), link)
        )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def format_reproduce_report(summary: Summary) -> str:
    claims = summary["claims"]
    entries = [
        "{source}: {statement}\n  {measured}\n  Held: ".format(**claim) + _format_claim_status(claim)
        for claim in claims
    ]
    total = f"{len(claims) - summary['surprises']} of {len(claims)} claims came out as expected"
    return "\n".join([*entries, "", total])
