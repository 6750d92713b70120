"""What a schedule knows: who holds which chunks, and what each lane has been asked for. No I/O and no clock.

Sets of chunks are integers used as bit sets: fast at any size, and they never release the GIL.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from p2psync._channel.pieces import Split
from p2psync._channel.window import Window
from p2psync._wire.records import MAX_RECORD

# How much of a lane's measured past counts after each request. Answers that were held up behind a lost packet come
# all at once, so it also lasts a few round trips.
_MEMORY, _MEMORY_ROUND_TRIPS = 0.75, 4


def bits(chunks: Iterable[int]) -> int:
    flags = bytearray()
    for chunk in chunks:
        flags.extend(bytes(max(0, chunk // 8 + 1 - len(flags))))
        flags[chunk // 8] |= 1 << chunk % 8
    return int.from_bytes(flags, "little")


def share_of(chunks: Iterable[int], rank: int, members: int) -> int:
    """Which of these chunks, given by their numbers at the donor, this member of a swarm fetches from it."""
    return bits(place for place, number in enumerate(chunks) if number % members == rank)


class Availability:
    """A peer, and its own number for each chunk that it holds."""

    def __init__(self, remote: Mapping[int, int], chunks: int | None = None) -> None:
        self.remote = remote
        self.chunks = bits(remote) if chunks is None else chunks
        self.share = -1
        """The chunks to ask of it first, because other receivers see to the rest."""
        self.window: Window | None = None
        """If it has one, it can also send pieces of chunks."""
        self.lanes = 1
        """How many are open to it, or soon will be. The first ones leave work for the others."""
        self.largest_piece = MAX_RECORD
        """Halved when a lane breaks in the middle of an answer, so that something fits between a link's faults."""


@dataclass(eq=False)
class ChunkRequest:
    chunks: range
    remote: int
    size: int
    split: Split | None = None
    offset: int = 0
    """Where in the chunk the piece begins, if this is one of a `split`."""
    is_written: bool = False
    is_last: bool = False
    """Whether its answer was the one that completed the chunk."""

    @property
    def mask(self) -> int:
        return ((1 << len(self.chunks)) - 1) << self.chunks.start


@dataclass(eq=False)
class LaneState:
    """A lane, as the schedule sees it. Answers come in the order of the requests."""

    source: Availability
    round_trip: float
    received: Callable[[], int]
    """The running total of its bytes."""
    is_far: bool = False
    silent: bool = False
    """Whether it has been owed an answer for a while, and has brought nothing."""
    throttled_until: Callable[[], float] = lambda: -math.inf
    """Until then it is our own `download_limit` that the lane waits for."""
    pending: deque[ChunkRequest] = field(default_factory=deque)
    owed: int = 0
    """The chunks of the pending requests."""
    backlog: int = 0
    claimed: int = 0
    received_before_head: int = 0
    head_since: float = 0.0
    """When the first pending request came to the front."""
    recent_bytes: float = 0.0
    recent_seconds: float = 0.0
    rate: float = 0.0
    """Zero until a request has been answered."""

    def ask(self, request: ChunkRequest, now: float) -> None:
        if not self.pending:
            self.head_since, self.received_before_head = now, self.received()
        self.pending.append(request)
        self.owed |= request.mask
        self.backlog += request.size

    def answered(self, now: float) -> ChunkRequest:
        request = self.pending.popleft()
        seconds = max(now - self.head_since, 1e-6)
        memory = max(_MEMORY, math.exp(-seconds / (_MEMORY_ROUND_TRIPS * self.round_trip + 1e-6)))
        self.recent_bytes = self.recent_bytes * memory + request.size
        self.recent_seconds = self.recent_seconds * memory + seconds
        self.rate = self.recent_bytes / self.recent_seconds
        self.head_since, self.received_before_head = now, self.received()
        self.owed = functools.reduce(operator.or_, (other.mask for other in self.pending), 0)
        self.backlog -= request.size
        self.claimed, self.silent = 0, False
        return request

    def arrivals(self, now: float) -> Iterator[tuple[ChunkRequest, float]]:
        """Each pending request, and how long from now its answer may take."""
        waited, head, ahead = now - self.head_since, self.pending[0].size, 0
        on_time = self.rate and self.rate * waited < head
        for request in self.pending:
            ahead += request.size
            # Of a lane that is late, expect as long again for each.
            yield request, ahead / self.rate - waited if on_time else waited * ahead / head


def mean_rate(lanes: Iterable[LaneState]) -> float:
    rates = [lane.rate for lane in lanes if lane.rate]
    return sum(rates) / len(rates) if rates else 0.0


def sound_lanes(lanes: Iterable[LaneState], source: object) -> list[LaneState]:
    return [lane for lane in lanes if lane.source is source and not lane.silent]
