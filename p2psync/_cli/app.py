"""Every subcommand and option. Nothing here may import torch before it is needed: that takes seconds."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from p2psync._cli.arguments import TICKET_VARIABLE, parse_size, read_tickets
from p2psync._cli.console import UsageError
from p2psync._state.checkpoints.output import Output

app = typer.Typer(
    help="Stream PyTorch checkpoints between peers: exact, encrypted, resumable and fast.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # those tracebacks can show variables, and keys with them
)

Json = Annotated[bool, Option("--json", help="Print the result as one line of JSON.")]
Announce = Annotated[
    list[str] | None,
    Option(
        metavar="HOST:PORT",
        help="An address at which peers reach this machine, such as a forwarded port. May be repeated.",
    ),
]


@app.command()
def serve(
    path: Annotated[
        Path,
        Argument(
            metavar="PATH", help="A .safetensors, .pt, .pth, .bin or .ckpt file, or a Hugging Face folder."
        ),
    ],
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Where to listen. Default: a free port on every interface."),
    ] = None,
    announce: Announce = None,
    identity: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Keep the keys in this file, so that the ticket survives a restart.",
        ),
    ] = None,
    upload_limit: Annotated[
        str | None, Option(metavar="SIZE", help="Send at most this many bytes a second, such as 10MB.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Serve a checkpoint until stopped.

    Prints a ticket for `p2psync fetch`. Anyone who has the ticket can fetch the checkpoint.
    """
    rate = None if upload_limit is None else parse_size(upload_limit.removesuffix("/s"), "--upload-limit")
    from p2psync._cli.serve import run

    run(path, listen=listen, announce=announce, identity=identity, upload_limit=rate, as_json=as_json)


@app.command()
def fetch(
    output: Annotated[
        Path,
        Option(
            "--output", "-o", metavar="PATH", help="A file, in the format that its suffix names, or a folder."
        ),
    ],
    ticket: Annotated[
        list[str] | None,
        Argument(
            metavar="TICKET",
            help="A ticket, a file that holds one, - for standard input, or HOST:PORT with the key in "
            f"P2PSYNC_KEY. Default: {TICKET_VARIABLE}.",
        ),
    ] = None,
    name: Annotated[
        str, Option("--name", metavar="NAME", help="Which state, if a program published it under a name.")
    ] = "default",
    cache_dir: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="Keep what arrives here, also after success. Default: a hidden folder beside the output.",
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the output if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Fetch a checkpoint from a peer.

    The output appears only when it is whole and verified. After a failure, the same command resumes.
    """
    tickets = read_tickets(ticket or [])
    place = Output(output, replace=force)
    with place.claimed():
        from p2psync._cli.fetch import run

        run(tickets, place, name=name, cache_dir=cache_dir or place.cache, as_json=as_json)


@app.command()
def bench(
    ticket: Annotated[
        list[str] | None,
        Argument(metavar="TICKET", help="From `p2psync bench --listen` on another machine."),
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
        Option(
            "--device", metavar="DEVICE", help="Measure copies to and from this GPU instead, such as cuda."
        ),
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
    tickets = read_tickets(ticket) if ticket else []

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
