"""Telling a machine whose Python is held up from one that is dead.

Without a launcher, a rank that holds the GIL silences its channels. So two machines have one more connection, on
which the extension sends a byte several times a second: 1 if Python has not run since the last byte.
The kernel's acknowledgements would not do: they also come from a relay, a port's proxy and a stopped process.
"""

from __future__ import annotations

import contextlib
import functools
import socket
from collections.abc import Callable

import trio

from p2psync import _native
from p2psync._channel.health import TICK_S
from p2psync._collectives.job.peer import Peer
from p2psync._errors import SyncError, ungrouped
from p2psync._group.forwarding import open_stream
from p2psync._net.dial.dialer import Dialer
from p2psync._net.sockets import shut_down
from p2psync._threads import in_thread
from p2psync._wire.messages import Open

_BEAT_MS = 250
# A connection that brings nothing for so many ticks is replaced: a router may have forgotten it.
_SILENT_TICKS = 50


async def dial(
    peer: Peer, dialer: Dialer, service: str, on_busy: Callable[[Peer], object], on_dialled: Callable[[], object]
) -> None:
    """Keep a connection to that machine, until it has left. `on_dialled` is told of each attempt's end."""
    while not peer.has_left:
        sock = None
        if peer.channel.path != "tunnel" or peer.place == 0:  # for a tunnel, machine 0 tells
            with contextlib.suppress(SyncError):  # the channel meets the same fault, and reports it
                sock = await open_stream(dialer, [Open(service)])
        on_dialled()
        if sock is not None:
            await exchange(sock, functools.partial(on_busy, peer))
        await trio.sleep(_BEAT_MS / 1000)


async def exchange(sock: socket.socket, on_busy: Callable[[], object]) -> None:
    """Until the connection ends. It takes the socket over."""
    is_held_up, silent = bytearray(1), 0
    beat = functools.partial(_native.pulse, sock.fileno(), is_held_up, _BEAT_MS)
    with sock, ungrouped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(functools.partial(in_thread, beat, interrupt=functools.partial(shut_down, sock)))
            with contextlib.suppress(OSError):
                while silent < _SILENT_TICKS:
                    await trio.sleep(TICK_S)
                    is_held_up[0], silent = 0, silent + 1
                    with contextlib.suppress(BlockingIOError):
                        if not (beats := sock.recv(4096)):
                            break
                        silent = 0
                        if beats[-1]:
                            on_busy()
            nursery.cancel_scope.cancel()
