"""One file of the chunk cache on disk, which holds a version that was fetched, in part or whole.

A file holds a header (the chunks' sizes and hashes), a byte for each chunk that says whether it has been
written, and the chunks in order. Nothing in it is trusted: every chunk is hashed again before it is used,
so a crash needs no journal and no fsync.

Only verified bytes are ever written, and a file never serves another version. So a finished one can be
mapped as the fetched tensors, and stay mapped while other processes read, repair or evict it.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import itertools
import mmap
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from p2psync._errors import Blame, LimitExceededError, SyncError, shortage
from p2psync._format.manifest import HASH_BYTES, MAX_CHUNK_BYTES, digest, split_hashes
from p2psync._native import Descriptor
from p2psync._store.files.extents import pwrite_all
from p2psync._store.store import Windows
from p2psync._text import format_bytes

_MAGIC = b"p2psync chunks 1"
_PREAMBLE = struct.Struct(">16sQ")  # the magic and the number of chunks
# A multiple of every page size in use, so that the chunks can be mapped.
_DATA_ALIGNMENT = 1 << 16
# Lets a private map be larger than memory. Python names the flag from 3.13.
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def pack_header(bounds: Sequence[int], hashes: Sequence[bytes]) -> bytes:
    return _PREAMBLE.pack(_MAGIC, len(hashes)) + np.diff(bounds).astype(">u4").tobytes() + b"".join(hashes)


def header_key(header: bytes) -> str:
    return digest(header)[:16].hex()


def data_start(chunks: int) -> int:
    return -(-(_PREAMBLE.size + chunks * (4 + HASH_BYTES + 1)) // _DATA_ALIGNMENT) * _DATA_ALIGNMENT


def allocate(fd: int, size: int) -> bool:
    """False where the file system cannot. There `posix_fallocate` would write to every block, for minutes."""
    fallocate = getattr(ctypes.CDLL(None, use_errno=True), "fallocate", None)
    while fallocate is not None and fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size)):
        if (code := ctypes.get_errno()) in (errno.EOPNOTSUPP, errno.ENOSYS):
            return False
        if code != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return fallocate is not None


def try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # some cluster file systems have no locks. Two fetches then write the same verified bytes.
    return True


def unlock(fd: int) -> None:
    """Maps and forked children share a lock, and would keep it if the file were only closed."""
    with contextlib.suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_UN)


@contextlib.contextmanager
def explained(directory: Path, needed: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise LimitExceededError(
                f"the disk is full: the cache in {directory} needs {format_bytes(needed)} for this state "
                f"({error.strerror}). Free some space or choose another cache folder, then fetch again.",
                blame=Blame.LOCAL,
            ) from None
        problem = f"cannot use the cache in {directory}: {error.strerror}. Choose another folder."
        raise shortage(error) or SyncError(problem, blame=Blame.LOCAL) from None


class DiskStore:
    durable = True

    def __init__(self, path: Path, file: Descriptor, bounds: Sequence[int], hashes: Sequence[bytes]) -> None:
        self.path = path
        self._file = file  # only `close` unlocks it, since a forked child would unlock its parent's file
        self.bounds = bounds
        self.hashes = hashes
        self._windows = Windows(bounds)
        self.stale: dict[int, bytes] = {}
        self._held_at = _PREAMBLE.size + len(hashes) * (4 + HASH_BYTES)
        self._data_at = data_start(len(hashes))
        self.held = bytearray(os.pread(file.fd, len(hashes), self._held_at).ljust(len(hashes), b"\0"))

    @classmethod
    def load(cls, path: Path) -> DiskStore | None:
        """None if its header is damaged."""
        with path.open("r+b") as file:
            header = file.read(_PREAMBLE.size).ljust(_PREAMBLE.size)
            count = _PREAMBLE.unpack(header)[1]
            if count * (4 + HASH_BYTES) > min(os.fstat(file.fileno()).st_size, 1 << 30):
                return None
            sizes, hashes = file.read(count * 4), file.read(count * HASH_BYTES)
            if not path.name.startswith(header_key(header + sizes + hashes)):
                return None
            lengths = np.frombuffer(sizes, ">u4").tolist()
            if max(lengths, default=0) > MAX_CHUNK_BYTES:
                return None
            bounds = list(itertools.accumulate(lengths, initial=0))
            return cls(path, Descriptor(os.dup, file.fileno()), bounds, split_hashes(hashes))

    @property
    def fd(self) -> int:
        return self._file.fd

    @property
    def file_size(self) -> int:
        return self._data_at + self.bounds[-1]

    def reserve(self) -> None:
        """Claim the space now, so that a full disk shows before the transfer and not at its end."""
        if not allocate(self.fd, self.file_size):
            os.ftruncate(self.fd, self.file_size)

    def window(self, chunks: range) -> memoryview:
        return self._windows.lend(chunks)

    def write(self, data: memoryview, at: int) -> None:
        with explained(self.path.parent, self.file_size):
            pwrite_all(self.fd, at, data)

    def keep(self, chunk: int, data: memoryview) -> None:
        self.write(data, self._data_at + self.bounds[chunk])
        self.write(memoryview(b"\1"), self._held_at + chunk)
        self.held[chunk] = 1

    def read(self, chunk: int) -> memoryview:
        start, end = self.bounds[chunk : chunk + 2]
        try:
            return memoryview(os.pread(self.fd, end - start, self._data_at + start))
        except OSError:  # a bad sector is one more kind of damage
            return memoryview(b"")

    def contents(self) -> memoryview:
        if not self.bounds[-1]:
            return memoryview(bytearray())
        with explained(self.path.parent, self.file_size):
            flags = mmap.MAP_PRIVATE | MAP_NORESERVE
            return memoryview(mmap.mmap(self.fd, self.bounds[-1], flags=flags, offset=self._data_at))

    def close(self) -> None:
        if self.fd >= 0:
            unlock(self.fd)
            self._file.close()
