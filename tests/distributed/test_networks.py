"""A collective outlives the network's faults, and each pair of machines finds its best path."""

import contextlib

import pytest
import torch

from tests.distributed.ranks import World
from tests.support import wait_until

pytestmark = pytest.mark.lab


def test_a_collective_resumes_after_a_reset_a_forgotten_mapping_and_a_blackout(internet, stack):
    container, home = internet.site("symmetric", ports={41234: 7000}), internet.site("symmetric")
    first = internet.node(container, listen=":7000", announce=f"{container.public_ip}:41234", compression="off")
    world = World([first, internet.node(home, compression="off")])
    channel = world.jobs[1]._members.places[0].channel
    given = [torch.randn(3 << 20) for _ in range(2)]

    @contextlib.contextmanager
    def under_way():
        goal, tensors = channel.traffic.received + given[0].nbytes / 16, [tensor.clone() for tensor in given]
        works = [group.allreduce(tensor) for group, tensor in zip(world.groups, tensors, strict=True)]
        wait_until(lambda: channel.traffic.received > goal)
        yield works
        assert all(work.wait() for work in works)
        assert all(torch.equal(tensor, given[0] + given[1]) for tensor in tensors)

    for fault in (home.reset_connections, home.forget_mappings):
        with under_way():
            fault()
    with under_way() as works, home.blackhole():
        wait_until(lambda: channel.quiet > 2)
        assert not works[0].is_completed()
    home.forget_mappings()  # while every lane is idle
    world.each(lambda group, rank: group.barrier().wait())
    world.close()


@pytest.mark.heavy
@pytest.mark.parametrize("nat", [(), ("cone",)], ids=["one behind NAT", "both behind NAT"])
def test_two_machines_that_join_leave_the_tunnel(internet, stack, nat):
    world = World([internet.node(site) for site in [internet.site(), internet.site("cone"), internet.site(*nat)]])
    stack.callback(world.close)
    wait_until(lambda: world.paths()[2, 1] in ("reversed", "punched"))
    world.each(lambda group, rank: group.barrier().wait())
