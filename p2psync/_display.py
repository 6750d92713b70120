"""Progress on standard error: a bar on a terminal, a line every few seconds anywhere else."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from p2psync._report import Progress
from p2psync._text import format_bytes, printable

if TYPE_CHECKING:
    from p2psync._bar import Bar

# Often enough to show that a transfer lives, and seldom enough that an hour of it stays readable.
LOG_INTERVAL_S = 3
# More names than this would push the figures off an 80-column line.
MAX_NAMED_PEERS = 2


@contextlib.contextmanager
def show_progress() -> Iterator[Callable[[Progress], None]]:
    """Yield a callback that shows each `Progress` given to it. Any thread may call it, at any rate."""
    with contextlib.closing(_new_display()) as display:
        yield display.update


def _new_display() -> Bar | _Log:
    if sys.stderr is not None and sys.stderr.isatty():
        from p2psync._bar import new_bar  # rich is a tenth of a command's start

        return new_bar(describe) or _Log()
    return _Log()


def describe(progress: Progress) -> str:
    """One line with all that is known so far."""
    phase = printable(progress.phase)
    if not progress.total_bytes:
        return phase
    amount = f"{format_bytes(progress.done_bytes)} of {format_bytes(progress.total_bytes)}"
    facts = [f"{amount} ({100 * progress.done_bytes // progress.total_bytes}%)"]
    if progress.peers:
        facts.append(f"{format_bytes(progress.rate)}/s")
    if progress.eta is not None and progress.done_bytes < progress.total_bytes:
        facts.append(f"ETA {_clock(progress.eta)}")
    if len(progress.peers) > MAX_NAMED_PEERS:
        facts.append(f"from {len(progress.peers)} peers")
    elif progress.peers:
        facts.append("from " + " and ".join(map(printable, progress.peers)))
    return f"{phase}: {', '.join(facts)}"


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


class _Log:
    """Prints the first update, the first with a size, the last, and one in every `LOG_INTERVAL_S`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._due = -math.inf
        self._sized = False
        self._latest = self._printed = ""

    def update(self, progress: Progress) -> None:
        with self._lock:
            self._latest = describe(progress)
            if (now := time.monotonic()) >= self._due or (progress.total_bytes and not self._sized):
                self._sized |= progress.total_bytes > 0
                self._due = now + LOG_INTERVAL_S
                self._flush()

    def close(self) -> None:
        with self._lock:
            if self._latest != self._printed:
                self._flush()

    def _flush(self) -> None:
        self._printed = self._latest
        if sys.stderr is not None:
            with contextlib.suppress(OSError):  # a log that nobody reads must not fail the transfer
                sys.stderr.write(f"p2psync: {self._latest}\n")
                sys.stderr.flush()
