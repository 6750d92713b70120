"""The chunk cache on disk: which files a fetch uses, and which make room for it."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from p2psync._errors import Blame, LimitExceededError
from p2psync._native import Descriptor
from p2psync._store.disk_store import DiskStore, data_start, explained, header_key, pack_header, try_lock, unlock
from p2psync._store.live import POLL_S
from p2psync._store.selection import Selection
from p2psync._store.store import Store
from p2psync._text import format_bytes
from p2psync._threads import Stop, Stopped
from p2psync._torch import Device

# The digest of the header, which also checks it, and a random part for when two processes want one version.
_NAME = re.compile(r"([0-9a-f]{32})-[0-9a-f]{8}\.chunks")
# Without `cache_limit` the cache holds this much, or two versions of its largest state if that is more.
DEFAULT_LIMIT = 16 << 30
# A cache may hold thousands of small versions. Only recent ones are likely to help, and each takes a descriptor.
_MAX_EXAMINED, _MAX_LENDERS = 64, 4


class DiskCache:
    """A file is locked by the fetch that fills it, and the folder while files are chosen, made and evicted."""

    def __init__(self, directory: Path, limit: int | None) -> None:
        self._directory = directory / "chunks-v1"
        self._limit = limit
        self._make_directory()

    def _make_directory(self) -> None:
        with explained(self._directory, 0):
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def open(self, name: str, selection: Selection, gpu: Device | None, stop: Stop) -> tuple[Store, list[Store]]:
        needed = data_start(len(selection)) + selection.size
        if self._limit is not None and needed > self._limit:
            raise LimitExceededError(
                f"this state needs {format_bytes(needed)} in the cache, and cache_limit is "
                f"{format_bytes(self._limit)}. Raise the limit, or fetch part of it with include=."
            )
        self._make_directory()
        with explained(self._directory, needed), self._locked(stop), contextlib.ExitStack() as on_failure:
            header, wanted = pack_header(selection.bounds, selection.hashes), set(selection.hashes)
            key = header_key(header)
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
                if store is None and path.name.startswith(key) and try_lock(found.fd):
                    store = found
                elif found.bounds == selection.bounds or not wanted.isdisjoint(held):
                    others.insert(0, found)
                else:
                    found.close()
            self._make_room(needed, store, others)
            if store is None:
                path = self._directory / f"{key}-{secrets.token_hex(4)}.chunks"
                file = Descriptor(os.open, path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                store = DiskStore(path, file, selection.bounds, selection.hashes)
                on_failure.callback(store.close)
                on_failure.callback(path.unlink)
                try_lock(file.fd)
                store.write(memoryview(header), 0)
            store.reserve()
            os.utime(store.path)
            on_failure.pop_all()
            return store, list(others)

    @contextlib.contextmanager
    def _locked(self, stop: Stop) -> Iterator[None]:
        with (self._directory / "lock").open("ab") as lock:
            while not try_lock(lock.fileno()):
                stop.wait(POLL_S)
                stop.check()
            try:
                yield
            finally:
                unlock(lock.fileno())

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
                if try_lock(file.fileno()):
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
                "room for this one. Wait for them, or raise cache_limit.",
                blame=Blame.LOCAL,
            )

    def done_reading(self, stores: list[Store]) -> None:
        while stores:
            self.close("", stores.pop(), delivered=False)

    def close(self, name: str, store: Store, *, delivered: bool) -> None:
        assert isinstance(store, DiskStore)
        store.close()

    def discard(self, store: Store, *, keeping: Sequence[Store]) -> None:
        assert isinstance(store, DiskStore)
        if not any(isinstance(other, DiskStore) and other.path == store.path for other in keeping):
            # The node's own thread calls this, and must not wait for the folder. The limit evicts what stays.
            (at_once := Stop()).set()
            with contextlib.suppress(OSError, Stopped), self._locked(at_once), store.path.open("r+b") as file:
                if try_lock(file.fileno()):
                    store.path.unlink()

    def clear(self) -> None:
        pass
