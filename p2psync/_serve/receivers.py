"""What a donor knows of the peers that fetch from it. No I/O and no clock."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from p2psync._net.lane import Lane
from p2psync._report import Receiver
from p2psync._wire.keys import peer_name

# A peer that has lost its lanes may be redialling, and one that has heard of a version is about to ask for it.
_GRACE_S = 2.0
# A peer that has fallen silent is listed this much longer.
_MEMORY_S = 600.0
_MAX_ROWS = 4096
_NEVER = float("-inf")


@dataclass
class _Row:
    """One peer's dealings with one name."""

    lanes: set[Lane] = field(default_factory=set)
    path: str = ""
    heard: float = _NEVER
    sampled: int = 0
    wire_bytes: int = 0
    step: int | None = None
    offered: tuple[bytes, int] | None = None
    """The version and step of its last manifest."""
    fetching: bool = False
    serial: int | None = None
    """The last that it was told."""
    told_at: float = _NEVER
    watching_until: float = _NEVER


class Receivers:
    """Any thread may use it."""

    def __init__(self, patience: float) -> None:
        """A peer that has neither asked nor taken anything for `patience` seconds is no longer fetching."""
        self._patience = patience
        self._lock = threading.Lock()
        self._rows: dict[tuple[str, bytes], _Row] = {}

    def watching(self, name: str, lane: Lane, now: float, seconds: float) -> None:
        """It will ask for the next version as soon as it hears of one. Its question stays open for `seconds`."""
        with self._lock:
            row = self._row(name, lane, now)
            row.fetching, row.watching_until = False, now + seconds + _GRACE_S

    def told(self, name: str, lane: Lane, now: float, serial: int) -> None:
        with self._lock:
            if serial != (row := self._row(name, lane, now)).serial:
                row.serial, row.told_at = serial, now

    def asked(self, name: str, lane: Lane, now: float) -> None:
        with self._lock:
            row = self._row(name, lane, now)
            row.offered, row.fetching, row.told_at, row.watching_until = None, True, _NEVER, _NEVER

    def offered(self, name: str, lane: Lane, now: float, offer: tuple[bytes, int] | None) -> None:
        with self._lock:
            row = self._row(name, lane, now)
            row.offered, row.fetching = offer, offer is not None

    def sent(self, name: str, lane: Lane, now: float, count: int) -> None:
        with self._lock:
            self._row(name, lane, now).wire_bytes += count

    def done(self, name: str, lane: Lane, now: float, version: bytes, *, whole: bool, follows: bool) -> None:
        with self._lock:
            row = self._row(name, lane, now)
            if row.offered and row.offered[0] == version:
                row.fetching, row.step = False, row.offered[1] if whole else row.step
            row.watching_until = now + _GRACE_S if follows else _NEVER

    def closed(self, lane: Lane, now: float) -> None:
        with self._lock:
            for row in self._rows.values():
                if lane in row.lanes:
                    row.lanes.remove(lane)
                    row.heard = now

    def report(self, name: str, now: float) -> list[Receiver]:
        with self._lock:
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
            return bool(row.lanes) and (has_news or now - row.told_at < _GRACE_S)

        with self._lock:
            rows = self._rows.items()
            return [
                peer_name(peer) for (name, peer), row in rows if self._is_fetching(row, now) or is_about_to(name, row)
            ]

    def _is_fetching(self, row: _Row, now: float) -> bool:
        if row.fetching and row.lanes and (sent := sum(lane.sent for lane in row.lanes)) != row.sampled:
            row.sampled, row.heard = sent, now  # one answer can take longer than our patience
        return row.fetching and now - row.heard < (self._patience if row.lanes else _GRACE_S)

    def _row(self, name: str, lane: Lane, now: float) -> _Row:
        if (row := self._rows.get((name, lane.peer_key))) is None:
            if len(self._rows) >= _MAX_ROWS:
                del self._rows[min(self._rows, key=lambda key: self._rows[key].heard)]
            row = self._rows[name, lane.peer_key] = _Row()
        row.lanes.add(lane)
        row.path, row.heard = lane.path, now
        return row
