"""A home or carrier router: its NAT, its firewall and its port-mapping daemon."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from netlab.namespace import LabError, Namespace

Nat = Literal["cone", "symmetric"]
# "cone" keeps the source port if it can; "symmetric" picks a new one for each flow.
# Both let in only packets from the exact address and port that was dialled.
MASQUERADE = {"cone": "masquerade", "symmetric": "masquerade fully-random"}


def rules(nat: Nat, rst: bool, inside: str, ports: Mapping[int, int]) -> str:
    remaps = "".join(f'iifname "wan" tcp dport {o} dnat ip to {inside}:{i};' for o, i in ports.items())
    return f"""table inet filter {{
        chain miniupnpd {{ }}
        chain prerouting_miniupnpd {{ }}
        chain postrouting_miniupnpd {{ }}
        chain prerouting {{ type nat hook prerouting priority -100;
            {remaps} jump prerouting_miniupnpd; }}
        chain postrouting {{ type nat hook postrouting priority 100;
            jump postrouting_miniupnpd; meta nfproto ipv4 oifname "wan" {MASQUERADE[nat]}; }}
        chain input {{ type filter hook input priority 0;
            {"" if rst else 'iifname "wan" meta l4proto { tcp, udp } drop;'} }}
        chain forward {{ type filter hook forward priority 0; policy drop;
            ct state invalid drop; iifname "lan" accept;
            ct state established,related accept; ct status dnat accept; }}
    }}"""


def start_miniupnpd(router: Namespace, scratch: Path) -> None:
    base = scratch / router.ns
    Path(f"{base}.conf").write_text(
        "ext_ifname=wan\nlistening_ip=lan\nhttp_port=5000\nenable_natpmp=yes\nsecure_mode=yes\n"
        f"ipv6_disable=yes\nminissdpdsocket={base}.sock\nuuid={uuid.uuid4()}\n"
        "allow 1024-65535 192.168.0.0/16 1024-65535\ndeny 0-65535 0.0.0.0/0 0-65535\n"
    )
    with open(f"{base}.log", "w") as log:
        router.spawn("miniupnpd", "-d", "-f", f"{base}.conf", "-P", f"{base}.pid", stdout=log, stderr=log)
    for _ in range(100):
        if router.run("ss", "-Hlun", "sport = 5351"):
            return
        time.sleep(0.05)
    raise LabError("miniupnpd did not start:\n" + Path(f"{base}.log").read_text())
