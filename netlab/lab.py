"""The lab itself: it builds sites around one internet router."""

from __future__ import annotations

import ipaddress
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from netlab.host import Host
from netlab.link import DelayLine, Link
from netlab.namespace import LabError, Namespace, run
from netlab.router import MASQUERADE, Nat, rules, start_miniupnpd

DOCUMENTATION_NET = "198.51.100.0/24"
# For software that refuses reserved addresses, as miniupnpd does. It exists only in the lab.
GLOBAL_LOOKING_NET = "11.99.0.0/24"

_JANITOR = Path(__file__).with_name("janitor.py")
_PACKAGES = {"ip": "iproute2", "nft": "nftables", "conntrack": "conntrack", "cc": "gcc"}


def why_unavailable() -> str | None:
    """Why no lab can be built on this machine, if none can. It finds out by building one."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "the network lab needs root on Linux"
    if missing := [package for tool, package in _PACKAGES.items() if not shutil.which(tool)]:
        return f"the network lab needs these packages: {' '.join(missing)}"
    try:
        with Lab() as lab:
            lab.host("probe", nat=["cone"], ipv6=True, link=Link())
    except (LabError, OSError) as error:  # such as in a container without CAP_SYS_ADMIN
        return f"the network lab cannot be built here: {error}"
    return None


class Lab:
    """Owns the namespaces and processes. A janitor removes them even if this process is killed."""

    def __init__(self, public_net: str = DOCUMENTATION_NET) -> None:
        self.prefix = f"lab{secrets.token_hex(4)}-"
        self.hosts: dict[str, Host] = {}
        self._net = ipaddress.IPv4Network(public_net)
        self._processes: list[subprocess.Popen[Any]] = []

    def __enter__(self) -> Lab:
        self.dir = Path(tempfile.mkdtemp(prefix=self.prefix))
        self._janitor = subprocess.Popen(
            [sys.executable, str(_JANITOR), self.prefix, str(self.dir), str(os.getpid())],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            self.internet = self.namespace("internet.0", forwards=True)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._janitor.communicate(b"\n")
        for process in self._processes:
            with process:  # closes its pipes and reaps it
                process.kill()

    def host(
        self,
        name: str,
        *,
        nat: Sequence[Nat] = (),
        ports: Mapping[int, int] | None = None,
        rst: bool = False,
        upnp: bool = False,
        ipv6: bool = False,
        link: Link | None = None,
        congestion: str | None = None,
    ) -> Host:
        """Add a site with one host.

        nat: its routers, nearest first. Empty is a public host; two are carrier-grade NAT.
        ports: TCP forwards, {public port: host port}, as for a rented container.
        rst: routers answer unsolicited SYNs with RST instead of dropping them.
        upnp: the nearest router offers UPnP IGD, NAT-PMP and PCP.
        ipv6: the host also gets a routed address, behind the routers' stateful firewall.
        congestion: TCP algorithm of the default route; overrides one set before connect().
        """
        if not re.fullmatch(r"\w+", name) or name in self.hosts:
            raise LabError(f"bad or repeated host name {name!r}")
        if set(nat) - set(MASQUERADE) or (not nat and (ports or upnp)):
            raise LabError(f"nat takes {list(MASQUERADE)}; ports and upnp need a NAT")
        if upnp and len(nat) == 1 and not self._net.is_global:
            raise LabError("miniupnpd refuses reserved addresses: use Lab(GLOBAL_LOOKING_NET)")
        n = len(self.hosts) + 2
        port, net6, public_ip = f"site{n}", f"2001:db8:{n}::", str(self._net[n])
        node = self.namespace(name)
        routers = [self.namespace(f"{name}.nat{i}", forwards=True) for i in range(len(nat))]
        inward = [*reversed(routers), node]
        delayline = self._access_link(port, inward[0], link)

        # Walk inward, joining each box's "wan" to the box above it.
        above, dev, gateway, ip = self.internet, port, str(self._net[1]), public_ip
        for depth, box in enumerate(inward):
            bits = 24 if depth else 32
            if depth:
                above.iproute(f"link add lan type veth peer name wan netns {box.ns}")
            above.iproute(f"addr add {gateway}/{bits} dev {dev}", f"link set {dev} up", f"route add {ip} dev {dev}")
            congctl = f"congctl {congestion}" if congestion and box is node else ""
            box.iproute(
                f"addr add {ip}/{bits} dev wan",
                "link set wan up",
                f"route add default via {gateway} dev wan onlink {congctl}",
            )
            if ipv6:
                above.iproute(f"addr add fe80::1/64 dev {dev}", f"route add {net6}/64 via fe80::2 dev {dev}")
                box.iproute("addr add fe80::2/64 dev wan", f"route add ::/0 via fe80::1 dev wan {congctl}")
            if box is node:
                break
            layer = len(nat) - 1 - depth
            subnet = f"100.{63 + layer}.{n}" if layer else f"192.168.{n}"
            above, dev, gateway, ip = box, "lan", f"{subnet}.1", f"{subnet}.2"
            forwards = {o: o if layer else i for o, i in (ports or {}).items()}
            box.nft(rules(nat[layer], rst, ip, forwards))
        if ipv6:
            node.iproute(f"addr add {net6}2/128 dev wan")
        if upnp:
            start_miniupnpd(routers[0], self.dir)
        ip6 = f"{net6}2" if ipv6 else None
        self.hosts[name] = Host(node.ns, self._processes, self, ip, public_ip, ip6, routers, port, delayline)
        return self.hosts[name]

    def namespace(self, name: str, forwards: bool = False) -> Namespace:
        """Add a namespace with nothing but a loopback interface."""
        node = Namespace(self.prefix + name, self._processes)
        run("ip", "netns", "add", node.ns)
        node.iproute("link set lo up")
        node.sysctl("net.ipv4.ip_forward", int(forwards))
        node.sysctl("net.ipv4.tcp_no_metrics_save", 1)  # one run must not prime the next
        node.sysctl("net.ipv6.conf.all.forwarding", int(forwards))
        node.sysctl("net.ipv6.conf.default.accept_dad", 0)
        return node

    def _access_link(self, port: str, edge: Namespace, link: Link | None) -> DelayLine | None:
        if link is not None:
            return DelayLine(self.internet, port, edge, link, self.dir)
        self.internet.iproute(f"link add {port} type veth peer name wan netns {edge.ns}")
        return None
