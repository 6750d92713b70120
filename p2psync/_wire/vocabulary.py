"""Messages are frozen dataclasses, and travel as maps of their fields. `type` holds the class's name in lower case."""

from __future__ import annotations

import types
import typing
from typing import Any, Generic, TypeVar

from p2psync._errors import ProtocolError
from p2psync._packing import pack, unpack_map
from p2psync._wire.address import Address, parse_address
from p2psync._wire.ticket import MAX_ADDRESSES

M = TypeVar("M")


class Vocabulary(Generic[M]):
    """The classes of a union, one of which is named `Unknown` and stands for any other type of message.

    A field is a plain value, an `Address`, a `tuple[X, ...]` or an `X | None`. Unknown fields are ignored and missing
    ones take their defaults.
    """

    def __init__(self, union: object) -> None:
        self._kinds = {kind.__name__.lower(): (kind, typing.get_type_hints(kind)) for kind in typing.get_args(union)}
        self._with_addresses = {kind for kind, hints in self._kinds.values() if "Address" in str(hints)}

    def encode(self, message: M, **header: int) -> bytes:
        fields = vars(message)
        if type(message) in self._with_addresses:
            fields = {name: _plain(value) for name, value in fields.items()}
        return pack({"type": type(message).__name__.lower(), **header, **fields})

    def decode(self, data: bytes | memoryview) -> M:
        return self.decode_with_header(data)[0]

    def decode_with_header(self, data: bytes | memoryview, *keys: str) -> tuple[M, dict[str, int]]:
        """Also returns those of the integers named `keys` that stand beside the message's own fields."""
        try:
            fields = unpack_map(data)
            kind, hints = self._kinds.get(_typed("type", fields["type"], str), self._kinds["unknown"])
            message = kind(
                **{
                    name: value if type(value) is hints[name] else _typed(name, value, hints[name])
                    for name, value in fields.items()
                    if name in hints
                }
            )
            return message, {key: _typed(key, fields[key], int) for key in keys if key in fields}
        except (ValueError, KeyError, TypeError) as error:
            raise ProtocolError(f"the peer sent an invalid message: {error}") from None


def _plain(value: object) -> object:
    if isinstance(value, Address):
        return str(value)
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _typed(name: str, value: Any, hint: Any) -> Any:
    if hint is Address:
        return parse_address(_typed(name, value, str))
    if isinstance(hint, types.UnionType):
        return None if value is None else _typed(name, value, hint.__args__[0])
    if isinstance(hint, types.GenericAlias):
        item = hint.__args__[0]
        values = _typed(name, value, tuple)[: MAX_ADDRESSES if item is Address else None]
        return tuple(_typed(name, each, item) for each in values)
    if not isinstance(value, hint) or (hint is int and isinstance(value, bool)):
        raise TypeError(f"{name} has the wrong type")
    return value
