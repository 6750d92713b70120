"""When a channel compresses."""

import torch

from p2psync._channel.coder import Coder
from p2psync._codec import Element

DATA = memoryview(torch.zeros(10_000).numpy()).cast("B")


def encodes(coder):
    return len(coder.encode(DATA, Element(4, floating=True))) < len(DATA)


def after(sent, crowd, spent=0.0, near=True):
    coder = Coder("auto")
    coder.is_wanted, coder.spent, coder.is_near = True, spent, near
    coder.observe(sent, 1.0, crowd=crowd, saturated=True)
    return coder


def test_a_fast_link_is_not_taken_for_slow_because_several_channels_share_it():
    assert encodes(after(60_000_000, crowd=1))
    assert not encodes(after(60_000_000, crowd=3))


def test_the_codec_rests_when_it_is_what_slows_the_link_and_is_tried_again_later():
    assert encodes(after(20_000_000, crowd=3, spent=0.1))
    assert encodes(after(20_000_000, crowd=3, spent=0.3, near=False))
    coder = after(20_000_000, crowd=3, spent=0.3)
    assert not encodes(coder)
    coder.observe(0, 60.0, crowd=3, saturated=False)  # between two rounds
    assert not encodes(coder)
    coder.observe(220_000_000, 11.0, crowd=3, saturated=True)
    assert encodes(coder)
