"""The ranks of a joiner agree on one step, and on whether to take it. A donor's ranks never talk."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from p2psync import _errors
from p2psync._errors import NoStateError, SyncError
from p2psync._node.api import StepSearch

T = TypeVar("T")


class Ranks:
    """Every rank of the group must make the same calls. Without a group there is one rank."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def first(self, value: T) -> T:
        """That of the first rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, self._first, self._group)
        return values[0]

    def broadcast_into(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite them with the first rank's."""
        for tensor in tensors if self.size > 1 else ():
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, self._first, self._group)
            if not tensor.is_contiguous():
                tensor.detach().copy_(dense)

    @property
    def _first(self) -> int:
        assert self._group is not None
        return dist.get_global_rank(self._group, 0)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. It is a `NoStateError` on all or on none."""
        try:
            yield
        except Exception as error:
            self._share(error)
            raise
        self._share(None)

    def _share(self, own: Exception | None) -> None:
        """Raises another rank's error, if that says more than this rank's."""
        reports = self.gather(None if own is None else (type(own).__name__, str(own)))
        failures = [
            (report[0] == NoStateError.__name__, rank, *report) for rank, report in enumerate(reports) if report
        ]
        if not failures:
            return
        only_no_state, rank, name, text = min(failures)
        if own is None or (isinstance(own, NoStateError) and not only_no_state):
            kind = getattr(_errors, name, None)
            known = isinstance(kind, type) and issubclass(kind, SyncError)
            message = f"rank {rank} could not load, so no rank has: {text if known else f'{name}: {text}'}"
            raise (kind if known else SyncError)(message)  # type: ignore[misc]

    def at_one_step(self, peek: Callable[[], int], download: Callable[[int], T]) -> T:
        """Call `download`, which runs `together`, with steps until all ranks get one."""

        def foremost() -> int:
            with self.together():
                step = peek()
            return max(self.gather(step))

        search = StepSearch()
        while True:
            before = foremost()
            time.sleep(search.pause)
            step = search.aim(before, foremost())
            try:
                return download(step)
            except NoStateError as error:
                search.missed(error)
