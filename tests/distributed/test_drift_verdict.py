"""The verdict on two samples, and what it says of two commands."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch

from p2psync._errors import ProtocolError
from p2psync.distributed._drift import command, sample
from p2psync.distributed._drift.verdict import judge
from p2psync.distributed._drift.watch import Reductions, Watch, is_due


class Replica:
    """A rank's optimizer, whose gradients come from an all-reduce that the test stands in for."""

    def __init__(self, rank, kind=torch.optim.AdamW, dtype=torch.float32, **options):
        torch.manual_seed(0)
        self.parameters = [torch.nn.Parameter(torch.randn(size).mul(0.02).to(dtype)) for size in (300, 40, 5, 1)]
        self.optimizer = kind(self.parameters, **{"lr": 1e-3} | options)
        self.rank, self.watch, self.group = rank, Watch(self.optimizer), Reductions(b"all", (0, 1))

    def step(self, gradients):
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient.to(parameter.dtype, copy=True)
        self.group.calls, self.group.values = self.group.calls + 1, self.group.values + 346
        self.watch.before_step(self.optimizer)
        self.optimizer.step()
        draft = self.watch.after_step(self.optimizer, [self.group])
        return draft and sample.decode(sample.encode(next(draft.samples(self.rank, {}))[1]))


def verdicts(one, other, steps, meddle=lambda step, gradients: gradients):
    for step in range(1, steps + 1):
        gradients = [torch.randn(parameter.shape) for parameter in one.parameters]
        others = meddle(step, gradients)
        first, second = one.step(gradients), other.step(others)
        if first and (verdict := judge(first, second)):
            yield step, verdict


@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [
        (torch.optim.AdamW, {}, torch.float32),
        (torch.optim.AdamW, {}, torch.bfloat16),
        (torch.optim.SGD, {"momentum": 0.9}, torch.float32),
    ],
)
def test_two_kernels_for_one_optimizer_raise_no_alarm(kind, options, dtype):
    pair = [Replica(rank, kind, dtype, weight_decay=0.1, fused=bool(rank), **options) for rank in range(2)]
    assert not list(verdicts(*pair, 400, lambda _, gradients: [each * (1 + 2e-7) for each in gradients]))
    assert not torch.equal(pair[0].parameters[0], pair[1].parameters[0])


def test_a_small_change_is_noticed_late_in_a_run():
    one, other = Replica(0, torch.optim.SGD), Replica(1, torch.optim.SGD)

    def meddle(step, gradients):
        if step == 2:  # far enough to hide the change from a comparison with the start
            for parameter in (*one.parameters, *other.parameters):
                parameter.data += 1
        other.parameters[1].data += 0.005 * (step == 900)
        return gradients

    step, verdict = next(verdicts(one, other, 1200, meddle))
    assert step == 1024 and "1 parameter moved differently" in verdict and "shape [40]" in verdict


@pytest.mark.parametrize("value", [0.0, 1.0, float("inf"), float("nan")])
def test_gradients_that_would_agree_anyway_prove_nothing(value):
    pair = Replica(0, lr=0.1), Replica(1, lr=0.2)
    for _ in range(3):
        assert judge(*(each.step([torch.full_like(p, value) for p in each.parameters]) for each in pair)) is None


def test_samples_grow_rare_but_never_stop():
    due = [step for step in range(1, 5000) if is_due(step)]
    assert due[:10] == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32] and max(np.diff(due)) == 128 and len(due) < 70


def test_a_watch_keeps_no_model_alive():
    replica = Replica(0)
    replica.step([torch.randn_like(parameter) for parameter in replica.parameters])
    watch, references = replica.watch, [weakref.ref(each) for each in (replica.optimizer, *replica.parameters)]
    del replica
    gc.collect()
    assert watch.last_draft() and not any(reference() is not None for reference in references)


@pytest.mark.parametrize(
    "changes",
    [{"groups": (0, 0, 0, last)} for last in (1, False)]
    + [{"packed_values": b""}, {"since": 3}, {"sizes": ()}, {"sharded": ()}],
)
def test_a_sample_whose_parts_do_not_fit_is_refused(changes):
    replica = Replica(0)
    good = replica.step([torch.randn_like(parameter) for parameter in replica.parameters])
    with pytest.raises(ProtocolError):
        sample.decode(sample.encode(dataclasses.replace(good, **changes)))


def differences(first, second):
    return list(
        command.differences(0, command.describe(None, first.split()), 1, command.describe(None, second.split()))
    )


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        ("--lr 1e-4 --bf16", "--bf16 --lr=2e-4", ["--lr is 1e-4 on rank 0 and 2e-4 on rank 1"]),
        ("--shift -1 --out a", "--shift -2 --out a", ["--shift is -1 on rank 0 and -2 on rank 1"]),
        ("--max_new_tokens 5", "--max_new_tokens 6", ["--max_new_tokens is 5 on rank 0 and 6 on rank 1"]),
        ("optim.lr=0.1", "optim.lr=0.2", ["optim.lr is 0.1 on rank 0 and 0.2 on rank 1"]),
        ("--resume out/9", "", ["only rank 0 has --resume"]),
        ("--url https://me:hunter2@host", "--url https://host", ["--url differs"]),
        ("--password 1234", "--password 4321", ["--password differs"]),
        ("--api-key --hunter2", "--api-key hunter=3", ["--api-key differs"]),
        ("hunter2 aHVudGVy== 1234", "hunter3 aHVudGVy== 1234", ["argument 1 differs"]),
        ("-phunter2", "-phunter3", ["argument 1 differs"]),
    ],
)
def test_arguments_are_named_and_only_plain_numbers_are_shown_or_sent(first, second, said):
    assert differences(first, second) == said
    assert not any(secret in repr(command.describe(None, first.split())) for secret in ("hunter", "aHVud", "1234"))


def test_a_config_that_differs_under_the_same_name_is_named(tmp_path):
    described = []
    for text in ("lr: 0.1", "lr: 0.2"):
        (tmp_path / "run.yaml").write_text(text)
        described.append(command.describe(None, ["--config", str(tmp_path / "run.yaml")]))
    assert list(command.differences(0, described[0], 1, described[1])) == ["the file that --config names differs"]
