"""What is on the disk, as far as it can be told without reading a file. Everything here blocks."""

from __future__ import annotations

import contextlib
import errno
import stat
import time
from pathlib import Path
from typing import NamedTuple

from p2psync._mirror import listing
from p2psync._mirror.scan import scan
from p2psync._store.files.held import tick_of
from p2psync._threads import Stop
from p2psync.distributed._share.index import FILE, FOLDER, LINK
from p2psync.distributed._share.messages import MAX_VERSIONS
from p2psync.distributed._share.vault import Stamp


class Look(NamedTuple):
    """What is at a path. It is equal for as long as nobody changes that."""

    kind: str
    mode: int
    stamp: Stamp | None = None

    @classmethod
    def of(cls, path: Path) -> Look | None:
        try:
            found = path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISDIR(found.st_mode):
            return cls(FOLDER, found.st_mode & 0o777)
        if stat.S_ISLNK(found.st_mode):
            return cls(LINK, 0, Stamp(found.st_ino, 0, found.st_mtime_ns))
        return cls(
            FILE if stat.S_ISREG(found.st_mode) else "other",
            found.st_mode & 0o777,
            Stamp(found.st_ino, found.st_size, found.st_mtime_ns),
        )


def looks_in(root: Path) -> tuple[dict[str, Look], set[str]]:
    """By path. Also returns the paths that cannot be read."""
    looks, unreadable = dict[str, Look](), set[str]()
    with contextlib.suppress(FileNotFoundError):
        found = scan(root)
        if len(found.listing) > MAX_VERSIONS:
            raise OSError(errno.E2BIG, f"it has more than {MAX_VERSIONS:,} entries. Keep data sets outside it")
        unreadable = set(found.unreadable)
        for path, entry in found.listing.items():
            if entry.kind is listing.FOLDER:
                looks[path] = Look(FOLDER, entry.mode & 0o777)
            elif entry.identity:
                looks[path] = Look(FILE, entry.mode & 0o777, Stamp(entry.identity[1], entry.size, entry.modified))
            elif entry.kind is not listing.OTHER and (look := Look.of(root / path)):
                looks[path] = look
    return looks, unreadable


def let_settle(stamp: Stamp, stop: Stop) -> None:
    """Wait until any further write would give the file another stamp."""
    if 0 <= (age := time.time_ns() - stamp.modified) < (tick := tick_of(stamp.modified)):
        stop.wait((tick - age) / 1e9)
