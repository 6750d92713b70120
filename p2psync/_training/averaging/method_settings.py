"""The settings of `average=`."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Averaging:
    """How members merge what they have learned. All members of a group use the settings of its founder."""

    lossless: bool = False
    """Send every weight's change in every round, as 32-bit floats. This needs a fast link."""
    outer_rate: float | None = None
    """A round moves the shared weights by this many times the members' mean change. 1 is a plain average. The default
    follows the number of members, their speeds, and how much of what they learn is the same."""

    def __post_init__(self) -> None:
        if not isinstance(self.lossless, bool):
            raise TypeError(f"lossless must be True or False, not {self.lossless!r}")
        rate = self.outer_rate
        if rate is not None and (isinstance(rate, bool) or not isinstance(rate, int | float)):
            raise TypeError(f"outer_rate must be a number or None, not {rate!r}")
        if rate is not None and not (math.isfinite(rate) and 0.01 <= rate <= 100):
            raise ValueError(f"outer_rate must be from 0.01 to 100, not {rate!r}. Leave it out to have it chosen.")
