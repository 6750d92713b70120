"""Trading chunks with the other receivers of a version."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
import trio

from p2psync._backoff import Backoff
from p2psync._errors import ProtocolError, SyncError, UnreachableError, ungrouped
from p2psync._fetch.peers import Peers
from p2psync._fetch.receiving import ChunkTransfer
from p2psync._fetch.remote_peer import Position, RemotePeer
from p2psync._fetch.resources import Resources
from p2psync._lanes.schedule import Availability, Schedule, share_of
from p2psync._lanes.worker import reject
from p2psync._net.interfaces import NO_HOST, host_id
from p2psync._net.lane import LANE_FAULTS, Lane
from p2psync._serve.tracker import MAX_TICKET, NEIGHBOURS
from p2psync._store.assembly import Assembly
from p2psync._store.served import Gone, Seed
from p2psync._wire.messages import Gossip, Holdings, Offer
from p2psync._wire.ticket import Ticket, format_ticket, parse_ticket

# With fewer chunks to fetch than this, the fetch is over before anyone has been introduced.
MIN_CHUNKS = 16
_DONOR_GOSSIP_S = 0.5
# A neighbour's new chunk lies unused for half this long on average.
_NEIGHBOUR_GOSSIP_S = 0.2
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 30.0
# Neighbours come and go. This bounds how many addresses one donor can have us dial.
_MAX_INTRODUCTIONS = 8 * NEIGHBOURS


class Swarm:
    def __init__(
        self,
        resources: Resources,
        peers: Peers,
        schedule: Schedule,
        assembly: Assembly,
        supply_changed: Callable[[], None],
    ) -> None:
        """`supply_changed` is called whenever a neighbour tells its chunks, and when it stops supplying."""
        self._resources = resources
        self._peers = peers
        self._schedule = schedule
        self._supply_changed = supply_changed
        self._assembly = assembly
        self._selection = assembly.selection
        self._known: set[bytes | None] = set()
        self._neighbours = self._introductions = 0

    async def run(self, donor: RemotePeer, source: Availability, position: Position) -> None:
        """Serve our chunks, and fetch from whom the donor introduces, until cancelled."""
        split, answers = (0, 1), 0

        def hear(holdings: Holdings, _: memoryview, __: Lane) -> None:
            nonlocal split, answers
            answers += 1
            if answers > 1:  # the first answer misses those who began at the same moment
                self._schedule.crowd = min(max(1, holdings.members), NEIGHBOURS)
            if split != (holdings.rank, holdings.members) and 0 <= holdings.rank < holdings.members:
                split = (holdings.rank, holdings.members)
                source.share = share_of(self._selection.remote, *split)
            for text in holdings.tickets.split()[:NEIGHBOURS]:
                if ticket := self._newcomer(text):
                    self._neighbours += 1
                    nursery.start_soon(self._trade, ticket, position)

        with self._serving() as own_ticket, ungrouped():
            async with trio.open_nursery() as nursery:
                # If the donor fails, the transfer from it will find that out for itself.
                await self._gossip(donor, own_ticket, _DONOR_GOSSIP_S, hear, despite=(*LANE_FAULTS, Gone, SyncError))

    @contextlib.contextmanager
    def _serving(self) -> Iterator[str]:
        """Gives a ticket that opens this version's verified chunks and nothing else, until the block ends."""
        network, seeds = self._resources.network, self._resources.seeds
        grant = network.keyring.grant("")  # nothing can be published under that name
        seeds[grant] = seed = Seed(self._assembly)
        try:
            ticket = network.ticket(grant)
            text = format_ticket(dataclasses.replace(ticket, host=host_id()))
            yield text if (ticket.addresses or ticket.relays) and len(text) <= MAX_TICKET else ""
        finally:
            network.keyring.revoke(grant)
            del seeds[grant]
            seed.retire()  # its bytes are about to become the caller's

    def _newcomer(self, text: str) -> Ticket | None:
        if self._neighbours >= NEIGHBOURS or self._introductions >= _MAX_INTRODUCTIONS:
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

    async def _trade(self, ticket: Ticket, position: Position) -> None:
        schedule, selection, table = self._schedule, self._selection, self._peers.table
        neighbour = self._peers.introduce(self._resources.network.dialer(ticket))
        source = Availability(dict(enumerate(selection.remote)), chunks=0)
        supplying = False

        async def supply(lane: Lane) -> None:
            offer, compression = Offer(0, selection.manifest.version, bbr=lane.bbr), self._resources.compression
            await ChunkTransfer(neighbour, offer, schedule, source, self._assembly, compression).receive(position)
            nursery.cancel_scope.cancel()

        def hear(_: Holdings, bitmap: memoryview, lane: Lane) -> None:
            nonlocal supplying
            flags = np.unpackbits(
                np.frombuffer(bitmap, np.uint8), count=len(selection.manifest.hashes), bitorder="little"
            )
            chunks = int.from_bytes(np.packbits(flags[selection.remote], bitorder="little").tobytes(), "little")
            with schedule.changed:
                schedule.update_source(source, chunks)
                schedule.changed.notify_all()
            table.supplies(neighbour.standing, chunks)
            self._supply_changed()
            if not supplying:
                supplying = True
                nursery.start_soon(supply, lane)

        try:
            with neighbour.failing(), contextlib.suppress(Gone), ungrouped():
                async with trio.open_nursery() as nursery:
                    await self._gossip(neighbour, "", _NEIGHBOUR_GOSSIP_S, hear, despite=LANE_FAULTS)
        except SyncError as ours:
            if not ours.transient:  # else we are short of threads or sockets, and do without this neighbour
                raise
        finally:
            neighbour.pool.close()
            table.supplies(neighbour.standing, 0)
            self._neighbours -= 1
        self._supply_changed()
        if isinstance(neighbour.standing.failure, UnreachableError) and neighbour.pool.path is not None:
            self._known.discard(ticket.key)  # it could be reached before, so it may be introduced again

    async def _gossip(
        self,
        peer: RemotePeer,
        own_ticket: str,
        interval: float,
        hear: Callable[[Holdings, memoryview, Lane], None],
        despite: tuple[type[Exception], ...],
    ) -> None:
        """Ask again and again, on a lane of its own so that the answers do not queue behind chunks."""
        request = Gossip(peer.name, self._selection.manifest.version, own_ticket)
        backoff = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        while True:
            with contextlib.suppress(*despite):
                async with peer.pool.borrow(aside=True) as lane:
                    lane.patience = self._resources.stall_timeout
                    while True:
                        hear(*await lane.run(functools.partial(self._exchange, lane, request)), lane)
                        backoff.reset()
                        await trio.sleep(interval)
            await trio.sleep(backoff.next())

    def _exchange(self, lane: Lane, request: Gossip) -> tuple[Holdings, memoryview]:
        lane.send(request)
        if not isinstance(answer := lane.receive(), Holdings):
            reject(answer)
        if answer.size not in (0, -(-len(self._selection.manifest.hashes) // 8)):
            raise ProtocolError("the peer sent a list of chunks that does not fit the manifest.")
        return answer, lane.receive_bytes(answer.size)
