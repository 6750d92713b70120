"""Sections that no signal handler may tear or look into, and waits that one may end."""

from __future__ import annotations

import contextlib
import ctypes
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from p2psync._errors import out_of_threads

Handler = Callable[[int, FrameType | None], object]

_SIGNALS = sorted(map(int, signal.valid_signals()))
_libc = ctypes.CDLL(None)
# More than any platform's `struct sigaction`, which is only saved and put back.
_SIGACTION_BYTES = 512
# A signal that the kernel hands to another thread does not wake a waiting main thread.
SIGNAL_POLL_S = 0.1

# The main thread's open sections. Those of trio tasks overlap without nesting, so the last to end lets go.
_sections = 0
_release = contextlib.ExitStack()


class Flag:
    """Set once, and waited for by the user's thread.

    `threading.Event`, `Semaphore` and `Thread.join` are written in Python, and an interrupt can leave their locks held.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        self.is_set = True
        self._gate.release()

    def wait(self, seconds: float | None = None) -> bool:
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            if self._gate.acquire(timeout=min(left, SIGNAL_POLL_S)):
                self._gate.release()  # if an interrupt keeps it from that, the others notice at their next look
        return self.is_set


def start_thread(thread: threading.Thread) -> None:
    with uninterrupted("the start of a thread"):
        try:
            thread.start()
        except RuntimeError:
            raise out_of_threads() from None


@contextlib.contextmanager
def uninterrupted(what: str = "the final copy") -> Iterator[None]:
    """Run the block whole. The Python handlers of the signals that come meanwhile run after it, and may raise there.

    The block stays on its thread, with its CUDA streams, grad mode and locks. Sections may overlap. Off the main
    thread this does nothing, since Python runs no handler there.
    """
    global _sections
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if not _sections:
        _release.enter_context(_holding(what))
    _sections += 1
    try:
        yield
    finally:
        _sections -= 1
        if not _sections:
            _release.pop_all().close()


@contextlib.contextmanager
def _holding(what: str) -> Iterator[None]:
    handlers: dict[int, Handler] = {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}
    held: dict[int, FrameType | None] = {}
    holding = False

    def hold(number: int, frame: FrameType | None) -> None:
        if holding:
            held[number] = frame
        else:
            handlers[number](number, frame)

    # Callbacks run last first, and each runs whatever the others raise.
    with contextlib.ExitStack() as after:
        after.callback(_replay, held, handlers, what)
        try:
            for number in handlers:
                _replace(number, hold)
            holding = True
            yield
        finally:
            left = list(handlers)
            while left:
                try:
                    while left:
                        if signal.getsignal(left[-1]) is hold:  # or the block has set a handler of its own
                            _replace(left[-1], handlers[left[-1]])
                        left.pop()
                    holding = False
                except BaseException as error:  # from a handler that is back in place already
                    after.callback(_raise, error)
            holding = False


def _replace(number: int, handler: Handler) -> None:
    """Only Python's table changes. `signal.signal` alone would drop SA_RESTART, and hooks such as faulthandler's."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _libc.sigaction(number, None, action)
    try:
        signal.signal(number, handler)
    finally:
        _libc.sigaction(number, action, None)


def _replay(held: dict[int, FrameType | None], handlers: dict[int, Handler], what: str) -> None:
    try:
        with contextlib.ExitStack() as calls:
            while held:
                number, frame = held.popitem()
                calls.callback(handlers[number], number, frame)
    except BaseException as error:
        if not getattr(error, "__notes__", None):
            error.add_note(f"The interrupt came during {what}, which was finished first.")
        raise


def _raise(error: BaseException) -> None:
    raise error
