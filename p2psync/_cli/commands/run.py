"""The flags of `p2psync run`."""

import contextlib
import os
import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from p2psync._cli.arguments import TICKET_VARIABLE, parse_rate, read_tickets
from p2psync._cli.commands.flags import (
    ANY_PORT,
    Announce,
    Compression,
    Identity,
    Listen,
    PortMapping,
    Relays,
    RemoteCommand,
    Ssh,
    UploadLimit,
    reached_by,
)
from p2psync._cli.console import UsageError
from p2psync._signals import uninterrupted

_RENDEZVOUS = [
    "--" + name.replace("-", dash)
    for name in ("master-addr", "master-port", "rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf")
    for dash in "-_"
]


def run(
    context: typer.Context,
    script: Annotated[str, Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, Argument(metavar="ARGUMENTS", help="The script's own.")] = None,
    nnodes: Annotated[
        str | None,
        Option(metavar="N", help="How many machines there are, or MIN:MAX. Give it on the first. Default: 1."),
    ] = None,
    join: Annotated[str | None, Option(metavar="TICKET", help="What a machine of the job has printed.")] = None,
    host: Annotated[
        list[str] | None,
        Option("--host", metavar="HOST", help="Also run on [USER@]HOST[:FOLDER], over SSH. May be repeated."),
    ] = None,
    hostfile: Annotated[
        Path | None, Option(metavar="FILE", help="Also run on its hosts. Each line is like `gpu1 slots=4`.")
    ] = None,
    ssh: Ssh = None,
    remote_command: RemoteCommand = None,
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
    share: Annotated[
        list[str] | None,
        Option(
            metavar="FOLDER", help="Keep this folder the same on every machine, as a cluster's disk is. Repeatable."
        ),
    ] = None,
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

    With --host, it sends this folder and starts the others over SSH. Otherwise the first machine prints a ticket, and
    the others join with it. Anyone who has the ticket can run code on them all.
    """
    if rendezvous is not None:
        raise UsageError(
            "leave out torchrun's --master-* and --rdzv-* options. The first machine prints a ticket, and each other "
            "one gives it as --join TICKET."
        )
    if host or hostfile:
        if join or node_rank or standalone:
            raise UsageError(
                "with --host, this machine begins the job. Leave out --join, --node-rank and --standalone."
            )
        from p2psync._cli.hosts.choice import choose

        stack = context.with_resource(contextlib.ExitStack())
        nproc_per_node, hosts = choose(host or (), hostfile, nproc_per_node, ssh, remote_command, stack)
        nnodes, node_rank = nnodes or str(1 + len(hosts)), 0
    elif ssh or remote_command:
        raise UsageError("--ssh and --remote-command say how to reach --host or --hostfile. Give one of those too.")
    else:
        hosts = []
    counts = re.fullmatch("([0-9]{1,9})(?::([0-9]{1,9}))?", nnodes or "1")
    least, most = (int(counts[1]), int(counts[2] or counts[1])) if counts else (0, 0)
    if not 0 < least <= most:
        raise UsageError("--nnodes takes a number of machines, such as 2, or the least and the most, such as 2:8.")
    if most <= len(hosts):
        raise UsageError(f"with this one there are {1 + len(hosts)} machines. Raise --nnodes, or leave it out.")
    # Members can run code on each other, so a variable that was set for a fetch never makes a job join by itself.
    if node_rank and join is None and os.environ.get(TICKET_VARIABLE):
        join = f"env:{TICKET_VARIABLE}"
    if node_rank and join is None and node_rank >= most:
        raise UsageError(f"--node-rank {node_rank} needs the job's ticket in --join, or a higher --nnodes.")
    if standalone and (join or most > 1):
        raise UsageError("--standalone runs on this machine alone. Leave it out to use --nnodes or --join.")
    tickets = None if join is None else read_tickets([join])
    machines = (least, most) if nnodes or join is None else None
    options = reached_by(listen, announce, relay, port_mapping)
    options.update({"identity": identity, "upload_limit": parse_rate(upload_limit), "compression": compression})
    if stall_timeout is not None:
        options["stall_timeout"] = stall_timeout
    if machines == (1, 1) and not (listen or announce or port_mapping):
        options["listen"] = None
    with uninterrupted("the import of PyTorch"):  # which may swallow the interrupt
        from p2psync._cli.run import run

    command = [*["-m"] * module, script, *(arguments or ())]
    raise typer.Exit(
        run(
            command,
            options,
            join=tickets,
            machines=machines,
            processes=nproc_per_node,
            place=node_rank,
            restarts=max_restarts,
            allow_drift=allow_drift,
            shared=share or (),
            hosts=hosts,
        )
    )


def far_end(name: str, stall_timeout: Annotated[float, Option()], compression: Compression = "auto") -> None:
    """What `p2psync run --host` starts over SSH."""
    from p2psync._cli.hosts.far import run

    raise typer.Exit(run(name, {"listen": ANY_PORT, "stall_timeout": stall_timeout, "compression": compression}))
