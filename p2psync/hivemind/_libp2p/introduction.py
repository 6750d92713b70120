"""What two peers say first on a libp2p stream, where both are authenticated and nobody else listens.

Each message is a 4-byte length and a msgpack map, whose unknown fields are ignored. The opener sends
`{"want": ...}`. For `"ticket"` the answer is `{"ticket": text or None, "host": id}`, and the opener closes.
If the other side closed first, the daemon would now and then drop the answer.
For `"tunnel"` there is no answer, and the stream carries p2psync's own protocol from then on.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import trio

from p2psync._errors import BadTicketError, NoStateError, ProtocolError
from p2psync._net.interfaces import NO_HOST, host_id, interface_addresses, may_dial
from p2psync._net.sockets import resolve
from p2psync._packing import pack, unpack_map
from p2psync._wire.address import Address
from p2psync._wire.handshake import VERSION
from p2psync._wire.ticket import MAX_ADDRESSES, Ticket, format_ticket, parse_ticket
from p2psync.hivemind._libp2p.daemon import Stream

# A peer on another protocol has no handler of this name, and so counts as a stock peer.
PROTOCOL = f"p2psync/{VERSION}"
# Under this one, `p2psync relay --hivemind` gives the ticket of its relay.
RELAY_PROTOCOL = "/p2psync/relay/1"
TICKET, TUNNEL = "ticket", "tunnel"

_LENGTH_BYTES = 4
MAX_MESSAGE = 16 << 10
# The tunnel needs no address, so a slow name server is not worth waiting for.
_RESOLVE_S = 2.0


async def ask(stream: Stream, want: str) -> None:
    await stream.send(_message({"want": want}))


async def read_want(stream: Stream) -> object:
    return (await _receive(stream)).get("want")


def ticket_answer(ticket: Ticket | None) -> bytes:
    return _message({"ticket": ticket and format_ticket(ticket), "host": host_id()})


async def take_ticket(stream: Stream, *, of_relay: bool = False) -> Ticket:
    """The peer's ticket, with only the addresses that a peer may have us dial."""
    await ask(stream, TICKET)
    answer = await _receive(stream)
    if answer.get("ticket") is None:
        raise NoStateError("the peer does not share its state (allow_state_sharing is off).")
    try:
        ticket = parse_ticket(answer["ticket"])
    except (BadTicketError, TypeError):
        ticket = Ticket(())
    if ticket.public_key is None or ticket.key is None or ticket.is_relay != of_relay:
        raise ProtocolError("the peer sent a ticket that this release cannot read. Upgrade p2psync.")
    # A host id is only a claim. The address that libp2p is connected to is not.
    same_host = answer.get("host") == host_id() and _is_own(ip_in(stream.remote_address))
    deadline = trio.current_time() + _RESOLVE_S

    async def vetted(one: Ticket) -> Ticket:
        addresses = await _dialable(one.addresses, same_host, deadline)
        return dataclasses.replace(one, addresses=addresses, host=host_id() if same_host else NO_HOST)

    relays = [await vetted(relay) for relay in ticket.relays]
    return dataclasses.replace(await vetted(ticket), relays=tuple(relay for relay in relays if relay.addresses))


def ip_in(multiaddr: str) -> Address | None:
    """The IP address that a multiaddr leads to, unless that is a relay's."""
    _, family, host, *rest = [*multiaddr.split("/"), "", ""]
    return Address(host, 0) if family in ("ip4", "ip6") and "p2p-circuit" not in rest else None


def _is_own(address: Address | None) -> bool:
    if address is None or address.ip is None:
        return False
    return address.ip.is_loopback or address.ip in {own.ip for own in interface_addresses()}


async def _dialable(addresses: tuple[Address, ...], same_host: bool, deadline: float) -> tuple[Address, ...]:
    """Names are resolved here, because a name can stand for any address."""
    resolved: list[Address] = []
    for address in addresses:
        if address.ip is not None:
            resolved.append(address)
            continue
        with trio.move_on_at(deadline), contextlib.suppress(OSError, UnicodeError):
            resolved += await resolve(address)
    specified = (address for address in dict.fromkeys(resolved) if address.ip and not address.ip.is_unspecified)
    allowed = [address for address in specified if may_dial(address, same_host=same_host)]
    return tuple(allowed[:MAX_ADDRESSES])


def _message(fields: dict[str, Any]) -> bytes:
    body = pack(fields)
    return len(body).to_bytes(_LENGTH_BYTES, "big") + body


async def _receive(stream: Stream) -> dict[str, Any]:
    length = int.from_bytes(await stream.receive(_LENGTH_BYTES), "big")
    try:
        if length > MAX_MESSAGE:
            raise ValueError(f"{length:,} bytes long")
        return unpack_map(await stream.receive(length))
    except ValueError as error:
        raise ProtocolError(f"the peer sent an invalid introduction ({error}).") from None
