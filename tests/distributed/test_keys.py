"""What a job's members learn of each other opens the job alone, and only while it lasts."""

import contextlib

import pytest
import torch

import p2psync
from p2psync.distributed import job_ticket
from tests.distributed.ranks import World, take_seat


def test_no_member_can_read_anothers_state_and_every_key_ends_with_the_job(make_node, stack):
    nodes, reader = [make_node() for _ in range(3)], make_node()
    for node in nodes:
        node.publish({"secret": torch.ones(3)}, step=1)
    stack.enter_context(job_ticket(nodes[1]))  # for a job of its own, later
    with job_ticket(nodes[0]) as ticket:
        world = World(nodes, ticket)
    with contextlib.closing(world):
        known = {ticket, *(member.ticket for member in world.jobs[2].roster.generation.members)}
        assert len(known) == 4
        for each in known:
            with pytest.raises((p2psync.NotAuthorizedError, p2psync.NoStateError)):
                reader.fetch(each)
        for lane in world.jobs[1]._members.places[0].channel.traffic.open.copy():
            lane.abort()  # it dials again, though the ticket's block has ended
        world.each(lambda group, rank: group.barrier().wait())
    for each in known:
        with pytest.raises(p2psync.NotAuthorizedError, match="refused the key"):
            take_seat(reader, each)
    assert reader.fetch(nodes[1].ticket).state["secret"].all()


def test_a_job_forms_again_under_its_ticket_also_through_tunnels(make_node):
    nodes = [make_node(), make_node(listen=None), make_node(listen=None)]
    with job_ticket(nodes[0]) as ticket:
        for _ in range(2):
            with contextlib.closing(World(nodes, ticket)) as world:
                world.each(lambda group, rank: group.barrier().wait())


@pytest.mark.parametrize("has_identity", [False, True])
def test_the_next_ticket_is_the_same_only_with_an_identity(make_node, tmp_path, has_identity):
    tickets, node = set(), make_node(identity=tmp_path / "identity" if has_identity else None)
    for _ in range(2):
        with job_ticket(node) as ticket:
            tickets.add(ticket)
        if has_identity:
            node.close()
            node = make_node(identity=tmp_path / "identity")
    assert len(tickets) == (1 if has_identity else 2) and node.ticket not in tickets
