"""Answering a `Describe`, which may have to wait for a copy or for hashing."""

from __future__ import annotations

import functools
from collections.abc import Callable

import trio

from p2psync._errors import NoStateError, SyncError, ungrouped
from p2psync._net.lane import Lane
from p2psync._store.catalog import Catalog
from p2psync._store.live import COPYING, Patience
from p2psync._store.served import Gone
from p2psync._store.snapshot import Snapshot
from p2psync._text import printable
from p2psync._threads import Stop, stoppable
from p2psync._wire import messages
from p2psync._wire.messages import Describe, Failure, Message, Offer, Working

# Also how soon a donor notices that the receiver it is hashing for has gone.
_HEARTBEAT_S = 0.2


async def offer(
    lane: Lane, request: Describe, catalog: Catalog, may_read: Callable[[str], bool]
) -> tuple[Message, bytes]:
    """The answer and its payload. Until there is one, the lane is told what is going on."""
    try:
        if not may_read(request.name):
            raise NoStateError(f"nothing is published under the name '{printable(request.name, 80)}'")
        if request.peek:
            step, serial = catalog.peek(request.name, request.step)
            return Offer(step, serial=serial), b""
        snapshot = await _with_heartbeats(lane, _Preparation(catalog, request, lane.peer_key))
    except Gone:
        return Failure(messages.GONE), b""
    except SyncError as error:
        names = [name for name in catalog.names() if may_read(name)]
        hint = f". It has: {', '.join(map(repr, names[:8]))}" if names and request.name not in names else ""
        return Failure(messages.NO_STATE, f"{str(error).rstrip('.')}{hint}."[:1000]), b""
    assert snapshot.version is not None
    return Offer(snapshot.step, snapshot.version, len(snapshot.manifest), lane.bbr), snapshot.manifest


async def _with_heartbeats(lane: Lane, work: _Preparation) -> Snapshot:
    ready = trio.Event()

    async def beat() -> None:
        while True:
            with trio.move_on_after(_HEARTBEAT_S):
                return await ready.wait()
            await lane.run(lambda: lane.send(work.status()))

    outcome: Snapshot | Exception
    with ungrouped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(beat)
            try:
                outcome = await stoppable(work.run)
            except (Gone, SyncError) as error:  # raising here would cancel a heartbeat, and the lane with it
                outcome = error
            ready.set()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class _Preparation:
    """Getting a version ready to be offered."""

    def __init__(self, catalog: Catalog, request: Describe, peer: bytes) -> None:
        self._checkout = functools.partial(catalog.checkout, request.name, request.step, peer)
        self._peer = peer
        self._patience = Patience()
        self._snapshot: Snapshot | None = None

    def run(self, stop: Stop) -> Snapshot:
        self._patience.check = stop.check
        self._snapshot = snapshot = self._checkout(self._patience)
        snapshot.compute_hashes(stop)
        return snapshot

    def status(self) -> Working:
        if (snapshot := self._snapshot) is None:
            return Working(self._patience.phase, self._patience.done)
        snapshot.lease(self._peer)  # hashing may outlast a lease
        hashed = snapshot.hashed_chunks
        return Working("hashing its state" if hashed else COPYING, hashed or snapshot.copied_bytes)
