"""Which lane gets the next piece."""

from p2psync._channel.dispatch import Dispatcher, Sender
from p2psync._channel.outbox import Loan, Outgoing
from tests.support import MIB


def near_channel(sizes):
    dispatcher = Dispatcher("off", tuple)
    dispatcher.is_open = dispatcher.outbox.is_near = True
    dispatcher.lanes = 2
    dispatcher.outbox.note_round_trip(1e-4)
    for size in sizes:
        dispatcher.outbox.add(Outgoing(b"", Loan(None, range(size))), urgent=False)
    return dispatcher


def test_a_near_lane_that_falls_behind_holds_up_few_messages():
    """The peer keeps a buffer for each, until its last piece has come."""
    dispatcher = near_channel([MIB] * 50)
    stuck, quick = Sender(dispatcher), Sender(dispatcher)
    while dispatcher.outbox.backlog:
        dispatcher.take(stuck)
        assert dispatcher.take(quick)
        dispatcher.confirm(quick, quick.load.confirmed + 1, 0)
        quick.load.rate = 0.0  # so that its pieces stay small
    assert 0 < dispatcher.outbox.messages <= 3


def test_a_near_lane_takes_any_number_of_short_messages():
    dispatcher = near_channel([1000] * 50)
    lane = Sender(dispatcher)
    assert all(dispatcher.take(lane) for _ in range(50))
