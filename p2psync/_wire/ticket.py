"""Tickets: all that it takes to reach one node, as one word that survives pasting."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from blake3 import blake3

from p2psync._errors import BadTicketError
from p2psync._packing import pack, unpack_map
from p2psync._wire.address import Address, parse_address
from p2psync._wire.keys import KEY_BYTES

_FAMILY = "p2ps"
PREFIX = _FAMILY + "1"
# Each address costs the reader a connection attempt.
MAX_ADDRESSES = 16
MAX_RELAYS = 8
_CHECKSUM_BYTES = 4
_LENGTH_BYTES = 2

# What mail, chat and shells put around or inside a long word: quotes of every kind, brackets, reply marks,
# line continuations, hyphens and invisible characters.
_NOISE = re.compile(r"""[\s"'`<>()\\,;.\-\u00ab\u00bb\u00ad\u200b-\u200f\u2018-\u201f\u2060\ufeff]""")
_QUOTES = "\"'`\u2018\u2019\u201c\u201d\ufeff \t\r\n"


@dataclass(frozen=True)
class Ticket:
    """How to reach a node. A bare `host:port` is a ticket with one address and nothing else."""

    addresses: tuple[Address, ...]
    public_key: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    host: bytes | None = None
    """If set, the loopback addresses are only for readers on the host with this id."""
    relays: tuple[Ticket, ...] = ()
    """Where the node registers. The key of each is a token for dialling this node, and opens nothing else."""
    is_relay: bool = False
    """It names a relay, and `key` lets a node register there."""


def _checksum(data: bytes) -> bytes:
    return blake3(data).digest(_CHECKSUM_BYTES)


def _to_fields(ticket: Ticket) -> dict[str, Any]:
    fields = {
        "a": [str(address) for address in ticket.addresses[:MAX_ADDRESSES]],
        "p": ticket.public_key,
        "k": ticket.key,
        "h": ticket.host,
        "r": [_to_fields(relay) for relay in ticket.relays] or None,
        "t": "relay" if ticket.is_relay else None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _from_fields(fields: dict[str, Any], *, max_relays: int = MAX_RELAYS) -> Ticket:
    return Ticket(
        addresses=tuple(parse_address(text) for text in fields.get("a", ())[:MAX_ADDRESSES]),
        public_key=_bytes(fields["p"], KEY_BYTES),
        key=_bytes(fields["k"], KEY_BYTES) if "k" in fields else None,
        host=_bytes(fields["h"], 8) if "h" in fields else None,
        relays=tuple(_from_fields(relay, max_relays=0) for relay in fields.get("r", ())[:max_relays]),
        is_relay=fields.get("t") == "relay",
    )


def format_ticket(ticket: Ticket) -> str:
    body = pack(_to_fields(ticket))
    data = len(body).to_bytes(_LENGTH_BYTES, "big") + body
    return PREFIX + _to_base32(data + _checksum(data))


def _to_base32(data: bytes) -> str:
    return base64.b32encode(data).decode().rstrip("=").lower()


def _from_base32(digits: str) -> bytes:
    """The whole bytes that the digits spell."""
    return base64.b32decode(digits.upper() + "A" * (-len(digits) % 8))[: len(digits) * 5 // 8]


def join_tickets(tickets: Iterable[str]) -> str:
    """One word for the ranks of a run."""
    return ",".join(tickets)


def split_tickets(text: str) -> list[str]:
    """The tickets in what `join_tickets` made. Any other text comes back as it is."""
    before, *tickets = _NOISE.sub("", text).lower().split(PREFIX)
    return [PREFIX + ticket for ticket in tickets] if len(tickets) > 1 and not before else [text]


def parse_ticket(text: str) -> Ticket:
    """Read a ticket or a `host:port`. An error never repeats the text, which may be a secret."""
    if not isinstance(text, str):
        raise TypeError(f"a ticket is a str, not {type(text).__name__}")
    word = _NOISE.sub("", text).lower()
    try:
        return Ticket((parse_address(text.strip(_QUOTES)),))
    except ValueError as error:
        if len(split_tickets(word)) > 1:
            raise BadTicketError(
                "this ticket is for all ranks of a run, and only fetch and TrainingSync.load take such a one. "
                "Call fetch in a loop to follow the run, or give the ticket of one node."
            ) from None
        if word.startswith(PREFIX):
            return _decode(word.removeprefix(PREFIX))
        if re.match(_FAMILY + "[2-9]", word):
            raise BadTicketError("this ticket is from a later release of p2psync. Upgrade p2psync.") from None
        raise BadTicketError(
            f"this is neither a ticket nor an address. A ticket begins with {PREFIX}, so copy it from its "
            f"start and with no other text. For an address, {error}."
        ) from None


def _decode(digits: str) -> Ticket:
    remedy = "Copy the whole ticket again."
    damaged = BadTicketError(f"this ticket is damaged: it was changed or has text added. {remedy}")
    if not re.fullmatch("[a-z2-7]*", digits):
        raise damaged
    data = _from_base32(digits)
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "big")
    if len(data) < end + _CHECKSUM_BYTES:
        raise BadTicketError(f"this ticket is cut short at {len(PREFIX + digits)} characters. {remedy}")
    if _to_base32(data[:end] + _checksum(data[:end])) != digits:
        raise damaged
    try:
        return _from_fields(unpack_map(data[_LENGTH_BYTES:end]))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BadTicketError("this ticket has invalid fields. Ask its node for a new one.") from None


def _bytes(value: Any, length: int) -> bytes:
    if not isinstance(value, bytes) or len(value) != length:
        raise ValueError
    return value
