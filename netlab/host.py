"""An end host, and the faults that can befall its site."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from netlab.link import DelayLine, Link
from netlab.namespace import LabError, Namespace

if TYPE_CHECKING:
    from netlab.lab import Lab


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
    def blackhole(self, *, above_bytes: int = 0, direction: Literal["up", "down", "both"] = "both") -> Iterator[None]:
        """Silently drop the site's packets: all, or only big ones (a path-MTU black hole)."""
        sides = {"up": ["iifname"], "down": ["oifname"], "both": ["iifname", "oifname"]}[direction]
        if above_bytes:  # otherwise the rule would see offloaded 64 KiB bundles, not packets
            for host in self.lab.hosts.values():
                (host.routers or [host])[-1].iproute("link set wan gso_max_segs 1")
        with self._filtered("".join(f'{s} "{self.port}" meta length > {above_bytes} drop;' for s in sides)):
            yield

    def reset_connections(self, seconds: float = 0.2) -> None:
        """Answer the site's TCP packets with resets for a moment, which ends the connections that are in use."""
        reject = "tcp flags & (syn | rst) == 0 reject with tcp reset;"
        with self._filtered("".join(f'{side} "{self.port}" {reject}' for side in ("iifname", "oifname"))):
            time.sleep(seconds)

    @contextlib.contextmanager
    def _filtered(self, rules: str) -> Iterator[None]:
        table = f"inet fault_{secrets.token_hex(4)}"
        chain = f"chain hole {{ type filter hook forward priority 0; {rules} }}"
        self.lab.internet.nft(f"table {table} {{\n{chain}\n}}")
        try:
            yield
        finally:
            self.lab.internet.nft(f"delete table {table}")

    def forget_mappings(self) -> None:
        """Drop all NAT state, as a rebooted router would."""
        for router in self.routers:
            router.run("conntrack", "-F")

    def expire_idle_after(self, seconds: int) -> None:
        """Make the NAT forget TCP connections that stay idle this long."""
        for router in self.routers:
            router.sysctl("net.netfilter.nf_conntrack_tcp_timeout_established", seconds)
