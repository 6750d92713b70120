"""A transfer's recent rate. No I/O and no clock."""

from __future__ import annotations

from collections import deque

# Long enough to smooth out a lossy link, and short enough to show a stall.
_WINDOW_S = 5.0


class Meter:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def rate(self, now: float, total: int) -> float:
        """Record a running total, and return how fast it has grown lately."""
        self._samples.append((now, total))
        while now - self._samples[0][0] > _WINDOW_S and len(self._samples) > 2:
            self._samples.popleft()
        since, before = self._samples[0]
        return max(0, total - before) / (now - since) if now > since else 0.0
