"""The baseline: one TCP stream, neither encrypted nor verified, into memory that is already paged in.

It carries random bytes and never the state, and only to a peer that got the token through p2psync.
"""

from __future__ import annotations

import bisect
import contextlib
import hmac
import secrets
import socket
import struct
import threading
import time
from collections.abc import Iterator

import numpy as np

# The command's own messages go round in little memory too.
BUFFER_BYTES = 16 << 20
# A receiver that reads nothing for this long is given up.
_STALLED_S = 20
# Beyond any round trip. A port that is silent for this long is behind a firewall.
TIMEOUT_S = 3

_TOKEN_BYTES = 16
_REQUEST = struct.Struct(f"<{_TOKEN_BYTES}sQ")  # the token, and how many bytes to send


class Sender:
    """Listens on a free port, and sends to one receiver at a time."""

    def __init__(self, host: str, buffer_bytes: int = BUFFER_BYTES) -> None:
        self.token = secrets.token_bytes(_TOKEN_BYTES)
        self._data = memoryview(np.random.default_rng().bytes(buffer_bytes))
        both = host in ("", "::") and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, dualstack_ipv6=both)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes accept()
        self._listener.close()

    def _serve(self) -> None:
        with contextlib.suppress(OSError):  # closed
            while True:
                connection, _ = self._listener.accept()
                with connection, contextlib.suppress(OSError, struct.error):
                    self._answer(connection)

    def _answer(self, connection: socket.socket) -> None:
        connection.settimeout(TIMEOUT_S)
        token, left = _REQUEST.unpack(connection.recv(_REQUEST.size))
        connection.settimeout(_STALLED_S)
        while left and hmac.compare_digest(token, self.token):
            piece = self._data[:left]
            connection.sendall(piece)
            left -= len(piece)


def arrivals(host: str, port: int, token: bytes, size: int, seconds: float, memory: int) -> Iterator[tuple[float, int]]:
    """The time and the bytes so far from a `Sender`, until either is reached. They go round in so much `memory`."""
    buffer, done = np.ones(memory, dtype=np.uint8).data, 0
    began = time.perf_counter()
    with socket.create_connection((host, port), timeout=min(seconds, TIMEOUT_S)) as connection:
        connection.sendall(_REQUEST.pack(token, size))
        connection.settimeout(seconds)
        while not done or (done < size and time.perf_counter() - began < seconds):
            if not (count := connection.recv_into(buffer[done % memory :])):
                raise ConnectionError("the sender closed the plain TCP connection.")
            done += count
            yield time.perf_counter() - began, done


def steady_rate(host: str, port: int, token: bytes, size: int, seconds: float) -> float:
    """Bytes a second in the second half of the time, which leaves out the stream's slow start."""
    seen = [(0.0, 0), *arrivals(host, port, token, size, seconds, BUFFER_BYTES)]
    (since, before), (until, done) = seen[bisect.bisect(seen, (seen[-1][0] / 2, 0)) - 1], seen[-1]
    return (done - before) / (until - since)
