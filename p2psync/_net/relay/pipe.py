"""Forwarding bytes between two sockets."""

from __future__ import annotations

import contextlib
import socket

import trio

from p2psync._net.sockets import limit_unsent, send_all, tune
from p2psync._net.throttle import Throttle

# All that one direction holds in this process. Nothing more is read until it has been passed on.
BUFFER_BYTES = 128 << 10
# Longer than a donor keeps an unused lane, so this only ends pipes whose ends have vanished.
IDLE_S = 150.0


async def forward(one: socket.socket, other: socket.socket, throttle: Throttle | None) -> None:
    """Until both sides have finished, either one fails, or neither moves a byte for a long time."""
    for sock in (one, other):
        tune(sock)
        limit_unsent(sock, 2 * BUFFER_BYTES)  # else the kernel queues megabytes for a slow reader

    async def pump(source: socket.socket, sink: socket.socket) -> None:
        try:
            while True:
                await trio.lowlevel.wait_readable(source)
                with contextlib.suppress(BlockingIOError):
                    if not await _pass_on(source, sink, throttle):
                        return sink.shutdown(socket.SHUT_WR)
                nursery.cancel_scope.deadline = trio.current_time() + IDLE_S
        except OSError:
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.deadline = trio.current_time() + IDLE_S
        nursery.start_soon(pump, one, other)
        nursery.start_soon(pump, other, one)


async def _pass_on(source: socket.socket, sink: socket.socket, throttle: Throttle | None) -> bool:
    """False at the end of the stream."""
    if not (data := memoryview(source.recv(BUFFER_BYTES))):
        return False
    while data:
        allowed = len(data)
        if throttle is not None:
            allowed, delay = throttle.reserve(allowed, trio.current_time())
            await trio.sleep(delay)
        await send_all(sink, data[:allowed])
        data = data[allowed:]
    return True
