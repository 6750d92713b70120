"""Taking over what this process and its children print."""

from __future__ import annotations

import os
import selectors
import sys
import threading
from collections.abc import Iterator

from p2psync._cli.hosts.backlog import ERRORS, OUTPUT, Backlog

# No pipe holds more, so one read takes all that was written before it.
_READ_BYTES = 1 << 20


class Capture:
    """Any thread may use it. It reads on a thread of its own, since any other may be the one that prints."""

    def __init__(self) -> None:
        self._backlog, self._lock, self._selector = Backlog(), threading.Lock(), selectors.DefaultSelector()
        for descriptor, stream in ((1, OUTPUT), (2, ERRORS)):
            source, sink = os.pipe()
            os.dup2(sink, descriptor)
            os.close(sink)
            self._selector.register(source, selectors.EVENT_READ, stream)
        threading.Thread(target=self._keep_reading, name="p2psync output", daemon=True).start()

    def _keep_reading(self) -> None:
        while True:
            self._selector.select()
            with self._lock:
                self._read()

    def _read(self) -> None:
        for key, _ in self._selector.select(0):
            self._backlog.feed(key.data, os.read(key.fd, _READ_BYTES))

    def add(self, stream: bytes, line: bytes) -> None:
        """After all that has been printed so far."""
        with self._lock:
            self._read()
            self._backlog.add(stream, line)

    def end(self) -> None:
        """Take the lines that have no end yet, too."""
        sys.stdout.flush()
        with self._lock:
            self._read()
            self._backlog.end()

    def forget(self, before: int) -> None:
        with self._lock:
            self._backlog.forget(before)

    def batch(self) -> tuple[int, tuple[bytes, ...], bool]:
        """The number of the oldest line, some lines from there, and whether those are all."""
        with self._lock:
            lines = self._backlog.batch()
            return self._backlog.first, lines, len(lines) == len(self._backlog)

    def drain(self) -> Iterator[bytes]:
        is_all = False
        while not is_all:
            first, lines, is_all = self.batch()
            self.forget(first + len(lines))
            yield from lines
