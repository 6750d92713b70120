"""Carrying a rank's calls out, beside its training: tensors to host memory, through the job, and back."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch

from p2psync._collectives.job.exchange import is_compared, lay_out, segments
from p2psync._collectives.job.matching import is_message, sequence_of
from p2psync._collectives.job.messages import MAX_COLLECTIVES, MAX_MESSAGES, Call
from p2psync._collectives.job.operation import Submission, Verdict
from p2psync._errors import out_of_threads
from p2psync._signals import Flag, start_thread
from p2psync._staging import Streams
from p2psync.distributed import _background
from p2psync.distributed._client import JobClient
from p2psync.distributed._order import Order, Region, Step, regions
from p2psync.distributed._work import CollectiveError, Work

_FULL_POLL_S = 0.01
_NOT_YET_RECEIVED = "its tensor is still being received. Call wait() on that receive first, or send a clone."


@dataclasses.dataclass(eq=False)
class Streak:
    """A group's collectives up to the moment when the script learns that one of them has failed.

    A script may wait for the last alone, so those after a failure must not seem to vouch for it.
    """

    failure: Exception | None = None
    is_over: bool = False

    def end(self) -> None:
        self.is_over = True


@dataclasses.dataclass(eq=False)
class Request:
    call: Call
    reads: Sequence[torch.Tensor]
    make_inputs: Callable[[], Sequence[torch.Tensor]] | None
    """Computes the call's segments from `reads`, unless they are those themselves."""
    outputs: Sequence[torch.Tensor]
    timeout: float | None
    streams: Streams
    work: Work
    streak: Streak
    number: int = dataclasses.field(default_factory=itertools.count().__next__)


@dataclasses.dataclass(eq=False)
class _Progress:
    request: Request
    write: Step[_Progress] | None = None
    memory: memoryview | None = None
    error: Exception | None = None
    has_ended: bool = False
    """For the script, which is told of a failure at once."""
    is_told_blocked: bool = False


class Rank:
    """One thread reads the calls' inputs and submits them. Each is finished on a thread of its own, in its turn."""

    def __init__(self, seat: JobClient) -> None:
        self.seat = seat
        self._groups: Counter[tuple[int, ...]] = Counter()
        self.on_call: Callable[[Call], object] = lambda _: None
        """Called on the script's thread."""
        self._process = os.getpid()
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._unfinished: defaultdict[bytes | None, set[int]] = defaultdict(set)  # by group, and None for messages
        self._lock = threading.Lock()  # the script's own threads never take it, so no interrupt leaves it held
        self._order: Order[_Progress] = Order()
        self._progress: dict[int, _Progress] = {}
        self._under_way: set[_Progress] = set()
        self._reads_due = 0
        self._submitted = Flag()
        self._is_closed = self._has_all = False
        self._untold: str | None = None
        start_thread(threading.Thread(target=self._submit_all, name="p2psync collectives", daemon=True))

    def name_group(self, ranks: Sequence[int]) -> bytes:
        """A new group's members have made as many of these ranks before, whatever other groups each belongs to."""
        self._groups[members := tuple(ranks)] += 1
        return f"{members} {self._groups[members]}".encode()

    def enqueue(self, request: Request) -> None:
        if self._is_closed or os.getpid() != self._process:
            raise CollectiveError("this process group has been destroyed, or belongs to the parent process.")
        if self._untold is not None:
            raise CollectiveError(self._untold)
        self.on_call(request.call)
        inputs, outputs = regions(request.reads), regions(request.outputs)
        unfinished = self._unfinished_like(request.call)
        if not is_message(request.call):
            while len(unfinished) >= MAX_COLLECTIVES:
                time.sleep(_FULL_POLL_S)
        elif len(unfinished) >= MAX_MESSAGES:  # to wait could be to wait for this very call
            raise CollectiveError(
                f"a rank can have {MAX_MESSAGES:,} sends and receives unfinished. Wait for some, or send fewer and "
                "larger tensors."
            )
        unfinished.add(request.number)
        request.work.on_blocked.append(functools.partial(self._soon, self._note_blocked, request.number))
        request.work.on_raised.append(request.streak.end)
        request.work.on_untold = self._end_untold
        self._soon(self._add, request, inputs, outputs)

    def close(self) -> None:
        if not self._is_closed and os.getpid() == self._process:
            self._is_closed = True
            self._soon(setattr, self, "_has_all", True)
            self._submitted.wait(1)  # a call that still waits for another's result will fail
            self.seat.leave()

    def _unfinished_like(self, call: Call) -> set[int]:
        return self._unfinished[None if is_message(call) else call.group]

    # Setting off, on one thread

    def _soon(self, task: Callable[..., object], *arguments: object) -> None:
        self._tasks.put(functools.partial(task, *arguments))

    def _submit_all(self) -> None:
        while not (self._has_all and self._is_all_submitted()):
            self._do_tasks()
        self._submitted.set()
        while self._progress:  # it finishes the calls for which there is no other thread
            self._do_tasks()

    def _do_tasks(self) -> None:
        task = self._tasks.get()
        with _background.at_work():
            task()
            del task  # or its tensors would stay alive until the next call
            while not self._tasks.empty():
                self._tasks.get()()

    def _is_all_submitted(self) -> bool:
        with self._lock:
            return len(self._under_way) == len(self._progress)

    def _add(self, request: Request, inputs: list[Region], outputs: list[Region]) -> None:
        call, progress = request.call, _Progress(request)
        with self._lock:
            self._progress[request.number] = progress
            # A send waits for no receive, and so would send the old values, the new ones or a mix.
            receives = self._order.receives_into(inputs if is_message(call) else [])
            if not all(receive.request.work.is_completed() for receive in receives):
                progress.error = CollectiveError(_NOT_YET_RECEIVED)
            read, progress.write = self._order.add(
                progress, sequence_of(call), inputs, outputs, is_message=is_message(call)
            )
            if read.awaits:
                return
            self._reads_due += 1
        self._read(read)

    def _read(self, step: Step[_Progress]) -> None:
        progress, request = step.call, step.call.request
        with self._lock:
            self._reads_due -= 1
            self._under_way.add(progress)
        try:
            self._submit(progress)
        except Exception as error:
            # The other ranks would otherwise match this call with our next.
            self.seat.fail(f"rank {self.seat.rank} could not make its call of {request.call.kind}: {error}")
            self._conclude(progress, error)
        self._pass_on(step)

    def _submit(self, progress: _Progress) -> None:
        if progress.error:
            raise progress.error
        request, seat = progress.request, self.seat
        call, inputs, offsets = request.call, request.reads, lay_out(request.call)
        device = next((tensor.device for tensor in (*inputs, *request.outputs)), torch.device("cpu"))
        if request.make_inputs is not None:
            with request.streams.activate(device):
                inputs = request.make_inputs()
        if is_compared(call):
            inputs = [*inputs, *request.outputs]
        progress.memory = memory = seat.allocate(offsets.pop(), device)
        # Even a CPU tensor is copied: a slow lane may go on reading after the call has ended, and FSDP has freed it.
        seat.stager.gather(list(zip(inputs, offsets, strict=False)), memory, request.streams)
        on_done = functools.partial(self._take_verdict, progress)
        seat.submit(Submission(request.number, call, segments(call, memory), request.timeout, on_done), memory)

    def _note_blocked(self, number: int) -> None:
        """Tell the job which call the script's wait hangs on, unless the rank may yet submit another by itself."""
        with self._lock:
            if (awaited := self._progress.get(number)) is None or self._reads_due:
                return
            if len(self._under_way) == 1:
                (awaited,) = self._under_way
            elif len(self._under_way) == len(self._progress):
                awaited = self._order.oldest(sequence_of(awaited.request.call)) or awaited
            else:
                return
            number = awaited.request.number
        if not awaited.is_told_blocked:
            awaited.is_told_blocked = True
            self.seat.note_blocked(number)

    # Ending, on any thread but the script's

    def _take_verdict(self, progress: _Progress, verdict: Verdict) -> None:
        progress.request.work.source = verdict.source
        self._conclude(progress, CollectiveError(verdict.error) if verdict.error else None)

    def _conclude(self, progress: _Progress, error: Exception | None) -> None:
        """A failure writes nothing, and so need not wait for its turn to be told."""
        write = progress.write
        assert write is not None
        with self._lock:
            progress.error = error
            is_due = write.release()
            progress.has_ended = error is not None and not is_due
            tell = functools.partial(progress.request.work.finish_part, error) if progress.has_ended else None
        if is_due:
            self._write_soon(write)
        elif tell and not _background.start(tell):
            self._soon(tell)

    def _pass_on(self, step: Step[_Progress]) -> None:
        writes = []
        with self._lock:
            if step is (progress := step.call).write:
                del self._progress[progress.request.number]
                self._under_way.remove(progress)
                self._unfinished_like(progress.request.call).discard(progress.request.number)
                progress.write = None
                if self._has_all:
                    self._soon(lambda: None)  # that thread may now end
                del progress.request  # its tensors are freed on this thread, whoever still holds the rest
            for due in self._order.finish(step):
                if due is due.call.write:
                    writes.append(due)
                else:
                    self._reads_due += 1
                    self._soon(self._read, due)
        for write in writes:
            self._write_soon(write)

    def _write_soon(self, step: Step[_Progress]) -> None:
        """The callbacks of its futures may wait for further collectives, so no other call waits for that thread."""
        if not _background.start(functools.partial(self._write, step)):
            step.call.error = step.call.error or out_of_threads()
            self._soon(self._write, step)

    def _write(self, step: Step[_Progress]) -> None:
        progress = step.call
        request, memory, error = progress.request, progress.memory, progress.error
        if error is None and (earlier := request.streak.failure) is not None:
            error = CollectiveError(f"an earlier collective of this group has failed: {earlier}")
        try:
            if memory is not None:
                if error is None and request.outputs:
                    offsets = lay_out(request.call)[len(request.call.inputs) : -1]
                    self.seat.stager.scatter(memory, list(zip(request.outputs, offsets, strict=True)), request.streams)
                self.seat.release(memory, is_sound=progress.error is None)
        except Exception as failure:
            error = failure
        request.streak.failure, progress.memory = request.streak.failure or error, None
        pass_on = functools.partial(self._pass_on, step)
        if progress.has_ended:
            pass_on()
        else:
            request.work.finish_part(error, pass_on)

    def _end_untold(self, error: BaseException) -> None:
        if self._untold is None:
            self._untold = f"{error} Under torch 2.6 a script cannot catch that, so it ends the job."
            self.seat.fail(self._untold)
