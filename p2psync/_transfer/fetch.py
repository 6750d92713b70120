"""One fetch: choose a version, collect what is missing of it, and hand it over."""

from __future__ import annotations

import functools
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import trio

from p2psync._errors import (
    LimitExceededError,
    NoStateError,
    StalledError,
    SyncError,
    UnreachableError,
    combine,
    ungrouped,
)
from p2psync._net.dialer import Dialer
from p2psync._report import Fetched, Progress, Report, Source
from p2psync._staging import Stager, Streams
from p2psync._state.assembly import Assembly
from p2psync._state.delivery import Destination, Plan, Received
from p2psync._state.manifest import Manifest
from p2psync._state.selection import Selection
from p2psync._state.snapshot import Gone
from p2psync._state.store import Cache
from p2psync._text import format_bytes, printable
from p2psync._threads import Stop, stoppable
from p2psync._transfer.donor import TICK_S, Donor
from p2psync._transfer.meter import Meter
from p2psync._transfer.supply import Board, Supply

# Once one peer has told its step, the others get this long, so that a dead address costs no timeout.
_STRAGGLER_S = 2.0
# Each peer that supplies a fetch has to take a snapshot, and costs us several lanes.
_MAX_SUPPLIERS = 8
# How often a peer that dropped out is tried again while others carry on.
_COMEBACK_S = 2.0
# After losing this many versions in a row without getting any closer, a fetch never will.
_FUTILE_EVICTIONS = 8

Notify = Callable[[Progress], Awaitable[None]]


@dataclass(frozen=True)
class Resources:
    """What a node lends to its fetches."""

    stager: Stager
    cache: Cache
    stall_timeout: float
    max_state_size: int | None


class Fetch:
    """Use it as a context manager: leaving it gives what it holds to the cache."""

    def __init__(
        self,
        resources: Resources,
        dialers: Sequence[Dialer],
        name: str,
        step: int | None,
        destination: Destination,
        streams: Streams,
    ) -> None:
        self._resources = resources
        self._donors = [Donor(dialer, name, resources.stall_timeout, self._position) for dialer in dialers]
        self._name = name
        self._wanted_step = step
        self._destination = destination
        self._streams = streams
        self._started = time.monotonic()
        self._phase = "connecting"
        self._assembly: Assembly | None = None
        self._plan: Plan | None = None
        self._commit: Callable[[], Any] | None = None
        self._delivered = False
        self.step = 0
        """The step of the version that is being fetched."""

    def __enter__(self) -> Fetch:
        return self

    def __exit__(self, *_: object) -> None:
        self._shelve()
        self._commit = None  # a traceback may keep this object, and must not keep the state's memory

    async def download(self, timeout: float | None, notify: Notify | None) -> None:
        """Do everything but change the caller's tensors. Cancellation keeps the chunks that have arrived."""
        finished, resumable = trio.Event(), True
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    if notify is not None:
                        nursery.start_soon(self._report, notify, finished)
                    with trio.move_on_after(float("inf") if timeout is None else timeout) as deadline:
                        await self._download()
                    if deadline.cancelled_caught:
                        peers = ", ".join(donor.label for donor in self._donors)
                        raise StalledError(
                            f"the timeout of {timeout:g} s ran out while {self._activity()}, at {self._position()} "
                            f"from peer {peers}."
                        )
                    resumable = False
                    finished.set()
        except StalledError as error:
            raise StalledError(f"{error} What has arrived is kept: fetch again to resume.") from None
        except SyncError:
            resumable = False
            raise
        finally:
            for donor in self._donors:
                donor.close(done=not resumable)

    def commit(self) -> Fetched:
        """Deliver the downloaded version. Blocks for the copy, and must not be interrupted."""
        assert self._commit is not None and self._assembly is not None
        state, assembly = self._commit(), self._assembly
        self._delivered = True
        sources = tuple(
            Source(peer=donor.label, wire_bytes=donor.wire_bytes, path=donor.path)
            for donor in self._donors
            if donor.path is not None
        )
        report = Report(
            total_bytes=assembly.total_bytes,
            wire_bytes=sum(source.wire_bytes for source in sources),
            reused_bytes=assembly.total_bytes - assembly.fetched_bytes,
            seconds=time.monotonic() - self._started,
            sources=sources,
        )
        return Fetched(state=state, step=self.step, version=assembly.selection.manifest.version.hex(), report=report)

    async def _download(self) -> None:
        chase = _Chase()
        while True:
            leader = await self._choose()
            with leader.failing():
                try:
                    plan, assembly = await self._pin(leader)
                    if await self._pull(leader, assembly):
                        break
                except Gone:
                    held = self._assembly.done_bytes - self._assembly.fetched_bytes if self._assembly else 0
                    if chase.is_futile(held, time.monotonic(), self._resources.stall_timeout):
                        raise StalledError(
                            f"the peer keeps replacing its state before it can be fetched, last at "
                            f"{self._position()}. Raise its keep_versions, or have it publish less often."
                        ) from None
        self._phase = "applying"
        received = Received(assembly.selection, assembly.store.contents(), self._resources.stager, self._streams)
        self._commit = await trio.to_thread.run_sync(plan.prepare, received)

    async def _choose(self) -> Donor:
        """The peer with the highest step, and the first of those."""
        self._phase = "connecting"
        candidates = [donor for donor in self._donors if donor.failure is None]
        if len(candidates) == 1:
            return candidates[0]
        steps: dict[Donor, int] = {}

        async def peek(donor: Donor) -> None:
            with donor.failing():
                steps[donor] = await donor.peek(self._wanted_step)
                scope = nursery.cancel_scope
                scope.deadline = min(scope.deadline, trio.current_time() + _STRAGGLER_S)

        async with trio.open_nursery() as nursery:
            for donor in candidates:
                nursery.start_soon(peek, donor)
        if not steps:
            raise combine([d.failure for d in self._donors if d.failure], "no peer could serve the state")
        return max((donor for donor in candidates if donor in steps), key=steps.__getitem__)

    async def _pin(self, leader: Donor) -> tuple[Plan, Assembly]:
        """Settle on the leader's version, and gather what is here of it already."""
        described = await leader.describe(self._wanted_step)
        self.step = described.offer.step
        if self._plan and self._assembly and self._assembly.selection.manifest.version == described.offer.version:
            return self._plan, self._assembly
        self._phase = "checking what is already here"
        return await stoppable(functools.partial(self._assemble, described.manifest))

    def _assemble(self, manifest: Manifest, stop: Stop) -> tuple[Plan, Assembly]:
        stager, cache, limit = self._resources.stager, self._resources.cache, self._resources.max_state_size
        plan = self._destination.plan(manifest.skeleton)
        selection = Selection(manifest, plan.blobs)
        if limit is not None and selection.size > limit:
            raise LimitExceededError(
                f"the peer offers {format_bytes(selection.size)}, and max_state_size is {format_bytes(limit)}. "
                "Raise it, or fetch part of the state with include=."
            )
        self._shelve()
        store, others = cache.open(self._name, selection, plan.gpu, stop)
        try:
            self._assembly = assembly = Assembly(selection, store)
            for holder in (store, *others):
                assembly.adopt(holder, stop)
        finally:
            cache.done_reading(others)
        assembly.adopt_tensors(plan.own, stager, self._streams, stop)
        self._plan = plan
        return plan, assembly

    def _shelve(self) -> None:
        if self._assembly is not None:
            self._resources.cache.close(self._name, self._assembly.store, delivered=self._delivered)
        self._plan = self._assembly = None

    async def _pull(self, leader: Donor, assembly: Assembly) -> bool:
        """Fetch what is missing from every peer at the leader's step. False if they cannot finish it."""
        self._phase = "downloading"
        board = Board(assembly)
        evicted = False

        async def supply(donor: Donor) -> None:
            nonlocal evicted
            described = leader.described if donor is leader else None
            while True:
                with donor.failing():
                    try:
                        described = described or await donor.describe(self.step)
                        donor.failure = None
                        await Supply(donor, described, board, lambda: self._has_stand_in(donor)).run()
                    except (Gone, NoStateError):  # it has moved on, which is no failure
                        evicted |= described is not None
                if described is not None and not (board.schedule.missing and board.schedule.coverable):
                    nursery.cancel_scope.cancel()
                if not isinstance(donor.failure, UnreachableError | StalledError):
                    return
                described = None
                await trio.sleep(_COMEBACK_S)

        if board.schedule.missing:
            others = [d for d in self._donors if d is not leader and d.step == self.step and not d.failure]
            async with trio.open_nursery() as nursery:
                for donor in (leader, *others)[:_MAX_SUPPLIERS]:
                    nursery.start_soon(supply, donor)
        if evicted and board.schedule.missing:
            raise Gone
        return not board.schedule.missing

    def _has_stand_in(self, donor: Donor) -> bool:
        return any(other is not donor and other.failure is None for other in self._donors)

    def _activity(self) -> str:
        if self._phase != "downloading":
            for donor in self._donors:
                if (working := donor.working) is not None:
                    return f"waiting for peer {donor.label}, which is {printable(working.phase, 80)}"
        return self._phase

    def _position(self) -> str:
        if self._assembly is None:
            return "0 B"
        return f"{format_bytes(self._assembly.done_bytes)} of {format_bytes(self._assembly.total_bytes)}"

    async def _report(self, notify: Notify, finished: trio.Event) -> None:
        meter, last = Meter(), False
        while not last:
            last, assembly = finished.is_set(), self._assembly
            done, total = (assembly.done_bytes, assembly.total_bytes) if assembly else (0, 0)
            rate = meter.rate(time.monotonic(), sum(donor.wire_bytes for donor in self._donors))
            await notify(
                Progress(
                    phase=self._activity(),
                    done_bytes=done,
                    total_bytes=total,
                    rate=rate,
                    eta=(total - done) / rate if rate and self._phase in ("downloading", "applying") else None,
                    peers=tuple(donor.label for donor in self._donors if donor.open_lanes),
                )
            )
            with trio.move_on_after(TICK_S):
                await finished.wait()


class _Chase:
    """Tells a fetch that is gaining on a donor's ever newer versions from one that never will."""

    def __init__(self) -> None:
        self._best = -1
        self._since = 0.0
        self._losses = 0

    def is_futile(self, held: int, now: float, patience: float) -> bool:
        """A version was lost, of which this much had been kept from those before."""
        if held > self._best:
            self._best, self._since, self._losses = held, now, 0
        self._losses += 1
        return self._losses >= _FUTILE_EVICTIONS and now - self._since >= patience
