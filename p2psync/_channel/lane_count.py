"""How many lanes to keep open to one peer. No I/O and no clock."""

from __future__ import annotations

from typing import NamedTuple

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
# Less of a change than this is noise.
_GAIN = 1.1
# Links change, so a count that did not pay is tried again after this long, or once goodput has fallen to this share.
_RETRY_S, _FALLEN = 30.0, 0.75
# A BBR lane with less than this under way is far from the limits of its buffer and its thread. The link is then most
# likely full, where more lanes cost retransmissions, so trying them can wait.
_STRAINED_BYTES = 1 << 20
# With this much of a queue the link is full, and with that much we are in the way of its other users.
_FULL_S, _CROWDED_S = 0.8 * TARGET_QUEUE_S, 2 * TARGET_QUEUE_S
# Slow starts crowd a link for a moment.
_CROWDED_PERIODS = 4


class Sample(NamedTuple):
    moved: int
    """The running total of bytes, in both directions."""
    lanes: int
    busy: int
    """The lanes that have work."""
    queue: float = 0.0
    """By how many seconds the round trip has grown."""


class _Trial(NamedTuple):
    lanes: int
    goodput: float
    queue: float


def usual_count(round_trip: float, *, bbr: bool) -> int:
    return START if bbr else min(max(START, int(round_trip / NEAR_S)), MOST_AT_START)


def start_for_cores(round_trip: float, cores: int) -> int | None:
    """A lower count to start with, where the CPU and not the link will be the limit."""
    return max(2, cores) if round_trip < NEAR_S and cores < START else None


class LaneCount:
    """Doubles the lanes while the link has room, and halves them when it is crowded. Each change is on trial."""

    def __init__(self, now: float, round_trip: float, *, bbr: bool, start: int | None = None) -> None:
        self._usual = usual = usual_count(round_trip, bbr=bbr)
        self._most = MAX_WITH_BBR if bbr else MAX_WITHOUT_BBR
        self.target = min(start or usual, self._most)
        self.bbr = bbr
        self._round_trip = round_trip
        # Under loss a cubic stream finds its rate in a few round trips. Elsewhere there is no hurry.
        in_a_hurry = not bbr and round_trip >= FAR_S
        self._period = max(0.3, 4 * round_trip) if in_a_hurry else max(1.0, 15 * round_trip)
        self._settling = self._period / 2 if in_a_hurry else self._period
        self._trial: _Trial | None = None
        self._held_at: float | None = None
        self._retry_at = now + _RETRY_S
        self._may_wait = bbr
        self.rest(now)

    @property
    def proven(self) -> int:
        """The count for the next transfer to start with."""
        return self._trial.lanes if self._trial else self.target

    def rest(self, now: float) -> None:
        """There is too little work just now to learn anything from."""
        self._changed_at, self._measure_at = now, now + self._settling
        self._crowded = 0
        self._mark: tuple[float, int] | None = None

    def observe(self, now: float, sample: Sample) -> None:
        if self._mark is None:
            # Lanes take a while to open, and some may never.
            if sample.lanes < 0.9 * self.target and now < self._changed_at + 8 * self._period:
                self._measure_at = now + self._settling
            elif now >= self._measure_at:
                self._mark = (now, sample.moved)
        elif (elapsed := now - self._mark[0]) >= self._period:
            goodput, self._mark = (sample.moved - self._mark[1]) / elapsed, (now, sample.moved)
            if (target := self._choose(now, goodput, sample)) != self.target:
                self.target = target
                self.rest(now)

    def _choose(self, now: float, goodput: float, sample: Sample) -> int:
        is_full = sample.queue > _FULL_S
        trial, self._trial = self._trial, None
        if trial is not None and not self._has_paid(trial, goodput, sample.queue):
            self._held_at, self._retry_at = min(goodput, trial.goodput), now + _RETRY_S
            return trial.lanes
        under_way = goodput * max(self._round_trip, FAR_S) / self.target
        if self._may_wait and under_way < _STRAINED_BYTES:
            self._held_at = 0.0
        self._may_wait = False
        is_due = now >= self._retry_at
        if self._held_at is not None and not is_due and goodput >= _FALLEN * self._held_at:
            return self.target
        has_idle = 2 * sample.busy <= sample.lanes
        self._crowded = self._crowded + 1 if sample.queue > _CROWDED_S or (is_full and has_idle) else 0
        if self.target > START and self._crowded >= _CROWDED_PERIODS:
            target = max(START, self.target // 2)
        elif self.target < self._most and not has_idle and (is_due or not is_full):
            target = min(max(2 * self.target, 0 if is_full else self._usual), self._most)
        else:
            return self.target
        self._trial, self._held_at, self._retry_at = _Trial(self.target, goodput, sample.queue), None, now + _RETRY_S
        return target

    def _has_paid(self, trial: _Trial, goodput: float, queue: float) -> bool:
        if self.target < trial.lanes:
            return goodput * _GAIN >= trial.goodput
        # The lanes that finish filling a link gain little, and show in the queue instead.
        return goodput > trial.goodput * _GAIN or (trial.queue <= _FULL_S and queue > trial.queue + _FULL_S / 5)
