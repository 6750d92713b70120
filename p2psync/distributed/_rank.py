"""Carrying a rank's calls out, beside its training: tensors to host memory, through the job, and back."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Sequence

import torch
import trio

from p2psync._collectives.job.exchange import lay_out, segments
from p2psync._collectives.job.messages import Call
from p2psync._collectives.job.operation import Submission, Verdict
from p2psync._errors import out_of_threads
from p2psync._signals import Flag, start_thread
from p2psync._staging import Streams
from p2psync.distributed._seat import Seat
from p2psync.distributed._work import CollectiveError, Work

# A rank that has this many calls under way waits for one of them to end.
_MAX_PENDING, _FULL_POLL_S = 8192, 0.01

_Extent = tuple[int, int]


@dataclasses.dataclass(eq=False)
class Request:
    call: Call
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]
    timeout: float | None
    streams: Streams
    work: Work
    number: int = dataclasses.field(default_factory=itertools.count().__next__)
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
        self._queue: queue.SimpleQueue[Request | int | None] = queue.SimpleQueue()  # a number is a call waited for
        self._pending: dict[Request, None] = {}
        self._submitted = Flag()
        self._is_closed = False
        start_thread(threading.Thread(target=self._submit_all, name="p2psync collectives", daemon=True))

    def enqueue(self, request: Request) -> None:
        if self._is_closed or os.getpid() != self._process:
            raise CollectiveError("this process group has been destroyed, or belongs to the parent process.")
        while self._queue.qsize() + len(self._pending) >= _MAX_PENDING:
            time.sleep(_FULL_POLL_S)
        request.work.on_blocked.append(functools.partial(self._queue.put, request.number))
        self._queue.put(request)

    def close(self) -> None:
        if not self._is_closed and os.getpid() == self._process:
            self._is_closed = True
            self._queue.put(None)
            self._submitted.wait(1)  # a call that is still behind another will fail
            self.seat.leave()

    def _submit_all(self) -> None:
        while (request := self._queue.get()) is not None:
            if isinstance(request, int):
                self.seat.note_blocked(request)
                continue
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
        call, seat, inputs = request.call, self.seat, len(request.inputs)
        offsets = lay_out(call)
        device = next((tensor.device for tensor in (*request.inputs, *request.outputs)), torch.device("cpu"))
        memory = seat.allocate(offsets.pop(), device)
        # Even a CPU tensor is copied: a slow lane may go on reading after the call has ended, and FSDP has freed it.
        seat.stager.gather(list(zip(request.inputs, offsets, strict=False)), memory, request.streams)
        on_done = functools.partial(self._finish_soon, request, memory, offsets[inputs:])
        seat.submit(Submission(request.number, call, segments(call, memory), request.timeout, on_done), memory)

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
            self.seat.release(memory, is_sound=not verdict.error)
        except Exception as failure:
            error = failure
        request.work.source = verdict.source
        self._end(request, error)

    def _end(self, request: Request, error: Exception | None) -> None:
        del self._pending[request]
        request.over.set()
        request.work.finish_part(error)
