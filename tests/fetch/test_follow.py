"""Following a donor."""

import gc
import weakref

import numpy as np
import pytest
import torch

import p2psync
from tests.fetch.support import SIZE, blank, nudge, weights
from tests.support import assert_same, noise


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_follow_frees_old_versions_without_the_garbage_collector(donor, joiner, no_collector):
    state, seen = {"w": noise(20)}, []
    donor.publish(state)
    for got in joiner.follow(donor.ticket):
        seen.append(weakref.ref(got.state["w"]))
        assert sum(tensor() is not None for tensor in seen) <= 3
        if len(seen) == 8:
            break
        state["w"] += 1
        donor.publish(state, step=len(seen))
    assert len(joiner._engine.stager._pool._idle) <= 3


def test_follow_into_keeps_a_sparse_update_as_patches(donor, joiner):
    state, into = weights(), blank()
    donor.publish(state)
    with joiner.subscribe(donor.ticket, into=into) as updates:
        assert updates.wait(60) and updates.apply().step == 0
        donor.publish(nudge(state, 1), step=1)
        assert updates.wait(60)
        assembly = updates._background._ready._whole.complete
        patches = sum(patch.places.nbytes + patch.values.nbytes for patch, _ in assembly._patches.values())
        assert not any(assembly.store.held) and 0 < patches < SIZE / 16
        assert updates.apply().report.wire_bytes < SIZE / 20
    assert_same(into, state)


def test_one_changed_element_costs_a_manifests_difference_and_no_hash_of_the_rest(donor, joiner, monkeypatch):
    state = {f"layer {i} has a long name": noise(1 / 4, i) for i in range(100)}
    into, hashed = {name: torch.zeros_like(tensor) for name, tensor in state.items()}, []
    donor.publish(state)
    versions = joiner.follow(donor.ticket, into=into)
    next(versions)
    monkeypatch.setattr("p2psync._delivery.patching.digest", hashed.append)
    state["layer 7 has a long name"][5] += 1
    donor.publish(state, step=1)
    assert next(versions).report.wire_bytes < 1500 < len(donor._engine.catalog.snapshots("default")[-1].manifest) / 3
    assert not hashed
    assert_same(into, state)


def odd_state(seed):
    """Tied, strided, tiny and odd-sized tensors, and values that are no tensors."""
    generator = torch.Generator().manual_seed(seed)
    shared = torch.randn(70_000, generator=generator)
    state = {
        str(dtype): torch.randint(0, 2, (size,), generator=generator).to(dtype)
        for dtype, size in ((torch.bool, 300_001), (torch.complex128, 999), (torch.int64, 5), (torch.float16, 700_001))
    }
    state["also half"] = torch.randn(33, generator=generator).half()
    state["strided"] = torch.randn(300, 400, generator=generator).t()
    return state | {"tied": shared, "twin": shared, "empty": torch.zeros(0), "array": np.full(9, seed), "note": seed}


@pytest.mark.parametrize("untied", [False, True])
def test_every_kind_of_target_follows_exactly(donor, joiner, untied):
    state, into, rng = odd_state(1), odd_state(2), np.random.default_rng(0)
    into["twin"] = into["twin"].clone() if untied else into["twin"]
    donor.publish(state)
    versions = joiner.follow(donor.ticket, into=into)
    for step in range(1, 6):
        assert_same(next(versions).state, state)
        assert_same(into | {"note": state["note"]}, state)
        for tensor in state.values():
            if isinstance(tensor, torch.Tensor) and len(tensor) and rng.random() < 0.7:
                rows = rng.integers(0, len(tensor), len(tensor) if step == 3 else 3)
                tensor[rows] = (tensor[rows] == 0).to(tensor.dtype)
        state["array"][step], state["note"] = step, step
        donor.publish(state, step=step)


@pytest.mark.parametrize("when", ["between versions", "during the download"])
def test_follow_mends_a_target_that_was_altered(donor, joiner, when):
    state, into, armed = weights(), blank(), []
    donor.publish(state)

    def alter(progress=None):
        if progress is None or (armed and progress.phase == "applying" and armed.pop()):
            into["a"].data[77] += 1
            into["b"].data[[0, 4]] = into["b"].data[[4, 0]]

    versions = joiner.follow(donor.ticket, into=into, progress=alter)
    next(versions)
    state["a"][5] += 1
    donor.publish(state, step=1)
    alter() if when == "between versions" else armed.append(True)
    assert next(versions).step == 1 and not armed
    assert_same(into, state)


def test_follow_without_rollback_passes_over_a_restarted_trainers_first_steps(donor, joiner):
    donor.publish("trained", step=50)
    with joiner.subscribe(donor.ticket, rollback=False) as updates:
        assert updates.wait(60) and updates.apply().state == "trained"
        donor.publish("fresh", step=0)
        donor.drain(60)
        assert not updates.wait(0) and [one.step for one in donor.receivers()] == [50]
        donor.publish("restored", step=50)
        assert updates.wait(60) and updates.apply().state == "restored"
    versions = joiner.follow(donor.ticket, rollback=False, timeout=3)
    next(versions)
    donor.publish("fresh", step=0)
    with pytest.raises(p2psync.StalledError, match="waiting for a newer version"):
        next(versions)


def when_waiting(*actions):
    """A progress callback that takes the next action each time that it sees the fetch wait."""
    left = list(actions)
    return lambda progress: left and progress.phase.startswith("waiting") and left.pop(0)()


def test_wait_outlasts_the_stall_timeout_of_a_peer_that_has_nothing_yet(donor, make_node, caplog):
    joiner = make_node(listen=None, stall_timeout=1)
    for start in (joiner.fetch, lambda ticket: next(joiner.follow(ticket))):
        with pytest.raises(p2psync.NoStateError, match="nothing is published.*pass wait=True"):
            start(donor.ticket)
    with pytest.raises(p2psync.StalledError, match="waiting for the peer to publish.*nothing is published") as caught:
        next(joiner.follow(donor.ticket, wait=True, timeout=1))
    assert not caught.value.resumable
    caplog.clear()
    late = when_waiting(*[str] * 20, lambda: donor.publish("first"))
    assert next(joiner.follow(donor.ticket, wait=True, progress=late)).state == "first"
    assert caplog.text.count("is still waiting") == 1


def test_wait_gives_exactly_the_step_unless_it_has_passed(make_node, joiner):
    donor = make_node(keep_versions=1)
    steps = when_waiting(lambda: donor.publish("six", step=6), str, str, lambda: donor.publish("seven", step=7))
    assert joiner.fetch(donor.ticket, step=7, wait=True, progress=steps).state == "seven"
    with pytest.raises(p2psync.NoStateError, match="holds step 7, not step 6"):
        joiner.fetch(donor.ticket, step=6, wait=True)
    with pytest.raises(p2psync.NoStateError, match=r"not step 6\.$"):  # waiting is no remedy
        joiner.fetch(donor.ticket, step=6)
    with pytest.raises(p2psync.StalledError, match="ran out while waiting for the peer to publish.*not step 8"):
        joiner.fetch(donor.ticket, step=8, wait=True, timeout=1)


def test_wait_does_not_wait_for_a_dead_peer(donor, make_node):
    joiner, ticket = make_node(listen=None, stall_timeout=1), donor.ticket
    with pytest.raises((p2psync.StalledError, p2psync.UnreachableError)):
        joiner.fetch(ticket, wait=True, progress=when_waiting(donor.close))
    with pytest.raises(p2psync.UnreachableError):
        next(joiner.follow(ticket, wait=True))


def test_download_limit_holds_over_all_donors_together(make_node):
    state, limit = noise(6), 4e6
    donors = [make_node() for _ in range(2)]
    for donor in donors:
        donor.publish(state)
    got = make_node(listen=None, download_limit=limit).fetch([donor.ticket for donor in donors])
    assert got.report.total_bytes / got.report.seconds < 1.1 * limit
    assert_same(got.state, state)
