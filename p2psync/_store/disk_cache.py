"""The chunk cache on disk: one file for each version fetched, finished or not.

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
import re
import secrets
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from p2psync._errors import LimitExceededError, SyncError
from p2psync._format.manifest import HASH_BYTES, MAX_CHUNK_BYTES, digest, split_hashes
from p2psync._store.selection import Selection
from p2psync._store.snapshot import POLL_S
from p2psync._store.store import Store
from p2psync._text import format_bytes
from p2psync._threads import Stop

_MAGIC = b"p2psync chunks 1"
_PREAMBLE = struct.Struct(">16sQ")  # the magic and the number of chunks
# The digest of the header, which also checks it, and a random part for when two processes want one version.
_NAME = re.compile(r"([0-9a-f]{32})-[0-9a-f]{8}\.chunks")
# A multiple of every page size in use, so that the chunks can be mapped.
_DATA_ALIGNMENT = 1 << 16
# Without `cache_limit` the cache holds this much, or two versions of its largest state if that is more.
DEFAULT_LIMIT = 16 << 30
# A cache may hold thousands of small versions. Only recent ones are likely to help, and each takes a descriptor.
_MAX_EXAMINED, _MAX_LENDERS = 64, 4
# Lets a private map be larger than memory. Python names the flag from 3.13.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def _header(bounds: Sequence[int], hashes: Sequence[bytes]) -> bytes:
    return _PREAMBLE.pack(_MAGIC, len(hashes)) + np.diff(bounds).astype(">u4").tobytes() + b"".join(hashes)


def _key(header: bytes) -> str:
    return digest(header)[:16].hex()


def _data_start(chunks: int) -> int:
    return -(-(_PREAMBLE.size + chunks * (4 + HASH_BYTES + 1)) // _DATA_ALIGNMENT) * _DATA_ALIGNMENT


def _allocate(fd: int, size: int) -> bool:
    """False where the file system cannot. There `posix_fallocate` would write to every block, for minutes."""
    fallocate = getattr(ctypes.CDLL(None, use_errno=True), "fallocate", None)
    while fallocate is not None and fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size)):
        if (code := ctypes.get_errno()) in (errno.EOPNOTSUPP, errno.ENOSYS):
            return False
        if code != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return fallocate is not None


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # some cluster file systems have no locks. Two fetches then write the same verified bytes.
    return True


def _unlock(fd: int) -> None:
    """Maps and forked children share a lock, and would keep it if the file were only closed."""
    with contextlib.suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_UN)


@contextlib.contextmanager
def _explained(directory: Path, needed: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise LimitExceededError(
                f"the disk is full: the cache in {directory} needs {format_bytes(needed)} for this state "
                f"({error.strerror}). Free some space or choose another cache folder, then fetch again."
            ) from None
        raise SyncError(f"cannot use the cache in {directory}: {error.strerror}. Choose another folder.") from None


class DiskStore:
    durable = True

    def __init__(self, path: Path, fd: int, bounds: Sequence[int], hashes: Sequence[bytes]) -> None:
        self.path = path
        self.fd = fd
        self.bounds = bounds
        self.hashes = hashes
        self.stale: dict[int, bytes] = {}
        self._held_at = _PREAMBLE.size + len(hashes) * (4 + HASH_BYTES)
        self._data_at = _data_start(len(hashes))
        self.held = bytearray(os.pread(fd, len(hashes), self._held_at).ljust(len(hashes), b"\0"))

    @classmethod
    def load(cls, path: Path) -> DiskStore | None:
        """None if its header is damaged."""
        with path.open("r+b") as file:
            header = file.read(_PREAMBLE.size).ljust(_PREAMBLE.size)
            count = _PREAMBLE.unpack(header)[1]
            if count * (4 + HASH_BYTES) > min(os.fstat(file.fileno()).st_size, 1 << 30):
                return None
            sizes, hashes = file.read(count * 4), file.read(count * HASH_BYTES)
            if not path.name.startswith(_key(header + sizes + hashes)):
                return None
            lengths = np.frombuffer(sizes, ">u4").tolist()
            if max(lengths, default=0) > MAX_CHUNK_BYTES:
                return None
            bounds = list(itertools.accumulate(lengths, initial=0))
            return cls(path, os.dup(file.fileno()), bounds, split_hashes(hashes))

    @property
    def file_size(self) -> int:
        return self._data_at + self.bounds[-1]

    def reserve(self) -> None:
        """Claim the space now, so that a full disk shows before the transfer and not at its end."""
        if not _allocate(self.fd, self.file_size):
            os.ftruncate(self.fd, self.file_size)

    def window(self, chunks: range, spare: memoryview | None = None) -> memoryview:
        size = self.bounds[chunks.stop] - self.bounds[chunks.start]
        return memoryview(bytearray(size)) if spare is None else spare[:size]

    def write(self, data: memoryview, at: int) -> None:
        with _explained(self.path.parent, self.file_size):
            while data:
                count = os.pwrite(self.fd, data, at)
                data, at = data[count:], at + count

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
        with _explained(self.path.parent, self.file_size):
            flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
            return memoryview(mmap.mmap(self.fd, self.bounds[-1], flags=flags, offset=self._data_at))

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            _unlock(fd)
            os.close(fd)

    def __del__(self) -> None:
        # Ctrl-C can cut a fetch's clean-up short. No unlocking here: a forked child would unlock its parent's file.
        if self.fd >= 0:
            os.close(self.fd)


class DiskCache:
    """A file is locked by the fetch that fills it, and the folder while files are chosen, made and evicted."""

    def __init__(self, directory: Path, limit: int | None) -> None:
        self._directory = directory / "chunks-v1"
        self._limit = limit
        self._make_directory()

    def _make_directory(self) -> None:
        with _explained(self._directory, 0):
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def open(self, name: str, selection: Selection, gpu: torch.device | None, stop: Stop) -> tuple[Store, list[Store]]:
        needed = _data_start(len(selection)) + selection.size
        if self._limit is not None and needed > self._limit:
            raise LimitExceededError(
                f"this state needs {format_bytes(needed)} in the cache, and cache_limit is "
                f"{format_bytes(self._limit)}. Raise the limit, or fetch part of it with include=."
            )
        self._make_directory()
        with _explained(self._directory, needed), self._locked(stop), contextlib.ExitStack() as on_failure:
            header, wanted = _header(selection.bounds, selection.hashes), set(selection.hashes)
            key = _key(header)
            store: DiskStore | None = None
            others: list[DiskStore] = []
            files = self._files()
            # The version's own file first, and then the most recently used.
            files.sort(key=lambda path: path.name.startswith(key))
            for path in reversed(files[-_MAX_EXAMINED:]):
                if len(others) == _MAX_LENDERS:
                    break
                if (found := DiskStore.load(path)) is None:
                    path.unlink()
                    continue
                on_failure.callback(found.close)
                held = itertools.compress(found.hashes, found.held)
                if store is None and path.name.startswith(key) and _try_lock(found.fd):
                    store = found
                elif found.bounds == selection.bounds or not wanted.isdisjoint(held):
                    others.insert(0, found)
                else:
                    found.close()
            self._make_room(needed, store, others)
            if store is None:
                path = self._directory / f"{key}-{secrets.token_hex(4)}.chunks"
                fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                store = DiskStore(path, fd, selection.bounds, selection.hashes)
                on_failure.callback(store.close)
                on_failure.callback(path.unlink)
                _try_lock(fd)
                store.write(memoryview(header), 0)
            store.reserve()
            os.utime(store.path)
            on_failure.pop_all()
            return store, list(others)

    @contextlib.contextmanager
    def _locked(self, stop: Stop) -> Iterator[None]:
        with (self._directory / "lock").open("ab") as lock:
            while not _try_lock(lock.fileno()):
                stop.wait(POLL_S)
                stop.check()
            try:
                yield
            finally:
                _unlock(lock.fileno())

    def _files(self) -> list[Path]:
        """Least recently used first."""
        paths = [path for path in self._directory.iterdir() if _NAME.fullmatch(path.name)]
        return sorted(paths, key=lambda path: path.stat().st_mtime)

    def _make_room(self, needed: int, store: DiskStore | None, lenders: list[DiskStore]) -> None:
        """Evict other files until this one fits both the limit and the disk.

        An evicted lender stays readable, being open, unless the disk cannot spare its space until then.
        """
        sizes = {path: path.stat().st_size for path in self._files() if store is None or path != store.path}
        used = sum(sizes.values())
        limit = max(DEFAULT_LIMIT, 2 * max([needed, *sizes.values()])) if self._limit is None else self._limit
        growth = needed - (os.fstat(store.fd).st_blocks * 512 if store else 0)
        disk = os.statvfs(self._directory)
        free = disk.f_bavail * disk.f_frsize if disk.f_blocks else growth  # some file systems do not say
        if growth > free + used:  # a failing fallocate would first fill the disk, which others use too
            raise OSError(errno.ENOSPC, f"{format_bytes(free)} free")
        room = min(limit - needed, used + free - growth)
        for path, size in sizes.items():
            if used <= room:
                break
            with path.open("r+b") as file:
                if _try_lock(file.fileno()):
                    path.unlink()
                    used -= size
                    lender = next((lender for lender in lenders if lender.path == path), None)
                    if lender is not None and free < growth:
                        lenders.remove(lender)
                        lender.close()
                    free += size
        if self._limit is not None and used + needed > limit:
            raise LimitExceededError(
                f"running fetches hold {format_bytes(used)} of the cache in {self._directory}, which leaves no "
                "room for this one. Wait for them, or raise cache_limit."
            )

    def done_reading(self, stores: list[Store]) -> None:
        while stores:
            self.close("", stores.pop(), delivered=False)

    def close(self, name: str, store: Store, *, delivered: bool) -> None:
        assert isinstance(store, DiskStore)
        store.close()

    def clear(self) -> None:
        pass
