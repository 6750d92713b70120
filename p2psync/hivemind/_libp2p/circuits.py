"""Making a DHT behind NAT reachable, through libp2p circuits at its initial peers.

The daemon can look for relays by itself. But it waits three minutes unless it finds four, and an hour before it
returns to one that it has lost. So the DHT announces its circuit addresses from the start, and holds the
reservations for them itself. All but `use_circuits` runs in the DHT's own process, under asyncio.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import math
import re
import socket
from collections.abc import Sequence
from typing import Any

from hivemind.dht import DHTNode
from hivemind.p2p import P2P, P2PDaemonError, PeerID

from p2psync._backoff import Backoff
from p2psync._net.dial.diagnosis import HIVEMIND_REMEDY as REMEDY
from p2psync._net.interfaces import own_addresses
from p2psync._text import format_bytes, printable
from p2psync.hivemind._libp2p.protobuf import fields_of, framed, read_fields
from p2psync.hivemind._log import logger

# From libp2p's circuit-v2 specification: the protocol, a HopMessage of type RESERVE, and what its answer holds.
_HOP, _RESERVE = "/libp2p/circuit/relay/0.2.0/hop", b"\x08\x00"
_STATUS, _OK, _LIMIT, _LIMIT_DATA = 5, 100, 4, 2
# A circuit that ends is replaced, but each must carry some whole chunks.
_USEFUL_BYTES = 4 << 20
# A reservation lasts an hour, but ends with its connection. Renewing it dials again, and costs a few hundred bytes.
RENEW_S = 10.0
_ANSWER_S = 5.0
_MAX_RELAYS = 4
_FAMILIES = {"dns": socket.AF_UNSPEC, "dns4": socket.AF_INET, "dns6": socket.AF_INET6}
_NO_ANSWER = (
    "Check that `p2psync relay --hivemind` runs, that its port is forwarded, and that this is the whole list that it "
    "printed. If its home cannot open a port, run it in this one. If neither can, run it on a rented server."
)

_stock_create = DHTNode.create.__func__
_DHT_OPTIONS = inspect.signature(_stock_create).parameters


def use_circuits(enabled: bool) -> None:
    """For every DHT that starts from now on, whatever name its class was imported by."""
    DHTNode.create = classmethod(_create if enabled else _stock_create)


def peer_in(multiaddr: object) -> PeerID:
    return PeerID.from_base58(str(multiaddr).rpartition("/")[2])


async def _create(cls: type[DHTNode], *args: Any, **options: Any) -> DHTNode:
    relays = [text for text in map(str, options.get("initial_peers") or ()) if "p2p-circuit" not in text]
    if args or options.get("p2p") or options.get("client_mode") or options.get("use_relay") is False:
        return await _stock_create(cls, *args, **options)  # it has a daemon already, or is not to be reached
    peers = list(dict.fromkeys(map(peer_in, relays)))[:_MAX_RELAYS]
    defaults = _behind([text for text in relays if peer_in(text) in peers]) if peers else _as_first_peer(options)
    given = {name: value for name, value in options.items() if value is not None or name not in defaults}
    options = defaults | given
    if not peers:
        return await _stock_create(cls, **options)
    # The reservations come before the DHT is joined. A peer that dialled sooner would not try again for seconds.
    for_daemon = {name: options.pop(name) for name in list(options) if name not in _DHT_OPTIONS}
    try:
        p2p = await P2P.create(initial_peers=options["initial_peers"], **for_daemon)
    except P2PDaemonError as error:
        if not re.search("bootstrap peers|failed to start in", str(error)):
            raise
        raise P2PDaemonError(f"none of the initial_peers answered ({error}). {_NO_ANSWER}") from None
    tried = [asyncio.Event() for _ in peers]
    # It holds the tasks, since the loop's references to them are weak.
    p2p.reservations = [asyncio.create_task(_keep_reserved(p2p, *pair)) for pair in zip(peers, tried, strict=True)]
    try:
        for event in tried:
            await event.wait()
        dht = await _stock_create(cls, **options | {"p2p": p2p})
    except BaseException:
        await p2p.shutdown()
        raise
    dht._should_shutdown_p2p = True
    return dht


def _behind(relays: Sequence[str]) -> dict[str, Any]:
    return {
        "announce_maddrs": [f"{numeric}/p2p-circuit" for relay in relays for numeric in _numeric(relay)],
        "force_reachability": "private",
        "dht_mode": "client",  # libp2p's own table of peers, whose queries do not take circuits
        "nat_port_map": False,  # the mapped port would not be announced
    }


def _as_first_peer(options: dict[str, Any]) -> dict[str, Any]:
    """The others will hold their reservations here. Only a daemon that believes itself public allows much."""
    if options.get("announce_maddrs") or any(own.ip and own.ip.is_global for own in own_addresses(0)):
        return {"force_reachability": "public"}
    if ports := re.findall(
        r"/ip./(?:0\.0\.0\.0|::)/tcp/([1-9]\d*)", " ".join(map(str, options.get("host_maddrs") or ()))
    ):
        logger.info(
            "Other sites can reach this DHT if its router forwards port %s. Give them the public address", ports[0]
        )
        return {"force_reachability": "public"}
    if not options.get("use_ipfs"):
        logger.warning(
            "This DHT has no initial_peers and no public address, so other sites cannot reach it. %s", REMEDY
        )
    return {}


def _numeric(multiaddr: str) -> list[str]:
    """With IP addresses in place of a name. HivemindStrategy, for one, fails on a visible address that has none."""
    _, kind, host, rest = multiaddr.split("/", 3)
    with contextlib.suppress(KeyError, OSError):
        found = socket.getaddrinfo(host, None, _FAMILIES[kind], socket.SOCK_STREAM)
        return [f"/ip{4 if family == socket.AF_INET else 6}/{where[0]}/{rest}" for family, *_, where in found]
    return [multiaddr]


async def _keep_reserved(p2p: P2P, relay: PeerID, tried: asyncio.Event) -> None:
    backoff, failing = Backoff(1.0, RENEW_S), False
    while p2p.is_alive:
        try:
            limit = await asyncio.wait_for(reserve(p2p, relay), _ANSWER_S)
        except Exception as error:  # the daemon's client raises several kinds of its own
            if not failing:
                reason = printable(str(error) or "no answer", 200)
                logger.warning("Other peers cannot reach this one through %s for now (%s). Retrying", relay, reason)
            failing, pause = True, backoff.next()
        else:
            if limit < _USEFUL_BYTES and not tried.is_set():
                logger.warning(
                    "Peer %s ends a circuit after %s. That is enough to arrange a direct path, but peers that find "
                    "none cannot exchange tensors. `p2psync relay --hivemind` has no such limit",
                    relay,
                    format_bytes(limit),
                )
            failing, pause = False, RENEW_S
            backoff.reset()
        tried.set()
        await asyncio.sleep(pause)


async def reserve(p2p: P2P, relay: PeerID) -> float:
    """Returns the bytes that one circuit may carry."""
    _, reader, writer = await p2p.call_binary_stream_handler(relay, _HOP)
    with contextlib.closing(writer):
        writer.write(framed(_RESERVE))
        answer = await read_fields(reader.readexactly)
    if answer.get(_STATUS) != _OK:
        raise ConnectionError(f"it refused to relay, with status {answer.get(_STATUS)}")
    data = fields_of(answer.get(_LIMIT)).get(_LIMIT_DATA)
    return data if isinstance(data, int) and data else math.inf
