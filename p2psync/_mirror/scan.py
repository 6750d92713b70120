"""Listing a folder, at any depth. No file is opened and no link is followed."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from p2psync._errors import shortage
from p2psync._mirror.listing import FILE, FOLDER, LINK, OTHER, Entry, Listing, is_reserved
from p2psync._native import Descriptor
from p2psync._store.files.held import identity_of
from p2psync._store.files.root import Cursor, Root

Test = Callable[[str], bool]
_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}


class Scan(NamedTuple):
    listing: Listing
    left_out: list[str]
    """What was skipped. A folder ends in a slash."""
    unreadable: dict[str, OSError]
    """The folders that could not be listed."""


def entry_of(found: os.stat_result, now_ns: int, target: str = "") -> Entry:
    if (kind := _KINDS.get(stat.S_IFMT(found.st_mode), OTHER)) is FILE:
        return Entry(FILE, found.st_mode & 0o7777, found.st_size, found.st_mtime_ns, target, identity_of(found, now_ns))
    return Entry(kind, found.st_mode & 0o7777, 0, found.st_mtime_ns, target)


def scan(top: Path | Root, skip: Test | None = None, enter: Test | None = None) -> Scan:
    """A folder that fails `enter` is listed as if it were empty. What vanishes meanwhile is left out."""
    root = top if isinstance(top, Root) else Root(top)
    result, waiting = Scan({"": entry_of(os.fstat(root.fd), 0)}, [], {}), [""]
    with Cursor(root) as cursor:
        while waiting:
            try:
                inner = _list(cursor.folder(folder := waiting.pop()), folder and f"{folder}/", skip, result)
            except OSError as error:
                if not folder or shortage(error):
                    raise shortage(error) or OSError(error.errno, error.strerror, root.path) from None
                if not isinstance(error, FileNotFoundError):
                    result.unreadable[folder] = error.with_traceback(None)
            else:
                waiting += filter(enter, reversed(inner))
    return result


def _list(folder: int, prefix: str, skip: Test | None, result: Scan) -> list[str]:
    """Returns the folders in it."""
    inner, listing, now = [], result.listing, time.time_ns()
    with Descriptor(os.open, ".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder) as fd:
        for name in sorted(os.listdir(fd)):
            if name[0] == "." and is_reserved(name):
                continue
            try:
                entry = entry_of(os.stat(name, dir_fd=fd, follow_symlinks=False), now)
                if entry.kind is LINK:
                    entry = entry._replace(target=os.readlink(name, dir_fd=fd))
            except FileNotFoundError:
                continue
            path = prefix + name
            if skip is not None and skip(path):
                result.left_out.append(f"{path}/" if entry.kind is FOLDER else path)
                continue
            listing[path] = entry
            if entry.kind is FOLDER:
                inner.append(path)
    return inner
