"""How many bytes may be on their way to a peer, so that the link is full and its queue short. No I/O and no clock."""

from __future__ import annotations

import math
import statistics
from collections import deque

from p2psync._backoff import Backoff
from p2psync._channel.outbox import FIRST_FLIGHT

# The wait that a transfer may add to every other packet on its link. Less would leave gaps between pieces.
TARGET_QUEUE_S = 0.025
# The share of the error that one adjustment corrects. Its effect shows only in the period after next.
_GAIN = 0.6
# With next to no queue, nothing says how far away the limits are.
_GROWTH = 1.1
# Pieces that were held up behind a lost packet are confirmed all at once, so what is measured lasts this many periods.
_PERIODS = 5
# BBR that never gets enough to fill its pipe stays in its start-up, and sends bursts that overflow a queue.
_PACE = 1.4
# Giving way has cost this much of the best rate for longer than that, and the queue is still there.
_STARVED = 0.7
# Then TCP competes for this long, and for twice as long each time. The best rate is forgotten about as slowly.
_CONTEST_S = 10.0


class Window:
    """There is no limit until the round trip grows. From then on the limit holds the queue at its target.

    A queue that stays while we give way is somebody else's, or is jitter. Then the limit is lifted for a while, and
    TCP competes as usual.
    """

    def __init__(self, round_trip: float, *, bbr: bool) -> None:
        self.bbr = bbr
        self.limit = math.inf
        self.is_contested = False
        self._round_trip = round_trip
        self._target = TARGET_QUEUE_S * (_GAIN if bbr else 1)  # BBR spaces its packets evenly, and so needs less
        self._starved = self._empty = 0
        self._marks: deque[tuple[float, int, int]] = deque(maxlen=_PERIODS + 1)
        self._queues: list[float] = []
        self._wire_rate = self._best_rate = 0.0
        self._contests = Backoff(_CONTEST_S, 16 * _CONTEST_S)
        self._contest_until = -math.inf

    @property
    def pace(self) -> float:
        """The most bytes a second that all lanes together should send, or 0 for any rate."""
        return _PACE * self._wire_rate * _GROWTH**self._empty if self.bbr and self.limit < math.inf else 0.0

    def observe(self, now: float, carried: int, sent: int, queue: float, flying: int) -> None:
        """The running totals of raw bytes that were confirmed and of bytes on the wire, and how things stand now."""
        self._queues.append(queue)
        if self._marks:
            if now - self._marks[-1][0] < max(4 * TARGET_QUEUE_S, 2 * self._round_trip):
                return
            since, before, sent_before = self._marks[0]
            rate, self._wire_rate = (carried - before) / (now - since), (sent - sent_before) / (now - since)
            self._best_rate = max(rate, self._best_rate * 0.9 ** ((now - self._marks[-1][0]) / _CONTEST_S))
            if self.limit == math.inf:  # confirmations lag behind a rate that is rising
                rate = max(rate, flying / (self._round_trip + queue) / 2)
            queue, self.is_contested = statistics.fmean(self._queues), now < self._contest_until
            if not self.is_contested:
                self._adjust(now, flying, rate, queue)
            while self.limit == math.inf and len(self._marks) > 1:  # the rate may still be rising
                self._marks.popleft()
        self._marks.append((now, carried, sent))
        self._queues.clear()

    def _adjust(self, now: float, flying: int, rate: float, queue: float) -> None:
        room = _GAIN * rate * (self._target - queue)
        self._starved = self._starved + 1 if room < 0 and rate < _STARVED * self._best_rate else 0
        self._empty = min(self._empty + 1, _PERIODS) if queue < self._target / 3 else 0
        if self._starved > _PERIODS:
            self.limit, self._starved, self._best_rate = math.inf, 0, rate
            self._contest_until = now + self._contests.next()
        elif room < 0:
            least = max(4 * FIRST_FLIGHT, rate * (self._round_trip + self._target))
            self.limit = max(least, min(self.limit, flying) + room)
        else:
            self.limit = self.limit * _GROWTH ** (self._empty / 2) if self._empty > 1 else self.limit + room
