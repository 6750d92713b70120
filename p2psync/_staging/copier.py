"""Gather and scatter: sends each tensor down the fastest path that can move it."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from p2psync import _native
from p2psync._errors import Blame, LimitExceededError, SyncError
from p2psync._native import ALIGNMENT
from p2psync._staging import torch_copy
from p2psync._staging.cuda import Gpus
from p2psync._staging.placements import Gpu, Placement, Placements, Waited, half_written, thread_count
from p2psync._staging.streams import Streams
from p2psync._staging.table import describe

_CPU = torch.device("cpu")

_Job = tuple["_native._Device", int, bool, list[int]]


@dataclass
class _Routes:
    """The tensors of one call, sorted by who moves them."""

    streams: Streams
    host_table: list[int] = field(default_factory=list)
    gpu_jobs: list[_Job] = field(default_factory=list)
    torch_copies: dict[torch.device, Sequence[Placement]] = field(default_factory=dict)


class Copier:
    """The part of a `Stager` that takes torch. The methods are described there."""

    def __init__(self, pinned_limit: int) -> None:
        self.gpus = Gpus(pinned_limit)

    def check_readable(self, devices: Iterable[torch.device], streams: Streams) -> None:
        for device in set(devices):
            if gpu := self.gpus.get(device):
                _refuse_capture(gpu.handle, streams.cuda_handle(device.index), device)

    def wait_once(self, devices: Iterable[torch.device], streams: Streams) -> Waited:
        gpus = {device: self.gpus.get(device) for device in set(devices)}
        jobs = [_job(gpu, device, streams, []) for device, gpu in gpus.items() if gpu]
        try:
            _native.copy(True, memoryview(bytearray()), 0, [], jobs, 1)
        except RuntimeError as error:
            raise _unreadable(error) from error
        return Waited(streams, gpus)

    def gather(
        self, placements: Sequence[Placement], window: memoryview, streams: Streams | Waited, start: int
    ) -> None:
        routes = self._route(placements, streams)
        try:
            _native.copy(True, window, start, routes.host_table, routes.gpu_jobs, thread_count())
            for device, group in routes.torch_copies.items():
                with routes.streams.activate(device):
                    for tensor, offset in group:
                        torch_copy.gather(tensor, offset - start, window)
        except RuntimeError as error:
            raise _unreadable(error) from error

    def scatter(self, window: memoryview, placements: Sequence[Placement], streams: Streams | Waited) -> None:
        routes = self._route(placements, streams)
        for group in routes.torch_copies.values():  # the extension checks its own share before it writes
            if any(at % ALIGNMENT or not 0 <= at <= len(window) - tensor.nbytes for tensor, at in group):
                raise ValueError("a tensor is not aligned, or lies outside the buffer")
        rooms = {device: _reserve(device, group, routes.streams) for device, group in routes.torch_copies.items()}
        torch.autograd.graph.increment_version([tensor for tensor, _ in placements])
        try:
            _native.copy(False, window, 0, routes.host_table, routes.gpu_jobs, thread_count())
            for device, group in routes.torch_copies.items():
                with routes.streams.activate(device):
                    for tensor, offset in group:
                        torch_copy.scatter(tensor, offset, window, rooms[device])
        except RuntimeError as error:
            raise half_written(error) from error

    def host_memory(self, tensor: torch.Tensor) -> memoryview | None:
        # Not through `Tensor.numpy`, which would forbid resizing the storage for good.
        if not (tensor.is_cpu and (table := describe([(tensor, 0)], strided=False)[0])):
            return None
        memory = (ctypes.c_char * tensor.nbytes).from_address(table[0])
        memory.owner = tensor.untyped_storage()  # type: ignore[attr-defined]
        return memoryview(memory).cast("B")

    def note_written(self, tensor: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(tensor)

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
            elif gpu := streams.gpus[device] if isinstance(streams, Waited) else self.gpus.get(device):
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


def _refuse_capture(handle: _native._Device, stream: int, device: torch.device) -> None:
    try:
        capturing = _native.is_capturing(handle, stream)
    except _native.DriverError as error:
        raise _unreadable(error) from error
    if capturing:
        raise SyncError(f"the stream on {device} is capturing a CUDA graph. Publish and fetch outside the capture.")


def _unreadable(error: RuntimeError) -> SyncError:
    return SyncError(
        f"cannot reach the tensors on a device ({error}). An earlier kernel may have failed: "
        "CUDA_LAUNCH_BLOCKING=1 shows which."
    )
