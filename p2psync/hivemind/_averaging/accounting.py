"""What each averaging round did and cost, for `last_round` and for the log."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from p2psync._text import format_bytes
from p2psync.hivemind._log import logger

# A member holds the group up if it is waited for this long, and for this share of the round. A first punch takes less.
_LONG_WAIT_S, _LONG_WAIT_SHARE = 3.0, 0.25


@dataclass(frozen=True, kw_only=True)
class MemberReport:
    """Another member's part in a round. On the slow path nothing is counted, and the figures are None."""

    peer: str
    path: str | None
    """As in `p2psync.Source`. None if no connection to it opened."""
    sent_bytes: int | None = None
    """On the wire, to it."""
    received_bytes: int | None = None
    waited: float | None = None
    """The seconds that this peer spent waiting for it."""
    error: str | None = None
    """What it cost the round, if it failed."""


@dataclass(frozen=True, kw_only=True)
class RoundTotals:
    rounds: int = 0
    incomplete_rounds: int = 0
    """Those whose `averaged_share` was below 1."""
    seconds: float = 0.0
    sent_bytes: int = 0
    received_bytes: int = 0

    def __add__(self, other: RoundTotals) -> RoundTotals:
        return RoundTotals(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class RoundReport:
    """One all-reduce, as this peer saw it."""

    prefix: str
    """That of the averager."""
    seconds: float
    """From the trigger, so without matchmaking."""
    averaged_share: float
    """Of this peer's values, those that were averaged with another member's. The rest are as they were."""
    members: tuple[MemberReport, ...]
    totals: RoundTotals
    """Of all rounds so far, this one included."""
    _ended: float = field(default_factory=time.monotonic, repr=False, compare=False)


def latest_of(reports: Sequence[RoundReport]) -> RoundReport | None:
    """Of several averagers' reports, with the totals of them all."""
    if not reports:
        return None
    totals = sum((report.totals for report in reports), RoundTotals())
    return dataclasses.replace(max(reports, key=lambda report: report._ended), totals=totals)


class Accounts:
    """One averager's."""

    def __init__(self, prefix: str, note_path: Callable[[str, str | None], None]) -> None:
        self._prefix = prefix
        self._note_path = note_path
        self._paths: set[str] = set()
        self.last: RoundReport | None = None

    def record(self, size: int, seconds: float, share: float, members: Sequence[MemberReport], *, lanes: bool) -> None:
        """`size` is that of the tensors."""
        this = RoundTotals(
            rounds=1,
            incomplete_rounds=int(share < 1),
            seconds=seconds,
            sent_bytes=sum(member.sent_bytes or 0 for member in members),
            received_bytes=sum(member.received_bytes or 0 for member in members),
        )
        totals = self.last.totals + this if self.last else this
        self.last = RoundReport(
            prefix=self._prefix, seconds=seconds, averaged_share=share, members=tuple(members), totals=totals
        )
        for member in members:
            self._note_path(member.peer, member.path)
            if member.error:
                logger.warning("Averaging %s: peer %s %s", self._prefix, member.peer, member.error)
        self._name_laggard(seconds, members)
        what = f"{format_bytes(size)} of {self._prefix} with {len(members) + 1} peers"
        if share < 1:
            amount = f"only {min(share, 0.99):.0%}" if share else "nothing"
            logger.warning("A round of %.3fs averaged %s of the %s", seconds, amount, what)
        elif lanes:
            paths = {member.path for member in members if member.path}
            (logger.debug if paths <= self._paths else logger.info)(
                "Averaged %s over lanes in %.3fs (%s), for which %s travelled",
                what,
                seconds,
                ", ".join(sorted(paths)),
                format_bytes(this.sent_bytes + this.received_bytes),
            )
            self._paths |= paths

    def _name_laggard(self, seconds: float, members: Sequence[MemberReport]) -> None:
        slowest = max(members, key=lambda member: member.waited or 0)
        if (slowest.waited or 0) >= max(_LONG_WAIT_S, _LONG_WAIT_SHARE * seconds):
            logger.info(
                "Peer %s (%s) held up the averaging of %s: this peer waited for it for %.1f s of %.1f s",
                slowest.peer,
                slowest.path or "not connected",
                self._prefix,
                slowest.waited,
                seconds,
            )
