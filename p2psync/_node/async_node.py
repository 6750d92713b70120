"""The node, for trio programs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Unpack

import torch

from p2psync._fetch.compare import Comparison
from p2psync._fetch.fetch import Fetch
from p2psync._fetch.request import CatchUp, ProgressOption, Request
from p2psync._node.engine import Engine, destination_for, destinations, watching
from p2psync._node.follower import Background, Follower
from p2psync._node.gather import Gather
from p2psync._node.subscription import AsyncSubscription
from p2psync._options import DEFAULT_NAME, NodeOptions, Settings, checked_name, strings
from p2psync._report import Fetched, Phase, Progress, Receiver
from p2psync._signals import uninterrupted
from p2psync._staging import Streams
from p2psync._threads import run_sync
from p2psync._wire.ticket import parse_ticket


class NodeBase:
    """What the two kinds of node have in common."""

    _engine: Engine

    @property
    def ticket(self) -> str:
        """This node's addresses, public key and swarm key, as one word. It is a secret."""
        return self._engine.ticket

    @property
    def key(self) -> str:
        """The swarm key in hex. A node with the same key can fetch by `host:port`. It is a secret."""
        return self._engine.network.keyring.swarm_key.hex()

    @property
    def addresses(self) -> list[str]:
        """The `host:port` addresses in the ticket."""
        return [str(address) for address in self._engine.network.addresses]

    def receivers(self, name: str = DEFAULT_NAME) -> list[Receiver]:
        """The peers that have fetched this state lately, with the step that each holds and the one that it fetches."""
        return self._engine.receivers(name)

    def _follower(
        self,
        ticket: str | Iterable[str],
        into: Any,
        device: torch.device | str | int | None,
        include: str | Iterable[str] | None,
        rollback: bool,
        **options: Any,
    ) -> Follower:
        request = Request(peers=strings("the ticket", ticket), **options)
        return Follower(self._engine, request, destinations(into, device, include), rollback=rollback)

    def _comparing(self, ticket: str | Iterable[str], state: Any, **options: Any) -> Callable[[], Awaitable[list[str]]]:
        request = Request(peers=strings("the ticket", ticket), **options)
        return functools.partial(
            self._engine.compare, request, Comparison(state, self._engine.stager, Streams.capture())
        )


class AsyncNode(NodeBase):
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
        with self._engine.operation():
            await self._engine.network.connect(parse_ticket(ticket))

    async def fetch(
        self,
        ticket: str | Iterable[str],
        *,
        name: str = DEFAULT_NAME,
        into: Any = None,
        device: torch.device | str | int | None = None,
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
        request = Request(
            peers=strings("the ticket", ticket),
            destination=destination_for(into, device, include),
            name=name,
            step=step,
            catch_up=catch_up,
            timeout=timeout,
            progress=progress,
            wait=wait,
            seed=seed,
        )
        with self._engine.new_fetch(request) as fetch:
            await self._download(fetch, request)
            with uninterrupted():
                return await run_sync(fetch.commit)

    @contextlib.asynccontextmanager
    async def follow(
        self,
        ticket: str | Iterable[str],
        *,
        name: str = DEFAULT_NAME,
        into: Any = None,
        device: torch.device | str | int | None = None,
        include: str | Iterable[str] | None = None,
        timeout: float | None = None,
        progress: ProgressOption = False,
        wait: bool = False,
        seed: bool = False,
        rollback: bool = True,
    ) -> AsyncIterator[AsyncIterator[Fetched]]:
        """Gives an iterator of ever newer versions. See `Node.follow`. A cancelled step of it can be taken again."""
        follower = self._follower(
            ticket, into, device, include, rollback, name=name, wait=wait, seed=seed, timeout=timeout, progress=progress
        )

        async def next_version() -> Fetched:
            while True:
                follower.look()
                with follower.next_fetch() as fetch:
                    await self._download(fetch, follower.request)
                    with uninterrupted():
                        fetched = await run_sync(follower.commit, fetch)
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
        device: torch.device | str | int | None = None,
        include: str | Iterable[str] | None = None,
        wait: bool = False,
        seed: bool = False,
        rollback: bool = True,
    ) -> AsyncIterator[AsyncSubscription]:
        """Download each new version in the background while the block runs. See `Node.subscribe`."""
        background = Background(
            self._engine, self._follower(ticket, into, device, include, rollback, name=name, wait=wait, seed=seed)
        )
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
        with self._engine.operation():
            return await self._comparing(ticket, state, name=name, step=step, timeout=timeout)()

    async def drain(self, timeout: float | None = None) -> None:
        """Return once no peer is fetching from this node. See `Node.drain`."""
        with self._engine.operation():
            await self._engine.drain(timeout)

    async def _download(self, fetch: Fetch | Gather, request: Request) -> None:
        with watching(request) as watch, self._engine.operation():

            async def notify(phase: Phase, progress: Progress) -> None:
                assert watch is not None
                watch(phase, progress)

            await fetch.download(notify if watch else None)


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
