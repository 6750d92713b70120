"""Two gloo ranks join two others."""

import multiprocessing

import pytest
import torch

import p2psync
from tests.training import sharded_rank

pytestmark = pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch cannot run FSDP2 on the CPU")


class Side:
    """Calling a method calls it on both ranks, and gives both results."""

    def __init__(self, context, store):
        self.pipes, theirs = zip(*(context.Pipe() for _ in range(2)), strict=True)
        self.processes = [
            context.Process(target=sharded_rank.main, args=(pipe, rank, 2, store), daemon=True)
            for rank, pipe in enumerate(theirs)
        ]
        for process, pipe in zip(self.processes, theirs, strict=True):
            process.start()
            pipe.close()

    def start(self, method, *args, **options):
        for pipe in self.pipes:
            pipe.send((method, args, options))

    def results(self):
        return [pipe.recv() for pipe in self.pipes]

    def tell(self):
        for pipe in self.pipes:
            pipe.send(None)
        return self.results()

    def __getattr__(self, method):
        def call(*args, **options):
            self.start(method, *args, **options)
            return self.results()

        return call


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([sharded_rank.__name__, "p2psync._training", "torch._dynamo"])  # import once
    sides = [Side(context, tmp_path_factory.mktemp("ranks") / "store") for _ in range(2)]
    yield sides
    for side in sides:
        for process in side.processes:
            process.kill()
            process.join()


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
def test_another_sharding_is_refused_with_both_layouts_named(sides, sharding, order, there, here):
    donors, joiners = sides
    tickets = donors.build(0, 0)
    joiners.build(1, sharding)
    before = joiners.digest()
    errors = joiners.load(tickets[::order])
    assert [type(error) for error in errors] == [p2psync.StateMismatchError] * 2
    assert f"model.0.weight is [33, 33] as {there} at the peer, and {here} here" in str(errors[0])
    assert joiners.digest() == before
