"""What does not fit is refused, with the difference named, and a failed load changes nothing."""

import functools

import pytest
import torch
from torch import nn, optim

import p2psync
from tests.support import assert_same, once
from tests.training.runs import Box, Ema, Net, Run, assert_joins, two_groups

WIDE = functools.partial(Net, 512)


def altered(change):
    def build():
        model = WIDE()
        change(model)
        return model

    return {"model": build}


DIFFERENCES = {
    "model.first.bias is a float32 tensor of shape \\[512\\] at the peer, and .* \\[16\\]": {"model": Net},
    "a float32 tensor .* at the peer, and a float64": altered(lambda model: model.double()),
    "model has norm.weight only at the peer": altered(lambda model: setattr(model, "norm", nn.Identity())),
    "model has more only here": altered(lambda model: model.register_buffer("more", torch.ones(1))),
    "model ties last.weight to first.weight only at the peer": altered(
        lambda model: setattr(model, "last", nn.Linear(512, 512))
    ),
    "model ties middle.weight to first.weight only here": altered(
        lambda model: setattr(model.middle, "weight", model.first.weight)
    ),
    "optimizer is AdamW at the peer, and Adam here": {"optimizer": lambda model: optim.Adam(two_groups(model))},
    "optimizer has 2 parameter groups at the peer, and 1 here": {
        "optimizer": lambda model: optim.AdamW(model.parameters())
    },
    "optimizer has model.first.weight as parameter 0 of group 0 at the peer, where here it is model.middle.weight": {
        "optimizer": lambda model: optim.AdamW([{"params": group["params"][::-1]} for group in two_groups(model)])
    },
    "scheduler is LinearLR at the peer, and StepLR here": {"scheduler": lambda o: optim.lr_scheduler.StepLR(o, 2)},
    "scheduler is only at the peer": {"scheduler": None},
    "extra.ema is only here": {"extra": lambda model: {"ema": Ema(model)}},
    "rng is only here": {"rng": True},
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_difference_is_named_before_data_moves(donor, joiner, difference):
    Run(donor, 0, model=WIDE).train()
    new = Run(joiner, 1, **{"model": WIDE, **DIFFERENCES[difference]})
    before, seen = new.state(), []
    with pytest.raises(p2psync.StateMismatchError, match=difference) as refusal:
        new.sync.load(donor.ticket, progress=seen.append)
    assert "include=" not in str(refusal.value)
    assert not any(progress.total_bytes for progress in seen)
    assert_same(new.state(), before)
    assert new.sync.step == 0


def test_a_disabled_scaler_does_not_fit_an_enabled_one(donor, joiner):
    Run(donor, 0, scaler=torch.amp.GradScaler("cpu"))
    with pytest.raises(p2psync.StateMismatchError, match="scaler is enabled only at the peer"):
        Run(joiner, 1, scaler=torch.amp.GradScaler("cpu", enabled=False)).sync.load(donor.ticket)


@pytest.mark.parametrize(
    ("header", "error", "words"),
    [
        (None, p2psync.StateMismatchError, "no TrainingSync published"),
        ({"format": 2}, p2psync.ProtocolError, "format 2. Upgrade"),
        ({"format": 1, "parts": {"model": 3}}, p2psync.ProtocolError, "invalid training state"),
    ],
)
def test_another_kind_of_state_is_refused(donor, joiner, header, error, words):
    donor.publish({"model": Net().state_dict(), "training_sync": header})
    with pytest.raises(error, match=words):
        Run(joiner, 1).sync.load(donor.ticket)


class Picky(Box):
    def load_state_dict(self, state):
        self.state["table"].copy_(state["table"])
        if state["table"].any():
            raise ValueError("not that table")


@pytest.mark.parametrize("hooked", [False, True])
def test_an_object_that_objects_rolls_everything_back(make_node, joiner, hooked):
    def run(seed):
        return Run(
            make_node(), seed, extra=lambda model: {"ema": Ema(model), "picky": Picky(table=torch.full((3,), seed))}
        )

    old, new = run(1).train(4), run(0).train(2)
    if hooked:  # then its own load_state_dict runs, and has to be undone
        new.optimizer.register_load_state_dict_post_hook(lambda optimizer: None)
    before = new.state()
    with pytest.raises(p2psync.StateMismatchError, match="extra.picky refused .*not that table"):
        new.sync.load(old.node.ticket)
    assert_same(new.state(), before)
    assert joiner.fetch(new.node.ticket, timeout=30).step == new.sync.step == 2


def test_an_interrupted_load_changes_nothing_and_resumes_although_the_donor_has_moved_on(donor, joiner, make_proxy):
    def interrupt():
        raise KeyboardInterrupt

    wide = functools.partial(Net, 1024)
    old, new = Run(donor, 0, model=wide).train(2), Run(joiner, 1, model=wide)
    before, begun = new.state(), old.state()
    proxy = make_proxy(donor, freeze_at=16 << 20)
    with pytest.raises(KeyboardInterrupt):
        new.sync.load(proxy.ticket, progress=once(lambda progress: progress.done_bytes > 3e6, interrupt))
    assert_same(new.state(), before)
    old.train()
    got = new.sync.load(old.node.ticket)
    assert got.step == 2 and got.report.reused_bytes > 3e6
    assert_same(new.state(), begun)


def test_a_step_that_has_passed_is_refused_and_the_current_one_is_not(donor, joiner):
    old, new = Run(donor, 0).train(3), Run(joiner, 1)
    with pytest.raises(p2psync.NoStateError, match="holds step 3, not step 2"):
        new.sync.load(donor.ticket, step=2)
    assert_joins(old, new, step=3)


def test_unpublish_ends_the_serving(donor, joiner):
    old = Run(donor, 0)
    donor.unpublish()
    old.train()
    with pytest.raises(p2psync.NoStateError):
        joiner.fetch(donor.ticket)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"model": {}}, TypeError, "model must be a torch.nn.Module"),
        ({"optimizer": []}, TypeError, "optimizer needs state_dict.*extra="),
        ({"extra": [Box()]}, TypeError, "extra must map names"),
        ({"extra": {"count": 3}}, TypeError, "extra.count needs state_dict"),
        ({"extra": {"box": Box(thing=object())}}, p2psync.UnsupportedValueError, "extra.box.thing"),
        ({"step": 1.5}, TypeError, "step must be an integer"),
    ],
)
def test_bad_arguments_are_refused_at_once(donor, options, error, words):
    with pytest.raises(error, match=words):
        p2psync.TrainingSync(donor, **{"model": Net(), **options})


def test_a_value_that_cannot_travel_fails_the_joiner_and_not_the_run(donor, joiner, caplog):
    old = Run(donor, 0, extra=lambda model: {"box": Box()})
    old.extra["box"].state["thing"] = object()
    old.train()
    assert "no peer can join this run: cannot publish extra.box.thing" in caplog.text
    with pytest.raises(p2psync.NoStateError, match="extra.box.thing"):
        joiner.fetch(donor.ticket)
    old.extra["box"].state.clear()
    old.train()
    assert joiner.fetch(donor.ticket).step == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state.update(param_groups=[]),
        lambda state: state.update(param_groups=None),
        lambda state: state.pop("state"),
        lambda state: state["param_groups"].append(state["param_groups"][0]),
        lambda state: state["param_groups"][0].pop("lr"),
        lambda state: state["param_groups"][0]["params"].reverse(),
        lambda state: state["param_groups"][1].update(params=[[]] * 5),
        lambda state: state["state"].update({0: 3}),
    ],
)
def test_a_malformed_optimizer_state_is_refused_with_nothing_changed(donor, joiner, spoil):
    Run(donor, 0).train()
    state = joiner.fetch(donor.ticket).state
    spoil(state["optimizer"])
    donor.unpublish()
    donor.publish(state)
    new = Run(joiner, 1)
    before = new.state()
    with pytest.raises(p2psync.ProtocolError, match="invalid training state"):
        new.sync.load(donor.ticket)
    assert_same(new.state(), before)


def test_an_object_that_will_not_take_its_own_state_back_stops_the_serving(make_node, joiner):
    class Broken(Box):
        def load_state_dict(self, state):
            raise ValueError("never")

    old, new = (Run(make_node(), seed, extra=lambda model: {"broken": Broken()}) for seed in range(2))
    with pytest.raises(p2psync.StateMismatchError, match="refused its own earlier state"):
        new.sync.load(old.node.ticket)
    with pytest.raises(p2psync.StalledError):
        joiner.fetch(new.node.ticket, timeout=0.5)
