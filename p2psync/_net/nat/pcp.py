"""The Port Control Protocol (RFC 6887) and its forerunner NAT-PMP (RFC 6886). Both are UDP requests to the router."""

from __future__ import annotations

import contextlib
import ipaddress
import math
import random
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from blake3 import blake3

from p2psync._net.nat.mapping import Mapper, MappingError
from p2psync._net.sockets import naming_shortages
from p2psync._wire.address import Address

_PORT = 5351
# The router is one hop away, so it nearly always answers within these. A node's start waits no longer.
_WAITS_S = (0.25, 0.5)
# PCP then goes on asking in the background, with pauses that double and vary by a tenth (RFC 6887, 8.1.1).
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _JITTER = 3.0, 1024.0, 0.1
# Renewals are never closer (RFC 6887, 11.2.1). Nor are they far apart, so that a restarted router soon forwards again.
_CLOSEST_RENEWALS_S, _FURTHEST_RENEWALS_S = 4.0, 16.0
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


class _Question:
    """A request to the router. Its answer counts whenever it comes, until `close`."""

    def __init__(self, build: Callable[[str], bytes], size: int, mark: bytes = b"") -> None:
        """`build` makes the request from our own address. An answer has at least `size` bytes, and holds `mark`."""
        self.gateway, self._size, self._mark = default_gateway(), size, mark
        with self._talking(), contextlib.ExitStack() as stack:
            self._sock = stack.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
            self._sock.connect((self.gateway, _PORT))
            self._request = build(self._sock.getsockname()[0])
            self.close = stack.pop_all().close

    def send(self) -> None:
        with self._talking():
            self._sock.send(self._request)

    def has_news(self) -> bool:
        (poll := select.poll()).register(self._sock, select.POLLIN)
        return bool(poll.poll(0))

    def answer(self, seconds: float) -> bytes | None:
        deadline = time.monotonic() + seconds
        with self._talking(), contextlib.suppress(TimeoutError):
            while (left := deadline - time.monotonic()) > 0:
                self._sock.settimeout(left)
                answer = self._sock.recv(_MAX_DATAGRAM)
                if answer[:1] != self._request[:1]:
                    raise MappingError(f"{self.gateway} speaks another version")
                if len(answer) >= self._size and answer[1] == self._request[1] | _ANSWER_BIT and self._mark in answer:
                    return answer[: self._size]
        return None

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            with naming_shortages():
                yield
        except OSError as error:
            raise MappingError(f"{self.gateway} does not offer it ({error.strerror})") from None


def _ask(request: bytes, size: int) -> bytes:
    with contextlib.closing(_Question(lambda _: request, size)) as question:
        for wait in _WAITS_S:
            question.send()
            if answer := question.answer(wait):
                return answer
    raise MappingError(f"{question.gateway} did not answer")


def next_pause(last: float | None, *, is_renewal: bool) -> float:
    """The seconds from one PCP request to the next, given the pause before it."""
    pause = min(2 * last, _FURTHEST_RENEWALS_S if is_renewal else _LONGEST_PAUSE_S) if last else _FIRST_PAUSE_S
    pause *= 1 + random.SystemRandom().uniform(-_JITTER, _JITTER)
    return max(pause, _CLOSEST_RENEWALS_S) if is_renewal else pause


def _check(result: int, reasons: dict[int, str]) -> None:
    if result:
        raise MappingError(f"the router refused: {reasons.get(result, f'result {result}')}")


def _mapped(host: str) -> bytes:
    return ipaddress.IPv6Address(f"::ffff:{host}").packed


class Pcp(Mapper):
    name = "PCP"

    def __init__(self, port: int, secret: bytes) -> None:
        self._port = self._outside_port = port
        # A router lets only the same nonce renew or remove a mapping, and that may outlive the process that made it.
        self._nonce = blake3(secret + port.to_bytes(2, "big"), derive_key_context="p2psync 1 PCP nonce").digest(12)
        self._question: _Question | None = None
        self._is_mapped = False
        self._sent_at, self._due = -math.inf, -math.inf
        self._pause: float | None = None

    @property
    def is_pending(self) -> bool:
        return self._question is not None

    def request(self, lifetime: int) -> tuple[Address, float]:
        try:
            if self._question is None or self._question.gateway != default_gateway():
                self._forget()
                self._question = self._new_question(lifetime)
            self._send_if_due(self._question)
            answer = self._question.answer(sum(_WAITS_S))
        except BaseException:
            self._forget()
            raise
        if answer is None:
            raise MappingError(f"{self._question.gateway} has not answered")
        self._forget()
        _, _, result, granted, _, _, _, _, port, host = _PCP_ANSWER.unpack(answer)
        _check(result, _PCP_RESULTS)
        self._outside_port, self._is_mapped = port, True
        return Address(str(ipaddress.IPv6Address(host)), port).unmapped(), granted

    def pursue(self) -> bool:
        assert self._question is not None
        if self._question.has_news():
            return True
        try:
            self._send_if_due(self._question)
        except MappingError:
            return True
        return False

    def remove(self) -> None:
        wait = sum(_WAITS_S) if self._is_mapped else 0  # a router that has never answered must not delay the end
        self._is_mapped = False
        self._forget()
        with contextlib.closing(self._new_question(0)) as question:
            question.send()
            question.answer(wait)

    def _new_question(self, lifetime: int) -> _Question:
        def build(own: str) -> bytes:
            ports = self._port, self._outside_port if lifetime else 0
            mapping = self._nonce, socket.IPPROTO_TCP, *ports, _mapped("0.0.0.0")
            return _PCP_REQUEST.pack(_PCP_VERSION, _PCP_MAP, lifetime, _mapped(own), *mapping)

        return _Question(build, _PCP_ANSWER.size, self._nonce)

    def _send_if_due(self, question: _Question) -> None:
        if time.monotonic() >= self._due and not (self._pause and question.has_news()):
            question.send()
            self._sent_at, self._pause = time.monotonic(), next_pause(self._pause, is_renewal=self._is_mapped)
            self._due = self._sent_at + self._pause

    def _forget(self) -> None:
        if self._question is not None:
            self._question.close()
        self._question, self._pause, self._due = None, None, self._sent_at + _CLOSEST_RENEWALS_S


class NatPmp(Mapper):
    name = "NAT-PMP"

    def __init__(self, port: int, secret: bytes) -> None:
        self._port = self._outside_port = port

    def request(self, lifetime: int) -> tuple[Address, float]:
        answer = _ask(bytes([_PMP_VERSION, _PMP_ADDRESS]), _PMP_ADDRESS_ANSWER.size)
        _, _, result, _, host = _PMP_ADDRESS_ANSWER.unpack(answer)
        _check(result, _PMP_RESULTS)
        self._outside_port, granted = self._map(self._outside_port, lifetime)
        return Address(socket.inet_ntoa(host), self._outside_port), granted

    def remove(self) -> None:
        self._map(0, 0)

    def _map(self, outside_port: int, lifetime: int) -> tuple[int, int]:
        request = _PMP_REQUEST.pack(_PMP_VERSION, _PMP_MAP_TCP, self._port, outside_port, lifetime)
        _, _, result, _, _, port, granted = _PMP_MAP_ANSWER.unpack(_ask(request, _PMP_MAP_ANSWER.size))
        _check(result, _PMP_RESULTS)
        return port, granted
