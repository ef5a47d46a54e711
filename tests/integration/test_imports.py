"""Side effects of importing pkjax."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.default_xla_settings


def test_import_preserves_jax_config_and_loads_no_extras():
    program = """
import sys, jax
before = dict(jax.config.values)
import pkjax
assert all(jax.config.values[name] == value for name, value in before.items())
extras = {"gymnasium", "matplotlib", "cvxpy", "pandas", "flax.nnx", "h5py", "minari", "gymnax"}
assert not extras & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
