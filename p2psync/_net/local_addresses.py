"""The addresses at which this process can be dialled."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence

from p2psync._net.interfaces import host_id, reachable_at
from p2psync._net.nat.providers import forwarded_addresses
from p2psync._wire.address import Address
from p2psync._wire.ticket import MAX_ADDRESSES

# An IPv4 and an IPv6 address, before and after a change.
_OUTSIDE_HOSTS = 4


class LocalAddresses:
    """Any thread may use it."""

    def __init__(self, listener: socket.socket | None, announce: Sequence[Address]) -> None:
        self._own = own = reachable_at(listener) if listener else []
        self.port = own[0].port if own else 0
        self._exposed = not all(address.is_loopback for address in own)
        announce = [address._replace(port=address.port or self.port) for address in announce]
        self.announced = [*announce, *(forwarded_addresses(os.environ, self.port) if self._exposed else ())]
        self.mapped: Address | None = None
        """What the router forwards to us."""
        self.outside_hosts: tuple[str, ...] = ()
        """Where others say that our connections come from, the latest first."""
        self.changes_ports = False
        """Whether a relay last saw a connection of ours come from another port than its own."""
        # Loopback is only for readers on this host, unless the user chose it, as for a tunnel.
        chose_loopback = len(own) <= 1 or any(address.is_loopback for address in announce)
        self.host = None if chose_loopback else host_id()

    @property
    def outside(self) -> list[Address]:
        """Those that lead here from beyond a NAT."""
        return list(dict.fromkeys([*self.announced, *([self.mapped] if self.mapped else [])]))

    @property
    def addresses(self) -> tuple[Address, ...]:
        """What goes in a ticket."""
        outside = self.outside
        ordered = [*self._own[:1], *outside, *self._own[1:]] if self.host else [*outside, *self._own]
        return tuple(dict.fromkeys(ordered))[:MAX_ADDRESSES]

    @property
    def guesses(self) -> tuple[Address, ...]:
        """The addresses, and our port on the outside hosts. That works behind a cloud's one-to-one NAT."""
        guessed = [Address(host, self.port) for host in self.outside_hosts if self._exposed]
        return tuple(dict.fromkeys([*self.addresses, *guessed]))[:MAX_ADDRESSES]

    @property
    def may_be_reachable(self) -> bool:
        """Whether a peer at another site has any address to try."""
        return bool(self.announced) or any(address.ip and address.ip.is_global for address in self.addresses)

    def note_observed(self, inside: Address, outside: Address) -> None:
        self.note_outside_host(outside.host)
        self.changes_ports = inside.port != outside.port

    def note_outside_host(self, host: str) -> None:
        address = Address(host, 0).unmapped()
        if address.ip and not address.is_loopback:
            self.outside_hosts = tuple(dict.fromkeys([address.host, *self.outside_hosts]))[:_OUTSIDE_HOSTS]
