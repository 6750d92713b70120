"""A node's async core: its parts, wired together. `AsyncNode` awaits it, and `api.Core` blocks on it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar

import trio

from p2psync import _torch
from p2psync._display import show_progress
from p2psync._errors import LimitExceededError, StalledError, SyncError, shortage, ungrouped
from p2psync._fetch.fetch import Fetch
from p2psync._fetch.line import Lines
from p2psync._fetch.peers import Peers
from p2psync._fetch.remote_peer import Asker, Farewells
from p2psync._fetch.request import Request
from p2psync._fetch.resources import Resources
from p2psync._fetch.seeding import Seeder
from p2psync._net.control.standing_link import StandingLink
from p2psync._net.network import Network
from p2psync._net.throttle import Throttle
from p2psync._node.gather import Gather, each
from p2psync._node.portal import InCaller
from p2psync._options import Settings, checked_name, checked_step, checked_timeout
from p2psync._report import Phase, Progress
from p2psync._serve.server import Server
from p2psync._staging import Stager, Streams
from p2psync._store.catalog import Catalog
from p2psync._store.disk_cache import DiskCache
from p2psync._store.served import Seed
from p2psync._store.store import MemoryCache
from p2psync._threads import run_sync
from p2psync._wire import aegis
from p2psync._wire.ticket import Ticket, parse_ticket, split_tickets

_HOUSEKEEPING_S = 1.0
_DRAIN_POLL_S = 0.1
# A loop that fetches or publishes again within this time finds its buffer warm. Otherwise it is given back.
_IDLE_BUFFER_S = 30.0

T = TypeVar("T")
Watch = Callable[[Phase, Progress], None]


@contextlib.contextmanager
def watching(request: Request) -> Iterator[Watch | None]:
    """One function for all that the request wants told of its progress, if anything."""
    with show_progress() if request.progress is True else contextlib.nullcontext(request.progress) as show:

        def watch(phase: Phase, progress: Progress) -> None:
            if callable(show):
                show(progress)
            if request.watch is not None:
                request.watch(phase, progress)

        yield watch if callable(show) or request.watch else None


def prepare_for_tensors() -> None:
    """Where torch is in use, import now all that transfers take. Later, that could deadlock or stall a step."""
    if _torch.in_use():
        _torch.require("a node")
        from p2psync import _bar  # noqa: F401
        from p2psync._node import with_torch  # noqa: F401


async def _at_once(function: Callable[[], object]) -> None:
    function()


class Engine:
    def __init__(self, settings: Settings) -> None:
        prepare_for_tensors()
        aegis.is_available()  # it imports its library, which the first handshake would do in the loop's thread
        self.stager = Stager(pinned_limit=settings.pinned_limit)
        self.catalog = Catalog(self.stager, settings.keep_versions)
        folder, limit = settings.cache_dir, settings.cache_limit
        cache = MemoryCache(self.stager, limit) if folder is None else DiskCache(folder, limit)
        try:
            self.network = Network(settings)
        except OSError as error:
            raise shortage(error) or error from None
        seeds: dict[bytes, Seed] = {}
        pace = None if settings.download_limit is None else Throttle(settings.download_limit).pacer()
        self._resources = Resources(
            stager=self.stager,
            cache=cache,
            network=self.network,
            seeds=seeds,
            seeders={},
            lines=Lines(settings, pace, self.network.spawn),
            stall_timeout=settings.stall_timeout,
            max_state_size=settings.max_state_size,
            reseed=settings.reseed,
        )
        self.server = Server(self.catalog, self.network.keyring, seeds, settings, self.network.spawn)
        self.listener = self.network.listener(self.server.serve)
        self._farewells = Farewells()
        self._process = os.getpid()
        self._closed = False
        self._operations: set[trio.CancelScope] = set()
        self._backstops: dict[Callable[[], object], weakref.ref[object]] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Serve while the block runs, then let go of everything. What the block raises comes out as it is."""
        raised: BaseException | None = None
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    self._token = trio.lowlevel.current_trio_token()
                    nursery.start_soon(self.network.run, self.listener)
                    nursery.start_soon(self._keep_house)
                    try:
                        await self.network.ready()
                        yield
                    except BaseException as error:  # the nursery would wrap it in a group
                        raised = error
                    self._closed = True
                    for scope in self._operations:
                        scope.cancel()
                    nursery.cancel_scope.cancel()
        except Exception as crash:  # of one of our tasks, which is what cancelled the block
            raised = crash
        finally:
            self._closed = True
            self.network.close()
            with trio.CancelScope(shield=True):
                try:
                    await run_sync(self._free_all)
                except LimitExceededError:  # no thread
                    self._free_all()
            if raised is not None:
                raise raised

    def soon(self, function: Callable[[], object]) -> None:
        """Have the loop call a function that cannot fail. Any thread may call this, and so may a finalizer."""
        if not self.in_forked_child:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(function)

    def when_dropped(self, owner: object, function: Callable[[], object]) -> Callable[[], object]:
        """Have the loop call a function once the owner is garbage. Returns a function that takes that back.

        An interrupt can skip any `with` or `finally`, and one that lands in a finalizer is lost. So the loop polls.
        """
        self._backstops[function] = weakref.ref(owner)
        return functools.partial(self._backstops.pop, function, None)

    async def _keep_house(self) -> None:
        while True:
            await trio.sleep(_HOUSEKEEPING_S)
            self._end_the_dropped()
            with contextlib.suppress(LimitExceededError):  # no thread, this time
                await run_sync(self._free_unused)  # freeing pinned memory waits for the GPU

    def _end_the_dropped(self) -> None:
        for function, owner in self._backstops.copy().items():
            if owner() is None and self._backstops.pop(function, None) is not None:
                function()

    def _free_unused(self) -> None:
        self.catalog.sweep()
        self.stager.trim(_IDLE_BUFFER_S)

    def _free_all(self) -> None:
        for name in [*self.catalog.names(), *self._resources.seeders]:
            self.unpublish(name)
        self._resources.cache.clear()
        self.stager.close()

    @property
    def in_forked_child(self) -> bool:
        return os.getpid() != self._process

    def check_usable(self) -> None:
        """Raises `SyncError` if the node is closed, or belongs to the parent process."""
        if self.in_forked_child:
            raise SyncError("this node belongs to the parent process. Open a new one after forking.")
        if self._closed:
            raise SyncError("this node is closed. Open a new one.")

    @contextlib.contextmanager
    def operation(self, timeout: float | None = None) -> Iterator[None]:
        """For trio code that must end when the node closes, which raises. The timeout only ends the block."""
        self.check_usable()
        with trio.CancelScope() as scope, trio.move_on_after(math.inf if timeout is None else timeout):
            self._operations.add(scope)
            try:
                yield
            finally:
                self._operations.remove(scope)
        if scope.cancelled_caught:
            raise SyncError("the node was closed while this was running.")

    def publish(self, state: object, step: int, name: str, streams: Streams) -> None:
        """Blocks for the copy."""
        self.check_usable()
        if self.catalog.is_live(checked_name(name)):
            raise ValueError(f"a TrainingSync serves the name {name!r}. Publish under another, or unpublish it first")
        self.catalog.publish(name, state, checked_step(step), streams)
        self.soon(self.server.published)

    def unpublish(self, name: str) -> None:
        """Also ends the seeding of that name."""
        self.catalog.unpublish(name)
        if seeder := self._resources.seeders.pop(name, None):
            seeder.close()

    def peers(self, request: Request, *, following: bool = False) -> Peers:
        self.check_usable()
        named = dict.fromkeys(parse_ticket(peer) if isinstance(peer, str) else peer for peer in request.peers)
        dialers = [self.network.dialer(peer) if isinstance(peer, Ticket) else peer for peer in named]
        seeder = self._seeder(request, following)
        asker = Asker(seeder=seeder, following=following, waits=bool(request.wait), farewells=self._farewells)
        return Peers(self._resources.lines, dialers, request.name, self._resources.stall_timeout, asker)

    def _seeder(self, request: Request, following: bool) -> Seeder | None:
        reseed, is_reachable = self._resources.reseed, self.network.addresses or self.network.registrations
        if request.seed and not reseed:
            raise ValueError("seed=True needs reseeding, which this node has turned off. Leave out reseed=False")
        if request.seed and not is_reachable:
            raise ValueError("seed=True needs a node that others can reach. Give it a listen address or a relay")
        if request.seed or (following and reseed and is_reachable):
            return Seeder(self.network, self._resources.seeds, lasting=request.seed)
        return None

    def resources(self, request: Request) -> Resources:
        return self._resources if request.cache is None else dataclasses.replace(self._resources, cache=request.cache)

    def new_fetch(self, request: Request) -> Fetch | Gather:
        """Call it in the user's thread, whose CUDA streams the fetch will respect."""
        peers = [one for peer in request.peers for one in (split_tickets(peer) if isinstance(peer, str) else [peer])]
        if len(peers) > 1 or request.rank is not None:
            known = len(peers) > len(request.peers) or request.rank is not None
            return Gather(self, dataclasses.replace(request, peers=peers), Streams.capture(), known_ranks=known)
        return Fetch(self.resources(request), self.peers(request), request, Streams.capture())

    async def download(self, fetch: Fetch | Gather, watch: Watch | None, in_caller: InCaller = _at_once) -> None:
        """`in_caller` runs `watch` in the user's thread."""
        with self.operation():
            await fetch.download(watch and (lambda *news: in_caller(functools.partial(watch, *news))))

    async def ask_each(self, request: Request, question: Callable[[Peers], Awaitable[T]]) -> list[T]:
        """All of the request's peers must answer."""
        ranks = [self.peers(dataclasses.replace(request, peers=[peer])) for peer in request.peers]
        with self.operation(request.timeout):
            try:
                return await each(ranks, question)
            finally:
                for peers in ranks:
                    peers.close(done=False)
        labels = ", ".join(peer.label for peers in ranks for peer in peers.named)
        raise StalledError(f"the timeout ran out while asking peer {labels} for its step.")

    async def compare(self, request: Request, run: Callable[[Peers, int | None], Awaitable[T]]) -> T:
        with self.operation(request.timeout):
            return await run(self.peers(request), request.step)
        raise StalledError(f"the timeout of {request.timeout:g} s ran out while comparing.")

    async def connect(self, ticket: str, *, offer_ticket: bool = False) -> StandingLink:
        """Keep a link open to a peer. One that is offered our ticket answers with receipts."""
        with self.operation():
            return await self.network.connect(parse_ticket(ticket), offer_ticket=offer_ticket)

    async def drain(self, timeout: float | None) -> None:
        with self.operation(timeout := checked_timeout(timeout)):
            while busy := self.server.busy_receivers():
                await trio.sleep(_DRAIN_POLL_S)
        if busy:
            raise StalledError(
                f"the timeout of {timeout:g} s ran out with peer {', '.join(busy)} still fetching. "
                "Drain again, or close the node to cut that short."
            )
