"""One state from the ranks of a sharded run: a fetch from each, all at one step, and one commit."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

import trio

from p2psync import _torch
from p2psync._channel.health import TICK_S
from p2psync._delivery import header
from p2psync._delivery.plan import Destination, Needs, WritePlan
from p2psync._delivery.received import Received
from p2psync._errors import LimitExceededError, NoStateError, StalledError, ungrouped
from p2psync._fetch.fetch import Fetch, Notify
from p2psync._fetch.peers import Peers
from p2psync._fetch.request import Request
from p2psync._fetch.resources import Resources
from p2psync._format.manifest import Manifest, digest
from p2psync._node.step_search import StepSearch
from p2psync._report import Fetched, Phase, Progress, Report
from p2psync._staging import Streams
from p2psync._store.selection import Selection
from p2psync._store.store import Cache, Store
from p2psync._text import format_bytes
from p2psync._threads import Stop, run_sync
from p2psync._torch import Device

T = TypeVar("T")
Item = TypeVar("Item")


async def each(items: Sequence[Item], work: Callable[[Item], Awaitable[T]]) -> list[T]:
    """Do the work for all items at once. The first failure ends it."""
    results: dict[int, T] = {}

    async def run(index: int) -> None:
        results[index] = await work(items[index])

    with ungrouped():
        async with trio.open_nursery() as nursery:
            for index in range(len(items)):
                nursery.start_soon(run, index)
    return [results[index] for index in range(len(items))]


class Host(Protocol):
    """What a gather needs of its node."""

    def peers(self, request: Request) -> Peers: ...

    def resources(self, request: Request) -> Resources: ...


class _OneOfSeveral(Exception):
    """The peer holds one rank's share, so the other peers may hold the rest."""


class _WholeOnly:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination

    def plan(self, skeleton: Any) -> WritePlan:
        if header.is_one_ranks_share(skeleton):
            raise _OneOfSeveral
        return self._destination.plan(skeleton)


class _Share:
    """The destination of the fetch from one rank. It only keeps the bytes."""

    def __init__(self, needs: Needs, gpu: Device | None) -> None:
        self._needs = needs
        self._gpu = gpu
        self.received: Received | None = None

    def plan(self, skeleton: Any) -> WritePlan:
        return WritePlan(self._needs.spans, self._keep, self._needs.own, self._gpu)

    def _keep(self, received: Received) -> Callable[..., None]:
        self.received = received
        return lambda **_: None


class _RankCache:
    """A cache keeps one unfinished fetch for each name, so each rank gets a name of its own."""

    def __init__(self, cache: Cache, source: int) -> None:
        self._cache = cache
        self._suffix = f"\0{source}"
        self.done_reading, self.discard, self.clear = cache.done_reading, cache.discard, cache.clear

    def open(self, name: str, selection: Selection, gpu: Device | None, stop: Stop) -> tuple[Store, list[Store]]:
        return self._cache.open(name + self._suffix, selection, gpu, stop)

    def close(self, name: str, store: Store, *, delivered: bool) -> None:
        self._cache.close(name + self._suffix, store, delivered=delivered)


class Gather:
    """Stands in for a `Fetch` from several peers. Unless they prove to be ranks, that is all it does."""

    def __init__(self, host: Host, request: Request, streams: Streams, *, known_ranks: bool) -> None:
        self._host = host
        self._request = request
        self._streams = streams
        self._resources = host.resources(request)
        self._started = time.monotonic()
        self._open = contextlib.ExitStack()
        whole = dataclasses.replace(request, destination=_WholeOnly(request.destination))
        self._ordinary = None if known_ranks else self._fetch(whole, self._resources)
        self._requests = [dataclasses.replace(request, peers=[peer]) for peer in dict.fromkeys(request.peers)]
        self._ranks = [host.peers(one) for one in self._requests]
        self._fetches: list[Fetch] = []
        self._progress: dict[int, tuple[Phase, Progress]] = {}
        self._commit: Callable[..., Any] | None = None
        self._version = b""
        self.step = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._commit = None
        self._open.close()

    def _fetch(self, request: Request, resources: Resources, peers: Peers | None = None) -> Fetch:
        return self._open.enter_context(Fetch(resources, peers or self._host.peers(request), request, self._streams))

    async def download(self, notify: Notify | None) -> None:
        if self._ordinary is not None:
            try:
                await self._ordinary.download(notify)
            except _OneOfSeveral:
                self._ordinary = None
        if self._ordinary is None and not await self._gather(notify):
            self._ordinary = self._fetch(self._request, self._resources)
            await self._ordinary.download(notify)
        if self._ordinary is not None:
            self.step = self._ordinary.step

    async def _gather(self, notify: Notify | None) -> bool:
        """False if the peers all hold the same share."""
        timeout, done = self._request.timeout, False
        left = math.inf if timeout is None else max(timeout - (time.monotonic() - self._started), 0)
        try:
            with trio.move_on_after(left), ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._keep_reporting, notify)
                    gathered = await self._from_all_ranks()
                    nursery.cancel_scope.cancel()
                done = True
                if notify is not None and gathered:
                    await notify(Phase.APPLYING, dataclasses.replace(self._sum()[1], phase=Phase.APPLYING.value))
                return gathered
        finally:
            for peers in self._ranks:
                peers.close(done=done)
        raise StalledError(f"the timeout of {timeout:g} s ran out while {self._sum()[1].phase}.", resumable=True)

    async def _from_all_ranks(self) -> bool:
        request, manifests = self._request, await self._at_one_step()
        self._version = digest(b"p2psync ranks" + b"".join(sorted(manifest.version for manifest in manifests)))
        if request.rank is None and header.is_one_share(manifest.skeleton for manifest in manifests):
            return False
        if request.catch_up:
            raise ValueError("catch_up cannot be used with several ranks, which would end on different steps")
        if request.seed:
            raise ValueError("seed=True cannot be used with the ranks of a sharded run. Fetch without it")
        await run_sync(_torch.require, "putting the ranks of a sharded run together")
        from p2psync._node.with_torch import Resharding

        resharding = await run_sync(functools.partial(Resharding, manifests, request.rank))
        plan = await run_sync(functools.partial(request.destination.plan, resharding.skeleton))
        needs = await run_sync(functools.partial(resharding.needs, plan))
        shares = {source: _Share(need, plan.gpu) for source, need in enumerate(needs) if need.spans}
        shares = shares or {0: _Share(needs[0], None)}
        size, limit = sum(len(span) for need in needs for span in need.spans.values()), self._resources.max_state_size
        if limit is not None and size > limit:
            raise LimitExceededError(
                f"the peer's ranks offer {format_bytes(size)}, and max_state_size is {format_bytes(limit)}. "
                "Raise it, or fetch part of the state with include=."
            )

        async def fetch_share(source: int) -> None:
            async def note(phase: Phase, progress: Progress) -> None:
                self._progress[source] = phase, progress

            one, version = self._requests[source], manifests[source].version
            one = dataclasses.replace(one, destination=shares[source], step=self.step, version=version, timeout=None)
            resources = dataclasses.replace(self._resources, cache=_RankCache(self._resources.cache, source))
            self._fetches.append(fetch := self._fetch(one, resources, self._ranks[source]))
            await fetch.download(note)

        if request.rank is not None and len(shares) == 1:
            self._version = manifests[min(shares)].version
        for source, peers in enumerate(self._ranks):
            if source not in shares:
                peers.release(keep=False)
        await each(list(shares), fetch_share)
        fetched = {source: share.received for source, share in shares.items() if share.received}
        for share in shares.values():
            share.received = None
        stager = self._resources.stager
        self._commit = await run_sync(
            lambda: plan.prepare(resharding.put_together(plan, fetched, stager, self._streams))
        )
        return True

    async def _at_one_step(self) -> list[Manifest]:
        """Have every rank take its snapshot of one step, and hold it for us."""

        async def foremost() -> int:
            return max(await each(self._ranks, Peers.peek))

        async def reserve(step: int) -> list[Manifest]:
            self.step = step
            return [described.manifest for described in await each(self._ranks, lambda peers: peers.reserve(step))]

        if self._request.wait:
            wanted = self._request.step
            await each(self._ranks, lambda peers: peers.wait_for(lambda _, step: wanted is None or step >= wanted))
        if self._request.step is not None:
            return await reserve(self._request.step)
        search = StepSearch()
        while True:
            before = await foremost()
            await trio.sleep(search.pause)
            step = search.aim(before, await foremost())
            try:
                return await reserve(step)
            except NoStateError as error:
                search.missed(error)
            for peers in self._ranks:
                peers.close(done=True)
            self._ranks = [self._host.peers(one) for one in self._requests]

    async def _keep_reporting(self, notify: Notify | None) -> None:
        while notify is not None:
            await notify(*self._sum())
            await trio.sleep(TICK_S)

    def _sum(self) -> tuple[Phase, Progress]:
        """The ranks' fetches as one, in the phase of the one that is furthest from its end."""
        reports = list(self._progress.values())
        parts = [progress for _, progress in reports]
        phase, text = Phase.CONNECTING, Phase.CONNECTING.value
        if reports:
            phase, slowest = max(reports, key=lambda one: (one[0] is not Phase.APPLYING, one[1].eta or 0))
            text = slowest.phase
        elif busy := next(filter(None, map(Peers.busy_with, self._ranks)), None):
            phase, text = Phase.PEER_BUSY, busy
        return phase, Progress(
            phase=text,
            done_bytes=sum(part.done_bytes for part in parts),
            total_bytes=sum(part.total_bytes for part in parts),
            rate=sum(part.rate for part in parts),
            eta=max((part.eta for part in parts if part.eta is not None), default=None),
            peers=tuple(peer for part in parts for peer in part.peers),
        )

    def commit(self) -> Fetched:
        if self._ordinary is not None:
            return self._ordinary.commit()
        assert self._commit is not None
        state = self._commit()
        reports = [fetch.commit().report for fetch in self._fetches]
        sources = tuple(source for peers in self._ranks for source in peers.sources())
        report = Report(
            total_bytes=sum(report.total_bytes for report in reports),
            wire_bytes=sum(source.wire_bytes for source in sources),
            reused_bytes=sum(report.reused_bytes for report in reports),
            seconds=time.monotonic() - self._started,
            sources=sources,
            step=self.step,
            statistics_step=self.step,
        )
        return Fetched(state=state, step=self.step, version=self._version.hex(), report=report)
