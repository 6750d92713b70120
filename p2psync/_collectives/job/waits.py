"""How long a machine's ranks have waited for others to call. No I/O and no clock."""

from __future__ import annotations

import dataclasses
import logging
from collections import OrderedDict
from collections.abc import Iterator

from p2psync._collectives.job.matching import describe, name_ranks
from p2psync._collectives.job.operation import Operation, Submission

logger = logging.getLogger("p2psync")

_TELL_EVERY_S = 300.0


@dataclasses.dataclass(eq=False)
class Wait:
    submission: Submission
    operation: Operation | None
    """None for a `recv` from any rank that has no sender yet."""
    since: float
    told: float = 0.0


class Waits:
    """Those with the same timeout run out in their order, so a tick looks only at the oldest of each."""

    def __init__(self) -> None:
        self._by_timeout: dict[float | None, OrderedDict[tuple[int, int], Wait]] = {}
        self._now = self._moved_at = self._told_at = 0.0

    def add(self, submission: Submission, operation: Operation | None) -> None:
        waits = self._by_timeout.setdefault(submission.timeout, OrderedDict())
        waits[submission.call.rank, submission.number] = Wait(submission, operation, self._now)

    def discard(self, submission: Submission) -> None:
        if waits := self._by_timeout.get(submission.timeout):
            waits.pop((submission.call.rank, submission.number), None)
            if not waits:
                del self._by_timeout[submission.timeout]

    def tick(self, passed: float, tell_after: float, *, is_moving: bool) -> Iterator[tuple[Wait, str]]:
        """Yields each that has timed out, with its error. Time in which tensors move does not count for that.

        The oldest of the others is logged after `tell_after`, and whenever it has doubled. Never more often.
        """
        self._now += passed
        if is_moving:
            self._moved_at = self._now
        oldest = []
        for timeout in list(self._by_timeout):
            while wait := self._oldest(timeout):
                if timeout is None or self._now - max(wait.since, self._moved_at) < timeout:
                    oldest.append(wait)
                    break
                self.discard(wait.submission)
                remedy = f"Raise the script's timeout of {timeout:g} s, or set none."
                yield wait, f"{self._account(wait)}, and has timed out. {remedy}"
        if wait := min(oldest, key=lambda each: each.since, default=None):
            waited = self._now - wait.since
            is_news = waited >= wait.told + min(wait.told, _TELL_EVERY_S)
            if is_news and self._now >= max(wait.since, self._told_at) + tell_after:
                wait.told, self._told_at = waited, self._now
                logger.warning("%s.", self._account(wait))

    def _oldest(self, timeout: float | None) -> Wait | None:
        """Those for which everybody has called are forgotten on the way."""
        while waits := self._by_timeout.get(timeout):
            wait = next(iter(waits.values()))
            if wait.operation is None or wait.operation.missing:
                return wait
            self.discard(wait.submission)
        return None

    def _account(self, wait: Wait) -> str:
        call, awaited = wait.submission.call, name_ranks(wait.operation.missing) if wait.operation else "any rank"
        return f"rank {call.rank} has waited {self._now - wait.since:.0f} s for {awaited} in {describe(call)}"
