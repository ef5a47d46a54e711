"""`pkjax complexity`."""

import json
import re
import subprocess
import sys

import matplotlib.image
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pkjax as pk
from pkjax._src.cli.main import main

# Only one of the four states is reachable, so the design is its three actions: Delta = eps sqrt(3).
BANDIT = {"transitions": np.broadcast_to(np.eye(4)[0], (4, 3, 4)), "initial": np.eye(4)[0]}


@pytest.fixture
def bandit_path(tmp_path):
    np.savez(tmp_path / "my $mdp^$.npz", **BANDIT, horizon=2.0, notes="ignored")
    return str(tmp_path / "my $mdp^$.npz")


def test_complexity_command_matches_closed_form_and_saves_outputs(bandit_path, tmp_path, capsys):
    assert (
        main(["complexity", bandit_path, "--budget", "400", "--json", "--out", str(tmp_path / "new" / "out")])
        == 0
    )
    captured = capsys.readouterr()
    summary = json.loads(captured.out)
    output_directory = tmp_path / "new" / "out"
    assert captured.err == "" and summary == json.loads((output_directory / "summary.json").read_text())
    assert summary["lower"] <= 0.05 * 3**0.5 <= summary["upper"] <= 1.01 * summary["lower"]
    assert_allclose([summary["uniform"]["lower"], summary["uniform"]["upper"]], 0.05 * 12**0.5, rtol=1e-4)
    assert_allclose(summary["uniform"]["matching_budget"], 1600, rtol=1e-2)
    assert summary["error_floor"] == summary["lower"] / 12
    assert {(pair["state"], pair["action"]) for pair in summary["top"][:3]} == {(0, 0), (0, 1), (0, 2)}
    assert sorted(file.name for file in output_directory.iterdir()) == [
        "design.npz",
        "design.png",
        "summary.json",
    ]
    assert_allclose(np.load(output_directory / "design.npz")["table"][0], 1 / 3, atol=5e-3)
    assert matplotlib.image.imread(output_directory / "design.png").std() > 0


def test_complexity_command_scales_by_noise_and_radius(bandit_path, capsys):
    assert (
        main(["complexity", bandit_path, "--budget", "400", "--noise", "2", "--radius", "8", "--json"]) == 0
    )
    summary = json.loads(capsys.readouterr().out)
    assert_allclose(summary["error_floor"], 8 * 0.0125 * 3**0.5 / 12, rtol=1e-2)
    assert_allclose(summary["uniform"]["matching_budget"], 1600, rtol=1e-2)


def test_complexity_command_with_episodic_access_saves_design_policy(bandit_path, tmp_path, capsys):
    arguments = ["complexity", bandit_path, "--budget", "399", "--access", "episodic"]
    assert main([*arguments, "--out", str(tmp_path)]) == 0
    assert "399 steps in complete episodes, so eps = 0.05\n" in capsys.readouterr().out
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["access"] == "episodic" and summary["uniform"]["matching_budget"] == 399
    assert summary["lower"] <= 0.05 * 3**0.5 <= summary["upper"] <= 1.01 * summary["lower"]
    assert_allclose(pk.load(tmp_path / "design_policy.pkjax").table[:, 0].mean(0), 1 / 3, atol=5e-3)


# Taxi takes minutes with the default rounds; the benchmarks run it in full.
@pytest.mark.parametrize(
    "arguments",
    [
        "FrozenLake8x8-v1 --horizon 30 --budget 1000",
        "CliffWalking-v1 --horizon 15",
        "Taxi-v4 --horizon 2 --budget 1 --rounds 2",
    ],
)
@pytest.mark.long
def test_complexity_command_prints_report_in_subprocess(arguments):
    command = [sys.executable, "-m", "pkjax", "complexity", *arguments.split()]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    delta, design, uniform = (
        tuple(map(float, pair)) for pair in re.findall(r"([\d.]+) to ([\d.]+)", process.stdout)
    )
    assert 0 < delta[0] <= design[0] <= design[1] == delta[1] <= min(1.4 * delta[0], uniform[1])
    assert "designing" in process.stderr
    text = " ".join(process.stdout.split())
    for phrase in (
        "Laplace(lengthscale=",
        "would match the design at about",
        "most worth sampling",
        "not the error on the environment's own",
    ):
        assert phrase in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("Nope-v0 --horizon 3", "'Nope-v0' is not an environment"),
        ("Taxi-v3 --horizon 3", "Taxi-v4"),
        ("FrozenLake-v1", "--horizon is required"),
        ("FrozenLake-v1 --horizon 2.5", "--horizon: must be an integer"),
        ("FrozenLake-v1 --horizon 3 --budget 0", "--budget: must be a positive"),
        ("FrozenLake-v1 --horizon 3 --lengthscale 1 2 3", "lengthscale has 3 entries"),
        ("FrozenLake-v1 --horizon 3 --out text.npz", "--out text.npz can't be written"),
        ("missing.npz", "No such file"),
        ("text.npz", "not a readable .npz"),
        ("truncated.npz", "not a readable .npz"),
        ("pickled.npz", "not a readable .npz"),
        ("partial.npz", "no array named initial"),
        ("misspelt.npz", "rename it 'features'"),
        ("no_horizon.npz", "horizon is missing"),
        ("unnormalized.npz --horizon 2", "transitions[0, 0] must be probabilities"),
    ],
)
def test_complexity_command_prints_one_line_error(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("no_horizon.npz", **BANDIT)
    np.savez("partial.npz", transitions=BANDIT["transitions"])
    np.savez("misspelt.npz", **BANDIT, feature=np.arange(4))
    np.savez("pickled.npz", **BANDIT, rewards=np.array([{}]))
    np.savez("unnormalized.npz", transitions=BANDIT["transitions"] / 2, initial=BANDIT["initial"])
    (tmp_path / "text.npz").write_text("hello")
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "no_horizon.npz").read_bytes()[:200])
    assert main(["complexity", *arguments.split()]) == 2
    captured = capsys.readouterr()
    assert captured.out == "" and captured.err.count("\n") == 1 and message in captured.err
