"""`host:port`, read and written."""

from __future__ import annotations

import ipaddress
import re
from typing import NamedTuple

_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|(?P<host>[\w.-]{0,253})):(?P<port>[0-9]{1,5})")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The host as an IP address, unless it is a name."""
        try:
            ip = ipaddress.ip_address(self.host)
        except ValueError:
            return None
        return getattr(ip, "ipv4_mapped", None) or ip

    @property
    def is_loopback(self) -> bool:
        return self.ip.is_loopback if self.ip else self.host == "localhost"

    def unmapped(self) -> Address:
        """With an IPv4 host written as such, where a dual-stack socket reports `::ffff:203.0.113.7`."""
        return self._replace(host=str(self.ip or self.host))


def parse_address(text: str, *, listening: bool = False) -> Address:
    """Only an address to listen on may leave out the host or have port 0. Raises `ValueError`."""
    match = _ADDRESS.fullmatch(text.strip())
    if match:
        address = Address(match["v6"] or match["host"], int(match["port"]))
        if address.port <= 65535 and (listening or (address.host and address.port)):
            return address
    raise ValueError("write it as host:port, such as 203.0.113.7:7000, [2001:db8::7]:7000 or example.org:7000")


def parse_typed_address(text: str) -> tuple[str, int | None]:
    """A host and a port, of which a person may leave out either. Raises `ValueError`."""
    text = text.strip().removeprefix("tcp://")
    if text.isdecimal() or text.startswith("*:"):
        text = ":" + text.removeprefix("*:")
    elif ":" in text and Address(text, 0).ip:
        host, _, last = text.rpartition(":")
        if Address(host, 0).ip and last.isdecimal() and len(last) > 3:
            raise ValueError(f"its end may be a port. Write [{host}]:{last} or [{text}]")
        text = f"[{text}]"
    is_bare = bool(text) and (":" not in text or text.endswith("]"))
    address = parse_address(text + ":0" * is_bare, listening=True)
    if address.ip is None and re.fullmatch(r"[0-9.]+|.*:.*", address.host):
        raise ValueError("an IP address is written like 203.0.113.7 or [2001:db8::7], and a port follows a colon")
    return address.host, None if is_bare else address.port
