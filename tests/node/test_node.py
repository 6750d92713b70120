"""The two kinds of node, their options and their life cycle."""

import asyncio
import gc
import json
import logging
import os
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import trio

import p2psync
from tests.support import MIB, assert_same, noise, once, wait_until


def test_the_trio_interface():
    async def main():
        async with p2psync.open_node(listen="127.0.0.1:0") as donor, p2psync.open_node(listen=None) as joiner:
            await donor.publish({"w": noise(3)}, step=12, name="run")
            got = await joiner.fetch(donor.ticket, name="run")
            await donor.unpublish("run")
            with pytest.raises(p2psync.NoStateError):
                await joiner.fetch(donor.ticket, name="run")
        return got

    got = trio.run(main)
    assert_same(got.state, {"w": noise(3)})
    assert (got.step, len(got.version)) == (12, 64)
    report, (source,) = got.report, got.report.sources
    assert (report.total_bytes, report.reused_bytes, source.path) == (3 * MIB, 0, "direct")
    assert 3 * MIB < report.wire_bytes == source.wire_bytes < 3.01 * MIB and report.seconds > 0


@pytest.mark.parametrize("error", [KeyError("mine"), ExceptionGroup("mine", [KeyError()])], ids=repr)
def test_what_the_block_raises_comes_out_unchanged(error):
    async def main():
        async with p2psync.open_node(listen="127.0.0.1:0"):
            raise error

    with pytest.raises(type(error)) as caught:
        trio.run(main)
    assert caught.value is error


def test_the_blocking_node_works_inside_asyncio_and_from_many_threads(donor, joiner):
    def exchange(seed):
        donor.publish(noise(2, seed), name=str(seed))
        return joiner.fetch(donor.ticket, name=str(seed)).state

    async def main():
        with ThreadPoolExecutor(6) as pool:
            return [exchange(0), *pool.map(exchange, range(1, 7))]

    assert_same(asyncio.run(main()), [noise(2, seed) for seed in range(7)])


def test_the_latest_publish_is_current_whatever_its_step(donor, joiner):
    for step in (1, 9, 4):
        donor.publish({"at": step}, step=step)
    assert joiner.fetch(donor.ticket).state == {"at": 4}
    assert joiner.fetch(donor.ticket, step=9).state == {"at": 9}
    with pytest.raises(p2psync.NoStateError, match="holds step 9, 4, not step 1"):
        joiner.fetch(donor.ticket, step=1)


def test_a_wrong_name_lists_the_right_ones(donor, joiner):
    donor.publish(1, name="ema")
    with pytest.raises(p2psync.NoStateError, match="the name 'default'. It has: 'ema'"):
        joiner.fetch(donor.ticket)


def test_across_donors_the_highest_step_wins_and_then_list_order(make_node, joiner):
    nodes = [make_node() for _ in range(5)]
    for node, step in zip(nodes, (3, 7, 7), strict=False):
        node.publish({"from": node.addresses[0], "w": noise(2, nodes.index(node))}, step=step)
    tickets = [node.ticket for node in nodes]
    nodes[4].close()
    assert joiner.fetch(tickets).state["from"] == nodes[1].addresses[0]
    assert_same(joiner.fetch(reversed(tickets)).state, {"from": nodes[2].addresses[0], "w": noise(2, 2)})
    assert joiner.fetch(tickets, step=3).step == 3
    with pytest.raises(p2psync.NoStateError, match=r"(?s)nothing is published.*port is closed"):
        joiner.fetch(tickets[3:])


@pytest.mark.parametrize(
    ("listen", "host"), [("127.0.0.1", "127.0.0.1"), ("[::1]", "[::1]"), ("127.0.0.1", "localhost")]
)
def test_an_address_and_a_shared_key_do_for_a_ticket(make_node, monkeypatch, listen, host):
    donor = make_node(listen=f"{listen}:0")
    donor.publish("hello")
    address = f"{host}:{donor.addresses[0].rpartition(':')[2]}"
    assert make_node(listen=None, key=donor.key).fetch(address).state == "hello"
    monkeypatch.setenv("P2PSYNC_KEY", donor.key)
    assert make_node(listen=None).fetch(address).state == "hello"


def test_an_announced_address_is_in_the_ticket(donor, make_node, make_proxy, joiner):
    proxy = make_proxy(donor)
    behind = make_node(announce=proxy.address)
    proxy.target = ("127.0.0.1", int(behind.addresses[-1].rpartition(":")[2]))
    behind.publish("hello")
    assert joiner.fetch(behind.ticket).state == "hello"
    assert proxy.connections


def test_progress_comes_in_the_callers_thread_and_ends_complete(make_node, joiner):
    donor = make_node(upload_limit=16 * MIB)
    donor.publish(noise(16))
    seen = []
    got = joiner.fetch(donor.ticket, progress=lambda progress: seen.append((progress, threading.current_thread())))
    assert {thread for _, thread in seen} == {threading.current_thread()}
    done = [progress.done_bytes for progress, _ in seen]
    assert done == sorted(done) and done[-1] == seen[-1][0].total_bytes == 16 * MIB
    moving = [progress for progress, _ in seen if progress.phase == "downloading" and progress.eta]
    assert moving[-1].rate > 0 and moving[-1].peers == (got.report.sources[0].peer,)
    assert got.report.seconds > 0.8  # upload_limit


def test_an_identity_file_keeps_the_ticket(make_node, tmp_path):
    path = tmp_path / "keys" / "node.json"
    with make_node(identity=path) as node:
        ticket = node.ticket
    assert path.stat().st_mode & 0o777 == 0o600
    assert make_node(identity=path).ticket == ticket
    assert make_node(identity=path, key="ab" * 32).key == "ab" * 32
    assert "ab" * 32 not in path.read_text()


def test_identity_files_of_format_1_open(make_node, tmp_path):
    path = tmp_path / "id"
    path.write_text(json.dumps({"p2psync-identity": 1, "node_key": "01" * 32, "swarm_key": "02" * 32, "port": 0}))
    with pytest.raises(p2psync.SyncError, match="chmod 600"):
        make_node(identity=path)
    path.chmod(0o600)
    assert make_node(identity=path).key == "02" * 32


@pytest.mark.parametrize(
    ("text", "says"), [("my notes", "not a p2psync"), ('{"p2psync-identity": 2}', "later release")]
)
def test_another_file_is_not_taken_for_an_identity_nor_overwritten(make_node, tmp_path, text, says):
    (path := tmp_path / "id").write_text(text)
    with pytest.raises(p2psync.SyncError, match=says):
        make_node(identity=path)
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"key": "hunter2"}, "64 hex digits"),
        ({"listen": "port 7000"}, "host:port"),
        ({"listen": "127.0.0.1:70000"}, "host:port"),
        ({"keep_versions": 0}, "at least 1"),
        ({"stall_timeout": float("nan")}, "finite"),
        ({"cache_limit": "plenty"}, "takes a number of bytes"),
        ({"keep_version": 2}, "There are: .*keep_versions"),
    ],
)
def test_bad_options_are_named(make_node, options, says):
    with pytest.raises((TypeError, ValueError), match=says) as caught:
        make_node(**options)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"into": torch.zeros(1), "device": "cpu"}, "not both"),
        ({"into": torch.optim.SGD([torch.zeros(1)])}, "holds none"),
        ({"device": "gpu"}, "cannot be used"),
        ({"step": 1.5}, "integer"),
        ({"include": []}, "empty"),
        ({"progress": "bar"}, "bool or a callable"),
        ({"timeout": -1}, "at least 0"),
        ({"name": ""}, "name must be"),
    ],
)
def test_bad_fetch_options_are_named(donor, joiner, options, says):
    with pytest.raises((TypeError, ValueError), match=says):
        joiner.fetch(donor.ticket, **options)


def test_a_port_in_use_is_named(donor, make_node):
    with pytest.raises(p2psync.SyncError, match="the port is in use"):
        make_node(listen=donor.addresses[0])


def test_closing_ends_a_running_fetch_and_refuses_later_calls(make_node, joiner):
    donor = make_node(upload_limit=MIB)
    donor.publish(noise(16))
    with pytest.raises(p2psync.SyncError, match="closed"):
        joiner.fetch(donor.ticket, progress=once(lambda progress: progress.done_bytes, joiner.close))
    assert not joiner._engine._resources.cache._unfinished
    for call in (lambda: joiner.fetch(donor.ticket), lambda: joiner.publish(1)):
        with pytest.raises(p2psync.SyncError, match="closed"):
            call()


def test_a_closed_node_leaves_no_descriptors_and_its_states_stay_valid():
    def exchange():
        with p2psync.Node(listen="127.0.0.1:0") as donor, p2psync.Node(listen=None) as joiner:
            donor.publish(noise(16))
            return joiner.fetch(donor.ticket).state

    exchange()
    before = psutil.Process().num_fds()
    state = exchange()
    wait_until(lambda: psutil.Process().num_fds() <= before, seconds=5)
    assert_same(state, noise(16))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_fetch_frees_its_memory_without_the_garbage_collector(donor, joiner, stack, monkeypatch, in_place):
    donor.publish(noise(40))
    stager, buffers = joiner._engine.stager, []
    allocate = stager.allocate

    def watched(size, **options):
        owner = np.frombuffer(allocate(size, **options), np.uint8)
        buffers.append(weakref.ref(owner))
        return memoryview(owner)

    monkeypatch.setattr(stager, "allocate", watched)
    gc.disable()
    stack.callback(gc.enable)
    joiner.fetch(donor.ticket, into=torch.zeros(40 * MIB, dtype=torch.uint8) if in_place else None)
    assert buffers
    wait_until(lambda: all(buffer() is None for buffer in buffers), seconds=5)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_neither_uses_the_node_nor_keeps_its_port(donor, joiner):
    donor.publish("hello")
    verdict, linger = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            donor.publish("from the child")
        except p2psync.SyncError as error:
            donor.close()
            os.write(verdict[1], str(error).encode())
            os.read(linger[0], 1)
        finally:
            os._exit(0)
    os.close(verdict[1])
    try:
        assert b"parent process" in os.read(verdict[0], 200)
        assert joiner.fetch(donor.ticket).state == "hello"
        donor.close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", int(donor.addresses[0].rpartition(":")[2])))
    finally:
        os.write(linger[1], b"x")
        os.waitpid(child, 0)


def test_secrets_stay_out_of_logs_and_reprs(donor, joiner, caplog):
    caplog.set_level(logging.DEBUG)
    donor.publish(1)
    got = joiner.fetch(donor.ticket)
    with pytest.raises(p2psync.NotAuthorizedError) as caught:
        joiner.fetch(donor.addresses[0])
    wait_until(lambda: "Refused" in caplog.text)
    shown = f"{caplog.text} {donor!r} {got!r} {caught.value}"
    assert not any(secret in shown for secret in (donor.key, joiner.key, donor.ticket[-30:]))


def test_a_script_that_never_closes_its_node_still_exits():
    script = """
import sys, p2psync
assert "torch" not in sys.modules
node = p2psync.Node(listen="127.0.0.1:0")
node.publish("hello")
print(node.fetch(node.ticket).state)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "hello\n", "")


def test_a_publish_that_fails_never_brings_an_older_version_back(donor, joiner, monkeypatch):
    donor.publish(1, step=1)
    donor._engine.catalog.snapshots("default")[0].lease(b"a slow receiver")
    donor.publish(2, step=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(donor._engine.stager, "gather", mock.Mock(side_effect=KeyboardInterrupt))
        donor.publish(torch.ones(1), step=3)
    with pytest.raises(p2psync.NoStateError, match="its last publish failed"):
        joiner.fetch(donor.ticket)
    assert joiner.fetch(donor.ticket, step=1).state == 1
    donor.publish(4, step=4)
    assert joiner.fetch(donor.ticket).state == 4


def test_an_identity_takes_the_first_port_that_it_gets_and_warns_when_that_is_lost(make_node, tmp_path, caplog):
    make_node(identity=(path := tmp_path / "keys"), listen=None).close()
    with make_node(identity=path) as node:
        ticket = node.ticket
    assert make_node(identity=path).ticket == ticket and not caplog.text
    assert make_node(identity=path).ticket != ticket and "earlier tickets will not reach" in caplog.text
    assert os.listdir(tmp_path) == ["keys"] and path.stat().st_mode & 0o777 == 0o600


def test_ctrl_c_while_a_node_starts_leaves_nothing_running(monkeypatch):
    async def slow_to_be_ready(_):
        await trio.sleep(0.5)

    before = set(threading.enumerate())
    monkeypatch.setattr("p2psync._net.network.Network.ready", slow_to_be_ready)
    monkeypatch.setattr("p2psync._signals.Flag.wait", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        p2psync.Node(listen="127.0.0.1:0")
    (thread,) = (new for new in set(threading.enumerate()) - before if new.name == "p2psync node")
    wait_until(lambda: not thread.is_alive())


def test_a_crash_in_the_background_comes_out_as_itself(monkeypatch):
    async def main():
        async with p2psync.open_node(listen=None):
            await trio.sleep_forever()

    monkeypatch.setattr("p2psync._node.engine._HOUSEKEEPING_S", 0)
    monkeypatch.setattr("p2psync._node.engine.Engine._free_unused", mock.Mock(side_effect=RuntimeError("no thread")))
    with pytest.raises(RuntimeError, match="no thread"):
        trio.run(main)


@pytest.mark.parametrize("queued", [False, True])
def test_ctrl_c_as_a_call_begins_leaves_nothing_to_wait_for(joiner, monkeypatch, queued):
    portal, began, ended = joiner._portal, [], []

    async def work(_):
        began.append(True)
        try:
            await trio.sleep_forever()
        finally:
            ended.append(True)

    def interrupted(function):
        monkeypatch.undo()
        if queued:
            portal.soon(function)
            wait_until(lambda: began)
        raise KeyboardInterrupt

    monkeypatch.setattr(portal, "soon", interrupted)
    with pytest.raises(KeyboardInterrupt):
        portal.call(work)
    assert ended == began == [True] * queued
