"""A rank's calls give what they would one after another, though independent ones are on the wire together."""

import contextlib
import dataclasses
import datetime
import random
import sys

import pytest
import torch
import torch.distributed as dist

import p2psync
from p2psync._collectives.job.matching import Matching
from p2psync._collectives.job.messages import Call
from p2psync._collectives.job.operation import Submission
from p2psync._collectives.job.waits import Waits
from p2psync.distributed import _rank
from p2psync.distributed._order import Order, regions
from tests.distributed.ranks import World, options
from tests.support import assert_same, wait_until

HALF = options(reduceOp=dist._make_nccl_premul_sum(0.5))


@pytest.fixture(scope="module")
def world():
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(p2psync.Node(listen="127.0.0.1:0")) for _ in range(2)]
        yield stack.enter_context(contextlib.closing(World(nodes)))


def announced(world):
    """How many of rank 0's calls the other machine has heard of."""
    with (operations := world.jobs[1].operations)._lock:
        return operations._calls_received[0]


@pytest.mark.parametrize("last", [lambda group: group.barrier(), lambda group: group.allreduce(torch.ones(1))])
def test_a_small_call_does_not_overtake_a_large_one(world, last):
    def check(group, rank):
        first = group.all_gather_single(whole := torch.zeros(4 << 20), torch.ones(2 << 20))
        future = first.get_future()
        last(group).wait()
        assert first.is_completed() and future.done() and whole.all()

    world.each(check)


def test_a_factor_and_a_strided_input_see_the_earlier_result(world):
    def calls(group):
        group.allreduce(x := torch.arange(16.0).reshape(4, 4))
        group.allreduce(factor := torch.ones(1))
        group.reduce_scatter_single(part := torch.empty(8), x.t())
        group.allreduce(x, HALF)
        return group.allreduce(y := torch.ones(2), options(reduceOp=dist._make_nccl_premul_sum(factor))), x, part, y

    given = torch.arange(16.0).reshape(4, 4)
    for rank, (work, x, part, y) in enumerate([calls(group) for group in world.groups]):
        work.wait()
        assert_same([x, part, y], [2 * given, 4 * given.t().reshape(2, 8)[rank], torch.full([2], 4.0)])


def test_calls_on_parts_of_one_buffer_set_off_together(world):
    before, buffers = announced(world), [(torch.ones(100, 3), torch.ones(3, 10)) for _ in world.groups]

    def calls(rank):
        rows, columns = buffers[rank]
        return [world.groups[rank].allreduce(part) for part in (*rows, *columns.t())][-1]

    work = calls(0)
    wait_until(lambda: announced(world) == before + 110)  # while the other rank has made no call
    assert calls(1).wait() and work.wait() and all((tensor == 2).all() for pair in buffers for tensor in pair)


def test_a_call_that_waits_for_a_result_holds_up_no_message_and_no_other_group(world):
    clones, tensors = world.new_group([0, 1]), [torch.ones(3), torch.ones(3)]
    works = [world.groups[0].allreduce(tensors[0]) for _ in range(2)]
    meanwhile = [world.groups[0].send([torch.ones(1)], 1), clones[0].barrier()]
    assert world.groups[1].recv([torch.zeros(1)], 0).wait() and clones[1].barrier().wait()
    works += [world.groups[1].allreduce(tensors[1]) for _ in range(2)]
    assert all(work.wait() for work in works + meanwhile) and torch.cat(tensors).tolist() == [4] * 6


def test_columns_are_exchanged_and_reduced_while_a_receive_is_open(world):
    def check(group, rank):
        grid = torch.full([8, 8], rank + 1.0)
        receive = group.recv([grid[:, 0]], 1 - rank)
        group.allreduce(grid[:, 2]).wait()
        group.barrier().wait()
        assert group.send([grid[:, 1]], 1 - rank).wait() and receive.wait()
        assert grid[:, :4].tolist() == [[2 - rank, rank + 1, 3, rank + 1]] * 8

    world.each(check)


def test_a_tensor_can_be_swapped_in_place_and_sent_on_once_it_is_received(world):
    def check(group, rank):
        tensor = torch.full([2], float(rank))
        for turn in range(1, 40):
            sending = group.send([tensor], 1 - rank)
            assert group.recv([tensor], 1 - rank).wait() and (tensor == (rank + turn) % 2).all() and sending.wait()

    world.each(check)


@pytest.mark.parametrize(
    ("received", "sent"),
    [(..., ...), (..., 1), (1, ...), ((..., 1), (..., 1))],
    ids=["same", "part", "whole", "column"],
)
def test_a_tensor_that_is_still_being_received_is_not_sent(make_world, received, sent):
    (group, other), grid = make_world(2).groups, torch.zeros(4, 4)
    group.recv([grid[received]], 1)
    for work in (group.send([grid[sent]], 1), other.recv([torch.empty_like(grid[sent])], 0)):
        with pytest.raises(RuntimeError, match="still being received"):
            work.wait()


def test_messages_do_not_wait_for_room_and_too_many_are_refused(world, monkeypatch):
    monkeypatch.setattr(_rank, "MAX_COLLECTIVES", 4)
    monkeypatch.setattr(_rank, "MAX_MESSAGES", 40)
    got = torch.zeros(2, 20)
    works = [world.groups[0].recv_anysource([value]) for value in got[0]]
    works += [world.groups[0].send([torch.ones(1)], 1) for _ in range(20)]
    with pytest.raises(RuntimeError, match="40 sends and receives unfinished"):
        world.groups[0].send([torch.ones(1)], 1)
    world.each(lambda group, rank: [group.barrier() for _ in range(9)][-1].wait())
    works += [world.groups[1].recv([value], 0) for value in got[1]]
    works += [world.groups[1].send([value], 0) for value in torch.arange(20.0)]
    assert all(work.wait() for work in works) and got.tolist() == [list(range(20)), [1] * 20]


def test_a_script_that_waits_only_for_the_last_call_learns_that_an_earlier_one_failed(world):
    def check(group, rank):
        group.allreduce(torch.ones(1 + rank))
        with pytest.raises(RuntimeError, match="an earlier collective of this group has failed: .* out of step"):
            group.allreduce(tensor := torch.ones(1)).wait()
        assert tensor == 1 and group.allreduce(tensor).wait() and tensor == 2

    world.each(check)


def test_where_torch_cannot_raise_a_failure_it_ends_the_job(make_world, monkeypatch):
    world = make_world(2)
    monkeypatch.setattr("p2psync.distributed._work.KEEPS_PYTHON_WORK", False)

    def check(group, rank):
        dist.Work.unbox(group.allreduce(torch.ones(1 + rank)).boxed()).wait()  # as C++ does
        with pytest.raises(RuntimeError, match="ends the job"):
            group.allreduce(torch.ones(1))

    world.each(check)
    wait_until(lambda: all("out of step" in str(job.failure) for job in world.jobs))


def test_a_timeout_is_told_while_an_earlier_call_still_waits(world):
    first, second = world.new_group([0, 1])
    work = first.allreduce(torch.ones(1))
    with pytest.raises(RuntimeError, match="for rank 1 in barrier.*timed out"):
        first.monitored_barrier(datetime.timedelta(seconds=0.1))
    assert second.allreduce(torch.ones(1)).wait() and work.wait()


def test_a_deadlock_is_named_from_behind_an_earlier_call(make_world):
    world = make_world(2)
    clones, tensor = world.new_group([0, 1]), torch.ones(1)
    elsewhere = clones[1].barrier()
    wait_until(lambda: world.jobs[1].operations._submitted)
    elsewhere.on_blocked[0]()  # as the main thread of a process of its own would
    world.groups[0].allreduce(tensor)
    world.groups[0].allreduce(tensor).get_future()
    with pytest.raises(RuntimeError, match=r"rank 0 waits in all_reduce\(.* in barrier\(\)"):
        work = world.groups[0].barrier()
        wait_until(lambda: work.on_blocked[0]() or elsewhere.is_completed())
        elsewhere.wait()


def random_view(rng, memory):
    """Six values, which may be strided."""
    at, line = rng.randrange(len(memory) - 5), rng.randrange(6)
    return rng.choice([memory[at : at + 6], memory.view(6, 6)[line], memory.view(6, 6)[:, line]])


@pytest.mark.parametrize("seed", range(3))
def test_any_calls_without_a_wait_give_what_they_give_with_one_after_each(world, seed):
    """On two groups, and with messages between. Only a message waits for the one before, since those keep no order."""

    def run(waits):
        def script(group, rank):
            rng, memory = random.Random(seed), torch.arange(36.0) * (rank + 1)
            works, message = [], None
            for _ in range(120):
                on, one, other = rng.choice([group, clones[rank]]), random_view(rng, memory), random_view(rng, memory)
                kind, root = rng.randrange(5), rng.randrange(2)
                if kind == 0:
                    message and message.wait()
                    work = message = on.send([one], 1 - rank) if rank == root else on.recv([other], root)
                elif kind == 1:
                    work = on.broadcast(one, root)
                elif kind == 2:
                    work = on.reduce_scatter_single(other[:3], one, HALF)
                else:
                    work = on.allreduce(one, HALF)
                works.append(work)
                waits and work.wait()
            assert all(work.wait() for work in works)
            return memory

        return world.each(script)

    clones = world.new_group([0, 1])
    assert_same(run(waits=False), run(waits=True))


def lines_run(work):
    """A measure of cost that no other load on the machine changes."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize(
    "tensors",
    [lambda n: torch.empty(n, 4), lambda n: torch.empty(4, n).t(), lambda n: [torch.empty(4)] * n],
    ids=["rows", "columns", "the same"],
)
def test_ordering_costs_in_proportion_to_the_calls_in_flight(tensors):
    def cost(count):
        order, used = Order(), [regions([tensor]) for tensor in tensors(count)]
        return lines_run(lambda: [order.add(None, "group", each, each, is_message=False) for each in used])

    assert cost(400) < 4.5 * cost(100)


def test_sending_columns_costs_no_more_for_the_others_being_received():
    def cost(count):
        order, columns = Order(), [regions([column]) for column in torch.empty(4, 2 * count).t()]
        for column in columns[::2]:
            order.add(None, "receives", [], column, is_message=True)
        return lines_run(lambda: [list(order.receives_into(column)) for column in columns[1::2]])

    assert cost(400) < 4.5 * cost(100)


def test_a_backlog_of_old_calls_is_logged_once(caplog):
    waits, call = Waits(), Call("barrier", b"", (0, 1))
    for submission in (submissions := [Submission(number, call, None, None, None) for number in range(50)]):
        waits.add(submission, None)
    for passed, submission in zip([30] + [0.1] * 49, submissions, strict=True):
        assert not list(waits.tick(passed, 30, is_moving=True))
        waits.discard(submission)
    assert caplog.messages == ["rank 0 has waited 30 s for any rank in barrier()."]


def calls_of(kind, count):
    inputs, outputs = {"all_reduce": (1, 1), "all_gather": (1, count), "all_to_all": (count, count)}[kind]
    sides = ("int8[1]",) * inputs, ("int8[1]",) * outputs, (1,) * inputs, (1,) * outputs
    return [Call(kind, b"", tuple(range(count)), *sides, rank=rank) for rank in range(count)]


@pytest.mark.parametrize("kind", ["all_reduce", "all_gather", "all_to_all"])
def test_matching_costs_in_proportion_to_the_ranks(kind):
    def cost(count):
        calls = calls_of(kind, count)
        return lines_run(lambda: [*map(Matching(calls[0]).add, calls)])

    assert cost(32) < 4.5 * cost(8)


@pytest.mark.parametrize("odd", range(4))
def test_one_segment_that_differs_is_found_whichever_rank_has_it(odd):
    calls = calls_of("all_to_all", 4)
    texts, sizes = ["int8[1]"] * 4, [1] * 4
    texts[odd - 1], sizes[odd - 1] = "int8[2]", 2
    calls[odd] = dataclasses.replace(calls[odd], inputs=tuple(texts), input_sizes=tuple(sizes))
    (problem,) = filter(None, map(Matching(calls[0]).add, calls))
    assert f"rank {odd} called" in problem and f"rank {(odd - 1) % 4} called" in problem
