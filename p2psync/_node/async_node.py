"""The node, for trio programs."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar, Unpack

from p2psync import _torch
from p2psync._fetch.fetch import Fetch
from p2psync._fetch.request import CatchUp, ProgressOption, Request
from p2psync._node.engine import Engine, watching
from p2psync._node.follower import Background
from p2psync._node.front import Front, destinations, fetch_request
from p2psync._node.gather import Gather
from p2psync._node.subscription import AsyncSubscription
from p2psync._options import DEFAULT_NAME, NodeOptions, Settings, checked_name
from p2psync._report import Fetched
from p2psync._signals import uninterrupted
from p2psync._staging import Streams
from p2psync._threads import run_sync
from p2psync._torch import Device

F = TypeVar("F", bound=Fetch | Gather)
T = TypeVar("T")


class AsyncNode(Front):
    """Serves states and fetches them. `open_node` makes one."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def publish(self, state: Any, *, step: int = 0, name: str = DEFAULT_NAME) -> None:
        """Copy a nested state and make it the current version. Returns once the tensors may change again.

        Cancellation is deferred once the copy has begun. A state that is refused changes nothing.
        """
        with uninterrupted("the copy"):
            await run_sync(self._engine.publish, state, step, name, Streams.capture())

    async def unpublish(self, name: str = DEFAULT_NAME) -> None:
        """Stop serving every version of a state, and free them. An unknown name is no error."""
        self._engine.check_usable()
        await run_sync(self._engine.unpublish, checked_name(name))

    async def connect(self, ticket: str) -> None:
        """Keep a connection open to a peer, so that it can fetch from this node although it cannot dial it."""
        await self._engine.connect(ticket)

    async def fetch(
        self,
        ticket: str | Iterable[str],
        *,
        name: str = DEFAULT_NAME,
        into: Any = None,
        device: Device | str | int | None = None,
        step: int | None = None,
        include: str | Iterable[str] | None = None,
        timeout: float | None = None,
        progress: ProgressOption = False,
        catch_up: CatchUp = False,
        wait: bool = False,
        seed: bool = False,
    ) -> Fetched:
        """Fetch exactly one verified version of a state. See `Node.fetch` for the arguments.

        Cancellation leaves `into` untouched and keeps the chunks for the next fetch. It is deferred once
        the final copy has begun, so the call then returns as usual.
        """
        to = destinations(into, device, include)
        request = fetch_request(
            ticket, name, to, step=step, timeout=timeout, progress=progress, catch_up=catch_up, wait=wait, seed=seed
        )
        return await self._deliver(self._engine.new_fetch(request), request, lambda fetch: fetch.commit())

    @contextlib.asynccontextmanager
    async def follow(
        self,
        ticket: str | Iterable[str],
        *,
        name: str = DEFAULT_NAME,
        into: Any = None,
        device: Device | str | int | None = None,
        include: str | Iterable[str] | None = None,
        timeout: float | None = None,
        progress: ProgressOption = False,
        wait: bool = False,
        seed: bool = False,
        rollback: bool = True,
    ) -> AsyncIterator[AsyncIterator[Fetched]]:
        """Gives an iterator of ever newer versions. See `Node.follow`. A cancelled step of it can be taken again."""
        to = destinations(into, device, include)
        follower = self._follower(ticket, name, to, rollback, wait=wait, seed=seed, timeout=timeout, progress=progress)

        async def next_version() -> Fetched:
            while True:
                follower.look()
                fetched = await self._deliver(follower.next_fetch(), follower.request, follower.commit)
                if fetched is not None:
                    return fetched

        try:
            yield _Repeat(next_version)
        finally:
            follower.close()

    @contextlib.asynccontextmanager
    async def subscribe(
        self,
        ticket: str | Iterable[str],
        *,
        name: str = DEFAULT_NAME,
        into: Any = None,
        device: Device | str | int | None = None,
        include: str | Iterable[str] | None = None,
        wait: bool = False,
        seed: bool = False,
        rollback: bool = True,
    ) -> AsyncIterator[AsyncSubscription]:
        """Download each new version in the background while the block runs. See `Node.subscribe`."""
        _torch.expect()
        follower = self._follower(ticket, name, destinations(into, device, include), rollback, wait=wait, seed=seed)
        background = Background(self._engine, follower)
        self._engine.network.spawn(background.run)
        try:
            yield AsyncSubscription(background)
        finally:
            await background.close()

    async def compare(
        self,
        ticket: str | Iterable[str],
        state: Any,
        *,
        name: str = DEFAULT_NAME,
        step: int | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        """The dotted paths at which `state` differs from the peer's. See `Node.compare`."""
        return await self._comparing(ticket, name, state, step=step, timeout=timeout)()

    async def drain(self, timeout: float | None = None) -> None:
        """Return once no peer is fetching from this node. See `Node.drain`."""
        await self._engine.drain(timeout)

    async def _deliver(self, fetch: F, request: Request, commit: Callable[[F], T]) -> T:
        with fetch:
            with watching(request) as watch:
                await self._engine.download(fetch, watch)
            with uninterrupted():
                return await run_sync(commit, fetch)


class _Repeat(AsyncIterator[Fetched]):
    """Unlike an async generator, it outlives an exception or a cancellation."""

    def __init__(self, step: Callable[[], Awaitable[Fetched]]) -> None:
        self._step = step

    async def __anext__(self) -> Fetched:
        return await self._step()


@contextlib.asynccontextmanager
async def open_node(**options: Unpack[NodeOptions]) -> AsyncIterator[AsyncNode]:
    """Run a node for the length of an `async with` block. See `Node` for the options."""
    engine = Engine(Settings(**options))
    async with engine.running():
        yield AsyncNode(engine)
