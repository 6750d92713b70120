"""How far a member's message moves the shared weights.

Where members have all learned the same thing, their changes must be averaged: a sum would overshoot. Where each has
learned something else, a sum loses nothing. A run starts near the first case and drifts towards the second, so each
member measures how much of what the others send it has already learned itself.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from p2psync._training.averaging.method_messages import Change, Floats

# The measure looks at about so many weights, evenly spaced.
SAMPLE = 1 << 19
# It forgets this part of the past with each message of its own.
FORGET = 0.1
# The members' overlap counts so many times, and is taken as at least so much.
CAUTION = 2.0
LEAST_OVERLAP = 0.0
SKEW = 0.5


class Rate:
    def __init__(self, total: int) -> None:
        self.stride = total // SAMPLE | 1
        self._unsent: Floats | None = None
        self._common = self._heard = 0.0

    def saw(self, unsent: Floats) -> None:
        """This member's `own - shared`, at every `stride`th weight."""
        self._unsent = unsent
        self._common *= 1 - FORGET
        self._heard *= 1 - FORGET

    def heard(self, change: Change) -> None:
        """Another member's message."""
        if self._unsent is None:
            return
        if change.positions is None:
            theirs, mine = change.values[:: self.stride], self._unsent
        else:
            sampled = change.positions % self.stride == 0
            theirs, mine = change.values[sampled], self._unsent[change.positions[sampled] // self.stride]
        wide = theirs.astype(np.float64)
        self._common += float((wide * mine).sum())
        self._heard += float((wide * wide).sum())

    @property
    def overlap(self) -> float:
        return self._common / self._heard if self._heard else 1.0

    def share(self, speed: float, others: Sequence[float]) -> float:
        """From this member's part of all the work, at full overlap, up to 1 at none."""
        if not others:
            return 1.0
        # A faster member has more unsent, so the same agreement looks larger to it.
        overlap = self.overlap * (sum(others) / len(others) / speed) ** SKEW
        return speed / (speed + sum(others) * min(CAUTION * max(overlap, 0) + LEAST_OVERLAP, 1))
