"""What `Node` and `AsyncNode` share: all that does not wait, and the reading of their arguments."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from p2psync import _torch
from p2psync._delivery.host_state import HostState
from p2psync._delivery.plan import Destination
from p2psync._fetch.request import Request
from p2psync._node.engine import Engine, prepare_for_tensors
from p2psync._node.follower import Follower
from p2psync._options import DEFAULT_NAME, checked_name, strings
from p2psync._report import Receiver
from p2psync._staging import Streams
from p2psync._torch import Device
from p2psync._wire.ticket import format_ticket

Strings = str | Iterable[str]
Destinations = Callable[[object], Destination]
"""Takes the state that was fetched before, or None."""


class Front:
    _engine: Engine

    @property
    def ticket(self) -> str:
        """This node's addresses, public key and swarm key, as one word. It is a secret."""
        return format_ticket(self._engine.network.ticket(self._engine.network.keyring.swarm_key))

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
        self._engine.check_usable()
        return self._engine.server.receivers(checked_name(name))

    def _follower(self, ticket: Strings, name: str, to: Destinations, rollback: bool, **options: Any) -> Follower:
        return Follower(self._engine, _request(ticket, name, **options), to, rollback=rollback)

    def _comparing(self, ticket: Strings, name: str, state: Any, **options: Any) -> Callable[[], Awaitable[list[str]]]:
        request = _request(ticket, name, **options)
        _torch.require("compare")
        from p2psync._node.with_torch import Comparison

        comparison = Comparison(state, self._engine.stager, Streams.capture())
        return functools.partial(self._engine.compare, request, comparison.run)


def _request(ticket: Strings, name: str, **options: Any) -> Request:
    return Request(peers=strings("the ticket", ticket), name=name, **options)


def fetch_request(ticket: Strings, name: str, to: Destinations, **options: Any) -> Request:
    return _request(ticket, name, destination=to(None), **options)


def destinations(into: Any, device: Device | str | int | None, include: Strings | None) -> Destinations:
    """What `fetch`'s options ask for."""
    patterns = None if include is None else strings("include", include)
    if patterns == []:
        raise ValueError("include is empty. Give at least one pattern, or None for the whole state")
    if into is not None and device is not None:
        raise ValueError("pass into= or device=, not both: into= writes to each target's own device")
    if into is None and device is None:
        prepare_for_tensors()
        return functools.partial(HostState, patterns)
    _torch.require("into=" if device is None else "device=")
    from p2psync._node.with_torch import InPlace, NewState, usable_device

    if device is None:
        return lambda _: InPlace(into, patterns)
    return functools.partial(NewState, usable_device(device), patterns)
