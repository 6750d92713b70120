"""Which chunks to ask of which lane. No I/O and no clock."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Sequence

from p2psync._channel.overtaking import late_pieces, overdue
from p2psync._channel.pieces import MIN_PIECE, Split, piece_size
from p2psync._channel.requests import Availability, ChunkRequest, LaneState, bits, mean_rate, sound_lanes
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
# Where a window guards the link, lanes may ask for more, and so keep sending while a lost packet holds answers up.
_HEADROOM_IN_WINDOW = 3.0
# Chunks that this many peers hold are all equally common.
_RARITIES = 4
# A peer that is nearer than this most likely has a fast link to us, and is first asked for whole chunks.
_NEAR_S = 0.01
# Enough for all lanes together to keep TCP's slow start fed until their rates are known.
_FIRST_BYTES = 512 << 10
# Each of many far lanes has doubled its window twice before a second request can reach the donor.
_SLOW_START_BYTES = 96 << 10


def _lowest(chunks: int) -> int:
    return (chunks & -chunks).bit_length() - 1


class Schedule:
    def __init__(self, bounds: Sequence[int], missing: Sequence[int], start: int = 0, crowd: int | None = 1) -> None:
        """Among equals, chunks are asked for in order from `start`, and round."""
        self.changed = threading.Condition()
        """Threads hold it while they use the schedule, and wait on it while they have nothing to ask for."""
        self.crowd = crowd
        """How many transfers share the link. None while that may be many, and nothing has told yet."""
        self._bounds = bounds
        self._start = start
        self.missing = bits(missing)
        self._missing_bytes = sum(bounds[chunk + 1] - bounds[chunk] for chunk in missing)
        self._splits: dict[int, Split] = {}
        self._sources: list[Availability] = []
        self._lanes: list[LaneState] = []
        self._asked = 0
        self._held = [0] * _RARITIES
        self._last_stored: dict[Availability, tuple[float, int]] = {}  # when, and how many bytes

    @property
    def unverified(self) -> int:
        """The bytes that have arrived of chunks that are not whole yet."""
        with self.changed:
            heads = [lane for lane in self._lanes if lane.pending and not lane.claimed]
            arriving = sum(min(lane.received() - lane.received_before_head, lane.pending[0].size) for lane in heads)
            return arriving + sum(split.written for split in self._splits.values())

    def add_source(self, source: Availability) -> None:
        self._sources.append(source)
        self._count_sources()

    def remove_source(self, source: Availability) -> None:
        self._sources.remove(source)
        self._last_stored.pop(source, None)
        self._splits = {chunk: split for chunk, split in self._splits.items() if split.source is not source}
        self._recount()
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

    def open_lane(self, source: Availability, round_trip: float, received: Callable[[], int] = int) -> LaneState:
        self._lanes.append(LaneState(source, round_trip, received))
        return self._lanes[-1]

    def close_lane(self, lane: LaneState) -> None:
        """What it still owed is wanted again."""
        self._lanes.remove(lane)
        if lane.pending and lane.received() > lane.received_before_head:
            lane.source.largest_piece = max(MIN_PIECE, lane.pending[0].size >> 13 << 12)
        if lane.claimed and (piece := lane.pending[0]).split is not None:
            if piece.is_written:
                self._spoil(piece)
            else:  # it was damaged on the way, which says nothing against the other pieces
                piece.split.claimed.discard(piece.offset)
        for request in lane.pending:
            self._want_again(request)
        self._recount()

    def _want_again(self, piece: ChunkRequest) -> None:
        if piece.split and self._is_wanted(piece) and not self._asked_of(piece, self._lanes):
            piece.split.returned.append(range(piece.offset, piece.offset + piece.size))

    def _recount(self) -> None:
        """The pieces of a split that was dropped may still be on order, but bring nothing."""
        wholes = (request.mask for lane in self._lanes for request in lane.pending if request.split is None)
        self._asked = functools.reduce(operator.or_, wholes, bits(self._splits))

    def _is_wanted(self, piece: ChunkRequest) -> bool:
        split = piece.split
        return split is not None and self._splits.get(split.chunk) is split and piece.offset not in split.claimed

    def _asked_of(self, piece: ChunkRequest, lanes: Iterable[LaneState]) -> bool:
        others = (other for lane in lanes if lane.owed & piece.mask for other in lane.pending)
        return any(other.split is piece.split and other.offset == piece.offset for other in others)

    def _spoil(self, request: ChunkRequest) -> None:
        """The answer was claimed, and has not been stored. If it is a piece, its chunk starts over."""
        if request.split is not None and self._splits.get(request.split.chunk) is request.split:
            del self._splits[request.split.chunk]

    def top_up(self, lane: LaneState, now: float, *, singly: bool = False) -> list[ChunkRequest]:
        """The requests that this lane should send now."""
        requests = []
        while len(lane.pending) < MAX_PIPELINE and self._has_room(lane) and (request := self._next(lane, now, singly)):
            lane.ask(request, now)
            self._asked |= request.mask
            requests.append(request)
        return requests

    def _next(self, lane: LaneState, now: float, singly: bool) -> ChunkRequest | None:
        source, size = lane.source, self._piece_size(lane)
        split = next((split for split in self._splits.values() if split.source is source and split.has_unasked), None)
        if split is None:
            useful, most = self.missing & source.chunks, 0 if singly else MAX_RECORD
            if not (choice := self._rarest(useful & ~self._asked)):
                return None if lane.pending else self._relieve(lane, useful, now, most)
            if not choice & source.share and self._others_keep_up(source, now):
                return None if lane.pending else self._relieve(lane, 0, now, most)
            whole = self._cut(lane, choice & source.share or choice, min(most, size))
            if whole.size < 1.5 * size:
                return whole
            split = self._splits[whole.chunks.start] = Split(whole.chunks.start, whole.size, source)
        piece = split.take(size)
        return ChunkRequest(
            range(split.chunk, split.chunk + 1), source.remote[split.chunk], len(piece), split, piece.start
        )

    def _piece_size(self, lane: LaneState) -> int:
        if lane.source.window is None:
            return MAX_RECORD * MAX_PIPELINE  # more than any chunk
        siblings = sound_lanes(self._lanes, lane.source)
        if not (usual := mean_rate(siblings)):
            return lane.source.largest_piece if lane.round_trip < _NEAR_S else MIN_PIECE
        rate = lane.rate or (usual if lane.round_trip < _NEAR_S else 0.0)  # over a long way, TCP starts slowly
        size = piece_size(rate, usual * len(siblings), self.left * rate / usual / len(self._lanes))
        return min(size, lane.source.largest_piece)

    def _has_room(self, lane: LaneState) -> bool:
        """A lane asks again only when its next answer is whole. What is behind that must last a round trip."""
        behind = lane.backlog - lane.pending[0].size if len(lane.pending) >= _MIN_PIPELINE else -1
        window = lane.source.window
        enough = (
            (_HEADROOM_IN_WINDOW if window and window.bbr else _HEADROOM) * lane.rate * (lane.round_trip + _SLACK_S)
        )
        if window and not window.bbr and lane.is_far and window.limit == math.inf:
            enough = max(enough, _SLOW_START_BYTES)
        if behind >= max(enough, _FIRST_BYTES / max(len(self._lanes), lane.source.lanes) if window else 0):
            return False
        if window and window.bbr and lane.backlog * len(sound_lanes(self._lanes, lane.source)) >= window.limit:
            return False
        return (window is None or self.on_order(lane.source) < window.limit) and not self._has_its_share(lane)

    @property
    def left(self) -> int:
        return self._missing_bytes - sum(split.written for split in self._splits.values())

    def on_order(self, source: Availability) -> int:
        return sum(lane.backlog for lane in self._lanes if lane.source is source and not lane.silent)

    def _has_its_share(self, lane: LaneState) -> bool:
        """Whether one more request would have this lane finish after the others. Then it had better stay unasked."""
        if not lane.pending:
            return False
        busy = [other for other in self._lanes if other.pending]
        usual = mean_rate(busy) or 1.0
        begun = sum(other.source is lane.source and bool(other.pending or other.rate) for other in self._lanes)
        coming = max(0, lane.source.lanes - begun) * usual
        share = (lane.rate or usual) / sum((other.rate or usual for other in busy), coming)
        last = lane.pending[-1]
        return lane.backlog + last.size / len(last.chunks) / 2 > share * self.left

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

    def _relieve(self, idle: LaneState, useful: int, now: float, most: int) -> ChunkRequest | None:
        """Something that is asked for already, but that this idle lane would bring much sooner."""
        for piece in filter(self._is_wanted, late_pieces(idle, self._lanes, now)):
            others = (lane for lane in sound_lanes(self._lanes, idle.source) if piece not in lane.pending)
            if not self._asked_of(piece, others):
                return dataclasses.replace(piece)
        late = overdue(idle, useful, self._lanes, self._splits.values(), now, has_rivals=len(self._sources) > 1)
        return self._cut(idle, late, most) if late else None

    def _cut(self, lane: LaneState, choice: int, most: int) -> ChunkRequest:
        """The first run of these chunks that is also consecutive at the peer, as far as suits the lane."""
        limit = min(most, lane.rate * _REQUEST_S, _BUFFER_BYTES / len(self._lanes))
        bounds, remote = self._bounds, lane.source.remote
        first = _lowest(choice >> self._start << self._start or choice)
        end, following = first + 1, choice >> first + 1
        while following & 1 and remote[end] == remote[end - 1] + 1 and bounds[end + 1] - bounds[first] <= limit:
            end, following = end + 1, following >> 1
        return ChunkRequest(range(first, end), remote[first], bounds[end] - bounds[first])

    def claim(self, lane: LaneState) -> bool:
        """The lane's next answer has arrived. Whether it may be stored: not if another lane was first."""
        mask = (request := lane.pending[0]).mask
        # Only the pieces of one split may be written to a chunk's place at the same time.
        writing = (other.pending[0] for other in self._lanes if other.claimed & mask)
        if mask & ~self.missing or any(not other.split or other.split is not request.split for other in writing):
            return False
        if request.split is not None:
            if not self._is_wanted(request):
                return False
            request.split.claimed.add(request.offset)
        else:
            for chunk in request.chunks:
                self._splits.pop(chunk, None)
        lane.claimed = mask
        return True

    def claim_for_now(self, lane: LaneState) -> bool:
        """Whether the part of its next answer that has arrived may be written at once: not if it has a rival.

        `release` it before waiting for more, so that a lane that stalls holds nothing up. The whole needs a `claim`.
        """
        request = lane.pending[0]
        has_rival = any(other.owed & request.mask for other in self._lanes if other is not lane)
        return not has_rival and self._splits.keys().isdisjoint(request.chunks) and self.claim(lane)

    def release(self, lane: LaneState) -> None:
        lane.claimed = 0

    def completes(self, request: ChunkRequest) -> bool:
        """A claimed answer is written. Whether its chunks are now whole, and so are to be verified."""
        if request.split is not None:
            request.split.written, request.is_written = request.split.written + request.size, True
            request.is_last = request.split.written == request.split.size
        return request.split is None or request.is_last

    def answered(self, lane: LaneState, now: float, *, stored: bool) -> None:
        """The lane's next answer is dealt with."""
        claimed, request = lane.claimed, lane.answered(now)
        if not stored:
            if claimed:
                self._spoil(request)
            self._want_again(request)
            return self._recount()
        self._last_stored[lane.source] = now, request.size
        lane.source.largest_piece = min(2 * lane.source.largest_piece, MAX_RECORD)
        if request.split is None or request.is_last:
            self._splits.pop(request.chunks.start, None)
            self.missing &= ~request.mask
            self._missing_bytes -= self._bounds[request.chunks.stop] - self._bounds[request.chunks.start]
