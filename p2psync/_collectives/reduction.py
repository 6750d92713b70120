"""Combining the shares of chunks, which arrive in any order and perhaps more than once. No I/O and no clock."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Generic, Protocol, TypeVar

from p2psync._store.served import Gone

# Part of the protocol: every member must cut alike.
CHUNK_BYTES = 1 << 20
# Torch works on this many values in the calling thread. For more, every lane would start a team of threads.
SERIAL = 32768

Sender = TypeVar("Sender", contravariant=True)
Values = TypeVar("Values", contravariant=True)


class Accumulator(Protocol[Sender, Values]):
    """The arithmetic of one chunk. It is called by one thread at a time."""

    def add(self, sender: Sender, share: Values) -> None: ...

    def finish(self) -> None:
        """No more shares will come."""


class _Cell(Generic[Sender, Values]):
    def __init__(self, accumulator: Accumulator[Sender, Values], awaited: Collection[Sender]) -> None:
        self.accumulator = accumulator
        self.awaited = set(awaited)
        self.lock = threading.Lock()
        self.on_final: list[Callable[[], object]] = []


class Reduction(Generic[Sender, Values]):
    """Any thread may use it."""

    def __init__(
        self,
        chunks: Sequence[tuple[Accumulator[Sender, Values], Collection[Sender]]],
        on_complete: Callable[[], object],
    ) -> None:
        """Each chunk comes with its senders, of which there must be one."""
        self._cells = [_Cell(*chunk) for chunk in chunks]
        self._on_complete = on_complete
        self._finished = itertools.count(1)
        self._excluded: set[Sender] = set()
        self.is_abandoned = False
        if not chunks:
            on_complete()

    def add(self, sender: Sender, index: int, share: Values) -> None:
        """A share counts once, however often it comes. Raises `Gone` if it can no longer count."""
        cell = self._cells[index]
        with cell.lock:
            if self.is_abandoned or sender in self._excluded:
                raise Gone
            if sender in cell.awaited:
                cell.accumulator.add(sender, share)
                self._strike(cell, sender)

    def awaits(self, sender: Sender) -> bool:
        return any(sender in cell.awaited for cell in reversed(self._cells))

    def when_final(self, index: int, callback: Callable[[], object]) -> None:
        """It is called at once, or by the thread that finishes the chunk."""
        cell = self._cells[index]
        with cell.lock:
            if cell.awaited:
                return cell.on_final.append(callback)
        callback()

    def exclude(self, sender: Sender) -> int:
        """Go on without the shares that it has yet to send. Returns how many chunks that leaves it out of."""
        self._excluded.add(sender)
        count = 0
        for cell in self._cells:
            with cell.lock:
                if sender in cell.awaited and not self.is_abandoned:
                    self._strike(cell, sender)
                    count += 1
        return count

    def abandon(self) -> None:
        """Once this returns, no accumulator is called again."""
        self.is_abandoned = True
        for cell in self._cells:
            with cell.lock:
                cell.on_final.clear()

    def _strike(self, cell: _Cell[Sender, Values], sender: Sender) -> None:
        cell.awaited.remove(sender)
        if cell.awaited:
            return
        cell.accumulator.finish()
        while cell.on_final:
            cell.on_final.pop()()
        if next(self._finished) == len(self._cells):
            self._on_complete()
