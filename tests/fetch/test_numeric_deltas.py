"""The codec's numeric deltas, between nodes."""

import torch

from p2psync._codec import Codec
from tests.support import assert_same


def test_a_small_step_travels_as_numeric_deltas(make_node, monkeypatch):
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
    assert methods == {4, 6}
