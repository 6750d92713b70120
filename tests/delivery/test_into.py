"""`into=` writes in place: everything, or nothing."""

import copy
import os
import signal

import numpy as np
import pytest
import torch
import trio
from torch import nn

import p2psync
from p2psync._delivery.destinations import InPlace
from p2psync._node import api
from p2psync._store import assembly
from tests.support import MIB, assert_same, noise, once


def make_model(seed, width=8):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.Flatten(), nn.Linear(width, 4))
    model(torch.randn(2, 3, 3, 3))
    return model


def test_a_module_is_filled_in_place(donor, joiner):
    theirs, ours = make_model(0), make_model(1).to(memory_format=torch.channels_last)
    weight, address, strides = ours[0].weight, ours[0].weight.data_ptr(), ours[0].weight.stride()
    donor.publish(theirs.state_dict())
    got = joiner.fetch(donor.ticket, into=ours)
    assert_same(ours.state_dict(), theirs.state_dict())
    assert ours[0].weight is weight is got.state["0.weight"]
    assert (weight.data_ptr(), weight.stride(), weight.requires_grad) == (address, strides, True)


def test_a_tree_of_targets_and_other_values_come_back_beside_them(donor, joiner):
    def make(seed):
        sparse = (torch.eye(3) * (seed + 1)).to_sparse()
        return {"model": make_model(seed), "more": [noise(1, seed), np.full(3, seed), sparse], "epoch": seed}

    theirs, ours = make(0), make(1)
    donor.publish({**theirs, "model": theirs["model"].state_dict(), "note": b"x" * 9999})
    got = joiner.fetch(donor.ticket, into=ours)
    assert_same(ours["model"].state_dict(), theirs["model"].state_dict())
    assert_same(ours["more"], theirs["more"])
    assert (ours["epoch"], got.state["epoch"], got.state["note"]) == (1, 0, b"x" * 9999)


def test_autograd_notices_the_write(donor, joiner):
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    donor.publish(torch.zeros(3))
    joiner.fetch(donor.ticket, into=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_chunks_that_the_target_holds_do_not_travel(donor, joiner):
    theirs = {"frozen": noise(70, 1).view(70, -1), "trained": noise(2, 2)}
    ours = {"frozen": theirs["frozen"].t().contiguous().t(), "trained": noise(2, 3)}
    ours["frozen"][66, 5] += 1
    donor.publish(theirs)
    report = joiner.fetch(donor.ticket, into=ours).report
    assert_same(ours, theirs)
    assert report.reused_bytes == 69 * MIB
    assert report.wire_bytes < 3.1 * MIB


def test_a_target_that_changes_as_it_is_compared_lends_no_wrong_bytes(donor, joiner, monkeypatch):
    donor.publish(state := {"w": torch.randn(1 << 16)})
    target, digest = {"w": state["w"].clone()}, assembly.digest

    def hash_then_train(data):
        hashed = digest(data)
        target["w"].add_(1)
        return hashed

    monkeypatch.setattr(assembly, "digest", hash_then_train)
    assert joiner.fetch(donor.ticket, into=target).report.reused_bytes == state["w"].nbytes
    assert torch.equal(target["w"], state["w"])


def test_differences_are_listed_before_any_data_moves(donor, joiner, make_proxy):
    donor.publish({"shape": torch.ones(2, 3), "dtype": torch.ones(2), "theirs": noise(4), "fits": torch.ones(1)})
    ours = {"shape": torch.zeros(3, 2), "dtype": torch.zeros(2).half(), "ours": torch.zeros(1), "fits": torch.zeros(1)}
    proxy = make_proxy(donor)
    with pytest.raises(p2psync.StateMismatchError) as caught:
        joiner.fetch(proxy.ticket, into=ours)
    assert str(caught.value).splitlines()[1:5] == [
        "  - shape is a float32 tensor of shape [2, 3] at the peer, and a float32 tensor of shape [3, 2] in the target",
        "  - dtype is a float32 tensor of shape [2] at the peer, and a float16 tensor of shape [2] in the target",
        "  - theirs is only at the peer",
        "  - ours is only in the target",
    ]
    assert proxy.forwarded[1] < 2000
    assert not ours["fits"].any()


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_a_wrapper_prefix_is_pointed_out_on_either_side(donor, joiner, prefix):
    plain = make_model(0).state_dict()
    wrapped = {prefix + name: tensor for name, tensor in plain.items()}
    for theirs, ours, whose in ((wrapped, plain, "peer"), (plain, wrapped, "target")):
        donor.publish(theirs)
        with pytest.raises(p2psync.StateMismatchError, match=f"The {whose}'s names have the prefix '{prefix}'"):
            joiner.fetch(donor.ticket, into=ours)


def test_include_limits_both_the_state_and_the_target(donor, joiner):
    theirs, ours = make_model(0), make_model(1)
    before = copy.deepcopy(ours.state_dict())
    donor.publish({"model": theirs.state_dict(), "optimizer": noise(1)})
    with pytest.raises(p2psync.StateMismatchError, match="into={'model': target}, include='model'"):
        joiner.fetch(donor.ticket, into=ours)
    joiner.fetch(donor.ticket, into={"model": ours}, include="model.3.*")
    assert_same(ours[3].weight, theirs[3].weight)
    assert_same(ours[0].weight.detach(), before["0.weight"])


def test_ties_need_not_match_as_long_as_the_result_is_exact(donor, joiner):
    one, other = torch.randn(5), torch.randn(5)
    tied = torch.zeros(5)
    for state in ({"a": one, "b": one.clone()}, {"a": one}):
        donor.publish(state)
        joiner.fetch(donor.ticket, into={"a": tied.zero_(), "b": tied})
        assert_same(tied, one)
    donor.publish({"a": other, "b": other})
    joiner.fetch(donor.ticket, into=(apart := {"a": torch.zeros(5), "b": torch.zeros(5)}))
    assert_same(apart, {"a": other, "b": other})
    donor.publish({"a": other, "b": -other})
    with pytest.raises(p2psync.StateMismatchError, match="a and b are tied here"):
        joiner.fetch(donor.ticket, into={"a": tied, "b": tied})
    assert_same(tied, one)


@pytest.mark.parametrize(
    ("target", "says"), [(torch.zeros(1).expand(4), "expanded"), (torch.zeros(4, device="meta"), "meta device")]
)
def test_a_target_that_cannot_hold_the_values_is_refused(donor, joiner, target, says):
    donor.publish({"w": torch.arange(4.0)})
    with pytest.raises(p2psync.StateMismatchError, match=says):
        joiner.fetch(donor.ticket, into={"w": target})


class WithExtraState(nn.Linear):
    note = 0

    def get_extra_state(self):
        return {"note": torch.tensor(self.note)}

    def set_extra_state(self, state):
        self.note = int(state["note"])
        if self.note < 0:
            raise ValueError("a negative note")


def test_extra_state_is_loaded_by_its_module_and_undone_if_refused(donor, joiner):
    theirs, ours = WithExtraState(2, 2), WithExtraState(2, 2)
    before = ours.weight.clone()
    theirs.note = -1
    donor.publish(theirs.state_dict())
    with pytest.raises(p2psync.StateMismatchError, match="a negative note"):
        joiner.fetch(donor.ticket, into=ours)
    assert ours.note == 0 and torch.equal(ours.weight, before)
    theirs.note = 7
    donor.publish(theirs.state_dict())
    joiner.fetch(donor.ticket, into=ours)
    assert ours.note == 7 and torch.equal(ours.weight, theirs.weight)


def _fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda: None, p2psync.StalledError),
        (_fail, ZeroDivisionError),
        (lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt),
    ],
    ids=["stall", "callback", "ctrl-c"],
)
def test_a_failure_half_way_leaves_the_target_untouched(donor, make_node, make_proxy, action, error):
    donor.publish([noise(12, 1), noise(12, 2)])
    target = [torch.zeros(12 * MIB, dtype=torch.uint8) for _ in range(2)]
    proxy = make_proxy(donor, freeze_at=18 * MIB)
    halfway = once(lambda progress: progress.done_bytes, action)
    with pytest.raises(error):
        make_node(listen=None, stall_timeout=2).fetch(proxy.ticket, into=target, progress=halfway)
    assert halfway.fired
    assert not any(tensor.any() for tensor in target)


def test_cancellation_leaves_the_target_untouched_and_keeps_the_chunks(donor, make_proxy):
    donor.publish(noise(24))
    target = torch.zeros(24 * MIB, dtype=torch.uint8)
    proxy = make_proxy(donor, freeze_at=18 * MIB)

    async def main():
        async with p2psync.open_node(listen=None) as node:
            with trio.CancelScope() as scope:
                await node.fetch(proxy.ticket, into=target, progress=once(lambda p: p.done_bytes, scope.cancel))
            assert scope.cancelled_caught and not target.any()
            return await node.fetch(donor.ticket, into=target)

    assert trio.run(main).report.reused_bytes > 0
    assert_same(target, noise(24))


def test_ctrl_c_during_the_final_copy_waits_for_it(donor, joiner):
    class Interrupting(WithExtraState):
        def set_extra_state(self, state):  # the first thing that the final copy does
            os.kill(os.getpid(), signal.SIGINT)

    theirs, ours = WithExtraState(2, 2), Interrupting(2, 2)
    donor.publish(theirs.state_dict())
    with pytest.raises(KeyboardInterrupt, match="final copy"):
        joiner.fetch(donor.ticket, into=ours)
    assert_same(ours.weight, theirs.weight)


def _quantized(per_channel):
    values = torch.randn(4, 4)
    if per_channel:
        return torch.quantize_per_channel(values, torch.full((4,), 0.1), torch.zeros(4).long(), 0, torch.qint8)
    return torch.quantize_per_tensor(values, 0.1, 0, torch.qint8)


@pytest.mark.filterwarnings("ignore:.*(quantize|Sparse)")
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (lambda: _quantized(True), lambda: _quantized(False)),
        (lambda: _quantized(False), lambda: _quantized(True)),
        (lambda: torch.ones(4, 4).to_sparse_csr(), lambda: torch.eye(4).to_sparse_csr()),
        (lambda: torch.eye(4).to_sparse_bsr((2, 2)), lambda: torch.eye(4).to_sparse_bsr((4, 2))),
    ],
)
def test_a_tensor_that_torch_will_not_copy_is_refused_with_nothing_changed(donor, joiner, theirs, ours):
    donor.publish({"first": torch.ones(2).to_sparse(), "w": torch.ones(4), "odd": theirs()})
    target = {"first": torch.tensor([0.0, 7]).to_sparse(), "w": torch.zeros(4), "odd": ours()}
    before = {name: tensor.clone() for name, tensor in target.items()}
    with pytest.raises(p2psync.StateMismatchError, match="odd refused"):
        joiner.fetch(donor.ticket, into=target)
    assert_same(target, before)


def test_a_target_that_was_converted_before_the_commit_is_refused(donor, joiner):
    donor.publish(make_model(0).state_dict())
    ours = make_model(1)
    with api.of(joiner).prepare(api.Request(peers=[donor.ticket], destination=InPlace(ours))) as prepared:
        before = copy.deepcopy(ours.half().state_dict())
        with pytest.raises(p2psync.StateMismatchError, match="float16"):
            prepared.commit()
    assert_same(ours.state_dict(), before)
