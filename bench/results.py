"""How a figure is taken, and how it is held against its target."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from bench.peers import Joiner

MB = 10**6


class Unavailable(Exception):
    """This machine lacks what a row needs."""


@dataclass(frozen=True)
class Settings:
    size: int
    runs: int


@dataclass(frozen=True)
class Result:
    """A figure beside its baseline. The target, if there is one, bounds their ratio."""

    what: str
    value: float
    against: str
    baseline: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> float:
        return self.value / self.baseline

    @property
    def met(self) -> bool | None:
        if self.at_least is None and self.at_most is None:
            return None
        return (self.at_least or 0) <= self.ratio <= (math.inf if self.at_most is None else self.at_most)


def medians(runs: int, *measures: Callable[[], float]) -> list[float]:
    """Each measure's median after a warm-up. They take turns, so a noisy minute hits all of them alike."""
    _warm_up, *rounds = ([measure() for measure in measures] for _ in range(1 + runs))
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def fetch_speed(joiner: Joiner, *, cold: bool = False) -> float:
    """MB/s of a fetch that moved every chunk."""
    timed = joiner.fetch(cold=cold)
    if timed.report.reused_bytes:
        raise AssertionError(f"the fetch did not move the whole state: {timed.report}")
    return timed.rate / MB


def plain_speed(joiner: Joiner, size: int) -> float:
    rate = joiner.plain_rate(size)
    if rate is None:
        raise AssertionError("plain TCP did not connect")
    return rate / MB
