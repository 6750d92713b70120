"""A job's last messages get through, and a machine that nobody needs any more cannot make it fail."""

import concurrent.futures
import contextlib
import threading
from unittest import mock

import pytest
import torch
import trio

import p2psync
from p2psync._collectives.exchange import Exchange
from p2psync._collectives.job.messages import Bye, Left, encode
from p2psync._net.relay import pipe
from p2psync._node import api
from tests.distributed.ranks import World, succeeded, together
from tests.support import wait_until


def finish(world, rank):
    """As a launcher does once its rank has exited with 0. Returns the job's failure."""
    job = world.jobs[rank]
    job.operations.leave(rank)
    wait_until(lambda: job.failure or job.operations.have_all_left)
    api.of(world.nodes[rank]).run(world.memberships[rank].close)
    return job.failure


def finish_and_die(world, rank):
    """With no goodbye. Returns once the others have had the time to give it up."""
    jobs = world.jobs
    jobs[rank].operations.leave(rank)
    wait_until(lambda: all(rank in job.operations._gone for job in jobs))
    world.nodes[rank]._core._portal.close()
    peers = [job._members.places[rank] for job in jobs if rank in job._members.places]
    wait_until(lambda: all(peer.channel.quiet > peer._stall_timeout + 0.5 for peer in peers))


def tunnelled(make_node, stack, stall_timeout):
    world = World([make_node(stall_timeout=stall_timeout, listen=listen) for listen in ("127.0.0.1:0", None, None)])
    stack.callback(world.close)
    return world


def hold_tunnels(world, monkeypatch):
    """None opens, and none carries anything, until the event that is returned has been set."""
    is_open, forwarder = threading.Event(), world.memberships[0].group._forwarder

    def held(work):
        async def later(*arguments):
            while not is_open.is_set():
                await trio.sleep(0.01)
            return await work(*arguments)

        return later

    monkeypatch.setattr(pipe, "_pass_on", held(pipe._pass_on))
    monkeypatch.setattr(forwarder, "open", held(forwarder.open))
    return is_open


@pytest.mark.parametrize("is_cut", [False, True], ids=["slow", "being dialled again"])
def test_the_first_machine_forwards_until_the_others_have_heard_from_each_other(make_node, stack, monkeypatch, is_cut):
    world = tunnelled(make_node, stack, 10)
    first, second, _ = world.jobs
    is_open = hold_tunnels(world, monkeypatch)

    async def cut():
        for scope in world.memberships[0].group._forwarder.pipes:
            scope.cancel()

    if is_cut:
        api.of(world.nodes[0]).run(cut)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        endings = [pool.submit(finish, world, rank) for rank in range(3)]
        wait_until(lambda: first.operations.have_all_left and second._members.places[2].channel.quiet > 1)
        is_open.set()
    assert [ending.result() for ending in endings] == [None] * 3


def test_a_silent_machine_is_told_no_goodbye_which_could_overtake_what_it_lacks(make_node, stack, monkeypatch):
    world = tunnelled(make_node, stack, 3)
    _, second, third = world.jobs
    third.operations.leave(2)
    wait_until(lambda: second.operations.has_finished(2))
    hold_tunnels(world, monkeypatch)
    monkeypatch.setattr(third, "fail", lambda *_: None)  # as if it were suspended
    channel = second._members.places[2].channel
    with mock.patch.object(channel, "send", wraps=channel.send) as send:
        api.of(world.nodes[1]).run(second.close)
    sent = [call.args[1:] for call in send.call_args_list]
    assert second.failure is None and (encode(Left(1, 0)),) in sent and (encode(Bye()),) not in sent


@pytest.mark.parametrize("dead", [2, 0])
def test_a_machine_that_dies_after_its_ranks_have_finished_ends_only_what_needs_it(make_world, dead):
    world, others = make_world(3, stall_timeout=2), sorted({0, 1, 2} - {dead})
    pair = world.new_group(others)
    finish_and_die(world, dead)
    succeeded(together(lambda group: group.barrier().wait(), pair))
    with pytest.raises(RuntimeError, match=f"rank {dead} finished without making the call"):
        world.groups[1].barrier().wait()
    with pytest.raises(RuntimeError) if dead == 0 else contextlib.nullcontext():
        world.stores[1].add("key", 1)
    assert together(lambda rank: finish(world, rank), others) == [None, None]


def test_machines_that_met_through_a_finished_first_one_can_end_their_work_without_it(make_node, stack):
    world = tunnelled(make_node, stack, 2)
    pair = world.new_group([1, 2])
    finish_and_die(world, 0)
    with pytest.raises(RuntimeError, match=r"machine 2 \(.*\) has not answered for 2 s"):
        pair[0].barrier().wait()
    assert [job.failure for job in world.jobs[1:]] == [None, None]
    assert "cannot learn how the job ended" in str(finish(world, 1))


def test_a_finished_machine_that_loses_touch_with_one_does_not_stop_the_others(make_world):
    world = make_world(3, stall_timeout=2)
    first, _, third = world.jobs
    third.operations.leave(2)
    third._note_error(third._members.places[1], p2psync.StalledError("the peer is silent."))
    assert "cannot learn how the job ended" in str(finish(world, 2))
    succeeded(together(lambda group: group.barrier().wait(), world.new_group([0, 1])))
    wait_until(lambda: first.operations.has_finished(2))
    assert together(lambda rank: finish(world, rank), range(2)) == [None, None]


def test_the_first_machine_is_not_missed_once_every_rank_has_finished(make_world):
    world = make_world(2, stall_timeout=2)
    world.jobs[1].operations.leave(1)
    finish_and_die(world, 0)
    assert finish(world, 1) is None


def test_a_machine_that_dies_with_a_finished_ranks_tensor_unsent_is_named(make_world, monkeypatch):
    world = make_world(2, stall_timeout=2)
    monkeypatch.setattr(Exchange, "_transmit", lambda *_: None)
    work = world.groups[0].broadcast(torch.zeros(3), 1)
    world.groups[1].broadcast(torch.ones(3), 1).wait()  # it is over for the root once the job has a copy
    finish_and_die(world, 1)
    with pytest.raises(RuntimeError, match=r"machine 1 \(.*\) has not answered for 2 s"):
        work.wait()
