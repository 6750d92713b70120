"""Quantised weights and low-bit optimizers load in place, and an equal base does not travel."""

import functools

import pytest
import torch
from torch import nn

import p2psync
from tests.training.runs import Run

WIDTH = 256


def bitsandbytes(kind, device="cpu", **options):
    layers = pytest.importorskip("bitsandbytes").nn

    def quantise(base):
        layer = getattr(layers, kind)(WIDTH, WIDTH, bias=False, **options)
        layer.load_state_dict(base.state_dict())
        return layer.to(device)

    return quantise


def torchao(kind, device="cpu", **options):
    quantization = pytest.importorskip("torchao.quantization")

    def quantise(base):
        quantization.quantize_(base.to(device), getattr(quantization, kind)(**options))
        return base

    return quantise


def nf4(base):
    pytest.importorskip("torchao")
    from torchao.quantization import to_nf4

    base.weight = nn.Parameter(to_nf4(base.weight.detach(), 64, 16), requires_grad=False)
    return base


class Tagged(nn.Parameter):
    pass


def tagged(base):
    base.weight = Tagged(base.weight.detach(), requires_grad=False)
    return base


KINDS = {
    "4-bit": lambda **more: bitsandbytes("Linear4bit", quant_type="nf4", **more),
    "4-bit, single": lambda **more: bitsandbytes("Linear4bit", compress_statistics=False, **more),
    "8-bit": lambda **more: bitsandbytes("Linear8bitLt", has_fp16_weights=False, **more),
    "torchao int8": lambda **more: torchao("Int8WeightOnlyConfig", **more),
    "torchao nf4": lambda: nf4,
    "a subclass": lambda: tagged,
}


class Adapted(nn.Module):
    def __init__(self, quantise, base_seed, device="cpu"):
        super().__init__()
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)).to(device)
        with torch.random.fork_rng([]):
            torch.manual_seed(base_seed)
            self.base = quantise(nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)).requires_grad_(False)

    def parameters(self, recurse=True):
        return iter([*self.adapter.parameters(), *self.base.parameters()])

    def forward(self, x):
        return self.adapter(x) + self.base(x)


def run(node, seed, quantise, base_seed=0, device="cpu", **options):
    return Run(node, seed, model=lambda: Adapted(quantise, base_seed, device), **options)


def assert_go_on_alike(old, new):
    for _ in range(3):
        assert torch.equal(old.train().loss(), new.train().loss())


@pytest.mark.parametrize("kind", KINDS)
def test_an_equal_base_is_verified_and_does_not_travel(donor, joiner, kind):
    old, new = run(donor, 0, KINDS[kind]()).train(2), run(joiner, 1, KINDS[kind]())
    weight = new.model.base.weight
    report = new.sync.load(donor.ticket).report
    assert report.reused_bytes >= WIDTH * WIDTH // 2 > report.total_bytes - report.reused_bytes
    assert new.model.base.weight is weight
    assert_go_on_alike(old, new)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_another_base_is_overwritten_in_place(make_node, kind, steps_before):
    old, new, last = (run(make_node(), seed, KINDS[kind](), base_seed=seed) for seed in range(3))
    old.train(2)
    new.train(steps_before).sync.load(old.node.ticket)
    last.sync.load(new.node.ticket)
    assert torch.equal(last.loss(), old.loss())
    assert_go_on_alike(old, new)


@pytest.mark.parametrize("kind", KINDS)
def test_fetch_writes_into_a_quantised_model_and_trainable_only_leaves_the_base_out(make_node, joiner, kind):
    old, new = run(make_node(), 0, KINDS[kind]()).train(), run(make_node(), 1, KINDS[kind](), base_seed=1)
    joiner.fetch(old.node.ticket, into={"model": new.model}, include="model")
    new.sync.step = 1
    assert torch.equal(old.loss(), new.loss())
    lean = run(make_node(), 2, KINDS[kind](), trainable_only=True)
    assert all(name.startswith("adapter.") for name in joiner.fetch(lean.node.ticket).state["model"])
    lean.sync.load(old.node.ticket)
    assert_go_on_alike(old, lean)


@pytest.mark.parametrize(
    ("theirs", "ours", "words"),
    [
        (KINDS["4-bit"], lambda: bitsandbytes("Linear4bit", quant_type="fp4"), "bitsandbytes__nf4 only at the peer"),
        (KINDS["torchao int8"], lambda: tagged, "base.weight is a torchao.* at the peer, and a plain tensor"),
        (lambda: tagged, KINDS["torchao int8"], "base.weight is a plain tensor at the peer, and a torchao"),
        (KINDS["torchao int8"], lambda: torchao("Int8DynamicActivationInt8WeightConfig"), "at the peer, and one with"),
    ],
)
def test_other_settings_are_refused(donor, joiner, theirs, ours, words):
    run(donor, 0, theirs())
    new = run(joiner, 1, ours(), base_seed=1)
    before = new.loss()
    with pytest.raises(p2psync.StateMismatchError, match=words):
        new.sync.load(donor.ticket)
    assert torch.equal(new.loss(), before)


def low_bit(library, kind):
    optimizers = pytest.importorskip(library)
    return lambda model: getattr(optimizers, kind)(model.parameters(), lr=0.01)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    "kind",
    ["torchao.optim AdamW8bit", "torchao.optim AdamW4bit", "torchao.optim AdamWFp8", "bitsandbytes.optim AdamW8bit"],
)
def test_low_bit_optimizers(donor, joiner, monkeypatch, kind, steps_before):
    options = {"model": functools.partial(nn.Linear, 128, 128), "optimizer": low_bit(*kind.split())}
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # the same steps, without minutes of building
    old, new = Run(donor, 0, **options).train(3), Run(joiner, 1, **options).train(steps_before)
    before = new.optimizer.state[new.model.weight].get("exp_avg")
    new.sync.load(donor.ticket)
    theirs, ours = (one.optimizer.state[one.model.weight] for one in (old, new))
    assert {key: type(value) for key, value in ours.items()} == {key: type(value) for key, value in theirs.items()}
    assert before is None or ours["exp_avg"] is before
    assert_go_on_alike(old, new)


@pytest.mark.gpu
@pytest.mark.usefixtures("real_gpu")
@pytest.mark.parametrize("kind", ["4-bit", "8-bit", "torchao int8"])
def test_on_a_gpu(donor, joiner, kind):
    old, new = (run(node, seed, KINDS[kind](device="cuda"), seed, "cuda") for seed, node in enumerate([donor, joiner]))
    old.train(2)
    new.sync.load(donor.ticket, timeout=60)
    assert_go_on_alike(old, new)
