"""What a node lends to its fetches."""

from __future__ import annotations

from dataclasses import dataclass

from p2psync._net.network import Network
from p2psync._staging import Stager
from p2psync._store.served import Seed
from p2psync._store.store import Cache


@dataclass(frozen=True)
class Resources:
    stager: Stager
    cache: Cache
    network: Network
    seeds: dict[bytes, Seed]
    """What the node's running fetches serve to other receivers, each under a grant of its own."""
    stall_timeout: float
    max_state_size: int | None
    compression: str
    reseed: bool
