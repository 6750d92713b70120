"""Getting one version whole: choose it, gather what is here of it, and pull the rest."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

from p2psync._delivery.delivery import Plan
from p2psync._errors import LimitExceededError, NoStateError, StalledError
from p2psync._fetch.peers import Peers
from p2psync._fetch.pull import Pull
from p2psync._fetch.resources import Resources
from p2psync._format.manifest import Manifest
from p2psync._lanes.remote_peer import RemotePeer
from p2psync._staging import Streams
from p2psync._store.assembly import Assembly
from p2psync._store.selection import Selection
from p2psync._store.served import Gone
from p2psync._store.store import Store
from p2psync._text import format_bytes
from p2psync._threads import Stop, stoppable

# After losing this many versions in a row without getting any closer, a fetch never will.
_FUTILE_EVICTIONS = 8


class Download:
    plan: Plan

    def __init__(
        self,
        resources: Resources,
        peers: Peers,
        make_plan: Callable[[Manifest], Plan],
        streams: Streams,
        earlier: Download | None = None,
    ) -> None:
        """`earlier` is a complete download that stays open meanwhile, and lends its chunks."""
        self._resources = resources
        self._peers = peers
        self._make_plan = make_plan
        self._streams = streams
        self._earlier = earlier
        self._lenders: list[Store] = []
        self.assembly: Assembly | None = None
        self.phase = "connecting"
        self.step = 0

    @property
    def complete(self) -> Assembly:
        """The assembly, once `run` has returned."""
        assert self.assembly is not None
        return self.assembly

    def position(self) -> str:
        if self.assembly is None:
            return "0 B"
        return f"{format_bytes(self.assembly.done_bytes)} of {format_bytes(self.assembly.total_bytes)}"

    async def run(self, step: int | None, version: bytes | None = None) -> None:
        """If the version is evicted, or its holders fail, it moves to the best one left and keeps what matches."""
        self._peers.position = self.position
        chase = EvictionGuard()
        while True:
            self.phase = "connecting"
            leader = await self._peers.choose(step)
            with leader.failing():
                try:
                    async with leader.lanes.dialling_ahead():
                        assembly = await self._pin(leader, step, version)
                        self.phase = "downloading"
                        if await Pull(self._resources, self._peers, leader, assembly, self.step).run():
                            break
                except Gone:
                    held = self.assembly.done_bytes - self.assembly.fetched_bytes if self.assembly else 0
                    if chase.is_futile(held, time.monotonic(), self._resources.stall_timeout):
                        raise StalledError(
                            f"the peer keeps replacing its state before it can be fetched, last at "
                            f"{self.position()}. Raise its keep_versions, or have it publish less often."
                        ) from None
        self._return_loans()
        self._earlier = None

    async def _pin(self, leader: RemotePeer, step: int | None, version: bytes | None) -> Assembly:
        described = await leader.describe(step)
        if version not in (None, described.offer.version):
            raise NoStateError("the peer serves another version than the one that this fetch began with. Fetch again.")
        self.step = described.offer.step
        if self.assembly and self.assembly.selection.manifest.version == described.offer.version:
            return self.assembly
        self.phase = "checking what is already here"
        return await stoppable(functools.partial(self._assemble, described.manifest))

    def _assemble(self, manifest: Manifest, stop: Stop) -> Assembly:
        stager, cache, limit = self._resources.stager, self._resources.cache, self._resources.max_state_size
        plan = self._make_plan(manifest)
        selection = Selection(manifest, plan.blobs)
        if limit is not None and selection.size > limit:
            raise LimitExceededError(
                f"the peer offers {format_bytes(selection.size)}, and max_state_size is {format_bytes(limit)}. "
                "Raise it, or fetch part of the state with include=."
            )
        self.close(delivered=False)
        store, self._lenders = cache.open(self._peers.name, selection, plan.gpu, stop)
        self.plan, self.assembly = plan, (assembly := Assembly(selection, store))
        try:
            for holder in (store, *self._lenders):
                assembly.adopt(holder, stop)
            spent = [lender for lender in self._lenders if lender.bounds != selection.bounds]
            self._lenders = [lender for lender in self._lenders if lender not in spent]
            cache.done_reading(spent)
            if self._earlier is not None:
                assembly.adopt_earlier(self._earlier.complete, stop)
            else:
                assembly.adopt_tensors(plan.own, stager, self._streams, stop)
        except BaseException:
            self.close(delivered=False)
            raise
        return assembly

    def _return_loans(self) -> None:
        if self.assembly is not None:
            self.assembly.bases.clear()
        self._resources.cache.done_reading(self._lenders)

    def close(self, *, delivered: bool) -> None:
        """Unless its bytes were `delivered` or are outdated, the cache keeps them for the next fetch."""
        self._return_loans()
        if self.assembly is not None:
            self._resources.cache.close(self._peers.name, self.assembly.store, delivered=delivered)
        self.assembly = None


class EvictionGuard:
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
