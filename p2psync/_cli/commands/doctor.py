"""The flags of `p2psync doctor`."""

from typing import Annotated

import typer
from typer import Argument

from p2psync._cli.arguments import TICKET_VARIABLE, read_if_given
from p2psync._cli.commands.flags import Announce, Json, Listen, PortMapping, Relays, reached_by
from p2psync._cli.console import UsageError
from p2psync._wire.ticket import parse_ticket


def doctor(
    peer: Annotated[
        list[str] | None,
        Argument(
            metavar="TICKET",
            help=f"Also try each path to this peer or HOST:PORT. Default: {TICKET_VARIABLE}.",
        ),
    ] = None,
    listen: Listen = None,
    announce: Announce = None,
    relay: Relays = None,
    port_mapping: PortMapping = False,
    as_json: Json = False,
) -> None:
    """Check the network and CUDA, and say what to do about each problem.

    It contacts only the peer and the relays that it is given. With --relay it can see this host from outside.
    """
    given = read_if_given(peer)
    relays = [text for text in given if parse_ticket(text).is_relay]
    peers = [parse_ticket(text) for text in given if text not in relays]
    if len(peers) > 1:
        raise UsageError("the doctor checks one peer at a time.")
    options = reached_by(listen, announce, [*relays, *(relay or [])], port_mapping)
    from p2psync._cli.doctor import run

    if not run(peers[0] if peers else None, options, as_json=as_json):
        raise typer.Exit(1)
