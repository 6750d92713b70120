"""This machine's part in a job: joining the others, noticing their failure, and leaving."""

from __future__ import annotations

import functools
import socket
import threading
from collections.abc import Awaitable, Callable

import trio

from p2psync._collectives.channel import FULL, Slot, turn_away
from p2psync._collectives.job import forwarding
from p2psync._collectives.job import roster as rosters
from p2psync._collectives.job.key_value import KeyValueStore, Questions
from p2psync._collectives.job.messages import (
    FORWARDING,
    MAX_MACHINES,
    SERVICE,
    Abort,
    Blocked,
    Bye,
    Call,
    Control,
    Failed,
    Filled,
    Gathering,
    Join,
    Left,
    PickUp,
    Query,
    Reply,
    Roster,
)
from p2psync._collectives.job.operation import Submission
from p2psync._collectives.job.operations import Operations
from p2psync._collectives.job.peer import Peer
from p2psync._collectives.job.roster import Lobby, Terms
from p2psync._errors import LimitExceededError, ProtocolError, SyncError
from p2psync._lanes.health import TICK_S
from p2psync._net.dial.dialer import Dialer
from p2psync._net.lane import Lane
from p2psync._net.network import Network
from p2psync._options import Settings
from p2psync._serve.server import Server
from p2psync._text import printable
from p2psync._wire import messages
from p2psync._wire.address import Address
from p2psync._wire.messages import Attach
from p2psync._wire.ticket import format_ticket, parse_ticket

# The last word to the others, be it a failure or a goodbye, is waited for this long.
_LAST_WORD_S = 2.0
# Heartbeats and confirmations come to less than this in a tick.
_CHATTER_BYTES = 2000


class Job:
    """Make it in the trio thread, and have `run` running. Any thread may use `submit`, `questions` and `fail`."""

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
        ticket = format_ticket(network.ticket(network.keyring.swarm_key))
        self._own = Join(socket.gethostname(), terms.ranks, ticket, terms.place, terms.machines, terms.restarts)
        self.roster: Roster | None = None
        self.failure: SyncError | None = None
        self.status = 1
        """After a failure, the exit status of the rank that caused it."""
        self._operations: Operations | None = None
        self._peers: dict[bytes, Peer] = {}  # by public key
        self._places: dict[int, Peer] = {}
        self._lobby = Lobby(terms, self._own, say, self._begin) if terms.first is None else None
        self._first: Dialer | None = None
        self._store = KeyValueStore()
        self.questions = Questions(self._put_to_store)
        self._forwarder = forwarding.Forwarder(self._ring)
        self._lock = threading.Lock()
        self._listed, self._closed = trio.Event(), trio.Event()
        try:
            server.services.register(SERVICE, self._serve)
        except ValueError:
            raise SyncError("this node is already in a job. Call destroy_process_group first.") from None
        if terms.first is None:
            server.services.register(FORWARDING, lambda _, lane: self._forwarder.serve(lane))

    @property
    def operations(self) -> Operations:
        assert self._operations is not None
        return self._operations

    async def run(self) -> None:
        """Until `close`, or until the node closes."""
        try:
            if self._lobby is not None:
                self._lobby.review()
            elif (first := self._terms.first) is not None:
                self._say("Dialling the first machine.")
                self._first = self._network.dialer(first)
                self._places[0] = peer = self._add_peer(first.public_key or b"", self._first)
                peer.place, peer.label = 0, "the first machine"
                peer.tell(self._own)
            await self._watch()
        finally:
            self._release()

    def _release(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._end_calls("this rank's node is closed, or its process group has been destroyed.")
            self._forwarder.close()
            for peer in self._peers.values():
                peer.close()
            for service in (SERVICE, FORWARDING):
                self._server.services.unregister(service)

    async def _watch(self) -> None:
        paths: dict[Peer, str | None] = {}
        traffic, has_told_absence = 0, False
        while not self._closed.is_set():
            before = trio.current_time()
            await trio.sleep(TICK_S)
            passed = min(trio.current_time() - before, 5 * TICK_S)
            for peer in list(self._peers.values()):
                if error := peer.silence():
                    self._note_error(peer, error)
                if peer.is_absent and self.roster is None and not has_told_absence:
                    has_told_absence = True
                    self._say("The first machine answers. Waiting for it to begin the job.")
                if self.roster and peer.channel.path != paths.get(peer) and not self.failure:
                    paths[peer] = peer.channel.path
                    self._say(f"The path to {peer.label} is {paths[peer]}.")
            channels = [peer.channel for peer in self._peers.values()]
            earlier, traffic = traffic, sum(each.traffic.received + each.traffic.sent for each in channels)
            if self._operations is not None:
                is_moving = traffic - earlier > _CHATTER_BYTES * len(channels) or any(c.is_busy for c in channels)
                self._operations.tick(passed, self._settings.stall_timeout, is_moving=is_moving)
            self._store.tick(passed)

    # Joining

    async def form(self) -> Roster:
        """Wait until every machine has joined, and this one has reached them all."""
        while not self.failure:
            is_briefing = self._lobby is not None and self._lobby.unbriefed
            if self.roster and not is_briefing and all(peer.channel.has_peer for peer in self._places.values()):
                return self.roster
            await trio.sleep(TICK_S / 5)
        raise self.failure

    def _add_peer(self, key: bytes, dialer: Dialer | None) -> Peer:
        peer = Peer(self._settings, self._server.pacer(), self._receive, self._accept_chunk, self._note_error)
        self._peers[key] = peer
        if not self._closed.is_set():  # a roster can be on its way in as the job ends, and nothing would close this
            self._network.spawn(functools.partial(peer.run, dialer))
        return peer

    async def _serve(self, key: bytes, lane: Lane) -> None:
        if not isinstance(attach := await lane.run(lane.receive), Attach):
            raise ProtocolError(f"the peer sent {type(attach).__name__} out of turn.")
        if self._terms.first is not None:
            with trio.move_on_after(self._settings.stall_timeout):
                await self._listed.wait()
        elif key not in self._peers and not (self.roster or attach.peer) and len(self._peers) < 2 * MAX_MACHINES:
            self._add_peer(key, None)
        if peer := self._peers.get(key):
            await peer.channel.serve(lane, attach)
        elif attach.peer or self.failure or not self.roster:
            await turn_away(lane, messages.NO_STATE, "this is a new job.")
        elif self._terms.first is None:
            await turn_away(lane, FULL, f"the job already has its {len(self.roster.names)} machines.")
        else:
            await turn_away(lane, FULL, "this is not the ticket of the job's first machine. Use that one.")

    def _dismiss(self, peer: Peer) -> None:
        """One that has no place in the job."""
        peer.close()
        self._peers = {key: other for key, other in self._peers.items() if other is not peer}
        if self._lobby is not None:
            self._lobby.forget(peer)

    def _take_roster(self, roster: Roster) -> None:
        """Of two machines, the later one dials. The dialer finds out whether the other has to call back."""
        rosters.check(roster, self._terms.ranks)
        assert self._first is not None
        if (seen_at := Address(roster.seen_at, 0).ip) and seen_at.is_global:
            self._network.note_outside_host(roster.seen_at)
        places = {0: self._places[0]}
        for place in range(1, len(roster.names)):
            if place != roster.place:
                ticket = parse_ticket(roster.tickets[place])
                tunnel = functools.partial(forwarding.call_through, self._first, place)
                dialer = self._network.dialer(ticket, tunnel=tunnel) if place < roster.place else None
                places[place] = self._add_peer(ticket.public_key or b"", dialer)
        self._begin(roster, places)

    def _begin(self, roster: Roster, places: dict[int, Peer]) -> None:
        self._places = places
        for place, peer in self._places.items():
            peer.place, peer.label, peer.channel.crowd = place, rosters.label(roster, place), len(self._places)
        machine_of = [place for place, count in enumerate(roster.ranks) for _ in range(count)]
        channels = {place: peer.channel for place, peer in self._places.items()}
        self._operations = Operations(roster.place, machine_of, channels, lambda to, it: self._places[to].tell(it))
        self.roster = roster
        self._listed.set()

    def _ring(self, place: int, token: bytes) -> None:
        if place not in self._places:
            raise ProtocolError("the peer asked for a machine that is not in the job.")
        self._places[place].tell(PickUp(token))

    # Messages

    def _accept_chunk(self, peer: Peer, head: bytes, size: int) -> Slot | None:
        if self._operations is None or peer.place < 0:
            raise ProtocolError("the peer sent a chunk before the job began.")
        return self._operations.accept_chunk(peer.place, head, size)

    def _receive(self, peer: Peer, message: Control) -> None:
        """On a lane's thread."""
        operations = self._operations if peer.place >= 0 else None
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
            case Query() if operations and self._terms.first is None:
                self._store.ask(message, peer.tell)
            case Reply() if peer.place == 0:
                self.questions.answer(message)
            case _:
                trio.from_thread.run_sync(self._receive_in_trio, peer, message, trio_token=self._token)

    def _receive_in_trio(self, peer: Peer, message: Control) -> None:
        match message:
            case Join() if self._lobby is not None:
                if problem := self._lobby.welcome(peer, message):
                    peer.tell(Abort(problem), lambda: self._token.run_sync_soon(self._dismiss, peer))
            case Gathering() if peer.place == 0 and self.roster is None:
                self._say(rosters.waiting_for(message))
            case Roster() if peer.place == 0 and self.roster is None:
                self._take_roster(message)
            case PickUp(token) if peer.place == 0 and self._first is not None:
                self._network.spawn(functools.partial(forwarding.pick_up, self._first, token, self._admit))
            case Abort() | Bye() if peer.place < 0:
                self._dismiss(peer)
            case Abort(reason, status):
                peer.has_left = True
                kind = SyncError if self.roster else LimitExceededError
                self.fail(kind(printable(reason, 2000)), status if 0 < status < 256 else 1)
            case Bye():
                peer.has_left = True
                if self._operations is None:
                    return self.fail(SyncError("the first machine has stopped waiting for the others."))
                self._operations.receive_bye(peer.place)
                if peer.place == 0:
                    self.questions.end("the first machine, which keeps the store, has left the job.")

    def submit(self, submission: Submission) -> None:
        try:
            self.operations.submit(submission)
        except Exception as error:  # such as no memory for a share, which the other ranks would wait for
            self.fail(SyncError(f"rank {submission.call.rank} could not make its call: {error!r}"))

    def _put_to_store(self, query: Query) -> None:
        if self._terms.first is None:
            self._store.ask(query, self.questions.answer)
        else:
            self._places[0].tell(query)

    # Ending

    def _note_error(self, peer: Peer, error: Exception) -> None:
        if peer.place < 0:
            self._token.run_sync_soon(self._dismiss, peer)
        elif not (peer.has_left or self._can_do_without(peer)):
            self.fail(peer.explain(error))

    def _can_do_without(self, peer: Peer) -> bool:
        """While any rank runs, the first machine is needed for the store and the tunnels, and all are for a restart."""
        if self.roster is None or not self.operations.is_done_with(peer.place):
            return False
        return self.operations.have_all_left or not (peer.place == 0 or self.roster.attempt < self.roster.restarts)

    def fail(self, error: SyncError, status: int = 1) -> None:
        """End the job on every machine. Only the first failure counts."""
        with self._lock:
            if self.failure:
                return
            self.status, self.failure = status, error
        for peer in list(self._peers.values()):
            peer.tell(Abort(str(error), status))
        self._end_calls(str(error))

    def _end_calls(self, reason: str) -> None:
        if self._operations is not None:
            self._operations.fail_all(reason)
        self.questions.end(reason)

    async def close(self) -> None:
        """Finish the collectives that every rank has called, see that the others have what they need, and leave."""
        try:
            if self.roster and not self._closed.is_set():
                await self._finish(self.roster)
            with trio.move_on_after(_LAST_WORD_S):
                reachable = [peer for peer in self._peers.values() if peer.channel.lanes]
                for peer in reachable if not self.failure else ():
                    peer.tell(Bye())
                for peer in reachable:
                    await peer.flush()
        finally:
            self._release()

    async def _finish(self, roster: Roster) -> None:
        while not (self.operations.is_idle or self.failure):
            await trio.sleep(TICK_S / 5)
        own = rosters.ranks_of(roster, roster.place)
        self.operations.fail_all(f"{rosters.label(roster, roster.place)} left the job meanwhile.", tell_others=True)
        for rank in own if not self.failure else ():
            self.operations.leave(rank)
        for peer in self._places.values():
            while not (self.failure or peer.is_gone or peer.channel.outbox.is_empty):
                with trio.move_on_after(TICK_S):
                    await peer.flush()
            if peer.is_gone:  # should it come back, a goodbye would tell it that nothing of ours is missing
                peer.has_left = True
        with trio.move_on_after(self._settings.stall_timeout):
            while self._may_have_to_forward and not self.failure:
                await trio.sleep(TICK_S / 5)

    @property
    def _may_have_to_forward(self) -> bool:
        """The others' last collective may pass through here, and so may their word that their ranks have finished.

        Only a machine's goodbye shows that the others have that word. It comes soon once every rank has finished, and
        is then waited for even with no tunnel open, since one may have just broken.
        """
        if self._terms.first is not None or all(peer.is_gone for peer in self._places.values()):
            return False
        return bool(self._forwarder.pipes) or self.operations.have_all_left
