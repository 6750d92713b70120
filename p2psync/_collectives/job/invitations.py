"""The keys that let machines join this node's jobs. They open no state, unlike the swarm key."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterator

from blake3 import blake3

from p2psync._group.messages import SERVICES
from p2psync._net.network import Network
from p2psync._serve.services import Services
from p2psync._wire.keys import KEY_BYTES
from p2psync._wire.ticket import format_ticket


@dataclasses.dataclass
class _Issued:
    keys: set[bytes] = dataclasses.field(default_factory=set)
    holders: int = 0


_issued: weakref.WeakKeyDictionary[Services, _Issued] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


@contextlib.contextmanager
def keeping(services: Services) -> Iterator[set[bytes]]:
    """The node's keys for jobs are revoked when the last such block ends. An `invitation` is one, and so is its job."""
    with _lock:
        issued = _issued.setdefault(services, _Issued())
        issued.holders += 1
    try:
        yield issued.keys
    finally:
        with _lock:
            issued.holders -= 1
            while issued.keys and not issued.holders:
                services.revoke(issued.keys.pop())


def lasting_key(network: Network) -> bytes:
    """It is the same for as long as the node's own keys are."""
    secret = network.static.private_bytes_raw() + network.keyring.swarm_key
    return blake3(secret, derive_key_context="p2psync 1 job key").digest(KEY_BYTES)


@contextlib.contextmanager
def invitation(network: Network, services: Services, key: bytes | None) -> Iterator[str]:
    """A ticket, with this key or else a random one."""
    with keeping(services) as keys:
        keys.add(key := services.invite(SERVICES, key))
        yield format_ticket(network.ticket(key))
