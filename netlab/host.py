"""An end host, and the faults that can befall its site."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from netlab.link import DelayLine, Link
from netlab.namespace import LabError, Namespace

if TYPE_CHECKING:
    from netlab.lab import Lab

_PIDFD_GETFD = 438  # `ss --kill` needs a kernel option that many lack


@dataclass
class Host(Namespace):
    """An end host, with the switches for its site's link and routers."""

    lab: Lab = field(repr=False)
    ip: str
    public_ip: str
    ip6: str | None
    routers: list[Namespace]  # nearest first
    port: str  # the internet router's interface to this site
    delayline: DelayLine | None = field(repr=False)

    def shape(self, link: Link) -> None:
        """Change the link, also in mid-transfer."""
        if self.delayline is None:
            raise LabError("only a host made with link=Link(...) can be shaped")
        self.delayline.shape(link)

    @contextlib.contextmanager
    def blackhole(self, *, above_bytes: int = 0) -> Iterator[None]:
        """Silently drop the site's packets: all, or only big ones (a path-MTU black hole)."""
        if above_bytes:  # otherwise the rule would see offloaded 64 KiB bundles, not packets
            for host in self.lab.hosts.values():
                (host.routers or [host])[-1].iproute("link set wan gso_max_segs 1")
        table = f"inet fault_{secrets.token_hex(4)}"
        rules = "".join(f'{s} "{self.port}" meta length > {above_bytes} drop;' for s in ("iifname", "oifname"))
        chain = f"chain hole {{ type filter hook forward priority 0; {rules} }}"
        self.lab.internet.nft(f"table {table} {{\n{chain}\n}}")
        try:
            yield
        finally:
            self.lab.internet.nft(f"delete table {table}")

    def reset_connections(self) -> None:
        """Abort every TCP connection of this host, and send each peer a reset."""
        libc = ctypes.CDLL(None, use_errno=True)
        for pid, fd in set(re.findall(r"pid=(\d+),fd=(\d+)", self.run("ss", "-tnp", "state", "established"))):
            with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(int(pid))) as process:
                if (copy := libc.syscall(_PIDFD_GETFD, process.fileno(), int(fd), 0)) >= 0:
                    libc.connect(copy, bytes(16), 16)  # to no address, which on Linux disconnects
                    os.close(copy)

    def forget_mappings(self) -> None:
        """Drop all NAT state, as a rebooted router would."""
        for router in self.routers:
            router.run("conntrack", "-F")

    def expire_idle_after(self, seconds: int) -> None:
        """Make the NAT forget TCP connections that stay idle this long."""
        for router in self.routers:
            router.sysctl("net.netfilter.nf_conntrack_tcp_timeout_established", seconds)
