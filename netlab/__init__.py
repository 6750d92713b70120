"""A sealed toy internet in Linux network namespaces: NATs, WAN links and silent faults.

    with Lab() as lab:
        cloud = lab.host("cloud", nat=["symmetric"], ports={41234: 7000})
        home = lab.host("home", nat=["cone"], link=Link(up_mbit=40, delay_ms=50, loss=0.001))
        cloud.spawn("iperf3", "-s", "-1", "-p", "7000")
        ...
        home.run("iperf3", "-c", cloud.public_ip, "-p", "41234")

Every site is  host - [NAT router]... - link - internet router.  Each box is a namespace, and
none has a link to the machine's own network. Needs root, iproute2, nftables and conntrack;
a C compiler for shaped links; miniupnpd (nftables build) for port mapping; openssh-server for SSH.

It has no full-cone NAT and no hairpinning. Its shaped links are accurate up to 1 Gbit/s.
"""

from netlab.host import Host
from netlab.lab import DOCUMENTATION_NET, GLOBAL_LOOKING_NET, Lab, why_unavailable
from netlab.link import Link
from netlab.namespace import LabError, Namespace
from netlab.sshd import SshServer

__all__ = [
    "DOCUMENTATION_NET",
    "GLOBAL_LOOKING_NET",
    "Host",
    "Lab",
    "LabError",
    "Link",
    "Namespace",
    "SshServer",
    "why_unavailable",
]
