"""A follower whose model is on a GPU, and has filled it."""

import contextlib
import gc
import math

import pytest
import torch

import p2psync
from tests.staging.fixtures import fall_behind
from tests.staging.support import assert_same, noise, packed

MIB = 1 << 20


def weights(seed, size=3 * MIB):
    """Tensors that share chunks and span them, of several widths. One is strided, and so is written whole."""
    return {
        "large": noise(size // 2, dtype=torch.int16, seed=seed),
        "strided": noise(300, 400, dtype=torch.int32, seed=seed).t(),
        "odd": noise(300_001, seed=seed),
        "small": noise(33, dtype=torch.int64, seed=seed),
        "on the host": noise(50, dtype=torch.int32, seed=seed),
        "unchanged": noise(MIB, seed=seed + 1),
        "last": noise(MIB, seed=seed + 2),
    }


def on(device, state):
    return {name: tensor if name == "on the host" else tensor.to(device) for name, tensor in state.items()}


def nudged(state, step, *, spacing=101):
    for name in state.keys() - {"unchanged"}:
        state[name][step % spacing :: spacing] += 1
    return state


def assert_holds(model, state):
    assert_same(packed(model.values()), packed(state.values()))


@pytest.fixture
def filled(request, cuda):
    """A block in which torch cannot allocate on the device."""

    @contextlib.contextmanager
    def fake():
        shim = request.getfixturevalue("fake_driver").torch
        shim.largest_allocation = 0
        try:
            yield
        finally:
            shim.largest_allocation = math.inf

    @contextlib.contextmanager
    def real():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.0, cuda)
        ballast = []
        try:
            for size in (2 * MIB, 512):  # what torch has reserved already, for large tensors and for small ones
                with contextlib.suppress(torch.OutOfMemoryError):
                    while True:
                        ballast.append(torch.empty(size, dtype=torch.uint8, device=cuda))
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, cuda)

    return fake if "fake" in request.node.callspec.id else real


@pytest.mark.parametrize("pinned_limit", [None, 0], ids=["extension", "torch"])
def test_updates_reach_a_gpu_that_has_no_memory_left(cuda, filled, make_node, donor, pinned_limit):
    state, model = weights(0), on(cuda, weights(5))
    if pinned_limit == 0:
        del state["strided"], model["strided"]
    donor.publish(state)
    with make_node(listen=None, pinned_limit=pinned_limit).subscribe(donor.ticket, into=model) as updates:
        assert updates.wait(60) and updates.apply()
        for step, spacing in enumerate([101, 1, 101], start=1):
            with filled():
                donor.publish(nudged(state, step, spacing=spacing), step=step)
                assert updates.wait(60) and updates.apply().step == step
            assert_holds(model, state)


def test_torchs_copies_refuse_before_they_write_if_they_would_need_memory(cuda, filled, make_node, donor):
    model = on(cuda, weights(5))
    donor.publish(weights(0))
    with make_node(listen=None, pinned_limit=0).subscribe(donor.ticket, into=model) as updates:
        assert updates.wait(60)
        with filled(), pytest.raises(p2psync.LimitExceededError, match="nothing was written"):
            updates.apply()
        assert_holds(model, weights(5))
        assert updates.wait(60) and updates.apply()
        assert_holds(model, weights(0))


@pytest.mark.parametrize("seed", [False, True], ids=["patches", "whole"])
def test_an_update_waits_for_the_users_stream_a_few_times_whatever_its_size(fake_driver, make_node, donor, seed):
    state, model = weights(0, 80 * MIB), on("cuda", weights(5, 80 * MIB))
    donor.publish(state)
    with make_node().subscribe(donor.ticket, into=model, seed=seed) as updates:
        assert updates.wait(60) and updates.apply()
        before = fake_driver.waits
        donor.publish(nudged(state, 1), step=1)
        assert updates.wait(60) and updates.apply().report.wire_bytes < 8 * MIB
        assert 0 < fake_driver.waits - before <= 4
    assert_holds(model, state)


def test_an_update_is_checked_after_the_callers_queued_writes_and_written_after_its_reads(cuda, donor, joiner):
    state = {"large": weights(0)["large"]}
    model, saved, other = (on(cuda, {"large": weights(seed)["large"]}) for seed in (1, 2, 3))
    donor.publish(state)
    with joiner.subscribe(donor.ticket, into=model) as updates:
        assert updates.wait(60) and updates.apply()
        donor.publish(nudged(state, 1), step=1)
        assert updates.wait(60)
        with torch.cuda.stream(torch.cuda.Stream()):
            fall_behind()
            saved["large"].copy_(model["large"])
            updates.apply()
            assert_holds(saved, {"large": weights(0)["large"]})
        assert_holds(model, state)

        donor.publish(nudged(state, 2), step=2)
        assert updates.wait(60)
        with torch.cuda.stream(torch.cuda.Stream()):
            fall_behind()
            model["large"].copy_(other["large"])
            with pytest.raises(p2psync.StateMismatchError, match="nothing was written"):
                updates.apply()
        assert_holds(model, other)


def test_a_subscriber_that_skips_versions_gets_the_newest(cuda, donor, joiner):
    state, model = weights(0), on(cuda, weights(5))
    donor.publish(state)
    with joiner.subscribe(donor.ticket, into=model) as updates:
        assert updates.wait(60) and updates.apply()
        for step in (1, 2, 3):
            donor.publish(nudged(state, step), step=step)
            donor.drain(timeout=60)
        while not (updates.wait(60) and updates.apply().step == 3):
            pass
    assert_holds(model, state)


def test_a_device_that_fails_while_patches_are_written_says_that_the_model_is_undefined(fake_driver, donor, joiner):
    state, model = {"large": noise(3 * MIB)}, {"large": noise(3 * MIB, seed=1).to("cuda")}
    donor.publish(state)
    versions = joiner.follow(donor.ticket, into=model)
    next(versions)
    donor.publish(nudged(state, 1), step=1)
    fake_driver.fail("cuMemcpyHtoDAsync_v2")
    with pytest.raises(p2psync.SyncError, match=r"written \(cuMemcpyHtoDAsync_v2 failed.*undefined"):
        next(versions)
