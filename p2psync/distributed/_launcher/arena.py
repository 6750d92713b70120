"""The memory that a rank shares with its launcher. It grows with use, by segments.

They are System V segments. Unlike a file in memory, those need no descriptor, and neither `ulimit -f` nor the size of
a container's /dev/shm limits them.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from p2psync._errors import Blame, LimitExceededError
from p2psync._format.manifest import padded
from p2psync._staging import Stager
from p2psync._text import format_bytes

# A new segment is as large as all the others, within these bounds, or as large as the call that needs it.
_LEAST_BYTES, _MOST_BYTES = 1 << 20, 256 << 20
# A segment that has not been used for this long is given back.
IDLE_S = 30.0

_IPC_PRIVATE = _IPC_RMID = 0
_libc = ctypes.CDLL(None, use_errno=True)
_libc.shmat.restype = ctypes.c_ssize_t


def attach(segment: int, size: int) -> memoryview:
    """It is detached when its last view dies."""
    address = ctypes.c_void_p(_checked(_libc.shmat(segment, None, 0)))
    for advice in (mmap.MADV_DONTDUMP, mmap.MADV_DONTFORK):  # a data loader's processes would keep it alive
        _libc.madvise(address, ctypes.c_size_t(size), advice)
    memory = (ctypes.c_char * size).from_address(address.value or 0)
    weakref.finalize(memory, _libc.shmdt, address).atexit = False
    return memoryview(memory).cast("B")


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


class _Segment:
    def __init__(self, size: int) -> None:
        self.id = _checked(_libc.shmget(_IPC_PRIVATE, ctypes.c_size_t(size), 0o600))
        try:
            self.memory = attach(self.id, size)
        finally:  # it now ends with the last process that has it, however that ends
            _libc.shmctl(self.id, _IPC_RMID, None)
        self.users, self.used_at = 0, time.monotonic()
        self.is_for_gpu = False
        self.undo = contextlib.ExitStack()
        self._ends, self._starts = {0: size}, {size: 0}  # of each gap, by its other end

    def take(self, size: int) -> int | None:
        start = next((start for start, end in self._ends.items() if end - start >= size), None)
        if start is not None:
            del self._starts[end := self._ends.pop(start)]
            if start + size < end:
                self._ends[start + size], self._starts[end] = end, start + size
            self.users += 1
        return start

    def give_back(self, start: int, end: int) -> None:
        start, end = self._starts.pop(start, start), self._ends.pop(end, end)
        self._ends[start], self._starts[end] = end, start


class Block(NamedTuple):
    segment: _Segment
    offset: int
    size: int


class Arena:
    """The rank's side, which decides what lies where. One thread allocates, and any may do the rest."""

    def __init__(self, stager: Stager, share: Callable[[int, int], object], unshare: Callable[[int], object]) -> None:
        """`share` has the launcher attach a segment of some size, or raises `OSError`."""
        self._stager, self._share, self._unshare = stager, share, unshare
        self._lock = threading.Lock()
        self._segments: list[_Segment] = []

    def allocate(self, size: int, device: torch.device) -> Block:
        size = padded(max(size, 1))
        with self._lock:
            block = next(self._blocks(size), None)
        block = block or self._grow(size)
        if device.type == "cuda" and not (segment := block.segment).is_for_gpu:
            segment.is_for_gpu = True
            if pin := self._stager.pin_in_place(segment.memory, device):
                segment.undo.callback(pin.release)
        return block

    def release(self, block: Block, *, is_sound: bool) -> None:
        """The launcher may still write to a block that is not sound, so that is never used again."""
        with self._lock:
            block.segment.users -= 1
            block.segment.used_at = time.monotonic()
            if is_sound:
                block.segment.give_back(block.offset, block.offset + block.size)

    def trim(self, idle_s: float) -> None:
        with self._lock:
            idle = [each for each in self._segments if not each.users and time.monotonic() - each.used_at >= idle_s]
            self._segments = [each for each in self._segments if each not in idle]
        for segment in idle:
            segment.undo.close()

    def _blocks(self, size: int) -> Iterator[Block]:
        for segment in self._segments:
            if (offset := segment.take(size)) is not None:
                yield Block(segment, offset, size)

    def _grow(self, size: int) -> Block:
        length = max(size, min(sum(len(each.memory) for each in self._segments), _MOST_BYTES), _LEAST_BYTES)
        length += -length % mmap.PAGESIZE
        self.trim(0)  # those are too small, and must not add to the peak
        try:
            self._share((segment := _Segment(length)).id, length)
        except OSError as error:
            raise LimitExceededError(
                f"no shared memory is left for a collective of {format_bytes(size)} ({error.strerror or error}). "
                "Split it into smaller ones, or raise `ulimit -v` or the limits that `ipcs -lm` shows.",
                blame=Blame.LOCAL,
            ) from None
        segment.undo.callback(functools.partial(self._unshare, segment.id))
        segment.take(size)
        with self._lock:
            self._segments.append(segment)
        return Block(segment, 0, size)
