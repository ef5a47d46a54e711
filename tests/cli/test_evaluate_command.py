"""`pkjax evaluate` on logs whose returns have a closed form."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pkjax as pk
from pkjax._src.cli import evaluate_command
from pkjax._src.cli.main import main

pytestmark = pytest.mark.no_xla_optimizations
COLUMNS = {"observations": "ward", "actions": "drug", "rewards": "gain", "episodes": "id", "steps": "day"}
OPTIONS = [text for role, label in COLUMNS.items() for text in (f"--{role}", label)]
# Each episode visits the ward "NA" and then "007". The identifiers "7" and "07" are different episodes.
FRAME = pd.DataFrame(
    {
        "id": np.repeat([f"{'0' * (index % 2)}{index // 2}" for index in range(40)], 2),
        "day": [0, 1] * 40,
        "ward": ["NA", "007"] * 40,
        "drug": ["=1+1", "=1+1", "wait", "wait"] * 20,
        "gain": [0.5, 4.0, 1.0, 2.0] * 20,
    }
)
BEST_TABLE = pd.DataFrame({"wait": [0, 1, 1], "ward": ["007", "NA", "unlogged"], "=1+1": [1, 0, 0]})


@pytest.fixture(autouse=True)
def write_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("log.csv", index=False)


@pytest.fixture
def run_json(capsys):
    def reject_constant(text):
        raise AssertionError(f"{text} is not valid JSON")

    def run_command(*arguments):
        assert main(["evaluate", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=reject_constant)

    return run_command


@pytest.fixture
def get_error(capsys):
    def run_command(*arguments):
        assert main(["evaluate", *arguments]) == 2
        captured = capsys.readouterr()
        assert captured.out == ""
        return captured.err

    return run_command


def test_evaluate_command_compares_policies_and_saves_results(run_json, capsys):
    BEST_TABLE.to_csv("best.csv", index=False)
    arguments = ["log.csv", *OPTIONS, "--policy", "best.csv", "--baseline-action", "wait", "--discount=0.5"]
    summary = run_json(*arguments, "--out", "results")
    assert (summary["rows"], summary["episodes"], summary["horizon"]) == (80, 40, 2)
    assert_allclose([summary[role]["value"] for role in ("policy", "baseline", "difference")], [3, 2, 1])
    assert json.loads(Path("results/summary.json").read_text()) == summary
    assert pk.load("results/estimates.pkjax")["difference"].low == summary["difference"]["low"] > 0
    assert main(["evaluate", *arguments]) == 0
    assert "The policy is better than the baseline" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("format_options", "options"),
    [
        ({"encoding": "utf-8-sig", "lineterminator": "\r\n", "quoting": 1}, []),
        ({"sep": "\t"}, []),
        ({"sep": ";", "decimal": ","}, ["--decimal", ","]),
        ({"encoding": "utf-16"}, ["--encoding", "utf-16"]),
    ],
)
def test_evaluate_command_reads_csv_dialects(format_options, options, run_json):
    FRAME.sample(frac=1, random_state=0).to_csv("log.csv", index=False, **format_options)
    assert_allclose(run_json("log.csv", *OPTIONS, *options, "--action", "=1+1")["policy"]["value"], 4.5)


def test_evaluate_command_reads_parquet_log_and_policy(run_json):
    FRAME.set_index(["id", "day"]).to_parquet("log.parquet")
    BEST_TABLE.set_index("ward").to_parquet("best.parquet")
    assert_allclose(run_json("log.parquet", *OPTIONS, "--policy", "best.parquet")["policy"]["value"], 5)


def test_evaluate_command_matches_saved_policy_by_name(run_json, get_error):
    dtypes = {"ward": pd.CategoricalDtype(["NA", "007"]), "drug": pd.CategoricalDtype(["wait", "=1+1"])}
    pk.save("best.pkjax", pk.fitted_q(pk.data.transitions(FRAME.astype(dtypes), columns=COLUMNS), horizon=2))
    assert_allclose(run_json("log.csv", *OPTIONS, "--policy", "best.pkjax")["policy"]["value"], 5)
    assert "pass --horizon" in get_error("log.csv", *OPTIONS, "--policy", "best.pkjax", "--horizon=3")


def test_evaluate_command_matches_numeric_states_by_value(run_json):
    FRAME.assign(ward=[30, 10] * 40, drug=[1, 1, 0, 0] * 20).to_csv("log.csv", index=False)
    Path("best.csv").write_text("1,0,ward\n0,1,30\n1,0,10\n")
    assert_allclose(run_json("log.csv", *OPTIONS, "--policy", "best.csv")["policy"]["value"], 5)


@pytest.mark.parametrize("name", ["best.npy", "best.csv"])
def test_evaluate_command_reads_arrays_with_table_by_state_index(name, run_json):
    steps = FRAME["day"].to_numpy()
    np.savez("log", observations=steps, actions=[1, 1, 0, 0] * 20, rewards=FRAME["gain"], terminals=steps)
    np.save("best", np.eye(2))
    Path("best.csv").write_text("0,1\n1,0\n0,1\n")
    assert_allclose(run_json("log.npz", "--policy", name)["policy"]["value"], 5)


def test_evaluate_command_allows_declared_unlogged_action_any_outcome(run_json):
    names = ["--action-names", "wait", "=1+1", "refer"]
    result = run_json("log.csv", *OPTIONS, *names, "--action=refer", "--outcome-range", "-1", "5")["policy"]
    assert result["low"] <= -1 and result["high"] == 10 and result["unsupported_mass"] > 0.99


def test_evaluate_command_writes_infinite_limits_as_null(run_json, capsys):
    FRAME.assign(gain=0).to_csv("log.csv", index=False)
    result = run_json("log.csv", *OPTIONS, "--action=wait")["policy"]
    assert (result["value"], result["low"], result["high"]) == (0, None, None)
    assert main(["evaluate", "log.csv", *OPTIONS, "--action=wait"]) == 0
    assert "-inf to inf" in capsys.readouterr().out


def test_evaluate_command_refuses_nan(monkeypatch, get_error):
    def evaluate(*arguments, **options):
        return pk.evaluate(*arguments, **options)._replace(value=np.nan)

    monkeypatch.setattr(evaluate_command, "evaluate", evaluate)
    assert "policy.value is NaN" in get_error("log.csv", *OPTIONS, "--action=wait", "--out=results")
    assert not list(Path("results").iterdir())


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"ward": ["1.5", "NA"] * 40}, "holds 'NA' in row 1"),
        ({"ward": ["1,5", "2,5"] * 40}, "--decimal"),
        ({"ward": ["icu", "ICU"] * 40}, "has the labels ['icu', 'ICU']"),
        ({"gain": ["1", ""] * 40}, "column 'gain' is missing 40"),
        ({"drug": ["Wait", "go"] * 40}, "the log's actions are ['Wait', 'go']"),
    ],
)
def test_evaluate_command_names_invalid_cell(columns, expected, get_error):
    FRAME.assign(**columns).to_csv("log.csv", index=False)
    assert expected in get_error("log.csv", *OPTIONS, "--action=wait")


def test_evaluate_command_names_missing_column_option_and_extra(get_error, monkeypatch):
    assert "did you mean 'gain'" in get_error("log.csv", "--rewards=gains", "--action=wait")
    assert "pass --observations, --actions" in get_error("log.csv", "--rewards=gain", "--action=wait")
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert ".[tables]" in get_error("log.csv", *OPTIONS, "--action=wait")


def test_evaluate_command_never_unpickles_policy(get_error):
    class CreateFile:
        def __reduce__(self):
            return open, ("created", "w")

    np.save("policy", np.array([CreateFile()]))
    assert "not a readable .npy" in get_error("log.csv", *OPTIONS, "--policy=policy.npy")
    assert not Path("created").exists()
