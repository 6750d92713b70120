"""A store whose chunks go straight to their places in the files that are being made, so the disk holds them once."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from p2psync._errors import Blame, LimitExceededError, SyncError, shortage
from p2psync._format.manifest import Manifest, digest
from p2psync._store.disk_store import allocate
from p2psync._store.files.extents import Extent, Extents, Readable, pread_into, pwrite_all
from p2psync._store.selection import Selection
from p2psync._store.served import Gone
from p2psync._store.store import Store, window_apart
from p2psync._text import format_bytes, printable
from p2psync._threads import Stop, for_each


class StagedFile:
    """A file that is being filled. It may be there already, from a fetch that was stopped."""

    def __init__(self, path: Path, size: int, *, sparse: bool = False) -> None:
        self.path = path
        self.size = size
        with self.explaining():
            path.parent.mkdir(parents=True, exist_ok=True)
            self.fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            weakref.finalize(self, os.close, self.fd)
            found = os.fstat(self.fd)
            self.inode = found.st_ino
            self.is_new = not found.st_size
            if size and not sparse:  # so that a full disk shows before the transfer, and not at its end
                check_space(path.parent, size - found.st_blocks * 512)
                allocate(self.fd, size)
            os.ftruncate(self.fd, size)

    def read_into(self, offset: int, out: memoryview) -> None:
        pread_into(self.fd, offset, out)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        with self.explaining():
            pwrite_all(self.fd, offset, data)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno is None:  # not the disk's, but such as a signal handler's TimeoutError
                raise
            problem = f"cannot write {printable(self.path)}: {error.strerror}. Give an output on another disk."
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

    def __init__(self, selection: Selection, extents: Extents[Readable]) -> None:
        """The extents count in the manifest's stream. Only `StagedFile`s can be written to."""
        self.bounds: Sequence[int] = selection.bounds
        self.hashes: Sequence[bytes] = selection.hashes
        self.stale: dict[int, bytes] = {}
        self.mirror: Store | None = None
        """Is given each chunk too."""
        self._extents = extents
        self._spans = [range(*selection.manifest.bounds[chunk : chunk + 2]) for chunk in selection.remote]
        self.held = bytearray(map(self._may_hold, self._spans))

    def _may_hold(self, span: range) -> bool:
        files = [extent.file for extent in self._extents.within(span)]
        return bool(files) and not any(isinstance(file, StagedFile) and file.is_new for file in files)

    def survey(self, stop: Stop) -> None:
        """Find out what other files hold in the chunks' places, so that it can be reused or be a base for deltas."""
        hashes = list(self.hashes)

        def look(chunk: int) -> None:
            data = self.read(chunk)
            self.held[chunk], hashes[chunk] = bool(data), digest(data)

        for_each([chunk for chunk, held in enumerate(self.held) if held], look, stop)
        self.hashes = hashes

    def window(self, chunks: range) -> memoryview:
        return window_apart(self.bounds, chunks)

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
