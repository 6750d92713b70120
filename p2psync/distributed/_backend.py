"""Having torch.distributed make our groups, whichever backend a script names."""

from __future__ import annotations

import datetime
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist
from torch.distributed import constants
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms.join import Join

from p2psync._collectives.job.roster import Terms
from p2psync._errors import SyncError
from p2psync._signals import uninterrupted
from p2psync.distributed._client import JobClient, LocalClient
from p2psync.distributed._drift.check import Check
from p2psync.distributed._group import NAME, ProcessGroup, device_types
from p2psync.distributed._rank import Rank

# The package's attribute of this name is a function.
_rendezvous = importlib.import_module("torch.distributed.rendezvous")
_BACKEND_ARGUMENT = 3


class _Takeover:
    """While it lasts, every group is ours. A group of gloo's or NCCL's could not connect across NAT."""

    def __init__(self, seat: JobClient, *, is_final: bool, allow_drift: bool) -> None:
        """One that `is_final` outlasts its default group, and serves the next."""
        self._rank, self.store, self._is_final = Rank(seat), seat.store, is_final
        self._timeout: float | None = None
        self._undo: list[Callable[[], object]] = []
        self._make_group: Callable[..., Any] = c10d._new_process_group_helper
        self._replace(c10d, "_new_process_group_helper", self._new_group)
        for module in (c10d, dist):
            self._replace(module, "monitored_barrier", _monitored_barrier)
        self._check = None if allow_drift else self._check_for_drift(seat)

    def _check_for_drift(self, seat: JobClient) -> Check:
        check = Check(seat, sys.argv[1:], is_launched=self._is_final)
        self._rank.on_call = check.note
        count_others: Callable[[Join], int] = Join._get_num_nonjoined_procs

        def count_others_after_joining(join: Join) -> int:
            if others := count_others(join):  # this rank's inputs have run out before theirs
                check.excuse()
            return others

        self._replace(Join, "_get_num_nonjoined_procs", count_others_after_joining)
        return check

    def _replace(self, owner: object, name: str, value: object) -> None:
        self._undo.append(functools.partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def end(self) -> SyncError | None:
        """Returns the error, if the ranks have drifted apart."""
        if self._is_final:
            return None
        try:
            return self._check.finish() if self._check else None
        finally:
            while self._undo:
                self._undo.pop()()
            self._rank.close()

    def _shut_down(self) -> None:
        """Drift in the last steps has no later collective to fail."""
        if (drift := self.end()) and sys.exception() is None:
            dist.destroy_process_group()  # the call that we are in gets no further
            raise drift

    def _new_group(self, *args: Any, **options: Any) -> Any:
        if args[_BACKEND_ARGUMENT] == "fake":  # for tracing, with no ranks behind it
            return self._make_group(*args, **options)
        timeout = options.get("timeout")
        # The very objects: a script that asks for ten or thirty minutes itself gets them.
        is_default = timeout is constants.default_pg_timeout or timeout is constants.default_pg_nccl_timeout
        self._timeout = None if is_default or timeout is None else timeout.total_seconds()
        if NAME not in dist.Backend.backend_list:
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=device_types())
        arguments = *args[:_BACKEND_ARGUMENT], dist.Backend(NAME), *args[_BACKEND_ARGUMENT + 1 :]
        return self._make_group(*arguments, **options | {"device_id": None, "backend_options": self})

    def create(self, options: Any) -> ProcessGroup:
        seat, ranks = self._rank.seat, options.global_ranks_in_group
        if not ranks and (options.group_rank, options.group_size) != (seat.rank, seat.world_size):
            raise ValueError(
                f"the script asks to be rank {options.group_rank} of {options.group_size}, but `p2psync run` has made "
                f"it rank {seat.rank} of {seat.world_size}. Take both from the environment: RANK and WORLD_SIZE"
            )
        group = ProcessGroup(self._rank, ranks or range(seat.world_size), options.store, self._timeout)
        if not ranks:
            group.on_shutdown = self._shut_down
        return group

    def rendezvous(self, url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
        given, seat = parse_qs(urlparse(url).query), self._rank.seat
        yield self.store, int(given.get("rank", [seat.rank])[0]), int(given.get("world_size", [seat.world_size])[0])


def _create(options: Any, takeover: object) -> ProcessGroup:
    if not isinstance(takeover, _Takeover):
        raise ValueError("start the script with `p2psync run`, or call p2psync.distributed.init_process_group")
    return takeover.create(options)


def _monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
    """Torch allows its own for gloo alone."""
    if not c10d._rank_not_in_group(group):
        limit = datetime.timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
        cast(ProcessGroup, group or c10d._get_default_group()).monitored_barrier(limit, wait_all_ranks)


_current: list[_Takeover] = []


def initialize(
    seat: LocalClient, terms: Terms, timeout: datetime.timedelta | None, *, allow_drift: bool = False
) -> None:
    """Make the default group now. Torch is left as it was once that is destroyed.

    After any failure this rank has left the job. The others would take it for busy, and wait without limit.
    """
    _end_takeovers()  # before 2.7, torch does not tell a group that it is destroyed
    try:
        seat.join(terms, timeout)
        with uninterrupted("the making of the process group"):
            _current.append(takeover := _Takeover(seat, is_final=False, allow_drift=allow_drift))
        takeover.store.set_timeout(timeout or constants.default_pg_timeout)
        # Any backend that torch knows will do, as ours takes its place.
        dist.init_process_group(store=takeover.store, rank=seat.rank, world_size=seat.world_size, timeout=timeout)
    except BaseException:
        if dist.is_initialized():
            dist.destroy_process_group()
        _end_takeovers()
        seat.leave()
        raise


def _end_takeovers() -> None:
    while _current:
        _current[-1].end()
        _current.pop()


def intercept(seat: JobClient, *, allow_drift: bool) -> None:
    """Whenever the script makes the default group, and however, it gets ours."""
    _current.append(takeover := _Takeover(seat, is_final=True, allow_drift=allow_drift))
    for scheme in ("env", "tcp", "file"):
        _rendezvous._rendezvous_handlers[scheme] = takeover.rendezvous
