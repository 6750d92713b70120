"""No peer can hold a fetch up while a good one is there, and none is blamed for what this machine lacks."""

import errno
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import trio

import p2psync
from p2psync._channel import worker
from p2psync._errors import out_of_threads
from p2psync._fetch import peers, receiving
from p2psync._net.dial import direct
from p2psync._node import api
from p2psync._serve import admission
from p2psync._serve.offering import Offering
from p2psync._store.disk_cache import DiskStore
from p2psync._store.served import Seed
from p2psync._threads import in_thread
from p2psync._wire.messages import Working
from tests.support import MIB, assert_same, noise, once


def many_tensors():
    return {f"layer.{number}.weight": torch.full((64,), number) for number in range(1000)}


def test_a_donor_that_drips_its_manifest_is_overtaken(make_node):
    dripping, good = make_node(upload_limit=200), make_node()
    for node in (dripping, good):
        node.publish(many_tensors(), step=1)
    got = make_node(listen=None, stall_timeout=2).fetch([dripping.ticket, good.ticket], timeout=60)
    assert_same(got.state, many_tensors())


def keep_working(monkeypatch, node, counts):
    """Have the node say that it is hashing for as long as `counts` lasts, before each manifest."""
    answer = Offering.answer

    async def slowly(offering, session, number, request, *rest):
        if offering._catalog is node._engine.catalog and not request.peek:
            for count in counts():
                session.reply(number, Working("hashing its state", count))
                await trio.sleep(0.05)
        return await answer(offering, session, number, request, *rest)

    monkeypatch.setattr(Offering, "answer", slowly)


@pytest.mark.parametrize("counts", [lambda: itertools.cycle([0, 1]), itertools.count], ids=["alternates", "counts up"])
def test_a_donor_that_works_for_ever_is_overtaken(make_node, monkeypatch, counts):
    working, good = make_node(), make_node()
    working.publish("never", step=1)
    good.publish("good", step=1)
    keep_working(monkeypatch, working, counts)
    assert make_node(listen=None, stall_timeout=1).fetch([working.ticket, good.ticket], timeout=15).state == "good"


def test_a_slow_donor_is_not_dropped_for_one_that_turns_out_worse(make_node, monkeypatch):
    slow, endless = make_node(), make_node()
    slow.publish("slow", step=1)
    endless.publish("never", step=1)
    keep_working(monkeypatch, slow, lambda: range(50))
    keep_working(monkeypatch, endless, itertools.count)
    assert make_node(listen=None, stall_timeout=1).fetch([slow.ticket, endless.ticket], timeout=60).state == "slow"


def test_a_neighbour_that_retracts_its_chunks_once_the_donor_has_left_ends_the_fetch(make_node, monkeypatch):
    donor, neighbour = make_node(upload_limit=MIB), make_node(stall_timeout=120)
    donor.publish(noise(40))
    claim, trading, over = [b"\xff"], threading.Event(), threading.Event()
    bitmap = Seed.bitmap
    monkeypatch.setattr(Seed, "bitmap", lambda seed, **_: claim[0] * len(bitmap(seed)))
    # The joiner takes the neighbour's word and has yet to ask it for anything, when the donor is given up.
    order, give_up = receiving.ChunkTransfer._order, peers.HealthTable.give_up

    def hold_back(transfer):
        if transfer.peer.standing.named:
            order(transfer)
        else:
            trading.set()

    def retract_after(table, row, failure):
        give_up(table, row, failure)
        claim[0] = b"\0"

    monkeypatch.setattr(receiving.ChunkTransfer, "_order", hold_back)
    monkeypatch.setattr(peers.HealthTable, "give_up", retract_after)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(neighbour.fetch, donor.ticket, progress=once(lambda _: over.is_set(), lambda: 1 / 0))
        try:
            with pytest.raises(p2psync.StalledError, match="stopped answering"):
                leave = once(lambda _: trading.is_set(), donor.close)
                make_node(listen=None, stall_timeout=2).fetch(donor.ticket, progress=leave, timeout=60)
        finally:
            over.set()
    assert leave.fired


def test_a_frozen_donor_is_waited_for_once_and_not_for_every_version(make_node, make_proxy, monkeypatch):
    live, other = make_node(), make_node()
    live.publish(0, step=10)
    other.publish("behind", step=1)
    proxy = make_proxy(other)
    versions = make_node(listen=None, stall_timeout=600).follow([live.ticket, proxy.ticket], timeout=60)
    assert next(versions).step == 10
    proxy.freeze_at = 0
    for step in range(11, 15):
        live.publish(step, step=step)
        assert next(versions).step == step
        monkeypatch.setattr(peers, "_STRAGGLER_S", 600)  # so that waiting again would show
    proxy.thaw()
    other.publish("ahead", step=20)
    assert next(versions).state == "ahead"


def test_lanes_that_are_turned_away_back_off(make_node, make_proxy, joiner, monkeypatch):
    monkeypatch.setattr(admission, "MAX_LANES", 1)
    donor = make_node(upload_limit=2 * MIB)
    donor.publish(state := noise(12))
    got = joiner.fetch((proxy := make_proxy(donor)).ticket)
    assert_same(got.state, state)
    assert proxy.connections <= 9 + got.report.seconds / 6  # the first few, and one for each doubling of the pause


async def token():
    """Tells one node's tasks from another's."""
    return trio.lowlevel.current_trio_token()


@pytest.mark.parametrize("lacking", ["threads", "descriptors"])
def test_a_lane_that_this_machine_cannot_afford_means_fewer_lanes(make_node, joiner, monkeypatch, lacking):
    donor = make_node(upload_limit=16 * MIB)
    donor.publish(state := noise(12))
    owner, name, each, error = {
        "threads": (worker, "in_thread", 2, out_of_threads),
        "descriptors": (direct, "connect", 1, lambda: OSError(errno.EMFILE, os.strerror(errno.EMFILE))),
    }[lacking]
    real, calls = getattr(owner, name), itertools.count()
    ours = api.of(joiner).run(token)

    async def only_the_first(*args, **options):
        if await token() is ours and next(calls) >= each:
            raise error()
        return await real(*args, **options)

    monkeypatch.setattr(owner, name, only_the_first)
    got = joiner.fetch(donor.ticket)
    assert_same(got.state, state)
    assert next(calls) > each and got.report.sources[0].error is None


def test_a_fetch_without_any_thread_for_its_lanes_says_so(donor, make_node, monkeypatch):
    async def no_thread(*args, **options):
        if await token() is ours:
            raise out_of_threads()
        return await in_thread(*args, **options)

    donor.publish(noise(1))
    ours = api.of(joiner := make_node(listen=None, stall_timeout=1)).run(token)
    monkeypatch.setattr(worker, "in_thread", no_thread)
    with pytest.raises(p2psync.LimitExceededError, match="^this process cannot start another thread"):
        joiner.fetch(donor.ticket)


@pytest.mark.parametrize(("code", "words"), [(errno.ENOSPC, "disk is full"), (errno.EIO, "Input/output error")])
def test_a_disk_that_fails_midway_ends_the_fetch_and_no_peer_is_blamed(make_node, tmp_path, monkeypatch, code, words):
    donors = [make_node(), make_node()]
    for node in donors:
        node.publish(noise(8))

    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(DiskStore, "keep", fail)
    with pytest.raises(p2psync.SyncError, match=words) as caught:
        make_node(listen=None, cache_dir=tmp_path).fetch([node.ticket for node in donors], timeout=60)
    assert "peer" not in str(caught.value)
