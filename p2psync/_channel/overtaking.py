"""Which chunks are worth asking for twice, because an idle lane would bring them much sooner. No I/O and no clock."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from p2psync._channel.pieces import Split
from p2psync._channel.requests import ChunkRequest, LaneState, mean_rate, sound_lanes

# Asking twice wastes bandwidth, so it must promise to be this many times sooner, and to save this long.
_OVERTAKE_FACTOR, _OVERTAKE_S = 2.0, 0.25
# With no more than this share of the lanes at work, the link has room for a piece to come twice.
_TAIL_SHARE = 0.5


def overdue(
    idle: LaneState, useful: int, lanes: Sequence[LaneState], splits: Iterable[Split], now: float, *, has_rivals: bool
) -> int:
    """Of the `useful` chunks, those to ask of the idle lane too. It `has_rivals` if there are other peers."""
    source = idle.source
    siblings = [lane for lane in lanes if lane.source is source]
    # Asking a peer twice takes from the link what the first answer needs. It is done only with a peer that cannot
    # cut its answers small, once most of its lanes are idle.
    races_itself = source.window is None and 2 * sum(bool(lane.pending) for lane in siblings) <= len(siblings)
    if not (races_itself or has_rivals or any(lane.silent for lane in siblings)):
        return 0
    # An untried lane is like the others to its peer, and an untried peer may be the best.
    rate = idle.rate or mean_rate(siblings) or max(lane.rate for lane in lanes)

    def is_late(size: int, seconds: float) -> bool:
        return rate > 0 and seconds > _OVERTAKE_FACTOR * (size / rate + idle.round_trip) + _OVERTAKE_S

    late = timely = 0
    for other in (lane for lane in lanes if lane.owed & useful):
        may_race = (races_itself or other.source is not source) and other.throttled_until() < now
        for request, seconds in other.arrivals(now):
            if request.split is None:
                if other.silent or (may_race and is_late(request.size, seconds)):
                    late |= request.mask
                else:
                    timely |= request.mask
            elif may_race and (other.silent or is_late(request.split.size, seconds)):
                late |= request.mask
    for split in splits:
        if split.source is not source and split.has_unasked:
            sound = sound_lanes(lanes, split.source)
            theirs = sum(lane.rate for lane in sound)
            if not sound or (theirs and is_late(split.size, (split.size - split.written) / theirs)):
                late |= 1 << split.chunk
    return useful & late & ~timely


def late_pieces(idle: LaneState, lanes: Sequence[LaneState], now: float) -> Iterator[ChunkRequest]:
    """Those that the same peer owes on a silent lane, or at the end of a fetch on one that a lost packet holds up."""
    siblings = [lane for lane in lanes if lane.source is idle.source]
    busy = [lane for lane in siblings if lane.pending]
    is_tail = idle.is_far and len(busy) <= _TAIL_SHARE * len(siblings)
    for other in busy:
        if other.silent:
            yield from other.pending
        elif is_tail and idle.rate and other.throttled_until() < now:
            for request, seconds in other.arrivals(now):
                if seconds > max(idle.round_trip, request.size / idle.rate) + idle.round_trip / 2:
                    yield request
