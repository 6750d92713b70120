"""A far launcher's output, as lines that wait until home has shown them. No I/O."""

from __future__ import annotations

import itertools
import re
from collections import deque

# Some minutes of a talkative script. Beyond it the oldest lines go, so that a rank never waits for home.
MAX_BYTES = 8 << 20
MAX_LINE_BYTES = 1 << 14
_BATCH_BYTES = 256 << 10
_LINE_COST = 64

OUTPUT, ERRORS, SAID = b"o", b"e", b"s"
"""A line begins with one of these: the ranks' two streams, and what the launcher itself says."""

_ESCAPES = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")


class Backlog:
    def __init__(self) -> None:
        self.first = 0
        """The number of the oldest line that is still here."""
        self._lines: deque[bytes] = deque()
        self._size = 0
        self._begun = {OUTPUT: b"", ERRORS: b""}

    def __len__(self) -> int:
        return len(self._lines)

    def feed(self, stream: bytes, data: bytes) -> None:
        """Of a line that is drawn over and over, as a progress bar is, only the last state counts."""
        *lines, begun = (self._begun[stream] + data).split(b"\n")
        for line in lines:
            self.add(stream, _ESCAPES.sub(b"", line.rstrip(b"\r").rpartition(b"\r")[2]))
        begun = begun[begun.rfind(b"\r", 0, len(begun.rstrip(b"\r"))) + 1 :]
        if len(begun) >= MAX_LINE_BYTES:
            self.add(stream, begun)
            begun = b""
        self._begun[stream] = begun

    def end(self) -> None:
        for stream, begun in self._begun.items():
            if begun:
                self.feed(stream, b"\n")

    def add(self, stream: bytes, line: bytes) -> None:
        for at in range(0, len(line) or 1, MAX_LINE_BYTES):
            self._lines.append(part := stream + line[at : at + MAX_LINE_BYTES])
            self._size += len(part) + _LINE_COST
        while self._size > MAX_BYTES:
            self.forget(self.first + 1)

    def forget(self, before: int) -> None:
        while self._lines and self.first < before:
            self._size -= len(self._lines.popleft()) + _LINE_COST
            self.first += 1

    def batch(self) -> tuple[bytes, ...]:
        """The oldest lines, as many as make one message."""
        sizes = itertools.accumulate(len(line) + _LINE_COST for line in self._lines)
        return tuple(itertools.islice(self._lines, sum(1 for _ in itertools.takewhile(_BATCH_BYTES.__ge__, sizes))))
