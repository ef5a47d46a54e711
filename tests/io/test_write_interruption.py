"""Atomic writes in a process that is killed."""

import subprocess
import sys

import pytest

from pkjax._src.io import serialization

pytestmark = pytest.mark.no_xla_optimizations


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
def test_write_atomically_leaves_no_file_if_killed(tmp_path):
    script = (
        "import os, pathlib, runpy, sys\n"
        "with runpy.run_path(sys.argv[1])['_write_atomically'](pathlib.Path(sys.argv[2])) as file:\n"
        "    file.write(b'partial')\n"
        "    os._exit(9)"
    )
    arguments = [sys.executable, "-c", script, serialization.__file__, tmp_path / "fit"]
    assert subprocess.run(arguments, check=False).returncode == 9
    assert not list(tmp_path.iterdir())
