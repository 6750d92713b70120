"""This host's own addresses."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path

import ifaddr
from blake3 import blake3

from p2psync._net.sockets import naming_shortages
from p2psync._wire.address import Address
from p2psync._wire.ticket import MAX_ADDRESSES

# The id of no host: a ticket with it has no loopback address to dial.
NO_HOST = bytes(8)


def _boot_id() -> str | None:
    with contextlib.suppress(OSError):  # Linux only
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return None


# Random, and known only on this host. It is read now, since descriptors may have run out when it is needed.
BOOT_ID = _boot_id()


def host_id() -> bytes:
    """Equal for two processes exactly when they share a loopback interface, as far as can be told."""
    facts = socket.gethostname()
    if BOOT_ID is not None:
        with contextlib.suppress(OSError):
            facts = BOOT_ID + os.readlink("/proc/thread-self/ns/net")
    return blake3(facts.encode()).digest(8)


def interface_addresses(port: int = 0) -> list[Address]:
    """This port on every interface."""
    with naming_shortages():
        entries = [entry.ip for adapter in ifaddr.get_adapters() for entry in adapter.ips]
    return [Address(entry if isinstance(entry, str) else entry[0], port) for entry in entries]


def own_addresses(port: int) -> list[Address]:
    """This port on every interface that leads anywhere, public addresses first."""
    usable = [address for address in interface_addresses(port) if may_dial(address, same_host=False)]
    return sorted(usable, key=lambda address: not (address.ip and address.ip.is_global))


def reachable_at(listener: socket.socket) -> list[Address]:
    """Where a listening socket can be dialled, loopback first."""
    bound = Address(*listener.getsockname()[:2])
    if bound.ip is None or not bound.ip.is_unspecified:
        return [bound]
    own = [address for address in own_addresses(bound.port) if address.ip and address.ip.version <= bound.ip.version]
    return [Address("127.0.0.1", bound.port), *own][:MAX_ADDRESSES]


def may_dial(address: Address, *, same_host: bool) -> bool:
    """Whether a peer may send us to this IP address. A cloud's metadata service sits on a link-local one."""
    ip = address.ip
    if ip is None or ip.is_link_local or ip.is_multicast:
        return False
    return same_host or not (ip.is_loopback or ip.is_unspecified)
