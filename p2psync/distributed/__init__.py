"""torch.distributed over p2psync: ranks train together from behind NAT. See docs/distributed.md.

`p2psync run` needs none of this in the script.
"""

from __future__ import annotations

import datetime
import operator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch.distributed as dist

from p2psync._collectives.job.invitations import invitation, lasting_key
from p2psync._collectives.job.roster import Note, Terms
from p2psync._group import MAX_MEMBERS, Size, Way
from p2psync._node import api
from p2psync._wire.ticket import parse_ticket
from p2psync.distributed import _backend
from p2psync.distributed._standalone import StandaloneClient

if TYPE_CHECKING:
    from p2psync._node.blocking import Node

__all__ = ["init_process_group", "job_ticket"]


def job_ticket(node: Node) -> AbstractContextManager[str]:
    """A ticket with which peers can join this node's jobs. Unlike `node.ticket`, it opens none of the node's states.

    It works until the block has ended, and any job that is then under way. A node with an `identity` always gives the
    same one.
    """
    core = api.of(node)
    core.check_usable()
    return invitation(core.network, core.server.services, lasting_key(core.network) if core.settings.identity else None)


def init_process_group(
    node: Node,
    *,
    world_size: int | None = None,
    join: str | None = None,
    rank: int | None = None,
    timeout: datetime.timedelta | None = None,
    allow_drift: bool = False,
) -> None:
    """Make this process a rank of torch.distributed's default group, and wait until all the ranks are there.

    The first peer gives `world_size`, is rank 0, and hands out a `job_ticket`. Each other peer gives that ticket as
    `join`, and may ask for a `rank`. `timeout` limits how long a rank waits for another to call, here and in each
    collective. Without one, it waits for as long as the other is alive.

    Replicas that drift apart fail the job, unless `allow_drift`.
    """
    if dist.is_initialized():
        raise ValueError("torch.distributed already has a default group. Call destroy_process_group first")
    if world_size is None and join is None:
        raise ValueError("give world_size= on the first peer, and join= with its ticket on the others")
    if world_size is not None and not 0 < operator.index(world_size) <= MAX_MEMBERS:
        raise ValueError(f"world_size must be 1 to {MAX_MEMBERS}. For several ranks on a machine, use `p2psync run`")
    if rank is not None and (operator.index(rank) == 0) != (join is None):
        raise ValueError("the first peer is rank 0, and a peer that joins it has a higher rank")
    if rank is not None and rank < 0:
        raise ValueError("rank cannot be negative")
    if not (timeout is None or isinstance(timeout, datetime.timedelta)):
        raise TypeError(f"timeout must be a datetime.timedelta, as in torch.distributed, not {timeout!r}")
    size = None if world_size is None else Size(operator.index(world_size), operator.index(world_size))
    ways = None if join is None else [Way(parse_ticket(join))]
    terms = Terms(ways, size, Note(ranks=1, needs_pulse=True), None if rank is None else operator.index(rank))
    _backend.initialize(StandaloneClient(api.of(node)), terms, timeout, allow_drift=allow_drift)
