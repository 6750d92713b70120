"""Counting what the lanes to one peer have carried."""

from __future__ import annotations

from collections import Counter

from p2psync._net.lane import Lane


class Traffic:
    """Its totals only grow. Take the difference of two to learn what one transfer cost."""

    def __init__(self) -> None:
        self.open: set[Lane] = set()
        self._closed: Counter[str] = Counter()
        self._closed_sent = 0

    def add(self, lane: Lane) -> None:
        self.open.add(lane)

    def remove(self, lane: Lane) -> None:
        self.open.remove(lane)
        self._closed[lane.path] += lane.received
        self._closed_sent += lane.sent

    @property
    def received(self) -> int:
        return self._closed.total() + sum(lane.received for lane in self.open)

    @property
    def sent(self) -> int:
        return self._closed_sent + sum(lane.sent for lane in self.open)

    def received_by_path(self) -> Counter[str]:
        counts = self._closed.copy()
        for lane in self.open:
            counts[lane.path] += lane.received
        return counts
