"""Downloading in the background, and applying when the caller likes."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
import trio

import p2psync
from p2psync._delivery.patching import PatchAssembly
from tests.fetch.support import SIZE, blank, clone, nudge, weights
from tests.support import assert_same, wait_until


def ready(updates, step):
    wait_until(lambda: getattr(updates._background._ready, "step", None) == step)


@pytest.fixture
def following(donor, joiner):
    """The donor's state, a target that has it, and the subscription."""
    state, into = weights(), blank()
    donor.publish(state)
    with joiner.subscribe(donor.ticket, into=into) as updates:
        assert updates.wait(60)
        assert_same(into, blank())
        assert updates.apply().step == 0
        yield state, into, updates


def test_apply_writes_the_newest_version_without_the_network(donor, following):
    state, into, updates = following
    assert updates.apply() is None and not updates.wait(0.01)
    before, first = clone(into), clone(nudge(state, 1))
    donor.publish(first, step=1)
    ready(updates, 1)
    donor.publish(nudge(nudge(state, 1), 2), step=2)  # which also takes the first changes back
    ready(updates, 2)
    assert_same(into, before)
    donor.close()
    got = updates.apply()
    assert got.step == 2 and got.report.wire_bytes < SIZE / 20 and got.state["a"] is into["a"]
    assert_same(into, state)


def test_a_version_may_be_applied_while_the_next_is_half_downloaded(donor, following):
    state, into, updates = following
    donor.publish(first := clone(nudge(state, 1)), step=1)
    ready(updates, 1)
    halfway, applied, keep = threading.Event(), threading.Event(), PatchAssembly._keep

    def pause_after(assembly, *arguments, **options):
        keep(assembly, *arguments, **options)
        halfway.set()
        assert applied.wait(60)

    with mock.patch.object(PatchAssembly, "_keep", pause_after):
        donor.publish(nudge(nudge(state, 1), 2), step=2)
        assert halfway.wait(60) and updates.apply().step == 1
        assert_same(into, first)
        applied.set()
        assert updates.wait(60) and updates.apply().step == 2
    assert_same(into, state)


@pytest.mark.parametrize("how", ["through data", "replaced"])
def test_a_target_that_was_altered_is_refused_untouched_and_then_mended(donor, following, how):
    state, into, updates = following
    state["a"][0] += 1
    donor.publish(state, step=1)
    assert updates.wait(60)
    if how == "replaced":
        into["b"] = blank()["b"]
    else:
        into["b"].data[-1] += 1
    before = clone(into)
    with pytest.raises(p2psync.StateMismatchError, match="the target was changed.*nothing was written"):
        updates.apply()
    assert_same(into, before)
    assert updates.wait(60)
    into["a"].data[9] += 1
    assert updates.apply().step == 1
    assert_same(into, state)


def test_a_module_that_is_applied_to_counts_as_changed_for_autograd(donor, joiner):
    ours, theirs = torch.nn.Linear(600, 600), torch.nn.Linear(600, 600)
    donor.publish(theirs.state_dict())
    with joiner.subscribe(donor.ticket, into=ours) as updates:
        assert updates.wait(60) and updates.apply()
        loss = ours(torch.ones(600, requires_grad=True)).sum()
        theirs.weight.data[3, 3] = 7
        donor.publish(theirs.state_dict(), step=1)
        assert updates.wait(60) and updates.apply()
    assert ours.weight[3, 3] == 7
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_failure_is_raised_once_and_the_download_is_tried_again(make_node, tmp_path):
    donor = make_node(identity=tmp_path / "keys")
    joiner = make_node(listen=None, stall_timeout=1)
    with joiner.subscribe(donor.ticket, wait=True) as updates:
        donor.publish("before", step=1)
        assert updates.wait(60) and updates.apply().state == "before"
        donor.close()
        with pytest.raises((p2psync.StalledError, p2psync.UnreachableError)):
            updates.wait(60)
        make_node(identity=tmp_path / "keys").publish("after", step=2)
        with contextlib.suppress(p2psync.SyncError):  # one more attempt may have failed meanwhile
            updates.wait(60)
        assert updates.wait(60) and updates.apply().state == "after"
    for call in (updates.wait, updates.apply):
        with pytest.raises(p2psync.SyncError, match="subscription is closed"):
            call()


def test_closing_the_node_ends_a_subscription(joiner, following):
    *_, updates = following
    joiner.close()
    for call in (updates.wait, updates.apply):
        with pytest.raises(p2psync.SyncError, match="closed"):
            call()


def test_the_trio_node_has_every_twin(donor):
    state, into = weights(), blank()

    async def main():
        async with p2psync.open_node(listen="127.0.0.1:0") as node:
            async with node.subscribe(donor.ticket, into=into, wait=True) as updates:
                assert not await updates.wait(0.01) and await updates.apply() is None
                for step in range(2):
                    donor.publish(nudge(state, step), step=step)
                    assert await updates.wait() and (await updates.apply()).step == step
                    assert await node.compare(donor.ticket, into) == []
            await node.publish("back", step=4)
            await trio.to_thread.run_sync(donor.fetch, node.ticket)
            await node.drain()
            assert [one.step for one in node.receivers()] == [4]

    trio.run(main)
    assert_same(into, state)
