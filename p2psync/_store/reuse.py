"""Whether a peer shares a snapshot of a live source, and whether the source may be paused. No I/O and no clock."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from p2psync._store.live import Position
from p2psync._store.snapshot import Snapshot

# A newcomer shares a snapshot that is in flight, which spares training a pause, unless it is older than this.
SHARED_S = 60.0
# However often peers ask, a source is held still for no more than this share of the time.
PAUSED_SHARE = 0.1
# This much may come at once, or twice the longest copy if that is more.
_BURST_S = 1.0
# A copy advances every few seconds. A longer gap than this is a suspension, as by Ctrl-Z, and no peer's doing.
_LONGEST_GAP_S = 30.0
_PEERS_REMEMBERED = 4096


class Ask(NamedTuple):
    peer: bytes
    step: int | None
    at: float


class PauseBudget:
    """One for all peers of a source, since a peer can come back under any number of identities."""

    def __init__(self) -> None:
        self._repaid_at = float("-inf")
        self._burst = _BURST_S

    def allows(self, now: float) -> bool:
        return (self._repaid_at - now) * PAUSED_SHARE <= self._burst

    def spend(self, *times: float) -> None:
        """When a copy began, advanced and ended."""
        seconds = sum(min(after - before, _LONGEST_GAP_S) for before, after in itertools.pairwise(times))
        self._repaid_at = max(self._repaid_at, times[0]) + seconds / PAUSED_SHARE
        self._burst = max(self._burst, seconds)


def _is_fresh_and_busy(snapshot: Snapshot, now: float) -> bool:
    return now - snapshot.created < SHARED_S and snapshot.leases.has_company(now)


class ReusePolicy:
    def __init__(self, max_lag: int | None) -> None:
        """A snapshot more than `max_lag` steps behind its source is of no use to anybody."""
        self._max_lag = max_lag
        self._given: dict[bytes, float] = {}  # for each peer, when the last snapshot that it got was taken

    def choose(
        self, ask: Ask, snapshots: Sequence[Snapshot], source: Position, now: float, *, costly: bool
    ) -> Snapshot | None:
        """The snapshot that the peer has begun, or else an up-to-date one, or else one that others are fetching.

        `snapshots` are oldest first. `costly` means that a new one would evict a transfer, or have to wait.
        """
        usable = [
            (snapshot, taken)
            for snapshot in reversed(snapshots)
            if (taken := snapshot.position) and ask.step in (None, taken.step) and self._is_near(taken, source)
        ]
        # A peer that comes back after finishing a snapshot wants a newer one.
        last = self._given.get(ask.peer, float("-inf"))
        news = [snapshot for snapshot, _ in usable if snapshot.created > last and snapshot.leases.is_in_flight(now)]
        if source.changes is None:  # it may change within a step, so a copy is shared only out of need
            shared = [snapshot for snapshot in news if costly and snapshot.step == source.step]
        else:
            shared = [snapshot for snapshot in news if costly or _is_fresh_and_busy(snapshot, now)]
        choices = [
            *(snapshot for snapshot, _ in usable if snapshot.leases.is_held_by(ask.peer, now)),
            *(snapshot for snapshot, taken in usable if taken == source and source.changes is not None),
            *(snapshot for snapshot, _ in usable if snapshot.created >= ask.at),
            *shared,
        ]
        return choices[0] if choices else None

    def note_given(self, peer: bytes, snapshot: Snapshot) -> None:
        self._given.pop(peer, None)
        self._given[peer] = snapshot.created
        if len(self._given) > _PEERS_REMEMBERED:
            del self._given[next(iter(self._given))]

    def _is_near(self, taken: Position, source: Position) -> bool:
        in_reach = self._max_lag is None or 0 <= source.step - taken.step <= self._max_lag
        return taken.jumps == source.jumps and in_reach
