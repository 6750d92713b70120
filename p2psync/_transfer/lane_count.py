"""How many lanes to keep open to one peer. No I/O and no clock."""

from __future__ import annotations

# One stream is capped by its 4 MiB send buffer. Four fill most links, and keep two cores busy.
START = 4
# More BBR streams than this mostly retransmit. Without BBR, only more streams make up for loss.
MAX_WITH_BBR, MAX_WITHOUT_BBR = 16, 32
# Less of a gain than this is noise.
_GAIN = 1.1
# Links change, so a count that did not pay is tried again after this long.
_RETRY_S = 30.0


class LaneCount:
    """Doubles the lanes for as long as goodput grows, and takes back a doubling that does not pay."""

    def __init__(self, now: float, round_trip: float, *, bbr: bool, start: int = START) -> None:
        self.target = start
        self.round_trip = round_trip
        self.bbr = bbr
        self._most = MAX_WITH_BBR if bbr else MAX_WITHOUT_BBR
        # A new lane needs this long for its handshake and slow start, and a measurement as long again.
        self._period = max(1.0, 15 * round_trip)
        self._measure_at = now + self._period
        self._mark: tuple[float, int] | None = None
        self._to_beat: float | None = None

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
        if self._to_beat is not None and goodput <= self._to_beat * _GAIN:
            self.target //= 2
        elif self.target < self._most:
            self.target *= 2
            self._to_beat, self._measure_at = goodput, now + self._period
            return
        self._to_beat, self._measure_at = None, now + _RETRY_S
