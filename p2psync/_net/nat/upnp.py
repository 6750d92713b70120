"""UPnP's Internet Gateway Device, through miniupnpc."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

from p2psync._net.nat.mapping import MappingError
from p2psync._text import printable
from p2psync._wire.address import Address

_DISCOVERY_MS = 500
# UPnP does not choose a free outside port for us.
_PORT_ATTEMPTS = 4
_DYNAMIC_PORTS = range(49152, 65536)


class Upnp:
    name = "UPnP"

    def __init__(self, port: int) -> None:
        self._port = self._outside_port = port
        self._router: Any = None

    def request(self, lifetime: int) -> tuple[Address, float]:
        with self._talking() as router:
            host = Address(router.externalipaddress(), 0)
            if host.ip is None:
                raise MappingError("the router has no outside address")
            self._add(router, lifetime)
        return host._replace(port=self._outside_port), lifetime

    def remove(self) -> None:
        with self._talking() as router:
            router.deleteportmapping(self._outside_port, "TCP")

    def _add(self, router: Any, lifetime: int) -> None:
        for attempts_left in reversed(range(_PORT_ATTEMPTS)):
            try:
                router.addportmapping(self._outside_port, "TCP", router.lanaddr, self._port, "p2psync", "", lifetime)
                return
            except Exception as error:
                if not attempts_left:
                    raise
                if "OnlyPermanentLeasesSupported" in str(error):
                    lifetime = 0
                else:
                    self._outside_port = secrets.choice(_DYNAMIC_PORTS)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[Any]:
        try:
            import miniupnpc
        except ImportError:
            raise MappingError("it needs another package: pip install miniupnpc") from None
        try:
            if self._router is None:
                router = miniupnpc.UPnP()
                router.discoverdelay = _DISCOVERY_MS
                router.discover()
                router.selectigd()
                self._router = router
            yield self._router
        except Exception as error:  # miniupnpc raises nothing more specific
            self._router = None  # a router that has restarted may listen elsewhere
            raise MappingError(f"no router granted it ({printable(error)})") from None
