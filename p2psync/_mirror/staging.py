"""The private folder in which new files are built. It holds no link until they are finished."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from p2psync._checkpoints import CheckpointError, names
from p2psync._mirror import moving
from p2psync._mirror.listing import FILE, FOLDER, LINK, Entry, Listing
from p2psync._mirror.scan import scan
from p2psync._store.files.held import descriptors_to_spare
from p2psync._store.files.root import Cursor, Root
from p2psync._store.files.store import StagedFile
from p2psync._text import printable

# A larger file takes its room before the transfer, and stays open if there are descriptors to spare.
_RESERVED_BYTES = 1 << 18
_MANY, _FLUSH_S = 1000, 0.25


class Staging:
    def __init__(self, path: Path, listing: Listing, *, is_faithful: bool) -> None:
        """Get ready to build these entries. What a stopped transfer has left of their files stays."""
        path.mkdir(parents=True, exist_ok=True)
        self.root, self.listing = Root(path), listing
        self.left: Listing = {}
        self._is_faithful, self._dressed = is_faithful, set[str]()
        self._descriptors = descriptors_to_spare()
        with Cursor(self.root) as cursor:
            for inner, entry in reversed(scan(self.root).listing.items()):
                if inner and (inner not in listing or listing[inner].kind is not entry.kind or entry.kind is LINK):
                    moving.remove(cursor, inner, entry.kind)
                    continue
                self.left[inner] = entry
                if entry.mode & 0o600 != 0o600:
                    set_mode(cursor, inner, entry.mode | 0o600)
            cursor.forget()
            for inner, entry in listing.items():
                if entry.kind is FOLDER and inner not in self.left:
                    with _naming(path, inner):
                        folder, name = cursor.at(inner)
                        os.mkdir(name, dir_fd=folder)

    def file(self, path: str, size: int) -> StagedFile:
        left = self.left.get(path)
        file = StagedFile(self.root, path, size, is_new=left is None or not left.size)
        if size >= _RESERVED_BYTES:
            self._descriptors -= 1
            file.reserve(hold=self._descriptors >= 0)
        elif not size or (left is not None and left.size != size):
            file.reserve(hold=False)
        if self._is_faithful and self.listing[path].mode & 0o644 == 0o644:
            file.on_whole = self._dress_early
        return file

    def _dress_early(self, path: str, fd: int) -> None:
        """While the link is busy, and not after. Whatever fails here is left to `finish`."""
        entry = self.listing[path]
        try:
            os.chmod(fd, entry.mode)
            os.utime(fd, ns=(entry.modified, entry.modified))
        except OSError:
            self._dressed.discard(path)
        else:
            self._dressed.add(path)

    @contextlib.contextmanager
    def flushing(self) -> Iterator[None]:
        """Have many small files written out as they come, which leaves `finish` little to wait for."""

        def flush() -> None:
            while not stop.wait(_FLUSH_S):
                try:
                    moving.flush(self.root, paths)
                except OSError as error:  # which the system reports only once
                    return failures.append(error)

        paths, stop, failures = list(self.listing), threading.Event(), list[OSError]()
        if len(paths) < _MANY:
            yield
            return
        (thread := threading.Thread(target=flush, name="p2psync flusher", daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
        thread.join()
        if failures:
            raise failures[0]

    def drop(self, path: str) -> None:
        del self.listing[path]
        with Cursor(self.root) as cursor:
            moving.remove(cursor, path, FILE)

    def finish(self, present: Listing) -> list[str]:
        """Make the links, give each entry its mode and time, and flush. Returns those that are too open."""
        too_open, now = [], time.time_ns()
        with Cursor(self.root) as cursor:
            for path, entry in self.listing.items():
                if path in self._dressed:
                    continue
                folder, name = cursor.at(path)
                if entry.kind is LINK:
                    with _naming(self.root.path, path):
                        os.symlink(entry.target, name, dir_fd=folder)
                elif not self._is_faithful:  # with one time for all, so that `serve` takes them for one save
                    mode = guarded_mode(os.stat(name, dir_fd=folder).st_mode, entry, present.get(path))
                    self.listing[path] = entry = entry._replace(mode=mode, modified=now)
                if not dress(cursor, path, entry._replace(mode=entry.mode | 0o700) if entry.kind is FOLDER else entry):
                    too_open.append(path)
        moving.flush(self.root, [path for path, entry in self.listing.items() if entry.kind is not LINK] or [""])
        return too_open


def guarded_mode(default: int, given: Entry, old: Entry | None) -> int:
    """Nothing is more open than at the peer, or than what it replaces. A peer's mode can only take rights away."""
    mode = default & 0o7777 & (given.mode | 0o7700)
    if old is None or (old.kind is FOLDER) != (given.kind is FOLDER):
        return mode
    return mode & (0o7700 | (0o070 if old.mode & 0o040 else 0) | (0o007 if old.mode & 0o004 else 0))


def set_mode(cursor: Cursor, path: str, mode: int) -> bool:
    """Of what is known to be no link. Buckets and Windows shares refuse."""
    try:
        folder, name = cursor.at(path)
        os.chmod(name, mode, dir_fd=folder)
    except OSError:
        return False
    return True


def dress(cursor: Cursor, path: str, entry: Entry) -> bool:
    """Give it the entry's mode and time. False if it is left more open than that."""
    folder, name = cursor.at(path)
    with contextlib.suppress(OSError):
        os.utime(name, ns=(entry.modified, entry.modified), dir_fd=folder, follow_symlinks=False)
    if entry.kind is LINK or (set_mode(cursor, path, entry.mode) and entry.mode & 0o044 == 0o044):
        return True
    return not os.stat(name, dir_fd=folder).st_mode & 0o044 & ~entry.mode  # some say yes, and do nothing


def probe(work: Path, building: Listing, listing: Listing) -> None:
    """Refuse a file system that cannot take these entries of the listing."""
    moving.remove_tree(folder := work / "probe")
    folder.mkdir()
    try:
        with _needing("write a file out of order, or rename it", "Give an output on another disk, and copy from there"):
            with (folder / "a").open("wb", buffering=0) as file:
                for offset in (1, 0):
                    os.pwrite(file.fileno(), b"a", offset)
            (folder / "a").rename(folder / "b")
        if links := [path for path, entry in building.items() if entry.kind is LINK]:
            with _needing(f"hold links, such as {names.listed(links[:3])}", "Leave them out, or give another disk"):
                (folder / "c").symlink_to("b")
        (folder / "b").unlink()
        (folder / "c").unlink(missing_ok=True)
        for one, other in _twins(listing):
            (first := folder / one.rpartition("/")[2]).touch()
            if (folder / other.rpartition("/")[2]).exists():
                raise CheckpointError(
                    f"this disk cannot tell the names {printable(one)} and {printable(other)} apart. "
                    "Leave one out, or give an output on another disk."
                )
            first.unlink()
    finally:
        moving.remove_tree(folder)


def _twins(listing: Listing) -> Iterator[tuple[str, str]]:
    """Pairs in one folder that some file systems take for one name."""
    seen: dict[tuple[str, str], str] = {}
    for path in listing:
        folder, _, name = path.rpartition("/")
        other = seen.setdefault((folder, unicodedata.normalize("NFC", name).casefold().rstrip(". ")), path)
        if other != path and other:
            yield other, path


@contextlib.contextmanager
def _needing(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise CheckpointError(f"the output's file system cannot {what} ({error.strerror}). {remedy}.") from None


@contextlib.contextmanager
def _naming(top: Path, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, top / path) from None
