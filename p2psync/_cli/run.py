"""`p2psync run`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import NoReturn

from torch.distributed.run import determine_local_world_size

from p2psync import Node
from p2psync._cli.console import UsageError, checking_options, tell
from p2psync._cli.hosts.choice import Far
from p2psync._cli.hosts.home import Hosts
from p2psync._collectives.job.invitations import lasting_key
from p2psync._collectives.job.messages import MAX_RANKS
from p2psync._collectives.job.roster import Note, Terms
from p2psync._group import MAX_MEMBERS, Group, Size, Way
from p2psync._node import api
from p2psync._options import NodeOptions
from p2psync._tasks import race
from p2psync._text import printable
from p2psync._wire.ticket import parse_ticket
from p2psync.distributed._launcher import nested
from p2psync.distributed._launcher.launch import Watch, launch
from p2psync.distributed._share.share import Share, problem_with


def run(
    command: Sequence[str],
    options: NodeOptions,
    *,
    join: Sequence[str] | None,
    machines: tuple[int, int] | None,
    processes: str,
    place: int | None,
    restarts: int,
    allow_drift: bool = False,
    shared: Sequence[str] = (),
    hosts: Sequence[Far] = (),
) -> int:
    """Returns the exit status."""
    terms = terms_for(command, machines, processes, place, restarts, shared)
    if join is None and terms.size and terms.size.least < terms.size.most and not terms.note.may_restart:
        raise UsageError(
            "with --nnodes MIN:MAX, the script is started again whenever a machine comes or goes. So give --share "
            "FOLDER, with the folder of its checkpoints. If it resumes from storage that all machines have, give "
            "--max-restarts N instead."
        )
    if join is not None:
        terms = dataclasses.replace(terms, ways=[Way(parse_ticket(ticket)) for ticket in join])
    with checking_options():
        node = Node(**options)
    with contextlib.ExitStack() as last, node:
        if not hosts:
            return take_part(node, last, terms, command, allow_drift, tell, _show)
        with Hosts(node, hosts, terms, command, allow_drift, _show) as others:
            others.start()
            return take_part(node, last, terms, command, allow_drift, others.say, others.show, others.watch)


def terms_for(
    command: Sequence[str],
    machines: tuple[int, int] | None,
    processes: str,
    place: int | None,
    restarts: int,
    shared: Sequence[str],
) -> Terms:
    """Those of a first machine. Raises `UsageError` if this one cannot run the job."""
    if refusal := nested.in_command(command) or problem_with(shared):
        raise UsageError(refusal)
    if command[0] != "-m" and not os.path.exists(command[0]):
        raise UsageError(f"there is no file {printable(command[0])}. Give a Python file, or -m and a module.")
    try:
        ranks = determine_local_world_size(processes)
    except ValueError as error:
        raise UsageError(f"--nproc-per-node cannot be used as given. {error} Give a number of ranks.") from None
    if not 0 < ranks <= MAX_RANKS or max(machines or (0,)) > MAX_MEMBERS:
        raise UsageError(f"a job has 1 to {MAX_MEMBERS} machines and at most {MAX_RANKS} ranks, with some on each.")
    return Terms(None, machines and Size(*machines), Note(ranks, restarts, tuple(shared)), place, has_door=True)


def take_part(
    node: Node,
    last: contextlib.ExitStack,
    terms: Terms,
    command: Sequence[str],
    allow_drift: bool,
    say: Callable[[str], object],
    show: Callable[[str, bool], object],
    watch: Watch | None = None,
) -> int:
    """`last` is unwound once the node has closed."""
    core, share = api.of(node), Share(node, terms.note.shared, say)
    last.callback(share.close)
    terms = dataclasses.replace(terms, key=lasting_key(core.network) if core.settings.identity else None)

    async def watch_all(group: Group) -> NoReturn:
        await race(*(functools.partial(it, group) for it in (share.watch, watch) if it))
        raise AssertionError("a watch has returned")

    return launch(core, terms, [*["--allow-drift"] * allow_drift, *command], say, show, share, watch_all)


def _show(ticket: str, is_first: bool) -> None:
    print(ticket, flush=True)
    if is_first:
        tell("The ticket is a secret. On each other machine, run: p2psync run --join TICKET SCRIPT")
    else:
        tell("That secret ticket names the job's current machines. To add one, run: p2psync run --join TICKET SCRIPT")
