"""How a job ends on this machine: whose silence fails it, and what is owed to the others before leaving."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable

import trio

from p2psync._channel.health import TICK_S
from p2psync._collectives.job import roster as rosters
from p2psync._collectives.job.forwarding import Forwarder
from p2psync._collectives.job.messages import Abort, Bye, Roster
from p2psync._collectives.job.operations import Operations
from p2psync._collectives.job.peer import Peer
from p2psync._errors import SyncError

# The last word to the others, be it a failure or a goodbye, is waited for this long.
_LAST_WORD_S = 2.0


@dataclasses.dataclass
class Members:
    """The other machines. All but `peers` is filled in as the job forms."""

    peers: dict[bytes, Peer] = dataclasses.field(default_factory=dict)
    """By public key."""
    places: dict[int, Peer] = dataclasses.field(default_factory=dict)
    roster: Roster | None = None
    operations: Operations | None = None


class Ending:
    """Any thread may use `note_error` and `fail`."""

    def __init__(
        self,
        members: Members,
        end_services: Callable[[str], object],
        forwarder: Forwarder,
        stall_timeout: float,
        say: Callable[[str], object],
    ) -> None:
        """`end_services` is told why what the first machine keeps can no longer be had."""
        self._members, self._end_services, self._forwarder = members, end_services, forwarder
        self._stall_timeout, self._say = stall_timeout, say
        self._lock = threading.Lock()
        self._lost: dict[Peer, SyncError] = {}
        self._has_told_finish = False
        self.failure: SyncError | None = None
        self.status = 1
        """After a failure, the exit status of the rank that caused it."""

    def note_error(self, peer: Peer, error: Exception) -> None:
        """It is silent, or has gone. That fails the job if it was at work, and if it is to blame.

        Otherwise only the calls that need it fail. A rank that is writing the final model makes none, and goes on.
        """
        roster, operations = self._members.roster, self._members.operations
        if peer.has_left or peer in self._lost or self.failure:
            return
        if not (roster and operations and self._is_spared(peer, roster, operations)):
            return self.fail(peer.explain(error))
        self._lost[peer] = reason = peer.explain(error)
        operations.lose(peer.place, str(reason))
        if peer.place == 0:
            self._end_services(f"the first machine keeps the store, and {reason}")
        if not operations.has_finished(roster.place):
            self._say(f"Going on without {peer.label}, which cannot be reached. Only a call that needs it will fail.")

    def _is_spared(self, peer: Peer, roster: Roster, operations: Operations) -> bool:
        if operations.has_finished(peer.place) or operations.has_finished(roster.place):
            return True
        # A tunnel ends with the first machine, and their silences begin within a heartbeat of each other.
        first = self._members.places.get(0)
        is_first_gone = first is not None and (first.has_left or first.channel.quiet >= self._stall_timeout / 2)
        return peer.channel.path == "tunnel" and is_first_gone and operations.has_finished(0)

    def review(self) -> None:
        """Once this machine's ranks have finished, it has only the others' word to wait for, which may never come.

        They are not told: they may be at work still, and can see for themselves who is silent.
        """
        roster, operations = self._members.roster, self._members.operations
        if not (roster and operations and operations.has_finished(roster.place)) or operations.have_all_left:
            return
        for peer, reason in list(self._lost.items()):
            if not operations.has_finished(peer.place):
                unknown = "This machine's ranks have all exited with 0, but it cannot learn how the job ended."
                self.fail(SyncError(f"{reason} {unknown}"), tell_others=False)
        is_delivered = all(peer.is_gone or peer.channel.outbox.is_empty for peer in self._members.places.values())
        if is_delivered and not (self._has_told_finish or self.failure):
            self._has_told_finish = True
            self._say("This machine's ranks have finished. Waiting for the other machines' ranks.")

    def fail(self, error: SyncError, status: int = 1, *, tell_others: bool = True) -> None:
        """Only the first failure counts."""
        with self._lock:
            if self.failure:
                return
            self.status, self.failure = status, error
        for peer in list(self._members.peers.values()) if tell_others else ():
            peer.tell(Abort(str(error), status))
        self.end_calls(str(error))

    def end_calls(self, reason: str) -> None:
        if self._members.operations is not None:
            self._members.operations.fail_all(reason)
        self._end_services(reason)

    async def finish(self) -> None:
        """Finish the collectives that every rank has called, and see that the others have what they need."""
        roster, operations = self._members.roster, self._members.operations
        if roster is None or operations is None:
            return
        while not (operations.is_idle or self.failure):
            await trio.sleep(TICK_S / 5)
        operations.fail_all(f"{rosters.label(roster, roster.place)} left the job meanwhile.", tell_others=True)
        for rank in rosters.ranks_of(roster, roster.place) if not self.failure else ():
            operations.leave(rank)
        for peer in self._members.places.values():
            while not (self.failure or peer.is_gone or peer.channel.outbox.is_empty):
                with trio.move_on_after(TICK_S):
                    await peer.flush()
            if peer.is_gone:  # should it come back, a goodbye would tell it that nothing of ours is missing
                peer.has_left = True
        with trio.move_on_after(self._stall_timeout):
            while roster.place == 0 and self._may_have_to_forward(operations) and not self.failure:
                await trio.sleep(TICK_S / 5)

    def _may_have_to_forward(self, operations: Operations) -> bool:
        """The others' last collective may pass through here, and so may their word that their ranks have finished.

        Only a machine's goodbye shows that the others have that word. It comes soon once every rank has finished, and
        is then waited for even with no tunnel open, since one may have just broken.
        """
        if all(peer.is_gone for peer in self._members.places.values()):
            return False
        return bool(self._forwarder.pipes) or operations.have_all_left

    async def say_last_word(self) -> None:
        with trio.move_on_after(_LAST_WORD_S):
            reachable = [peer for peer in self._members.peers.values() if peer.channel.lanes]
            for peer in reachable if not self.failure else ():
                peer.tell(Bye())
            for peer in reachable:
                await peer.flush()
