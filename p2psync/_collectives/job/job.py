"""This machine's part in a job: joining the others, and passing their messages to whom they concern."""

from __future__ import annotations

import contextlib
import functools
import socket
from collections.abc import Awaitable, Callable

import trio

from p2psync._channel import FULL, Slot, turn_away
from p2psync._channel.health import TICK_S
from p2psync._collectives.job import forwarding, invitations, pulse
from p2psync._collectives.job import roster as rosters
from p2psync._collectives.job.ending import Ending, Members
from p2psync._collectives.job.messages import (
    FORWARDING,
    MAX_MACHINES,
    MAX_RANKS,
    PULSE,
    SERVICE,
    Abort,
    Blocked,
    Busy,
    Bye,
    Call,
    Compare,
    Compared,
    Control,
    Earlier,
    Failed,
    Filled,
    Gathering,
    Join,
    Left,
    PickUp,
    Roster,
    Sent,
    Taken,
)
from p2psync._collectives.job.operation import Submission
from p2psync._collectives.job.operations import Operations
from p2psync._collectives.job.peer import Peer
from p2psync._collectives.job.roster import Lobby, Terms
from p2psync._collectives.job.samples import FirstSamples
from p2psync._collectives.job.store import Store
from p2psync._collectives.job.tasks import until
from p2psync._errors import LimitExceededError, ProtocolError, SyncError
from p2psync._net.dial.dialer import Dialer
from p2psync._net.lane import Lane
from p2psync._net.network import Network
from p2psync._options import Settings
from p2psync._requests import Requests
from p2psync._serve.server import Server
from p2psync._text import printable
from p2psync._wire import messages
from p2psync._wire.address import Address
from p2psync._wire.messages import Attach
from p2psync._wire.ticket import format_ticket, parse_ticket

# Heartbeats and confirmations come to less than this in a tick.
_CHATTER_BYTES = 2000


class Job:
    """Make it in the trio thread, and have `run` running. Any thread may use `submit`, `compare` and `fail`."""

    def __init__(
        self,
        terms: Terms,
        network: Network,
        server: Server,
        settings: Settings,
        admit: Callable[[socket.socket, str], Awaitable[None]],
        say: Callable[[str], object],
    ) -> None:
        """`admit` serves a tunnel's far end. `say` is told who has joined, who is awaited, and by which paths."""
        self._terms, self._network, self._server, self._settings = terms, network, server, settings
        self._admit, self._say = admit, say
        self._token = trio.lowlevel.current_trio_token()
        self._members = Members()
        self._first: Dialer | None = None
        self.machine_of: tuple[int, ...] = ()
        """By rank, once the job has formed."""
        self.store = Store(network.spawn, self.fail)
        self._samples, self._comparisons = FirstSamples(), Requests(lambda _: b"", limit=MAX_RANKS)
        self._forwarder = forwarding.Forwarder(self._ring)
        self._ending = Ending(self._members, self._end_services, self._forwarder, settings.stall_timeout, say)
        self._is_hosting, self._listed, self._closed = trio.Event(), trio.Event(), trio.Event()
        try:
            server.services.register(SERVICE, self._serve_until_closed)
        except ValueError:
            raise SyncError("this node is already in a job. Call destroy_process_group first.") from None
        self._keys, ticket = contextlib.ExitStack(), ""  # the others have a ticket of the first machine already
        server.services.register(PULSE, self._serve_pulse)
        if terms.first is None:
            server.services.register(FORWARDING, lambda _, lane: self._forwarder.serve(lane))
            self._keys.enter_context(invitations.keeping(server.services))
        else:
            self._keys.callback(server.services.revoke, key := server.services.invite((SERVICE, PULSE)))
            ticket = format_ticket(network.ticket(key))
        self._own = Join(socket.gethostname(), terms.ranks, ticket, terms.place, terms.machines, terms.restarts)
        self._lobby = Lobby(terms, self._own, say, self._begin) if terms.first is None else None

    @property
    def roster(self) -> Roster | None:
        return self._members.roster

    @property
    def operations(self) -> Operations:
        assert self._members.operations is not None
        return self._members.operations

    @property
    def failure(self) -> SyncError | None:
        return self._ending.failure

    @property
    def status(self) -> int:
        return self._ending.status

    async def run(self) -> None:
        """Until `close`, or until the node closes."""
        try:
            await until(self._closed, self._watch, self._host if self._lobby else self._join)
        except LimitExceededError as error:
            self.fail(error)
        except (OSError, RuntimeError, SyncError) as error:
            self.fail(SyncError(f"this machine cannot take part in the job: {error}"))
        finally:
            self._release()

    def _release(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._ending.end_calls("this rank's node is closed, or its process group has been destroyed.")
            self.store.close()
            self._forwarder.close()
            for peer in self._members.peers.values():
                peer.close()
            for service in (SERVICE, FORWARDING, PULSE):
                self._server.services.unregister(service)
            self._keys.close()

    async def _watch(self) -> None:
        paths: dict[Peer, str | None] = {}
        traffic, has_told_absence = 0, False
        while True:
            await trio.sleep(TICK_S)
            for peer in list(self._members.peers.values()):
                if error := peer.silence():
                    self._note_error(peer, error)
                if peer.is_absent and self.roster is None and not has_told_absence:
                    has_told_absence = True
                    self._say("The first machine answers. Waiting for it to begin the job.")
                if self.roster and peer.channel.path != paths.get(peer) and not self.failure:
                    paths[peer] = peer.channel.path
                    self._say(f"The path to {peer.label} is {paths[peer]}.")
            channels = [peer.channel for peer in self._members.peers.values()]
            earlier, traffic = traffic, sum(each.traffic.received + each.traffic.sent for each in channels)
            if self._members.operations is not None:
                is_moving = traffic - earlier > _CHATTER_BYTES * len(channels) or any(c.is_busy for c in channels)
                self._members.operations.tick(TICK_S, self._settings.stall_timeout, is_moving=is_moving)
            self._ending.review()

    # Joining

    async def _host(self) -> None:
        lobby = self._lobby
        assert lobby is not None
        await self.store.keep()
        lobby.store_port = self.store.port
        self._is_hosting.set()
        lobby.review()

    async def _join(self) -> None:
        """It dials its pulse before it asks to join, as its rank may hold the GIL from its first line."""
        first = self._terms.first
        assert first is not None
        self._say("Dialling the first machine.")
        self._first = self._network.dialer(first)
        self._members.places[0] = peer = self._add_peer(first.public_key or b"", self._first)
        peer.place, peer.label = 0, "the first machine"
        while not peer.channel.has_peer:
            await trio.sleep(TICK_S / 5)
        ask_once = functools.cache(functools.partial(peer.tell, self._own))
        await pulse.dial(peer, self._first, self._note_busy, ask_once)

    async def form(self) -> Roster:
        """Wait until every machine has joined, and this one has reached them all."""
        while not self.failure:
            is_briefing = self._lobby is not None and self._lobby.unbriefed
            if self.roster and not is_briefing and all(p.channel.has_peer for p in self._members.places.values()):
                return self.roster
            await trio.sleep(TICK_S / 5)
        raise self.failure

    def _add_peer(self, key: bytes, dialer: Dialer | None) -> Peer:
        peer = Peer(self._settings, self._server.pacer(), self._receive, self._accept_chunk, self._note_error)
        self._members.peers[key] = peer
        if not self._closed.is_set():  # a roster can be on its way in as the job ends, and nothing would close this
            self._network.spawn(functools.partial(peer.run, dialer))
        return peer

    async def _serve_until_closed(self, key: bytes, lane: Lane) -> None:
        """A lane that is still on its way in as the job ends would join a channel that nothing closes again."""
        await until(self._closed, functools.partial(self._serve, key, lane))

    async def _serve(self, key: bytes, lane: Lane) -> None:
        if not isinstance(attach := await lane.run(lane.receive), Attach):
            raise ProtocolError(f"the peer sent {type(attach).__name__} out of turn.")
        with trio.move_on_after(self._settings.stall_timeout):
            await (self._is_hosting if self._lobby else self._listed).wait()
        peers = self._members.peers
        if self._lobby and key not in peers and not (self.roster or attach.peer) and len(peers) < 2 * MAX_MACHINES:
            self._add_peer(key, None)
        if peer := self._members.peers.get(key):
            await peer.channel.serve(lane, attach)
        elif attach.peer or self.failure or not self.roster:
            await turn_away(lane, messages.NO_STATE, "this is a new job.")
        elif self._terms.first is None:
            await turn_away(lane, FULL, f"the job already has its {len(self.roster.names)} machines.")
        else:
            await turn_away(lane, FULL, "this is not the ticket of the job's first machine. Use that one.")

    async def _serve_pulse(self, key: bytes, lane: Lane) -> None:
        if peer := self._members.peers.get(key):
            with lane.detach() as sock:
                await until(self._closed, functools.partial(pulse.exchange, sock, lambda: self._note_busy(peer)))

    def _note_busy(self, peer: Peer) -> None:
        """While the first machine is held up, so are its tunnels and its word of who else is."""
        for other in self._members.places.values():
            if other is peer or peer.place == 0:
                other.channel.quiet = 0.0
            elif self._lobby and peer.place > 0:
                other.tell(Busy(peer.place))

    def _dismiss(self, peer: Peer) -> None:
        """One that has no place in the job. If it has got one meanwhile, its silence will tell."""
        if peer.place >= 0:
            return
        peer.has_left = True
        peer.close()
        self._members.peers = {key: other for key, other in self._members.peers.items() if other is not peer}
        if self._lobby is not None:
            self._lobby.forget(peer)

    def _take_roster(self, roster: Roster) -> None:
        """Of two machines, the later one dials. The dialer finds out whether the other has to call back."""
        rosters.check(roster, self._terms.ranks)
        assert self._first is not None
        if (seen_at := Address(roster.seen_at, 0).ip) and seen_at.is_global:
            self._network.note_outside_host(roster.seen_at)
        places = {0: self._members.places[0]}
        self.store.pass_on(places[0], roster.store_port)
        for place in range(1, len(roster.names)):
            if place != roster.place:
                ticket = parse_ticket(roster.tickets[place])
                tunnel = functools.partial(forwarding.call_through, self._first, place)
                dialer = self._network.dialer(ticket, tunnel=tunnel) if place < roster.place else None
                places[place] = peer = self._add_peer(ticket.public_key or b"", dialer)
                if dialer is not None:
                    beat = functools.partial(pulse.dial, peer, dialer, self._note_busy)
                    self._network.spawn(functools.partial(until, self._closed, beat))
        self._begin(roster, places)

    def _begin(self, roster: Roster, places: dict[int, Peer]) -> None:
        self._members.places = places
        for place, peer in places.items():
            peer.place, peer.label, peer.channel.crowd = place, rosters.label(roster, place), len(places)
        self.machine_of = machine_of = tuple(place for place, count in enumerate(roster.ranks) for _ in range(count))
        channels = {place: peer.channel for place, peer in places.items()}
        self._members.operations = Operations(roster.place, machine_of, channels, lambda to, it: places[to].tell(it))
        self._members.roster = roster
        self._listed.set()

    def _ring(self, place: int, token: bytes) -> None:
        if place not in self._members.places:
            raise ProtocolError("the peer asked for a machine that is not in the job.")
        self._members.places[place].tell(PickUp(token))

    # Messages

    def _accept_chunk(self, peer: Peer, head: bytes, size: int) -> Slot | None:
        if self._members.operations is None or peer.place < 0:
            raise ProtocolError("the peer sent a chunk before the job began.")
        return self._members.operations.accept_chunk(peer.place, head, size)

    def _receive(self, peer: Peer, message: Control) -> None:
        """On a lane's thread."""
        operations = self._members.operations if peer.place >= 0 else None
        match message:
            case Call() if operations:
                operations.receive_call(peer.place, message)
            case Failed() if operations:
                operations.receive_failure(message)
            case Filled() if operations:
                operations.receive_filled(peer.place, message)
            case Blocked() if operations:
                operations.receive_blocked(peer.place, message)
            case Left() if operations:
                operations.receive_left(peer.place, message)
            case Compare() if operations and self._lobby:
                peer.tell(Earlier(message.id, self._samples.earlier(message)))
            case Earlier() if peer.place == 0:
                self._comparisons.answer(message.id, message.data)
            case _:
                trio.from_thread.run_sync(self._receive_in_trio, peer, message, trio_token=self._token)

    def _receive_in_trio(self, peer: Peer, message: Control) -> None:
        match message:
            case Join() if self._lobby is not None and not peer.has_left:  # its goodbye may have overtaken it
                if problem := self._lobby.welcome(peer, message):
                    peer.tell(Abort(problem), lambda: self._token.run_sync_soon(self._dismiss, peer))
            case Gathering() if peer.place == 0 and self.roster is None:
                self._say(rosters.waiting_for(message))
            case Roster() if peer.place == 0 and self.roster is None:
                self._take_roster(message)
            case PickUp(token) if peer.place == 0 and self._first is not None:
                self._network.spawn(functools.partial(forwarding.pick_up, self._first, token, self._admit))
            case Sent() | Taken() if peer.place == 0 or (self._lobby and peer.place > 0):
                self.store.receive(peer, message)
            case Busy(place) if peer.place == 0 and place in self._members.places:
                self._note_busy(self._members.places[place])
            case Compared():
                peer.has_compared = True
            case Abort() | Bye() if peer.place < 0:
                self._dismiss(peer)
            case Abort(reason, status):
                peer.has_left = True
                kind = SyncError if self.roster else LimitExceededError
                self.fail(kind(printable(reason, 2000)), status if 0 < status < 256 else 1)
            case Bye():
                peer.has_left = True
                if self._members.operations is None:
                    return self.fail(SyncError("the first machine has stopped waiting for the others."))
                self._members.operations.receive_bye(peer.place)
                if peer.place == 0:
                    self._end_services("the first machine, which keeps the store, has left the job.")

    def submit(self, submission: Submission) -> None:
        try:
            self.operations.submit(submission)
        except Exception as error:  # such as no memory for a share, which the other ranks would wait for
            self.fail(SyncError(f"rank {submission.call.rank} could not make its call: {error!r}"))

    def compare(self, name: str, data: bytes, on_earlier: Callable[[bytes], object]) -> None:
        """`on_earlier` gets the first sample of this name. It is empty if there was none, or nobody is left to ask."""
        if self._lobby:
            on_earlier(self._samples.earlier(Compare(0, name, data)))
        else:
            self._comparisons.start(lambda id_: self._members.places[0].tell(Compare(id_, name, data)), on_earlier)

    # Ending

    def _note_error(self, peer: Peer, error: Exception) -> None:
        if peer.place < 0:
            self._token.run_sync_soon(self._dismiss, peer)
        else:
            self._ending.note_error(peer, error)

    def _end_services(self, reason: str) -> None:
        self._comparisons.end(reason)
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self.store.end, reason)

    async def await_comparisons(self, seconds: float) -> None:
        """Say that this machine has found no drift, and give the others so long to say the same or to fail the job."""
        peers = self._members.places.values()
        for peer in peers if not self.failure else ():
            peer.tell(Compared())
        with trio.move_on_after(seconds):
            while not (self.failure or all(peer.has_compared or peer.is_gone for peer in peers)):
                await trio.sleep(TICK_S / 5)

    def fail(self, error: SyncError, status: int = 1) -> None:
        """End the job on every machine. Only the first failure counts."""
        self._ending.fail(error, status)

    async def close(self) -> None:
        """Leave, once the others have what they need."""
        try:
            with trio.move_on_after(self._settings.stall_timeout):
                while self.store.has_unsent:
                    await trio.sleep(TICK_S / 5)
            if not self._closed.is_set():
                await self._ending.finish()
            await self._ending.say_last_word()
        finally:
            self._release()
