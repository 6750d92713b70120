"""A store whose chunks go straight to their places in the files that are being made, so the disk holds them once."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from p2psync._errors import Blame, LimitExceededError, SyncError, shortage
from p2psync._format.manifest import Manifest
from p2psync._native import Descriptor
from p2psync._store.disk_store import allocate
from p2psync._store.files.extents import Extent, Extents, Readable, pread_into, pwrite_all
from p2psync._store.files.hash_cache import HashCache, hashes_of
from p2psync._store.files.root import Root
from p2psync._store.selection import Selection
from p2psync._store.served import Gone
from p2psync._store.store import Store, Windows
from p2psync._text import format_bytes, printable
from p2psync._threads import Stop

_WRITE = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
_START_WRITEBACK = 2  # SYNC_FILE_RANGE_WRITE
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)


class StagedFile:
    """A file that is being filled. Unless it is held, each write opens it by its path, and the first one makes it."""

    _held: Descriptor | None = None
    on_whole: Callable[[str, int], object] | None = None
    """Is given its path and descriptor, if one write fills it."""

    def __init__(self, root: Root, path: str, size: int, *, is_new: bool) -> None:
        """One that is not new is left from a fetch that was stopped."""
        self._root, self.path, self.size, self.is_new = root, path, size, is_new

    def reserve(self, *, hold: bool, sparse: bool = False) -> None:
        """Take its room now, so that a full disk shows before the transfer. One that is held may be renamed."""
        with self.opened() as fd:
            if self.size and not sparse:
                allocate(fd, self.size)
            os.ftruncate(fd, self.size)
            if hold:
                self._held = Descriptor(os.dup, fd)

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        with self.explaining(), self._root.open(self.path, _WRITE) as fd:
            yield fd

    def read_into(self, offset: int, out: memoryview) -> None:
        file = self._held or self._root.open(self.path, os.O_RDONLY | os.O_NOFOLLOW)
        pread_into(file.fd, offset, out)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        try:
            file = self._held or self._root.open(self.path, _WRITE)
            pwrite_all(file.fd, offset, data)
            if self.on_whole is not None and len(data) == self.size:
                self.on_whole(self.path, file.fd)
            if file is not self._held:
                file.close()  # where a network disk says that it is full
            elif _sync_file_range:  # which leaves little for the flush at the end
                _sync_file_range(file.fd, ctypes.c_int64(offset), ctypes.c_int64(len(data)), _START_WRITEBACK)
        except OSError:
            with self.explaining():
                raise

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno is None:  # not the disk's, but such as a signal handler's TimeoutError
                raise
            shown = printable(self._root.path / self.path)
            problem = f"cannot write {shown}: {error.strerror}. Give an output on another disk."
            raise shortage(error) or SyncError(problem, blame=Blame.LOCAL) from None


def check_space(folder: Path, needed: int) -> None:
    disk = os.statvfs(folder)
    if disk.f_blocks and needed > (free := disk.f_bavail * disk.f_frsize):  # some file systems do not say
        raise LimitExceededError(
            f"the disk is full: the output needs {format_bytes(needed)} more, and {format_bytes(free)} is free. "
            "Free some space, or give an output on another disk.",
            blame=Blame.LOCAL,
        )


def extents_of(manifest: Manifest, places: Mapping[int, Sequence[tuple[Readable, int]]]) -> Extents[Readable]:
    """`places` has, for some blobs, each file and offset at which it lies."""
    blobs = manifest.blobs
    return Extents(
        Extent(blobs[blob].offset, blobs[blob].nbytes, file, offset)
        for blob, spots in places.items()
        for file, offset in spots
    )


class FileStore:
    durable = True

    def __init__(self, selection: Selection, extents: Extents[Any]) -> None:
        """The extents count in the manifest's stream. Only `StagedFile`s can be written to."""
        self.bounds: Sequence[int] = selection.bounds
        self.hashes: Sequence[bytes] = selection.hashes
        self.stale: dict[int, bytes] = {}
        self.mirror: Store | None = None
        """Is given each chunk too."""
        self._extents = extents
        self._windows = Windows(self.bounds)
        self._spans = [range(*selection.manifest.bounds[chunk : chunk + 2]) for chunk in selection.remote]
        self.held = bytearray(map(self._may_hold, self._spans))

    def _may_hold(self, span: range) -> bool:
        files = [file for _, _, file, _ in self._extents.within(span)]
        return bool(files) and not any(isinstance(file, StagedFile) and file.is_new for file in files)

    def survey(self, cache: HashCache, stop: Stop) -> None:
        """Find out what other files hold in the chunks' places, so that it can be reused or be a base for deltas."""
        hashes, chunks = list(self.hashes), [chunk for chunk, held in enumerate(self.held) if held]
        found = hashes_of(self._extents, [self._spans[chunk] for chunk in chunks], cache, stop)
        for chunk, known in zip(chunks, found, strict=True):
            self.held[chunk], hashes[chunk] = bool(known), known
        self.hashes = hashes

    def window(self, chunks: range) -> memoryview:
        return self._windows.lend(chunks)

    def keep(self, chunk: int, data: memoryview) -> None:
        for start, size, file, offset in self._extents.within(self._spans[chunk]):
            assert isinstance(file, StagedFile)
            file.write(offset, data[start : start + size])
        self.held[chunk] = 1
        if (mirror := self.mirror) is not None:
            mirror.keep(chunk, data)

    def read(self, chunk: int) -> memoryview:
        out = self.window(range(chunk, chunk + 1))
        with contextlib.suppress(OSError, EOFError, Gone):
            if self._extents.read_into(self._spans[chunk], out):
                return out
        return memoryview(b"")

    def contents(self) -> memoryview:
        """Nothing: the files are the result."""
        return memoryview(b"")
