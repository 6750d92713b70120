"""A chunk that comes in pieces, so that no slow lane has to bring the whole of it. No I/O and no clock."""

from __future__ import annotations

from dataclasses import dataclass, field

# A smaller piece would cost more in calls, and in the codec's tables, than it saves in waiting.
MIN_PIECE = 32 << 10
# A piece takes the link at most this long, so that a queue can be dosed, and its lane at most that long, so that the
# lanes finish together.
_LINK_S, _LANE_S = 0.01, 0.3
# Towards the end pieces shrink, though not below this much of a lane's time.
_LAST_S = 0.02


def piece_size(lane_rate: float, peer_rate: float, share: float) -> int:
    """`share` is the lane's part of the bytes that are still missing. The result is a multiple of a page."""
    size = min(peer_rate * _LINK_S, lane_rate * _LANE_S, max(share / 4, lane_rate * _LAST_S))
    return max(MIN_PIECE, int(size) >> 12 << 12)


@dataclass(eq=False)
class Split:
    """All the pieces of a chunk come from one peer, which is then the one to blame if the hash is wrong."""

    chunk: int
    size: int
    source: object
    cut: int = 0
    """Everything before this offset has been asked for."""
    returned: list[range] = field(default_factory=list)
    """Pieces to ask for again."""
    claimed: set[int] = field(default_factory=set)
    """The offsets of the pieces that have arrived."""
    written: int = 0
    buffer: memoryview | None = None
    """Where the workers put the pieces."""
    base: memoryview | None = None
    has_delta: bool = False
    """Whether one of them relied on bytes of ours, which may have changed."""

    @property
    def has_unasked(self) -> bool:
        return bool(self.returned) or self.cut < self.size

    def take(self, size: int) -> range:
        """The next piece to ask for. It leaves no sliver behind."""
        is_new = not self.returned
        rest = range(self.cut, self.size) if is_new else self.returned.pop()
        piece = rest if 1.5 * size > len(rest) else rest[:size]
        if is_new:
            self.cut = piece.stop
        elif piece != rest:
            self.returned.append(rest[size:])
        return piece
