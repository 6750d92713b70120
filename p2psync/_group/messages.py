"""What members say to each other over their links."""

from __future__ import annotations

from dataclasses import dataclass, field

from p2psync._errors import BadTicketError, ProtocolError
from p2psync._group.member import ID_BYTES, MAX_COUNT, Member
from p2psync._wire.keys import KEY_BYTES
from p2psync._wire.messages import Unknown
from p2psync._wire.ticket import MAX_RELAYS, parse_ticket
from p2psync._wire.vocabulary import Vocabulary

LINKS, FORWARDING = "group/1", "group-forwarding/1"
SERVICES = LINKS, FORWARDING
MAX_MESSAGE = 64 << 10


@dataclass(frozen=True)
class Hello:
    """Each end's first."""

    member: bytes
    arrival: int = 0
    """The receiver's, if it has none yet. So those that dial one member are numbered in the order in which they did."""
    seen_at: str = ""
    """The IP address that the receiver's connection came from, which it needs in order to punch."""
    door: bytes = field(default=b"", repr=False)
    relays: tuple[str, ...] = field(default=(), repr=False)
    """The secret of the group's door, and the tickets of the relays that it is at."""


@dataclass(frozen=True)
class Ring:
    """To the end that has dialled the link: dial once more with this token, for a stream to that member."""

    token: bytes
    member: bytes
    hops: int


Message = Hello | Member | Ring | Unknown

_VOCABULARY = Vocabulary[Message](Message)
encode = _VOCABULARY.encode


def decode(data: bytes | memoryview) -> Message:
    message = _VOCABULARY.decode(data)
    try:
        if isinstance(message, Member):
            message.check()
            if parse_ticket(message.ticket).public_key != message.public_key:
                raise BadTicketError
        elif isinstance(message, Hello):
            is_sound = len(message.member) == ID_BYTES and 0 <= message.arrival < MAX_COUNT
            if not is_sound or len(message.door) not in (0, KEY_BYTES):
                raise ProtocolError("the peer sent a greeting that cannot be.")
            if len(message.relays) > MAX_RELAYS or not all(
                (ticket := parse_ticket(relay)).is_relay and ticket.key for relay in message.relays
            ):
                raise BadTicketError
    except BadTicketError:
        raise ProtocolError("the peer sent a ticket that is not what it should be.") from None
    return message
