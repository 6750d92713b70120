"""Having torch.distributed make our groups, whichever backend a script names."""

from __future__ import annotations

import datetime
import functools
import importlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import constants
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms.join import Join

from p2psync._collectives.job.roster import Terms
from p2psync._errors import SyncError
from p2psync._signals import uninterrupted
from p2psync.distributed import _adapters, _local, _operators
from p2psync.distributed._base import NAME, device_types
from p2psync.distributed._client import JobClient, LocalClient
from p2psync.distributed._drift.check import Check
from p2psync.distributed._group import ProcessGroup
from p2psync.distributed._rank import Rank

# The package's attribute of this name is a function.
_rendezvous = importlib.import_module("torch.distributed.rendezvous")


class _Takeover:
    """While it lasts, every group that spans machines is ours. Gloo and NCCL cannot connect across NAT."""

    def __init__(self, seat: JobClient, *, is_final: bool, allow_drift: bool) -> None:
        """One that `is_final` outlasts its default group, and serves the next."""
        self._rank, self.store, self._is_final = Rank(seat), seat.store, is_final
        self._store_with = functools.cache(seat.connect_store)  # NCCL's ranks meet under the store's own timeout
        self._timeout: float | None = None
        self._asked: tuple[str, Any] = dist.Backend.UNDEFINED, None  # the default group's backend and device
        self._local_groups: weakref.WeakKeyDictionary[Any, tuple[bytes, list[int]]] = weakref.WeakKeyDictionary()
        self._never_freed: list[object] = []
        self._undo: list[Callable[[], object]] = [_operators.intercept(self._note_other_call)]
        self._make_group: Callable[..., Any] = c10d._new_process_group_helper
        self._replace(c10d, "_new_process_group_helper", self._new_group)
        if not hasattr(dist.ProcessGroup, "shutdown"):
            self._replace(c10d, "_update_default_pg", functools.partial(_shut_down_first, c10d._update_default_pg))
        for replacement in _adapters.replacements(self._new_group):
            self._replace(*replacement)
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
        self._undo.append(functools.partial(setattr, owner, name, inspect.getattr_static(owner, name)))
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

    def _new_group(
        self, size: int, position: int, ranks: list[int], backend: str, store: Any, *args: Any, **options: Any
    ) -> Any:
        """`ranks` is empty for the default group."""
        make = functools.partial(self._make_group, size, position, ranks)
        if backend == "fake":  # for tracing, with no ranks behind it
            return make(backend, store, *args, **options)
        if not ranks:
            self._asked = backend, options.get("device_id")
        asked, device = self._asked if backend == NAME else (backend, self._asked[1])
        timeout = options.get("timeout")
        # The very objects: a script that asks for ten or thirty minutes itself gets them.
        if timeout is constants.default_pg_timeout or timeout is constants.default_pg_nccl_timeout:
            timeout = None
        if self._is_local(ranks) and (local := _local.backend_for(asked)):
            # The store may outlast a default group, and torch gives the next one's groups the same names.
            name, timeout = self._rank.name_group(ranks), timeout or _local.TIMEOUT
            store = PrefixStore(name.decode(), self._store_with(timeout))
            options |= {"timeout": timeout, "device_id": options.get("device_id") or device}
            with _local.on_loopback(local):
                group, store = make(dist.Backend(local), store, *args, **options)
            self._local_groups.setdefault(group, (name, ranks))
            if "gloo" in local and not _local.CAN_FREE_GLOO:
                self._never_freed.append(group)
            return group, store
        self._timeout = None if timeout is None else timeout.total_seconds()
        if NAME not in dist.Backend.backend_list:
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=device_types())
        group, store = make(dist.Backend(NAME), store, *args, **options | {"device_id": None, "backend_options": self})
        if isinstance(group, ProcessGroup):
            group.default_device = _local.default_device(asked)
        return group, store

    def _is_local(self, ranks: list[int]) -> bool:
        """Whether this rank and its neighbours make up the group. Without a launcher, it has none."""
        seat = self._rank.seat
        return self._is_final and seat.rank in ranks and len({seat.machine_of[rank] for rank in ranks}) == 1

    def _note_other_call(self, group: dist.ProcessGroup, method: str, inputs: Any) -> None:
        if (local := self._local_groups.get(group)) and (call := _local.reduction(*local, method, inputs)):
            self._rank.on_call(call)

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

    def rendezvous(self, url: str, **options: Any) -> Iterator[tuple[Store, int, int]]:
        given, seat = parse_qs(urlparse(url).query), self._rank.seat
        yield self.store, int(given.get("rank", [seat.rank])[0]), int(given.get("world_size", [seat.world_size])[0])


def _create(options: Any, takeover: object) -> ProcessGroup:
    if not isinstance(takeover, _Takeover):
        raise ValueError("start the script with `p2psync run`, or call p2psync.distributed.init_process_group")
    return takeover.create(options)


def _shut_down_first(update_default: Callable[[Any], None], group: Any) -> None:
    """Before 2.7, torch does not tell the default group that it is destroyed."""
    if group is None and isinstance(old := c10d._world.default_pg, ProcessGroup):
        old.shutdown()
    update_default(group)


_current: list[_Takeover] = []


def initialize(
    seat: LocalClient, terms: Terms, timeout: datetime.timedelta | None, *, allow_drift: bool = False
) -> None:
    """Make the default group now. Torch is left as it was once that is destroyed.

    After any failure this rank has left the job. The others would take it for busy, and wait without limit.
    """
    _end_takeovers()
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
