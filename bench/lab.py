"""What the rows that run in the network lab share."""

from __future__ import annotations

from pathlib import Path

from bench.results import Unavailable
from netlab import DOCUMENTATION_NET, Host, Lab, why_unavailable


def new_lab(public_net: str = DOCUMENTATION_NET) -> Lab:
    if reason := why_unavailable():
        raise Unavailable(reason)
    return Lab(public_net)


def bytes_sent(host: Host) -> int:
    """On the host's interface, headers and retransmissions included."""
    with host.entered():
        lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.strip().startswith("wan:"))
