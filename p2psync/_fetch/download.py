"""Getting one version whole: choose it, gather what is here of it, and pull the rest."""

from __future__ import annotations

import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterator

import trio

from p2psync._backoff import Backoff
from p2psync._delivery.patching import PatchAssembly, Pending
from p2psync._delivery.plan import WritePlan
from p2psync._delivery.targets import Targets
from p2psync._errors import LimitExceededError, NoStateError, StalledError, UnreachableError, ungrouped
from p2psync._fetch import swarm
from p2psync._fetch.catch_up import EvictionGuard
from p2psync._fetch.peers import Peers
from p2psync._fetch.receiving import ChunkTransfer, Intake
from p2psync._fetch.remote_peer import Described, RemotePeer
from p2psync._fetch.request import FindBase
from p2psync._fetch.resources import Resources
from p2psync._fetch.schedule import Schedule, Source
from p2psync._fetch.seeding import Seeder
from p2psync._format.manifest import Manifest
from p2psync._report import Phase
from p2psync._staging import Streams
from p2psync._store import history
from p2psync._store.assembly import Assembly
from p2psync._store.selection import Selection
from p2psync._store.served import Gone
from p2psync._store.store import Store
from p2psync._text import format_bytes
from p2psync._threads import Stop, stoppable

# Each peer that supplies a fetch has to take a snapshot, and costs us several lanes.
_MAX_SUPPLIERS = 8
# How soon and how seldom a peer that dropped out is tried again while others carry on.
_COMEBACK_S, _LONGEST_COMEBACK_S = 1.0, 10.0

MakePlan = Callable[[Manifest], WritePlan]


class Download:
    plan: WritePlan

    def __init__(
        self,
        resources: Resources,
        peers: Peers,
        streams: Streams,
        earlier: Download | None = None,
        pending: Pending | None = None,
        base: FindBase | None = None,
    ) -> None:
        """`earlier` is a complete download that stays open meanwhile, and lends its chunks.

        With `pending`, the version is kept as patches to the destination's tensors.
        """
        self._pending, self._find_base = pending, base
        self._resources = resources
        self._peers = peers
        self._streams = streams
        self._earlier = earlier
        self._lenders: list[Store] = []
        self.assembly: Assembly | None = None
        self.phase = Phase.CONNECTING
        self.step = 0
        self._evicted = False
        self._intake: Intake | None = None

    @property
    def complete(self) -> Assembly:
        """The assembly, once `run` has returned."""
        assert self.assembly is not None
        return self.assembly

    @property
    def unverified_bytes(self) -> int:
        """What has arrived of chunks that are under way."""
        return self._intake.unverified if self._intake else 0

    def position(self) -> str:
        if self.assembly is None:
            return "0 B"
        return f"{format_bytes(self.assembly.done_bytes)} of {format_bytes(self.assembly.total_bytes)}"

    async def run(self, make_plan: MakePlan, step: int | None = None, version: bytes | None = None) -> None:
        """If the version is evicted, or its holders fail, it moves to the best one left and keeps what matches."""

        async def describe(peer: RemotePeer) -> tuple[RemotePeer, Described]:
            described = await peer.describe(step, self.position)
            if version not in (None, described.offer.version):
                raise NoStateError(
                    "the peer serves another version than the one that this fetch began with. Fetch again."
                )
            return peer, described

        guard = EvictionGuard()
        while True:
            self.phase, self._evicted = Phase.CONNECTING, False
            leader, described = await self._peers.lead(step, describe, self.position)
            with leader.failing():
                assembly = await self._open(described, make_plan)
                self.phase = Phase.DOWNLOADING
                with self._serving(assembly, described) as ticket:
                    if await self._pull(leader, described, assembly, ticket):
                        break
                self._peers.table.pardon_empty(assembly.done_bytes)
                held = assembly.done_bytes - assembly.fetched_bytes
                if self._evicted and guard.is_futile(held, time.monotonic(), self._resources.stall_timeout):
                    raise StalledError(
                        f"the peer keeps replacing its state before it can be fetched, last at "
                        f"{self.position()}. Raise its keep_versions, or have it publish less often."
                    )
        self._return_loans()
        self._earlier = None
        self._peers.asker.version, self._peers.asker.manifest = described.offer.version, described.data

    async def _open(self, described: Described, make_plan: MakePlan) -> Assembly:
        self.step = described.offer.step
        if self.assembly and self.assembly.selection.manifest.version == described.offer.version:
            return self.assembly
        self.phase = Phase.CHECKING
        return await stoppable(functools.partial(self._assemble, described.manifest, make_plan))

    @contextlib.contextmanager
    def _serving(self, assembly: Assembly, described: Described) -> Iterator[str | None]:
        """Gives the ticket under which other receivers get our chunks, or None if there is to be no trading."""
        resources, asker = self._resources, self._peers.asker
        worth_it = asker.seeder or described.offer.ahead or len(assembly.missing()) >= swarm.MIN_CHUNKS
        if not (resources.reseed and worth_it):
            yield None
            return
        seeder = asker.seeder or Seeder(resources.network, resources.seeds)
        try:
            if (ticket := seeder.ticket) and asker.version:
                assembly.room_for_encoded = history.budget(assembly.selection.size, dense=True)
            seeder.serve(assembly, asker.version)
            yield ticket
        finally:
            seeder.finish(whole=not assembly.missing())
            if seeder is not asker.seeder:
                seeder.close()

    async def _pull(self, leader: RemotePeer, described: Described, assembly: Assembly, ticket: str | None) -> bool:
        """Fetch what is missing from every peer that holds some of it. False if they cannot finish it."""
        if not (missing := assembly.missing()):
            return True
        # Receivers that begin at different places have something to trade. The caller's RNG is not ours to use.
        listens = ticket is not None and self._resources.network.addresses
        start = random.SystemRandom().randrange(len(assembly.selection)) if listens else 0
        crowd = None if listens and not described.offer.alone else 1
        schedule = Schedule(assembly.selection.bounds, missing, start, crowd)
        find = self._find_base and functools.partial(self._find_base, described.manifest, leader.client.key)
        base_at = await stoppable(find) if find else None
        self._intake = intake = Intake(schedule, assembly, base_at)
        # A peer that has not told its step was too slow to, was down, or had yet to publish. It may yet turn up.
        others = [peer for peer in self._peers.named if peer is not leader and peer.standing.step in (self.step, None)]
        others.sort(key=lambda peer: (peer.standing.failure is not None, peer.standing.late))
        schedule.expects_others = bool(others)

        def end_unless_supplied() -> None:
            if not (schedule.missing and self._peers.table.can_finish(schedule.missing)):
                nursery.cancel_scope.cancel()

        def transfer(peer: RemotePeer, described: Described) -> ChunkTransfer:
            source = _availability(assembly.selection, described.manifest)
            self._peers.table.supplies(peer.standing, source.chunks)
            return ChunkTransfer(peer, described.offer.version, intake, source)

        async def supply(peer: RemotePeer, running: ChunkTransfer | None) -> None:
            if described.offer.ahead and trading:
                await trading.donors_turn.wait()
            backoff = Backoff(_COMEBACK_S, _LONGEST_COMEBACK_S)
            while isinstance(peer.standing.failure, UnreachableError | StalledError | NoStateError | None):
                try:
                    with peer.failing():
                        try:
                            if running is None:
                                offered = await peer.describe(self.step, self.position)
                                if self._peers.table.pardon(peer.standing, assembly.done_bytes):
                                    running = transfer(peer, offered)
                            if running is not None:
                                await running.receive(self.position)
                        except (Gone, NoStateError):  # it may have a newer version, or be about to publish this one
                            if not isinstance(peer.standing.failure, NoStateError):
                                self._peers.table.pardon(peer.standing, assembly.done_bytes)
                            if running is not None:
                                self._evicted = True
                                return
                finally:
                    self._peers.table.supplies(peer.standing, 0)
                    end_unless_supplied()
                running = None
                await trio.sleep(backoff.next())

        trading = None
        if ticket is not None:
            trading = swarm.Swarm(self._resources, self._peers, intake, end_unless_supplied)
        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(supply, leader, first := transfer(leader, described))
                for peer in others[: _MAX_SUPPLIERS - 1]:
                    nursery.start_soon(supply, peer, None)
                if trading:
                    nursery.start_soon(trading.run, leader, described.offer, first.source, ticket or "", self.position)
        return not schedule.missing

    def _assemble(self, manifest: Manifest, make_plan: MakePlan, stop: Stop) -> Assembly:
        stager, cache, limit = self._resources.stager, self._resources.cache, self._resources.max_state_size
        plan = make_plan(manifest)
        selection = Selection(manifest, plan.blobs)
        if limit is not None and selection.size > limit:
            raise LimitExceededError(
                f"the peer offers {format_bytes(selection.size)}, and max_state_size is {format_bytes(limit)}. "
                "Raise it, or fetch part of the state with include=."
            )
        self.close(delivered=False)
        # Pinning would make all of the store resident, and patches leave most of it untouched.
        gpu = None if self._pending and self._pending.layout else plan.gpu
        store, self._lenders = cache.open(self._peers.name, selection, gpu, stop)
        if self._pending is None:
            assembly = Assembly(selection, store)
        else:
            assembly = PatchAssembly(selection, store, Targets(selection, plan, stager, self._streams), self._pending)
        self.plan, self.assembly = plan, assembly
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
            self.assembly.finish()
        self._resources.cache.done_reading(self._lenders)

    def close(self, *, delivered: bool) -> None:
        """Unless its bytes were `delivered` or are outdated, the cache keeps them for the next fetch."""
        self._return_loans()
        if self.assembly is not None:
            self._resources.cache.close(self._peers.name, self.assembly.store, delivered=delivered)
            del self.plan  # it may hold the version before
        self.assembly = self._intake = None


def _availability(selection: Selection, offered: Manifest) -> Source:
    """Peers at one step often differ in their bits, so chunks are matched by hash."""
    if offered.version == selection.manifest.version:
        return Source(dict(enumerate(selection.remote)))
    numbers = {chunk_hash: number for number, chunk_hash in enumerate(offered.hashes)}
    return Source({chunk: numbers[h] for chunk, h in enumerate(selection.hashes) if h in numbers})
