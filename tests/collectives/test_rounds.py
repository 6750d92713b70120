"""Averaging rounds between real nodes, without hivemind."""

import concurrent.futures
import functools
import secrets

import pytest
import torch

from p2psync._collectives.averaging.chunks import Exact, Round, TensorPart, cut
from p2psync._collectives.averaging.member import Member, Outcome
from p2psync._collectives.averaging.reducer import Reducer
from p2psync._node import api

PART = 1 << 17


class Group:
    def __init__(self, nodes):
        self.cores = {b"%d" % number: api.of(node) for number, node in enumerate(nodes)}
        self.members = {}
        for name, core in self.cores.items():
            dial = functools.partial(self._dialer, name)
            parts = core.network, core.server, core.stager, core.settings
            self.members[name] = Member("averaging", *parts, Reducer(lambda _: True), dial)

    def _dialer(self, name, other):
        return self.cores[name].dialer(self.cores[other].ticket(self.members[other].grant(name)))

    def average(self, tensors, timeout=None):
        """A member whose tensor is None stays away."""
        round_id = secrets.token_bytes(16)

        def take_part(name, tensor):
            spans = [cut(map(TensorPart, span.split(PART))) for span in tensor.chunk(len(self.cores))]
            round_ = Round(round_id, name, dict(zip(self.cores, spans, strict=True)), 1.0, 1, Exact(), timeout, timeout)
            self.cores[name].run(functools.partial(self.members[name].average, round_, outcome := Outcome()))
            return outcome

        with concurrent.futures.ThreadPoolExecutor(len(tensors)) as pool:
            pairs = [pair for pair in zip(self.cores, tensors, strict=True) if pair[1] is not None]
            return [call.result() for call in [pool.submit(take_part, *pair) for pair in pairs]]


def gradients(count, size=3 << 19):
    return [torch.randn(size, generator=torch.Generator().manual_seed(seed)) for seed in range(count)]


def test_every_member_ends_with_the_mean_and_its_figures(make_node):
    group = Group([make_node(compression="off") for _ in range(3)])
    for _ in range(2):
        mean = torch.stack(tensors := gradients(3)).mean(0)
        outcomes = group.average(tensors)
        torch.testing.assert_close(tensors[0], mean)
        assert torch.equal(tensors[0], tensors[1]) and torch.equal(tensors[0], tensors[2])
        for outcome in outcomes:
            assert outcome.averaged_share == 1 and len(outcome.members) == 2
            for figures in outcome.members.values():
                assert figures.path == "direct" and not figures.failures
                assert figures.received_bytes > 2 / 3 * mean.nbytes and figures.sent_bytes > mean.nbytes / 3


def test_the_codec_saves_bytes_and_changes_no_bit(make_node):
    results, received = [], []
    for mode in ("off", "on"):
        results.append(tensors := [tensor.bfloat16().float() for tensor in gradients(2)])
        outcomes = Group([make_node(compression=mode) for _ in tensors]).average(tensors)
        received.append(outcomes[0].members[b"1"].received_bytes)
    assert all(map(torch.equal, *results))
    assert received[1] < 0.75 * tensors[0].nbytes < received[0]


def test_a_member_that_stays_away_is_named_and_its_span_is_not_counted(make_node):
    tensors = gradients(2)
    for outcome in Group([make_node() for _ in range(3)]).average([*tensors, None], timeout=2):
        absent = outcome.members.pop(b"2")
        (present,) = outcome.members.values()
        assert outcome.averaged_share == pytest.approx(2 / 3)
        assert "left 100% of its part unaveraged" in absent.failures[0] and absent.waited > 1 and not present.failures
