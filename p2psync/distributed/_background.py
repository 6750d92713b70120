"""A rank's threads, which are daemons so that a script can end with calls unfinished.

Python ends a daemon that asks for the GIL during shutdown. Inside torch's C++, as when completing a future or freeing a
tensor, that aborts the process, which fails the job. So the process waits at its exit until none of them is at work.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import time
from collections.abc import Callable, Iterator

import trio

# A future's callback may wait for a collective that never ends.
_EXIT_S, _POLL_S = 5.0, 0.002

_at_work: set[object] = set()


@contextlib.contextmanager
def at_work() -> Iterator[None]:
    _at_work.add(token := object())
    try:
        yield
    finally:
        _at_work.discard(token)


def start(work: Callable[[], object]) -> bool:
    """Returns whether there was a thread for it."""
    held = [work]  # so that what it holds is freed while it counts as work
    _at_work.add(token := object())
    try:
        trio.lowlevel.start_thread_soon(lambda: held.pop()(), lambda _: _at_work.discard(token), "p2psync collective")
    except RuntimeError:
        _at_work.discard(token)
        return False
    return True


def _wait_for_rest() -> None:
    deadline = time.monotonic() + _EXIT_S
    while _at_work and time.monotonic() < deadline:
        time.sleep(_POLL_S)


atexit.register(_wait_for_rest)
os.register_at_fork(after_in_child=_at_work.clear)
