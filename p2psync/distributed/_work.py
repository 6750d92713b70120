"""The handle that an asynchronous collective returns."""

from __future__ import annotations

import datetime
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

from p2psync._errors import SyncError
from p2psync._signals import Flag

# A wait this long is told to the other machines, in case their ranks are waiting for this one elsewhere.
_BLOCKED_S = 1.0
# Earlier, C++ keeps only its own half of a `Work` from Python, and waits on that for ever.
_KEEPS_PYTHON_WORK = torch.__version__ >= "2.7"


class CollectiveError(SyncError, dist.DistBackendError):
    """A collective has failed, and has left its tensors as they were. It is a `RuntimeError`, as torch's are."""


class Work(dist.Work):
    """Done once its tensors are written, on whatever device. So every stream sees them after `wait`."""

    def __init__(self, tensors: Sequence[torch.Tensor], parts: int = 1) -> None:
        """It is done when so many calls are."""
        super().__init__()
        self._tensors = list(tensors)
        self._parts = parts
        self._lock = threading.Lock()
        self._done = Flag()
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[], object]] = []
        self.ranks: Sequence[int] = ()
        """Those of its group."""
        self.source = 0
        self.on_blocked: list[Callable[[], object]] = []
        """Called once the main thread has waited for a while, and will do nothing else."""
        if not parts:
            self._done.set()

    def finish_part(self, error: BaseException | None) -> None:
        """This runs the callbacks of its futures, which may wait for further collectives."""
        with self._lock:
            self._error, self._parts = self._error or error, self._parts - 1
            if self._parts:
                return
            self._done.set()
        while self._callbacks:
            self._callbacks.pop(0)()

    @classmethod
    def of_all(cls, works: Sequence[Work]) -> Work:
        whole = cls([tensor for work in works for tensor in work._tensors], len(works))
        for work in works:
            whole.on_blocked += work.on_blocked
            work._when_done(lambda work=work: whole.finish_part(work._error))  # type: ignore[misc]
        return whole

    def _when_done(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self._done.is_set:
                return self._callbacks.append(callback)
        callback()

    def for_torch(self) -> dist.Work:
        return self if _KEEPS_PYTHON_WORK else _create_work_from_future(self.get_future())

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        is_final = not timeout and threading.current_thread() is threading.main_thread()
        if is_final and not self._done.wait(_BLOCKED_S):
            while self.on_blocked:
                self.on_blocked.pop()()
        if not self._done.wait(timeout.total_seconds() if timeout else None):
            raise CollectiveError(f"the wait timed out after {timeout}. The collective goes on, and can be waited for.")
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._done.is_set

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Any:
        return self._error

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        return self.ranks.index(self.source)

    def get_future(self) -> torch.futures.Future[Any]:
        # With its devices named, a future orders its callbacks' kernels against the streams of those who wait for it.
        future: torch.futures.Future[Any] = torch.futures.Future(
            devices=list({t.device for t in self._tensors if t.is_cuda})
        )
        # To C++, an exception that is set looks like a result, and DDP crashes on it. One that is raised does not.
        raising = future.then(lambda settled: settled.value())
        self._when_done(functools.partial(self._settle, future))
        return raising

    def _settle(self, future: torch.futures.Future[Any]) -> None:
        if self._error is None:
            future.set_result(self._tensors)
        else:
            future.set_exception(self._error)
