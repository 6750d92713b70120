"""A fetch's view of one peer: what it offers, and whether it still answers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

import trio

from p2psync._errors import (
    LimitExceededError,
    NoStateError,
    ProtocolError,
    StalledError,
    SyncError,
    UnreachableError,
    naming,
    ungrouped,
)
from p2psync._format import manifest
from p2psync._format.manifest import MAX_MANIFEST_BYTES, Manifest
from p2psync._lanes.lanes import Lanes
from p2psync._net.dial.dialer import Dialer
from p2psync._net.lane import LANE_FAULTS, Lane, explain_fault
from p2psync._store.snapshot import Gone
from p2psync._text import format_bytes, printable
from p2psync._wire import messages
from p2psync._wire.messages import Describe, Done, Failure, Message, Offer, Working

TICK_S = 0.1
REDIAL_PAUSE_S = 0.2
# A donor that says it is busy is believed for this many stall timeouts, ten minutes by default.
BUSY_TIMEOUTS = 20
# A link that breaks this often without one verified chunk in between is not merely slow.
_FRUITLESS_LANES = 16


class Busy(OSError):
    """The donor has no room for another lane just now."""


@dataclass(frozen=True)
class Described:
    offer: Offer
    manifest: Manifest
    round_trip: float


def reject(message: Message) -> NoReturn:
    """Raise what an answer means, when it is not the one that was hoped for."""
    if not isinstance(message, Failure):
        raise ProtocolError(f"the peer sent {type(message).__name__} out of turn.")
    text = printable(message.text, 400)
    if message.code == messages.GONE:
        raise Gone
    if message.code == messages.BUSY:
        raise Busy("it is serving all the peers that it can")
    if message.code == messages.NO_STATE:
        raise NoStateError(f"the peer cannot serve that state: {text}")
    raise ProtocolError(f"the peer refused a request ({printable(message.code, 40)}): {text}")


class RemotePeer:
    def __init__(self, dialer: Dialer, name: str, stall_timeout: float, position: Callable[[], str]) -> None:
        """`position` says how far the fetch has come, for errors."""
        self.lanes = Lanes(dialer)
        self.stall_timeout = stall_timeout
        self._position = position
        self._fruitless = 0
        self._was_down = False
        self._fault: str | None = None
        self._full = False
        self.is_dispensable: Callable[[], bool] = lambda: False
        """Whether the fetch can do as well without it, should it be down or busy."""
        self.name = name
        self.step: int | None = None
        self.serial = 0
        self.described: Described | None = None
        self.working: Working | None = None
        self.failure: SyncError | None = None

    @property
    def label(self) -> str:
        return self.lanes.label

    @contextlib.contextmanager
    def failing(self) -> Iterator[None]:
        """Record an error from the block as this peer's `failure`, so that another peer can be tried."""
        try:
            yield
        except SyncError as error:
            self.working = None
            self.failure = naming(f"peer {self.label}", error.with_traceback(None))

    def note_fault(self, fault: Exception) -> None:
        self._fault = str(fault) if isinstance(fault, SyncError) else explain_fault(fault)
        self._was_down |= isinstance(fault, UnreachableError)
        self._full |= isinstance(fault, Busy)
        self._fruitless += not isinstance(fault, SyncError | Busy)

    def note_progress(self) -> None:
        self._fruitless, self._was_down, self._full, self._fault = 0, False, False, None

    async def peek(self, step: int | None) -> int:
        """Its step, at no cost to it."""
        offer, _, _ = await self._ask(Describe(self.name, step, peek=True))
        self.serial = offer.serial
        return offer.step

    async def describe(self, step: int | None) -> Described:
        offer, data, round_trip = await self._ask(Describe(self.name, step))
        if manifest.digest(data) != offer.version:
            raise ProtocolError("the peer sent a manifest that is not the version it named.")
        parsed = await trio.to_thread.run_sync(manifest.parse, data, abandon_on_cancel=True)
        self.described = Described(offer, parsed, round_trip)
        return self.described

    async def _ask(self, request: Describe) -> tuple[Offer, memoryview, float]:
        async with self.watched("waiting for the manifest", lambda: self.lanes.path is not None):
            while True:
                try:
                    async with self.lanes.borrow() as lane:
                        # The donor speaks several times a second here, so a silent lane is a dead one.
                        lane.patience = max(self.stall_timeout / 3, 5.0)
                        offer, data = await lane.run(functools.partial(self._exchange, lane, request))
                    break
                except (*LANE_FAULTS, UnreachableError) as fault:
                    if self.lanes.path is None:
                        raise
                    if isinstance(fault, TimeoutError):
                        self.lanes.dialer.note_silence(lane)
                    self.note_fault(fault)
                    self.working = None
                    await trio.sleep(REDIAL_PAUSE_S)
                except NoStateError:
                    if not (self._was_down and self.described and request.step is None):
                        raise
                    self.note_fault(OSError("it is back, but has not published the state again"))
                    await trio.sleep(REDIAL_PAUSE_S)
        if request.step not in (None, offer.step):
            raise ProtocolError(f"the peer offered step {offer.step} when asked for step {request.step}.")
        self.note_progress()
        self.step = offer.step
        return offer, data, lane.round_trip

    def _exchange(self, lane: Lane, request: Describe) -> tuple[Offer, memoryview]:
        lane.send(request)
        while isinstance(answer := lane.receive(), Working):
            self.working = answer
        self.working = None
        if not isinstance(answer, Offer):
            reject(answer)
        if not 0 <= answer.size <= MAX_MANIFEST_BYTES:
            raise LimitExceededError(
                f"the peer offers a manifest of {format_bytes(answer.size)}, and the limit is "
                f"{format_bytes(MAX_MANIFEST_BYTES)}. Have it publish the state in parts, under several names."
            )
        return answer, lane.receive_bytes(answer.size)

    @contextlib.asynccontextmanager
    async def watched(self, phase: str, expecting: Callable[[], bool]) -> AsyncIterator[None]:
        """Raise `StalledError` out of the block once the peer has owed us data, and sent none, for too long."""
        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._watch, phase, expecting)
                yield
                nursery.cancel_scope.cancel()

    async def _watch(self, phase: str, expecting: Callable[[], bool]) -> None:
        quiet = busy = broken = 0.0
        heard, working = self.lanes.heard, self.working
        while True:
            before = trio.current_time()
            await trio.sleep(TICK_S)
            passed = min(trio.current_time() - before, 5 * TICK_S)  # our own suspension is not its silence
            quiet = quiet + passed if heard == self.lanes.heard and expecting() else 0.0
            stuck = (self._full and not self.lanes.served) or (
                working and self.working and working.done == self.working.done
            )
            busy = busy + passed if stuck else 0.0
            broken = broken + passed if self._fruitless else 0.0
            heard, working = self.lanes.heard, self.working
            peer, where = f"Peer {self.label} ({self.lanes.path})", f"while {phase}, at {self._position()}"
            if quiet >= self.stall_timeout:
                last = f" ({self._fault.rstrip('.')})" if self._fault else ""
                problem = f"no data for {self.stall_timeout:g} s {where}. {peer} stopped answering{last}."
            elif busy >= self.stall_timeout * (1 if self.is_dispensable() else BUSY_TIMEOUTS):
                doing = printable(working.phase, 80) if working else "serving all the peers that it can"
                problem = f"no progress for {busy:.0f} s {where}. {peer} answers, but is stuck: it is still {doing}."
            elif broken >= self.stall_timeout and self._fruitless >= _FRUITLESS_LANES:
                problem = (
                    f"nothing intact for {broken:.0f} s {where}. {peer} was dialled {self._fruitless} times, "
                    f"and each time {self._fault}."
                )
            else:
                continue
            raise StalledError(problem)

    def release(self, *, keep: bool) -> None:
        """Tell the peer that we are through with its version. `keep` asks it to stay on as a base for deltas."""
        if self.described is not None:
            self.lanes.tell(Done(self.name, self.described.offer.version, keep))

    def start_afresh(self) -> None:
        """Forget its failure and its byte count, for the next fetch over the same lanes."""
        self.failure = None
        self.lanes.count_afresh()

    def close(self, *, done: bool) -> None:
        """Unless we are `done`, the peer keeps its version for a while, in case we resume."""
        if done:
            self.release(keep=False)
        self.lanes.close()
