"""Blocking work on other threads, in a form that can be stopped."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import trio

from p2psync._errors import out_of_threads
from p2psync._limits import cpu_count

T = TypeVar("T")

# Beside a thread that is busy in Python, each worker waits about 5 ms for the GIL after every chunk.
# Those waits overlap, so it takes this many workers to keep even two cores hashing.
WORKERS = min(32, max(16, cpu_count()))
# Fewer items than this are done sooner than a thread is woken.
_ITEMS_PER_WORKER = 4


class Stopped(Exception):
    """Blocking work gave up because it was asked to."""


class Stop(threading.Event):
    """Asks blocking work to give up."""

    def check(self) -> None:
        if self.is_set():
            raise Stopped


async def run_sync(work: Callable[..., T], *args: object, abandon_on_cancel: bool = False) -> T:
    """`trio.to_thread.run_sync`, with a clear error if there is no thread to be had."""
    started = False

    def run() -> T:
        nonlocal started
        started = True
        return work(*args)

    try:
        return await trio.to_thread.run_sync(run, abandon_on_cancel=abandon_on_cancel)
    except RuntimeError:
        if started:
            raise
        raise out_of_threads() from None


async def in_thread(work: Callable[[], T], *, interrupt: Callable[[], object]) -> T:
    """Run `work` on a worker thread.

    Cancellation calls `interrupt`, which must make `work` end soon, and waits for that. So no thread
    outlives the task that started it.
    """
    await trio.lowlevel.checkpoint_if_cancelled()
    task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()
    cancellations: list[trio.lowlevel.RaiseCancelT] = []

    def abort(raise_cancel: trio.lowlevel.RaiseCancelT) -> trio.lowlevel.Abort:
        cancellations.append(raise_cancel)
        interrupt()
        return trio.lowlevel.Abort.FAILED

    # An error's traceback reaches the worker's frames. If they held the error too, that cycle would keep
    # gigabytes of buffers until the next garbage collection. So it is passed in a list, and taken out.
    errors: list[BaseException] = []

    def run() -> T | None:
        try:
            return work()
        except BaseException as error:
            errors.append(error)
            return None

    try:
        trio.lowlevel.start_thread_soon(
            run, lambda result: token.run_sync_soon(trio.lowlevel.reschedule, task, result), "p2psync worker"
        )
    except RuntimeError:
        raise out_of_threads() from None
    value = await trio.lowlevel.wait_task_rescheduled(abort)
    if cancellations:
        errors.clear()
        cancellations.pop()()
    if errors:
        raise errors.pop()
    return cast(T, value)


async def stoppable(work: Callable[[Stop], T]) -> T:
    """Run `work` on a worker thread, with a `Stop` that cancellation sets."""
    stop = Stop()
    return await in_thread(lambda: work(stop), interrupt=stop.set)


def _make_places() -> None:
    """One for each helper of `for_each`, in the whole process. A forked child inherits none of the helpers."""
    global _places
    _places = threading.Semaphore(WORKERS - 1)


_places: threading.Semaphore
_make_places()
os.register_at_fork(after_in_child=_make_places)


def for_each(items: Sequence[T], work: Callable[[T], None], stop: Stop) -> None:
    """Call `work`, which should release the GIL, on every item. Blocks.

    Threads from trio's pool help, as far as there are any. With none the caller does it all.
    """
    remaining, places, job = iter(items), _places, [work]
    errors: list[BaseException] = []
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def drain() -> None:
        try:
            for item in remaining:
                if errors:
                    return
                stop.check()
                job[0](item)
        except BaseException as error:
            errors.append(error)

    def leave(_: object) -> None:
        places.release()
        finished.put(None)

    helpers, wanted = 0, len(items) // _ITEMS_PER_WORKER - 1
    while helpers < wanted and places.acquire(blocking=False):
        try:
            trio.lowlevel.start_thread_soon(drain, leave, "p2psync hasher")
        except RuntimeError:
            places.release()
            break
        helpers += 1
    drain()
    for _ in range(helpers):
        finished.get()
    job.clear()  # a helper may keep `drain` for a moment, and with it a buffer that the caller is about to reuse
    if errors:
        del errors[1:]
        raise errors.pop()
