"""Host buffers that are reused, since faulting in or pinning fresh memory costs more than filling it."""

from __future__ import annotations

import contextlib
import errno
import mmap
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from p2psync import _limits
from p2psync._errors import Blame, LimitExceededError
from p2psync._text import format_bytes

HUGE_PAGE_BYTES = 2 << 20
# Python's `mmap` lacks these names, the first if it was built against old headers.
_MADV_HUGEPAGE, _MADV_WIPEONFORK, _MADV_KEEPONFORK = 14, 18, 19

# A block may exceed a request by an eighth, so that a state whose size wavers still finds its last buffer,
# but by no more than this, so that a large snapshot costs little beyond its size.
MAX_SLACK_BYTES = 16 << 20

# A smaller buffer is not worth reading the limits for, nor hiding from forks.
_CHECKED_BYTES = 16 << 20
# The interpreter, the lanes and the kernel's page tables need some memory beside a new buffer.
_RESERVE_BYTES = 64 << 20
_REMEDY = "Free some memory, lower keep_versions on a donor, or give a receiver a cache_dir."

Pin = Callable[[int], memoryview | None]


class _Block(NamedTuple):
    memory: memoryview
    for_gpu: bool  # it is pinned, or pinning it was tried; only a request to pin may reuse it


class _Idle(NamedTuple):
    block: _Block
    since: float


class Pool:
    """Lends buffers, and takes each back when the last view of it dies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: deque[_Idle] = deque()
        self._lent: dict[int, tuple[object, _Block]] = {}  # each with the weak reference to its lease, by its id
        self._returned: deque[object] = deque()
        self._closed = False

    @property
    def idle_bytes(self) -> int:
        self._take_back()
        return sum(len(idle.block.memory) for idle in self._idle.copy())

    def lend(self, size: int, pin: Pin | None = None) -> memoryview:
        """A buffer of `size` bytes. Where `pin` is given and yields memory, a pinned one."""
        if size == 0:
            return memoryview(bytearray())
        capacity = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        block = self._reuse(capacity, for_gpu=pin is not None)
        if block is None:
            self.trim()  # before allocating, so that idle memory never adds to the peak
            check_memory(capacity)
            memory = pin(capacity) if pin else None
            block = _Block(memory or _map(capacity), for_gpu=pin is not None)
        _advise(block.memory, _MADV_KEEPONFORK)
        lease = np.frombuffer(block.memory, np.uint8, size)  # every view of the result keeps this alive
        # A callback written in Python could be where Ctrl-C is raised, and it would be lost there.
        reference = weakref.ref(lease, self._returned.append)
        with self._lock:
            if not self._closed:
                self._lent[id(reference)] = reference, block
        return lease.data

    def trim(self, idle_s: float = 0) -> None:
        """Free the buffers that have been idle for at least `idle_s`."""
        self._take_back()
        cutoff = time.monotonic() - idle_s
        expired = []  # freed on return, outside the lock
        with self._lock:
            while self._idle and self._idle[0].since <= cutoff:
                expired.append(self._idle.popleft())

    def close(self) -> None:
        """Free the idle buffers now, and the lent ones as they come back."""
        with self._lock:
            self._closed = True
            lent, self._lent = self._lent, {}
        del lent  # outside the lock, since freeing pinned memory waits for the GPU
        self.trim()

    def _reuse(self, capacity: int, *, for_gpu: bool) -> _Block | None:
        self._take_back()
        largest = capacity + min(capacity // 8, MAX_SLACK_BYTES)
        with self._lock:
            for index in reversed(range(len(self._idle))):  # the most recently used is the warmest
                block = self._idle[index].block
                if block.for_gpu == for_gpu and capacity <= len(block.memory) <= largest:
                    del self._idle[index]
                    return block
        return None

    def _take_back(self) -> None:
        with self._lock:
            while self._returned:
                if lent := self._lent.pop(id(self._returned.popleft()), None):
                    hide_from_forks(lent[1].memory)
                    self._idle.append(_Idle(lent[1], time.monotonic()))


def hide_from_forks(buffer: memoryview) -> None:
    """Until it is lent again, a forked child sees zeros in this buffer of a pool's.

    A fork, as for a DataLoader's workers, makes the next write to each page that the child inherits a page fault.
    """
    _advise(buffer, _MADV_WIPEONFORK)


def _advise(buffer: memoryview, advice: int) -> None:
    owner: object = buffer
    while isinstance(owner, memoryview | np.ndarray):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, mmap.mmap) and len(owner) >= _CHECKED_BYTES:
        try:
            owner.madvise(advice)
        except OSError as error:
            if advice == _MADV_KEEPONFORK and error.errno != errno.EINVAL:  # a sandbox knows both or neither
                raise


def check_memory(size: int, freeing: int = 0) -> None:
    """Mapping succeeds beyond the limits. It is filling the pages that gets the process killed."""
    if size - freeing >= _CHECKED_BYTES and size > (room := _limits.memory_available() + freeing - _RESERVE_BYTES):
        raise LimitExceededError(
            f"cannot allocate {format_bytes(size)} of host memory: {format_bytes(max(room, 0))} is left of the "
            f"{format_bytes(_limits.memory_limit())} that this process may use. {_REMEDY}",
            blame=Blame.LOCAL,
        )


def _map(size: int) -> memoryview:
    try:
        # Private, so that a forked child gets a copy that reuse in the parent cannot change.
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise LimitExceededError(
            f"cannot allocate {format_bytes(size)} of host memory ({error}). {_REMEDY}", blame=Blame.LOCAL
        ) from None
    if size >= HUGE_PAGE_BYTES:
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            memory.madvise(_MADV_HUGEPAGE)
    return memoryview(memory)
