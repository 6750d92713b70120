"""The reducer's end of a lane from a peer without channels, which gets each answer on the lane that asked."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
from typing import NamedTuple

import trio

from p2psync._collectives.averaging.chunks import Answer
from p2psync._collectives.averaging.payloads import HEARTBEAT_S, Payloads
from p2psync._collectives.averaging.reducer import Reducer, add_share, check_share
from p2psync._collectives.averaging.reducer_round import ReducerRound
from p2psync._errors import ProtocolError, ungrouped
from p2psync._lanes.schedule import MAX_PIPELINE
from p2psync._net.lane import Lane
from p2psync._store.served import Gone
from p2psync._wire import messages
from p2psync._wire.messages import Data, Done, Failure, Message, Share, Working


class _Owed(NamedTuple):
    round: ReducerRound
    chunk: int
    answer: Answer


class ServedLane:
    """One thread reads and one writes, so that a mean that is late holds up no share."""

    def __init__(self, reducer: Reducer, member: bytes, lane: Lane) -> None:
        self._reducer = reducer
        self._member = member
        self._lane = lane
        self._payloads = Payloads(lane)
        self._owed: queue.Queue[_Owed | Failure] = queue.Queue(MAX_PIPELINE)
        self._has_share = self._is_receiving = False

    async def serve(self, first: Message) -> None:
        """Until the lane breaks, which raises."""
        with ungrouped():
            async with trio.open_nursery() as nursery:
                for loop in (functools.partial(self._take_shares, first), self._send_answers):
                    nursery.start_soon(functools.partial(self._lane.run, loop))

    def _take_shares(self, message: Message) -> None:
        while True:
            match message:
                case Share() as share:
                    self._has_share = True
                    self._owe(self._take(share))
                    self._has_share = False
                case Done(version=round_id):
                    self._reducer.note_done(round_id, self._member)
                case Working():
                    pass
                case _:
                    self._owe(Failure(messages.UNSUPPORTED, "this key is for averaging alone"))
            message = self._lane.receive()

    def _owe(self, item: _Owed | Failure) -> None:
        try:
            self._owed.put_nowait(item)
        except queue.Full:
            raise ProtocolError(f"the peer has more than {MAX_PIPELINE} requests under way.") from None

    def _take(self, share: Share) -> _Owed | Failure:
        unread, deadline = share.size, time.monotonic() + self._reducer.patience
        try:
            while (round_ := self._reducer.find(share.round, self._member, wait=HEARTBEAT_S)) is None:
                if time.monotonic() > deadline or self._lane.aborted.is_set():
                    raise Gone
            check_share(round_, self._member, share)
            self._is_receiving = True
            data, unread = self._payloads.receive(share.size), 0
            self._is_receiving = False
            return _Owed(round_, share.chunk, add_share(round_, self._member, share, data))
        except Gone:
            failure = Failure(messages.GONE)
        except ProtocolError as error:
            failure = Failure(messages.INVALID, str(error)[:1000])
        self._payloads.skip(unread)  # hanging up on unread data would send a reset, which may overtake the reason
        return failure

    def _send_answers(self) -> None:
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
        item.round.reduction.when_final(item.chunk, (final := threading.Event()).set)
        while not final.wait(HEARTBEAT_S):
            if item.round.reduction.is_abandoned:
                return self._lane.send(Failure(messages.GONE))
            self._lane.send(Working("waiting for other members"))
        data = item.round.answer(item.chunk, item.answer)
        self._payloads.send(Data(len(data)), data)
