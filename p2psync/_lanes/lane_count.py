"""How many lanes to keep open to one peer. No I/O and no clock."""

from __future__ import annotations

# One stream is capped by its 4 MiB send buffer. Four fill most links, and keep two cores busy.
START = 4
# More BBR streams than this mostly retransmit. Without BBR, only more streams make up for loss, and each takes a few
# megabytes of buffers.
MAX_WITH_BBR, MAX_WITHOUT_BBR = 16, 48
# Under loss a cubic stream's rate falls as the round trip grows, so without BBR a fetch starts with a lane for each
# so many seconds of it. Slow starts that overshoot together cost more than further lanes would gain.
_ROUND_TRIP_PER_LANE_S, _MOST_AT_START = 0.006, 16
# Less of a gain than this is noise.
_GAIN = 1.1
# Links change, so a count that did not pay is tried again after this long.
_RETRY_S = 30.0
# A BBR lane with less than this under way is far from the limits of its buffer and its thread. The link is then most
# likely full, where more lanes cost retransmissions, so trying them can wait.
_STRAINED_BYTES, _MIN_ROUND_TRIP_S = 1 << 20, 0.02


class LaneCount:
    """Doubles the lanes for as long as goodput grows, and takes back a doubling that does not pay."""

    def __init__(self, now: float, round_trip: float, *, bbr: bool, start: int | None = None) -> None:
        usual = START if bbr else min(max(START, int(round_trip / _ROUND_TRIP_PER_LANE_S)), _MOST_AT_START)
        self.target = self._before = start or usual
        self.round_trip = round_trip
        self.bbr = bbr
        self._most = MAX_WITH_BBR if bbr else MAX_WITHOUT_BBR
        # A new lane needs this long for its handshake and slow start, and a measurement as long again.
        self._period = max(1.0, 15 * round_trip)
        self._measure_at = now + self._period
        self._mark: tuple[float, int] | None = None
        self._to_beat: float | None = None
        self._may_wait = bbr

    def observe(self, now: float, received: int) -> None:
        """`received` is the running total of bytes from the peer."""
        if self._mark is None:
            if now >= self._measure_at:
                self._mark = (now, received)
            return
        since, before = self._mark
        if now - since < self._period:
            return
        goodput = (received - before) / (now - since)
        self._mark = None
        under_way = goodput * max(self.round_trip, _MIN_ROUND_TRIP_S) / self.target
        waits, self._may_wait = self._may_wait and under_way < _STRAINED_BYTES, False
        if self._to_beat is not None and goodput <= self._to_beat * _GAIN:
            self.target = self._before
        elif self.target < self._most and not waits:
            self._before, self.target = self.target, min(2 * self.target, self._most)
            self._to_beat, self._measure_at = goodput, now + self._period
            return
        self._to_beat, self._measure_at = None, now + _RETRY_S
