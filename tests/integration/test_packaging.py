"""Installation from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import venv

import pytest
from support import ROOT


@pytest.mark.long
@pytest.mark.no_xla_optimizations
def test_package_installs_outside_the_checkout(tmp_path):
    """Install from a wheel with no extras, and then from a git URL with the extra `envs`."""
    source_directory, bin_directory = tmp_path / "source", tmp_path / "venv" / "bin"
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "JAX_"))
    }
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")

    def run_command(*command, check=True):
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert not (check and process.returncode), process.stderr
        return process

    shutil.copytree(ROOT / "pkjax", source_directory / "pkjax", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source_directory)
    for command in "init", "add .", "-c user.name=test -c user.email= commit -m source":
        run_command("git", "-C", source_directory, *command.split())
    venv.create(bin_directory.parent, with_pip=True)
    run_command(bin_directory / "pip", "wheel", "--no-deps", source_directory)
    run_command(bin_directory / "pip", "install", "--no-compile", *tmp_path.glob("*.whl"))
    assert list(bin_directory.parent.glob("lib/*/site-packages/pkjax/py.typed"))

    run_command(
        bin_directory / "python",
        "-c",
        "import numpy; numpy.savez('arms', transitions=[[[1]] * 4], initial=[1])",
    )
    bandit_process = run_command(
        bin_directory / "pkjax", *["complexity", "arms.npz", "--horizon", "1", "--budget", "100", "--json"]
    )
    assert json.loads(bandit_process.stdout)["upper"] == pytest.approx(0.2, rel=1e-2)
    assert list((tmp_path / "cache" / "pkjax").iterdir())
    frozen_lake_command = (
        bin_directory / "pkjax",
        *["complexity", "FrozenLake-v1", "--horizon", "2", "--json"],
    )
    assert 'pip install ".[envs]"' in run_command(*frozen_lake_command, check=False).stderr

    run_command(bin_directory / "pip", "uninstall", "--yes", "pkjax")
    run_command(
        bin_directory / "pip",
        "install",
        "--no-compile",
        f"pkjax[envs] @ git+file://localhost{source_directory}",
    )
    result = json.loads(run_command(*frozen_lake_command).stdout)
    assert 0 < result["lower"] <= result["upper"] <= 1.005 * result["lower"]
