"""Which lanes a channel takes for its own."""

import pytest

from p2psync._channel import Channel
from p2psync._channel.dispatch import Sender
from p2psync._errors import NoStateError
from p2psync._options import Settings
from p2psync._wire.messages import Attach

LAST, THIS, NEXT = (Attach(bytes([number]) * 8, b"", True, "auto") for number in range(3))


def test_a_late_lane_from_the_peers_last_job_does_not_shut_out_this_one():
    channel = Channel(lambda *_: None, Settings(), None)
    channel.attach(LAST)
    inbox = channel.attach(THIS)
    channel._dispatcher.confirm(Sender(channel._dispatcher), 0, 0)  # it has spoken
    with pytest.raises(NoStateError, match="started afresh"):
        channel.attach(NEXT)
    assert channel.attach(THIS) is inbox


def test_a_channel_that_outlives_its_peer_counts_restarts_and_forgets_what_had_arrived():
    channel = Channel(lambda *_: None, Settings(), None, outlives_peer=True)
    inbox = channel.attach(THIS)
    channel._dispatcher.confirm(Sender(channel._dispatcher), 0, 0)
    assert channel.attach(THIS) is inbox and channel.restarts == 0
    assert channel.attach(NEXT) is not inbox and channel.restarts == 1
