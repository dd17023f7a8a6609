"""Makes Ctrl-C quiet in the `hopper-gemm` command, and leaves it alone in any other program.

The package, and so torch, is imported before the command's `main` can run. So the package imports
this module first.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

STATUS = 128 + signal.SIGINT


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """Here Ctrl-C raises KeyboardInterrupt, so that work is saved. A second one exits at once."""
    if signal.getsignal(signal.SIGINT) is not _exit:
        yield
        return

    def interrupt(*_: object) -> NoReturn:
        signal.signal(signal.SIGINT, _exit)
        sys.unraisablehook = _exit  # in a finaliser, Python would print it and carry on
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, _exit) is not interrupt:
            raise KeyboardInterrupt  # even if a library has turned it into another error


def _exit(*_: object) -> NoReturn:
    os._exit(STATUS)


def _is_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module, whose name precedes the arguments
        return sys.orig_argv[-len(sys.argv) :][0] in ("hopper_gemm", "-mhopper_gemm")
    return os.path.basename(program) == "hopper-gemm"


# A shell has its background jobs ignore Ctrl-C, and they go on doing so.
if _is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _exit)
