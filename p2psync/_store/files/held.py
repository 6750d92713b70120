"""A file as it was when it was listed. A read gives those bytes, or says that they are gone."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import mmap
import os
import resource
import stat
import time
from pathlib import Path
from typing import Any, BinaryIO

from p2psync._errors import Gone, shortage
from p2psync._native import Descriptor
from p2psync._store.disk_store import MAP_NORESERVE
from p2psync._store.files.extents import pread_into
from p2psync._store.files.root import Root
from p2psync._threads import Stop, for_each

_READ = os.O_RDONLY | os.O_NONBLOCK  # a named pipe would block
_COPY_BYTES = 8 << 20
# A map takes a descriptor, so a smaller file that has none is copied.
_MAPPED_BYTES = 1 << 20
# A write within one tick of the file system's clock leaves the times as they were. Some tick in whole seconds.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


Identity = tuple[int, int, int, int, int]


class Changed(Gone):
    """The file has been written to since it was listed, or can no longer be read."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path


def tick_of(time_ns: int) -> int:
    """That of the clock which gave a file this time."""
    return _FINE_TICK_NS if time_ns % 10**9 else _COARSE_TICK_NS


def identity_of(found: os.stat_result, now_ns: int) -> Identity | None:
    """Equal, in another process too, only while the contents are. None while a write could leave it as it is."""
    changed, modified = found.st_ctime_ns, found.st_mtime_ns
    tick = tick_of(changed)
    if now_ns - changed <= tick and abs(now_ns - modified) <= tick:
        return None
    return found.st_dev, found.st_ino, found.st_size, modified, changed


def descriptors_to_spare() -> int:
    """For one set of files. A process may hold several sets, and needs the rest for its sockets."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (1 << 20 if limit == resource.RLIM_INFINITY else limit) // 8


class HeldFile:
    """Any thread may read it. Unless it is held or copied, each read opens it by its path."""

    copy: memoryview | None = None
    grows = False
    """Something appends to it, so a greater size is no change."""
    failure: OSError | None = None
    """Why it could not be read."""
    _held: Descriptor | None = None
    _map: mmap.mmap | None = None
    _spoilt = False

    def __init__(self, root: Root, path: str, size: int, modified: int, identity: Identity | None) -> None:
        self._root, self.path, self.size, self.modified, self.identity = root, path, size, modified, identity

    @classmethod
    def open(cls, path: Path) -> HeldFile:
        """As it is now, and held."""
        return cls.of(Descriptor(os.open, path, _READ), path.name)

    @classmethod
    def of(cls, opened: Descriptor, name: str) -> HeldFile:
        file = cls.__new__(cls)
        file._held = opened
        now, found = time.time_ns(), os.fstat(opened.fd)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file")
        file.path, file.size, file.modified = name, found.st_size, found.st_mtime_ns
        file.identity = identity_of(found, now)
        return file

    @classmethod
    def in_memory(cls, data: memoryview) -> HeldFile:
        file = cls.__new__(cls)
        file.path, file.size, file.modified, file.identity, file.copy = "", len(data), 0, None, data
        return file

    @property
    def is_open(self) -> bool:
        return self._held is not None

    def hold(self) -> None:
        """From then on it may be renamed or deleted. If it cannot be opened, the first read fails."""
        if self._held is None and self.copy is None:
            with contextlib.suppress(OSError):
                self._held = self._root.open(self.path, _READ)

    @property
    def has_changed(self) -> bool:
        """Of one that is not held, as far as its reads have shown."""
        if self._spoilt or self._held is None:
            return self._spoilt
        with contextlib.suppress(OSError):
            return self._differs(os.fstat(self._held.fd))
        return True

    def _differs(self, found: os.stat_result) -> bool:
        """Renaming and deleting alter only the ctime, so that is left out."""
        is_same = found.st_size == self.size and found.st_mtime_ns == self.modified
        return not (is_same or (self.grows and found.st_size > self.size))

    def copy_to_memory(self) -> None:
        """From then on the file may change. Call it before `view`."""
        if self.size < _COPY_BYTES:
            self.read_into(0, copy := memoryview(bytearray(self.size)))
        else:
            memory = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError, AttributeError):  # a kernel without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            copy, starts = memoryview(memory), range(0, self.size, _COPY_BYTES)
            for_each(starts, lambda at: self.read_into(at, copy[at : at + _COPY_BYTES]), Stop())
        self.copy, self._held = copy, None

    def read_into(self, offset: int, out: memoryview) -> None:
        """Raises `Changed`. A write sets the file's time first, so a look at that afterwards covers the read."""
        if self.copy is not None:
            out[:] = self.copy[offset : offset + len(out)]
            return
        try:
            file = self._held or self._root.open(self.path, _READ)
            pread_into(file.fd, offset, out)
            self._spoilt |= self._differs(os.fstat(file.fd))
        except EOFError:
            self._spoilt = True
        except OSError as error:
            if lack := shortage(error):
                raise lack from None
            self._spoilt, self.failure = True, error.with_traceback(None)
        if self._spoilt:
            raise Changed(self.path)

    def read(self, offset: int, size: int) -> bytes:
        """Fewer at its end."""
        self.read_into(offset, memoryview(data := bytearray(max(0, min(size, self.size - offset)))))
        return bytes(data)

    def reader(self) -> BinaryIO:
        return io.BufferedReader(_Reader(self))

    def view(self) -> memoryview:
        """All of it, for tensors to be laid over. Their addresses then tell where they lie, with no byte read."""
        if self.copy is None and self._held is None and self.size < _MAPPED_BYTES:
            self.copy_to_memory()
        if self.copy is not None or not self.size:
            return self.copy if self.copy is not None else memoryview(bytearray())
        if self._map is None:
            self.hold()
            if self._held is None or self.has_changed:
                raise Changed(self.path)
            self._map = mmap.mmap(self._held.fd, self.size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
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
