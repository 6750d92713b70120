"""Whether a save's weights go on from the last save's, by a small sample of each. It does no I/O.

Training moves weights a little at a time, so the nearest earlier save is the last one. The weights of a job that
starts over are nearer to an early save, or like none at all.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Sample = npt.NDArray[np.float64]
# Fewer values that have changed may agree by chance.
_MIN_MOVED = 64
_MIN_CORRELATION = 0.5
# In a random walk the last save is at 0.7 of the distance to the one before it. From afar, both are as far.
_CLEARLY_NEARER = 0.9
# A trail keeps this many points from its start, and as many from its end.
_ENDS = 4


class Verdict(enum.Enum):
    GOES_ON = enum.auto()
    BREAKS = enum.auto()
    ALIKE = enum.auto()
    """Like the last, as a new run from the same weights would be too."""
    UNKNOWN = enum.auto()


class Point(NamedTuple):
    sample: Sample
    saves: int
    """How many its run has made, as far as they were seen."""
    verdict: Verdict


Trail = tuple[Point, ...]


def extended(trail: Trail, sample: Sample) -> Trail:
    """It ends in the new save's point, after those that led to it."""
    point = _place(trail, sample) if trail else Point(sample, 1, Verdict.UNKNOWN)
    before = [earlier for earlier in trail if earlier.saves < point.saves]
    return (*before[:_ENDS], *before[_ENDS:][-_ENDS:], point)


def _place(trail: Trail, sample: Sample) -> Point:
    last = trail[-1]
    if last.sample.shape != sample.shape or (moved := sample != last.sample).sum() < _MIN_MOVED:
        return Point(sample, last.saves + 1, Verdict.UNKNOWN)
    if not _are_alike(sample[moved], last.sample[moved]):
        # Saves may lie so far apart that none is like the last. Then this tells nothing.
        if last.verdict in (Verdict.GOES_ON, Verdict.ALIKE):
            return Point(sample, 1, Verdict.BREAKS)
        return Point(sample, last.saves + 1, Verdict.UNKNOWN)

    def distance(point: Point) -> float:
        return float(np.linalg.norm(sample[moved] - point.sample[moved]))

    others = [point for point in trail[:-1] if point.sample.shape == sample.shape and distance(point) != distance(last)]
    rival = min(others, key=distance, default=None)
    if rival is not None and distance(rival) < distance(last):
        return Point(sample, rival.saves, Verdict.BREAKS)
    is_clear = rival is not None and distance(last) < _CLEARLY_NEARER * distance(rival)
    return Point(sample, last.saves + 1, Verdict.GOES_ON if is_clear else Verdict.ALIKE)


def _are_alike(one: Sample, other: Sample) -> bool:
    if not (np.isfinite(one).all() and np.isfinite(other).all()):
        return False
    one, other = one - one.mean(), other - other.mean()
    return bool(one @ other >= _MIN_CORRELATION * np.linalg.norm(one) * np.linalg.norm(other))
