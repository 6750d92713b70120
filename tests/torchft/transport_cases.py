"""Run by test_torchft.py."""

import dataclasses
import secrets
import threading
import unittest
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard, distribute_tensor
from torchft.checkpointing import CheckpointTransport
from torchft.checkpointing.transport_test import make_state_dict, run_multi_recovery_test

import p2psync
from p2psync._wire.ticket import parse_ticket
from p2psync.torchft import Transport
from tests.staging.fixtures import fall_behind
from tests.support import MIB, assert_same, noise, once

AMPLE = timedelta(seconds=60)


@pytest.fixture
def make(stack, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def make_transport(**options):
        transport = Transport(listen="127.0.0.1:0", **options)
        stack.callback(transport.shutdown)
        return transport

    return make_transport


@pytest.fixture
def mesh(make):
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    yield DeviceMesh("cpu", [0], mesh_dim_names=("shards",))
    dist.destroy_process_group()


def recover(sender, receiver, state, step=7):
    sender.send_checkpoint([1], step, state, AMPLE)
    return receiver.recv_checkpoint(0, sender.metadata(), step, AMPLE)


@pytest.mark.parametrize("key", [None, secrets.token_hex(32)], ids=["grant", "swarm key"])
def test_torchfts_own_recovery_test_passes(make, key):
    assert isinstance(make(), CheckpointTransport)
    # It allows ten seconds, which a busy machine can spend on what torch imports for the first DTensor.
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    recover(make(), make(), make_state_dict(torch.device("cpu")))
    dist.destroy_process_group()
    run_multi_recovery_test(unittest.TestCase(), lambda rank, size: make(key=key), torch.device("cpu"))


def test_a_configured_key_stays_out_of_the_metadata(make, monkeypatch):
    key = secrets.token_hex(32)
    monkeypatch.setenv("P2PSYNC_KEY", key)
    from_environment = make()
    monkeypatch.delenv("P2PSYNC_KEY")
    for sender in (from_environment, make(key=key)):
        assert parse_ticket(sender.metadata()).key is None
        assert recover(sender, make(key=key), {"a": 1}) == {"a": 1}
        with pytest.raises(p2psync.NotAuthorizedError):
            recover(sender, make(), {"a": 1})


def test_without_a_key_the_metadata_opens_the_checkpoint_alone(make, joiner):
    sender = make()
    sender._node.publish({"secret": 1})
    assert recover(sender, make(), {"a": 1}) == {"a": 1}
    with pytest.raises(p2psync.NoStateError):
        joiner.fetch(sender.metadata())


def test_a_receiver_waits_for_its_step_and_takes_no_other(make):
    sender, receiver = make(), make()
    sender.send_checkpoint([1], 6, {"step": 6}, AMPLE)
    with pytest.raises(p2psync.StalledError, match="timeout of 2 s.*step 7"):
        receiver.recv_checkpoint(0, sender.metadata(), 7, timedelta(seconds=2))
    threading.Timer(0.5, sender.send_checkpoint, ([1], 7, {"step": 7}, AMPLE)).start()
    assert receiver.recv_checkpoint(0, sender.metadata(), 7, AMPLE) == {"step": 7}


def test_a_timeout_that_cuts_the_transfer_says_how_much_went_on_waiting(make):
    sender = make(upload_limit=MIB)
    threading.Timer(2, sender.send_checkpoint, ([1], 7, {"w": noise(16)}, AMPLE)).start()
    with pytest.raises(p2psync.StalledError, match=r"timeout of 4 s, .* went on waiting .* step 7\. Then"):
        make().recv_checkpoint(0, sender.metadata(), 7, timedelta(seconds=4))


def test_the_state_may_change_once_it_is_sent(make):
    sender, state = make(), {"w": noise(1)}
    sender.send_checkpoint([1], 7, state, AMPLE)
    state["w"].zero_()
    assert_same(make().recv_checkpoint(0, sender.metadata(), 7, AMPLE), {"w": noise(1)})


def test_disallowing_cuts_a_transfer_off_and_the_next_attempt_resumes(make, monkeypatch):
    state, target = {"w": noise(16)}, {"w": torch.zeros(16 * MIB, dtype=torch.uint8)}
    sender, receiver = make(upload_limit=4 * MIB), make(state_dict=lambda: target)
    sender.send_checkpoint([1], 7, state, AMPLE)
    fetch, cut = receiver._core.fetch, once(lambda progress: progress.done_bytes >= 2 * MIB, sender.disallow_checkpoint)
    monkeypatch.setattr(receiver._core, "fetch", lambda request: fetch(dataclasses.replace(request, progress=cut)))
    with pytest.raises(p2psync.StalledError, match="timeout"):
        receiver.recv_checkpoint(0, sender.metadata(), 7, timedelta(seconds=4))
    assert not target["w"].any()
    assert recover(sender, receiver, state, step=8)["w"] is target["w"]
    assert_same(target, state)
    assert receiver.last_report.reused_bytes >= MIB


def test_in_place_receive_fills_what_is_there_and_makes_the_rest(make):
    model, theirs = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(theirs.parameters())
    theirs(torch.ones(4)).sum().backward()
    optimizer.step()
    sent = {
        "user": {"default": {"model": theirs.state_dict(), "optim": optimizer.state_dict()}},
        "torchft": {"step": 7},
    }
    pending = model(torch.ones(4, requires_grad=True)).sum()
    got = recover(make(), make(state_dict=lambda: {"model": model.state_dict(), "optim": {"state": {}}}), sent)
    assert_same(got, sent)
    assert_same(model.state_dict(), theirs.state_dict())
    assert got["user"]["default"]["model"]["weight"].data_ptr() == model.weight.data_ptr()
    pending.backward()  # as torchft's asynchronous recovery needs


def test_paths_that_read_alike_are_kept_apart(make):
    sent, target = ({"a.b": torch.full([2], n), "a": {"b": torch.full([2], 2 * n)}} for n in (1, 0))
    recover(make(), make(state_dict=lambda: target), sent)
    assert_same(target, sent)


def test_a_target_that_does_not_fit_is_refused_untouched(make):
    target = {"a": torch.zeros(2), "b": torch.zeros(3)}
    with pytest.raises(p2psync.StateMismatchError, match=r"b is a float32 tensor of shape \[4\] at the peer"):
        recover(make(), make(state_dict=lambda: target), {"a": torch.ones(2), "b": torch.ones(4)})
    assert not target["a"].any()


def test_dtensors_come_back_on_the_live_mesh_or_in_place(make, mesh):
    def sharded(seed):
        weight = torch.randn(6, 4, generator=torch.Generator().manual_seed(seed))
        return [distribute_tensor(weight.clone(), mesh, [placement]) for placement in (Shard(0), Shard(1), Replicate())]

    target = sharded(1)[:2]
    for receiver in (make(), make(state_dict=lambda: target)):
        got = recover(make(), receiver, sharded(0))
        for one, other in zip(got, sharded(0), strict=True):
            assert isinstance(one, DTensor) and one._spec == other._spec and one.device_mesh is mesh
            assert torch.equal(one.full_tensor(), other.full_tensor())
    assert got[0] is target[0] and got[1] is target[1]
    with pytest.raises(p2psync.StateMismatchError, match=r"Shard\(0\).* at the peer, and .*Replicate"):
        recover(make(), make(state_dict=lambda: sharded(1)[2:]), sharded(0))


@pytest.mark.gpu
def test_cuda_tensors_are_sent_after_queued_work_and_received_in_place(make, real_gpu):
    weight = torch.randn(3000, 1000)
    state = {"weight": torch.zeros_like(weight, device=real_gpu), "step": torch.tensor(4.0)}
    target = {"weight": torch.ones(1000, 3000, device=real_gpu).t(), "step": torch.tensor(0.0)}
    on_device = weight.to(real_gpu)
    fall_behind()
    state["weight"].copy_(on_device)
    got = recover(make(), make(state_dict=lambda: target), state)
    assert got["weight"] is target["weight"]
    assert_same({name: tensor.cpu() for name, tensor in target.items()}, {"weight": weight, "step": state["step"]})


def test_what_would_need_pickle_is_refused_by_its_path(make):
    with pytest.raises(p2psync.UnsupportedValueError, match="loader"):
        make().send_checkpoint([1], 7, {"loader": object()}, AMPLE)
