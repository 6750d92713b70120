"""Asking the router to forward a port. Everything here but the keeper blocks."""

from __future__ import annotations

import abc

from p2psync._wire.address import Address


class MappingError(Exception):
    """The router did not grant a mapping."""


class Mapper(abc.ABC):
    """One protocol, for one TCP port. It is made from that port, and a secret that is the same after a restart."""

    name: str

    @abc.abstractmethod
    def request(self, lifetime: int) -> tuple[Address, float]:
        """Make or renew the mapping. Returns the outside address, and the seconds for which it was granted."""

    @abc.abstractmethod
    def remove(self) -> None: ...

    @property
    def is_pending(self) -> bool:
        """Whether a request that has failed for want of an answer may yet get one."""
        return False

    def pursue(self) -> bool:
        """Repeat a pending request if that is due. Returns at once, with whether `request` has news to give."""
        return False
