"""A mistake or a death is named on every rank. A busy rank and a broken connection are neither."""

import concurrent.futures
import contextlib
import datetime
import itertools
import logging
import signal
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import p2psync
import p2psync.distributed
from p2psync.distributed._group import ProcessGroup
from p2psync.distributed._rank import Rank
from tests.distributed.ranks import World, options, succeeded, take_seat, together
from tests.node.test_signals import Preempted, handling, preempt, signal_at_line
from tests.support import rewrite, wait_until


def test_calls_that_differ_are_named_on_every_rank_and_write_nothing(make_world):
    world = make_world(3)
    usual = lambda group, tensor: group.allreduce(tensor)  # noqa: E731
    for odd, named in [
        (lambda group, tensor: group.broadcast(tensor, 0), "broadcast(float32[2, 3], from rank 0)"),
        (lambda group, tensor: group.barrier(), "barrier()"),
        (lambda group, tensor: group.allreduce(tensor.view(2, 1, 3)), "all_reduce(float32[2, 1, 3], op=SUM)"),
        (lambda group, tensor: group.allreduce(tensor.view(3, 2)), "all_reduce(float32[3, 2], op=SUM)"),
        (lambda group, tensor: group.allreduce(tensor.view(torch.int32)), "all_reduce(int32[2, 3], op=SUM)"),
        (lambda group, tensor: group.allreduce(torch.ones(5 << 20)), f"all_reduce(float32[{5 << 20}], op=SUM)"),
        (lambda group, tensor: group.allreduce(tensor, options(reduceOp=ReduceOp.MAX)), "op=MAX"),
    ]:
        tensors = [torch.ones(2, 3) for _ in range(3)]
        calls = [usual, usual, odd]
        for error in world.attempt(lambda group, rank: calls[rank](group, tensors[rank]).wait()):  # noqa: B023
            assert isinstance(error, RuntimeError) and isinstance(error, p2psync.SyncError)
            assert "all_reduce(float32[2, 3], op=SUM) where rank 2 called" in str(error) and named in str(error)
        assert all((tensor == 1).all() for tensor in tensors)
    world.each(lambda group, rank: group.barrier().wait())


def test_a_mismatch_does_not_wait_for_the_last_rank_and_reaches_futures(make_world):
    first, second, third = make_world(3).groups
    future = first.allreduce(torch.ones(1)).get_future()
    second.barrier()
    for wait in (future.wait, lambda: third.barrier().wait()):
        with pytest.raises(RuntimeError, match="out of step"):
            wait()


def test_a_message_that_does_not_fit_is_named_at_both_ends(make_world):
    first, second = make_world(2).groups
    for work in [first.send([torch.ones(3)], 1, 0), second.recv([torch.ones(4)], 0, 0)]:
        with pytest.raises(RuntimeError, match=r"send\(float32\[3\], to rank 1\).*recv\(float32\[4\], from rank 0\)"):
            work.wait()


def test_a_busy_rank_is_waited_for_and_named(make_world, caplog):
    first, second = make_world(2, stall_timeout=1.5).groups
    with caplog.at_level(logging.WARNING, "p2psync"):
        work = first.allreduce(tensor := torch.ones(3))
        wait_until(lambda: len(caplog.messages) >= 2)  # which takes two stall timeouts
    assert "for rank 1 in all_reduce(float32[3], op=SUM)" in caplog.messages[0]
    second.allreduce(torch.ones(3)).wait()
    assert work.wait() and tensor.tolist() == [2, 2, 2]


def test_a_timeout_ends_the_wait_for_a_rank_but_not_a_transfer_that_moves(make_world):
    world = make_world(2, timeout=0.5, upload_limit=1e6, compression="off")
    tensors = [torch.ones(400_000) for _ in range(2)]
    for work in [group.allreduce(tensor) for group, tensor in zip(world.groups, tensors, strict=True)]:
        work.wait()
    for group in world.groups:  # the late one is told too
        with pytest.raises(RuntimeError, match="rank 0 has waited .* for rank 1 in barrier.*timed out"):
            group.barrier().wait()
        wait_until(lambda: world.jobs[0]._members.places[1].channel.outbox.is_empty)


def test_a_wait_that_times_out_can_be_repeated(make_world):
    first, second = make_world(2).groups
    with pytest.raises(RuntimeError, match="timed out"):
        (work := first.barrier()).wait(datetime.timedelta(milliseconds=10))
    assert second.barrier().wait() and work.wait()


def test_a_dead_rank_is_named_on_all_the_others(make_world):
    world = make_world(3, stall_timeout=2)
    works = [group.allreduce(torch.ones(3)) for group in world.groups[:2]]
    world.nodes[2]._core._portal.close()  # with no goodbye
    for wait in [
        works[0].wait,
        works[1].wait,
        lambda: world.groups[0].barrier().wait(),
    ]:
        with pytest.raises(RuntimeError, match=r"machine 2 \(.*rank 2\) has not answered for 2 s"):
            wait()


def test_a_rank_that_ends_early_is_named_and_the_others_can_go_on(make_world):
    world = make_world(3)
    pair = world.new_group([0, 1])
    work = world.groups[0].barrier()
    world.nodes[2].close()
    with pytest.raises(RuntimeError, match=r"rank 2 finished without making the call .* barrier\(\)"):
        work.wait()
    succeeded(together(lambda group: group.barrier().wait(), pair))


def test_a_node_that_closes_first_delivers_its_last_collective(make_world):
    world = make_world(2, upload_limit=1e6, compression="off")
    work = world.groups[1].broadcast(got := torch.zeros(200_000), 0)
    world.groups[0].broadcast(torch.ones(200_000), 0).wait()
    world.nodes[0].close()
    assert work.wait() and got.all()


def test_a_collective_resumes_after_every_connection_is_cut(make_node, stack):
    nodes = [make_node(upload_limit=8e6, compression="off") for _ in range(2)]
    stack.callback((world := World(nodes)).close)
    channel = world.jobs[1]._members.places[0].channel
    given = [torch.randn(2 << 20) for _ in nodes]
    tensors = [tensor.clone() for tensor in given]
    works = [group.allreduce(tensor) for group, tensor in zip(world.groups, tensors, strict=True)]
    for share in (0.2, 0.6):
        wait_until(lambda: channel.traffic.received > share * given[0].nbytes)  # noqa: B023
        for lane in channel.traffic.open.copy():
            lane.abort()
    assert all(work.wait() for work in works)
    assert all(torch.equal(tensor, given[0] + given[1]) for tensor in tensors)


def test_machines_without_ports_meet_through_the_first(make_node, stack):
    stack.callback((world := World([make_node(), make_node(listen=None), make_node(listen=None)])).close)
    tensors = [torch.ones(500_000) for _ in range(3)]
    world.each(lambda group, rank: group.allreduce(tensors[rank]).wait())
    assert all((tensor == 3).all() for tensor in tensors)
    assert (world.paths()[2, 0], world.paths()[2, 1], world.paths()[1, 2]) == ("direct", "tunnel", "tunnel")


def test_only_holders_of_the_ticket_join_and_only_so_many(make_world, make_node):
    ticket = (world := make_world(2)).nodes[0].ticket
    with pytest.raises(p2psync.NotAuthorizedError):
        take_seat(make_node(), rewrite(ticket, key=bytes(32)))
    for node in world.nodes:
        with pytest.raises(p2psync.LimitExceededError, match="already has its 2 machines"):
            take_seat(make_node(), node.ticket)
    world.each(lambda group, rank: group.barrier().wait())


def test_a_peer_may_join_early_and_one_that_cannot_is_told_why(make_node, caplog):
    first = make_node()

    def begin():
        wait_until(lambda: "Waiting for it to begin" in caplog.text)
        return take_seat(first, world_size=2)

    def join():
        with pytest.raises(p2psync.SyncError, match="told that the job has 3 machines, but the first says 2"):
            take_seat(make_node(), first.ticket, world_size=3)
        return take_seat(make_node(), first.ticket)

    with caplog.at_level(logging.INFO, "p2psync"):
        assert [seat.rank for seat in succeeded(together(lambda work: work(), [begin, join]))] == [0, 1]


def test_a_first_peer_that_is_down_or_alone_is_no_endless_wait(make_node):
    with pytest.raises(p2psync.StalledError, match="not every peer joined"):
        take_seat(first := make_node(), world_size=2, timeout=datetime.timedelta(seconds=0.1))
    ticket = first.ticket
    first.close()
    with pytest.raises(p2psync.UnreachableError, match=r"cannot reach the first machine\. .* a newer ticket"):
        take_seat(make_node(stall_timeout=0.5), ticket)


def test_the_default_group_can_be_made_again_and_leaves_torch_as_it_was(make_node):
    node, before = make_node(), dict(vars(dist.distributed_c10d))
    for _ in range(2):
        p2psync.distributed.init_process_group(node, world_size=1)
        try:
            dist.all_reduce(tensor := torch.ones(2), group=dist.new_group(backend="nccl"))
            assert dist.get_backend() == "p2psync" and tensor.tolist() == [1, 1]
        finally:
            dist.destroy_process_group()
    assert all(value is before[name] for name, value in vars(dist.distributed_c10d).items() if callable(value))


def test_a_rank_that_cannot_start_its_thread_says_so_and_is_not_waited_for(make_node):
    first, start = make_node(), threading.Thread.start

    def refuse_the_ranks(thread):
        if thread.name == "p2psync collectives" and threading.current_thread() is threading.main_thread():
            raise RuntimeError("can't start new thread")
        start(thread)

    def wait_for_it():
        rank = Rank(take_seat(make_node(), first.ticket))
        with contextlib.closing(rank), pytest.raises(RuntimeError, match="rank 0 finished without"):
            ProcessGroup(rank, range(2), rank.seat.store, None).barrier().wait()

    with concurrent.futures.ThreadPoolExecutor(1) as pool, mock.patch("threading.Thread.start", refuse_the_ranks):
        other = pool.submit(wait_for_it)
        with pytest.raises(p2psync.LimitExceededError, match="cannot start another thread"):
            p2psync.distributed.init_process_group(first, world_size=2)
        other.result()


def test_an_interrupt_at_any_moment_of_joining_leaves_no_job_behind(make_node):
    node, before = make_node(), dict(vars(dist.distributed_c10d))
    for line in itertools.count(0, 23):
        with handling(signal.SIGTERM, preempt), signal_at_line(line, signal.SIGTERM) as fired:  # noqa: SIM117
            with contextlib.suppress(Preempted):
                p2psync.distributed.init_process_group(node, world_size=1)
        if dist.is_initialized():
            dist.destroy_process_group()
        assert all(value is before[name] for name, value in vars(dist.distributed_c10d).items() if callable(value))
        assert not node._core.close_hooks
        if not fired:
            break
    assert line > 200


@pytest.mark.parametrize("arguments", [{}, {"world_size": 0}, {"world_size": 2, "rank": 1}, {"join": "nonsense!"}])
def test_arguments_that_cannot_be_are_refused(make_node, arguments):
    with pytest.raises(ValueError):
        p2psync.distributed.init_process_group(make_node(), **arguments)


def coalesced_barrier(group):
    group._start_coalescing(cpu := torch.device("cpu"))
    group.barrier()
    return group._end_coalescing(cpu)


@pytest.mark.parametrize("barrier", [lambda group: group.barrier(), coalesced_barrier], ids=["alone", "coalesced"])
def test_a_rank_that_waits_is_no_deadlock_while_the_other_can_still_call(make_world, barrier):
    world = make_world(2)
    clone, operations = world.new_group([0, 1]), world.jobs[1].operations
    elsewhere = clone[1].barrier()

    def call_late():
        wait_until(lambda: operations._blocked)
        world.stores[1].check([])  # a round trip, in which the first machine could have given up
        world.groups[1].barrier().wait()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        late = pool.submit(call_late)
        assert barrier(world.groups[0]).wait() and late.result() is None
    assert clone[0].barrier().wait() and elsewhere.wait()
