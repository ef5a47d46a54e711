"""The command exits with status 2 for extreme options and NaN results."""

import numpy as np
import pytest

from pkjax._src.cli import subcommands
from pkjax._src.cli.main import main

pytestmark = pytest.mark.no_xla_optimizations


@pytest.fixture
def arguments(tmp_path):
    np.savez(tmp_path / "mdp.npz", transitions=np.ones((1, 2, 1)), initial=[1], horizon=1)
    return ["complexity", str(tmp_path / "mdp.npz"), "--json"]


@pytest.mark.parametrize(
    "option", ["--lengthscale=1e-200", "--noise=1e200", "--noise=1e-200", "--radius=1e200"]
)
def test_command_refuses_extreme_options(option, arguments, capsys):
    assert main([*arguments, option]) == 2
    captured = capsys.readouterr()
    assert captured.out == "" and option.split("=")[0].strip("-") in captured.err


def test_command_never_prints_nan(arguments, monkeypatch, capsys):
    monkeypatch.setattr(
        subcommands, "_compute_complexity_summary", lambda *_: (None, {"uniform": {"lower": np.nan}})
    )
    assert main(arguments) == 2
    captured = capsys.readouterr()
    assert captured.out == "" and "uniform.lower is NaN" in captured.err
