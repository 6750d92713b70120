"""A trio loop on a thread of its own, and blocking calls into it."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from p2psync._errors import SyncError, shortage, ungrouped
from p2psync._signals import SIGNAL_POLL_S, Flag, start_thread, uninterrupted

T = TypeVar("T")
InCaller = Callable[[Callable[[], object]], Awaitable[None]]


class Portal:
    def __init__(self, around: Callable[[], contextlib.AbstractAsyncContextManager[object]]) -> None:
        """Start the loop. It runs inside the context that `around` makes."""
        self._closing, self._ended = trio.Event(), Flag()
        started, failures = Flag(), list[BaseException]()
        is_abandoned = False

        async def main() -> None:
            async with trio.open_nursery() as self._calls:
                async with around():
                    self._token = trio.lowlevel.current_trio_token()
                    started.set()
                    if not is_abandoned:
                        await self._closing.wait()
                self._calls.cancel_scope.cancel()

        def run() -> None:
            try:
                with ungrouped():
                    trio.run(main)
            except BaseException as error:
                if started.is_set:
                    raise
                failures.append(shortage(error) or error)
                started.set()
            finally:
                self._ended.set()

        self._thread = threading.Thread(target=run, name="p2psync node", daemon=True)
        try:
            start_thread(self._thread)
            started.wait()
        except BaseException:  # after Ctrl-C, nobody will be there to close it
            is_abandoned = True
            if started.is_set and not failures:
                self.soon(self._closing.set)
            raise
        if failures:
            raise failures.pop()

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
            while not (over or self._ended.is_set):
                try:
                    job = inbox.get(timeout=SIGNAL_POLL_S)
                except queue.Empty:
                    continue
                if job is not None:
                    job[0]()
                    self.soon(job[1].set)
        except BaseException:
            with uninterrupted("the cancellation"):
                while not (over or self._ended.is_set):
                    self.soon(cancel)
                    with contextlib.suppress(queue.Empty):
                        inbox.get(timeout=SIGNAL_POLL_S)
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
        self._ended.wait()
        self._thread.join()
