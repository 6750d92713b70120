"""An optimizer's state lies in the joiner's memory as it did in the donor's."""

import itertools

import pytest
import torch
from torch import nn

import p2psync
from p2psync._format import tree
from p2psync._node import api
from p2psync._training import replica
from tests.support import assert_same
from tests.training.runs import Box


def laid_out(order, shape=(2, 3, 4)):
    return torch.empty_permuted(shape, order).normal_()


def statistics():
    return {
        "like the weight": laid_out((0, 1), (4, 4)),
        "Q": [laid_out((1, 0), (4, 4)), {"deep": (laid_out((1, 0), (3, 5)), laid_out((2, 1, 0), (3, 1, 5)))}],
        "all orders": [laid_out(order) for order in itertools.permutations(range(3))],
    }


def strides_of(state):
    return {path: leaf.stride() for path, leaf in tree.leaves(state)}


class SavesItself(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict()


def run(node, state, kind=torch.optim.SGD, order=(0, 1)):
    model = nn.ParameterList([laid_out(order, (4, 4))])
    optimizer, box = kind(model.parameters()), Box(**state)
    optimizer.state[model[0]].update(state)
    sync = p2psync.TrainingSync(node, model=model, optimizer=optimizer, extra={"box": box})
    return sync, lambda: optimizer.state[model[0]], box


@pytest.mark.parametrize("kind", [torch.optim.SGD, SavesItself])
@pytest.mark.parametrize("held", ["nothing", "row-major", "the same"])
def test_nested_state_keeps_any_dense_layout(donor, joiner, kind, held):
    theirs = statistics()
    run(donor, theirs, kind)
    ours = {"nothing": {}, "row-major": tree.map_leaves(statistics(), lambda _, t: t.contiguous())}
    sync, state, box = run(joiner, before := ours.get(held, statistics()), kind)
    sync.load(donor.ticket)
    for loaded in (state(), box.state):
        assert_same(loaded, theirs)
        assert strides_of(loaded) == strides_of(theirs)
    if held == "the same" and kind is torch.optim.SGD:
        assert state()["Q"][0] is before["Q"][0]


def test_only_what_lay_as_its_parameter_follows_a_parameter_that_lies_otherwise(donor, joiner):
    run(donor, {"moment": laid_out((1, 0), (4, 4)), "own": laid_out((0, 1), (4, 4))}, order=(1, 0))
    for order, moment in [((0, 1), (4, 1)), ((1, 0), (1, 4))]:
        sync, state, _ = run(joiner, {}, order=order)
        sync.load(donor.ticket)
        assert strides_of(state()) == {("moment",): moment, ("own",): (4, 1)}


def test_state_with_gaps_or_overlaps_arrives_dense(donor, joiner):
    run(donor, theirs := {"gaps": torch.randn(6, 6)[::2, ::3].t(), "expanded": torch.randn(3).expand(5, 3)})
    sync, state, _ = run(joiner, {})
    sync.load(donor.ticket)
    assert_same(state(), theirs)
    assert all(tensor.is_contiguous() for tensor in state().values())


@pytest.mark.parametrize("strides", [(1 << 40, 1, 1), (0, 0, 0), (1, 1, 1), (1, 1 << 40, 3), (1, 3), (-1, 1, 3), "abc"])
def test_invalid_strides_are_refused(donor, joiner, strides):
    run(donor, {"Q": laid_out((2, 1, 0), (3, 1, 5))})
    state = joiner.fetch(donor.ticket).state
    state["training_sync"]["parts"]["optimizer"]["strides"]["state.0.Q"] = strides
    donor.unpublish()
    donor.publish(state)
    with pytest.raises(p2psync.ProtocolError, match="invalid training state"):
        run(joiner, {})[0].load(donor.ticket)


def test_a_replica_that_heals_gets_the_strides_too(donor, joiner):
    donor.publish(replica.wrap(theirs := statistics()))
    got = api.of(joiner).fetch(api.Request(peers=[donor.ticket], destination=replica.Recovery(None)))
    assert_same(got.state, theirs)
    assert strides_of(got.state) == strides_of(theirs)
