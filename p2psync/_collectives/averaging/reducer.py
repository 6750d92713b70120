"""A member's rounds as a reducer, and the shares that it takes for them."""

from __future__ import annotations

import collections
import math
import threading
from collections.abc import Callable

from p2psync._collectives.averaging.chunks import Answer
from p2psync._collectives.averaging.messages import Share
from p2psync._collectives.averaging.reducer_round import ReducerRound
from p2psync._errors import ProtocolError
from p2psync._store.served import Gone

# A sender that asks after one of these is refused at once, and not kept waiting for a round that is yet to begin.
_ROUNDS_REMEMBERED = 64


class Reducer:
    """Any thread may use it."""

    def __init__(self, is_expecting: Callable[[bytes], bool]) -> None:
        """A sender waits for an unknown round while one `is_expecting` it."""
        self._is_expecting = is_expecting
        self._lock = threading.Lock()
        self.rounds: dict[bytes, ReducerRound] = {}
        self._past: collections.deque[bytes] = collections.deque(maxlen=_ROUNDS_REMEMBERED)

    def open(self, round_: ReducerRound) -> None:
        with self._lock:
            self.rounds[round_.round.id] = round_

    def close(self, round_: ReducerRound) -> None:
        with self._lock:
            if self.rounds.pop(round_.round.id, None):
                self._past.append(round_.round.id)
        round_.over.set()

    def find(self, round_id: bytes, member: bytes) -> ReducerRound | None:
        """None if the round may yet begin. Raises `Gone` if it is over for this member, or will never be."""
        with self._lock:
            if round_id not in self.rounds and (round_id in self._past or not self._is_expecting(round_id)):
                raise Gone
            round_ = self.rounds.get(round_id)
        if round_ is not None and member not in round_.senders:
            raise Gone
        return round_

    def note_done(self, round_id: bytes, member: bytes) -> None:
        if (round_ := self.rounds.get(round_id)) and member in round_.senders:
            round_.senders[member].done = True


def check_share(round_: ReducerRound, member: bytes, share: Share) -> None:
    """Before its payload is read."""
    round_.senders[member].started = True
    if share.layout != round_.round.layout:
        raise ProtocolError("it cuts the tensors into other parts. Give all peers the same compression")
    if not (0 <= share.chunk < len(round_.chunks) and 0 <= share.weight < math.inf):
        raise ProtocolError("there is no such chunk, or the weight is invalid")
    check_size(share.size, round_.round.coding.limit(round_.chunks[share.chunk]))


def check_size(size: int, limit: int) -> None:
    if not 0 <= size <= limit:
        raise ProtocolError(f"the peer sent {size:,} bytes where at most {limit:,} may come.")


def add_share(round_: ReducerRound, member: bytes, share: Share, data: memoryview) -> Answer:
    """Raises `Gone` if it can no longer count."""
    values, answer = round_.round.coding.read(round_.chunks[share.chunk], data, share.weight)
    round_.reduction.add(member, share.chunk, (values, share.weight))
    return answer
