"""The two sides of a timed fetch."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from bench.states import digest, random_state
from p2psync import Node, Progress, ProtocolError, Report
from p2psync._cli.bench import plain_tcp
from p2psync._net.interfaces import host_id, may_dial
from p2psync._wire.address import parse_address
from p2psync._wire.ticket import parse_ticket

# The state in which a donor tells a joiner what to expect, and how to get plain TCP.
_TERMS = "p2psync.bench"
# Larger than a CPU's caches, so that plain TCP is memory to memory like a fetch. More data goes round again.
_PLAIN_BYTES = 256 << 20
# One stream can take an hour on a lossy link that a fetch crosses in a minute. This shows its rate.
_PLAIN_S = 10


class Donor:
    """Serves some bytes of random weights, and plain TCP beside it."""

    def __init__(self, size: int, listen: str) -> None:
        with contextlib.ExitStack() as stack:
            self.node = stack.enter_context(Node(listen=listen))
            host = parse_address(listen, listening=True).host
            self._plain = stack.enter_context(contextlib.closing(plain_tcp.Sender(host, _PLAIN_BYTES)))
            self.state = self.load(size)
            self.publish()
            self.close = stack.pop_all().close

    def load(self, size: int) -> Any:
        return random_state(size)

    def publish(self) -> None:
        terms = {"digest": digest(self.state), "port": self._plain.port, "token": self._plain.token}
        self.node.publish(terms, name=_TERMS)
        self.node.publish(self.state)

    def ticket(self) -> str:
        return self.node.ticket


class Timed(NamedTuple):
    report: Report
    seconds: float
    """As the caller saw it, from dialling to usable tensors."""

    @property
    def rate(self) -> float:
        """Bytes a second. A checkpoint may repeat itself, and what did not travel does not count."""
        return (self.report.total_bytes - self.report.reused_bytes) / self.seconds


class Joiner:
    """Times transfers from a `Donor`."""

    def __init__(self, ticket: str, compression: Literal["auto", "off"] = "off") -> None:
        """Without compression a fetch measures the link, as plain TCP does."""
        self._ticket = ticket
        self._new_node = functools.partial(Node, listen=None, compression=compression)
        self._node = self._new_node()
        parsed = parse_ticket(ticket)
        same_host = parsed.host in (None, host_id())
        self._hosts = [a.host for a in parsed.addresses if a.ip is None or may_dial(a, same_host=same_host)]

    def fetch(self, progress: Callable[[Progress], None] | bool = False, *, cold: bool = False) -> Timed:
        """One whole fetch, checked afterwards. Unless it is `cold`, it may land in the buffer of the one before."""
        expected = self._terms()["digest"]
        with self._new_node() if cold else contextlib.nullcontext(self._node) as node:
            began = time.perf_counter()
            got = node.fetch(self._ticket, progress=progress)
            seconds = time.perf_counter() - began
        if digest(got.state) != expected:
            raise ProtocolError("what arrived differs from what was sent. Please report this as a bug.")
        return Timed(got.report, seconds)

    def plain_rate(self, size: int) -> float | None:
        """Bytes a second over plain TCP, or `None` where the donor's second port cannot be reached."""
        terms = self._terms()
        while self._hosts:
            try:
                where = self._hosts[0], terms["port"], terms["token"]
                *_, (seconds, done) = plain_tcp.arrivals(*where, size, _PLAIN_S, min(size, _PLAIN_BYTES))
                return done / seconds
            except OSError:
                del self._hosts[0]
        return None

    def _terms(self) -> Any:
        with Node(listen=None) as node:
            return node.fetch(self._ticket, name=_TERMS).state
