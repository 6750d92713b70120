"""Which chunks to ask of which lane. No I/O and no clock.

Sets of chunks are integers used as bit sets: fast at any size, and they never release the GIL.
"""

from __future__ import annotations

import functools
import operator
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from p2psync._wire.records import MAX_RECORD

# A request takes about this long to arrive: fast lanes get few large ones, and slow lanes lose little.
_REQUEST_S = 0.1
# The requests being received by all lanes together, each of which needs a buffer.
_BUFFER_BYTES = 32 << 20
# The next request must already be there when the donor finishes one.
_MIN_PIPELINE = 2
# So few requests always fit the socket's buffer, so writing them never waits for a donor that is writing too.
MAX_PIPELINE = 64
# Added to the round trip, for the scheduling delays at both ends.
_SLACK_S = 0.05
# The rate is that of the past, and the lane must be able to show a higher one.
_HEADROOM = 1.5
# Asking twice wastes bandwidth, so it must promise to be this many times sooner, and to save this long.
_OVERTAKE_FACTOR, _OVERTAKE_S = 2.0, 0.25
# How much of a lane's measured past counts after each request.
_MEMORY = 0.75
# Chunks that this many peers hold are all equally common.
_RARITIES = 4


def bits(chunks: Iterable[int]) -> int:
    flags = bytearray()
    for chunk in chunks:
        flags.extend(bytes(max(0, chunk // 8 + 1 - len(flags))))
        flags[chunk // 8] |= 1 << chunk % 8
    return int.from_bytes(flags, "little")


def share_of(chunks: Iterable[int], rank: int, members: int) -> int:
    """Which of these chunks, given by their numbers at the donor, this member of a swarm fetches from it."""
    return bits(place for place, number in enumerate(chunks) if number % members == rank)


def _lowest(chunks: int) -> int:
    return (chunks & -chunks).bit_length() - 1


class Availability:
    """A peer, and its own number for each chunk that it holds."""

    def __init__(self, remote: Mapping[int, int], chunks: int | None = None) -> None:
        self.remote = remote
        self.chunks = bits(remote) if chunks is None else chunks
        self.share = -1
        """The chunks to ask of it first, because other receivers see to the rest."""


@dataclass(eq=False)
class Request:
    chunks: range
    remote: int
    size: int

    @property
    def mask(self) -> int:
        return ((1 << len(self.chunks)) - 1) << self.chunks.start


@dataclass(eq=False)
class LaneState:
    """A lane, as the schedule sees it. Answers come in the order of the requests."""

    source: Availability
    round_trip: float
    silent: bool = False
    """Whether it has been owed an answer for a while, and has brought nothing."""
    pending: deque[Request] = field(default_factory=deque)
    owed: int = 0
    """The chunks of the pending requests. None is in two of them."""
    claimed: int = 0
    head_since: float = 0.0
    """When the first pending request came to the front."""
    recent_bytes: float = 0.0
    recent_seconds: float = 0.0

    @property
    def rate(self) -> float:
        """Zero until a request has been answered."""
        return self.recent_bytes / self.recent_seconds if self.recent_seconds else 0.0

    @property
    def backlog(self) -> int:
        return sum(request.size for request in self.pending)

    def arrivals(self, now: float) -> Iterator[tuple[Request, float]]:
        """Each pending request, and how long from now its answer may take."""
        waited, head, ahead = now - self.head_since, self.pending[0].size, 0
        on_time = self.rate and self.rate * waited < head
        for request in self.pending:
            ahead += request.size
            # Of a lane that is late, expect as long again for each.
            yield request, ahead / self.rate - waited if on_time else waited * ahead / head


def _mean_rate(lanes: Iterable[LaneState]) -> float:
    rates = [lane.rate for lane in lanes if lane.rate]
    return sum(rates) / len(rates) if rates else 0.0


class Schedule:
    def __init__(self, bounds: Sequence[int], missing: Iterable[int], start: int = 0, crowd: int | None = 1) -> None:
        """Among equals, chunks are asked for in order from `start`, and round."""
        self.changed = threading.Condition()
        """Threads hold it while they use the schedule, and wait on it while they have nothing to ask for."""
        self.crowd = crowd
        """How many transfers share the link. None while that may be many, and nothing has told yet."""
        self._bounds = bounds
        self._start = start
        self.missing = bits(missing)
        self._sources: list[Availability] = []
        self._lanes: list[LaneState] = []
        self._asked = 0
        self._held = [0] * _RARITIES
        self._last_stored: dict[Availability, tuple[float, int]] = {}  # when, and how many bytes

    def add_source(self, source: Availability) -> None:
        self._sources.append(source)
        self._count_sources()

    def remove_source(self, source: Availability) -> None:
        self._sources.remove(source)
        self._last_stored.pop(source, None)
        self._count_sources()

    def update_source(self, source: Availability, chunks: int) -> None:
        source.chunks = chunks
        self._count_sources()

    def _count_sources(self) -> None:
        """Entry `n` of `_held` is the chunks that more than `n` peers hold."""
        self._held = held = [0] * _RARITIES
        for source in self._sources:
            for level in range(_RARITIES - 1, 0, -1):
                held[level] |= held[level - 1] & source.chunks
            held[0] |= source.chunks

    @property
    def sources(self) -> int:
        return len(self._sources)

    def open_lane(self, source: Availability, round_trip: float) -> LaneState:
        self._lanes.append(LaneState(source, round_trip))
        return self._lanes[-1]

    def close_lane(self, lane: LaneState) -> None:
        """What it still owed is wanted again."""
        self._lanes.remove(lane)
        self._recount()

    def _recount(self) -> None:
        self._asked = functools.reduce(operator.or_, (lane.owed for lane in self._lanes), 0)

    def top_up(self, lane: LaneState, now: float, *, singly: bool = False) -> list[Request]:
        """The requests that this lane should send now."""
        requests = []
        while len(lane.pending) < MAX_PIPELINE and self._has_room(lane):
            useful = self.missing & lane.source.chunks
            choice = self._rarest(useful & ~self._asked)
            if choice and not choice & lane.source.share and self._others_keep_up(lane.source, now):
                break
            choice = choice & lane.source.share or choice or (0 if lane.pending else self._overdue(lane, useful, now))
            if not choice:
                break
            request = self._cut(lane, choice, 0 if singly else MAX_RECORD)
            if not lane.pending:
                lane.head_since = now
            lane.pending.append(request)
            lane.owed |= request.mask
            self._asked |= request.mask
            requests.append(request)
        return requests

    def _has_room(self, lane: LaneState) -> bool:
        """A lane asks again only when its next answer is whole. What is behind that must last a round trip."""
        behind = lane.backlog - lane.pending[0].size if len(lane.pending) >= _MIN_PIPELINE else -1
        return behind < _HEADROOM * lane.rate * (lane.round_trip + _SLACK_S) and not self._has_its_share(lane)

    def _has_its_share(self, lane: LaneState) -> bool:
        """Whether one more chunk would have this lane finish after the others. Then it had better stay unasked."""
        if not lane.pending:
            return False
        busy = [other for other in self._lanes if other.pending]
        usual = _mean_rate(busy) or 1.0
        share = (lane.rate or usual) / sum(other.rate or usual for other in busy)
        return lane.owed.bit_count() + 0.5 > share * self.missing.bit_count()

    def _others_keep_up(self, source: Availability, now: float) -> bool:
        """Whether other peers bring chunks as fast as this one would.

        Then it is not asked beyond our share, which would slow the receivers that are fetching the same for all.
        """
        rate = sum(lane.rate for lane in self._lanes if lane.source is source)
        latest = (entry for other, entry in self._last_stored.items() if other is not source)
        return rate > 0 and any((now - at) * rate < size for at, size in latest)

    def _rarest(self, chunks: int) -> int:
        """Few peers can bring these, while the rest can come from others, and are less likely to be lost."""
        return next((rare for common in self._held[1:] if (rare := chunks & ~common)), chunks)

    def _overdue(self, idle: LaneState, useful: int, now: float) -> int:
        """Chunks that are asked for already, but that this idle lane would bring much sooner."""
        late = timely = 0
        rivals = [other for other in self._lanes if other.owed & useful]
        if not rivals:
            return 0
        # An untried lane is like the others to its peer, and an untried peer may be the best.
        siblings = [lane for lane in self._lanes if lane.source is idle.source]
        rate = idle.rate or _mean_rate(siblings) or max(lane.rate for lane in self._lanes)
        # While most lanes to a peer are busy, asking it twice only takes from the link what the first answer needs.
        has_room = 2 * sum(bool(lane.pending) for lane in siblings) <= len(siblings)
        for other in rivals:
            silent, may_race = other.silent, has_room or other.source is not idle.source
            for request, seconds in other.arrivals(now):
                own_time = request.size / rate + idle.round_trip if rate else float("inf")
                if silent or (may_race and seconds > _OVERTAKE_FACTOR * own_time + _OVERTAKE_S):
                    late |= request.mask
                else:
                    timely |= request.mask
        return useful & late & ~timely

    def _cut(self, lane: LaneState, choice: int, most: int) -> Request:
        """The first run of these chunks that is also consecutive at the peer, as far as suits the lane."""
        limit = min(most, lane.rate * _REQUEST_S, _BUFFER_BYTES / len(self._lanes))
        bounds, remote = self._bounds, lane.source.remote
        first = _lowest(choice >> self._start << self._start or choice)
        end, following = first + 1, choice >> first + 1
        while following & 1 and remote[end] == remote[end - 1] + 1 and bounds[end + 1] - bounds[first] <= limit:
            end, following = end + 1, following >> 1
        return Request(range(first, end), remote[first], bounds[end] - bounds[first])

    def claim(self, lane: LaneState) -> bool:
        """The lane's next answer has arrived. Whether it may be stored: not if another lane was first."""
        mask = lane.pending[0].mask
        if mask & ~self.missing or any(mask & other.claimed for other in self._lanes):
            return False
        lane.claimed = mask
        return True

    def answered(self, lane: LaneState, now: float, *, stored: bool) -> None:
        """The lane's next answer is dealt with."""
        request = lane.pending.popleft()
        lane.recent_bytes = lane.recent_bytes * _MEMORY + request.size
        lane.recent_seconds = lane.recent_seconds * _MEMORY + max(now - lane.head_since, 1e-6)
        lane.head_since = now
        lane.owed &= ~request.mask
        lane.claimed, lane.silent = 0, False
        if stored:
            self.missing &= ~request.mask
            self._last_stored[lane.source] = now, request.size
        else:
            self._recount()
