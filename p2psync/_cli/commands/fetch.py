"""The flags of `p2psync fetch`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from p2psync._cli.arguments import TICKET_VARIABLE, parse_rate, read_if_given, read_tickets
from p2psync._cli.commands.flags import (
    Announce,
    Base,
    Compression,
    Identity,
    Json,
    NoReseed,
    PortMapping,
    Relays,
    reached_by,
)
from p2psync._cli.console import UsageError
from p2psync._wire.ticket import parse_ticket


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
    base: Base = None,
    follow: Annotated[
        bool, Option("--follow", help="Keep the output on the peer's newest version until stopped.")
    ] = False,
    seed: Annotated[
        bool, Option("--seed", help="Go on serving it to the donor's other receivers until stopped, as a mirror.")
    ] = False,
    download_limit: Annotated[
        str | None, Option(metavar="RATE", help="Receive at most this fast, such as 10MB or 80Mbit.")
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
    options = reached_by(listen, announce, relay, port_mapping)
    options.update({"identity": identity, "compression": compression, "reseed": not no_reseed})
    options["download_limit"] = parse_rate(download_limit, "--download-limit")
    if seed and no_reseed:
        raise UsageError("give --seed or --no-reseed, not both.")
    if stall_timeout is not None:
        options["stall_timeout"] = stall_timeout
    # A peer behind a relay may be able to dial us. Otherwise a port that nobody asked for has no use.
    if not (listens or seed or any(parse_ticket(text).relays for text in tickets)):
        options["listen"] = None
    from p2psync._cli.fetch import Flags, run
    from p2psync._mirror.output import Output

    place = Output(output, replace=force, follow=follow)
    if cache_dir is not None and cache_dir.expanduser().resolve().is_relative_to(place.path):
        raise UsageError("--cache-dir is inside the output, which appears only at the end. Put it elsewhere.")
    with place.claimed():
        flags = Flags(
            name=name,
            cache_dir=cache_dir,
            base=base or (),
            include=include or (),
            trust=trust,
            follow=follow,
            seed=seed,
            as_json=as_json,
        )
        run(tickets, place, options, flags)
