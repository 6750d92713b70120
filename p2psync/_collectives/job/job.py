"""This machine's part in one generation of a job: passing the others' messages to whom they concern."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import trio

from p2psync._channel import Slot
from p2psync._channel.health import TICK_S
from p2psync._collectives.job import tracebacks
from p2psync._collectives.job.account import Activity
from p2psync._collectives.job.ending import Ending
from p2psync._collectives.job.members import Members
from p2psync._collectives.job.messages import (
    FAULT,
    LOSS,
    MAX_RANKS,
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
    Left,
    Notice,
    Ready,
    Sent,
    Taken,
)
from p2psync._collectives.job.operation import Submission
from p2psync._collectives.job.operations import Operations
from p2psync._collectives.job.peer import Peer
from p2psync._collectives.job.roster import Roster
from p2psync._collectives.job.samples import FirstSamples
from p2psync._collectives.job.store import Store
from p2psync._errors import LimitExceededError, ProtocolError, SyncError, UnreachableError
from p2psync._group import Group, Verdict
from p2psync._net.network import Network
from p2psync._options import Settings
from p2psync._requests import Requests
from p2psync._serve.server import Server
from p2psync._tasks import until
from p2psync._text import printable

# Heartbeats and confirmations come to less than this in a tick.
_CHATTER_BYTES = 2000


class Job:
    """Make it in the trio thread, and have `run` running. Any thread may use `submit`, `compare` and `fail`."""

    def __init__(
        self,
        group: Group,
        roster: Roster,
        network: Network,
        server: Server,
        settings: Settings,
        say: Callable[[str], object],
    ) -> None:
        """`say` is told by which paths the others are reached, and who is missed."""

        def make_peer(service: str) -> Peer:
            return Peer(service, settings, server.pacer(), self._receive, self._accept_chunk, self._note_error)

        self._group, self.roster, self._settings, self._say = group, roster, settings, say
        self._token = trio.lowlevel.current_trio_token()
        self._members = Members(group, roster, make_peer)
        places, self.machine_of = self._members.places, roster.machine_of
        channels = {place: peer.channel for place, peer in places.items()}
        self.operations = Operations(roster.place, self.machine_of, channels, lambda to, it: places[to].tell(it))
        self.store = Store(network.spawn, self.fail)
        self._samples, self._comparisons = FirstSamples(), Requests(lambda _: b"", limit=MAX_RANKS)
        self._ending = Ending(roster, places, self.operations, self._end_services, settings.stall_timeout, say)
        self._closed = trio.Event()
        self.other_traffic: Callable[[], tuple[int, int]] = lambda: (0, 0)
        """The bytes that have been sent and received for it outside its channels."""
        self.is_held_up: Callable[[], bool] = lambda: False
        """While it says so, bytes that the calls wait for are moving elsewhere, and no timeout runs."""

    @property
    def failure(self) -> SyncError | None:
        return self._ending.failure

    @property
    def status(self) -> int:
        return self._ending.status

    @property
    def cause(self) -> str:
        return self._ending.cause

    @property
    def traceback(self) -> str:
        """Of the rank that caused the failure, if it has one."""
        return self._ending.traceback

    @property
    def notice(self) -> Notice | None:
        return self._ending.notice

    @property
    def is_busy(self) -> bool:
        """Whether a collective's bytes are moving."""
        return any(peer.channel.is_busy for peer in self._members.places.values())

    def look(self) -> tuple[Activity, int, int]:
        """What the calls are waiting for, and the bytes that have been sent and received."""
        traffic = [peer.channel.traffic for peer in self._members.places.values()]
        activity = Activity(is_moving=True) if self.is_held_up() else self.operations.activity()
        sent, received = self.other_traffic()
        return activity, sent + sum(each.sent for each in traffic), received + sum(each.received for each in traffic)

    async def run(self) -> None:
        """Until `close`, or until the node closes."""
        try:
            await until(self._closed, self._watch, self._connect)
        except LimitExceededError as error:
            self.fail(error)
        except (OSError, RuntimeError, SyncError) as error:
            self.fail(SyncError(f"this machine cannot take part in the job: {error}"))
        finally:
            self._release()

    async def _connect(self) -> None:
        if self.roster.place == 0:
            await self.store.keep()
        await self._members.run(self.store.port)

    async def form(self) -> None:
        """Wait until this machine has reached all the others, or the job has failed."""
        while not (self.failure or (self._members.are_ready and self.store.is_open)):
            await trio.sleep(TICK_S / 20)

    async def ended(self) -> None:
        """Wait until it has failed, or is closed."""
        while not (self.failure or self._closed.is_set()):
            await trio.sleep(TICK_S / 2)

    def _release(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._ending.end_calls("this rank's node is closed, or its process group has been destroyed.")
            self.store.close()

    async def _watch(self) -> None:
        peers, paths, traffic = self._members.places.values(), dict[Peer, str | None](), 0
        while True:
            await trio.sleep(TICK_S)
            for peer in peers:
                if error := peer.silence():
                    self._note_error(peer, error)
                if peer.channel.path != paths.get(peer) and not self.failure:
                    paths[peer] = peer.channel.path
                    self._say(f"The path to {peer.label} is {paths[peer]}.")
            self._heed_the_group()
            earlier, traffic = traffic, sum(each.channel.traffic.received + each.channel.traffic.sent for each in peers)
            is_moving = traffic - earlier > _CHATTER_BYTES * len(peers) or self.is_busy or self.is_held_up()
            self.operations.tick(TICK_S, self._settings.stall_timeout, is_moving=is_moving)
            self._ending.review()

    def _heed_the_group(self) -> None:
        """A machine that has left after it was ready has said why, or its silence will."""
        verdict, reason, members, *_ = self._group.decision
        if verdict is Verdict.YIELD:
            self.fail(SyncError(reason), cause=LOSS)
        elif verdict in (Verdict.OUTDATED, Verdict.INCOMPLETE):
            gone, listed = {member.id for member in members}, self.roster.generation.members
            for place, peer in self._members.places.items():
                if listed[place].id in gone and (verdict is Verdict.OUTDATED or not peer.is_ready):
                    self._note_error(peer, UnreachableError(f"the peer {reason}"))

    # Messages

    def _accept_chunk(self, peer: Peer, head: bytes, size: int) -> Slot | None:
        return self.operations.accept_chunk(peer.place, head, size)

    def _receive(self, peer: Peer, message: Control) -> None:
        """On a lane's thread."""
        match message:
            case Call():
                self.operations.receive_call(peer.place, message)
            case Failed():
                self.operations.receive_failure(message)
            case Filled():
                self.operations.receive_filled(peer.place, message)
            case Blocked():
                self.operations.receive_blocked(peer.place, message)
            case Left():
                self.operations.receive_left(peer.place, message)
            case Compare() if self.roster.place == 0:
                peer.tell(Earlier(message.id, self._samples.earlier(message)))
            case Earlier() if peer.place == 0:
                self._comparisons.answer(message.id, message.data)
            case _:
                trio.from_thread.run_sync(self._receive_in_trio, peer, message, trio_token=self._token)

    def _receive_in_trio(self, peer: Peer, message: Control) -> None:
        match message:
            case Ready(store_port) if not (peer.is_ready or self._closed.is_set()):
                if not 0 <= store_port < 1 << 16:
                    raise ProtocolError("the peer named a port that cannot be.")
                if peer.place == 0:
                    self.store.pass_on(peer, store_port)
                peer.is_ready = True
            case Sent() | Taken() if 0 in (peer.place, self.roster.place):
                self.store.receive(peer, message)
            case Busy(place) if peer.place == 0 and place in self._members.places:
                self._members.note_busy(self._members.places[place])
            case Compared():
                peer.has_compared = True
            case Notice(reason, at_once):
                self._ending.take_notice(Notice(printable(reason, 400), at_once))
            case Abort(reason, status, cause, traceback):
                peer.has_left = True
                status, traceback = status if 0 < status < 256 else 1, "\n".join(tracebacks.shortened(traceback))
                self.fail(SyncError(printable(reason, 2000)), status, cause=cause, traceback=traceback)
            case Bye():
                peer.has_left = True
                if not peer.is_ready:
                    return self.fail(SyncError(f"{peer.label} has left."), cause=LOSS)
                self.operations.receive_bye(peer.place)
                if peer.place == 0:
                    self._end_services("machine 0, which keeps the store, has left the job.")

    def submit(self, submission: Submission) -> None:
        try:
            self.operations.submit(submission)
        except Exception as error:  # such as no memory for a share, which the other ranks would wait for
            self.fail(SyncError(f"rank {submission.call.rank} could not make its call: {error!r}"))

    def compare(self, name: str, data: bytes, on_earlier: Callable[[bytes], object]) -> None:
        """`on_earlier` gets the first sample of this name. It is empty if there was none, or nobody is left to ask."""
        if self.roster.place == 0:
            on_earlier(self._samples.earlier(Compare(0, name, data)))
        else:
            self._comparisons.start(lambda id_: self._members.places[0].tell(Compare(id_, name, data)), on_earlier)

    # Ending

    def _note_error(self, peer: Peer, error: Exception) -> None:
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

    def give_notice(self, notice: Notice) -> None:
        """To every machine, this one too. Any thread may call it."""
        for peer in self._members.places.values():
            peer.tell(notice)
        self._ending.take_notice(notice)

    def fail(self, error: SyncError, status: int = 1, *, cause: str = FAULT, traceback: str = "") -> None:
        """End this generation on every machine. Only the first failure counts."""
        self._ending.fail(error, status, cause=cause, traceback=traceback)

    async def close(self) -> None:
        """Leave, once the others have what they need."""
        if self._closed.is_set():
            return
        try:
            with trio.move_on_after(self._settings.stall_timeout):
                while self.store.has_unsent:
                    await trio.sleep(TICK_S / 5)
            if self._members.are_ready:
                await self._ending.finish()
            elif not self.failure:
                self.fail(SyncError(f"{self.roster.label(self.roster.place)} has left."), cause=LOSS)
            await self._ending.say_last_word()
        finally:
            self._release()
