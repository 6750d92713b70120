"""How a command talks to its user, and how it is stopped."""

from __future__ import annotations

import contextlib
import errno
import logging
import re
import resource
import signal
import sys
from collections.abc import Iterator
from types import FrameType

from p2psync._text import printable

# A ticket typed in the wrong place would otherwise be echoed as a bad path or address.
_TICKET = re.compile(r"p2ps1[\w-]{20,}", re.IGNORECASE)


class UsageError(Exception):
    """The command line asks for something that cannot be done."""


class Interrupted(SystemExit):
    """Ctrl-C or SIGTERM. Not a `KeyboardInterrupt`, which typer would swallow with the notes on it."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)  # as a shell reports a process that the signal killed


def interrupt_on_signals() -> None:
    def interrupt(number: int, _: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one does not wait for the clean-up
        raise Interrupted(number)

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)


def allow_open_files() -> None:
    """Every file of a checkpoint is held open, and the usual limit of 1,024 is only a default."""
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextlib.contextmanager
def checking_options() -> Iterator[None]:
    """Around a library call that is given the user's options, and that refuses bad ones."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None


def tell(message: str) -> None:
    """Say something on standard error. Standard output is for results."""
    with contextlib.suppress(OSError):
        # In one write, since the ranks of a job share a terminal.
        print(f"p2psync: {_TICKET.sub('<ticket>', message)}\n", end="", file=sys.stderr, flush=True)


def tell_warnings() -> None:
    """Show the library's warnings as one message each, so that a saved log still gives up its ticket."""

    class Teller(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            tell("warning: " + " ".join(self.format(record).removeprefix("p2psync ").split()))

    logging.getLogger("p2psync").addHandler(Teller(logging.WARNING))


def report_failure(error: BaseException) -> None:
    tell(describe_failure(error))


def describe_failure(error: BaseException) -> str:
    return _TICKET.sub("<ticket>", " ".join([_describe(error), *getattr(error, "__notes__", [])]))


def _describe(error: BaseException) -> str:
    if isinstance(error, Interrupted):
        return "Interrupted."
    if isinstance(error, MemoryError):
        return "error: out of memory. Free some, or use a machine with more."
    if isinstance(error, OSError) and error.strerror:
        where = f"{printable(error.filename)}: " if error.filename else ""
        remedy = " Free some space, or use another disk." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        return f"error: {where}{error.strerror.rstrip('.')}.{remedy}"
    return f"error: {error}"
