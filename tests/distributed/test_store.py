"""The job's TCPStore: one for all machines, on each one's loopback."""

import concurrent.futures
import os
import random
import socket

import psutil
import pytest
import torch.distributed as dist

import p2psync
import p2psync.distributed
from p2psync._collectives.job import samples
from p2psync._collectives.job.messages import Compare
from p2psync._collectives.job.store import WINDOW_BYTES, Inflow
from p2psync._errors import out_of_threads
from tests.distributed.ranks import take_seat
from tests.support import wait_until


def listening(port):
    return [
        each.laddr.ip
        for each in psutil.Process().net_connections()
        if each.status == "LISTEN" and each.laddr.port == port
    ]


def test_every_machine_has_the_one_store_on_its_loopback_alone_and_only_during_the_job(make_world):
    world = make_world(3)
    ports = [rank.seat.store_port for rank in world.ranks]
    assert [set(listening(port)) - {"::1"} for port in ports] == [{"127.0.0.1"}] * 3
    assert [dist.TCPStore("127.0.0.1", port).add("count", 1) for port in ports] == [1, 2, 3]
    world.close()
    wait_until(lambda: not any(map(listening, ports)))


def test_the_store_works_where_ipv6_is_switched_off(make_world, monkeypatch):
    def create_server(address, create=socket.create_server, **options):
        if ":" in address[0]:
            raise OSError("no such address")
        return create(address, **options)

    monkeypatch.setattr(socket, "create_server", create_server)
    assert [store.add("count", 1) for store in make_world(2).stores] == [1, 2]


def test_a_client_outlasts_broken_lanes(make_world):
    world, value = make_world(2), random.Random(0).randbytes(5 * WINDOW_BYTES)
    channel = world.jobs[1]._members.places[0].channel
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        getting = pool.submit(world.stores[1].get, "there")
        for lane in channel.traffic.open.copy():
            lane.abort()
        world.stores[0].set("there", value)
        assert getting.result() == value
    world.stores[1].set("back", value)
    world.nodes[1].close()  # `set` does not wait, so leaving must
    assert world.stores[0].get("back") == value


@pytest.mark.parametrize("rank", [0, 1])
def test_a_client_that_waits_and_a_new_one_raise_when_the_job_fails(make_world, rank):
    world = make_world(2)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        getting = pool.submit(world.stores[rank].get, "never")
        world.jobs[1 - rank].fail(p2psync.SyncError("it has failed."))
        assert isinstance(getting.exception(), RuntimeError)
    with pytest.raises(RuntimeError):
        dist.TCPStore("127.0.0.1", world.ranks[rank].seat.store_port).get("never")


def test_once_the_first_machine_has_left_old_and_new_clients_raise_at_once_and_the_log_says_why(make_world, caplog):
    world = make_world(2)
    world.nodes[0].close()
    for use in (
        lambda: world.stores[1].get("key"),
        lambda: dist.TCPStore("127.0.0.1", world.ranks[1].seat.store_port).get("key"),
    ):
        caplog.clear()
        with pytest.raises(RuntimeError):
            use()
        wait_until(lambda: "machine 0, which keeps the store, has left the job" in caplog.text)


def test_a_first_machine_that_leaves_at_once_lets_the_others_finish_joining(make_node):
    first, second = make_node(), make_node()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        leaving = pool.submit(lambda: take_seat(first, world_size=2).leave())
        assert take_seat(second, first.ticket).rank == 1 and leaving.result() is None


def test_without_a_launcher_the_variables_name_the_store_while_the_group_lasts(make_node, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "as it was")
    monkeypatch.delenv("MASTER_PORT", raising=False)
    p2psync.distributed.init_process_group(make_node(), world_size=1)
    try:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        before = store.num_keys()
        dist.distributed_c10d._get_default_store().add("key", 1)
        assert store.num_keys() == before + 1
    finally:
        dist.destroy_process_group()
    assert os.environ["MASTER_ADDR"] == "as it was" and "MASTER_PORT" not in os.environ


def test_samples_of_weights_meet_outside_the_store_which_other_users_can_read(make_world):
    world = make_world(3)
    before = world.stores[0].num_keys()
    assert [world.ranks[rank].seat.earlier_sample("step", b"%d" % rank) for rank in (1, 0, 2)] == [b"", b"1", b"1"]
    assert world.stores[0].num_keys() == before


def test_the_oldest_samples_make_room():
    kept, data = samples.FirstSamples(), bytes(samples.MAX_BYTES // 3)
    assert [bool(kept.earlier(Compare(0, name, data))) for name in "abacca"] == [0, 0, 1, 0, 1, 0]


def test_a_streams_parts_come_out_in_order_and_within_the_window():
    for seed in range(20):
        parts, inflow, out = [(0, b"ab"), (2, b"c"), (3, b"def"), (6, b"")], Inflow(), []
        random.Random(seed).shuffle(parts)
        for part in parts:
            inflow.add(*part)
            out.extend(iter(inflow.take, None))
        assert out == [b"ab", b"c", b"def", b""]
    for part in [(5, b"f"), (7, bytes(WINDOW_BYTES + 1))]:
        with pytest.raises(p2psync.ProtocolError):
            inflow.add(*part)


@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="needs a newer torch")
def test_calls_that_would_keep_the_gil_from_the_node_are_refused_and_the_others_work(make_node):
    first, before = make_node(), dict(vars(dist.Store))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(take_seat, first, world_size=2)
        p2psync.distributed.init_process_group(make_node(), join=first.ticket)
    try:
        store = dist.distributed_c10d._get_default_store()
        store.clone().queue_push("queue", "value")
        assert store.queue_pop("queue") == b"value" and dist.HashStore().list_keys() == []
        for call in (store.list_keys, lambda: store.queue_len("queue")):
            with pytest.raises(p2psync.SyncError, match="p2psync run"):
                call()
    finally:
        dist.destroy_process_group()
    assert vars(dist.Store) == before


def test_a_store_that_gets_no_thread_leaves_no_port_open(make_node, monkeypatch):
    def no_thread(_):
        raise out_of_threads()

    def ports():
        return {each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    node = make_node()
    before = ports()
    monkeypatch.setattr("p2psync._collectives.job.store.start_thread", no_thread)
    with pytest.raises(p2psync.SyncError, match="thread"):
        p2psync.distributed.init_process_group(node, world_size=1)
    wait_until(lambda: ports() <= before)
