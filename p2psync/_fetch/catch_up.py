"""When to go after a donor that has moved on during a download, and when to give up. No I/O and no clock."""

from __future__ import annotations

from p2psync._text import format_bytes

# A version that took less than this to get is about as fresh as the next one would be.
_FRESH_S = 1.0
# One round that gains nothing may only have been unlucky with the donor's timing.
_FRUITLESS_ROUNDS = 2
# After losing this many versions in a row without getting any closer, a fetch never will.
_FUTILE_EVICTIONS = 8


class CatchUpPolicy:
    def __init__(self) -> None:
        self._least_lag: int | None = None
        self._fruitless = 0

    def is_worthwhile(self, seconds: float) -> bool:
        """Whether to look how far the donor has got, after a round that took this long."""
        return seconds >= _FRESH_S

    def objection(self, lag: int, seconds: float, wire_bytes: int) -> str | None:
        """Why another round is futile, if it is. The donor gained `lag` steps during the last one."""
        if self._least_lag is None or lag < self._least_lag:
            self._least_lag, self._fruitless = lag, 0
            return None
        self._fruitless += 1
        if self._fruitless < _FRUITLESS_ROUNDS:
            return None
        rate = wire_bytes / seconds
        return (
            f"a round of deltas is {format_bytes(wire_bytes)} and takes {seconds:.1f} s, in which the peer makes {lag} "
            f"more steps. Keeping up takes over {format_bytes(rate * lag)}/s, "
            f"and this link gives {format_bytes(rate)}/s"
        )


class EvictionGuard:
    """Tells a fetch that is gaining on a donor's ever newer versions from one that never will."""

    def __init__(self) -> None:
        self._best = -1
        self._since = 0.0
        self._losses = 0

    def is_futile(self, held: int, now: float, patience: float) -> bool:
        """A version was lost, of which this much had been kept from those before."""
        if held > self._best:
            self._best, self._since, self._losses = held, now, 0
        self._losses += 1
        return self._losses >= _FUTILE_EVICTIONS and now - self._since >= patience
