"""Counting what the lanes to one peer have carried."""

from __future__ import annotations

from collections import Counter

from p2psync._net.lane import Lane


class Traffic:
    """Its totals only grow. Take the difference of two to learn what one transfer cost."""

    def __init__(self) -> None:
        self.open: set[Lane] = set()
        self._closed: Counter[str] = Counter()
        self._closed_late: Counter[str] = Counter()
        self._closed_sent = 0
        self._newest = self._last_earlier = -1  # numbers of the peer's messages
        self._pieces: dict[Lane, tuple[int, int]] = {}  # the message of each that is arriving, and where it began
        self._late: Counter[Lane] = Counter()

    def begin_transfer(self) -> None:
        """`received_by_path` leaves out what is yet to come of messages that have begun, such as copies of pieces."""
        self._last_earlier = self._newest

    def begin_piece(self, lane: Lane, message: int) -> None:
        self._pieces[lane], self._newest = (message, lane.consumed), max(self._newest, message)

    def end_piece(self, lane: Lane) -> None:
        self._late[lane] = self._late_bytes(lane)
        del self._pieces[lane]

    def note_restart(self) -> None:
        """The peer numbers its messages anew."""
        self._newest = self._last_earlier = -1

    def _late_bytes(self, lane: Lane) -> int:
        message, start = self._pieces.get(lane) or (-1, 0)
        return self._late[lane] + (lane.consumed - start if 0 <= message <= self._last_earlier else 0)

    def add(self, lane: Lane) -> None:
        self.open.add(lane)

    def remove(self, lane: Lane) -> None:
        self.open.remove(lane)
        self._closed[lane.path] += lane.received
        self._closed_late[lane.path] += self._late_bytes(lane)
        self._late.pop(lane, None)
        self._pieces.pop(lane, None)
        self._closed_sent += lane.sent

    @property
    def received(self) -> int:
        return self._closed.total() + sum(lane.received for lane in self.open)

    @property
    def sent(self) -> int:
        return self._closed_sent + sum(lane.sent for lane in self.open)

    def received_by_path(self) -> Counter[str]:
        counts = self._closed - self._closed_late
        for lane in self.open:
            counts[lane.path] += lane.received - self._late_bytes(lane)
        return counts
