"""CUDA states from one node to another."""

import pytest
import torch

import p2psync
from tests.staging.fixtures import fall_behind
from tests.staging.support import SMALL_PINNED_LIMIT, assert_same, noise, packed


def state(device, seed):
    weight = noise(700, 1100, dtype=torch.float32, seed=seed).to(device)
    return {
        "weight": weight,
        "tied": weight,
        "transposed": noise(300, 200, dtype=torch.bfloat16, seed=seed).to(device).t(),
        "channels_last": noise(8, 3, 3, 16, dtype=torch.float16, seed=seed).to(device).permute(0, 3, 1, 2),
        "bias": noise(7, dtype=torch.float32, seed=seed).to(device),
        "step": noise(dtype=torch.float32, seed=seed),
    }


def assert_same_state(actual, expected):
    assert_same(packed(actual.values()), packed(expected.values()))


@pytest.fixture(params=[None, SMALL_PINNED_LIMIT, 0], ids=["pinned", "ring", "torch"])
def nodes(request, cuda):
    with (
        p2psync.Node(listen="127.0.0.1:0", pinned_limit=request.param) as donor,
        p2psync.Node(listen=None, pinned_limit=request.param) as joiner,
    ):
        donor.publish(state(cuda, 9), step=0)  # opening a device waits for it, which would hide a race
        joiner.fetch(donor.ticket, device=cuda)
        yield donor, joiner


def test_publish_takes_the_state_between_the_callers_queued_writes(cuda, nodes):
    donor, joiner = nodes
    live, before, after = (state(cuda, seed)["weight"] for seed in range(3))
    with torch.cuda.stream(torch.cuda.Stream()):
        fall_behind()
        live.copy_(before)
        donor.publish({"weight": live}, step=1)
        live.copy_(after)
        assert_same_state(joiner.fetch(donor.ticket).state, {"weight": before})
        assert_same(packed([live]), packed([after]))


def test_fetch_into_writes_each_target_in_place_after_the_callers_queued_reads(cuda, nodes):
    donor, joiner = nodes
    donor.publish(state(cuda, 0), step=1)
    target, saved = state(cuda, 1), state(cuda, 2)["weight"]
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    target["bias"], target["channels_last"] = target["bias"].cpu().to(last), target["channels_last"].cpu()
    places = [(tensor.device, tensor.data_ptr()) for tensor in target.values()]

    with torch.cuda.stream(torch.cuda.Stream()):
        fall_behind()
        saved.copy_(target["weight"])
        joiner.fetch(donor.ticket, into=target)
        assert_same(packed([saved]), packed([state("cpu", 1)["weight"]]))
    assert_same_state(target, state("cpu", 0))
    assert [(tensor.device, tensor.data_ptr()) for tensor in target.values()] == places


def test_fetch_places_a_new_state_on_the_device(cuda, nodes):
    donor, joiner = nodes
    donor.publish(state("cpu", 0), step=1)
    got = joiner.fetch(donor.ticket, device="cuda").state
    assert {tensor.device for tensor in got.values()} == {cuda}
    assert got["tied"].data_ptr() == got["weight"].data_ptr()
    assert_same_state(got, state("cpu", 0))


def test_a_device_that_fails_during_the_final_copy_leaves_the_target_undefined(fake_driver):
    with p2psync.Node(listen="127.0.0.1:0") as donor, p2psync.Node(listen=None) as joiner:
        donor.publish(state("cpu", 0), step=1)
        target = state("cuda", 1)
        joiner.fetch(donor.ticket, into=target)
        donor.publish(state("cpu", 2), step=2)
        fake_driver.fail("cuMemcpyHtoDAsync_v2")
        with pytest.raises(p2psync.SyncError, match="cuMemcpyHtoDAsync_v2 failed.*undefined"):
            joiner.fetch(donor.ticket, into=target)


@pytest.mark.gpu
def test_a_joiner_trains_on_exactly_as_the_donor_does(real_gpu):
    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 8))
        return model.to(real_gpu), torch.optim.AdamW(model.parameters(), fused=True)

    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    batch = torch.randn(64, 512, device=real_gpu)
    (model, optimizer), (twin, twin_optimizer) = build(0), build(1)
    with p2psync.Node(listen="127.0.0.1:0") as donor, p2psync.Node(listen=None) as joiner:
        train(model, optimizer)
        donor.publish({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, step=3)
        train(model, optimizer)
        joiner.fetch(donor.ticket, into={"model": twin}, include="model")
        got = joiner.fetch(donor.ticket, device=real_gpu, include="optimizer")
    twin_optimizer.load_state_dict(got.state["optimizer"])
    train(twin, twin_optimizer)
    assert_same_state(twin.state_dict(), model.state_dict())
