"""The flags of `p2psync bench`."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from p2psync._cli.arguments import TICKET_VARIABLE, parse_size, read_if_given
from p2psync._cli.commands.flags import Announce, Json, Relays, RemoteCommand, Ssh, reached_by
from p2psync._cli.console import UsageError, allow_open_files, checking_options
from p2psync._errors import BadTicketError
from p2psync._net.ssh.client import Client
from p2psync._net.ssh.place import parse_host

if TYPE_CHECKING:
    from p2psync._cli.bench.command import Order

FAR_END = "bench-end"
_LARGEST_SIZE = 10**15


def bench(
    ticket: Annotated[
        list[str] | None,
        Argument(
            metavar="TICKET",
            help=f"From `p2psync bench --listen` elsewhere, or [USER@]HOST: for SSH. Default: {TICKET_VARIABLE}.",
        ),
    ] = None,
    size: Annotated[
        str | None,
        Option("--size", metavar="SIZE", help="Predict times for this much of float32 weights. Default: 1GB."),
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="PATH", help="Predict times for this checkpoint. None of it is sent.")
    ] = None,
    listen: Annotated[
        str | None,
        Option(metavar="[HOST:]PORT", help="Print a ticket, and wait for the machine that is given it."),
    ] = None,
    announce: Announce = None,
    relay: Relays = None,
    ssh: Ssh = None,
    remote_command: RemoteCommand = None,
    device: Annotated[
        str | None,
        Option("--device", metavar="DEVICE", help="Measure copies to and from this GPU instead, such as cuda."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure a link for 20 seconds, and predict copies and training over it.

    Give HOST: for a machine that you can log in to. Or run it with --listen or --relay on one machine, and with the
    ticket that it prints on the other. With no arguments it runs two processes on this machine.
    """
    host = _host(ticket, is_ssh=bool(ssh or remote_command))
    waits = bool(listen or announce or relay) and not ticket
    if device and (ticket or checkpoint or waits):
        raise UsageError("--device measures copies on this machine. Only --size and --json go with it.")
    if ticket and (listen or announce):
        raise UsageError("--listen and --announce are for the machine that prints the ticket. Leave them out here.")
    if host and relay:
        raise UsageError("over SSH no relay is needed. Leave out --relay.")
    if size and checkpoint:
        raise UsageError("give --size or --checkpoint, not both.")
    size_bytes = None if size is None else parse_size(size, "--size")
    if size_bytes and size_bytes > _LARGEST_SIZE:
        raise UsageError("--size takes 1000TB at most.")

    if device:
        from p2psync._cli import bench_staging

        return bench_staging.run(device, size_bytes, as_json)

    tickets = [] if host or waits else _tickets(ticket)
    options, began = reached_by(listen, announce, relay, False), time.monotonic() - time.process_time()
    allow_open_files()
    if host:
        with checking_options():
            client = Client(host, ssh=ssh, remote_command=remote_command)
        with client:
            login = client.start(FAR_END)  # it runs beside the imports
            from p2psync._cli.bench.command import call_over_ssh

            return call_over_ssh(client, login, _order(checkpoint, size_bytes, as_json, began))

    from p2psync._cli.bench import command

    order = _order(checkpoint, size_bytes, as_json, began)
    if tickets:
        command.call(tickets[0], list(options["relay"] or ()), order)
    elif waits:
        command.wait(options, order)
    else:
        command.run_locally(order)


def _host(words: list[str] | None, *, is_ssh: bool) -> str | None:
    """A ticket neither ends with a colon nor holds an @."""
    word = words[0] if words and len(words) == 1 else ""
    if word and (is_ssh or ((word.endswith(":") or "@" in word) and not os.path.exists(word))):
        if ":" in word.removesuffix(":").rpartition("]")[2]:
            raise UsageError("write an SSH host as [USER@]HOST: with no path. For another port, add -e 'ssh -p PORT'.")
        with checking_options():
            return parse_host(word.removesuffix(":"))
    if is_ssh:
        raise UsageError("--ssh and --remote-command need a host, as in: p2psync bench gpu1:")
    return None


def _tickets(words: list[str] | None) -> list[str]:
    try:
        tickets = read_if_given(words)
    except BadTicketError as error:
        error.add_note("For an SSH host, end its name with a colon.")
        raise
    if len(tickets) > 1:
        raise UsageError("bench measures one link. Give it one ticket.")
    return tickets


def _order(checkpoint: Path | None, size: int | None, as_json: bool, began: float) -> "Order":
    from p2psync._cli.bench import command, load

    given = load.of_checkpoint(checkpoint) if checkpoint else load.of_size(size) if size else None
    return command.Order(given, as_json, began)


def far_end() -> None:
    """What `p2psync bench HOST:` starts over SSH."""
    from p2psync._cli.bench.command import answer_over_ssh

    answer_over_ssh()
