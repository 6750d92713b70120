"""An object in a process of its own, so that a benchmark's two sides share no GIL and no memory."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self


class Remote:
    """Builds an object in a child process and calls its methods there.

    Arguments and results are pickled, over a pipe that only these two processes hold. The child, and all
    that it starts, is killed when the block ends or the parent dies, so the object needs no closing.
    """

    def __init__(self, build: Callable[..., Any], /, *args: Any) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # a process group of its own, which Ctrl-C does not reach
            )
        self.pid = self._process.pid
        self._pipe.send((build, args))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._pipe, self._process, contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def call(self, method: str, /, *args: Any) -> Any:
        """Return what the method returns. Raise what it, or building the object, raised."""
        try:
            self._pipe.send((method, args))
            while not self._pipe.poll(1):
                if self._process.poll() is not None:  # its own children may keep the pipe open
                    raise EOFError
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise ChildProcessError(
                "the benchmark's other process died, perhaps for lack of memory. Try a smaller size."
            ) from None
        if error is not None:
            raise error
        return result


def _die_with_parent() -> None:
    os.read(0, 1)  # nothing is ever written, so this returns when the parent is gone
    os.killpg(0, signal.SIGKILL)


def _host(pipe: Connection) -> None:
    build, args = pipe.recv()
    target = None
    while True:
        method, method_args = pipe.recv()
        try:
            if target is None:
                target = build(*args)
            reply: tuple[Any, Exception | None] = getattr(target, method)(*method_args), None
        except Exception as error:
            reply = None, error
        pipe.send(reply)


if __name__ == "__main__":
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        _host(Connection(int(sys.argv[1])))
