"""The Port Control Protocol (RFC 6887) and its forerunner NAT-PMP (RFC 6886). Both are UDP requests to the router."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import struct
from collections.abc import Callable
from pathlib import Path

from blake3 import blake3

from p2psync._net.nat.mapping import MappingError
from p2psync._net.sockets import naming_shortages
from p2psync._wire.address import Address

_PORT = 5351
# The router is one hop away, so it answers promptly or does not speak the protocol.
_WAITS_S = (0.25, 0.5)
_ANSWER_BIT = 0x80
_MAX_DATAGRAM = 1100
_ROUTE_VIA_GATEWAY = 0x2

_PCP_VERSION, _PCP_MAP = 2, 1
# Version, opcode, lifetime and the client's address; then nonce, protocol, inside port, outside port and address.
_PCP_REQUEST = struct.Struct(">BBxxI16s12sBxxxHH16s")
# Version, opcode, result, lifetime and epoch; then as in the request.
_PCP_ANSWER = struct.Struct(">BBxBII12x12sBxxxHH16s")
_PCP_RESULTS = {2: "it is not allowed", 7: "it has no usable outside address", 8: "it is out of resources"}

_PMP_VERSION, _PMP_ADDRESS, _PMP_MAP_TCP = 0, 0, 2
# Version, opcode, inside port, outside port and lifetime.
_PMP_REQUEST = struct.Struct(">BBxxHHI")
# Both begin with version, opcode, result and epoch.
_PMP_ADDRESS_ANSWER = struct.Struct(">BBHI4s")
_PMP_MAP_ANSWER = struct.Struct(">BBHIHHI")
_PMP_RESULTS = {2: "it is not allowed", 3: "it has no usable outside address", 4: "it is out of resources"}


def default_gateway() -> str:
    with contextlib.suppress(OSError), naming_shortages():
        rows = [line.split() for line in Path("/proc/thread-self/net/route").read_text().splitlines()[1:]]
        defaults = [
            row for row in rows if int(row[1], 16) == int(row[7], 16) == 0 and int(row[3], 16) & _ROUTE_VIA_GATEWAY
        ]
        if defaults:
            return socket.inet_ntoa(struct.pack("=I", int(min(defaults, key=lambda row: int(row[6]))[2], 16)))
    raise MappingError("no default IPv4 gateway was found")


def _ask(build: Callable[[str], bytes], size: int, is_ours: Callable[[bytes], bool] = lambda _: True) -> bytes:
    """Send what `build` makes of our own address, and return the first `size` bytes of the answer."""
    gateway = default_gateway()
    try:
        with naming_shortages(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
            sock.connect((gateway, _PORT))
            request = build(sock.getsockname()[0])
            for wait in _WAITS_S:
                sock.settimeout(wait)
                sock.send(request)
                with contextlib.suppress(TimeoutError):
                    answer = sock.recv(_MAX_DATAGRAM)
                    if answer[:1] != request[:1]:
                        raise MappingError(f"{gateway} speaks another version")
                    if len(answer) >= size and answer[1] == request[1] | _ANSWER_BIT and is_ours(answer):
                        return answer[:size]
    except OSError as error:
        raise MappingError(f"{gateway} does not offer it ({error.strerror})") from None
    raise MappingError(f"{gateway} did not answer")


def _check(result: int, reasons: dict[int, str]) -> None:
    if result:
        raise MappingError(f"the router refused: {reasons.get(result, f'result {result}')}")


def _mapped(host: str) -> bytes:
    return ipaddress.IPv6Address(f"::ffff:{host}").packed


class Pcp:
    name = "PCP"

    def __init__(self, port: int, secret: bytes) -> None:
        self._port = self._outside_port = port
        # A router lets only the same nonce renew or remove a mapping, and that may outlive the process that made it.
        self._nonce = blake3(secret + port.to_bytes(2, "big"), derive_key_context="p2psync 1 PCP nonce").digest(12)

    def request(self, lifetime: int) -> tuple[Address, float]:
        def build(own: str) -> bytes:
            ports = self._port, self._outside_port if lifetime else 0
            mapping = self._nonce, socket.IPPROTO_TCP, *ports, _mapped("0.0.0.0")
            return _PCP_REQUEST.pack(_PCP_VERSION, _PCP_MAP, lifetime, _mapped(own), *mapping)

        answer = _ask(build, _PCP_ANSWER.size, lambda answer: self._nonce in answer)
        _, _, result, granted, _, _, _, _, port, host = _PCP_ANSWER.unpack(answer)
        _check(result, _PCP_RESULTS)
        if lifetime:
            self._outside_port = port
        return Address(str(ipaddress.IPv6Address(host)), port).unmapped(), granted

    def remove(self) -> None:
        self.request(0)


class NatPmp:
    name = "NAT-PMP"

    def __init__(self, port: int, secret: bytes) -> None:
        self._port = self._outside_port = port

    def request(self, lifetime: int) -> tuple[Address, float]:
        answer = _ask(lambda _: bytes([_PMP_VERSION, _PMP_ADDRESS]), _PMP_ADDRESS_ANSWER.size)
        _, _, result, _, host = _PMP_ADDRESS_ANSWER.unpack(answer)
        _check(result, _PMP_RESULTS)
        self._outside_port, granted = self._map(self._outside_port, lifetime)
        return Address(socket.inet_ntoa(host), self._outside_port), granted

    def remove(self) -> None:
        self._map(0, 0)

    def _map(self, outside_port: int, lifetime: int) -> tuple[int, int]:
        request = _PMP_REQUEST.pack(_PMP_VERSION, _PMP_MAP_TCP, self._port, outside_port, lifetime)
        _, _, result, _, _, port, granted = _PMP_MAP_ANSWER.unpack(_ask(lambda _: request, _PMP_MAP_ANSWER.size))
        _check(result, _PMP_RESULTS)
        return port, granted
