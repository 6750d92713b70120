"""One rank's ticket gives what that rank holds whole, and its shares only to a target that is sharded alike."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import p2psync
from tests.checkpoints.support import run_fetch
from tests.support import assert_same

WHOLE = torch.arange(16.0).reshape(4, 4)
REMEDY = r"(?s)model.w is \[4, 4\] as Shard\(0\).*gather_ticket"


def serve(node, rank=0, step=0, partitioned=()):
    layout = {"shape": (4, 4), "placements": ("Shard(0)",), "mesh": (2,), "coordinate": (rank,)}
    header = {"format": 1, "rank": (rank, 2), "shards": {"model.w": layout}, "partitioned": list(partitioned)}
    header["parts"] = {"optimizer": {"parameters": [["model.w"]]}}
    state = {
        "model": {"w": WHOLE.chunk(2)[rank] + step, "scale": torch.ones(3)},
        "optimizer": {"state": {0: {"step": torch.tensor(7.0), "flat": torch.ones(8)}}},
        "master": torch.ones(5),
    }
    node.publish({**state, "training_sync": header}, step=step)
    return node.ticket


@pytest.fixture
def first_shard():
    """Zeros, as rank 0 of 2 holds them."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield DTensor.from_local(torch.zeros(2, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
    dist.destroy_process_group()


def subscribe(node, ticket, **options):
    with node.subscribe(ticket, **options) as updates:
        updates.wait(30)
        updates.apply()


@pytest.mark.parametrize("rows", [2, 4])
def test_a_share_never_passes_for_the_whole(donor, joiner, rows):
    ticket, target = serve(donor), torch.zeros(rows, 4)
    into = {"into": {"model": {"w": target}}, "include": "model.w"}
    for options in ({}, {"include": "model"}, into):
        for peers in (ticket, [ticket, ticket.upper()]):
            with pytest.raises(p2psync.StateMismatchError, match=REMEDY):
                joiner.fetch(peers, **options)
        with pytest.raises(p2psync.StateMismatchError, match="gather_ticket"):
            next(joiner.follow(ticket, **options))
    with pytest.raises(p2psync.StateMismatchError, match=REMEDY):
        subscribe(joiner, ticket, **into)
    assert not target.any()


def test_what_a_rank_holds_whole_can_be_picked(donor, joiner):
    ticket = serve(donor, partitioned=["master"])
    state = joiner.fetch(ticket, include=["model.scale", "optimizer.state.0.step"]).state
    assert_same(state, {"model": {"scale": torch.ones(3)}, "optimizer": {"state": {0: {"step": torch.tensor(7.0)}}}})
    with pytest.raises(p2psync.StateMismatchError, match="master is one rank's partition"):
        joiner.fetch(ticket, include="master")
    with pytest.raises(p2psync.StateMismatchError, match="flat is no DTensor, and yet one rank's share"):
        joiner.fetch(ticket, include="optimizer")


def test_a_target_that_is_sharded_alike_takes_its_own_ranks_share_only(make_node, joiner, first_shard):
    same, other = make_node(), make_node()
    options = {"into": {"model": {"w": first_shard}}, "include": "model.w"}
    with pytest.raises(p2psync.StateMismatchError, match=r"at \[1\] at the peer, and .* at \[0\] here"):
        joiner.fetch(serve(other, rank=1), **options)
    joiner.fetch(serve(same), **options)
    assert_same(first_shard.to_local(), WHOLE[:2])
    versions = joiner.follow(serve(same, step=1), **options)
    assert next(versions).step == 1
    serve(same, rank=1, step=2)
    with pytest.raises(p2psync.StateMismatchError, match=r"at \[1\] at the peer"):
        next(versions)
    assert_same(first_shard.to_local(), WHOLE[:2] + 1)


def test_a_share_is_compared_only_with_one_that_is_sharded_alike(donor, joiner, first_shard):
    ticket = serve(donor)
    for plain in (WHOLE, WHOLE[:2]):
        with pytest.raises(p2psync.StateMismatchError, match=REMEDY):
            joiner.compare(ticket, {"model": {"w": plain}})
    assert "model.w" in joiner.compare(ticket, {"model": {"w": first_shard}})
    first_shard.to_local().copy_(WHOLE[:2])
    assert "model.w" not in joiner.compare(ticket, {"model": {"w": first_shard}})


@pytest.mark.parametrize(("name", "include"), [("m.pt", []), ("m.safetensors", ["model"])])
def test_the_command_writes_no_share(donor, tmp_path, name, include):
    with pytest.raises(p2psync.StateMismatchError, match="gather_ticket"):
        run_fetch([serve(donor)], tmp_path / name, include=include)
    assert not (tmp_path / name).exists()


def test_the_command_writes_no_partition_of_a_whole_run(make_node, tmp_path):
    tickets = [serve(make_node(), rank, partitioned=["master"]) for rank in range(2)]
    with pytest.raises(p2psync.StateMismatchError, match="master is one rank's partition"):
        run_fetch(tickets, tmp_path / "m.pt")
