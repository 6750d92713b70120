"""Trading chunks with the other receivers of a version."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import trio

from p2psync._backoff import Backoff
from p2psync._channel.worker import reject
from p2psync._errors import SyncError, UnreachableError, ungrouped
from p2psync._fetch.head_start import EVERYTHING, HeadStart, Neighbour
from p2psync._fetch.line import Client
from p2psync._fetch.peers import Peers
from p2psync._fetch.receiving import ChunkTransfer, Intake
from p2psync._fetch.remote_peer import HowFar, RemotePeer
from p2psync._fetch.resources import Resources
from p2psync._fetch.schedule import Source, share_of
from p2psync._net.interfaces import NO_HOST
from p2psync._serve.tracker import NEIGHBOURS
from p2psync._store.served import Gone
from p2psync._wire.messages import GONE, Failure, Gossip, Holdings, Offer
from p2psync._wire.ticket import Ticket, parse_ticket

# With fewer chunks to fetch than this, the fetch is over before anyone has been introduced.
MIN_CHUNKS = 16
DONOR_GOSSIP_S = 0.5
# A neighbour's new chunk lies unused for half the interval on average. It starts short, for the sake of small deltas.
_FIRST_GOSSIP_S, _NEIGHBOUR_GOSSIP_S = 0.02, 0.2
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 30.0
# Neighbours come and go. This bounds how many addresses one donor can have us dial for one version.
_MAX_INTRODUCTIONS = 8 * NEIGHBOURS

Hear = Callable[[Holdings, memoryview], None]


def gossip_interval(elapsed: float) -> float:
    return min(max(_FIRST_GOSSIP_S, elapsed / 4), _NEIGHBOUR_GOSSIP_S)


class Swarm:
    def __init__(
        self,
        resources: Resources,
        peers: Peers,
        intake: Intake,
        supply_changed: Callable[[], None],
    ) -> None:
        """`supply_changed` is called whenever a neighbour tells its chunks, and when it stops supplying."""
        self._resources = resources
        self._peers = peers
        self._intake, self._schedule, assembly = intake, intake.schedule, intake.assembly
        self._supply_changed = supply_changed
        self._selection = assembly.selection
        self._request = Gossip(peers.name, assembly.selection.manifest.version, base=peers.asker.version)
        self._known: set[bytes | None] = set()
        self._neighbours: list[Neighbour] = []
        self._awaited: list[Neighbour] = []
        self._introductions = 0
        self._began = trio.current_time()
        self.donors_turn = trio.Event()
        """Set once the receivers that were ahead of us have had their head start."""

    async def run(self, donor: RemotePeer, offer: Offer, source: Source, ticket: str, position: HowFar) -> None:
        """Fetch from whom the donor introduces, and have it hand our `ticket` to others, until cancelled."""
        split, share, answers = (0, 1), source.share, 0

        def meet(tickets: str) -> None:
            for text in tickets.split()[:NEIGHBOURS]:
                if newcomer := self._newcomer(text):
                    peer = self._peers.introduce(newcomer, self._resources.network.dialer)
                    neighbour = Neighbour(peer.client not in self._peers.waited_for, was_reached=bool(peer.client.path))
                    self._neighbours.append(neighbour)
                    self._schedule.expects_others = True
                    nursery.start_soon(self._trade, newcomer, peer, neighbour, position)

        def hear(holdings: Holdings, _: memoryview) -> None:
            nonlocal split, share, answers
            answers += 1
            if answers > 1:  # the first answer misses those who began at the same moment
                self._schedule.crowd = min(max(1, holdings.members), NEIGHBOURS)
            if split != (holdings.rank, holdings.members) and 0 <= holdings.rank < holdings.members:
                split = (holdings.rank, holdings.members)
                share = share_of(self._selection.remote, *split)
            source.share = share & ~self._seeded()
            meet(holdings.tickets)

        with ungrouped():
            async with trio.open_nursery() as nursery:
                meet(offer.ahead)
                self._awaited = self._neighbours.copy()
                if offer.ahead or (self._peers.asker.following and self._request.base):
                    nursery.start_soon(self._spare_the_donor, donor, source)
                    await self.donors_turn.wait()
                self.donors_turn.set()
                source.share = ~self._seeded()
                if self._request.base:  # most updates are over by then, and cost the donor no further lane
                    await trio.sleep_until(self._began + DONOR_GOSSIP_S)
                # If the donor fails, the transfer from it will find that out for itself.
                request, despite = dataclasses.replace(self._request, ticket=ticket), (Gone, SyncError)
                await self._gossip(donor, request, lambda _: DONOR_GOSSIP_S, hear, despite)

    async def _spare_the_donor(self, donor: RemotePeer, source: Source) -> None:
        schedule, offered, allowed = self._schedule, source.chunks, 0
        head_start = HeadStart(self._began, schedule.missing, donor.client.round_trip)
        while allowed != EVERYTHING:
            allowed = head_start.donors_chunks(trio.current_time(), schedule.missing, self._neighbours)
            self._intake.update(source, offered & allowed)
            if not head_start.waiting:
                self.donors_turn.set()
            await trio.sleep(gossip_interval(trio.current_time() - self._began) / 2)

    def _seeded(self) -> int:
        """The chunks of the neighbours that have finished. They are nobody's share to fetch from the donor."""
        return functools.reduce(int.__or__, (other.chunks for other in self._neighbours if other.final), 0)

    def _newcomer(self, text: str) -> Ticket | None:
        if len(self._neighbours) >= NEIGHBOURS or self._introductions >= _MAX_INTRODUCTIONS:
            return None
        try:
            ticket = parse_ticket(text)
        except SyncError:
            return None
        if ticket.key is None or ticket.is_relay or ticket.key in self._known:
            return None
        self._known.add(ticket.key)
        self._introductions += 1
        return dataclasses.replace(ticket, host=ticket.host or NO_HOST)

    async def _trade(self, ticket: Ticket, peer: RemotePeer, neighbour: Neighbour, position: HowFar) -> None:
        selection, table = self._selection, self._peers.table
        source = Source(dict(enumerate(selection.remote)), chunks=0)
        supplying = False

        async def supply() -> None:
            await ChunkTransfer(peer, selection.manifest.version, self._intake, source).receive(position)
            nursery.cancel_scope.cancel()

        def hear(holdings: Holdings, bitmap: memoryview) -> None:
            nonlocal supplying
            flags = np.unpackbits(
                np.frombuffer(bitmap, np.uint8), count=len(selection.manifest.hashes), bitorder="little"
            )
            chunks = int.from_bytes(np.packbits(flags[selection.remote], bitorder="little").tobytes(), "little")
            neighbour.was_reached, neighbour.chunks, neighbour.final = True, chunks, holdings.final
            self._intake.update(source, chunks)
            table.supplies(peer.standing, chunks)
            self._supply_changed()
            if not supplying:
                supplying = True
                nursery.start_soon(supply)

        try:
            with peer.failing(), contextlib.suppress(Gone), ungrouped():
                async with trio.open_nursery() as nursery:
                    await self._gossip(peer, self._request, gossip_interval, hear, ())
        except SyncError as ours:
            if not ours.transient:  # else we are short of threads or sockets, and do without this neighbour
                raise
        finally:
            table.supplies(peer.standing, 0)
            self._neighbours.remove(neighbour)
            in_vain = neighbour in self._awaited and not peer.client.path and self.donors_turn.is_set()
            if in_vain and neighbour.untried and self._peers.asker.following:
                self._peers.waited_for.add(peer.client)
                self._resources.network.spawn(functools.partial(_try_to_reach, peer.client, self._request))
        self._supply_changed()
        if isinstance(peer.standing.failure, UnreachableError) and peer.client.path is not None:
            self._known.discard(ticket.key)  # it could be reached before, so it may be introduced again

    async def _gossip(
        self,
        peer: RemotePeer,
        request: Gossip,
        interval: Callable[[float], float],
        hear: Hear,
        despite: tuple[type[Exception], ...],
    ) -> None:
        backoff, size = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S), -(-len(self._selection.manifest.hashes) // 8)
        while True:
            with contextlib.suppress(*despite):
                while True:
                    answer, bitmap = await peer.client.gossip(request, size)
                    if isinstance(answer, Failure) and answer.code == GONE and not self.donors_turn.is_set():
                        answer = Holdings()  # it has asked for this version, and is still looking at what it has of it
                    if not isinstance(answer, Holdings):
                        reject(answer)
                    hear(answer, bitmap or memoryview(bytes(size)))
                    backoff.reset()
                    if not peer.standing.named:
                        request = dataclasses.replace(request, serial=answer.serial, wait=round(2000 * DONOR_GOSSIP_S))
                    await trio.sleep(interval(trio.current_time() - self._began))
            await trio.sleep(backoff.next())


async def _try_to_reach(client: Client, request: Gossip) -> None:
    """An update can be over before a dial through NAT is. This finds out whether to wait for the peer next time."""
    with contextlib.suppress(SyncError), trio.move_on_after(_LONGEST_PAUSE_S):
        await client.gossip(dataclasses.replace(request, version=b""), 0)
