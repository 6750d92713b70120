"""The options of a node and of a fetch, checked."""

from __future__ import annotations

import math
import numbers
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from p2psync._units import parse_rate, parse_size
from p2psync._wire.address import Address, parse_typed_address
from p2psync._wire.keys import parse_key
from p2psync._wire.ticket import MAX_ADDRESSES, MAX_RELAYS, Ticket, parse_ticket

DEFAULT_NAME = "default"
_MAX_NAME = 256


class NodeOptions(TypedDict, total=False):
    listen: str | int | None
    announce: str | Sequence[str] | None
    relay: str | Sequence[str] | None
    port_mapping: bool
    key: str | bytes | None
    identity: str | os.PathLike[str] | None
    keep_versions: int
    pinned_limit: int | str | None
    max_state_size: int | str | None
    cache_limit: int | str | None
    cache_dir: str | os.PathLike[str] | None
    stall_timeout: float
    upload_limit: float | str | None
    download_limit: float | str | None
    compression: Literal["auto", "on", "off"]
    reseed: bool


class Settings:
    def __init__(self, **options: Unpack[NodeOptions]) -> None:
        if unknown := sorted(options.keys() - NodeOptions.__annotations__.keys()):
            raise TypeError(f"{unknown[0]!r} is not an option. There are: {', '.join(NodeOptions.__annotations__)}")
        self.port_mapping = checked_flag("port_mapping", options.get("port_mapping", False))
        # A ticket also holds the loopback address, and the one that the router maps.
        self.announce = _announced(options.get("announce"), MAX_ADDRESSES - 1 - self.port_mapping)
        """Port 0 stands for the port that the node listens on."""
        self.listen = _listening(options.get("listen", ""), self.announce)
        self.relays = _relays(options.get("relay"))
        if self.port_mapping and (self.listen is None or self.listen.is_loopback):
            raise ValueError("port_mapping needs a port that the router can reach. Listen on 0.0.0.0")
        self.key = _key(options.get("key"))
        self.identity = _path(options.get("identity"))
        self.cache_dir = _path(options.get("cache_dir"))
        self.keep_versions = int(_number("keep_versions", options.get("keep_versions", 2), at_least=1))
        self.pinned_limit = _size("pinned_limit", options.get("pinned_limit"))
        self.max_state_size = _size("max_state_size", options.get("max_state_size"))
        self.cache_limit = _size("cache_limit", options.get("cache_limit"))
        self.stall_timeout = _number("stall_timeout", options.get("stall_timeout", 30), at_least=0.1)
        self.upload_limit = _size("upload_limit", options.get("upload_limit"), parse_rate, at_least=1)
        self.download_limit = _size("download_limit", options.get("download_limit"), parse_rate, at_least=1)
        self.compression = options.get("compression", "auto")
        if self.compression not in ("auto", "on", "off"):
            raise ValueError(f'compression must be "auto", "on" or "off", not {self.compression!r}')
        self.reseed = checked_flag("reseed", options.get("reseed", True))


def _relays(value: str | Sequence[str] | None) -> list[Ticket]:
    tickets = list(dict.fromkeys(map(parse_ticket, strings("relay", () if value is None else value))))
    if not all(ticket.is_relay and ticket.key for ticket in tickets):
        raise ValueError("relay takes the ticket that `p2psync relay` prints, not an address or a node's ticket")
    if len(tickets) > MAX_RELAYS:
        raise ValueError(f"relay takes at most {MAX_RELAYS} tickets, not {len(tickets)}")
    return tickets


def checked_flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{option} must be True or False, not {value!r}")
    return value


def _key(key: str | bytes | None) -> bytes | None:
    if key is not None:
        return parse_key(key)
    text = os.environ.get("P2PSYNC_KEY")
    return parse_key(text, origin="P2PSYNC_KEY") if text else None


def _path(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path).expanduser().absolute()


def _address(option: str, text: str) -> tuple[str, int | None]:
    try:
        return parse_typed_address(text)
    except ValueError as error:
        raise ValueError(f"{option}={text!r} is not an address: {error}") from None


def _announced(value: str | Sequence[str] | None, most: int) -> list[Address]:
    found: dict[Address, None] = {}
    for text in (text for entry in strings("announce", value or ()) for text in entry.split(",")):
        host, port = _address("announce", text)
        address = Address(host, port or 0)
        if not host or port == 0 or (address.ip and address.ip.is_unspecified):
            raise ValueError(
                f"announce={text!r} leads nowhere. Give the address at which peers reach this machine, such as "
                "203.0.113.7 or 203.0.113.7:7000"
            )
        found[address] = None
        if len(found) > most:
            raise ValueError(f"announce has too many addresses: a ticket has room for {most}. Leave out the rest")
    return list(found)


def _listening(value: object, announce: Sequence[Address]) -> Address | None:
    """With no port of its own, it takes the announced one."""
    if value is None:
        if announce:
            raise ValueError("announce names a port, but with listen=None nothing listens there. Leave out either")
        return None
    if isinstance(value, bool):
        raise TypeError(f"listen must be a port, an address or None, not {value!r}")
    host, port = _address("listen", str(value)) if value != "" else ("", None)
    if port is None:
        ports = {address.port for address in announce} - {0}
        if len(ports) > 1:
            raise ValueError("announce names several ports. Give the one on this machine that they lead to as listen")
        port = max(ports, default=0)
    return Address(host, port)


def _number(option: str, value: object, *, at_least: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{option} must be a number, not {value!r}")
    if not at_least <= float(value) < math.inf:
        raise ValueError(f"{option} must be finite and at least {at_least:g}, not {value!r}")
    return float(value)


def _size(
    option: str, value: object, parse: Callable[[str, str], int] = parse_size, *, at_least: int = 0
) -> int | None:
    if isinstance(value, str):
        return parse(value, option)
    return None if value is None else int(_number(option, value, at_least=at_least))


def strings(option: str, value: str | Iterable[str]) -> list[str]:
    """One string or several. The error never repeats the value, which may be a secret."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{option} must be a str or a list of them")
    return items


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME:
        raise ValueError(f"name must be a str of 1 to {_MAX_NAME} characters")
    return name


def checked_step(step: Any) -> int:
    """Also takes numpy's integers and one-element integer tensors."""
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(f"step must be an integer, not {step!r}") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"step must fit in 64 bits, and {number} does not")
    return int(number)


def checked_timeout(timeout: float | None) -> float | None:
    return None if timeout in (None, math.inf) else _number("timeout", timeout, at_least=0)
