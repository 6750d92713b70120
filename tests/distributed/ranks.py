"""Ranks of one job in this process, each with a node and a process group of its own."""

import concurrent.futures

import torch.distributed as dist

from p2psync._collectives.job.roster import Note, Terms
from p2psync._group import Size, Way
from p2psync._node import api
from p2psync._wire.ticket import parse_ticket
from p2psync.distributed._client import LocalClient
from p2psync.distributed._group import ProcessGroup
from p2psync.distributed._rank import Rank


def together(work, items):
    """Do it for all at once. An exception is returned in place of its result."""
    items = list(items)
    with concurrent.futures.ThreadPoolExecutor(len(items)) as pool:
        return [call.exception() or call.result() for call in [pool.submit(work, item) for item in items]]


def succeeded(results):
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def take_seat(node, ticket=None, world_size=None, rank=None, timeout=None):
    terms = Terms(
        ticket and [Way(parse_ticket(ticket))],
        world_size and Size(world_size, world_size),
        Note(1, needs_pulse=True),
        rank,
    )
    (seat := LocalClient(api.of(node))).join(terms, timeout)
    return seat


class World:
    def __init__(self, nodes, ticket=None, timeout=None):
        def sit(rank):
            return take_seat(nodes[rank], (ticket or nodes[0].ticket) if rank else None, len(nodes), rank)

        self.nodes, self.size = nodes, len(nodes)
        self.ranks = [Rank(seat) for seat in succeeded(together(sit, range(self.size)))]
        self.jobs = [rank.seat.job for rank in self.ranks]
        self.memberships = [rank.seat._membership for rank in self.ranks]
        self.stores = [rank.seat.store for rank in self.ranks]
        self.groups = self.new_group(range(self.size), timeout)

    def new_group(self, ranks, timeout=None):
        return [ProcessGroup(self.ranks[rank], ranks, self.stores[rank], timeout) for rank in ranks]

    def each(self, work):
        """Call `work(group, rank)` on every rank, and return the results."""
        return succeeded(self.attempt(work))

    def attempt(self, work):
        return together(lambda rank: work(self.groups[rank], rank), range(self.size))

    def paths(self):
        return {
            (rank, place): peer.channel.path
            for rank, job in enumerate(self.jobs)
            for place, peer in job._members.places.items()
        }

    def close(self):
        together(Rank.close, self.ranks)


def options(kind=dist.AllreduceOptions, **fields):
    opts = kind()
    for name, value in fields.items():
        setattr(opts, name, value)
    return opts
