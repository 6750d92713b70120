"""How far a member's message moves the shared weights.

Where members have all learned the same thing, their changes must be averaged: a sum would overshoot. Where each has
learned something else, a sum loses nothing. A run starts near the first case and drifts towards the second, so each
member measures how much of what the others send it has already learned itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from p2psync._training.averaging.method_messages import Change, Floats

# The measure looks at about so many weights, evenly spaced.
SAMPLE = 1 << 19
# It forgets this part of the past with each message of its own.
FORGET = 0.1
# The overlap counts so many times. 1.2 and 2 are about as good, and 4 loses a tenth of the gain.
CAUTION = 1.4
# With messages that carry less than this part of the weights, most of what members have in common is never sent twice.
STARVED = 1 / 256
# The overlap then counts for less, down to this. Above a half, the shares add up to under 2, so nothing blows up.
LEAST_DAMPING = 0.6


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

    def share(self, speed: float, others: Sequence[float], density: float) -> float:
        """For a message with this part of the weights. 1 without overlap, and `1 / members` with full overlap."""
        if not others:
            return 1.0
        # A faster member has more unsent, so the same agreement looks larger to it.
        overlap = min(CAUTION * max(self.overlap, 0) * math.sqrt(sum(others) / len(others) / speed), 1)
        damping = min(max(math.sqrt(density / STARVED), LEAST_DAMPING), 1)
        # What a slower member repeats, a faster one has learned better.
        return 1 / (1 + damping * overlap * sum((other / speed) ** (1 + 5 * overlap) for other in others))
