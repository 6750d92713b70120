"""Each collective gives what its definition says, on every rank, with the same bits."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import p2psync
from p2psync._collectives.job.exchange import SMALL_BYTES
from tests.distributed.ranks import World, options, succeeded, together
from tests.support import assert_same

# Empty, sent to everybody, divided among the machines, and several chunks for each.
SIZES = [0, 7, SMALL_BYTES // 4 + 1, 1_000_003]


@pytest.fixture(scope="module", params=[2, 3])
def world(request):
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(p2psync.Node(listen="127.0.0.1:0")) for _ in range(request.param)]
        yield stack.enter_context(contextlib.closing(World(nodes)))


def values(seed, size, dtype=torch.float32):
    numbers = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    if dtype == torch.bool:
        return numbers > 0
    return numbers.to(dtype) if dtype.is_floating_point or dtype.is_complex else (numbers * 5).abs().to(dtype)


def total(tensors, combine=torch.add):
    """In the order of the ranks, and rounded once."""
    wide = torch.float32 if tensors[0].is_floating_point() and tensors[0].itemsize < 4 else tensors[0].dtype
    return functools.reduce(combine, [tensor.to(wide) for tensor in tensors]).to(tensors[0].dtype)


def all_reduced(world, make, op=ReduceOp.SUM):
    def reduce(group, rank):
        group.allreduce([tensor := make(rank)], options(reduceOp=op)).wait()
        return tensor

    return world.each(reduce)


@pytest.mark.parametrize("size", SIZES)
def test_all_reduce_adds_in_the_order_of_the_ranks(world, size):
    for result in all_reduced(world, lambda rank: values(rank, size)):
        assert_same(result, total([values(rank, size) for rank in range(world.size)]))


@pytest.mark.parametrize(
    ("op", "combine", "dtypes"),
    [
        (ReduceOp.SUM, torch.add, "float16 bfloat16 float64 float8_e4m3fn complex64 uint8 int8 int16 int64 bool"),
        (ReduceOp.PRODUCT, torch.mul, "float32 bfloat16 int32"),
        (ReduceOp.MIN, torch.minimum, "float32 float16 int64 bool"),
        (ReduceOp.MAX, torch.maximum, "float32 uint8"),
        (ReduceOp.BAND, torch.bitwise_and, "int32 bool"),
        (ReduceOp.BOR, torch.bitwise_or, "int64"),
        (ReduceOp.BXOR, torch.bitwise_xor, "uint8"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_every_operation_and_dtype(world, op, combine, dtypes):
    for dtype in (getattr(torch, name) for name in dtypes.split()):
        make = functools.partial(values, size=40_000, dtype=dtype)
        for result in all_reduced(world, make, op):
            assert_same(result, total([make(rank) for rank in range(world.size)], combine))


def test_averages_and_premultiplied_sums(world):
    given = [values(rank, 50_000) for rank in range(world.size)]
    assert_same(all_reduced(world, lambda rank: given[rank].clone(), ReduceOp.AVG)[-1], total(given) / world.size)
    scaled = all_reduced(world, lambda rank: given[rank].clone(), dist._make_nccl_premul_sum(0.3))
    assert_same(scaled[0], total([tensor * 0.3 for tensor in given]))
    large = all_reduced(world, lambda rank: torch.full([9], 40_000, dtype=torch.float16), ReduceOp.AVG)
    assert (large[0] == 40_000).all()
    counts = all_reduced(world, lambda rank: torch.tensor([7 * (rank == 0)]), ReduceOp.AVG)
    assert counts[0].item() == 7 // world.size


def test_zeros_of_both_signs_end_alike_on_every_rank(world):
    first, *others = all_reduced(world, lambda rank: torch.full([100], -0.0 if rank else 0.0), ReduceOp.MAX)
    for other in others:
        assert_same(other, first)


@pytest.mark.parametrize("size", SIZES[:2] + SIZES[3:])
def test_the_collectives_that_move_and_those_that_have_a_root(world, size):
    n, root = world.size, world.size - 1
    grid = [[values(10 * source + target, size) for target in range(n)] for source in range(n)]
    sums = [total([row[target] for row in grid]) for target in range(n)]
    rooted = functools.partial(options, rootRank=root)

    def check(group, rank):
        own, is_root = grid[rank], rank == root
        blank = lambda count: [torch.full([size], 9.0) for _ in range(count)]  # noqa: E731
        group.broadcast([tensor := own[0].clone()], rooted(dist.BroadcastOptions)).wait()
        assert_same(tensor, grid[root][0])
        group.reduce([tensor := own[0].clone()], rooted(dist.ReduceOptions)).wait()
        assert_same(tensor, sums[0] if is_root else own[0])
        group.allgather([out := blank(n)], [own[0]]).wait()
        assert_same(out, [row[0] for row in grid])
        group.all_gather_single(whole := torch.empty(n * size), own[0]).wait()
        assert_same(whole, torch.cat(out))
        group.gather([out := blank(n)] if is_root else [], [own[1]], rooted(dist.GatherOptions)).wait()
        assert_same(out, [row[int(is_root)] for row in grid])
        group.scatter(out := blank(1), [own] if is_root else [], rooted(dist.ScatterOptions)).wait()
        assert_same(out[0], grid[root][rank])
        group.reduce_scatter(out := blank(1), [own]).wait()
        assert_same(out[0], sums[rank])
        group.reduce_scatter_single((out := blank(1))[0], torch.cat(own)).wait()
        assert_same(out[0], sums[rank])
        group.alltoall(out := blank(n), own).wait()
        assert_same(out, [row[rank] for row in grid])
        group.barrier().wait()

    world.each(check)


def test_uneven_splits_and_strided_tensors(world):
    n = world.size

    def check(group, rank):
        sent = torch.cat([torch.full([target, 2], 10 * rank + target) for target in range(n)])
        group.all_to_all_single(got := torch.zeros(n * rank, 2, dtype=sent.dtype), sent, [rank] * n, range(n)).wait()
        assert got[:, 0].tolist() == [10 * source + rank for source in range(n) for _ in range(rank)]
        group.allgather([out := [torch.zeros(other + 1) for other in range(n)]], [torch.ones(rank + 1)]).wait()
        assert [tensor.sum() for tensor in out] == list(range(1, n + 1))
        matrix = torch.arange(6.0).reshape(2, 3)
        group.allreduce(matrix[:, 1]).wait()
        assert matrix.tolist() == [[0, n, 2], [3, 4 * n, 5]]

    world.each(check)


def test_calls_on_one_tensor_run_in_order_without_a_wait_between(world):
    def check(group, rank):
        group.allreduce(tensor := torch.ones(300_000))
        group.allreduce(tensor[1000:])
        group.all_gather_single(whole := torch.zeros(world.size * len(tensor)), tensor).wait()
        assert whole[0] == world.size and whole[-1] == world.size**2

    world.each(check)


def test_more_than_may_be_sent_early_waits_for_a_late_rank(world):
    tensors = [torch.full([4 << 20], float(rank)) for rank in range(world.size)]
    works = [group.allreduce(tensor) for group, tensor in zip(world.groups[1:], tensors[1:], strict=True)]
    succeeded(together(lambda group: group.barrier().wait(), world.new_group(range(world.size))))  # it overtakes
    assert not any(work.is_completed() for work in works)
    for work in [world.groups[0].allreduce(tensors[0]), *works]:
        work.wait()
    assert all((tensor == sum(range(world.size))).all() for tensor in tensors)


def test_messages_match_by_tag_and_a_rank_can_receive_from_anybody(world):
    first, last = world.groups[0], world.groups[-1]
    sends = [last.send([torch.tensor([number])], 0, tag) for number, tag in [(1, 5), (2, 6), (3, 5)]]
    got = [torch.zeros(1, dtype=torch.int64) for _ in sends]
    first.recv([got[0]], world.size - 1, 6).wait()
    (work := first.recv_anysource([got[1]], 5)).wait()
    first.recv([got[2]], world.size - 1, 5).wait()
    assert torch.cat(got).tolist() == [2, 1, 3] and work._source_rank() == world.size - 1
    assert all(send.wait() for send in sends)


def test_a_sub_group_has_its_own_order_and_its_own_ranks(world):
    pair = world.new_group([world.size - 1, 0])
    tensors = [torch.tensor([1.0]), torch.tensor([2.0])]
    for work in [group.broadcast(tensor, 0) for group, tensor in zip(pair, tensors, strict=True)]:
        work.wait()
    assert [group.rank() for group in pair] == [0, 1] and tensors[1] == 1


def test_a_callback_may_wait_for_a_further_collective(world):
    def check(group, rank):
        again = lambda future: group.allreduce(future.value()).get_future().wait()[0]  # noqa: E731
        assert group.allreduce(torch.ones(3)).get_future().then(again).wait().tolist() == [world.size**2] * 3

    world.each(check)


def test_a_gathered_tensor_can_still_be_freed_and_is_no_news_to_autograd(world):
    def check(group, rank):
        weight = torch.ones(4, requires_grad=True)
        loss = (weight * weight).sum()
        group.allreduce(weight).wait()
        loss.backward()
        weight.untyped_storage().resize_(0)  # as FSDP does

    world.each(check)


@pytest.mark.parametrize(
    "call",
    [
        lambda group: group.allreduce(torch.ones(2).to_sparse(), options(reduceOp=ReduceOp.MAX)),
        lambda group: group.broadcast(torch.ones(2).to_sparse(), 0),
        lambda group: group.allreduce(torch.ones(2), options(reduceOp=ReduceOp.BOR)),
        lambda group: group.allgather([[torch.ones(2)]], [torch.ones(2)]),
        lambda group: group.all_gather_single(torch.ones(5), torch.ones(2)),
        lambda group: group.broadcast(torch.ones(2), 7),
        lambda group: group.send([torch.ones(2)], 0, 0),
    ],
)
def test_a_call_that_cannot_be_is_refused_and_leaves_the_ranks_in_step(world, call):
    with pytest.raises(ValueError):
        call(world.groups[0])
    world.each(lambda group, rank: group.barrier().wait())


def test_the_store_answers_as_torchs_does(world):
    def use(store):
        store = dist.PrefixStore("prefix", store)  # so that the calls come from C++
        store.set("a", "1")
        store.append("a", b"2")
        store.multi_set(["b", "c"], ["x", "y"])
        store.wait(["a", "b"])
        return [
            *(store.add("a", 30), store.add("new", -2), store.get("a"), store.multi_get(["c", "b"])),
            *(
                store.compare_set(*given)
                for given in [("b", "no", "z"), ("b", "x", "z"), ("d", "q", "r"), ("e", "", "s")]
            ),
            *(store.check(["a", "e"]), store.check(["a", "d"]), store.delete_key("c"), store.delete_key("c")),
            store.num_keys(),
        ]

    assert use(world.stores[-1]) == use(dist.HashStore())
    getting, _ = succeeded(
        together(lambda work: work(), [lambda: world.stores[1].get("k"), lambda: world.stores[0].set("k", "v")])
    )
    assert getting == b"v"
