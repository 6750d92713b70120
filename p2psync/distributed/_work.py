"""The handle that an asynchronous collective returns."""

from __future__ import annotations

import contextlib
import datetime
import dis
import functools
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

from p2psync._errors import SyncError
from p2psync._signals import Flag

# A wait this long is told to the other machines, in case their ranks are waiting for this one elsewhere.
_BLOCKED_S = 1.0
# Earlier, C++ keeps only its own half of a `Work` from Python, and waits on that for ever.
KEEPS_PYTHON_WORK = torch.__version__ >= "2.7"

_Then = Callable[[], object]


class CollectiveError(SyncError, dist.DistBackendError):
    """A collective has failed, and has left its tensors as they were. It is a `RuntimeError`, as torch's are."""


class _Holder(dist.ProcessGroup):
    """C++ wraps the `Work` that a Python group gives it in one that keeps the Python half alive."""

    def __init__(self, work: Work) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]  # the form for subclasses
        self._work = work

    def barrier(self, opts: Any = None) -> dist.Work:
        return self._work


class Work(dist.Work):
    """Done once its tensors are written, on whatever device. So every stream sees them after `wait`."""

    def __init__(self, tensors: Sequence[torch.Tensor], parts: int = 1) -> None:
        """It is done when so many calls are."""
        super().__init__()
        self._tensors = list(tensors)
        self._parts = parts
        self._lock = threading.Lock()
        self._done = Flag()
        self._has_stand_in = False
        self._error: BaseException | None = None
        self._heralds: list[Callable[[_Then], object]] = []  # each marks a future or a whole as done, and goes on
        self.ranks: Sequence[int] = ()
        """Those of its group."""
        self.source = 0
        self.on_blocked: list[Callable[[], object]] = []
        """Called now and then while the main thread waits, and will do nothing else."""
        self.on_raised: list[Callable[[], object]] = []
        """Called when the script learns of its failure."""
        self.on_untold: Callable[[BaseException], object] = lambda _: None
        """Called with a failure that the script cannot learn of."""
        if not parts:
            self._done.set()

    def finish_part(self, error: BaseException | None, then: _Then = lambda: None) -> None:
        """`then` is called once it and its futures count as done, and before their callbacks, which may wait."""
        with self._lock:
            self._error, self._parts = self._error or error, self._parts - 1
            if is_done := not self._parts:
                self._done.set()
        if is_done:
            self._announce(then)
        else:
            then()

    def _announce(self, then: _Then) -> None:
        if self._heralds:
            self._heralds.pop()(functools.partial(self._announce, then))
        else:
            then()

    @classmethod
    def of_all(cls, works: Sequence[Work]) -> Work:
        whole = cls([tensor for work in works for tensor in work._tensors], len(works))
        for work in works:
            whole.on_blocked += work.on_blocked
            whole.on_raised += work.on_raised
            work._when_done(lambda then, work=work: whole.finish_part(work._error, then))  # type: ignore[misc]
        return whole

    def _when_done(self, herald: Callable[[_Then], object]) -> None:
        with self._lock:
            if not self._done.is_set:
                return self._heralds.append(herald)
        herald(lambda: None)

    def boxed(self) -> Any:
        """For C++ to own."""
        if KEEPS_PYTHON_WORK:
            return dist.ProcessGroup.barrier(_Holder(self), dist.BarrierOptions()).boxed()
        return self.stand_in().boxed()

    def stand_in(self) -> dist.Work:
        """It has no Python half, and its `wait` never raises."""
        self._has_stand_in = True
        return cast(dist.Work, _create_work_from_future(self.get_future()))

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        is_final = not timeout and threading.current_thread() is threading.main_thread()
        while is_final and not self._done.wait(_BLOCKED_S):
            for tell in reversed(self.on_blocked):
                tell()
        if not self._done.wait(timeout.total_seconds() if timeout else None):
            raise CollectiveError(f"the wait timed out after {timeout}. The collective goes on, and can be waited for.")
        if (error := self.exception()) is not None:
            raise error
        return True

    def is_completed(self) -> bool:
        return self._done.is_set

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        if self._error is not None:
            if self._has_stand_in:
                self.on_untold(self._error)
            for tell in self.on_raised:
                tell()
        return self._error

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        return self.ranks.index(self.source)

    def _devices(self) -> list[torch.device]:
        return list(dict.fromkeys(tensor.device for tensor in self._tensors if tensor.is_cuda))

    def get_future(self) -> torch.futures.Future[Any]:
        # With its devices named, a future orders its callbacks' kernels against the streams of those who wait for it.
        future: torch.futures.Future[Any] = torch.futures.Future(devices=list(self._devices()))
        # To C++, an exception that is set looks like a result, and DDP crashes on it. One that is raised does not.
        raising = future.then(lambda settled: settled.value())
        next_steps: list[_Then] = []
        raising.add_done_callback(lambda _: _take_all(next_steps))  # the first, so it runs before any of the script's
        self._when_done(functools.partial(self._settle, future, next_steps))
        return raising

    def _settle(self, future: torch.futures.Future[Any], next_steps: list[_Then], then: _Then) -> None:
        next_steps.append(then)
        try:
            # Torch goes back to this thread's device after each event and callback, which makes a context there.
            with torch.cuda.device(devices[0]) if (devices := self._devices()) else contextlib.nullcontext():
                if (error := self.exception()) is None:
                    future.set_result(self._tensors)
                else:
                    future.set_exception(error)
        finally:
            _take_all(next_steps)


class StandInForCpp:
    """A method whose `Work` goes to Python as it is, and to C++ as a stand-in.

    Python looks a method up with an instruction of its own. C++ does so in the middle of a call, or with no frame.
    """

    def __init__(self, method: Callable[..., Work]) -> None:
        self._method = method

    def __get__(self, group: object, owner: type | None = None) -> Any:
        if group is None:
            return self._method
        method, caller = types.MethodType(self._method, group), sys._getframe().f_back
        if caller and dis.opname[caller.f_code.co_code[caller.f_lasti]] in ("LOAD_ATTR", "LOAD_METHOD"):
            return method
        return lambda *args, **options: method(*args, **options).stand_in()


def _take_all(steps: list[_Then]) -> None:
    while steps:
        steps.pop()()
