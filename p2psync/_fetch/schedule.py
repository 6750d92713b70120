"""Which chunks to ask of which peer. No I/O, no clock and no locks.

Sets of chunks are integers used as bit sets: fast at any size, and they never release the GIL.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from p2psync._format.manifest import CHUNK_BYTES
from p2psync._wire.messages import MAX_ORDERED, MAX_READ

# What a peer is asked for at first: one that shares the work, and one that does it alone.
_FIRST_CHUNKS, _FIRST_CHUNKS_ALONE = 2, 64
# Beyond that, as much is on order as it brings in a few round trips and this time, which covers both ends' delays.
_SLACK_S = 0.05
# Asking twice wastes bandwidth, so it must promise to be twice as soon, and to save this long.
_OVERTAKE_S = 0.25
# Chunks that this many peers hold are all equally common.
_RARITIES = 4


def bits(chunks: Iterable[int]) -> int:
    flags = bytearray()
    for chunk in chunks:
        flags.extend(bytes(max(0, chunk // 8 + 1 - len(flags))))
        flags[chunk // 8] |= 1 << chunk % 8
    return int.from_bytes(flags, "little")


def mask_of(chunks: range) -> int:
    return ((1 << len(chunks)) - 1) << chunks.start


def share_of(chunks: Iterable[int], rank: int, members: int) -> int:
    """Which of these chunks, given by their numbers at the donor, this member of a swarm fetches from it."""
    return bits(place for place, number in enumerate(chunks) if number % members == rank)


def _lowest(chunks: int) -> int:
    return (chunks & -chunks).bit_length() - 1


class Source:
    """A peer, its own number for each chunk that it holds, and what it owes."""

    def __init__(self, remote: Mapping[int, int], chunks: int | None = None) -> None:
        self.remote = remote
        self.chunks = bits(remote) if chunks is None else chunks
        self.share = -1
        """The chunks to ask of it first, because other receivers see to the rest."""
        self.round_trip = 0.0
        self.is_silent = False
        """It has stopped answering, so whatever it owes is late."""
        self.wake: Callable[[], object] = lambda: None
        """Has its transfer look at the schedule again."""
        self.owed = self.backlog = 0
        """The chunks that are on order from it, and their bytes."""
        self.orders: list[range] = []
        self.rate = 0.0
        """Zero until it has brought a chunk."""
        self.since = 0.0
        """When it last did, or was asked after owing nothing."""
        self._bytes = self._seconds = 0.0

    def note_arrival(self, size: int, now: float) -> None:
        """Chunks that were held up behind a lost packet come all at once, so the rate is of a few round trips."""
        seconds, self.since = max(now - self.since, 1e-6), now
        kept = max(math.exp(-seconds / (4 * self.round_trip + _SLACK_S)), 0.5)
        self._bytes, self._seconds = self._bytes * kept + size, self._seconds * kept + seconds
        self.rate = self._bytes / self._seconds

    def seconds_to_finish(self, now: float) -> float:
        """Of a peer that is late, expect as long again for each chunk."""
        if self.is_silent:
            return math.inf
        waited = now - self.since
        is_on_time = 0 < self.rate * waited < CHUNK_BYTES
        return self.backlog / self.rate - waited if is_on_time else waited * self.owed.bit_count()


class Schedule:
    def __init__(self, bounds: Sequence[int], missing: Sequence[int], start: int = 0, crowd: int | None = 1) -> None:
        """Among equals, chunks are asked for in order from `start`, and round."""
        self.crowd = crowd
        """How many transfers share the link. None while that may be many, and nothing has told yet."""
        self.missing = bits(missing)
        self.left = sum(bounds[chunk + 1] - bounds[chunk] for chunk in missing)
        self.sources: list[Source] = []
        self.expects_others = False
        """Whether more peers than one may come to supply."""
        self._bounds, self._start = bounds, start
        self._held = [0] * _RARITIES

    def add_source(self, source: Source) -> None:
        self.sources.append(source)
        self._count_sources()

    def remove_source(self, source: Source) -> None:
        """What it still owed is wanted again."""
        source.owed, source.backlog, source.orders = 0, 0, []
        self.sources.remove(source)
        self._count_sources()

    def update_source(self, source: Source, chunks: int) -> None:
        source.chunks = chunks
        self._count_sources()

    def _count_sources(self) -> None:
        """Entry `n` of `_held` is the chunks that more than `n` peers hold."""
        self._held = held = [0] * _RARITIES
        for source in self.sources:
            for level in range(_RARITIES - 1, 0, -1):
                held[level] |= held[level - 1] & source.chunks
            held[0] |= source.chunks

    @property
    def has_one_source(self) -> bool:
        return self.crowd == 1 == len(self.sources) and not self.expects_others

    def size_of(self, chunks: range) -> int:
        return self._bounds[chunks.stop] - self._bounds[chunks.start]

    def top_up(self, source: Source, now: float) -> list[range]:
        """The runs of chunks to ask of this peer now. Each is consecutive at the peer too."""
        first, trips = (_FIRST_CHUNKS_ALONE, 4) if self.has_one_source else (_FIRST_CHUNKS, 2)
        allowed = first * CHUNK_BYTES + source.rate * (trips * source.round_trip + _SLACK_S)
        if source.backlog > 0.75 * allowed:  # so that a fast peer gets few requests
            return []
        runs = []
        while source.backlog < allowed and source.owed.bit_count() < MAX_ORDERED - MAX_READ:
            if not (run := self._next(source, allowed - source.backlog, now)):
                break
            source.since = source.since if source.owed else now
            source.owed, source.backlog = source.owed | mask_of(run), source.backlog + self.size_of(run)
            source.orders.append(run)
            runs.append(run)
        return runs

    def _next(self, source: Source, room: float, now: float) -> range | None:
        useful = self.missing & source.chunks & ~source.owed
        asked = functools.reduce(operator.or_, (other.owed for other in self.sources), 0)
        if not (choice := self._rarest(useful & ~asked)):
            return next(self._overdue(source, useful, now), None)
        if not choice & source.share and self._others_keep_up(source, now):
            return None
        choice = choice & source.share or choice
        first = _lowest(choice >> self._start << self._start or choice)
        end, following, remote = first + 1, choice >> first + 1 & (1 << MAX_READ - 1) - 1, source.remote
        while following & 1 and remote[end] == remote[end - 1] + 1 and self.size_of(range(first, end + 1)) <= room:
            end, following = end + 1, following >> 1
        return range(first, end)

    def _others_keep_up(self, source: Source, now: float) -> bool:
        """Whether other peers bring chunks as fast as this one would.

        Then it is not asked beyond our share, which would slow the receivers that are fetching the same for all.
        """
        others = (other for other in self.sources if other is not source and other.rate)
        return source.rate > 0 and any((now - other.since) * source.rate < CHUNK_BYTES for other in others)

    def _rarest(self, chunks: int) -> int:
        """Few peers can bring these, while the rest can come from others, and are less likely to be lost."""
        return next((rare for common in self._held[1:] if (rare := chunks & ~common)), chunks)

    def _overdue(self, source: Source, useful: int, now: float) -> Iterator[range]:
        """Chunks that only peers owe that would be much later with them. Each loses what it would send last."""
        if not useful or source.is_silent:
            return
        rate = source.rate or max(other.rate for other in self.sources)  # an untried peer may be the best
        ours = (source.backlog + CHUNK_BYTES) / rate + source.round_trip if rate else math.inf
        late = dict.fromkeys(
            other for other in self.sources if other.owed and other.seconds_to_finish(now) >= 2 * ours + _OVERTAKE_S
        )
        useful &= ~functools.reduce(operator.or_, (other.owed for other in self.sources if other not in late), 0)
        for order in (order for other in late for order in reversed(other.orders)):
            if chunks := useful & mask_of(order):
                yield range(chunks.bit_length() - 1, chunks.bit_length())

    def settle(self, source: Source, chunks: range) -> None:
        """The peer owes these no longer. Those that are still missing are wanted again."""
        owed = source.owed & mask_of(chunks)
        whole = owed == mask_of(chunks)
        source.backlog -= self.size_of(chunks) if whole else sum(map(self._size, _members(owed, chunks)))
        source.owed &= ~owed
        while source.orders and not source.owed & mask_of(source.orders[0]):
            del source.orders[0]

    def store(self, chunks: range) -> None:
        """They are verified and kept."""
        self.missing &= ~mask_of(chunks)
        self.left -= self.size_of(chunks)

    def _size(self, chunk: int) -> int:
        return self._bounds[chunk + 1] - self._bounds[chunk]


def _members(mask: int, chunks: range) -> Iterator[int]:
    return (chunk for chunk in chunks if mask >> chunk & 1)
