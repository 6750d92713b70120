"""`attach(..., average=True)`, with a fast member and a slow one. An epoch has seven steps."""

import itertools

import lightning
import pytest
from transformers import Trainer, TrainingArguments

import p2psync
from tests.frameworks.averaging_peer import PEAK, STEPS, AveragingPeer
from tests.frameworks.lightning_peer import QUIET, loader_of, module_of
from tests.frameworks.trainer_peer import Model, forget_accelerate
from tests.training.sides import sides_of


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    yield from sides_of(AveragingPeer, tmp_path_factory)


@pytest.mark.parametrize(
    ("framework", "ranks", "options"),
    [
        ("trainer", (2, 2), {}),
        ("lightning", (2, 1), {"seeded": True}),
        ("lightning", (1, 2), {}),
        pytest.param("trainer", (1, 1), {"use_cpu": False, "fp16": True}, marks=pytest.mark.gpu),
        pytest.param("lightning", (1, 1), {"accelerator": "cuda", "precision": "bf16-mixed"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_members_share_a_schedule_and_save_one_model(side, request, framework, ranks, options):
    if request.node.get_closest_marker("gpu"):
        request.getfixturevalue("real_gpu")
    founder, joiner = side(ranks[0]), side(ranks[1], "other")
    founder.start("average", framework, None, **options)
    joiner.start("average", framework, founder.receive()[0], **options)
    slow, fast = joiner.results(), founder.results()
    for rank in (*fast, *slow):
        assert rank["has_company"] and all("waiting for" in warning for warning in rank["warnings"])
        assert rank["model"] == fast[0]["model"] and rank["saved"] in (rank["model"], None)
        rates = [(rate, PEAK * (1 - before / STEPS)) for _, before, rate, _ in rank["trace"]]
        # What a round adds to run_step reaches the schedule with the next step.
        assert all(due - 1e-9 <= rate for rate, due in rates)
        assert all(rate <= due + 1e-9 for (_, due), (rate, _) in itertools.pairwise(rates))
    assert fast[0]["saved"] and slow[0]["saved"]
    step, run_step, *_ = slow[0]["trace"][-1]
    assert step < run_step <= STEPS and step < STEPS - 5
    theirs = {step: batch for step, _, _, batch in fast[0]["trace"]}
    same = [theirs[step] == batch for step, _, _, batch in slow[0]["trace"]]
    assert sum(same) < len(same) / 2


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_slow_members_checkpoint_resumes_at_the_groups_step(side, framework):
    (trace,) = side(1).resume(framework)
    assert [(step, run_step) for step, run_step, *_ in trace] == [(7 + n, STEPS - 5 + n) for n in range(5)]
    assert [rate for _, _, rate, _ in trace] == pytest.approx([PEAK * (5 - n) / STEPS for n in range(5)])


def test_a_sharded_model_is_refused_by_name(side):
    assert all("FSDP2" in message for message in side(2).sharded())


def test_what_would_undo_the_merge_is_refused_by_name(make_node, tmp_path):
    forget_accelerate()
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "use_cpu": True}
    trainer = Trainer(Model(0), TrainingArguments(str(tmp_path), **best), eval_dataset=[{}])
    with pytest.raises(ValueError, match="load_best_model_at_end"):
        p2psync.transformers.attach(trainer, make_node(), average=True)
    with pytest.raises(ValueError, match="min_epochs"):
        p2psync.lightning.attach(lightning.Trainer(accelerator="cpu", min_epochs=2, **QUIET), make_node(), average=True)
    with pytest.raises(ValueError, match="WeightAveraging"):
        ema = lightning.Trainer(accelerator="cpu", callbacks=[lightning.pytorch.callbacks.WeightAveraging()], **QUIET)
        p2psync.lightning.attach(ema, make_node(), average=True)
    trainer, module = lightning.Trainer(accelerator="cpu", max_epochs=1, **QUIET), module_of(lightning.pytorch, 0)
    module.automatic_optimization = False
    p2psync.lightning.attach(trainer, make_node(), average=True)
    with pytest.raises(TypeError, match="automatic_optimization"):
        trainer.fit(module, loader_of("plain"))
