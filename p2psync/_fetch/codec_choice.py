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
# Lanes beyond this many are there for loss, and mostly wait for the link.
_MOST_BUSY_LANES = 16

# A large fetch from a near peer starts raw, since the link may well be faster than the codec. If it is not, the first
# few chunks show that, and they are a small part of the whole. With bases it first sees what deltas gain.
# Near allows for a donor that is busy training.
_LARGE_BYTES, _NEAR_S = 128 << 20, 0.02
# From so many seconds into such a fetch, encoding is tried if it has brought fewer bytes a second than this. The first
# catches links of up to 1 Gbit/s, and leaves a faster one time to get going.
_SLOW_LINKS = ((0.1, 130e6), (0.5, 350e6))


class CodecChoice:
    """Encodes while the link is slower than the codec. It starts with the cheaper mistake."""

    def __init__(self, mode: str, round_trip: float, *, now: float = 0.0, size: int = 0, deltas: bool = False) -> None:
        """`size` is how many bytes are wanted, and `deltas` whether the receiver has bases for them."""
        self._presumes_fast = mode == "auto" and size >= _LARGE_BYTES and round_trip < _NEAR_S
        self.encode = mode != "off" and (deltas or not self._presumes_fast)
        self.lanes = 0
        """How many are at work."""
        self._adapts = mode == "auto"
        self._period = max(_MIN_PERIOD_S, 2 * round_trip)
        self._cost = 0.0  # seconds a byte
        self._encoded_goodput = 0.0
        self._dwell = self._period
        self._trial = max(_RAW_PERIODS * self._period, _FIRST_TRIAL_S)
        self._raw_since = self._encode_until = float("-inf")
        self._restart(now if self._presumes_fast else None)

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
        if self._presumes_fast:
            return self._check_presumption(now, elapsed)
        if elapsed < (self._period if encoded else self._trial) or self._answers < _MIN_ANSWERS:
            return
        lanes = min(max(1, self.lanes), _MOST_BUSY_LANES)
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

    def _check_presumption(self, now: float, elapsed: float) -> None:
        if self.encode:
            if self._answers >= _MIN_ANSWERS:
                self.encode = self._wire <= _BIG_GAIN * self._raw
                self._presumes_fast = not self.encode
                self._restart(None)
        elif any(elapsed >= after and self._wire < rate * elapsed for after, rate in _SLOW_LINKS):
            self.encode, self._presumes_fast, self._trial = True, False, _RAW_PERIODS * self._period
            self._restart(None)
        elif elapsed >= _RAW_WINDOW_S:
            self._restart(now)
