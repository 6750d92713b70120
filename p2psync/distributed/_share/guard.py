"""Keeping a restart that has begun from nothing off the checkpoints that exist.

A script that resumes reads one of them. Until a rank has, one that opens a large file for writing is held up in that
call. The vault has copies of the small ones, and links to bring back what is deleted or replaced.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import posixpath
import struct
from collections.abc import Collection, Iterable
from pathlib import Path

from p2psync._native import Descriptor
from p2psync.distributed._share import leases
from p2psync.distributed._share.index import View
from p2psync.distributed._share.ledger import Checkpoint
from p2psync.distributed._share.replica import SMALL_BYTES

_ACCESS, _OPEN, _OVERFLOW = 0x1, 0x20, 0x4000
_EVENT = struct.Struct("iIII")
_libc = ctypes.CDLL(None, use_errno=True)


def worth_guarding(checkpoints: Collection[Checkpoint]) -> View:
    """Those that this job has saved. What it saved before its first step, a restart may rightly save again."""
    trained = [it for it in checkpoints if it.step > 0] or [it for it in checkpoints if it.step == 0]
    return {path: version for it in trained for path, version in it.core.items() if version.step >= 0}


class Guard:
    def __init__(self, root: Path, files: View) -> None:
        self.files, self._has_read = files, False
        self._leases: dict[str, Descriptor] = {}
        for path in (path for path, version in files.items() if version.size > SMALL_BYTES):
            with contextlib.suppress(OSError):
                if (file := leases.lease(root / path)) is not None:
                    self._leases[path] = file
        # A folder's watch tells nothing of reads through the vault's links, by which files go to other machines.
        self._events = Descriptor(_libc.inotify_init1, os.O_NONBLOCK | os.O_CLOEXEC)
        events = _checked(self._events.fd)
        self._folders = {
            _checked(_libc.inotify_add_watch(events, os.fsencode(root / folder), _ACCESS | _OPEN)): folder
            for folder in {posixpath.dirname(path) for path in files}
        }

    def has_been_read(self) -> bool:
        """A file that is mapped is only opened. That counts if it has a lease, which keeps a writer from doing so."""
        with contextlib.suppress(BlockingIOError):
            while not self._has_read:
                for folder, mask, name in _events_in(os.read(self._events.fd, 1 << 16)):
                    path = posixpath.join(self._folders.get(folder, ""), name)
                    is_held = path in self._leases and not leases.is_wanted(self._leases[path])
                    self._has_read |= bool(mask & _OVERFLOW or (path in self.files and (mask & _ACCESS or is_held)))
        return self._has_read

    def touched(self, changed: Iterable[str]) -> list[str]:
        """Those of the files that are among these, or that a rank waits to write."""
        waited_for = (path for path, file in self._leases.items() if leases.is_wanted(file))
        return sorted(self.files.keys() & {*changed, *waited_for})

    def close(self) -> None:
        for file in (self._events, *self._leases.values()):
            file.close()


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), f"inotify says '{os.strerror(code)}'. Raise the limits in fs.inotify")
    return result


def _events_in(data: bytes) -> Iterable[tuple[int, int, str]]:
    at = 0
    while at < len(data):
        folder, mask, _, size = _EVENT.unpack_from(data, at)
        at += _EVENT.size + size
        yield folder, mask, os.fsdecode(data[at - size : at].rstrip(b"\0"))
