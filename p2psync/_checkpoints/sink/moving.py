"""Moving files and folders so that a kill at any moment loses nothing, on file systems that can do more or less."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
from collections.abc import Collection
from pathlib import Path

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def files_in(folder: Path) -> set[str]:
    found = set()
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        found |= {Path(parent, name).relative_to(folder).as_posix() for name in files + links}
    return found


def stamps_of(output: Path) -> frozenset[tuple[str, int, int]]:
    """Each file's path, size and time. A single file has the empty path."""
    stamps = []
    for path in files_in(output) if output.is_dir() else [""]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # the user's files come and go
            stamps.append((path, (found := (output / path).lstat()).st_size, found.st_mtime_ns))
    return frozenset(stamps)


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copyfile(source, target)
        with contextlib.suppress(OSError):
            shutil.copystat(source, target)


def move_over(old: Path, new: Path, spent: Collection[str], prefix: str = "") -> None:
    """Move all but the `spent` files from one folder to the other, as the same files and folders, and remove it."""
    for name in os.listdir(old):
        source, target, path = old / name, new / name, prefix + name
        if source.is_dir() and not source.is_symlink():
            if not any(other.startswith(f"{path}/") for other in spent):
                if not os.path.lexists(target):
                    source.rename(target)
                    continue
                if files_in(target) <= files_in(source):  # it only has links to them
                    exchange(source, target)
            move_over(source, target, spent, f"{path}/")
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
        with contextlib.suppress(OSError):  # not every file system can
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
