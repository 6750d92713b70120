"""How long to leave the donor alone while other receivers bring its version. No I/O and no clock."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from p2psync._serve.tracker import PROMPT_S

# A neighbour that we have never reached may be out of reach. It gets this long to answer, and a dial's round trips.
_GREETING_S, _GREETING_ROUND_TRIPS = 0.3, 6


@dataclass(eq=False)
class Neighbour:
    untried: bool
    """No earlier version has waited for it in vain."""
    was_reached: bool
    chunks: int = 0
    final: bool = False
    """It will get no further chunks."""


class HeadStart:
    """A short transfer is over before receivers could share out the work. So the first fetches, and passes it on."""

    def __init__(self, now: float, missing: int, round_trip: float) -> None:
        self._began = now
        self._half = missing.bit_count() / 2
        self._greeting = _GREETING_S + _GREETING_ROUND_TRIPS * round_trip

    def lasts(self, now: float, missing: int, neighbours: Sequence[Neighbour]) -> bool:
        elapsed = now - self._began
        if elapsed >= PROMPT_S * (2 if missing.bit_count() < self._half else 1):
            return False
        return any(
            (not other.final or other.chunks & missing)
            if other.was_reached
            else other.untried and elapsed < self._greeting
            for other in neighbours
        )
