"""What a donor knows of the peers that fetch from it. No I/O and no clock."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from p2psync._report import Receiver
from p2psync._serve.session import Session
from p2psync._wire.keys import peer_name

# A peer that has lost its lanes may be redialling, and one that has heard of a version is about to ask for it.
_GRACE_S = 2.0
# A peer that has fallen silent is listed this much longer.
_MEMORY_S = 600.0
_MAX_ROWS = 4096
# Confirmations and keepalives come to less than this between two looks.
_CHATTER_BYTES = 2000
_NEVER = float("-inf")


@dataclass
class _Row:
    """One peer's dealings with one name."""

    sessions: set[Session] = field(default_factory=set)
    path: str = ""
    heard: float = _NEVER
    has_asked: bool = False
    """For more than the step."""
    wire_bytes: int = 0
    step: int | None = None
    offered: tuple[bytes, int] | None = None
    """The version and step of its last manifest."""
    fetching: bool = False
    serial: int | None = None
    """The last that it was told."""
    told_at: float = _NEVER
    watching_until: float = _NEVER

    @property
    def is_connected(self) -> bool:
        return any(session.lanes for session in self.sessions)


class Receivers:
    """Any thread may use it."""

    def __init__(self, patience: float) -> None:
        """A peer that has neither asked nor taken anything for `patience` seconds is no longer fetching."""
        self._patience = patience
        self._lock = threading.Lock()
        self._rows: dict[tuple[str, bytes], _Row] = {}
        self._counted: dict[Session, tuple[_Row, int, int]] = {}

    def watching(self, name: str, session: Session, now: float, seconds: float) -> None:
        """It will ask for the next version as soon as it hears of one. Its question stays open for `seconds`."""
        with self._lock:
            row = self._row(name, session, now)
            row.fetching, row.watching_until = False, now + seconds + _GRACE_S

    def told(self, name: str, session: Session, now: float, serial: int) -> None:
        with self._lock:
            if serial != (row := self._row(name, session, now)).serial:
                row.serial, row.told_at = serial, now

    def asked(self, name: str, session: Session, now: float) -> None:
        with self._lock:
            row = self._row(name, session, now)
            row.has_asked = True
            row.offered, row.fetching, row.told_at, row.watching_until = None, True, _NEVER, _NEVER

    def offered(self, name: str, session: Session, now: float, offer: tuple[bytes, int] | None) -> None:
        with self._lock:
            row = self._row(name, session, now)
            row.offered, row.fetching = offer, offer is not None

    def reading(self, name: str, session: Session, now: float) -> None:
        with self._lock:
            self._row(name, session, now).has_asked = True

    def done(self, name: str, session: Session, now: float, version: bytes, *, whole: bool, follows: bool) -> None:
        with self._lock:
            row = self._row(name, session, now)
            if row.offered and row.offered[0] == version:
                row.fetching, row.step = False, row.offered[1] if whole else row.step
            row.watching_until = now + _GRACE_S if follows else _NEVER

    def closed(self, session: Session, now: float) -> None:
        with self._lock:
            self._count(session, now)
            self._counted.pop(session, None)
            for row in self._rows.values():
                if session in row.sessions:
                    row.sessions.remove(session)
                    row.heard = now if session.lanes else max(row.heard, session.lane_left_at)

    def report(self, name: str, now: float) -> list[Receiver]:
        with self._lock:
            for session in self._counted:
                self._count(session, now)
            return [
                Receiver(
                    peer=peer_name(peer),
                    step=row.step,
                    fetching=row.offered[1] if row.offered and self._is_fetching(row, now) else None,
                    wire_bytes=row.wire_bytes,
                    path=row.path,
                )
                for (its_name, peer), row in self._rows.items()
                if its_name == name and (row.wire_bytes or row.offered) and now - row.heard < _MEMORY_S
            ]

    def busy(self, serial_of: Callable[[str], int | None], now: float) -> list[str]:
        """The peers that are fetching, or are about to because a version that they wait for has come."""

        def is_about_to(name: str, row: _Row) -> bool:
            has_news = now < row.watching_until and serial_of(name) not in (None, row.serial)
            return row.is_connected and (has_news or now - row.told_at < _GRACE_S)

        with self._lock:
            for session in self._counted:
                self._count(session, now)
            rows = self._rows.items()
            return [
                peer_name(peer) for (name, peer), row in rows if self._is_fetching(row, now) or is_about_to(name, row)
            ]

    def _is_fetching(self, row: _Row, now: float) -> bool:
        if row.is_connected:
            return row.fetching and now - row.heard < self._patience
        return row.fetching and now - max([row.heard, *(each.lane_left_at for each in row.sessions)]) < _GRACE_S

    def _count(self, session: Session, now: float) -> None:
        """What it has been sent goes to the name that it last asked about. One answer can outlast our patience."""
        if counted := self._counted.get(session):
            row, sent, carried = counted
            self._counted[session] = _, new_sent, new_carried = row, session.sent, session.channel.outbox.carried
            row.wire_bytes, row.path = row.wire_bytes + (new_sent - sent) * row.has_asked, session.path
            row.heard = now if new_carried != carried or new_sent - sent > _CHATTER_BYTES else row.heard

    def _row(self, name: str, session: Session, now: float) -> _Row:
        self._count(session, now)
        if (row := self._rows.get((name, session.peer_key))) is None:
            if len(self._rows) >= _MAX_ROWS:
                del self._rows[min(self._rows, key=lambda key: self._rows[key].heard)]
            row = self._rows[name, session.peer_key] = _Row()
        if not session.is_over:
            self._counted[session] = row, *self._counted.get(session, (row, 0, 0))[1:]
            row.sessions.add(session)
        row.path, row.heard = session.path, now
        return row
