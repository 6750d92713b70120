"""The codec's newer deltas, between nodes."""

import pytest
import torch

from p2psync._codec import Codec
from p2psync._wire import features
from tests.support import assert_same


@pytest.mark.parametrize(("negotiated", "expected"), [(True, {4, 5}), (False, {2, 3})])
def test_numeric_deltas_go_only_to_a_peer_that_names_them(make_node, monkeypatch, negotiated, expected):
    if not negotiated:
        monkeypatch.setattr(features, "offered", frozenset)
    donor, joiner = make_node(compression="on"), make_node(listen=None)
    before, step = torch.randn(2, 1 << 20, generator=torch.Generator().manual_seed(0)) / 50
    donor.publish(target := {"sparse": before.bfloat16(), "dense": before.clone()}, step=1)
    joiner.fetch(donor.ticket, into=target)

    methods, decode = set(), Codec.decode
    monkeypatch.setattr(Codec, "decode", lambda self, data, *rest: methods.add(data[0]) or decode(self, data, *rest))
    after = before + 5e-5 * step
    donor.publish(state := {"sparse": after.bfloat16(), "dense": after}, step=2)
    joiner.fetch(donor.ticket, into=target)
    assert_same(target, state)
    assert methods == expected
