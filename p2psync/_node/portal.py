"""A trio loop on a thread of its own, and blocking calls into it."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent import futures
from concurrent.futures import Future
from typing import TypeVar

import trio

from p2psync._errors import SyncError, out_of_threads, shortage, ungrouped
from p2psync._signals import uninterrupted

T = TypeVar("T")
InCaller = Callable[[Callable[[], object]], Awaitable[None]]

# A signal that the kernel hands to another thread does not wake a waiting main thread.
_SIGNAL_POLL_S = 0.1


class Portal:
    def __init__(self, around: Callable[[], contextlib.AbstractAsyncContextManager[object]]) -> None:
        """Start the loop. It runs inside the context that `around` makes."""
        self._closing = trio.Event()
        started: Future[tuple[trio.lowlevel.TrioToken, trio.Nursery]] = Future()

        async def main() -> None:
            async with trio.open_nursery() as calls:
                async with around():
                    started.set_result((trio.lowlevel.current_trio_token(), calls))
                    await self._closing.wait()
                calls.cancel_scope.cancel()

        def run() -> None:
            try:
                with ungrouped():
                    trio.run(main)
            except BaseException as error:
                if started.done():
                    raise
                started.set_exception(shortage(error) or error)

        def abandon(_: object) -> None:
            if started.exception() is None:
                started.result()[0].run_sync_soon(self._closing.set)

        self._thread = threading.Thread(target=run, name="p2psync node", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            raise out_of_threads() from None
        try:
            while not futures.wait([started], _SIGNAL_POLL_S).done:
                pass
        except BaseException:  # Ctrl-C, so nobody will be there to close it
            started.add_done_callback(abandon)
            raise
        self._token, self._calls = started.result()

    def call(self, work: Callable[[InCaller], Awaitable[T]]) -> T:
        """Run `work` on the loop and wait for it. It is given a way to run functions in the calling thread.

        Ctrl-C, or an exception from such a function, cancels the work and is raised once that has ended.
        """
        # Not a `Future`: an interrupt can leave its lock held, and it would tie an error's frames into a cycle.
        values: list[T] = []
        errors: list[Exception] = []
        inbox: queue.SimpleQueue[tuple[Callable[[], object], trio.Event] | None] = queue.SimpleQueue()
        scope, running, over = trio.CancelScope(), False, False

        async def in_caller(function: Callable[[], object]) -> None:
            inbox.put((function, done := trio.Event()))
            await done.wait()  # so the inbox never holds more than one

        def end() -> None:
            nonlocal over
            over = True
            inbox.put(None)

        async def run() -> None:
            try:
                with scope:
                    values.append(await work(in_caller))
            except Exception as error:
                errors.append(error)
            finally:
                end()

        def start() -> None:
            nonlocal running
            if running := not self._closing.is_set():
                self._calls.start_soon(run)
            else:
                cancel()

        def cancel() -> None:
            scope.cancel()
            if not running:  # Ctrl-C may also come before `start` is queued
                end()

        try:
            self.soon(start)
            while not over and self._thread.is_alive():
                try:
                    job = inbox.get(timeout=_SIGNAL_POLL_S)
                except queue.Empty:
                    continue
                if job is not None:
                    job[0]()
                    self.soon(job[1].set)
        except BaseException:
            with uninterrupted("the cancellation"):
                while not over and self._thread.is_alive():
                    self.soon(cancel)
                    with contextlib.suppress(queue.Empty):
                        inbox.get(timeout=_SIGNAL_POLL_S)
            raise
        if errors:
            raise errors.pop()
        if not values:
            raise SyncError("this node is closed. Open a new one.")
        return values.pop()

    def soon(self, function: Callable[[], object]) -> None:
        """Have the loop call a function that cannot fail, without waiting for that. Safe in a finalizer."""
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function)

    def close(self) -> None:
        self.soon(self._closing.set)
        self._thread.join()
