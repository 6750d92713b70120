"""TCP hole punching: two hosts dial each other at once, so that each NAT takes the other's SYN for an answer."""

from __future__ import annotations

import contextlib
import functools
import socket
from collections.abc import Callable, Sequence

import trio

from p2psync._backoff import Backoff
from p2psync._errors import SyncError, UnreachableError
from p2psync._net.connection import closed_on_error
from p2psync._net.dial.dialer import race
from p2psync._net.interfaces import may_dial, own_addresses
from p2psync._net.relay.client import Observation, RelayClient
from p2psync._net.sockets import connect, naming_shortages, share_port
from p2psync._wire.address import Address

# Covers the first retransmission of a SYN, a second in. After that a fresh port has better odds.
_WINDOW_S = 2.0
# A router that answers an early SYN with a reset lets a later one through, once its own host has dialled.
# The pause doubles, so that a peer cannot use us to flood a port of its choosing.
_RETRY_S = 0.02
# Without an observation, the guess that the NAT keeps the port is still worth trying.
_OBSERVE_S = 3.0
_MAX_CANDIDATES = 8


class Hole:
    """A fresh local port, from which one lane is punched."""

    def __init__(self) -> None:
        with naming_shortages():
            self._holder = socket.socket()
        with closed_on_error(self._holder):
            self._holder.bind(("0.0.0.0", 0))
            share_port(self._holder)  # only now, or the kernel might pick a port that is shared already
        self.port: int = self._holder.getsockname()[1]
        self._observation: Observation | None = None

    def close(self) -> None:
        self._holder.close()
        if self._observation is not None:
            self._observation.close()

    async def candidates(self, relays: Sequence[RelayClient], outside_hosts: Sequence[str]) -> tuple[Address, ...]:
        """Where the other side should dial."""
        with trio.move_on_after(_OBSERVE_S), contextlib.suppress(SyncError):
            # It stays open, since a router may drop the mapping with the last connection that uses it.
            self._observation = await race([functools.partial(relay.observe, self.port) for relay in relays])
        seen = [self._observation.address] if self._observation else [Address(h, self.port) for h in outside_hosts]
        unmapped = [a for a in own_addresses(self.port) if a.ip and (a.ip.version == 6 or a.ip.is_global)]
        return tuple(dict.fromkeys([*seen, *unmapped]))[:_MAX_CANDIDATES]

    async def first(self, targets: Sequence[Address], *, small_segments: bool) -> socket.socket:
        """For the side that starts the handshake, and so chooses among the connections."""
        with trio.move_on_after(_WINDOW_S):
            return await race([functools.partial(self._dial, target, small_segments) for target in targets], stagger=0)
        raise UnreachableError(
            f"dialling {', '.join(map(str, targets))} at the same moment from both sides got through no NAT. "
            "One of them is symmetric, or a firewall forbids it: forward a port to either peer."
        )

    async def every(
        self, targets: Sequence[Address], found: Callable[[socket.socket], None], *, small_segments: bool
    ) -> None:
        """For the other side, which cannot know which one will be chosen."""

        async def dial(target: Address) -> None:
            found(await self._dial(target, small_segments))

        with trio.move_on_after(_WINDOW_S):
            async with trio.open_nursery() as nursery:
                for target in targets:
                    nursery.start_soon(dial, target)

    async def _dial(self, target: Address, small_segments: bool) -> socket.socket:
        backoff = Backoff(_RETRY_S, _WINDOW_S)
        while True:
            with contextlib.suppress(OSError):
                return await connect(target, small_segments=small_segments, source_port=self.port)
            await trio.sleep(backoff.next())


def targets_among(addresses: Sequence[Address]) -> list[Address]:
    """Those of the other side's candidates that may be dialled."""
    if targets := [address for address in addresses if may_dial(address, same_host=False)][:_MAX_CANDIDATES]:
        return targets
    raise UnreachableError("one side does not know its outside address. A relay would tell it: give it relay=.")
