"""Trainer and Accelerate. An epoch has four steps, the last of them short."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate import Accelerator
from transformers import Trainer, TrainerCallback, TrainingArguments

import p2psync
from p2psync._node import api
from tests.frameworks.peers import assert_joins, data, join_at
from tests.frameworks.trainer_peer import Model, TrainerPeer, forget_accelerate
from tests.support import wait_until
from tests.training.runs import Box, Run
from tests.training.sides import sides_of


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    yield from sides_of(TrainerPeer, tmp_path_factory)


@pytest.fixture
def pair(side):
    return side(1), side(1, "other")


@pytest.mark.parametrize("loop", ["trainer", "accelerate"])
def test_a_joiner_stays_bit_identical_from_any_step_of_an_epoch(pair, loop):
    assert_joins(*pair, holds=[0, 1, 3, 4, 6, 8], loop=loop)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("loop", ["trainer", "accelerate"])
def test_a_donor_that_keeps_stepping_is_joined(side, loop, ranks):
    assert_joins(side(ranks), side(ranks, "other"), loop=loop)


@pytest.mark.parametrize("when", [{"eval_strategy": "epoch"}, {"eval_strategy": "steps", "eval_steps": 3}], ids=str)
def test_evaluations_draw_the_same_numbers_and_step_the_same_plateau(pair, when):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}
    plateau["lr_scheduler_kwargs"] = {"patience": 0, "threshold": 0.5, "factor": 0.9}
    assert_joins(*pair, holds=[0, 3, 4, 5, 12], **when, **plateau, eval_on_start=True)


def test_other_data_settings_are_pointed_out_once(pair):
    other = {"per_device_train_batch_size": 2, "max_grad_norm": 0.5, "learning_rate": 0.5}
    _, [[(digests, warnings)]] = join_at(*pair, holds=[5], joiner=other)
    assert min(digests) == 6
    taken_over, kept = warnings
    assert "learning_rate is 0.01 there and 0.5 here" in taken_over
    assert "train_batch_size is 4 there and 2 here" in kept and "max_grad_norm is 1.0 there and 0.5 here" in kept


@pytest.fixture
def trainer(tmp_path):
    forget_accelerate()
    args = TrainingArguments(tmp_path, use_cpu=True, max_steps=3, report_to=[], save_strategy="no")
    yield lambda kind=Trainer: kind(Model(0), args, train_dataset=[{"x": x, "labels": x} for x in data()[:24]])
    forget_accelerate()


def test_a_joiner_of_a_finished_run_takes_no_further_step(trainer, donor, joiner):
    old, new = trainer(), trainer()
    p2psync.transformers.attach(old, donor)
    old.train()
    attachment = p2psync.transformers.attach(new, joiner, join=donor.ticket)
    assert new.train().global_step == attachment.last_report.step == 3
    assert all(map(torch.equal, old.model.parameters(), new.model.parameters()))


def test_a_joiner_waits_for_a_peer_that_has_yet_to_begin(trainer, donor, joiner, caplog):
    old, new = trainer(), trainer()
    p2psync.transformers.attach(old, donor)
    attachment = p2psync.transformers.attach(new, joiner, join=donor.ticket, timeout=60)
    with ThreadPoolExecutor() as threads:
        joining = threads.submit(new.train)
        wait_until(lambda: "Waiting for it to begin training" in caplog.text)
        old.train()
        assert joining.result().global_step == 3 and attachment.last_report


def test_a_finished_run_gives_its_last_step_although_an_earlier_snapshot_is_held(trainer, donor, joiner, make_node):
    class Abandon(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                api.of(make_node()).reserve(api.Request(peers=[donor.ticket]))

    p2psync.transformers.attach(old := trainer(), donor)
    old.add_callback(Abandon())
    old.train()
    assert joiner.fetch(donor.ticket).step == 3


def test_a_donor_whose_state_cannot_travel_is_told_as_it_attaches(trainer, donor):
    class Opaque(torch.Tensor):
        pass

    old = trainer()
    with pytest.raises(p2psync.UnsupportedValueError, match="extra.box.thing"):
        p2psync.transformers.attach(old, donor, extra={"box": Box(thing=object())})
    with pytest.raises(TypeError, match="extra.rate needs state_dict"):
        p2psync.transformers.attach(old, donor, extra={"rate": 0.5})
    old.model.register_buffer("table", torch.ones(1).as_subclass(Opaque))
    with pytest.raises(p2psync.UnsupportedValueError, match="model.table"):
        p2psync.transformers.attach(old, donor)


def test_what_has_no_state_yet_is_looked_at_as_training_begins(trainer, donor):
    old, box = trainer(), Box()
    del box.state
    extra = {"box": box, "lazy": torch.nn.LazyLinear(1), "meta": torch.nn.Linear(1, 1, device="meta")}
    p2psync.transformers.attach(old, donor, extra=extra)
    box.state = {"thing": object()}
    extra["lazy"](torch.ones(1))
    extra["meta"].to_empty(device="cpu")
    with pytest.raises(p2psync.UnsupportedValueError, match="extra.box.thing"):
        old.train()
    assert old.state.global_step == 0


def test_mistakes_and_a_missing_hook_are_named_at_once(trainer, donor, monkeypatch):
    with pytest.raises(p2psync.UnreachableError, match="neither a ticket nor an address"):
        p2psync.transformers.attach(trainer(), donor, join="nonsense")
    with pytest.raises(TypeError, match="must be a transformers.Trainer"):
        p2psync.transformers.attach(donor, trainer())
    with monkeypatch.context() as older, pytest.raises(TypeError, match="transformers 5.3 or later, and this is 5.2.0"):
        older.setattr(p2psync.transformers.transformers, "__version__", "5.2.0")
        p2psync.transformers.attach(trainer(), donor, join=donor.ticket)
    monkeypatch.delattr(Trainer, "_run_epoch")
    with pytest.raises(TypeError, match="lacks the _run_epoch"):
        p2psync.transformers.attach(trainer(), donor, join=donor.ticket)
    p2psync.transformers.attach(serving := trainer(), donor)
    with pytest.raises(ValueError, match="attached already"):
        p2psync.transformers.attach(serving, donor)


@pytest.mark.usefixtures("trainer")
def test_accelerates_wrapper_neither_hides_nor_changes_an_optimizers_class(make_node):
    def run(seed, kind, wrapped):
        def optimizer(model):
            bare = kind(model.parameters())
            return Accelerator(cpu=True).prepare(bare) if wrapped else bare

        return Run(make_node(), seed, optimizer=optimizer, scheduler=None)

    old = run(0, torch.optim.AdamW, True).train(2)
    with pytest.raises(p2psync.StateMismatchError, match="optimizer is AdamW at the peer, and SGD here"):
        run(1, torch.optim.SGD, True).sync.load(old.node.ticket)
    bare = run(1, torch.optim.AdamW, False)
    bare.sync.load(old.node.ticket)
    assert all(map(torch.equal, old.train().model.parameters(), bare.train().model.parameters()))


@pytest.mark.gpu
@pytest.mark.usefixtures("real_gpu")
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_on_a_gpu_in_mixed_precision(side, precision):
    options = {precision: True, "use_cpu": False, "optim": "adamw_torch_fused"}
    assert_joins(side(1, precision), side(1, f"other {precision}"), holds=[1, 4], **options)
