"""`p2psync run`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from torch.distributed.run import determine_local_world_size

from p2psync import Node
from p2psync._cli.console import UsageError, checking_options, tell
from p2psync._collectives.job.messages import MAX_MACHINES, MAX_RANKS
from p2psync._collectives.job.roster import Terms
from p2psync._node import api
from p2psync._options import NodeOptions
from p2psync._text import printable
from p2psync._wire.ticket import parse_ticket
from p2psync.distributed import job_ticket
from p2psync.distributed._launcher import nested
from p2psync.distributed._launcher.launch import launch


def run(
    command: Sequence[str],
    options: NodeOptions,
    *,
    join: str | None,
    machines: int | None,
    processes: str,
    place: int | None,
    restarts: int,
    allow_drift: bool = False,
) -> int:
    """Returns the exit status."""
    if refusal := nested.in_command(command):
        raise UsageError(refusal)
    if command[0] != "-m" and not os.path.exists(command[0]):
        raise UsageError(f"there is no file {printable(command[0])}. Give a Python file, or -m and a module.")
    try:
        ranks = determine_local_world_size(processes)
    except ValueError as error:
        raise UsageError(f"--nproc-per-node cannot be used as given. {error} Give a number of ranks.") from None
    if not 0 < ranks <= MAX_RANKS or (machines or 0) > MAX_MACHINES:
        raise UsageError(f"a job has 1 to {MAX_MACHINES} machines and at most {MAX_RANKS} ranks, with some on each.")
    terms = Terms(None if join is None else parse_ticket(join), machines, ranks, place, restarts)
    with checking_options():
        node = Node(**options)
    with node, contextlib.ExitStack() as stack:
        if join is None and machines != 1:
            print(stack.enter_context(job_ticket(node)), flush=True)
            tell("The ticket is a secret. On each other machine, run: p2psync run --join TICKET SCRIPT")
        return launch(api.of(node), terms, [*["--allow-drift"] * allow_drift, *command], tell)
