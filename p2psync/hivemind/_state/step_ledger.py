"""Which epoch a training state is really at.

hivemind raises `local_epoch` first and runs the optimizer step afterwards on another thread, in delayed
modes a whole averaging round later. Until then the tensors still belong to the epoch before.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any


class StepLedger(Executor):
    """Stands in for the averager's executor, and follows each optimizer step from its announcement to its end."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._lock = threading.RLock()  # an interrupt in a condition's own `with` can leave it held
        self._changed = threading.Condition(self._lock)
        self._owed: dict[object, int] = {}  # oldest first, each with the epoch that it starts from
        self._thread = threading.local()

    @contextlib.contextmanager
    def announcing(self, epoch: int) -> Iterator[None]:
        """The job that is submitted in this block, if any, runs an optimizer step."""
        self._thread.step = step = object()
        with self._lock:
            self._owed[step] = epoch
        try:
            yield
        finally:
            self.settle()

    def submit(self, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        step = getattr(self._thread, "step", None)

        def run() -> Any:
            self._thread.step = step
            return job(*args, **kwargs)

        future = self._executor.submit(run)
        self._thread.step = None
        future.add_done_callback(lambda _: self._strike(step))  # it may fail, or be cancelled
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._executor.shutdown(wait, cancel_futures=cancel_futures)

    def settle(self) -> None:
        """The step in this thread's hands, if it has one, is over."""
        self._strike(self._thread.__dict__.pop("step", None))

    def finished_event(self) -> threading.Event:
        """For the averager's `finished_optimizer_step`. A step sets it last, while it still holds its lock."""
        settle = self.settle

        class Finished(threading.Event):
            def set(self) -> None:
                settle()
                super().set()

        return Finished()

    def epoch(self, current: Callable[[], int]) -> int:
        """The true epoch. The caller keeps optimizer steps from running."""
        with self._lock:
            return next(iter(self._owed.values()), current())

    def waiter(self) -> Callable[[float], bool]:
        """A function that waits some seconds for the steps that are owed now, and says whether they are over."""
        with self._lock:
            steps = set(self._owed)

        def wait(seconds: float) -> bool:
            with self._lock:
                return self._changed.wait_for(lambda: steps.isdisjoint(self._owed), seconds)

        return wait

    def _strike(self, step: object) -> None:
        with self._lock:
            self._owed.pop(step, None)
            self._changed.notify_all()
