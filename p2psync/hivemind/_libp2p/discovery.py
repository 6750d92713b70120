"""What a node learns from the DHT's other peers: where it is seen from outside, and which relays it may use."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import trio
from hivemind.p2p import PeerID

from p2psync._errors import SyncError
from p2psync._node.api import Core
from p2psync.hivemind._libp2p import introduction
from p2psync.hivemind._libp2p.daemon import Daemon, multiaddr_text
from p2psync.hivemind._libp2p.protobuf import framed, read_fields

# From libp2p's specification of identify, which every daemon answers: the protocol, and the field `observedAddr`.
_IDENTIFY, _OBSERVED = "/ipfs/id/1.0.0", 4
# The daemon of `p2psync relay --hivemind` sees every peer on loopback. The relay gives that field under this protocol.
SEEN_PROTOCOL = "/p2psync/seen/1"
_OBSERVERS = 3
# An averager's start waits this long at most. It takes a dozen round trips to register at a relay.
_ANSWER_S = 5.0
# A home's outside address may change.
_AGAIN_S = 60.0


async def discover(core: Core, daemon: Daemon, bootstrap: Collection[PeerID]) -> None:
    """Ask the peers that the daemon has a direct connection to. Only those in `bootstrap` may name a relay."""
    with trio.move_on_after(_ANSWER_S), contextlib.suppress(SyncError):
        direct = {peer: ip for peer, multiaddr in await daemon.connections() if (ip := introduction.ip_in(multiaddr))}
        outside = [peer for peer, address in direct.items() if address.ip and address.ip.is_global]
        async with trio.open_nursery() as nursery:
            for peer in outside[:_OBSERVERS]:
                for protocol in (_IDENTIFY, SEEN_PROTOCOL):
                    nursery.start_soon(_observe, core, daemon, peer, protocol)
            for peer in direct.keys() & bootstrap:
                nursery.start_soon(_adopt_relay, core, daemon, peer)


async def keep_discovering(core: Core, daemon: Daemon, bootstrap: Collection[PeerID]) -> None:
    while True:
        await trio.sleep(_AGAIN_S)
        await discover(core, daemon, bootstrap)


def seen_answer(multiaddr: bytes) -> bytes:
    return framed(bytes([_OBSERVED << 3 | 2]) + framed(multiaddr))


async def _observe(core: Core, daemon: Daemon, peer: PeerID, protocol: str) -> None:
    with contextlib.suppress(SyncError, OSError, EOFError):
        with contextlib.closing(await daemon.open_stream(peer, protocol)) as stream:
            observed = (await read_fields(stream.receive)).get(_OBSERVED)
        seen = introduction.ip_in(multiaddr_text(observed)) if isinstance(observed, bytes) else None
        if seen and seen.ip and seen.ip.is_global:
            core.note_outside_host(seen.host)


async def _adopt_relay(core: Core, daemon: Daemon, peer: PeerID) -> None:
    with contextlib.suppress(SyncError, OSError, EOFError):  # a stock peer has none
        with contextlib.closing(await daemon.open_stream(peer, introduction.RELAY_PROTOCOL)) as stream:
            ticket = await introduction.take_ticket(stream, of_relay=True)
        await core.network.add_relay(ticket)
