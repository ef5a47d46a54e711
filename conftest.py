"""XLA options and fixtures for the tests and the doctests."""

import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src import compiler
from matplotlib import pyplot

import pkjax as pk

pytest.register_assert_rewrite("support")

# Each executable keeps up to a few hundred memory mappings, and Linux allows a process 65,530.
MAX_MAPPING_COUNT = 25_000
MAPPINGS_PATH = Path("/proc/self/maps")

FAST_OPTIONS = {"xla_backend_optimization_level": 1, "xla_cpu_parallel_codegen_split_count": 1}
# XLA's older code generator, since removed, compiles in half the time.
if jax.__version__.startswith("0.10."):
    FAST_OPTIONS["xla_cpu_use_fusion_emitters"] = False
OPTIONS_BY_MARKER = {
    "default_xla_settings": {},
    "no_xla_optimizations": FAST_OPTIONS
    | {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True},
}
USER_XLA_FLAGS = os.environ.get("XLA_FLAGS", "")
active_options = {}


def get_xla_options(item):
    """Return the options of the closest marker. Without a marker, only `long` tests are optimized."""
    names = [marker.name for marker in item.iter_markers() if marker.name in OPTIONS_BY_MARKER]
    if not item.get_closest_marker("long"):
        names.append("no_xla_optimizations")
    return OPTIONS_BY_MARKER[names[0]] if names else FAST_OPTIONS


def pytest_configure(config):
    """Set the environment variables that the xdist workers and their subprocesses inherit."""
    # OpenBLAS's idle threads busy-wait, which takes CPU time from the other workers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if hasattr(config, "cache"):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.cache.mkdir("jax")))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # Tracing allocates millions of long-lived objects, which the default thresholds traverse too often.
    gc.set_threshold(50_000, 20, 20)


def pytest_collection_modifyitems(items):
    """Run the tests with default XLA settings consecutively, so that they share their executables."""
    items.sort(key=lambda item: bool(get_xla_options(item)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Select the XLA options of this process and its subprocesses, before any fixture compiles."""
    options = get_xla_options(item)
    # JAX's in-memory caches ignore the options, and default settings must not reuse other executables.
    is_cache_stale = active_options and not options
    if is_cache_stale or (
        MAPPINGS_PATH.exists() and MAPPINGS_PATH.read_bytes().count(b"\n") > MAX_MAPPING_COUNT
    ):
        jax.clear_caches()
        gc.collect()
    active_options.clear()
    active_options.update(options)
    flags = [f"--{name}={str(value).lower()}" for name, value in options.items()]
    os.environ["XLA_FLAGS"] = " ".join([USER_XLA_FLAGS, *flags]).strip()


def pytest_collection_finish():
    """Apply `active_options` to each compilation in this process."""
    # XLA reads XLA_FLAGS once, here, so that later values reach only subprocesses.
    jax.jit(abs)(0)
    get_options = compiler.get_compile_options

    def get_overridden_options(*args, **kwargs):
        options = get_options(*args, **kwargs)
        options.env_option_overrides = [*options.env_option_overrides, *active_options.items()]
        return options

    compiler.get_compile_options = get_overridden_options


@pytest.fixture(autouse=True)
def _set_up_examples(request, doctest_namespace):
    """Give each doctest `pk`, `jax`, `np` and a temporary working directory. Close figures after any test."""
    doctest_namespace.update(pk=pk, jax=jax, np=np)
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    yield
    pyplot.close("all")


@pytest.fixture(autouse=True, scope="session")
def _isolate_user_cache(tmp_path_factory):
    """Keep commands that the tests start from writing to the user's cache directory."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def key():
    return jax.random.key(0)
