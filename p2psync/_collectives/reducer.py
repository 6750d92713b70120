"""The reducer's end of the lanes: taking shares, and answering each with its chunk's mean."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import trio

from p2psync._collectives.chunks import Answer
from p2psync._collectives.payloads import HEARTBEAT_S, Payloads
from p2psync._collectives.reducer_round import ReducerRound
from p2psync._errors import ProtocolError, ungrouped
from p2psync._lanes.schedule import MAX_PIPELINE
from p2psync._net.lane import Lane
from p2psync._store.served import Gone
from p2psync._wire import messages
from p2psync._wire.messages import Data, Done, Failure, Share, Working

# A share for one of these is refused at once, and not kept waiting for a round that is yet to begin.
_ROUNDS_REMEMBERED = 64


class Reducer:
    def __init__(self, is_expecting: Callable[[bytes], bool], patience: float | None) -> None:
        """A share for an unknown round waits for it, while one `is_expecting` and for at most `patience` seconds."""
        self._is_expecting = is_expecting
        self._patience = patience or math.inf
        self._changed = threading.Condition()
        self.rounds: dict[bytes, ReducerRound] = {}
        self._past: collections.deque[bytes] = collections.deque(maxlen=_ROUNDS_REMEMBERED)
        self._lanes: dict[Lane, bytes] = {}

    def open(self, hosting: ReducerRound) -> None:
        with self._changed:
            self.rounds[hosting.round.id] = hosting
            self._changed.notify_all()

    def close(self, hosting: ReducerRound) -> None:
        with self._changed:
            if self.rounds.pop(hosting.round.id, None):
                self._past.append(hosting.round.id)
        hosting.over.set()

    def find(self, round_id: bytes, lane: Lane) -> ReducerRound:
        """Blocks. Raises `Gone`."""
        deadline = time.monotonic() + self._patience
        with self._changed:
            while round_id not in self.rounds:
                hopeless = round_id in self._past or not self._is_expecting(round_id) or time.monotonic() > deadline
                if hopeless or lane.aborted.is_set():
                    raise Gone
                self._changed.wait(HEARTBEAT_S)
            return self.rounds[round_id]

    def activity(self, member: bytes) -> tuple[int, int]:
        """A number that changes when bytes come from the member, and its open lanes."""
        counts = [lane.received for lane, owner in self._lanes.items() if owner == member]
        return sum(counts), len(counts)

    def hang_up(self) -> None:
        for lane in self._lanes:
            lane.abort()

    async def serve(self, member: bytes, lane: Lane) -> None:
        """Until the lane breaks, which raises."""
        served = _ServedLane(self, member, lane)
        self._lanes[lane] = member
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    for loop in (served.take_shares, served.send_answers):
                        nursery.start_soon(functools.partial(lane.run, loop))
        finally:
            del self._lanes[lane]


class _Owed(NamedTuple):
    hosting: ReducerRound
    chunk: int
    answer: Answer


class _ServedLane:
    """One thread reads and one writes, so that a mean that is late holds up no share."""

    def __init__(self, reducer: Reducer, member: bytes, lane: Lane) -> None:
        self._reducer = reducer
        self._member = member
        self._lane = lane
        self._payloads = Payloads(lane)
        self._owed: queue.Queue[_Owed | Failure] = queue.Queue(MAX_PIPELINE)
        self._has_share = self._is_receiving = False

    def take_shares(self) -> None:
        while True:
            match self._lane.receive():
                case Share() as share:
                    self._has_share = True
                    self._owe(self._take(share))
                    self._has_share = False
                case Done(version=round_id):
                    self._note_done(round_id)
                case Working():
                    pass
                case _:
                    self._owe(Failure(messages.UNSUPPORTED, "this key is for averaging alone"))

    def _note_done(self, round_id: bytes) -> None:
        if (hosting := self._reducer.rounds.get(round_id)) and self._member in hosting.senders:
            hosting.senders[self._member].done = True

    def _owe(self, item: _Owed | Failure) -> None:
        try:
            self._owed.put_nowait(item)
        except queue.Full:
            raise ProtocolError(f"the peer has more than {MAX_PIPELINE} requests under way.") from None

    def _take(self, share: Share) -> _Owed | Failure:
        unread = share.size
        try:
            hosting = self._reducer.find(share.round, self._lane)
            if self._member not in hosting.senders:
                raise Gone
            hosting.senders[self._member].started = True
            if share.layout != hosting.round.layout:
                raise ProtocolError("it cuts the tensors into other parts. Give all peers the same compression")
            if not (0 <= share.chunk < len(hosting.chunks) and 0 <= share.weight < math.inf):
                raise ProtocolError("there is no such chunk, or the weight is invalid")
            chunk, coding = hosting.chunks[share.chunk], hosting.round.coding
            self._is_receiving = True
            data, unread = self._payloads.receive(share.size, coding.limit(chunk)), 0
            self._is_receiving = False
            values, answer = coding.read(chunk, data, share.weight)
            hosting.reduction.add(self._member, share.chunk, values, share.weight)
            return _Owed(hosting, share.chunk, answer)
        except Gone:
            failure = Failure(messages.GONE)
        except ProtocolError as error:
            failure = Failure(messages.INVALID, str(error)[:1000])
        self._payloads.skip(unread)  # hanging up on unread data would send a reset, which may overtake the reason
        return failure

    def send_answers(self) -> None:
        heard = 0
        while not self._lane.aborted.is_set():
            with contextlib.suppress(queue.Empty):
                self._answer(self._owed.get(timeout=HEARTBEAT_S))
                continue
            # A share that has stopped arriving gets no heartbeat, so that its sender tries another lane.
            if self._has_share and not (self._is_receiving and heard == self._lane.received):
                self._lane.send(Working("taking a share"))
            heard = self._lane.received

    def _answer(self, item: _Owed | Failure) -> None:
        if isinstance(item, Failure):
            return self._lane.send(item)
        reduction = item.hosting.reduction
        try:
            while not reduction.wait(item.chunk, HEARTBEAT_S):
                self._lane.send(Working("waiting for other members"))
            mean = reduction.mean(item.chunk)
            data = b"" if mean is None else item.answer(mean)
        except Gone:
            return self._lane.send(Failure(messages.GONE))
        self._payloads.send(Data(len(data)), data)
