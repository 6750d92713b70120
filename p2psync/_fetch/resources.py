"""What a node lends to its fetches."""

from __future__ import annotations

from dataclasses import dataclass

from p2psync._fetch.line import Lines
from p2psync._fetch.seeding import Seeder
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
    """What the node's fetches serve to other receivers, each under a grant of its own."""
    seeders: dict[str, Seeder]
    """By name, those that go on after their fetch."""
    lines: Lines
    stall_timeout: float
    max_state_size: int | None
    reseed: bool
