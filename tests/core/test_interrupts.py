"""Handling of SIGINT during imports and garbage collection."""

import os
import subprocess
import sys

import pytest

import pkjax as pk

pytestmark = pytest.mark.no_xla_optimizations


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
@pytest.mark.parametrize("launcher", ["module", "script", "library"])
def test_interrupt_during_imports_exits_quietly_only_in_the_command(launcher, tmp_path):
    """A stub `jax` module interrupts its own process while it is imported."""
    (tmp_path / "jax.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    # A background job starts with SIGINT ignored.
    (tmp_path / "sitecustomize.py").write_text(
        "import signal as s\ns.signal(s.SIGINT, s.default_int_handler)\n"
    )
    (tmp_path / "bin").mkdir()
    (script := tmp_path / "bin" / "pkjax").write_text("from pkjax._src.cli.main import run_program\n")
    commands = {"module": ["-m", "pkjax", "learn"], "script": [script], "library": ["-c", "import pkjax"]}
    process = subprocess.run(
        [sys.executable, *commands[launcher]],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.path.dirname(pk.__path__[0])])},
        capture_output=True,
        text=True,
    )
    if launcher == "library":
        assert "KeyboardInterrupt" in process.stderr
    else:
        assert (process.returncode, process.stderr) == (130, "pkjax: interrupted\n")


def test_interrupt_in_a_garbage_collector_callback_is_raised_again():
    program = """
import gc, runpy, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_path(sys.argv[1])["enable_keyboard_interrupt"]()
gc.callbacks.append(lambda phase, _: phase == "start" and signal.raise_signal(signal.SIGINT))
gc.collect()
gc.callbacks.clear()
for _ in range(1000):
    time.sleep(0.01)
"""
    path = os.path.join(pk.__path__[0], "_src", "core", "interrupts.py")
    process = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert process.returncode and "Exception ignored" not in process.stderr
