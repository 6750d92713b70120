"""Every subcommand and option. Nothing here may import torch before it is needed: that takes seconds."""

import importlib.metadata
import os
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from p2psync._checkpoints.sink.output import Output
from p2psync._cli.arguments import TICKET_VARIABLE, parse_rate, parse_size, read_each, read_if_given, read_tickets
from p2psync._cli.console import UsageError
from p2psync._net.relay.limits import Limits
from p2psync._options import NodeOptions
from p2psync._wire.ticket import parse_ticket

app = typer.Typer(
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
Listen = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Where to listen. Default: a free port on every interface.")
]
Identity = Annotated[
    Path | None, Option(metavar="FILE", help="Keep the keys in this file, so that the ticket survives a restart.")
]
UploadLimit = Annotated[str | None, Option(metavar="SIZE", help="Send at most this many bytes a second, such as 10MB.")]
Relays = Annotated[
    list[str] | None,
    Option("--relay", metavar="TICKET", help="From `p2psync relay`. May be repeated."),
]
PortMapping = Annotated[bool, Option("--port-mapping", help="Ask the router to forward the port while this runs.")]
Compression = Annotated[
    Literal["auto", "on", "off"], Option(help="With auto, only while the link is slower than the codec.")
]
NoReseed = Annotated[bool, Option("--no-reseed", help="Take no part in receivers feeding each other.")]

_ANY_PORT = ":0"


def _reached_by(listen: str | None, announce: list[str] | None, relay: list[str] | None, mapping: bool) -> NodeOptions:
    return {"listen": listen or _ANY_PORT, "announce": announce, "relay": read_each(relay), "port_mapping": mapping}


def _print_version(wanted: bool) -> None:
    if wanted:
        print("p2psync", importlib.metadata.version("p2psync"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    """Stream PyTorch checkpoints between peers: exact, encrypted, resumable and fast.

    Any TICKET may also be a file that holds it, - for standard input, or env:NAME for an environment variable.
    """


@app.command()
def serve(
    path: Annotated[
        Path,
        Argument(metavar="PATH", help="A file or a folder that holds a checkpoint."),
    ],
    exclude: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Leave out the files that match, such as '*.log' or wandb. May be repeated."),
    ] = None,
    share_secret: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Share this file although it holds a key or a token. May be repeated."),
    ] = None,
    from_disk: Annotated[
        bool, Option("--from-disk", help="Serve from the files, even if a copy would fit in memory.")
    ] = False,
    watch: Annotated[
        bool, Option("--watch", help="PATH is a training run's output folder: offer its newest complete checkpoint.")
    ] = False,
    to: Annotated[
        list[str] | None,
        Option(
            metavar="TICKET",
            help="Dial the `p2psync fetch --listen` that printed this, and exit once it has the copy. May be repeated.",
        ),
    ] = None,
    listen: Listen = None,
    announce: Announce = None,
    relay: Relays = None,
    port_mapping: PortMapping = False,
    identity: Identity = None,
    upload_limit: UploadLimit = None,
    compression: Compression = "auto",
    no_reseed: NoReseed = False,
    as_json: Json = False,
) -> None:
    """Serve a checkpoint until stopped.

    Prints a ticket for `p2psync fetch`. Anyone who has the ticket can fetch the checkpoint.
    """
    options = _reached_by(listen, announce, relay, port_mapping)
    options.update({"identity": identity, "upload_limit": parse_rate(upload_limit)})
    options.update({"compression": compression, "reseed": not no_reseed})
    receivers = read_each(to)
    from p2psync._cli.serve import run

    run(
        path,
        options,
        receivers=receivers,
        exclude=exclude or [],
        secrets=share_secret or [],
        from_disk=from_disk,
        watch=watch,
        as_json=as_json,
    )


@app.command()
def fetch(
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="PATH", help="A file, in the format that its suffix names, or a folder."),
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
    trust: Annotated[
        bool, Option("--trust", help="Write every file byte for byte, pickles and code too. They can run when loaded.")
    ] = False,
    include: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN",
            help="Only the keys that match, such as model, or for a folder as the output the files. May be repeated.",
        ),
    ] = None,
    follow: Annotated[
        bool, Option("--follow", help="Keep the output on the peer's newest version until stopped.")
    ] = False,
    seed: Annotated[
        bool, Option("--seed", help="Go on serving it to the donor's other receivers until stopped, as a mirror.")
    ] = False,
    download_limit: Annotated[
        str | None, Option(metavar="SIZE", help="Receive at most this many bytes a second, such as 10MB.")
    ] = None,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Where to listen. With no TICKET, print one and wait for `serve --to`."),
    ] = None,
    announce: Announce = None,
    relay: Relays = None,
    port_mapping: PortMapping = False,
    identity: Identity = None,
    stall_timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Give a peer up after this long without a byte. Default: 30.")
    ] = None,
    compression: Compression = "auto",
    no_reseed: NoReseed = False,
    as_json: Json = False,
) -> None:
    """Fetch a checkpoint from a peer.

    The output appears only when it is whole and verified. After a failure, the same command resumes.
    """
    listens = bool(listen or announce or relay or port_mapping)
    tickets = read_if_given(ticket) if listens else read_tickets(ticket or [])
    options = _reached_by(listen, announce, relay, port_mapping)
    options.update({"identity": identity, "compression": compression, "reseed": not no_reseed})
    options["download_limit"] = parse_rate(download_limit, "--download-limit")
    if seed and no_reseed:
        raise UsageError("give --seed or --no-reseed, not both.")
    if stall_timeout is not None:
        options["stall_timeout"] = stall_timeout
    # A peer behind a relay may be able to dial us. Otherwise a port that nobody asked for has no use.
    if not (listens or seed or any(parse_ticket(text).relays for text in tickets)):
        options["listen"] = None
    place = Output(output, replace=force, follow=follow)
    if cache_dir is not None and cache_dir.expanduser().resolve().is_relative_to(place.path):
        raise UsageError("--cache-dir is inside the output, which appears only at the end. Put it elsewhere.")
    with place.claimed():
        from p2psync._cli.fetch import Flags, run

        flags = Flags(
            name=name,
            cache_dir=cache_dir,
            include=include or (),
            trust=trust,
            follow=follow,
            seed=seed,
            as_json=as_json,
        )
        run(tickets, place, options, flags)


_RENDEZVOUS = [
    "--" + name.replace("-", dash)
    for name in ("master-addr", "master-port", "rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf")
    for dash in "-_"
]


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, Argument(metavar="ARGUMENTS", help="The script's own.")] = None,
    nnodes: Annotated[
        str | None, Option(metavar="N", help="How many machines there are. Give it on the first. Default: 1.")
    ] = None,
    join: Annotated[str | None, Option(metavar="TICKET", help="What the first machine printed.")] = None,
    nproc_per_node: Annotated[
        str,
        Option("--nproc-per-node", "--nproc_per_node", metavar="N", help="This machine's ranks, or gpu, cpu or auto."),
    ] = "1",
    node_rank: Annotated[
        int | None,
        Option("--node-rank", "--node_rank", metavar="N", min=0, help="This machine's number. Default: by host name."),
    ] = None,
    max_restarts: Annotated[
        int,
        Option(
            "--max-restarts", "--max_restarts", metavar="N", min=0, help="How often to start again after a failure."
        ),
    ] = 0,
    standalone: Annotated[bool, Option("--standalone", help="Run on this machine alone, as by default.")] = False,
    allow_drift: Annotated[
        bool, Option("--allow-drift", help="Do not stop the job when ranks that should be equal drift apart.")
    ] = False,
    module: Annotated[bool, Option("--module", "-m", help="Run SCRIPT as `python -m` does.")] = False,
    listen: Listen = None,
    announce: Announce = None,
    relay: Relays = None,
    port_mapping: PortMapping = False,
    identity: Identity = None,
    upload_limit: UploadLimit = None,
    stall_timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Give a machine up after this long without a byte. Default: 30.")
    ] = None,
    compression: Compression = "auto",
    rendezvous: Annotated[str | None, Option(*_RENDEZVOUS, hidden=True)] = None,
) -> None:
    """Run a torch.distributed script on several machines, as torchrun does, also from behind NAT.

    The first machine prints a ticket, and the others join with it. Anyone who has the ticket can run code on them all.
    """
    if rendezvous is not None:
        raise UsageError(
            "leave out torchrun's --master-* and --rdzv-* options. The first machine prints a ticket, and each other "
            "one gives it as --join TICKET."
        )
    counts = set((nnodes or "1").split(":"))
    if len(counts) > 1 or not (count := counts.pop()).isdecimal() or int(count) < 1:
        raise UsageError("--nnodes takes a fixed number of machines, such as 2.")
    # Members can run code on each other, so a variable that was set for a fetch never makes a job join by itself.
    if node_rank and join is None and os.environ.get(TICKET_VARIABLE):
        join = f"env:{TICKET_VARIABLE}"
    if node_rank is not None and (node_rank == 0) != (join is None):
        raise UsageError("the machine with --node-rank 0 is the first, and each other needs its ticket in --join.")
    if standalone and (join or int(count) > 1):
        raise UsageError("--standalone runs on this machine alone. Leave it out to use --nnodes or --join.")
    tickets = [] if join is None else read_tickets([join])
    if len(tickets) > 1:
        raise UsageError("--join takes one ticket, that of the first machine.")
    machines = int(count) if nnodes or join is None else None
    options = _reached_by(listen, announce, relay, port_mapping)
    options.update({"identity": identity, "upload_limit": parse_rate(upload_limit), "compression": compression})
    if stall_timeout is not None:
        options["stall_timeout"] = stall_timeout
    if machines == 1 and not (listen or port_mapping):
        options["listen"] = None
    from p2psync._cli.run import run

    command = [*["-m"] * module, script, *(arguments or ())]
    first = tickets[0] if tickets else None
    raise typer.Exit(
        run(
            command,
            options,
            join=first,
            machines=machines,
            processes=nproc_per_node,
            place=node_rank,
            restarts=max_restarts,
            allow_drift=allow_drift,
        )
    )


@app.command()
def relay(
    listen: Listen = None,
    announce: Announce = None,
    identity: Identity = None,
    max_peers: Annotated[int, Option(metavar="N", min=1, help="How many nodes may register.")] = Limits.peers,
    max_connections: Annotated[
        int, Option(metavar="N", min=1, help="How many connections to forward at once.")
    ] = Limits.connections,
    upload_limit: UploadLimit = None,
    hivemind: Annotated[
        bool, Option("--hivemind", help="Also be a hivemind run's bootstrap peer, on the next port.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Connect peers that cannot reach each other, until stopped.

    Prints a ticket for --relay. The relay cannot read what it forwards.
    """
    limits = Limits(max_peers, max_connections, parse_rate(upload_limit))
    from p2psync._cli.relay import run

    run(
        listen=listen or _ANY_PORT,
        announce=announce,
        identity=identity,
        limits=limits,
        hivemind=hivemind,
        as_json=as_json,
    )


@app.command()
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
    options = _reached_by(listen, announce, [*relays, *(relay or [])], port_mapping)
    from p2psync._cli.doctor import run

    if not run(peers[0] if peers else None, options, as_json=as_json):
        raise typer.Exit(1)


@app.command()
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
