"""The flags of `p2psync copy`."""

import contextlib
from typing import Annotated

from typer import Argument, Context, Option

from p2psync._cli.arguments import parse_rate
from p2psync._cli.commands.flags import Base, DownloadLimit, Json, RemoteCommand, Ssh, UploadLimit
from p2psync._cli.console import UsageError, checking_options
from p2psync._net.ssh.client import Client, Process
from p2psync._net.ssh.place import parse_place

FAR_END = "copy-end"


def copy(
    context: Context,
    source: Annotated[str, Argument(metavar="SOURCE", help="A file or a folder: PATH, or [USER@]HOST:PATH.")],
    destination: Annotated[
        str, Argument(metavar="DESTINATION", help="Names the copy. With a final slash, the copy goes inside it.")
    ],
    follow: Annotated[
        bool, Option("--follow", help="Go on copying each new checkpoint until stopped, and reconnect.")
    ] = False,
    delete: Annotated[bool, Option("--delete", help="Delete from the copy what the source does not have.")] = False,
    base: Base = None,
    include: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Only the files that match. May be repeated.")
    ] = None,
    exclude: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Leave out the files that match, such as '*.log' or wandb. May be repeated."),
    ] = None,
    ssh: Ssh = None,
    remote_command: RemoteCommand = None,
    upload_limit: UploadLimit = None,
    download_limit: DownloadLimit = None,
    as_json: Json = False,
    habit: Annotated[bool, Option("-r", "-a", "-v", "-z", hidden=True)] = False,
    port: Annotated[bool, Option("-P", "-p", "-i", hidden=True)] = False,
) -> None:
    """Copy any file or folder to or from another machine, over SSH.

    It moves only what differs, by the best path that there is. After a failure, the same command resumes.
    """
    if port:
        raise UsageError("give a port or a key to ssh, as in -e 'ssh -p 10700 -i ~/.ssh/rented'.")
    if habit:  # with --delete, a command of rsync's could delete what it does not mean to
        raise UsageError(
            "copy always takes whole folders, with modes and times, and compresses. Leave out -r, -a, -v and -z. "
            "Unlike in scp and rsync, the destination names the copy, unless it ends in a slash."
        )
    if context.args:
        raise UsageError("copy takes one source. For several, give their folder, and each name with --include.")
    limits = parse_rate(upload_limit), parse_rate(download_limit, "--download-limit")
    rate = min(filter(None, limits), default=None)  # the sender keeps to it
    with contextlib.ExitStack() as stack:
        with checking_options():
            places = parse_place(source), parse_place(destination)
            clients = [
                stack.enter_context(Client(place.host, ssh=ssh, remote_command=remote_command)) if place.host else None
                for place in places
            ]

        def log_in() -> list[tuple[Client, Process] | None]:
            return [(client, client.start(FAR_END, str(rate or 0))) if client else None for client in clients]

        logins = log_in()  # they run beside the imports
        from p2psync._cli.copy.command import run
        from p2psync._cli.copy.words import Order

        order = Order(
            source=places[0].path,
            destination=places[1].path,
            follow=follow,
            delete=delete,
            base=tuple(base or ()),
            include=tuple(include or ()),
            exclude=tuple(exclude or ()),
        )
        run(order, logins, log_in, rate, as_json=as_json)


def far_end(rate: int) -> None:
    """What `p2psync copy` starts over SSH."""
    from p2psync._cli.copy.far_end import run

    run(rate or None)
