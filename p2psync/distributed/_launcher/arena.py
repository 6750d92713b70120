"""The memory that a rank shares with its launcher."""

from __future__ import annotations

import mmap
import os
import threading
import time
from collections import defaultdict

from p2psync._errors import Blame, LimitExceededError
from p2psync._text import format_bytes

# Blocks come in powers of two and keep their size, so the file needs more addresses than it ever has pages.
_ADDRESSES_PER_BYTE_OF_RAM = 8
# A block that has not been used for this long gives its pages back.
_IDLE_S = 30.0


def create() -> int:
    """A sparse file in memory. Unlike one in /dev/shm, it leaves no name behind and a container does not cap it."""
    descriptor = os.memfd_create("p2psync")
    os.ftruncate(descriptor, _ADDRESSES_PER_BYTE_OF_RAM * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    return descriptor


def attach(descriptor: int) -> mmap.mmap:
    """It takes the descriptor over."""
    try:
        mapping = mmap.mmap(descriptor, 0)
    finally:
        os.close(descriptor)
    mapping.madvise(mmap.MADV_DONTDUMP)
    return mapping


class Arena:
    """The rank's side, which decides what lies where. Any thread may use it."""

    def __init__(self, mapping: mmap.mmap) -> None:
        self._mapping = mapping
        self._lock = threading.Lock()
        self._end = 0
        self._free: defaultdict[int, list[tuple[int, float | None]]] = defaultdict(list)  # offsets, and when last used

    def allocate(self, size: int) -> int:
        """Returns the offset."""
        block = _block(size)
        with self._lock:
            if self._free[block]:
                return self._free[block].pop()[0]
            if self._end + block > len(self._mapping):
                raise LimitExceededError(
                    f"no host memory is left for a collective of {format_bytes(size)}. Split it into smaller ones.",
                    blame=Blame.LOCAL,
                )
            self._end += block
            return self._end - block

    def release(self, offset: int, size: int, *, is_sound: bool) -> None:
        if not is_sound:
            return self._mapping.madvise(mmap.MADV_REMOVE, offset, _block(size))
        with self._lock:
            self._free[_block(size)].append((offset, time.monotonic()))

    def trim(self) -> None:
        with self._lock:
            for block, free in self._free.items():
                for index, (offset, used_at) in enumerate(free):
                    if used_at is not None and time.monotonic() - used_at > _IDLE_S:
                        self._mapping.madvise(mmap.MADV_REMOVE, offset, block)
                        free[index] = offset, None


def _block(size: int) -> int:
    return max(mmap.PAGESIZE, 1 << (size - 1).bit_length())
