"""The background process of `torch.distributed.checkpoint.async_save`.

Each rank spawns one, and they form a gloo group of their own, which could not connect across NAT. So each becomes a
second client of its rank's job, and makes its calls there on groups of its own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from multiprocessing.context import SpawnProcess
from typing import Any

from torch._C._distributed_c10d import PrefixStore
from torch.distributed.constants import default_pg_timeout

from p2psync._collectives.job.operation import Submission
from p2psync.distributed import _backend
from p2psync.distributed._client import JobClient
from p2psync.distributed._launcher.client import RemoteClient

_MODULE = "torch.distributed.checkpoint._async_process_executor"


@contextlib.contextmanager
def adopting_savers(client: JobClient, address: Callable[[], str]) -> Iterator[None]:
    """`address` is that of the job's `RankServer`. To patch torch's module instead would take importing it."""
    attempts = itertools.count()

    def start(process: Any) -> None:
        if getattr(getattr(process, "_target", None), "__module__", None) != _MODULE:
            super(SpawnProcess, process).start()
            return
        info = process._args[0]  # it has the rank and size in the group that `async_save` was given
        name = f"p2psync/savers/{info.tcp_store_master_port}/{next(attempts)}"
        store = PrefixStore(name, client.connect_store(default_pg_timeout))
        store.set(str(info.global_rank), str(client.rank))
        ranks = [int(each) for each in store.multi_get([str(each) for each in range(info.world_size)])]
        process._target = functools.partial(_save, address(), name, ranks, process._target)
        sentinels = []
        try:
            super(SpawnProcess, process).start()
            sentinels.append(os.dup(process.sentinel))
        finally:
            threading.Thread(target=outlast, args=[sentinels, name], name="p2psync saver", daemon=True).start()

    def outlast(sentinels: Sequence[int], name: str) -> None:
        for sentinel in sentinels:
            wait([sentinel])
            os.close(sentinel)
        client.leave_group(name.encode())

    SpawnProcess.start = start  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        del SpawnProcess.start


def is_saving() -> bool:
    """Whether a thread of torch's is waiting for the background process."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(each.f_code.co_name == "_execute_save_impl" and each.f_globals["__name__"] == _MODULE for each in frames)


def _save(address: str, name: str, ranks: Sequence[int], target: Callable[..., None], info: Any, *rest: object) -> None:
    """In the background process."""
    client = _SaverClient(address, name, ranks)
    info.tcp_store_master_addr, info.tcp_store_master_port = client.store_host, client.store_port
    _backend.intercept(client, allow_drift=True)
    target(info, *rest)


class _SaverClient(RemoteClient):
    def __init__(self, address: str, name: str, ranks: Sequence[int]) -> None:
        """`ranks` are those in the job whose savers have this `name`."""
        super().__init__(address, functools.partial(os._exit, 1))
        self.store, self._group, self._ranks = PrefixStore(name, self.store), name.encode(), ranks
        self.rank, self.machine_of = ranks.index(self.rank), [self.machine_of[each] for each in ranks]

    def submit(self, submission: Submission, memory: memoryview) -> None:
        call = submission.call
        ranks = tuple(self._ranks[each] for each in call.ranks)
        call = dataclasses.replace(call, group=self._group, ranks=ranks, rank=self._ranks[call.rank])
        super().submit(submission._replace(number=-1 - submission.number, call=call), memory)

    def note_blocked(self, number: int) -> None:
        """The rank itself is not."""
