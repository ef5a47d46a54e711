"""Entry point of the `pkjax` command: parser, compilation cache and exit status."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import jax
import platformdirs

from pkjax._src.cli.evaluate_command import add_evaluate_arguments
from pkjax._src.cli.learn_command import add_learn_arguments
from pkjax._src.cli.subcommands import (
    add_complexity_arguments,
    add_coverage_arguments,
    add_reproduce_arguments,
)
from pkjax._src.core.interrupts import INTERRUPTED_MESSAGE, INTERRUPTED_STATUS, enable_keyboard_interrupt
from pkjax._src.response.response import ConvergenceError

_MAX_CACHE_BYTES = 2**29


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see {self.prog} --help")


def _enable_compilation_cache() -> None:
    """Enable JAX's persistent cache, unless the user configured it. Compilation is half of a short run."""
    settings = {
        "jax_compilation_cache_dir": platformdirs.user_cache_dir("pkjax", appauthor=False),
        "jax_compilation_cache_max_size": _MAX_CACHE_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0.05,
    }
    if not any(name.upper() in os.environ for name in settings):
        for name, value in settings.items():
            jax.config.update(name, value)
    # An unusable cache affects only the speed.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def run_program() -> int:
    """Run the console script. Unlike `main`, it changes JAX's settings and the handling of Ctrl-C."""
    _enable_compilation_cache()
    enable_keyboard_interrupt()
    return main()


def _create_parser() -> _ArgumentParser:
    parser = _ArgumentParser(
        prog="pkjax", description="Perturbational complexity of MDPs, with proved bounds."
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    add_complexity_arguments(
        commands.add_parser("complexity", help="bound an MDP's complexity and compute its design")
    )
    add_coverage_arguments(commands.add_parser("coverage", help="find the policy that a log covers worst"))
    add_evaluate_arguments(commands.add_parser("evaluate", help="estimate or compare returns from a log"))
    add_learn_arguments(commands.add_parser("learn", help="learn a policy from an environment or a log"))
    add_reproduce_arguments(commands.add_parser("reproduce", help="test and plot the paper's statements"))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return its exit status. Invalid input prints one line and returns 2."""
    try:
        options = _create_parser().parse_args(arguments)
        return options.run(options) or 0
    except (ValueError, TypeError, OSError, MemoryError, ModuleNotFoundError, ConvergenceError) as error:
        print("pkjax: error:", *str(error).split(), file=sys.stderr)
        return 2
    except ArithmeticError as error:
        print(f"pkjax: error: {error!r}; rescale any extreme option or input value", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(INTERRUPTED_MESSAGE, file=sys.stderr)
        return INTERRUPTED_STATUS
