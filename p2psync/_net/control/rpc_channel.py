"""Questions and answers over an authenticated connection. It lives on the trio loop, and costs no thread."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from p2psync._errors import ProtocolError, SyncError, UnreachableError
from p2psync._net.connection import Connection
from p2psync._net.lane import LANE_FAULTS
from p2psync._net.sockets import receive_exactly, shut_down
from p2psync._requests import Requests
from p2psync._text import printable
from p2psync._wire import control
from p2psync._wire.control import MAX_CONTROL, MAX_TEXT, Control, Envelope, Ok, Ping, Refusal
from p2psync._wire.noise import TAG_BYTES
from p2psync._wire.records import HEADER_BYTES, OVERHEAD, frame_length

logger = logging.getLogger("p2psync")

M = TypeVar("M")
Reply = Callable[[Control], None]
Handler = Callable[[Control, Reply], Awaitable[None]]

# The side that dialled pings at least this often. That keeps NAT mappings alive, and finds a lost one well
# within the default stall timeout.
KEEPALIVE_S = 5.0
# The side that answered waits this long for any message.
_SILENCE_S = 6 * KEEPALIVE_S
# Even with a short keepalive, a full queue and a retransmission must not pass for a dead connection.
_MIN_PATIENCE_S = 2.0
# One request for each lane that a fetch may open at once, and as many again.
_MAX_REQUESTS = 64
# Questions that await an answer. A relay passes on those of many peers over one connection.
_MAX_QUESTIONS = 4096


class ChannelLost(UnreachableError):
    """The connection ended before the answer came."""


class RpcChannel:
    """Either `run` it and `ask`, or use it for one question: `exchange` on one side and `question` on the other."""

    def __init__(self, connection: Connection, name: str) -> None:
        """`name` names the other side in errors."""
        self.connection = connection
        self.name = name
        self._questions = Requests[Control | str](str, limit=_MAX_QUESTIONS)
        self._requests = 0

    @property
    def closed(self) -> bool:
        return self._questions.ended is not None

    def close(self) -> None:
        """End `run`, and fail every question. The socket is closed by `run`, or else by its owner."""
        self._questions.end(str(self._lost()))
        shut_down(self.connection.sock)

    async def exchange(self, question: Control, expected: type[M]) -> M:
        """Reads nothing beyond the answer, so the socket can go on to another use."""
        self._send(Envelope(question, 0, is_answer=False))
        try:
            return self._expect((await self._receive()).message, expected)
        except LANE_FAULTS:
            raise self._lost() from None

    async def question(self) -> tuple[Control, Reply]:
        envelope = await self._receive()
        return envelope.message, self._reply_to(envelope)

    async def ask(self, question: Control, expected: type[M]) -> M:
        """A refusal is raised as an `UnreachableError`."""
        answer = await self._questions.ask(lambda number: self._send(Envelope(question, number, is_answer=False)))
        if isinstance(answer, str):
            raise ChannelLost(answer)
        return self._expect(answer, expected)

    async def round_trip(self) -> float:
        sent_at = trio.current_time()
        await self.ask(Ping(), Ok)
        return trio.current_time() - sent_at

    async def run(self, handle: Handler | None, *, keepalive: float | None = None) -> None:
        """Until the connection ends. Each question gets a task, in which a `SyncError` becomes a refusal."""
        try:
            async with trio.open_nursery() as nursery:
                if keepalive is not None:
                    nursery.start_soon(self._ping, keepalive)
                with contextlib.suppress(*LANE_FAULTS, ProtocolError, trio.TooSlowError):
                    while not self.closed:
                        with trio.fail_after(_SILENCE_S):
                            self._dispatch(await self._receive(), handle, nursery)
                nursery.cancel_scope.cancel()
        finally:
            self.close()
            self.connection.close()

    def _dispatch(self, envelope: Envelope, handle: Handler | None, nursery: trio.Nursery) -> None:
        reply = self._reply_to(envelope)
        if envelope.is_answer:
            self._questions.answer(envelope.number, envelope.message)
        elif isinstance(envelope.message, Ping):
            reply(Ok())
        elif handle is None:
            reply(refusal(unsupported()))
        elif self._requests >= _MAX_REQUESTS:
            reply(Refusal("it has too many requests in hand. Try again."))
        else:
            self._requests += 1
            nursery.start_soon(self._handle, handle, envelope.message, reply)

    async def _handle(self, handle: Handler, question: Control, reply: Reply) -> None:
        try:
            await handle(question, reply)
        except (SyncError, OSError) as error:
            reply(refusal(error))
        finally:
            self._requests -= 1

    async def _ping(self, interval: float) -> None:
        try:
            while True:
                await trio.sleep(interval)
                with trio.fail_after(max(interval, _MIN_PATIENCE_S)):
                    await self.round_trip()
        except (SyncError, trio.TooSlowError):
            logger.debug("%s stopped answering", self.name)
            self.close()

    def _reply_to(self, question: Envelope) -> Reply:
        return lambda answer: self._send(Envelope(answer, question.number, is_answer=True))

    def _send(self, envelope: Envelope) -> None:
        """Never waits: the socket's buffer is the only queue, and a peer that lets it fill is not reading."""
        plain = control.encode(envelope)
        record = memoryview(bytearray(len(plain) + OVERHEAD))
        self.connection.session.sending.seal(plain, record)
        with contextlib.suppress(OSError):
            if self.connection.sock.send(record) == len(record):
                return
        self.close()

    async def _receive(self) -> Envelope:
        await trio.lowlevel.checkpoint()  # a peer that never pauses must not keep the loop to itself
        sock = self.connection.sock
        length = frame_length(await receive_exactly(sock, HEADER_BYTES), MAX_CONTROL + TAG_BYTES)
        sealed, plain = memoryview(await receive_exactly(sock, length)), memoryview(bytearray(length))
        return control.decode(plain[: self.connection.session.receiving.open(sealed, plain)])

    def _expect(self, answer: Control, expected: type[M]) -> M:
        if isinstance(answer, expected):
            return answer
        if isinstance(answer, Refusal):
            raise UnreachableError(f"{self.name} reports: {printable(answer.text, MAX_TEXT)}")
        raise ProtocolError(f"{self.name} sent {type(answer).__name__} out of turn.")

    def _lost(self) -> ChannelLost:
        return ChannelLost(f"the connection to {self.name} was lost. Try again.")


def unsupported() -> ProtocolError:
    return ProtocolError("it does not take that request here.")


def refusal(error: Exception) -> Refusal:
    return Refusal(" ".join(str(error).split())[:MAX_TEXT])
