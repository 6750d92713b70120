"""The length-prefixed protobuf messages that the daemon and libp2p's own protocols use. No I/O of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

ReceiveExactly = Callable[[int], Awaitable[bytes]]

# The longest of the daemon's answers is an error that lists every address it dialled.
_MAX_MESSAGE = 1 << 20
_VARINT_SHIFTS = range(0, 35, 7)


def framed(message: bytes) -> bytes:
    return _varint(len(message)) + message


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


async def read_message(receive: ReceiveExactly, kind: Any) -> Any:
    """Raises `OSError` or `EOFError`. It reads no further than the message, since other bytes may follow."""
    length = 0
    for shift in _VARINT_SHIFTS:
        (byte,) = await receive(1)
        length |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    if length <= _MAX_MESSAGE:
        with contextlib.suppress(DecodeError):
            return kind.FromString(await receive(length))
    raise OSError("an unreadable message")


async def read_fields(receive: ReceiveExactly) -> dict[int, object]:
    """A message for which hivemind has no class, as its values by their field numbers."""
    return fields_of((await read_message(receive, Empty)).SerializeToString())


def fields_of(message: object) -> dict[int, object]:
    """Empty for anything but a message's bytes."""
    with contextlib.suppress(DecodeError, TypeError):
        return {field.field_number: field.data for field in UnknownFieldSet(Empty.FromString(message))}
    return {}
