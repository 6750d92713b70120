"""Whatever interrupts a load, at whichever step, the target ends all old or all new."""

import copy
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import p2psync
from p2psync._format import tree
from p2psync._node import api
from p2psync._staging import Stager
from p2psync._training import replica
from tests.training.runs import Box

PACKAGE = Path(p2psync.__file__).parent
WATCHED = (str(PACKAGE / "_delivery"), str(PACKAGE / "_training"), __file__)


class Injected(Exception):
    pass


class Noted(nn.Linear):
    note = 0.0

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def module(seed):
    torch.manual_seed(seed)
    model = Noted(2, 2)
    model.note = float(seed)
    return model


def fingerprint(state):
    def plain(leaf):
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.dequantize() if leaf.is_quantized else leaf.to_dense()
        return leaf.tolist() if isinstance(leaf, torch.Tensor | np.ndarray) else copy.deepcopy(leaf)

    return {path: plain(leaf) for path, leaf in tree.leaves(state)}


class Into:
    def __init__(self, node, seed):
        self.node, self.model = node, module(seed)
        values = torch.full((2, 2), seed + 1.0)
        quantized = torch.quantize_per_tensor(values, 0.5, 0, torch.qint8)
        self.more = [values.to_sparse(), quantized, np.full(2, seed), values]

    def state(self):
        return {"model": self.model.state_dict(), "more": self.more}

    def serve(self):
        self.node.publish(self.state())

    def load(self, ticket):
        self.node.fetch(ticket, into={"model": self.model, "more": self.more})


class Replica(Into):
    def state(self):
        return {"weight": self.model.weight.detach(), "more": self.more[:2]}

    def serve(self):
        self.node.publish(replica.wrap(self.state()))

    def load(self, ticket):
        api.of(self.node).fetch(api.Request(peers=[ticket], destination=replica.Recovery(self.state())))


class Training:
    def __init__(self, node, seed):
        self.model, self.anchor = module(seed), torch.full((2,), float(seed), requires_grad=True)
        self.optimizer = torch.optim.SGD([*self.model.parameters(), self.anchor], 0.1 + seed, momentum=0.9)
        for parameter in (self.model.weight, self.model.bias)[: seed + 1]:  # the joiner lacks one momentum
            self.optimizer.state[parameter]["momentum_buffer"] = torch.full_like(parameter, seed)
        self.box = Box(seed=torch.tensor(seed))
        self.sync = p2psync.TrainingSync(
            node, model=self.model, optimizer=self.optimizer, extra={"box": self.box}, step=seed
        )

    def state(self):
        return [*(part.state_dict() for part in (self.model, self.optimizer, self.box)), self.anchor, self.sync.step]

    def serve(self):
        pass

    def load(self, ticket):
        self.sync.load(ticket)


def traced(load, ticket, visit):
    """Call `visit` with each line of ours that the load is about to run in this thread."""

    def line(frame, event, _):
        if event == "line":
            visit((frame.f_code, frame.f_lineno))
        return line

    sys.settrace(lambda frame, *_: line if frame.f_code.co_filename.startswith(WATCHED) else None)
    try:
        load(ticket)
    finally:
        sys.settrace(None)


@pytest.fixture
def preemption():
    def handler(*_):
        raise Injected

    before = signal.signal(signal.SIGTERM, handler)
    yield lambda: signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, before)


def fail():
    raise Injected


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("front", [Into, Replica, Training])
@pytest.mark.parametrize("fault", ["signal", "exception"])
def test_no_step_of_a_load_can_tear_the_target(donor, joiner, preemption, monkeypatch, front, fault):
    """A signal may come at any line. An exception may come until the copy, after which nothing is left to raise one."""
    theirs = front(donor, 1)
    theirs.serve()
    old, new = fingerprint(front(joiner, 0).state()), fingerprint(theirs.state())
    lines, copy_began, scatter = [], [], Stager.scatter

    def noting(self, *arguments):
        if sys.gettrace():
            copy_began.append(len(lines))
        scatter(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Stager, "scatter", noting)
        ours = front(joiner, 0)
        traced(ours.load, donor.ticket, lambda at: at[0] is noting.__code__ or lines.append(at))
    inject, outcomes = preemption if fault == "signal" else fail, set()
    for place in dict.fromkeys(lines if fault == "signal" else lines[: copy_began[0]]):
        ours, pending = front(joiner, 0), [place]

        def visit(here, pending=pending):
            if pending and here == pending[0]:
                pending.clear()
                inject()

        with pytest.raises((Injected, p2psync.StateMismatchError)):
            traced(ours.load, donor.ticket, visit)
        after = fingerprint(ours.state())
        assert after in (old, new), place
        outcomes.add("old" if after == old else "new")
    assert outcomes == ({"old", "new"} if fault == "signal" else {"old"})
