"""The parts of a node, wired together. `AsyncNode`, `Node` and the integrations are fronts for this."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

import torch
import trio

from p2psync._errors import SyncError
from p2psync._net.dialer import Dialer
from p2psync._net.network import Network
from p2psync._options import Settings, checked_name, checked_step, strings
from p2psync._staging import Stager, Streams
from p2psync._state.catalog import Catalog
from p2psync._state.delivery import CPU, Destination, NewState
from p2psync._state.disk_cache import DiskCache
from p2psync._state.in_place import InPlace
from p2psync._state.store import Cache, MemoryCache
from p2psync._transfer.fetch import Fetch, Resources
from p2psync._transfer.server import Server
from p2psync._wire.ticket import format_ticket, parse_ticket

_HOUSEKEEPING_S = 1.0
# A loop that fetches or publishes again within this time finds its buffer warm. Otherwise it is given back.
_IDLE_BUFFER_S = 30.0


def destination_for(
    into: Any, device: torch.device | str | int | None, include: str | Iterable[str] | None
) -> Destination:
    """What `fetch`'s options ask for."""
    patterns = None if include is None else strings("include", include)
    if patterns == []:
        raise ValueError("include is empty. Give at least one pattern, or None for the whole state")
    if into is not None:
        if device is not None:
            raise ValueError("pass into= or device=, not both: into= writes to each target's own device")
        return InPlace(into, patterns)
    if device is None:
        return NewState(CPU, patterns)
    try:
        # This also turns "cuda" into the calling thread's current device.
        return NewState(torch.empty(0, device=device).device, patterns)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device={device!r} cannot be used: {str(error).splitlines()[0]}") from None


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.stager = Stager(pinned_limit=settings.pinned_limit)
        self.catalog = Catalog(self.stager, settings.keep_versions)
        self._cache: Cache = (
            MemoryCache(self.stager, settings.cache_limit)
            if settings.cache_dir is None
            else DiskCache(settings.cache_dir, settings.cache_limit)
        )
        self._resources = Resources(self.stager, self._cache, settings.stall_timeout, settings.max_state_size)
        self.network = Network(settings)
        server = Server(self.catalog, self.network.keyring.may_read, settings.stall_timeout, settings.upload_limit)
        self.listener = self.network.listener(server.serve)
        self._process = os.getpid()
        self._closed = False
        self._operations: set[trio.CancelScope] = set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Serve while the block runs, then let go of everything. What the block raises comes out as it is."""
        raised = None
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.network.run, self.listener)
                nursery.start_soon(self._keep_house)
                try:
                    yield
                except BaseException as error:  # the nursery would wrap it in a group
                    raised = error
                self._closed = True
                for scope in self._operations:
                    scope.cancel()
                nursery.cancel_scope.cancel()
        finally:
            self._closed = True
            self.network.close()
            for name in self.catalog.names():
                self.catalog.unpublish(name)
            self._cache.clear()
            self.stager.close()
            if raised is not None:
                raise raised

    async def _keep_house(self) -> None:
        while True:
            await trio.sleep(_HOUSEKEEPING_S)
            self.catalog.sweep()
            self.stager.trim(_IDLE_BUFFER_S)

    @property
    def in_forked_child(self) -> bool:
        return os.getpid() != self._process

    def check_usable(self) -> None:
        if self.in_forked_child:
            raise SyncError("this node belongs to the parent process. Open a new one after forking.")
        if self._closed:
            raise SyncError("this node is closed. Open a new one.")

    @contextlib.contextmanager
    def operation(self) -> Iterator[None]:
        """For trio code that must end when the node closes."""
        self.check_usable()
        with trio.CancelScope() as scope:
            self._operations.add(scope)
            try:
                yield
            finally:
                self._operations.remove(scope)
        if scope.cancelled_caught:
            raise SyncError("the node was closed while this was running.")

    @property
    def ticket(self) -> str:
        return format_ticket(self.network.ticket(self.network.keyring.swarm_key))

    def publish(self, state: object, step: int, name: str, streams: Streams) -> None:
        """Blocks for the copy."""
        self.check_usable()
        self.catalog.publish(checked_name(name), state, checked_step(step), streams)

    def unpublish(self, name: str) -> None:
        self.check_usable()
        self.catalog.unpublish(checked_name(name))

    def dialers(self, peers: str | Iterable[str]) -> list[Dialer]:
        tickets = dict.fromkeys(parse_ticket(text) for text in strings("the ticket", peers))
        if not tickets:
            raise ValueError("the list of tickets is empty. Give at least one")
        return [self.network.dialer(ticket) for ticket in tickets]

    def new_fetch(self, dialers: Sequence[Dialer], destination: Destination, name: str, step: int | None) -> Fetch:
        """Call it in the user's thread, whose CUDA streams the fetch will respect."""
        self.check_usable()
        step = None if step is None else checked_step(step)
        return Fetch(self._resources, dialers, checked_name(name), step, destination, Streams.capture())
