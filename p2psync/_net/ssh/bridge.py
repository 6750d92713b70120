"""Putting the far ends of two sessions in touch, as if each were the other's near end."""

from __future__ import annotations

import contextlib
import socket

import trio

from p2psync._errors import SyncError
from p2psync._net.relay.pipe import forward
from p2psync._net.ssh.session import Session


async def bridge(one: Session, other: Session) -> None:
    """Until cancelled. Their lanes pass through this machine only until they have found a path of their own."""

    async def pass_on(sock: socket.socket, bulk: bool, to: Session) -> None:
        with sock, contextlib.suppress(SyncError, OSError), await to.open(bulk=bulk) as onward:
            await forward(sock, onward, None)

    async def introduce(source: Session, to: Session) -> None:
        source.on_stream = lambda sock, bulk: nursery.start_soon(pass_on, sock, bulk, to)
        with contextlib.suppress(SyncError):
            await to.introduce((await source.introduction()).ticket)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(introduce, one, other)
        nursery.start_soon(introduce, other, one)
        await trio.sleep_forever()
