"""Serving what a fetch has verified to the other receivers that its donor introduces."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import trio

from p2psync._errors import SyncError
from p2psync._fetch.line import Client
from p2psync._net.interfaces import host_id
from p2psync._net.network import Network
from p2psync._serve.tracker import LAPSE_S, MAX_TICKET
from p2psync._store.assembly import Assembly
from p2psync._store.served import Seed
from p2psync._wire.messages import Gossip
from p2psync._wire.ticket import format_ticket

# Two announcements may be lost before the donor forgets a seed.
ANNOUNCE_S = LAPSE_S / 3


class Seeder:
    """A grant that opens the verified chunks of one version at a time, and nothing else."""

    def __init__(self, network: Network, seeds: dict[bytes, Seed], *, lasting: bool = False) -> None:
        """A `lasting` one goes on serving a version's bytes after its fetch has ended."""
        self._network, self._seeds = network, seeds
        self._grant = b""
        self.lasting = lasting
        self.is_announcing = self.closed = False
        self.on_close: Callable[[], object] = lambda: None

    @property
    def ticket(self) -> str:
        """Empty if nobody could reach us with it."""
        if self.closed:
            return ""
        self._grant = self._grant or self._network.keyring.grant("")  # nothing can be published under that name
        ticket = self._network.ticket(self._grant)
        text = format_ticket(dataclasses.replace(ticket, host=host_id()))
        return text if (ticket.addresses or ticket.relays) and len(text) <= MAX_TICKET else ""

    def serve(self, assembly: Assembly, base: bytes) -> None:
        """In place of the version before. `base` is the version that the assembly's deltas start from."""
        if self.ticket:
            self._seeds[self._grant] = Seed(assembly, base)

    def finish(self, *, whole: bool) -> None:
        """No more chunks will come. Unless it lasts, only their deltas are served from now on."""
        if (seed := self._seeds.get(self._grant)) is not None:
            seed.final = True
            if not (whole and self.lasting):
                seed.retire()  # its bytes are about to become the caller's

    def announce(self, name: str, donors: Sequence[Client]) -> None:
        """Keep telling the donors that we hold their version, so that they send later joiners here."""
        if not self.is_announcing:
            self.is_announcing = True
            for donor in donors:
                self._network.spawn(functools.partial(self._announce, name, donor))

    def close(self) -> None:
        """Any thread may call it."""
        self.closed = True
        if self._grant:
            self._network.keyring.revoke(self._grant)
        self.finish(whole=False)
        self._seeds.pop(self._grant, None)
        self.on_close()

    async def _announce(self, name: str, donor: Client) -> None:
        try:
            while not self.closed:
                await trio.sleep(ANNOUNCE_S)
                if gossip := self._announcement(name):
                    with contextlib.suppress(SyncError), trio.move_on_after(ANNOUNCE_S):  # it may come back
                        await donor.gossip(gossip, 0)
                    donor.close()
        finally:
            donor.close()

    def _announcement(self, name: str) -> Gossip | None:
        seed = self._seeds.get(self._grant)
        if seed is None or not (seed.final and seed.is_readable):
            return None
        return Gossip(name, seed.version, self.ticket, seed.base, seeding=True)
