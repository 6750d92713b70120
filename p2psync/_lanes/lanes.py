"""The lanes to one peer: lending them, dialling some ahead of need, and counting what they bring."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import AsyncIterator

import trio

from p2psync._errors import SyncError, ungrouped
from p2psync._lanes.lane_count import START
from p2psync._net.connection import DETOURS
from p2psync._net.dial.dialer import Dialer
from p2psync._net.lane import LANE_FAULTS, Lane
from p2psync._wire.keys import peer_name
from p2psync._wire.messages import Message

_REFUSAL_BYTES = 256
# To a nearer peer a lane opens so soon that it may as well wait until it is known to be needed.
_FAR_S = 0.02
# A dial takes four round trips. One that takes this many is given up, since a borrower may be waiting for it.
_AHEAD_ROUND_TRIPS = 12


class Lanes:
    def __init__(self, dialer: Dialer) -> None:
        self.dialer = dialer
        self.label = dialer.label
        self._idle: list[Lane] = []
        self._open: set[Lane] = set()
        self._closed_bytes: Counter[str] = Counter()  # by path
        self._aside: set[Lane] = set()
        self._aside_bytes = 0
        self._first_opened = trio.Event()
        self._coming = 0
        self._waiting = trio.lowlevel.ParkingLot()

    @property
    def count(self) -> int:
        return len(self._open) - len(self._aside)

    @property
    def wire_bytes(self) -> int:
        return self._closed_bytes.total() + sum(lane.received for lane in self._open)

    @property
    def heard(self) -> int:
        """The bytes which show that the transfer moves."""
        return self.wire_bytes - self._aside_bytes - sum(lane.received for lane in self._aside)

    @property
    def served(self) -> bool:
        """Whether a lane has brought more than the few bytes of a refusal."""
        return any(lane.received > _REFUSAL_BYTES for lane in self._open - self._aside)

    @property
    def path(self) -> str | None:
        """The path that has carried the most. None until a lane has opened."""
        carried = self._closed_bytes.copy()
        for lane in self._open:
            carried[lane.path] += lane.received
        return max(carried, key=carried.__getitem__, default=None)

    @contextlib.asynccontextmanager
    async def borrow(self, *, aside: bool = False) -> AsyncIterator[Lane]:
        """An idle lane or a new one. It is kept for the next block unless it broke or was aborted.

        What comes over a lane that is `aside` is no sign that the transfer moves.
        """
        if not (aside or self._idle) and self._coming > len(self._waiting):
            await self._waiting.park()
        lane = self._idle.pop() if self._idle and not aside else await self._dial()
        if aside:
            self._aside.add(lane)
        try:
            yield lane
        except Exception:
            lane.abort()
            raise
        finally:
            if aside or lane.aborted.is_set():
                self._discard(lane)
            else:
                self._idle.append(lane)

    @contextlib.asynccontextmanager
    async def dialling_ahead(self) -> AsyncIterator[None]:
        """Once a lane shows the peer to be far, open the others, while it hashes and sends its manifest."""

        async def dial(patience: float) -> None:
            try:
                with trio.move_on_after(patience), contextlib.suppress(*LANE_FAULTS, SyncError):
                    self._idle.insert(0, await self._dial())
            finally:
                self._coming -= 1
                self._waiting.unpark()

        async def dial_all() -> None:
            await self._first_opened.wait()
            first = next(iter(self._open), None)
            if first is not None and first.round_trip >= _FAR_S and first.path not in DETOURS:
                for _ in range(START - self.count):
                    self._coming += 1
                    nursery.start_soon(dial, _AHEAD_ROUND_TRIPS * first.round_trip)

        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(dial_all)
                yield
                nursery.cancel_scope.cancel()

    async def _dial(self) -> Lane:
        lane = await self.dialer.dial()
        self._open.add(lane)
        self.label = peer_name(lane.peer_key)
        self._first_opened.set()
        return lane

    def _discard(self, lane: Lane) -> None:
        self._open.remove(lane)
        self._closed_bytes[lane.path] += lane.received
        if lane in self._aside:
            self._aside.remove(lane)
            self._aside_bytes += lane.received
        lane.close()

    def tell(self, message: Message) -> None:
        """If a lane is idle. Its buffer is then empty, so this cannot block."""
        if self._idle:
            self._idle[-1].patience, self._idle[-1].pace = 0, None
            with contextlib.suppress(*LANE_FAULTS):
                self._idle[-1].send(message)

    def count_afresh(self) -> None:
        self._closed_bytes.clear()
        self._aside_bytes = 0
        for lane in self._open:
            lane.received = 0

    def close(self) -> None:
        while self._idle:
            self._discard(self._idle.pop())
        self.dialer.close()
