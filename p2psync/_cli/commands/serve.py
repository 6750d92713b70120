"""The flags of `p2psync serve`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from p2psync._cli.arguments import parse_rate, read_each
from p2psync._cli.commands.flags import (
    Announce,
    Base,
    Compression,
    Identity,
    Json,
    Listen,
    NoReseed,
    PortMapping,
    Relays,
    UploadLimit,
    reached_by,
)
from p2psync._cli.console import UsageError


def serve(
    path: Annotated[
        Path,
        Argument(metavar="PATH", help="Any file or folder."),
    ],
    exclude: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Leave out the files that match, such as '*.log' or wandb. May be repeated."),
    ] = None,
    share_secret: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Share this file although it holds a key or a token. May be repeated."),
    ] = None,
    hidden: Annotated[bool, Option("--hidden", help="Share hidden files and folders too.")] = False,
    unfinished: Annotated[
        bool, Option("--unfinished", help="Serve it although it looks like an unfinished checkpoint.")
    ] = False,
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
    base: Base = None,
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
    """Serve a checkpoint, or any file or folder, until stopped.

    Prints a ticket for `p2psync fetch`. Anyone who has the ticket can fetch what is served.
    """
    options = reached_by(listen, announce, relay, port_mapping)
    options.update({"identity": identity, "upload_limit": parse_rate(upload_limit)})
    options.update({"compression": compression, "reseed": not no_reseed})
    receivers = read_each(to)
    if unfinished and watch:
        raise UsageError("--watch offers only whole checkpoints. Give it or --unfinished, not both.")
    from p2psync._cli.serve import run
    from p2psync._mirror.source import EASY_SHARE, Rules

    rules = Rules(
        exclude=exclude or (),
        secrets=share_secret or (),
        hidden=hidden,
        unfinished=unfinished,
        memory_share=0 if from_disk else EASY_SHARE,
    )
    run(path, options, rules, base=base or (), receivers=receivers, watch=watch, as_json=as_json)
