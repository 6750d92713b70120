"""Gather and scatter: sends each tensor down the fastest path that can move it."""

from __future__ import annotations

import bisect
import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from p2psync import _limits, _native
from p2psync._errors import Blame, LimitExceededError, SyncError
from p2psync._native import ALIGNMENT
from p2psync._staging import torch_copy
from p2psync._staging.cuda import Gpu, Gpus, Pin
from p2psync._staging.pool import Pool, check_memory
from p2psync._staging.streams import Streams
from p2psync._staging.table import Placement, Placements, describe

if TYPE_CHECKING:
    from typing_extensions import Buffer

# More threads than this only compete for memory bandwidth.
MAX_THREADS = 16

# Pinned pages cannot be swapped or reclaimed, so by default most of the memory stays out of reach.
DEFAULT_PINNED_SHARE = 0.25

_CPU = torch.device("cpu")

_Job = tuple["_native._Device", int, bool, list[int]]


@dataclass
class _Routes:
    """The tensors of one call, sorted by who moves them."""

    streams: Streams
    host_table: list[int] = field(default_factory=list)
    gpu_jobs: list[_Job] = field(default_factory=list)
    torch_copies: dict[torch.device, Sequence[Placement]] = field(default_factory=dict)


@dataclass(frozen=True)
class Waited:
    """Streams that have been waited for. Copies that are given this wait for nothing that was queued since.

    Only torch's copies still do, since they run on those streams.
    """

    streams: Streams
    gpus: Mapping[torch.device, Gpu | None]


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
        self._gpus = Gpus(int(pinned_limit))

    @property
    def pinned_bytes(self) -> int:
        """All the pinned memory that this stager holds or has lent, the ring included."""
        return self._gpus.pinned_bytes

    def allocate(self, size: int, *, pin_for: torch.device | None = None) -> memoryview:
        """Page-aligned bytes with arbitrary contents, which return to the pool when their last view dies.

        They are pinned if `pin_for` is a CUDA device and they fit the budget. Those do not survive a fork.
        """
        gpu = None if pin_for is None else self._gpus.get(pin_for)
        return self._pool.lend(size, None if gpu is None else functools.partial(self._gpus.pin, gpu))

    def pin_in_place(self, memory: memoryview, device: torch.device) -> Pin | None:
        """Pin whole pages of our own mapping, which makes them resident. None if they are not pinned.

        Copies go straight to and from a buffer that lies within one such range. Ranges must not overlap.
        """
        gpu = self._gpus.get(device)
        return None if gpu is None else self._gpus.pin_in_place(gpu, memory)

    def check_room(self, size: int, *, freeing: int) -> None:
        """Raise now what `allocate` would, if buffers of `freeing` bytes came back before it."""
        check_memory(size, freeing + self._pool.idle_bytes)

    def check_readable(self, devices: Iterable[torch.device], streams: Streams) -> None:
        """Raise now what `gather` would refuse these CUDA devices for."""
        for device in set(devices):
            if gpu := self._gpus.get(device):
                _refuse_capture(gpu.handle, streams.cuda_handle(device.index), device)

    def wait_once(self, devices: Iterable[torch.device], streams: Streams) -> Waited:
        """For a series of copies, which a busy stream would otherwise hold up one by one."""
        gpus = {device: self._gpus.get(device) for device in set(devices)}
        jobs = [_job(gpu, device, streams, []) for device, gpu in gpus.items() if gpu]
        try:
            _native.copy(True, memoryview(bytearray()), 0, [], jobs, 1)
        except RuntimeError as error:
            raise _unreadable(error) from error
        return Waited(streams, gpus)

    def gather(
        self, placements: Sequence[Placement], buffer: Buffer, streams: Streams | Waited, *, start: int = 0
    ) -> None:
        """Fill `buffer`, the aligned window of the stream from `start` on, from ascending placements.

        Each tensor is written in row-major order, then zeros up to the next multiple of ALIGNMENT. Other
        bytes are left alone. The copy sees all that was queued on `streams` before the call.
        """
        window = memoryview(buffer).cast("B")
        routes = self._route(_overlapping(placements, start, start + len(window)), streams)
        try:
            _native.copy(True, window, start, routes.host_table, routes.gpu_jobs, _threads())
            for device, group in routes.torch_copies.items():
                with routes.streams.activate(device):
                    for tensor, offset in group:
                        torch_copy.gather(tensor, offset - start, window)
        except RuntimeError as error:
            raise _unreadable(error) from error

    def scatter(self, buffer: Buffer, placements: Sequence[Placement], streams: Streams | Waited) -> None:
        """Fill the tensors from `buffer`, after all that was queued on `streams` before the call.

        It needs no device memory once it has begun to write.
        """
        window = memoryview(buffer).cast("B")
        routes = self._route(placements, streams)
        for group in routes.torch_copies.values():  # the extension checks its own share before it writes
            if any(at % ALIGNMENT or not 0 <= at <= len(window) - tensor.nbytes for tensor, at in group):
                raise ValueError("a tensor is not aligned, or lies outside the buffer")
        rooms = {device: _reserve(device, group, routes.streams) for device, group in routes.torch_copies.items()}
        torch.autograd.graph.increment_version([tensor for tensor, _ in placements])
        try:
            _native.copy(False, window, 0, routes.host_table, routes.gpu_jobs, _threads())
            for device, group in routes.torch_copies.items():
                with routes.streams.activate(device):
                    for tensor, offset in group:
                        torch_copy.scatter(tensor, offset, window, rooms[device])
        except RuntimeError as error:
            raise half_written(error) from error

    def trim(self, idle_s: float = 0) -> None:
        """Free the pooled buffers that have been idle for at least `idle_s`."""
        self._pool.trim(idle_s)

    def close(self) -> None:
        """Free all that is not in use, and stop pooling. Lent buffers stay valid."""
        self._pool.close()
        self._gpus.close()

    def _route(self, placements: Sequence[Placement], streams: Streams | Waited) -> _Routes:
        groups: defaultdict[torch.device, Placements] = defaultdict(lambda: Placements([], []))
        on_host = groups[_CPU]
        for tensor, offset in placements:
            its = on_host if tensor.is_cpu else groups[tensor.device]
            its.tensors.append(tensor)
            its.offsets.append(offset)

        routes = _Routes(streams.streams if isinstance(streams, Waited) else streams)
        group: Sequence[Placement]
        for device, group in groups.items():
            if device == _CPU:
                routes.host_table, group = describe(group)
            elif gpu := streams.gpus[device] if isinstance(streams, Waited) else self._gpus.get(device):
                table, group = describe(group, strided=gpu.has_kernel)
                routes.gpu_jobs.append(_job(gpu, device, streams, table))
            if group:
                routes.torch_copies[device] = group
        return routes


def _job(gpu: Gpu, device: torch.device, streams: Streams | Waited, table: list[int]) -> _Job:
    if isinstance(streams, Waited):
        return gpu.handle, 0, False, table
    stream = streams.cuda_handle(device.index)
    _refuse_capture(gpu.handle, stream, device)
    return gpu.handle, stream, True, table


def _reserve(device: torch.device, group: Sequence[Placement], streams: Streams) -> torch.Tensor | None:
    try:
        with streams.activate(device):
            return torch_copy.reserve([tensor for tensor, _ in group])
    except torch.OutOfMemoryError:
        raise LimitExceededError(
            f"{device} is too full for torch to copy to a tensor that is not contiguous, so nothing was written. "
            f"Free {torch_copy.BOX_BYTES >> 20} MiB of its memory.",
            blame=Blame.LOCAL,
        ) from None


def _overlapping(placements: Sequence[Placement], start: int, end: int) -> Sequence[Placement]:
    def first_from(offset: int) -> int:
        return bisect.bisect_left(placements, offset, key=operator.itemgetter(1))

    first = first_from(start)
    if first > 0:  # the one before may reach into the window, and empty tensors may share its offset
        first = first_from(placements[first - 1][1])
    return placements[first : first_from(end)]


def _refuse_capture(handle: _native._Device, stream: int, device: torch.device) -> None:
    try:
        capturing = _native.is_capturing(handle, stream)
    except _native.DriverError as error:
        raise _unreadable(error) from error
    if capturing:
        raise SyncError(f"the stream on {device} is capturing a CUDA graph. Publish and fetch outside the capture.")


def half_written(error: BaseException) -> SyncError:
    return SyncError(
        f"a device failed while the state was being written ({error}). The target's contents are "
        "undefined: load it again before using it, in a new process if the device stays unusable."
    )


def _unreadable(error: RuntimeError) -> SyncError:
    return SyncError(
        f"cannot reach the tensors on a device ({error}). An earlier kernel may have failed: "
        "CUDA_LAUNCH_BLOCKING=1 shows which."
    )


@functools.cache
def _threads() -> int:
    # Not torch's thread count, which torchrun sets to 1: training is waiting for this copy.
    return min(_limits.cpu_count(), MAX_THREADS)
