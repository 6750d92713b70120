"""A lane: one authenticated connection, driven by a worker thread with a few large calls."""

from __future__ import annotations

import functools
import mmap
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from p2psync import _native
from p2psync._errors import Gone
from p2psync._net.sockets import (
    block_for_at_most,
    limit_rate,
    limit_unsent,
    round_trips,
    shut_down,
    tune,
    wait_for_room,
)
from p2psync._threads import Stop, in_thread
from p2psync._wire import messages
from p2psync._wire.address import Address
from p2psync._wire.handshake import Session
from p2psync._wire.messages import MAX_MESSAGE, Message
from p2psync._wire.noise import TAG_BYTES, Garbled
from p2psync._wire.records import HEADER_BYTES, MIN_AEGIS_RECORD, OVERHEAD, RECORD, aegis_part, frame_length

T = TypeVar("T")
Lend = Callable[[range], AbstractContextManager[memoryview]]

# A blocked call comes back this often, so that progress is seen in bytes and not in whole records.
_TICK_S = 0.2
# Borrowed bytes are held for this long at most while the socket is full. Giving them back costs a wait for the GIL.
_BORROWED_MS = 20
# What `Lane.send_with_payload` needs.
SEND_BUFFER = MAX_MESSAGE + RECORD + 2 * OVERHEAD
_NOTHING = memoryview(bytearray())

# What ends a lane and leaves the peer worth another one.
LANE_FAULTS = (OSError, EOFError, Garbled)


def scratch(size: int) -> memoryview:
    """A buffer of which only the part that is used becomes resident."""
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def sealed_size(payload: int) -> int:
    return payload + -(-payload // RECORD) * OVERHEAD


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
        self.distance = max(round_trips(sock)[1], self._least_round_trip)
        """The network's round trip. That of the handshake also counts the time that a busy peer takes."""
        self.bbr = tune(sock)
        self.aborted = Stop()
        self.patience = float("inf")
        """A call raises `TimeoutError` once it has moved no byte, and none has come, for this many seconds."""
        self.pace: Callable[[int, Stop], int] | None = None
        """Waits until some of so many bytes may be sent, and says how many."""
        self.receive_pace: Callable[[int, Stop], int] | None = None
        """The same for bytes that have come. While it waits, the socket's buffer fills and holds the sender back."""
        self.received = self.sent = self._rate = 0
        block_for_at_most(sock, _TICK_S)

    @property
    def queue(self) -> float:
        """The seconds that packets now wait in queues, there and back, as far as this end's socket can see."""
        smoothed, shortest = round_trips(self._sock)
        return max(0.0, smoothed - max(shortest, self._least_round_trip))

    @property
    def peer_host(self) -> str:
        """The IP address of the socket's other end."""
        return Address(*self._sock.getpeername()[:2]).unmapped().host

    def limit_rate(self, bytes_per_second: int) -> None:
        if bytes_per_second != self._rate:
            limit_rate(self._sock, bytes_per_second)
            self._rate = bytes_per_second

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
        limit_unsent(self._sock, size)

    def wait_for_room(self) -> None:
        """Until the kernel would take more."""
        if not _native.has_room(self._sock.fileno()):
            self._patiently(functools.partial(wait_for_room, self._sock, _TICK_S))

    def send(self, *batch: Message) -> None:
        encoded = [messages.encode(message) for message in batch]
        out = memoryview(bytearray(sum(len(data) + OVERHEAD for data in encoded)))
        used = 0
        for data in encoded:
            used += self._session.sending.seal(data, out[used:])
        self._write(out)

    def send_with_payload(self, message: Message, lend: Lend, span: range, buffer: memoryview) -> None:
        """Send a message, then the `span` of the bytes that `lend` gives. `buffer` has `SEND_BUFFER` bytes.

        The bytes are borrowed for milliseconds at a time, however slow the network is. If they are `Gone` from the
        start, that is raised, and the lane stays sound.
        """
        if not span:
            return self.send(message)
        sending, head = self._session.sending, messages.encode(message)
        while span:
            is_native = sending.is_native and self.pace is None and len(span) >= MIN_AEGIS_RECORD
            try:
                with lend(span[: aegis_part(len(span)) if is_native else RECORD]) as data:
                    start, end, head = 0, sending.seal(head, buffer) if head else 0, b""
                    if is_native:
                        sealed, start, end = self._send_natively(data, buffer, end)
                    else:
                        sealed, end = len(data), end + sending.seal(data, buffer[end:])
            except Gone:
                if head:
                    raise
                raise ConnectionAbortedError from None
            self._write(buffer[start:end])
            span = span[sealed:]

    def _send_natively(self, data: memoryview, buffer: memoryview, waiting: int) -> tuple[int, int, int]:
        """With one wait for the GIL in all. Returns how much it sealed, and what is left to send in `buffer`."""
        sending = self._session.sending
        try:
            sealed, sent, start, end = _native.send_records(
                self._sock.fileno(), sending.sealer, data, RECORD, buffer, waiting, _BORROWED_MS
            )
            sending.skip(sealed)
        except BaseException:
            self.abort()  # nonces may have been used and not counted
            raise
        self.sent += sent
        return sealed, start, end

    @property
    def has_more(self) -> bool:
        """Whether the next message has begun to arrive."""
        return bool(self._ahead)

    def receive(self) -> Message:
        while len(self._ahead) < HEADER_BYTES:
            self._recv(_NOTHING)
        end = HEADER_BYTES + frame_length(self._ahead[:HEADER_BYTES], MAX_MESSAGE + TAG_BYTES)
        while len(self._ahead) < end:
            self._recv(_NOTHING)
        sealed = memoryview(self._ahead[HEADER_BYTES:end])
        del self._ahead[:end]
        plain = memoryview(bytearray(len(sealed)))
        return messages.decode(plain[: self._session.receiving.open(sealed, plain)])

    def receive_last(self) -> Message:
        """Like `receive`, but what follows the message stays in the socket, for whoever takes it with `detach`."""

        def take(size: int) -> None:
            while (missing := size - len(self._ahead)) > 0:
                if not (data := self._patiently(functools.partial(self._sock.recv, missing))):
                    raise EOFError
                self._ahead += data

        take(HEADER_BYTES)
        take(HEADER_BYTES + frame_length(self._ahead[:HEADER_BYTES], MAX_MESSAGE + TAG_BYTES))
        return self.receive()

    def receive_payload(self, size: int, buffer: memoryview) -> memoryview:
        """Read a payload's records into `buffer`, still encrypted. Pass them to `decrypt` next, or `skip` them."""
        records = buffer[: sealed_size(size)]
        done = min(len(records), len(self._ahead))
        records[:done] = self._ahead[:done]
        del self._ahead[:done]
        while done < len(records):
            done += self._recv(records[done:])
        return records

    def decrypt(self, records: memoryview, out: memoryview) -> None:
        """A failure spoils `out`."""
        self._session.receiving.open_payload(records, out)

    @property
    def consumed(self) -> int:
        """What has been received, less what was read ahead."""
        return self.received - len(self._ahead)

    def skip(self, size: int) -> None:
        self._session.receiving.skip(size)

    def _recv(self, out: memoryview) -> int:
        count, ahead = self._patiently(functools.partial(_native.receive, self._sock.fileno(), out))
        if not (count or ahead):
            raise EOFError
        self._ahead += ahead
        self._count(count + len(ahead))
        return count

    def _count(self, count: int) -> None:
        while count and self.receive_pace is not None and not self.aborted.is_set():
            allowed = self.receive_pace(count, self.aborted)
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

    def _patiently(self, call: Callable[[], T]) -> T:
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
