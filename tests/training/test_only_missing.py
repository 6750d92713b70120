"""What the joiner already holds does not travel."""

import re

import pytest
import torch
from torch import nn

import p2psync
from tests.support import assert_same
from tests.training.runs import Ema, Net, Run, assert_joins

WIDTH = 512
BASE_BYTES = 3 * 4 * WIDTH * (WIDTH + 1)
# Three layers, two matrices each, and Adam's two moments beside each weight.
TRAINABLE_BYTES = 3 * 2 * 3 * 4 * 8 * WIDTH


class Adapted(nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        for parameter in self.base.parameters():
            parameter.normal_(std=0.05, generator=generator)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 8, bias=False), nn.Linear(8, WIDTH, bias=False))

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def lora(node, seed, held="adapter", **options):
    same_base = torch.Generator().manual_seed(0)
    return Run(
        node,
        seed,
        model=lambda: nn.Sequential(*(Adapted(same_base) for _ in range(3))),
        optimizer=lambda model: torch.optim.AdamW(p for name, p in model.named_parameters() if re.search(held, name)),
        **options,
    )


def test_only_the_adapters_and_their_optimizer_state_move(donor, joiner):
    report = assert_joins(lora(donor, 0).train(2), lora(joiner, 1)).report
    assert report.reused_bytes == BASE_BYTES
    assert TRAINABLE_BYTES * 0.8 < report.wire_bytes < TRAINABLE_BYTES * 1.05


def test_the_base_is_still_verified_and_mended(donor, joiner):
    new = lora(joiner, 1)
    new.model[1].base.weight[7, 7] += 1
    report = assert_joins(lora(donor, 0).train(2), new).report
    assert report.reused_bytes == BASE_BYTES - 4 * WIDTH * WIDTH


def test_fetch_into_a_model_skips_the_base_too(donor, joiner, make_node):
    old, model = lora(donor, 0).train(2), lora(make_node(), 1).model
    report = joiner.fetch(donor.ticket, into={"model": model}, include="model").report
    assert report.reused_bytes == BASE_BYTES
    assert_same(model.state_dict(), old.model.state_dict())


def test_a_second_load_moves_nothing(donor, joiner):
    options = {"model": lambda: Net(WIDTH), "extra": lambda model: {"ema": Ema(model)}}
    Run(donor, 0, **options).train(2)
    new = Run(joiner, 1, **options)
    new.sync.load(donor.ticket)
    report = new.sync.load(donor.ticket).report
    assert report.reused_bytes == report.total_bytes > 8e6


@pytest.mark.parametrize("at_the_donor", [True, False])
def test_trainable_only_leaves_the_base_out(donor, joiner, at_the_donor):
    old, new = lora(donor, 0, trainable_only=at_the_donor).train(2), lora(joiner, 1, trainable_only=True)
    new.model[0].base.bias.zero_()
    got = new.sync.load(donor.ticket)
    assert got.report.total_bytes < TRAINABLE_BYTES * 1.01
    assert not new.model[0].base.bias.any()
    assert_same(new.model[0].adapter.state_dict(), old.model[0].adapter.state_dict())
    assert ("0.base.bias" in joiner.fetch(donor.ticket).state["model"]) != at_the_donor


def test_a_joiner_that_expects_the_base_is_told_that_it_is_left_out(donor, joiner):
    lora(donor, 0, trainable_only=True)
    with pytest.raises(p2psync.StateMismatchError, match="pass trainable_only=True here too"):
        lora(joiner, 1).sync.load(donor.ticket)


def test_a_parameter_that_was_once_trainable_is_no_part_of_the_base(donor, joiner, make_node):
    old, new = lora(donor, 0, trainable_only=True), lora(make_node(), 1, trainable_only=True)
    old.model[2].base.requires_grad_(True)
    with old.sync.paused():
        old.model[2].base.bias.data += 1
    old.model[2].base.requires_grad_(False)
    assert_joins(old.train(), new)
    assert_joins(new, lora(joiner, 2, trainable_only=True))


@pytest.mark.parametrize("added_later", [False, True])
def test_a_frozen_parameter_that_an_optimizer_holds_travels(donor, joiner, added_later):
    def run(node, seed):
        model = nn.ParameterDict({name: torch.full((4,), seed) for name in ("base", "early", "late")})
        model.requires_grad_(False)["early"].requires_grad_()
        optimizer = torch.optim.SGD([model["early"]] if added_later else [model["early"], model["late"]])
        sync = p2psync.TrainingSync(node, model=model, extra={"second": optimizer}, trainable_only=True)
        if added_later:
            with sync.paused():
                optimizer.add_param_group({"params": [model["late"]]})
        return model, sync

    run(donor, 1.0)
    model, sync = run(joiner, 2.0)
    sync.load(donor.ticket)
    assert {name: value[0].item() for name, value in model.items()} == {"base": 2, "early": 1, "late": 1}


@pytest.mark.heavy
def test_a_quantised_weight_that_an_optimizer_holds_travels_with_its_scales(donor, joiner):
    linear = pytest.importorskip("bitsandbytes.nn").Linear4bit
    model = nn.Sequential(*(linear(64, 64, bias=False).to("cpu") for _ in range(2)))
    p2psync.TrainingSync(donor, model=model, optimizer=torch.optim.SGD(model[0].parameters()), trainable_only=True)
    sent = list(joiner.fetch(donor.ticket).state["model"])
    assert "0.weight.absmax" in sent and sent == [name for name in model.state_dict() if name.startswith("0.")]


def test_an_optimizer_that_holds_the_whole_base_is_pointed_out(donor, joiner, caplog):
    old = lora(donor, 0, held=".", trainable_only=True)
    assert "leaves nothing out" in caplog.text
    assert joiner.fetch(donor.ticket).state["model"].keys() == old.model.state_dict().keys()
