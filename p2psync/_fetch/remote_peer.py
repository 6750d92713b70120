"""A fetch's view of one peer: asking what it offers."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync._channel.pool import LanePool
from p2psync._channel.worker import reject
from p2psync._errors import Blame, LimitExceededError, ProtocolError, SyncError
from p2psync._fetch.health_table import HealthTable
from p2psync._fetch.seeding import Seeder
from p2psync._format import difference, manifest
from p2psync._format.manifest import MAX_MANIFEST_BYTES, Manifest
from p2psync._net.lane import Lane
from p2psync._text import format_bytes
from p2psync._threads import run_sync
from p2psync._wire import messages
from p2psync._wire.messages import Describe, Done, Failure, Offer, Working

HowFar = Callable[[], str]
"""Says how far the fetch has come, for errors."""

_FAREWELLS_KEPT = 256


class Described(NamedTuple):
    offer: Offer
    manifest: Manifest
    data: bytes | memoryview
    """The manifest as it was hashed."""


class Farewells:
    """A node's last `Done` to each peer, which its next fetch repeats. Any thread may use it.

    `Done` has no answer, so it can be lost, or be overtaken on another lane. A peer that has not heard it takes the
    next fetch for a resumption, and gives it the old snapshot again.
    """

    def __init__(self) -> None:
        self._last: OrderedDict[tuple[bytes, str], Done] = OrderedDict()

    def note(self, peer: bytes, done: Done) -> None:
        self._last[peer, done.name] = done
        if len(self._last) > _FAREWELLS_KEPT:
            self._last.popitem(last=False)

    def take(self, peer: bytes, name: str) -> Done | None:
        return self._last.pop((peer, name), None)


@dataclass
class Asker:
    """What a receiver tells of itself, to all its peers alike."""

    version: bytes = b""
    """The last that it has received whole, from which the next may start."""
    manifest: bytes | memoryview = b""
    seeder: Seeder | None = None
    """If it serves for longer than one download."""
    following: bool = False
    waits: bool = False
    """For a peer that has yet to publish."""
    farewells: Farewells = field(default_factory=Farewells)


class RemotePeer:
    def __init__(self, pool: LanePool, name: str, asker: Asker, table: HealthTable, *, named: bool) -> None:
        self.pool = pool
        self.name = name
        self.standing = table.add(named=named)
        self.serial = 0
        """From the last `peek`. It changes with every publication."""
        self.is_released = False
        """Whether it has been told that we are through with its last version."""
        self.asker = asker
        self._table = table
        self._version: bytes | None = None
        self._key = b""

    @property
    def label(self) -> str:
        return self.pool.label

    @contextlib.contextmanager
    def failing(self) -> Iterator[None]:
        """An error from the block gives this peer up, so that another can be tried, unless the fault is ours."""
        try:
            yield
        except SyncError as error:
            if error.blame is Blame.LOCAL:
                raise
            error.peer = self.label
            self._table.give_up(self.standing, error.with_traceback(None))

    async def peek(self, step: int | None, position: HowFar, *, seconds: float = 0) -> int:
        """Its step, at no cost to it. It may put its answer off for so many `seconds`, until it has published again."""
        request = Describe(self.name, step, peek=True, serial=self.serial, wait=round(seconds * 1000))
        offer, _ = await self._ask(request, position)
        self.serial = offer.serial
        return offer.step

    async def describe(self, step: int | None, position: HowFar) -> Described:
        """It takes a snapshot if need be, and holds it for us."""
        asker = self.asker
        data: bytes | memoryview
        ticket = asker.seeder.ticket if asker.seeder else ""
        offer, data = await self._ask(Describe(self.name, step, base=asker.version, ticket=ticket), position)
        if offer.difference:
            data = await run_sync(difference.decode, data, asker.manifest, abandon_on_cancel=True)
        if manifest.digest(data) != offer.version:
            raise ProtocolError("the peer sent a manifest that is not the version it named.")
        self._version, self.is_released = offer.version, False
        return Described(offer, await run_sync(manifest.parse, data, abandon_on_cancel=True), data)

    def release(self, *, keep: bool) -> None:
        """Tell the peer that we are through with its version. `keep` asks it to stay on as a base for deltas."""
        if self._version is not None:
            whole, seeder = self._version == self.asker.version, self.asker.seeder
            done = Done(self.name, self._version, keep, whole, seeding=bool(whole and seeder and seeder.lasting))
            self.asker.farewells.note(self._key, done)
            self.pool.tell(done)
            self.is_released = True

    async def _ask(self, request: Describe, position: HowFar) -> tuple[Offer, memoryview]:
        answer = await self.pool.ask(
            functools.partial(self._exchange, request),
            self.standing.health,
            lambda: f"while waiting for the manifest, at {position()}",
        )
        if isinstance(answer, Failure):
            reject(answer)
        offer, _ = answer
        if request.step not in (None, offer.step):
            raise ProtocolError(f"the peer offered step {offer.step} when asked for step {request.step}.")
        self._table.answered(self.standing, offer.step)
        return answer

    def _exchange(self, request: Describe, lane: Lane) -> tuple[Offer, memoryview] | Failure:
        """That the peer has no such state is returned and not raised, since it leaves the lane sound."""
        health, self._key = self.standing.health, lane.peer_key
        farewell = None if request.peek else self.asker.farewells.take(self._key, self.name)
        if farewell and self._version is None:  # it is an earlier fetch's
            lane.send(farewell)
        lane.send(request)
        while isinstance(answer := lane.receive(), Working):
            health.note_working(answer.phase, answer.done)
        health.note_answering()
        if isinstance(answer, Failure) and answer.code == messages.GONE:
            raise OSError("the version was gone. It keeps replacing its state: raise its keep_versions")
        if isinstance(answer, Failure) and answer.code == messages.NO_STATE:
            if health.was_down and self._version and request.step is None and not self.asker.waits:
                raise OSError("it is back, but has not published the state again")
            return answer
        if not isinstance(answer, Offer):
            reject(answer)
        if not 0 <= answer.size <= MAX_MANIFEST_BYTES:
            raise LimitExceededError(
                f"the peer offers a manifest of {format_bytes(answer.size)}, and the limit is "
                f"{format_bytes(MAX_MANIFEST_BYTES)}. Have it publish the state in parts, under several names."
            )
        return answer, lane.receive_bytes(answer.size)
