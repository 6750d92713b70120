"""A file that is served: held open, so that it survives being renamed or deleted, or else copied to memory."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import mmap
import os
import stat
import time
import weakref
from typing import Any, BinaryIO

from p2psync._store.disk_store import MAP_NORESERVE
from p2psync._store.files.extents import pread_into
from p2psync._store.served import Gone
from p2psync._threads import Stop, for_each

_COPY_BYTES = 8 << 20
# A write within one tick of the file system's clock leaves the times as they were. Some tick in whole seconds.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


class Changed(Gone):
    """The file has been written to since it was opened, or can no longer be read."""


class HeldFile:
    """Any thread may read it."""

    def __init__(self, fd: int) -> None:
        """Takes over the descriptor."""
        self._fd = fd
        self._close = weakref.finalize(self, os.close, fd)
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file")
        self.size = found.st_size
        self.modified = found.st_mtime_ns
        self.mode = found.st_mode & 0o777
        inode = found.st_dev, found.st_ino
        settled = time.time_ns() - found.st_ctime_ns > (_FINE_TICK_NS if found.st_ctime_ns % 10**9 else _COARSE_TICK_NS)
        self.identity = (*inode, self.size, self.modified, found.st_ctime_ns) if settled else None
        """Equal, in another process too, only while the contents are."""
        self.copy: memoryview | None = None
        self._map: mmap.mmap | None = None
        self._failed = False

    @classmethod
    def open(cls, path: os.PathLike[str]) -> HeldFile:
        return cls(os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # a named pipe would block

    @property
    def has_changed(self) -> bool:
        """Renaming and deleting alter only the ctime, so that is left out."""
        if self.copy is not None:
            return False
        with contextlib.suppress(OSError):
            found = os.fstat(self._fd)
            return self._failed or (found.st_size, found.st_mtime_ns) != (self.size, self.modified)
        return True

    def copy_to_memory(self) -> None:
        """From then on the file may change. Call it before `view`."""
        if self.size < _COPY_BYTES:
            copy = memoryview(bytearray(self.size))
        else:
            memory = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError, AttributeError):  # a kernel without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            copy = memoryview(memory)
        for_each(range(0, self.size, _COPY_BYTES), lambda at: self.read_into(at, copy[at : at + _COPY_BYTES]), Stop())
        self.copy = copy
        self._close()

    def read_into(self, offset: int, out: memoryview) -> None:
        """Raises `Changed`. A write sets the file's time first, so a look at that afterwards covers the read."""
        if self.copy is not None:
            out[:] = self.copy[offset : offset + len(out)]
            return
        try:
            pread_into(self._fd, offset, out)
        except (OSError, EOFError):
            self._failed = True
        if self.has_changed:
            raise Changed

    def read(self, offset: int, size: int) -> bytes:
        """Fewer at its end."""
        self.read_into(offset, memoryview(data := bytearray(max(0, min(size, self.size - offset)))))
        return bytes(data)

    def reader(self) -> BinaryIO:
        return io.BufferedReader(_Reader(self))

    def view(self) -> memoryview:
        """All of it, for tensors to be laid over. Their addresses then tell where they lie, with no byte read."""
        if self.copy is not None or not self.size:
            return self.copy if self.copy is not None else memoryview(bytearray())
        if self._map is None:
            self._map = mmap.mmap(self._fd, self.size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
        return memoryview(self._map)

    @property
    def address(self) -> int | None:
        """Of the `view`, if there is one."""
        return address_of(self.view()) if self.size and (self.copy or self._map) is not None else None

    def forget_pages(self) -> None:
        """Give back what was read through the `view`."""
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


class _Reader(io.RawIOBase):
    def __init__(self, file: HeldFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._file.size - self._position)]
        self._file.read_into(min(self._position, self._file.size), out)
        self._position += len(out)
        return len(out)
