"""A job whose ranks have all finished has succeeded on every machine, however its last messages fare."""

import concurrent.futures
import threading

import pytest
import torch
import trio

from p2psync._collectives.job.messages import Bye
from p2psync._collectives.job.peer import Peer
from p2psync._net.relay import pipe
from p2psync._node import api
from tests.distributed.ranks import World, succeeded, together
from tests.support import wait_until


def jobs_of(world):
    return [rank.seat._job for rank in world.ranks]


def finish(world, rank):
    """As a launcher does once its rank has exited with 0. Returns the job's failure."""
    job = jobs_of(world)[rank]
    job.operations.leave(rank)
    wait_until(lambda: job.failure or job.operations.have_all_left)
    api.of(world.nodes[rank]).run(job.close)
    return job.failure


def kill(world, rank):
    """Returns once the others have had the time to give it up."""
    world.nodes[rank]._core._portal.close()
    peers = [job._places[rank] for job in jobs_of(world) if rank in job._places]
    wait_until(lambda: all(peer.channel.quiet > peer._stall_timeout + 0.5 for peer in peers))


@pytest.mark.parametrize("is_cut", [False, True], ids=["slow", "being dialled again"])
def test_the_first_machine_forwards_until_the_others_have_heard_from_each_other(make_node, stack, monkeypatch, is_cut):
    world = World([make_node(stall_timeout=10, **options) for options in ({}, {"listen": None}, {"listen": None})])
    stack.callback(world.close)
    first, second, _ = jobs_of(world)
    is_open, pass_on, connect = threading.Event(), pipe._pass_on, first._forwarder._connect

    def held(work):
        async def later(*arguments):
            while not is_open.is_set():
                await trio.sleep(0.01)
            return await work(*arguments)

        return later

    async def cut():
        for scope in first._forwarder.pipes:
            scope.cancel()

    monkeypatch.setattr(pipe, "_pass_on", held(pass_on))
    monkeypatch.setattr(first._forwarder, "_connect", held(connect))
    if is_cut:
        api.of(world.nodes[0]).run(cut)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        endings = [pool.submit(finish, world, rank) for rank in range(3)]
        wait_until(lambda: first.operations.have_all_left and second._places[2].channel.quiet > 1)
        is_open.set()
    assert [ending.result() for ending in endings] == [None] * 3


@pytest.mark.parametrize("dead", [0, 2], ids=["the first", "another"])
def test_a_machine_that_dies_after_its_ranks_have_finished_ends_nothing(make_world, dead):
    world = make_world(3, stall_timeout=2)
    alive = sorted({0, 1, 2} - {dead})
    pair, jobs = world.new_group(alive), jobs_of(world)
    jobs[dead].operations.leave(dead)
    wait_until(lambda: all(dead in job.operations._gone for job in jobs))
    kill(world, dead)
    succeeded(together(lambda group: group.barrier().wait(), pair))
    if dead == 0:
        with pytest.raises(RuntimeError, match="which keeps the store, has left"):
            world.stores[1].get("key")
    assert together(lambda rank: finish(world, rank), alive) == [None, None]


def test_a_machine_that_dies_with_a_finished_ranks_tensor_unsent_is_named(make_world):
    world = make_world(2, stall_timeout=2, upload_limit=1e5, compression="off")
    work = world.groups[0].broadcast(got := torch.zeros(250_000), 1)
    world.groups[1].broadcast(torch.ones(250_000), 1).wait()  # it is over for the root once the job has a copy
    first, second = jobs_of(world)
    second.operations.leave(1)
    wait_until(lambda: 1 in first.operations._gone)
    kill(world, 1)
    with pytest.raises(RuntimeError, match=r"machine 1 \(.*\) has not answered for 2 s"):
        work.wait()
    assert not got.any()


def test_a_lost_goodbye_is_no_failure(make_world, monkeypatch):
    tell = Peer.tell
    monkeypatch.setattr(Peer, "tell", lambda peer, what, *rest: isinstance(what, Bye) or tell(peer, what, *rest))
    world = make_world(3, stall_timeout=2)
    pair, jobs = world.new_group([0, 1]), jobs_of(world)
    world.ranks[2].close()
    wait_until(lambda: all(job.failure or job._places[2].channel.quiet > 2.5 for job in jobs[:2]))
    succeeded(together(lambda group: group.barrier().wait(), pair))
    assert together(lambda rank: finish(world, rank), range(2)) == [None, None]
