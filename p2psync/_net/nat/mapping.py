"""Asking the router to forward a port. Everything here but the keeper blocks."""

from __future__ import annotations

from typing import Protocol

from p2psync._wire.address import Address


class MappingError(Exception):
    """The router did not grant a mapping."""


class Mapper(Protocol):
    """One protocol, for one TCP port. It is made from that port, and a secret that is the same after a restart."""

    name: str

    def request(self, lifetime: int) -> tuple[Address, float]:
        """Make or renew the mapping. Returns the outside address, and the seconds for which it was granted."""

    def remove(self) -> None: ...
