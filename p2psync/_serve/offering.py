"""Answering a `Describe`, which may have to wait for a copy or for hashing."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import trio

from p2psync._errors import NoStateError, SyncError, ungrouped
from p2psync._serve.receivers import Receivers
from p2psync._serve.session import Session
from p2psync._serve.tracker import Tracker
from p2psync._store.catalog import Catalog
from p2psync._store.live import COPYING, Patience
from p2psync._store.served import Gone
from p2psync._store.snapshot import Snapshot
from p2psync._text import printable
from p2psync._threads import Stop, stoppable
from p2psync._wire import messages
from p2psync._wire.messages import Describe, Failure, Message, Offer, Working

# Sooner than the receiver would ask whether we are there.
_HEARTBEAT_S = 0.2
# A peek that waits for news is answered well within a stall timeout.
_LONGEST_WAIT_S = 4.0
# Only `publish` wakes it, so it also looks: often at a live source, whose steps nobody announces.
_LOOK_LIVE_S, _LOOK_AGAIN_S = 0.1, 1.0


class Offering:
    """Use it in the trio thread."""

    def __init__(self, catalog: Catalog, tracker: Tracker | None, receivers: Receivers) -> None:
        self._catalog, self._tracker, self._receivers = catalog, tracker, receivers
        self._watchers = trio.lowlevel.ParkingLot()

    def published(self) -> None:
        self._watchers.unpark_all()

    async def answer(
        self, session: Session, number: int, request: Describe, may_read: Callable[[str], bool]
    ) -> tuple[Message, bytes]:
        """The answer and its payload. Until there is one, the receiver is told what is going on."""
        try:
            if not may_read(request.name):
                raise NoStateError(f"nothing is published under the name '{printable(request.name, 80)}'")
            return (
                (await self._peek(session, request), b"")
                if request.peek
                else await self._offer(session, number, request)
            )
        except Gone:
            return Failure(messages.GONE), b""
        except SyncError as error:
            if error.transient:  # a shortage costs the channel, and the peer dials again
                raise
            names = [name for name in self._catalog.names() if may_read(name)]
            hint = f". It has: {', '.join(map(repr, names[:8]))}" if names and request.name not in names else ""
            return Failure(messages.NO_STATE, f"{str(error).rstrip('.')}{hint}."[:1000]), b""

    async def _peek(self, session: Session, request: Describe) -> Offer:
        seconds = min(max(request.wait, 0) / 1000, _LONGEST_WAIT_S)
        self._receivers.watching(request.name, session, time.monotonic(), seconds)
        deadline = trio.current_time() + seconds
        while True:
            step, serial = self._catalog.peek(request.name, request.step)
            if serial != request.serial or trio.current_time() >= deadline:
                self._receivers.told(request.name, session, time.monotonic(), serial)
                return Offer(step, serial=serial)
            pause = _LOOK_LIVE_S if self._catalog.is_live(request.name) else _LOOK_AGAIN_S
            with trio.move_on_at(min(deadline, trio.current_time() + pause)):
                await self._watchers.park()

    async def _offer(self, session: Session, number: int, request: Describe) -> tuple[Offer, bytes]:
        name, offered = request.name, None
        self._receivers.asked(name, session, time.monotonic())
        try:
            snapshot, difference = await _with_heartbeats(
                session, number, _Preparation(self._catalog, request, session.peer_key)
            )
            version = snapshot.version
            assert version is not None
            offered = version, snapshot.step
        finally:
            self._receivers.offered(name, session, now := time.monotonic(), offered)
        ahead, payload = "", difference or snapshot.manifest
        if self._tracker is not None:
            ahead = self._tracker.ahead(
                session.key, version, session.peer_key, request.ticket, now, name=name, base=request.base
            )
        return Offer(snapshot.step, version, difference=bool(difference), ahead=ahead), payload


async def _with_heartbeats(session: Session, number: int, work: _Preparation) -> tuple[Snapshot, bytes | None]:
    async def beat() -> None:
        while True:
            await trio.sleep(_HEARTBEAT_S)
            session.channel.cancel(number)  # the last one, if it has found no lane
            session.reply(number, work.status())

    with ungrouped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(beat)
            outcome = await stoppable(work.run)
            nursery.cancel_scope.cancel()
    return outcome


class _Preparation:
    """Getting a version ready to be offered."""

    def __init__(self, catalog: Catalog, request: Describe, peer: bytes) -> None:
        self._checkout = functools.partial(catalog.checkout, request.name, request.step, peer)
        self._catalog, self._request, self._peer = catalog, request, peer
        self._patience = Patience()
        self._snapshot: Snapshot | None = None

    def run(self, stop: Stop) -> tuple[Snapshot, bytes | None]:
        """Also gives the manifest's difference from the one that the receiver holds, if there is a short one."""
        self._patience.check = stop.check
        self._snapshot = snapshot = self._checkout(self._patience)
        snapshot.compute_hashes(stop)
        assert snapshot.version is not None
        history = self._catalog.history(self._request.name)
        return snapshot, history.manifest(snapshot.version, snapshot.manifest, self._request.base, time.monotonic())

    def status(self) -> Working:
        if (snapshot := self._snapshot) is None:
            return Working(self._patience.phase, self._patience.done)
        snapshot.lease(self._peer)  # hashing may outlast a lease
        hashed = snapshot.hashed_chunks
        return Working("hashing its state" if hashed else COPYING, hashed or snapshot.copied_bytes)
