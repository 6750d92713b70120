"""What each round did and cost, for `last_round` and for the log."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import dataclass

from p2psync._text import format_bytes

logger = logging.getLogger("p2psync")

_LOG_EVERY_S = 30.0


@dataclass(frozen=True, kw_only=True)
class RoundTotals:
    rounds: int = 0
    own_rounds: int = 0
    """Those that had a change of this member's."""
    sent_bytes: int = 0
    received_bytes: int = 0
    held_seconds: float = 0.0
    """How long training has waited while rounds were applied."""


@dataclass(frozen=True, kw_only=True)
class RoundReport:
    """One round, as this member saw it."""

    number: int
    members: tuple[int, ...]
    """The numbers of those whose changes it merged."""
    sent_bytes: int
    received_bytes: int
    seconds: float | None
    """From when this member's change was read until the round was applied. None if it had none in the round."""
    totals: RoundTotals
    """Of all rounds so far, this one included."""


class Accounts:
    def __init__(self) -> None:
        self.last: RoundReport | None = None
        self._log_at = -math.inf

    def record(
        self, number: int, members: tuple[int, ...], sent: int, received: int, offered_at: float | None, held: float
    ) -> None:
        now, before = time.monotonic(), self.last.totals if self.last else RoundTotals()
        totals = RoundTotals(
            rounds=before.rounds + 1,
            own_rounds=before.own_rounds + (offered_at is not None),
            sent_bytes=before.sent_bytes + sent,
            received_bytes=before.received_bytes + received,
            held_seconds=before.held_seconds + held,
        )
        seconds = None if offered_at is None else now - offered_at
        self.last = RoundReport(
            number=number, members=members, sent_bytes=sent, received_bytes=received, seconds=seconds, totals=totals
        )
        if seconds is not None and len(members) > 1 and now >= self._log_at:
            self._log_at = now + _LOG_EVERY_S
            logger.info(
                "averaging: round %d merged members %s, with %s sent, %s received and a delay of %.2f s.",
                *(number, ", ".join(map(str, members)), format_bytes(sent), format_bytes(received), seconds),
            )
