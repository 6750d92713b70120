"""Keeping a port mapped for as long as the node runs."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence

import trio

from p2psync._net.local_addresses import LocalAddresses
from p2psync._net.nat.mapping import Mapper, MappingError
from p2psync._net.nat.pcp import NatPmp, Pcp
from p2psync._net.nat.upnp import Upnp

logger = logging.getLogger("p2psync")

PROTOCOLS: Sequence[Callable[[int], Mapper]] = (Pcp, NatPmp, Upnp)
# How long the mapping outlives a process that was killed.
LIFETIME_S = 600
# Far more often than the lifetime needs, so that a restarted router forwards again within the stall timeout.
RENEW_S = 20.0
_MIN_RENEW_S = 0.5
# The longest that closing a node waits for the router.
_REMOVAL_S = 3.0

REMEDY = "Turn on UPnP or NAT-PMP in the router, or forward the port by hand. Behind carrier-grade NAT, use a relay."


class MappingKeeper:
    def __init__(self, whereabouts: LocalAddresses) -> None:
        self._whereabouts = whereabouts
        self._mappers = [protocol(whereabouts.port) for protocol in PROTOCOLS]
        self._stop = threading.Event()
        self.tried = trio.Event()
        self.granted_by: Mapper | None = None
        self.problem: str | None = None

    async def run(self) -> None:
        """Until cancelled, and then removes the mapping."""
        token, ended = trio.lowlevel.current_trio_token(), trio.Event()

        def announce(event: trio.Event) -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(event.set)

        def keep() -> None:
            try:
                self._keep(lambda: announce(self.tried))
            finally:
                announce(ended)

        # One thread from start to end: a node may be closed at exit, when Python starts no new ones.
        threading.Thread(target=keep, name="p2psync port mapping", daemon=True).start()
        try:
            await trio.sleep_forever()
        finally:
            self._stop.set()
            with trio.move_on_after(_REMOVAL_S, shield=True):
                await ended.wait()

    def _keep(self, tried: Callable[[], None]) -> None:
        pause = 0.0
        while not self._stop.wait(pause):
            pause = max(min(self._renew() / 2, RENEW_S), _MIN_RENEW_S)
            tried()
        if self.granted_by is not None:
            with contextlib.suppress(MappingError):
                self.granted_by.remove()

    def _renew(self) -> float:
        """Returns the seconds for which the mapping holds."""
        reasons = []
        for mapper in sorted(self._mappers, key=lambda mapper: mapper is not self.granted_by):
            if self._stop.is_set():
                return 0
            try:
                self._whereabouts.mapped, lifetime = mapper.request(LIFETIME_S)
            except MappingError as error:
                reasons.append(f"{mapper.name}: {error}")
            else:
                self.granted_by, self.problem = mapper, None
                return lifetime
        problem = "; ".join(reasons) + "."
        if self.problem is None:
            logger.warning("p2psync cannot map its port, and keeps trying. %s %s", problem, REMEDY)
        self.problem = problem
        return LIFETIME_S
