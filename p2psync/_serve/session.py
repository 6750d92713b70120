"""A donor's channel to one receiver: the answers that it owes, and work on them that takes time."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable

import trio

from p2psync._channel import Channel
from p2psync._channel.channel import Pace
from p2psync._channel.health import SILENT_S
from p2psync._channel.outbox import Loan
from p2psync._codec import Element
from p2psync._errors import Gone, ProtocolError, SyncError
from p2psync._limits import cpu_count
from p2psync._net.lane import Lane
from p2psync._options import Settings
from p2psync._threads import Stop, stoppable
from p2psync._wire import messages
from p2psync._wire.messages import MAX_ORDERED, Attach, Cancel, Failure, Message

logger = logging.getLogger("p2psync")

# A receiver asks for one manifest at a time, and may have cancelled a few.
_MAX_WAITS = 16


class Session:
    """It ends with its last lane, or a moment later if that broke in mid-answer. Any thread may use it."""

    def __init__(
        self, lane: Lane, settings: Settings, pace: Pace | None, answer: Callable[[Session, int, Message], object]
    ) -> None:
        """Make it in the trio thread. `answer` is given each request and its number, on a lane's thread."""
        self.key, self.peer_key, self._first_path = lane.key, lane.peer_key, lane.path
        self.channel = Channel(self._accept, settings, pace, outlives_peer=True)
        self.channel.in_use = False
        self.lanes = 0
        self.lane_left_at = -math.inf
        self.is_over = False
        self._answer = answer
        self._token = trio.lowlevel.current_trio_token()
        self._nursery: trio.Nursery | None = None
        self._started = trio.Event()
        self._cancelled: dict[int, None] = {}
        self._waits: dict[int, trio.CancelScope] = {}
        self._jobs: deque[tuple[int, Callable[[], object]]] = deque()
        self._workers = 0
        self.done_at = -1
        """The number of its last `Done`. A `Read` with a lower one is over."""
        self.dense_chunks = 0
        """How many in a row were no sparse deltas."""

    @property
    def path(self) -> str:
        return self.channel.path or self._first_path

    @property
    def sent(self) -> int:
        return self.channel.traffic.sent

    async def run(self, may_linger: Callable[[], bool]) -> None:
        channel = self.channel
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self.channel.run)
                self._started.set()
                ends_at = channel.clock + SILENT_S
                while self.lanes or (channel.outbox.owed and may_linger() and channel.clock < ends_at):
                    ends_at = channel.clock + 2 * channel.silent_after if self.lanes else ends_at
                    await self.channel.tick()
                self.is_over = True
                self._nursery.cancel_scope.cancel()
        finally:
            self.is_over = True
            self._jobs.clear()
            with channel.lock:  # it refers back to us, so only a garbage collection would free what was not sent
                if not channel.lanes:
                    channel.outbox.clear()

    async def serve(self, lane: Lane, attach: Attach) -> None:
        """Until the lane breaks."""
        self.lanes += 1
        try:
            await self._started.wait()
            await self.channel.serve(lane, attach)
        finally:
            self.lane_left_at = time.monotonic()
            self.lanes -= 1
            self.channel.wake()

    def reply(
        self,
        number: int,
        answer: Message,
        payload: bytes | memoryview | Loan = b"",
        *,
        element: Element | None = None,
        urgent: bool = False,
        on_delivered: Callable[[], object] | None = None,
    ) -> None:
        if not self.is_cancelled(number):
            head = messages.encode(answer, id=number)
            self.channel.send(head, payload, element=element, urgent=urgent, tag=number, on_delivered=on_delivered)

    def is_cancelled(self, number: int) -> bool:
        return number in self._cancelled

    def refuse(self, number: int, code: str, text: str = "") -> None:
        """In place of all that is still owed for the request."""
        if not self.is_cancelled(number):
            self._cancel(number)
            self.channel.send(messages.encode(Failure(code, text), id=number))

    def wait(self, number: int, work: Callable[[], Awaitable[object]]) -> None:
        """Have trio run something that answers the request, unless that is cancelled first."""

        async def run() -> None:
            try:
                with scope:
                    await work()
            finally:
                del self._waits[number]

        if len(self._waits) >= _MAX_WAITS or number in self._waits:
            raise ProtocolError("the peer has too many requests open.")
        self._waits[number] = scope = trio.CancelScope()
        self._start(run)

    def defer(self, number: int, job: Callable[[], object], *, alone: bool) -> None:
        """Have a thread make an answer, once the lanes are ready for it. A peer that is `alone` gets every core."""
        with self.channel.lock:
            self._jobs.append((number, job))
            if is_needed := self._workers < (cpu_count() if alone else 1):
                self._workers += 1
        if is_needed:
            self._start(functools.partial(stoppable, self._do_jobs))

    def _do_jobs(self, stop: Stop) -> None:
        while True:
            self.channel.wait_for_room(stop)
            with self.channel.lock:
                if not self._jobs or stop.is_set():
                    self._workers -= 1
                    return
                number, job = self._jobs.popleft()
            try:
                if not self.is_cancelled(number):
                    job()
            except Gone:
                self.refuse(number, messages.GONE)

    def _start(self, work: Callable[[], Awaitable[object]]) -> None:
        async def run() -> None:
            try:
                await work()
            except Exception as error:  # one receiver must not take down the node. It dials again, and asks again.
                logger.log(logging.DEBUG if isinstance(error, SyncError) else logging.ERROR, "cannot answer: %r", error)
                self.is_over = True
                assert self._nursery is not None
                self._nursery.cancel_scope.cancel()

        def start() -> None:
            if self._nursery is not None and not self.is_over:
                with contextlib.suppress(RuntimeError):  # the node is closing
                    self._nursery.start_soon(run)

        self._token.run_sync_soon(start)

    def _accept(self, head: bytes, size: int) -> None:
        request, number = messages.decode_head(head)
        if size or self.channel.outbox.messages + len(self._jobs) > 4 * MAX_ORDERED:
            raise ProtocolError("the peer sent a payload with a request, or has too many open.")
        if isinstance(request, Cancel):
            self._cancel(number)
        elif not self.is_cancelled(number):
            try:
                self._answer(self, number, request)
            except Gone:
                self.refuse(number, messages.GONE)

    def _cancel(self, number: int) -> None:
        """It is remembered, since it may have overtaken its request."""
        with self.channel.lock:
            self._cancelled[number] = None
            if len(self._cancelled) > MAX_ORDERED:
                del self._cancelled[next(iter(self._cancelled))]
        self.channel.cancel(number)
        if scope := self._waits.get(number):
            self._token.run_sync_soon(scope.cancel)
