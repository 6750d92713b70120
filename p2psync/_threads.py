"""Blocking work on other threads, in a form that can be stopped."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import trio

T = TypeVar("T")

# Beside a thread that is busy in Python, each worker waits about 5 ms for the GIL after every chunk.
# Those waits overlap, so it takes this many workers to keep even two cores hashing.
WORKERS = min(32, max(16, os.cpu_count() or 1))
# Fewer items than this are done sooner than a thread is started.
_ITEMS_PER_WORKER = 4


class Stopped(Exception):
    """Blocking work gave up because it was asked to."""


class Stop(threading.Event):
    """Asks blocking work to give up."""

    def check(self) -> None:
        if self.is_set():
            raise Stopped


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

    trio.lowlevel.start_thread_soon(
        run, lambda result: token.run_sync_soon(trio.lowlevel.reschedule, task, result), "p2psync worker"
    )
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


def for_each(items: Sequence[T], work: Callable[[T], None], stop: Stop) -> None:
    """Call `work`, which should release the GIL, on every item, from several threads. Blocks."""
    remaining = iter(items)
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            for item in remaining:
                if errors:
                    return
                stop.check()
                work(item)
        except BaseException as error:
            errors.append(error)

    count = min(WORKERS, len(items) // _ITEMS_PER_WORKER) - 1
    threads = [threading.Thread(target=drain, name="p2psync hasher", daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    drain()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
