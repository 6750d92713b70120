"""A limit on the rate of uploads or of downloads, which lanes share."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable

from p2psync._threads import Stop

# Turns this short keep every lane moving, however many share the limit.
_TURN_S = 0.01
# Unused allowance is kept this long, to make up for threads that wake late.
_CREDIT_S = 0.05


class Throttle:
    def __init__(self, bytes_per_second: float) -> None:
        self._rate = bytes_per_second
        self._lock = threading.Lock()
        self._free_at = float("-inf")

    def reserve(self, wanted: int, now: float) -> tuple[int, float]:
        """Book a turn. Returns how many of the bytes it covers, and the seconds until it begins."""
        count = min(wanted, max(1, int(self._rate * _TURN_S)))
        with self._lock:
            start = max(self._free_at, now - _CREDIT_S)
            self._free_at = start + count / self._rate
        return count, max(0.0, start - now)

    def pacer(self) -> Callable[[int, Stop], int]:
        """For all the lanes of one peer. They book one turn at a time, so more lanes get a peer no more."""
        queue, left = threading.Lock(), 0

        def pace(wanted: int, stop: Stop) -> int:
            nonlocal left
            with queue:
                if not left:  # a whole turn, so that smaller writes get a peer no less
                    left, delay = self.reserve(sys.maxsize, time.monotonic())
                    stop.wait(delay)
                count = min(wanted, left)
                left -= count
            return count

        return pace
