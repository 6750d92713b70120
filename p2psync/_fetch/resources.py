"""What a node lends to its fetches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from p2psync._fetch.seeding import Seeder
from p2psync._net.network import Network
from p2psync._staging import Stager
from p2psync._store.served import Seed
from p2psync._store.store import Cache
from p2psync._threads import Stop


@dataclass(frozen=True)
class Resources:
    stager: Stager
    cache: Cache
    network: Network
    seeds: dict[bytes, Seed]
    """What the node's fetches serve to other receivers, each under a grant of its own."""
    seeders: dict[str, Seeder]
    """By name, those that go on after their fetch."""
    pace: Callable[[int, Stop], int] | None
    """`download_limit`, for all lanes together."""
    stall_timeout: float
    max_state_size: int | None
    compression: str
    reseed: bool
