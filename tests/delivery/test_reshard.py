"""Putting tensors together from ranks' shards, with no process group: the ranks are plain published states."""

import itertools
import random

import pytest
import torch

import p2psync
from p2psync._delivery.layouts import ShardLayout
from p2psync._delivery.plan import Overwrite
from p2psync._delivery.writes import plan_writes
from p2psync._format.manifest import Divisible
from p2psync._node import api
from tests.support import assert_same, once


def split(tensor, placements, mesh, coordinate):
    """As DTensor does, and FSDP2 after tensor parallelism."""
    steps = list(zip(placements, mesh, coordinate, strict=True))
    for name, count, index in sorted(steps, key=lambda step: step[0].startswith("Strided")):
        if name != "Replicate()":
            dim = int(name.partition("(")[2][0])
            tensor = [*tensor.chunk(count, dim), *[tensor.narrow(dim, 0, 0)] * count][index]
    return tensor


def serve(nodes, whole, placements, mesh, step=0):
    coordinates = list(itertools.product(*map(range, mesh)))
    for node, coordinate in zip(nodes, coordinates, strict=False):
        layout = ShardLayout(tuple(whole.shape), placements, mesh, coordinate)
        header = {"format": 1, "parts": {}, "shards": {"w": layout._asdict()}}
        shard = split(whole, placements, mesh, coordinate).clone()
        node.publish(Divisible({"w": shard, "training_sync": header}), step=step)
    return [node.ticket for node in nodes[: len(coordinates)]]


class Part:
    def __init__(self, layout, target):
        self.layout, self.target = layout, target

    def plan(self, skeleton):
        return plan_writes(Overwrite(skeleton["w"].cut(self.layout.box), self.target))


def load(node, tickets, whole, placements, mesh, coordinate, **options):
    """What that rank moved."""
    expected = split(whole, placements, mesh, coordinate)
    part = Part(ShardLayout(tuple(whole.shape), placements, mesh, coordinate), options.pop("target", None))
    part.target = torch.zeros_like(expected) if part.target is None else part.target
    report = (
        api.of(node)
        .fetch(api.Request(peers=tickets, destination=part, rank=(coordinate[0], mesh[0]), **options))
        .report
    )
    assert_same(part.target, expected.clone())
    return report


def any_sharding(choose):
    if choose.random() < 0.25:
        return ("StridedShard(0, 2)", "Shard(0)"), (2, 2)
    mesh = choose.choice([(1,), (2,), (3,), (4,), (2, 2)])
    return tuple(choose.choice(["Shard(0)", "Shard(1)", "Shard(2)", "Replicate()"]) for _ in mesh), mesh


def test_any_sharding_gives_any_other_and_the_whole(make_node, joiner):
    nodes, choose = [make_node() for _ in range(4)], random.Random(0)
    for step in range(25):
        shape = [choose.choice([1, 2, 5, 9, 40]) for _ in range(3)]
        whole = torch.randn(shape).to(choose.choice([torch.float32, torch.bfloat16, torch.complex128]))
        tickets = serve(nodes, whole, *any_sharding(choose), step)
        assert_same(joiner.fetch(tickets).state["w"], whole)
        placements, mesh = any_sharding(choose)
        load(joiner, tickets, whole, placements, mesh, tuple(map(choose.randrange, mesh)))


def test_a_rank_takes_little_but_its_rows_and_none_that_it_holds(make_node, joiner):
    whole = torch.randn(1001, 256)
    tickets = serve([make_node(compression="off") for _ in range(3)], whole, ("Shard(0)",), (3,))
    moved = [load(joiner, tickets, whole, ("Shard(0)",), (2,), (rank,)).wire_bytes for rank in range(2)]
    assert whole.nbytes < sum(moved) < 1.1 * whole.nbytes
    report = load(joiner, tickets, whole, ("Shard(0)",), (2,), (1,), target=whole[501:].clone())
    assert report.wire_bytes < 0.05 * whole.nbytes


def test_an_interrupted_gather_keeps_what_every_rank_has_sent(make_node, joiner):
    def interrupt():
        raise KeyboardInterrupt

    whole, target = torch.randn(3, 1 << 20), torch.zeros(3, 1 << 20)
    tickets = serve([make_node(upload_limit=4e6, compression="off") for _ in range(3)], whole, ("Shard(0)",), (3,))
    halfway = once(lambda progress: progress.done_bytes > 1.2 * whole[0].nbytes, interrupt)
    with pytest.raises(KeyboardInterrupt):
        joiner.fetch(tickets, into={"w": target}, progress=halfway)
    assert not target.any()
    assert joiner.fetch(tickets, into={"w": target}).report.reused_bytes > 1.2 * whole[0].nbytes
    assert_same(target, whole)


def test_what_cannot_be_put_together_is_refused(make_node, joiner):
    nodes, whole = [make_node(), make_node()], torch.ones(4, 4)
    tickets = serve(nodes, whole, ("Shard(0)",), (2,))
    with pytest.raises(p2psync.LimitExceededError, match="max_state_size"):
        make_node(max_state_size=40).fetch(tickets)
    serve(nodes[:1], whole, ("Shard(1)",), (2,))
    with pytest.raises(p2psync.StateMismatchError, match=r"Shard\(1\).* at one rank, and .*Shard\(0\).* at another"):
        joiner.fetch(tickets)
    serve(nodes, whole, ("StridedShard(0, 2)",), (2,))
    with pytest.raises(p2psync.StateMismatchError, match="w is .* in a form that cannot be put together"):
        joiner.fetch(tickets)
    nodes[1].unpublish()
    with pytest.raises(p2psync.NoStateError):
        joiner.fetch(tickets)


def test_a_rank_that_is_down_fails_the_fetch(make_node, joiner):
    nodes = [make_node(), make_node()]
    tickets = serve(nodes, torch.ones(4, 4), ("Shard(0)",), (2,))
    nodes[1].close()
    with pytest.raises(p2psync.UnreachableError):
        joiner.fetch(tickets)


def test_ranks_that_hold_different_layers_are_not_taken_for_replicas(make_node, joiner):
    stages = [make_node(), make_node()]
    for rank, node in enumerate(stages):
        node.publish({f"layer{rank}": torch.ones(2), "training_sync": {"format": 1, "rank": (rank, 2)}})
    with pytest.raises(p2psync.StateMismatchError, match="layer0 is no DTensor, and yet one rank's share"):
        joiner.fetch(",".join(node.ticket for node in stages))
