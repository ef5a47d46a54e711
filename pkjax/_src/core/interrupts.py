"""Ctrl-C handling for the `pkjax` command, installed before JAX is imported.

Python imports the package, and with it JAX, before it runs the command. A `KeyboardInterrupt` during the
import would print a traceback, or be discarded by an extension module, so the handler exits the process.
"""

import _thread
import os
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn

INTERRUPTED_MESSAGE = "pkjax: interrupted"
INTERRUPTED_STATUS = 130
_RETRY_SECONDS = 0.05


def _is_command() -> bool:
    if sys.argv[:1] == ["-m"]:
        # Until the module is found, only sys.orig_argv contains its name.
        return sys.orig_argv[-len(sys.argv)] in ("pkjax", "-mpkjax")
    return bool(sys.argv) and Path(sys.argv[0]).name in ("pkjax", "pkjax.exe")


def _exit_immediately(*_: object) -> NoReturn:
    print(INTERRUPTED_MESSAGE, file=sys.stderr, flush=True)
    os._exit(INTERRUPTED_STATUS)


def _retry_discarded_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Raise again an interrupt that Python discarded in a garbage collector callback, such as JAX's."""
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        threading.Timer(_RETRY_SECONDS, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(unraisable)


def enable_keyboard_interrupt() -> None:
    """After the imports, let Ctrl-C raise `KeyboardInterrupt`, so that temporary files are removed."""
    sys.unraisablehook = _retry_discarded_interrupt
    if signal.getsignal(signal.SIGINT) is _exit_immediately:
        signal.signal(signal.SIGINT, signal.default_int_handler)


# A background job inherits a handler that ignores the signal, and keeps it.
if _is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _exit_immediately)
