"""A transfer's recent rate, and how far it has come. No I/O and no clock."""

from __future__ import annotations

from collections import deque

# Long enough to smooth out a lossy link, and short enough to show a stall.
_WINDOW_S = 5.0
# A count that stands still for longer looks like a hang.
_STILL_S = 1.0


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


class Odometer:
    """The bytes to show as done. They are the verified ones, which a failed fetch keeps, as long as those move."""

    def __init__(self) -> None:
        self._verified = self._shown = 0
        self._moved_at: float | None = None
        self._is_slow = False

    def read(self, now: float, verified: int, unverified: int, total: int) -> int:
        """On a slow line it moves by the byte. It never falls within one version, nor reaches the total early."""
        if verified < self._verified or verified == total:
            self._shown = verified
        if self._moved_at is None or verified != self._verified or not unverified:
            self._verified, self._moved_at = verified, now
        self._is_slow |= now - self._moved_at >= _STILL_S
        arrived = verified + unverified if self._is_slow else verified
        self._shown = max(verified, min(max(self._shown, arrived), total - 1))
        return self._shown
