"""For peers without channels: a lane's buffers for shares and answers, whose size is the user's choice."""

from __future__ import annotations

from p2psync._net.lane import Lane, receive_buffer_size, scratch, send_buffer_size
from p2psync._wire.messages import Message
from p2psync._wire.records import MAX_RECORD

# Each side says that it is there this often while it has nothing else to say. A second's silence counts as a fault.
HEARTBEAT_S = 0.2


class Payloads:
    """One thread may send while another receives."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._out = scratch(send_buffer_size(MAX_RECORD))
        self._sealed = scratch(receive_buffer_size(MAX_RECORD))
        self._plain = scratch(MAX_RECORD)

    def send(self, message: Message, data: bytes | memoryview) -> None:
        self._lane.send_with_bytes(message, data, self._out)

    def receive(self, size: int) -> memoryview:
        """The caller has checked the size. The bytes are valid until the next call."""
        if size > len(self._plain):
            self._plain = scratch(size)
        for start in range(0, size, MAX_RECORD):
            self._receive_into(self._plain[start : min(size, start + MAX_RECORD)])
        return self._plain[:size]

    def skip(self, size: int) -> None:
        for start in range(0, size, MAX_RECORD):
            self._receive_into(self._plain[: min(size - start, MAX_RECORD)])

    def _receive_into(self, out: memoryview) -> None:
        self._lane.decrypt(self._lane.receive_payload(len(out), self._sealed), out)
