"""A rank's way to its machine's part of the job, which runs in the rank's own process or in the launcher's."""

from __future__ import annotations

import abc
import contextlib
import datetime
import functools
import logging
import math
import queue
from collections.abc import Callable, Sequence

import torch
import trio
from torch._C._distributed_c10d import Store, TCPStore
from torch.distributed.constants import default_pg_timeout

from p2psync._collectives.job.job import Job
from p2psync._collectives.job.membership import Membership
from p2psync._collectives.job.operation import Submission
from p2psync._collectives.job.roster import Terms
from p2psync._errors import StalledError, SyncError
from p2psync._node import api
from p2psync._staging import Stager

logger = logging.getLogger("p2psync")

# Below this, pinning or pooling a buffer costs more than it saves.
_POOLED_BYTES = 256 << 10


class JobClient(abc.ABC):
    """Any thread may use it. Its callbacks must not block."""

    rank: int
    machine_of: Sequence[int]
    """By rank."""
    store_host: str
    store_port: int
    store: Store
    stager: Stager
    shares = False
    """Whether the job has a shared folder."""

    @property
    def world_size(self) -> int:
        return len(self.machine_of)

    def _take_store(self, host: str, port: int) -> None:
        self.store_host, self.store_port = host, port
        self.store = self.connect_store(default_pg_timeout)

    def connect_store(self, timeout: datetime.timedelta) -> Store:
        """A client serves one call at a time, and has one timeout for all."""
        return TCPStore(self.store_host, self.store_port, timeout=timeout)

    @abc.abstractmethod
    def allocate(self, size: int, device: torch.device) -> memoryview:
        """Host memory for one call, whose tensors are on this device."""

    @abc.abstractmethod
    def submit(self, submission: Submission, memory: memoryview) -> None:
        """In the order of the rank's calls. Its buffers are those of `segments(call, memory)`."""

    @abc.abstractmethod
    def note_blocked(self, number: int) -> None:
        """The rank's main thread is waiting for the submission with this number, and has no timeout."""

    def flush(self) -> None:  # noqa: B027
        """Blocks until every machine has what was closed in this one's shared folders, or the job has failed."""

    def release(self, memory: memoryview, *, is_sound: bool) -> None:  # noqa: B027
        """The call is over. After a failure its memory is not sound: the job may still write to it."""

    @abc.abstractmethod
    def earlier_sample(self, name: str, data: bytes) -> bytes:
        """Blocks. The first sample of the drift check that was given under this name. Empty if that is this one."""

    @abc.abstractmethod
    def leave_group(self, group: bytes) -> None:
        """This rank's calls on that group were made by a process that has ended."""

    def await_verdict(self, seconds: float) -> str | None:
        """This rank has found no drift. Returns why the job has failed, if it does so before the others say the same.

        A launcher outlasts its ranks, and so needs none of this.
        """
        return None

    @abc.abstractmethod
    def fail(self, reason: str) -> None:
        """End the job for every rank."""

    def leave(self) -> None:  # noqa: B027
        """The default group has been destroyed."""


def make_membership(core: api.Core, terms: Terms, say: Callable[[str], object]) -> Membership:
    """In the trio thread."""
    return Membership(terms, core.network, core.server, core.settings, core.admit_tunnel, say)


class LocalClient(JobClient):
    """The only rank of a node."""

    def __init__(self, core: api.Core) -> None:
        self._core, self.stager = core, core.stager
        self._membership: Membership | None = None

    def join(self, terms: Terms, timeout: datetime.timedelta | None) -> None:
        """Call `leave` afterwards, also if this raises."""
        self.job = job = self._core.run(functools.partial(self._form, terms, timeout))
        self.rank, self.machine_of = job.roster.ranks_of(job.roster.place)[0], job.machine_of
        try:
            self._take_store(job.store.host, job.store.port)
        except SyncError as error:
            job.fail(error)
            raise

    async def _form(self, terms: Terms, timeout: datetime.timedelta | None) -> Job:
        seconds = timeout.total_seconds() if timeout else math.inf
        self._membership = membership = make_membership(self._core, terms, logger.info)
        self._core.close_hooks.add(self._close)
        try:
            with trio.move_on_after(seconds):
                job = await membership.enter()
                await job.form()
                if job.failure:
                    raise job.failure
                membership.group.begin(is_lasting=False)
                return job
            raise StalledError(f"not every peer joined within the timeout of {seconds:g} s.")
        except BaseException:
            with trio.CancelScope(shield=True):
                await membership.close()
            raise

    async def _close(self) -> None:
        if self._membership is not None:
            await self._membership.close()

    def connect_store(self, timeout: datetime.timedelta) -> Store:
        return self._core.run(functools.partial(self.job.store.open, timeout))

    def allocate(self, size: int, device: torch.device) -> memoryview:
        if size < _POOLED_BYTES:
            return memoryview(bytearray(size))
        return self.stager.allocate(size, pin_for=device if device.type == "cuda" else None)

    def submit(self, submission: Submission, memory: memoryview) -> None:
        self.job.submit(submission)

    def note_blocked(self, number: int) -> None:
        self.job.operations.note_blocked(self.rank, number)

    def earlier_sample(self, name: str, data: bytes) -> bytes:
        self.job.compare(name, data, (answer := queue.SimpleQueue[bytes]()).put)
        return answer.get()

    def leave_group(self, group: bytes) -> None:
        self.job.operations.leave(self.rank, group)

    def await_verdict(self, seconds: float) -> str | None:
        with contextlib.suppress(SyncError):  # the node is closed
            self._core.run(functools.partial(self.job.await_comparisons, seconds))
        return str(self.job.failure) if self.job.failure else None

    def fail(self, reason: str) -> None:
        self.job.fail(SyncError(reason))

    def leave(self) -> None:
        try:
            self._core.check_usable()
        except SyncError:  # closing the node has seen to it
            return
        if self._membership is not None:
            self._core.run(self._close)
            self._core.close_hooks.discard(self._close)
            self._membership = None
