"""How many bytes may be on order from one peer, so that the link is full and its queue short. No I/O and no clock."""

from __future__ import annotations

import math
import statistics
from collections import deque

from p2psync._backoff import Backoff
from p2psync._channel.pieces import MIN_PIECE

# The wait that a transfer may add to every other packet on its link. Less would leave gaps between requests.
TARGET_QUEUE_S = 0.025
# BBR spaces its packets evenly, and so needs less.
_BBR_QUEUE_S = 0.015
# On a slow link a single piece is a queue as long as those, and the link would idle between pieces.
_SLOW_QUEUE_S = 0.035
# The share of the error that one adjustment corrects. Its effect shows only in the period after next.
_GAIN = 0.6
# With next to no queue, nothing says how far away the limits are.
_GROWTH, _EMPTY_PERIODS = 1.1, 3
_MIN_PERIOD_S, _MIN_ANSWERS = 0.1, 3
# Answers that were held up behind a lost packet come all at once, so a rate is taken over this many periods.
_RATE_PERIODS = 5
_MIN_BYTES = 64 << 10
# BBR needs about this many round trips' worth. Slow cubic lanes need more, as their answers arrive late.
_ENOUGH_FOR_BBR = 1.5
# The pace lies between these multiples of the rate.
_TIGHT_PACE, _LOOSE_PACE = 1.2, 2.0
# Giving way has cost this much of the best rate for so many periods, and the queue is still there.
_STARVED, _STARVED_PERIODS = 0.7, 6
# The best rate is forgotten this fast, for each period, since links change.
_DECAY = 0.998
_FIRST_CONTEST_S, _LONGEST_CONTEST_S = 10.0, 160.0


class Window:
    """There is no limit until the round trip grows. From then on the limit holds the queue at its target.

    A queue that stays while we give way is somebody else's, or is jitter. Then the limit is lifted for a while, and
    TCP competes as usual.
    """

    def __init__(self, round_trip: float, *, bbr: bool) -> None:
        self.bbr = bbr
        self.limit = math.inf
        self.queue = 0.0
        """The seconds that packets have lately waited on their way here."""
        self._round_trip = round_trip
        self._bytes = self._wire_bytes = self._starved = self._empty = 0
        self._marks: deque[tuple[float, int, int]] = deque(maxlen=_RATE_PERIODS + 1)
        self._queues: list[float] = []
        self._wire_rate = self._best_rate = 0.0
        self._slack = _TIGHT_PACE * _GROWTH**3
        self._contests = Backoff(_FIRST_CONTEST_S, _LONGEST_CONTEST_S)
        self._contest_until = -math.inf

    @property
    def pace(self) -> float:
        """The most bytes a second that all lanes together should send, or 0 for any rate.

        BBR that never gets enough to fill its pipe stays in its start-up, and sends bursts that overflow a queue.
        """
        return self._slack * self._wire_rate if self.bbr and self.limit < math.inf else 0.0

    @property
    def own_queue(self) -> float:
        """The queue, unless giving way has shown that it is not ours."""
        return 0.0 if self._marks and self._marks[-1][0] < self._contest_until else self.queue

    def note(self, now: float, size: int, wire_size: int, queue: float, on_order: int) -> None:
        """An answer has come and told of this queue. `size` and `on_order`, which includes it, count raw bytes."""
        self._bytes += size
        self._wire_bytes += wire_size
        self._queues.append(queue)
        if self._marks:
            if now - self._marks[-1][0] < max(_MIN_PERIOD_S, 2 * self._round_trip) or len(self._queues) < _MIN_ANSWERS:
                return
            since, before, wire_before = self._marks[0]
            rate = (self._bytes - before) / (now - since)
            self._wire_rate = (self._wire_bytes - wire_before) / (now - since)
            self._best_rate = max(rate, _DECAY * self._best_rate)
            self.queue = statistics.fmean(self._queues)
            if now >= self._contest_until:
                self._adjust(now, on_order, rate)
            if self.limit == math.inf and self.queue < TARGET_QUEUE_S / 4:  # the rate is still rising
                while len(self._marks) > 1:
                    self._marks.popleft()
        self._marks.append((now, self._bytes, self._wire_bytes))
        self._queues.clear()

    def _adjust(self, now: float, on_order: int, rate: float) -> None:
        target = max(_BBR_QUEUE_S if self.bbr else TARGET_QUEUE_S, min(_SLOW_QUEUE_S, 2 * MIN_PIECE / max(rate, 1)))
        room = _GAIN * rate * (target - self.queue)
        self._starved = self._starved + 1 if room < 0 and rate < _STARVED * self._best_rate else 0
        self._empty = self._empty + 1 if self.queue < target / 3 else 0
        if self._starved >= _STARVED_PERIODS:
            self.limit, self._starved, self._best_rate = math.inf, 0, rate
            self._contest_until = now + self._contests.next()
        elif room < 0:
            least = max(_MIN_BYTES, rate * (self._round_trip + target))
            most = _ENOUGH_FOR_BBR * least if self.bbr and self.limit == math.inf else self.limit
            self.limit = max(least, min(most, on_order) + room)
            self._slack = max(_TIGHT_PACE, self._slack / _GROWTH)
        elif self._empty >= _EMPTY_PERIODS:
            self.limit *= _GROWTH
            self._slack = min(_LOOSE_PACE, self._slack * _GROWTH)
        else:
            self.limit += room
