"""This host's own addresses."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path

import ifaddr
from blake3 import blake3

from p2psync._wire.address import Address
from p2psync._wire.ticket import MAX_ADDRESSES


def host_id() -> bytes:
    """Equal for two processes exactly when they share a loopback interface, as far as can be told."""
    facts = socket.gethostname()
    with contextlib.suppress(OSError):  # Linux only
        facts = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/thread-self/ns/net")
    return blake3(facts.encode()).digest(8)


def reachable_at(listener: socket.socket) -> list[Address]:
    """Where a listening socket can be dialled: loopback first, then public addresses, then private ones."""
    bound = Address(*listener.getsockname()[:2])
    if bound.ip is None or not bound.ip.is_unspecified:
        return [bound]
    public, private = [], []
    for adapter in ifaddr.get_adapters():
        for entry in adapter.ips:
            address = Address(entry.ip if isinstance(entry.ip, str) else entry.ip[0], bound.port)
            ip = address.ip
            if ip and ip.version <= bound.ip.version and not (ip.is_loopback or ip.is_link_local):
                if ip.is_global:
                    public.append(address)
                else:
                    private.append(address)
    return [Address("127.0.0.1", bound.port), *public, *private][:MAX_ADDRESSES]
