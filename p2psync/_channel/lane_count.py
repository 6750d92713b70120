"""How many lanes to keep open to one peer. No I/O and no clock."""

from __future__ import annotations

import statistics
from typing import NamedTuple

from p2psync._channel.outbox import FIRST_FLIGHT
from p2psync._channel.window import TARGET_QUEUE_S

# One stream is capped by its 4 MiB send buffer. Four fill most links, and keep two cores busy.
START = 4
# With a round trip this short two streams fill any link, and lanes beyond the cores only push each other's bytes out of
# the CPU's cache. A donor that is busy training answers later than this, and needs the lanes to hide that.
NEAR_S = 0.003
# From here on a handshake takes long enough to be worth doing ahead, and loss slows a cubic stream down.
FAR_S = 0.02
# More BBR streams than this mostly retransmit. Without BBR only more streams make up for loss: at 1% and 100 ms, each
# carries 1.3 Mbit/s. A donor admits 128, which leaves a few spares.
MAX_WITH_BBR, MAX_WITHOUT_BBR = 16, 120
# Under loss a cubic stream's rate falls as the round trip grows, so without BBR a transfer starts with a lane for each
# `NEAR_S` of it, up to this many.
MOST_AT_START = 32
# Over SSH the first handshake takes up to ten times the round trip, since both programs are starting, so it cannot set
# the count. This many are one step from all that a lossy link needs.
LOGINS_AT_START = 16
# Less of a change than this is noise.
_GAIN = 1.1
# Links change, so a count that did not pay is tried again after this long, or once goodput has fallen.
_RETRY_S = 30.0
# A BBR lane with less than this under way is far from the limits of its buffer and its thread. The link is then most
# likely full, where more lanes cost retransmissions, so trying them can wait.
_STRAINED_BYTES = 1 << 20


class Sample(NamedTuple):
    moved: int
    """The running total of bytes, in both directions."""
    lanes: int
    queue: float = 0.0
    """By how many seconds the round trip has grown."""


def usual_count(round_trip: float, *, bbr: bool) -> int:
    return START if bbr else min(max(START, int(round_trip / NEAR_S)), MOST_AT_START)


def start_for_cores(round_trip: float, cores: int) -> int | None:
    """A lower count to start with, where the CPU and not the link will be the limit."""
    return max(2, cores) if round_trip < NEAR_S and cores < START else None


class LaneCount:
    """Multiplies the lanes while no queue shows the link to be full, and while that pays.

    It halves them on a full link that leaves each lane less than it sends in one flight.
    """

    def __init__(self, now: float, round_trip: float, *, bbr: bool, start: int | None = None) -> None:
        self._most = MAX_WITH_BBR if bbr else MAX_WITHOUT_BBR
        self.target = self.proven = min(start or usual_count(round_trip, bbr=bbr), self._most)
        """`proven` is the count for the next transfer to start with."""
        self.has_overshot = False
        """Whether the last trial's lanes lowered goodput, as they do where the CPU is the limit."""
        self._round_trip = round_trip
        # Under loss a cubic stream finds its rate in a few round trips. Elsewhere there is no hurry.
        self._is_in_a_hurry = not bbr and round_trip >= FAR_S
        self._period = max(0.3, 3 * round_trip) if self._is_in_a_hurry else max(1.0, 15 * round_trip)
        self._before: float | None = None  # the goodput without the lanes that are on trial
        self._held_at: float | None = None
        self._retry_at = now + _RETRY_S
        self._may_wait = bbr
        self.rest(now)

    def rest(self, now: float) -> None:
        """There is too little work just now to learn anything from."""
        self._changed_at, self._measure_at = now, now + self._period
        self._mark: tuple[float, int] | None = None
        self._queues: list[float] = []

    def observe(self, now: float, sample: Sample) -> None:
        if self._mark is None:
            # Lanes take a while to open, and some may never.
            if sample.lanes < 0.75 * self.target and now < self._changed_at + 8 * self._period:
                self._measure_at = now + self._period
            elif now >= self._measure_at:
                self._mark = (now, sample.moved)
            return
        self._queues.append(sample.queue)
        if (elapsed := now - self._mark[0]) >= self._period:
            goodput, self._mark = (sample.moved - self._mark[1]) / elapsed, (now, sample.moved)
            queue, self._queues = statistics.fmean(self._queues) / TARGET_QUEUE_S, []
            if (target := self._choose(now, goodput, queue)) != self.target:
                self.target = target
                self.rest(now)

    def _choose(self, now: float, goodput: float, queue: float) -> int:
        """`queue` is a share of what a full link has."""
        before, self._before, is_full = self._before, None, queue > 0.7
        if before is not None:
            self.has_overshot = goodput * _GAIN**3 < before
        if before is not None and not is_full and goodput <= before * _GAIN:
            self._held_at, self._retry_at = goodput, now + _RETRY_S
            return self.proven
        self.proven = self.target
        under_way = goodput * max(self._round_trip, FAR_S) / self.target
        if self._may_wait and under_way < _STRAINED_BYTES:
            self._held_at = 0.0
        self._may_wait = False
        if is_full and under_way < 0.6 * FIRST_FLIGHT:
            self.proven = min(self.target, max(START, self.target // 2))
            return self.proven
        is_due = now >= self._retry_at
        is_held = self._held_at is not None and goodput * _GAIN**2 >= self._held_at
        if self.target >= self._most or is_full or (is_held and not is_due):
            return self.target
        self._before, self._held_at, self._retry_at = goodput, None, now + _RETRY_S
        return min((4 if self._is_in_a_hurry and queue < 0.3 else 2) * self.target, self._most)
