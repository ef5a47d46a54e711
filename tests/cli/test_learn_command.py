"""`pkjax learn`."""

import json

import numpy as np
import pytest
from support.environments import record_random_dataset

import pkjax as pk
from pkjax._src.cli.main import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path


def run_learn_command(capsys, *arguments):
    assert main(["learn", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_learn_scores_and_saves_policy_without_overwriting(capsys, working_directory):
    arguments = "CliffWalking-v1", "--horizon", "20", "--samples", "1000", "--episodes", "2"
    summary = run_learn_command(capsys, *arguments)
    assert (summary["score"], summary["queries"], round(summary["value"])) == (-13, 1000, -13)
    assert pk.envs.finite("CliffWalking-v1", 20).value(pk.load(summary["policy"])) == -13
    assert json.loads((working_directory / "CliffWalking-v1-policy" / "summary.json").read_text()) == summary

    assert main(["learn", *arguments]) == 0
    captured = capsys.readouterr()
    assert "2 episodes of CliffWalking-v1: -13" in captured.out and "fitting 1,000 points" in captured.err
    assert (working_directory / "CliffWalking-v1-policy-2" / "policy.pkjax").exists()


@pytest.mark.long
def test_learn_scores_continuous_actions_in_gymnasium(capsys):
    summary = run_learn_command(
        capsys, "Pendulum-v1", "--samples", "3000", "--episodes", "20", "--out", "a/b"
    )
    assert summary["score"] > -250
    assert pk.envs.score(pk.load("a/b/policy.pkjax"), "Pendulum-v1", episodes=20).mean() == summary["score"]


@pytest.mark.filterwarnings("ignore:.*is set to None")
def test_learn_improves_on_random_policy_log(capsys):
    columns = record_random_dataset("CartPole-v1", "random-v0", 40, 100)[1]
    summary = run_learn_command(capsys, "random-v0", "--episodes", "5")
    assert summary["score"] > 3 * summary["transitions"] / 40 and summary["horizon"] == 100

    np.savez("log.npz", **columns)
    npz_summary = run_learn_command(
        capsys, "log.npz", "--env", "CartPole-v1", "--horizon", "100", "--episodes", "5"
    )
    assert (npz_summary["score"], npz_summary["value"]) == (summary["score"], summary["value"])
    assert run_learn_command(capsys, "log.npz", "--horizon", "100")["score"] is None
    assert main(["learn", "log.npz", "--env", "MountainCar-v0"]) == 2
    assert "has 2 feature(s), but the log has 4" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("CartPol-v1", "Did you mean"),
        ("CliffWalking-v1", "--horizon"),
        ("missing.npz", "No such file"),
        ("some/thing-v0", "minari download"),
        ("CartPole-v1 --env CartPole-v1", "--env is for scoring a log"),
        ("CartPole-v1 --discount 2", "discount must be"),
    ],
)
def test_learn_prints_one_line_error_and_writes_no_file(arguments, message, capsys, working_directory):
    assert main(["learn", *arguments.split()]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not [path for path in working_directory.iterdir() if path.name != "datasets"]
