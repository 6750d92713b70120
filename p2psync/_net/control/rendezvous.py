"""Handing a connection that comes in to the task that has asked for it."""

from __future__ import annotations

import contextlib
import secrets
import socket
from collections.abc import Iterator

import trio

from p2psync._net.connection import Connection
from p2psync._wire.keys import KEY_BYTES, selector


class Expected:
    """A connection that will show this one-time key."""

    def __init__(self) -> None:
        self.key = secrets.token_bytes(KEY_BYTES)
        self._arrived = trio.Event()
        self._sock: socket.socket | None = None

    @property
    def arrived(self) -> bool:
        return self._arrived.is_set()

    def deliver(self, connection: Connection) -> None:
        self._sock = connection.detach()
        self._arrived.set()

    async def arrival(self) -> socket.socket:
        await self._arrived.wait()
        sock, self._sock = self._sock, None
        assert sock is not None
        return sock

    def close(self) -> None:
        if self._sock is not None:
            self._sock.close()


class Rendezvous:
    def __init__(self) -> None:
        self._expected: dict[bytes, Expected] = {}

    @contextlib.contextmanager
    def expecting(self) -> Iterator[Expected]:
        with contextlib.closing(Expected()) as expected:
            self._expected[selector(expected.key)] = expected
            try:
                yield expected
            finally:
                self._expected.pop(selector(expected.key), None)

    def find(self, key_selector: bytes) -> bytes | None:
        expected = self._expected.get(key_selector)
        return expected.key if expected else None

    def claim(self, key: bytes) -> Expected | None:
        """Who waits for the connection with this key. A key works once."""
        return self._expected.pop(selector(key), None)
