"""How long to pause before trying again. No I/O and no clock."""

from __future__ import annotations

import math
import random

# Peers that failed together must not all come back in the same instant.
_JITTER = 0.25
_random = random.SystemRandom()  # leaves a training run's seeded generator alone


class Backoff:
    """Pauses that double from `first` to `longest` seconds, each shortened a little at random."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = self._pause = first
        self._longest = longest

    def next(self, at_most: float = math.inf) -> float:
        """The pause after one more failure. A caller that is in a hurry just now gives `at_most`."""
        pause = min(self._pause, self._longest, at_most)
        self._pause = 2 * pause
        return pause * _random.uniform(1 - _JITTER, 1)

    def reset(self) -> None:
        """It has worked."""
        self._pause = self._first
