"""A receiving lane's worker thread: ask, receive, decode, verify, store."""

from __future__ import annotations

import mmap
import threading
import time
from collections import deque
from collections.abc import Callable

from p2psync._codec import Codec, CodecError
from p2psync._errors import ProtocolError
from p2psync._net.lane import Lane, receive_buffer_size
from p2psync._state.assembly import Assembly, Base, WrongChunk
from p2psync._transfer.codec_choice import CodecChoice
from p2psync._transfer.donor import TICK_S, reject
from p2psync._transfer.schedule import Flow, Request, Schedule
from p2psync._wire.messages import Data, Read
from p2psync._wire.records import MAX_RECORD


class Board:
    """The assembly and the schedule that all lanes of a fetch share."""

    def __init__(self, assembly: Assembly, start: int) -> None:
        self.assembly = assembly
        self.schedule = Schedule(assembly.selection.bounds, assembly.missing(), start)
        self.crowd: int | None = 1
        """How many receivers share the donor. None while that may be many, and nothing has told yet."""
        self.changed = threading.Condition()
        """Guards the schedule and the codec choices. Idle lanes wait on it."""


def _scratch(size: int) -> memoryview:
    """Only the part that is used becomes resident."""
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


class Pump:
    def __init__(
        self, lane: Lane, flow: Flow, board: Board, choice: CodecChoice, template: Read, took: Callable[[Data], None]
    ) -> None:
        """`template` has the name and the version to ask for. `took` hears of each answer that was sound."""
        self.lane = lane
        self.flow = flow
        self.retiring = False
        """Set it to have the thread return once the lane owes nothing."""
        self._board = board
        self._choice = choice
        self._template = template
        self._took = took
        self._asked: deque[tuple[bool, Base | None]] = deque()
        self._codec = Codec()
        self._sealed = _scratch(receive_buffer_size(MAX_RECORD))
        self._plain, self._old, self._spare = (_scratch(MAX_RECORD) for _ in range(3))

    def interrupt(self) -> None:
        """Make `run` end soon. A lane that owes nothing stays usable."""
        with self._board.changed:
            self.retiring = True
            if self.flow.pending:
                self.lane.abort()
            self._board.changed.notify_all()

    def run(self) -> None:
        """Returns when nothing is missing, or when the lane has retired. Either way it owes nothing."""
        board, schedule, flow = self._board, self._board.schedule, self.flow
        while True:
            with board.changed:
                if not flow.pending and (self.retiring or not schedule.missing):
                    return
                encode = self._choice.encode
                requests = [] if self.retiring else schedule.top_up(flow, time.monotonic(), singly=encode)
                if not flow.pending:
                    board.changed.wait(TICK_S)
                    continue
            if requests:
                self.lane.send(*(self._read(request, encode) for request in requests))
            self._receive(flow.pending[0], *self._asked.popleft())

    def _read(self, request: Request, encode: bool) -> Read:
        base = self._board.assembly.bases.get(request.chunks.start) if encode else None
        self._asked.append((encode, base))
        name, version = self._template.name, self._template.version
        return Read(name, version, request.remote, len(request.chunks), encode, base.hash if base else b"")

    def _receive(self, request: Request, encode: bool, base: Base | None) -> None:
        board, lane = self._board, self.lane
        answer = lane.receive()
        if not isinstance(answer, Data):
            reject(answer)
        if not (0 < answer.size <= request.size if encode else answer.size == request.size):
            raise ProtocolError(f"the peer sent {answer.size:,} bytes where {request.size:,} were asked for.")
        records = lane.receive_payload(answer.size, self._sealed)
        with board.changed:
            stored = board.schedule.claim(self.flow)
        raw, seconds = answer.size == request.size, answer.cost / 1e6
        window = board.assembly.store.window(request.chunks, self._spare) if stored else self._spare
        lane.decrypt(records, window if raw else self._plain)
        if stored:
            try:
                if not raw:
                    seconds += self._decode(self._plain[: answer.size], window, base)
                board.assembly.accept(request.chunks, window)
            except (WrongChunk, CodecError):
                if raw or base is None:  # the record was authentic, so asking again would bring the same bytes
                    raise ProtocolError(
                        "the peer sent a chunk that does not match the manifest. Its memory may be faulty: "
                        "have it publish again, or fetch from another peer."
                    ) from None
                board.assembly.bases.pop(request.chunks.start, None)  # it has changed: ask for the whole chunk
                stored = False
        self._took(answer)
        with board.changed:
            now = time.monotonic()
            board.schedule.answered(self.flow, now, stored=stored)
            self._choice.record(now, encoded=encode, raw=request.size, wire=answer.size, seconds=seconds)
            if not board.schedule.missing:
                board.changed.notify_all()

    def _decode(self, encoded: memoryview, window: memoryview, base: Base | None) -> float:
        """Returns the seconds that it took."""
        started, old = time.perf_counter(), None
        if base is not None:
            base.load(old := self._old[: len(window)])
        self._codec.decode(encoded, window, old)
        return time.perf_counter() - started
