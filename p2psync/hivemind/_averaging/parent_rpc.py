"""Calls from an averager's forked child, where hivemind forms groups, to the trainer's process, where the node is."""

from __future__ import annotations

import asyncio
import contextlib
import io
import multiprocessing
import os
import pickle
import threading
from typing import Any

from p2psync._errors import out_of_threads
from p2psync._requests import Requests

_CANCEL = b""
_POLL_S = 0.5

# The result, or else the error's text.
Reply = tuple[Any, str | None]


class Cancelled(Exception):
    """The child no longer waits for the call."""


class ParentRpc:
    """Make it before the fork. The pipe is held by these two processes alone, so it may carry pickles."""

    def __init__(self, inherited: dict[int, object]) -> None:
        """An argument whose `id` is a key of `inherited` is not copied. The host gets that entry in its place."""
        self._inherited = inherited
        self._host_end, self._child_end = multiprocessing.Pipe()
        self._closed = multiprocessing.RawValue("b")
        self._calls = Requests[Reply](lambda reason: (None, reason), limit=1)

    def serve(self, target: object) -> None:
        """In the host: run the target's methods as they are called, on a thread. They should `check` now and then."""
        try:
            threading.Thread(target=self._serve, args=(target,), name="p2psync averaging", daemon=True).start()
        except RuntimeError:
            raise out_of_threads() from None

    def check(self) -> None:
        if self._closed.value or self._host_end.poll():
            raise Cancelled("the averager was shut down" if self._closed.value else "the round was cancelled")

    def close(self) -> None:
        self._closed.value = True

    def _serve(self, target: object) -> None:
        with self._host_end, self._child_end:
            while not self._closed.value:
                if self._host_end.poll(_POLL_S) and (call := self._host_end.recv_bytes()) != _CANCEL:
                    unpickler = pickle.Unpickler(io.BytesIO(call))
                    unpickler.persistent_load = self._inherited.__getitem__  # type: ignore[method-assign]
                    number = unpickler.load()
                    try:
                        method, *args = unpickler.load()
                        reply = pickle.dumps((number, (getattr(target, method)(*args), None)))
                    except Exception as error:
                        reply = pickle.dumps((number, (None, f"{type(error).__name__}: {error}")))
                    self._host_end.send_bytes(reply)

    async def call(self, method: str, *args: object) -> Reply:
        """In the child, one at a time. Cancelling waits until the work stops."""
        if self._closed.value:
            self._calls.end("the averager was shut down")
        answer: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._calls.start(lambda number: self._send(number, (method, *args)), answer.set_result)
        try:
            return await asyncio.shield(answer)
        except asyncio.CancelledError:
            self._child_end.send_bytes(_CANCEL)
            while not answer.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.shield(answer)
            raise

    def _send(self, number: int, call: object) -> None:
        pickler = pickle.Pickler(data := io.BytesIO())
        pickler.persistent_id = lambda obj: id(obj) if id(obj) in self._inherited else None  # type: ignore[method-assign]
        pickler.dump(number)
        pickler.dump(call)
        self._child_end.send_bytes(data.getbuffer())
        asyncio.get_running_loop().add_reader(self._child_end.fileno(), self._receive)
        os.set_blocking(self._child_end.fileno(), True)  # uvloop has turned that off, and a long message needs it

    def _receive(self) -> None:
        asyncio.get_running_loop().remove_reader(self._child_end.fileno())
        try:
            self._calls.answer(*self._child_end.recv())
        except Exception as error:  # the loop would only log it, and the call would wait for ever
            self._calls.end(f"the trainer's reply could not be read: {error!r}")
