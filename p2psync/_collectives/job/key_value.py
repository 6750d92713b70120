"""The job's key-value store, which the first machine keeps, and a machine's questions to it. No I/O and no clock."""

from __future__ import annotations

import dataclasses
import itertools
import threading
from collections.abc import Callable

from p2psync._collectives.job.messages import MAX_CONTROL, Query, Reply
from p2psync._text import format_bytes, printable

_MAX_BYTES = 256 << 20
# What Python needs for an entry, beside its key and value.
_ENTRY_BYTES = 200
_MAX_WAITING = 1 << 14

OnReply = Callable[[Reply], object]


@dataclasses.dataclass(eq=False)
class _Waiting:
    query: Query
    on_reply: OnReply
    waited: float = 0.0


class KeyValueStore:
    """It answers as torch's TCPStore does. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[str, bytes] = {}
        self._bytes = 0
        self._waiting: list[_Waiting] = []

    def ask(self, query: Query, on_reply: OnReply) -> None:
        """`on_reply` must not block."""
        with self._lock:
            if self._answer(asked := _Waiting(query, on_reply)):
                self._waiting = [waiting for waiting in self._waiting if not self._answer(waiting)]
            elif len(self._waiting) < _MAX_WAITING:
                self._waiting.append(asked)
            else:
                on_reply(Reply(error="too many requests are waiting for keys.", id=query.id))

    def tick(self, passed: float) -> None:
        with self._lock:
            for waiting in self._waiting:
                waiting.waited += passed
            self._waiting = [waiting for waiting in self._waiting if not self._answer(waiting)]

    def _answer(self, waiting: _Waiting) -> bool:
        query = waiting.query
        if query.verb in ("get", "wait") and (absent := [key for key in query.keys if key not in self._values]):
            if query.timeout is None or waiting.waited < query.timeout:
                return False
            reply = Reply(error=f"wait timeout: nobody set the key {printable(absent[0])!r} in {query.timeout:g} s.")
        else:
            try:
                reply = self._do(query)
            except ValueError as error:
                reply = Reply(error=str(error))
        waiting.on_reply(dataclasses.replace(reply, id=query.id))
        return True

    def _do(self, query: Query) -> Reply:
        match query.verb, query.keys, query.values:
            case "wait", _, ():
                return Reply()
            case "get", keys, ():
                if sum(len(self._values[key]) for key in keys) > MAX_CONTROL // 2:
                    raise ValueError(f"the values are over {format_bytes(MAX_CONTROL // 2)}. Get them one by one.")
                return Reply(tuple(self._values[key] for key in keys))
            case "check", keys, ():
                return Reply(amount=int(all(key in self._values for key in keys)))
            case "count", (), ():
                return Reply(amount=len(self._values))
            case "set", keys, values if len(keys) == len(values):
                for key, value in zip(keys, values, strict=True):
                    self._set(key, value)
                return Reply()
            case "append", (key,), (value,):
                self._set(key, self._values.get(key, b"") + value)
                return Reply()
            case "add", (key,), ():
                held = self._values.get(key, b"0")
                if not (held.removeprefix(b"-").isdigit() and -(2**63) <= (total := int(held) + query.amount) < 2**63):
                    raise ValueError(f"the key {printable(key)!r} does not hold a 64-bit integer to add to.")
                self._set(key, b"%d" % total)
                return Reply(amount=total)
            case "compare_set", (key,), (expected, desired):
                if self._values.get(key, b"") == expected:
                    self._set(key, desired)
                return Reply((self._values.get(key, expected),))
            case "delete", (key,), ():
                self._bytes -= self._cost(key)
                return Reply(amount=int(self._values.pop(key, None) is not None))
        raise ValueError("the first machine does not know that request. Give every machine the same p2psync.")

    def _cost(self, key: str) -> int:
        return _ENTRY_BYTES + len(key) + len(self._values[key]) if key in self._values else 0

    def _set(self, key: str, value: bytes) -> None:
        total = self._bytes - self._cost(key) + _ENTRY_BYTES + len(key) + len(value)
        if total > _MAX_BYTES or len(value) > MAX_CONTROL // 2:
            raise ValueError(
                f"the store holds at most {format_bytes(_MAX_BYTES)}, and {format_bytes(MAX_CONTROL // 2)} under one "
                "key. Delete keys, or send large values with a collective."
            )
        self._values[key], self._bytes = value, total


class Questions:
    """The queries that this machine's ranks wait on. Any thread may use it."""

    def __init__(self, send: Callable[[Query], object]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._open: dict[int, OnReply] = {}
        self._ids = itertools.count()
        self._end = ""

    def ask(self, query: Query, on_reply: OnReply) -> None:
        """`on_reply` must not block."""
        with self._lock:
            if self._end:
                on_reply(Reply(error=self._end))
                return
            self._open[number := next(self._ids)] = on_reply
        self._send(dataclasses.replace(query, id=number))

    def answer(self, reply: Reply) -> None:
        if on_reply := self._open.pop(reply.id, None):
            on_reply(reply)

    def end(self, reason: str) -> None:
        """Also every later one."""
        with self._lock:
            self._end = self._end or reason
        for number in list(self._open):
            self.answer(Reply(error=reason, id=number))
