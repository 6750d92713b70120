"""`python -m netlab`: a lab to try things in by hand."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from netlab import DOCUMENTATION_NET, GLOBAL_LOOKING_NET, Lab, Link

KINDS: dict[str, dict[str, Any]] = {
    "public": {},
    "cone": {"nat": ["cone"]},
    "rst": {"nat": ["cone"], "rst": True},
    "symmetric": {"nat": ["symmetric"]},
    "cgnat": {"nat": ["cone", "symmetric"]},
    "container": {"nat": ["cone"], "ports": {41234: 7000}},
    "upnp": {"nat": ["cone"], "upnp": True},
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m netlab",
        description="Build a lab, run a shell script beside it, and remove the lab.",
        epilog="The script sees $NAME (a prefix that runs a command in that host), $NAME_ip and "
        "$NAME_public. Example: python -m netlab a=cone,delay_ms=50 b=public -c '$a ping -c3 $b_ip'",
    )
    parser.add_argument("hosts", nargs="+", metavar="NAME=KIND[,LINK_FIELD=VALUE...]", help=", ".join(KINDS))
    parser.add_argument("-c", dest="script", help="default: an interactive shell")
    args = parser.parse_args()
    specs = {}
    for spec in args.hosts:
        try:
            name, rest = spec.split("=", 1)
            kind, *options = rest.split(",")
            shape = {key: float(value) for key, value in (o.split("=") for o in options)}
            specs[name] = {**KINDS[kind], "link": Link(**shape) if shape else None}
        except (ValueError, KeyError, TypeError) as error:
            parser.error(f"cannot read {spec!r}: {error!r}")
    with Lab(GLOBAL_LOOKING_NET if any("upnp" in s for s in specs.values()) else DOCUMENTATION_NET) as lab:
        env = dict(os.environ)
        for name, options in specs.items():
            host = lab.host(name, **options)
            env |= {name: " ".join(host.argv()), f"{name}_ip": host.ip, f"{name}_public": host.public_ip}
        # The shell gets an unconnected namespace, so a command without its prefix reaches nothing.
        shell = lab.namespace("shell.0")
        return shell.spawn("sh", *(["-c", args.script] if args.script else []), env=env).wait()


if __name__ == "__main__":
    sys.exit(main())
