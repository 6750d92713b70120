"""The flags of `p2psync bench`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from p2psync._cli.arguments import TICKET_VARIABLE, parse_size, read_if_given
from p2psync._cli.commands.flags import Announce, Json
from p2psync._cli.console import UsageError


def bench(
    ticket: Annotated[
        list[str] | None,
        Argument(metavar="TICKET", help=f"From `p2psync bench --listen` elsewhere. Default: {TICKET_VARIABLE}."),
    ] = None,
    size: Annotated[
        str | None,
        Option("--size", metavar="SIZE", help="How much random data to move, such as 2GB. Default: 1GB."),
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="PATH", help="Move this checkpoint's weights instead of random data.")
    ] = None,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Print a ticket, and send to the machine that is given it."),
    ] = None,
    announce: Announce = None,
    device: Annotated[
        str | None,
        Option("--device", metavar="DEVICE", help="Measure copies to and from this GPU instead, such as cuda."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure a fetch beside plain TCP.

    With no arguments it runs two processes on this machine. For two machines, run it with
    --listen 0.0.0.0:7000 on the sender, and with the ticket that it prints on the receiver.
    """
    if ticket and (size or checkpoint or listen or announce or device):
        raise UsageError("with a ticket, only --json applies. Give the other options to the sender.")
    if device and (checkpoint or listen):
        raise UsageError("--device measures copies on this machine. Only --size and --json go with it.")
    if size and checkpoint:
        raise UsageError("give --size or --checkpoint, not both.")
    if announce and not listen:
        raise UsageError("--announce needs --listen.")
    size_bytes = None if size is None else parse_size(size, "--size")
    tickets = [] if size or checkpoint or listen or device else read_if_given(ticket)

    if device:
        from p2psync._cli import bench_staging

        bench_staging.run(device, size_bytes, as_json)
        return

    from p2psync._cli.bench import command

    source = checkpoint or size_bytes or command.DEFAULT_SIZE
    if tickets:
        command.receive(tickets[0], as_json=as_json)
    elif listen:
        command.send(source, listen=listen, announce=announce, as_json=as_json)
    else:
        command.run_locally(source, as_json=as_json)
