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

from p2psync._errors import SyncError, ungrouped
from p2psync._signals import uninterrupted

T = TypeVar("T")
InCaller = Callable[[Callable[[], object]], Awaitable[None]]

# A signal that the kernel hands to another thread does not wake a waiting main thread.
_SIGNAL_POLL_S = 0.1


deferring_interrupts = uninterrupted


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
                started.set_exception(error)

        def abandon(_: object) -> None:
            if started.exception() is None:
                started.result()[0].run_sync_soon(self._closing.set)

        self._thread = threading.Thread(target=run, name="p2psync node", daemon=True)
        self._thread.start()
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
        result: Future[T] = Future()
        inbox: queue.SimpleQueue[tuple[Callable[[], object], trio.Event] | None] = queue.SimpleQueue()
        scope, running = trio.CancelScope(), False

        async def in_caller(function: Callable[[], object]) -> None:
            inbox.put((function, done := trio.Event()))
            await done.wait()  # so the inbox never holds more than one

        async def run() -> None:
            try:
                with scope:
                    result.set_result(await work(in_caller))
            except Exception as error:
                result.set_exception(error)
            finally:
                result.cancel()
                inbox.put(None)

        def start() -> None:
            nonlocal running
            if running := not self._closing.is_set():
                self._calls.start_soon(run)
            else:
                cancel()

        def cancel() -> None:
            scope.cancel()
            if not running:  # Ctrl-C may also come before `start` is queued
                result.cancel()
                inbox.put(None)

        try:
            self.soon(start)
            while not result.done() and self._thread.is_alive():
                try:
                    job = inbox.get(timeout=_SIGNAL_POLL_S)
                except queue.Empty:
                    continue
                if job is not None:
                    job[0]()
                    self.soon(job[1].set)
        finally:
            while not result.done() and self._thread.is_alive():
                self.soon(cancel)
                with contextlib.suppress(queue.Empty, KeyboardInterrupt):
                    inbox.get(timeout=_SIGNAL_POLL_S)
        if not result.done() or result.cancelled():
            raise SyncError("this node is closed. Open a new one.")
        return result.result()

    def soon(self, function: Callable[[], object]) -> None:
        """Have the loop call a function that cannot fail, without waiting for that. Safe in a finalizer."""
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function)

    def close(self) -> None:
        self.soon(self._closing.set)
        self._thread.join()
