"""Carrying a rank's calls out, beside its training: tensors to host memory, through the job, and back."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import os
import queue
import threading
from collections import Counter
from collections.abc import Sequence

import torch
import trio

from p2psync._collectives.job.exchange import Buffers, lay_out
from p2psync._collectives.job.messages import Call
from p2psync._collectives.job.operation import Verdict
from p2psync._errors import SyncError, out_of_threads
from p2psync._staging import Streams
from p2psync.distributed._seat import Seat
from p2psync.distributed._work import CollectiveError, Work, wait_for

# A rank that has this many calls under way waits for one of them to end.
_MAX_PENDING = 8192

_Extent = tuple[int, int]


@dataclasses.dataclass(eq=False)
class Request:
    call: Call
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]
    timeout: float | None
    streams: Streams
    work: Work
    over: threading.Event = dataclasses.field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self.reads, self.writes = _extent(self.inputs), _extent(self.outputs)

    def must_follow(self, earlier: Request) -> bool:
        """Whether either writes what the other uses. NCCL runs such calls in order, and scripts rely on that."""
        return _overlap(self.writes, earlier.writes + earlier.reads) or _overlap(self.reads, earlier.writes)


def _extent(tensors: Sequence[torch.Tensor]) -> list[_Extent]:
    """The ranges of addresses that they lie in, with neighbours joined."""
    extents: list[_Extent] = []
    for tensor in tensors:
        if tensor.numel():
            start = tensor.data_ptr()
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            end = start + (last + 1) * tensor.itemsize
            extents.append((extents.pop()[0] if extents and extents[-1][1] == start else start, end))
    return extents


def _overlap(some: list[_Extent], others: list[_Extent]) -> bool:
    return any(start < other_end and other_start < end for start, end in some for other_start, other_end in others)


class Rank:
    """One thread submits the calls in order. Each is finished on a thread of its own."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self.groups: Counter[tuple[int, ...]] = Counter()
        """How many it has made, of each set of ranks."""
        self._process = os.getpid()
        self._queue: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(_MAX_PENDING)
        self._pending: dict[Request, None] = {}
        self._submitted = threading.Event()
        self._is_closed = False
        threading.Thread(target=self._submit_all, name="p2psync collectives", daemon=True).start()

    def enqueue(self, request: Request) -> None:
        if self._is_closed or os.getpid() != self._process:
            raise CollectiveError("this process group has been destroyed, or belongs to the parent process.")
        self._room.acquire()
        self._queue.put(request)

    def close(self) -> None:
        if not self._is_closed and os.getpid() == self._process:
            self._is_closed = True
            self._queue.put(None)
            wait_for(self._submitted, 1)  # a call that is still behind another will fail
            self.seat.leave()

    def _submit_all(self) -> None:
        while request := self._queue.get():
            for over in [earlier.over for earlier in list(self._pending) if request.must_follow(earlier)]:
                over.wait()
            self._pending[request] = None
            try:
                self._submit(request)
            except Exception as error:
                # The other ranks would otherwise match this call with our next.
                self.seat.fail(f"rank {self.seat.rank} could not make its call of {request.call.kind}: {error}")
                self._end(request, error)
            del request  # or its tensors would stay alive until the next call
        self._submitted.set()

    def _submit(self, request: Request) -> None:
        call, seat = request.call, self.seat
        in_place = seat.reads_tensors and all(map(_is_plain, request.inputs))
        offsets = lay_out([*(() if in_place else call.input_sizes), *call.output_sizes])
        device = next((tensor.device for tensor in (*request.inputs, *request.outputs)), torch.device("cpu"))
        memory = seat.allocate(offsets.pop(), device)
        if in_place:
            inputs = [_bytes_of(tensor) for tensor in request.inputs]
        else:
            starts, offsets = offsets[: len(request.inputs)], offsets[len(request.inputs) :]
            seat.stager.gather(list(zip(request.inputs, starts, strict=True)), memory, request.streams)
            inputs = [memory[start : start + size] for start, size in zip(starts, call.input_sizes, strict=True)]
        outputs = [memory[start : start + size] for start, size in zip(offsets, call.output_sizes, strict=True)]
        on_done = functools.partial(self._finish_soon, request, memory, offsets)
        seat.submit(call, memory, Buffers(inputs, outputs), request.timeout, on_done)

    def _finish_soon(self, request: Request, memory: memoryview, offsets: list[int], verdict: Verdict) -> None:
        finish = functools.partial(self._finish, request, memory, offsets, verdict)
        try:
            trio.lowlevel.start_thread_soon(finish, lambda _: None, "p2psync collective")
        except RuntimeError:
            self._end(request, out_of_threads())

    def _finish(self, request: Request, memory: memoryview, offsets: list[int], verdict: Verdict) -> None:
        error: Exception | None = CollectiveError(verdict.error) if verdict.error else None
        try:
            if error is None and request.outputs:
                self.seat.stager.scatter(memory, list(zip(request.outputs, offsets, strict=True)), request.streams)
        except (SyncError, ValueError, RuntimeError) as failure:
            error = failure
        self.seat.release(memory, is_sound=not verdict.error)
        request.work.source = verdict.source
        self._end(request, error)

    def _end(self, request: Request, error: Exception | None) -> None:
        del self._pending[request]
        request.over.set()
        self._room.release()
        request.work.finish_part(error)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """Not through numpy, after which torch would refuse to resize the storage, as FSDP does."""
    if not tensor.numel():
        return memoryview(b"")
    array = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")
