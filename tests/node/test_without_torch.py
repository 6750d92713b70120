"""A node neither imports torch nor needs it until it meets a tensor."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from p2psync import SyncError
from p2psync._format import manifest
from p2psync._format.dtypes import BY_NAME
from p2psync._format.slots import Run
from tests.support import without_torch

PRELUDE = """
import os, sys, p2psync
ticket = os.environ["TICKET"]
node = p2psync.Node(listen="127.0.0.1:0")
"""


def run(script, donor, **variables):
    environment = {**os.environ, "TICKET": donor.ticket, **variables}
    done = subprocess.run([sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_bytes_and_arrays_travel_where_torch_is_absent_and_tensors_name_the_line_to_run(donor, tmp_path):
    donor.publish({"text": b"ab" * 10_000, "array": np.arange(5.0), "weight": torch.ones(3)})
    donor.publish([torch.Size([2])], name="size")
    script = """
state = node.fetch(ticket, include=["text", "array"]).state
node.publish(state)
with node.subscribe(node.ticket) as subscription:
    subscription.wait()
    again = subscription.apply().state
assert again["text"] == b"ab" * 10_000 and again["array"].tolist() == [0, 1, 2, 3, 4]
for options in ({}, {"name": "size"}, {"into": state}):
    try:
        node.fetch(ticket, **options)
    except p2psync.SyncError as error:
        print(error)
"""
    errors = run(script, donor, **without_torch(tmp_path)).splitlines()
    assert len(errors) == 3 and all(error.endswith("pip install torch") for error in errors)


def test_torch_is_imported_only_when_a_tensor_is_met(donor):
    donor.publish({"text": b"ab" * 10_000, "weight": torch.nn.Parameter(torch.ones(2))})
    script = """
node.publish(node.fetch(ticket, include="text").state)
assert "torch" not in sys.modules
node.publish(node.fetch(ticket).state)
weight = node.fetch(node.ticket).state["weight"]
print(type(weight).__name__, weight.tolist())
"""
    assert run(script, donor) == "Parameter [1.0, 1.0]\n"


def test_a_node_that_opens_beside_torch_imports_nothing_later(donor):
    donor.publish({"weight": torch.ones(300_000), "array": np.ones(3), "text": bytes(10_000)})
    script = """
import torch
node = p2psync.Node(listen="127.0.0.1:0")
before = set(sys.modules)
state = node.fetch(ticket).state
node.publish(state)
node.fetch(node.ticket, into=state)
next(node.follow([node.ticket, ticket], into=state))
node.compare(ticket, state)
print(sorted(set(sys.modules) - before))
"""
    assert run(script, donor) == "[]\n"


def test_a_torch_that_is_too_old_is_refused_by_name(make_node, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu124")
    with pytest.raises(SyncError, match="2.6 or later, and this is 2.5.1"):
        make_node()


def test_a_run_of_bytes_travels_exactly_as_a_tensor_does(donor, joiner):
    tensors = [torch.randn(size, 4).to(dtype) for size in (3, 300_000, 0) for dtype in (torch.bfloat16, torch.int64)]
    runs = [
        Run(BY_NAME[str(t.dtype)[6:]], tuple(t.shape), memoryview(t.view(torch.uint8).numpy().tobytes()))
        for t in tensors
    ]
    assert manifest.draft(runs)[:2] == manifest.draft(tensors)[:2]
    donor.publish(runs)
    assert joiner.compare(donor.ticket, tensors) == joiner.compare(donor.ticket, runs) == []


def test_our_dtypes_are_torchs():
    for dtype in filter(lambda value: isinstance(value, torch.dtype), vars(torch).values()):
        ours = BY_NAME[str(dtype).removeprefix("torch.")]
        for field in ("itemsize", "is_floating_point", "is_complex"):
            assert getattr(ours, field) == getattr(dtype, field), dtype
