"""Trading chunks with the other receivers of a version."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
import trio

from p2psync._errors import ProtocolError, SyncError, UnreachableError, ungrouped
from p2psync._fetch.peers import Peers
from p2psync._fetch.receiving import receive_chunks
from p2psync._fetch.resources import Resources
from p2psync._lanes.remote_peer import RemotePeer, reject
from p2psync._lanes.schedule import Availability, share_of
from p2psync._lanes.worker import Board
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
# Neighbours come and go. This bounds how many addresses one donor can have us dial.
_MAX_INTRODUCTIONS = 8 * NEIGHBOURS


class Swarm:
    def __init__(
        self, resources: Resources, peers: Peers, board: Board, assembly: Assembly, left: Callable[[], None]
    ) -> None:
        """`left` is called when a neighbour stops supplying, be it because nothing is missing."""
        self._resources = resources
        self._peers = peers
        self._board = board
        self._left = left
        self._assembly = assembly
        self._selection = assembly.selection
        self._known: set[bytes | None] = set()
        self._neighbours = self._introductions = 0

    async def run(self, donor: RemotePeer, holder: Availability) -> None:
        """Serve our chunks, and fetch from whom the donor introduces, until cancelled."""
        split, answers = (0, 1), 0

        def hear(holdings: Holdings, _: memoryview, __: Lane) -> None:
            nonlocal split, answers
            answers += 1
            if answers > 1:  # the first answer misses those who began at the same moment
                self._board.crowd = min(max(1, holdings.members), NEIGHBOURS)
            if split != (holdings.rank, holdings.members) and 0 <= holdings.rank < holdings.members:
                split = (holdings.rank, holdings.members)
                holder.share = share_of(self._selection.remote, *split)
            for text in holdings.tickets.split()[:NEIGHBOURS]:
                if ticket := self._newcomer(text):
                    self._neighbours += 1
                    nursery.start_soon(self._trade, ticket)

        with self._serving() as own_ticket, ungrouped():
            async with trio.open_nursery() as nursery:
                while True:
                    with contextlib.suppress(Gone, SyncError):  # the supply from it will find out for itself
                        await self._gossip(donor, own_ticket, _DONOR_GOSSIP_S, hear)
                    await trio.sleep(4 * _DONOR_GOSSIP_S)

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

    async def _trade(self, ticket: Ticket) -> None:
        board, selection = self._board, self._selection
        neighbour = self._peers.introduce(self._resources.network.dialer(ticket))
        holder = Availability(dict(enumerate(selection.remote)), chunks=0)
        supplying = False

        async def supply(lane: Lane) -> None:
            offer = Offer(0, selection.manifest.version, bbr=lane.bbr)
            compression = self._resources.compression
            await receive_chunks(neighbour, holder, board, self._assembly, offer, lane.round_trip, compression)
            nursery.cancel_scope.cancel()

        def hear(_: Holdings, bitmap: memoryview, lane: Lane) -> None:
            nonlocal supplying
            flags = np.unpackbits(
                np.frombuffer(bitmap, np.uint8), count=len(selection.manifest.hashes), bitorder="little"
            )
            chunks = int.from_bytes(np.packbits(flags[selection.remote], bitorder="little").tobytes(), "little")
            with board.changed:
                board.schedule.update_holder(holder, chunks)
                board.changed.notify_all()
            if not supplying:
                supplying = True
                nursery.start_soon(supply, lane)

        try:
            with neighbour.failing(), contextlib.suppress(Gone), ungrouped():
                async with trio.open_nursery() as nursery:
                    await self._gossip(neighbour, "", _NEIGHBOUR_GOSSIP_S, hear)
        finally:
            neighbour.close(done=False)
            self._neighbours -= 1
        if supplying:
            self._left()
        if isinstance(neighbour.failure, UnreachableError) and neighbour.lanes.path is not None:
            self._known.discard(ticket.key)  # it could be reached before, so it may be introduced again

    async def _gossip(
        self, peer: RemotePeer, own_ticket: str, interval: float, hear: Callable[[Holdings, memoryview, Lane], None]
    ) -> None:
        """Ask again and again, on a lane of its own so that the answers do not queue behind chunks."""
        request = Gossip(peer.name, self._selection.manifest.version, own_ticket)
        while True:
            with contextlib.suppress(*LANE_FAULTS):
                async with peer.lanes.borrow(aside=True) as lane:
                    lane.patience = peer.stall_timeout
                    while True:
                        hear(*await lane.run(functools.partial(self._exchange, lane, request)), lane)
                        await trio.sleep(interval)
            await trio.sleep(4 * interval)

    def _exchange(self, lane: Lane, request: Gossip) -> tuple[Holdings, memoryview]:
        lane.send(request)
        if not isinstance(answer := lane.receive(), Holdings):
            reject(answer)
        if answer.size not in (0, -(-len(self._selection.manifest.hashes) // 8)):
            raise ProtocolError("the peer sent a list of chunks that does not fit the manifest.")
        return answer, lane.receive_bytes(answer.size)
