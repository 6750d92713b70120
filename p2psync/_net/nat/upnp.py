"""UPnP's Internet Gateway Device, through miniupnpc."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from p2psync._net.nat.mapping import Mapper, MappingError
from p2psync._text import printable
from p2psync._wire.address import Address

_DISCOVERY_MS = 500
# UPnP does not choose a free outside port for us.
_ATTEMPTS = 5
_DYNAMIC_PORTS = range(49152, 65536)


class Upnp(Mapper):
    name = "UPnP"

    def __init__(self, port: int, secret: bytes) -> None:
        self._port = self._outside_port = port
        self._router: Any = None
        self._granted = False

    def request(self, lifetime: int) -> tuple[Address, float]:
        with self._talking() as router:
            host = Address(router.externalipaddress(), 0)
            if host.ip is None:
                raise MappingError("the router has no outside address")
            self._add(router, lifetime)
        self._granted = True
        return host._replace(port=self._outside_port), lifetime

    def remove(self) -> None:
        with self._talking() as router:
            if self._holder(router) == (router.lanaddr, self._port):
                router.deleteportmapping(self._outside_port, "TCP")

    def _add(self, router: Any, lifetime: int) -> None:
        """Routers differ in how they refuse a port, so it is their table that says whether to move to another."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                router.addportmapping(self._outside_port, "TCP", router.lanaddr, self._port, "p2psync", "", lifetime)
                return
            except Exception as error:
                if attempt == _ATTEMPTS:
                    raise
                if "OnlyPermanentLeasesSupported" in str(error):  # the specification's name for error 725
                    lifetime = 0
                    continue
            holder = self._holder(router)
            taken = holder not in (None, (router.lanaddr, self._port))
            # A port that is free, but refused twice and never granted, is one that the router keeps for itself.
            if taken or (holder is None and attempt > 1 and not self._granted):
                self._outside_port = secrets.choice(_DYNAMIC_PORTS)

    def _holder(self, router: Any) -> tuple[str, int] | None:
        """Where the router forwards our outside port."""
        entry = router.getspecificportmapping(self._outside_port, "TCP")
        return None if entry is None else (entry[0], entry[1])

    @contextlib.contextmanager
    def _talking(self) -> Iterator[Any]:
        self._router = self._router or _discover()
        try:
            yield self._router
        except MappingError:
            raise
        except Exception as error:  # miniupnpc raises nothing more specific
            self._router = None  # a router that has restarted may listen elsewhere
            raise MappingError(f"the router refused ({printable(error)})") from None


def _discover() -> Any:
    try:
        import miniupnpc
    except ImportError:
        raise MappingError("it needs another package: pip install miniupnpc") from None
    router = miniupnpc.UPnP()
    router.discoverdelay = _DISCOVERY_MS
    try:
        router.discover()
        control = urlsplit(router.selectigd())
    except Exception:  # its text is no help: where nothing answers, it is "Success"
        raise MappingError("no router answered") from None
    # Where there is no gateway, miniupnpc settles for any device, such as a television, and gives its bare address.
    if control.path in ("", "/"):
        try:
            router.externalipaddress()
        except Exception:
            raise MappingError(f"no router answered, only {printable(control.hostname)}, which is no gateway") from None
    return router
