"""The lossless codec on a channel's pieces, for as long as the link is slower than the codec."""

from __future__ import annotations

import time

from p2psync._codec import Codec, Element
from p2psync._limits import cpu_count

# Encoding pays while it would take less than this share of the cores. The peer decodes, and both have other work.
_AFFORDABLE = 0.25
# The seconds that encoding a byte is taken to cost, until that has been measured.
_USUAL_COST = 1e-9
# Half of what has been measured is forgotten in this much sending.
_MEMORY_S = 2.0
# A shorter piece fits a packet or two either way. A longer one would not stay in the CPU's cache.
_LEAST, LARGEST_ENCODED = 4 << 10, 1 << 20


class Coder:
    """Any thread may use it. Lanes share its codecs, so a hundred lanes need no more of them than run at once."""

    def __init__(self, mode: str) -> None:
        self.mode, self.peers_mode = mode, "off"
        self.is_near = False
        self._cores = cpu_count()
        self._best_rate: float | None = None
        self._cost, self._workers = _USUAL_COST, 1.0
        self._spare: list[Codec] = []
        self._spent, self._encoded = 0.0, 0
        self._ratio = 1.0

    def observe(self, carried: int, seconds: float, *, lanes: int, crowd: int) -> None:
        """The peer has confirmed so many raw bytes in a time in which more were always waiting.

        A `crowd` of channels is sending just now, and the others are taken to fare alike.
        """
        kept = 0.5 ** (seconds / _MEMORY_S)
        # The link carried only what the codec left. Bytes that shrink well would make a slow one look fast.
        self._best_rate = max(carried * (self._ratio if self.pays else 1) / seconds, (self._best_rate or 0.0) * kept)
        self._workers = min(self._cores / crowd, max(lanes, 1))
        if self._encoded >= LARGEST_ENCODED:
            self._cost, self._spent, self._encoded = (self._cost + self._spent / self._encoded) / 2, 0.0, 0
        elif not self.pays:
            self._cost = min(self._cost, _USUAL_COST + (self._cost - _USUAL_COST) * kept)

    def note_burst(self, rate: float) -> None:
        """The link is at least this fast. Messages that are over within a tick show nothing else."""
        if self._best_rate is not None:
            self._best_rate = max(self._best_rate, rate * (self._ratio if self.pays else 1))

    @property
    def is_allowed(self) -> bool:
        return self.mode != "off" != self.peers_mode

    @property
    def pays(self) -> bool:
        if not self.is_allowed or self.mode == "on" or self.peers_mode == "on":
            return self.is_allowed
        if self._best_rate is None:  # the cheaper mistake
            return not self.is_near
        return self._best_rate * self._cost < _AFFORDABLE * self._workers

    def wants(self, size: int, element: Element | None) -> bool:
        return element is not None and _LEAST <= size <= LARGEST_ENCODED and self.pays

    def encode(self, data: memoryview, element: Element, base: memoryview | None = None) -> bytes | None:
        """None if it would be no shorter."""
        # A near peer has few lanes, and each wait for a core or for the GIL holds the link up.
        clock = time.perf_counter if self.is_near else time.thread_time
        began, codec = clock(), self._codec()
        encoded = codec.encode(data, element, base)
        self._spare.append(codec)
        self._spent, self._encoded = self._spent + clock() - began, self._encoded + len(data)
        self._ratio += (len(encoded or data) / len(data) - self._ratio) / 4
        return encoded

    def decode(self, encoded: memoryview, out: memoryview, base: memoryview | None = None) -> None:
        (codec := self._codec()).decode(encoded, out, base)
        self._spare.append(codec)

    def _codec(self) -> Codec:
        try:
            return self._spare.pop()
        except IndexError:
            return Codec()
