"""The background process of `torch.distributed.checkpoint.async_save`.

Each rank spawns one, and they form a gloo group of their own, which could not connect across NAT. So each becomes a
second client of its rank's job, and makes its calls there on groups of its own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from multiprocessing.context import SpawnProcess
from typing import Any

from torch._C._distributed_c10d import PrefixStore
from torch.distributed.constants import default_pg_timeout

from p2psync._collectives.job.operation import Submission
from p2psync._collectives.job.store import HOST
from p2psync.distributed import _backend
from p2psync.distributed._launcher.client import RemoteClient

_MODULE = "torch.distributed.checkpoint._async_process_executor"


@contextlib.contextmanager
def adopting_savers(address: Callable[[], str]) -> Iterator[None]:
    """`address` is that of the job's `RankServer`. To patch torch's module instead would take importing it."""

    def start(process: Any) -> None:
        if getattr(getattr(process, "_target", None), "__module__", None) == _MODULE:
            process._target = functools.partial(_save, address(), process._target)
        super(SpawnProcess, process).start()

    SpawnProcess.start = start  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        del SpawnProcess.start


def _save(address: str, target: Callable[..., None], info: Any, *arguments: object) -> None:
    """In the background process. `info` has its rank and size in the group that `async_save` was given."""
    client = _SaverClient(address, f"p2psync/savers/{info.tcp_store_master_port}", info.global_rank, info.world_size)
    info.tcp_store_master_addr, info.tcp_store_master_port = HOST, client.store_port  # these were the first rank's
    _backend.intercept(client, allow_drift=True)
    target(info, *arguments)


class _SaverClient(RemoteClient):
    def __init__(self, address: str, name: str, rank: int, size: int) -> None:
        """All savers of a group give the same `name`."""
        super().__init__(address, functools.partial(os._exit, 1))
        self.store = PrefixStore(name, self.store)
        self.store.set(f"rank/{rank}", str(self.rank))
        self._ranks = [int(each) for each in self.store.multi_get([f"rank/{each}" for each in range(size)])]
        self.rank, self.machine_of = rank, [self.machine_of[each] for each in self._ranks]

    def submit(self, submission: Submission, memory: memoryview) -> None:
        call = submission.call
        ranks = tuple(self._ranks[each] for each in call.ranks)
        call = dataclasses.replace(call, group=b"saver " + call.group, ranks=ranks, rank=self._ranks[call.rank])
        timeout = default_pg_timeout.total_seconds()  # as with gloo: another saver may have died while its rank lives
        super().submit(submission._replace(number=-1 - submission.number, call=call, timeout=timeout), memory)

    def note_blocked(self, number: int) -> None:
        """The rank itself is not."""
