"""A fetch's view of one peer: asking what it offers."""

from __future__ import annotations

import contextlib
import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from p2psync._channel.health import TICK_S
from p2psync._channel.worker import reject
from p2psync._errors import Blame, LimitExceededError, ProtocolError, SyncError
from p2psync._fetch.health_table import HealthTable
from p2psync._fetch.line import Client
from p2psync._fetch.seeding import Seeder
from p2psync._format import difference, manifest
from p2psync._format.manifest import MAX_MANIFEST_BYTES, Manifest
from p2psync._text import format_bytes
from p2psync._threads import run_sync
from p2psync._wire import messages
from p2psync._wire.messages import Describe, Done, Failure, Message, Offer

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
        self._last: OrderedDict[tuple[str, str], Done] = OrderedDict()

    def note(self, peer: str, done: Done) -> None:
        self._last[peer, done.name] = done
        if len(self._last) > _FAREWELLS_KEPT:
            self._last.popitem(last=False)

    def last(self, peer: str, name: str) -> Done | None:
        return self._last.get((peer, name))

    def forget(self, peer: str, name: str) -> None:
        self._last.pop((peer, name), None)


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
    def __init__(self, client: Client, name: str, asker: Asker, table: HealthTable, *, named: bool) -> None:
        self.client = client
        self.name = name
        self.standing = table.add(named=named)
        self.serial = 0
        """From the last `peek`. It changes with every publication."""
        self.is_released = False
        """Whether it has been told that we are through with its last version."""
        self.asker = asker
        self._table = table
        self._version: bytes | None = None

    @property
    def label(self) -> str:
        return self.client.label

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
        self.client.line.channel.is_eager = not asker.following
        data: bytes | memoryview
        ticket = asker.seeder.ticket if asker.seeder else ""
        done = messages.encode(last) if (last := asker.farewells.last(self.client.name, self.name)) else b""
        offer, data = await self._ask(Describe(self.name, step, base=asker.version, ticket=ticket, done=done), position)
        asker.farewells.forget(self.client.name, self.name)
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
            seeding = bool(whole and seeder and seeder.lasting)
            done = Done(self.name, self._version, keep, whole, seeding, secrets.randbits(62))
            self.asker.farewells.note(self.client.name, done)
            self.client.tell(done)
            self.is_released = True

    async def _ask(self, request: Describe, position: HowFar) -> tuple[Offer, memoryview]:
        health = self.standing.health
        async with self.client.errand(health, lambda: f"while waiting for the manifest, at {position()}") as errand:
            while True:
                answer, data = await errand.ask(request, _check_manifest_size)
                if not (excuse := self._excuse(request, answer)):
                    break
                health.note_fault(OSError(excuse))
                await trio.sleep(2 * TICK_S)
        health.note_progress()
        if not isinstance(answer, Offer):
            reject(answer)
        if request.step not in (None, answer.step):
            raise ProtocolError(f"the peer offered step {answer.step} when asked for step {request.step}.")
        self._table.answered(self.standing, answer.step)
        return answer, data

    def _excuse(self, request: Describe, answer: Message) -> str | None:
        """Why it is worth asking again, if it is."""
        code = answer.code if isinstance(answer, Failure) else None
        if code == messages.GONE:
            return "the version was gone. It keeps replacing its state: raise its keep_versions"
        is_back = self.standing.health.was_down and self._version and request.step is None and not self.asker.waits
        return "it is back, but has not published the state again" if code == messages.NO_STATE and is_back else None


def _check_manifest_size(_: Message, size: int) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise LimitExceededError(
            f"the peer offers a manifest of {format_bytes(size)}, and the limit is "
            f"{format_bytes(MAX_MANIFEST_BYTES)}. Have it publish the state in parts, under several names."
        )
