"""How a job ends on this machine: whose silence fails it, and what is owed to the others before leaving."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping

import trio

from p2psync._channel.health import TICK_S
from p2psync._collectives.job.messages import CHANGE, FAULT, FINAL, LOSS, Abort, Bye, Notice
from p2psync._collectives.job.operations import Operations
from p2psync._collectives.job.peer import Peer
from p2psync._collectives.job.roster import Roster
from p2psync._errors import StalledError, SyncError, UnreachableError

# The last word to the others, be it a failure or a goodbye, is waited for this long, and not after so long a silence.
_LAST_WORD_S = 2.0


def cause_of(error: Exception) -> str:
    return LOSS if isinstance(error, StalledError | UnreachableError) else FAULT


class Ending:
    """Any thread may use `note_error`, `take_notice` and `fail`."""

    def __init__(
        self,
        roster: Roster,
        peers: Mapping[int, Peer],
        operations: Operations,
        end_services: Callable[[str], object],
        stall_timeout: float,
        say: Callable[[str], object],
    ) -> None:
        """`end_services` is told why what machine 0 keeps can no longer be had."""
        self._roster, self._peers, self._operations = roster, peers.values(), operations
        self._end_services, self._stall_timeout, self._say = end_services, stall_timeout, say
        self._lock = threading.Lock()
        self._lost: dict[Peer, SyncError] = {}
        self._has_told_finish = False
        self.notice: Notice | None = None
        self.failure: SyncError | None = None
        self.traceback = ""
        self.status, self.cause = 1, FAULT
        """After a failure. The first is the exit status of the rank that caused it."""

    def note_error(self, peer: Peer, error: Exception) -> None:
        """It is silent, or has gone. That fails the job if it was at work, and if it is to blame.

        Otherwise only the calls that need it fail. A rank that is writing the final model makes none, and goes on.
        """
        if peer.has_left or peer in self._lost or self.failure:
            return
        if not self._is_spared(peer):
            return self.fail(peer.explain(error), cause=cause_of(error))
        self._lost[peer] = reason = peer.explain(error)
        self._operations.lose(peer.place, str(reason))
        if peer.place == 0:
            self._end_services(f"machine 0 keeps the store, and {reason}")
        if not self._operations.has_finished(self._roster.place):
            self._say(f"Going on without {peer.label}, which cannot be reached. Only a call that needs it will fail.")

    def _is_spared(self, peer: Peer) -> bool:
        has_finished = self._operations.has_finished
        if has_finished(peer.place) or has_finished(self._roster.place):
            return True
        # A tunnel ends with the machine that it leads through, and their silences begin within a heartbeat.
        return peer.channel.path == "tunnel" and any(
            has_finished(other.place) and (other.has_left or other.channel.quiet >= self._stall_timeout / 2)
            for other in self._peers
        )

    def review(self) -> None:
        """Once this machine's ranks have finished, it has only the others' word to wait for, which may never come.

        They are not told: they may be at work still, and can see for themselves who is silent.
        """
        operations = self._operations
        if not operations.has_finished(self._roster.place) or operations.have_all_left:
            return
        for peer, reason in list(self._lost.items()):
            if not operations.has_finished(peer.place):
                unknown = "This machine's ranks have all exited with 0, but it cannot learn how the job ended."
                self.fail(SyncError(f"{reason} {unknown}"), cause=LOSS, tell_others=False)
        is_delivered = all(peer.is_gone or peer.channel.outbox.is_empty for peer in self._peers)
        if is_delivered and not (self._has_told_finish or self.failure):
            self._has_told_finish = True
            self._say("This machine's ranks have finished. Waiting for the other machines' ranks.")

    def take_notice(self, notice: Notice) -> None:
        with self._lock:
            if self.failure or (self.notice and (self.notice.at_once or not notice.at_once)):
                return
            self.notice = notice
        self._say(notice.reason)

    def fail(
        self, error: SyncError, status: int = 1, *, cause: str, tell_others: bool = True, traceback: str = ""
    ) -> None:
        """Only the first failure counts."""
        with self._lock:
            if self.failure:
                return
            if self.notice and cause != FINAL:
                cause = CHANGE if self.notice.at_once else LOSS
            elif self._lost and cause == FAULT:  # a rank's call may have needed that machine
                cause = LOSS
            self.traceback, self.status, self.cause, self.failure = traceback, status, cause, error
        for peer in self._peers if tell_others else ():
            peer.tell(Abort(str(error), status, cause, traceback))
        self.end_calls(str(error))

    def end_calls(self, reason: str) -> None:
        self._operations.fail_all(reason)
        self._end_services(reason)

    async def finish(self) -> None:
        """Finish the collectives that every rank has called, and see that the others have what they need."""
        roster, operations = self._roster, self._operations
        while not (operations.is_idle or self.failure):
            await trio.sleep(TICK_S / 5)
        operations.fail_all(f"{roster.label(roster.place)} left the job meanwhile.", tell_others=True)
        for rank in roster.ranks_of(roster.place) if not self.failure else ():
            operations.leave(rank)
        for peer in self._peers:
            while not (self.failure or peer.is_gone or peer.channel.outbox.is_empty):
                with trio.move_on_after(TICK_S):
                    await peer.flush()
            if peer.is_gone:  # should it come back, a goodbye would tell it that nothing of ours is missing
                peer.has_left = True

    async def say_last_word(self) -> None:
        with trio.move_on_after(_LAST_WORD_S):
            reachable = [peer for peer in self._peers if peer.channel.lanes and peer.channel.quiet < _LAST_WORD_S]
            for peer in reachable if not self.failure else ():
                peer.tell(Bye())
            for peer in reachable:
                await peer.flush()
