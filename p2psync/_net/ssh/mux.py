"""Messages and several streams over one SSH connection. Each stream is a socket to its user."""

from __future__ import annotations

import contextlib
import itertools
import math
import socket
from collections.abc import Awaitable, Callable

import trio

from p2psync._errors import ProtocolError, ungrouped
from p2psync._net.sockets import receive_some, send_all
from p2psync._net.ssh.frames import Frame, Kind, take_frames

_READ = 128 << 10
# So many frames of a stream may be unread. ssh itself has no more than 2 MB under way.
_WINDOW = 128
_MAX_STREAMS = 256
# Each stream has a frame of data waiting at most, a credit for each that has come, its opening and its end.
_MAX_UNSENT = 2 * _MAX_STREAMS * (_WINDOW + 3)
_HEARTBEAT_S = 2.0
# As long as the default stall timeout. The beats are counted, so that our own suspension is not the other's silence.
_SILENT_BEATS = 15


class _Stream:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.credit = trio.Semaphore(_WINDOW)
        self.arrivals, self.unread = trio.open_memory_channel[bytes](_WINDOW)


class Mux:
    def __init__(
        self, pipe: trio.abc.Stream, *, is_near: bool, on_stream: Callable[[socket.socket, bool], object]
    ) -> None:
        self._pipe, self._on_stream = pipe, on_stream
        self._numbers = itertools.count(1 + is_near, 2)
        self._streams: dict[int, _Stream] = {}
        # What we send in answer is bounded by the reader, and the rest by its senders.
        self._queue, self._unsent = trio.open_memory_channel[tuple[Frame, trio.Event]](math.inf)
        self._silent_beats = 0
        self._nursery: trio.Nursery | None = None

    def send(self, frame: Frame) -> trio.Event:
        """The event is set once ssh has taken it."""
        self._queue.send_nowait((frame, sent := trio.Event()))
        return sent

    def open(self, bulk: bool, on_close: Callable[[], object]) -> socket.socket:
        """The other end's `on_stream` is given the socket's counterpart, and `bulk`."""
        if self._nursery is None:
            raise ConnectionResetError
        sock = self._add(number := next(self._numbers), on_close)
        self.send(Frame(Kind.OPEN, number, b"b" * bulk))
        return sock

    async def run(
        self,
        on_frame: Callable[[Frame], Awaitable[object]],
        greeting: Callable[[], Awaitable[object]] = trio.lowlevel.checkpoint,
    ) -> None:
        """Until the connection ends. Raises `TimeoutError` if it falls silent.

        `greeting` reads what precedes the frames. Sending does not wait for it.
        """
        with ungrouped():
            async with trio.open_nursery() as self._nursery:
                try:
                    self._nursery.start_soon(self._write)
                    await greeting()
                    self._nursery.start_soon(self._beat)
                    with contextlib.suppress(trio.BrokenResourceError):
                        await self._read(on_frame)
                    self._nursery.cancel_scope.cancel()
                finally:
                    self._nursery = None

    async def _read(self, on_frame: Callable[[Frame], Awaitable[object]]) -> None:
        buffer = bytearray()
        while data := await self._pipe.receive_some(2 * _READ):
            buffer += data
            self._silent_beats = 0
            if self._queue.statistics().current_buffer_used > _MAX_UNSENT:
                raise ProtocolError("the peer keeps asking over SSH, and reads no answer.")
            for frame in take_frames(buffer):
                if frame.kind in (Kind.NOTE, Kind.MESSAGE):
                    await on_frame(frame)
                else:
                    self._take(frame)

    def _take(self, frame: Frame) -> None:
        stream = self._streams.get(frame.stream)
        if frame.kind is Kind.OPEN:
            if stream or len(self._streams) >= _MAX_STREAMS:
                raise ProtocolError("the peer opened too many streams over SSH.")
            self._on_stream(self._add(frame.stream, lambda: None), bool(frame.payload))
        elif stream is None:
            return
        elif frame.kind is Kind.CREDIT:
            if stream.credit.value < _WINDOW:
                stream.credit.release()
        elif frame.kind is Kind.CLOSE:
            stream.arrivals.close()
        elif len(frame.payload) > _READ:
            raise ProtocolError("the peer sent too long a frame over SSH.")
        else:
            try:
                stream.arrivals.send_nowait(frame.payload)
            except (trio.WouldBlock, trio.ClosedResourceError):
                raise ProtocolError("the peer sent more over SSH than it was allowed.") from None

    async def _write(self) -> None:
        """If the connection breaks, the reader first takes what has come."""
        with contextlib.suppress(trio.BrokenResourceError):
            async for frame, sent in self._unsent:
                await self._pipe.send_all(frame.encode())
                sent.set()

    async def _beat(self) -> None:
        while self._silent_beats < _SILENT_BEATS:
            await trio.sleep(_HEARTBEAT_S)
            self._silent_beats += 1
            self.send(Frame(Kind.NOTE))
        raise TimeoutError

    def _add(self, number: int, on_close: Callable[[], object]) -> socket.socket:
        assert self._nursery is not None
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        theirs.setblocking(False)
        self._streams[number] = stream = _Stream(ours)
        self._nursery.start_soon(self._carry, number, stream, on_close)
        return theirs

    async def _carry(self, number: int, stream: _Stream, on_close: Callable[[], object]) -> None:
        async def outward() -> None:
            with contextlib.suppress(OSError, EOFError):
                while True:
                    await stream.credit.acquire()
                    await self.send(Frame(Kind.DATA, number, await receive_some(stream.sock, _READ))).wait()
            nursery.cancel_scope.cancel()

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(outward)
                async for data in stream.unread:
                    with contextlib.suppress(OSError):  # what its user wrote before closing it is still sent
                        await send_all(stream.sock, data)
                    self.send(Frame(Kind.CREDIT, number))
                nursery.cancel_scope.cancel()
        finally:
            del self._streams[number]
            stream.sock.close()
            self.send(Frame(Kind.CLOSE, number))
            on_close()
