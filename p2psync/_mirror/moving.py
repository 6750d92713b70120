"""Moving files and folders so that a kill at any moment loses nothing, on file systems that can do more or less."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from p2psync._mirror.listing import FOLDER, Type, parents
from p2psync._mirror.scan import entry_of, scan
from p2psync._native import Descriptor
from p2psync._store.files.root import Cursor, Root

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# Beyond this many, one flush of the whole file system is quicker than one for each.
_FEW = 32


def files_in(folder: Path) -> set[str]:
    return {path for path, _, _ in stamps_of(folder)}


def stamps_of(output: Path) -> frozenset[tuple[str, int, int]]:
    """Each file's path, size and time, and each link's. A single file has the empty path."""
    try:
        listing = scan(output).listing if output.is_dir() else {"": entry_of(output.lstat(), 0)}
    except (FileNotFoundError, NotADirectoryError):
        return frozenset()
    return frozenset((path, entry.size, entry.modified) for path, entry in listing.items() if entry.kind is not FOLDER)


def remove(cursor: Cursor, path: str, kind: Type) -> None:
    folder, name = cursor.at(path)
    (os.rmdir if kind is FOLDER else os.unlink)(name, dir_fd=folder)


def remove_tree(top: Path) -> None:
    """At any depth, as far as it can be done."""
    with contextlib.suppress(OSError), Cursor(root := Root(top)) as cursor:
        for path, entry in reversed(scan(root).listing.items()):
            with contextlib.suppress(OSError):
                remove(cursor, path, entry.kind) if path else top.rmdir()


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copyfile(source, target, follow_symlinks=False)
        with contextlib.suppress(OSError):
            shutil.copystat(source, target, follow_symlinks=False)


def move_over(old: Path, new: Path, spent: Collection[str]) -> None:
    """Move all but the `spent` files from one folder to the other, as the same files and folders, and remove it."""
    _move_over(old, new, spent, parents(spent), "")


def _move_over(old: Path, new: Path, spent: Collection[str], above_spent: set[str], prefix: str) -> None:
    for name in os.listdir(old):
        source, target, path = old / name, new / name, prefix + name
        if source.is_dir() and not source.is_symlink():
            if path not in above_spent:
                if os.path.lexists(target) and files_in(target) <= files_in(source):  # it only has links to them
                    exchange(source, target)
                with contextlib.suppress(OSError):
                    if not os.path.lexists(target):
                        source.rename(target)
                        continue
            _move_over(source, target, spent, above_spent, f"{path}/")
        elif path in spent or (os.path.lexists(target) and target.lstat().st_mtime_ns >= source.lstat().st_mtime_ns):
            source.unlink()
        else:
            new.mkdir(parents=True, exist_ok=True)
            source.replace(target)
    old.rmdir()


def exchange(one: Path, other: Path) -> bool:
    """Swap two folders atomically, where the system and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE
    return renameat2 is not None and renameat2(*arguments) == 0


def sync_folders(top: Path, *, below: bool = True) -> None:
    for folder in [parent for parent, _, _ in os.walk(top)] if below else [str(top)]:
        with contextlib.suppress(OSError), Descriptor(os.open, folder, os.O_RDONLY) as fd:  # not every file system can
            os.fsync(fd)


def flush(root: Root, paths: Collection[str]) -> None:
    """Put these files and folders on the disk, so that a power cut cannot leave them hollow."""
    syncfs = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None) if len(paths) > _FEW else None
    for path in [""] if syncfs else paths:
        try:
            with root.open(path, os.O_RDONLY | os.O_NOFOLLOW) as fd:
                if syncfs is None:
                    os.fsync(fd)
                elif syncfs(fd):
                    raise OSError(code := ctypes.get_errno(), os.strerror(code))
        except OSError as error:
            if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):  # any other says that it cannot be done here
                raise OSError(error.errno, error.strerror, root.path / path) from None
