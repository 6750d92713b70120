"""The flags of `p2psync relay`."""

from typing import Annotated

from typer import Option

from p2psync._cli.arguments import parse_rate
from p2psync._cli.commands.flags import Announce, Identity, Json, Listen, PortMapping, UploadLimit
from p2psync._net.relay.limits import Limits
from p2psync._options import NodeOptions


def relay(
    listen: Listen = None,
    announce: Announce = None,
    port_mapping: PortMapping = False,
    identity: Identity = None,
    max_peers: Annotated[int, Option(metavar="N", min=1, help="How many nodes may register.")] = Limits.peers,
    max_connections: Annotated[
        int, Option(metavar="N", min=1, help="How many connections to forward at once.")
    ] = Limits.connections,
    upload_limit: UploadLimit = None,
    hivemind: Annotated[
        bool, Option("--hivemind", help="Also be a hivemind run's bootstrap peer, on the same port.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Connect peers that cannot reach each other, until stopped.

    Prints a ticket for --relay. The relay cannot read what it forwards.
    """
    limits = Limits(max_peers, max_connections, parse_rate(upload_limit))
    from p2psync._cli.relay import run

    options: NodeOptions = {"listen": listen or "", "announce": announce, "port_mapping": port_mapping}
    run({**options, "identity": identity}, limits, hivemind=hivemind, as_json=as_json)
