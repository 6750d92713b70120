"""Host buffers, and the copies between them and tensors. Only a copy of a tensor brings torch in."""

from __future__ import annotations

import bisect
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from p2psync import _limits, _native, _torch
from p2psync._staging.placements import Pin, Placement, Waited, thread_count
from p2psync._staging.pool import Pool, check_memory
from p2psync._staging.streams import Streams
from p2psync._torch import Device, Tensor

if TYPE_CHECKING:
    from typing_extensions import Buffer

    from p2psync._staging.copier import Copier

T = TypeVar("T")

# Pinned pages cannot be swapped or reclaimed, so by default most of the memory stays out of reach.
DEFAULT_PINNED_SHARE = 0.25


class Stager:
    """Moves tensors to and from host buffers, which it also provides. Thread-safe.

    A placement is a dense tensor and its offset, a multiple of ALIGNMENT, in a stream of bytes. Calls block
    and cannot be cancelled. Once they return or raise, no device is using the tensors or the buffer.
    """

    def __init__(self, *, pinned_limit: int | None = None) -> None:
        if pinned_limit is None:
            pinned_limit = int(DEFAULT_PINNED_SHARE * _limits.memory_limit())
        if pinned_limit < 0:
            raise ValueError(f"pinned_limit must be 0 or more bytes, not {pinned_limit}")
        self._pool = Pool()
        self._pinned_limit = int(pinned_limit)
        self._copiers: list[Copier] = []  # the first is the one, should two threads each make one
        if _torch.in_use():  # now, and not while a training step waits for its first copy
            self._add_copier()

    def _add_copier(self) -> None:
        from p2psync._staging.copier import Copier

        self._copiers.append(Copier(self._pinned_limit))

    @property
    def _copier(self) -> Copier:
        if not self._copiers:
            self._add_copier()
        return self._copiers[0]

    @property
    def pinned_bytes(self) -> int:
        """All the pinned memory that this stager holds or has lent, the ring included."""
        return sum(copier.gpus.pinned_bytes for copier in self._copiers)

    def allocate(self, size: int, *, pin_for: Device | None = None) -> memoryview:
        """Page-aligned bytes with arbitrary contents, which return to the pool when their last view dies.

        They are pinned if `pin_for` is a CUDA device and they fit the budget. Those do not survive a fork.
        """
        gpu = None if pin_for is None else self._copier.gpus.get(pin_for)
        return self._pool.lend(size, None if gpu is None else functools.partial(self._copier.gpus.pin, gpu))

    def pin_in_place(self, memory: memoryview, device: Device) -> Pin | None:
        """Pin whole pages of our own mapping, which makes them resident. None if they are not pinned.

        Copies go straight to and from a buffer that lies within one such range. Ranges must not overlap.
        """
        gpu = self._copier.gpus.get(device)
        return None if gpu is None else self._copier.gpus.pin_in_place(gpu, memory)

    def check_room(self, size: int, *, freeing: int) -> None:
        """Raise now what `allocate` would, if buffers of `freeing` bytes came back before it."""
        check_memory(size, freeing + self._pool.idle_bytes)

    def check_readable(self, devices: Iterable[Device], streams: Streams) -> None:
        """Raise now what `gather` would refuse these CUDA devices for."""
        if distinct := set(devices):
            self._copier.check_readable(distinct, streams)

    def wait_once(self, devices: Iterable[Device], streams: Streams) -> Waited:
        """For a series of copies, which a busy stream would otherwise hold up one by one."""
        return self._copier.wait_once(devices, streams)

    def gather(
        self, placements: Sequence[Placement], buffer: Buffer, streams: Streams | Waited, *, start: int = 0
    ) -> None:
        """Fill `buffer`, the aligned window of the stream from `start` on, from ascending placements.

        Each tensor is written in row-major order, then zeros up to the next multiple of ALIGNMENT. Other
        bytes are left alone. The copy sees all that was queued on `streams` before the call.
        """
        window = memoryview(buffer).cast("B")
        if placements:
            self._copier.gather(_overlapping(placements, start, start + len(window)), window, streams, start)

    def gather_bytes(self, placements: Sequence[tuple[memoryview, int]], window: memoryview, *, start: int = 0) -> None:
        """Like `gather`, for bytes that no tensor holds."""
        table: list[int] = []
        for data, offset in _overlapping(placements, start, start + len(window)):
            table += (np.frombuffer(data, np.uint8).ctypes.data, offset, len(data), 0) if data else ()
        if table:
            _native.copy(True, window, start, table, [], thread_count())

    def scatter(self, buffer: Buffer, placements: Sequence[Placement], streams: Streams | Waited) -> None:
        """Fill the tensors from `buffer`, after all that was queued on `streams` before the call.

        It needs no device memory once it has begun to write.
        """
        if placements:
            self._copier.scatter(memoryview(buffer).cast("B"), placements, streams)

    def host_memory(self, tensor: Tensor) -> memoryview | None:
        """The memory of a flat CPU tensor. Whoever writes to it must call `note_written`."""
        return self._copier.host_memory(tensor)

    def note_written(self, tensor: Tensor) -> None:
        """So that autograd refuses to use what it saved of the earlier values."""
        self._copier.note_written(tensor)

    def trim(self, idle_s: float = 0) -> None:
        """Free the pooled buffers that have been idle for at least `idle_s`."""
        self._pool.trim(idle_s)

    def close(self) -> None:
        """Free all that is not in use, and stop pooling. Lent buffers stay valid."""
        self._pool.close()
        for copier in self._copiers:
            copier.gpus.close()


def _overlapping(placements: Sequence[tuple[T, int]], start: int, end: int) -> Sequence[tuple[T, int]]:
    def first_from(offset: int) -> int:
        return bisect.bisect_left(placements, offset, key=operator.itemgetter(1))

    first = first_from(start)
    if first > 0:  # the one before may reach into the window, and empty tensors may share its offset
        first = first_from(placements[first - 1][1])
    return placements[first : first_from(end)]
