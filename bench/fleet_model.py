"""One update for a thousand followers, simulated. The tracker, the head start and the schedule are the real ones.

Every peer has an uplink that sends one thing after another, and a downlink and a processor without limits.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import random
from collections.abc import Callable, Iterator

from bench.results import Result, Settings
from p2psync._channel.health import TICK_S
from p2psync._fetch.head_start import EVERYTHING, HeadStart, Neighbour
from p2psync._fetch.schedule import Schedule, Source, share_of
from p2psync._fetch.swarm import DONOR_GOSSIP_S, gossip_interval
from p2psync._format.manifest import CHUNK_BYTES, HASH_BYTES
from p2psync._serve.tracker import NEIGHBOURS, Tracker

FOLLOWERS = 1000
CHUNKS = 128
ALL = (1 << CHUNKS) - 1
# One AdamW step changes 1.2% of bf16 weights, at about a byte each.
DELTA_BYTES = int(0.012 * CHUNK_BYTES / 2)
UPLINK = 20e6 / 8
ROUND_TRIP_S = 0.05
DIAL_ROUND_TRIPS = 4
MESSAGE_BYTES, TICKET_BYTES, HANDSHAKE_BYTES = 150, 180, 400
KEY, BASE, VERSION = b"key", b"base", b"version"

Action = Callable[[], object]


class World:
    def __init__(self, followers: int) -> None:
        self.now = 0.0
        self.random = random.Random(0)
        self.tracker = Tracker()
        self.donor = Peer(self)
        self.followers = {f"f{number}": Follower(self, f"f{number}") for number in range(followers)}
        self._events: list[tuple[float, int, Action]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Action) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def run(self) -> float:
        """The seconds from the publication until the last follower has the version."""
        for follower in self.followers.values():
            self.donor.send(MESSAGE_BYTES, follower.describe)
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()
        return max(follower.finished_at for follower in self.followers.values())


class Peer:
    def __init__(self, world: World) -> None:
        self.world = world
        self.sent = 0
        self._free_at = 0.0

    def send(self, size: int, arrived: Action) -> None:
        self.sent += size
        self._free_at = max(self._free_at, self.world.now) + size / UPLINK
        self.world.after(self._free_at - self.world.now + ROUND_TRIP_S / 2, arrived)


class Follower(Peer):
    def __init__(self, world: World, ticket: str) -> None:
        super().__init__(world)
        self._ticket = ticket
        bounds = range(0, (CHUNKS + 1) * CHUNK_BYTES, CHUNK_BYTES)
        self._schedule = Schedule(bounds, range(CHUNKS), world.random.randrange(CHUNKS))
        self._donor = Source({chunk: chunk for chunk in range(CHUNKS)})
        self._peers: dict[Source, Peer] = {}
        self._neighbours: dict[str, Neighbour] = {}
        self._began = 0.0
        self.finished_at = float("inf")

    @property
    def chunks(self) -> int:
        return ALL & ~self._schedule.missing

    def _after(self, seconds: float, action: Action) -> None:
        self.world.after(seconds, lambda: self._schedule.missing and action())

    def describe(self) -> None:
        def offer() -> None:
            ahead = world.tracker.ahead(KEY, VERSION, self._ticket.encode(), self._ticket, world.now, base=BASE).split()
            world.donor.send(MESSAGE_BYTES + CHUNKS * HASH_BYTES + TICKET_BYTES * len(ahead), lambda: begin(ahead))

        def begin(ahead: list[str]) -> None:
            self._began = world.now
            self._meet(ahead)
            self._hold_back(HeadStart(world.now, self._schedule.missing, ROUND_TRIP_S))

        world = self.world
        world.after(ROUND_TRIP_S / 2, offer)

    def _hold_back(self, head_start: HeadStart) -> None:
        now, was_waiting = self.world.now, head_start.waiting
        allowed = head_start.donors_chunks(now, self._schedule.missing, list(self._neighbours.values()))
        self._schedule.update_source(self._donor, ALL & allowed)
        if allowed != EVERYTHING:
            self._after(gossip_interval(now - self._began) / 2, lambda: self._hold_back(head_start))
        if was_waiting and not head_start.waiting:
            self._donor.share = ~self._seeded()
            self._open(self._donor, self.world.donor)
            self._tick()
            wait = max(0, self._began + DONOR_GOSSIP_S - now) + (DIAL_ROUND_TRIPS - 1) * ROUND_TRIP_S
            self._after(wait, lambda: self.world.donor.send(HANDSHAKE_BYTES, self._ask_the_donor))

    def _tick(self) -> None:
        self._ask()
        self._after(TICK_S, self._tick)

    def _seeded(self) -> int:
        return ALL if any(other.final for other in self._neighbours.values()) else 0

    def _ask_the_donor(self) -> None:
        def hear() -> None:
            self._schedule.crowd = min(max(1, holdings.members), NEIGHBOURS)
            self._donor.share = share_of(range(CHUNKS), holdings.rank, holdings.members) & ~self._seeded()
            self._meet(tickets)
            self._after(DONOR_GOSSIP_S + ROUND_TRIP_S / 2, self._ask_the_donor)

        world = self.world
        holdings = world.tracker.gossip(KEY, VERSION, self._ticket.encode(), self._ticket, world.now, base=BASE)
        tickets = holdings.tickets.split()
        world.donor.send(MESSAGE_BYTES + TICKET_BYTES * len(tickets), hear)

    def _meet(self, tickets: list[str]) -> None:
        for ticket in tickets:
            if ticket not in self._neighbours and len(self._neighbours) < NEIGHBOURS:
                self._neighbours[ticket] = Neighbour(untried=False, was_reached=True)
                self._schedule.expects_others = True
                source = Source(self._donor.remote, chunks=0)
                self._open(source, self.world.followers[ticket])
                self._after((DIAL_ROUND_TRIPS + 0.5) * ROUND_TRIP_S, lambda t=ticket, s=source: self._gossip(t, s))

    def _gossip(self, ticket: str, source: Source) -> None:
        def hear() -> None:
            neighbour.chunks, neighbour.final = chunks, chunks == ALL
            self._schedule.update_source(source, chunks)
            self._ask()
            interval = gossip_interval(self.world.now - self._began)
            self._after(interval + ROUND_TRIP_S / 2, lambda: self._gossip(ticket, source))

        other, neighbour = self.world.followers[ticket], self._neighbours[ticket]
        chunks = other.chunks
        other.send(MESSAGE_BYTES, hear)

    def _open(self, source: Source, peer: Peer) -> None:
        self._schedule.add_source(source)
        self._peers[source], source.round_trip = peer, ROUND_TRIP_S

    def _ask(self, *sources: Source) -> None:
        for source in sources or self._peers:
            for run in self._schedule.top_up(source, self.world.now):
                self.world.after(ROUND_TRIP_S / 2, functools.partial(self._serve, source, run))

    def _serve(self, source: Source, run: range) -> None:
        for chunk in run:
            self._peers[source].send(MESSAGE_BYTES + DELTA_BYTES, functools.partial(self._receive, source, chunk))

    def _receive(self, source: Source, chunk: int) -> None:
        world, schedule, chunks = self.world, self._schedule, range(chunk, chunk + 1)
        if schedule.missing >> chunk & 1:
            schedule.store(chunks)
            source.note_arrival(CHUNK_BYTES, world.now)
        schedule.settle(source, chunks)
        if schedule.missing:
            self._ask(source)
        elif self.finished_at > world.now:
            self.finished_at = world.now
            world.tracker.finish(KEY, VERSION, self._ticket.encode(), world.now)


def thousand_followers(_: Settings) -> Iterator[Result]:
    many, one = World(FOLLOWERS), World(1)
    yield Result(f"the last of {FOLLOWERS:,}", many.run(), "one follower", one.run(), "s")
    yield Result("the donor sent", many.donor.sent / 1e3, "to one follower", one.donor.sent / 1e3, "kB")
