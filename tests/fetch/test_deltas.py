"""Compression, deltas, following and catching up."""

import copy
import logging
import threading

import pytest
import torch
import trio
from torch import nn

import p2psync
from p2psync._channel.outbox import Outbox
from tests.support import MIB, assert_same, noise, once, wait_until


def weights(mebibytes, seed=0):
    return (torch.randn(mebibytes * MIB // 2, generator=torch.Generator().manual_seed(seed)) / 50).bfloat16()


def nudge(tensor, offset=0):
    """Change one element in a hundred by one unit in the last place."""
    tensor.view(torch.int16)[offset::100] += 1
    return tensor


@pytest.mark.parametrize(
    ("at_donor", "at_joiner", "shrinks"),
    [("auto", "on", True), ("on", "auto", True), ("off", "on", False), ("on", "off", False)],
)
def test_compression_is_lossless_and_either_side_can_refuse_it(make_node, at_donor, at_joiner, shrinks):
    donor = make_node(compression=at_donor)
    donor.publish(state := {"w": weights(8), "random": noise(1), "small": torch.arange(9)})
    got = make_node(listen=None, compression=at_joiner).fetch(donor.ticket)
    assert_same(got.state, state)
    assert got.report.wire_bytes < 7 * MIB if shrinks else got.report.wire_bytes > 9 * MIB


def test_auto_compresses_on_a_slow_link(make_node, joiner):
    donor = make_node(upload_limit=3 * MIB)
    donor.publish(weights(8))
    assert joiner.fetch(donor.ticket).report.wire_bytes < 7 * MIB


def test_an_encoded_chunk_that_is_not_the_manifests_is_refused(donor, joiner):
    donor.publish(weights(1))
    joiner.fetch(donor.ticket)
    with donor._engine.catalog.snapshots("default")[0].reading(range(1 << 40)) as data:
        data[5] ^= 1
    with pytest.raises(p2psync.ProtocolError, match="does not match the manifest"):
        joiner.fetch(donor.ticket)


@pytest.mark.parametrize("layout", ["the same", "with more before"])
def test_a_kept_version_that_the_target_holds_is_a_base_without_an_earlier_fetch(make_node, joiner, layout):
    donor, state = make_node(compression="auto" if layout == "the same" else "on"), {"w": weights(8)}
    donor.publish(state, step=0)
    into = copy.deepcopy(state)
    if layout != "the same":
        state, into["zeros"] = {"zeros": torch.zeros(MIB), **state}, torch.zeros(MIB)
    nudge(state["w"])
    donor.publish(state, step=1)
    assert joiner.fetch(donor.ticket, into=into).report.wire_bytes < MIB // 4
    assert_same(into["w"], state["w"])


def test_a_target_that_holds_no_kept_version_costs_only_bytes(make_node, joiner):
    donor, into = make_node(compression="on"), weights(4, seed=2)
    donor.publish(weights(4), step=0)
    donor.publish(state := weights(4, seed=1), step=1)
    joiner.fetch(donor.ticket, into=into)
    assert_same(into, state)


@pytest.mark.parametrize("held_in", ["target", "disk cache", "failed fetch"])
def test_an_earlier_version_turns_the_next_into_deltas(donor, make_node, tmp_path, held_in):
    joiner = make_node(listen=None, cache_dir=tmp_path if held_in == "disk cache" else None)
    state = weights(8)
    into = torch.empty_like(state) if held_in == "target" else None
    donor.publish(state, step=1)
    if held_in == "failed fetch":
        with pytest.raises(ZeroDivisionError):
            joiner.fetch(donor.ticket, progress=once(lambda progress: progress.phase == "applying", lambda: 1 / 0))
    else:
        joiner.fetch(donor.ticket, into=into)
    donor.publish(nudge(state), step=2)
    got = joiner.fetch(donor.ticket, into=into)
    assert_same(got.state, state)
    assert got.report.wire_bytes < 0.02 * 8 * MIB


def test_a_base_that_the_donor_has_dropped_costs_only_whole_chunks(make_node, joiner):
    donor = make_node(keep_versions=1)
    donor.publish(state := weights(4))
    joiner.fetch(donor.ticket, into=(target := torch.empty_like(state)))
    donor.publish(nudge(state))
    assert joiner.fetch(donor.ticket, into=target).report.wire_bytes > 2 * MIB
    assert_same(target, state)


def test_a_base_that_changes_under_way_falls_back_to_whole_chunks(donor, joiner, monkeypatch):
    donor.publish(state := weights(4))
    joiner.fetch(donor.ticket, into=(target := torch.empty_like(state)))
    donor.publish(nudge(state))
    missing = p2psync._store.assembly.Assembly.missing

    def spoil_target(assembly):  # after the target was hashed, before any chunk is asked for
        target.zero_()
        return missing(assembly)

    monkeypatch.setattr(p2psync._store.assembly.Assembly, "missing", spoil_target)
    assert joiner.fetch(donor.ticket, into=target).report.wire_bytes > 2 * MIB
    assert_same(target, state)


@pytest.mark.parametrize("in_place", [True, False])
def test_follow_gives_each_newest_version_whole_by_deltas(donor, joiner, in_place):
    state = {"w": weights(4)}
    into = {"w": torch.empty_like(state["w"])} if in_place else None
    donor.publish(state, step=0)
    versions = joiner.follow(donor.ticket, into=into)
    first = next(versions)
    assert_same(first.state, state)
    for steps in ([1], [2, 3, 4], [2]):  # in time; lagging; a rollback
        before = copy.deepcopy(first.state)
        for step in steps:
            donor.publish({"w": nudge(state["w"], step)}, step=step)
        assert_same(first.state, before)
        got = next(versions)
        assert got.step == steps[-1]
        assert_same(into or got.state, state)
        assert got.report.wire_bytes < 0.05 * 4 * MIB


def test_follow_waits_for_news_and_ignores_a_repeat(donor, make_node):
    versions = make_node(listen=None, stall_timeout=1).follow(donor.ticket)
    threading.Timer(0.3, donor.publish, ["first"]).start()
    assert next(versions).state == "first"
    donor.publish("first")
    threading.Timer(2, donor.publish, ["second, at the same step"]).start()
    assert next(versions).state == "second, at the same step"
    donor.close()
    with pytest.raises(p2psync.StalledError):
        next(versions)


def test_follow_moves_between_donors_but_never_back(make_node, joiner):
    one, other = make_node(), make_node()
    one.publish("one", step=5)
    other.publish("other", step=4)
    versions = joiner.follow([other.ticket, one.ticket], timeout=4)
    assert next(versions).state == "one"
    other.publish("other", step=6)
    assert next(versions).state == "other"
    other.unpublish()
    with pytest.raises(p2psync.StalledError, match="waiting for a newer version"):
        next(versions)


def test_follow_under_trio_survives_a_cancelled_step(donor):
    async def main():
        async with p2psync.open_node(listen=None) as node, node.follow(donor.ticket) as versions:
            seen = [(await anext(versions)).step]
            with trio.move_on_after(0.3):
                await anext(versions)
            donor.publish(2, step=2)
            async for got in versions:
                return [*seen, got.step]

    donor.publish(1, step=1)
    assert trio.run(main) == [1, 2]


class Run:
    """A real training run, of which every state is remembered."""

    def __init__(self, node):
        torch.manual_seed(0)
        self.node, self.model = node, nn.Linear(1024, 1024)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-6)
        self.states = []
        self.step()

    def step(self):
        self.model(torch.randn(8, 1024)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.param_groups[0]["lr"] *= 0.99
        self.states.append(copy.deepcopy({"model": self.model.state_dict(), "adam": self.optimizer.state_dict()}))
        self.node.publish(self.states[-1], step=len(self.states) - 1)


@pytest.fixture
def run(make_node, monkeypatch):
    monkeypatch.setattr(Outbox, "late", lambda *_: None)  # sending a piece twice would blur the byte counts
    return Run(make_node(upload_limit=6 * MIB, compression="on"))


def test_without_catch_up_the_version_in_flight_is_the_result(run, joiner):
    assert joiner.fetch(run.node.ticket, progress=once(lambda p: p.done_bytes, run.step)).step == 0


def test_catching_up_ends_on_exactly_the_newest_version(run, joiner):
    got = joiner.fetch(run.node.ticket, catch_up=True, progress=once(lambda p: p.done_bytes, run.step))
    assert (got.step, got.report.step, got.report.statistics_step) == (1, 1, 1)
    assert_same(got.state, run.states[1])
    assert got.report.wire_bytes < 1.6 * got.report.total_bytes


def test_catching_up_on_parameters_keeps_the_first_statistics_and_says_so(run, joiner):
    got = joiner.fetch(run.node.ticket, catch_up="parameters", progress=once(lambda p: p.done_bytes, run.step))
    assert (got.step, got.report.step, got.report.statistics_step) == (1, 1, 0)
    old, new = run.states
    assert_same(got.state, {**new, "adam": {**new["adam"], "state": old["adam"]["state"]}})
    assert got.report.wire_bytes < 1.1 * got.report.total_bytes
    assert got.version not in {joiner.fetch(run.node.ticket, step=step, include="*.bias").version for step in (0, 1)}


def test_a_donor_lost_while_catching_up_leaves_the_last_whole_version(run, make_node, caplog):
    actions = [once(lambda p: p.done_bytes, run.step), once(lambda p: p.phase == "catching up", run.node.close)]
    joiner = make_node(listen=None, stall_timeout=1)
    got = joiner.fetch(run.node.ticket, catch_up=True, progress=lambda p: [action(p) for action in actions])
    assert_same(got.state, run.states[0])
    assert "cannot catch up, and stays at step 0" in caplog.text


def test_a_run_that_cannot_be_caught_is_reported_with_the_bandwidth_needed(make_node, joiner, caplog):
    donor, stop = make_node(upload_limit=3 * MIB, keep_versions=3), threading.Event()

    def train():
        step = 0
        while not stop.wait(0.2):
            donor.publish(noise(4, step := step + 1), step=step)

    threading.Thread(target=train).start()
    try:
        wait_until(donor._engine.catalog.names)
        with caplog.at_level(logging.WARNING):
            got = joiner.fetch(donor.ticket, catch_up=True)
    finally:
        stop.set()
    assert_same(got.state, noise(4, got.step))
    assert "Keeping up takes over" in caplog.text
