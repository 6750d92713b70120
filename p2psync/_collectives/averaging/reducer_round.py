"""One round at its reducer: which senders are still there, and when to go on without one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import trio

from p2psync._channel.health import TICK_S
from p2psync._collectives.averaging.chunks import Answer, Round
from p2psync._collectives.averaging.means import Weighted, means_of
from p2psync._collectives.reduction import Reduction
from p2psync._threads import run_sync

# A sender whose lanes have all closed gets this long to dial again.
_REDIAL_S = 5.0
# One that has also failed as a reducer is only waited for while it is talking.
_SUSPECT_S = 1.0


@dataclass
class SenderLiveness:
    """What is known of one sender. No I/O and no clock."""

    started: bool = False
    suspect: bool = False
    done: bool = False
    quiet: float = 0.0
    _heard: int | None = None

    def verdict(self, passed: float, heard: int, lanes: int, timeout: float | None, stall_timeout: float) -> str | None:
        """Why it is no longer waited for, if so. `heard` is the running total of its bytes."""
        self.quiet = self.quiet + passed if heard == self._heard or not self.started else 0.0
        self._heard = heard
        if self.done:
            return "it has left the round"
        if self.suspect and self.quiet >= _SUSPECT_S:
            return "it has failed"
        if not self.started:  # it may be waiting for its trigger, which only the user can put a limit on
            return f"it sent nothing for {timeout:g} s" if self.quiet >= (timeout or math.inf) else None
        if not lanes and self.quiet >= _REDIAL_S:
            return "it has hung up"
        limit = timeout or stall_timeout
        return f"it fell silent for {limit:g} s" if self.quiet >= limit else None


class ReducerRound:
    """It outlasts the reducer's own part, until every sender has its answers or is given up."""

    def __init__(self, round_: Round, allocate: Callable[[int], memoryview]) -> None:
        self.round = round_
        self.chunks = round_.spans[round_.me]
        self.senders = {member: SenderLiveness() for member in round_.spans if member != round_.me}
        self.complete, self.over = trio.Event(), trio.Event()
        self.left_out: dict[bytes, str] = {}
        """The senders that some of the means lack, and why."""
        self.judging = trio.Lock()
        """Held while a sender is being excluded, and so until `left_out` tells of it."""
        # No reference to self: a cycle would keep the means' memory from the next round.
        announce = functools.partial(trio.lowlevel.current_trio_token().run_sync_soon, self.complete.set)
        self._means = means_of(self.chunks, round_.weight, round_.alpha, allocate)
        self.reduction = Reduction[bytes, Weighted]([(mean, self.senders) for mean in self._means], announce)

    @property
    def averaged(self) -> int:
        """How many of this member's values have been averaged with another's."""
        return sum(chunk.numel for chunk, mean in zip(self.chunks, self._means, strict=True) if mean.is_averaged)

    def answer(self, chunk: int, answer: Answer) -> bytes | memoryview:
        """Once the chunk is final."""
        return b"" if (mean := self._means[chunk].result) is None else answer(mean)

    async def watch(self, activity: Callable[[bytes], tuple[int, int]], stall_timeout: float) -> None:
        """`activity` gives a member's running total of bytes, and its open lanes."""
        present = dict(self.senders)
        while present and not self.over.is_set():
            before = trio.current_time()
            await trio.sleep(TICK_S)
            passed = min(trio.current_time() - before, 5 * TICK_S)  # our own suspension is not their silence
            for member, sender in list(present.items()):
                if reason := sender.verdict(passed, *activity(member), self.round.sender_timeout, stall_timeout):
                    del present[member]
                    async with self.judging:
                        if count := await run_sync(self.reduction.exclude, member):
                            self.left_out[member] = (
                                f"is left out of {count / len(self.chunks):.0%} of this peer's part: {reason}."
                            )
