"""The lossless codec on a channel's pieces, for as long as the link is slower than the codec."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from p2psync._codec import Codec, Element

# On a faster link, encoding at one end and decoding at the other costs more time than it saves.
_FAST_BYTES_PER_S = 150e6
# The best rate of late counts, and is forgotten by half in about this much sending.
_MEMORY_S = 10.0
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

    def observe(self, sent: int, seconds: float) -> None:
        """So many bytes were sent in a time during which more were always waiting."""
        self._best_rate = max(sent / seconds, (self._best_rate or 0.0) * 0.5 ** (seconds / _MEMORY_S))

    @property
    def _pays(self) -> bool:
        if self.mode != "auto":
            return self.mode == "on"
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
        yield codec
        self._spare.append(codec)
