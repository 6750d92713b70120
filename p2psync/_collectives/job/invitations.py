"""The keys that let machines join this node's jobs. They open no state, unlike the swarm key."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterator

from blake3 import blake3

from p2psync._collectives.job.messages import FORWARDING, PULSE, SERVICE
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


@contextlib.contextmanager
def invitation(network: Network, services: Services, *, is_lasting: bool = False) -> Iterator[str]:
    """A ticket. One that `is_lasting` is the same for as long as the node's own keys are."""
    secret = network.static.private_bytes_raw() + network.keyring.swarm_key
    lasting = blake3(secret, derive_key_context="p2psync 1 job key").digest(KEY_BYTES) if is_lasting else None
    with keeping(services) as keys:
        keys.add(key := services.invite((SERVICE, FORWARDING, PULSE), lasting))
        yield format_ticket(network.ticket(key))
