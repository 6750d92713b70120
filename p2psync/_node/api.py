"""The internal interface of a node: the only way into it from a front door.

    core = api.of(node)
    with core.prepare(Request(peers=[ticket], destination=plan)) as prepared:   # all that can fail
        fetched = prepared.commit()                                             # what cannot

Any thread but the node's own may call it, unless a method says otherwise. Every wait ends on Ctrl-C, and when the
node closes.
"""

from __future__ import annotations

import contextlib
import functools
import socket
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Protocol, TypeVar

import trio

from p2psync._errors import SyncError, ungrouped
from p2psync._fetch.fetch import Fetch
from p2psync._fetch.meter import Meter
from p2psync._fetch.request import CatchUp, ProgressOption, Request
from p2psync._net.dial.dialer import Dialer
from p2psync._net.dial.initiator import OpenSocket
from p2psync._node.engine import Engine, watching
from p2psync._node.follower import Follower
from p2psync._node.gather import Gather
from p2psync._node.portal import InCaller, Portal
from p2psync._node.step_search import StepSearch
from p2psync._options import Settings, checked_name, checked_step
from p2psync._report import Fetched, Phase
from p2psync._signals import uninterrupted
from p2psync._staging import Streams
from p2psync._store.catalog import Catalog
from p2psync._store.live import LiveSource, Patience, Position, Still, Torn
from p2psync._wire.control import Receipt
from p2psync._wire.ticket import Ticket, parse_ticket

__all__ = [
    "TICK_S",
    "CatchUp",
    "Core",
    "Meter",
    "Patience",
    "Phase",
    "Position",
    "Prepared",
    "ProgressOption",
    "Request",
    "StepSearch",
    "Still",
    "Torn",
    "of",
]

T = TypeVar("T")

# How often `run` calls its `tick`.
TICK_S = 0.1


class _Node(Protocol):
    _core: Core


def of(node: _Node) -> Core:
    return node._core


class Prepared:
    """One version, downloaded and verified. Nothing of the caller's has changed yet."""

    def __init__(self, fetch: Fetch | Gather) -> None:
        self._fetch = fetch
        self.step = fetch.step

    def commit(self) -> Fetched:
        """Deliver it, in the calling thread. No signal handler runs meanwhile."""
        with uninterrupted():
            return self._fetch.commit()


class Core:
    def __init__(self, settings: Settings, before_serving: Callable[[Catalog], object] = lambda _: None) -> None:
        self._engine = Engine(settings)
        before_serving(self._engine.catalog)
        try:
            self._portal = Portal(self._engine.running)
        except SyncError:
            self._engine.network.close()
            raise
        self.close_hooks: set[Callable[[], Awaitable[object]]] = set()
        """What `close` awaits while the lanes are still open. Each must bound its own waits."""
        self.settings = settings
        self.stager = self._engine.stager
        self.catalog = self._engine.catalog
        self.network, self.server = self._engine.network, self._engine.server
        """For the layers below, such as `_collectives`, that a front door puts together."""
        self.check_usable, self.connect = self._engine.check_usable, self._engine.connect

    @property
    def in_forked_child(self) -> bool:
        return self._engine.in_forked_child

    def close(self) -> None:
        if self.in_forked_child:
            return
        try:
            while self.close_hooks:
                with contextlib.suppress(SyncError):
                    self.run(self.close_hooks.pop())
        finally:
            self._portal.close()

    # Fetching

    @contextlib.contextmanager
    def prepare(self, request: Request) -> Iterator[Prepared]:
        """Download and verify. If the block ends without `commit`, the chunks are kept for the next request."""
        with self._engine.new_fetch(request) as fetch:
            self._download(fetch, request)
            yield Prepared(fetch)

    def fetch(self, request: Request) -> Fetched:
        with self.prepare(request) as prepared:
            return prepared.commit()

    def follow(self, request: Request) -> Generator[Fetched, None, None]:
        """The current version and then each newer one, all to the request's destination."""
        return self._versions(Follower(self._engine, request, lambda _: request.destination, rollback=True))

    def _versions(self, follower: Follower) -> Generator[Fetched, None, None]:
        try:
            while True:
                follower.look()
                with follower.next_fetch() as fetch:
                    self._download(fetch, follower.request)
                    with uninterrupted():
                        fetched = follower.commit(fetch)
                if fetched is not None:
                    yield fetched
        finally:
            self._engine.soon(follower.close)

    def peek(self, request: Request) -> int:
        """The highest step that one of the request's peers would give, at no cost to them. All must answer."""
        return max(self.run(lambda: self._engine.ask_each(request, lambda peers: peers.peek(request.step))))

    def reserve(self, request: Request) -> None:
        """Have each of the request's peers take its snapshot of the step, and hold it for this node."""
        self.run(lambda: self._engine.ask_each(request, lambda peers: peers.reserve(request.step)))

    def _download(self, fetch: Fetch | Gather, request: Request) -> None:
        with watching(request) as watch:
            self._portal.call(functools.partial(self._engine.download, fetch, watch))

    # Serving

    def publish(self, name: str, state: object, step: int) -> None:
        """Copy the state, on the calling thread's streams, and make it current."""
        with uninterrupted("the copy"):
            self._engine.publish(state, checked_step(step), name, Streams.capture())

    def serve_live(self, name: str, source: LiveSource, *, max_lag: int | None = None) -> None:
        """Serve a state that is copied only when a peer asks for it, in place of whatever had that name."""
        self.check_usable()
        self.catalog.serve_live(checked_name(name), source, max_lag=max_lag)

    def unpublish(self, name: str) -> None:
        """Stop serving a name, live or published. A closed node allows it too."""
        with uninterrupted("the freeing of a state"):
            self._engine.unpublish(name)

    def grant(self, name: str) -> bytes:
        """A new key that opens only the state of this name. The node's own thread may call it too."""
        return self._engine.network.keyring.grant(name)

    def revoke(self, key: bytes) -> None:
        self._engine.network.keyring.revoke(key)

    def ticket(self, key: bytes | None) -> Ticket:
        """This node's addresses and public key, with a grant or with no key."""
        return self._engine.network.ticket(key)

    @property
    def is_idle(self) -> bool:
        """Whether no peer has a lane open to this node."""
        return self._engine.server.is_idle

    # The node's trio loop

    def run(self, work: Callable[[], Awaitable[T]], tick: Callable[[], object] | None = None) -> T:
        """Wait for trio code. Meanwhile `tick` is called in this thread, and what it raises ends the wait."""

        async def keep_ticking(in_caller: InCaller) -> None:
            while tick is not None:
                await trio.sleep(TICK_S)
                await in_caller(tick)

        async def main(in_caller: InCaller) -> T:
            with self._engine.operation(), ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(keep_ticking, in_caller)
                    result = await work()
                    nursery.cancel_scope.cancel()
            return result

        self.check_usable()
        return self._portal.call(main)

    def spawn(self, work: Callable[[], Awaitable[object]]) -> None:
        """Start trio code that runs until it returns or the node closes. Any thread may call it, and none waits."""
        self.check_usable()
        self._engine.soon(functools.partial(self.network.spawn, work))

    # Reaching peers

    def dialer(self, ticket: Ticket, *, tunnel: OpenSocket | None = None) -> Dialer:
        """`tunnel` opens a stream whose far end the peer passes to `admit_tunnel`."""
        return self._engine.network.dialer(ticket, tunnel=tunnel)

    async def admit_tunnel(self, sock: socket.socket, host: str) -> None:
        """Take over a connected socket, and serve it to its end if it proves to be a peer's."""
        await self._engine.listener.admit(sock, host, "tunnel")

    def note_outside_host(self, host: str) -> None:
        """Somebody has seen this node's connections come from this IP address."""
        self._engine.network.note_outside_host(host)

    async def first_offer(self) -> str:
        """The ticket of the first peer to connect and offer one."""
        return await self._engine.network.inbound.first_ticket()

    async def send_receipt(self, ticket: str, receipt: Receipt) -> None:
        """To a peer that offered its ticket. Waits for its link, and for a new one if that breaks."""
        while True:
            link = await self._engine.network.inbound.wait_for(parse_ticket(ticket).public_key)
            with contextlib.suppress(SyncError):
                return await link.send_receipt(receipt)
