"""How each peer of a fetch stands, and whether the fetch can still finish. No I/O and no clock."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

from p2psync._channel.health import PeerHealth
from p2psync._errors import NoStateError, SyncError


@dataclass(eq=False)
class Standing:
    """One row of the table. Only the table changes it."""

    named: bool
    """Whether the caller named the peer. Other receivers may bring chunks, but never a manifest."""
    health: PeerHealth = field(init=False)
    step: int | None = None
    late: bool = False
    """It has kept us waiting, and has not answered since. Nothing is put off for its sake."""
    busy_with: str | None = None
    """What it said that it was doing then."""
    failure: SyncError | None = None
    """Why it was given up."""
    chunks: int = 0
    """What it is supplying to the running download, as a bit set."""
    pardoned_at: int = -1


class HealthTable:
    """A fetch ends whatever its peers do.

    A peer that owes something delivers it or is given up, as its `PeerHealth` says. A download goes on only while it
    `can_finish`. And a peer that was given up is pardoned only once until the download has got further.
    """

    def __init__(self, stall_timeout: float) -> None:
        self._stall_timeout = stall_timeout
        self._rows: list[Standing] = []

    def add(self, *, named: bool) -> Standing:
        self._rows.append(row := Standing(named))
        row.health = PeerHealth(self._stall_timeout, functools.partial(self._is_dispensable, row))
        return row

    def answered(self, row: Standing, step: int) -> None:
        row.step, row.late, row.busy_with = step, False, None

    def kept_waiting(self, row: Standing) -> None:
        row.late, row.busy_with = True, row.health.activity

    def supplies(self, row: Standing, chunks: int) -> None:
        row.chunks = chunks

    def give_up(self, row: Standing, failure: SyncError) -> None:
        row.failure, row.chunks, row.late = failure, 0, not isinstance(failure, NoStateError)
        row.health.note_answering()

    def pardon(self, row: Standing, done: int) -> bool:
        """The peer answers, and the download has `done` bytes. Returns whether the peer may be used."""
        if row.failure is not None and done > row.pardoned_at:
            row.failure, row.pardoned_at = None, done
        return row.failure is None

    def pardon_empty(self, done: int) -> None:
        """Another version is needed, and those that had no state may have published by now."""
        for row in self._rows:
            if isinstance(row.failure, NoStateError):
                self.pardon(row, done)

    def start_again(self) -> None:
        """For the next version of a `follow`: every named peer gets a new chance."""
        self._rows = [row for row in self._rows if row.named]
        for row in self._rows:
            row.failure, row.pardoned_at = None, -1

    def can_finish(self, missing: int) -> bool:
        """Whether the peers that are supplying have all these chunks between them."""
        supplied = functools.reduce(operator.or_, (row.chunks for row in self._rows if row.failure is None), 0)
        return not missing & ~supplied

    def _is_dispensable(self, row: Standing) -> bool:
        return not row.named or (row.step is not None and any(step >= row.step for step in self._other_steps(row)))

    def _other_steps(self, row: Standing) -> Iterator[int]:
        for other in self._rows:
            if other is not row and other.failure is None and not other.late and other.step is not None:
                yield other.step
