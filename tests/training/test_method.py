"""The method of `average=True`, with no network."""

import copy
import hashlib
import math
import struct
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

from p2psync import ProtocolError
from p2psync._training.averaging.method import Diverged, Method
from p2psync._training.averaging.method_settings import Averaging

DEFAULT, LOSSLESS = Averaging(), Averaging(lossless=True)
BOTH = pytest.mark.parametrize("settings", [DEFAULT, LOSSLESS], ids=["sparse", "lossless"])


def noise(seed, *shape):
    """The same on every machine and in every release of torch and numpy."""
    raw = hashlib.shake_128(str((seed, shape)).encode()).digest(2 * math.prod(shape))
    return torch.from_numpy(np.frombuffer(raw, "<i2") / np.float32(2**15)).view(shape)


def flat(tensors):
    return torch.cat([tensor.detach().float().cpu().flatten() for tensor in tensors])


class Member:
    """Its weights span two pieces, with a tensor that is not contiguous, a scalar and an empty one."""

    def __init__(self, settings=DEFAULT, dtype=torch.float32, device="cpu"):
        strided = noise(0, 50, 31, 9, 11).contiguous(memory_format=torch.channels_last)
        tensors = [noise(0, 77), strided, noise(0, 0), noise(0, 1)[0], noise(0, 300, 13)]
        self.weights = [nn.Parameter(tensor.to(device, dtype)) for tensor in tensors]
        self.method = Method(self.weights, settings)

    def train(self, seed, size=1 / 16):
        for weight in self.weights:
            weight.data += (noise(seed, *weight.shape) * size).to(weight)
        return self

    def unsent(self):
        return flat(self.weights) - self.method.shared


def play_round(members, budget=5000, counted=None):
    others = [1] * (len(members) - 1)
    sent = [member.method.propose(budget, 1, others) for member in members]
    for me, member in enumerate(members):
        numbers = range(len(members)) if counted is None else counted
        arrived = sorted(numbers, key=lambda number: number != me)
        member.method.correct(member.method.merge({n: member.method.read(sent[n]) for n in arrived}, me))


def finish(members, speeds):
    sent = [member.method.propose_last(speeds[n], speeds[:n] + speeds[n + 1 :]) for n, member in enumerate(members)]
    for member in members:
        assert {len(data) for data in sent} == {member.method.last_message_size}
        member.method.merge(dict(enumerate(map(member.method.read, sent))), None)
        member.method.reset()


@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_all_members_have_the_same_bits_after_each_round_and_the_same_model_at_the_end(settings, dtype):
    members = [Member(settings, dtype) for _ in range(3)]
    for step in range(2):
        before = members[0].method.shared.clone()
        play_round([member.train((step, number)) for number, member in enumerate(members)])
        assert not torch.equal(members[0].method.shared, before)
        assert all(torch.equal(member.method.shared, members[0].method.shared) for member in members)
    mean = sum(flat(member.weights) for member in members) / 3
    finish(members, [1, 1, 1])
    assert all(torch.equal(flat(member.weights), flat(members[0].weights)) for member in members)
    assert torch.allclose(flat(members[0].weights), mean, atol=0.01)


@BOTH
def test_a_merge_rounds_each_product_and_each_sum_once_in_the_order_of_the_members(settings):
    members = [Member(settings).train(number) for number in range(3)]
    method = members[0].method
    changes = {n: method.read(members[n].method.propose(10**6, 1 + n, [2, 3.3])) for n in (2, 0, 1)}
    step = torch.zeros(method.total, dtype=torch.float64)
    for _, change in sorted(changes.items()):
        where = slice(None) if change.positions is None else change.positions
        term = (torch.tensor(change.values).double() * change.share).float()
        step[where] = (step[where] + term).float().double()
    expected = (method.shared + step).float()
    method.merge(changes, None)
    assert torch.equal(method.shared, expected)


@pytest.mark.parametrize("budget", [60, 1000, 9999, 10**9])
def test_a_message_fills_its_budget_with_the_largest_changes(budget):
    member = Member().train(1)
    member.weights[1].data[49, 30, 2, 3] -= 5
    data = member.method.propose(budget, 1, [1])
    limit = min(budget, member.method.largest_message)
    assert limit - 24 <= len(data) <= limit
    change, unsent = member.method.read(data), member.unsent()
    assert unsent.argmin().item() in change.positions
    assert np.array_equal(np.sign(change.values), unsent[change.positions].sign())
    assert unsent[change.positions].abs().min() > 0.055


def test_what_is_not_sent_or_does_not_count_is_carried_over():
    members = [Member(Averaging(outer_rate=1)).train(number) for number in range(2)]
    mean, unsent = (flat(members[0].weights) + flat(members[1].weights)) / 2, members[1].unsent()
    play_round(members, counted=[0])
    assert torch.allclose(members[1].unsent(), unsent, atol=1e-6)
    for _ in range(40):
        play_round(members, 10**6)
    assert (members[0].method.shared - mean).norm() < 0.05 * unsent.norm()


def test_a_member_that_has_learned_nothing_changes_nothing():
    members = [Member(), Member()]
    play_round(members)
    finish(members, [1, 1])
    assert torch.equal(flat(members[0].weights), flat(Member().weights))


@pytest.mark.parametrize(
    ("speeds", "size", "shares"),
    [([1, 3], 0.01, [0.25, 0.75]), ([1, 3], 0.1, [0, 1]), ([1, 1], 0.1, [0.5, 0.5]), ([1, 1], 1, [1, 0])],
)
def test_the_last_merge_counts_members_by_their_work_unless_they_have_drifted_apart(speeds, size, shares):
    members = [Member(LOSSLESS).train(number, size) for number in range(2)]
    expected = sum(share * flat(member.weights) for share, member in zip(shares, members, strict=True))
    finish(members, speeds)
    assert torch.allclose(flat(members[0].weights), expected, atol=1e-6)


def test_a_newcomer_does_not_displace_a_member_that_has_trained_far_from_the_shared_weights():
    old, new = members = [Member(LOSSLESS).train(1, 1), Member(LOSSLESS)]
    for member in members * 5:
        member.method.merge({}, None)
    new.method.reset()
    expected = flat(old.weights)
    finish(members, [1, 1.1])
    assert torch.allclose(flat(new.weights), expected, atol=1e-6)


@pytest.mark.parametrize(("seeds", "share"), [([1, 1, 1, 1], 0.25), ([1, 2, 3, 4], 1)], ids=["same", "unrelated"])
def test_what_all_have_learned_is_averaged_and_what_one_has_learned_is_added(seeds, share):
    members = [Member().train(seed) for seed in seeds]
    play_round(members)
    method = members[0].method
    assert method.read(method.propose(5000, 1, [1, 1, 1])).share == pytest.approx(share, rel=0.1)


@pytest.mark.parametrize("count", [2, 4, 64])
def test_on_a_starved_link_members_count_for_more_but_their_shares_add_up_to_under_two(count):
    method = Member().train(1).method
    assert 1.2 < count * method.read(method.propose(60, 1, [1] * (count - 1))).share < 2


def test_a_slow_member_that_only_repeats_a_fast_one_leaves_it_as_it_would_be_alone():
    fast, slow = Member().train(1), Member().train(1)
    sent = fast.method.propose(5000, 3, [1]), slow.method.propose(5000, 1, [3])
    fast.method.correct(fast.method.merge(dict(enumerate(map(fast.method.read, sent))), 0))
    assert 0 < (flat(fast.weights) - flat(Member().train(1).weights)).abs().max() < 0.01 / 16


@BOTH
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30])
def test_a_member_whose_weights_have_blown_up_gives_nothing_and_can_start_again(settings, value):
    member = Member(settings).train(1)
    member.weights[-1].data[-1, -2] = value
    with pytest.raises(Diverged):
        member.method.propose(100, 1, [1])
    with pytest.raises(Diverged):
        member.method.propose_last(1, [1])
    member.method.reset()
    assert not member.unsent().any()


@pytest.mark.parametrize("kind", ["sparse", "lossless", "last"])
def test_a_damaged_message_is_refused(kind):
    method = Member(LOSSLESS if kind == "lossless" else DEFAULT).train(1).method
    good = method.propose_last(1, [1]) if kind == "last" else method.propose(2000, 1, [1])

    def patched(offset, layout, value):
        return good[:offset] + struct.pack(layout, value) + good[offset + struct.calcsize(layout) :]

    damaged = [b"", good[:-1], good + b"\0", patched(0, "B", 9), patched(5, "<Q", 2**62)]
    damaged += [patched(offset, "<f", value) for offset in (1, 13, 17) for value in (math.nan, math.inf, 1e30)]
    if kind == "sparse":
        damaged += [good[:-20] + bytes(20), good[:25] + bytes(1400) + good[1425:]]
    for data in damaged:
        with pytest.raises(ProtocolError):
            method.read(data)


@pytest.mark.parametrize("bad", [{"outer_rate": 0}, {"outer_rate": math.nan}, {"outer_rate": "2"}, {"lossless": "no"}])
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        Averaging(**bad)


@pytest.mark.gpu
@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gpu_and_a_cpu_agree(real_gpu, settings, dtype):
    members = [Member(settings, dtype, device) for device in ("cpu", real_gpu)]
    for step in range(3):
        play_round([member.train((step, number)) for number, member in enumerate(members)])
        assert torch.equal(members[0].method.shared, members[1].method.shared)
    mean = sum(flat(member.weights) for member in members) / 2
    finish(members, [1, 1])
    assert torch.equal(flat(members[0].weights), flat(members[1].weights))
    assert torch.allclose(flat(members[1].weights), mean, atol=0.01)


@pytest.mark.gpu
def test_a_message_sees_a_correction_that_the_gpu_has_not_yet_run(real_gpu):
    member = Member(Averaging(outer_rate=1), device=real_gpu)
    member.weights[0].data[5] += 1
    method = member.method
    correction = method.merge({0: method.read(method.propose(60, 1, [1]))}, 0)
    torch.cuda._sleep(10**9)
    method.correct(correction)
    assert np.abs(method.read(method.propose(60, 1, [1])).values).sum() < 1e-5


@pytest.mark.gpu
def test_rounds_take_little_of_a_gpu(real_gpu):
    """GPT-2 small's layers, and two members at 20 Mbit/s and 100 ms. Run with -s for the times, which have no bound."""
    layer = nn.TransformerEncoderLayer(768, 12, 3072, dropout=0, batch_first=True, norm_first=True)
    model = nn.Sequential(*(copy.deepcopy(layer) for _ in range(12))).to(real_gpu)
    optimizer, batch = torch.optim.AdamW(model.parameters(), 1e-4), torch.randn(64, 512, 768, device=real_gpu)
    method, turn, done = Method(list(model.parameters()), DEFAULT), threading.Semaphore(0), threading.Event()
    pending, proposing = [], []

    def one_round():
        began = time.perf_counter()
        change = method.read(method.propose(500_000, 1, [1]))
        proposing.append(time.perf_counter() - began)
        return method.merge({0: change, 1: change}, 0)

    def rounds():
        while not done.wait(0.3):
            pending.append(one_round())
            turn.acquire()

    def train(steps):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            if pending:
                method.correct(pending.pop())
                turn.release()
            loss.item()
        return (time.perf_counter() - began) / steps

    train(3)
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    method.correct(one_round())
    method.propose_last(1, [1])
    extra = torch.cuda.max_memory_allocated() - held
    alone = train(60)
    thread = threading.Thread(target=rounds)
    thread.start()
    try:
        together = train(60)
    finally:
        done.set()
        turn.release()
        thread.join()
    print(f"\na step: {alone:.4f} s alone, {together:.4f} s with {len(proposing)} rounds ({together / alone - 1:+.1%})")
    print(f"a message takes {np.median(proposing):.3f} s, and {extra / (4 * method.total):.1%} of the weights' memory")
    assert extra < 0.05 * 4 * method.total
