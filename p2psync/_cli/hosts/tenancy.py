"""A run may find its shared folder with the launcher of an earlier run, which still waits for a home that has died."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import trio
from blake3 import blake3

from p2psync._cli.hosts.handover import other_end
from p2psync._errors import Blame, SyncError
from p2psync._text import printable

KNOCK_S = 0.2


def take(folder: Path, patience: float, say: Callable[[str], object]) -> socket.socket:
    """Blocks, and knocks while another launcher has the folder. It is this one's until the socket is closed."""
    address = f"\0p2psync-share-{os.geteuid()}-{blake3(os.fsencode(folder)).hexdigest(16)}"
    door, deadline = socket.socket(socket.AF_UNIX), time.monotonic() + patience
    name = printable(folder, 4096)
    tenant: int | None = None
    while not _bind(door, address):
        earlier, tenant = tenant, _knock(address) or tenant
        if tenant and not earlier:
            say(f"Waiting for the launcher of an earlier run, which still shares {name}.")
        if time.monotonic() > deadline:
            if tenant is None:  # another user has taken the name. The folder has a lock of its own.
                address = ""
                continue
            door.close()
            raise SyncError(
                f"an earlier run is still at work in {name}. Wait for it, or end it on that host with: kill {tenant}",
                blame=Blame.LOCAL,
            )
        time.sleep(KNOCK_S)
    door.listen()
    door.setblocking(False)
    return door


def _bind(door: socket.socket, address: str) -> bool:
    try:
        door.bind(address)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def _knock(address: str) -> int | None:
    """The process that has it, if that is this user's."""
    with socket.socket(socket.AF_UNIX) as sock, contextlib.suppress(OSError):
        sock.setblocking(False)
        sock.connect(address)
        return other_end(sock)
    return None


async def listen(door: socket.socket, on_knock: Callable[[], object]) -> NoReturn:
    while True:
        await trio.lowlevel.wait_readable(door)
        with contextlib.suppress(OSError), door.accept()[0] as sock:
            if other_end(sock):
                on_knock()
