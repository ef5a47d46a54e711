"""`pkjax learn --online`."""

import json
from pathlib import Path

import gymnasium
import pytest
from numpy.testing import assert_array_equal
from support.environments import FaultInjector

import pkjax as pk
from pkjax._src.cli import learn_command
from pkjax._src.cli.main import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def skip_plot(monkeypatch):
    monkeypatch.setattr(learn_command, "learning_curve", lambda run, ax: None)


def run_command(capsys, arguments, status=0):
    assert main(["learn", "--online", "--json", *arguments.split()]) == status
    return json.loads(capsys.readouterr().out)


def test_learn_online_saves_policy_log_and_plot(capsys):
    summary = run_command(capsys, "CliffWalking-v1 --steps 1000 --horizon 30 --episodes 2")
    directory = Path("CliffWalking-v1-policy")
    assert (summary["score"], round(summary["value"]), summary["steps"]) == (-13, -13, 1000)
    assert pk.envs.finite("CliffWalking-v1", 30).value(pk.load(summary["policy"])) == -13
    assert json.loads((directory / "summary.json").read_text()) == summary
    assert (directory / "learning.png").read_bytes().startswith(b"\x89PNG")
    assert_array_equal(
        pk.data.transitions(directory / "log.npz").points, pk.load(summary["run"]).transitions.points
    )


@pytest.mark.parametrize("file", ["run.pkjax", "log.npz"])
def test_learn_online_resumes_in_same_directory(file, capsys, skip_plot):
    arguments = "FrozenLake-v1 --steps 30 --episodes 0 --out out"
    run_command(capsys, arguments)
    earlier_points = pk.load("out/run.pkjax").transitions.points
    summary = run_command(capsys, f"{arguments} --resume out/{file}")
    assert (summary["steps"], summary["transitions"], summary["score"]) == (30, 60, None)
    assert_array_equal(pk.load("out/run.pkjax").transitions.points[:30], earlier_points)


@pytest.mark.parametrize("error, status", [(KeyboardInterrupt(), 130), (RuntimeError("{sensor} failure"), 1)])
def test_learn_online_saves_rows_after_interruption(error, status, capsys, monkeypatch, skip_plot):
    env = FaultInjector(gymnasium.make("FrozenLake-v1"), error, 25)
    monkeypatch.setattr(gymnasium, "make", lambda name: env)
    assert main(["learn", "FrozenLake-v1", "--online", "--steps", "50", "--out", "out"]) == status
    assert f"stopped early by {type(error).__name__}" in capsys.readouterr().out and env.call_count == 26
    assert len(pk.load("out/run.pkjax").transitions) == len(pk.data.transitions("out/log.npz")) == 25
    assert pk.load("out/policy.pkjax").act(0, 0) in range(4)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("FrozenLake-v1 --online", "requires --steps"),
        ("FrozenLake-v1 --steps 5", "--steps requires --online"),
        ("FrozenLake-v1 --online --steps 5 --rank 3", "--rank does not apply"),
        ("FrozenLake-v1 --online --steps 1e9", "at most"),
        ("FrozenLake-v1 --online --steps 5 --resume missing.pkjax", "No such file"),
        ("CliffWalking-v1 --online --steps 5", "--horizon"),
        ("log.npz --online --steps 5", "not an environment"),
    ],
)
def test_learn_online_prints_one_line_error_and_writes_no_file(arguments, message, capsys):
    assert main(["learn", *arguments.split()]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not list(Path().iterdir())
