"""Fetching what an assembly lacks, from every peer that holds some of it."""

from __future__ import annotations

import random

import trio

from p2psync._errors import NoStateError, StalledError, UnreachableError, ungrouped
from p2psync._fetch import swarm
from p2psync._fetch.peers import Peers
from p2psync._fetch.receiving import receive_chunks
from p2psync._fetch.resources import Resources
from p2psync._lanes.remote_peer import Described, RemotePeer
from p2psync._lanes.schedule import Availability, Schedule
from p2psync._lanes.worker import Board
from p2psync._store.assembly import Assembly
from p2psync._store.served import Gone

# Each peer that supplies a fetch has to take a snapshot, and costs us several lanes.
_MAX_SUPPLIERS = 8
# How often a peer that dropped out is tried again while others carry on.
_COMEBACK_S = 2.0


class Pull:
    def __init__(self, resources: Resources, peers: Peers, leader: RemotePeer, assembly: Assembly, step: int) -> None:
        """The leader is the peer whose manifest it is."""
        self._resources = resources
        self._peers = peers
        self._leader = leader
        self._step = step
        self._assembly = assembly
        self._selection = assembly.selection
        self._trades = resources.reseed and len(assembly.missing()) >= swarm.MIN_CHUNKS
        # Receivers that begin at different places have something to trade. The caller's RNG is not ours to use.
        listens = self._trades and resources.network.addresses
        start = random.SystemRandom().randrange(len(self._selection)) if listens else 0
        assert leader.described is not None
        crowd = None if listens and not leader.described.offer.alone else 1
        self._board = Board(Schedule(self._selection.bounds, assembly.missing(), start), crowd)
        self._scope = trio.CancelScope()
        self._evicted = False

    async def run(self) -> bool:
        """False if the peers cannot finish it. Raises `Gone` if that is because one has dropped the version."""
        leader, schedule = self._leader, self._board.schedule
        if schedule.missing:
            assert leader.described is not None
            # A peer that has not told its step was too slow to, or was down. It may yet turn up.
            others = [d for d in self._peers.named if d is not leader and d.step in (self._step, None)]
            others.sort(key=lambda donor: donor.step is None or donor.failure is not None)
            holder = self._holder(leader.described)
            with self._scope, ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._supply, leader, leader.described, holder)
                    for donor in others[: _MAX_SUPPLIERS - 1]:
                        nursery.start_soon(self._supply, donor, None, None)
                    if self._trades:
                        trading = swarm.Swarm(
                            self._resources, self._peers, self._board, self._assembly, self._supplier_left
                        )
                        nursery.start_soon(trading.run, leader, holder)
        if self._evicted and schedule.missing:
            raise Gone
        return not schedule.missing

    def _holder(self, described: Described) -> Availability:
        """Peers at one step often differ in their bits, so chunks are matched by hash."""
        selection = self._selection
        if described.manifest.version == selection.manifest.version:
            return Availability(dict(enumerate(selection.remote)))
        numbers = {chunk_hash: number for number, chunk_hash in enumerate(described.manifest.hashes)}
        return Availability({chunk: numbers[h] for chunk, h in enumerate(selection.hashes) if h in numbers})

    async def _supply(self, donor: RemotePeer, described: Described | None, holder: Availability | None) -> None:
        while donor.failure is None or isinstance(donor.failure, UnreachableError | StalledError):
            moved_on = False
            with donor.failing():
                try:
                    described = described or await donor.describe(self._step)
                    donor.failure = None
                    await receive_chunks(
                        donor,
                        holder or self._holder(described),
                        self._board,
                        self._assembly,
                        described.offer,
                        described.round_trip,
                        self._resources.compression,
                    )
                except (Gone, NoStateError):  # that is no failure: it may have a newer version
                    moved_on, donor.failure = True, None
                    self._evicted |= described is not None
            if described is not None:
                self._supplier_left()
            if moved_on:
                return
            described = holder = None
            await trio.sleep(_COMEBACK_S)

    def _supplier_left(self) -> None:
        schedule = self._board.schedule
        if not (schedule.missing and schedule.coverable):
            self._scope.cancel()
