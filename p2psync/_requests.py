"""Matches replies to requests, whatever carries them. No I/O."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import trio

from p2psync._signals import Flag

R = TypeVar("R")
# Sends a request under this number, which the reply must repeat.
Send = Callable[[int], object]


class Requests(Generic[R]):
    """The requests that await a reply of type `R`. Any thread may use it.

    Each gets exactly one reply unless it is forgotten. Where none can come, `failure` makes one from the reason.
    """

    def __init__(self, failure: Callable[[str], R], *, limit: int) -> None:
        self._failure, self._limit = failure, limit
        self._lock = threading.RLock()  # a signal handler may make a request too
        self._numbers = itertools.count()
        self._open: dict[int, Callable[[R], object]] = {}
        self.ended: str | None = None
        """The first reason given to `end`."""

    def start(self, send: Send, on_reply: Callable[[R], object]) -> int:
        """Returns the request's number. If `send` raises, the request is forgotten.

        `on_reply` must not block. It runs in the thread that brings the reply, or at once if the request is refused.
        """
        with self._lock:
            number, refusal = next(self._numbers), self.ended
            if refusal is None and len(self._open) >= self._limit:
                refusal = f"too many requests are waiting for a reply (the limit is {self._limit}). Try again."
            if refusal is None:
                self._open[number] = on_reply
        if refusal is not None:
            on_reply(self._failure(refusal))
            return number
        try:
            send(number)
        except BaseException:
            self.forget(number)
            raise
        return number

    def call(self, send: Send) -> R:
        """Blocks until the reply is there. Ctrl-C forgets the request."""
        replies, answered = list[R](), Flag()
        number = self.start(send, _into(replies, answered.set))
        try:
            answered.wait()
        finally:
            self.forget(number)
        return replies.pop()

    async def ask(self, send: Send) -> R:
        """For a trio task. Cancellation forgets the request."""
        replies, answered, token = list[R](), trio.Event(), trio.lowlevel.current_trio_token()
        number = self.start(send, _into(replies, lambda: _soon(token, answered.set)))
        try:
            await answered.wait()
        finally:
            self.forget(number)
        return replies.pop()

    def answer(self, number: int, reply: R) -> None:
        """A reply that nobody awaits is dropped."""
        if (on_reply := self._open.pop(number, None)) is not None:
            on_reply(reply)

    def forget(self, number: int) -> None:
        self._open.pop(number, None)

    def end(self, reason: str) -> None:
        """Fail every open request, and every later one."""
        with self._lock:
            if self.ended is None:
                self.ended = reason
        for number in list(self._open):
            self.answer(number, self._failure(self.ended))


def _into(replies: list[R], wake: Callable[[], object]) -> Callable[[R], None]:
    def take(reply: R) -> None:
        replies.append(reply)
        wake()

    return take


def _soon(token: trio.lowlevel.TrioToken, function: Callable[[], object]) -> None:
    try:
        token.run_sync_soon(function)
    except trio.RunFinishedError:  # the task was cancelled as its reply came, and its loop has ended
        return
