"""Whether to ask one peer for encoded chunks. No I/O and no clock."""

from __future__ import annotations

# The codec is the bottleneck once each lane, at both ends together, spends this share of its time on it. Waiting for
# a core counts, so this holds for any number of cores. The gap between the two keeps a link from flapping.
_BUSY, _AFFORDABLE = 0.5, 0.3
# Bytes that shrink this far would need a link several times faster than the codec to arrive sooner raw.
_BIG_GAIN = 0.25
_MIN_PERIOD_S, _MIN_ANSWERS = 0.03, 4
# The codec's cost changes with the load on both machines, so it is measured again this often.
_REMEASURE_S = 10.0
# Raw chunks are first judged over this many periods, and then over all that has come in a window of this length.
# In less, a few page faults can make a fast link look slow.
_RAW_PERIODS, _RAW_WINDOW_S = 5, 2.0
# A fetch's start is its noisiest time, so their first trial lasts at least this long.
_FIRST_TRIAL_S = 0.5
# When raw chunks have lost, they are not tried again for a period, and then this many times longer at each loss.
_BACKOFF = 4


class CodecChoice:
    """Encodes while the link is slower than the codec. It starts with encoding, which is the cheaper mistake."""

    def __init__(self, mode: str, round_trip: float) -> None:
        self.encode = mode != "off"
        self.lanes = 0
        """How many are at work."""
        self._adapts = mode == "auto"
        self._period = max(_MIN_PERIOD_S, 2 * round_trip)
        self._cost = 0.0  # seconds a byte
        self._encoded_goodput = 0.0
        self._dwell = self._period
        self._trial = max(_RAW_PERIODS * self._period, _FIRST_TRIAL_S)
        self._raw_since = self._encode_until = float("-inf")
        self._restart(None)

    def _restart(self, now: float | None) -> None:
        self._since = now
        self._answers = self._raw = self._wire = 0
        self._spent = 0.0

    def record(self, now: float, *, encoded: bool, raw: int, wire: int, seconds: float) -> None:
        """An answer to a request that allowed encoding or not, with the time that both ends spent on that."""
        if not self._adapts or encoded != self.encode:  # it was asked for before the last change
            return
        if self._since is None:
            self._since = now
            return
        self._answers += 1
        self._raw += raw
        self._wire += wire
        self._spent += seconds
        elapsed = now - self._since
        if elapsed < (self._period if encoded else self._trial) or self._answers < _MIN_ANSWERS:
            return
        lanes = max(1, self.lanes)
        if encoded:
            self._cost, self._encoded_goodput = self._spent / self._raw, self._raw / elapsed
            bottleneck = self._spent / elapsed > _BUSY * lanes and self._wire > _BIG_GAIN * self._raw
            if bottleneck and now >= self._encode_until:
                self.encode, self._raw_since = False, now
        elif (link := self._wire / elapsed) < self._encoded_goodput or link * self._cost < _AFFORDABLE * lanes:
            self.encode, self._encode_until = True, now + self._dwell
            self._dwell, self._trial = min(_BACKOFF * self._dwell, _REMEASURE_S), _RAW_PERIODS * self._period
        elif now - self._raw_since > _REMEASURE_S:
            self.encode = True
        elif elapsed < _RAW_WINDOW_S:
            return
        self._restart(now if encoded == self.encode else None)
