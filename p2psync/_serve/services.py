"""Services: what a lane can be used for besides fetching states, such as averaging."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Collection

from p2psync._net.keyring import Keyring
from p2psync._net.lane import Lane

Handler = Callable[[bytes, Lane], Awaitable[None]]
"""Serves a lane to its end, in the trio thread. It is told which member the lane speaks for."""


@dataclasses.dataclass(eq=False)
class _Service:
    handler: Handler
    grants_only: bool
    lanes: set[Lane] = dataclasses.field(default_factory=set)
    closed: bool = False

    async def serve(self, member: bytes, lane: Lane) -> None:
        self.lanes.add(lane)
        try:
            if not self.closed:
                await self.handler(member, lane)
        finally:
            self.lanes.remove(lane)


class Services:
    """A lane reaches a service under a grant for it, or by sending `Open` under the swarm key or an invitation.

    It is admitted and paced like any other. Any thread may use this class.
    """

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self._services: dict[str, _Service] = {}
        self._grants: dict[bytes, tuple[str, bytes]] = {}
        self._invited: dict[bytes, Collection[str]] = {}

    def register(self, name: str, handler: Handler, *, grants_only: bool = False) -> None:
        service = _Service(handler, grants_only)
        if self._services.setdefault(name, service) is not service:
            raise ValueError(f"this node already has a service named {name!r}. Close that one first")

    def unregister(self, name: str) -> None:
        """Its lanes are closed, and its grants revoked."""
        if service := self._services.pop(name, None):
            service.closed = True
            for lane in service.lanes.copy():
                lane.abort()
        for key, (granted, _) in self._grants.copy().items():
            if granted == name:
                self._keyring.revoke(key)

    def grant(self, name: str, member: bytes) -> bytes:
        """A key whose lanes go straight to the service, and speak for `member`. It opens no state."""
        key = self._keyring.grant("")
        self._grants[key] = (name, member)
        return key

    def invite(self, names: Collection[str], key: bytes | None = None) -> bytes:
        """A key under which lanes may `Open` these services until it is revoked, also later ones of the same names.

        It opens no state.
        """
        key = self._keyring.grant("", key)
        self._invited[key] = names
        return key

    def revoke(self, key: bytes) -> None:
        """The lanes that are open under it are closed."""
        self._keyring.revoke(key)

    def forget(self, key: bytes) -> None:
        self._grants.pop(key, None)
        self._invited.pop(key, None)

    def granted(self, key: bytes) -> Callable[[Lane], Awaitable[None]] | None:
        grant = self._grants.get(key)
        service = self._services.get(grant[0]) if grant else None
        return functools.partial(service.serve, grant[1]) if grant and service else None

    def opened(self, name: str, lane: Lane) -> Callable[[Lane], Awaitable[None]] | None:
        """Such a lane speaks for the static key of its peer."""
        service = self._services.get(name)
        is_welcome = lane.key == self._keyring.swarm_key or name in self._invited.get(lane.key, ())
        if service is None or service.grants_only or not is_welcome:
            return None
        return functools.partial(service.serve, lane.peer_key)
