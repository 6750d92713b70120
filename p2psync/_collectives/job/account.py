"""Where a job's time goes on this machine, from frequent looks at its calls. No I/O and no clock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync._text import format_bytes

# Soon, to show that a job has begun well, and then seldom enough that a week's log stays the script's.
_FIRST_S, _LONGEST_S = 60.0, 900.0
_NAMED_MACHINES = 3


class Activity(NamedTuple):
    """What holds this machine's calls up at one moment."""

    is_moving: bool = False
    """A call has been made by all its ranks, and its bytes are on their way."""
    awaited: Collection[int] = ()
    """The machines whose ranks have yet to make a call that this one's have all made."""


@dataclass
class _Span:
    seconds: float = 0.0
    moving: float = 0.0
    waiting: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    sent: int = 0
    received: int = 0


class Account:
    def __init__(self, label: Callable[[int], str]) -> None:
        """`label` names a machine."""
        self._label = label
        self._whole, self._recent = _Span(), _Span()
        self._period = _FIRST_S
        self._now: float | None = None

    def look(self, now: float, activity: Activity, sent: int, received: int) -> None:
        """`sent` and `received` are the bytes so far. The activity counts for the time since the last look."""
        passed, self._now = 0.0 if self._now is None else now - self._now, now
        more_sent, more_received = sent - self._whole.sent, received - self._whole.received
        for span in (self._whole, self._recent):
            span.seconds += passed
            span.sent, span.received = span.sent + more_sent, span.received + more_received
            span.moving += passed * activity.is_moving
            for machine in () if activity.is_moving else activity.awaited:
                span.waiting[machine] += passed / len(activity.awaited)

    def news(self) -> str | None:
        """Now and then, a line about the time since the last one."""
        if self._recent.seconds < self._period:
            return None
        span, self._recent, self._period = self._recent, _Span(), min(2 * self._period, _LONGEST_S)
        return f"In the last {_duration(span.seconds)}, {self._describe(span)}"

    def total(self) -> str:
        return f"In all, over {_duration(self._whole.seconds)}, {self._describe(self._whole)}"

    def _describe(self, span: _Span) -> str:
        whole = span.seconds or 1

        def amount(count: int) -> str:
            return f"{format_bytes(count)} ({format_bytes(count / whole)}/s)"

        def share(seconds: float) -> str:
            return f"{seconds / whole:.0%}"

        worst = sorted(span.waiting, key=span.waiting.__getitem__, reverse=True)
        named = [machine for machine in worst[:_NAMED_MACHINES] if share(span.waiting[machine]) != "0%"]
        waiting = f"{share(sum(span.waiting.values()))} to waiting for other machines"
        if len(named) == len(worst) == 1:
            waiting = f"{share(span.waiting[named[0]])} to waiting for {self._label(named[0])}"
        elif named:
            waiting += ": " + ", ".join(f"{share(span.waiting[one])} for {self._label(one)}" for one in named)
        return (
            f"this machine sent {amount(span.sent)} and received {amount(span.received)}. "
            f"Of the time, {share(span.moving)} went to the network and {waiting}."
        )


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
