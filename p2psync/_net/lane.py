"""A lane: one authenticated connection, driven by a worker thread with a few large calls."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from p2psync import _native
from p2psync._net.sockets import block_for_at_most, is_readable, limit_rate, round_trips, shut_down, tune
from p2psync._threads import Stop, in_thread
from p2psync._wire import messages
from p2psync._wire.address import Address
from p2psync._wire.handshake import Session
from p2psync._wire.messages import MAX_MESSAGE, Message
from p2psync._wire.noise import TAG_BYTES, Garbled
from p2psync._wire.records import HEADER_BYTES, MAX_RECORD, MIN_AEGIS_RECORD, MIN_RECORD, OVERHEAD, frame_length

T = TypeVar("T")
Lend = Callable[[range], AbstractContextManager[memoryview]]

# To a nearer peer a lane opens so soon that it may as well wait until it is known to be needed.
_FAR_S = 0.02
# A blocked call comes back this often, so that progress is seen in bytes and not in whole records.
_TICK_S = 0.2
# One read then takes in a batch of requests, or a message and the header after it.
_READ_AHEAD = 4096
# A lane that waited for `receive_pace` this recently has not been waiting for its peer.
_NEXT_READ_S = 0.02
# A record of this length is still in the CPU's cache when it is sent, and again when it is decrypted and hashed.
_CACHED_RECORD = 1 << 20
# Borrowed bytes are held for this long at most while the socket is full. Giving them back costs a wait for the GIL.
_BORROWED_MS = 20

# What ends a lane and leaves the peer worth another one.
LANE_FAULTS = (OSError, EOFError, Garbled)


def scratch(size: int) -> memoryview:
    """A buffer of which only the part that is used becomes resident."""
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def send_buffer_size(record: int) -> int:
    """The buffer that `Lane.send_with_payload` needs in order to send records of this length."""
    return MAX_MESSAGE + record + 2 * OVERHEAD


def receive_buffer_size(payload: int) -> int:
    """The buffer that `Lane.receive_payload` needs for a payload of this length."""
    return payload + (payload // MIN_RECORD + 1) * TAG_BYTES


def explain_fault(fault: BaseException) -> str:
    if isinstance(fault, Garbled):
        return f"data was damaged on the way ({fault})"
    if isinstance(fault, TimeoutError):
        return "it stopped answering"
    return "it closed the connection" if isinstance(fault, EOFError | ConnectionError) else str(fault)


class Lane:
    """Takes any connected stream socket. Every method but `run`, `abort` and `close` blocks.

    One thread may send while another receives.
    """

    def __init__(
        self, sock: socket.socket, session: Session, *, path: str, round_trip: float, punched: bool = False
    ) -> None:
        self._sock = sock
        self._session = session
        self._ahead = bytearray()
        self.peer_key = session.peer_key
        self.key = session.key
        self.path = path
        self.round_trip = round_trip
        # Where both ends dial at once, the kernel takes the other's SYN for an answer, and that for its shortest trip.
        self._least_round_trip = round_trip if punched else 0.0
        self.is_far = max(round_trips(sock)[1], self._least_round_trip) >= _FAR_S
        """By the network's round trip. That of the handshake also counts the time that a busy peer takes."""
        self.bbr = tune(sock)
        self.aborted = Stop()
        self.patience = float("inf")
        """A call raises `TimeoutError` once it has moved no byte, and none has come, for this many seconds."""
        self.pace: Callable[[int, Stop], int] | None = None
        """Waits until some of so many bytes may be sent, and says how many."""
        self.receive_pace: Callable[[int, Stop], int] | None = None
        """The same for bytes that have come. While it waits, the socket's buffer fills and holds the sender back."""
        self.throttled_until = -math.inf
        self.received = self.sent = 0
        self.was_kept = False
        """Whether it has served an earlier fetch. Its path may have died since."""
        block_for_at_most(sock, _TICK_S)

    @property
    def queue(self) -> float:
        """The seconds that packets now wait in queues, there and back, as far as this end's socket can see."""
        smoothed, shortest = round_trips(self._sock)
        return max(0.0, smoothed - max(shortest, self._least_round_trip))

    @property
    def is_sound(self) -> bool:
        """For a lane that is owed nothing: whether the peer has neither closed it nor turned it away."""
        return not (self.aborted.is_set() or self._ahead or is_readable(self._sock))

    @property
    def peer_host(self) -> str:
        """The IP address of the socket's other end."""
        return Address(*self._sock.getpeername()[:2]).unmapped().host

    def limit_rate(self, bytes_per_second: int) -> None:
        limit_rate(self._sock, bytes_per_second)

    async def run(self, work: Callable[[], T]) -> T:
        """Run blocking work that uses this lane. Cancellation aborts the lane."""
        return await in_thread(work, interrupt=self.abort)

    def abort(self) -> None:
        """Make every blocked or later call fail. Any thread may call this."""
        self.aborted.set()
        shut_down(self._sock)

    def close(self) -> None:
        self.abort()
        self._sock.close()

    def detach(self) -> socket.socket:
        """Take the socket away, for another stream. The message before that is to be read with `receive_last`."""
        sock = socket.socket(fileno=self._sock.detach())
        sock.setblocking(False)
        return sock

    def limit_unsent(self, size: int) -> None:
        """Have sending block while the kernel holds this much that is not yet on the wire."""
        with contextlib.suppress(OSError, AttributeError):  # a tunnel need not be TCP
            self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, size)

    def send(self, *batch: Message) -> None:
        encoded = [messages.encode(message) for message in batch]
        out = memoryview(bytearray(sum(len(data) + OVERHEAD for data in encoded)))
        used = 0
        for data in encoded:
            used += self._session.sending.seal(data, out[used:])
        self._write(out)

    def send_with_payload(
        self,
        message: Message,
        lend: Lend,
        span: range,
        buffer: memoryview,
    ) -> None:
        """Send a message, then the `span` of the bytes that `lend` gives, in records that fit `buffer`.

        The bytes are borrowed for milliseconds at a time, however slow the network is.
        """
        record = min(MAX_RECORD, len(buffer) - send_buffer_size(0))
        used = self._session.sending.seal(messages.encode(message), buffer)
        while len(span) >= MIN_AEGIS_RECORD and self.pace is None and (sealer := self._session.sending.native_sealer()):
            span, used = span[self._send_natively(sealer, lend, span, min(record, _CACHED_RECORD), buffer, used) :], 0
        for start in span[::record]:
            with lend(range(start, min(start + record, span.stop))) as data:
                used += self._session.sending.seal(data, buffer[used:])
            self._write(buffer[:used])
            used = 0
        self._write(buffer[:used])

    def _send_natively(
        self, sealer: tuple[int, bytes, int], lend: Lend, span: range, record: int, buffer: memoryview, waiting: int
    ) -> int:
        """Send `buffer[:waiting]` and some of the span, with one wait for the GIL in all. Returns how much of it."""
        span = span[: MAX_RECORD // record * record]
        if (last := len(span) % record) < MIN_AEGIS_RECORD:
            span = span[: len(span) - last]
        with lend(span) as data:
            try:
                sealed, sent, start, end = _native.send_records(
                    self._sock.fileno(), sealer, data, record, buffer, waiting, _BORROWED_MS
                )
                for done in range(0, sealed, record):
                    self._session.sending.sealed_natively(min(record, sealed - done))
            except BaseException:
                self.abort()  # nonces may have been used and not counted
                raise
        self.sent += sent
        self._write(buffer[start:end])
        return sealed

    def send_with_bytes(self, message: Message, data: bytes | memoryview, buffer: memoryview) -> None:
        self.send_with_payload(message, lambda span: memoryview(data)[span.start : span.stop], range(len(data)), buffer)

    def receive_bytes(self, size: int) -> memoryview:
        """A whole payload, whose size the caller has checked."""
        records = self.receive_payload(size, memoryview(bytearray(receive_buffer_size(size))))
        self.decrypt(records, data := memoryview(bytearray(size)))
        return data

    def receive(self) -> Message:
        sealed = memoryview(bytearray(self._read_length(MAX_MESSAGE + TAG_BYTES)))
        self._read_into(sealed)
        plain = memoryview(bytearray(len(sealed)))
        return messages.decode(plain[: self._session.receiving.open(sealed, plain)])

    def receive_last(self) -> Message:
        """Like `receive`, but what follows the message stays in the socket, for whoever takes it with `detach`."""
        self._read_into(header := memoryview(bytearray(HEADER_BYTES)))
        self._ahead[:0] = header
        return self.receive()

    def receive_payload(self, size: int, buffer: memoryview) -> list[memoryview]:
        """Read a payload's records into `buffer`, still encrypted. Pass them to `decrypt` next."""
        records = []
        while size:
            records.append(record := self.receive_record(size, buffer))
            buffer, size = buffer[len(record) :], size - (len(record) - TAG_BYTES)
        return records

    def receive_record(self, left: int, buffer: memoryview) -> memoryview:
        """The next record of a payload of which so many bytes are left."""
        length = self._read_length(min(left, MAX_RECORD) + TAG_BYTES)
        if length - TAG_BYTES < min(left, MIN_RECORD):
            raise Garbled("a record that is too short")
        self._read_into(record := buffer[:length])
        return record

    def decrypt(self, records: list[memoryview], out: memoryview) -> None:
        """A failure spoils `out`."""
        for record in records:
            out = out[self._session.receiving.open(record, out) :]

    def _read_length(self, limit: int) -> int:
        if len(self._ahead) < HEADER_BYTES and not self.aborted.is_set():
            self._ahead += (ready := _native.receive_ready(self._sock.fileno()))
            self._count(len(ready))
        while len(self._ahead) < HEADER_BYTES:
            more = memoryview(bytearray(_READ_AHEAD))
            self._ahead += more[: self._recv(more, 0)]
        length = frame_length(self._ahead[:HEADER_BYTES], limit)
        del self._ahead[:HEADER_BYTES]
        return length

    def _read_into(self, out: memoryview) -> None:
        done = min(len(out), len(self._ahead))
        out[:done] = self._ahead[:done]
        del self._ahead[:done]
        while done < len(out):
            done += self._recv(out[done:], socket.MSG_WAITALL)

    def _recv(self, out: memoryview, flags: int) -> int:
        count = self._patiently(lambda: self._sock.recv_into(out, len(out), flags))
        if not count:
            raise EOFError
        self._count(count)
        return count

    def _count(self, count: int) -> None:
        while count and self.receive_pace is not None and not self.aborted.is_set():
            self.throttled_until = math.inf
            allowed = self.receive_pace(count, self.aborted)
            self.throttled_until = time.monotonic() + _NEXT_READ_S
            self.received += allowed
            count -= allowed
        self.received += count

    def _write(self, data: memoryview) -> None:
        while data:
            allowed = len(data) if self.pace is None else self.pace(len(data), self.aborted)
            self._send_all(data[:allowed])
            data = data[allowed:]

    def _send_all(self, data: memoryview) -> None:
        while data:
            count = self._patiently(functools.partial(self._sock.send, data))
            self.sent += count
            data = data[count:]

    def _patiently(self, call: Callable[[], int]) -> int:
        # Ticks are counted, not timed, so that a process that was suspended does not blame its peer.
        waited, received = 0.0, self.received
        while not self.aborted.is_set():
            try:
                return call()
            except BlockingIOError:
                waited, received = _TICK_S + (waited if received == self.received else 0.0), self.received
                if waited >= self.patience:
                    raise TimeoutError from None
        raise ConnectionAbortedError
