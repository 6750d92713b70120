"""The port forwards of rented containers, from the variables that their providers set."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping

from p2psync._wire.address import Address, parse_address

# For vast.ai and RunPod: the variable with the public IP, and the prefix of those with the public ports.
_PROVIDERS = (("PUBLIC_IPADDR", "VAST_TCP_PORT_"), ("RUNPOD_PUBLIC_IP", "RUNPOD_TCP_PORT_"))
_LAST_PORT = 65535


def forwards(environment: Mapping[str, str]) -> Iterator[tuple[int, Address]]:
    """Each port inside the container, with the public address that leads to it."""
    for host_variable, prefix in _PROVIDERS:
        for name, value in sorted(environment.items()):
            if match := re.fullmatch(prefix + "([0-9]{1,6})", name):
                with contextlib.suppress(ValueError):
                    public = parse_address(f"{environment.get(host_variable, '').strip()}:{value}")
                    # Asking for a port that cannot exist, such as 70000, gets one with the same number on both sides.
                    yield (int(match[1]) if int(match[1]) <= _LAST_PORT else public.port), public


def forwarded_addresses(environment: Mapping[str, str], port: int) -> list[Address]:
    return [public for inside, public in forwards(environment) if inside == port]
