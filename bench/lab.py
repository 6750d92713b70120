"""What the rows that run in the network lab share."""

from __future__ import annotations

from pathlib import Path

from bench.results import Unavailable
from netlab import DOCUMENTATION_NET, Host, Lab, why_unavailable


def new_lab(public_net: str = DOCUMENTATION_NET) -> Lab:
    if reason := why_unavailable():
        raise Unavailable(reason)
    return Lab(public_net)


def bytes_sent(host: Host, interface: str = "wan") -> int:
    """Headers and retransmissions included."""
    return _counters(host, interface)[8]


def bytes_received(host: Host, interface: str = "wan") -> int:
    return _counters(host, interface)[0]


def _counters(host: Host, interface: str) -> list[int]:
    with host.entered():
        lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    rows = (line.strip().partition(":") for line in lines)
    return next([int(word) for word in words.split()] for name, _, words in rows if name == interface)


def tcp_counters(host: Host) -> dict[str, int]:
    """The kernel's totals for the host, such as `OutSegs` and `RetransSegs`."""
    with host.entered():
        lines = Path("/proc/thread-self/net/snmp").read_text().splitlines()
    names, values = (line.split()[1:] for line in lines if line.startswith("Tcp:"))
    return dict(zip(names, map(int, values), strict=True))
