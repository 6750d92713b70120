"""Which lanes a channel takes for its own."""

import types

import pytest

from p2psync._channel import Channel
from p2psync._channel.outbox import Load
from p2psync._errors import NoStateError
from p2psync._options import Settings
from p2psync._wire.messages import Attach

LAST, THIS, NEXT = (Attach(bytes([number]) * 8, b"", True, True) for number in range(3))


def test_a_late_lane_from_the_peers_last_job_does_not_shut_out_this_one():
    channel = Channel(lambda *_: None, Settings(), None)
    channel.attach(LAST)
    inbox = channel.attach(THIS)
    channel.confirm(types.SimpleNamespace(load=Load(), takes_pieces=True), 0)  # it has spoken
    with pytest.raises(NoStateError, match="started afresh"):
        channel.attach(NEXT)
    assert channel.attach(THIS) is inbox
