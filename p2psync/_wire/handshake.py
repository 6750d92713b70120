"""The greeting and the Noise handshake, as a script for each side.

A script is a generator. It yields bytes to have them sent, or a count to be given that many bytes, and
returns the `Session`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TypeVar

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from p2psync._errors import ProtocolError
from p2psync._packing import pack, unpack_map
from p2psync._wire import aegis
from p2psync._wire.keys import selector
from p2psync._wire.noise import PUBLIC_KEY_BYTES, TAG_BYTES, Garbled, SymmetricState, agree, public_key
from p2psync._wire.records import HEADER_BYTES, RecordCipher, frame, frame_length

T = TypeVar("T")
Script = Generator[bytes | int, bytes, T]

# The blank line makes a web server answer at once, where it would otherwise wait for more headers.
MAGIC = b"P2PSYNC PEER\r\n\r\n"
# Of all that peers say to each other. Only one is spoken, so any change that an older peer would misread raises it.
VERSION = 2
# All that an unauthenticated peer can make us hold.
MAX_HANDSHAKE_FRAME = 4096

# What a connection is for. A node's own greeting names no role, and neither does that of a lane.
LANE = ""
LINK = "link"
CALLBACK = "callback"
RELAY = "relay"

_REFUSAL_LABEL = b"p2psync 2 refusal"
_AEGIS_LABEL = b"p2psync 1 aegis-256x2"
_SEALED_KEY = PUBLIC_KEY_BYTES + TAG_BYTES


class Foreign(Exception):
    """The other side is not p2psync."""


class Refused(Exception):
    """The key was refused, by the holder of the static key that was asked for."""


class WrongPeer(Exception):
    """The responder names another static key than the one that was asked for. Damage on the way can cause that too."""


class WrongRole(Exception):
    """A relay answered where a node was expected, or the reverse."""


@dataclass(frozen=True)
class Session:
    """The outcome of a handshake. The other side has proved that it holds `key`."""

    sending: RecordCipher
    receiving: RecordCipher
    peer_key: bytes
    key: bytes = field(repr=False)
    role: str = LANE
    """As the initiator named it."""


def greeting(role: str = LANE) -> bytes:
    fields = {"versions": [VERSION], "aegis": aegis.is_available()}
    return MAGIC + frame(pack({**fields, "role": role} if role else fields))


def _read_frame() -> Script[bytes]:
    length = frame_length((yield HEADER_BYTES), MAX_HANDSHAKE_FRAME)
    return (yield length)


def _read_greeting(role: str) -> Script[tuple[bytes, bool, str]]:
    """Returns the peer's greeting, whether both sides have AEGIS, and the role that it names."""
    # Five bytes tell services apart, and the shortest answer (a TLS alert) has seven.
    opening = yield 5
    if opening == MAGIC[:5]:
        opening += yield len(MAGIC) - 5
    if opening != MAGIC:
        raise Foreign
    body = yield from _read_frame()
    try:
        fields = unpack_map(body)
        version = max(map(operator.index, fields["versions"]))
    except (ValueError, KeyError, TypeError):
        raise Garbled("an unreadable greeting") from None
    if version != VERSION:
        release, side = ("an earlier", "on that machine") if version < VERSION else ("a later", "on this machine")
        raise ProtocolError(
            f"the peer runs {release} release, which speaks protocol {version} where this one speaks {VERSION}. "
            f"Upgrade p2psync {side}."
        )
    their_role = str(fields.get("role", LANE))
    if (their_role == RELAY) != (role == RELAY):
        raise WrongRole
    return MAGIC + frame(body), fields.get("aegis") is True and aegis.is_available(), their_role


def _split(noise: SymmetricState, use_aegis: bool) -> list[RecordCipher]:
    """The initiator's sending cipher, then the responder's."""
    keys = noise.side_keys(_AEGIS_LABEL, 2)
    return [
        RecordCipher(cipher, aegis.Aegis(key) if use_aegis else None)
        for cipher, key in zip(noise.split(), keys, strict=True)
    ]


def _start(prologue: bytes, responder: bytes) -> SymmetricState:
    noise = SymmetricState(prologue)
    noise.mix_hash(responder)
    return noise


def initiate(static: X25519PrivateKey, key: bytes, peer_key: bytes | None, role: str = LANE) -> Script[Session]:
    """It takes one round trip, and one more if the peer has to be asked for its static key."""
    ours, greeted = greeting(role), None
    if peer_key is None:
        yield ours + frame(b"")
        greeted = yield from _read_greeting(role)
        peer_key = yield from _read_frame()

    # -> e, es, s, ss
    noise, ephemeral = _start(ours, peer_key), X25519PrivateKey.generate()
    noise.mix_ephemeral(message := public_key(ephemeral))
    noise.mix_key(agree(ephemeral, peer_key))
    message += noise.encrypt_and_hash(public_key(static))
    noise.mix_key(agree(static, peer_key))
    yield (b"" if greeted else ours) + frame(message + noise.encrypt_and_hash(selector(key)))

    theirs, use_aegis, _ = greeted or (yield from _read_greeting(role))
    message = yield from _read_frame()
    if len(message) == PUBLIC_KEY_BYTES:
        raise Garbled("an opening that the peer could not read") if message == peer_key else WrongPeer
    if len(message) == TAG_BYTES:
        noise.side_cipher(_REFUSAL_LABEL).decrypt(message)
        raise Refused

    # <- e, ee, se, psk
    noise.mix_ephemeral(their_ephemeral := message[:PUBLIC_KEY_BYTES])
    noise.mix_key(agree(ephemeral, their_ephemeral))
    noise.mix_key(agree(static, their_ephemeral))
    noise.mix_key_and_hash(key)
    if noise.decrypt_and_hash(message[PUBLIC_KEY_BYTES:]) != theirs:
        raise Garbled("a greeting that was changed")

    sending, receiving = _split(noise, use_aegis)
    sending.seal(b"", memoryview(proof := bytearray(HEADER_BYTES + TAG_BYTES)))
    yield bytes(proof)
    return Session(sending, receiving, peer_key, key, role)


def respond(static: X25519PrivateKey, find_key: Callable[[bytes], bytes | None], role: str = LANE) -> Script[Session]:
    """`find_key` gives the key that a selector names, if this node honours it."""
    yield (ours := greeting(role))
    theirs, use_aegis, their_role = yield from _read_greeting(role)
    if not (message := (yield from _read_frame())):
        yield frame(public_key(static))
        message = yield from _read_frame()

    # -> e, es, s, ss
    noise = _start(theirs, public_key(static))
    their_ephemeral, message = message[:PUBLIC_KEY_BYTES], message[PUBLIC_KEY_BYTES:]
    try:
        noise.mix_ephemeral(their_ephemeral)
        noise.mix_key(agree(static, their_ephemeral))
        peer_key = noise.decrypt_and_hash(message[:_SEALED_KEY])
        noise.mix_key(agree(static, peer_key))
        key = find_key(noise.decrypt_and_hash(message[_SEALED_KEY:]))
    except Garbled:  # this lets the initiator tell damage from a ticket for another node
        yield frame(public_key(static))
        raise
    if key is None:
        yield frame(noise.side_cipher(_REFUSAL_LABEL).encrypt(b""))
        raise Refused

    # <- e, ee, se, psk
    ephemeral = X25519PrivateKey.generate()
    noise.mix_ephemeral(public_key(ephemeral))
    noise.mix_key(agree(ephemeral, their_ephemeral))
    noise.mix_key(agree(ephemeral, peer_key))
    noise.mix_key_and_hash(key)
    yield frame(public_key(ephemeral) + noise.encrypt_and_hash(ours))

    # Anybody can replay an opening. Only this record shows that the initiator holds the key, and is there now.
    receiving, sending = _split(noise, use_aegis)
    proof = yield from _read_frame()
    receiving.open(memoryview(proof), memoryview(bytearray(len(proof))))
    return Session(sending, receiving, peer_key, key, their_role)
