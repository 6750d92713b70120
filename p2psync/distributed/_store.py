"""torch.distributed's `Store`, which the job's first machine keeps."""

from __future__ import annotations

import datetime
from collections.abc import Sequence

import torch.distributed as dist
from torch._C._distributed_c10d import Store as TorchStore

from p2psync._collectives.job.messages import MAX_CONTROL, Query, Reply
from p2psync._errors import SyncError
from p2psync._signals import Flag
from p2psync._text import format_bytes, printable
from p2psync.distributed._seat import Seat

Value = str | bytes


class StoreError(SyncError, dist.DistStoreError):
    """It is a `RuntimeError`, as torch's are."""


class Store(TorchStore):
    """Keep a reference to it for as long as torch has one: C++ keeps only its own half."""

    def __init__(self, seat: Seat) -> None:
        super().__init__()
        self._seat = seat

    def _ask(
        self,
        verb: str,
        keys: Sequence[str] = (),
        values: Sequence[Value] = (),
        amount: int = 0,
        timeout: datetime.timedelta | None = None,
    ) -> Reply:
        data = tuple(value.encode() if isinstance(value, str) else bytes(value) for value in values)
        if sum(map(len, (*keys, *data))) > MAX_CONTROL // 2:
            raise StoreError(f"the store takes {format_bytes(MAX_CONTROL // 2)} at a time. Use a collective for more.")
        replies: list[Reply] = []
        answered = Flag()

        def take(reply: Reply) -> None:
            replies.append(reply)
            answered.set()

        seconds = (timeout or self.timeout).total_seconds()  # type: ignore[attr-defined]
        self._seat.ask(Query(verb, tuple(keys), data, amount, seconds or None), take)
        answered.wait()
        if replies[0].error:
            raise StoreError(printable(replies[0].error, 2000))
        return replies[0]

    def set(self, key: str, value: Value) -> None:
        self._ask("set", [key], [value])

    def get(self, key: str) -> bytes:
        return self._ask("get", [key]).values[0]

    def add(self, key: str, value: int) -> int:
        return self._ask("add", [key], amount=value).amount

    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        return self._ask("compare_set", [key], [expected_value, desired_value]).values[0]

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        self._ask("wait", keys, timeout=timeout)

    def check(self, keys: list[str]) -> bool:
        return bool(self._ask("check", keys).amount)

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("delete", [key]).amount)

    def num_keys(self) -> int:
        return self._ask("count").amount

    def append(self, key: str, value: Value) -> None:
        self._ask("append", [key], [value])

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return list(self._ask("get", keys).values)

    def multi_set(self, keys: list[str], values: Sequence[Value]) -> None:
        self._ask("set", keys, values)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> Store:
        return self

    # C++ looks these two up by its own names.
    deleteKey, getNumKeys = delete_key, num_keys
