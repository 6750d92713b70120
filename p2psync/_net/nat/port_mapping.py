"""Keeping a port mapped for as long as the node runs."""

from __future__ import annotations

import contextlib
import ipaddress
import logging
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import trio
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from p2psync._errors import LimitExceededError, out_of_threads
from p2psync._net.interfaces import BOOT_ID
from p2psync._net.local_addresses import LocalAddresses
from p2psync._net.nat.mapping import Mapper, MappingError
from p2psync._net.nat.pcp import NatPmp, Pcp
from p2psync._net.nat.upnp import Upnp
from p2psync._wire.address import Address

logger = logging.getLogger("p2psync")

PROTOCOLS: Sequence[Callable[[int, bytes], Mapper]] = (Pcp, NatPmp, Upnp)
# How long the mapping outlives a process that was killed.
LIFETIME_S = 600
# Far more often than the lifetime needs, so that a restarted router forwards again within the stall timeout.
RENEW_S = 20.0
_MIN_RENEW_S = 0.5
# How often an unanswered request is looked after.
_LISTEN_S = 0.1
# The longest that closing a node waits for the router.
_REMOVAL_S = 3.0
# Where carriers number the inside of their NAT (RFC 6598).
CARRIER_SPACE = ipaddress.ip_network("100.64.0.0/10")

REMEDY = "Turn on UPnP or NAT-PMP in the router, or forward the port by hand. Behind carrier-grade NAT, use a relay."


def lasting_secret(static: X25519PrivateKey, identity: Path | None) -> bytes:
    """Either one outlasts a process that is killed."""
    return BOOT_ID.encode() if BOOT_ID and not identity else static.private_bytes_raw()


class MappingKeeper:
    def __init__(self, local: LocalAddresses, secret: bytes) -> None:
        """`secret` is the same after a restart."""
        self._local = local
        self._mappers = [protocol(local.port, secret) for protocol in PROTOCOLS]
        self._stop = threading.Event()
        self.tried = trio.Event()
        self.granted_by: Mapper | None = None
        self.address: Address | None = None
        """What the router forwards. That may be behind another NAT."""
        self._expires = 0.0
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
        while True:
            try:
                threading.Thread(target=keep, name="p2psync port mapping", daemon=True).start()
                break
            except RuntimeError:
                self._note(str(out_of_threads()), remedy="")
                self.tried.set()
                await trio.sleep(RENEW_S)
        try:
            await trio.sleep_forever()
        finally:
            self._stop.set()
            with trio.move_on_after(_REMOVAL_S, shield=True):
                await ended.wait()

    def _keep(self, tried: Callable[[], None]) -> None:
        while not self._stop.is_set():
            pause = max(min(self._renew() / 2, RENEW_S), _MIN_RENEW_S)
            tried()
            self._pause(pause)
        self._remove()
        for mapper in self._mappers:
            if mapper.is_pending:  # the router may have granted it, and its answer been lost
                _remove(mapper)

    def _pause(self, seconds: float) -> None:
        """A late answer ends it early."""
        deadline, pending = time.monotonic() + seconds, [mapper for mapper in self._in_use() if mapper.is_pending]
        while (left := deadline - time.monotonic()) > 0:
            if self._stop.wait(min(left, _LISTEN_S) if pending else left):
                return
            with contextlib.suppress(LimitExceededError):
                if any(mapper.pursue() for mapper in pending):
                    return

    def _in_use(self) -> list[Mapper]:
        """While a mapping holds, an error may pass. Another protocol would move the port that is in the tickets."""
        return [self.granted_by] if self.granted_by else self._mappers

    def _renew(self) -> float:
        """Returns the seconds for which the mapping holds."""
        if time.monotonic() >= self._expires:
            self._remove()
        reasons = []
        for mapper in self._in_use():
            if self._stop.is_set():
                return 0
            try:
                address, lifetime = mapper.request(LIFETIME_S)
            except MappingError as error:
                reasons.append(f"{mapper.name}: {error}")
            except LimitExceededError as error:
                self._note(str(error), remedy="")
                return LIFETIME_S
            else:
                self.granted_by, self.problem, self._expires = mapper, None, time.monotonic() + lifetime
                self._announce(address)
                return lifetime
        if self.granted_by is not None:
            logger.debug("cannot renew the port mapping for now. %s", reasons[0])
            return self._expires - time.monotonic()
        self._note("; ".join(reasons) + ".", REMEDY)
        return LIFETIME_S

    def _announce(self, address: Address) -> None:
        ip = address.ip
        if ip and not ip.is_global and address != self.address:
            logger.warning(
                "p2psync mapped its port to %s, but that is behind another NAT, so peers on the internet cannot "
                "reach it. Forward the port on the outer router too. Behind carrier-grade NAT, use a relay.",
                address,
            )
        self.address = address
        # A private address still serves the neighbours behind the outer router. A carrier's serves nobody.
        self._local.mapped = None if ip is None or ip.is_unspecified or ip in CARRIER_SPACE else address

    def _remove(self) -> None:
        mapper, self.granted_by, self.address, self._local.mapped = self.granted_by, None, None, None
        if mapper is not None:
            _remove(mapper)

    def _note(self, problem: str, remedy: str) -> None:
        if self.problem is None:
            logger.warning("p2psync cannot map its port, and keeps trying. %s", f"{problem} {remedy}".strip())
        self.problem = problem


def _remove(mapper: Mapper) -> None:
    with contextlib.suppress(MappingError, LimitExceededError):  # it expires anyway
        mapper.remove()
