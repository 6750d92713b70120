"""The last rounds, kept for this member's own training thread and for members that have missed them."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from p2psync._training.averaging.messages import Mark, Offer, Round

# An offer counts only while the round before it is held, and the leader may be one round further by the time it comes.
_LEAST_KEPT = 2
_BYTES_PER_OFFER = 1 << 10  # besides its payload


class Entry(NamedTuple):
    round: Round
    offers: tuple[Offer, ...]
    mark: Mark
    """Where it leads."""

    @property
    def size(self) -> int:
        return sum(len(offer.payload) + _BYTES_PER_OFFER for offer in self.offers)


class History:
    def __init__(self, start: Mark, limit: int) -> None:
        """It keeps about `limit` bytes."""
        self.start = self.head = start
        self._limit, self._size = limit, 0
        self._entries: deque[Entry] = deque()
        self._numbers = {start.id: start.round}
        self._serials: dict[bytes, int] = {}
        self._last_rounds: dict[bytes, int] = {}

    def __contains__(self, id_: bytes) -> bool:
        return id_ in self._numbers

    def after(self, id_: bytes) -> list[Entry]:
        return list(itertools.islice(reversed(self._entries), self.head.round - self._numbers[id_]))[::-1]

    def has_merged(self, offer: Offer) -> bool:
        """It, or a later one of its author's."""
        return self._serials.get(offer.author, -1) >= offer.serial

    def rounds_without(self, author: bytes) -> float:
        return self.head.round - self._last_rounds.get(author, -math.inf)

    def may_merge(self, offer: Offer) -> bool:
        """All rounds since it was made are known here, so it is certain not to count twice."""
        return offer.base in self and not self.has_merged(offer)

    def append(self, round_: Round, offers: Sequence[Offer]) -> None:
        head = self.head
        work, run_step = sum(offer.steps for offer in offers), max(offer.run_step for offer in offers)
        self.head = head = Mark(head.round + 1, round_.id, head.work + work, max(head.run_step, run_step))
        self._entries.append(entry := Entry(round_, tuple(offers), head))
        self._numbers[head.id] = head.round
        self._serials |= {offer.author: offer.serial for offer in offers}
        self._last_rounds |= {offer.author: head.round for offer in offers}
        self._size += entry.size
        while self._size > self._limit and len(self._entries) > _LEAST_KEPT:
            del self._numbers[self.start.id]
            oldest = self._entries.popleft()
            self.start, self._size = oldest.mark, self._size - oldest.size
