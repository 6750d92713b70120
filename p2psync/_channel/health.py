"""Whether a peer that owes us something is still worth waiting for. No I/O and no clock."""

from __future__ import annotations

import enum
from collections.abc import Callable

from p2psync._errors import Blame, StalledError, SyncError, UnreachableError
from p2psync._net.lane import explain_fault
from p2psync._text import printable

# How often the bytes that lanes' threads have counted are looked at.
TICK_S = 0.1
# A lane that brings nothing for this long, beyond a few round trips, is not merely retransmitting. It is also how
# long a channel with nothing to do sleeps, and over how long a rate is taken.
SILENT_S = 1.0
# A peer that says it is busy is believed for this many stall timeouts, ten minutes by default. While it can also
# count off its work, it gets as many times that.
BUSY_TIMEOUTS = 20
# A link that breaks this often with nothing sound in between is not merely slow.
_FRUITLESS_LANES = 16
# More kinds of work than any peer goes through for one answer.
_MAX_ACTIVITIES = 16


class Busy(OSError):
    """The peer has no room for another lane just now."""


class Stall(enum.Enum):
    SILENT = enum.auto()
    STUCK = enum.auto()
    BROKEN = enum.auto()


class PeerHealth:
    """Only `note_progress` wipes the slate, so no mixture of excuses is waited for without end."""

    def __init__(self, stall_timeout: float, is_dispensable: Callable[[], bool] = lambda: False) -> None:
        """A peer that `is_dispensable` is given up at once when it is down, and after one timeout when it is busy."""
        self.stall_timeout = stall_timeout
        self.is_dispensable = is_dispensable
        self.was_down = False
        """Whether it has been out of reach since its last sound answer."""
        self.begin(0.0, 0)

    def begin(self, now: float, heard: int) -> None:
        """Something new is asked of the peer. `heard` is the running total of what it has brought."""
        self._checked_at, self._heard, self._quiet = now, heard, 0.0
        self._wipe_slate()

    def note_progress(self) -> None:
        """A sound answer has come. Any thread may call this, and `note_working`."""
        self.was_down = False
        self._wipe_slate()

    def _wipe_slate(self) -> None:
        self.activity: str | None = None
        """What the peer says that it is doing, while it keeps us waiting."""
        self._furthest: dict[str, int] = {}
        self._fault: Exception | None = None
        self._fruitless = 0
        self._heard_at_fault: int | None = None
        self._busy = self._stuck = self._broken = 0.0

    def note_working(self, activity: str, done: int) -> None:
        """The peer says that the answer is not ready. Its count is an advance only if it is the highest yet."""
        self.activity = activity = printable(activity, 80)
        if done > self._furthest.get(activity, 0) and len(self._furthest) < _MAX_ACTIVITIES:
            self._furthest[activity], self._stuck = done, 0.0

    def note_answering(self) -> None:
        """The answer has begun to arrive."""
        self.activity = None

    def note_fault(self, fault: Exception) -> None:
        """A lane broke, or could not be had."""
        self.activity, self._fault, self._heard_at_fault = None, fault.with_traceback(None), None
        self.was_down |= isinstance(fault, UnreachableError)
        self._fruitless += not isinstance(fault, SyncError | Busy)

    def check(self, now: float, heard: int, *, owed: bool) -> Stall | None:
        """Why the peer should be given up, if it should. Call it every tick, with its channel's clock."""
        passed = now - self._checked_at
        news, self._checked_at, self._heard = heard - self._heard, now, heard
        self._heard_at_fault = at_fault = heard if self._heard_at_fault is None else self._heard_at_fault
        is_full = isinstance(self._fault, Busy) and heard == at_fault
        self._quiet = 0.0 if news else self._quiet + (passed if owed and not is_full else 0.0)
        if is_full or self.activity is not None:
            self._busy += passed
            self._stuck += passed
        self._broken += passed if self._fruitless else 0.0

        patience = self.stall_timeout * (1 if self.is_dispensable() else BUSY_TIMEOUTS)
        if self._quiet >= self.stall_timeout:
            return Stall.SILENT
        if self._stuck >= patience or self._busy >= patience * BUSY_TIMEOUTS:
            return Stall.STUCK
        if self._broken >= self.stall_timeout and self._fruitless >= _FRUITLESS_LANES:
            return Stall.BROKEN
        return None

    def error(self, stall: Stall, peer: str, where: str) -> SyncError:
        """`peer` starts a sentence, and `where` ends one, as in "while downloading, at 3 MB of 5 MB"."""
        fault = self._fault
        if isinstance(fault, SyncError) and fault.blame is Blame.LOCAL:
            return fault
        last = fault and explain_fault(fault).rstrip(".")
        if stall is Stall.SILENT:
            return StalledError(
                f"no data for {self.stall_timeout:g} s {where}. {peer} stopped answering{f' ({last})' if last else ''}."
            )
        if stall is Stall.STUCK:
            doing = self.activity or "serving all the peers that it can"
            return StalledError(
                f"no progress for {self._busy:.0f} s {where}. {peer} answers, but is stuck: it is still {doing}."
            )
        return StalledError(
            f"nothing intact for {self._broken:.0f} s {where}. {peer} was dialled {self._fruitless} times, "
            f"and each time {last}."
        )
