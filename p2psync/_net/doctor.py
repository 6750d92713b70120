"""Looking at this host's place in the network, and at the paths to a peer, for `p2psync doctor`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import socket
import stat
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, TypeVar

import trio

from p2psync._errors import NotAuthorizedError, SyncError
from p2psync._net.connection import DIRECT, PUNCHED, RELAYED, REVERSED
from p2psync._net.dial.initiator import Call
from p2psync._net.dial.routes import Route
from p2psync._net.interfaces import own_addresses
from p2psync._net.nat.port_mapping import CARRIER_SPACE
from p2psync._net.nat.port_mapping import REMEDY as MAPPING_REMEDY
from p2psync._net.nat.providers import forwards
from p2psync._net.nat.punch import Hole
from p2psync._net.network import Network
from p2psync._net.relay.client import RelayClient
from p2psync._net.sockets import resolve, tune
from p2psync._wire.address import Address
from p2psync._wire.noise import public_key
from p2psync._wire.ticket import Ticket

T = TypeVar("T")
Status = Literal["yes", "no", "not checked"]

_NEEDS_RELAY = "Pass --relay TICKET: only a host outside can tell."


@dataclasses.dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    remedy: str | None = None
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)


async def examine(network: Network, peer: Ticket | None, *, has_key: bool) -> list[Finding]:
    """`network` is running. Only its relays and what `peer` names are contacted. `has_key`: the user gave one."""
    relays = [registration.relay for registration in network.registrations]
    observers = relays + (network.dialer(peer).routes.relays if peer else [])
    seen = await _observe(observers)
    reachability, paths = await _all(
        [lambda: _reachability(network, peer, relays, seen), lambda: _paths(network, peer, has_key)]
    )
    return [
        _addresses(network),
        *_registrations(network),
        _nat(seen, has_relay=bool(observers)),
        _mapping(network),
        *reachability,
        *paths,
        _bbr(),
    ]


async def _all(checks: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
    results: dict[int, T] = {}

    async def run(index: int) -> None:
        results[index] = await checks[index]()

    async with trio.open_nursery() as nursery:
        for index in range(len(checks)):
            nursery.start_soon(run, index)
    return [results[index] for index in sorted(results)]


def _addresses(network: Network) -> Finding:
    where = network.local
    addresses = [str(address) for address in where.addresses]
    facts = {"addresses": addresses}
    if not where.announced and (unused := [inside for inside, _ in forwards(os.environ) if inside != 22]):
        detail = f"{', '.join(addresses)}. The provider forwards other ports: {', '.join(map(str, unused))}."
        return Finding("addresses", "no", detail, f"Listen on a free one of those: --listen :{unused[0]}", facts)
    if where.port and all(address.is_loopback for address in where.addresses):
        remedy = "Only this host, or a tunnel, reaches that. Listen on 0.0.0.0, and check that the network is up."
        return Finding("addresses", "no", ", ".join(addresses), remedy, facts)
    hosts = [address.host for address in own_addresses(0)]
    return Finding("addresses", "yes", ", ".join(addresses or hosts), facts=facts)


def _registrations(network: Network) -> list[Finding]:
    findings = []
    for registration in network.registrations:
        name = registration.relay.name
        if registration.tried.is_set() and registration.problem is None:
            findings.append(Finding("relay", "yes", f"{name} takes registrations."))
        else:
            detail = str(registration.problem or f"{name} did not answer.")
            findings.append(Finding("relay", "no", detail, "Check that it runs, and that its port is open."))
    return findings or [Finding("relay", "not checked", "None was given.", "Pass --relay TICKET.")]


@dataclasses.dataclass(frozen=True)
class _Seen:
    """One local address, and what it became on the way to each relay."""

    local: Address
    outside: list[Address]


async def _observe(relays: Sequence[RelayClient]) -> _Seen | None:
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(contextlib.closing(Hole())).port

        async def observe(relay: RelayClient) -> tuple[Address, Address] | None:
            with contextlib.suppress(SyncError):
                observation = stack.enter_context(contextlib.closing(await relay.observe(port)))
                return Address(*observation.connection.sock.getsockname()[:2]), observation.address
            return None

        distinct = {relay.name: relay for relay in reversed(relays)}.values()
        pairs = [pair for pair in await _all([functools.partial(observe, relay) for relay in distinct]) if pair]
    # A relay on this side of the NAT sees nothing of it.
    pairs = [pair for pair in pairs if pair[0] != pair[1]] or [pair for pair in pairs if not pair[0].is_loopback]
    return _Seen(pairs[0][0], [outside for _, outside in pairs]) if pairs else None


def _nat(seen: _Seen | None, *, has_relay: bool) -> Finding:
    if seen is None:
        why = "No relay outside this host answered over IPv4." if has_relay else "No relay was given."
        return Finding("nat", "not checked", why, _NEEDS_RELAY)
    local, first = seen.local, seen.outside[0]
    status: Status = "no"
    remedy: str | None = "Forward a port to either peer, or use IPv6. Otherwise the relay carries the transfer."
    if local == first:
        kind, verdict, status, remedy = "none", "There is no NAT on the way to the relay.", "yes", None
    elif len(set(seen.outside)) > 1:
        kind, verdict = "symmetric", "Each destination sees another port, so punching fails against another NAT."
    elif len(seen.outside) > 1 or local.port == first.port:
        kind, verdict, status, remedy = "cone", "The outside port is predictable, so punching can work.", "yes", None
    else:
        kind, verdict = "port-changing", "It is probably symmetric, which defeats punching. A second relay would tell."
    if local.ip and local.ip in CARRIER_SPACE and kind != "none":
        verdict += " The inside address is a carrier's, so no port can be forwarded."
    detail = f"{kind}: {local} is seen as {', '.join(map(str, dict.fromkeys(seen.outside)))}. {verdict}"
    return Finding("nat", status, detail, remedy, {"kind": kind, "outside_host": first.host})


def _mapping(network: Network) -> Finding:
    keeper = network.mapping
    if keeper is None:
        return Finding("port mapping", "not checked", "It changes the router.", "Pass --port-mapping to try it.")
    if keeper.granted_by is None:
        return Finding("port mapping", "no", keeper.problem or "The router did not answer.", MAPPING_REMEDY)
    mapped, protocol = keeper.address, keeper.granted_by.name
    facts, detail = {"protocol": protocol, "address": str(mapped)}, f"The router forwards {mapped}, by {protocol}."
    if mapped and mapped.ip and not mapped.ip.is_global:
        return Finding("port mapping", "no", f"{detail} That address is behind another NAT.", "Use a relay.", facts)
    return Finding("port mapping", "yes", detail, facts=facts)


async def _reachability(
    network: Network, peer: Ticket | None, relays: Sequence[RelayClient], seen: _Seen | None
) -> list[Finding]:
    """Of our own port, or else of the peer's if it shares our outside address."""
    where = network.local
    if not relays or not where.outside_hosts:
        why = "No relay outside this host answered." if relays else "No relay was given."
        return [Finding("reachable", "not checked", why, _NEEDS_RELAY)]
    outside = seen.outside[0].host if seen else where.outside_hosts[0]
    if peer and peer.public_key and (addresses := [a for a in peer.addresses if a.host == outside]):
        node = peer.public_key
    else:
        node = public_key(network.static)
        addresses = where.outside or [Address(outside, where.port)]
    return await _all([functools.partial(_probe, relays, address, outside, node) for address in addresses])


async def _probe(relays: Sequence[RelayClient], address: Address, outside: str, node: bytes) -> Finding:
    facts = {"address": str(address)}
    hosts = {address.host}
    with contextlib.suppress(OSError, UnicodeError):
        hosts |= {found.host for found in await resolve(address)}
    if outside not in hosts:
        detail = f"{address} is not at {outside}, where this host is seen, and a relay dials nobody else."
        return Finding("reachable", "not checked", detail, f"From another host, run: p2psync doctor {address}", facts)
    failure = None
    for relay in relays:
        try:
            problem = await relay.probe(address.port, node)
        except SyncError as error:
            failure = error
            continue
        if problem is None:
            return Finding("reachable", "yes", f"{relay.name} reached the node at {address}.", facts=facts)
        remedy = "Forward a public port to --listen and name it with --announce, or rely on the relay."
        return Finding("reachable", "no", f"From {relay.name}: {problem}", remedy, facts)
    return Finding("reachable", "not checked", str(failure), "Try again, or with another relay.", facts)


async def _paths(network: Network, peer: Ticket | None, has_key: bool) -> list[Finding]:
    if peer is None:
        return [Finding("paths", "not checked", "No peer was given.", "Pass a ticket or HOST:PORT.")]
    with contextlib.closing(network.dialer(peer)) as dialer:
        # One ticket for each address and each relay, so that none hides behind another that works.
        checks, keyless = [], not (has_key or peer.public_key)
        for address in peer.addresses:
            if dialer.routes.initiator.may_dial_loopback or not address.is_loopback:
                routes = network.dialer(dataclasses.replace(peer, addresses=(address,))).routes
                checks.append(functools.partial(_path, routes.direct, str(address), keyless=keyless))
        for relay in peer.relays:
            routes = network.dialer(dataclasses.replace(peer, relays=(relay,))).routes
            checks.append(functools.partial(_path, routes.detours[0], routes.relays[0].name))
        findings = await _all(checks)
        if not any(finding.check == DIRECT for finding in findings):
            remedy = "Start the peer with --listen, and with --announce if it is behind a port forward."
            findings.insert(0, Finding(DIRECT, "no", "The ticket has no address to dial from here.", remedy))
        if not peer.relays:
            findings.append(Finding(RELAYED, "not checked", "No relay is named.", "Start the peer with --relay."))
        introduced = [dialer.introduced.reversed, dialer.introduced.punched]
        if any(finding.check == RELAYED and finding.status == "yes" for finding in findings):
            return findings + await _all([functools.partial(_path, route, None) for route in introduced])
    detail = "It has to be arranged through a relay."
    return findings + [
        Finding(path, "not checked", detail, "Make the relayed path work.") for path in (REVERSED, PUNCHED)
    ]


_PATH_REMEDIES = {
    DIRECT: "Open or forward the peer's port, and give the peer --announce with its public address.",
    RELAYED: "Check that the relay and the peer are running.",
    REVERSED: "Open or forward a port to this host, and pass it as --listen and --announce.",
    PUNCHED: "Run p2psync doctor --relay on both hosts, to see their kinds of NAT.",
}


async def _path(route: Route, via: str | None, *, keyless: bool = False) -> Finding:
    path = route.path
    facts: dict[str, Any] = {"via": via} if via else {}
    try:
        with contextlib.closing(await route.open(Call())) as connection:
            milliseconds = round(connection.round_trip * 1000, 1)
    except NotAuthorizedError as error:
        if keyless:
            return Finding(path, "yes", f"A p2psync node answers at {via}. Fetching needs its key.", facts=facts)
        return Finding(path, "no", f"A p2psync node answers, but: {error}", "Use the node's current ticket.", facts)
    except SyncError as error:
        return Finding(path, "no", str(error), _PATH_REMEDIES[path], facts)
    detail = f"The peer answers in {milliseconds:g} ms" + (f", by {via}." if via else ".")
    return Finding(path, "yes", detail, facts={**facts, "round_trip_ms": milliseconds})


_ALLOWED = "/proc/sys/net/ipv4/tcp_allowed_congestion_control"


def _bbr() -> Finding:
    if not hasattr(socket, "TCP_CONGESTION"):
        return Finding("bbr", "not checked", "This system has no way to ask for it.")
    with socket.socket() as sock:
        if tune(sock):
            return Finding("bbr", "yes", "This user may send with BBR.")
    detail = (
        "On a long link that loses packets, a fetch from here opens up to 120 lanes instead, and is a little slower."
    )
    if _may_be_allowed():
        remedy = 'As root: modprobe tcp_bbr; sysctl -w net.ipv4.tcp_allowed_congestion_control="reno cubic bbr"'
    else:
        remedy = (
            "Nothing is needed. In a container only the host's owner can allow it. "
            "Prefer a forwarded port or a relay to an SSH tunnel, which puts all lanes into one connection."
        )
    return Finding("bbr", "no", detail, remedy)


def _may_be_allowed() -> bool:
    """Whether root could change the setting. Linux shows it read-only to a container."""
    try:
        return bool(os.stat(_ALLOWED).st_mode & stat.S_IWUSR) and not os.statvfs(_ALLOWED).f_flag & os.ST_RDONLY
    except OSError:
        return False
