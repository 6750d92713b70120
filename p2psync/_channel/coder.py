"""The lossless codec on a channel's pieces, for as long as the link is slower than the codec."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from p2psync._codec import Codec, Element

# On a faster link, encoding at one end and decoding at the other costs more time than it saves.
_FAST_BYTES_PER_S = 150e6
# The best rate of late counts, and is forgotten by half in about this much sending.
_MEMORY_S = 10.0
# A near peer's slow rate may be the processors' doing, and then encoding makes it worse. That shows in lanes that
# spend this share of a period in the codec, waiting for a core included. It then rests for `_MEMORY_S` of sending.
# A far peer has dozens of lanes, which wait for each other whenever they come in a burst.
_BUSY, _PERIOD_S = 0.5, 0.25
# A shorter piece fits a packet or two either way.
_LEAST = 4 << 10


class Coder:
    """Any thread may use it. Lanes share its codecs, so a hundred lanes need no more of them than run at once."""

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.is_wanted = False
        """By the peer."""
        self.is_near = False
        self._best_rate: float | None = None
        self._spare: list[Codec] = []
        self.spent = 0.0
        """The seconds in the codec, of all lanes together, since the period began."""
        self._elapsed = self._rest = 0.0

    def observe(self, sent: int, seconds: float, *, crowd: int, saturated: bool) -> None:
        """So many bytes were sent in that time, `saturated` if more were always waiting.

        A `crowd` of channels is sending just now, and the others are taken to fare alike.
        """
        if saturated:
            self._rest -= seconds
            self._best_rate = max(crowd * sent / seconds, (self._best_rate or 0.0) * 0.5 ** (seconds / _MEMORY_S))
        self._elapsed += seconds
        if self._elapsed >= _PERIOD_S:
            if self.is_near and crowd * self.spent > _BUSY * self._elapsed:
                self._rest = _MEMORY_S
            self.spent = self._elapsed = 0.0

    @property
    def _pays(self) -> bool:
        if self.mode != "auto":
            return self.mode == "on"
        if self._rest > 0:
            return False
        return not self.is_near if self._best_rate is None else self._best_rate < _FAST_BYTES_PER_S

    def encode(self, data: memoryview, element: Element | None) -> bytes | memoryview:
        """It is shorter than the data if it is encoded."""
        if element is None or len(data) < _LEAST or not (self.is_wanted and self._pays):
            return data
        with self._codec() as codec:
            return codec.encode(data, element) or data

    def decode(self, encoded: memoryview, out: memoryview) -> None:
        with self._codec() as codec:
            codec.decode(encoded, out)

    @contextlib.contextmanager
    def _codec(self) -> Iterator[Codec]:
        try:
            codec = self._spare.pop()
        except IndexError:
            codec = Codec()
        began = time.perf_counter()
        yield codec
        self.spent += time.perf_counter() - began
        self._spare.append(codec)
