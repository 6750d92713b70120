"""Gloo ranks join others: as many, or another number."""

import subprocess
import sys

import pytest
import torch
import trio
from safetensors.torch import load_file

import p2psync
from tests.checkpoints.support import assert_equal, run_fetch
from tests.support import assert_same
from tests.training import sharded_rank
from tests.training.runs import Run
from tests.training.sides import sides_of

pytestmark = pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch cannot run FSDP2 on the CPU")


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    yield from sides_of(sharded_rank.Rank, tmp_path_factory)


@pytest.fixture
def sides(side):
    return side(2), side(2, "other")


@pytest.mark.parametrize("sharding", ["fsdp", 0, 1])
def test_shards_move_rank_to_rank_with_no_collective_at_the_donor(sides, sharding):
    donors, joiners = sides
    tickets = donors.build(0, sharding)
    joiners.build(1, sharding)
    untrained, theirs, trained = donors.collectives(), donors.train(3), donors.collectives()
    sizes = joiners.load(tickets)
    assert untrained < trained == donors.collectives()
    whole = 4 * 2 * 4 * sharded_rank.WIDTH**2  # weights, two moments and the EMA of two layers
    assert all(0.45 * whole < size < 0.65 * whole for size in sizes), sizes
    assert joiners.digest() == theirs
    assert joiners.train(3) == donors.train(3)


@pytest.mark.parametrize(("sharding", "late_rank"), [("fsdp", None), ("fsdp", 1), ("ddp", None)])
def test_all_ranks_end_on_one_step_of_a_run_that_never_stops(sides, sharding, late_rank):
    donors, joiners = sides
    tickets = donors.build(0, sharding)
    joiners.build(1, sharding)
    donors.train(1)
    donors.start("train_until_told")
    sizes = joiners.load(tickets, late_rank=late_rank)
    histories = donors.tell()
    assert all(isinstance(size, int) for size in sizes), sizes
    assert joiners.downloads() == [1, 1]
    ours = joiners.digest()
    (step,) = {step for step, _ in ours}
    assert ours == [(step, history[step]) for history in histories]


def test_ddp_ranks_that_come_at_different_times_load_one_step(sides, donor, keep_training):
    _, joiners = sides
    joiners.build(1, "ddp")
    old = Run(donor, 0, model=sharded_rank.two_layers, extra=sharded_rank.extras(0))
    with keep_training(old.train):
        sizes = joiners.load_after([0, 0.5], donor.ticket)
    assert all(isinstance(size, int) for size in sizes), sizes
    assert len(set(joiners.digest())) == 1


def test_a_ddp_rank_may_load_alone_but_two_never_end_on_different_steps(sides, donor):
    _, joiners = sides
    joiners.build(1, "ddp")
    old = Run(donor, 0, model=sharded_rank.two_layers, extra=sharded_rank.extras(0))

    def steps():
        return [step for step, _ in joiners.digest()]

    joiners.load_in_turns(old.train().node.ticket, [1, 0])
    assert steps() == [1, 1]
    joiners.load_in_turns(old.train().node.ticket, [0])
    assert steps() == [2, 1]
    _, error = joiners.load_in_turns(old.train().node.ticket, [1])
    assert "has loaded step 2 alone, and rank 1 would load step 3" in str(error) and steps() == [2, 1]
    joiners.load(donor.ticket)
    assert steps() == [3, 3]
    joiners.load_in_turns(old.train().node.ticket, [1])
    assert steps() == [3, 4]


def test_a_frozen_partition_that_the_optimizer_holds_travels(sides):
    donors, joiners = sides
    ticket, _ = donors.fsdp1_with_an_idle_adapter(1)
    assert joiners.fsdp1_with_an_idle_adapter(2, ticket) == [[2, 1, 1]] * 2


def test_no_rank_changes_if_one_cannot(sides, make_node):
    donors, joiners = sides
    tickets = donors.build(0, "fsdp")
    joiners.build(1, "fsdp")
    donors.train(3)
    before = joiners.train(1)

    first, second = joiners.load(tickets, refusing_rank=1)
    assert type(first) is type(second) is p2psync.StateMismatchError
    assert "rank 1 could not load, so no rank has" in str(first) and "not today" in str(first)
    assert joiners.digest() == before

    assert all("catch_up cannot be used" in str(error) for error in joiners.load(tickets, catch_up=True))
    errors = joiners.load([make_node().ticket, tickets[1]])
    assert [type(error) for error in errors] == [p2psync.NoStateError] * 2
    assert joiners.digest() == before


@pytest.mark.parametrize(
    ("sharding", "order", "there", "here"),
    [
        (1, 1, "Shard(0) over a mesh of [2], at [0]", "[33, 33] as Shard(1) over a mesh of [2], at [0]"),
        (0, -1, "Shard(0) over a mesh of [2], at [1]", "[33, 33] as Shard(0) over a mesh of [2], at [0]"),
        ("ddp", 1, "Shard(0) over a mesh of [2], at [0]", "not sharded"),
    ],
)
def test_one_ranks_ticket_does_not_fit_another_sharding_and_both_layouts_are_named(sides, sharding, order, there, here):
    donors, joiners = sides
    tickets = donors.build(0, 0)
    joiners.build(1, sharding)
    before = joiners.digest()
    errors = joiners.load_from_counterpart(tickets[::order])
    assert [type(error) for error in errors] == [p2psync.StateMismatchError] * 2
    assert f"model.0.weight is [33, 33] as {there} at the peer, and {here} here" in str(errors[0])
    assert joiners.digest() == before
    assert "gather_ticket" in str(errors[0])


heavy = pytest.mark.heavy


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ((2, 0), (2, 1)),
        ((2, "tp"), (2, "rows")),
        pytest.param((3, "rows"), (2, "rows"), marks=heavy),
        pytest.param((2, "rows"), (3, "columns"), marks=heavy),
        pytest.param((4, "hsdp"), (3, "rows"), marks=heavy),
        pytest.param((3, "columns"), (4, "hsdp"), marks=heavy),
        pytest.param((4, "fsdp and tp"), (2, "tp"), marks=heavy),
        pytest.param((3, "rows"), (4, "fsdp and tp"), marks=heavy),
    ],
    ids=str,
)
def test_ranks_hand_over_to_another_sharding_with_no_collective(side, theirs, ours):
    donors, joiners = side(theirs[0]), side(ours[0], "other" if ours[0] == theirs[0] else "")
    donors.build(0, theirs[1])
    joiners.build(1, ours[1])
    (ticket,) = set(donors.gather_ticket())
    for _ in range(2):  # into an optimizer with no statistics, and then in place
        donors.train(2)
        expected, collectives = donors.whole_digest()[0], donors.collectives()
        sizes = joiners.load(ticket)
        assert all(isinstance(size, int) for size in sizes), sizes
        assert donors.collectives() == collectives
        assert set(joiners.whole_digest()) == {expected}
        assert all(joiners.is_laid_out_like_its_parameters())
        joiners.train(1)


def test_ranks_that_are_sharded_alike_need_only_reach_their_counterparts(sides, make_node):
    donors, joiners = sides
    tickets = donors.build(0, "fsdp")
    joiners.build(1, "fsdp")
    theirs = donors.train(2)
    with make_node() as gone:
        dead = gone.ticket
    joiners.load_reaching_only_the_counterpart(tickets, dead)
    assert joiners.digest() == theirs


def test_tickets_in_any_order_load_each_ranks_own_state(sides):
    donors, joiners = sides
    tickets = donors.build(0, "fsdp")
    joiners.build(1, "fsdp")
    theirs = donors.train(2)
    joiners.load(tickets[::-1])
    assert joiners.digest() == theirs


def test_a_plain_statistic_of_a_shard_moves_only_to_the_same_shard(sides, joiner):
    donors, joiners = sides
    tickets = donors.build(0, "rows")
    donors.train(1)
    donors.add_local_statistic()
    joiners.build(1, "columns")
    for error in joiners.load(tickets):
        assert "optimizer.state.1.flat is no DTensor" in str(error)
    with pytest.raises(p2psync.StateMismatchError, match="optimizer.state.1.flat is no DTensor"):
        joiner.fetch(tickets)
    joiners.build(1, "rows")
    joiners.load(tickets)
    assert joiners.digest() == donors.digest()


def one_process(node, seed):
    return Run(node, seed, model=sharded_rank.mlp, extra=sharded_rank.extras(seed))


def test_one_process_takes_over_from_running_ranks_and_hands_back(sides, make_node):
    donors, joiners = sides
    tickets = donors.build(0, "rows")
    donors.train(1)
    donors.start("train_until_told", whole=True)
    alone = one_process(make_node(), 1)
    alone.sync.load(tickets, timeout=60)
    step, digest = sharded_rank.whole_digest(alone)
    assert donors.tell()[0][step] == digest
    joiners.build(2, "rows")
    joiners.load(alone.train(2).node.ticket)
    assert set(joiners.whole_digest()) == {sharded_rank.whole_digest(alone)}


@pytest.fixture
def ranks_and_whole(sides, make_node):
    """The tickets of two ranks, the one for both, and the state of their model."""
    donors, _ = sides
    tickets = donors.build(0, "rows")
    donors.train(2)
    ticket, alone = donors.gather_ticket()[0], one_process(make_node(), 1)
    alone.sync.load(ticket)
    assert sharded_rank.whole_digest(alone) == donors.whole_digest()[0]
    return tickets, ticket, alone.model.state_dict()


def test_fetch_gives_whole_tensors_from_all_ranks_and_refuses_one(ranks_and_whole, joiner, caplog):
    async def fetch_in_trio():
        async with p2psync.open_node(listen=None) as node:
            return await node.fetch(ticket)

    tickets, ticket, whole = ranks_and_whole
    seen, model = [], sharded_rank.mlp()
    for got in (joiner.fetch(ticket, progress=seen.append), joiner.fetch(tickets[::-1]), trio.run(fetch_in_trio)):
        assert_same({name: tensor.detach() for name, tensor in got.state["model"].items()}, dict(whole))
        assert got.state["model"]["5.weight"] is got.state["model"]["6.weight"]
        assert got.state["optimizer"]["state"][0]["exp_avg"].shape == whole["0.weight"].shape
        assert (got.step, len(got.report.sources)) == (2, 2)
    assert seen[-1].done_bytes == seen[-1].total_bytes > 0
    joiner.fetch(ticket, into={"model": model}, include="model")
    assert_same(model.state_dict(), whole)
    assert joiner.fetch(ticket, into={"model": model}, include="model").report.reused_bytes > 0
    assert not caplog.records
    for same_rank in (tickets[1], [tickets[1], tickets[1].upper()]):
        with pytest.raises(p2psync.StateMismatchError, match="gather_ticket"):
            joiner.fetch(same_rank)
    with pytest.raises(ValueError, match="only fetch and TrainingSync.load"):
        next(joiner.follow(ticket))


@heavy
def test_the_command_writes_whole_tensors(ranks_and_whole, tmp_path):
    _, ticket, whole = ranks_and_whole
    out = tmp_path / "state.pt"
    command = [sys.executable, "-m", "p2psync", "fetch", ticket, "-o", out, "--cache-dir", tmp_path / "cache"]
    subprocess.run(command, check=True)
    assert_same({name: tensor.detach() for name, tensor in torch.load(out)["model"].items()}, dict(whole))


@heavy
def test_tickets_that_lack_a_rank_are_refused(side, joiner):
    tickets = side(3).build(0, "rows")
    with pytest.raises(p2psync.StateMismatchError, match="lack ranks"):
        joiner.fetch(tickets[:2])


def test_the_fetch_command_writes_whole_tensors_from_all_ranks(ranks_and_whole, tmp_path):
    tickets, ticket, whole = ranks_and_whole
    run_fetch([ticket], tmp_path / "model.safetensors", include=["model"])
    run_fetch(tickets, tmp_path / "run.pt")
    assert_equal(load_file(tmp_path / "model.safetensors"), dict(whole))
    assert_equal(dict(torch.load(tmp_path / "run.pt")["model"]), dict(whole))
